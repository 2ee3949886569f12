"""Feature files: TRIDENT's HDF5 layout, with a header of our own and checksums.

They are the source of truth. The index, and the catalogue except for its metadata, can be rebuilt
from them.
"""

import errno
import json
import os
import re
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import h5py
import numpy as np
from imagecodecs import deflate_crc32
from numpy.typing import NDArray

from pathembed.errors import (
    CollectionError,
    DamagedFileError,
    RecipeError,
    UsageError,
    refuse_newer_format,
)
from pathembed.store.recipe import MPP_AT_1X, Recipe
from pathembed.store.records import Footprints, SlideInfo, Tiles
from pathembed.support.arrays import Integers, Mask, Vectors
from pathembed.support.file_names import file_stem
from pathembed.support.files import replacing

T = TypeVar("T")


Checksums = NDArray[np.uint32]
"""Shaped [N, 2]. A row has one for its vector, and one for its position, size and label."""


Cached = Callable[[str, Callable[[], Checksums]], Checksums]
"""A cache of checksums. It is called with a `write_id` and a function that computes them."""

FORMAT_VERSION = 4
PATCH_FILE_PREFIX = "@patches-"
ROW_CHECKSUMS = "row_checksums"
_CHECKSUM_BLOCK_BYTES = 16 << 20
# HDF5 reports a failed call to the system under many types of error, but always with its number.
_ERRNO = re.compile(r"errno = (\d+)")
# A damaged offset in the file causes these errors, so they count as damage and not as a failing
# disk.
_NO_FAULT_OF_THE_DISK = (errno.EINVAL, errno.EOVERFLOW)
# Added to every checksum, so that a file which reads as all zeros does not pass.
_CHECKSUM_OFFSET = np.uint32(0x9E3779B9)


@dataclass(frozen=True)
class Provenance:
    recipe: Recipe
    runtime: str
    precision: str


@dataclass(frozen=True)
class FeatureHeader:
    """Everything in a feature file but its rows. The slides' rows follow each other in order."""

    write_id: str
    written_ns: int
    provenance: Provenance
    slides: tuple[SlideInfo, ...]


def slide_file_name(slide_id: str) -> str:
    return f"{file_stem(slide_id)}.h5"


def new_patch_file_name() -> str:
    """No slide's file can have this name, as `file_stem` escapes a leading @."""
    return f"{PATCH_FILE_PREFIX}{uuid.uuid4().hex[:16]}.h5"


def vector_checksums(features: Vectors) -> Checksums:
    """A checksum for each row, as a search reads only a row or two from each of hundreds of files.

    It is the sum of the row's 32-bit words, so it detects any one changed word. NumPy sums a whole
    block at the speed of memory, where a CRC would cost a call for each row.
    """
    words = np.ascontiguousarray(features, np.float32).view(np.uint32)
    return np.asarray(words.sum(axis=1, dtype=np.uint32) + _CHECKSUM_OFFSET)


def place_checksums(
    coords: Integers | None, size_px: Integers, labels: Sequence[str] | None
) -> Checksums:
    """A checksum of each row's position, size and label."""
    numbers = np.column_stack([size_px] if coords is None else [size_px, coords + 1])
    sums = np.ascontiguousarray(numbers, np.int64).view(np.uint32).sum(axis=1, dtype=np.uint32)
    if labels is not None:
        known = {label: zlib.crc32(label.encode()) for label in set(labels)}
        sums += np.array([known[label] for label in labels], np.uint32)
    return np.asarray(sums + _CHECKSUM_OFFSET)


class FeatureWriter:
    """Fills a file block by block and in any order, so that no slide has to fit in memory."""

    def __init__(self, file: h5py.File, header: FeatureHeader) -> None:
        self.header = header
        self._features = file["features"]
        self._written = np.zeros(len(self._features), bool)
        self.vector_sums = np.zeros(len(self._features), np.uint32)

    @property
    def complete(self) -> bool:
        return bool(self._written.all())

    def write(self, first_row: int, features: Vectors) -> None:
        if not np.isfinite(features).all():
            raise UsageError("The features hold NaN or infinity.")
        rows = slice(first_row, first_row + len(features))
        self._features[rows] = features
        self._written[rows] = True
        self.vector_sums[rows] = vector_checksums(features)


