"""Splitting rows into folds, or in two, so that a case or a hospital is never on both sides."""

import numpy as np
from numpy.typing import ArrayLike

from pathembed.support.arrays import Floats, Integers, Mask, numbered

# With few groups the order matters, so several are tried. With many, one order is even enough.
_MOST_TRIES, _GROUPS_IN_ALL_TRIES = 30, 2000

Seed = int | np.random.Generator


def assign_folds(
    groups: ArrayLike,
    strata: ArrayLike,
    count: int,
    seed: Seed = 0,
    *,
    cases: ArrayLike | None = None,
) -> Integers:
    """Each row's fold. Groups stay whole, and the folds get like shares of each stratum.

    The shares are of rows, or of `cases` if those are given. With fewer groups than `count`, each
    group is a fold.
    """
    return numbered(_assign(groups, strata, cases, np.full((count, 1), 1 / count), seed))


def hold_out(
    groups: ArrayLike,
    strata: ArrayLike,
    share: float | Floats,
    seed: Seed = 0,
    *,
    cases: ArrayLike | None = None,
) -> Mask:
    """The rows of whole groups that make up about `share` of each stratum, at most a half.

    Each stratum, in sorted order, may have its own share. A stratum that lies in one group is not
    held out, so that it can be learnt.
    """
    groups, strata = numbered(groups), numbered(strata)
    held = _assign(groups, strata, cases, np.vstack([1 - share, share]), seed).astype(bool)
    for stratum in range(strata.max() + 1):
        if held[ours := strata == stratum].all():
            held &= groups != groups[ours][0]
    return held


def _assign(
    groups: ArrayLike, strata: ArrayLike, cases: ArrayLike | None, shares: Floats, seed: Seed
) -> Integers:
    """Each row's part, for `shares` by part and stratum.

    scikit-learn's `StratifiedGroupKFold` has no parts of unequal size, and balances only rows.
    """
    group_of, stratum_of, random = numbered(groups), numbered(strata), np.random.default_rng(seed)
    counted = np.array([group_of, stratum_of])
    if cases is not None:
        counted = np.unique([*counted, numbered(cases)], axis=1)
    sizes = np.zeros((group_of.max() + 1, stratum_of.max() + 1))
    np.add.at(sizes, (counted[0], counted[1]), 1)
    sizes /= sizes.sum(axis=0)
    tries = min(_MOST_TRIES, max(1, _GROUPS_IN_ALL_TRIES // len(sizes)))
    attempts = (_attempt(sizes, shares, random) for _ in range(tries))
    return min(attempts, key=lambda attempt: attempt[0])[1][group_of]


def _attempt(
    sizes: Floats, shares: Floats, random: np.random.Generator
) -> tuple[tuple[float, ...], Integers]:
    """Give each group to the part that needs its strata most. Returns the flaws, and the parts."""
    held, part_of = np.zeros((len(shares), sizes.shape[1])), np.empty(len(sizes), np.int64)
    groups_left = np.count_nonzero(sizes, axis=0)
    # The large groups go first, and the small ones even things out.
    for group in np.argsort(-sizes.max(axis=1) * random.uniform(0.3, 1, len(sizes))):
        size, lacking = sizes[group], held == 0
        is_last_chance = (size > 0) & (groups_left <= lacking.sum(axis=0))
        strain = (held + size / 2) / shares @ size
        part = np.lexsort(
            [(held / shares).sum(axis=1), strain, -(lacking & is_last_chance).sum(axis=1)]
        )[0]
        part_of[group] = part
        held[part] += size
        groups_left -= size > 0
    # A part that lacks a stratum is worse than any unevenness.
    return ((held == 0).sum(), np.square(held - shares).mean()), part_of
