"""How slides are cut into tiles, and the list of tiles that results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from pathembed.errors import Message, Option, UsageError
from pathembed.slides.failures import PATCH_SIDE_PX
from pathembed.support.arrays import Integers

BAND_ROWS = 8
"""Tiles are listed column by column in bands this high, so any run of them is compact."""
SCALE_TOLERANCE = 0.03
"""The default for a new collection. It covers 40× scanners from 0.2425 to 0.2575 µm/px."""
TISSUE_RULE = 2
"""The way of finding tissue that a new collection gets."""
_WIDEST_TOLERANCE = 0.15
_USUAL_TILE_PX = 256


@dataclass(frozen=True)
class Tiling:
    """A grid in physical units.

    A tile shows `tile_px * mpp` µm, or each of `field_um` if that is given. Neighbours share
    `overlap_px / tile_px` of their side. `sample` keeps that many seeded random tiles for each
    slide and field. A tile's side may differ by the share `scale_tolerance` where that makes each
    of its pixels exactly 1, 2, 4... of the slide's, which need no resampling. `skip_blurred`
    leaves out the tiles that are out of focus. `tissue_rule` is the version of tissue detection.
    """

    mpp: float = 0.5
    tile_px: int = 224
    overlap_px: int = 0
    min_tissue: float = 0.25
    field_um: tuple[float, ...] = ()
    sample: int | None = None
    seed: int = 0
    icc: bool = False
    # Training runs store the `repr` to resume by, so newer fields must stay out of it.
    scale_tolerance: float = field(default=0.0, repr=False)
    skip_blurred: bool = field(default=False, repr=False)
    # Tiles that two rules found give vectors of one kind, so it is no reason to keep them apart.
    tissue_rule: int = field(default=TISSUE_RULE, repr=False, compare=False)

    def __post_init__(self) -> None:
        # A recipe that comes back from JSON holds a list, and must still compare equal.
        fields_um = [self.field_um] if isinstance(self.field_um, int | float) else self.field_um
        object.__setattr__(self, "field_um", tuple(dict.fromkeys(fields_um)))
        tile_px, overlap, tolerance = self.tile_px, self.overlap_px, self.scale_tolerance
        _require(0 < self.mpp < math.inf, "mpp", self.mpp, "a number above 0")
        _require(1 <= tile_px <= PATCH_SIDE_PX, "tile_size", tile_px, f"1 to {PATCH_SIDE_PX} px")
        overlaps = f"0 to {tile_px - 1} px, less than the tile size"
        _require(0 <= overlap < tile_px, "overlap", overlap, overlaps)
        _require(0 <= self.min_tissue <= 1, "min_tissue", self.min_tissue, "a share from 0 to 1")
        for field_um in self.field_um:
            _require(0 < field_um < math.inf, "field_um", field_um, "a number above 0")
        _require(self.sample is None or self.sample >= 1, "sample", self.sample, "1 or more")
        _require(self.seed >= 0, "seed", self.seed, "0 or more")
        tolerances = f"a share from 0 to {_WIDEST_TOLERANCE}, such as {SCALE_TOLERANCE} for 3%"
        _require(0 <= tolerance <= _WIDEST_TOLERANCE, "scale_tolerance", tolerance, tolerances)

    @property
    def sizes_um(self) -> tuple[float, ...]:
        """The side of each field of view."""
        return self.field_um or (self.tile_px * self.mpp,)

    def side_px(self, size_um: float, slide_mpp: float) -> int:
        """The side of a field of view in a slide's level-0 pixels."""
        exact = size_um / slide_mpp
        whole: int = self.tile_px * 2 ** max(0, round(math.log2(exact / self.tile_px)))
        near = round(abs(whole / exact - 1), 9) <= self.scale_tolerance
        return whole if near else max(1, round(exact))

    def stride_px(self, size_px: int) -> int:
        """The step between neighbouring tiles of this side."""
        return max(1, round(size_px * (1 - self.overlap_px / self.tile_px)))

    def nominal_um(self, size_px: float, slide_mpp: float) -> float:
        """The field of view that a stored tile stands for."""
        fields = (
            size_um for size_um in self.sizes_um if self.side_px(size_um, slide_mpp) == size_px
        )
        return next(fields, size_px * slide_mpp)


def _require(is_valid: bool, option: str, value: object, allowed: str) -> None:
    if not is_valid:
        raise UsageError(Message("{} must be {}, not {}.", Option(option), allowed, value))


@dataclass(frozen=True, eq=False)
class TilePlan:
    """Square tiles in level-0 pixels: top-left `coords` [N, 2] as x, y, and `size_px` [N]."""

    coords: Integers
    size_px: Integers
    labels: tuple[str, ...] | None = None

    @classmethod
    def joined(cls, parts: "Sequence[TilePlan]") -> "TilePlan":
        labelled = [part.labels for part in parts if part.labels is not None]
        return cls(
            np.concatenate([np.empty((0, 2), np.int64), *(part.coords for part in parts)]),
            np.concatenate([np.empty(0, np.int64), *(part.size_px for part in parts)]),
            tuple(chain(*labelled)) if labelled else None,
        )

    def __len__(self) -> int:
        return len(self.coords)

    def __getitem__(self, rows: slice | Integers) -> "TilePlan":
        labels = self.labels
        if labels is not None:
            labels = labels[rows] if isinstance(rows, slice) else tuple(labels[at] for at in rows)
        return TilePlan(self.coords[rows], self.size_px[rows], labels)


def drawn_sides(coords: Integers | None, size_px: Integers) -> Integers:
    """The tiles' sides, or their grid's step if some are unknown."""
    return size_px if coords is None or size_px.all() else np.full(len(size_px), grid_step(coords))


def grid_step(coords: Integers) -> int:
    """The commonest gap between neighbouring tiles. CLAM's files tell no other tile size."""
    gaps = []
    for line, along in (coords.T, coords.T[::-1]):
        order = np.lexsort([along, line])
        gaps += np.diff(along[order])[np.diff(line[order]) == 0].tolist()
    values, counts = np.unique([gap for gap in gaps if gap] or _USUAL_TILE_PX, return_counts=True)
    return int(values[counts.argmax()])
