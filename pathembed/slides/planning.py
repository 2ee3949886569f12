"""Choosing a slide's tiles: a grid, how much of each tile is tissue, and its annotated class."""

import logging
import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from pathembed.errors import Message, ScaleError, SlideError
from pathembed.slides.annotations import Region, read_annotations
from pathembed.slides.colour import false_glass
from pathembed.slides.focus import Focus, is_blurred, read_focus
from pathembed.slides.geojson import TISSUE, tissue_geojson
from pathembed.slides.overview import Appearance, appearance_of, read_overview
from pathembed.slides.slide import Slide
from pathembed.slides.tiling import BAND_ROWS, TilePlan, Tiling
from pathembed.slides.tissue import detect, is_brightfield
from pathembed.support.arrays import Integers
from pathembed.support.files import as_path
from pathembed.support.text import brief

log = logging.getLogger(__name__)
GRID_TILES = 20_000_000
"""The most grid positions on one slide for one field of view, glass included."""
SPARSE_TISSUE = "has no tile with enough tissue"
_MOST_ENLARGEMENT = 1.5
_PROBES = (np.arange(9) + 0.5) / 9
_CHUNK_TILES = 4096
_EXCLUDING = ("ignore*", "exclusion")
_LEAST_NESTED = 0.95
_LEAST_INSIDE = 0.5


