"""Novelty detection: whether a query is unlike a collection, or merely from a new patient.

The best cosine cannot tell, as something is always nearest. A novel image differs in directions in
which the collection's tiles hardly vary, and its Mahalanobis distance shows that. Pale tissue is
far out too, so the distance is divided by that of the tiles which the query resembles most.
"""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from pathembed.stats.folds import assign_folds
from pathembed.store.cache import Arrays, Cache
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Floats, Integers, Vectors, unit_rows

_SAMPLED_RUNS, _RUN_TILES = 2048, 2
_FEWEST_CASES, _FEWEST_TILES = 3, 20
_RELIABLE_TILES = 150
_FOLDS = 5
_CASES_REMEMBERED = 2
_NEIGHBOURS = 20
_LEAST_SHRINKAGE = 0.02
_PASSED_PERCENT = 98
# A phone and an eyepiece move any tissue a little further out.
_PHOTO_ALLOWANCE = 1.1


@dataclass(frozen=True, eq=False)
class NoveltyDetector:
    """Fitted to a sample of `tiles`, each with its own Mahalanobis distance in `distances`.

    `limit` is the relative distance that nearly all tiles of held-out cases stay under.
    """

    mean: Vectors
    whitening: Vectors
    tiles: Vectors
    distances: Vectors
    limit: Floats

    @property
    def is_reliable(self) -> bool:
        return len(self.tiles) >= _RELIABLE_TILES

    def novelty(self, features: Vectors) -> Floats:
        """Each vector's relative distance as a multiple of `limit`. Above 1 is novel."""
        centred = unit_rows(features) - self.mean
        count = min(_NEIGHBOURS, len(self.tiles))
        nearest = np.argpartition(-centred @ self.tiles.T, count - 1)[:, :count]
        usual = np.maximum(self.distances[nearest].mean(axis=1), 1e-6)
        return np.asarray(np.linalg.norm(centred @ self.whitening, axis=1) / usual / self.limit)

    def knows(self, features: Vectors, *, photo: bool = False) -> bool:
        """Whether most of the tiles of one image or slide are like the collection's."""
        return bool(np.median(self.novelty(features)) <= (_PHOTO_ALLOWANCE if photo else 1))

    @classmethod
    def fit(cls, features: Vectors, cases: Integers) -> Self:
        units, folds = unit_rows(features), assign_folds(cases, np.zeros_like(cases), _FOLDS)
        shrinkage = max(_LEAST_SHRINKAGE, units.shape[1] / (units.shape[1] + 12 * len(units)))
        held_out = [
            cls._of(units[folds != fold], shrinkage, 1).novelty(units[folds == fold])
            for fold in np.unique(folds)
        ]
        limit = np.percentile(np.concatenate(held_out), _PASSED_PERCENT, method="higher")
        return cls._of(units, shrinkage, float(limit))

    @classmethod
    def _of(cls, units: Vectors, shrinkage: float, limit: float) -> Self:
        mean = units.mean(axis=0)
        centred = units - mean
        scatter = (centred.T @ centred).astype(np.float64) / len(units)
        level = max(np.trace(scatter), 1e-9) / len(scatter)
        scatter = (1 - shrinkage) * scatter + shrinkage * level * np.eye(len(scatter))
        whitening = np.linalg.inv(np.linalg.cholesky(scatter)).T.astype(np.float32)
        # Each tile's distance as if it had been left out of the fit, which in a small collection is
        # much larger.
        squares = np.square(centred @ whitening).sum(axis=1)
        leverage = (1 - shrinkage) * squares / max(len(units) - 1, 1)
        distances = np.sqrt(squares / np.maximum(1 - leverage, 1e-4))
        return cls(mean, whitening, unit_rows(centred), distances, np.array(max(limit, 1e-6)))


def novelty_detector(snapshot: Snapshot, without_case: str | None = None) -> NoveltyDetector | None:
    """The collection's detector, perhaps fitted without one case. None if there is too little."""

    def fit() -> Arrays:
        ids = snapshot.spread_ids(_SAMPLED_RUNS, _RUN_TILES)
        owners = snapshot.owners(ids)
        cases, kept = snapshot.cases[owners], snapshot.of_other_cases(without_case)[owners]
        if kept.sum() < _FEWEST_TILES or len(np.unique(cases[kept])) < _FEWEST_CASES:
            return {}
        return vars(NoveltyDetector.fit(snapshot.vectors(ids[kept]), cases[kept]))

    def stored() -> Arrays:
        return snapshot.stored("novelty-1", fit, snapshot.cases.tolist())

    if without_case:  # These are large, so only a few are kept.
        recent = snapshot.cached("novelty without a case", partial(Cache, _CASES_REMEMBERED))
        arrays = recent.get(without_case, fit)
    else:
        arrays = snapshot.cached("novelty", stored)
    return NoveltyDetector(**arrays) if arrays else None
