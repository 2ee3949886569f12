import numpy as np
import pytest
from scipy.stats import pearsonr
from sklearn import metrics as reference

from pathembed.stats.metrics import HEADLINES, Predictions, fit_threshold, weighted_metrics


@pytest.mark.parametrize(("classes", "positive"), [(2, 0), (2, 1), (4, None)])
def test_weighted_metrics_are_scikit_learns(classes, positive):
    random = np.random.default_rng(0)
    targets, weights = random.integers(classes, size=200), random.exponential(size=200)
    counts = random.integers(1, 4, (200, classes)) + np.eye(classes)[targets]
    probabilities = counts / counts.sum(axis=1, keepdims=True)
    predicted, weighted = probabilities.argmax(axis=1), {"sample_weight": weights}
    if positive is None:
        auc = reference.roc_auc_score(targets, probabilities, multi_class="ovr", **weighted)
        f1 = reference.f1_score(targets, predicted, average="macro", **weighted)
    else:
        auc = reference.roc_auc_score(targets == positive, probabilities[:, positive], **weighted)
        f1 = reference.f1_score(targets, predicted, pos_label=positive, **weighted)
    found = weighted_metrics(
        Predictions(targets, probabilities, predicted, targets, targets), positive, weights[None]
    )
    assert {name: found[name][0] for name in HEADLINES["classify"]} == pytest.approx(
        {
            "auc": auc,
            "balanced_accuracy": reference.balanced_accuracy_score(targets, predicted, **weighted),
            "accuracy": reference.accuracy_score(targets, predicted, **weighted),
            "f1": f1,
        }
    )


def test_the_threshold_lies_midway_in_the_best_gap():
    scores = np.float32([0.05, 0.1, 0.2, 0.3, 0.9])
    threshold = fit_threshold(np.array([0, 0, 1, 1, 1]), np.stack([1 - scores, scores], 1), 1)
    assert threshold == pytest.approx(0.15)


def test_weighted_metrics_of_values_and_probabilities():
    random = np.random.default_rng(0)
    risks, counts = random.normal(size=600).round(1), random.integers(1, 4, 600)
    times = np.ceil(random.exponential(8 * np.exp(-risks)))

    def measured(*answers, task="classify"):
        found = weighted_metrics(
            Predictions(*answers, np.arange(600), np.arange(600), task), 1, counts[None] * 1.0
        )
        return {name: values[0] for name, values in found.items()}

    weighted = {"sample_weight": counts}
    assert measured(times, risks[:, None], counts, task="regress") == pytest.approx(
        {
            "pearson": pearsonr(np.repeat(times, counts), np.repeat(risks, counts))[0],
            "mae": reference.mean_absolute_error(times, risks, **weighted),
        }
    )
    truths, scores = (times < 5).astype(int), 1 / (1 + np.exp(-risks))
    called = (scores > 0.4).astype(int)
    found = measured(truths, np.column_stack([1 - scores, scores]), called)
    expected = {
        "brier": reference.brier_score_loss(truths, scores, **weighted),
        "average_precision": reference.average_precision_score(truths, scores, **weighted),
        "sensitivity": reference.recall_score(truths, called, **weighted),
        "specificity": reference.recall_score(truths, called, pos_label=0, **weighted),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)