@dataclass(frozen=True)
class Grid:
    """Whole tiles from the slide's top-left corner, numbered `row * columns + column`."""

    size_px: int
    stride_px: int
    columns: int
    rows: int

    @classmethod
    def over(cls, width_px: int, height_px: int, size_px: int, stride_px: int) -> "Grid":
        columns, rows = (max(0, (px - size_px) // stride_px + 1) for px in (width_px, height_px))
        return cls(size_px, stride_px, columns, rows)

    def __len__(self) -> int:
        return self.columns * self.rows

    def coords(self, tiles: Integers) -> Integers:
        """Top-left corners [N, 2] of numbered tiles."""
        rows, columns = np.divmod(tiles, max(1, self.columns))
        corners: Integers = np.column_stack([columns, rows]) * self.stride_px
        return corners

    def in_reading_order(self, tiles: Integers) -> Integers:
        """The same tiles, column by column within bands of rows."""
        rows, columns = np.divmod(tiles, max(1, self.columns))
        ordered: Integers = tiles[np.lexsort((rows, columns, rows // BAND_ROWS))]
        return ordered

    def near(self, shape: Geometry) -> Integers:
        """The tiles that meet a shape's bounding box."""
        left, top, right, bottom = shape.bounds
        columns, rows = self._span(left, right, self.columns), self._span(top, bottom, self.rows)
        return (rows[:, None] * self.columns + columns).ravel()

    def coverage(self, shape: Geometry) -> NDArray[np.float32]:
        """The share of every tile that lies inside `shape`, judged at 9 × 9 points."""
        hits = np.zeros(len(self), np.uint8)
        for part in shapely.get_parts(shape):
            if part.is_empty:
                continue
            shapely.prepare(part)
            near = self.near(part)
            for start in range(0, len(near), _CHUNK_TILES):
                tiles = near[start : start + _CHUNK_TILES]
                hits[tiles] += self._probes_inside(part, tiles)
        return (hits / len(_PROBES) ** 2).astype(np.float32)

    def _probes_inside(self, part: Geometry, tiles: Integers) -> NDArray[np.uint8]:
        x, y = self.coords(tiles).T
        boxes = shapely.box(x, y, x + self.size_px, y + self.size_px)
        inside = shapely.contains_properly(part, boxes)
        hits = np.where(inside, len(_PROBES) ** 2, 0).astype(np.uint8)
        edge = np.flatnonzero(~inside)
        edge = edge[shapely.intersects(part, boxes[edge])]
        offsets = _PROBES * self.size_px
        probes = x[edge, None, None] + offsets, y[edge, None, None] + offsets[:, None]
        hits[edge] = shapely.contains_xy(part, *probes).sum(axis=(1, 2))
        return hits

    def _span(self, start: float, stop: float, count: int) -> Integers:
        first = math.floor((start - self.size_px) / self.stride_px) + 1
        last = math.ceil(stop / self.stride_px)
        return np.arange(min(max(first, 0), count), min(max(last, 0), count))


@dataclass(frozen=True)
class SlidePlan:
    """A slide's tiles, a JPEG that shows them, and the detected tissue as QuPath GeoJSON.

    If the tiling skips blurred tiles, `blurred` counts them and `focus` scores the others.
    """

    tiles: TilePlan
    picture: bytes
    tissue_geojson: str
    why_empty: str = ""
    appearance: Appearance | None = None
    focus: Focus | None = None
    blurred: int = 0

    def __repr__(self) -> str:
        return brief(self, tiles=len(self.tiles))


def plan_slide(
    slide: Slide, tiling: Tiling, *, annotations: Path | str | None = None, slide_id: str = ""
) -> SlidePlan:
    """Find the tissue and list its tiles, field by field, in the order that reads fastest.

    `slide_id` joins the tiling's seed, so that each slide has a random sample of its own.
    """
    grids = [_make_grid(slide, tiling, size_um) for size_um in tiling.sizes_um]
    regions = None if annotations is None else _read_regions(slide, as_path(annotations))
    overview = read_overview(slide)
    if glass := false_glass(overview.pixels):
        raise SlideError(
            f"{slide.path} has false colours: its glass reads as {glass}. Its tags name another "
            "colour space (RGB or YCbCr) than its pixels are in. Convert the original again."
        )
    if not is_brightfield(overview.pixels):
        raise SlideError(
            f"{slide.path} is not a brightfield slide: its background is black, as in "
            "fluorescence. The encoders are for stained tissue on bright glass; leave it out."
        )
    found = detect(overview.pixels, overview.mpp, tiling.tissue_rule)
    tissue = overview.outline(found.tissue)
    tiles = TilePlan.joined(
        [_choose_tiles(grid, tissue, regions, tiling, slide_id) for grid in grids]
    )
    why_empty = "" if len(tiles) else _why_empty(grids, tissue, regions)
    focus, candidates = None, len(tiles)
    if tiling.skip_blurred and candidates:
        focus = read_focus(slide, tiles)
        sharp = np.flatnonzero(~is_blurred(focus))
        tiles, focus = tiles[sharp], focus[sharp]
        why_empty = "" if len(sharp) else "is out of focus"
    return SlidePlan(
        tiles,
        overview.picture(tiles),
        tissue_geojson(tissue, slide.origin_px),
        why_empty,
        appearance_of(overview, found),
        focus,
        candidates - len(tiles),
    )


def _why_empty(grids: list[Grid], tissue: Geometry, regions: list[Region] | None) -> str:
    if not any(map(len, grids)):
        return "is smaller than one tile"
    if tissue.is_empty:
        return "has no tissue"
    if regions is not None:
        return "has tissue, but no annotated region holds half of a tile of it"
    return SPARSE_TISSUE


def _make_grid(slide: Slide, tiling: Tiling, size_um: float) -> Grid:
    wanted_mpp = size_um / tiling.tile_px
    if slide.mpp > wanted_mpp * _MOST_ENLARGEMENT:
        raise ScaleError(
            Message(
                "{} has {:.4g} µm/px, far too coarse for tiles at {:.4g} µm/px. Use a finer scan "
                "or a larger {mpp}. If the slide's scale is wrong, give the true one in the `mpp` "
                "column of a table.",
                slide.path,
                slide.mpp,
                wanted_mpp,
            )
        )
    size_px = tiling.side_px(size_um, slide.mpp)
    grid = Grid.over(slide.width_px, slide.height_px, size_px, tiling.stride_px(size_px))
    if len(grid) > GRID_TILES:
        fault = f"{slide.path} would have {len(grid):,} tile positions; the limit is {GRID_TILES:,}"
        raise SlideError(Message("{}. Use less {overlap}, or larger tiles.", fault))
    return grid


def _read_regions(slide: Slide, path: Path) -> list[Region]:
    regions = read_annotations(path, slide)
    frame = shapely.box(0, 0, slide.width_px, slide.height_px)
    outside = sum(not frame.intersects(region.shape) for region in regions)
    if not regions:
        log.warning("%s holds no region with an area, so its slide has no tiles.", path)
    elif outside == len(regions):
        raise SlideError(
            f"Every region in {path} lies outside {slide.path} ({slide.width_px} × "
            f"{slide.height_px} px). Check that the file was drawn on this slide."
        )
    elif outside:
        log.warning("%d of the regions in %s lie outside the slide.", outside, path)
    return regions


def _choose_tiles(
    grid: Grid, tissue: Geometry, regions: list[Region] | None, tiling: Tiling, slide_id: str
) -> TilePlan:
    taken = grid.coverage(tissue) >= tiling.min_tissue
    labels = None
    if regions is not None:
        labels = _label_tiles(grid, regions, taken, tiling.min_tissue)
        taken = labels.astype(bool)
    tiles = np.flatnonzero(taken)
    if tiling.sample is not None and len(tiles) > tiling.sample:
        seed = [tiling.seed, zlib.crc32(slide_id.encode(errors="replace")), grid.size_px]
        tiles = np.random.default_rng(seed).choice(tiles, tiling.sample, replace=False)
    tiles = grid.in_reading_order(tiles)
    sizes = np.full(len(tiles), grid.size_px, np.int64)
    return TilePlan(grid.coords(tiles), sizes, None if labels is None else tuple(labels[tiles]))


def _label_tiles(
    grid: Grid, regions: Sequence[Region], has_tissue: NDArray[np.bool_], min_tissue: float
) -> NDArray[np.object_]:
    """Each tile's class, or None for a tile that is not taken.

    A region takes the tiles with tissue whose centre, and at least half of whose area, it holds;
    where regions overlap, the smaller one names the tile. Class `Tissue` is a corrected mask, and
    takes its tiles whatever detection found.
    """
    classes = _classes_by_depth(regions)
    labels = np.full(len(grid), None, object)
    if masks := [classes.pop(key) for key in list(classes) if key[0] == TISSUE]:
        share = grid.coverage(shapely.union_all(masks))
        drawn = (share >= min_tissue) & (share > 0)
        labels[drawn] = TISSUE
        has_tissue = has_tissue | drawn
    smallest = np.full(len(grid), np.inf)
    for (name, _), shape in classes.items():
        eligible = has_tissue & (grid.coverage(shape) >= _LEAST_INSIDE)
        for part in shapely.get_parts(shape):
            if part.is_empty:
                continue
            # With its holes, as a thin ring is not smaller than what is drawn inside its band.
            tiles, area = grid.near(part), shapely.Polygon(part.exterior).area
            tiles = tiles[eligible[tiles] & (smallest[tiles] > area)]
            tiles = tiles[shapely.contains_xy(part, grid.coords(tiles) + grid.size_px / 2)]
            labels[tiles], smallest[tiles] = name, area
    return labels


def _classes_by_depth(regions: Sequence[Region]) -> dict[tuple[str, int], Geometry]:
    """The regions, joined by class and by how many larger ones of other classes they lie in.

    So an island stays apart from a region of its own class that lies around it all. Excluded areas
    are cut out, except from the islands that are drawn inside one within another region.
    """
    names = np.array([region.label for region in regions], object)
    names[[name.casefold() == TISSUE.casefold() for name in names]] = TISSUE
    shapes = np.array([region.shape for region in regions], object)
    is_hole = np.array([name.casefold() in _EXCLUDING for name in names], bool)
    outer, inner = _nested(shapes, names)
    depths = np.bincount(inner, minlength=len(shapes))
    is_island, around = is_hole[outer] & (depths[outer] > 0), defaultdict(list)
    for hole, island in zip(outer[is_island].tolist(), inner[is_island].tolist(), strict=True):
        around[island].append(hole)
    alike, classes = defaultdict(list), defaultdict(list)
    for at in np.flatnonzero(~is_hole).tolist():
        alike[names[at], int(depths[at]), tuple(around[at])].append(shapes[at])
    for (name, depth, spared), members in alike.items():
        holes = shapely.union_all(
            shapes[np.setdiff1d(np.flatnonzero(is_hole), np.array(spared, int))]
        )
        shape = shapely.union_all(members)
        classes[name, depth].append(shape if holes.is_empty else shape - holes)
    return {key: shapely.union_all(parts) for key, parts in classes.items()}


def _nested(shapes: NDArray[np.object_], names: NDArray[np.object_]) -> NDArray[np.int64]:
    """Two rows of positions: of regions, and of smaller ones of other classes that lie in them."""
    if not len(shapes):
        return np.empty((2, 0), np.int64)
    areas, points = shapely.area(shapes), shapely.STRtree(shapely.point_on_surface(shapes))
    pairs = points.query(shapes, "contains")
    outer, inner = pairs = pairs[
        :, (np.diff(areas[pairs], axis=0)[0] < 0) & np.not_equal(*names[pairs])
    ]
    shapely.prepare(shapes)
    inside = shapely.covers(shapes[outer], shapes[inner])
    shared = shapely.area(shapely.intersection(shapes[outer[~inside]], shapes[inner[~inside]]))
    inside[~inside] = shared >= _LEAST_NESTED * areas[inner[~inside]]
    return np.asarray(pairs[:, inside], np.int64)
