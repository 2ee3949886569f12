"""Novelty detection: whether a query is unlike some tiles, or merely from a new patient.

The best cosine cannot tell, as something is always nearest. A novel image differs in directions in
which the tiles hardly vary, and its Mahalanobis distance shows that. Pale tissue is far out too, so
the distance is divided by that of the tiles which the query resembles most.
"""

from dataclasses import dataclass, replace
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
_QUERIES_AT_ONCE = 2048
_PASSED_PERCENT = 98
# Other organs differ in stain too. With more of this share, many of them would pass.
_VARIATIONS_SHARE = 0.1
PHOTO_ALLOWANCE = 1.05
"""A phone and an eyepiece move any tissue a little further out."""


@dataclass(frozen=True, eq=False)
class NoveltyDetector:
    """Fitted to a sample of `tiles`, each with its own Mahalanobis distance in `distances`."""

    mean: Vectors
    whitening: Vectors
    tiles: Vectors
    distances: Vectors

    @property
    def is_reliable(self) -> bool:
        return len(self.tiles) >= _RELIABLE_TILES

    def novelty(self, features: Vectors) -> Floats:
        """Each vector's distance, over that of its nearest tiles."""
        centred, count = unit_rows(features) - self.mean, min(_NEIGHBOURS, len(self.tiles))
        blocks = np.array_split(centred, len(centred) // _QUERIES_AT_ONCE + 1)
        nearest = [np.argpartition(-block @ self.tiles.T, count - 1)[:, :count] for block in blocks]
        usual = np.maximum(self.distances[np.concatenate(nearest)].mean(axis=1), 1e-6)
        return np.asarray(np.linalg.norm(centred @ self.whitening, axis=1) / usual)

    def knows(self, features: Vectors, *, photo: bool = False) -> bool:
        """Whether most tiles of an image or slide pass, for a detector from `with_limit`."""
        return bool(np.median(self.novelty(features)) <= (PHOTO_ALLOWANCE if photo else 1))

    @classmethod
    def fit(cls, units: Vectors, variations: Vectors | None = None) -> Self:
        """`variations` are tiles before and after a change that is to be partly allowed for."""
        mean, dim = units.mean(axis=0), units.shape[1]
        centred, shrinkage = units - mean, max(_LEAST_SHRINKAGE, dim / (dim + 12 * len(units)))
        scatter = (centred.T @ centred).astype(np.float64) / len(units)
        level = max(np.trace(scatter), 1e-9) / dim
        if variations is not None and len(changes := variations[1] - variations[0]):
            scatter += _VARIATIONS_SHARE * changes.T @ changes / len(changes)
        lower = np.linalg.cholesky((1 - shrinkage) * scatter + shrinkage * level * np.eye(dim))
        whitening = np.linalg.inv(lower).T.astype(np.float32)
        # Each tile's distance as if it had been left out of the fit, which in a small collection is
        # much larger.
        squares = np.square(centred @ whitening).sum(axis=1)
        leverage = (1 - shrinkage) * squares / max(len(units) - 1, 1)
        distances = np.sqrt(squares / np.maximum(1 - leverage, 1e-4))
        return cls(mean, whitening, unit_rows(centred), distances)

    @classmethod
    def with_limit(
        cls, features: Vectors, cases: Integers, variations: Vectors | None = None
    ) -> Self:
        """One that is scaled so that nearly all tiles of held-out cases stay under 1."""
        units, folds = unit_rows(features), assign_folds(cases, np.zeros_like(cases), _FOLDS)
        held_out = held_out_novelty(units, folds, variations)
        limit = np.percentile(held_out, _PASSED_PERCENT, method="higher")
        fitted = cls.fit(units, variations)
        return replace(fitted, distances=fitted.distances * max(float(limit), 1e-6))


def held_out_novelty(units: Vectors, folds: Integers, variations: Vectors | None) -> Floats:
    """Each tile's novelty to the other folds. It is infinite if there is only one."""
    novelty = np.full(len(units), np.inf)
    for fold in np.unique(folds) if folds.any() else ():
        ours = folds == fold
        novelty[ours] = NoveltyDetector.fit(units[~ours], variations).novelty(units[ours])
    return novelty


def novelty_detector(
    snapshot: Snapshot, without_case: str | None = None, variations: Vectors | None = None
) -> NoveltyDetector | None:
    """The detector of all of a collection's tiles, labelled or not. None if there are too few."""
    name = "novelty-2" if variations is None else "novelty-with-variations-1"

    def fit() -> Arrays:
        ids = snapshot.spread_ids(_SAMPLED_RUNS, _RUN_TILES)
        owners = snapshot.owners(ids)
        cases, kept = snapshot.cases[owners], snapshot.of_other_cases(without_case)[owners]
        if kept.sum() < _FEWEST_TILES or len(np.unique(cases[kept])) < _FEWEST_CASES:
            return {}
        features = snapshot.vectors(ids[kept])
        return vars(NoveltyDetector.with_limit(features, cases[kept], variations))

    def stored() -> Arrays:
        given = snapshot.cases.tolist(), variations is not None and variations[..., 0].tolist()
        return snapshot.stored(name, fit, given)

    if without_case:  # These are large, so only a few are kept.
        recent = snapshot.cached((name, "without a case"), partial(Cache, _CASES_REMEMBERED))
        arrays = recent.get(without_case, fit)
    else:
        arrays = snapshot.cached(name, stored)
    return NoveltyDetector(**arrays) if arrays else None
