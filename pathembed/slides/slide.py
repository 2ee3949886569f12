"""Opening a slide: choosing its reader and its scale, and reading any part at any size."""

import io
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import openslide
from PIL import Image, ImageCms

from pathembed.errors import Message, ScaleError, SlideError, UsageError
from pathembed.slides.failures import IMAGE_PIXELS, decoding
from pathembed.slides.formats import is_dicom, is_tiff, is_zarr, refuse_unsupported, series_at
from pathembed.slides.geometry import Box
from pathembed.slides.images import ImageReader
from pathembed.slides.pyramid import Pyramid
from pathembed.slides.readers.base import Reader
from pathembed.slides.readers.libraries import ISyntaxReader, OpenSlideReader, open_dicom
from pathembed.slides.resampling import Window
from pathembed.support.arrays import Pixels
from pathembed.support.file_names import CZI, ISYNTAX, MOSAIC_SUFFIXES, SLIDE_SUFFIXES
from pathembed.support.files import as_path
from pathembed.support.text import brief

if TYPE_CHECKING:
    from tifffile import TiffPage


SLIDE_SIDE_PX = 2_000_000
# From beyond a 100× oil objective to an overview scan. 600 dpi, a printing default, is 42.
_FINEST_MPP, _COARSEST_MPP = 0.05, 40.0
_MOST_OBLONG = 1.02
HOW_TO_GIVE_SCALE = Message("Give its true µm/px with {slide_mpp}, or in a table's `mpp` column.")


