"""Writing and reading `predictions.csv`, and comparing models by it in `mil compare`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from pathembed.errors import CohortError, Message, TableError, UsageError
from pathembed.export.repository.scorer import OUTPUTS, open_scorer_entry
from pathembed.mil.cohort import Cohort
from pathembed.mil.folds import Fold
from pathembed.mil.results import OURS, Metrics, estimates_json
from pathembed.stats.intervals import Estimate
from pathembed.stats.metrics import Predictions, differences
from pathembed.support.arrays import Integers, numbered
from pathembed.support.files import as_path
from pathembed.support.text import brief, warn_about
from pathembed.tables.cells import number
from pathembed.tables.frames import ResultList, Rows
from pathembed.tables.reading import read_own_table
from pathembed.tables.writing import write_csv

log = logging.getLogger(__name__)

PREDICTIONS_NAME = "predictions.csv"
_PREFIXES = {OURS: "", "network": "dtfd_"}


@dataclass(frozen=True, eq=False)
class StoredPredictions:
    """The contents of a `predictions.csv`, or of the table of `mil score`.

    `names` are those of the slides or cases. `groups` are empty if there were none.
    """

    by: str
    classes: tuple[str, ...]
    positive: str | None
    names: list[str]
    case_ids: list[str]
    groups: list[str]
    folds: Integers
    found: Predictions

    @property
    def task(self) -> str:
        return self.found.task


def write_predictions(
    folder: Path,
    cohort: Cohort,
    folds: Sequence[Fold],
    answers: Mapping[str, Sequence[Predictions]],
) -> None:
    classes, outputs = cohort.classes, _output_columns(cohort.task, cohort.classes)
    has_slides = all(len(bag) == 1 for bag in cohort.members)

    def cells(part: int, row: int, at: int) -> dict[str, object]:
        slide, target = cohort.slides[at], cohort.targets[at]
        found: dict[str, object] = {"slide_id": slide.slide_id} if has_slides else {}
        found |= {"case_id": slide.case_id, "fold": folds[part].number}
        found["label"] = classes[target] if cohort.task == "classify" else target
        if cohort.events is not None:
            found["event"] = int(cohort.events[at])
        if cohort.task != "regress":
            found["prediction"] = classes[answers[OURS][part].predicted[row]]
        for name in sorted(answers, key=OURS.__ne__):
            columns = (_PREFIXES.get(name, f"{name}_") + output for output in outputs)
            found |= zip(columns, answers[name][part].probabilities[row], strict=True)
        return found | ({"group": cohort.groups[at]} if cohort.group else {})

    rows = [cells(part, *each) for part, fold in enumerate(folds) for each in enumerate(fold.test)]
    write_csv(folder / PREDICTIONS_NAME, list(rows[0]), (list(row.values()) for row in rows))


def read_predictions(path: Path) -> StoredPredictions:
    """Those of a model's folder, or the labelled ones of unseen patients in a table of scores."""
    if not path.is_file():
        model = (entry := open_scorer_entry(path)).description
        rows = read_own_table(path := entry.study / PREDICTIONS_NAME)
        return _parsed(path, rows, model.task, model.by, model.classes, model.positive)
    rows = read_own_table(path) if path.suffix.lower() == ".csv" else []
    if not (rows and {"label", "case_trained_on"} <= rows[0].keys()):
        raise TableError(
            Message("{} is no model's folder, nor from `mil score` with {label} and {csv}.", path)
        )
    if not (rows := [row for row in rows if row["label"] and row["case_trained_on"] == "False"]):
        raise CohortError(f"{path} has no labelled patient that the model was not trained on.")
    task = next((task for task, output in OUTPUTS.items() if output in rows[0]), "classify")
    classes = tuple(name.removeprefix("p_") for name in rows[0] if name.startswith("p_"))
    by = "case" if len({row["case_id"] for row in rows}) == len(rows) else "slide"
    rows = [row | {"fold": "0", "group": row.get("hospital", "")} for row in rows]
    return _parsed(path, rows, task, by, classes, rows[0].get("positive_class"))


