"""Helpers for paths, and for writing files so that they appear whole or not at all."""

import errno
import fcntl
import gzip
import hashlib
import io
import json
import os
import re
import shutil
import time
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, Literal, Protocol, cast

import platformdirs

from pathembed.errors import Message

PARTIAL_SUFFIX = ".partial"
SAMPLED_LENGTH = 32
_HOST = hashlib.sha256(os.fsencode(os.uname().nodename)).hexdigest()[:8]
_PARTIAL = re.compile(r"\.((?P<host>\w{8})-(?P<process>\d{1,9})-\w{16}|[0-9a-f]{32})\.partial")
# We cannot tell whether a process on another machine still runs, so its files go by their age.
_ABANDONED_AFTER_S = 24 * 3600
_FINISHED = ".finished"
_SAMPLE_BYTES, _MORE_SAMPLES = 1 << 16, 16
_MOST_HASHED_WHOLE = 64 << 20
_LEAST_RANDOM_GAP = 75  # Two random bytes differ by 85 on average.
_NO_MEMBER = re.compile(r"__MACOSX/|/$|(^|/)\.(?!/)")


class Readable(Protocol):
    """A file's path, or its address on a server."""

    def open(self, mode: Literal["rb"]) -> IO[bytes]: ...

    def stat(self) -> Any: ...


def cache_folder() -> Path:
    """Where exported models and the Triton server live: `PATHEMBED_CACHE` or the user's cache."""
    return Path(os.environ.get("PATHEMBED_CACHE") or platformdirs.user_cache_dir("pathembed"))


def absolute(path: Path) -> Path:
    """An absolute path without `..`. Links stay, as labs name their slides through such links."""
    return Path(os.path.normpath(path.absolute()))


def as_path(given: Path | str) -> Path:
    """A caller's path with `~` expanded, since in a notebook no shell has done that."""
    return Path(os.path.expanduser(given))  # noqa: PTH111 - `Path`'s raises on "~$cases.xlsx"


def as_paths(given: Path | str | Iterable[Path | str]) -> list[Path]:
    return list(map(as_path, [given] if isinstance(given, os.PathLike | str) else given))


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def exists(path: Path) -> bool:
    """Whether a path exists. Unlike `Path.exists` in newer Pythons, this raises on an I/O error."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def files_in(folder: Path, suffix: str = "") -> list[Path]:
    """A folder's visible files, in order. Unlike `glob`, this hides no I/O error."""
    found = sorted(folder.iterdir()) if exists(folder) else []
    return [path for path in found if path.name.endswith(suffix) and not path.name.startswith(".")]


def files_under(folder: Path) -> list[Path]:
    return [
        file
        for path in folder.iterdir()
        for file in (files_under(path) if path.is_dir() else [path])
    ]


def is_dead_link(path: Path) -> bool:
    return os.path.islink(path) and not os.path.exists(path)  # noqa: PTH110, PTH114 - never raise


def explained(error: Exception) -> str:
    """An error's message for users. For an `OSError`, it names the folder or link at fault."""
    if not isinstance(error, OSError) or not error.strerror:
        return Message("{}", error)
    if not isinstance(error.filename, str | os.PathLike):
        return error.strerror.rstrip(".") + "."
    path = Path(error.filename)
    nearest = next(
        (ancestor for ancestor in (path, *path.parents) if os.path.lexists(ancestor)), path
    )
    if is_dead_link(nearest):
        return (
            f"{nearest} is a link that points nowhere: {nearest.readlink()} does not exist. "
            "Mount its share, or mend the link."
        )
    refused = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
    if refused and nearest != path and os.access(nearest, os.X_OK):
        cached = absolute(path).is_relative_to(absolute(cache_folder()))
        advice = " Point PATHEMBED_CACHE at a folder of your own." if cached else ""
        return f"The folder {nearest} cannot be written to: {error.strerror}.{advice}"
    return f"{path}: {error.strerror}."


