"""Plain images (patches, queries and photos): loading, resizing, and reading one as a slide."""

import io
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import imagecodecs
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.PngImagePlugin import PngImageFile

from pathembed.errors import SlideError
from pathembed.remote.address import Address
from pathembed.remote.locations import Location
from pathembed.slides.colour import bits_in_use, over_white
from pathembed.slides.failures import IMAGE_PIXELS, decoding
from pathembed.slides.formats import is_tiff
from pathembed.slides.geometry import Box
from pathembed.slides.readers.base import Level, SlideHeader
from pathembed.support.arrays import Pixels
from pathembed.support.file_names import KNOWN_SUFFIXES

_SEVERAL_CHANNELS = re.compile(r'SizeC="[34]"|^channels=3$', re.MULTILINE)
_NAMELESS = "The image"
# Pillow knows many more, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "JPEG2000", "GIF", "HEIF")


def load_image(source: Location | bytes) -> Pixels:
    """Decode an image to upright 8-bit RGB, with anything transparent over white."""
    if isinstance(source, Address):
        content = source.read_bytes()
        try:
            return load_image(content)
        except SlideError as error:
            raise SlideError(str(error).replace(_NAMELESS, str(source), 1)) from error
    if (pixels := _load_unusual_tiff(source)) is not None:
        return pixels
    with open_image(source) as image:
        if isinstance(image, PngImageFile) and image.tile[0].args == "RGB;16B":
            # Pillow would take the high byte, however few bits are in use.
            content = source if isinstance(source, bytes) else source.read_bytes()
            return _eight_bits(imagecodecs.png_decode(content)[..., :3])
        ImageOps.exif_transpose(image, in_place=True)
        return as_rgb(image)


def _load_unusual_tiff(source: Path | bytes) -> Pixels | None:
    """Read a TIFF that Pillow would misread: deep colour, a page per channel, or JPEG 2000."""
    with decoding(_name_of(source)), ExitStack() as stack:
        if not is_tiff(source):
            return None
        from tifffile import TiffFile

        from pathembed.slides.readers.tiff import open_tiff

        if isinstance(source, bytes):
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "image.tif")
            path.write_bytes(source)
        else:
            path = source
        tiff = stack.enter_context(TiffFile(path))
        page = tiff.pages.first
        if page.samplesperpixel == 1:
            described = tiff.ome_metadata or page.description
            if not _SEVERAL_CHANNELS.search(described) or page.sampleformat != 1:
                return None
        elif page.bitspersample <= 8 and "2000" not in str(getattr(page.compression, "name", "")):
            return None
        reader = open_tiff(path, tiff)
        level = reader.header.levels[0]
        if level.width * level.height > IMAGE_PIXELS:
            return None
        return reader.read(0, Box(0, 0, level.width, level.height))


def as_rgb(image: Image.Image) -> Pixels:
    """The pixels of an image of any mode."""
    if image.mode == "F" or image.mode.startswith("I"):
        return np.repeat(_eight_bits(np.asarray(image))[..., None], 3, axis=2)
    if image.has_transparency_data:
        return over_white(np.asarray(image.convert("RGBA")))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


@contextmanager
def open_image(source: Location | bytes) -> Iterator[Image.Image]:
    """Read an image's header only. Failures inside the block become `SlideError`."""
    name = _name_of(source)
    too_large = (
        f"{name} has more than {IMAGE_PIXELS:,} pixels, the limit for a plain image. "
        "Crop it, or save it as a tiled TIFF."
    )
    _register_formats()
    with (
        decoding(name),
        io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file,
    ):
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(file, formats=_FORMATS)
        except Image.DecompressionBombError as error:
            raise SlideError(too_large) from error
        except UnidentifiedImageError as error:
            known = isinstance(source, bytes) or source.suffix.lower() in KNOWN_SUFFIXES
            fault = (
                "empty, damaged or not an image" if known else "not in a format that can be read"
            )
            raise SlideError(
                f"{name} is {fault}. "
                "Use JPEG, PNG, TIFF, HEIC, WebP or BMP, or copy it again from its source."
            ) from error
        with image:
            if image.width * image.height > IMAGE_PIXELS:
                raise SlideError(too_large)
            yield image


def encode_jpeg(pixels: Pixels) -> bytes:
    """A JPEG for people to look at."""
    return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality=85))


def _eight_bits(grey: NDArray[np.generic]) -> Pixels:
    """Cameras put 8 to 16 bits, or 0 to 1, in a wide type: scale by the range in use."""
    values = np.nan_to_num(grey.astype(np.float32))
    peak = float(values.max())
    white = max(peak, 2 ** bits_in_use(int(min(peak, 65535))) - 1)
    if grey.dtype.kind == "f" and peak <= 1:
        white = 1
    scaled: Pixels = np.rint(values.clip(0) * (255 / white)).astype(np.uint8)
    return scaled


def _name_of(source: Location | bytes) -> object:
    return _NAMELESS if isinstance(source, bytes) else source


@cache
def _register_formats() -> None:
    import pi_heif

    pi_heif.register_heif_opener()


class ImageReader:
    """A large JPEG or PNG as a slide of one level. Its dots per inch are not a true scale."""

    def __init__(self, path: Path) -> None:
        with open_image(path) as image:
            self._profile: bytes | None = image.info.get("icc_profile")
        self._pixels = load_image(path)
        height, width = self._pixels.shape[:2]
        self.header = SlideHeader("pillow", (Level(width, height),), best_read="tiles")

    def read(self, level: int, box: Box) -> Pixels:
        return self._pixels[box.y : box.bottom, box.x : box.right].copy()

    def icc_profile(self) -> bytes | None:
        return self._profile

    def close(self) -> None:
        self._pixels = self._pixels[:0].copy()
