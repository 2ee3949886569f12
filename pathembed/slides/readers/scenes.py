"""A file's several images as one slide: the sharpest of its focal planes, and all its regions."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from pathembed.slides.geometry import Box
from pathembed.slides.pyramid import Pyramid
from pathembed.slides.readers.base import BACKGROUND, Level, Reader, SlideHeader
from pathembed.slides.resampling import Window
from pathembed.support.arrays import Pixels, evenly

_SIDE_PICTURE = re.compile(r"\b(label|macro|overview|preview|thumbnail)\b", re.IGNORECASE)
# An image that is coarser than the largest by more than this is an overview, and not a region.
_COARSEST_REGION = 2.1
_OVERVIEW_MPP = 4
# Regions start at multiples of this, so that their stored tiles and levels line up with ours.
_ALIGNMENT_PX = 1024
_SMALLEST_LEVEL_PX = 512
_SEARCHED_PX, _SPOTS, _SPOT_PX = 64, 12, 192
_DARKER_THAN_GLASS = 15


def sharpest(planes: Sequence[Reader]) -> Reader:
    """The focal plane with the most fine detail, at some spots of tissue. None is closed."""
    if len(planes) == 1:
        return planes[0]
    base, middle = planes[0].header.levels[0], Pyramid(planes[len(planes) // 2])
    whole = Window(0, 0, base.width, base.height)
    light = middle.read(whole, _SEARCHED_PX, _SEARCHED_PX).min(axis=2).astype(int)
    cells = np.argwhere(light <= max(light.max() - _DARKER_THAN_GLASS, light.min()))
    centres = (cells[evenly(len(cells), _SPOTS)] + 0.5) / _SEARCHED_PX * (base.height, base.width)
    frame, half = Box(0, 0, base.width, base.height), _SPOT_PX // 2
    spots = [Box(x - half, y - half, _SPOT_PX, _SPOT_PX) for y, x in centres.astype(int).tolist()]
    inside = list(filter(None, map(frame.overlap, spots)))
    detail = np.array([[_detail(plane.read(0, spot)) for spot in inside] for plane in planes])
    # Every spot has the same vote, so that a pen's edge on the coverslip does not decide.
    return planes[int((detail / detail.max(axis=0).clip(1e-6)).mean(axis=1).round(2).argmax())]


def _detail(pixels: Pixels) -> float:
    """The slight blur leaves out a sensor's noise, which is as sharp in every plane."""
    grey = cv2.GaussianBlur(pixels.mean(axis=2, dtype=np.float32), (0, 0), 1)
    return float(np.square(cv2.Laplacian(grey, cv2.CV_32F)).mean())


@dataclass(frozen=True)
class Image:
    """What a file says of one of its images, before that is opened."""

    name: str
    width: int
    height: int
    mpp: float | None
    storage: object = None
    """Its channels, type of sample and the like, in which the regions of one scan agree."""


def regions_among(images: Sequence[Image]) -> list[int]:
    """The positions of the scanned regions, the largest first.

    A label, an overview or a pyramid level that is listed as an image of its own is none.
    """
    words = [set(_SIDE_PICTURE.findall(each.name.replace("_", " ").lower())) for each in images]
    # A word that all images have comes from the file's name.
    in_all = set.intersection(*words) if words else set()
    is_side = [
        own != in_all or (image.mpp or 0) > _OVERVIEW_MPP
        for image, own in zip(images, words, strict=True)
    ]
    by_size = sorted(range(len(images)), key=lambda at: -images[at].width * images[at].height)
    candidates = [at for at in by_size if not is_side[at]] or by_size[:1]
    kept = candidates[:1]
    for at in candidates[1:]:
        image, first = images[at], images[kept[0]]
        is_fine = (
            0 < (image.mpp or 0) <= _COARSEST_REGION * first.mpp if first.mpp else not image.mpp
        )
        is_copy = any(_is_reduced(images[other], image) for other in kept)
        if is_fine and not is_copy and image.storage == first.storage:
            kept.append(at)
    return kept


