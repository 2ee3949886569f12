"""What `evaluate` returns, and evaluations side by side: paired tests, a table and a report."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields
from itertools import combinations
from pathlib import Path
from typing import Any

from pathembed.errors import CollectionError, Message, UsageError
from pathembed.retrieval.suggestion_scores import UNITS, SuggestionScores
from pathembed.stats.intervals import Estimate
from pathembed.stats.retrieval_metrics import METRICS, Summary, highest_values, wilcoxon_p
from pathembed.support.arrays import Floats
from pathembed.support.files import as_path
from pathembed.support.reports import write_page
from pathembed.support.text import brief, some_names
from pathembed.tables.frames import ResultList, Rows, Tabular, rows_of_records
from pathembed.tables.writing import write_csv

_SETTINGS = ("collection", "encoder", "label", "by", "k", "plain", "expand", "learn", "across")


@dataclass(frozen=True, kw_only=True, eq=False)
class Evaluation(Tabular):
    """The result of `evaluate`. `across` is the column whose values were held out, besides cases.

    `overall` and `magnifications` give every category the same weight, and `over_queries` every
    query. `left_out` counts, by category, the queries for which no other case has a right answer.
    `suggestions` scores what `consult` gives: for each `query`, for each whole `slide`, and for the
    `unknown` queries of `left_out`. `familiar` is the share of `queries` that it finds familiar.
    """

    collection: str
    encoder: str
    label: str
    by: str
    k: int
    plain: bool
    expand: bool
    learn: str | None
    across: str | None
    overall: Summary
    over_queries: Summary
    categories: dict[str, Summary]
    magnifications: dict[str, Summary]
    left_out: dict[str, int]
    suggestions: dict[str, SuggestionScores]
    familiar: float | None
    acc_by_case: Floats = field(repr=False)
    contents: frozenset[tuple[str, str, str, str]] = field(repr=False)

    @property
    def metrics(self) -> dict[str, str]:
        """The keys and names of the metrics that say something here."""
        return {
            key: name for key, name in METRICS.items() if getattr(self.overall, key) is not None
        }

    def table(self) -> Rows:
        """A row for each summary, and one for each kind of suggestion, as in the CSV table."""
        return _table([self])

    def to_json(self) -> dict[str, Any]:
        def each(records: dict[str, Any]) -> dict[str, Any]:
            return {name: asdict(record) for name, record in records.items()}

        return {
            **{name: getattr(self, name) for name in (*_SETTINGS, "familiar")},
            **asdict(self.overall),
            "over_queries": asdict(self.over_queries),
            "categories": each(self.categories),
            "magnifications": each(self.magnifications),
            "left_out": self.left_out,
            "suggestions": each(self.suggestions),
        }

    def __repr__(self) -> str:
        return brief(
            self, "label", "by", "k", mean_acc=self.overall.mean_acc, mean_auc=self.overall.mean_auc
        )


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


class Comparisons(ResultList[Comparison]):
    def table(self) -> Rows:
        return rows_of_records(self, Comparison)


def compare(evaluations: Sequence[Evaluation]) -> Comparisons:
    """Test each pair of evaluations for a difference. All must be of the same images."""
    pairs = list(combinations(evaluations, 2))
    comparisons = Comparisons()
    for first, second in pairs:
        if odd := first.contents ^ second.contents:
            raise CollectionError(
                f"{first.collection} and {second.collection} cannot be compared, as these images "
                "are missing from one or have another case or label there: "
                f"{some_names(sorted({slide_id for _, slide_id, _, _ in odd}))}. "
                "`pathembed embed --like COLLECTION` embeds the same images with another encoder."
            )
        if first.overall.mean_acc is None or second.overall.mean_acc is None:
            raise UsageError(
                Message("The top {} holds all results. Compare with a smaller {k}.", first.k)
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


def suggestion_lines(evaluation: Evaluation) -> Iterator[str]:
    """The scores of the suggestions in words, without the figures that say nothing."""
    for unit, scores in evaluation.suggestions.items():
        right = "" if unit == "unknown" else f"right {scores.top1:.1%}, "
        line = f"A consult for {UNITS[unit]} ({scores.queries}): {right}"
        line += f"wrong {scores.wrong:.1%}, refused {scores.refused:.1%}."
        if scores.coverage is not None:
            line += (
                f" Its answers list {scores.set_size:.2f} diagnoses on average, and the true one "
                f"in {scores.coverage:.1%}. The first has a mean probability of "
                f"{scores.confidence:.1%}, with a calibration error of "
                f"{scores.calibration_error:.1%}."
            )
        yield line


def write_evaluations(
    evaluations: Sequence[Evaluation],
    *,
    html: Path | str | None = None,
    csv: Path | str | None = None,
) -> None:
    """Write a report that plots every figure with its interval, a table of them, or both."""
    if csv:
        write_csv(as_path(csv), *_table(evaluations))
    if not html:
        return
    sections: dict[str, dict[str, list[tuple[int, Summary]]]] = {}
    for number, evaluation in enumerate(evaluations):
        for group, name, summary in groups(evaluation):
            sections.setdefault(group, {}).setdefault(name, []).append((number, summary))
    write_page(
        as_path(html),
        __package__,
        "report.html",
        evaluations=evaluations,
        sections=sections,
        comparisons=compare(evaluations),
        metrics=evaluations[0].metrics,
        axis_ends=highest_values(evaluations[0].k),
        figure=figure,
        suggestion_lines=suggestion_lines,
    )


def _table(evaluations: Sequence[Evaluation]) -> Rows:
    header = ["collection", "encoder", "group", "name", "queries", "cases"]
    header += [f"{metric}{end}" for metric in METRICS for end in ("", "_low", "_high")]
    header += [score.name for score in fields(SuggestionScores) if score.name not in header]
    rows = []
    for evaluation in evaluations:
        records: list[tuple[str, str, Any]] = list(groups(evaluation))
        records += [("suggestions", *each) for each in evaluation.suggestions.items()]
        for group, name, figures in records:
            row = vars(evaluation) | asdict(figures) | {"group": group, "name": name}
            for metric, ends in getattr(figures, "intervals", {}).items():
                row[f"{metric}_low"], row[f"{metric}_high"] = ends or (None, None)
            rows.append(list(map(row.get, header)))
    return header, rows
