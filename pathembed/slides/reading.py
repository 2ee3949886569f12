"""Reading a plan's tiles into batches, a block at a time."""

import numpy as np

from pathembed.slides.resampling import Window
from pathembed.slides.slide import Slide
from pathembed.slides.tiling import BAND_ROWS, TilePlan
from pathembed.support.arrays import Pixels


def split_blocks(plan: TilePlan, max_tiles: int) -> list[slice]:
    """Cut a plan into runs of at most `max_tiles`, between columns of tiles where that is near."""
    x = plan.coords[:, 0]
    blocks, start = [], 0
    while start < len(plan):
        stop = min(start + max_tiles, len(plan))
        if stop < len(plan):
            nearby = range(stop, stop - min(BAND_ROWS, max_tiles // 4), -1)
            stop = next((at for at in nearby if x[at] != x[at - 1]), stop)
        blocks.append(slice(start, stop))
        start = stop
    return blocks


def read_tiles(slide: Slide, plan: TilePlan, out: Pixels) -> None:
    """Fill `out`, shaped [N, S, S, 3], with the plan's tiles, which may come in any order."""
    if len(out) != len(plan):
        raise ValueError(f"{len(plan)} tiles do not fit a batch of {len(out)}")
    x, y = plan.coords.T
    order = np.lexsort((y, x, y // (plan.size_px * BAND_ROWS), plan.size_px))
    rows = np.column_stack([x, y, plan.size_px, plan.size_px])[order].tolist()
    slide.read_windows([Window(*row) for row in rows], [out[index] for index in order])
