"""From what a user searches with (images, slide files or vectors) to the tiles that are encoded."""

import logging
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageOps

from pathembed.errors import Message, ScaleError, SlideError, UsageError
from pathembed.remote.locations import Location, locate
from pathembed.retrieval.eyepiece import Disc, between_bars, find_disc
from pathembed.retrieval.hits import VIEW_PX, QueryView
from pathembed.slides import formats
from pathembed.slides.colour import over_white
from pathembed.slides.discovery import source_at
from pathembed.slides.failures import PATCH_SIDE_PX, decoding
from pathembed.slides.geometry import Box
from pathembed.slides.images import as_rgb, load_image
from pathembed.slides.planning import plan_slide
from pathembed.slides.reading import read_tiles
from pathembed.slides.resampling import resize
from pathembed.slides.slide import Slide, open_slide
from pathembed.slides.tiling import TilePlan, Tiling
from pathembed.store.pixels import read_box, shrunk
from pathembed.store.recipe import MPP_AT_1X
from pathembed.store.records import Footprints
from pathembed.support.arrays import Integers, Pixels, Vectors, evenly
from pathembed.support.file_names import (
    IMAGE_SUFFIXES,
    KNOWN_SUFFIXES,
    SLIDE_SUFFIXES,
    TIFF_SUFFIXES,
    strip_slide_extension,
)
from pathembed.tables.cells import number

log = logging.getLogger(__name__)


MOST_STORED_TILES = 64
# This many cover the square in an eyepiece's field at 10×.
MOST_IMAGE_TILES = 169
# A strip narrower than this share of a tile gets no row of tiles of its own.
_SLIVER = 0.15
# The field number of a common 10× eyepiece; others have 18 to 22 mm.
_EYEPIECE_FIELD_UM = 20_000

ImageSource: TypeAlias = Location | str | bytes | Image.Image | Pixels


@dataclass(frozen=True, eq=False)
class QueryImage:
    """An image file, its bytes, a PIL image, or uint8 RGB pixels.

    `crop` is in pixels of the upright image. Without it, an eyepiece photo is cropped to the
    square in its disc, and any other image loses only its black bars. `objective` (40 or "40x")
    gives the image a scale, so that it is cut into tiles as large as the collection's. A slide file
    is cut as the collection's slides were, and its `crop` is in level-0 pixels.
    """

    source: ImageSource
    crop: Box | Sequence[float] | None = None
    objective: float | str | None = None
    name: str | None = None

    @property
    def title(self) -> str:
        source = self.source
        return self.name or (
            locate(source).name if isinstance(source, Location | str) else "Query image"
        )

    @property
    def power(self) -> float | None:
        """The `objective` as a number."""
        written = "" if self.objective is None else str(self.objective).strip("xX× ")
        return number(written) if written else None

    def __post_init__(self) -> None:
        if self.power is not None and not 0 < self.power < math.inf:
            raise UsageError(
                Message(
                    "{objective} must be a number above 0, such as 40 or 40x, not {!r}.",
                    self.objective,
                )
            )


Query: TypeAlias = QueryImage | ImageSource | ArrayLike
"""An image, or a vector of the collection's encoder."""


def split_queries(
    given: Query | Iterable[Query], dim: int
) -> tuple[list[QueryImage | ImageSource], Vectors]:
    """The images and the vectors among one query or several."""
    if isinstance(given, QueryImage | Location | str | bytes | Image.Image):
        return [given], np.empty((0, dim), np.float32)
    if hasattr(given, "__array__"):
        return _split_array(np.asarray(given), dim)
    if not isinstance(given, Iterable):
        raise UsageError(
            "Search with a path, a PIL image, uint8 pixels or a vector. This query has the type "
            f"{type(given).__name__}."
        )
    items: list[Any] = list(given)
    if items and all(isinstance(item, Real) for item in items):
        return _split_array(np.array(items, np.float32), dim)
    parts = [split_queries(item, dim) for item in items]
    vectors = np.concatenate([np.empty((0, dim), np.float32), *(rows for _, rows in parts)])
    return [image for images, _ in parts for image in images], vectors


