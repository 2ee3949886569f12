"""Telling tissue from glass, ink and scanner fill on a slide's overview.

Thresholds are fixed distances from the slide's own glass. One that adapts to the histogram, as
Otsu's does, loses pale tissue beside dark tissue and finds tissue on a blank slide.
"""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from pathembed.slides.colour import DIMMEST_GLASS
from pathembed.slides.glass import even_glass, local_glass
from pathembed.slides.tiling import TISSUE_RULE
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
_BRIGHT_GLASS = 215
# The edge of a pen stroke has fine detail too, but in a band that is thinner than this.
_THINNEST_GRAIN_UM = 80
# The shares of the tissue from which a colour is the slide's stain, and under which it is foreign.
_OWN_SHARE, _UNCOMMON_SHARE, _RARE_SHARE = 0.25, 0.05, 0.02
# Hues are in OpenCV's steps of two degrees, and saturations go up to 255.
_HUE_MARGIN = 12
_RED, _BROWN, _GREEN_TO_BLUE = [*range(175, 180), *range(6)], range(6, 26), range(50, 118)
_STRONG, _PUREST_STAIN = 140, 235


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


def detect(pixels: Pixels, mpp: float, rule: int = TISSUE_RULE) -> Detection:
    """Under `rule` 1, which older collections keep, the glass is even and the stain H&E or IHC."""
    detail = _fine_detail(pixels)
    field = local_glass(pixels, detail, mpp) if rule > 1 else even_glass(pixels, detail)[None, None]
    glass = np.asarray(np.median(field[::64, ::64], axis=(0, 1)), np.float64)
    if field.size > 3:
        balanced = np.asarray(cv2.divide(pixels, field, scale=255), np.uint8)
    else:
        balanced = np.asarray(cv2.transform(pixels, np.diag(255 / glass)), np.uint8)
    if rule > 1 and glass.max() < _BRIGHT_GLASS:
        detail = _fine_detail(balanced)
    red, green, blue = (np.asarray(plane, np.uint8) for plane in cv2.split(balanced))
    floor = np.minimum(np.minimum(red, green), blue)
    darkness = ~floor
    chroma = np.maximum(np.maximum(red, green), blue) - floor

    # Dust, shadows, coverslip edges and black ink are grey; most stains have a colour.
    coloured = chroma >= 5 + darkness // 16
    stained = coloured & (darkness >= _FAINTEST)
    unstained = (darkness >= _FAINTEST) & (darkness < 70) & (detail > _SMOOTH)
    black = ~coloured & (darkness >= 70) | (darkness - chroma > 205) & (chroma < 20)
    hues = _PenHues.of(red, green, blue)
    if rule == 1:
        strokes = _coloured_ink(hues, detail, stained, mpp)
    else:
        stain = _OwnStain(balanced, darkness, detail, mpp)
        if stain.includes(~coloured):  # Silver, or iron haematoxylin.
            stained, black = darkness >= _FAINTEST, stain.flat_parts(black)
            hues = hues._replace(dark=stain.flat_parts(hues.dark))
        strokes = _foreign_ink(hues, stain, detail, stained, mpp)
    black = _opened(black, 20 / mpp)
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


