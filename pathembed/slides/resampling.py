"""From a window of one pyramid level, whose edges may fall inside pixels, to an output size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from pathembed.slides.geometry import Box
from pathembed.slides.readers.base import Level
from pathembed.support.arrays import Pixels

# A pyramid level is compressed a second time, which moves vectors. Short of this downsample,
# which covers 40× scans read at 0.5 µm/px, pixels come from the full-resolution data.
_PYRAMID_FROM = 3.5
# A level this much too coarse still serves: 4 times 0.2527 µm/px for a request of 1.
_LEVEL_TOLERANCE = 1.03
_INTERPOLATE_BELOW = 1.35
_HALVED_BETWEEN = (1.7, 3.0)
_MARGIN_PX = 2


@dataclass(frozen=True)
class Window:
    """A rectangle in pixels of some level, where pixel `i` spans `i` to `i + 1`."""

    x: float
    y: float
    width: float
    height: float

    def on(self, level: Level) -> "Window":
        """This level-0 window in the pixels of `level`."""
        down_x, down_y = level.down_x, level.down_y
        return Window(self.x / down_x, self.y / down_y, self.width / down_x, self.height / down_y)

    @property
    def is_whole(self) -> bool:
        return not (self.x % 1 or self.y % 1 or self.width % 1 or self.height % 1)

    def support(self, level: Level) -> Box:
        """The pixels that resampling needs. Its margin stops at the level's edge."""
        margin = 0 if self.is_whole else _MARGIN_PX
        x, right = _widened(self.x, self.x + self.width, margin, level.width)
        y, bottom = _widened(self.y, self.y + self.height, margin, level.height)
        return Box(x, y, right - x, bottom - y)


def best_level(levels: Sequence[Level], window: Window, width: int, height: int) -> int:
    """The cheapest level that holds the detail of a level-0 window at that output size."""
    downsample = min(window.width / width, window.height / height)
    if downsample < _PYRAMID_FROM:
        # Half-scale decoding is an area average only if its pixels are the output's pixels.
        for index, level in enumerate(levels):
            if level.from_base and level.down_x == downsample:
                on_level = window.on(level)
                if on_level.is_whole and (on_level.width, on_level.height) == (width, height):
                    return index
        return 0
    downs = [max(level.down_x, level.down_y) for level in levels]
    return downs.index(max(down for down in downs if down <= downsample * _LEVEL_TOLERANCE))


def resample(pixels: Pixels, held: Box, window: Window, width: int, height: int) -> Pixels:
    """Area-average `window` out of `pixels`, which show the box `held` of the same level."""
    x, y = window.x - held.x, window.y - held.y
    if window.is_whole:
        crop = pixels[int(y) : int(y + window.height), int(x) : int(x + window.width)]
        return _area_average(crop, width, height)
    # A reduced level is already an average. Where little shrinking is left, interpolating it is
    # closer to an average of level 0 than averaging again would be.
    across, down = width, height
    if max(window.width / width, window.height / height) >= _INTERPOLATE_BELOW:
        across, down = math.ceil(window.width), math.ceil(window.height)
    step_x, step_y = window.width / across, window.height / down
    matrix = np.array([[step_x, 0, x + (step_x - 1) / 2], [0, step_y, y + (step_y - 1) / 2]])
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    aligned = cv2.warpAffine(
        pixels, matrix, (across, down), flags=flags, borderMode=cv2.BORDER_REPLICATE
    )
    return resize(np.asarray(aligned), width, height)


def _area_average(pixels: Pixels, width: int, height: int) -> Pixels:
    rows, columns = pixels.shape[:2]
    ratios, (least, most) = {columns / width, rows / height}, _HALVED_BETWEEN
    if ratios != {2} and least < min(ratios) and max(ratios) < most:
        # A box of two or three pixels, wherever it starts, is close to the mean of two linear
        # samples. That makes the usual 40× ratios an exact halving, which OpenCV does much faster.
        doubled = cv2.resize(pixels, (2 * width, 2 * height), interpolation=cv2.INTER_LINEAR)
        pixels = np.asarray(doubled)
    return resize(pixels, width, height)


def _widened(start: float, stop: float, margin: int, extent: int) -> tuple[int, int]:
    first, last = math.floor(start), math.ceil(stop)
    return max(first - margin, min(first, 0)), min(last + margin, max(last, extent))


def resize(pixels: Pixels, width: int, height: int) -> Pixels:
    """Area-average down, or interpolate bilinearly up, each axis on its own."""
    smaller = min(width, pixels.shape[1]), min(height, pixels.shape[0])
    if smaller != (pixels.shape[1], pixels.shape[0]):
        pixels = np.asarray(cv2.resize(pixels, smaller, interpolation=cv2.INTER_AREA))
    if smaller != (width, height):
        pixels = np.asarray(cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR))
    return pixels
