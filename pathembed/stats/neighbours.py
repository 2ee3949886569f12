"""Exact nearest neighbours of arrays that fit in memory."""

import numpy as np

from pathembed.support.arrays import Integers, Vectors

_DISTANCES_AT_ONCE = 1 << 22


def nearest(
    queries: Vectors, known: Vectors, count: int, groups: tuple[Integers, Integers] | None = None
) -> tuple[Integers, Vectors]:
    """The rows of `known` that are closest to each query, in order, and their distances.

    With the `groups` of both, the rows of a query's own group are infinitely far.
    """
    count, step = min(count, len(known)), max(1, _DISTANCES_AT_ONCE // len(known))
    rows, distances = np.empty((len(queries), count), np.int64), np.empty((len(queries), count))
    # Around their own centre, or float32 would lose small distances between long vectors.
    centre = known.mean(axis=0)
    known = known - centre
    lengths = np.einsum("nd,nd->n", known, known)
    for start in range(0, len(queries), step):
        block = queries[part := slice(start, start + step)] - centre
        squares = lengths - 2 * block @ known.T + np.einsum("nd,nd->n", block, block)[:, None]
        if groups:
            squares[groups[0][part, None] == groups[1]] = np.inf
        best = np.argpartition(squares, count - 1, axis=1)[:, :count]
        order = np.argsort(np.take_along_axis(squares, best, 1), axis=1, kind="stable")
        rows[part] = np.take_along_axis(best, order, 1)
        distances[part] = np.take_along_axis(squares, rows[part], 1)
    return rows, np.sqrt(distances.clip(0)).astype(np.float32)