@contextmanager
def writing_features(
    path: Path,
    provenance: Provenance,
    slides: Sequence[SlideInfo],
    coords: Integers | None,
    size_px: Integers,
    labels: Sequence[str] | None = None,
) -> Iterator[FeatureWriter]:
    """Yield a writer for the vectors. The file appears once the block ends with all of them."""
    header = FeatureHeader(uuid.uuid4().hex, time.time_ns(), provenance, tuple(slides))
    rows = sum(slide.tiles for slide in slides)
    if any(column is not None and len(column) != rows for column in (coords, size_px, labels)):
        raise UsageError(f"{path.name} needs one position and size for each of its {rows} rows.")
    # Through a Python file, so that a full disk is an OSError and not HDF5's own failure.
    with replacing(path) as partial, partial.open("w+b") as raw, h5py.File(raw, "w") as file:
        file.create_dataset("features", (rows, provenance.recipe.dim), np.float32)
        file["size_px"] = np.asarray(size_px, np.int64)
        if coords is not None:
            file["coords"] = np.asarray(coords, np.int64).reshape(rows, 2)
        if labels is not None:
            file.create_dataset("label", data=list(labels), dtype=h5py.string_dtype())
        _write_header(file, header)
        writer = FeatureWriter(file, header)
        yield writer
        if not writer.complete:
            raise CollectionError(f"{path.name} was closed before all its rows were written.")
        corners = None if coords is None else np.reshape(coords, (rows, 2))
        places = place_checksums(corners, size_px, labels)
        file[ROW_CHECKSUMS] = np.column_stack([writer.vector_sums, places])
        file.attrs["checksum"] = _checksum(file)


def write_features(
    path: Path, provenance: Provenance, slides: Sequence[SlideInfo], tiles: Tiles
) -> FeatureHeader:
    """`writing_features` for rows that are all in memory."""
    if tiles.features.shape[1:] != (provenance.recipe.dim,):
        raise RecipeError(
            f"The collection's vectors are {provenance.recipe.dim} wide, and these have the "
            f"shape {tiles.features.shape}."
        )
    labels = None if tiles.labels is None else list(tiles.labels)
    with writing_features(path, provenance, slides, tiles.coords, tiles.size_px, labels) as writer:
        writer.write(0, tiles.features)
    return writer.header


def _write_header(file: h5py.File, header: FeatureHeader) -> None:
    provenance, first = header.provenance, header.slides[0]
    file.attrs.update(
        format_version=FORMAT_VERSION,
        write_id=header.write_id,
        written_ns=header.written_ns,
        recipe=provenance.recipe.to_json(),
        runtime=provenance.runtime,
        precision=provenance.precision,
    )
    file["slides"] = json.dumps([asdict(slide) for slide in header.slides])
    file["features"].attrs["encoder"] = provenance.recipe.encoder
    if first.kind == "patch":
        ids = [slide.slide_id for slide in header.slides]
        file.create_dataset("ids", data=ids, dtype=h5py.string_dtype())
        return
    file["features"].attrs["name"] = first.slide_id
    tiling = provenance.recipe.tiling
    if tiling and first.mpp:
        # TRIDENT has one size for a slide; with several fields of view, `size_px` is the truth.
        size_px = file["size_px"][0] if first.tiles else tiling.tile_px * tiling.mpp / first.mpp
        file["coords"].attrs.update(
            name=first.slide_id,
            patch_size=tiling.tile_px,
            patch_size_level0=round(size_px),
            level0_magnification=round(MPP_AT_1X / first.mpp),
            target_magnification=round(
                MPP_AT_1X * tiling.tile_px / tiling.nominal_um(size_px, first.mpp)
            ),
            overlap=tiling.overlap_px,
            level0_width=first.width_px or 0,
            level0_height=first.height_px or 0,
        )


