"""Refusing a file that cannot be read: the size limits, and errors that users can act on."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pathembed.errors import OUT_OF_MEMORY, Failure, Message, PathembedError, SlideError
from pathembed.remote.address import Address
from pathembed.remote.locations import Location
from pathembed.support.files import explained, is_dead_link

PATCH_SIDE_PX = 4096
"""An untiled image with a longer side is a slide."""
IMAGE_PIXELS = 178_000_000
"""The most that is decoded in one piece: a plain image, or one tile or strip of a TIFF."""
HOW_TO_CONVERT = (
    "Convert it to a pyramidal OME-TIFF, for example with QuPath or the scanner's software."
)
# libjpeg also calls the garbage in a damaged tile an unsupported marker.
_UNSUPPORTED = re.compile(
    r"unsupported (?!marker|jpeg)|not supported|is not a known|requires the|not configured",
    re.IGNORECASE,
)


@contextmanager
def decoding(name: object) -> Iterator[None]:
    """Report whatever a decoder raises as a `SlideError` about the file called `name`."""
    try:
        yield
    except PathembedError:
        raise
    except Exception as error:  # Damaged bytes make decoders raise every kind of exception.
        raise SlideError(_explain_failure(name, error)) from error


def failure_of(path: Location, reason: str) -> Failure:
    """An address becomes text here, and so loses its signature and its login."""
    return Failure(str(path) if isinstance(path, Address) else path, reason)


def not_colour_error(path: Path, channels: int) -> SlideError:
    return SlideError(
        f"{path} has {channels} channel(s), so it is not a brightfield colour slide. "
        "Fluorescence and grey slides are not supported; export brightfield as RGB."
    )


def _explain_failure(name: object, error: Exception) -> str:
    cause = str(error).rstrip(".") or type(error).__name__
    if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
        if error.errno == errno.ENOENT and any(
            map(is_dead_link, _path_and_parents(error.filename))
        ):
            return explained(error)
        return f"{name} cannot be read: {error.strerror}. Check its path, permissions and disk."
    if isinstance(error, MemoryError):
        return Message("{} cannot be read. {}", name, OUT_OF_MEMORY)
    if type(error).__name__ == "OpenSlideUnsupportedFormatError":
        return (
            f"{name} is not a slide that OpenSlide knows: it is another kind of file, or is "
            "damaged. If another viewer opens it, convert it to a pyramidal OME-TIFF."
        )
    if isinstance(error, NotImplementedError) or _UNSUPPORTED.search(cause):
        return f"{name} is of a kind that cannot be read ({cause}). {HOW_TO_CONVERT}"
    return f"{name} is damaged ({cause}). Copy it again from its source, or export it again."


def _path_and_parents(filename: str | None) -> list[Path]:
    return [Path(filename), *Path(filename).parents] if filename else []
