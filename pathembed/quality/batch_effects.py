"""Batch effects: whether the embeddings know a slide's hospital better than its diagnosis."""

from dataclasses import dataclass, replace

import numpy as np

from pathembed.errors import CohortError, Message, UsageError
from pathembed.stats.intervals import Estimate, Interval, proportion, ratio_of_sums
from pathembed.stats.linear import held_out_recalls
from pathembed.stats.neighbours import nearest
from pathembed.store.columns import Columns, cells_of_slides
from pathembed.store.groups import Grouping, grouping_of
from pathembed.store.means import sampled_means
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Integers, Vectors, evenly, numbered, unit_rows
from pathembed.tables.cohort import Classes, label_column

_FEWEST_CASES = 3
_NEIGHBOURS, _SLIDES_PER_NEIGHBOUR = 50, 10
_FEWEST_NEIGHBOURS = 10
_MOST_SLIDES = 10_000
_LEAST_DIFFERENCE = 0.05


@dataclass(frozen=True)
class Separation:
    """How well slide vectors tell the values of a `column` apart.

    `balanced_accuracy` is a linear classifier's on held-out cases, over the `values` that have
    three cases. `shared` is the share of a slide's neighbours that have its value. Each has its
    level by chance beside it.
    """

    column: str
    values: int
    balanced_accuracy: float | None
    chance: float | None
    shared: float
    shared_by_chance: float


@dataclass(frozen=True)
class BatchEffect:
    """How much slide vectors follow a batch column, and how much the diagnosis.

    A slide's `neighbours` are its nearest slides of other cases, by cosine. `robustness_index` is
    PathoROB's: of the neighbours that share just one of the two with a slide, the share for which
    that is the diagnosis. It is None if the cohort has only one of those kinds of pair.
    """

    slides: int
    neighbours: int
    batch: Separation
    diagnosis: Separation | None = None
    robustness_index: float | None = None
    robustness_interval: Interval | None = None
    robustness_by_chance: float | None = None

    @property
    def verdict(self) -> str:
        """What the index says, in words."""
        if not self.diagnosis:
            return ""
        batch, diagnosis = self.batch.column, self.diagnosis.column
        index, chance = self.robustness_index, self.robustness_by_chance
        if index is None or chance is None:
            return (
                f"There is no robustness index. It needs a {batch} with two values of {diagnosis}, "
                f"and a value of {diagnosis} in more than one {batch}."
            )
        low, high = self.robustness_interval or (0, 1)
        finding = "That is too close to chance to say which the neighbours follow."
        if not low <= chance <= high and abs(index - chance) >= _LEAST_DIFFERENCE:
            more, less = (diagnosis, batch) if index > chance else (batch, diagnosis)
            finding = f"Neighbours follow {more} more than {less}."
        figure = format(Estimate(index, *self.robustness_interval or ()), ".2f")
        return f"The robustness index is {figure}, where chance gives {chance:.2f}. {finding}"


def batch_columns(snapshot: Snapshot, batch: str, label: str | None) -> list[str]:
    """The batch's column, and the diagnosis's if there is one."""
    columns = Columns(snapshot)
    batch = _batches(snapshot, batch).column
    present = {name for slide in snapshot.slides for name in slide.metadata} - {batch}
    diagnosis = label_column(present, label)
    return [batch, columns.require(diagnosis)] if diagnosis else [batch]


def _batches(snapshot: Snapshot, column: str) -> Grouping:
    """As for a study, `hospital` may also be read from barcodes."""
    if not (grouping := grouping_of(snapshot, snapshot.slides, column)):
        raise UsageError(Message("{batch} takes a column, such as the hospital."))
    return grouping


