"""The metrics of classes, values and survival, with their intervals.

Each is computed for many rows of weights at once, which is what a jackknife asks for and
scikit-learn does not offer. The tests compare them with scikit-learn's.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import harmonic_mean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pathembed.stats import intervals
from pathembed.stats.intervals import Estimate
from pathembed.stats.survival import concordance
from pathembed.support.arrays import Floats, Integers, Mask, Vectors, mean_of_known, ratio

TITLES = {
    "auc": "AUC",
    "balanced_accuracy": "Balanced accuracy",
    "accuracy": "Accuracy",
    "f1": "F1",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "average_precision": "Average precision",
    "brier": "Brier score",
    "pearson": "Pearson's r",
    "mae": "Mean absolute error",
    "c_index": "C-index",
}
HEADLINES = {
    "classify": ("auc", "balanced_accuracy", "accuracy", "f1"),
    "regress": ("pearson", "mae"),
    "survival": ("c_index",),
}
CHANCE = {"classify": 0.5, "regress": 0.0, "survival": 0.5}
OF_A_CLASS = ("sensitivity", "specificity", "auc")
_CLASS_BY_CLASS = ("auc", "balanced_accuracy", "sensitivity", "specificity", "average_precision")


@dataclass(frozen=True, eq=False)
class Predictions:
    """One model's answers for some bags.

    `cases` number the patients, and `units` what an interval counts: the patients again, or their
    hospitals. For a value or a risk, `probabilities` is that one column, and `predicted` is 1 for a
    high risk.
    """

    targets: NDArray[Any]
    probabilities: Vectors
    predicted: Integers
    cases: Integers
    units: Integers
    task: str = "classify"
    events: Mask | None = None

    def __getitem__(self, rows: Integers | Mask) -> "Predictions":
        arrays: Any = {k: v[rows] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **arrays)

    @classmethod
    def pooled(cls, parts: Sequence["Predictions"]) -> "Predictions":
        names = [k for k, v in vars(parts[0]).items() if isinstance(v, np.ndarray)]
        arrays: Any = {k: np.concatenate([getattr(part, k) for part in parts]) for k in names}
        return replace(parts[0], **arrays)


def predict(probabilities: Vectors, positive: int | None, threshold: float | None) -> Integers:
    """With two classes, the positive one from `threshold` up; else the likeliest."""
    if probabilities.shape[1] == 1:
        return (probabilities[:, 0] >= (threshold or 0)).astype(np.int64)
    if positive is None or threshold is None:
        return np.asarray(probabilities.argmax(axis=1))
    return np.where(probabilities[:, positive].astype(float) >= threshold, positive, 1 - positive)


def fit_threshold(targets: Integers, probabilities: Vectors, positive: int | None) -> float | None:
    """The cut with the best Youden index, midway between two scores; of equals, nearest 0.5."""
    if positive is None:
        return None
    from sklearn.metrics import roc_curve  # It takes a second to import, and scoring does without.

    scores = probabilities[:, positive].astype(float)
    false, true, levels = roc_curve(targets == positive, scores, drop_intermediate=False)
    youden, cuts = (true - false)[1:-1], (levels[1:-1] + levels[2:]) / 2
    if youden.max(initial=0) <= 0:
        return 0.5
    best = cuts[np.isclose(youden, youden.max())]
    return float(best[np.abs(best - 0.5).argmin()])


def auc(targets: Integers, probabilities: Vectors, weights: Floats | None = None) -> Floats:
    """One-vs-rest AUC, averaged over the classes present, for each row of slide `weights`."""
    weights = np.ones((1, len(targets))) if weights is None else weights
    areas = []
    for target in np.unique(targets):
        scores, inside = probabilities[:, target], targets == target
        others = np.flatnonzero(~inside)[np.argsort(scores[~inside])]
        below = np.pad(weights[:, others].cumsum(axis=1), ((0, 0), (1, 0)))
        under = np.searchsorted(scores[others], scores[inside], "left")
        up_to = np.searchsorted(scores[others], scores[inside], "right")
        wins = (weights[:, inside] * (below[:, under] + below[:, up_to]) / 2).sum(axis=1)
        areas.append(ratio(wins, weights[:, inside].sum(axis=1) * below[:, -1]))
    return mean_of_known(np.array(areas), axis=0)


def _of_classes(
    predictions: Predictions, positive: int | None, weights: Floats
) -> dict[str, Floats]:
    """With a single class there is only the accuracy."""
    targets, probabilities = predictions.targets, predictions.probabilities
    present = np.unique(targets)
    actual, called = targets[:, None] == present, predictions.predicted[:, None] == present
    hits, members, calls = weights @ (actual & called), weights @ actual, weights @ called
    accuracy = ratio(hits.sum(axis=1), weights.sum(axis=1))
    if len(present) == 1:
        return {"accuracy": accuracy}
    f1 = ratio(2 * hits, members + calls)
    if positive is not None:
        # Both columns then rank alike, even where float32 rounds one of them to 1.
        probabilities = probabilities[:, [positive]] * np.where(present == positive, 1, -1)
    return {
        "auc": auc(targets, probabilities, weights),
        "balanced_accuracy": mean_of_known(ratio(hits, members), axis=1),
        "accuracy": accuracy,
        "f1": mean_of_known(f1, axis=1) if positive is None else f1[:, positive],
    }


def _of_probabilities(
    found: Predictions, positive: int | None, weights: Floats
) -> dict[str, Floats]:
    errors = np.square(found.probabilities - np.eye(found.probabilities.shape[1])[found.targets])
    brier = errors.sum(axis=1) if positive is None else errors[:, positive]
    measured = {"brier": ratio(weights @ brier, weights.sum(axis=1))}
    if positive is None or len(set(found.targets)) < 2:
        return measured
    ours, right = found.targets == positive, found.predicted == found.targets
    for name, side in (("sensitivity", ours), ("specificity", ~ours)):
        measured[name] = ratio(weights @ (side & right), weights @ side)
    scores = found.probabilities[:, positive]
    order = np.argsort(-scores)
    called = np.searchsorted(-scores[order], -scores[ours], "right") - 1
    hits, calls = (
        series[:, order].cumsum(axis=1)[:, called] for series in (weights * ours, weights)
    )
    precision = ratio((weights[:, ours] * hits / calls.clip(1e-9)).sum(axis=1), weights @ ours)
    return measured | {"average_precision": precision}


def _of_values(truths: Floats, values: Floats, weights: Floats) -> dict[str, Floats]:
    shares = ratio(weights, weights.sum(axis=1, keepdims=True))
    measured = {"mae": shares @ np.abs(values - truths)}
    if not (np.ptp(truths) and np.ptp(values)):
        return measured
    x, y = (series - (shares @ series)[:, None] for series in (truths, values))
    xy, xx, yy = ((shares * product).sum(axis=1) for product in (x * y, x * x, y * y))
    return {"pearson": ratio(xy, np.sqrt(xx * yy)), **measured}


def weighted_metrics(
    found: Predictions, positive: int | None, weights: Floats
) -> dict[str, Floats]:
    """Each metric that these predictions have, for each row of bag `weights`."""
    if found.task == "classify":
        return _of_classes(found, positive, weights) | _of_probabilities(found, positive, weights)
    outputs = found.probabilities[:, 0]
    if found.events is None:
        return _of_values(found.targets, outputs.astype(float), weights)
    index = concordance(found.targets, found.events, outputs, weights)
    return {} if np.isnan(index[0]) else {"c_index": index}


def measure(found: Predictions, positive: int | None) -> dict[str, float]:
    """Each metric that these predictions have."""
    measured = weighted_metrics(found, positive, np.ones((1, len(found.targets))))
    return {name: float(values[0]) for name, values in measured.items()}


def estimates(folds: Sequence[Predictions], positive: int | None) -> dict[str, Estimate]:
    """Each metric's mean over the folds, with its interval."""
    return _widest(_estimates(each, positive) for (each,) in _by_each_unit(folds))


