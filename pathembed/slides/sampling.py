"""A seeded sample of the user's own tiles, for calibrating and checking a model."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pathembed.errors import Message, SlideError
from pathembed.slides.discovery import Source
from pathembed.slides.images import load_image
from pathembed.slides.planning import plan_slide
from pathembed.slides.reading import read_tiles
from pathembed.slides.resampling import resize
from pathembed.slides.slide import open_slide
from pathembed.slides.tiling import Tiling
from pathembed.support.arrays import Pixels

log = logging.getLogger(__name__)

_MOST_SLIDES = 8


def sample_tiles(
    sources: Sequence[Source],
    tiling: Tiling,
    input_px: int,
    count: int,
    *,
    slide_mpp: float | None = None,
    seed: int = 0,
) -> Pixels:
    """Up to `count` tiles [N, input_px, input_px, 3], spread over some slides and the patches.

    Sources that cannot be read are passed over. If none gives a tile, that is a `SlideError`.
    """
    random = np.random.default_rng(seed)
    tiling = replace(tiling, sample=count, seed=seed)
    from_slides: list[Pixels] = []
    patches: list[Pixels] = []
    reason = "No tissue was found."
    for index in random.permutation(len(sources)):
        source = sources[index]
        try:
            if source.kind == "patch" and len(patches) < count:
                patches.append(resize(load_image(source.path), input_px, input_px))
            elif source.kind == "slide" and len(from_slides) < min(_MOST_SLIDES, count):
                tiles = _slide_tiles(source, tiling, input_px, slide_mpp)
                if len(tiles):
                    from_slides.append(random.permutation(tiles))
        except SlideError as error:
            reason = error.message
            log.debug("Not sampled: %s", error)
    groups = [*map(list, from_slides), patches]
    in_turn = [group[turn] for turn in range(count) for group in groups if turn < len(group)]
    if not in_turn:
        raise SlideError(Message("None of the {} inputs gave a tile. {}", len(sources), reason))
    return np.stack(in_turn[:count])


def _slide_tiles(source: Source, tiling: Tiling, input_px: int, slide_mpp: float | None) -> Pixels:
    with open_slide(source.path, mpp=source.mpp, fallback_mpp=slide_mpp, icc=tiling.icc) as slide:
        plan = plan_slide(slide, tiling, slide_id=source.id).tiles
        tiles = np.empty((len(plan), input_px, input_px, 3), np.uint8)
        read_tiles(slide, plan, tiles)
    return tiles
