"""A cohort's bags, streamed from the feature files, and their statistics."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from pathembed.mil.scorer import content_hash
from pathembed.store.collection import Collection
from pathembed.store.records import StoredSlide
from pathembed.support.arrays import Integers, Mask, Vectors
from pathembed.support.progress import progress_bar

CACHE_BYTES = 512 << 20
_LEAST_SPREAD = 0.01


@dataclass(frozen=True, eq=False)
class Scaling:
    """Standardises each feature: `(x - mean) / spread`."""

    mean: Vectors
    spread: Vectors


def floored(spread: Vectors) -> Vectors:
    """Spreads with a floor, so that a feature that barely varied in training swamps no others."""
    typical = np.median(spread[spread > 0]) if spread.any() else 1
    return np.where(spread > 0, np.maximum(spread, _LEAST_SPREAD * typical), typical).astype(
        np.float32
    )


def scaling_of_means(means: Vectors) -> Scaling:
    return Scaling(means.mean(axis=0, dtype=float).astype(np.float32), floored(means.std(axis=0)))


class Bags:
    """Reads every bag once for its statistics, and keeps as many as fit in `CACHE_BYTES`.

    `kept` says, by slide id, which tiles a bag takes. By default it takes all.
    """

    def __init__(
        self,
        collection: Collection,
        slides: Sequence[Sequence[StoredSlide]],
        *,
        kept: Mapping[str, Mask] | None = None,
        progress: bool = False,
    ) -> None:
        self._collection, self._slides, self._kept = collection, slides, kept
        self._cache: dict[int, Vectors] = {}
        self.sizes = np.zeros(len(slides), np.int64)
        self.means, self._variances = np.empty((2, len(slides), collection.recipe.dim), np.float32)
        self.hashes: dict[int, list[str]] = {}
        room = CACHE_BYTES
        bags = self.stream(np.arange(len(slides)))
        for at, bag in enumerate(
            progress_bar(
                bags, desc="Reading", total=len(slides), leave=False, unit="slide", shown=progress
            )
        ):
            self.means[at] = bag.mean(axis=0, dtype=np.float64)
            self._variances[at] = np.square(bag - self.means[at]).mean(axis=0, dtype=np.float64)
            self.sizes[at] = len(bag)
            if bag.nbytes <= room:
                self._cache[at] = bag
                room -= bag.nbytes

    def stream(self, indices: Integers) -> Iterator[Vectors]:
        """The bags in this order. One is read ahead while the caller works on the last."""
        cached = {at: self._cache[at] for at in indices.tolist() if at in self._cache}
        with ThreadPoolExecutor(1) as reader:
            reads = (reader.submit(self._read, at) for at in indices.tolist() if at not in cached)
            ahead = next(reads, None)
            for at in indices.tolist():
                if at in cached:
                    yield cached[at]
                elif ahead:
                    bag, ahead = ahead.result(), next(reads, None)
                    yield bag

    def scaling(self, indices: Integers) -> Scaling:
        """Mean and standard deviation over all tiles of these bags alone."""
        weights, means = self.sizes[indices], self.means[indices]
        mean = np.average(means, axis=0, weights=weights)
        variance = np.average(self._variances[indices] + (means - mean) ** 2, 0, weights)
        return Scaling(mean.astype(np.float32), floored(np.sqrt(variance).astype(np.float32)))

    def _read(self, at: int) -> Vectors:
        slides = self._slides[at]
        parts = [self._collection.read(slide).features for slide in slides]
        if at not in self.hashes:
            self.hashes[at] = list(map(content_hash, parts))
        if self._kept is not None:
            parts = [
                features[self._kept[slide.slide_id]]
                for slide, features in zip(slides, parts, strict=True)
            ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
