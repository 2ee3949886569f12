"""The routes that take a query: search and consult, and the vector and preview of an image."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from fastapi import APIRouter, File, Request, Response, UploadFile
from pydantic import BaseModel, ConfigDict, Field, Json, field_validator

from pathembed.errors import UsageError
from pathembed.retrieval.hits import By, Suggestion
from pathembed.retrieval.queries import QueryImage, cut_image, model_inputs, slide_of
from pathembed.retrieval.results import (
    Consultation,
    Results,
    write_consultation,
    write_hits_csv,
    write_hits_geojson,
)
from pathembed.slides.geometry import Box
from pathembed.slides.images import encode_jpeg, load_image
from pathembed.store.pixels import read_box, shrunk
from pathembed.support.logs import gathered_warnings
from pathembed.support.reports import data_uri
from pathembed.tables.conditions import Condition
from pathembed.web.atlas import IN_TURN, ServedAtlas, TheAtlas
from pathembed.web.errors import for_client
from pathembed.web.transfers import checked_bytes, decoded, download, name_of, naming, parse_box

T = TypeVar("T")


router = APIRouter(tags=["Search"])
_PASSED_ON = {
    *("k", "by", "include_own_case", "across", "group"),
    *("rotations", "plain", "expand", "exact", "learn"),
}
_WARNINGS_SENT, _WARNING_LENGTH = 4, 300
_LISTS = ("crop", "objective", "where", "condition")
# This makes /docs send each item of a list as a field of its own, where it would join them with
# commas.
_ITEMS_APART = {
    "requestBody": {
        "content": {
            "multipart/form-data": {"encoding": {name: {"explode": True} for name in _LISTS}}
        }
    }
}
_FILES = {
    "html": ("consult.html", "text/html"),
    "csv": ("hits.csv", "text/csv"),
    "qupath": ("hits.zip", "application/zip"),
}
_PREVIEW_PX = 1024


class QueryForm(BaseModel):
    # A misspelt filter must not be ignored.
    model_config = ConfigDict(extra="forbid")

    images: list[UploadFile] = Field([], description="Images or slide files of one case.")
    crop: list[str] = Field(
        [],
        description="X,Y,W,H in the upright image: one for all images, or one for each. "
        "Empty: the whole image, or the square in an eyepiece's disc.",
    )
    objective: list[str] = Field(
        [], description="40 for 40×: one for all images, or one for each. Empty: unknown."
    )
    slide: str | None = Field(
        None, description="A stored slide, in place of images.", examples=[""]
    )
    region: str | None = Field(None, description="X,Y,W,H of `slide`.", examples=[""])
    include_own_case: bool = False
    k: int = Field(10, ge=1, le=1000)
    by: By = "tile"
    where: list[str] = Field([], description="Filters, such as `site=lip,palate` or `age>=40`.")
    # Without the example, /docs would fill in an object and send its keys as fields.
    condition: list[Annotated[Json[Condition], Field(examples=[""])]] = Field(
        [],
        description="`where` for any column name, as JSON: "
        '`{"column": "age", "operator": ">=", "value": "40"}`.',
    )
    across: str | None = Field(
        None, description="Find only other values of this column than `slide` has.", examples=[""]
    )
    label: str | None = Field(None, description="The column of the diagnoses.", examples=[""])
    group: str | None = Field(
        None, description="The column of the hospital, or `none`.", examples=[""]
    )
    rotations: bool = False
    plain: bool = False
    expand: bool = False
    exact: bool = False

    @field_validator("images", "where", "condition", mode="before")
    @classmethod
    def _without_blanks(cls, values: list[object]) -> list[object]:
        """Forms, /docs among them, send the fields that were left empty."""
        return [value for value in values if value != ""]

    def settings(self, atlas: ServedAtlas, request: Request) -> dict[str, Any]:
        """The arguments of a search."""
        if request.query_params:
            raise UsageError(f"Send {', '.join(request.query_params)} in the form, not in the URL.")
        if bool(self.images) == (self.slide is not None):
            raise UsageError("Send either `images` or a stored `slide`.")
        return {
            "images": _queries(self, atlas),
            "slide": None if self.slide is None else atlas.slide(self.slide).slide_id,
            "region": parse_box(self.region, "region"),
            "where": [*self.where, *self.condition],
            "label": self.label or atlas.label,
            **self.model_dump(include=_PASSED_ON),
        }


class SearchForm(QueryForm):
    learn: str | None = Field(
        None, description="Rank in a space fitted to this column's diagnoses.", examples=[""]
    )


class ConsultForm(QueryForm):
    by: By = "case"
    learn: bool | None = Field(
        None, description="Rank by the diagnoses too. Empty: if that helps on held-out cases."
    )
    format: Literal["json", "html", "csv", "qupath"] = Field(
        "json", description="Or a file: the report, the hits' table, or a ZIP of their GeoJSON."
    )


class Hit(BaseModel):
    """A tile, or a slide's or case's best. It has a `caveat` if a better hit may be missing."""

    model_config = ConfigDict(extra="allow")

    rank: int
    score: float
    slide_id: str
    case_id: str
    x: int | None
    y: int | None
    size_px: int | None
    size_um: float | None
    magnification: float | None
    metadata: dict[str, str]
    path: str | None


@router.post("/search", dependencies=IN_TURN, response_model=list[Hit], openapi_extra=_ITEMS_APART)
def search(
    atlas: TheAtlas, form: Annotated[SearchForm, File()], request: Request, response: Response
) -> list[dict[str, Any]]:
    """The list that `pathembed search --json` prints, for `images` or for a stored `slide`.

    Any warnings come as a JSON list in the header `Pathembed-Warnings`.
    """
    with gathered_warnings() as warnings:
        results = atlas.search(**form.settings(atlas, request))
    if warnings:
        sent = [
            for_client(warning, atlas)[:_WARNING_LENGTH] for warning in warnings[:_WARNINGS_SENT]
        ]
        response.headers["Pathembed-Warnings"] = json.dumps(sent)
    return _for_client(results, atlas)


def _for_client(results: Results, atlas: ServedAtlas) -> list[dict[str, Any]]:
    return replace(results, caveat=results.caveat and for_client(results.caveat, atlas)).to_json()


def _queries(form: QueryForm, atlas: ServedAtlas) -> list[QueryImage]:
    crops = [parse_box(text, "crop") for text in form.crop]
    objectives, count = [text or None for text in form.objective], len(form.images)
    settings = _for_each(crops, count, "crop"), _for_each(objectives, count, "objective")
    contents = checked_bytes(form.images, atlas.tiling)
    return list(map(QueryImage, contents, *settings, map(name_of, form.images)))


def _for_each(values: Sequence[T | None], images: int, field: str) -> Sequence[T | None]:
    if all(value is None for value in values):
        return [None] * images
    if not images or len(values) not in (1, images):
        raise UsageError(f"Give one {field} for all `images`, or one for each.")
    return list(values) * (images // len(values))


@dataclass(frozen=True)
class Searched:
    """The `tiles` that were encoded of one image, and the `doubt` about it, if any."""

    name: str
    tiles: tuple[Box, ...]
    doubt: str | None


class Answer(BaseModel):
    familiar: bool
    label: str | None
    suggestions: list[Suggestion]
    premise: str | None
    notes: list[str]
    learned: bool
    ranking: str | None
    hits: list[Hit]
    queries: list[Searched]
    warnings: list[str]


@router.post("/consult", dependencies=IN_TURN, response_model=Answer, openapi_extra=_ITEMS_APART)
def consult(atlas: TheAtlas, form: Annotated[ConsultForm, File()], request: Request) -> Any:
    """What `pathembed consult --json` prints, with what was searched."""
    found = atlas.consult(**form.settings(atlas, request))
    notes, warnings = (
        [for_client(text, atlas) for text in texts] for texts in (found.notes, found.warnings)
    )
    caveat = found.hits.caveat and for_client(found.hits.caveat, atlas)
    found = replace(found, notes=notes, warnings=warnings, hits=replace(found.hits, caveat=caveat))
    if form.format != "json":
        return _download(found, *_FILES[form.format])
    queries = [Searched(view.name, view.tiles, view.doubt) for view in found.hits.queries]
    return {**found.to_json(), "queries": queries}


def _download(found: Consultation, name: str, media_type: str) -> Response:
    def write(path: Path) -> None:
        if path.suffix == ".html":
            write_consultation(found, path)
        elif path.suffix == ".csv":
            write_hits_csv(found.hits, path)
        elif write_hits_geojson(found.hits, shapes := path.with_suffix("")):
            shutil.make_archive(str(shapes), "zip", shapes)
        else:
            raise UsageError("No hit is a place on a slide, so there is nothing for QuPath.")

    return download(name, media_type, write)


@dataclass(frozen=True)
class Embeddings:
    encoder: str
    fingerprint: str
    dim: int
    embeddings: list[list[float]]


@dataclass(frozen=True)
class Preview:
    """The upright image's size, the `crop` that a search takes, and a JPEG as a data URI."""

    width: int
    height: int
    crop: Box
    eyepiece: bool
    picture: str
    slide: bool


