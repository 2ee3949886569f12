"""The address of a remote file or folder, which finding and naming slides use like a `Path`."""

import hashlib
import io
import posixpath
import threading
import uuid
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, Self, cast
from urllib.parse import quote, unquote

from cachetools import LRUCache

from pathembed.errors import RemoteError, SlideError
from pathembed.remote import stores
from pathembed.remote.servers import changed_error
from pathembed.remote.stores import Stat, Url
from pathembed.support.file_names import KNOWN_SUFFIXES, ZARR

_LEAST_FETCH, _MOST_AHEAD, _NEARBY = 16 << 10, 4 << 20, 128 << 10
# What was read to recognise a file is kept, so that embedding it need not fetch that again.
_PIECES: MutableMapping[int, dict[int, bytes]] = LRUCache(
    256 << 20, lambda pieces: 1024 + sum(map(len, pieces.values()))
)
_PIECES_LOCK, _MOST_KEPT = threading.Lock(), 2 * _MOST_AHEAD


@dataclass(unsafe_hash=True, repr=False)
class Address(Url):
    """It stands for the object as it was first seen, and refuses to read another version."""

    def __post_init__(self) -> None:
        self._stat: Stat | None = None
        self._is_folder: bool | None = None if self.key else True
        self._entries: dict[str, Address] | None = None
        self._is_unlisted = False
        self._parent: Address | None = None
        self._token, self._asking_once = uuid.uuid4().int, threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_entries": None, "_parent": None, "_asking_once": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _asking_once=threading.RLock())

    def __lt__(self, other: "Address | Path") -> bool:
        return self.parts < other.parts

    def __truediv__(self, name: str) -> "Address":
        if self._entries and name in self._entries:
            return self._entries[name]
        if name == ".." or "/" in name:
            raise SlideError(f"A file in {self} names {name!r}, which is in another folder.")
        child = replace(self, key=posixpath.join(self.key, quote(name) if self.is_web else name))
        # A web server's index leaves out hidden files.
        child._is_unlisted = self._entries is not None and not self.is_web
        return child

    @property
    def parts(self) -> tuple[str, ...]:
        names = filter(None, self.key.split("/"))
        return (f"{self.scheme}:", self.host, *(map(unquote, names) if self.is_web else names))

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return self.name.removesuffix(self.suffix)

    @property
    def parent(self) -> "Address":
        return self._parent or replace(self, key=self.key.rpartition("/")[0]).as_folder()

    def with_name(self, name: str) -> "Address":
        return self if name == self.name else self.parent / name

    def as_folder(self) -> Self:
        """Itself, known to be a folder without asking."""
        self._is_folder = True
        return self

    def share_parent(self, known: dict[tuple["Address", str], "Address"]) -> None:
        """Take its folder from those `known`, so that one listing serves all its files."""
        self._parent = known.setdefault((self.parent, self.query), self.parent)

    def resolve(self) -> Self:
        return self

    def is_dir(self) -> bool:
        if self._is_folder is None:
            self._is_folder = self._turns_out_a_folder()
        return self._is_folder

    def _turns_out_a_folder(self) -> bool:
        """Only asking tells, and without the right to list, a folder is refused as a file."""
        if self._is_unlisted or self.suffix.lower() in KNOWN_SUFFIXES - {ZARR}:
            return False
        try:
            self.stat()
        except RemoteError as error:
            if not self.is_web and error.status not in (403, 404):
                raise
            try:
                if any(self.iterdir()):
                    return True
            except RemoteError as unlisted:
                if error.status == 404 and unlisted.status != 404:
                    raise
            if error.status != 404:
                raise
        return False

    def is_file(self) -> bool:
        try:
            return not (self._is_unlisted or self.is_dir()) and bool(self.stat())
        except RemoteError as error:
            if error.status != 404:
                raise
            return False

    def exists(self) -> bool:
        return self.is_dir() or self.is_file()

    def iterdir(self) -> Iterator["Address"]:
        with self._asking_once:
            if self._entries is None:
                entries = {}
                for name, entry in stores.listing(self).items():
                    entries[name] = child = self / name
                    child._is_folder, child._parent = entry is True, self
                    child._stat = entry if isinstance(entry, Stat) else None
                above = self._parent._entries if self._parent and self.is_web else None
                if above and above.keys() == entries.keys():
                    raise SlideError(f"{self} has the index of the folder above it. Leave it out.")
                self._entries = entries
        return iter(self._entries.values())

    def stat(self) -> Stat:
        """This fetches the start of the file, as a signed address allows no HEAD request."""
        with self._asking_once:
            if self._stat is None:
                self._stat, head = self._get(0, _LEAST_FETCH)
                self._keep(0, head)
            return self._stat

    def stamp(self) -> str:
        """A text that changes with the object."""
        stat = self.stat()
        version = stat.version or hashlib.sha256(self._read(0, _LEAST_FETCH, 0)).hexdigest()
        return f"{stat.st_size}:{version}"

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        return opened(self._read, self.stat().st_size)

    def read_bytes(self) -> bytes:
        return self._read(0, self.stat().st_size, 0)

    def fetch(self, start: int, stop: int) -> bytes:
        """Exactly these bytes, from the server."""
        expected = self.stat()
        stat, content = self._get(start, stop)
        if stat != expected or len(content) != stop - start:
            raise changed_error(self)
        return content

    def _get(self, start: int, stop: int) -> tuple[Stat, bytes]:
        return stores.get(self, start, stop)

    def pieces(self) -> dict[int, bytes]:
        """What this process still holds of the file, by offset."""
        with _PIECES_LOCK:
            return dict(_PIECES.get(self._token, {}))

    def _keep(self, start: int, piece: bytes) -> None:
        pieces = self.pieces() | {start: piece}
        while sum(map(len, pieces.values())) > _MOST_KEPT:
            del pieces[next(iter(pieces))]
        with _PIECES_LOCK:
            _PIECES[self._token] = pieces

    def _read(self, start: int, stop: int, ahead: int) -> bytes:
        size, found = self.stat().st_size, []
        while start < min(stop, size):
            first, piece = self._piece_at(start, min(max(stop, start + ahead), size))
            found.append(piece[start - first : stop - first])
            start += len(found[-1])
        return b"".join(found)

    def _piece_at(self, start: int, farthest: int) -> tuple[int, bytes]:
        with self._asking_once:
            pieces = self.pieces()
            for first, piece in pieces.items():
                if first <= start < first + len(piece):
                    return first, piece
            piece = self.fetch(start, min([farthest, *(at for at in pieces if at > start)]))
            self._keep(start, piece)
            return start, piece


