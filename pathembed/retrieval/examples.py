"""The labelled tiles that a consult learns from, and the figures that it checks itself by."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from pathembed.store.columns import cells_of_slides, cells_of_tiles, tile_kinds
from pathembed.store.selection import Selection
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Floats, Integers, Mask, Vectors, evenly, numbered, unit_rows
from pathembed.tables.cohort import LABEL, Classes

LEARNT_TILES, CHECKED_TILES = 24_000, 3000
_FEWEST_OF_A_CLASS = 200
_HITS, _QUERIES_OF_A_FOLD = 10, 400
# A gain counts once it is this many standard errors above zero.
_CLEAR = 1.5
# Another ranking is used by default if it adds more than this many right hits in ten.
_WORTHWHILE_GAIN = 0.1


@dataclass(frozen=True, eq=False)
class Examples:
    """Unit vectors, each with its class (a number below `count`), its case and its hospital."""

    units: Vectors
    classes: Integers
    cases: Integers
    hospitals: Integers
    count: int

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, rows: Mask | Integers) -> "Examples":
        arrays = (self.classes[rows], self.cases[rows], self.hospitals[rows])
        return Examples(self.units[rows], *arrays, self.count)

    def cases_by_hospital(self) -> Integers:
        """How many cases there are, with a row for each class and a column for each hospital."""
        classes, hospitals, _ = np.unique([self.classes, self.hospitals, self.cases], axis=1)
        counts = np.zeros((self.count, self.hospitals.max() + 1), np.int64)
        np.add.at(counts, (classes, hospitals), 1)
        return counts

    def weights(self) -> Floats:
        """They sum to one. Classes weigh the same, and the hospitals of a class nearly so.

        Otherwise the few cases that contradict a hospital's usual diagnosis would go unheard.
        """
        cases = self.cases_by_hospital()[self.classes, self.hospitals]
        cells = numbered(self.hospitals * self.count + self.classes)
        shares = cases / (cases + 1) / np.bincount(cells)[cells]
        weights = shares / np.bincount(self.classes, shares)[self.classes]
        return np.asarray(weights / weights.sum())

    def shows(self, gains: Floats, least: float = 1e-6) -> bool:
        """Whether the mean of the rows' `gains` is above `least`, and clearly above zero."""
        if not len(self):
            return False
        mean = (weights := self.weights()) @ gains
        errors = (np.bincount(of, weights * (gains - mean)) for of in (self.cases, self.hospitals))
        error = max(float(np.linalg.norm(parts)) for parts in errors)
        return bool(mean > max(least, _CLEAR * error))


