"""Tiles of one class, merged into polygons for QuPath."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from pathembed.slides.geojson import annotation, write_annotations
from pathembed.slides.tiling import Tiling, drawn_sides
from pathembed.store.recipe import coords_in_um
from pathembed.store.records import StoredSlide
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Integers
from pathembed.support.text import warn_about


def write_outlines(
    folder: Path,
    kind: str,
    snapshot: Snapshot,
    classed: Iterable[tuple[StoredSlide, NDArray[Any]]],
    colours: Mapping[str, str],
) -> None:
    """Write a GeoJSON file for each slide, with a polygon for each class.

    `classed` pairs each slide with its tiles' class numbers, which index `colours`. A tile with any
    other number is not drawn.
    """
    placeless = []
    slides = {slide.slide_id: (slide, numbers) for slide, numbers in classed if slide.tiles}

    def annotations(slide_id: str) -> Iterator[dict[str, object]]:
        slide, numbers = slides[slide_id]
        coords, sizes, _ = snapshot.reader.footprints(slide.file, slide.rows)
        if slide.kind == "patch" or coords is None or coords_in_um(slide):
            placeless.append(slide_id)
            return
        # Only the smallest tiles are drawn. Where tiles overlap, only the middle of each is.
        sizes = drawn_sides(coords, sizes)
        size = int(sizes.min())
        side = (snapshot.recipe.tiling or Tiling()).stride_px(size)
        corners = coords + (size - side) // 2 - (slide.origin_x_px, slide.origin_y_px)
        for number, (name, colour) in enumerate(colours.items()):
            if (ours := (numbers == number) & (sizes == size)).any():
                yield annotation(_merged(corners[ours], side), name, colour)

    write_annotations(folder, kind, slides, annotations)
    warn_about("slides have no known places for their tiles, so get no GeoJSON", placeless)


def _merged(corners: Integers, side: int) -> shapely.Geometry:
    # Joining each column of tiles first leaves GEOS far fewer shapes.
    x, y = corners[np.lexsort(corners.T[::-1])].T
    starts = np.flatnonzero(np.r_[True, (np.diff(x) != 0) | (np.diff(y) > side)])
    ends = np.r_[starts[1:], len(x)] - 1
    columns = shapely.box(x[starts], y[starts], x[starts] + side, y[ends] + side)
    return shapely.simplify(shapely.union_all(columns), 0)
