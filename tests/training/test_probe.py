import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

from pathembed.errors import TableError
from pathembed.training.probe import probe
from tests.support.collections import make_collection


def patches(folder, vectors, labels, cases):
    bags = {f"p{at}": vector[None] for at, vector in enumerate(vectors)}
    rows = zip(bags, labels, cases, strict=True)
    metadata = {name: {"label": str(label), "case_id": str(case)} for name, label, case in rows}
    return make_collection(folder, bags, metadata, kind="patch").folder


def test_it_matches_a_balanced_logistic_regression(tmp_path):
    random = np.random.default_rng(0)
    labels = (random.random(1200) < 0.1).astype(int)
    vectors, cases = random.normal(size=(1200, 4)) + labels[:, None], np.arange(1200) // 100
    known = patches(tmp_path / "known", vectors[:600], labels[:600], cases[:600])
    tested = patches(tmp_path / "tested", vectors[600:], labels[600:], cases[600:])
    fit = LogisticRegression(class_weight="balanced").fit(vectors[:600], labels[:600])
    expected = balanced_accuracy_score(labels[600:], fit.predict(vectors[600:]))
    assert probe(known, "label", test=tested).balanced_accuracy == pytest.approx(expected, abs=0.02)
    with pytest.raises(TableError, match="in both collections"):
        probe(known, "label", test=known)


def test_knowing_the_case_does_not_help(tmp_path):
    random, cases = np.random.default_rng(0), np.arange(400) // 10
    vectors = random.normal(size=(40, 64))[cases] + 0.1 * random.normal(size=(400, 64))
    result = probe(patches(tmp_path, vectors, cases % 2, cases), "label", folds=2)
    assert result.balanced_accuracy < 0.75
    # Over 400 tiles in place of 40 cases, it would reach 0.05 to each side.
    low, high = result.interval
    assert low + 0.1 < result.balanced_accuracy < high - 0.1
    assert sorted(map(len, result.test_cases)) == [20, 20]


def test_na_is_no_class(tmp_path):
    cases = np.arange(60) // 3
    labels = ["a", "b", "NA"] * 20
    folder = patches(tmp_path, np.eye(3)[np.arange(60) % 3], labels, cases)
    result = probe(folder, "label", folds=2)
    assert result.recall == {"a": 1, "b": 1}
    assert result.interval == pytest.approx(tuple(binomtest(20, 20).proportion_ci(method="wilson")))
