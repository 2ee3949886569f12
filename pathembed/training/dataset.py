"""A run's tiles, numbered from 0: their pixels in batches, their cases and classes, their split."""

import logging
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from pathembed.errors import Message, TableError
from pathembed.stats.folds import hold_out
from pathembed.support.arrays import Integers, numbered
from pathembed.support.text import some_names
from pathembed.tables.cohort import LABEL, LABEL_COLUMNS, Classes, Row, label_column, patient_of
from pathembed.training import processes
from pathembed.training.cutting import Pack
from pathembed.training.views import Stains

log = logging.getLogger(__name__)

_BATCHES_AHEAD = 3


@dataclass(frozen=True)
class Batch:
    """Tile numbers, and their uint8 pixels [N, S, S, 3] and stains."""

    rows: Integers
    tiles: torch.Tensor
    stains: Stains


class TileSet:
    def __init__(self, packs: Sequence[Pack], tile_px: int) -> None:
        self.packs = packs
        self.tile_px = tile_px
        self.source_ids = [name for pack in packs for name in pack.source_ids]
        self.regions = [name for pack in packs for name in pack.regions]
        self._starts = np.cumsum([0, *map(len, packs)])
        self._stains = Stains.of([pack.stain for pack in packs])

    def __len__(self) -> int:
        return len(self.source_ids)

    def batches(
        self, plan: Iterable[Integers], *, pinned: bool = False
    ) -> Generator[Batch, None, None]:
        """Decode batches ahead of their use. Threads are enough, as decoding frees the GIL."""
        threads = processes.cores()
        pending: deque[tuple[Batch, list[Future[None]]]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for rows in plan:
                owners = np.searchsorted(self._starts, rows, side="right") - 1
                shape = (len(rows), self.tile_px, self.tile_px, 3)
                tiles = torch.empty(shape, dtype=torch.uint8, pin_memory=pinned)
                batch = Batch(rows, tiles, self._stains[torch.from_numpy(owners)])
                shares = np.array_split(np.arange(len(rows)), threads)
                pending.append((batch, [pool.submit(self._fill, batch, owners, s) for s in shares]))
                if len(pending) > _BATCHES_AHEAD:
                    yield _finished(*pending.popleft())
            while pending:
                yield _finished(*pending.popleft())

    def _fill(self, batch: Batch, owners: Integers, places: Integers) -> None:
        pixels = batch.tiles.numpy()
        for place, owner in zip(places, owners[places], strict=True):
            self.packs[owner].read(batch.rows[place] - self._starts[owner], pixels[place])


def _finished(batch: Batch, jobs: list[Future[None]]) -> Batch:
    for job in jobs:
        job.result()
    return batch


@dataclass(frozen=True)
class TileLabels:
    """Each tile's case, and the number of its class in `column`, or -1 if it has none.

    Without a column, all tiles are of class 0.
    """

    cases: NDArray[np.str_]
    classes: Integers
    column: str | None = None

    def __getitem__(self, rows: Integers) -> "TileLabels":
        return replace(self, cases=self.cases[rows], classes=self.classes[rows])

    def without_classes(self) -> "TileLabels":
        return TileLabels(self.cases, np.zeros_like(self.classes))

    def sample(self, rows: Integers, most: int) -> Integers:
        """At most `most` of the labelled `rows`, balanced by class, or without classes by case."""
        groups = self.classes if self.column else numbered(self.cases)
        return balanced_sample(rows[self.classes[rows] >= 0], groups, most, seed=0)


def label_tiles(
    tiles: TileSet, metadata: Mapping[str, Row], named: str | None, *, is_supervised: bool
) -> TileLabels:
    """The classes are those of the `named` column, or else of a usual one that has two classes."""
    rows = [metadata.get(source_id, {}) for source_id in tiles.source_ids]
    cases = np.array(list(map(patient_of, tiles.source_ids, rows)))

    def cells(column: str) -> list[str]:
        pairs = zip(tiles.regions, rows, strict=True)
        return [(column == LABEL and region) or row.get(column, "") for region, row in pairs]

    usable = [name for name in LABEL_COLUMNS if not named and len(Classes(cells(name)).names) > 1]
    if (column := label_column(usable, named)) is None:
        return TileLabels(cases, np.zeros(len(cases), np.int64))
    classes = Classes(labels := cells(column))
    if len(classes.names) < 2:
        columns = set().union(*metadata.values(), [LABEL] if any(tiles.regions) else [])
        raise TableError(
            Message(
                "{label} needs at least two classes, and {} has {}. The columns are: {}. "
                "A metadata table can add one.",
                *(column, len(classes.names), some_names(sorted(columns)) or "none"),
            )
        )
    classes.warn_of_doubts(column)
    numbers = classes.numbers(labels)
    if missing := np.count_nonzero(numbers < 0):
        scope = "" if is_supervised else " of the comparison with the start"
        log.warning("%d tiles have no %s and are left out%s.", missing, column, scope)
    return TileLabels(cases, numbers, column)


@dataclass(frozen=True)
class Split:
    """The tiles to learn from and those to validate on. No case is on both sides."""

    train: Integers
    validation: Integers
    validation_cases: list[str]


def split_by_case(labels: TileLabels, held_cases: Sequence[str]) -> Split:
    """Tiles without a class are on neither side. One tile is too few to validate on."""
    is_usable, is_held = labels.classes >= 0, np.isin(labels.cases, held_cases)
    if len(validation := np.flatnonzero(is_usable & is_held)) < 2:
        return Split(np.flatnonzero(is_usable), validation[:0], [])
    return Split(np.flatnonzero(is_usable & ~is_held), validation, sorted(held_cases))


def hold_out_cases(
    labels: TileLabels, share: float, seed: int, *, as_in_format_1: bool = False
) -> list[str]:
    """Choose about `share` of the cases. Every class keeps a case to learn from."""
    if not share:
        return []
    # One row for each class of a case, because the share is one of cases and not of tiles.
    usable = labels[np.flatnonzero(labels.classes >= 0)]
    pairs = numbered(usable.cases) * (usable.classes.max() + 1) + usable.classes
    distinct = usable[np.unique(pairs, return_index=True)[1]]
    if as_in_format_1:
        return _hold_out_in_random_order(distinct, share, seed)
    is_held = hold_out(distinct.cases, distinct.classes, share, seed)
    return sorted(set(distinct.cases[is_held].tolist()))


def _hold_out_in_random_order(distinct: TileLabels, share: float, seed: int) -> list[str]:
    """The cases that a stopped run of format 1 held out. Its state does not list them."""
    cases, starts = np.unique(distinct.cases, return_index=True)
    classes_of, cases_left = np.split(distinct.classes, starts[1:]), np.bincount(distinct.classes)
    held: list[str] = []
    for at in np.random.default_rng(seed).permutation(len(cases)):
        if len(held) < max(1, round(share * len(cases))) and cases_left[classes_of[at]].min() > 1:
            held.append(str(cases[at]))
            cases_left[classes_of[at]] -= 1
    return held


def balanced_sample(rows: Integers, groups: Integers, most: int, seed: int) -> Integers:
    """At most `most` random rows, sorted. The groups take turns to give one."""
    rows = np.random.default_rng(seed).permutation(rows)
    by_group = np.argsort(groups[rows], kind="stable")
    in_order = groups[rows[by_group]]
    turns = np.empty(len(rows), np.int64)
    turns[by_group] = np.arange(len(rows)) - in_order.searchsorted(in_order)
    return np.sort(rows[np.argsort(turns, kind="stable")[:most]])


def shuffled_batches(rows: Integers, size: int, seed: int, start: int = 0) -> Iterator[Integers]:
    """Endless whole batches, from batch number `start` on. Each pass has a new order."""
    in_a_pass = len(rows) // size
    number, first = divmod(start, in_a_pass)
    while True:
        order = np.random.default_rng([seed, number]).permutation(rows)
        yield from order[: in_a_pass * size].reshape(in_a_pass, size)[first:]
        number, first = number + 1, 0
