"""A collection at one revision. Its slides are held as arrays, so that a search loops over none."""

import hashlib
import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import numpy as np

from pathembed.errors import CollectionError
from pathembed.store.cache import Arrays, Cache, cached_arrays, save_arrays
from pathembed.store.catalogue import LAST_ERASED
from pathembed.store.layout import Layout
from pathembed.store.recipe import Recipe
from pathembed.store.records import Footprints, StoredSlide
from pathembed.store.rows import ROW_BITS, RowReader, rows_of, tile_ids
from pathembed.support.arrays import Integers, Mask, Vectors

T = TypeVar("T")


_MOST_CACHED = 128
_FLOATS_AT_ONCE = 1 << 22


class Snapshot:
    """A slide has the same position in `slides`, which are in order of id, and in every array.

    Whatever is derived from a collection is cached here, and so ends with the revision.
    """

    def __init__(
        self,
        layout: Layout,
        recipe: Recipe,
        reader: RowReader,
        revision: int,
        slides: Sequence[StoredSlide],
        suspects: Iterable[int] = (),
    ) -> None:
        self.layout, self.recipe, self.reader = layout, recipe, reader
        self.revision, self.slides = revision, slides
        self.suspects = frozenset(suspects)
        """The keys of files that have failed a check."""
        self.left_out: Sequence[str] = ()
        """The ids of the slides that are not listed, as their features are damaged or missing."""
        self.files = {slide.file.key: slide.file for slide in slides}
        facts = [(slide.key, slide.tiles, slide.file.key, slide.first_row) for slide in slides]
        self.keys, self.tiles, self.file_keys, rows = np.array(facts, np.int64).reshape(-1, 4).T
        self.first_ids = tile_ids(self.file_keys, rows)
        self.first_places = np.cumsum(self.tiles) - self.tiles
        """Each slide's first place. A tile's place is its number in order of slide id and row."""
        filled = np.flatnonzero(self.tiles)
        self._in_file_order = filled[np.argsort(self.first_ids[filled])]
        self._rising_ids = self.first_ids[self._in_file_order]
        self._cache = Cache(_MOST_CACHED)

    def with_slides(self, slides: Sequence[StoredSlide]) -> "Snapshot":
        """The same revision with only some of its slides, and an empty cache."""
        return Snapshot(self.layout, self.recipe, self.reader, self.revision, slides)

    def cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        """What `compute` gives, kept in memory for as long as this revision is the newest."""
        return self._cache.get(key, compute)

    def stored(self, name: str, compute: Callable[[], Arrays], given: object = None) -> Arrays:
        """As `cached`, but also kept on disk. End `name` with a format version.

        The file also serves later revisions that have the same features, so that a corrected
        diagnosis does not cost a new map. `given` must therefore hold everything else that
        `compute` uses, in a form that JSON can write.
        """
        features = self.cached("features", self._digest_of_features)
        subject = hashlib.sha256(json.dumps([features, given]).encode()).hexdigest()
        path = self.layout.cache_folder / f"{name}.npz"
        return self.cached((name, subject), lambda: self.cached_file(path, subject, compute))

    def cached_file(self, path: Path, subject: str, compute: Callable[[], Arrays]) -> Arrays:
        """`cached_arrays`, for a file that must not outlast a removed slide."""
        return cached_arrays(path, subject, compute, self._save)

    def _save(self, path: Path, subject: str, arrays: Arrays) -> None:
        self.keep(path, partial(save_arrays, path, subject, arrays))

    def keep(self, path: Path, write: Callable[[], None]) -> None:
        """Write a derived file, unless the folder is read-only or a slide has since been removed.

        `remove` marks the catalogue and then deletes. This writes and then looks at the mark, so
        one of the two deletes the file.
        """
        with suppress(CollectionError, OSError):
            if not self._holds_removed_slides():
                write()
                if self._holds_removed_slides():
                    path.unlink()

    def _holds_removed_slides(self) -> bool:
        with self.layout.catalogue() as catalogue:
            return self.revision <= int(catalogue.setting(LAST_ERASED) or -1)

    def _digest_of_features(self) -> str:
        versions = sorted(file.write_id for file in self.files.values())
        return hashlib.sha256(json.dumps([versions, len(self.slides)]).encode()).hexdigest()

    def vectors(self, ids: Integers) -> Vectors:
        """The vectors of the tiles with these ids, which are in rising order."""
        return self.reader.vectors(self.files, ids)

    def footprints(self, ids: Integers) -> Iterator[tuple[slice, Footprints]]:
        """For each file, its slice of the rising `ids`, with those tiles' positions and labels."""
        keys = ids >> ROW_BITS
        for start, stop in pairwise([*np.flatnonzero(np.diff(keys, prepend=-1)), len(ids)]):
            file, part = self.files[int(keys[start])], slice(start, stop)
            yield part, self.reader.footprints(file, rows_of(ids[part]))

    @cached_property
    def case_numbers(self) -> dict[str, int]:
        """Each case's number, in order of id."""
        return {
            name: at for at, name in enumerate(sorted({slide.case_id for slide in self.slides}))
        }

    @cached_property
    def cases(self) -> Integers:
        """The number of each slide's case."""
        return np.array([self.case_numbers[slide.case_id] for slide in self.slides], np.int64)

    def of_other_cases(self, case_id: str | None) -> Mask:
        """Which slides are not of this case. With None, that is all of them."""
        return np.asarray(self.cases != self.case_numbers.get(case_id or "", -1))

    def owners(self, ids: Integers) -> Integers:
        """The position of each tile's slide, or -1 if it was removed or embedded again."""
        if not len(self._rising_ids):
            return np.full(len(ids), -1)
        slides = self._in_file_order[np.searchsorted(self._rising_ids, ids, "right") - 1]
        within = ids - self.first_ids[slides]
        return np.where((within >= 0) & (within < self.tiles[slides]), slides, -1)

    def ids_at(self, places: Integers) -> Integers:
        """The ids of the tiles at these places. `places_of` is the inverse."""
        slides = np.searchsorted(self.first_places, places, "right") - 1
        return self.first_ids[slides] + places - self.first_places[slides]

    def places_of(self, ids: Integers) -> Integers:
        slides = self.owners(ids)
        return ids - self.first_ids[slides] + self.first_places[slides]

    def spread_ids(self, runs: int, run_tiles: int) -> Integers:
        """Rising ids of an even sample, taken in `runs` of neighbours to read few files."""
        total = self.tiles.sum()
        starts = np.arange(runs) * total // runs
        return np.unique(self.ids_at(((starts[:, None] + np.arange(run_tiles)) % total).ravel()))

    def blocks(self, wanted: Mask | None = None, size: int | None = None) -> Iterator[Integers]:
        """The ids of all tiles, or of the `wanted` slides, in rising order, `size` at a time."""
        size = size or max(1, _FLOATS_AT_ONCE // self.recipe.dim)
        slides = self._in_file_order
        slides = slides if wanted is None else slides[wanted[slides]]
        ends, total = np.cumsum(self.tiles[slides]), int(self.tiles[slides].sum())
        shifts = self.first_ids[slides] + self.tiles[slides] - ends
        for start in range(0, total, size):
            numbers = np.arange(start, min(start + size, total))
            yield numbers + shifts[np.searchsorted(ends, numbers, "right")]
