"""Stored slides, their tiles and their pixels. An id may hold `/`, so it goes in the query."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Query, Response

from pathembed.errors import SlideError
from pathembed.slides.images import encode_jpeg
from pathembed.store.collection import retry_if_changed
from pathembed.store.recipe import coords_in_um
from pathembed.store.records import Kind, StoredSlide
from pathembed.web.atlas import TheAtlas, TheSlide
from pathembed.web.errors import for_client
from pathembed.web.transfers import parse_box

router = APIRouter(tags=["Slides"])


class Jpeg(Response):
    media_type = "image/jpeg"


@dataclass(frozen=True)
class Slide:
    """A slide or patch. `mpp` is the µm in one unit of its coordinates.

    `version` changes when it is embedded again.
    """

    slide_id: str
    case_id: str
    kind: Kind
    tiles: int
    mpp: float | None
    width_px: int | None
    height_px: int | None
    metadata: Mapping[str, str]
    version: str


@dataclass(frozen=True)
class SlideList:
    total: int
    slides: list[Slide]


@dataclass(frozen=True)
class Tiles:
    """`coords` are top-left corners. Imported features may have none, or a `size_px` of 0."""

    coords: list[list[int]] | None
    size_px: list[int]
    labels: list[str] | None


@router.get("/slides")
def list_slides(
    atlas: TheAtlas,
    find: Annotated[str, Query(description="Words in the id, the case or the metadata.")] = "",
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int | None, Query(ge=0)] = None,
    sort: Literal["id", "quality"] = "id",
) -> SlideList:
    """Slides and patches by id, or the worst first. `total` counts all that `find` matches."""
    slides = atlas.collection.slides()
    if sort == "quality":
        ranks = {slide.slide_id: rank for rank, slide in enumerate(atlas.quality())}
        slides.sort(key=lambda slide: ranks.get(slide.slide_id, len(ranks)))
    for word in find.casefold().split():
        slides = [slide for slide in slides if word in _text_of(slide)]
    return SlideList(len(slides), [described(slide) for slide in slides[offset:][:limit]])


@router.get("/slide")
def get_slide(slide: TheSlide) -> Slide:
    """One slide or patch."""
    return described(slide)


@router.get("/tiles")
def list_tiles(atlas: TheAtlas, slide: str) -> Tiles:
    """The tiles that were taken from a slide, in their stored order."""
    coords, sizes, labels = retry_if_changed(
        lambda: atlas.collection.footprints(atlas.slide(slide))
    )
    corners = None if coords is None else coords.tolist()
    return Tiles(corners, sizes.tolist(), list(labels) if any(labels) else None)


@router.get("/tiles/picture", response_class=Jpeg)
def picture_of_tiles(atlas: TheAtlas, slide: TheSlide) -> Jpeg:
    """The slide with the tiles taken outlined, as `pathembed embed` drew it."""
    try:
        return Jpeg(atlas.collection.picture_path(slide.slide_id).read_bytes())
    except FileNotFoundError:
        raise HTTPException(404, f"{slide.slide_id} has no picture of its tiles.") from None


@router.get("/picture", response_class=Jpeg)
def picture(
    atlas: TheAtlas,
    slide: TheSlide,
    region: Annotated[str | None, Query(description="X,Y,W,H. Default: all.")] = None,
    size: Annotated[int, Query(ge=1, le=2048, description="Of the longer side.")] = 512,
) -> Jpeg:
    """A region of a slide, or the whole of a patch. Outside the slide is white."""
    try:
        return Jpeg(encode_jpeg(atlas.open_slides.read(slide, parse_box(region, "region"), size)))
    except SlideError as error:
        raise HTTPException(404, for_client(error, atlas)) from error


def described(slide: StoredSlide) -> Slide:
    facts = {each.name: getattr(slide, each.name) for each in fields(Slide)[:-1]}
    as_stored = Slide(**facts, version=slide.file.write_id)
    return replace(as_stored, mpp=1.0) if coords_in_um(slide) else as_stored


def _text_of(slide: StoredSlide) -> str:
    return "\n".join([slide.slide_id, slide.case_id, *slide.metadata.values()]).casefold()
