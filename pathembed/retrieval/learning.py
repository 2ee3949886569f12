"""What is learnt from a collection's diagnoses: a classifier, and spaces to rank in."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from pathembed.retrieval.classifier import DiagnosisClassifier, Discriminant
from pathembed.retrieval.examples import CHECKED_TILES, LEARNT_TILES, TileLabels
from pathembed.retrieval.hospitals import CorrectedSpace, corrected_space
from pathembed.retrieval.query_encoding import QueryEncoder
from pathembed.retrieval.ranking import Space, space_of
from pathembed.retrieval.variations import variations_of
from pathembed.store.cache import Arrays, Cache
from pathembed.store.groups import grouping_of
from pathembed.store.selection import Selection
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Integers, Mask, Vectors, numbered, unit_rows

# The index is asked separately for up to this many diagnoses, if they are this likely.
_MOST_ASKED_APART, _LIKELY = 3, 0.05
# A classifier holds thousands of tiles, so few of those for part of a collection are kept.
_PARTS_REMEMBERED = 4


@dataclass(frozen=True)
class LearnedSpace(Space):
    """Adds a coordinate for each diagnosis to the centred unit vectors."""

    linear: Discriminant
    labels: TileLabels

    def project(self, features: Vectors) -> Vectors:
        return self.linear.project(features)

    def project_stored(self, features: Vectors, ids: Integers) -> Vectors:
        return self.linear.project(features, self.labels.of(ids))

    def cosines(self, features: Vectors, queries: Vectors, ids: Integers) -> Vectors:
        return np.asarray(self.project_stored(features, ids) @ queries.T)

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


class Learner:
    """Learns the diagnoses in a `column`.

    The hospital is found as for a study, unless `group` names its column. If none is found, the
    column `across` stands in for it.
    """

    def __init__(
        self, snapshot: Snapshot, column: str, group: str | None, across: str | None
    ) -> None:
        self._snapshot, self._space = snapshot, space_of(snapshot)
        self.labels = TileLabels(snapshot, column)
        labelled = [snapshot.slides[at] for at in self.labels.labelled_slides()]
        self.grouping = grouping_of(snapshot, labelled, group)
        if across and not (group or self.grouping):
            self.grouping = grouping_of(snapshot, labelled, across)
        names = self.grouping.names if self.grouping else {}
        written = [names.get(slide.slide_id, "") for slide in snapshot.slides]
        self._hospitals = numbered(["", *written])[1:]
        key = column, self.grouping and self.grouping.column
        self._name = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        self._of_parts = Cache(_PARTS_REMEMBERED)

    @classmethod
    def of(
        cls, snapshot: Snapshot, column: str, group: str | None, across: str | None
    ) -> "Learner":
        key = column, group, across
        return snapshot.cached(("learner", key), partial(cls, snapshot, *key))

    def classifier(self, selection: Selection, encoder: QueryEncoder) -> DiagnosisClassifier | None:
        """Fitted to the selection's labelled tiles. None if they lack two diagnoses."""
        if len(self.labels.names) < 2:
            return None
        variations = variations_of(self._snapshot, encoder)

        def fit() -> Arrays:
            if not (examples := self.labels.examples(selection, self._hospitals, LEARNT_TILES)):
                return {}
            return DiagnosisClassifier.fit(examples, self._space, variations).to_arrays()

        arrays = self._cached("classifier-2", selection, fit, variations[..., 0])
        return DiagnosisClassifier.from_arrays(arrays) if arrays else None

    def learned_space(self, classifier: DiagnosisClassifier) -> LearnedSpace:
        return LearnedSpace(self._space.centre, classifier.linear, self.labels)

    def usual_space(self, selection: Selection) -> Space:
        """The centred space, corrected for hospitals if that helps in this selection."""

        def fit() -> Arrays:
            examples = self.labels.examples(selection, self._hospitals, CHECKED_TILES)
            corrected = examples and corrected_space(examples, self._space)
            return vars(corrected) if corrected else {}

        arrays = self.grouping and self._cached("correction-1", selection, fit)
        return CorrectedSpace(**arrays) if arrays else self._space

    def _cached(
        self, kind: str, selection: Selection, fit: Callable[[], Arrays], *inputs: Vectors
    ) -> Arrays:
        """What `fit` gives. That of the whole collection is also kept on disk."""
        if not selection.is_whole:
            return self._of_parts.get((kind, selection.key), fit)
        snapshot, name = self._snapshot, f"{kind}-{self._name}"

        def stored() -> Arrays:
            numbers = self.labels.of_slides, snapshot.cases, self._hospitals
            given = [
                self.labels.names,
                *(np.asarray(each).tolist() for each in (*numbers, *inputs)),
            ]
            return snapshot.stored(name, fit, given)

        return snapshot.cached(name, stored)
