"""Telling tissue from glass, ink and scanner fill on a slide's overview.

Thresholds are fixed distances from the slide's own glass. One that adapts to the histogram, as
Otsu's does, loses pale tissue beside dark tissue and finds tissue on a blank slide.
"""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from pathembed.slides.colour import DIMMEST_GLASS
from pathembed.support.arrays import Mask, Pixels

Plane = NDArray[np.uint8]

_FAINTEST = 8
"""A pixel this many grey levels darker than the glass, in any channel, may be tissue."""
_SMOOTH = 2
"""The most fine detail, in grey levels, that glass and ink have. Cells have more."""
_INK_HALO_UM = 24
_FAT_CELL_UM = 90
_SPECK_UM2 = 1_500
_LONE_SPECK_PX = 30
_HOLE_UM2 = 30_000
_HOLE_PX = 400
_THINNEST_PEN_UM = 40
_PALEST_BLACK_PEN, _DARKEST_BLACK_PEN = 110, 4


class Detection(NamedTuple):
    """Masks of the tissue (with the inside of fat cells) and ink, and the glass's colour."""

    tissue: Plane
    ink: Mask
    glass: NDArray[np.float64]


def is_brightfield(pixels: Pixels) -> bool:
    """False for a signal on black, as in fluorescence. Black fill around a scan is ignored."""
    sample = pixels[::4, ::4]
    lit = sample[sample.min(axis=2) >= 25]
    if lit.size > 0.6 * sample.size or not lit.size:
        return bool(lit.size)
    floor, chroma = np.median(lit.min(axis=1)), np.median(np.ptp(lit, axis=1))
    return bool(floor >= DIMMEST_GLASS or (floor >= 70 and chroma > 10))


def detect(pixels: Pixels, mpp: float) -> Detection:
    detail = _fine_detail(pixels)
    glass = _glass_colour(pixels, detail)
    balanced = cv2.transform(pixels, np.diag(255 / glass))
    red, green, blue = (np.asarray(plane, np.uint8) for plane in cv2.split(balanced))
    floor = np.minimum(np.minimum(red, green), blue)
    darkness = ~floor
    chroma = np.maximum(np.maximum(red, green), blue) - floor

    # Dust, shadows, coverslip edges and black ink are grey; stains have a colour.
    coloured = chroma >= 5 + darkness // 16
    stained = coloured & (darkness >= _FAINTEST)
    unstained = (darkness >= _FAINTEST) & (darkness < 70) & (detail > _SMOOTH)
    black = ~coloured & (darkness >= 70) | (darkness - chroma > 205) & (chroma < 20)
    black = _opened(black, 20 / mpp)
    strokes = _coloured_ink(red, green, blue, detail, stained, mpp)
    clean = ~_grown(black | strokes, 2 * _INK_HALO_UM / mpp)

    # Blur and JPEG's coarse colour leave a faint fringe on the glass beside dark tissue.
    shade = ~np.asarray(cv2.cvtColor(balanced, cv2.COLOR_RGB2GRAY), np.uint8)
    fringe = shade < cv2.dilate(shade, np.ones((5, 5), np.uint8)) // 4

    found = (stained | _opened(unstained, 60 / mpp)) & clean & ~fringe
    found &= ~_small_parts(found, _SPECK_UM2 / mpp**2)
    found = _closed(found, _FAT_CELL_UM / mpp)
    found |= _small_holes(found, max(_HOLE_UM2 / mpp**2, _HOLE_PX))
    found &= ~_small_parts(found, _LONE_SPECK_PX)

    # A scanner's fill is blacker than a pen, and a coverslip's edge is thinner and paler.
    ink = (strokes | black & (floor < _PALEST_BLACK_PEN)) & (floor + chroma >= _DARKEST_BLACK_PEN)
    pen = _opened(ink, _THINNEST_PEN_UM / mpp) if ink.any() else ink
    return Detection((found & clean).view(np.uint8), pen, glass)


def _fine_detail(pixels: Pixels) -> Plane:
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    return np.asarray(cv2.blur(cv2.absdiff(grey, cv2.blur(grey, (3, 3))), (5, 5)), np.uint8)