def _checksum(file: h5py.File, each_block: Callable[[Vectors], object] = len) -> int:
    """The CRC of the whole file's data. `each_block` is shown the vectors as they are read."""
    features = file["features"]
    step = max(1, _CHECKSUM_BLOCK_BYTES // (4 * max(1, features.shape[1])))
    checksum = zlib.crc32(file["slides"][()])
    for name in ("coords", "size_px"):
        if name in file:
            checksum = zlib.crc32(file[name][()].tobytes(), checksum)
    for label in file.get("label", np.empty(0))[()]:
        checksum = zlib.crc32(label, checksum)
    for start in range(0, len(features), step):
        block = features[start : start + step]
        checksum = deflate_crc32(block.reshape(-1).view(np.uint8), checksum)
        each_block(block)
    return checksum


class FeatureReader:
    """Reads a file through HDF5, and checks every row that it returns."""

    def __init__(self, file: h5py.File, cached: Cached | None) -> None:
        self._file, self._cached = file, cached
        self.write_id = str(file.attrs["write_id"])

    def provenance(self) -> Provenance:
        attrs = self._file.attrs
        return Provenance(Recipe.from_json(attrs["recipe"]), attrs["runtime"], attrs["precision"])

    def header(self) -> FeatureHeader:
        return FeatureHeader(
            self.write_id,
            int(self._file.attrs["written_ns"]),
            self.provenance(),
            tuple(SlideInfo(**slide) for slide in json.loads(self._file["slides"][()])),
        )

    def read(self, rows: slice | Integers) -> Tiles:
        """`rows` is a slice, or row numbers in rising order."""
        expected, features = self._expected(rows), _read_rows(self._file["features"], rows)
        _require_checksums(vector_checksums(features), expected[:, 0], "vectors")
        coords, size_px, labels = self._places(rows)
        _require_checksums(place_checksums(coords, size_px, labels), expected[:, 1], "positions")
        return Tiles(features, coords, size_px, labels)

    def footprints(self, rows: slice | Integers) -> Footprints:
        coords, size_px, labels = self._places(rows)
        found = place_checksums(coords, size_px, labels)
        _require_checksums(found, self._expected(rows)[:, 1], "positions")
        return Footprints(coords, size_px, [""] * len(size_px) if labels is None else labels)

    def _places(self, rows: slice | Integers) -> tuple[Integers | None, Integers, Any]:
        file = self._file
        return (
            _read_rows(file["coords"], rows) if "coords" in file else None,
            _read_rows(file["size_px"], rows),
            _read_rows(file["label"].asstr(), rows) if "label" in file else None,
        )

    def _expected(self, rows: slice | Integers) -> Checksums:
        if ROW_CHECKSUMS in self._file:
            return np.asarray(_read_rows(self._file[ROW_CHECKSUMS], rows))
        # A file of format 1 has only one checksum, so those of its rows come from verifying it all.
        return (self._cached(self.write_id, self.verify) if self._cached else self.verify())[rows]

    def offsets(self) -> dict[str, int | None]:
        """The byte at which each dataset starts, or None for one that only HDF5 can read."""
        types: dict[str, Any] = {
            "features": np.float32,
            "coords": np.int64,
            "size_px": np.int64,
            "label": None,
            ROW_CHECKSUMS: np.uint32,
        }
        present = {name: self._file[name] for name in types if name in self._file}
        return {
            name: dataset.id.get_offset() if dataset.dtype == types[name] else None
            for name, dataset in present.items()
        }

    def verify(self) -> Checksums:
        """Check the whole file. Returns the checksums of its rows."""
        whole, sums = self._compute_checksums()
        if whole != self._file.attrs["checksum"]:
            raise ValueError("its checksum does not match")
        if ROW_CHECKSUMS in self._file:
            _require_checksums(sums, self._file[ROW_CHECKSUMS][()], "rows")
        return sums

    def intact_rows(self) -> Mask:
        """Which rows pass their checksums. In a file of format 1, all do or none."""
        if ROW_CHECKSUMS not in self._file:
            return np.ones(len(self.verify()), bool)
        return np.asarray(
            (self._compute_checksums()[1] == self._file[ROW_CHECKSUMS][()]).all(axis=1)
        )

    def _compute_checksums(self) -> tuple[int, Checksums]:
        blocks = [np.empty(0, np.uint32)]
        whole = _checksum(self._file, lambda block: blocks.append(vector_checksums(block)))
        places = place_checksums(*self._places(slice(None)))
        return whole, np.column_stack([np.concatenate(blocks), places])


def _read_rows(dataset: Any, rows: slice | Integers) -> Any:
    if isinstance(rows, slice) or not len(rows) or rows[-1] - rows[0] >= 8 * len(rows):
        return dataset[rows]
    span = dataset[rows[0] : rows[-1] + 1]  # HDF5 is slow to follow a list of rows.
    return span if len(span) == len(rows) else span[rows - rows[0]]


def _require_checksums(found: Checksums, expected: Checksums, what: str) -> None:
    if not np.array_equal(found, expected):
        raise ValueError(f"some of its {what} do not match their checksums")


@contextmanager
def reading_features(path: Path, cached: Cached | None = None) -> Iterator[FeatureReader]:
    """Open a feature file. A disk's failure is an `OSError`, and only wrong bytes are damage."""
    try:
        # Files are replaced and never changed, so HDF5's lock would guard nothing.
        with h5py.File(path, "r", locking=False) as file:
            refuse_newer_format(path, file.attrs["format_version"], FORMAT_VERSION, CollectionError)
            yield FeatureReader(file, cached)
    except (OSError, LookupError, ValueError, TypeError, RuntimeError, AttributeError) as error:
        if number := disk_errno(error):
            raise OSError(number, os.strerror(number), str(path)) from error
        raise DamagedFileError(
            f"The feature file {path} is damaged ({error}). Run `pathembed doctor` on the "
            "collection, then embed its slides again."
        ) from error


def disk_errno(error: Exception) -> int:
    """The errno if `error` comes from the disk or the system, or 0 if the file is damaged."""
    stated = _ERRNO.search(str(error))
    number = int(stated[1]) if stated else getattr(error, "errno", None) or 0
    return 0 if number in _NO_FAULT_OF_THE_DISK else number


def read_with_retry(path: Path, read: Callable[[FeatureReader], T]) -> T:
    """Run `read` on a file, and try once more before calling the file damaged.

    This is for callers that discard damaged files, which a passing read error must not cause.
    """
    with suppress(DamagedFileError), reading_features(path) as reader:
        return read(reader)
    with path.open("rb") as file:  # Without HDF5, a failing disk raises a plain OSError.
        while file.read(_CHECKSUM_BLOCK_BYTES):
            pass
    with reading_features(path) as reader:
        return read(reader)


def verified_header(path: Path) -> FeatureHeader:
    def read(reader: FeatureReader) -> FeatureHeader:
        reader.verify()
        return reader.header()

    return read_with_retry(path, read)