@router.post("/embed", dependencies=IN_TURN)
def embed(atlas: TheAtlas, images: list[UploadFile]) -> Embeddings:
    """A vector for each whole image, as `pathembed embed` stores for a patch: not normalised."""
    encoder = atlas.encoder()
    model = encoder.description
    tiles = [
        model_inputs([pixels], model.input_px, rotations=False)[0] for pixels in decoded(images)
    ]
    vectors = encoder.encode(np.concatenate(tiles))
    return Embeddings(model.name, model.fingerprint, model.dim, vectors.tolist())


@router.post("/preview", dependencies=IN_TURN)
def preview(atlas: TheAtlas, image: UploadFile) -> Preview:
    """What a search would see of an image or slide. Browsers cannot show HEIC or TIFF."""
    (content,) = checked_bytes([image], atlas.tiling)
    with slide_of(QueryImage(content, name=name_of(image)), atlas.tiling, None) as slide:
        if slide:
            picture = data_uri(encode_jpeg(read_box(slide, slide.bounds, _PREVIEW_PX)))
            return Preview(slide.width_px, slide.height_px, slide.bounds, False, picture, True)
    with naming(image):
        pixels = load_image(content)
    height, width = pixels.shape[:2]
    view = cut_image(QueryImage(pixels), ())[0]
    crop = view.box or Box(0, 0, width, height)
    picture = data_uri(encode_jpeg(shrunk(pixels, _PREVIEW_PX)))
    return Preview(width, height, crop, view.photo, picture, False)
