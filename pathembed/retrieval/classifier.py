"""A calibrated linear classifier of diagnoses, and the coordinates that it adds for ranking.

Every diagnosis weighs the same, however many cases it has. The probabilities are calibrated on
held-out cases.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from pathembed.stats.folds import assign_folds
from pathembed.stats.linear import case_weights, fit_linear
from pathembed.support.arrays import Floats, Integers, Mask, Vectors, evenly, numbered

MOST_TILES = 24_000
FEWEST_OF_A_CLASS = 200
"""`MOST_TILES` is shared among the diagnoses, but each may have this many."""
BAG_SIZES = (1, 4, 16, 64)
_FOLDS = 5
_CHECKED_TILES = 3000
# When a stored tile is ranked, its known diagnosis gets this share of its probabilities.
_OWN_LABEL = 0.15
# The share of a learned cosine that comes from the diagnosis. The rest comes from likeness.
_DIAGNOSIS_SHARE = 0.6
# The learned ranking is used by default if it adds more than this many right hits in ten.
_WORTHWHILE_GAIN = 0.1


@dataclass(frozen=True, eq=False)
class DiagnosisClassifier:
    """Classifies vectors from `Space.project`. `cases` counts each diagnosis's training cases.

    A diagnosis without cases has a probability of zero. `calibration` has a row for each of
    `BAG_SIZES`: the factor on the logits, a bonus for diagnoses of few cases, and the share of
    probability that is spread evenly. `gain` is how many more of ten hits had the right diagnosis
    on held-out cases, when they were ranked by `project`.
    """

    weights: Vectors
    offsets: Vectors
    cases: Integers
    calibration: Floats
    gain: Floats

    @property
    def helps(self) -> bool:
        return bool(self.gain > _WORTHWHILE_GAIN)

    def evidence(self, vectors: Vectors) -> Vectors:
        """Logits, before calibration. Those of several tiles may be averaged."""
        return np.asarray(vectors @ self.weights + self.offsets, np.float32)

    def probabilities(self, evidence: Vectors, samples: float = 1) -> Vectors:
        """The probabilities, where `evidence` is the mean over `samples` independent tiles."""
        sizes = np.log(BAG_SIZES)
        settings = [np.interp(np.log(samples), sizes, column) for column in self.calibration.T]
        return _calibrated(evidence, self.cases, np.array(settings))

    def project(self, vectors: Vectors, classes: Integers | None = None) -> Vectors:
        """Unit vectors whose cosine blends likeness with agreement about the diagnosis."""
        return _with_diagnoses(vectors, self.probabilities(self.evidence(vectors)), classes)

    @classmethod
    def fit(cls, vectors: Vectors, classes: Integers, cases: Integers, count: int) -> Self:
        """Fit and calibrate it. `classes` are numbers below `count`, and `cases` make the folds."""
        held_out = np.zeros((len(vectors), count), np.float32)
        support = np.zeros((len(vectors), count), np.int64)
        folds, models = assign_folds(cases, classes, _FOLDS), {}
        for fold in np.unique(folds).tolist() if folds.any() else ():
            ours = folds == fold
            models[fold] = _discriminant(vectors[~ours], classes[~ours], cases[~ours], count)
            weights, offsets, support[ours] = models[fold]
            held_out[ours] = vectors[ours] @ weights + offsets
        known = support[np.arange(len(classes)), classes] > 0
        groups = numbered(cases * count + classes)
        tested = held_out[known], support[known], classes[known], groups[known]
        bags = (_sample_bags(*tested, size) for size in BAG_SIZES)
        calibration = np.array([_fit_calibration(*of_size) for of_size in bags])
        tried = {fold: cls(*model, calibration, np.array(0.0)) for fold, model in models.items()}
        gain = _ranking_gain(tried, vectors, classes, folds, known)
        return cls(*_discriminant(vectors, classes, cases, count), calibration, np.array(gain))


def tiles_per_class(count: int) -> int:
    """How many tiles of each diagnosis to learn from, if there are `count` diagnoses."""
    return max(FEWEST_OF_A_CLASS, MOST_TILES // max(count, 1))


def balanced_sample(classes: Integers, most: int) -> Integers:
    """Row numbers in rising order, with at most `most` of each class."""
    members = (np.flatnonzero(classes == number) for number in np.unique(classes))
    return np.sort(np.concatenate([rows[evenly(len(rows), most)] for rows in members]))


def class_weights(classes: Integers) -> Floats:
    """Weights that sum to one, with an equal share for each class."""
    counts = np.bincount(classes)
    return np.asarray(1 / counts[classes] / np.count_nonzero(counts))


def _discriminant(
    vectors: Vectors, classes: Integers, cases: Integers, count: int
) -> tuple[Vectors, Vectors, Integers]:
    """The weights, the biases, and how many cases each diagnosis has."""
    linear = fit_linear(vectors, classes, count, case_weights(classes, cases))
    support = np.bincount(np.unique(cases * count + classes) % count, minlength=count)
    return linear.weights, linear.biases, support


def _calibrated(evidence: Vectors, cases: Integers, settings: Floats) -> Vectors:
    """Logits as probabilities, under one row of `calibration`.

    A diagnosis of few cases gets a bonus, since its mean is imprecise, which lowers its logits.
    """
    sharpness, bonus, doubt = settings.astype(np.float32)
    present = cases > 0
    logits = sharpness * evidence + (bonus / np.maximum(cases, 1)).astype(np.float32)
    logits = np.where(present, logits, -np.inf)
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    even = (present / present.sum(axis=-1, keepdims=True)).astype(np.float32)
    return np.asarray((1 - doubt) * odds / odds.sum(axis=-1, keepdims=True) + doubt * even)


def _sample_bags(
    evidence: Vectors, support: Integers, classes: Integers, groups: Integers, size: int
) -> tuple[Vectors, Integers, Integers, int]:
    """Many bags, each the mean evidence of `size` tiles of one case and diagnosis."""
    if not len(classes):
        return evidence, support, classes, 0
    firsts = balanced_sample(classes, _CHECKED_TILES // len(np.unique(classes)) + 1)
    order = np.argsort(groups, kind="stable")
    starts = np.searchsorted(groups[order], groups[firsts])
    counts = np.bincount(groups)[groups[firsts]]
    draws = np.random.default_rng(0).integers(counts[:, None], size=(len(firsts), size - 1))
    rows = np.column_stack([firsts, order[starts[:, None] + draws]])
    return evidence[rows].mean(axis=1), support[firsts], classes[firsts], len(np.unique(groups))


def _fit_calibration(
    evidence: Vectors, support: Integers, classes: Integers, groups: int
) -> Floats:
    from scipy.optimize import minimize

    if not groups:  # No case could be held out, so all diagnoses get the same probability.
        return np.array([0.0, 0.0, 1.0])
    rows, weights = np.arange(len(classes)), class_weights(classes)
    unit = float(evidence.std(axis=1).mean()) or 1.0

    def loss(point: Floats) -> float:
        settings = point / (unit, 1, 1)
        right = _calibrated(evidence, support, settings)[rows, classes].astype(np.float64)
        return float(-weights @ np.log(right + 1e-9) + point[1] ** 2 / (50 * groups))

    # The even share has a floor, since being right on a few cases does not show that the classifier
    # always is.
    bounds = [(0, 20), (0, 30), (2 / (groups + 2), 1)]
    start = np.array([1, 0.1, max(0.1, bounds[2][0])])
    found = minimize(loss, start, method="L-BFGS-B", bounds=bounds, options={"eps": 1e-3}).x
    return np.asarray(found / (unit, 1, 1))


def _with_diagnoses(vectors: Vectors, probabilities: Vectors, classes: Integers | None) -> Vectors:
    if classes is not None:
        labelled = np.flatnonzero(classes >= 0)
        probabilities[labelled] *= 1 - _OWN_LABEL
        probabilities[labelled, classes[labelled]] += _OWN_LABEL
    parts = (1 - _DIAGNOSIS_SHARE) ** 0.5 * vectors, np.sqrt(_DIAGNOSIS_SHARE * probabilities)
    return np.hstack(parts, dtype=np.float32)


def _ranking_gain(
    models: Mapping[int, DiagnosisClassifier],
    vectors: Vectors,
    classes: Integers,
    folds: Integers,
    known: Mask,
) -> float:
    """How many more of ten hits are right with the learned ranking than with the usual one."""
    rows = balanced_sample(classes, _CHECKED_TILES // len(np.unique(classes)) + 1)
    vectors, classes, folds, known = vectors[rows], classes[rows], folds[rows], known[rows]
    gains = np.zeros(len(rows))
    for fold, model in models.items():
        asked, stored = folds == fold, folds != fold
        if not (k := min(10, stored.sum() // len(np.unique(classes)))):
            continue
        learned = model.project(vectors[asked]) @ model.project(vectors[stored], classes[stored]).T
        for sign, scores in ((1, learned), (-1, vectors[asked] @ vectors[stored].T)):
            hits = classes[stored][np.argpartition(-scores, k - 1)[:, :k]]
            gains[asked] += sign * 10 * (hits == classes[asked, None]).mean(axis=1)
    return float(class_weights(classes[known]) @ gains[known]) if known.any() else 0.0
