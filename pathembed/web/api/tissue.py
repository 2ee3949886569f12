"""What lies over a slide: its classes of tissue, its blur, and the boxes that users drew."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Form, HTTPException, Query
from numpy.typing import NDArray

from pathembed.errors import UsageError
from pathembed.quality.report import BLUR_COLOUR
from pathembed.slides.focus import is_blurred
from pathembed.slides.geometry import Box
from pathembed.slides.tiling import drawn_sides
from pathembed.store import boxes
from pathembed.store.collection import Collection, retry_if_changed
from pathembed.store.measures import SAMPLED_TILES, blurred_share_of, read_measures
from pathembed.store.records import StoredSlide
from pathembed.support.files import is_same_digest
from pathembed.tissue.model import required_model
from pathembed.tissue.tile_classes import classes_of
from pathembed.web.atlas import IN_TURN, TheAtlas, TheSlide
from pathembed.web.transfers import parse_box

router = APIRouter(tags=["Tissue"])


@dataclass(frozen=True)
class ClassedTiles:
    """A slide's tiles. Their `classes` index `names`, `colours` and `shares`; -1 is no class."""

    coords: list[list[int]] | None
    size_px: list[int]
    classes: list[int]
    names: list[str]
    colours: list[str]
    shares: list[float]
    note: str


@dataclass(frozen=True)
class NamedBox:
    """A box that a user drew. A `stale` one is from an earlier scan, and is not trained on."""

    id: str
    label: str
    box: Box
    stale: bool


@router.get("/tissue", dependencies=IN_TURN)
def get_tissue(atlas: TheAtlas, slide: str) -> ClassedTiles:
    """The class that `pathembed tissue map` gives each of a slide's tiles."""
    model = required_model(atlas.collection.snapshot())

    def read() -> ClassedTiles:
        stored = atlas.slide(slide)
        classes = classes_of(atlas.collection, stored, model)
        shares = np.bincount(classes, minlength=len(model.classes)) / max(1, len(classes))
        return _classed(atlas.collection, stored, classes, model.colours, shares.tolist())

    return retry_if_changed(read)


@router.get("/blur")
def get_blur(atlas: TheAtlas, slide: TheSlide) -> ClassedTiles:
    """The tiles that were found to be out of focus."""
    measures = read_measures(atlas.collection, slide)
    if measures is None or (share := blurred_share_of(slide, measures.focus)) is None:
        raise HTTPException(404, "Its focus has not been measured. `pathembed qc` does that.")
    classes, note = np.where(is_blurred(measures.focus), 0, -1), ""
    if measures.is_partial:
        note = f"Only {SAMPLED_TILES} of its tiles were measured, and can be marked."
    elif atlas.tiling.skip_blurred:
        note = "Those tiles were left out, so none is marked."
    return _classed(atlas.collection, slide, classes, {"Out of focus": BLUR_COLOUR}, [share], note)


def _classed(
    collection: Collection,
    slide: StoredSlide,
    classes: NDArray[Any],
    colours: dict[str, str],
    shares: list[float],
    note: str = "",
) -> ClassedTiles:
    coords, sizes, _ = collection.footprints(slide)
    sizes = drawn_sides(coords, sizes)
    corners = None if coords is None else coords.tolist()
    return ClassedTiles(
        corners, sizes.tolist(), classes.tolist(), [*colours], [*colours.values()], shares, note
    )


@router.get("/boxes")
def list_boxes(atlas: TheAtlas, slide: TheSlide) -> list[NamedBox]:
    """The boxes on a slide, from which `pathembed tissue train` learns."""
    return _named(slide, boxes.read_boxes_of(atlas.collection, slide.slide_id))


@router.post("/boxes")
def add_box(
    atlas: TheAtlas,
    slide: TheSlide,
    region: Annotated[str, Form(description="X,Y,W,H.")],
    label: Annotated[str, Form(description="The tissue in it, such as tumour.")],
) -> list[NamedBox]:
    """Keep a box in the collection. The answer lists all of the slide's."""
    box = parse_box(region, "region")
    tiles = atlas.collection.footprints(slide)
    if slide.kind == "patch" or not (box and boxes.tiles_in(box, tiles).any()):
        raise UsageError("The box holds none of the slide's tiles, so it would teach nothing.")
    return _named(slide, boxes.add_box(atlas.collection, slide, box, label))


@router.delete("/boxes")
def delete_box(
    atlas: TheAtlas, slide: TheSlide, box: Annotated[str, Query(description="Its id.")]
) -> list[NamedBox]:
    """Delete a box. The answer lists the slide's other boxes."""
    return _named(slide, boxes.delete_box(atlas.collection, slide, box))


def _named(slide: StoredSlide, drawn: list[boxes.DrawnBox]) -> list[NamedBox]:
    return [
        NamedBox(box.id, box.label, box.box, not is_same_digest(box.digest, slide.digest))
        for box in drawn
    ]