def _is_reduced(large: Image, small: Image) -> bool:
    """Some writers give every level the same scale, so that counts only at an odd factor."""
    down = large.width / small.width
    is_same_scale = large.mpp and small.mpp and math.isclose(large.mpp, small.mpp, rel_tol=0.1)
    is_halved = abs(large.width / 2 ** round(math.log2(down)) - small.width) <= 1
    has_same_shape = abs(large.height / down - small.height) < 2
    return down > 1.9 and has_same_shape and (is_halved or not is_same_scale)


def side_by_side(regions: Sequence[Reader]) -> Reader:
    """The regions in rows. The first keeps its own coordinates, which annotations may refer to."""
    if len(regions) == 1:
        return regions[0]
    sizes = [_size_in(regions[0], region) for region in regions]
    row_px = max(sizes[0][0], math.isqrt(2 * sum(width * height for width, height in sizes)))
    boxes, x, y = list[Box](), 0, 0
    for width, height in sizes:
        if x + width > row_px and boxes:
            x, y = 0, _after(max(box.bottom for box in boxes))
        boxes.append(Box(x, y, width, height))
        x = _after(x + width)
    return Mosaic(regions, boxes)


def _size_in(first: Reader, region: Reader) -> tuple[int, int]:
    """A region's size in pixels of the `first`."""
    ours, theirs, base = first.header.mpp_xy, region.header.mpp_xy, region.header.levels[0]
    zoom = theirs[0] / ours[0] if ours and theirs else 1
    zoom = 1 if abs(zoom - 1) < 0.01 else zoom
    return round(base.width * zoom), round(base.height * zoom)


def _after(edge_px: int) -> int:
    """Where the next region starts. The gap keeps a tile from spanning two."""
    return (-(-edge_px // _ALIGNMENT_PX) + 1) * _ALIGNMENT_PX


class Mosaic:
    """Regions on a white ground, each stretched over its box. The first sets the scale."""

    def __init__(
        self, regions: Sequence[Reader], boxes: Sequence[Box], frame: Box | None = None
    ) -> None:
        self._regions, self._boxes = regions, boxes
        self._pyramids = list(map(Pyramid, regions))
        x, y = min(box.x for box in boxes), min(box.y for box in boxes)
        right, bottom = max(box.right for box in boxes), max(box.bottom for box in boxes)
        width, height = (frame.width, frame.height) if frame else (right, bottom)
        count = max(2, (max(width, height) // _SMALLEST_LEVEL_PX).bit_length())
        downs = [2**number for number in range(count)]
        levels = (
            Level(-(-width // down), -(-height // down), down, down, down <= 2) for down in downs
        )
        first, bounds = regions[0].header, Box(x, y, right - x, bottom - y)
        self.header = SlideHeader(
            first.reader, tuple(levels), first.mpp_xy, bounds, best_read=first.best_read
        )

    def read(self, level: int, box: Box) -> Pixels:
        pixels, down = np.full((box.height, box.width, 3), BACKGROUND, np.uint8), 2**level
        for region, pyramid, place in zip(self._regions, self._pyramids, self._boxes, strict=True):
            x, y = -(-place.x // down), -(-place.y // down)
            covered = Box(x, y, place.right // down - x, place.bottom // down - y)
            if part := covered.overlap(box):
                zoom = region.header.levels[0].width / place.width
                edges = part.x * down - place.x, part.y * down - place.y
                window = Window(
                    *(zoom * px for px in (*edges, part.width * down, part.height * down))
                )
                pixels[part.within(box)] = pyramid.read(window, part.width, part.height)
        return pixels

    def icc_profile(self) -> bytes | None:
        return self._regions[0].icc_profile()

    def close(self) -> None:
        for region in self._regions:
            region.close()
