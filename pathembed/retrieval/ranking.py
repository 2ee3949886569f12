"""Ranking tiles, slides or cases by cosine, after subtracting the collection's mean vector.

All of an encoder's vectors share a large part that says only "this is tissue". Without it, the
cosine is left to what sets tiles apart.
"""

from dataclasses import dataclass

import numpy as np

from pathembed.retrieval.hits import By
from pathembed.store.cache import Arrays
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Integers, Mask, Vectors, evenly, row_lengths, unit_rows

EXPANSION_TILES = 20
_EXPANSION_POWER = 3
_SAMPLED_RUNS, _RUN_TILES = 256, 32
_FEWEST_RIVALS, _MOST_RIVALS = 3, 1000
_NOWHERE = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Space:
    """The space in which vectors are compared: unit vectors, less `centre`, made unit again."""

    centre: Vectors

    def project(self, features: Vectors) -> Vectors:
        return unit_rows(unit_rows(features) - self.centre)

    def project_stored(self, features: Vectors, ids: Integers) -> Vectors:
        """As `project`, for the collection's own tiles, of which more may be known."""
        return self.project(features)

    def cosines(self, features: Vectors, queries: Vectors, ids: Integers) -> Vectors:
        """Stored tiles' cosines to projected queries. To spare a copy, `features` is changed."""
        features *= 1 / row_lengths(features)
        features -= self.centre
        return np.asarray(features @ queries.T * (1 / row_lengths(features)))

    def probes(self, queries: Vectors) -> Vectors:
        """Undo `project`: the unit vectors, as the index holds them, that project to `queries`."""
        along = queries @ self.centre
        reach = np.sqrt(np.maximum(along**2 + 1 - self.centre @ self.centre, 0)) - along
        return np.asarray(self.centre + reach[:, None] * queries, np.float32)

    def strata(self, queries: Vectors, slides: Mask) -> list[Mask]:
        """Groups of slides to ask the index for separately, so that its order is close to ours."""
        return [slides]


def expanded(query: Vectors, nearest: Vectors) -> Vectors:
    """One projected query, moved towards its nearest tiles (Radenović et al., 2018)."""
    weights = (nearest @ query).clip(0) ** _EXPANSION_POWER
    return unit_rows(query + weights @ nearest)


def space_of(snapshot: Snapshot, *, plain: bool = False) -> Space:
    """The space around the collection's centre, or with `plain` that of the raw cosine."""
    if plain:
        return Space(np.zeros(snapshot.recipe.dim, np.float32))

    def compute() -> Arrays:
        units = unit_rows(snapshot.vectors(snapshot.spread_ids(_SAMPLED_RUNS, _RUN_TILES)))
        # Divide by one more than the count. Otherwise a collection's only tile would be the centre,
        # and would project to zero.
        return {"centre": (units.sum(axis=0, dtype=float) / (len(units) + 1)).astype(np.float32)}

    return Space(snapshot.stored("centre-1", compute)["centre"])


class Ranking:
    """Scores tiles against projected `queries`, in any order and any number of times.

    A tile scores its cosine to the nearest query. A slide or case scores the mean, over the
    queries with their `weights`, of the cosine to its nearest tile.
    Ties go to the lower id, then the lower row.
    """

    def __init__(
        self,
        space: Space,
        queries: Vectors,
        snapshot: Snapshot,
        by: By,
        k: int,
        weights: Vectors | None = None,
    ) -> None:
        self.weights = (
            np.full(len(queries), 1 / len(queries), np.float32) if weights is None else weights
        )
        self.space, self.queries, self.snapshot, self.by, self.k = space, queries, snapshot, by, k
        self.groups: Integers = snapshot.cases if by == "case" else np.arange(len(snapshot.slides))
        """Each slide's group, which is what is ranked: its case, or else the slide itself."""
        count = 0 if by == "tile" else int(self.groups.max()) + 1
        self._nearest = np.full((count, len(queries)), -np.inf, np.float32)
        # The k best tiles, or the best tile of each group.
        self._places, self._scores = np.full(count, _NOWHERE), np.full(count, -np.inf, np.float32)

    def add(self, ids: Integers, vectors: Vectors) -> Vectors:
        """Score some tiles, and return their scores. `vectors` is overwritten."""
        cosines = self.space.cosines(vectors, self.queries, ids)
        scores: Vectors = cosines.max(axis=1)
        places = self.snapshot.places_of(ids)
        if self.by == "tile":
            self._keep_best_tiles(places, scores)
        elif len(ids):
            groups = self.groups[self.snapshot.owners(ids)]
            starts = np.flatnonzero(np.diff(groups, prepend=-1))
            np.maximum.at(self._nearest, groups[starts], np.maximum.reduceat(cosines, starts))
            self._places[groups[scores > self._scores[groups]]] = _NOWHERE
            np.maximum.at(self._scores, groups, scores)
            best = scores == self._scores[groups]
            np.minimum.at(self._places, groups[best], places[best])
        return scores

    def scores(self) -> Vectors:
        """The scores of the best tiles so far, or of every group. An unseen group has -inf."""
        return (
            self._scores
            if self.by == "tile"
            else np.asarray((self._nearest * self.weights).sum(axis=1))
        )

    def cutoff(self) -> float:
        """The score that a tile or group must reach to be among the best `k` so far."""
        scores = self.scores()
        return float(np.partition(scores, -self.k)[-self.k]) if len(scores) >= self.k else -np.inf

    def best(self) -> tuple[Integers, Vectors]:
        """The ids of the best `k` tiles, or of the best groups' best tiles, and their scores."""
        scores = self.scores()
        leading = np.flatnonzero((scores >= self.cutoff()) & (scores > -np.inf))
        best = leading[np.argsort(-scores[leading], kind="stable")[: self.k]]
        return self.snapshot.ids_at(self._places[best]), scores[best]

    def telling_queries(self, groups: Integers) -> Integers:
        """For each of the best `groups`, the query by which it most outdoes the other groups.

        Its highest cosine would not do: that is mostly of fat or glass, which every case has.
        """
        seen = np.flatnonzero(self.scores() > -np.inf)
        rivals = np.setdiff1d(seen, groups)
        rivals = rivals if len(rivals) >= _FEWEST_RIVALS else seen
        usual = np.quantile(self._nearest[rivals[evenly(len(rivals), _MOST_RIVALS)]], 0.75, axis=0)
        leads = self._nearest[groups] - (usual if len(seen) >= _FEWEST_RIVALS else 0)
        return np.asarray((leads * self.weights).argmax(axis=1))

    def _keep_best_tiles(self, places: Integers, scores: Vectors) -> None:
        hopeful = scores >= self.cutoff()
        places = np.concatenate([self._places, places[hopeful]])
        scores = np.concatenate([self._scores, scores[hopeful]])
        order = np.lexsort((places, -scores))
        order = order[np.sort(np.unique(places[order], return_index=True)[1])][: self.k]
        self._places, self._scores = places[order], scores[order]
