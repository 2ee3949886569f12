"""A small picture of a whole slide, for detecting tissue and for judging the slide's quality."""

from dataclasses import dataclass

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from pathembed.slides.geometry import Box
from pathembed.slides.images import encode_jpeg
from pathembed.slides.resampling import resize
from pathembed.slides.slide import Slide
from pathembed.slides.tiling import TilePlan
from pathembed.slides.tissue import Detection
from pathembed.support.arrays import Pixels

_FINEST_MPP = 5.6  # Gives 8 µm/px for scans at 0.25 and 0.5 alike.
_MOST_PIXELS = 6_000_000
_PICTURE_SIDE_PX = 1024
_OUTLINE = (0, 150, 60)
_THUMBNAIL_PX = 512
_MOST_ENLARGEMENT = 3
_MARGIN = 0.08
_STAIN_SAMPLES = 20_000


@dataclass(frozen=True, eq=False)
class Overview:
    """The scanned area from level-0 corner `x_px`, `y_px`, reduced by `downsample`."""

    pixels: Pixels
    x_px: int
    y_px: int
    downsample: int
    mpp: float

    def outline(self, mask: NDArray[np.uint8]) -> shapely.Geometry:
        """A mask over these pixels as polygons with holes, in level-0 pixels."""
        # Contours run through samples, so trace the pixels' corners to keep the whole area.
        corners = cv2.dilate(np.pad(mask, ((0, 1), (0, 1))), np.ones((2, 2), np.uint8))
        contours, tree = cv2.findContours(corners, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
        rings: dict[int, list[NDArray[np.int64]]] = {}
        for index, contour in enumerate(contours):
            ring = contour[:, 0].astype(np.int64) * self.downsample + (self.x_px, self.y_px)
            parent = int(tree[0, index, 3])
            if parent < 0:
                rings.setdefault(index, []).insert(0, ring)
            elif len(ring) > 2:
                rings.setdefault(parent, []).append(ring)
        polygons = [shapely.Polygon(shell, holes) for shell, *holes in rings.values()]
        valid = shapely.make_valid(polygons, method="structure", keep_collapsed=False)
        simple = shapely.simplify(valid, self.downsample * 0.75)
        return shapely.MultiPolygon([part for part in shapely.get_parts(simple) if part.area])

    def picture(self, tiles: TilePlan) -> bytes:
        """A JPEG with the tiles outlined, and the rest of the slide greyed."""
        height, width = self.pixels.shape[:2]
        zoom = min(_PICTURE_SIDE_PX / max(width, height), 4)
        small = _zoomed(self.pixels, zoom)
        scale = zoom / self.downsample
        corners = tiles.coords - (self.x_px, self.y_px)
        boxes = np.rint(np.hstack([corners, corners + tiles.size_px[:, None]]) * scale)
        taken, lines = np.zeros((2, *small.shape[:2]), np.uint8)
        for left, top, right, bottom in boxes.astype(int).tolist():
            cv2.rectangle(taken, (left, top), (right, bottom), (1,), cv2.FILLED)
            if right - left >= 12:
                cv2.rectangle(lines, (left, top), (right, bottom), (1,))
        lines |= taken - cv2.erode(taken, np.ones((3, 3), np.uint8))
        shown = np.where(taken[..., None], small, small // 4 * 3 + 24)
        shown[lines > 0] = _OUTLINE
        return encode_jpeg(shown)


def read_overview(slide: Slide) -> Overview:
    """Read the scanned area at about 8 µm/px, or coarser if that would be very large."""
    bounds, down = slide.bounds, 1
    # A power of two, so that a pyramid level or a reduced JPEG decode gives it directly.
    while slide.mpp * down < _FINEST_MPP or bounds.width * bounds.height > _MOST_PIXELS * down**2:
        down *= 2
    x, y = bounds.x // down * down, bounds.y // down * down
    width, height = max(1, (bounds.right - x) // down), max(1, (bounds.bottom - y) // down)
    pixels = slide.read_region(x, y, width * down, height * down, width, height)
    return Overview(pixels, x, y, down, slide.mpp * down)


@dataclass(frozen=True)
class Appearance:
    """`stain` is the tissue's median optical density. The `thumbnail` is a JPEG of `box`."""

    tissue_mm2: float
    ink_mm2: float
    stain: float | None
    thumbnail: bytes
    box: Box


def appearance_of(overview: Overview, found: Detection) -> Appearance:
    area_px, pixel_mm2 = cv2.countNonZero(found.tissue), (overview.mpp / 1000) ** 2
    step = max(1, int((area_px / _STAIN_SAMPLES) ** 0.5))
    stained = overview.pixels[::step, ::step][found.tissue[::step, ::step] > 0]
    densities = np.log10(found.glass / stained.clip(1)).mean(axis=1)
    shown, down = _around_tissue(found), overview.downsample
    zoom = min(_THUMBNAIL_PX / max(shown.width, shown.height), _MOST_ENLARGEMENT)
    small = _zoomed(overview.pixels[shown.y : shown.bottom, shown.x : shown.right], zoom)
    x, y = overview.x_px + shown.x * down, overview.y_px + shown.y * down
    return Appearance(
        tissue_mm2=area_px * pixel_mm2,
        ink_mm2=int(np.count_nonzero(found.ink)) * pixel_mm2,
        stain=float(np.median(densities)) if len(densities) else None,
        thumbnail=encode_jpeg(small),
        box=Box(x, y, shown.width * down, shown.height * down),
    )


def _around_tissue(found: Detection) -> Box:
    """The tissue's box with a margin, so that two scans of one slide look alike."""
    whole, tight = Box(0, 0, *found.tissue.shape[::-1]), Box(*cv2.boundingRect(found.tissue))
    margin = round(_MARGIN * max(tight.width, tight.height))
    wide = Box(
        tight.x - margin, tight.y - margin, tight.width + 2 * margin, tight.height + 2 * margin
    )
    return wide.overlap(whole) or whole


def _zoomed(pixels: Pixels, zoom: float) -> Pixels:
    height, width = pixels.shape[:2]
    return resize(pixels, max(1, round(width * zoom)), max(1, round(height * zoom)))
