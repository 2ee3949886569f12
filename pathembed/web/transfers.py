"""Files in and out: uploads with their limits, boxes on them, and downloads. None is kept."""

import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fastapi import HTTPException, Response, UploadFile

from pathembed.errors import SlideError, UsageError
from pathembed.retrieval.queries import QueryImage, slide_of
from pathembed.slides.geometry import Box
from pathembed.slides.images import load_image, open_image
from pathembed.slides.tiling import Tiling
from pathembed.support.arrays import Pixels

_BOX = re.compile(r"(-?\d{1,7}),(-?\d{1,7}),([1-9]\d{0,6}),([1-9]\d{0,6})", re.ASCII)


@dataclass(frozen=True)
class Limits:
    request_bytes: int
    images: int
    image_pixels: int

    def __str__(self) -> str:
        return (
            f"A request may hold {self.images} images and {self.request_bytes / 1e6:g} MB in all, "
            f"and an image {self.image_pixels / 1e6:g} megapixels. Uploads are not kept."
        )


LIMITS = Limits(request_bytes=100_000_000, images=32, image_pixels=65_000_000)


def checked_bytes(uploads: Sequence[UploadFile], slides: Tiling | None = None) -> list[bytes]:
    """The files' contents, if their headers are those of images within the limits.

    With a tiling for `slides`, those may be of any size, as they are never decoded whole.
    """
    if len(uploads) > LIMITS.images:
        raise HTTPException(413, f"{len(uploads)} images are too many. {LIMITS}")
    contents = [upload.file.read() for upload in uploads]
    for upload, content in zip(uploads, contents, strict=True):
        if slides and _is_slide(QueryImage(content, name=name_of(upload)), slides):
            continue
        with naming(upload), open_image(content) as image:
            width, height = image.size
        if width * height > LIMITS.image_pixels:
            raise HTTPException(413, f"{name_of(upload)} measures {width} × {height} px. {LIMITS}")
    return contents


def _is_slide(image: QueryImage, tiling: Tiling) -> bool:
    with slide_of(image, tiling, None) as slide:
        return slide is not None


def decoded(uploads: Sequence[UploadFile]) -> Iterator[Pixels]:
    """The uploads' pixels, one image at a time, as a photo's are large."""
    for upload, content in zip(uploads, checked_bytes(uploads), strict=True):
        with naming(upload):
            pixels = load_image(content)
        yield pixels


def name_of(upload: UploadFile) -> str:
    return upload.filename or "The image"


@contextmanager
def naming(upload: UploadFile) -> Iterator[None]:
    """Put the upload's name into any error about its image."""
    try:
        yield
    except SlideError as error:
        raise SlideError(str(error).replace("The image", name_of(upload), 1)) from error


def download(name: str, media_type: str, write: Callable[[Path], None]) -> Response:
    """The file that `write` makes, as an attachment."""
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, name))
        headers = {"Content-Disposition": f'attachment; filename="{name}"'}
        return Response(path.read_bytes(), media_type=media_type, headers=headers)


def parse_box(text: str | None, field: str) -> Box | None:
    if not text:
        return None
    if not (match := _BOX.fullmatch(text.replace(" ", ""))):
        raise UsageError(f"{field} takes X,Y,W,H in whole pixels, with W and H above 0.")
    return Box(*map(int, match.groups()))
