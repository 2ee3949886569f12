"""Finding the picture in a photo: an eyepiece's bright disc, or what lies between black bars."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from pathembed.slides.geometry import Box
from pathembed.slides.resampling import resize
from pathembed.support.arrays import Pixels

_THICKEST_LINE = 0.01
_WORKING_PX = 384
# The thresholds of brightness to try. A high one keeps glare out of the disc, and a low one keeps
# dark tissue in it.
_LIT_LEVELS = (0.3, 0.15, 0.07)
_DARKEST_SHARE = 0.02
_FEWEST_RIM_POINTS = 40
_FITS_TRIED = 60
# The rim's width and margin are shares of the radius.
_RIM_WIDTH = 0.02
_RIM_MARGIN = 0.03
# The least shares: of the outline that lies on the circle, of its inside that is lit, and of its
# outside that is dark.
_ON_RIM = 0.7
_LIT_INSIDE = 0.75
_DARK_OUTSIDE = 0.95
# The surround of a disc is near black, and flat. Dense tissue is purple, and grainy.
_SURROUND_LEVEL = 0.25
_SURROUND_GRAIN = 4.0
# Phones draw their bars in black or in a very dark grey.
_BAR_LEVEL, _BAR_SHARE = 48, 0.85
_THINNEST_BARS, _LEAST_PICTURE_PX = 0.02, 32


@dataclass(frozen=True)
class Disc:
    """The field of view, in pixels of the upright photo. The frame may cut it."""

    x: float
    y: float
    radius: float

    def square(self, width: int, height: int) -> Box:
        """The largest upright square inside both the disc, less its rim, and the frame."""
        radius = self.radius * (1 - _RIM_MARGIN)
        for side in range(min(width, height, int(radius * math.sqrt(2))), 1, -1):
            left = min(max(round(self.x - side / 2), 0), width - side)
            top = min(max(round(self.y - side / 2), 0), height - side)
            across = max(self.x - left, left + side - self.x)
            down = max(self.y - top, top + side - self.y)
            if math.hypot(across, down) <= radius:
                return Box(left, top, side, side)
        return Box(0, 0, width, height)


def find_disc(pixels: Pixels) -> Disc | None:
    """The disc of an eyepiece photo, or None for any other image."""
    height, width = pixels.shape[:2]
    shrink = max(1.0, max(width, height) / _WORKING_PX)
    small = resize(pixels, max(1, round(width / shrink)), max(1, round(height / shrink)))
    # Stains always let some red or blue through, so tissue is bright in its brightest channel.
    light = small.max(axis=2)
    darkest, brightest = np.percentile(light, (1, 95))
    if darkest > _SURROUND_LEVEL * brightest:
        return None
    for level in _LIT_LEVELS:
        lit = cv2.medianBlur(light, 3) > darkest + level * (brightest - darkest)
        if (~lit).mean() < _DARKEST_SHARE:
            break
        disc = _circle_through(_rim_points(lit), max(light.shape))
        if disc and _is_eyepiece(disc, light, lit, float(brightest)):
            return Disc((disc.x + 0.5) * shrink, (disc.y + 0.5) * shrink, disc.radius * shrink)
    return None


def between_bars(pixels: Pixels) -> Box:
    """The picture in a screenshot, without the black bars around it. Else the whole image."""
    height, width = pixels.shape[:2]
    step = max(1, min(height, width) // _WORKING_PX)
    top, bottom = _picture_rows(pixels[:, ::step])
    left, right = _picture_rows(pixels[top:bottom:step].swapaxes(0, 1))
    return Box(left, top, right - left, bottom - top)


def _picture_rows(pixels: Pixels) -> tuple[int, int]:
    """The run of rows between bars that shows the most. A bar may hold a clock and some buttons."""
    light = np.maximum(np.maximum(pixels[..., 0], pixels[..., 1]), pixels[..., 2])
    is_lit = (light < _BAR_LEVEL).mean(axis=1) < _BAR_SHARE
    edges = np.flatnonzero(np.diff(is_lit, prepend=False, append=False))
    # A thin dark line, such as a crosshair, is part of the picture.
    is_bar = np.diff(edges)[1::2] > _THICKEST_LINE * len(pixels)
    edges = np.r_[edges[:1], edges[1:-1][np.repeat(is_bar, 2)], edges[-1:]]
    # A light panel may be larger than the picture, but it is flat.
    detail = (np.diff(pixels[..., 1], axis=1) != 0).sum(axis=1) + 1
    runs = edges.reshape(-1, 2).tolist()
    start, stop = max(runs, key=lambda run: detail[slice(*run)].sum(), default=(0, 0))
    is_picture = _LEAST_PICTURE_PX <= stop - start <= (1 - _THINNEST_BARS) * len(pixels)
    return (start, stop) if is_picture else (0, len(pixels))


def _rim_points(lit: NDArray[np.bool_]) -> NDArray[np.float64]:
    """The outline of the largest lit area, less its stretches along the frame."""
    outlines, _ = cv2.findContours(lit.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    if not outlines:
        return np.empty((0, 2))
    points = np.asarray(max(outlines, key=cv2.contourArea), np.float64).reshape(-1, 2)
    within_frame = ((points > 0) & (points < np.array(lit.shape[::-1]) - 1)).all(axis=1)
    return np.asarray(points[within_frame])


def _circle_through(points: NDArray[np.float64], frame_px: int) -> Disc | None:
    """The circle on which most points lie. Glare and dark tissue put the others off it."""
    if len(points) < _FEWEST_RIM_POINTS:
        return None
    triples = np.random.default_rng(0).integers(len(points), size=(_FITS_TRIED, 3))
    best = np.zeros(len(points), bool)
    for triple in triples:
        disc = _least_squares(points[triple])
        if disc.radius < frame_px:
            off = np.abs(np.hypot(*(points - (disc.x, disc.y)).T) - disc.radius)
            near = off <= max(1.0, _RIM_WIDTH * disc.radius)
            best = near if near.sum() > best.sum() else best
    return _least_squares(points[best]) if best.mean() >= _ON_RIM else None


def _least_squares(points: NDArray[np.float64]) -> Disc:
    terms = np.column_stack([2 * points, np.ones(len(points))])
    x, y, rest = np.linalg.lstsq(terms, (points**2).sum(axis=1))[0]
    return Disc(float(x), float(y), math.sqrt(max(0, rest + x * x + y * y)))


def _is_eyepiece(disc: Disc, light: Pixels, lit: NDArray[np.bool_], brightest: float) -> bool:
    height, width = light.shape
    if not (0 < disc.x < width and 0 < disc.y < height and disc.radius > min(width, height) / 8):
        return False
    rows, columns = np.ogrid[:height, :width]
    distance = np.hypot(columns - disc.x, rows - disc.y) / disc.radius
    inside, outside = distance < 1 - _RIM_MARGIN, distance > 1 + _RIM_MARGIN
    if not (inside.any() and outside.any()):
        return False
    grain = np.abs(light.astype(np.int16) - cv2.medianBlur(light, 5))
    return bool(
        lit[inside].mean() >= _LIT_INSIDE
        and (~lit[outside]).mean() >= _DARK_OUTSIDE
        and np.median(light[outside]) <= _SURROUND_LEVEL * brightest
        and np.median(grain[outside]) <= _SURROUND_GRAIN
    )
