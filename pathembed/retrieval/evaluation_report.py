"""Evaluations side by side: paired tests between encoders, a CSV table, and a page with plots."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from pathembed.errors import CollectionError
from pathembed.retrieval.evaluation import Evaluation
from pathembed.stats.intervals import Estimate
from pathembed.stats.retrieval_metrics import (
    METRICS,
    Summary,
    highest_values,
    wilcoxon_p,
)
from pathembed.support.files import as_path
from pathembed.support.reports import write_page
from pathembed.support.text import some_names
from pathembed.tables.writing import write_csv


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """A two-sided Wilcoxon signed-rank test on the cases' mean Acc.

    `difference` is the mean over cases of `first` less `second`. `p_adjusted` is Bonferroni's.
    """

    first: str
    second: str
    cases: int
    difference: float
    p: float
    p_adjusted: float


def compare(evaluations: Sequence[Evaluation]) -> list[Comparison]:
    """Test each pair of evaluations for a difference. All must be of the same images."""
    pairs = list(combinations(evaluations, 2))
    comparisons = []
    for first, second in pairs:
        if odd := first.contents ^ second.contents:
            raise CollectionError(
                f"{first.collection} and {second.collection} cannot be compared, as these images "
                "are missing from one or have another case or label there: "
                f"{some_names(sorted({slide_id for _, slide_id, _, _ in odd}))}. "
                "`pathembed embed --like COLLECTION` embeds the same images with another encoder."
            )
        differences = first.acc_by_case - second.acc_by_case
        p = wilcoxon_p(differences)
        comparisons.append(
            Comparison(
                first=first.collection,
                second=second.collection,
                cases=len(differences),
                difference=float(differences.mean()),
                p=p,
                p_adjusted=min(1.0, p * len(pairs)),
            )
        )
    return comparisons


def groups(evaluation: Evaluation) -> Iterator[tuple[str, str, Summary]]:
    """Every summary, with its kind of group and its name."""
    yield "overall", "mean of categories", evaluation.overall
    yield "overall", "mean of queries", evaluation.over_queries
    for name, summary in evaluation.categories.items():
        yield "category", name, summary
    for name, summary in evaluation.magnifications.items():
        yield "magnification", name, summary


def figure(summary: Summary, metric: str) -> str:
    """A metric with its interval, such as `7.20 (6.81 to 7.55)`."""
    if (value := getattr(summary, metric)) is None:
        return "n/a"
    digits = {"mean_auc": ".3f", "percent_query": ".1f"}.get(metric, ".2f")
    return format(Estimate(value, *summary.intervals[metric] or ()), digits)


def write_table(evaluations: Sequence[Evaluation], path: Path | str) -> None:
    """One CSV row for each collection and group."""
    columns = [f"{metric}{end}" for metric in METRICS for end in ("", "_low", "_high")]
    rows = []
    for evaluation in evaluations:
        for group, name, summary in groups(evaluation):
            row: list[object] = [evaluation.collection, evaluation.encoder, group, name]
            row += [summary.queries, summary.cases]
            for metric in METRICS:
                row += [getattr(summary, metric), *(summary.intervals[metric] or (None, None))]
            rows.append(row)
    header = ["collection", "encoder", "group", "name", "queries", "cases", *columns]
    write_csv(as_path(path), header, rows)


def write_report(evaluations: Sequence[Evaluation], path: Path | str) -> None:
    """A self-contained page that plots every figure with its interval."""
    sections: dict[str, dict[str, list[tuple[int, Summary]]]] = {}
    for number, evaluation in enumerate(evaluations):
        for group, name, summary in groups(evaluation):
            sections.setdefault(group, {}).setdefault(name, []).append((number, summary))
    write_page(
        as_path(path),
        "pathembed.retrieval",
        "report.html",
        evaluations=evaluations,
        sections=sections,
        comparisons=compare(evaluations),
        metrics=METRICS,
        axis_ends=highest_values(evaluations[0].k),
        figure=figure,
    )
