"""Finding a slide's annotation file, and reading its regions into level-0 pixels.

The formats are QuPath's GeoJSON, and the XML of ASAP, ImageScope, HALO and NDP.view.
"""

import ast
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import numpy as np
import shapely
from defusedxml import ElementTree
from numpy.typing import ArrayLike

from pathembed.errors import Message, SlideError, UsageError
from pathembed.slides.geojson import UNCLASSIFIED
from pathembed.slides.slide import Slide
from pathembed.support.arrays import Floats
from pathembed.support.file_names import strip_slide_extension
from pathembed.support.files import explained, is_dead_link, read_unpacked
from pathembed.tables.cells import plain

ANNOTATION_BYTES = 64 * 2**20
ANNOTATION_DEPTH = 32
ANNOTATION_REGIONS = 50_000
# Mending an outline costs time and memory for each crossing, and no hand draws more than these.
_CROSSINGS, _CROSSINGS_PER_POINT = 1000, 4
_SEGMENTS_AT_ONCE = 64
_LONGEST_PYTHON_TEXT, _LONGEST_LABEL = 2**19, 1000
_FARTHEST = 1e12
_CONTROLS = re.compile(r"[\x00-\x1f\ud800-\udfff]+")
_JSON_SUFFIXES = (".geojson", ".json")
_PLAIN_SUFFIXES = (*_JSON_SUFFIXES, ".xml", ".annotations", ".ndpa")
_SUFFIXES = tuple(plain + packing for packing in ("", ".gz", ".zip") for plain in _PLAIN_SUFFIXES)
_COMPUTED = ("detection", "cell", "tile", "PathDetectionObject", "PathCellObject", "PathTileObject")
# QuPath has `name`, scripts mostly have one of the next two, and TIAToolbox has `type`.
_CLASS_PROPERTIES = ("name", "class", "label", "type")
_NO_CLASS = ("annotation", "feature", "polygon", "multipolygon", "rectangle", "nan")
_NO_AREA = ("Point", "MultiPoint", "LineString", "MultiLineString")
# HALO keeps Aperio's layout, but names the types that Aperio numbers.
_RECTANGLES, _ELLIPSES = ("1", "Rectangle"), ("2", "Ellipse")
_APERIO_HOLES = "Regions/Region[@NegativeROA='1']"
_LINES = ("3", "4", "Ruler", "Pin")


@dataclass(frozen=True)
class Region:
    """A valid area, which may have holes and several parts, and its class."""

    label: str
    shape: shapely.Geometry


def find_annotations(folder: Path, slide_id: str) -> Path | None:
    """The file named after a slide, with or without the slide's own extension.

    An id that is a path (`p1/s`) is looked up in that subfolder. Where a slide has several files,
    the first of `.geojson`, `.json`, `.xml`, `.annotations` and `.ndpa` counts.
    A packed one counts last.
    """
    if not folder.is_dir():
        raise UsageError(Message("{annotations} needs a folder, and {} is not one.", folder))
    *parents, name = slide_id.split("/")
    folder = folder.joinpath(*parents)
    if ".." in parents or not folder.is_dir():
        return None
    listing = _listing(folder, folder.stat().st_mtime_ns)
    for key in (name, strip_slide_extension(name)):
        # A folder's time is coarse, so a file added a moment ago may be missing from the listing.
        plain = (folder / f"{key}{suffix}" for suffix in _SUFFIXES)
        found = [path for path in (*plain, *listing.get(key, ())) if _is_file(path)]
        if found:
            return min(found, key=lambda path: _SUFFIXES.index(_suffix(path)))
    return None


def read_annotations(path: Path, slide: Slide) -> list[Region]:
    """The regions of a file in the slide's level-0 pixels. Points and lines are left out."""
    try:
        regions = list(islice(_parse(path, slide), ANNOTATION_REGIONS + 1))
        if len(regions) > ANNOTATION_REGIONS:
            raise ValueError(f"it has more regions than the limit of {ANNOTATION_REGIONS:,}")
    except RecursionError as error:
        cause = f"it is nested deeper than the limit of {ANNOTATION_DEPTH} levels"
        raise _unreadable(path, cause) from error
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        OSError,
        ParseError,
        TypeError,
        ValueError,
        shapely.errors.ShapelyError,
    ) as error:
        raise _unreadable(path, explained(error).rstrip(".")) from error
    return [region for region in regions if region.shape.area > 0]


