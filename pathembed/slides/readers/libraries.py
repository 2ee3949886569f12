"""Readers that wrap a library: OpenSlide and libisyntax."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import openslide

from pathembed.errors import SlideError
from pathembed.remote.staging import StagedFiles, Wanted
from pathembed.slides.colour import over_white
from pathembed.slides.geometry import Box
from pathembed.slides.readers.base import Level, SlideHeader
from pathembed.support.arrays import Pixels

if TYPE_CHECKING:
    from pathembed.slides.readers.tiff_level import TiffLevel


class OpenSlideReader:
    """Vendors' formats, and any other file that OpenSlide opens."""

    def __init__(self, path: Path, *, may_be_padded: bool = False) -> None:
        self._slide = slide = openslide.OpenSlide(path)
        sizes, levels = slide.level_dimensions, {}
        for at, down in enumerate(slide.level_downsamples):
            level = Level.under(*sizes[0], *sizes[at])
            if level.down_x == level.down_y == round(down):
                levels[at] = level
            elif not may_be_padded:
                levels[at] = replace(level, down_x=down, down_y=down)
        self._numbers = list(levels)
        properties = dict(slide.properties)
        corner = _property_pair(properties, "openslide.bounds-x", "openslide.bounds-y")
        extent = _property_pair(properties, "openslide.bounds-width", "openslide.bounds-height")
        self.header = SlideHeader(
            "openslide",
            tuple(levels.values()),
            mpp_xy=_property_pair(properties, "openslide.mpp-x", "openslide.mpp-y"),
            bounds=Box(*map(int, corner + extent)) if corner and extent else None,
            centre_offset_nm=_property_pair(
                properties, "hamamatsu.XOffsetFromSlideCentre", "hamamatsu.YOffsetFromSlideCentre"
            ),
        )

    def read(self, level: int, box: Box) -> Pixels:
        # OpenSlide divides by its own downsample, so that is the one to multiply by.
        down = self._slide.level_downsamples[level := self._numbers[level]]
        corner = round(box.x * down), round(box.y * down)
        region = self._slide.read_region(corner, level, (box.width, box.height))
        return over_white(np.asarray(region))

    def icc_profile(self) -> bytes | None:
        profile = self._slide.color_profile
        return None if profile is None else profile.tobytes()

    def close(self) -> None:
        self._slide.close()


def _property_pair(
    properties: Mapping[str, str], first: str, second: str
) -> tuple[float, float] | None:
    if first in properties and second in properties:
        return float(properties[first]), float(properties[second])
    return None


class OpenSlideInParts(OpenSlideReader):
    """A remote TIFF that OpenSlide reads from its sparse copy. `stored` are its levels.

    Its tiles are JPEG or JPEG 2000, so one that was not fetched would fail, and not be black.
    """

    def __init__(self, staged: StagedFiles, stored: Sequence["TiffLevel"]) -> None:
        # OpenSlide tries the first tile when it opens a file.
        staged.fetch({0: stored[0].spans_under([Box(0, 0, 1, 1)])})
        super().__init__(staged.local_path)
        self.staged, self._stored = staged, stored
        self.has_these_levels = self._slide.level_count == len(stored)

    def wanted(self, level: int, boxes: Sequence[Box]) -> Wanted:
        stored = self._stored[self._numbers[level]]
        # Above level 0, OpenSlide may start between two pixels.
        edge, frame = 2 * bool(level), Box(0, 0, stored.width, stored.height)
        wider = (
            Box(b.x - edge, b.y - edge, b.width + 2 * edge, b.height + 2 * edge) for b in boxes
        )
        return {0: stored.spans_under(list(filter(None, map(frame.overlap, wider))))}


class ISyntaxReader:
    """Philips iSyntax."""

    def __init__(self, path: Path) -> None:
        try:
            from isyntax import ISyntax
        except ImportError as error:
            raise SlideError(
                f"{path} is in the Philips iSyntax format, which needs `pip install pyisyntax`. "
                "Or convert it to a pyramidal OME-TIFF."
            ) from error
        self._slide = slide = ISyntax.open(path)
        stored = zip(slide.level_dimensions, slide.level_downsamples, strict=True)
        levels = tuple(Level(width, height, down, down) for (width, height), down in stored)
        self.header = SlideHeader("isyntax", levels, (slide.mpp_x, slide.mpp_y))

    def read(self, level: int, box: Box) -> Pixels:
        return over_white(self._slide.read_region(box.x, box.y, box.width, box.height, level))

    def icc_profile(self) -> bytes | None:
        return bytes(self._slide.read_icc_profile() or b"") or None

    def close(self) -> None:
        self._slide.close()
