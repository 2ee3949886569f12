"""Every 95% interval. All come from one jackknife, which leaves out a case or a hospital at a time.

The tiles of a case are alike, and so are the cases of a hospital, so an interval counts those
units and not the rows. Student's t allows for having few of them, where a bootstrap is too narrow.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pathembed.support.arrays import Floats, Integers, mean_of_known, numbered, ratio

Interval = tuple[float, float]

# More units than this are left out in blocks, which bounds the time and hardly moves the result.
_MOST_BLOCKS = 500
Z = 1.959964


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval. One case alone gives none, so `low` and `high` are None."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def interval(self) -> Interval | None:
        return None if self.low is None or self.high is None else (self.low, self.high)

    def __format__(self, digits: str) -> str:
        form = f"z{digits or '.3f'}"
        span = f" ({self.low:{form}} to {self.high:{form}})" if self.interval else ""
        return f"{self.value:{form}}{span}"

    def __str__(self) -> str:
        return format(self)

    def scaled(self, factor: float) -> "Estimate":
        return Estimate(self.value * factor, *(end * factor for end in self.interval or ()))


def leave_one_out(units: int) -> Floats:
    """Weights of the units: a row of ones, then a row for each unit with a zero in its place.

    A figure that is computed under each row gives the `replicates` that the functions below take.
    Two models that are measured under the same rows are paired.
    """
    return np.asarray(_blocks(units) != np.arange(-1, min(units, _MOST_BLOCKS))[:, None], float)


def _blocks(units: int) -> Integers:
    return np.random.default_rng(0).permutation(units) % _MOST_BLOCKS


def within_stratum(replicates: Floats, units: float) -> Floats:
    """For a figure that rests on only so many of the `units`, as that of one fold does.

    Leaving out one of a few moves it too far, by a factor that this takes out.
    """
    if units < 2:
        return replicates
    factor = math.sqrt((1 - 1 / units) / (1 - 1 / (len(replicates) - 1)))
    return np.asarray(replicates[0] + min(factor, 1) * (replicates - replicates[0]))


def proportion(replicates: Floats, cases: float) -> Estimate:
    """Of a figure in which each case is right or wrong, such as accuracy or AUC.

    It is Wilson's interval, for as many independent cases as would give the jackknife's spread,
    but for no more than the `cases` that there are (Korn and Graubard, 1998).
    """
    value, reach = _value_and_reach(replicates)
    if reach is None:
        return Estimate(value)
    return Estimate(value, *_wilson(value, max(_dispersion(value, reach), Z**2 / cases)))


def bounded_mean(replicates: Floats, cases: float) -> Estimate:
    """Of a mean from 0 to 1 to which a case may give many rows, such as its tiles.

    Such cases can agree more closely than ones that are right or wrong. But a few good cases
    cannot rule out a rare one that fails, so no end is nearer to 0 or 1 than a perfect score's.
    """
    value, reach = _value_and_reach(replicates)
    if reach is None:
        return Estimate(value)
    low, high = _wilson(value, _dispersion(value, reach))
    if_perfect = _wilson(1, Z**2 / cases)[0]
    return Estimate(value, min(low, if_perfect), max(high, 1 - if_perfect))


def difference(replicates: Floats, cases: float | None = None) -> Estimate:
    """Of one figure less another. Give the `cases` of two proportions.

    Two models that agree on a few cases may differ on the next, so these are never taken as equal.
    """
    value, reach = _value_and_reach(replicates)
    if reach is None:
        return Estimate(value)
    if cases is None:
        return Estimate(value, value - reach, value + reach)
    reach = max(reach, 1 - 0.05 ** (1 / cases))
    return Estimate(value, max(value - reach, -1), min(value + reach, 1))


def correlation(replicates: Floats) -> Estimate:
    """The interval is found on Fisher's scale."""
    return _transformed(replicates, np.arctanh(replicates.clip(-0.9999, 0.9999)), math.tanh)


def positive_mean(replicates: Floats) -> Estimate:
    """Of a mean without an upper bound, such as an error. The interval is found on a log scale."""
    return _transformed(replicates, np.log(replicates.clip(1e-12)), math.exp)


def mean_over_classes(values: ArrayLike, classes: ArrayLike, units: ArrayLike) -> Floats:
    """Replicates of the mean of the classes' means. NaN counts as no value."""
    class_of, unit_of, values = numbered(classes), numbered(units), np.asarray(values, np.float64)
    unit_of = _blocks(unit_of.max() + 1)[unit_of]
    sums, counts = np.zeros((2, unit_of.max() + 1, class_of.max() + 1))
    np.add.at(sums, (unit_of, class_of), np.nan_to_num(values))
    np.add.at(counts, (unit_of, class_of), ~np.isnan(values))
    weights = leave_one_out(len(sums))
    return mean_of_known(ratio(weights @ sums, weights @ counts), axis=1)


def ratio_of_sums(above: ArrayLike, below: ArrayLike, units: ArrayLike) -> Floats:
    """Replicates of the sum of `above` over that of `below`."""
    unit_of = numbered(units)
    unit_of = _blocks(unit_of.max() + 1)[unit_of]
    weights = leave_one_out(unit_of.max() + 1)
    return ratio(weights @ np.bincount(unit_of, above), weights @ np.bincount(unit_of, below))


def standard_error(replicates: Floats) -> float:
    others = replicates[1:][~np.isnan(replicates[1:])]
    return float(np.sqrt((len(others) - 1) * others.var())) if len(others) else 0.0


def _value_and_reach(replicates: Floats) -> tuple[float, float | None]:
    """The figure, and Student's t times its standard error."""
    from scipy.special import stdtrit

    value, count = float(replicates[0]), np.count_nonzero(~np.isnan(replicates[1:]))
    if count < 2:
        return value, None
    return value, float(stdtrit(count - 1, 0.975)) * standard_error(replicates)


def _dispersion(share: float, reach: float) -> float:
    return reach**2 / max(share * (1 - share), 1e-9)


def _wilson(share: float, dispersion: float) -> Interval:
    """The shares p for which (share - p)² is at most `dispersion` × p × (1 - p)."""
    middle = share + dispersion / 2
    reach = math.sqrt(max(0, dispersion * share * (1 - share)) + dispersion**2 / 4)
    low, high = (middle - reach) / (1 + dispersion), (middle + reach) / (1 + dispersion)
    return min(max(low, 0), share), max(min(high, 1), share)


def _transformed(replicates: Floats, scaled: Floats, back: Callable[[float], float]) -> Estimate:
    value, (middle, reach) = float(replicates[0]), _value_and_reach(scaled)
    if reach is None:
        return Estimate(value)
    return Estimate(value, min(back(middle - reach), value), max(back(middle + reach), value))