@lru_cache(maxsize=64)
def _listing(folder: Path, changed_ns: int) -> dict[str, list[Path]]:
    """A folder's annotation files by slide name, listed again only when the folder changes."""
    files: dict[str, list[Path]] = {}
    for path in sorted(folder.iterdir()):
        if suffix := _suffix(path):
            files.setdefault(strip_slide_extension(path.name[: -len(suffix)]), []).append(path)
    return files


def _suffix(path: Path) -> str:
    return next((suffix for suffix in _SUFFIXES if path.name.lower().endswith(suffix)), "")


def _is_file(path: Path) -> bool:
    """A dead link counts as a file, so that reading it gives an error that says so."""
    return os.path.isfile(path) or is_dead_link(path)  # noqa: PTH113 - a long name raises nothing


def _parse(path: Path, slide: Slide) -> Iterator[Region]:
    content = read_unpacked(path, ANNOTATION_BYTES)[1]
    if _suffix(path).startswith(_JSON_SUFFIXES):  # QuPath counts from the scanned area's corner.
        return _to_level_0(
            _geojson_regions(json.loads(content), UNCLASSIFIED, 0), 1, slide.origin_px
        )
    root = _parse_xml(content)
    match root.tag:
        case "ASAP_Annotations":
            return _asap_regions(root)
        case "Annotations":
            return _aperio_regions(root)
        case "annotations":
            if slide.centre_offset_nm is None:
                raise ValueError("NDPA positions only fit the Hamamatsu file they were drawn on")
            px_per_nm = 1 / (1000 * (slide.mpp_in_file or slide.mpp))
            x_nm, y_nm = slide.centre_offset_nm
            centre = slide.width_px / 2 - x_nm * px_per_nm, slide.height_px / 2 - y_nm * px_per_nm
            return _to_level_0(_ndpa_regions(root), px_per_nm, centre)
    raise ValueError(f"<{root.tag}> starts no known annotation format")


def _to_level_0(
    regions: Iterator[Region], scale: float, origin: tuple[float, float]
) -> Iterator[Region]:
    for region in regions:
        moved = shapely.transform(region.shape, lambda points: points * scale + np.array(origin))
        yield Region(region.label, moved)


def _unreadable(path: Path, cause: str) -> SlideError:
    return SlideError(
        f"The annotations in {path} cannot be read: {cause}. Export the drawn regions again as "
        "QuPath GeoJSON, ASAP, Aperio or HALO XML, or Hamamatsu NDPA."
    )


def _geojson_regions(node: Any, label: str, depth: int) -> Iterator[Region]:
    """Read a collection, a list, a feature or a bare geometry. Detections are left out."""
    if depth > ANNOTATION_DEPTH:
        raise RecursionError
    match node:
        case list(children) | {"features": list(children)} | {"geometries": list(children)}:
            for child in children:
                yield from _geojson_regions(child, label, depth + 1)
        case {"geometry": geometry}:
            properties = node.get("properties") or {}
            if str(properties.get("isMissing")).lower() in ("true", "1"):  # A core of a TMA.
                return
            kind = properties.get("objectType") or properties.get("object_type") or node.get("id")
            if geometry is not None and kind not in _COMPUTED:
                yield from _geojson_regions(geometry, _geojson_label(properties), depth + 1)
            yield from _geojson_regions(
                _parse_property(properties.get("childObjects")) or [], label, depth + 1
            )
        case {"type": "Polygon", "coordinates": list(rings)}:
            if rings:
                yield Region(label, _polygon(rings[0], rings[1:]))
        case {"type": "MultiPolygon", "coordinates": list(parts)}:
            yield from (Region(label, _polygon(rings[0], rings[1:])) for rings in parts if rings)
        case {"type": kind} if kind in _NO_AREA:
            pass
        case _:
            raise ValueError("it holds something that is not a GeoJSON feature or geometry")


