"""The retrieval metrics of Herdiantoputri et al. 2024, with their intervals and tests."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pathembed.stats.intervals import Interval, bounded_mean, mean_over_classes
from pathembed.support.arrays import Floats, Integers, numbered

METRICS = {
    "mean_auc": "Mean-AUC",
    "mean_acc": "Mean-Acc",
    "percent_query": "%query",
    "mean_hi": "Mean-HI",
}
"""Their keys and their names, in the order of a row of query scores."""


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The four metrics over some queries. `intervals` holds the 95% interval of each.

    Mean-AUC is None if no query has both right and wrong results to order. An interval is None
    if all queries come from one case.
    """

    mean_auc: float | None
    mean_acc: float
    percent_query: float
    mean_hi: float
    intervals: dict[str, Interval | None]
    queries: int
    cases: int


def query_scores(same: NDArray[np.bool_], related: NDArray[np.bool_]) -> Floats:
    """AUC, Acc, 100 × Hit and HI of one query.

    `same` marks the results of its category along the whole ranking. `related` marks, among the
    top k, those of its category or its differentials.
    """
    ranks = np.flatnonzero(same)
    right, wrong = len(ranks), len(same) - len(ranks)
    misordered = ranks.sum() - right * (right - 1) // 2
    auc = 1 - misordered / (right * wrong) if right and wrong else np.nan
    acc = np.count_nonzero(same[: len(related)])
    return np.array([auc, acc, 100 * (acc > 0), np.count_nonzero(~related)])


def summarise(scores: Floats, categories: Integers, cases: Integers, k: int) -> Summary:
    """Average rows of `query_scores` within each category, and then over the categories."""
    count = len(np.unique(cases))
    auc, acc, percent_query, hi = found = [
        bounded_mean(mean_over_classes(values / top, categories, cases), count).scaled(top)
        for values, top in zip(scores.T, highest_values(k).values(), strict=True)
    ]
    return Summary(
        mean_auc=None if np.isnan(auc.value) else auc.value,
        mean_acc=acc.value,
        percent_query=percent_query.value,
        mean_hi=hi.value,
        intervals={name: each.interval for name, each in zip(METRICS, found, strict=True)},
        queries=len(scores),
        cases=count,
    )


def highest_values(k: int) -> dict[str, int]:
    """What each metric can reach with `k` results."""
    return dict(zip(METRICS, (1, k, 100, k), strict=True))


def case_means(values: Floats, cases: Integers) -> Floats:
    cases = numbered(cases)
    return np.asarray(np.bincount(cases, values) / np.bincount(cases), np.float64)


def wilcoxon_p(differences: Floats) -> float:
    """The two-sided p of the signed-rank test."""
    from scipy.stats import wilcoxon

    # Rounded, so that equal means tie whatever the order of their sums.
    differences = differences.round(9)
    return float(wilcoxon(differences).pvalue) if differences.any() else 1.0
