"""Batch effects: whether the embeddings know a slide's hospital better than its diagnosis."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from pathembed.errors import CohortError, Message
from pathembed.stats.linear import held_out_recalls
from pathembed.stats.neighbours import nearest
from pathembed.store.columns import Columns, cells_of_slides
from pathembed.store.means import sampled_means
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Integers, Vectors, evenly, numbered, unit_rows
from pathembed.tables.cohort import Classes, label_column

_FEWEST_CASES = 3
_NEIGHBOURS, _SLIDES_PER_NEIGHBOUR = 50, 10
_MOST_SLIDES = 10_000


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
    the number that share its diagnosis over the number that share its batch (de Jong et al. 2025).
    """

    slides: int
    neighbours: int
    batch: Separation
    diagnosis: Separation | None
    robustness_index: float | None
    robustness_by_chance: float | None

    @property
    def verdict(self) -> str:
        if not self.diagnosis or self.robustness_index is None or not self.robustness_by_chance:
            return ""
        more, less = self.batch.column, self.diagnosis.column
        if self.robustness_index > self.robustness_by_chance:
            more, less = less, more
        return f"Measured against chance, neighbours follow {more} more than {less}."


def batch_columns(snapshot: Snapshot, batch: str, label: str | None) -> list[str]:
    """The batch's column, and the diagnosis's if there is one."""
    columns = Columns(snapshot)
    batch = columns.require(batch)
    present = {name for slide in snapshot.slides for name in slide.metadata} - {batch}
    diagnosis = label_column(present, label)
    return [batch, columns.require(diagnosis)] if diagnosis else [batch]


def batch_effect(snapshot: Snapshot, columns: list[str]) -> BatchEffect:
    """Measure it on the slides that have tiles, and a value in each of the `columns`."""
    written = [cells_of_slides(snapshot, column) for column in columns]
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
    batch, *rest = (
        _separation(column, means[rows], numbers, cases, near)
        for column, numbers in zip(columns, values, strict=True)
    )
    if not rest:
        return BatchEffect(len(rows), count, batch, None, None, None)
    index = _ratio(rest[0].shared, batch.shared)
    by_chance = _ratio(rest[0].shared_by_chance, batch.shared_by_chance)
    return BatchEffect(len(rows), count, batch, rest[0], index, by_chance)


def _ratio(above: float, below: float) -> float | None:
    return above / below if below else None


def _separation(
    column: str, vectors: Vectors, values: Integers, cases: Integers, near: Integers
) -> Separation:
    together = Counter(pairs := list(zip(values.tolist(), cases.tolist(), strict=True)))
    common = np.bincount([value for value, _ in together])[values] >= _FEWEST_CASES
    recalls, count = {}, len(set(values[common]))
    if count > 1:
        recalls = held_out_recalls(vectors[common], values[common], cases[common])
    peers = np.bincount(values)[values] - [together[pair] for pair in pairs]
    return Separation(
        column,
        count,
        float(np.mean(list(recalls.values()))) if recalls else None,
        1 / count if recalls else None,
        float(np.mean(values[near] == values[:, None])),
        float(np.mean(peers / (len(cases) - np.bincount(cases)[cases]))),
    )
