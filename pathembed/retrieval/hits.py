"""The parts of an answer: hits, views of the query and suggested diagnoses, with their pictures."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import cv2
import numpy as np

from pathembed.errors import SlideError
from pathembed.slides.geometry import Box
from pathembed.slides.images import encode_jpeg
from pathembed.store.columns import magnification, size_um
from pathembed.store.pixels import read_boxes
from pathembed.store.records import StoredSlide
from pathembed.store.rows import rows_of
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Pixels
from pathembed.support.text import brief
from pathembed.tables.cohort import LABEL

log = logging.getLogger(__name__)


By = Literal["tile", "slide", "case"]
VIEW_PX = 448
_TILE_PX = 256


@dataclass(frozen=True, kw_only=True)
class Hit:
    """A tile, or the tile that made a slide or case match.

    `x`, `y` and `size_px` are level-0 pixels. `metadata` holds the slide's columns, with the tile's
    own label, if any, under `label`.
    """

    rank: int
    score: float
    slide_id: str
    case_id: str
    x: int | None
    y: int | None
    size_px: int | None
    size_um: float | None
    magnification: float | None
    metadata: Mapping[str, str]
    slide: StoredSlide = field(repr=False, compare=False)

    @classmethod
    def of(cls, snapshot: Snapshot, rank: int, tile_id: int, score: float) -> Self:
        ids = np.array([tile_id])
        slide = snapshot.slides[snapshot.owners(ids)[0]]
        coords, sizes, (label,) = snapshot.reader.footprints(slide.file, rows_of(ids))
        x, y = (None, None) if coords is None else coords[0].tolist()
        size_px = int(sizes[0])
        return cls(
            rank=rank,
            score=round(score, 6),
            slide_id=slide.slide_id,
            case_id=slide.case_id,
            x=x,
            y=y,
            size_px=size_px or None,
            size_um=size_um(slide, size_px),
            magnification=magnification(snapshot.recipe, slide, size_px),
            metadata={**slide.metadata, **({LABEL: label} if label else {})},
            slide=slide,
        )

    def to_json(self) -> dict[str, Any]:
        values = {name: value for name, value in vars(self).items() if name != "slide"}
        return {**values, "path": self.slide.path}

    def __repr__(self) -> str:
        return brief(self, "rank", "score", "slide_id", "case_id", "x", "y")


@dataclass(frozen=True)
class QueryView:
    """What was searched with: the `pixels` of an image's `box`, or a `box` of a stored `slide`.

    `tiles` are the squares that were encoded, in the pixels of `box`. `photo` says that an
    eyepiece's disc was found. `doubt` says why it is like nothing in the collection, if it is.
    """

    name: str
    box: Box | None
    pixels: Pixels | None = field(default=None, repr=False)
    slide: StoredSlide | None = None
    tiles: tuple[Box, ...] = field(default=(), repr=False)
    photo: bool = False
    objective: float | None = None
    doubt: str | None = None


@dataclass(frozen=True)
class Suggestion:
    """A diagnosis with its probability. `cases` counts the cases that it was learnt from."""

    label: str
    probability: float
    cases: int


def hit_pictures(hits: Sequence[Hit]) -> dict[int, bytes | None]:
    """A JPEG of each hit, by rank. Each slide is opened once."""
    by_slide: dict[str, dict[int, Box]] = defaultdict(dict)
    for hit in hits:
        if hit.slide.kind == "patch" or (hit.x is not None and hit.size_px):
            side_px = hit.size_px or 0
            by_slide[hit.slide_id][hit.rank] = Box(hit.x or 0, hit.y or 0, side_px, side_px)
    slides = {hit.slide_id: hit.slide for hit in hits}
    pictures: dict[int, bytes | None] = {}
    for slide_id, boxes in by_slide.items():
        jpegs = _jpegs(slides[slide_id], list(boxes.values()), _TILE_PX)
        pictures.update(zip(boxes, jpegs, strict=True))
    return pictures


def query_picture(view: QueryView) -> bytes | None:
    if view.slide is None:
        return None if view.pixels is None else encode_jpeg(_with_tiles(view, view.pixels))
    whole = Box(0, 0, view.slide.width_px or 1, view.slide.height_px or 1)
    return _jpegs(view.slide, [view.box or whole], VIEW_PX)[0]


def _with_tiles(view: QueryView, pixels: Pixels) -> Pixels:
    """The query with the squares that were searched outlined, unless that was all of it."""
    if view.box is None or view.tiles == (view.box,):
        return pixels
    drawn, scale = pixels.copy(), pixels.shape[1] / view.box.width
    for tile in view.tiles:
        edges = np.array([tile.x, tile.y, tile.right, tile.bottom]) - [view.box.x, view.box.y] * 2
        left, top, right, bottom = np.rint(edges * scale).astype(int).tolist()
        cv2.rectangle(drawn, (left, top), (right - 1, bottom - 1), (0, 135, 60))
    return drawn


def _jpegs(slide: StoredSlide, boxes: Sequence[Box], longest_px: int) -> Sequence[bytes | None]:
    try:
        return [encode_jpeg(pixels) for pixels in read_boxes(slide, boxes, longest_px)]
    except SlideError as error:
        if slide.path:
            log.warning("The gallery has no picture of %s. %s", slide.slide_id, error)
        return [None] * len(boxes)