def _glass_colour(pixels: Pixels, detail: Plane) -> NDArray[np.float64]:
    """The colour of bright, smooth, nearly grey areas other than a scanner's pure white fill."""
    sample, smooth = pixels[::4, ::4], detail[::4, ::4] <= 1
    floor, peak = sample.min(axis=2), sample.max(axis=2)
    glass = smooth & (floor >= DIMMEST_GLASS) & (floor < 254) & (peak - floor < 35)
    if glass.mean() < 0.005:
        return np.full(3, 255.0)
    brighter = glass & (floor >= np.median(floor[glass]))
    return np.asarray(np.median(sample[brighter], axis=0), np.float64)


def _coloured_ink(
    red: Plane, green: Plane, blue: Plane, detail: Plane, stained: Mask, mpp: float
) -> Mask:
    """Pen of any colour. Blood and some special stains share the colours, but have grain."""
    greenish = _exceeds(green, red, 25) & ~_exceeds(blue, green, 30)
    bluish = (_exceeds(blue, red, 75) | (red < blue // 3)) & ~_exceeds(red, green, 15)
    # Eosin leans to blue and DAB to green; red ink does neither.
    warm = _exceeds(red, green, 90) & ~_exceeds(blue, green, 30) & ~_exceeds(green, blue, 30)
    dark = np.maximum(np.maximum(red, green), blue) < 75
    inky = greenish | bluish | warm | dark
    smooth = detail <= _SMOOTH
    strokes = inky & _grown(_opened(inky & smooth, 30 / mpp), 10)
    # A fine line on glass is all edge, so it is never smooth.
    strokes |= _opened(inky & ~_grown(_opened(stained, 140 / mpp), 3), 20 / mpp)
    # Ink takes on the grain of tissue beneath it, so follow blue strokes from where they are plain.
    if (strokes & bluish).any():
        _, labels = cv2.connectedComponents(bluish.view(np.uint8))
        parts = np.asarray(labels, np.int32)[bluish]
        strokes[bluish] |= (np.bincount(parts, strokes[bluish]) > 0.2 * np.bincount(parts))[parts]
    # Nothing in H&E or IHC is green: it is ink, unless much of the tissue has that colour.
    grainy = _opened(stained & ~smooth, 80 / mpp)
    if np.count_nonzero(greenish & grainy) <= 0.3 * np.count_nonzero(grainy):
        strokes |= _opened(greenish, 30 / mpp)
    return strokes


def _exceeds(first: Plane, second: Plane, margin: int) -> Mask:
    return np.asarray(cv2.subtract(first, second), np.uint8) > margin


def _morph(mask: Mask, operation: int, diameter_px: float) -> Mask:
    side = 2 * round(diameter_px / 2 - 0.01) + 1
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))
    return np.asarray(cv2.morphologyEx(mask.view(np.uint8), operation, disc)).view(np.bool_)


def _opened(mask: Mask, diameter_px: float) -> Mask:
    return _morph(mask, cv2.MORPH_OPEN, diameter_px)


def _closed(mask: Mask, diameter_px: float) -> Mask:
    # Without a margin, the gap between tissue and the slide's edge would close too.
    margin = int(diameter_px) + 1
    closed = _morph(np.pad(mask, margin), cv2.MORPH_CLOSE, diameter_px)
    return closed[margin:-margin, margin:-margin].copy()


def _grown(mask: Mask, diameter_px: float) -> Mask:
    return _morph(mask, cv2.MORPH_DILATE, diameter_px)


def _small_holes(mask: Mask, area_px: float) -> Mask:
    gaps = np.pad(~mask, 1, constant_values=True).view(np.uint8)
    cv2.floodFill(gaps, None, (0, 0), (0,), flags=8)
    return _small_parts(gaps[1:-1, 1:-1].astype(bool), area_px)


def _small_parts(mask: Mask, area_px: float) -> Mask:
    _, parts, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    small: Mask = statistics[:, cv2.CC_STAT_AREA] < area_px
    small[0] = False
    return small[np.asarray(parts, np.int32)]
