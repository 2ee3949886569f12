"""A remote slide's stand-in on the disk, which holds as much of it as has been asked for.

It is a folder in the cache, with sparse copies of the slide's files. Several processes can fill
and read it at once, so none fetches what another has already stored.
"""

import json
import os
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from operator import call
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from pathembed.errors import PathembedError, RemoteError, SlideError
from pathembed.remote.address import Address, opened
from pathembed.remote.dicomweb import Record, WebSeries
from pathembed.remote.locations import Location
from pathembed.remote.servers import in_parallel, number_in_environment
from pathembed.support.arrays import Integers
from pathembed.support.files import cache_folder, explained, files_under, partial_for

Wanted: TypeAlias = Mapping[int, Integers]
"""By the number of a file or instance, two rows: the starts and stops of bytes, or of frames."""
_LIMIT = "PATHEMBED_STAGING_GB"
_PAGE = 1024
_JOINED_PAGES, _REQUEST_PAGES = 4, 4096
_REQUEST_FRAMES = 256  # Their numbers must fit in a URL.
_FILES, _WHOLE = "files", "whole"
_PIXELS_PER_BYTE = 3


class NoRoomError(SlideError):
    """Slides that are open take up the staging cache."""


class WholeNeededError(PathembedError):
    """A reader process has met a format that its owner must fetch whole."""


class Room:
    """The bytes that are promised to staged slides. A slide on its own always has room."""

    def __init__(self) -> None:
        self._taken, self._changed = 0, threading.Condition()

    def take(self, size: int, *, wait: bool) -> bool:
        def fits() -> bool:
            return not self._taken or self._taken + size <= limit_bytes()

        with self._changed:
            if found := self._changed.wait_for(fits, None if wait else 0):
                self._taken += size
            return found

    def give_back(self, size: int) -> None:
        with self._changed:
            self._taken -= size
            self._changed.notify_all()


_OF_OPEN_SLIDES = Room()
_OWN_FOLDERS: set[Path] = set()


def delete_all_staged() -> None:
    """For a process that is about to end without closing its slides."""
    for folder in list(_OWN_FOLDERS):
        _delete(folder)


def _delete(folder: Path) -> None:
    # Under another name, no thread or reader can add to it while it is being deleted.
    with suppress(OSError), partial_for(folder) as doomed:
        folder.rename(doomed)


def joined(several: Sequence[Wanted]) -> Wanted:
    numbers = set[int]().union(*several)
    return {at: np.hstack([each[at] for each in several if at in each]) for at in numbers}


def limit_bytes() -> int:
    return int(number_in_environment(_LIMIT, 32) * 1e9)


def size_of(path: Location, parts: Sequence[Location]) -> int:
    """The most that a slide can take on the disk. DICOMweb tells no sizes, so that is a guess."""
    if isinstance(path, WebSeries):
        return sum(path.instances.values()) // _PIXELS_PER_BYTE
    return sum(in_parallel(lambda file: file.stat().st_size, _files_of(path, parts)))


def _files_of(path: Location, parts: Sequence[Location]) -> Sequence[Address]:
    """Of a Zarr folder, `parts` are only a sample."""

    def under(entry: Address) -> list[Address]:
        if not entry.is_dir():
            return [entry]
        return [file for files in in_parallel(under, entry.iterdir()) for file in files]

    is_folder = isinstance(path, Address) and path.is_dir()
    return [
        file
        for part in ([path] if is_folder else parts)
        if isinstance(part, Address)
        for file in under(part)
    ]


def stage(path: Location, parts: Sequence[Location], *, has_room: bool = False) -> "Staged":
    """An empty stand-in. With `has_room`, the caller accounts for its `size_of`."""
    assert isinstance(path, Address)
    kind = StagedSeries if isinstance(path, WebSeries) else StagedFiles
    return kind(path, _files_of(path, parts), has_room)