def batch_effect(snapshot: Snapshot, columns: list[str]) -> BatchEffect:
    """Measure it on the slides that have tiles, and a value in each of the `columns`."""
    written = [list(_batches(snapshot, columns[0]).names.values())]
    written += [cells_of_slides(snapshot, column) for column in columns[1:]]
    cells = np.array([Classes(texts).numbers(texts) for texts in written])
    means = sampled_means(snapshot)
    rows = np.flatnonzero((cells >= 0).all(axis=0) & (snapshot.tiles > 0))
    rows = rows[evenly(len(rows), _MOST_SLIDES)]
    values = [numbered(numbers[rows]) for numbers in cells]
    cases = snapshot.cases[rows]
    if not values[0].any() or len(set(zip(values[0], cases, strict=True))) == values[0].max() + 1:
        raise CohortError(
            Message(
                "{batch} needs two values of {}, and one that two cases share, among the "
                "slides that have tiles and {}.",
                columns[0],
                " and ".join(columns),
            )
        )
    others = len(rows) - np.bincount(cases).max()
    count = int(min(_NEIGHBOURS, max(1, len(rows) // _SLIDES_PER_NEIGHBOUR), others))
    directions = unit_rows(means[rows])
    near = nearest(directions, directions, count, (cases, cases))[0]
    if len(values) > 1:
        near = near[:, : _best_count(values[1], near)]
    batch, *rest = (
        _separation(column, means[rows], numbers, cases, near)
        for column, numbers in zip(columns, values, strict=True)
    )
    effect = BatchEffect(len(rows), near.shape[1], batch, rest[0] if rest else None)
    return _with_robustness(effect, values[0], values[1], cases, near) if rest else effect


def _best_count(diagnoses: Integers, near: Integers) -> int:
    """As in PathoROB, the number of neighbours whose vote finds the diagnoses best."""
    rows, votes = np.arange(len(near)), np.zeros((len(near), diagnoses.max() + 1), np.int16)
    weights, accuracies = 1 / np.bincount(diagnoses)[diagnoses], []
    for column in diagnoses[near].T:
        votes[rows, column] += 1
        accuracies.append(round(weights @ (votes.argmax(axis=1) == diagnoses), 9))
    # A very few neighbours would win by luck. Among equals, more give the steadier index.
    tried = accuracies[min(_FEWEST_NEIGHBOURS, len(accuracies)) - 1 :]
    return len(accuracies) - int(np.argmax(tried[::-1]))


def _with_robustness(
    effect: BatchEffect, batches: Integers, diagnoses: Integers, cases: Integers, near: Integers
) -> BatchEffect:
    both, others = _peers(cases, batches, diagnoses), _peers(cases)
    # How many neighbours of each kind a slide would have if they were drawn by lot.
    expected = [((_peers(cases, one) - both) / others).sum() for one in (diagnoses, batches)]
    same_diagnosis, same_batch = (one[near] == one[:, None] for one in (diagnoses, batches))
    telling = (same_diagnosis != same_batch).sum(axis=1)
    if not (all(expected) and telling.any()):
        return effect
    replicates = ratio_of_sums((same_diagnosis & ~same_batch).sum(axis=1), telling, cases)
    index = proportion(replicates, len(np.unique(cases[telling > 0])))
    return replace(
        effect,
        robustness_index=index.value,
        robustness_interval=index.interval,
        robustness_by_chance=float(expected[0] / sum(expected)),
    )


def _peers(cases: Integers, *columns: Integers) -> Integers:
    """For each slide, how many of other cases have its values in all of the `columns`."""

    def alike(*keys: Integers) -> Integers:
        _, kinds, counts = np.unique(keys, axis=1, return_inverse=True, return_counts=True)
        return counts[kinds]

    return alike(np.zeros_like(cases), *columns) - alike(cases, *columns)


def _separation(
    column: str, vectors: Vectors, values: Integers, cases: Integers, near: Integers
) -> Separation:
    common = np.bincount(np.unique([values, cases], axis=1)[0])[values] >= _FEWEST_CASES
    recalls, count = {}, len(set(values[common]))
    if count > 1:
        recalls = held_out_recalls(vectors[common], values[common], cases[common])
    return Separation(
        column,
        count,
        float(np.mean(list(recalls.values()))) if recalls else None,
        1 / count if recalls else None,
        float(np.mean(values[near] == values[:, None])),
        float(np.mean(_peers(cases, values) / _peers(cases))),
    )