class TileLabels:
    """The diagnosis of each tile, as its number in `classes`, or -1 if it has none."""

    def __init__(self, snapshot: Snapshot, column: str) -> None:
        self.column, self._snapshot = column, snapshot
        texts = cells_of_slides(snapshot, column)
        kinds = tile_kinds(snapshot) if column == LABEL else []
        annotated = {
            at: cells_of_tiles(
                snapshot, snapshot.first_ids[at] + np.arange(snapshot.tiles[at]), LABEL
            )
            for at, own in enumerate(kinds)
            if any(label for _, label in own)
        }
        self.classes = Classes(chain(texts, *annotated.values()))
        self.names, self.of_slides = self.classes.names, self.classes.numbers(texts)
        self._of_tiles = {at: self.classes.numbers(labels) for at, labels in annotated.items()}

    def labelled_slides(self) -> Integers:
        """The positions of the slides that have a labelled tile."""
        whole = np.flatnonzero((self.of_slides >= 0) & (self._snapshot.tiles > 0))
        return np.union1d(whole, np.array(list(self._of_tiles), np.int64))

    def of(self, ids: Integers) -> Integers:
        owners = self._snapshot.owners(ids)
        classes: Integers = self.of_slides[owners]
        for slide in self._of_tiles.keys() & set(owners.tolist()) if self._of_tiles else ():
            ours = owners == slide
            classes[ours] = self._of_tiles[slide][ids[ours] - self._snapshot.first_ids[slide]]
        return classes

    def examples(self, selection: Selection, hospitals: Integers, most: int) -> Examples | None:
        """About `most` selected tiles, or None if they lack two diagnoses.

        `hospitals` has a number for each slide, which is 0 where it is not known.
        """
        snapshot, ids = self._snapshot, selection.narrow(self._spread(selection.wanted, most))
        if len(np.unique(classes := self.of(ids))) < 2:
            return None
        chosen = balanced_sample(classes, most)
        units, owners = unit_rows(snapshot.vectors(ids[chosen])), snapshot.owners(ids[chosen])
        _, firsts, cases = np.unique(snapshot.cases[owners], return_index=True, return_inverse=True)
        # A patient who was seen at two hospitals counts for one, and so stays in one fold.
        hospitals = hospitals[owners[firsts]][cases]
        return _placed(Examples(units, classes[chosen], cases, hospitals, len(self.names)))

    def _spread(self, wanted: Mask, most: int) -> Integers:
        """Rising ids of labelled tiles: some from each wanted slide, and of each diagnosis."""
        snapshot = self._snapshot
        members: dict[int, list[tuple[int, Integers | None]]] = defaultdict(list)
        for at in np.flatnonzero(wanted).tolist():
            if (own := self._of_tiles.get(at)) is None:
                members[int(self.of_slides[at])].append((at, None))
            else:
                for number in np.unique(own).tolist():
                    members[number].append((at, np.flatnonzero(own == number)))
        members.pop(-1, None)
        ids = [np.empty(0, np.int64)]
        for slides in members.values():
            share = 2 * -(-_tiles_per_class(most, len(members)) // len(slides))
            for at, rows in slides:
                chosen = evenly(snapshot.tiles[at] if rows is None else len(rows), share)
                ids.append(snapshot.first_ids[at] + (chosen if rows is None else rows[chosen]))
        return np.sort(np.concatenate(ids))


def _placed(examples: Examples) -> Examples:
    """Put cases of no known hospital with most of their class, as that is the likeliest place.

    As a hospital of their own, a few of them would seem to tell two hospitals' diagnoses apart.
    """
    usual = examples.cases_by_hospital().argmax(axis=1)
    firsts = np.unique(examples.cases, return_index=True)[1]
    guesses = usual[examples.classes[firsts]][examples.cases]
    return replace(examples, hospitals=np.where(examples.hospitals, examples.hospitals, guesses))


def _tiles_per_class(most: int, classes: int) -> int:
    """The classes share `most`, but many classes do not make each of them too small to learn."""
    return max(most // classes, _FEWEST_OF_A_CLASS * most // LEARNT_TILES)


def balanced_sample(classes: Integers, most: int) -> Integers:
    """About `most` row numbers in rising order, with a like share for each class."""
    members = [np.flatnonzero(classes == number) for number in np.unique(classes)]
    share = _tiles_per_class(most, len(members))
    return np.sort(np.concatenate([rows[evenly(len(rows), share)] for rows in members]))


Reranking = Callable[[int, Examples, Examples], Vectors]
"""From a fold, its examples and those of the other folds to the scores of all their pairs."""


def ranks_better(
    examples: Examples,
    vectors: Vectors,
    folds: Integers,
    reranked: Reranking,
    *,
    across_hospitals: bool = False,
) -> bool:
    """Whether held-out examples find their class more often than by the cosine of `vectors`."""
    gains, tested = np.zeros(len(examples)), np.zeros(len(examples), bool)
    for fold in np.unique(folds).tolist() if folds.any() else ():
        ours, others = np.flatnonzero(folds == fold), folds != fold
        ours = ours[evenly(len(ours), _QUERIES_OF_A_FOLD)]
        asked, stored = examples[ours], examples[others]
        allowed = (asked.hospitals[:, None] != stored.hospitals) | (not across_hospitals)
        same = (asked.classes[:, None] == stored.classes) & allowed
        k = max(1, min(_HITS, len(stored) // len(np.unique(examples.classes))))
        usual = vectors[ours] @ vectors[others].T
        for sign, scores in ((1, reranked(fold, asked, stored)), (-1, usual)):
            hits = np.argpartition(np.where(allowed, -scores, np.inf), k - 1)[:, :k]
            gains[ours] += sign * _HITS * np.take_along_axis(same, hits, 1).mean(axis=1)
        tested[ours] = same.any(axis=1)
    return examples[tested].shows(gains[tested], _WORTHWHILE_GAIN)
