"""From the models' answers for the tested bags to a study's figures and breakdowns."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pathembed.mil.results import OURS, Estimates, Summary
from pathembed.stats import metrics, survival
from pathembed.stats.metrics import Predictions
from pathembed.store.columns import Columns, cell
from pathembed.store.groups import Grouping
from pathembed.store.recipe import Recipe
from pathembed.store.records import StoredSlide
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Floats, Integers, Mask
from pathembed.tables.cells import as_label, number
from pathembed.tables.cohort import HOSPITAL, Classes, is_outcome

_DIFFERENCES = {"gain": (OURS, "baseline"), "added": ("combined", "clinical")}
_MOST_VALUES_UNASKED = 8
_BINS = 4


class RiskGroups(NamedTuple):
    """Each patient once, by the mean risk of their bags. `rows` has the first bag of each."""

    times: Floats
    events: Mask
    is_high: Mask
    rows: Integers


class Subgroup(NamedTuple):
    value: str
    bags: int
    right: int | None
    """How many were classified rightly."""
    estimates: Estimates


@dataclass(frozen=True, eq=False, kw_only=True)
class Findings:
    """`answers` has each model's predictions for each fold, by the model's name.

    `slides` has the first slide of each of those bags, in order, and `design` their covariates.
    """

    recipe: Recipe
    task: str
    label: str
    by: str
    classes: Sequence[str]
    positive: int | None
    threshold: float | None
    answers: Mapping[str, Sequence[Predictions]]
    slides: Sequence[StoredSlide]
    grouping: Grouping | None
    covariates: Sequence[str]
    design: Floats | None
    left_out: Mapping[str, Sequence[str]]

    @property
    def parts(self) -> Sequence[Predictions]:
        return self.answers[OURS]

    @cached_property
    def pooled(self) -> Predictions:
        return Predictions.pooled(self.parts)

    @cached_property
    def summary(self) -> Summary:
        answers, positive = self.answers, self.positive
        figures: dict[str, Any] = {
            name: metrics.estimates(answers[name], positive) for name in answers
        }
        for name, (first, second) in _DIFFERENCES.items():
            if second in answers:
                figures[name] = metrics.differences(answers[first], answers[second], positive)
        if self.task == "classify" and len(set(self.pooled.targets)) > 1:
            figures["by_class"] = {
                self.classes[at]: found for at, found in metrics.by_class(self.parts).items()
            }
        if self.task == "survival":
            figures |= self._survival()
        return Summary(
            cases=len(set(self.pooled.cases)),
            by=self.by,
            group=self.grouping.column if self.grouping else None,
            covariates=self.covariates,
            **figures,
        )

    @cached_property
    def risk_groups(self) -> RiskGroups:
        pooled = self.pooled
        assert pooled.events is not None
        _, firsts, cases = np.unique(pooled.cases, return_index=True, return_inverse=True)
        is_high = np.bincount(cases, pooled.probabilities[:, 0]) >= 0
        return RiskGroups(pooled.targets[firsts], pooled.events[firsts], is_high, firsts)

    def _survival(self) -> dict[str, Any]:
        times, events, is_high, rows = self.risk_groups
        figures: dict[str, Any] = {"events": int(events.sum())}
        if events.any() and 0 < is_high.sum() < len(is_high):
            figures["log_rank_p"] = survival.log_rank_p(times, events, is_high)
            figures["hazard_ratio"] = survival.hazard_ratio(times, events, is_high)
            if self.design is not None:
                adjusted = survival.hazard_ratio(times, events, is_high, self.design[rows])
                figures["adjusted_hazard_ratio"] = adjusted
        return figures

    @property
    def confusion(self) -> dict[str, list[int]]:
        counts = np.zeros((len(self.classes),) * 2, int)
        np.add.at(counts, (self.pooled.targets, self.pooled.predicted), 1)
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def broken_down(self, column: str) -> list[Subgroup]:
        """The metrics for each value of a column, or each quarter of a number's range."""
        if self.grouping and column == self.grouping.column:
            cells = [self.grouping.names[slide.slide_id] for slide in self.slides]
            subsets = _by_value(cells)
        else:
            cells = [as_label(cell(self.recipe, slide, column)) for slide in self.slides]
            subsets = _by_bin(cells) if _is_quantity(cells) else _by_value(cells)
        found = []
        for value, rows in subsets:
            if rows.any():
                part = replace(part := self.pooled[rows], units=part.cases)
                right = (
                    int((part.predicted == part.targets).sum()) if self.task == "classify" else None
                )
                estimates = metrics.estimates([part], self.positive)
                found.append(Subgroup(value, int(rows.sum()), right, estimates))
        return found


def _by_value(cells: Sequence[str]) -> Iterator[tuple[str, Mask]]:
    classes = Classes(cells)
    numbers = classes.numbers(cells)
    return ((name, numbers == at) for at, name in [*enumerate(classes.names), (-1, "")])


def _is_quantity(cells: Sequence[str]) -> bool:
    values = set(cells) - {""}
    return (
        len(values) > _MOST_VALUES_UNASKED and np.isfinite(list(map(number, values))).mean() > 0.8
    )


def _by_bin(cells: Sequence[str]) -> Iterator[tuple[str, Mask]]:
    values = np.array(list(map(number, cells)))
    known = values[np.isfinite(values)]
    edges = np.unique(np.quantile(known, np.arange(1, _BINS) / _BINS, method="lower"))
    for low, high in pairwise([-np.inf, *edges, known.max()]):
        if (rows := (values > low) & (values <= high)).any():
            yield f"{values[rows].min():g} to {values[rows].max():g}", rows
    yield "", ~np.isfinite(values)


def columns_for_breakdown(
    snapshot: Snapshot, slides: Sequence[StoredSlide], asked: str | Sequence[str]
) -> list[str]:
    """The columns that were `asked` for, or else all that have a few values and are no outcome."""
    if names := [asked] if isinstance(asked, str) else asked:
        columns = Columns(snapshot)
        # The hospital is always shown, and needs no column if barcodes give it.
        return [columns.require(name) for name in names if name in columns or name != HOSPITAL]
    values = defaultdict(list)
    for slide in slides:
        for name, text in slide.metadata.items():
            values[name].append(text)
    return sorted(
        name
        for name, cells in values.items()
        if 1 < len(Classes(cells).names) <= _MOST_VALUES_UNASKED and not is_outcome(name)
    )
