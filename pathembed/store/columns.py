"""The columns of a collection: its slides' ids and metadata, and its tiles' labels and scales."""

import json
import logging
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np

from pathembed.errors import CollectionError, UsageError
from pathembed.store.cache import Arrays
from pathembed.store.recipe import MPP_AT_1X, Recipe
from pathembed.store.records import StoredSlide
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Integers, Texts
from pathembed.tables.cohort import LABEL, label_column
from pathembed.tables.reading import column_name

log = logging.getLogger(__name__)

ID_COLUMNS = ("slide_id", "case_id")
SCALE_COLUMNS = ("size_um", "magnification")
TILE_COLUMNS = (LABEL, *SCALE_COLUMNS)
"""The columns in which the tiles of one slide can differ."""
_ROWS_AT_ONCE = 1 << 20

TileKind = tuple[int, str]
"""The `size_px` and the label that some of a slide's tiles share."""
WHOLE_SLIDE: TileKind = (0, "")


def require_tiles(snapshot: Snapshot) -> None:
    if not snapshot.tiles.any():
        state = "no undamaged tiles" if snapshot.left_out else "no tiles yet"
        raise CollectionError(
            f"{snapshot.layout.folder} holds {state}. Add some with `pathembed embed`."
        )


def size_um(slide: StoredSlide, size_px: int) -> float | None:
    return round(size_px * slide.mpp, 2) if slide.mpp and size_px else None


def magnification(recipe: Recipe, slide: StoredSlide, size_px: int) -> float | None:
    """The nominal magnification at which a tile was cut: 0.5 µm/px is 20."""
    if not (slide.mpp and size_px and recipe.tiling):
        return None
    side_um = recipe.tiling.nominal_um(size_px, slide.mpp)
    return float(f"{MPP_AT_1X * recipe.tiling.tile_px / side_um:.2g}")


def cell(recipe: Recipe, slide: StoredSlide, column: str, kind: TileKind = WHOLE_SLIDE) -> str:
    """A tile's value in a column, or the empty string.

    A tile's own label wins over its slide's `label`, and metadata wins over a computed scale.
    """
    size_px, label = kind
    if column == LABEL and label:
        return label
    if column in ID_COLUMNS:
        return str(getattr(slide, column))
    if column in SCALE_COLUMNS and column not in slide.metadata:
        by_size = column == "size_um"
        scale = size_um(slide, size_px) if by_size else magnification(recipe, slide, size_px)
        return f"{scale:g}" if scale else ""
    return slide.metadata.get(column, "")


def cells_of_slides(snapshot: Snapshot, column: str) -> list[str]:
    return [cell(snapshot.recipe, slide, column) for slide in snapshot.slides]


def cells_of_tiles(snapshot: Snapshot, ids: Integers, column: str) -> Texts:
    """The `cell` of each of these tiles, whose ids are in rising order."""
    owners = snapshot.owners(ids)
    if column not in TILE_COLUMNS:
        return np.array(cells_of_slides(snapshot, column), object)[owners]

    @cache
    def of_kind(owner: int, kind: TileKind) -> str:
        return cell(snapshot.recipe, snapshot.slides[owner], column, kind)

    return np.array(list(map(of_kind, owners.tolist(), kinds_of_tiles(snapshot, ids))), object)


def kinds_of_tiles(snapshot: Snapshot, ids: Integers) -> Iterator[TileKind]:
    for _, (_, sizes, labels) in snapshot.footprints(ids):
        yield from zip(sizes.tolist(), labels, strict=True)


def tile_kinds(snapshot: Snapshot) -> list[list[TileKind]]:
    """The kinds of tile in each slide."""

    def survey() -> Arrays:
        found: list[set[TileKind]] = [set() for _ in snapshot.slides]
        for ids in snapshot.blocks(size=_ROWS_AT_ONCE):
            owners = snapshot.owners(ids).tolist()
            for owner, kind in set(zip(owners, kinds_of_tiles(snapshot, ids), strict=True)):
                found[owner].add(kind)
        return {"json": np.frombuffer(json.dumps(list(map(sorted, found))).encode(), np.uint8)}

    def read() -> list[list[TileKind]]:
        stored = json.loads(snapshot.stored("tile-kinds-2", survey)["json"].tobytes())
        return [[(size_px, label) for size_px, label in kinds] for kinds in stored]

    return snapshot.cached("tile kinds", read)


class Columns:
    """The names of a collection's columns. Its feature files are read only to look for `label`."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._known = snapshot.cached("columns", self._of_slides)

    def _of_slides(self) -> set[str]:
        slides = self._snapshot.slides
        scales = SCALE_COLUMNS if any(slide.mpp for slide in slides) else ()
        return {*ID_COLUMNS, *scales, *(name for slide in slides for name in slide.metadata)}

    def __contains__(self, column: object) -> bool:
        if column != LABEL or column in self._known:
            return column in self._known
        return any(label for kinds in tile_kinds(self._snapshot) for _, label in kinds)

    def require(self, name: str) -> str:
        """The column's normalised name. If no slide has it, the error lists those that exist."""
        if (column := column_name(name)) in self:
            return column
        known = sorted(self._known | ({LABEL} if LABEL in self else set()))
        raise UsageError(
            f"{self._snapshot.layout.folder} has no column {column!r}. Its columns are: "
            f"{', '.join(known)}. `pathembed metadata TABLE` adds more."
        )

    def label(self, named: str | None = None, otherwise: str | None = None) -> str | None:
        """The column of the diagnoses. One that is `named` must exist.

        Annotations name tissue more often than a diagnosis, so their `label` is the last resort.
        """
        if found := label_column(self._known, named) or otherwise:
            return self.require(found)
        return LABEL if LABEL in self else None


def patches_without_case(slides: Iterable[StoredSlide]) -> list[str]:
    patches = (slide for slide in slides if slide.kind == "patch")
    return [patch.slide_id for patch in patches if patch.case_id == patch.slide_id]


def warn_of_patches_without_case(slides: Iterable[StoredSlide]) -> None:
    if patches_without_case(slides):
        log.warning(
            "Some patches have no case_id, so each is its own case. If several come from one "
            "patient, the figures are too good: add case_id with `pathembed metadata TABLE`."
        )