def _parsed(
    path: Path,
    rows: Sequence[Mapping[str, str]],
    task: str,
    by: str,
    classes: tuple[str, ...],
    positive: str | None,
) -> StoredPredictions:
    def column(name: str) -> list[str]:
        return [row[name] for row in rows]

    def classed(name: str) -> Integers:
        return np.array(list(map(classes.index, column(name))))

    try:
        is_class = task == "classify"
        found = Predictions(
            classed("label") if is_class else np.array(list(map(number, column("label")))),
            np.array(list(map(column, _output_columns(task, classes))), np.float32).T,
            classed("prediction") if is_class else np.zeros(len(rows), np.int64),
            numbered(column("case_id")),
            np.arange(len(rows)),
            task,
            np.isin(column("event"), ("1", "True")) if task == "survival" else None,
        )
        groups = [row.get("group", "") for row in rows]
        if len(set(column("case_id"))) == len(rows):
            by = "case"  # With one slide each, the two units are the same.
        return StoredPredictions(
            by=by,
            classes=classes if is_class else (),
            positive=positive if is_class else None,
            names=column(f"{by}_id"),
            case_ids=column("case_id"),
            groups=groups if len(set(groups)) > 1 else [],
            folds=np.array(column("fold"), int),
            found=found,
        )
    except (KeyError, IndexError, ValueError) as error:
        raise TableError(f"{path} is not as pathembed wrote it ({error!r}).") from error


def _output_columns(task: str, classes: Sequence[str]) -> list[str]:
    return [f"p_{name}" for name in classes] if task == "classify" else [OUTPUTS[task]]


@dataclass(frozen=True)
class Difference:
    """The `metrics` of the model `first`, less those of `second`, on so many `cases`."""

    first: str
    second: str
    cases: int
    metrics: dict[str, Estimate]

    def as_json(self) -> dict[str, Any]:
        names = {"first": self.first, "second": self.second, "cases": self.cases}
        return names | estimates_json(self.metrics)

    def __repr__(self) -> str:
        name = next(iter(self.metrics))
        return brief(self, "first", "second", "cases", **{name: self.metrics[name].value})


class Differences(ResultList[Difference]):
    def table(self) -> Rows:
        """A row for each metric of each pair of models."""
        header = ["first", "second", "cases", *Metrics().table()[0]]
        return header, [
            [pair.first, pair.second, pair.cases, *row]
            for pair in self
            for row in Metrics(pair.metrics).table()[1]
        ]


def compare_mil(models: Sequence[Path | str]) -> Differences:
    """Compare each pair of `mil train`'s folders, or of `mil score`'s CSV files."""
    if isinstance(models, Path | str) or len(models) < 2:
        raise UsageError("Give two or more models to compare.")
    folders = list(map(as_path, models))
    tables = list(map(read_predictions, folders))
    for aspect in ("task", "by", "classes", "positive"):
        if len(kinds := {str(getattr(table, aspect)) for table in tables}) > 1:
            raise CohortError(f"The models differ in `{aspect}`: {' and '.join(sorted(kinds))}.")
    model = tables[0]
    if not (shared := set(tables[0].names).intersection(*(table.names for table in tables))):
        raise CohortError(f"The models were tested on no {model.by} in common.")
    others = set().union(*(table.names for table in tables)) - shared
    warn_about("were not tested by all, and are left out", sorted(others))
    if len({bool(table.groups) for table in tables}) > 1:
        log.warning("Only some of the models were tested on unseen groups, which is harder.")
    _require_same_labels(tables, shared)
    grouped = next((table for table in tables if table.groups), tables[0])
    units = dict(zip(grouped.names, grouped.groups or grouped.case_ids, strict=True))
    case_of = dict(zip(grouped.names, grouped.case_ids, strict=True))
    names = sorted(shared)
    unit_numbers, cases = (numbered([of[name] for name in names]) for of in (units, case_of))
    if not cases.any():
        raise CohortError("The models were tested on only one case in common, which shows nothing.")

    def parts(table: StoredPredictions) -> list[Predictions]:
        kept = np.isin(table.names, names)
        rows, folds = np.searchsorted(names, np.array(table.names)[kept]), table.folds[kept]
        found = replace(table.found[kept], units=unit_numbers[rows], cases=cases[rows])
        return [found[folds == fold] for fold in np.unique(folds)]

    positive = None if model.positive is None else model.classes.index(model.positive)
    count = int(cases.max()) + 1
    return Differences(
        Difference(str(first), str(second), count, differences(ours, theirs, positive))
        for (first, ours), (second, theirs) in combinations(
            zip(folders, map(parts, tables), strict=True), 2
        )
    )


def _require_same_labels(tables: Sequence[StoredPredictions], shared: set[str]) -> None:
    known: dict[str, object] = {}
    for table in tables:
        events = table.found.events
        for at, name in enumerate(table.names):
            outcome = table.found.targets[at], events is not None and events[at]
            if name in shared and known.setdefault(name, outcome) != outcome:
                raise CohortError(f"The models were given different labels, for example of {name}.")
