"""How often a 95% interval holds the truth, in seeded simulations whose truth is known."""

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binomtest, norm, ttest_1samp

from pathembed.stats.folds import assign_folds
from pathembed.stats.intervals import bounded_mean, difference, mean_over_classes
from pathembed.stats.metrics import Predictions, differences, estimates

RUNS = 1000


def assert_covers(found, truth):
    assert 92 <= round(100 * np.mean([each.low <= truth <= each.high for each in found])) <= 98


def classified(targets, scores, units=None, folds=None):
    cases, chances = np.arange(len(targets)), expit(scores)
    answers = np.column_stack([1 - chances, chances]), (scores > 0).astype(int)
    found = Predictions(targets, *answers, cases, cases if units is None else units)
    return [found] if folds is None else [found[folds == fold] for fold in np.unique(folds)]


@pytest.mark.parametrize(
    ("patients", "hospitals", "folds"),
    [
        (20, 0, 1),
        (20, 0, 5),
        pytest.param(100, 0, 5, marks=pytest.mark.slow),
        (120, 3, 3),
        (200, 5, 5),
        pytest.param(200, 5, 1, marks=pytest.mark.slow),
    ],
)
def test_a_classifier_and_its_difference_from_another(patients, hospitals, folds):
    """Scores are normal, and the classes lie `gap` apart. Each hospital has a gap of its own."""
    random, targets = np.random.default_rng(0), np.arange(patients) % 2
    pairs, gap, spread = np.arange(patients) // 2, 1.0, 0.5 * bool(hospitals)
    units = pairs % hospitals if hospitals else np.arange(patients)
    found, gains = [], []
    for _ in range(RUNS):
        signal = (gap + spread * random.normal(size=patients)[units]) * (targets - 0.5)
        noise, other = random.normal(size=(2, patients))
        good = classified(targets, signal + noise, units, pairs % folds)
        poor = classified(targets, signal / 2 + 0.6 * noise + 0.8 * other, units, pairs % folds)
        found.append(estimates(good, 1))
        gains.append(differences(good, poor, 1))

    def auc(share):
        # Within a fold of one hospital, both patients of a pair have that hospital's gap.
        shared = 1 if folds == hospitals else 0.5
        return norm.cdf(share * gap / np.sqrt(2 + shared * (share * spread) ** 2))

    def accuracy(share):
        return norm.cdf(share * gap / 2 / np.sqrt(1 + (share * spread / 2) ** 2))

    for name, truth in (("auc", auc), ("accuracy", accuracy), ("balanced_accuracy", accuracy)):
        assert_covers([each[name] for each in found], truth(1))
        assert_covers([each[name] for each in gains], truth(1) - truth(0.5))


def test_folds_in_which_a_class_has_one_hospital():
    """Each of five folds tests two hospitals, one of each class, which shift a model's scores."""
    random, hospitals = np.random.default_rng(0), np.arange(200) % 10
    targets, folds, found, gains = hospitals % 2, hospitals // 2, [], []
    for _ in range(RUNS // 2):
        noise, other = (
            random.normal(size=(2, 200)) + 0.5 * random.normal(size=(2, 10))[:, hospitals]
        )
        scores = 1.5 * targets + noise, 0.75 * targets + 0.6 * noise + 0.8 * other
        good, poor = (classified(targets, each, hospitals, folds) for each in scores)
        found.append(estimates(good, 1)["auc"])
        gains.append(differences(good, poor, 1)["auc"])
    by_patient = differences(*(classified(targets, each, None, folds) for each in scores), 1)
    assert gains[-1].low <= by_patient["auc"].low < by_patient["auc"].high <= gains[-1].high
    truth, lower = norm.cdf(np.array([1.5, 0.75]) / np.sqrt(2.5))
    assert_covers(found, truth)
    assert_covers(gains, truth - lower)


def test_a_model_that_is_trained_in_each_fold_on_twenty_patients():
    random, targets, gap = np.random.default_rng(0), np.arange(20) % 2, np.r_[1.5, 0, 0, 0, 0]
    folds, held = assign_folds(np.arange(20), targets, 5), []
    for _ in range(RUNS):
        vectors = random.normal(size=(20, 5)) + np.outer(targets - 0.5, gap)
        weights = np.array([(targets - 0.5)[folds != at] @ vectors[folds != at] for at in range(5)])
        weights /= np.linalg.norm(weights, axis=1, keepdims=True)
        found = estimates(classified(targets, (vectors * weights[folds]).sum(1), None, folds), 1)
        held.append(
            found["auc"].low <= norm.cdf(weights @ gap / 2**0.5).mean() <= found["auc"].high
        )
    assert 0.92 <= np.mean(held) <= 0.98


@pytest.mark.parametrize("patients", [20, 100])
def test_values_and_survival(patients):
    random, cases = np.random.default_rng(0), np.arange(patients)
    values, survivals = [], []
    for _ in range(RUNS):
        outputs, noise = random.normal(size=(2, patients))
        rest = outputs[:, None], cases * 0, cases, cases
        values.append(estimates([Predictions(outputs + noise, *rest, "regress")], None))
        times, events = np.exp(noise - outputs), np.ones(patients, bool)
        survivals.append(estimates([Predictions(times, *rest, "survival", events)], None))
    assert_covers([each["pearson"] for each in values], 0.5**0.5)
    assert_covers([each["mae"] for each in values], (2 / np.pi) ** 0.5)
    assert_covers([each["c_index"] for each in survivals], 0.5 + np.arcsin(0.5**0.5) / np.pi)


@pytest.mark.parametrize(
    ("cases", "level", "spread"), [(20, 0.8, 0.5), (20, 0.8, 1.5), (5, 0.8, 1), (50, 2, 1)]
)
def test_a_mean_over_the_tiles_of_some_cases(cases, level, spread):
    random, found = np.random.default_rng(0), []
    for _ in range(RUNS):
        owners = np.repeat(np.arange(cases), random.integers(10, 60, cases))
        hits = random.binomial(10, expit(level + spread * random.normal(size=cases))[owners])
        found.append(bounded_mean(mean_over_classes(hits / 10, owners * 0, owners), cases))
    assert_covers(found, expit(level + spread * random.normal(size=10**6)).mean())


@pytest.mark.parametrize("patients", [10, 20, 100])
def test_a_perfect_model_has_the_narrowest_and_highest_interval(patients):
    random, targets = np.random.default_rng(0), np.arange(patients) % 2
    perfect = estimates(classified(targets, targets - 0.5), 1)
    wilson = binomtest(patients, patients).proportion_ci(method="wilson")
    assert perfect["accuracy"].interval == pytest.approx(tuple(wilson))
    for gap in np.linspace(1, 6, 50):
        worse = estimates(
            classified(targets, gap * (targets - 0.5) + random.normal(size=patients)), 1
        )
        for name in ("auc", "balanced_accuracy", "accuracy"):
            assert worse[name].low <= perfect[name].low + 1e-9
            assert worse[name].high - worse[name].low >= 1 - perfect[name].low - 1e-9


def test_an_interval_counts_cases_and_not_tiles():
    of_cases = np.array([1.0, 4, 2, 8, 5])
    found = difference(
        mean_over_classes(of_cases.repeat(100), np.zeros(500), np.arange(500) // 100)
    )
    assert found.interval == pytest.approx(tuple(ttest_1samp(of_cases, 0).confidence_interval()))
    assert str(difference(mean_over_classes([0, 0, 0, 1], list("aaab"), list("xxxx")))) == "0.500"
