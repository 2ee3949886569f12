"""Opening a slide, on a disk or on a server: its scale, and reading any part at any size."""

import io
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image, ImageCms

from pathembed.errors import Message, ScaleError, SlideError, UsageError
from pathembed.remote.address import Address
from pathembed.remote.locations import Location, locate
from pathembed.remote.staging import Staged, Wanted, stage
from pathembed.slides.discovery import source_at
from pathembed.slides.failures import IMAGE_PIXELS, decoding
from pathembed.slides.geometry import Box
from pathembed.slides.pyramid import Pyramid
from pathembed.slides.readers.base import Reader
from pathembed.slides.readers.choice import open_reader, open_staged
from pathembed.slides.resampling import Window
from pathembed.support.arrays import Pixels
from pathembed.support.text import brief

SLIDE_SIDE_PX = 2_000_000
# From beyond a 100× oil objective to an overview scan. 600 dpi, a printing default, is 42.
_FINEST_MPP, _COARSEST_MPP = 0.05, 40.0
_MOST_OBLONG = 1.02
HOW_TO_GIVE_SCALE = Message("Give its true µm/px with {slide_mpp}, or in a table's `mpp` column.")


class Slide:
    """Made by `open_slide`. Coordinates are level-0 pixels. Use it from one thread at a time."""

    def __init__(
        self, path: Location, reader: Reader, mpp: float, *, icc: bool, staged: Staged | None = None
    ) -> None:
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
        self._reader, self._pyramid, self._staged = reader, Pyramid(reader), staged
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
        if self._staged:
            self._staged.close()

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
        with _reading(self.path, self._staged):
            self._pyramid.read_windows(windows, outs)
            if self._to_srgb:
                for out in outs:
                    out[:] = np.asarray(self._to_srgb.apply(Image.fromarray(out)))

    def wanted(self, windows: Sequence[Window], side_px: int) -> Wanted:
        """What reading these windows, each to a square of that side, needs of a remote slide."""
        with _reading(self.path, self._staged):
            return self._pyramid.wanted(windows, side_px)


@contextmanager
def _reading(path: Location, staged: Staged | None) -> Iterator[None]:
    with staged.reading() if staged else nullcontext(), decoding(path):
        yield


def open_slide(
    path: Location | str,
    *,
    mpp: float | None = None,
    fallback_mpp: float | None = None,
    icc: bool = False,
) -> Slide:
    """Open a slide file, or a DICOM series by its folder or any member. It may be an address.

    `mpp` overrides the file's scale; `fallback_mpp` serves only if the file has no believable
    one. With `icc`, an embedded colour profile converts the pixels to sRGB.
    """
    path = locate(path)
    place = path if isinstance(path, Path) else _staged_at(path)
    return open_place(place, mpp=mpp, fallback_mpp=fallback_mpp, icc=icc)


def _staged_at(address: Address) -> Staged:
    source = source_at(address, as_slide=True)
    return stage(source.path, source.parts)


def open_place(
    place: Path | Staged, *, mpp: float | None, fallback_mpp: float | None, icc: bool
) -> Slide:
    """`open_slide` for a path, or for a remote slide's stand-in, which the slide then closes."""
    path, staged = (place, None) if isinstance(place, Path) else (place.path, place)
    with ExitStack() as stack:
        if staged:
            stack.callback(staged.close)
        with _reading(path, staged):
            reader = open_reader(place) if isinstance(place, Path) else open_staged(place)
            stack.callback(reader.close)
        base = reader.header.levels[0]
        if max(base.width, base.height) > SLIDE_SIDE_PX:
            raise SlideError(
                f"{path} measures {base.width:,} × {base.height:,} px; the limit is "
                f"{SLIDE_SIDE_PX:,} a side. Export the part that holds tissue."
            )
        chosen = _choose_mpp(path, reader.header.mpp_xy, mpp, fallback_mpp)
        with _reading(path, staged):
            slide = Slide(path, reader, chosen, icc=icc, staged=staged)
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
    path: Location,
    mpp_xy: tuple[float, float] | None,
    override: float | None,
    fallback: float | None,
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