def opened(read: Callable[[int, int, int], bytes], size: int) -> IO[bytes]:
    """A file whose `read` takes a start, a stop, and how much to fetch if those are missing."""
    return cast(IO[bytes], _RemoteFile(read, size))


class _RemoteFile(io.RawIOBase):
    """Parsers take a failed read for damage and go on, so leaving the `with` raises it again."""

    def __init__(self, read: Callable[[int, int, int], bytes], size: int) -> None:
        self._read, self._size = read, size
        self._position = self._run_start = self._run_stop = 0
        self._failure: RemoteError | None = None

    def __exit__(self, *_: Any) -> None:
        self.close()
        if self._failure:
            raise self._failure

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise ValueError("an offset in it is negative")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        stop = self._size if size is None or size < 0 else min(start + size, self._size)
        if stop <= start:
            return b""
        # The longer a parser has been reading on, the further it is likely to go.
        if not self._run_start <= start < self._run_stop + _NEARBY:
            self._run_start = start
        ahead = min(max(_LEAST_FETCH, (start - self._run_start) // 2), _MOST_AHEAD)
        try:
            content = self._read(start, stop, ahead)
        except RemoteError as error:
            self._failure = error
            raise
        self._position = self._run_stop = stop
        return content

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        content = self.read(len(target))
        target[: len(content)] = content
        return len(content)
