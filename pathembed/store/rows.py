"""Rows of feature files, read straight from their bytes.

A search needs a row or two of hundreds of files, and HDF5 takes milliseconds over each.
"""

import os
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pathembed.arrays import Integers, Vectors
from pathembed.store.collection import Collection
from pathembed.store.listing import ROW_BITS, rows_of
from pathembed.store.records import Footprints, StoredFile

Runs = Sequence[tuple[int, NDArray[Any]]]
"""Each a first row, and the array to fill from there."""


class Address(NamedTuple):
    """Where each dataset of a file starts, for as long as the file has this size and time."""

    size: int
    mtime_ns: int
    offsets: Mapping[str, int | None]


class RowReader:
    """Thread-safe. `addresses` holds what it has learnt, by `write_id`."""

    def __init__(self, collection: Collection) -> None:
        self.addresses: dict[str, Address] = {}
        self._collection, self._folder = collection, os.fspath(collection.features_folder)

    def vectors(self, files: Mapping[int, StoredFile], ids: Integers) -> Vectors:
        """`ids` rise, and `files` has their files by key."""
        vectors = np.empty((len(ids), self._collection.recipe.dim), np.float32)
        keys, rows = ids >> ROW_BITS, rows_of(ids)
        runs: dict[int, list[tuple[int, Vectors]]] = {}
        edges = [*np.flatnonzero(np.diff(ids, prepend=-2) != 1).tolist(), len(ids)]
        for start, stop in pairwise(edges):
            runs.setdefault(int(keys[start]), []).append((int(rows[start]), vectors[start:stop]))
        for key, of_file in runs.items():
            if not self._fill(files[key], "features", of_file):
                ours = keys == key
                vectors[ours] = self._collection.read_rows(files[key], rows[ours]).features
        return vectors

    def footprints(self, file: StoredFile, first_row: int, count: int) -> Footprints:
        sizes, coords = np.empty((count, 1), np.int64), np.empty((count, 2), np.int64)
        if count and self._fill(file, "size_px", [(first_row, sizes)]):
            present = self.addresses[file.write_id].offsets
            if "label" not in present and "coords" not in present:
                return Footprints(None, sizes[:, 0], [""] * count)
            if "label" not in present and self._fill(file, "coords", [(first_row, coords)]):
                return Footprints(coords, sizes[:, 0], [""] * count)
        with self._collection.open_file(file) as reader:
            return reader.footprints(slice(first_row, first_row + count))

    def _fill(self, file: StoredFile, dataset: str, runs: Runs) -> bool:
        """False leaves it to HDF5, which reads a repacked file, and names any fault."""
        try:
            descriptor = os.open(f"{self._folder}/{file.name}", os.O_RDONLY)
        except OSError:
            return False
        try:
            start = self._offsets(file, os.fstat(descriptor)).get(dataset)
            return start is not None and all(
                os.preadv(descriptor, [out.data], start + row * out[0].nbytes) == out.nbytes
                for row, out in runs
            )
        finally:
            os.close(descriptor)

    def _offsets(self, file: StoredFile, opened: os.stat_result) -> Mapping[str, int | None]:
        known, state = self.addresses.get(file.write_id), (opened.st_size, opened.st_mtime_ns)
        if known and known[:2] == state:
            return known.offsets
        with self._collection.open_file(file) as reader:
            offsets = reader.offsets()
            # HDF5 has opened it by name, and a writer may have replaced it in between.
            if not os.path.samestat(opened, (self._collection.features_folder / file.name).stat()):
                return {}
        self.addresses[file.write_id] = Address(*state, offsets)
        return offsets
