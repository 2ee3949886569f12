"""`metadata`: entering a table's cases and clinical columns in the catalogue."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path

from pathembed.store.collection import Collection
from pathembed.store.failures import failed_inputs, note_failures, with_patient
from pathembed.store.groups import hospital_of_slide
from pathembed.store.records import SlideInfo
from pathembed.store.shards import leave_note
from pathembed.support.text import warn_about
from pathembed.tables.joining import AnyTable, Join, join_metadata, read_metadata, rows_naming


def store_metadata(collection: Collection, values: Iterable[tuple[str, Mapping[str, str]]]) -> None:
    with collection.catalogue(write=True) as catalogue:
        for slide_id, columns in values:
            catalogue.update_slide(slide_id, columns)


def update_metadata(collection: Path | str, table: AnyTable, *, key: str | None = None) -> Join:
    """Add or correct cases and clinical columns, from a file or a DataFrame.

    Rows are joined on `slide_id`, `path` or `case_id`, or on the column `key`. An empty cell
    clears that value.
    """
    opened = Collection(collection)
    slides, rows = opened.known_slides(), read_metadata(table, key)
    paths = {slide.slide_id: slide.path for slide in slides}
    with opened.catalogue() as catalogue:
        failed = {failure.slide_id: failure.path for failure in failed_inputs(catalogue)}
    # A slide that failed takes its patient from the table too, so that `remove` finds it.
    named = rows_naming(rows, failed, key)
    if named and len(named) == len(rows.rows) and not rows_naming(rows, paths, key):
        join = Join({}, [], list(paths))
    else:
        cases = {slide.slide_id: slide.case_id for slide in slides}
        hospitals = {slide.slide_id: hospital_of_slide(slide) for slide in slides}
        join = join_metadata(rows, paths, cases, key, hospitals)
    if not isinstance(table, Path | str):
        for slide in slides:
            # A DataFrame from `Atlas.slides()` has our own column `tiles`, which is not metadata.
            if join.values.get(slide.slide_id, {}).get("tiles") == str(slide.tiles):
                del join.values[slide.slide_id]["tiles"]
    if any(opened.handover_folder.glob("*.json")):
        # Waiting notes of shards are entered later, and would overwrite these values. A newer note
        # puts them back.
        leave_note(opened, "metadata", join.values, [])
    with opened.catalogue(write=True) as catalogue:
        for slide_id, columns in join.values.items():
            catalogue.update_slide(slide_id, columns)
        failures = (each for each in failed_inputs(catalogue) if each.slide_id in named)
        note_failures(
            catalogue, [with_patient(each, named[each.slide_id]) for each in failures], ()
        )
        catalogue.save_copy()
    warn_about(
        "slides keep the scale they were tiled at, as only `pathembed embed` applies a table's "
        "`mpp`",
        [
            slide.slide_id
            for slide in slides
            if _other_scale(slide, join.values.get(slide.slide_id, {}))
        ],
    )
    return join


def _other_scale(slide: SlideInfo, columns: Mapping[str, str]) -> bool:
    try:
        return not math.isclose(float(columns["mpp"]), slide.mpp or 0, rel_tol=0.01)
    except (KeyError, ValueError):
        return False