def by_class(folds: Sequence[Predictions]) -> dict[int, dict[str, Estimate]]:
    """The sensitivity, specificity and AUC of each class that occurs, against all others."""

    def against_rest(found: Predictions, target: int) -> Predictions:
        chances = found.probabilities[:, target]
        truths, calls = (1 * (side == target) for side in (found.targets, found.predicted))
        both = np.column_stack([1 - chances, chances])
        return replace(found, targets=truths, probabilities=both, predicted=calls)

    classes = np.unique(Predictions.pooled(folds).targets).tolist()
    found = {at: estimates([against_rest(fold, at) for fold in folds], 1) for at in classes}
    return {at: {name: found[at][name] for name in OF_A_CLASS if name in found[at]} for at in found}


def _by_each_unit(*models: Sequence[Predictions]) -> Iterator[Sequence[Sequence[Predictions]]]:
    """The models' folds as they are, and if their units are hospitals, also with patients as units.

    A few hospitals can agree by chance, but never tell more than their patients do.
    """
    yield models
    pooled = Predictions.pooled(models[0])
    if len(np.unique(pooled.units)) < len(np.unique(pooled.cases)):
        yield [[replace(fold, units=fold.cases) for fold in folds] for folds in models]


def _widest(tries: Iterable[dict[str, Estimate]]) -> dict[str, Estimate]:
    found = list(tries)

    def spanning(name: str) -> Estimate:
        ends = [end for each in found for end in each[name].interval or ()]
        return Estimate(found[0][name].value, min(ends, default=None), max(ends, default=None))

    return {name: spanning(name) for name in found[0]}


