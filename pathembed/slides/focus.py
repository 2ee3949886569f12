"""How sharp a tile is.

Focus is fine detail (1 µm) as a share of coarser detail (4 µm). Pale, fatty and sparsely stained
tissue has little of either, so it scores like any other. Only blur removes the fine detail alone.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from pathembed.slides.reading import read_tiles, split_blocks
from pathembed.slides.slide import Slide
from pathembed.slides.tiling import TilePlan
from pathembed.support.arrays import Mask, Pixels

Focus = NDArray[np.float32]
"""A score for each tile. It is NaN if the tile was not measured, or shows too little."""

BLURRED_SLIDE = 0.2
"""A slide with this share of blurred tiles counts as out of focus."""
_BLURRED_BELOW = 0.23
_MPP = 0.5
_LINES = 8
_FINE_PX, _COARSE_PX = 2, 8
_JPEG_ENERGY = 1
_LEAST_CONTRAST = 9
_PALEST_FLAT_TISSUE = 200
_LEAST_SIDE_PX, _WINDOW_PX = 64, 192
_TILES_AT_ONCE = 64
# The default encoder's tiles are shrunk. On real tissue, that lowers what a score has above that
# of a tile with no fine detail by a sixth.
_SHRUNK_BY, _NO_DETAIL, _DETAIL_LOST = 224 / 168, 0.14, 0.2


def focus_of(tiles: Pixels, *, stretch: float = 1) -> Focus:
    """Score tiles [N, H, W, 3] from a few lines of each, at about 0.5 µm/px after `stretch`."""
    if min(tiles.shape[1:3]) < _LEAST_SIDE_PX:
        return unmeasured(len(tiles))
    step = tiles.shape[1] // _LINES
    lines = tiles[:, step // 2 :: step, :, 1]
    if stretch != 1:
        rows = lines.reshape(-1, lines.shape[2])
        size = round(stretch * lines.shape[2]), len(rows)
        lines = np.asarray(cv2.resize(rows, size, interpolation=cv2.INTER_CUBIC))
        lines = lines.reshape(len(tiles), -1, size[0])
    # With the tiles along the last axis, every step below runs over contiguous memory.
    green = lines.transpose(2, 1, 0).astype(np.int16, order="C").reshape(lines.shape[2], -1)

    def energy(lag: int) -> Focus:
        slopes = green[lag:] - green[:-lag]
        bends = (slopes[lag:] - slopes[:-lag]).astype(np.float32)
        by_line = np.einsum("xn,xn->n", bends, bends).reshape(lines.shape[1], len(tiles))
        return np.asarray(by_line.mean(axis=0) / len(bends))

    noise = energy(1)  # A sensor's noise adds the same at every lag.
    fine, coarse = energy(_FINE_PX) - noise - _JPEG_ENERGY, energy(_COARSE_PX) - noise
    focus: Focus = np.sqrt(fine.clip(0) / coarse.clip(1))
    flat = np.flatnonzero(coarse < _LEAST_CONTRAST**2)
    focus[flat[lines[flat].mean(axis=(1, 2)) > _PALEST_FLAT_TISSUE]] = np.nan
    return focus


def focus_as_read(slide: Slide, plan: TilePlan, tiles: Pixels) -> Focus:
    """Score the `tiles` that were read for an encoder, if they are at a scale that shows blur."""
    scale = plan.size_px * slide.mpp / tiles.shape[1] / max(_MPP, slide.mpp)
    focus = unmeasured(len(plan))
    if (is_native := (scale >= 0.9) & (scale <= 1.2)).any():
        focus[is_native] = focus_of(tiles)[is_native]
    if (is_shrunk := (scale > 1.2) & (scale <= 1.5)).any():
        stretched = focus_of(tiles, stretch=_SHRUNK_BY)[is_shrunk]
        focus[is_shrunk] = stretched + _DETAIL_LOST * (stretched - _NO_DETAIL).clip(0)
    return focus


def read_focus(slide: Slide, plan: TilePlan) -> Focus:
    """Read and score the middle of each tile at 0.5 µm/px, whatever the tile's own scale."""
    side_px = round(_WINDOW_PX * max(1, _MPP / slide.mpp))
    farthest = np.array([slide.width_px, slide.height_px]) - side_px
    corners = np.minimum(plan.coords + (plan.size_px[:, None] - side_px) // 2, farthest).clip(0)
    windows, focus = TilePlan(corners, np.full(len(plan), side_px)), unmeasured(len(plan))
    buffer = np.empty((_TILES_AT_ONCE, _WINDOW_PX, _WINDOW_PX, 3), np.uint8)
    for rows in split_blocks(windows, _TILES_AT_ONCE):
        read_tiles(slide, windows[rows], pixels := buffer[: len(windows[rows])])
        focus[rows] = focus_of(pixels)
    return focus


def unmeasured(tiles: int) -> Focus:
    return np.full(tiles, np.nan, np.float32)


def is_blurred(focus: Focus) -> Mask:
    return focus < _BLURRED_BELOW


def blurred_share(focus: Focus, left_out: int = 0) -> float | None:
    """The blurred share of the tiles that were scored, plus those `left_out` as blurred."""
    judged = np.count_nonzero(~np.isnan(focus)) + left_out
    return float((np.count_nonzero(is_blurred(focus)) + left_out) / judged) if judged else None
