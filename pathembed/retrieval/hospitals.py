"""Telling what a diagnosis does to a vector from what its hospital's stain and scanner do."""

from dataclasses import dataclass

import numpy as np

from pathembed.retrieval.examples import Examples, ranks_better
from pathembed.retrieval.ranking import Space
from pathembed.stats.folds import assign_folds
from pathembed.support.arrays import Integers, Mask, Vectors, numbered, row_lengths, unit_rows

_FOLDS = 5
# A hospital is held out whole only if this share of each of its diagnoses remains to learn from.
_LEAST_LEFT = 0.2
_NEARLY_ALL = 0.9
_MOST_DIRECTIONS = 32
# A direction keeps half its variance once hospitals differ along it by this share of the rest.
_TOLERATED = 0.25


def confounded(examples: Examples) -> Mask:
    """The classes that cannot be told from a hospital.

    They come from one hospital, which shares no class with any other. If that hospital has nearly
    all cases, its classes are taken as an atlas of one hospital, with a few visitors.
    """
    present = (counts := examples.cases_by_hospital()) > 0
    isolated = ~present[present.sum(axis=1) > 1].any(axis=0)
    is_main = counts.sum(axis=0) >= _NEARLY_ALL * counts.sum()
    return np.asarray(present[:, isolated & ~is_main].any(axis=1))


def folds_of(examples: Examples) -> Integers:
    """Folds that hold out hospitals. One that a diagnosis depends on is split by case instead."""
    counts = examples.cases_by_hospital()
    totals = counts.sum(axis=1, keepdims=True)
    needed = (totals - counts < _LEAST_LEFT * totals)[examples.classes, examples.hospitals]
    by_case = np.isin(examples.cases, examples.cases[needed])
    units = np.where(by_case, counts.shape[1] + examples.cases, examples.hospitals)
    return assign_folds(units, examples.classes, _FOLDS)


def folds_with_several_hospitals(examples: Examples) -> Integers:
    """For learning how hospitals differ. One alone cannot show that, so two are split by case."""
    if len(np.unique(examples.hospitals)) > 2:
        return folds_of(examples)
    return assign_folds(examples.cases, examples.classes, _FOLDS)


def class_and_hospital_effects(examples: Examples, vectors: Vectors) -> tuple[Vectors, Vectors]:
    """A row for each class and one for each hospital, whose sums fit the `vectors` best.

    So classes are compared within a hospital wherever that is possible. The hospitals are random
    effects, and are expected to differ as much as two cases do.
    """
    from scipy.sparse import csr_array

    counts, rows = examples.cases_by_hospital(), np.arange(len(examples))
    cells = numbered(examples.hospitals * examples.count + examples.classes)
    weights = counts[examples.classes, examples.hospitals] / np.bincount(cells)[cells]
    terms = np.r_[examples.classes, examples.count + examples.hospitals], np.r_[rows, rows]
    sums = csr_array(
        (np.tile(weights, 2).astype(np.float32), terms), (sum(counts.shape), len(rows))
    )
    of_classes, of_hospitals = np.diag(counts.sum(axis=1).clip(1)), np.diag(counts.sum(axis=0) + 1)
    effects = np.linalg.solve(
        np.block([[of_classes, counts], [counts.T, of_hospitals]]), sums @ vectors
    ).astype(np.float32)
    return effects[: examples.count], effects[examples.count :]


@dataclass(frozen=True)
class CorrectedSpace(Space):
    """The centred space, with only a share `kept` of the `directions` in which hospitals differ.

    Queries and stored tiles are treated alike, so a query's hospital need not be known.
    """

    directions: Vectors
    kept: Vectors

    def project(self, features: Vectors) -> Vectors:
        return unit_rows(self._damped(unit_rows(features) - self.centre))

    def cosines(self, features: Vectors, queries: Vectors, ids: Integers) -> Vectors:
        features *= 1 / row_lengths(features)
        features -= self.centre
        lost = np.square(features @ self.directions.T) @ (1 - self.kept**2)
        lengths = np.sqrt(np.maximum(row_lengths(features) ** 2 - lost[:, None], 1e-12))
        return np.asarray(features @ self._damped(queries).T / lengths)

    def probes(self, queries: Vectors) -> Vectors:
        return super().probes(unit_rows(self._damped(queries)))

    def _damped(self, vectors: Vectors) -> Vectors:
        return np.asarray(vectors - vectors @ self.directions.T * (1 - self.kept) @ self.directions)


def corrected_space(examples: Examples, space: Space) -> CorrectedSpace | None:
    """A correction for hospitals, if held-out ones find their diagnosis more often with it."""
    if not np.ptp(examples.hospitals):
        return None

    def reranked(fold: int, asked: Examples, stored: Examples) -> Vectors:
        tried = _correction(stored, space)
        return np.asarray(tried.project(asked.units) @ tried.project(stored.units).T)

    vectors, folds = space.project(examples.units), folds_with_several_hospitals(examples)
    helps = ranks_better(examples, vectors, folds, reranked, across_hospitals=True)
    return _correction(examples, space) if helps else None


def _correction(examples: Examples, space: Space) -> CorrectedSpace:
    vectors = space.project(examples.units)
    means, effects = class_and_hospital_effects(examples, vectors)
    seen = effects[np.unique(examples.hospitals)]
    _, spreads, directions = np.linalg.svd(seen / len(seen) ** 0.5, full_matrices=False)
    spreads, directions = spreads[:_MOST_DIRECTIONS], directions[:_MOST_DIRECTIONS]
    rest = ((vectors - means[examples.classes] - effects[examples.hospitals]) @ directions.T).var(0)
    kept = (1 + spreads**2 / np.maximum(_TOLERATED * rest, 1e-9)) ** -0.5
    return CorrectedSpace(space.centre, directions, kept.astype(np.float32))
