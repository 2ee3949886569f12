"""The boxes that users drew and named. They are kept in files, so survive a lost catalogue."""

import json
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np

from pathembed.errors import CollectionError, UsageError, refuse_newer_format
from pathembed.slides.geometry import Box
from pathembed.store.collection import Collection
from pathembed.store.layout import Layout
from pathembed.store.records import Footprints, SlideInfo
from pathembed.support.arrays import Mask
from pathembed.support.files import write_file
from pathembed.tables.cells import as_label

FORMAT_VERSION = 1
_LONGEST_LABEL = 100


@dataclass(frozen=True)
class DrawnBox:
    """A named box. `digest` identifies the scan on which it was drawn."""

    id: str
    label: str
    box: Box
    digest: str


def tiles_in(box: Box, tiles: Footprints) -> Mask:
    """The tiles whose centres lie in a box. A box smaller than a tile takes the tile under it."""
    if tiles.coords is None:
        return np.zeros(len(tiles.size_px), bool)
    reach, halves = np.array([box.width, box.height]) / 2, tiles.size_px[:, None] / 2
    apart = np.abs(tiles.coords + halves - (box.x, box.y) - reach)
    return np.asarray((apart <= np.maximum(reach, halves)).all(axis=1))


def read_boxes_of(layout: Layout, slide_id: str) -> list[DrawnBox]:
    path = layout.boxes_path(slide_id)
    try:
        stored = json.loads(path.read_bytes())
        refuse_newer_format(path, stored["format_version"], FORMAT_VERSION, CollectionError)
        return [DrawnBox(**record | {"box": Box(**record["box"])}) for record in stored["boxes"]]
    except FileNotFoundError:
        return []
    except (ValueError, KeyError, TypeError) as error:
        raise CollectionError(
            f"{path} is damaged ({error!r}). Restore it, or delete it and draw its boxes again."
        ) from error


def add_box(collection: Collection, slide: SlideInfo, box: Box, label: str) -> list[DrawnBox]:
    """Store a named box. This and the other changes return all of the slide's boxes."""
    name = as_label(label.strip())
    if not (name and name.isprintable() and len(name) <= _LONGEST_LABEL):
        raise UsageError(
            f"Name the box's tissue in up to {_LONGEST_LABEL} characters, such as tumour."
        )
    return adopt_boxes(collection, slide, [DrawnBox(uuid.uuid4().hex, name, box, slide.digest)])


def adopt_boxes(collection: Collection, slide: SlideInfo, more: list[DrawnBox]) -> list[DrawnBox]:
    """Add boxes that already have ids, such as another collection's. Repeats are skipped."""
    return _change(collection, slide, lambda boxes: list(dict.fromkeys([*boxes, *more])))


def delete_box(collection: Collection, slide: SlideInfo, box_id: str) -> list[DrawnBox]:
    return _change(collection, slide, lambda boxes: [box for box in boxes if box.id != box_id])


def _change(
    collection: Collection, slide: SlideInfo, changed: Callable[[list[DrawnBox]], list[DrawnBox]]
) -> list[DrawnBox]:
    # The catalogue's lock keeps two changes, or a change and a `remove`, from overlapping.
    with collection.catalogue(write=True) as catalogue:
        if slide.slide_id not in catalogue.case_ids():
            raise CollectionError(f"{slide.slide_id} has been removed.")
        boxes = changed(read_boxes_of(collection, slide.slide_id))
        stored = {"format_version": FORMAT_VERSION, "boxes": list(map(asdict, boxes))}
        write_file(collection.boxes_path(slide.slide_id), json.dumps(stored, indent=1))
        catalogue.raise_revision()
    return boxes
