"""The colour space of a stored JPEG or JPEG 2000 tile, and decoding JPEG in a given one."""

import numpy as np
import simplejpeg

from pathembed.support.arrays import Pixels

JFIF, ADOBE = 0xE0, 0xEE
_START, _SCAN = b"\xff\xd8", 0xDA
_ADOBE_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"
_CODESTREAM, _SECOND_COMPONENTS_STEP = b"\xff\x4f\xff\x51", 46
_CODING_STYLE, _COLOUR_TRANSFORM = b"\xff\x52", 8


def decode_tile(
    stored: bytes,
    size: tuple[int, int],
    *,
    ycbcr: bool | None,
    tables: bytes = b"",
    reduction: int = 1,
) -> Pixels:
    """A tile of this width and height. Damage raises, where other decoders would fill in grey.

    If `ycbcr` is None, the tile is YCbCr unless it says otherwise itself.
    """
    stream = stored
    if ycbcr is not None:
        head, _ = without_colour_markers(stored)
        stream = b"".join([_START, _ADOBE_MARKER, bytes([ycbcr]), tables[:-2], head])
    height, width = simplejpeg.decode_jpeg_header(stream)[:2]
    if (width, height) != size:
        raise ValueError(f"a stored tile measures {width} × {height} px")
    least = {"min_width": width // reduction, "min_height": height // reduction}
    try:
        return np.asarray(simplejpeg.decode_jpeg(stream, **least))
    except ValueError as error:
        # Some writers pad a tile with zeros before its last marker.
        if "bytes before marker 0xd9" not in str(error) or b"\0\xff\xd9" not in stream[-4:]:
            raise
        return np.asarray(simplejpeg.decode_jpeg(stream, strict=False, **least))


def without_colour_markers(stream: bytes) -> tuple[bytes, dict[int, bytes]]:
    """Split a JPEG stream, after its first marker, into the rest and its JFIF and Adobe parts."""
    kept, markers, at = [], {}, 2
    while at + 4 <= len(stream) and stream[at] == 0xFF and stream[at + 1] not in (_SCAN, 0xFF):
        end = at + 2 + int.from_bytes(stream[at + 2 : at + 4])
        if stream[at + 1] in (JFIF, ADOBE):
            markers[stream[at + 1]] = stream[at:end]
        else:
            kept.append(stream[at:end])
        at = end
    return b"".join([*kept, stream[at:]]), markers


def is_subsampled_jpeg2000(stream: bytes) -> bool:
    """Only chroma is ever subsampled, and the decoder converts such a stream by itself."""
    return stream.startswith(_CODESTREAM) and stream[_SECOND_COMPONENTS_STEP] > 1


def decodes_as_stored(stream: bytes) -> bool:
    """Whether this is JPEG 2000 to which the decoder applies no colour transform."""
    if not stream.startswith(_CODESTREAM) or is_subsampled_jpeg2000(stream):
        return False
    at = 2
    while stream[at : at + 2] != _CODING_STYLE:
        at += 2 + stream[at + 2] * 256 + stream[at + 3]
    return not stream[at + _COLOUR_TRANSFORM]
