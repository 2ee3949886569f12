"""From the logits of held-out examples to probabilities, conformal sets and limits of novelty.

A whole slide says more than one tile, so each is fitted for bags of several sizes.
"""

import numpy as np

from pathembed.retrieval.examples import CHECKED_TILES, Examples, balanced_sample
from pathembed.support.arrays import Floats, Integers, Mask, Vectors, numbered

_BAG_SIZES = (1, 4, 16, 64)
_COVERAGE = 0.9
# A few more than nine in ten, as some queries are also lost for showing too little tissue.
_PASSED = 0.93
# With this many cases, a limit for bags rests half on them, and half on that for single tiles.
_CASES_FOR_A_LIMIT = 10


def at_size(by_size: Floats, samples: Floats | float) -> Floats:
    """Values that were fitted for each size of bag, for so many independent tiles."""
    return np.asarray(np.interp(np.log(samples), np.log(_BAG_SIZES), by_size))


def calibrated(evidence: Vectors, cases: Floats, present: Mask, settings: Floats) -> Vectors:
    """Logits as probabilities of the classes that are `present`.

    `settings` are a factor, a bonus, and the share of probability that is spread evenly. The bonus
    goes to classes of few `cases`, whose mean is imprecise, which lowers their logits.
    """
    sharpness, bonus, doubt = settings[..., None].astype(np.float32)
    shifts = (bonus / np.maximum(cases, 1)).astype(np.float32)
    logits = np.where(present, sharpness * (evidence + shifts), -np.inf)
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    even = present / present.sum(axis=-1, keepdims=True, dtype=np.float32)
    blend = (1 - doubt) * odds / odds.sum(axis=-1, keepdims=True) + doubt * even
    return np.asarray(blend, np.float32)


def fit_calibration(
    tested: Examples, evidence: Vectors, cases: Floats, present: Mask
) -> tuple[Floats, Floats]:
    """By size of bag: the settings of `calibrated`, and the least probability that is suggested.

    `cases` must be the same for every row. A fold's own counts would show which class it held out.
    """
    if not len(tested):  # All classes then get the same probability.
        return np.tile([[0.0], [0.0], [1.0]], len(_BAG_SIZES)), np.zeros(len(_BAG_SIZES))
    bags, weights, groups = _bags(tested)
    truths, present = tested.classes[bags[:, 0]], present[bags[:, 0]]
    # As in split conformal prediction, few cases need a margin.
    missed = max(0, 1 - _COVERAGE * (1 + 1 / groups))
    settings, cutoffs = [], []
    for size in _BAG_SIZES:
        means = evidence[bags[:, :size]].mean(axis=1)
        settings.append(_fit_settings(means, cases, present, truths, weights, groups))
        odds = calibrated(means, cases, present, settings[-1])
        right = odds[np.arange(len(odds)), truths]
        # The likeliest class is always suggested, and no other can pass a half.
        needed = np.where(odds.argmax(axis=1) == truths, 0.5, right)
        cutoffs.append(_quantile(needed, missed, weights))
    return np.transpose(settings), np.array(cutoffs)


def fit_limits(tested: Examples, strangeness: Floats) -> Floats:
    """By size of bag, the median strangeness that nearly all held-out bags stay under."""
    if not len(tested):
        return np.full(len(_BAG_SIZES), np.inf)
    bags, weights, _ = _bags(tested)
    medians = (np.median(strangeness[bags[:, :size]], axis=1) for size in _BAG_SIZES)
    limits = np.array([_quantile(values, _PASSED, weights) for values in medians])
    trust = (cases := len(np.unique(tested.cases))) / (cases + _CASES_FOR_A_LIMIT)
    return np.asarray(trust * limits + (1 - trust) * limits[0])


def _quantile(values: Floats, share: float, weights: Floats) -> float:
    return float(np.quantile(values, share, weights=weights, method="inverted_cdf"))


def _bags(tested: Examples) -> tuple[Integers, Floats, int]:
    """Bags of rows of one case and class, with their weights, and how many such groups exist."""
    groups = numbered(tested.cases * tested.count + tested.classes)
    firsts, order = balanced_sample(tested.classes, CHECKED_TILES), np.argsort(groups, stable=True)
    starts, counts = np.searchsorted(groups[order], groups[firsts]), np.bincount(groups)
    shape = len(firsts), _BAG_SIZES[-1] - 1
    draws = np.random.default_rng(0).integers(counts[groups[firsts], None], size=shape)
    bags = np.column_stack([firsts, order[starts[:, None] + draws]])
    return bags, tested[firsts].weights(), len(counts)


def _fit_settings(
    evidence: Vectors, cases: Floats, present: Mask, truths: Integers, weights: Floats, groups: int
) -> Floats:
    from scipy.optimize import minimize

    unit = float(evidence.std(axis=1).mean()) or 1.0
    rows, scales = np.arange(len(truths)), np.array([1 / unit, unit, 1])
    # NumPy sums over a few classes much faster if each lies in one piece.
    evidence, present = np.asfortranarray(evidence), np.asfortranarray(present)
    rarity, even = (1 / np.maximum(cases, 1)).astype(np.float32), 1 / present.sum(axis=1)

    def loss(point: Floats) -> tuple[float, Floats]:
        """The cross-entropy, with a small penalty on the bonus, and its gradient."""
        sharpness, bonus, doubt = point * scales
        odds = calibrated(evidence, cases, present, np.array([sharpness, bonus, 0]))
        own = odds[rows, truths].astype(np.float64)
        right = (1 - doubt) * own + doubt * even + 1e-9
        lead = evidence[rows, truths] - (odds * evidence).sum(axis=1)
        rarer, pull = rarity[truths] - odds @ rarity, (1 - doubt) * own
        slopes = np.array([pull * (lead + bonus * rarer), pull * sharpness * rarer, even - own])
        penalty = np.array([0, point[1] / (50 * groups), 0])
        value = penalty @ point - weights @ np.log(right)
        return float(value), 2 * penalty - scales * (slopes @ (weights / right))

    # The even share has a floor, since being right on a few cases does not show that the classifier
    # always is.
    bounds = [(0, 20), (0, 30), (2 / (groups + 2), 1)]
    start = np.array([1, 0.1, max(0.1, bounds[2][0])])
    found = minimize(loss, start, method="L-BFGS-B", jac=True, bounds=bounds, tol=1e-5).x
    return np.asarray(found * scales)
