"""A slide's focus and appearance, kept beside its picture. They can be measured again."""

import json
from dataclasses import astuple, dataclass

import numpy as np

from pathembed.slides.focus import Focus, blurred_share
from pathembed.slides.geometry import Box
from pathembed.slides.overview import Appearance
from pathembed.store.cache import Arrays, load_arrays, save_arrays
from pathembed.store.layout import Layout
from pathembed.store.records import SlideInfo

SAMPLED_TILES = 128
_VERSION = 1


@dataclass(frozen=True, eq=False)
class Measures:
    """What was measured of one slide.

    `focus` has a value for each stored tile. If `sampled`, `qc` measured some, and the rest are
    NaN.
    """

    appearance: Appearance
    focus: Focus
    sampled: bool = False

    @property
    def is_partial(self) -> bool:
        return self.sampled and len(self.focus) > SAMPLED_TILES


def blurred_share_of(slide: SlideInfo, focus: Focus) -> float | None:
    """The share of blurred tiles, counting those that `embed` left out as blurred."""
    return blurred_share(focus, json.loads(slide.settings or "{}").get("blurred", 0))


def write_measures(layout: Layout, slide: SlideInfo, measures: Measures) -> None:
    seen = measures.appearance
    facts = [seen.tissue_mm2, seen.ink_mm2, seen.stain, astuple(seen.box), measures.sampled]
    arrays: Arrays = {
        "facts": np.array(json.dumps(facts)),
        "thumbnail": np.frombuffer(seen.thumbnail, np.uint8),
        "focus": measures.focus,
    }
    save_arrays(layout.measures_path(slide.slide_id), _subject(slide), arrays)


def read_measures(layout: Layout, slide: SlideInfo) -> Measures | None:
    """None if they are missing, damaged, or of other tiles than the slide has now."""
    if not (stored := load_arrays(layout.measures_path(slide.slide_id), _subject(slide))):
        return None
    tissue_mm2, ink_mm2, stain, box, sampled = json.loads(stored["facts"].item())
    seen = Appearance(tissue_mm2, ink_mm2, stain, stored["thumbnail"].tobytes(), Box(*box))
    return Measures(seen, stored["focus"], sampled)


def _subject(slide: SlideInfo) -> str:
    scale = slide.mpp and float(slide.mpp)
    return json.dumps([_VERSION, slide.digest, slide.settings, slide.tiles, scale])