def _split_array(array: NDArray[Any], dim: int) -> tuple[list[QueryImage | ImageSource], Vectors]:
    if array.dtype.kind in "OU" and array.ndim == 1:
        return split_queries(array.tolist(), dim)
    if array.dtype.kind != "f" or array.ndim not in (1, 2):
        return list(array) if array.ndim == 4 else [array], np.empty((0, dim), np.float32)
    if array.shape[-1] != dim:
        raise UsageError(
            f"A query vector needs the {dim} values of the collection's encoder, and this one has "
            f"the shape {list(array.shape)}. An image's pixels must be uint8 RGB shaped [H, W, 3]."
        )
    vectors = np.array(array, np.float32).reshape(-1, dim)
    if not (np.isfinite(vectors).all() and vectors.any(axis=1).all()):
        raise UsageError("A query vector must not be all zeros, or hold NaN or infinity.")
    return [], vectors


def cut_image(image: QueryImage, fields_um: Sequence[float]) -> tuple[QueryView, list[Pixels]]:
    """The part of an image that is searched with, and its tiles at the image's own resolution."""
    name, pixels = image.title, _pixels_of(image.source)
    height, width = pixels.shape[:2]
    whole, disc = Box(0, 0, width, height), find_disc(pixels)
    picture = whole if disc else between_bars(pixels)
    box = picture if image.crop is None else Box.of(image.crop).overlap(whole)
    if box is None:
        raise UsageError(f"The crop is outside {name}, which is {width} × {height} px.")
    if disc and image.crop is None:
        box = disc.square(width, height)
        log.info("%s is an eyepiece photo: searching the %d px square in it.", name, box.width)
    crop = pixels[box.within(whole)]
    boxes = _tiles_at_scale(image, box, picture, disc, fields_um) if image.power else []
    tiles = [pixels[tile.within(whole)] for tile in boxes] or [crop]
    view = QueryView(name, box, shrunk(crop, VIEW_PX), tiles=tuple(boxes or [box]))
    return replace(view, photo=bool(disc), objective=image.power), tiles


