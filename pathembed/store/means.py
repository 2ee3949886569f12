"""One vector for each slide: the mean of its tiles, or of a sample of them."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pathembed.store.cache import Arrays
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Integers, Vectors, evenly

# Tiles are sampled in short runs, as a disk takes as long to read one row as to read a few.
_RUNS, _RUN_ROWS = 64, 4
_ROWS_AT_ONCE = 8192

Measure = Callable[[Vectors], NDArray[Any]]


def slide_means(snapshot: Snapshot) -> Vectors:
    """The mean vector of each slide, or zeros for one without tiles."""

    def compute() -> Arrays:
        return {"means": _means(snapshot, snapshot.blocks(), np.asarray, snapshot.recipe.dim)}

    return snapshot.stored("slide-means-1", compute)["means"]


def sampled_means(snapshot: Snapshot) -> Vectors:
    """As `slide_means`, from up to 256 tiles spread over each slide."""

    def compute() -> Arrays:
        return {"means": sampled_means_of(snapshot, np.asarray, snapshot.recipe.dim)}

    return snapshot.stored("sampled-means-1", compute)["means"]


def sampled_means_of(snapshot: Snapshot, measure: Measure, width: int) -> Vectors:
    """Each slide's mean of the `width` values that `measure` gives for each sampled tile."""
    each = map(np.add, snapshot.first_ids, map(_sampled_rows, snapshot.tiles.tolist()))
    ids = np.sort(np.concatenate([np.empty(0, np.int64), *each]))
    blocks = (ids[start : start + _ROWS_AT_ONCE] for start in range(0, len(ids), _ROWS_AT_ONCE))
    return _means(snapshot, blocks, measure, width)


def _means(snapshot: Snapshot, blocks: Iterable[Integers], measure: Measure, width: int) -> Vectors:
    sums, counts = np.zeros((len(snapshot.slides), width)), np.zeros((len(snapshot.slides), 1))
    for ids in blocks:
        owners = snapshot.owners(ids)
        firsts = np.flatnonzero(np.diff(owners, prepend=-1))
        parts = np.split(measure(snapshot.vectors(ids)), firsts[1:])
        for owner, rows in zip(owners[firsts].tolist(), parts, strict=True):
            sums[owner] += rows.sum(axis=0, dtype=np.float64)
            counts[owner] += len(rows)
    return np.asarray(sums / counts.clip(1), np.float32)


def _sampled_rows(tiles: int) -> Integers:
    if tiles <= _RUNS * _RUN_ROWS:
        return np.arange(tiles)
    return (evenly(tiles // _RUN_ROWS, _RUNS)[:, None] * _RUN_ROWS + np.arange(_RUN_ROWS)).ravel()
