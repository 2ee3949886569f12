import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from pathembed.stats.retrieval_metrics import query_scores, summarise

RANKINGS = [("A", "AABACBDCBCAD"), ("A", "BACABCDBCADA"), ("D", "ABCABCABCADD")]
RELATED = {"A": ["A", "B"], "D": ["D"]}


def test_the_worked_example():
    scores = np.array(
        [
            query_scores(np.array([*ranked]) == own, np.isin([*ranked[:10]], RELATED[own]))
            for own, ranked in RANKINGS
        ]
    )
    assert scores.tolist() == [[24 / 32, 3, 100, 4], [14 / 32, 3, 100, 4], [0, 0, 0, 10]]
    expected = {(0, 0, 0): (0.395833, 2, 66.66667, 6), (0, 0, 1): (0.296875, 1.5, 50, 7)}
    for categories, figures in expected.items():
        it = summarise(scores, np.array(categories), np.arange(3), 10)
        assert (it.mean_auc, it.mean_acc, it.percent_query, it.mean_hi) == pytest.approx(
            figures, abs=1e-5
        )


def test_auc_is_scikit_learns():
    same = np.random.default_rng(0).random(500) < np.linspace(0.6, 0.1, 500)
    assert query_scores(same, same[:10])[0] == pytest.approx(roc_auc_score(same, -np.arange(500)))


def test_more_queries_of_the_same_cases_do_not_narrow_an_interval():
    scores, cases = np.random.default_rng(0).random((12, 4)), np.arange(12)
    few = summarise(scores, np.zeros(12, int), cases, 1)
    many = summarise(scores.repeat(50, axis=0), np.zeros(600, int), cases.repeat(50), 1)
    low, high = few.intervals["mean_acc"]
    assert many.intervals["mean_acc"] == pytest.approx((low, high))
    assert high - low == pytest.approx(2 * 2.2 * scores[:, 1].std(ddof=1) / 12**0.5, rel=0.15)


def test_perfect_retrieval_of_few_cases_leaves_doubt():
    perfect = summarise(
        np.tile([1.0, 10, 100, 0], (600, 1)), np.arange(600) % 2, np.arange(600) // 30, 10
    )
    low = binomtest(20, 20).proportion_ci(method="wilson").low
    assert perfect.intervals["mean_auc"] == pytest.approx((low, 1))
    assert perfect.intervals["mean_hi"] == pytest.approx((0, 10 * (1 - low)))
