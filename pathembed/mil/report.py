"""A study's report and figures, and the other files that `mil train` writes beside its model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pathembed.mil.cohort import FILTERED, Cohort
from pathembed.mil.comparison import PREDICTIONS_NAME, write_predictions
from pathembed.mil.findings import Findings, Subgroup
from pathembed.mil.folds import OWN_SPLITS, Fold
from pathembed.mil.follow_up import event_column
from pathembed.mil.results import MilResult
from pathembed.mil.settings import MODELS, Settings
from pathembed.stats.metrics import HEADLINES, OF_A_CLASS, TITLES
from pathembed.support.dependencies import needed_for
from pathembed.support.files import write_file, write_json
from pathembed.support.reports import write_page
from pathembed.support.text import some_names, with_flags
from pathembed.tables.writing import write_csv

REPORT_NAME = "report.html"
_FIGURES = ("roc", "precision-recall", "calibration", "confusion", "scatter", "kaplan-meier")
FIGURE_FILES = tuple(f"report-{name}.svg" for name in _FIGURES)
REPORTS = (REPORT_NAME, PREDICTIONS_NAME, OWN_SPLITS, "metrics.json", *FIGURE_FILES)
BASELINES = {
    "classify": "a linear discriminant",
    "regress": "ridge regression",
    "survival": "a Cox model",
}
_CLINICAL_MODELS = BASELINES | {"classify": "logistic regression"}


def write_reports(
    out: Path,
    result: MilResult,
    cohort: Cohort,
    folds: Sequence[Fold],
    found: Findings,
    settings: Settings,
    breakdown: Sequence[str],
) -> list[str]:
    """Write the predictions, splits, metrics and report. Returns the figures' file names."""
    write_predictions(out, cohort, folds, found.answers)
    splits = (
        (fold.number, part, slide.slide_id, slide.case_id)
        for fold in folds
        for part, bags in fold.parts.items()
        for at in bags
        for slide in cohort.members[at]
    )
    write_csv(out / OWN_SPLITS, ("fold", "part", "slide_id", "case_id"), splits)
    write_json(out / "metrics.json", with_flags(result.as_json()))
    warnings = list(result.warnings)
    if any(fold.leaked_cases for fold in result.folds):
        warnings.append("These figures are optimistic: the splits test cases that they train on.")
    training = {**asdict(settings), "folds": len(result.folds), "tissue": cohort.tissue}
    return write_study(
        out / REPORT_NAME,
        found,
        columns=[column for column in breakdown if column != event_column(cohort.event or "")],
        training=training,
        warnings=warnings,
        result=result,
    )


def write_study(
    path: Path,
    found: Findings,
    *,
    columns: Sequence[str],
    training: Mapping[str, Any],
    warnings: Sequence[str],
    result: MilResult | None = None,
) -> list[str]:
    """Write the report, and each figure beside it as NAME-FIGURE.svg. Returns the figures' names.

    `result` is given for a cross-validation, and not for a scored cohort.
    """
    with needed_for("A report with figures"):
        from pathembed.mil.figures import figures

    drawn = {f"{path.stem}-{name}.svg": (caption, svg) for name, caption, svg in figures(found)}
    for name, (_, svg) in drawn.items():
        write_file(path.with_name(name), svg)
    packages = ["pathembed", *(("torch", "scikit-learn") if result else ())]
    write_page(
        path,
        "pathembed.mil",
        "report.html",
        found=found,
        summary=found.summary,
        titles=TITLES,
        headlines=HEADLINES[found.task],
        of_a_class=OF_A_CLASS,
        models=MODELS,
        figures=drawn,
        breakdowns=dict(_breakdowns(found, columns)),
        left_out={
            reason: (len(names), "" if reason.startswith(FILTERED) else some_names(names))
            for reason, names in found.left_out.items()
        },
        baseline=BASELINES[found.task],
        clinical=_CLINICAL_MODELS[found.task],
        versions=", ".join(f"{name} {version(name)}" for name in packages),
        recipe=found.recipe,
        training=training,
        warnings=warnings,
        result=result,
    )
    return list(drawn)


def _breakdowns(
    found: Findings, columns: Sequence[str]
) -> Iterator[tuple[str, tuple[list[str], list[Subgroup]]]]:
    """Each column that says something, with the metrics that it has and its rows."""
    group, headlines = found.summary.group, HEADLINES[found.task]
    for column in dict.fromkeys(filter(None, [group, *columns])):
        rows = [] if column == found.label else found.broken_down(column)
        names = [name for name in headlines if any(name in row.estimates for row in rows)]
        # Without any AUC, the column restates the label. A hospital's accuracy still matters.
        if headlines[0] in names or (names and column == group):
            yield column, (names, rows)
