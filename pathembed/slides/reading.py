"""Reading a plan's tiles into batches, a block at a time."""

import numpy as np

from pathembed.remote.staging import Wanted
from pathembed.slides.resampling import Window
from pathembed.slides.slide import Slide
from pathembed.slides.tiling import BAND_ROWS, TilePlan
from pathembed.support.arrays import Integers, Pixels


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
    order, windows = _in_reading_order(plan)
    slide.read_windows(windows, [out[index] for index in order])


def wanted_for(slide: Slide, plan: TilePlan, side_px: int) -> Wanted:
    """What `read_tiles` will need of a remote slide."""
    return slide.wanted(_in_reading_order(plan)[1], side_px)


def _in_reading_order(plan: TilePlan) -> tuple[Integers, list[Window]]:
    x, y = plan.coords.T
    order = np.lexsort((y, x, y // (plan.size_px * BAND_ROWS), plan.size_px))
    rows = np.column_stack([x, y, plan.size_px, plan.size_px])[order].tolist()
    return order, [Window(*row) for row in rows]
