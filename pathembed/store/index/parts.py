"""The part files of a compact index. Each holds the codes of every tile of some feature files.

A part's code is fitted to its own tiles, so slides from a new organ never meet a stale one. Parts
are written whole and never changed, so searches need no lock.
"""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from imagecodecs import deflate_crc32
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from pathembed.errors import BrokenIndexError
from pathembed.store.collection import Collection
from pathembed.store.records import StoredFile
from pathembed.store.rows import Address, tile_ids
from pathembed.support.arrays import Integers, Vectors, unit_rows
from pathembed.support.files import write_file

if TYPE_CHECKING:
    from pathembed.store.index.codes import Codes

FORMAT_VERSION = 2
PART_ROWS = 400_000
"""Larger parts are quicker to search, and slower to rebuild when one of their slides goes."""
SUFFIX = ".safetensors"
_FITTED_ROWS, _RUN_ROWS = 8192, 4
_FLOATS_AT_ONCE = 1 << 20
_FEWEST_REPRESENTATIVES, _MOST_REPRESENTATIVES = 8, 32


@dataclass(frozen=True)
class Part:
    """A part's header. Its rows are those of `files`, one after the other."""

    path: Path
    files: tuple[StoredFile, ...]
    addresses: Mapping[str, Address]
    checksums: Mapping[str, int]

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    @cached_property
    def file_starts(self) -> Integers:
        return np.cumsum([0, *(file.rows for file in self.files[:-1])])

    @cached_property
    def file_keys(self) -> Integers:
        return np.array([file.key for file in self.files], np.int64)

    def ids(self, rows: Integers) -> Integers:
        at = np.searchsorted(self.file_starts, rows, "right") - 1
        return tile_ids(self.file_keys[at], rows - self.file_starts[at])

    def arrays(self, *names: str) -> dict[str, NDArray[Any]]:
        """The part's arrays with these `names`, or all, each checked against its checksum."""
        with _opened(self.path) as file:
            found = {
                name: file.get_tensor(name) for name in self.checksums if name in names or not names
            }
            if any(_checksum(array) != self.checksums[name] for name, array in found.items()):
                raise ValueError("its checksum does not match")
        return found

    def codes(self) -> "Codes":
        from pathembed.store.index.codes import Codes

        arrays = self.arrays("centre", "axes", "faiss")
        try:
            return Codes.from_arrays(arrays)
        except RuntimeError as error:
            raise BrokenIndexError(f"This version of faiss cannot read {self.path}") from error

    def representative_ids(self) -> Integers:
        return self.arrays("representative_ids")["representative_ids"]

    def representatives(self) -> NDArray[np.float16]:
        return self.arrays("representatives")["representatives"]


def read_part(path: Path) -> Part:
    with _opened(path) as file:
        text = file.metadata()["part"]
        header = json.loads(text)
        if header["format_version"] != FORMAT_VERSION:
            raise ValueError("another release wrote it")
        if path.name != _name(text):
            raise ValueError("its header has changed")
    files = tuple(StoredFile(*facts) for facts in header["files"])
    addresses = {write_id: Address(*address) for write_id, address in header["addresses"].items()}
    return Part(path, files, addresses, header["checksums"])


def read_parts(folder: Path) -> tuple[list[Part], list[BrokenIndexError]]:
    """The parts that can be read, the largest first, and what is wrong with the others."""
    parts, faults = [], []
    for path in sorted(folder.glob(f"*{SUFFIX}")):
        try:
            parts.append(read_part(path))
        except BrokenIndexError as error:
            faults.append(error)
    return sorted(parts, key=lambda part: -part.rows), faults


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BrokenIndexError(f"The index file {path} cannot be read ({error})") from error


def _name(header: str) -> str:
    return hashlib.sha256(header.encode()).hexdigest()[:32] + SUFFIX


def _checksum(array: NDArray[Any]) -> int:
    # libdeflate's CRC is the fastest, and every search from the command line checks every code.
    shape = deflate_crc32(f"{array.dtype.str}{array.shape}".encode())
    content: Any = array.reshape(-1).view(np.uint8)
    return int(deflate_crc32(content, shape))


def plan_parts(new: Sequence[StoredFile], kept: Sequence[Part]) -> list[list[StoredFile]]:
    """Group the `new` files into parts, together with any small parts that they outweigh.

    Adding a slide thus costs only its own coding, and now and then that of the latest other slides.
    """
    files, rows = list(new), sum(file.rows for file in new)
    for part in sorted(kept, key=lambda part: part.rows):
        if part.rows <= min(rows, PART_ROWS // 2):
            files, rows = [*files, *part.files], rows + part.rows
    groups: list[list[StoredFile]] = []
    room = 0
    for file in sorted(files, key=lambda file: file.key):
        if room <= 0:
            groups.append([])
            room = PART_ROWS
        groups[-1].append(file)
        room -= file.rows
    return groups


def write_part(folder: Path, files: Sequence[StoredFile]) -> Part:
    """Code these files of the collection in `folder`."""
    from pathembed.store.index.codes import Codes, typical_rows

    collection = Collection(folder)
    reader, by_key = collection.reader, {file.key: file for file in files}

    def read(ids: Integers) -> Vectors:
        return unit_rows(reader.vectors(by_key, ids))

    def representatives_of(file: StoredFile) -> Integers:
        count = round(math.sqrt(file.rows) / 2)
        count = min(max(count, _FEWEST_REPRESENTATIVES), _MOST_REPRESENTATIVES)
        rows = typical_rows(file.rows, count, lambda rows: read(tile_ids(file.key, rows)))
        # The first row is always among them: it tells which version of a file a table holds.
        return tile_ids(file.key, np.union1d(rows, [0]))

    ids = np.concatenate([tile_ids(file.key, np.arange(file.rows)) for file in files])
    step = max(1, _FLOATS_AT_ONCE // collection.recipe.dim)
    blocks = [
        partial(reader.vectors, by_key, ids[at : at + step]) for at in range(0, len(ids), step)
    ]
    # The sample is read in short runs of rows, as each run costs the disk a seek.
    runs = np.arange(len(ids)) // _RUN_ROWS
    sample = read(ids[runs % -(-len(ids) // _FITTED_ROWS) == 0])
    arrays = Codes.fit(sample, blocks, len(ids)).to_arrays()
    chosen = np.concatenate([representatives_of(file) for file in files])
    arrays |= {"representative_ids": chosen, "representatives": read(chosen).astype(np.float16)}
    header = json.dumps(
        {
            "format_version": FORMAT_VERSION,
            "files": [astuple(file) for file in files],
            "addresses": reader.addresses,
            "checksums": {name: _checksum(array) for name, array in arrays.items()},
        }
    )
    path = collection.codes_folder / _name(header)
    write_file(path, save(arrays, {"part": header}))
    return read_part(path)
