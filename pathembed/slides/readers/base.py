"""What every reader offers: a pyramid of levels, and boxes of their pixels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

import numpy as np

from pathembed.remote.staging import Staged, Wanted
from pathembed.slides.geometry import Box
from pathembed.support.arrays import Integers, Pixels

BACKGROUND = 255
# Files round the scales of their levels by less than this.
_ROUNDING = 0.003
CACHE_BYTES = 48 * 2**20
"""How much of its decoded segments each open slide keeps."""
_LEAST_CACHE_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Level:
    """One resolution. Each of its pixels spans `down_x` by `down_y` pixels of level 0."""

    width: int
    height: int
    down_x: float = 1
    down_y: float = 1
    from_base: bool = False
    """Whether it is decoded from the full-resolution data, and not stored on its own."""

    @property
    def is_whole_reduction(self) -> bool:
        return self.down_x == self.down_y == round(self.down_x) > 1

    @classmethod
    def under(
        cls, base_width: int, base_height: int, width: int, height: int, stated: float = 1
    ) -> "Level":
        """The level of that size, with a downsample such as 4.0003 put right.

        Scanners reduce by a whole factor and then round the size. Taking the ratio of the sizes
        for the factor would shift tiles more and more across the slide. Others pad a level to
        whole tiles, so that only the downsample that is `stated` for it is right. Some state the
        same scale for every level, which is ignored.
        """
        whole = max(1, round(max(base_width, base_height) / max(width, height)))
        fits = abs(base_width / whole - width) <= 1 and abs(base_height / whole - height) <= 1
        # A stated scale may have only one or two digits, which no exact halving gives way to.
        slack = 0.25 if whole.bit_count() == 1 else 0.03
        if stated > 1.1 and not (fits and abs(stated / whole - 1) < slack):
            down = round(stated) if abs(stated / round(stated) - 1) < _ROUNDING else stated
            return cls(width, height, down, down)
        if fits:
            return cls(width, height, whole, whole)
        return cls(width, height, base_width / width, base_height / height)


@dataclass(frozen=True)
class SlideHeader:
    """What a file says of itself. `levels[0]` is full resolution; the rest come in any order."""

    reader: str
    levels: tuple[Level, ...]
    mpp_xy: tuple[float, float] | None = None
    bounds: Box | None = None
    """The scanned part of level 0, where the format records one."""
    centre_offset_nm: tuple[float, float] | None = None
    """From the centre of the glass to the centre of the image (Hamamatsu)."""
    best_read: Literal["tiles", "blocks", "rows"] = "blocks"
    """The shape of read that costs least for each pixel."""


class Reader(Protocol):
    """An open slide file."""

    header: SlideHeader

    def read(self, level: int, box: Box) -> Pixels:
        """A box that lies inside the level, in the level's pixels. Missing data is background."""

    def icc_profile(self) -> bytes | None:
        """The embedded colour profile."""

    def close(self) -> None:
        """Release the file."""


@runtime_checkable
class PartReader(Protocol):
    """A reader that can tell what it will read of a remote slide, so that only that is fetched."""

    staged: Staged | None

    def wanted(self, level: int, boxes: Sequence[Box]) -> Wanted: ...


def segments_under(boxes: Sequence[Box], width: int, height: int) -> Integers:
    """The column and row [N, 2] of each segment of that size which any of the boxes meets."""
    met = {
        (column, row)
        for box in boxes
        for row in range(box.y // height, -(-box.bottom // height))
        for column in range(box.x // width, -(-box.right // width))
    }
    return np.array(list(met), np.int64).reshape(-1, 2)


def segments_to_cache(segment_px: int, regions: int) -> int:
    """How many segments of so many pixels each region of a slide may keep."""
    return max(1, max(CACHE_BYTES // regions, _LEAST_CACHE_BYTES) // (3 * segment_px))


def assembled(box: Box, width: int, height: int, segment: Callable[[int, int], Pixels]) -> Pixels:
    """Assemble a box from segments of that size. `segment` takes a column and a row."""
    pixels = np.empty((box.height, box.width, 3), np.uint8)
    x, y, right, bottom = box.x, box.y, box.right, box.bottom
    for row in range(y // height, -(-bottom // height)):
        top = row * height
        y0, y1 = max(y, top), min(bottom, top + height)
        for column in range(x // width, -(-right // width)):
            left = column * width
            x0, x1 = max(x, left), min(right, left + width)
            part = segment(column, row)[y0 - top : y1 - top, x0 - left : x1 - left]
            pixels[y0 - y : y1 - y, x0 - x : x1 - x] = part
    return pixels
