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

    Mean-AUC is None if no query has both right and wrong results to order, and the others if the
    top results are always all that there are. An interval is None if all queries are of one case.
    """

    mean_auc: float | None
    mean_acc: float | None
    percent_query: float | None
    mean_hi: float | None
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


def summarise(
    scores: Floats, categories: Integers, cases: Integers, k: int, units: Integers | None = None
) -> Summary:
    """Average rows of `query_scores` within each category, and then over the categories.

    The intervals leave out one of the `units` at a time, which by default are the cases.
    """
    count, units = len(np.unique(cases)), cases if units is None else units
    found = {
        name: bounded_mean(mean_over_classes(values / top, categories, units), count).scaled(top)
        for values, (name, top) in zip(scores.T, highest_values(k).items(), strict=True)
    }
    return Summary(
        **{name: None if np.isnan(each.value) else each.value for name, each in found.items()},
        intervals={name: each.interval for name, each in found.items()},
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
