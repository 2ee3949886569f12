"""The one way to read stored rows: their vectors, places and labels, each checked.

A search needs a row or two of hundreds of files, and HDF5 takes milliseconds to open each. So rows
are read straight from a file's bytes. HDF5 is used only for labels, for files that another program
has repacked, and to diagnose a row that fails its checksum.
A tile's id is `file_key << 32 | row`, here and in every index.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pathembed.errors import CollectionChangedError, DamagedFileError
from pathembed.store.cache import cached_arrays
from pathembed.store.features import (
    ROW_CHECKSUMS,
    Checksums,
    FeatureReader,
    place_checksums,
    reading_features,
    vector_checksums,
)
from pathembed.store.layout import Layout
from pathembed.store.records import Footprints, StoredFile, Tiles
from pathembed.support.arrays import Integers, Vectors
from pathembed.support.file_names import file_stem

ROW_BITS = 32

Span = tuple[int, slice]
"""A file's first row to read, and the rows of an array to fill from there."""


def tile_ids(file_key: int | Integers, rows: Integers) -> Integers:
    return file_key << ROW_BITS | rows


def rows_of(ids: Integers) -> Integers:
    return ids & (1 << ROW_BITS) - 1


class Address(NamedTuple):
    """Where each dataset of a file starts. It is valid while the file has this size and time."""

    size: int
    mtime_ns: int
    offsets: Mapping[str, int | None]


class RowReader:
    """Reads rows of any feature file. Threads may share it.

    `addresses` holds the layout of each file that it has seen, by `write_id`.
    """

    def __init__(self, layout: Layout, dim: int) -> None:
        self.addresses: dict[str, Address] = {}
        self._layout, self._folder, self._dim = layout, os.fspath(layout.features_folder), dim
        self._checksums: dict[str, Checksums] = {}

    def read(self, file: StoredFile, rows: Integers) -> Tiles:
        """Everything about some rows of one file, which are in rising order."""
        vectors = self.vectors({file.key: file}, tile_ids(file.key, rows))
        coords, sizes, labels = self.footprints(file, rows)
        return Tiles(vectors, coords, sizes, np.array(labels, object) if any(labels) else None)

    def vectors(self, files: Mapping[int, StoredFile], ids: Integers) -> Vectors:
        """The vectors of the tiles with these rising `ids`. `files` holds their files by key."""
        vectors = np.empty((len(ids), self._dim), np.float32)
        keys, rows = ids >> ROW_BITS, rows_of(ids)
        expected = np.zeros((len(ids), 2), np.uint32)
        spans: dict[int, list[Span]] = {}
        edges = [*np.flatnonzero(np.diff(ids, prepend=-2) != 1).tolist(), len(ids)]
        for start, stop in pairwise(edges):
            spans.setdefault(int(keys[start]), []).append((int(rows[start]), slice(start, stop)))
        unread = [
            key
            for key, of_file in spans.items()
            if not self._fill(files[key], of_file, expected, features=vectors)
        ]
        for key in {*unread, *keys[vector_checksums(vectors) != expected[:, 0]].tolist()}:
            ours = keys == key
            with self.open(files[key]) as reader:
                vectors[ours] = reader.read(rows[ours]).features
        return vectors

    def footprints(self, file: StoredFile, rows: Integers) -> Footprints:
        """The places and labels of some rows of one file, which are in rising order."""
        first = int(rows[0]) if len(rows) else 0
        count = int(rows[-1]) + 1 - first if len(rows) else 0
        sizes, corners = np.empty(count, np.int64), np.empty((count, 2), np.int64)
        spans, expected = [(first, slice(count))], np.empty((count, 2), np.uint32)
        if count and self._fill(file, spans, expected, size_px=sizes):
            present, taken = self.addresses[file.write_id].offsets, rows - first
            has_coords = "coords" in present
            if "label" not in present and (
                not has_coords or self._fill(file, spans, expected, coords=corners)
            ):
                coords, sizes = corners[taken] if has_coords else None, sizes[taken]
                if np.array_equal(place_checksums(coords, sizes, None), expected[taken, 1]):
                    return Footprints(coords, sizes, [""] * len(rows))
        with self.open(file) as reader:
            return reader.footprints(rows if count else slice(0))

    @contextmanager
    def open(self, file: StoredFile) -> Iterator[FeatureReader]:
        """Open a feature file, if it is still the version that the catalogue described."""
        path = self._layout.features_folder / file.name
        changed = CollectionChangedError(
            f"{path} is gone or is not the file in the catalogue. If no other command is "
            "writing to the collection, `pathembed reindex` puts the catalogue right."
        )
        changed.write_id = file.write_id
        try:
            with reading_features(path, self._cached_checksums) as reader:
                if reader.write_id != file.write_id:
                    raise changed
                yield reader
        except FileNotFoundError:
            raise changed from None
        except DamagedFileError as error:
            error.write_id = error.write_id or file.write_id
            raise

    def _cached_checksums(self, write_id: str, compute: Callable[[], Checksums]) -> Checksums:
        if write_id not in self._checksums:
            path = self._layout.cache_folder / "checksums" / f"{file_stem(write_id)}.npz"
            arrays = cached_arrays(path, write_id, lambda: {"rows": compute()})
            self._checksums[write_id] = arrays["rows"]
        return self._checksums[write_id]

    def _checksums_of_format_1(self, file: StoredFile) -> Checksums:
        def compute() -> Checksums:
            with self.open(file) as reader:
                return reader.verify()

        return self._cached_checksums(file.write_id, compute)

    def _fill(
        self, file: StoredFile, spans: Sequence[Span], expected: Checksums, **outs: NDArray[Any]
    ) -> bool:
        """Read datasets into `outs`, and their rows' checksums into `expected`.

        Returns False if the file cannot be read in this way.
        """
        with ExitStack() as stack, suppress(OSError):
            descriptor = os.open(f"{self._folder}/{file.name}", os.O_RDONLY)
            stack.callback(os.close, descriptor)
            offsets = self._offsets(file, os.fstat(descriptor))
            if ROW_CHECKSUMS in offsets:
                outs[ROW_CHECKSUMS] = expected
            elif offsets:
                computed = self._checksums_of_format_1(file)
                for row, part in spans:
                    expected[part] = computed[row : row + len(expected[part])]
            return all(
                (start := offsets.get(name)) is not None
                and os.preadv(descriptor, [out[part].data], start + row * out.strides[0])
                == out[part].nbytes
                for name, out in outs.items()
                for row, part in spans
            )
        return False

    def _offsets(self, file: StoredFile, opened: os.stat_result) -> Mapping[str, int | None]:
        known, state = self.addresses.get(file.write_id), (opened.st_size, opened.st_mtime_ns)
        if known and known[:2] == state:
            return known.offsets
        with self.open(file) as reader:
            offsets = reader.offsets()
            # HDF5 has opened it by name, and a writer may have replaced it in between.
            if not os.path.samestat(opened, (self._layout.features_folder / file.name).stat()):
                return {}
        self.addresses[file.write_id] = Address(*state, offsets)
        return offsets