class Slide:
    """Made by `open_slide`. Coordinates are level-0 pixels. Use it from one thread at a time."""

    def __init__(self, path: Path, reader: Reader, mpp: float, *, icc: bool) -> None:
        header = reader.header
        self.path = path
        self.mpp = mpp
        self.mpp_in_file = _believable_mpp(header.mpp_xy)
        self.reader = header.reader
        self.width_px, self.height_px = header.levels[0].width, header.levels[0].height
        whole = Box(0, 0, self.width_px, self.height_px)
        self.bounds = (header.bounds or whole).overlap(whole) or whole
        self.origin_px = (header.bounds.x, header.bounds.y) if header.bounds else (0, 0)
        self.centre_offset_nm = header.centre_offset_nm
        self._reader, self._pyramid = reader, Pyramid(reader)
        self._to_srgb = _colour_transform(reader.icc_profile()) if icc else None

    def __repr__(self) -> str:
        return brief(self, "width_px", "height_px", "mpp", name=self.path.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the file."""
        self._reader.close()

    def read_region(
        self, x_px: int, y_px: int, width_px: int, height_px: int, out_width: int, out_height: int
    ) -> Pixels:
        """A level-0 box, area-averaged to the output size. Outside the slide is white."""
        if min(width_px, height_px, out_width, out_height) < 1:
            raise UsageError("A region and its output must be at least 1 px wide and high.")
        if out_width * out_height > IMAGE_PIXELS:
            raise UsageError(f"A region's output may have {IMAGE_PIXELS:,} pixels at most.")
        out = np.empty((out_height, out_width, 3), np.uint8)
        self.read_windows([Window(x_px, y_px, width_px, height_px)], [out])
        return out

    def read_windows(self, windows: Sequence[Window], outs: Sequence[Pixels]) -> None:
        """Fill each array with its level-0 window. Neighbours in the list share their reading."""
        with decoding(self.path):
            self._pyramid.read_windows(windows, outs)
            if self._to_srgb:
                for out in outs:
                    out[:] = np.asarray(self._to_srgb.apply(Image.fromarray(out)))


def open_slide(
    path: Path | str,
    *,
    mpp: float | None = None,
    fallback_mpp: float | None = None,
    icc: bool = False,
) -> Slide:
    """Open a slide file, or a DICOM series by its folder or any member.

    `mpp` overrides the file's scale; `fallback_mpp` serves only if the file has no believable
    one. With `icc`, an embedded colour profile converts the pixels to sRGB.
    """
    path = as_path(path)
    with decoding(path), ExitStack() as stack:
        reader = _open_reader(path)
        stack.callback(reader.close)
        base = reader.header.levels[0]
        if max(base.width, base.height) > SLIDE_SIDE_PX:
            raise SlideError(
                f"{path} measures {base.width:,} × {base.height:,} px; the limit is "
                f"{SLIDE_SIDE_PX:,} a side. Export the part that holds tissue."
            )
        chosen = _choose_mpp(path, reader.header.mpp_xy, mpp, fallback_mpp)
        slide = Slide(path, reader, chosen, icc=icc)
        stack.pop_all()
        return slide


def _colour_transform(profile: bytes | None) -> ImageCms.ImageCmsTransform | None:
    if not profile:
        return None
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), "RGB", "RGB")


def _believable_mpp(mpp_xy: tuple[float, float] | None) -> float | None:
    """The scale that a file claims, if a microscope could have produced it."""
    if mpp_xy is None or not all(_FINEST_MPP <= mpp <= _COARSEST_MPP for mpp in mpp_xy):
        return None
    return sum(mpp_xy) / 2 if max(mpp_xy) <= min(mpp_xy) * _MOST_OBLONG else None


def _choose_mpp(
    path: Path, mpp_xy: tuple[float, float] | None, override: float | None, fallback: float | None
) -> float:
    """The override, else the file's believable scale, else the fallback. Never a guess."""
    for mpp in (override, _believable_mpp(mpp_xy), fallback):
        if mpp is None:
            continue
        if not _FINEST_MPP <= mpp <= _COARSEST_MPP:
            raise ScaleError(
                f"{mpp:g} µm/px, given for {path}, is outside {_FINEST_MPP:g} to "
                f"{_COARSEST_MPP:g}. A 20× scan has about 0.5 and a 40× scan about 0.25."
            )
        return mpp
    fault = "does not record its scale (µm/px)"
    if mpp_xy:
        claim = " by ".join(dict.fromkeys(f"{mpp:.4g}" for mpp in mpp_xy))
        fault = f"claims a scale of {claim} µm/px, which is not believable"
    raise ScaleError(Message("{} {}. {}", path, fault, HOW_TO_GIVE_SCALE))


def _open_reader(path: Path) -> Reader:
    """The fastest reader that gives this file's true pixels. Slow imports wait until needed."""
    refuse_unsupported(path)
    if is_zarr(path):
        from pathembed.slides.readers.ome_zarr import open_zarr

        return open_zarr(path)
    if path.is_dir():
        return open_dicom(series_at(path).files)
    if not path.stat().st_size:
        raise SlideError(f"{path} is empty (0 bytes). Copy it again from its source.")
    if path.suffix.lower() == ISYNTAX:
        return ISyntaxReader(path)
    if is_dicom(path):
        return open_dicom(series_at(path).files)
    if path.suffix.lower() == CZI:
        from pathembed.slides.readers.czi import open_czi

        return open_czi(path)
    vendor = openslide.OpenSlide.detect_format(path)
    if vendor == "leica":
        from pathembed.slides.readers.leica import open_leica

        return open_leica(path)
    if vendor in (None, "generic-tiff", "aperio") and is_tiff(path):
        return _open_tiff(path, vendor)
    if vendor is None and path.suffix.lower() not in SLIDE_SUFFIXES:
        return ImageReader(path)
    return OpenSlideReader(path)


def _open_tiff(path: Path, vendor: str | None) -> Reader:
    from tifffile import TiffFile

    from pathembed.slides.readers.tiff import open_tiff
    from pathembed.slides.readers.tiff_level import is_jpeg_tiled

    with ExitStack() as stack:
        tiff = stack.enter_context(TiffFile(path))
        if not tiff.pages:
            raise ValueError("the file is truncated")
        if vendor is None and path.suffix.lower() in MOSAIC_SUFFIXES:
            raise NotImplementedError("OpenSlide does not recognise its vendor's layout")
        lacks_tiles = vendor and any(0 in page.databytecounts for page in tiff.pages)
        if vendor == "aperio":
            # OpenSlide redraws the levels above a missing Aperio tile, which hold garbage.
            needs_openslide = lacks_tiles or not is_jpeg_tiled(tiff.pages.first)
            if needs_openslide and not _is_mislabelled(path, tiff.pages.first):
                return OpenSlideReader(path)
        reader = open_tiff(path, tiff, _stored_bounds(path) if lacks_tiles else None)
        stack.pop_all()
        return reader


def _is_mislabelled(path: Path, page: "TiffPage") -> bool:
    """Whether the colour tags are wrong. OpenSlide would believe them."""
    from pathembed.slides.readers.tiff_level import TiffLevel

    with suppress(SlideError, ValueError, IndexError):
        return TiffLevel(path, [page]).is_mislabelled()
    return False


def _stored_bounds(path: Path) -> Box | None:
    """The stored area of a sparse file, as OpenSlide finds it. QuPath counts from its corner."""
    with suppress(openslide.OpenSlideError), closing(OpenSlideReader(path)) as reader:
        return reader.header.bounds
    return None