def _tiles_at_scale(
    image: QueryImage, box: Box, whole: Box, disc: Disc | None, fields_um: Sequence[float]
) -> list[Box]:
    """Squares in `box` that show as much tissue as the collection's tiles, by the objective."""
    assert image.power
    if disc:
        um_at_1x = _EYEPIECE_FIELD_UM / (2 * disc.radius)
    else:
        # A patch or a screenshot has a scanner's scale. A photo that is zoomed in past the rim
        # has more pixels than that would allow, as it shows no more than the eyepiece does.
        fits_the_field = _EYEPIECE_FIELD_UM / math.hypot(whole.width, whole.height)
        um_at_1x = min(MPP_AT_1X, fits_the_field)
    shorter = min(box.width, box.height)
    wanted = (um * image.power / um_at_1x for um in fields_um)
    sides = [min(max(1, round(px)), shorter) for px in wanted if px <= shorter * (1 + _SLIVER)]
    boxes = [tile for side in sides for tile in covering(box, side, MOST_IMAGE_TILES // len(sides))]
    if not boxes:
        log.warning("%s shows less than a tile at that objective, and is used whole.", image.title)
    elif len(sides) == 1 and (share := len(boxes) * sides[0] ** 2 / box.width / box.height) < 0.7:
        log.warning(
            "At that objective, tiles cover %.0f%% of %s. A smaller crop is covered whole.",
            *(100 * share, image.title),
        )
    return boxes


def model_inputs(tiles: Sequence[Pixels], input_px: int, *, rotations: bool) -> Pixels:
    """Tiles resized whole, shaped [tile, orientation, px, px, 3]."""
    upright = np.stack([resize(np.ascontiguousarray(tile), input_px, input_px) for tile in tiles])
    if not rotations:
        return upright[:, None]
    sides = (upright, upright[:, :, ::-1])
    return np.stack([np.rot90(side, turns, (1, 2)) for side in sides for turns in range(4)], axis=1)


def covering(box: Box, side_px: int, most: int) -> list[Box]:
    """A grid of squares that covers a box, or leaves even gaps if `most` are too few for that."""
    across, down = (
        max(1, math.ceil(length / side_px - _SLIVER)) for length in (box.width, box.height)
    )
    if across * down > most:
        across = min(most, max(1, round(across * math.sqrt(most / (across * down)))))
        down = min(down, most // across)

    def starts(start: int, length: int, count: int) -> list[int]:
        shares = np.linspace(0, 1, count) if count > 1 else [0.5]
        return [round(start + share * (length - side_px)) for share in shares]

    columns, rows = starts(box.x, box.width, across), starts(box.y, box.height, down)
    return [Box(x, y, side_px, side_px) for y in rows for x in columns]


def in_region(name: str, tiles: Footprints, region: Box) -> Integers:
    """The rows of the tiles that lie half inside the region, or that hold half of it."""
    corners, sides, _ = tiles
    if corners is None or not sides.all():
        raise UsageError(f"{name} was stored without tile positions, so has no regions.")
    starts = np.maximum(corners, (region.x, region.y))
    stops = np.minimum(corners + sides[:, None], (region.right, region.bottom))
    shared = (stops - starts).clip(0).prod(axis=1)
    return np.flatnonzero(2 * shared >= np.minimum(sides**2, region.width * region.height))


def _pixels_of(source: ImageSource) -> Pixels:
    if isinstance(source, Image.Image):
        with decoding("The image"):
            return as_rgb(ImageOps.exif_transpose(source))
    if not isinstance(source, np.ndarray):
        return load_image(source if isinstance(source, bytes) else locate(source))
    if source.dtype == np.uint8 and source.shape[2:] == (4,) and source.size:
        return over_white(np.ascontiguousarray(source))  # As OpenSlide gives it.
    if source.dtype != np.uint8 or source.shape[2:] != (3,) or not source.size:
        raise UsageError(
            f"A query's pixels must be uint8 RGB shaped [H, W, 3], not {source.dtype} "
            f"{list(source.shape)}."
        )
    return source


@contextmanager
def slide_of(image: QueryImage, tiling: Tiling, slide_mpp: float | None) -> Iterator[Slide | None]:
    """The open slide, or None for an image. A large photo is an image, unless it has a scale."""
    source = image.source
    if isinstance(source, Location | str):
        with _slide_at(locate(source), tiling, slide_mpp) or nullcontext() as slide:
            yield slide
    elif isinstance(source, bytes) and formats.is_tiff(source):
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "slide.tif")).write_bytes(source)
            try:
                with _slide_at(path, tiling, slide_mpp) or nullcontext() as slide:
                    yield slide
            except SlideError as error:
                # The user knows the upload by its name, and not by the temporary file's.
                message = error.message.edited(lambda text: text.replace(str(path), image.title))
                raise type(error)(message) from error
    else:
        yield None


def _slide_at(path: Location, tiling: Tiling, slide_mpp: float | None) -> Slide | None:
    found = source_at(path, as_slide=slide_mpp is not None)
    suffix = found.path.suffix.lower()
    is_plain = suffix in IMAGE_SUFFIXES or not (
        suffix in KNOWN_SUFFIXES or path.is_dir() or formats.is_tiff(path) or formats.is_dicom(path)
    )
    if found.kind == "patch" or (is_plain and slide_mpp is None):
        return None
    try:
        slide = open_slide(found.path, fallback_mpp=slide_mpp, icc=tiling.icc)
    except ScaleError:
        if suffix in TIFF_SUFFIXES and _is_small(found.path):
            return None  # Some programs save even a patch in tiles.
        raise
    holds_a_tile = min(slide.width_px, slide.height_px) * slide.mpp >= min(tiling.sizes_um)
    if holds_a_tile or suffix in SLIDE_SUFFIXES:
        return slide
    slide.close()
    return None


def _is_small(path: Location) -> bool:
    with open_slide(path, mpp=1) as slide:
        return max(slide.width_px, slide.height_px) <= PATCH_SIDE_PX // 4


def cut_slide(
    slide: Slide, image: QueryImage, tiling: Tiling, input_px: int
) -> tuple[QueryView, list[Pixels]]:
    """An even sample of a slide file's tiles, as a search takes of a stored slide. May be empty."""
    if image.power:
        raise UsageError(f"{image.title} is a slide, and has its own scale. Give no objective.")
    box = slide.bounds if image.crop is None else Box.of(image.crop).overlap(slide.bounds)
    if box is None:
        raise SlideError(
            f"The region is outside {image.title}, of {slide.width_px} × {slide.height_px} px."
        )
    plan = plan_slide(slide, tiling, slide_id=strip_slide_extension(image.title)).tiles
    rows = np.arange(len(plan))
    if image.crop is not None and len(plan):
        rows = in_region(image.title, Footprints(plan.coords, plan.size_px, ()), box)
    rows = rows[evenly(len(rows), MOST_STORED_TILES)]
    tiles = np.empty((len(rows), input_px, input_px, 3), np.uint8)
    read_tiles(slide, TilePlan(plan.coords[rows], plan.size_px[rows]), tiles)
    places = zip(plan.coords[rows].tolist(), plan.size_px[rows].tolist(), strict=True)
    boxes = tuple(Box(x, y, side, side) for (x, y), side in places)
    return QueryView(image.title, box, read_box(slide, box, VIEW_PX), tiles=boxes), list(tiles)
