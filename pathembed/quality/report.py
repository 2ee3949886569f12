"""What `qc` found, and its report with a contact sheet."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import ClassVar

import cv2
import numpy as np

from pathembed.errors import SlideError
from pathembed.quality.batch_effects import BatchEffect
from pathembed.quality.duplicates import Duplicate
from pathembed.slides.focus import is_blurred
from pathembed.slides.images import encode_jpeg, load_image
from pathembed.store.measures import Measures
from pathembed.store.pixels import read_patch, shrunk
from pathembed.store.records import StoredSlide
from pathembed.store.rows import RowReader
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Pixels
from pathembed.support.reports import write_page
from pathembed.support.text import brief
from pathembed.tables.frames import ResultList, Rows

FLAGS = ("failed", "empty", "duplicate", "blurred", "ink", "outlier")
"""The worst first."""

BLUR_COLOUR = "#ffb000"
_PICTURE_PX = 256
_MOST_PICTURES, _MOST_ROWS = 1200, 5000
_SMALLEST_MARK_PX = 5


@dataclass(frozen=True, kw_only=True)
class SlideQuality:
    """One slide. What needs pixels is None for a slide whose image is not at hand.

    `blurred` is the share of its tiles that are out of focus, and `stain` its tissue's median
    optical density. `outlier` is the distance to its nearest other cases, where 1 is the cohort's
    median. `reason` says why it failed or is empty.
    """

    slide_id: str
    case_id: str | None = None
    tiles: int = 0
    flags: list[str]
    tissue_mm2: float | None = None
    blurred: float | None = None
    ink_mm2: float | None = None
    stain: float | None = None
    outlier: float | None = None
    duplicate_of: list[str] = field(default_factory=list)
    reason: str | None = None

    def as_row(self) -> Mapping[str, object]:
        """Its fields as a table's row, with the lists joined into text."""
        lists = {name: "; ".join(getattr(self, name)) for name in ("flags", "duplicate_of")}
        return asdict(self) | lists


class Quality(ResultList[SlideQuality]):
    """A list of slides, the worst first, that a notebook shows as a table."""

    _html_options: ClassVar = {"max_rows": 20, "na_rep": ""}

    def __init__(
        self,
        slides: Iterable[SlideQuality],
        duplicates: list[Duplicate],
        batch: BatchEffect | None = None,
    ) -> None:
        super().__init__(slides)
        self.duplicates = duplicates
        """The pairs of duplicates. Those of different cases come first."""
        self.batch = batch

    def counts(self) -> dict[str, int]:
        """How many slides have each flag that occurs."""
        counts = Counter(flag for slide in self for flag in slide.flags)
        return {flag: counts[flag] for flag in FLAGS if counts[flag]}

    def table(self) -> Rows:
        header = [column.name for column in fields(SlideQuality)]
        return header, [list(slide.as_row().values()) for slide in self]

    def __repr__(self) -> str:
        return brief(self, slides=len(self), **self.counts())


def write_report(
    path: Path,
    snapshot: Snapshot,
    measures: Sequence[Measures | None],
    found: Quality,
) -> None:
    known = {
        slide.slide_id: (slide, seen) for slide, seen in zip(snapshot.slides, measures, strict=True)
    }
    reader, pictures = snapshot.reader, {}
    for row in found[:_MOST_PICTURES]:
        if row.slide_id in known and (shown := _picture(reader, *known[row.slide_id])) is not None:
            pictures[row.slide_id] = encode_jpeg(shown)
    write_page(
        path,
        __package__,
        "quality.html",
        name=snapshot.layout.folder.name,
        found=found,
        sheet=found[:_MOST_PICTURES] if pictures else [],
        rows=found[:_MOST_ROWS],
        pictures=pictures,
        blur_colour=BLUR_COLOUR,
    )


def _picture(reader: RowReader, slide: StoredSlide, measures: Measures | None) -> Pixels | None:
    """A thumbnail, with the tiles that are out of focus painted over."""
    if measures is None:
        with suppress(SlideError):
            if slide.kind == "patch":
                return read_patch(slide, _PICTURE_PX)
        return None
    box = measures.appearance.box
    pixels = shrunk(load_image(measures.appearance.thumbnail), _PICTURE_PX)
    if not (blurred := is_blurred(measures.focus)).any():
        return pixels
    coords, sizes, _ = reader.footprints(slide.file, slide.rows)
    assert coords is not None
    scale, painted = pixels.shape[1] / box.width, pixels.copy()
    centres = (coords[blurred] + sizes[blurred, None] / 2 - (box.x, box.y)) * scale
    halves = (sizes[blurred, None] * scale).clip(_SMALLEST_MARK_PX if measures.sampled else 0) / 2
    colour = tuple(bytes.fromhex(BLUR_COLOUR[1:]))
    for corners in np.stack([centres - halves, centres + halves], axis=1).astype(int).tolist():
        cv2.rectangle(painted, corners[0], corners[1], colour, cv2.FILLED)
    return np.asarray(cv2.addWeighted(painted, 0.6, pixels, 0.4, 0), np.uint8)
