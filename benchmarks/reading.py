"""Reading alone, on one core: pathembed against OpenSlide tile by tile with area averaging.

python benchmarks/reading.py SLIDE [--mpp 0.5] [--slide-mpp 0.2527] [--scale-tolerance 0]
"""

import argparse
import time
from pathlib import Path

import cv2
import numpy as np
import openslide

from pathembed.slides.planning import plan_slide
from pathembed.slides.reading import read_tiles, split_blocks
from pathembed.slides.slide import open_slide
from pathembed.slides.tiling import SCALE_TOLERANCE, Tiling

BLOCK_TILES = 96


def read_one_by_one(slide, plan, out):
    for tile, corner, size in zip(out, plan.coords.tolist(), plan.size_px.tolist(), strict=True):
        region = np.asarray(slide.read_region(corner, 0, (size, size)).convert("RGB"))
        tile[:] = cv2.resize(region, tile.shape[:2], interpolation=cv2.INTER_AREA)


def seconds(read, *arguments):
    start = time.perf_counter()
    read(*arguments)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("slide", type=Path)
    parser.add_argument("--mpp", type=float, default=0.5, help="scale of the tiles")
    parser.add_argument("--slide-mpp", type=float, help="read the slide as if it had this scale")
    parser.add_argument("--scale-tolerance", type=float, default=SCALE_TOLERANCE)
    parser.add_argument("--tiles", type=int, default=1536, help="taken from the slide's middle")
    parser.add_argument("--input-size", type=int, default=168, help="the encoder's, in px")
    options = parser.parse_args()
    side = options.input_size
    cv2.setNumThreads(1)

    with (
        open_slide(options.slide, mpp=options.slide_mpp) as slide,
        openslide.OpenSlide(options.slide) as reference,
    ):
        plan = plan_slide(slide, Tiling(options.mpp, scale_tolerance=options.scale_tolerance)).tiles
        first = max(0, (len(plan) - options.tiles) // 2)
        plan = plan[first : first + options.tiles]
        ours, theirs = np.ones((2, BLOCK_TILES, side, side, 3), np.uint8)
        our_seconds = their_seconds = difference = 0
        # Taking turns block by block gives both readers the same share of a busy machine.
        for rows in split_blocks(plan, BLOCK_TILES):
            block = plan[rows]
            count = len(block)
            their_seconds += seconds(read_one_by_one, reference, block, theirs[:count])
            our_seconds += seconds(read_tiles, slide, block, ours[:count])
            difference += cv2.absdiff(ours[:count].ravel(), theirs[:count].ravel()).mean() * count

    print(f"{len(plan)} tiles of {plan.size_px[0]} px at {slide.mpp:g} µm/px, read to {side} px")
    print(f"OpenSlide, tile by tile: {len(plan) / their_seconds:.0f} tiles/s")
    print(f"pathembed ({slide.reader}): {len(plan) / our_seconds:.0f} tiles/s")
    print(f"Ratio: {their_seconds / our_seconds:.1f}")
    print(f"Mean pixel difference: {difference / len(plan):.2f} grey levels")


if __name__ == "__main__":
    main()
