"""Short codes of unit vectors, and the search among them. No other module calls faiss.

A code is a vector's leading principal components, rotated at random so that all vary alike, and
quantised to two bits each within one of faiss's inverted lists.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

import faiss
import numpy as np
from numpy.typing import NDArray

from pathembed.support.arrays import Integers, Mask, Vectors, unit_rows

T = TypeVar("T")
U = TypeVar("U")
_MOST_THREADS = 8
# A code has 128 components, or 256 for vectors of more than 1,024 values.
_NARROW, _WIDE, _WIDE_FROM_DIM = 128, 256, 1025
# With fewer rows than this, no code can be learnt, so the vectors are kept whole.
_FEWEST_CODED = 1000
_ROWS_PER_LIST, _MOST_LISTS = 1000, 256
_TRAINING_ROWS, _TRAINING_STEPS = 12_000, 6
_SHARE_PROBED, _FEWEST_PROBED, _USUAL_LIMIT = 1 / 8, 24, 320
# The share of a probe's squared distance from the axes that is added to its tiles' distances.
_UNSHARED = 0.6
_CLUSTERED_ROWS = 320


@dataclass(frozen=True)
class Codes:
    """A faiss `index` of vectors, which are centred and then projected on `axes` `[D, width]`.

    Without `axes`, it holds the centred vectors whole.
    """

    centre: Vectors
    axes: Vectors | None
    index: Any

    @classmethod
    def fit(cls, sample: Vectors, blocks: Sequence[Callable[[], Vectors]], rows: int) -> Self:
        """Learn the axes from a `sample` of unit vectors, and code the `rows` in `blocks`."""
        centre, dim = sample.mean(axis=0), sample.shape[1]
        width = min(_WIDE if dim >= _WIDE_FROM_DIM else _NARROW, dim // 4 * 4)
        if rows < _FEWEST_CODED or not width:
            whole = faiss.IndexFlatL2(dim)
            for block in blocks:
                whole.add(unit_rows(block()) - centre)
            return cls(centre, None, whole)
        axes = _principal_axes(sample - centre, width)
        projection = faiss.LinearTransform(dim, width, False)
        faiss.copy_array_to_vector(axes.T.ravel(), projection.A)
        projection.is_trained = True

        def projected(block: Callable[[], Vectors]) -> Vectors:
            return np.asarray(projection.apply(unit_rows(block())) - centre @ axes)

        points = np.concatenate(on_threads(projected, blocks))
        lists = min(_MOST_LISTS, max(1, rows // _ROWS_PER_LIST))
        index: Any = faiss.index_factory(width, f"IVF{lists},PQ{width // 2}x4fsr")
        index.cp.niter = index.pq.cp.niter = _TRAINING_STEPS
        index.cp.min_points_per_centroid = 1  # Or it complains on stderr.
        index.train(points[:: -(-rows // _TRAINING_ROWS)])
        index.add(points)
        return cls(centre, axes, index)

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        axes = {} if self.axes is None else {"axes": self.axes}
        return {"centre": self.centre, **axes, "faiss": faiss.serialize_index(self.index)}

    @classmethod
    def from_arrays(cls, arrays: dict[str, NDArray[Any]]) -> Self:
        return cls(arrays["centre"], arrays.get("axes"), faiss.deserialize_index(arrays["faiss"]))

    def nearest(self, probes: Vectors, limit: int, wanted: Mask | None) -> tuple[Vectors, Integers]:
        """Squared distances and rows, `[probes, limit]` each. An empty place has row -1."""
        rows = self.index.ntotal if wanted is None else int(np.count_nonzero(wanted))
        points, off_axes = probes - self.centre, np.zeros(len(probes), np.float32)
        settings: Any = faiss.SearchParameters()
        if self.axes is not None:
            # The axes miss a part of each probe. Near tiles share some of that part, and the rest
            # is added to their distance, so that distances from parts with other axes can be
            # compared.
            lengths, points = np.square(points).sum(axis=1), points @ self.axes
            off_axes = _UNSHARED * (lengths - np.square(points).sum(axis=1))
            # With a filter or a high limit, the wanted rows lie further away, so more lists are
            # searched.
            further = self.index.ntotal / rows * max(1, limit / _USUAL_LIMIT)
            lists = max(_FEWEST_PROBED, self.index.nlist * _SHARE_PROBED) * further
            settings = faiss.SearchParametersIVF()
            settings.nprobe = min(self.index.nlist, math.ceil(lists))
        if wanted is not None:
            bits = np.packbits(wanted, bitorder="little")
            selector = faiss.IDSelectorBitmap(len(bits), faiss.swig_ptr(bits))
            settings.sel = selector
        distances, found = self.index.search(points, min(limit, rows), params=settings)
        return np.where(found < 0, np.inf, distances + off_axes[:, None]), found


def _principal_axes(spread: Vectors, width: int) -> Vectors:
    # faiss's own PCA finds every axis, in double precision, which is slow for wide vectors.
    from scipy.linalg import eigh

    dim = spread.shape[1]
    axes = eigh(spread.T @ spread, subset_by_index=(dim - width, dim - 1))[1]
    turn = np.linalg.qr(np.random.default_rng(0).standard_normal((width, width)))[0]
    return np.ascontiguousarray(axes @ turn, np.float32)


def typical_rows(rows: int, count: int, read: Callable[[Integers], Vectors]) -> Integers:
    """The numbers, in rising order, of up to `count` rows that lie nearest to cluster centres."""
    sampled = np.arange(0, rows, -(-rows // _CLUSTERED_ROWS))
    if len(sampled) <= count:
        return sampled
    points = read(sampled)
    clusters: Any = faiss.Kmeans(points.shape[1], count, niter=4, min_points_per_centroid=1)
    clusters.train(points)
    return np.unique(sampled[faiss.knn(clusters.centroids, points, 1)[1]])


def on_threads(work: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """Run jobs on as many threads as faiss may use, since it gives one query only one core."""
    count = min(faiss.omp_get_max_threads(), _MOST_THREADS)
    threads = ThreadPoolExecutor(count, "faiss", partial(faiss.omp_set_num_threads, 1))
    try:
        return list(threads.map(work, items))
    finally:
        threads.shutdown(cancel_futures=True)
