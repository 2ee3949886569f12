"""Opening a slide: choosing its reader and its scale, and reading any part at any size."""

import io
from collections.abc import Iterator, Sequence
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
from pathembed.slides.readers.base import BACKGROUND, Reader
from pathembed.slides.readers.libraries import DicomReader, ISyntaxReader, OpenSlideReader
from pathembed.slides.resampling import Window, best_level, resample
from pathembed.support.arrays import Pixels
from pathembed.support.file_names import ISYNTAX, MOSAIC_SUFFIXES, SLIDE_SUFFIXES
from pathembed.support.files import as_path
from pathembed.support.text import brief

if TYPE_CHECKING:
    from tifffile import TiffPage


SLIDE_SIDE_PX = 2_000_000
_BLOCK_PIXELS = 2**22
_BLOCK_SIDE_PX = 2**14
_DENSE_BLOCK = 0.7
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
        self._reader = reader
        self._levels = header.levels
        self._best_read = header.best_read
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
        by_level: dict[int, list[tuple[Window, Pixels]]] = {}
        for window, out in zip(windows, outs, strict=True):
            level = best_level(self._levels, window, out.shape[1], out.shape[0])
            by_level.setdefault(level, []).append((window.on(self._levels[level]), out))
        with decoding(self.path):
            for level, jobs in by_level.items():
                pieces = [piece for job in jobs for piece in self._pieces(level, *job)]
                if self._best_read != "tiles" and pieces:
                    self._read_together(level, pieces)
                else:
                    for piece in pieces:
                        self._read_together(level, [piece])
            if self._to_srgb:
                for out in outs:
                    out[:] = np.asarray(self._to_srgb.apply(Image.fromarray(out)))

    def _pieces(self, level: int, window: Window, out: Pixels) -> Iterator[tuple[Window, Pixels]]:
        """Halve a window until each piece fits in bounded memory."""
        x, y, width, height = window.x, window.y, window.width, window.height
        extent = self._levels[level]
        rows, columns = out.shape[:2]
        too_large = width * height > _BLOCK_PIXELS
        by_rows = height >= width or columns == 1 or (too_large and self._best_read == "rows")
        if x >= extent.width or y >= extent.height or x + width <= 0 or y + height <= 0:
            out[:] = BACKGROUND
        elif not too_large and max(width, height) <= _BLOCK_SIDE_PX:
            yield window, out
        elif rows > 1 and by_rows:
            half = rows // 2
            top = height * half / rows
            yield from self._pieces(level, Window(x, y, width, top), out[:half])
            yield from self._pieces(level, Window(x, y + top, width, height - top), out[half:])
        elif columns > 1:
            half = columns // 2
            left = width * half / columns
            yield from self._pieces(level, Window(x, y, left, height), out[:, :half])
            yield from self._pieces(level, Window(x + left, y, width - left, height), out[:, half:])
        else:  # One output pixel covers too much, so it is the mean of four.
            quarters = np.empty((2, 2, 3), np.uint8)
            for piece in self._pieces(level, window, quarters):
                self._read_together(level, [piece])
            out[:] = quarters.mean(axis=(0, 1)).round()

    def _read_together(self, level: int, jobs: Sequence[tuple[Window, Pixels]]) -> None:
        """Read one block around the windows, or split them if it would be large or sparse."""
        boxes = [window.support(self._levels[level]) for window, _ in jobs]
        x, y = min(box.x for box in boxes), min(box.y for box in boxes)
        block = Box(x, y, max(b.right for b in boxes) - x, max(b.bottom for b in boxes) - y)
        needed = sum(box.width * box.height for box in boxes)
        if len(jobs) > 1 and (
            block.width * block.height > min(_BLOCK_PIXELS, needed / _DENSE_BLOCK)
            or max(block.width, block.height) > _BLOCK_SIDE_PX
        ):
            self._read_together(level, jobs[: len(jobs) // 2])
            self._read_together(level, jobs[len(jobs) // 2 :])
            return
        pixels = self._read_padded(level, block)
        for window, out in jobs:
            out[:] = resample(pixels, block, window, out.shape[1], out.shape[0])

    def _read_padded(self, level: int, box: Box) -> Pixels:
        extent = self._levels[level]
        inside = box.overlap(Box(0, 0, extent.width, extent.height))
        if inside == box:
            return self._reader.read(level, box)
        pixels = np.full((box.height, box.width, 3), BACKGROUND, np.uint8)
        if inside:
            pixels[inside.within(box)] = self._reader.read(level, inside)
        return pixels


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
        from pathembed.slides.readers.ome_zarr import ZarrReader

        return ZarrReader(path)
    if path.is_dir():
        return _open_dicom(series_at(path).files[0])
    if not path.stat().st_size:
        raise SlideError(f"{path} is empty (0 bytes). Copy it again from its source.")
    if path.suffix.lower() == ISYNTAX:
        return ISyntaxReader(path)
    if is_dicom(path):
        return _open_dicom(path)
    vendor = openslide.OpenSlide.detect_format(path)
    if vendor in (None, "generic-tiff", "aperio") and is_tiff(path):
        return _open_tiff(path, vendor)
    if vendor is None and path.suffix.lower() not in SLIDE_SUFFIXES:
        return ImageReader(path)
    return OpenSlideReader(path)


def _open_tiff(path: Path, vendor: str | None) -> Reader:
    from tifffile import TiffFile

    from pathembed.slides.readers.tiff import TiffReader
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
        reader = TiffReader(path, tiff, _stored_bounds(path) if lacks_tiles else None)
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


def _open_dicom(member: Path) -> Reader:
    try:
        return OpenSlideReader(member)
    except openslide.OpenSlideError:
        return DicomReader(series_at(member).files)
