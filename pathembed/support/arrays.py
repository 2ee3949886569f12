"""Names for the array types that cross package borders, and small helpers for arrays."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Pixels = NDArray[np.uint8]
"""RGB, shaped [H, W, 3] or [N, H, W, 3]."""

Vectors = NDArray[np.float32]
"""Shaped [N, D]."""

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]
Texts = NDArray[np.object_]


def row_lengths(vectors: Vectors) -> Vectors:
    """Each row's length, as a column. It is never zero, so that rows can be divided by it."""
    lengths = np.sqrt(np.einsum("...d,...d->...", vectors, vectors))[..., None]
    return np.asarray(np.maximum(lengths, np.finfo(np.float32).tiny))


def unit_rows(vectors: Vectors) -> Vectors:
    """Scale each row to length one; a zero row stays zero."""
    scaled: Vectors = vectors / row_lengths(vectors)
    return scaled


def evenly(count: int, most: int) -> Integers:
    """At most `most` of the numbers below `count`, evenly spread."""
    taken = min(count, most)
    return ((np.arange(taken) + 0.5) * count / max(taken, 1)).astype(np.int64)


def numbered(values: ArrayLike) -> Integers:
    """Each value's place among the distinct ones, in sorted order."""
    return np.unique(values, return_inverse=True)[1]


def ratio(above: Floats, below: Floats) -> Floats:
    """`above / below`, or NaN where `below` is zero."""
    return np.asarray(above / np.where(below > 0, below, np.nan))


def mean_of_known(values: Floats, axis: int) -> Floats:
    """`np.nanmean`, without its warning where all values are NaN."""
    return ratio(np.nansum(values, axis), np.sum(~np.isnan(values), axis))
