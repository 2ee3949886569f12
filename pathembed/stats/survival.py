"""Statistics of censored times. A case that is censored at the time of an event outlives it."""

from typing import NamedTuple

import numpy as np

from pathembed.stats.intervals import Estimate, Z
from pathembed.support.arrays import Floats, Mask, Vectors

_EVENTS_AT_ONCE = 256
# This moves no estimate that exists, and keeps one finite for a covariate without events.
_LEAST_PENALTY = 1e-8
_WIDEST_LOG_REACH = 20


class Misfit(NamedTuple):
    value: float
    slope: Floats
    curvature: Floats


def concordance(times: Floats, events: Mask, risks: Vectors, weights: Floats) -> Floats:
    """Harrell's C for each row of `weights`, or NaN if no two cases can be compared."""
    right, pairs = np.zeros((2, len(weights)))
    firsts = np.flatnonzero(events)
    for block in np.split(firsts, range(_EVENTS_AT_ONCE, len(firsts), _EVENTS_AT_ONCE)):
        later = (times > times[block, None]) | ((times == times[block, None]) & ~events)
        credit = later * (1 + np.sign(risks[block, None] - risks)) / 2
        right += (weights[:, block] * (weights @ credit.T)).sum(axis=1)
        pairs += (weights[:, block] * (weights @ later.T)).sum(axis=1)
    return np.asarray(np.divide(right, pairs, out=np.full(len(pairs), np.nan), where=pairs > 0))


def _risk_table(times: Floats, events: Mask, at: Floats) -> Floats:
    """Two rows: the events at each of those times, and the cases that are still at risk."""
    ended, every = np.sort(times[events]), np.sort(times)
    count = np.searchsorted(ended, at, "right") - np.searchsorted(ended, at)
    return np.array([count, len(every) - np.searchsorted(every, at)], float)


def cumulative_hazard(times: Floats, events: Mask, at: Floats) -> Floats:
    """Nelson and Aalen's estimate."""
    steps = np.unique(times[events])
    ended, at_risk = _risk_table(times, events, steps)
    return np.asarray(np.r_[0, np.cumsum(ended / at_risk)][np.searchsorted(steps, at, "right")])


def kaplan_meier(times: Floats, events: Mask) -> tuple[Floats, Floats]:
    """Each distinct time, and the share that is estimated to outlive it."""
    steps = np.unique(times)
    ended, at_risk = _risk_table(times, events, steps)
    return steps, np.cumprod(1 - ended / at_risk)


def kaplan_meier_band(times: Floats, events: Mask) -> tuple[Floats, Floats]:
    """The 95% limits of `kaplan_meier`, by Greenwood's variance on the log-log scale."""
    steps, alive = kaplan_meier(times, events)
    ended, at_risk = _risk_table(times, events, steps)
    variance = np.cumsum(ended / (at_risk * (at_risk - ended).clip(1)))
    reach = Z * np.sqrt(variance) / -np.log(alive.clip(1e-12, 1 - 1e-12))
    return alive ** np.exp(reach), alive ** np.exp(-reach)


def log_rank_p(times: Floats, events: Mask, first: Mask) -> float:
    """Of the two-sided test between the cases in `first` and the others."""
    from scipy.stats import chi2

    steps = np.unique(times[events])
    ended, at_risk = _risk_table(times, events, steps)
    theirs, theirs_at_risk = _risk_table(times[first], events[first], steps)
    share = theirs_at_risk / at_risk
    variance = (ended * share * (1 - share) * (at_risk - ended) / (at_risk - 1).clip(1)).sum()
    return float(chi2.sf((theirs - ended * share).sum() ** 2 / variance, 1)) if variance else 1.0


def cox_misfit(vectors: Floats, weights: Floats, times: Floats, events: Mask) -> Misfit:
    """Cox's negative log partial likelihood with its slope and curvature. Ties are as in Efron."""
    risks = vectors @ weights
    hazards = np.exp((risks := risks - risks.max()).clip(-200))
    steps, step_of = np.unique(times, return_inverse=True)
    terms = hazards[:, None] * np.column_stack([np.ones(len(times)), vectors])
    leaving, ending = np.zeros((2, len(steps), terms.shape[1]))
    np.add.at(leaving, step_of, terms)
    np.add.at(ending, step_of[events], terms[events])
    at = np.sort(step_of[events])
    # Of tied events, each finds a larger share of them gone.
    gone = (np.arange(len(at)) - at.searchsorted(at)) / np.bincount(at)[at]
    sums = leaving[::-1].cumsum(axis=0)[::-1][at] - gone[:, None] * ending[at]
    totals, means = sums[:, 0], sums[:, 1:] / sums[:, :1]
    exposed, spared = (np.bincount(at, share / totals, len(steps)) for share in (1, gone))
    exposures = hazards * (exposed.cumsum()[step_of] - events * spared[step_of])
    return Misfit(
        float(np.log(totals).sum() - risks[events].sum()),
        means.sum(axis=0) - vectors[events].sum(axis=0),
        (exposures * vectors.T) @ vectors - means.T @ means,
    )


def cox_weights(vectors: Floats, times: Floats, events: Mask, penalty: float) -> Floats:
    """Minimise the misfit for each case, plus `penalty`·|w|²/2."""
    from scipy.optimize import minimize

    ridge, unit = penalty * len(times), np.eye(vectors.shape[1])

    def loss(weights: Floats) -> tuple[float, Floats]:
        misfit = cox_misfit(vectors, weights, times, events)
        return misfit.value + ridge * float(weights @ weights) / 2, misfit.slope + ridge * weights

    def curvature(weights: Floats) -> Floats:
        return cox_misfit(vectors, weights, times, events).curvature + ridge * unit

    found = minimize(loss, np.zeros(len(unit)), jac=True, hess=curvature, method="trust-exact")
    return np.asarray(found.x)


def hazard_ratio(
    times: Floats, events: Mask, first: Mask, covariates: Floats | None = None
) -> Estimate | None:
    """Of the cases in `first` against the others, with Wald's interval. Both need events."""
    if not (events[first].any() and events[~first].any()):
        return None
    vectors = np.column_stack([first, *([] if covariates is None else [covariates])]).astype(float)
    weights = cox_weights(vectors, times, events, _LEAST_PENALTY)
    curvature = cox_misfit(vectors, weights, times, events).curvature
    curvature += _LEAST_PENALTY * len(times) * np.eye(len(weights))
    reach = Z * np.sqrt(np.linalg.inv(curvature)[0, 0])
    if reach > _WIDEST_LOG_REACH:
        return None
    return Estimate(*np.exp(weights[0] + np.array([0, -reach, reach])).tolist())