def _estimates(folds: Sequence[Predictions], positive: int | None) -> dict[str, Estimate]:
    pooled = Predictions.pooled(folds)
    cases = _independent_cases(pooled, positive)

    def estimate(name: str, replicates: Floats) -> Estimate:
        if name == "pearson":
            return intervals.correlation(replicates)
        if name == "mae":
            return intervals.positive_mean(replicates)
        if name == "brier":  # Summed over more than two classes, it reaches 2.
            top = 2 if positive is None else 1
            return intervals.bounded_mean(replicates / top, cases["accuracy"]).scaled(top)
        return intervals.proportion(replicates, cases[name])

    found = _replicates(folds, positive, np.unique(pooled.units))
    return {name: estimate(name, replicates) for name, replicates in found.items()}


def differences(
    first: Sequence[Predictions], second: Sequence[Predictions], positive: int | None
) -> dict[str, Estimate]:
    """The first model's metrics less the second's, paired by `units`. Their folds may differ."""
    pairs = _by_each_unit(first, second)
    return _widest(_differences(ours, theirs, positive) for ours, theirs in pairs)


def _differences(
    first: Sequence[Predictions], second: Sequence[Predictions], positive: int | None
) -> dict[str, Estimate]:
    units = np.unique(Predictions.pooled([*first, *second]).units)
    ours, theirs = _replicates(first, positive, units), _replicates(second, positive, units)
    cases = _independent_cases(Predictions.pooled(first), positive)
    return {
        name: intervals.difference(ours[name] - theirs[name], cases.get(name))
        for name in ours
        if name in theirs
    }


def _replicates(
    folds: Sequence[Predictions], positive: int | None, units: Integers
) -> dict[str, Floats]:
    """Each metric's mean over the folds that have it, under the jackknife's weights."""
    weights, by_name = intervals.leave_one_out(len(units)), defaultdict(list)
    for fold in folds:
        measured = weighted_metrics(fold, positive, weights[:, units.searchsorted(fold.units)])
        for name, replicates in measured.items():
            classes = fold.targets if name in _CLASS_BY_CLASS else np.zeros(len(fold.units))
            peers = len(set(zip(fold.units, classes, strict=True))) / len(set(classes))
            by_name[name].append(intervals.within_stratum(replicates, peers))
    known = (name for name in TITLES if name in by_name)
    return {name: mean_of_known(np.array(by_name[name]), axis=0) for name in known}


def _independent_cases(found: Predictions, positive: int | None) -> dict[str, float]:
    """For each proportion, how many cases that are right or wrong would be as sure of it."""
    if found.task == "regress":
        return {}
    everyone = len(np.unique(found.cases))
    if found.events is not None:
        # An event is ranked against many others, which in simulations is worth up to four cases.
        return {"c_index": len(np.unique(found.cases[found.events])) * min(4, everyone / 2)}
    counts = {
        target: len(set(found.cases[found.targets == target])) for target in set(found.targets)
    }
    balanced = len(counts) * harmonic_mean(list(counts.values()))
    ranked = [_worth_of_pairs(count, max(1, everyone - count)) for count in counts.values()]
    positives = counts.get(positive, 0)
    return {
        "auc": len(counts) / 2 * harmonic_mean(ranked),
        "balanced_accuracy": balanced,
        "accuracy": everyone,
        "f1": balanced,
        "sensitivity": positives,
        "specificity": max(1, everyone - positives),
        "average_precision": min(ranked),
    }


def _worth_of_pairs(first: int, second: int) -> float:
    """For a ranking of two groups, by Newcombe's (2006) variance of an AUC that is near 1."""
    return first * second / (1 + ((first + second) / 2 - 1) / 2)
