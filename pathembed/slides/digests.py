"""Telling a source that has changed from one that has only moved, by its stamp and its digest."""

import hashlib
import os
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

from pathembed.remote.address import Address
from pathembed.remote.locations import Location
from pathembed.remote.servers import in_parallel
from pathembed.slides.discovery import Source
from pathembed.slides.failures import decoding
from pathembed.slides.formats import dicom_header, is_dicom
from pathembed.support.files import (
    SAMPLED_LENGTH,
    digest_of_facts,
    is_same_digest,
    looks_compressed,
    sampled_digest,
    thorough_digest,
)

_MOST_FETCHED_WHOLE = 512 << 10
_SPOTS, _SPOT_BYTES = 128, 512
_SPOTTED = "s"  # No hexadecimal hash starts with it.


def stamp_of(source: Source) -> str:
    """The size and time of its files, or their ETags: cheap, and new whenever they are touched."""
    if remote := [part for part in source.parts if isinstance(part, Address)]:
        return digest_of_facts(*in_parallel(Address.stamp, remote))[:32]
    stats = _stats_of(source)
    return f"{sum(stat.st_size for stat in stats)}:{max(stat.st_mtime_ns for stat in stats)}"


def _stats_of(source: Source) -> list[os.stat_result]:
    return [part.stat() for part in source.parts if isinstance(part, Path)]


def digest_of(source: Source) -> str:
    """A hash of its files' content, which stays the same when they are moved or touched.

    A remote slide is not fetched for it. If compressed, its size and three samples depend on what
    it shows. If not, they may be of glass alone, so many small spots are added.
    """
    largest = _largest_of(source)
    if isinstance(largest, Path) or largest.stat().st_size <= _MOST_FETCHED_WHOLE:
        return thorough_digest(source.parts)
    return sampled_digest(source.parts) if _is_compressed(largest) else _spotted_digest(source)


def has_digest(source: Source, digest: str) -> bool:
    """Whether it is the slide that had this digest, of whichever kind that is."""
    if not is_same_digest(digest, sampled_digest(source.parts)):
        return False
    if digest[SAMPLED_LENGTH:].startswith(_SPOTTED):
        return digest == _spotted_digest(source)
    return len(digest) == SAMPLED_LENGTH or is_same_digest(digest, thorough_digest(source.parts))


def _is_compressed(path: Location) -> bool:
    """TIFF and DICOM say so themselves. Of a smooth picture, even JPEG may not look it."""
    from tifffile import COMPRESSION, TiffFile, TiffFileError

    if is_dicom(path):
        with decoding(path):
            return bool(dicom_header(path).file_meta.TransferSyntaxUID.is_compressed)
    with decoding(path), path.open("rb") as file, suppress(TiffFileError), TiffFile(file) as tiff:
        if tiff.pages and tiff.pages.first.is_tiled:
            return tiff.pages.first.compression != COMPRESSION.NONE
    return looks_compressed(path)


def _largest_of(source: Source) -> Location:
    return max(source.parts, key=lambda part: part.stat().st_size)


def _spotted_digest(source: Source) -> str:
    size = (file := _largest_of(source)).stat().st_size
    # Steps of the golden ratio fall in step with no row of pixels or tiles.
    starts = [int(spot * 0.6180339887 % 1 * (size - _SPOT_BYTES)) for spot in range(_SPOTS)]
    spots = b"".join(in_parallel(partial(_spot_at, file), starts))
    return sampled_digest(source.parts) + _SPOTTED + hashlib.sha256(spots).hexdigest()[:31]


def _spot_at(file: Location, start: int) -> bytes:
    if isinstance(file, Address):
        return file.fetch(start, start + _SPOT_BYTES)
    with file.open("rb") as opened:
        return os.pread(opened.fileno(), _SPOT_BYTES, start)


def is_as_embedded(source: Source, stamp: str, digest: str) -> bool:
    """Whether it still has this `digest`. That is quick to tell while it has this `stamp` too."""
    if isinstance(source.path, Address):
        return stamp_of(source) == stamp
    if (now := stamp_of(source)) == stamp:
        return is_same_digest(digest, sampled_digest(source.parts))
    changed_ns = max(stat.st_ctime_ns for stat in _stats_of(source))
    return _had_digest(source, digest, now, changed_ns)


@lru_cache(maxsize=256)
def _had_digest(source: Source, digest: str, stamp: str, changed_ns: int) -> bool:
    return has_digest(source, digest)
