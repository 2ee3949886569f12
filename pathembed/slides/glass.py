"""The colour of a slide's bare glass, which differs between scanners and drifts across a slide."""

import cv2
import numpy as np
from numpy.typing import NDArray

from pathembed.slides.colour import DIMMEST_GLASS
from pathembed.support.arrays import Floats, Mask, Pixels

_STEP = 4
"""Glass is judged in cells of this many pixels a side."""
_WHITE = 254
_DIMMEST, _MOST_TINT = 110, 0.3
# A smooth, darker patch that is narrower than this lies on the glass, and is not part of it.
_WIDEST_MARK_UM = 2000
_LEAST_SHARE = 0.005
_LEAST_INNER_SHARE = 0.1
_EVEN_WITHIN = 3


def even_glass(pixels: Pixels, detail: NDArray[np.uint8]) -> Floats:
    """One colour for all of a slide: that of its bright, smooth, nearly grey areas.

    This is the glass of tissue rule 1. A scanner's pure white fill does not count.
    """
    sample, smooth = pixels[::_STEP, ::_STEP], detail[::_STEP, ::_STEP] <= 1
    floor, peak = sample.min(axis=2), sample.max(axis=2)
    glass = smooth & (floor >= DIMMEST_GLASS) & (floor < _WHITE) & (peak - floor < 35)
    if glass.mean() < _LEAST_SHARE:
        return np.full(3, 255.0)
    brighter = glass & (floor >= np.median(floor[glass]))
    return np.asarray(np.median(sample[brighter], axis=0), np.float64)


def local_glass(pixels: Pixels, detail: NDArray[np.uint8], mpp: float) -> Pixels:
    """The glass beside or under each pixel. It has only one pixel, if the glass is even."""
    height, width = detail.shape
    size = max(1, width // _STEP), max(1, height // _STEP)
    colours = np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), np.uint8)
    bare = _bare_cells(colours, np.asarray(cv2.resize(detail, size, interpolation=cv2.INTER_AREA)))
    if bare.mean() < _LEAST_SHARE:
        return even_glass(pixels, detail).astype(np.uint8).reshape(1, 1, 3)
    labels = cv2.distanceTransformWithLabels(
        (~bare).view(np.uint8), cv2.DIST_L1, 3, labelType=cv2.DIST_LABEL_PIXEL
    )[1]
    # Every second cell takes the colour of the nearest bare one. The median takes out the noise.
    sources = np.flatnonzero(bare)[np.asarray(labels, np.int32)[::2, ::2] - 1]
    nearest = np.asarray(cv2.medianBlur(colours.reshape(-1, 3)[sources], 5), np.uint8)
    # A closing keeps slopes and steps, such as a coverslip's edge, and takes out what is narrow.
    reach = max(1, round(_WIDEST_MARK_UM / mpp / _STEP / 4))
    padded = np.pad(nearest, ((2 * reach,) * 2, (2 * reach,) * 2, (0, 0)), "edge")
    closed = cv2.morphologyEx(padded, cv2.MORPH_CLOSE, np.ones((2 * reach + 1,) * 2, np.uint8))
    field = np.asarray(closed[2 * reach : -2 * reach, 2 * reach : -2 * reach], np.uint8)
    # The closing has also lifted it to the brightest of the noise that was left.
    field = field - np.median((field - nearest)[::3, ::3], axis=(0, 1)).astype(np.uint8)
    if np.ptp(field[::3, ::3], axis=(0, 1)).max() <= _EVEN_WITHIN:
        return np.asarray(np.median(field[::3, ::3], axis=(0, 1), keepdims=True), np.uint8)
    # A step's place is known only roughly, and the darker side must not be taken for tissue.
    field = np.asarray(cv2.erode(field, np.ones((5, 5), np.uint8)), np.uint8)
    return np.asarray(cv2.resize(field, (width, height), interpolation=cv2.INTER_LINEAR), np.uint8)


def _bare_cells(colours: Pixels, detail: NDArray[np.generic]) -> Mask:
    red, green, blue = (plane.astype(np.int16) for plane in cv2.split(colours))
    floor, peak = np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
    # Age and dirt make glass grey or yellow. Pale tissue is pink or blue, and never quite flat.
    is_yellowish = (np.minimum(red, green) >= blue - 3) & (abs(red - green) <= 16)
    is_smooth = np.less_equal(detail, is_yellowish)
    pale = is_smooth & (floor >= _DIMMEST) & (peak - floor <= _MOST_TINT * peak)
    white, square = floor >= _WHITE, np.ones((3, 3), np.uint8)
    opened = cv2.morphologyEx((pale & ~white).view(np.uint8), cv2.MORPH_OPEN, square)
    tinted = np.asarray(opened, np.uint8)
    # Pure white is a scanner's fill, unless it is what most of the tissue lies in.
    rough = cv2.erode((np.greater(detail, 1) & ~white).view(np.uint8), square)
    around = np.asarray(cv2.dilate(rough, square, iterations=4), bool)
    if np.count_nonzero(white & around) > np.count_nonzero(tinted[around]):
        tinted |= white
    count, parts, statistics, _ = cv2.connectedComponentsWithStats(tinted)
    parts, areas = np.asarray(parts, np.int32), statistics[:, cv2.CC_STAT_AREA]
    # Small smooth patches inside the tissue are as often mucin or colloid as glass.
    outside = np.pad(white | (peak < 4), 1, constant_values=True).view(np.uint8)
    is_outer = np.asarray(cv2.dilate(outside, square, iterations=3), bool)[1:-1, 1:-1]
    kept = np.bincount(parts[is_outer], minlength=count) > 0
    kept |= areas >= _LEAST_INNER_SHARE * areas[1:].sum()
    kept[0] = False
    return np.asarray(kept[parts])