class _PenHues(NamedTuple):
    """Where the colour is that of a pen. Blood and special stains share these, but have grain."""

    greenish: Mask
    bluish: Mask
    warm: Mask
    dark: Mask

    @classmethod
    def of(cls, red: Plane, green: Plane, blue: Plane) -> "_PenHues":
        return cls(
            _exceeds(green, red, 25) & ~_exceeds(blue, green, 30),
            (_exceeds(blue, red, 75) | (red < blue // 3)) & ~_exceeds(red, green, 15),
            # Eosin leans to blue and DAB to green; red ink does neither.
            _exceeds(red, green, 90) & ~_exceeds(blue, green, 30) & ~_exceeds(green, blue, 30),
            np.maximum(np.maximum(red, green), blue) < 75,
        )


class _OwnStain:
    """The colours of the slide's grainy parts, which are tissue whatever their colour."""

    def __init__(self, balanced: Pixels, darkness: Plane, detail: Plane, mpp: float) -> None:
        # Every second pixel is enough to judge by, and costs a quarter.
        self._pixels, self._mpp = np.ascontiguousarray(balanced[::2, ::2]), 2 * mpp
        self._darkness, self._detail, self._shape = (
            darkness[::2, ::2],
            detail[::2, ::2],
            detail.shape,
        )
        self._dark = self._darkness >= 2 * _FAINTEST
        self._grainy = _opened(
            self._dark & (self._detail > _SMOOTH), _THINNEST_GRAIN_UM / self._mpp
        )
        self._area = int(np.count_nonzero(self._grainy))

    def includes(self, colour: Mask) -> bool:
        """Whether much of the tissue has this colour, and much of this colour is tissue."""
        found = colour[::2, ::2] & self._dark
        shared = np.count_nonzero(found & self._grainy)
        return bool(shared > max(_OWN_SHARE * self._area, np.count_nonzero(found) / 4))

    def flat_parts(self, colour: Mask) -> Mask:
        """Where a colour that the tissue has too is so thick and flat that it must be ink."""
        return colour & self._enlarged(self._thick(colour[::2, ::2] & (self._detail <= 1)))

    def foreign(self) -> Mask:
        """Marks of a hue that the tissue lacks, or of a colour too pure for a stain."""
        hue, saturation, light = cv2.split(cv2.cvtColor(self._pixels, cv2.COLOR_RGB2HSV))
        vivid = np.greater(saturation, 60) & (self._darkness > 60)
        counts = np.bincount(hue[self._grainy & np.greater(saturation, 15)], minlength=180)
        nearby = np.convolve(np.tile(counts, 3), np.ones(2 * _HUE_MARGIN + 1), "same")[180:360]
        shares = np.resize(nearby / max(1, self._area), 256)
        hues, least = np.arange(256), np.full(256, 255, np.uint8)
        # For each hue, the saturation above which it is ink even where it has grain.
        least[np.isin(hues, _GREEN_TO_BLUE) & (shares < _UNCOMMON_SHARE)] = _STRONG
        least[np.isin(hues, _RED)] = _PUREST_STAIN
        # A small focus of DAB is rare too, and may be all that matters on the slide.
        is_rare = (shares < _RARE_SHARE) & ~np.isin(hues, _BROWN)
        rare = vivid & is_rare.take(np.asarray(hue, np.uint8))
        pure = np.greater(saturation, cv2.LUT(hue, least)) & np.greater(light, 60)
        # A stroke's edge is not smooth, so it is added again.
        return self._enlarged(self._thick(rare & (self._detail <= _SMOOTH) | pure) & (rare | pure))

    def _thick(self, found: Mask) -> Mask:
        return _grown(_opened(found, _THINNEST_GRAIN_UM / self._mpp), 5) if found.any() else found

    def _enlarged(self, mask: Mask) -> Mask:
        if not mask.any():
            return np.zeros(self._shape, bool)
        return mask.repeat(2, axis=0).repeat(2, axis=1)[: self._shape[0], : self._shape[1]]


def _foreign_ink(
    hues: _PenHues, stain: _OwnStain, detail: Plane, stained: Mask, mpp: float
) -> Mask:
    """Pen, as what differs from the slide's own stain."""
    strokes, nowhere = stain.foreign(), np.zeros_like(stained)
    # A green or blue stain shades into the other, so both count if either does.
    if stain.includes(cool := hues.greenish | hues.bluish):
        strokes |= stain.flat_parts(cool | hues.dark)
        hues = _PenHues(nowhere, nowhere, hues.warm, nowhere)
    if stain.includes(hues.warm):
        strokes |= stain.flat_parts(hues.warm)
        hues = hues._replace(warm=nowhere)
    return strokes | _coloured_ink(hues, detail, stained, mpp)


def _coloured_ink(hues: _PenHues, detail: Plane, stained: Mask, mpp: float) -> Mask:
    greenish, bluish, warm, dark = hues
    if not (inky := greenish | bluish | warm | dark).any():
        return inky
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
    return small.take(np.asarray(parts, np.int32)) if small.any() else np.zeros_like(mask)