def _geojson_label(properties: dict[str, Any]) -> str:
    flat = properties.get("classification.name") or properties.get("classification_name")
    match _parse_property(properties.get("classification") or flat):
        case {"names": list(names)}:
            name = ": ".join(names)
        case {"name": value} | (str() as value):
            name = str(value or "")
        case _:
            name = ""
    others = (properties.get(key) for key in _CLASS_PROPERTIES)
    texts = (str(value) for value in others if isinstance(value, str | int | float))
    return _first_label(name, *(text for text in texts if text.lower() not in _NO_CLASS))


def _parse_property(value: Any) -> Any:
    """GeoPandas and GDAL write a nested property as text, in JSON or as Python prints it."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[{")):
        with suppress(ValueError):
            return json.loads(value)
        if len(value) > _LONGEST_PYTHON_TEXT:  # Python's parser takes 500 bytes for a character.
            raise ValueError(
                f"a property is not JSON, and is over the limit of {_LONGEST_PYTHON_TEXT:,} "
                "characters for any other text"
            )
        with suppress(ValueError, SyntaxError, MemoryError):
            return ast.literal_eval(value)
        raise ValueError(f"the property {value[:80]} is not JSON")
    return value


def _parse_xml(content: bytes) -> Element:
    """The root element. Entities are refused, and so is deep nesting, as soon as it is met."""
    depth = 0
    for event, element in ElementTree.iterparse(io.BytesIO(content), ("start", "end")):
        depth += 1 if event == "start" else -1
        if depth > ANNOTATION_DEPTH:
            raise RecursionError
        root: Element = element
    return root


def _asap_regions(root: Element) -> Iterator[Region]:
    """Read ASAP's regions, in level-0 pixels. A region's class is its group."""
    for annotation in root.iterfind("Annotations/Annotation"):
        if annotation.get("Type", "Polygon").lower() not in ("polygon", "rectangle", "spline"):
            continue
        vertices = annotation.findall("Coordinates/Coordinate")
        vertices.sort(key=lambda vertex: _number(vertex.get("Order", "0")))
        group = annotation.get("PartOfGroup")
        yield Region(_first_label(None if group == "None" else group), _polygon(_points(vertices)))


def _aperio_regions(root: Element) -> Iterator[Region]:
    """Read Aperio's or HALO's regions, in level-0 pixels. Negative ones are holes in a layer."""
    for layer in root.iterfind("Annotation"):
        holes = shapely.STRtree([*map(_aperio_shape, layer.iterfind(_APERIO_HOLES))])
        for region in layer.iterfind("Regions/Region"):
            if region.get("NegativeROA") == "1":
                continue
            shape = _aperio_shape(region)
            label = _first_label(
                region.get("Text"),
                *(attribute.get("Value") for attribute in region.iterfind("Attributes/Attribute")),
                _aperio_layer_name(layer),
            )
            # A region drawn wholly inside a hole is an island, and stays.
            cuts = [hole for hole in holes.geometries[holes.query(shape)] if not hole.covers(shape)]
            yield Region(label, shape - shapely.union_all(cuts) if cuts else shape)


def _ndpa_regions(root: Element) -> Iterator[Region]:
    """Read NDP.view's regions, in nm from the centre of the glass. The title is the class."""
    for view in root.iterfind("ndpviewstate"):
        label = _first_label(view.findtext("title"))
        for drawn in view.iterfind("annotation"):
            if drawn.get("type") == "circle":
                x, y, radius = (_number(drawn.findtext(name)) for name in ("x", "y", "radius"))
                yield Region(label, _ellipse(x, y, radius, radius))
            elif drawn.get("type") == "freehand" and drawn.findtext("closed", "1").strip() != "0":
                points = drawn.iterfind("pointlist/point")
                ring = [[_number(point.findtext(axis)) for axis in "xy"] for point in points]
                yield Region(label, _polygon(ring))


def _aperio_layer_name(layer: Element) -> str:
    names = [layer.get("Name")]
    for attribute in layer.iterfind("Attributes/Attribute"):
        # ImageScope gives every layer an empty attribute called Description.
        name = attribute.get("Name")
        names += [attribute.get("Value"), None if name == "Description" else name]
    return _first_label(*names, f"Layer {layer.get('Id', '')}")


