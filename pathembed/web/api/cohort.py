"""The cohort as a whole: its map, and the quality of its slides."""

import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Form, HTTPException, Query, Response

from pathembed.cohort_map import Of, Points, points_of
from pathembed.quality.report import SlideQuality
from pathembed.tables.cohort import one_spelling
from pathembed.tables.writing import write_csv
from pathembed.web.api.slides import Slide, described
from pathembed.web.atlas import IN_TURN, TheAtlas
from pathembed.web.errors import for_client
from pathembed.web.transfers import download

router = APIRouter(tags=["Cohort"], dependencies=IN_TURN)


@dataclass(frozen=True)
class CohortMap:
    """The points of a map. `places` lie in the unit square, and `owners` index `slides`.

    A tile also has a footprint (x, y and side, or -1 where unknown), and values in `columns`.
    """

    version: str
    slides: list[Slide]
    places: list[list[float]]
    owners: list[int]
    footprints: list[list[int]] | None
    columns: dict[str, list[str]]


@router.get("/quality")
def list_quality(
    atlas: TheAtlas, flagged: Annotated[bool, Query(description="Only those with a flag.")] = False
) -> list[SlideQuality]:
    """The list that `pathembed qc --json` prints, from what `embed` and `qc` have measured."""
    listed = (row for row in atlas.quality() if row.flags or not flagged)
    return [replace(row, reason=row.reason and for_client(row.reason, atlas)) for row in listed]


@router.get("/map")
def get_map(atlas: TheAtlas, of: Of = "slides") -> CohortMap:
    """Slides, or a sample of tiles, laid out so that similar ones lie together."""
    points = _points(atlas, of)
    written = defaultdict(set)
    for slide in points.slides:
        for name, text in slide.metadata.items():
            written[name].add(text)
    # All spellings of a label get one colour.
    spelt = {name: one_spelling(texts) for name, texts in written.items()}
    slides = (
        replace(slide, metadata={name: spelt[name][text] for name, text in slide.metadata.items()})
        for slide in points.slides
    )
    return CohortMap(
        _version(points),
        list(map(described, slides)),
        points.places.astype(float).round(5).tolist(),
        points.owners.tolist(),
        None if points.footprints is None else points.footprints.tolist(),
        points.columns,
    )


@router.post("/map/table", response_class=Response, responses={200: {"content": {"text/csv": {}}}})
def table_of_points(
    atlas: TheAtlas,
    of: Annotated[Of, Form()],
    version: Annotated[str, Form(description="The map's.")],
    points: Annotated[str, Form(pattern=r"^[0-9]{1,6}(,[0-9]{1,6})*$", description="0,5,12")],
) -> Response:
    """Some points of the map, by their numbers, as a CSV file."""
    found, rows = _points(atlas, of), np.array(points.split(","), int)
    if version != _version(found) or rows.max() >= len(found.owners):
        raise HTTPException(409, "The collection has changed. Draw the map again.")
    return download("selection.csv", "text/csv", lambda path: write_csv(path, *found.table(rows)))


def _points(atlas: TheAtlas, of: Of) -> Points:
    return atlas.run_on_cohort(lambda snapshot: points_of(snapshot, of))


def _version(points: Points) -> str:
    facts = (
        [(slide.slide_id, slide.case_id, slide.metadata) for slide in points.slides],
        points.columns,
    )
    return hashlib.sha256(json.dumps(facts).encode() + points.places.tobytes()).hexdigest()[:16]
