"""`qc`: which slides are bad, and why."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pathembed.errors import Message, UsageError
from pathembed.quality.batch_effects import batch_columns, batch_effect
from pathembed.quality.duplicates import find_duplicates
from pathembed.quality.measuring import focus_of_patches, measures_of
from pathembed.quality.report import (
    BLUR_COLOUR,
    FLAGS,
    Quality,
    SlideQuality,
    write_report,
)
from pathembed.slides.focus import BLURRED_SLIDE, Focus, is_blurred, unmeasured
from pathembed.stats.neighbours import nearest
from pathembed.store.collection import Collection
from pathembed.store.failures import failed_inputs
from pathembed.store.integrity import skipping_damaged
from pathembed.store.means import sampled_means
from pathembed.store.measures import Measures, blurred_share_of
from pathembed.store.outlines import write_outlines
from pathembed.store.records import StoredSlide
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Floats, Mask, Vectors, evenly
from pathembed.support.files import as_path
from pathembed.support.text import warn_about
from pathembed.tables.writing import write_csv

log = logging.getLogger(__name__)
_LEAST_INK_MM2, _LEAST_INK_SHARE = 0.02, 0.005
_OUTLIER_NEIGHBOURS, _FEWEST_CASES, _MOST_COMPARED = 3, 8, 5000
_LEAST_OUTLIER, _LEAST_OUTLIER_Z = 1.5, 3.5
_DEVIATIONS_PER_MAD = 1.4826
_DAMAGED = "Its features are damaged or missing. Embed it again."


def qc(
    collection: Path | str,
    *,
    batch: str | None = None,
    label: str | None = None,
    html: Path | str | None = None,
    csv: Path | str | None = None,
    geojson: Path | str | None = None,
    progress: bool = False,
) -> Quality:
    """Check each slide's focus, ink and stain, and find duplicates, outliers and failures.

    `batch` is a column, such as the hospital, to set against the diagnosis in `label`. `html` and
    `csv` are files for a report and a table, and `geojson` a folder for the blurred regions.
    """
    if label and not batch:
        raise UsageError(
            Message("{label} is the diagnosis that {batch} is set against. Give both.")
        )
    opened = Collection(collection)

    def work(snapshot: Snapshot) -> Quality:
        columns = batch_columns(snapshot, batch, label) if batch else None
        measures = measures_of(snapshot, read_slides=True, progress=progress)
        found = assess(snapshot, measures, focus_of_patches(snapshot, progress=progress))
        if columns:
            found.batch = batch_effect(snapshot, columns)
        if html:
            write_report(as_path(html), snapshot, measures, found)
        if geojson:
            seen = [
                (slide, measured)
                for slide, measured in zip(snapshot.slides, measures, strict=True)
                if measured
            ]
            blurred = [(slide, is_blurred(measured.focus) - 1) for slide, measured in seen]
            write_outlines(as_path(geojson), "blur", snapshot, blurred, {"Blurred": BLUR_COLOUR})
            warn_about(
                "slides had the focus of only some tiles measured, so their outlines have gaps",
                [
                    slide.slide_id
                    for slide, measured in seen
                    if measured.is_partial and is_blurred(measured.focus).any()
                ],
            )
        return found

    found = skipping_damaged(opened, work)
    warn_about(
        "pairs of duplicates lie in DIFFERENT CASES, so a patient may be mixed up or count twice",
        [str(pair) for pair in found.duplicates if not pair.same_case],
    )
    if csv:
        write_csv(as_path(csv), *found.table())
    return found


def assess(
    snapshot: Snapshot,
    measures: Sequence[Measures | None],
    patch_focus: Focus | None = None,
) -> Quality:
    """Flag the slides by what has been measured, without opening any."""
    patch_focus = unmeasured(len(measures)) if patch_focus is None else patch_focus
    duplicates, copies = find_duplicates(snapshot, measures), defaultdict(list)
    for pair in duplicates:
        copies[pair.first].append(pair.second)
        copies[pair.second].append(pair.first)
    scores, outlying = _outliers(snapshot, sampled_means(snapshot))
    rows = {}
    for at, (slide, known) in enumerate(zip(snapshot.slides, measures, strict=True)):
        focus, score = known.focus if known else patch_focus[at : at + 1], _rounded(scores[at])
        rows[slide.slide_id] = _row(
            slide, known, focus, score, outlying[at], copies[slide.slide_id]
        )
    for name, case_id, reason in _failures(snapshot):
        row = rows.get(name) or SlideQuality(slide_id=name, case_id=case_id, flags=[])
        rows[name] = replace(row, flags=list(dict.fromkeys(["failed", *row.flags])), reason=reason)
    mixed_up = {
        name for pair in duplicates if not pair.same_case for name in (pair.first, pair.second)
    }

    def badness(row: SlideQuality) -> tuple[object, ...]:
        flags = set(row.flags) - (set() if row.slide_id in mixed_up else {"duplicate"})
        worst = [flag in flags for flag in FLAGS]
        return worst, len(row.flags), round(row.blurred or 0, 1), row.outlier or 0

    return Quality(sorted(rows.values(), key=badness, reverse=True), duplicates)


def _row(
    slide: StoredSlide,
    measures: Measures | None,
    focus: Focus,
    outlier: float | None,
    outlying: bool,
    copies: list[str],
) -> SlideQuality:
    seen, blurred = measures.appearance if measures else None, blurred_share_of(slide, focus)
    raised = {
        "empty": not slide.tiles,
        "duplicate": copies,
        "blurred": (blurred or 0) >= BLURRED_SLIDE,
        "ink": seen and seen.ink_mm2 >= max(_LEAST_INK_MM2, _LEAST_INK_SHARE * seen.tissue_mm2),
        "outlier": outlying,
    }
    why_empty = json.loads(slide.settings or "{}").get("empty", "has no tiles")
    return SlideQuality(
        slide_id=slide.slide_id,
        case_id=slide.case_id,
        tiles=slide.tiles,
        flags=[flag for flag in FLAGS if raised.get(flag)],
        tissue_mm2=_rounded(seen.tissue_mm2) if seen else None,
        blurred=_rounded(blurred),
        ink_mm2=_rounded(seen.ink_mm2) if seen else None,
        stain=_rounded(seen.stain) if seen else None,
        outlier=outlier,
        duplicate_of=copies,
        reason=None if slide.tiles else f"It {why_empty}.",
    )


def _rounded(value: float | None) -> float | None:
    return None if value is None or not np.isfinite(value) else round(float(value), 3)


def _outliers(snapshot: Snapshot, means: Vectors) -> tuple[Floats, Mask]:
    """Each slide's outlier score, and whether that is high enough to flag it.

    The score is its mean distance to the nearest slides of other cases, over the cohort's median of
    that.
    """
    scores, rows = np.full(len(means), np.nan), np.flatnonzero(snapshot.tiles)
    compared = rows[evenly(len(rows), _MOST_COMPARED)]
    if len(set(snapshot.cases[compared])) < _FEWEST_CASES:
        return scores, np.zeros(len(means), bool)
    cases = snapshot.cases[rows], snapshot.cases[compared]
    distances = nearest(means[rows], means[compared], _OUTLIER_NEIGHBOURS, cases)[1].mean(axis=1)
    scores[rows] = distances / (np.median(distances) or np.inf)
    spread = _DEVIATIONS_PER_MAD * np.median(np.abs(np.log(scores[rows].clip(1e-6))))
    return scores, scores > max(_LEAST_OUTLIER, np.exp(_LEAST_OUTLIER_Z * spread))


def _failures(snapshot: Snapshot) -> Iterator[tuple[str, str | None, str]]:
    """The id, case and reason of each slide that failed, or whose features are lost or damaged."""
    with snapshot.layout.catalogue() as catalogue:
        cases, lost = catalogue.case_ids(), catalogue.lost_slide_ids()
        failed = failed_inputs(catalogue)
    yield from ((name, cases.get(name), _DAMAGED) for name in (*lost, *snapshot.left_out))
    yield from (
        (failure.slide_id, cases.get(failure.slide_id), failure.reason) for failure in failed
    )