def sampled_digest(parts: Iterable[Readable]) -> str:
    """A hash of each file's size, start, middle and end, which is quick to take."""
    digest = hashlib.sha256()
    for part in parts:
        with part.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            digest.update(str(size).encode())
            for offset in sorted({0, size // 2, max(0, size - _SAMPLE_BYTES)}):
                digest.update(_sample_at(file, offset))
    return digest.hexdigest()[:SAMPLED_LENGTH]


def thorough_digest(parts: Sequence[Readable]) -> str:
    """`sampled_digest`, followed by a hash that tells apart the files which that one cannot.

    A file is read whole, unless it is large and compressed. Then its size and any of its samples
    depend on what it shows, where those of an uncompressed one may be of glass alone.
    """
    if all(part.stat().st_size <= 2 * _SAMPLE_BYTES for part in parts):
        return sampled_digest(parts)
    digest = hashlib.sha256()
    for part in parts:
        with part.open("rb") as file:
            if (size := file.seek(0, os.SEEK_END)) > _MOST_HASHED_WHOLE:
                offsets = range(size // _MORE_SAMPLES // 2, size, size // _MORE_SAMPLES)
                samples = [_sample_at(file, offset) for offset in offsets]
                if any(map(_looks_compressed, samples)):
                    digest.update(b"".join(samples))
                    continue
            file.seek(0)
            digest.update(hashlib.file_digest(cast(io.RawIOBase, file), "sha256").digest())
    return sampled_digest(parts) + digest.hexdigest()[:SAMPLED_LENGTH]


def looks_compressed(part: Readable) -> bool:
    """Judged by the middle one of the samples that `sampled_digest` reads."""
    with part.open("rb") as file:
        return _looks_compressed(_sample_at(file, file.seek(0, os.SEEK_END) // 2))


def _sample_at(file: IO[bytes], offset: int) -> bytes:
    file.seek(offset)
    return file.read(_SAMPLE_BYTES)


def _looks_compressed(sample: bytes) -> bool:
    """Raw tissue hardly compresses either, but each of its bytes is like that of a nearby pixel."""
    if len(zlib.compress(sample, 1)) < 0.95 * _SAMPLE_BYTES:
        return False
    gaps = [abs(first - second) for first, second in zip(sample[:4096], sample[12:], strict=False)]
    return sum(gaps) > _LEAST_RANDOM_GAP * len(gaps)


def comparable_digests(digests: Sequence[str]) -> list[str]:
    """The digests, cut so that those which `is_same_digest` are equal."""
    stored = set(digests)
    return [
        digest[:SAMPLED_LENGTH] if digest[:SAMPLED_LENGTH] in stored else digest
        for digest in digests
    ]


def digest_of_facts(*facts: object) -> str:
    """A hash of the inputs of some work, by which the same work is recognised later."""
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()


def is_same_digest(first: str, second: str) -> bool:
    """An old or remote slide may have only the sampled half, which is then all to go by."""
    shorter, longer = sorted((first, second), key=len)
    return longer.startswith(shorter) and (bool(shorter) or not longer)


def read_unpacked(path: Path, most_bytes: int, suffixes: Sequence[str] = ()) -> tuple[str, bytes]:
    """The name and content of a file, or of the one in a `.gz` or `.zip`. Raises `ValueError`.

    Among several files in a ZIP, the only one with one of the `suffixes` is taken.
    """
    name, packing = path.name, path.suffix.lower()
    try:
        with ExitStack() as stack:
            file: IO[bytes] | gzip.GzipFile = stack.enter_context(path.open("rb"))
            if packing == ".zip":
                archive = stack.enter_context(zipfile.ZipFile(file))
                names = [name for name in archive.namelist() if not _NO_MEMBER.search(name)]
                names = [name for name in names if name.lower().endswith(tuple(suffixes))] or names
                if len(names) != 1:
                    raise ValueError(f"it holds {len(names)} files, not one")
                file = stack.enter_context(archive.open(name := names[0]))
            elif packing == ".gz":
                name, file = path.stem, gzip.GzipFile(fileobj=file)
            content = file.read(most_bytes + 1)
    except (EOFError, RuntimeError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"it cannot be unpacked ({error})") from error
    if len(content) > most_bytes:
        raise ValueError(f"it is larger than the limit of {most_bytes // 2**20} MB")
    return name, content


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that is synced and renamed to `path` if the block succeeds."""
    with partial_for(path) as partial:
        yield partial
        sync(partial)
        partial.replace(path)
        sync(path.parent)


def write_file(path: Path, content: str | bytes) -> None:
    """Write a file that appears whole or not at all. Text is stored as UTF-8."""
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, content: object) -> None:
    """Write indented JSON, for people to read."""
    write_file(path, json.dumps(content, indent=2) + "\n")


@contextmanager
def replacing_together(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files take their places in `folder` if the block succeeds.

    Old and new ones are never seen side by side. After a kill, `finish_replacing` moves the rest.
    """
    with partial_for(folder / _FINISHED) as staged:
        staged.mkdir()
        yield staged
        for path in (*staged.rglob("*"), staged):
            sync(path)
        finish_replacing(folder)
        staged.rename(folder / _FINISHED)
        finish_replacing(folder)


def finish_replacing(folder: Path) -> None:
    """Move the files that `replacing_together` has completed into `folder`, if any are waiting."""
    finished = folder / _FINISHED
    if not exists(finished):
        return
    with ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        with suppress(OSError):  # Some network file systems lock no folders.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if not exists(finished):
            return
        moves = {source: folder / source.relative_to(finished) for source in files_under(finished)}
        for target in moves.values():
            target.unlink(missing_ok=True)
        for source, target in moves.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
            sync(target.parent)
        shutil.rmtree(finished)


@contextmanager
def partial_for(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary name beside `path`, and delete whatever is left under it.

    Errors name the folder of `path`, as the temporary name means nothing to the user.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    _delete_abandoned(path.parent, int(time.monotonic()))
    partial = path.with_name(f".{_HOST}-{os.getpid()}-{uuid.uuid4().hex[:16]}{PARTIAL_SUFFIX}")
    try:
        yield partial
    except (OSError, RuntimeError) as error:
        # torch and HDF5 answer a failed write with an error of their own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError) or not cause.strerror or not cause.errno:
            raise
        # A failed copy names its source first.
        named = (cause.filename or partial, cause.filename2)
        if not any(str(name).startswith(str(partial)) for name in named):
            raise
        full = cause.errno in (errno.ENOSPC, errno.EDQUOT)
        reason = "its disk is full" if full else cause.strerror
        text = f"The folder {path.parent} cannot be written to: {reason.rpartition(': ')[2]}"
        raise OSError(cause.errno, text) from error
    finally:
        _delete(partial)


@lru_cache(maxsize=64)
def _delete_abandoned(folder: Path, second: int) -> None:
    """Delete the temporary files of killed commands.

    A folder may be large, so `second` is in the cache's key, and it is listed once a second at
    most.
    """
    for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
        with suppress(OSError):
            if (match := _PARTIAL.fullmatch(path.name)) and (
                (match["host"] == _HOST and not _is_running(int(match["process"])))
                or time.time() - path.stat().st_mtime > _ABANDONED_AFTER_S
            ):
                _delete(path)


def _is_running(process: int) -> bool:
    from psutil import pid_exists

    return pid_exists(process)


def _delete(partial: Path) -> None:
    with suppress(OSError):  # The next writer tries again.
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink()
