"""Ranking by diagnosis as well as by likeness, with a classifier fitted to a collection."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain

import numpy as np

from pathembed.retrieval.classifier import DiagnosisClassifier, balanced_sample, tiles_per_class
from pathembed.retrieval.ranking import Space
from pathembed.store.cache import Arrays
from pathembed.store.columns import cells_of_slides, cells_of_tiles, tile_kinds
from pathembed.store.selection import Selection
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Integers, Mask, Vectors, evenly, unit_rows
from pathembed.tables.cohort import LABEL, Classes

# The index is asked separately for up to this many diagnoses, if they are this likely.
_MOST_ASKED_APART, _LIKELY = 3, 0.05


class TileLabels:
    """The diagnosis of each tile, as its number in `names`, or -1 if it has none."""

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
        classes = Classes(chain(texts, *annotated.values()))
        self.names, self.of_slides = classes.names, classes.numbers(texts)
        self._of_tiles = {at: classes.numbers(labels) for at, labels in annotated.items()}

    def of(self, ids: Integers) -> Integers:
        owners = self._snapshot.owners(ids)
        classes: Integers = self.of_slides[owners]
        for slide in self._of_tiles.keys() & set(owners.tolist()) if self._of_tiles else ():
            ours = owners == slide
            classes[ours] = self._of_tiles[slide][ids[ours] - self._snapshot.first_ids[slide]]
        return classes

    def sample(self, wanted: Mask) -> Integers:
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
            share = 2 * -(-tiles_per_class(len(members)) // len(slides))
            for at, rows in slides:
                chosen = evenly(snapshot.tiles[at] if rows is None else len(rows), share)
                ids.append(snapshot.first_ids[at] + (chosen if rows is None else rows[chosen]))
        return np.sort(np.concatenate(ids))


@dataclass(frozen=True)
class LearnedSpace(Space):
    """Adds a coordinate for each diagnosis to the centred unit vectors."""

    classifier: DiagnosisClassifier
    labels: TileLabels

    def project(self, features: Vectors) -> Vectors:
        return self.classifier.project(super().project(features))

    def cosines(self, features: Vectors, queries: Vectors, ids: Integers) -> Vectors:
        stored = self.classifier.project(super().project(features), self.labels.of(ids))
        return np.asarray(stored @ queries.T)

    def probes(self, queries: Vectors) -> Vectors:
        return super().probes(unit_rows(queries[:, : len(self.centre)]))

    def strata(self, queries: Vectors, slides: Mask) -> list[Mask]:
        """One group for each likely diagnosis, and the rest: the index knows only likeness."""
        odds = np.square(queries[:, len(self.centre) :]).max(axis=0)
        likely = [
            number for number in np.argsort(-odds)[:_MOST_ASKED_APART] if odds[number] > _LIKELY
        ]
        apart = [slides & (self.labels.of_slides == number) for number in likely]
        return [*apart, slides & ~np.isin(self.labels.of_slides, likely)]


def learned_space(selection: Selection, column: str, space: Space) -> LearnedSpace | None:
    """A space fitted to a selection's labelled tiles, or None if they lack two diagnoses."""
    snapshot = selection.snapshot
    labels = snapshot.cached(("labels", column), lambda: TileLabels(snapshot, column))

    def fit() -> Arrays:
        ids = selection.narrow(labels.sample(selection.wanted))
        if len(present := np.unique(classes := labels.of(ids))) < 2:
            return {}
        chosen = balanced_sample(classes, tiles_per_class(len(present)))
        vectors = space.project(snapshot.vectors(ids[chosen]))
        cases = snapshot.cases[snapshot.owners(ids[chosen])]
        return vars(DiagnosisClassifier.fit(vectors, classes[chosen], cases, len(labels.names)))

    def load_or_fit() -> LearnedSpace | None:
        if selection.is_whole:
            name = f"classifier-1-{hashlib.sha256(column.encode()).hexdigest()[:16]}"
            given = [labels.names, labels.of_slides.tolist(), snapshot.cases.tolist()]
            arrays = snapshot.stored(name, fit, given)
        else:
            arrays = fit()
        return LearnedSpace(space.centre, DiagnosisClassifier(**arrays), labels) if arrays else None

    return snapshot.cached(("learned", column, selection.key), load_or_fit)
