"""Writing GeoJSON for QuPath. A file that pathembed did not write is never replaced."""

import json
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import numpy as np
import shapely

from pathembed.errors import UsageError
from pathembed.support.file_names import file_stem
from pathembed.support.files import files_in, write_file

TISSUE = "Tissue"
UNCLASSIFIED = "Unclassified"


def annotation(
    shape: shapely.Geometry, label: str, colour: str, **more: object
) -> dict[str, object]:
    """A GeoJSON feature. `colour` is like #ff8800, and `more` are further properties."""
    classification = {"name": label, "color": list(bytes.fromhex(colour[1:]))}
    properties = {"objectType": "annotation", "classification": classification, **more}
    return {"type": "Feature", "geometry": shape.__geo_interface__, "properties": properties}


def write_annotations(
    folder: Path,
    kind: str,
    slide_ids: Collection[str],
    annotations_of: Callable[[str], Iterable[dict[str, object]]],
    *,
    clear_others: bool = False,
) -> list[Path]:
    """Write a file for each slide that has annotations, and return the paths.

    These slides' earlier files of this `kind` are replaced or deleted, and with `clear_others` so
    are those of all other slides.
    """
    start = json.dumps({"type": "FeatureCollection", "pathembed": kind})[:-1]

    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(len(start)) == start.encode()

    paths = {folder / f"{file_stem(name)}.geojson": name for name in slide_ids}
    present = set(files_in(folder, ".geojson"))
    earlier, written = set(filter(is_ours, present)), []
    if taken := sorted(paths.keys() & present - earlier):
        raise UsageError(
            f"{taken[0]} holds other annotations. Choose another folder for the {kind}."
        )
    for path, name in paths.items():
        if features := list(annotations_of(name)):
            write_file(path, f'{start}, "features": {json.dumps(features)}}}')
            written.append(path)
    for path in (earlier if clear_others else earlier & paths.keys()).difference(written):
        path.unlink()
    return written


def tissue_geojson(tissue: shapely.Geometry, origin_px: tuple[int, int]) -> str:
    """Each piece of tissue as an annotation that QuPath imports and lets users edit."""
    moved = shapely.transform(tissue, lambda points: points - np.array(origin_px))
    parts = (part for part in shapely.get_parts(moved) if not part.is_empty)
    features = [annotation(part, TISSUE, "#00963c") for part in parts]
    return json.dumps({"type": "FeatureCollection", "features": features}, separators=(",", ":"))
