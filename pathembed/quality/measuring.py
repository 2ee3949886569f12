"""Measuring focus and appearance afterwards, where `embed` left none."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np

from pathembed.errors import CollectionError, SlideError
from pathembed.slides.focus import Focus, focus_of, read_focus, unmeasured
from pathembed.slides.overview import appearance_of, read_overview
from pathembed.slides.tiling import TilePlan, Tiling
from pathembed.slides.tissue import detect
from pathembed.store.cache import Arrays
from pathembed.store.measures import SAMPLED_TILES, Measures, read_measures, write_measures
from pathembed.store.pixels import open_stored, read_patch
from pathembed.store.recipe import coords_in_um
from pathembed.store.records import StoredSlide
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import evenly
from pathembed.support.processes import usable_cores
from pathembed.support.progress import progress_bar
from pathembed.support.text import some_names

log = logging.getLogger(__name__)
_LONGEST_PATCH_PX = 1024
_MOST_THREADS = 8


def measures_of(
    snapshot: Snapshot, *, read_slides: bool, progress: bool = False
) -> list[Measures | None]:
    """Each slide's measures. With `read_slides`, missing ones are taken on a sample, and stored."""
    slides = snapshot.slides
    found = [
        None if slide.kind == "patch" else read_measures(snapshot.layout, slide) for slide in slides
    ]
    wanted = [
        at for at, slide in enumerate(slides) if read_slides and _needs_measuring(slide, found[at])
    ]
    reasons = {}

    def measure(at: int) -> None:
        try:
            found[at] = _measure_slide(snapshot, slides[at], found[at])
        except SlideError as error:
            reasons[slides[at].slide_id] = str(error)

    with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as threads:
        bar = partial(progress_bar, desc="Measuring", unit="slide", total=len(wanted))
        list(bar(threads.map(measure, wanted), shown=progress and bool(wanted)))
    if len(wanted) > len(reasons):
        with suppress(CollectionError, OSError), snapshot.layout.catalogue(write=True) as catalogue:
            catalogue.raise_revision()
    _warn_of_unread(reasons)
    return found


def _needs_measuring(slide: StoredSlide, measures: Measures | None) -> bool:
    if slide.kind == "patch" or not slide.path or not slide.mpp or coords_in_um(slide):
        return False
    if measures is None:
        return True
    return bool(slide.tiles and not measures.sampled and np.isnan(measures.focus).all())


def _measure_slide(snapshot: Snapshot, stored: StoredSlide, known: Measures | None) -> Measures:
    coords, sizes, _ = snapshot.reader.footprints(stored.file, stored.rows)
    focus, rows = unmeasured(stored.tiles), evenly(stored.tiles, SAMPLED_TILES)
    with open_stored(stored) as slide:
        if known:
            appearance = known.appearance
        else:
            overview, rule = read_overview(slide), (snapshot.recipe.tiling or Tiling()).tissue_rule
            appearance = appearance_of(overview, detect(overview.pixels, overview.mpp, rule))
        if coords is not None:
            focus[rows] = read_focus(slide, TilePlan(coords[rows], sizes[rows]))
    measures = Measures(appearance, focus, sampled=True)
    layout = snapshot.layout
    snapshot.keep(
        layout.measures_path(stored.slide_id), partial(write_measures, layout, stored, measures)
    )
    return measures


def focus_of_patches(snapshot: Snapshot, *, progress: bool = False) -> Focus:
    """The focus of each slide that is a patch. It has no scale, so is measured at its own."""
    patches = [
        at for at, slide in enumerate(snapshot.slides) if slide.kind == "patch" and slide.path
    ]
    focus, reasons = unmeasured(len(snapshot.slides)), {}

    def compute() -> Arrays:
        for at in progress_bar(patches, desc="Measuring", unit="patch", shown=progress):
            try:
                pixels = read_patch(snapshot.slides[at], _LONGEST_PATCH_PX)
                (focus[at],) = focus_of(pixels[None])
            except SlideError as error:
                reasons[snapshot.slides[at].slide_id] = str(error)
        if reasons:
            raise SlideError  # Nothing is cached, so they are measured once they can be read.
        return {"focus": focus}

    with suppress(SlideError):
        if patches:
            focus = snapshot.stored("patch-focus-1", compute)["focus"]
    _warn_of_unread(reasons)
    return focus


def _warn_of_unread(reasons: dict[str, str]) -> None:
    if reasons:
        log.warning(
            "%d slides cannot be read, so their focus and ink are unknown: %s. %s",
            len(reasons),
            some_names(sorted(reasons)),
            reasons[min(reasons)],
        )