def _aperio_shape(region: Element) -> shapely.Geometry:
    vertices = region.findall("Vertices/*")
    if unknown := {vertex.tag for vertex in vertices} - {"Vertex", "V"}:
        raise ValueError(f"its points are <{min(unknown)}>, as in no known format")
    points = _points(vertices)
    if region.get("Type") in _LINES:
        return shapely.Polygon()
    if len(points) == 2:
        (x0, y0), (x1, y1) = points
        if region.get("Type") in _ELLIPSES:
            return _ellipse((x0 + x1) / 2, (y0 + y1) / 2, (x1 - x0) / 2, (y1 - y0) / 2)
        if region.get("Type") in _RECTANGLES:
            points = [(x0, y0), (x1, y0), (x1, y1), (x0, y1)]
    return _polygon(points)


def _points(vertices: list[Element]) -> list[tuple[float, float]]:
    return [(_number(vertex.get("X")), _number(vertex.get("Y"))) for vertex in vertices]


def _number(text: str | None) -> float:
    if text is None:
        raise ValueError("a point lacks a coordinate")
    # ASAP and ImageScope write the decimal mark of the computer's language, and never group digits.
    return float(text.replace(",", "."))


def _first_label(*candidates: str | None) -> str:
    """The first name that is not blank, with plain single spaces and no control characters."""
    names = (" ".join(plain(_CONTROLS.sub(" ", name)).split()) for name in candidates if name)
    if len(label := next(filter(None, names), UNCLASSIFIED)) > _LONGEST_LABEL:
        raise ValueError(f"the name of a class is over the limit of {_LONGEST_LABEL:,} characters")
    return label


def _polygon(shell: ArrayLike, holes: Sequence[ArrayLike] = ()) -> shapely.Geometry:
    """The area inside a hand-drawn outline, which may be open or cross itself."""
    outer, *inner = rings = [_ring_points(ring) for ring in (shell, *holes)]
    _require_few_crossings([ring for ring in rings if len(ring)])
    area = _ring_area(outer)
    return area - shapely.union_all(list(map(_ring_area, inner))) if inner else area


def _ellipse(x: float, y: float, radius_x: float, radius_y: float) -> shapely.Geometry:
    """An upright ellipse around a centre."""
    angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
    return _polygon(np.column_stack([x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)]))


def _ring_points(ring: ArrayLike) -> Floats:
    points = np.asarray(ring, np.float64)
    if len(points) < 3:
        return np.empty((0, 2))
    if points.ndim != 2 or points.shape[1] < 2 or not (np.abs(points) < _FARTHEST).all():
        raise ValueError("an outline is not a list of finite x, y pairs")
    return points[:, :2]


def _require_few_crossings(rings: Sequence[Floats]) -> None:
    count = sum(map(len, rings))
    limit = _CROSSINGS + _CROSSINGS_PER_POINT * count
    if (
        count**2 <= 2 * limit
        or shapely.multilinestrings([*map(shapely.linearrings, rings)]).is_simple
    ):
        return
    ends = np.concatenate([np.stack([ring, np.roll(ring, -1, axis=0)], axis=1) for ring in rings])
    tree, met = shapely.STRtree(segments := shapely.linestrings(ends)), 0
    for start in range(0, count, _SEGMENTS_AT_ONCE):
        met += tree.query(segments[start : start + _SEGMENTS_AT_ONCE], "crosses").shape[1]
        if met > 2 * limit:  # A crossing is met from both of its segments.
            raise ValueError(
                f"an outline of {count:,} points has more crossings than the limit of {limit:,}"
            )


def _ring_area(points: Floats) -> shapely.Geometry:
    outline = shapely.Polygon(points if len(points) else None)
    mended = shapely.make_valid(outline, method="structure", keep_collapsed=False)
    # Where the pen went over a line twice, GEOS leaves parts that share an edge.
    return mended if mended.is_valid else shapely.union_all(shapely.get_parts(mended))