class Staged(ABC):
    """Closing it deletes the folder. A copy that is pickled for another process only borrows it.

    Threads open its files anew for each write, so that a late one fails, and harms nothing.
    """

    def __init__(self, path: Address, parts: Sequence[Address], has_room: bool) -> None:
        self.path, self.parts, self._has_room = path, parts, has_room
        self._failure: SlideError | None = None
        self._is_owner = True
        with ExitStack() as stack, self._writing():
            self.folder = stack.enter_context(partial_for(cache_folder() / "staging" / "slide"))
            _OWN_FOLDERS.add(self.folder)
            stack.callback(_OWN_FOLDERS.discard, self.folder)
            self.folder.mkdir(mode=0o700)
            stack.callback(_delete, self.folder)
            self._closing = stack.pop_all()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_is_owner": False, "_closing": ExitStack(), "_failure": None}

    def close(self) -> None:
        self._closing.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RemoteError(
                f"{self.path} cannot be staged in {cache_folder()}. {explained(error)} Free some "
                f"space, lower {_LIMIT}, or point PATHEMBED_CACHE at another disk."
            ) from error

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Raise a fetch that failed in the block, even if a parser has taken it for damage."""
        self._failure = None
        try:
            yield
        except SlideError as error:
            # The user knows the slide by its address.
            local, remote = str(self.folder / _FILES), str(self.path.parent)
            message = error.message.edited(lambda text: text.replace(local, remote))
            raise self._failure or type(error)(message) from None
        if self._failure:
            raise self._failure

    def fetch(self, wanted: Wanted) -> None:
        """Get what is missing of this, in few requests at once."""
        try:
            with self._writing():
                requests = [
                    request
                    for number, spans in wanted.items()
                    if spans.size
                    for request in self._requests(number, spans)
                ]
                in_parallel(call, requests)
        except SlideError as error:
            self._failure = error
            raise

    @abstractmethod
    def _requests(self, number: int, spans: Integers) -> list[Callable[[], None]]: ...


class StagedFiles(Staged):
    """Beside each file that is fetched in parts lies a map, with a byte for each of its pages."""

    def __init__(self, path: Address, parts: Sequence[Address], has_room: bool) -> None:
        super().__init__(path, parts, has_room)
        self._closing.callback(self._empty)
        with ExitStack() as on_failure, self._writing():
            on_failure.callback(self.close)
            # What was fetched to recognise the slide may be all of it.
            for number, part in enumerate(self.parts):
                for start, piece in part.pieces().items():
                    self._create(number)
                    self._store(number, start, piece)
            on_failure.pop_all()

    def __getstate__(self) -> dict[str, Any]:
        # This goes with every block of tiles, and a Zarr folder has very many files.
        return super().__getstate__() | ({"parts": ()} if self.is_complete else {})

    def _empty(self) -> None:
        """A deleted file would keep its space for as long as an idle reader has it open."""
        with suppress(OSError):
            for file in files_under(self.folder):
                os.truncate(file, 0)

    @property
    def local_path(self) -> Path:
        return self._local(self.path)

    def _local(self, file: Address) -> Path:
        return self.folder.joinpath(_FILES, *file.parts[len(self.path.parts) - 1 :])

    def _map(self, number: int) -> Path:
        return self.folder / f"{number}.pages"

    def open(self, number: int = 0) -> IO[bytes]:
        """One of the `parts`, which fetches what is read of it."""
        with self._writing():
            self._create(number)
            content, held = (
                self._closing.enter_context(path.open("rb", buffering=0))
                for path in (self._local(self.parts[number]), self._map(number))
            )
        size = self.parts[number].stat().st_size

        def read(start: int, stop: int, ahead: int) -> bytes:
            first, count = start // _PAGE, -(-stop // _PAGE) - start // _PAGE
            if os.pread(held.fileno(), count, first) != b"\1" * count:
                self.fetch({number: np.array([[start], [min(size, max(stop, start + ahead))]])})
            return os.pread(content.fileno(), stop - start, start)

        return opened(read, size)

    @property
    def is_complete(self) -> bool:
        return (self.folder / _WHOLE).exists()

    def complete(self) -> None:
        """Fetch all of the slide, for a library that reads only files."""
        if self.is_complete:
            return
        if not self._is_owner:
            raise WholeNeededError
        if (size := size_of(self.path, self.parts)) > limit_bytes():
            raise SlideError(
                f"{self.path} is of a kind that must be fetched whole, and its {size / 1e9:.3g} GB "
                f"are more than the limit of {limit_bytes() / 1e9:.3g}. Raise {_LIMIT}."
            )
        if not self._has_room:
            if not _OF_OPEN_SLIDES.take(size, wait=False):
                raise NoRoomError(
                    f"{self.path} has no room beside the open slides. Raise {_LIMIT}."
                )
            self._closing.callback(_OF_OPEN_SLIDES.give_back, size)
        sizes = [part.stat().st_size for part in self.parts]
        with self._writing():
            for number in range(len(sizes)):
                self._create(number)
            self.fetch({at: np.array([[0], [size]]) for at, size in enumerate(sizes) if size})
            (self.folder / _WHOLE).touch()

    def _create(self, number: int) -> None:
        if self._map(number).exists():
            return
        local, size = self._local(self.parts[number]), self.parts[number].stat().st_size
        self.folder.stat()  # A reader that is late must not bring the folder back.
        local.parent.mkdir(parents=True, exist_ok=True)
        with local.open("ab") as file:
            file.truncate(size)
        self._map(number).touch()

    def _requests(self, number: int, spans: Integers) -> list[Callable[[], None]]:
        self._create(number)
        size = self.parts[number].stat().st_size
        starts, stops = spans[0] // _PAGE, -(-spans[1].clip(max=size) // _PAGE)
        pages = _covered(np.array([starts, stops]))
        if not len(pages):
            return []
        held = np.zeros(pages[-1] + 1 - pages[0], bool)
        stored = np.fromfile(self._map(number), bool, len(held), offset=pages[0])
        held[: len(stored)] = stored
        missing = pages[~held[pages - pages[0]]]
        runs = np.split(missing, np.flatnonzero(np.diff(missing) > _JOINED_PAGES + 1) + 1)
        return [
            partial(self._get, number, first, min(first + _REQUEST_PAGES, int(run[-1]) + 1))
            for run in filter(len, runs)
            for first in range(run[0], run[-1] + 1, _REQUEST_PAGES)
        ]

    def _get(self, number: int, first: int, stop: int) -> None:
        part, start = self.parts[number], first * _PAGE
        self._store(number, start, part.fetch(start, min(stop * _PAGE, part.stat().st_size)))

    def _store(self, number: int, start: int, content: bytes) -> None:
        """The pages are marked only once their bytes are written."""
        part, stop = self.parts[number], start + len(content)
        first = -(-start // _PAGE)
        last = -(-stop // _PAGE) if stop == part.stat().st_size else stop // _PAGE
        _write_at(self._local(part), start, content)
        _write_at(self._map(number), first, b"\1" * (last - first))


class StagedSeries(Staged):
    """Each frame is a file, which starts with its transfer syntax."""

    path: WebSeries

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "headers"}

    @cached_property
    def headers(self) -> list[Record]:
        """Those of its instances, in the order that numbers them."""
        with self._writing():
            if not (stored := self.folder / "headers").exists():
                _write_whole(stored, json.dumps(self.path.headers()).encode())
            return list(json.loads(stored.read_bytes()))

    def frame(self, number: int, index: int) -> tuple[str, bytes]:
        """A frame's transfer syntax and its bytes."""
        if not (path := self._frame_path(number, index)).exists():
            self.fetch({number: np.array([[index], [index + 1]])})
        syntax, _, content = path.read_bytes().partition(b" ")
        return syntax.decode(), content

    def _frame_path(self, number: int, index: int) -> Path:
        return self.folder / f"{number}-{index}"

    def _requests(self, number: int, spans: Integers) -> list[Callable[[], None]]:
        wanted = _covered(spans).tolist()
        missing = [index for index in wanted if not self._frame_path(number, index).exists()]
        return [
            partial(self._get, number, missing[start : start + _REQUEST_FRAMES])
            for start in range(0, len(missing), _REQUEST_FRAMES)
        ]

    def _get(self, number: int, indices: list[int]) -> None:
        syntax, frames = self.path.frames(self.headers[number], indices)
        for index, frame in zip(indices, frames, strict=True):
            _write_whole(self._frame_path(number, index), syntax + b" " + frame)


def _write_whole(path: Path, content: bytes) -> None:
    """Others see all of the file or none. It need not outlast a crash, so it is not synced."""
    unfinished = path.with_name(uuid.uuid4().hex)
    unfinished.write_bytes(content)
    unfinished.replace(path)


def _covered(spans: Integers) -> Integers:
    """The numbers that lie in any span, in order."""
    starts, stops = spans[:, spans[1] > spans[0]]
    if not len(starts):
        return np.empty(0, np.int64)
    first, count = starts.min(), stops.max() - starts.min() + 1
    opening, closing = (np.bincount(ends - first, minlength=count) for ends in (starts, stops))
    covered: Integers = first + np.flatnonzero(np.cumsum(opening - closing))
    return covered


def _write_at(path: Path, offset: int, content: bytes) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)
