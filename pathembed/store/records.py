"""What a collection knows about a slide, the rows that it keeps, and what a transfer did."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pathembed.errors import Failure
from pathembed.support.arrays import Integers, Vectors
from pathembed.support.text import brief
from pathembed.tables.frames import Rows, Tabular, one_row

Kind = Literal["slide", "patch", "imported"]


@dataclass(frozen=True, kw_only=True)
class SlideInfo:
    """A slide or patch image as it was embedded. Its feature file holds the same record.

    `stamp` (sizes and times) and `digest` (of the content) tell a changed source from a moved
    one. `settings` covers whatever else shaped its tiles, such as a given scale or annotations.
    """

    slide_id: str
    case_id: str
    kind: Kind
    tiles: int
    path: str | None = None
    stamp: str = ""
    digest: str = ""
    settings: str = ""
    mpp: float | None = None
    width_px: int | None = None
    height_px: int | None = None
    origin_x_px: int = 0
    origin_y_px: int = 0

    def info(self) -> "SlideInfo":
        """The record as a feature file holds it, without what the catalogue adds."""
        return SlideInfo(**{field.name: getattr(self, field.name) for field in fields(SlideInfo)})


@dataclass(frozen=True)
class StoredFile:
    """One version of a feature file. A rewritten file gets a new key and a new `write_id`."""

    key: int
    name: str
    write_id: str
    rows: int


@dataclass(frozen=True, kw_only=True)
class StoredSlide(SlideInfo):
    """A catalogued slide: rows `first_row` to `first_row + tiles` of `file`."""

    key: int
    file: StoredFile
    first_row: int
    metadata: Mapping[str, str]

    def __repr__(self) -> str:
        return brief(self, "slide_id", "case_id", "tiles")

    @property
    def rows(self) -> Integers:
        """The numbers of its rows in `file`."""
        return self.first_row + np.arange(self.tiles)


@dataclass(frozen=True)
class Tiles:
    """Rows of a feature file. `coords` are level-0 pixels of each top-left corner.

    Imported features may lack `coords`, and have a `size_px` of 0 where it is unknown.
    A tile without a label has the empty string.
    """

    features: Vectors
    coords: Integers | None
    size_px: Integers
    labels: NDArray[np.object_] | None = None

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, rows: slice | Integers | NDArray[np.bool_]) -> "Tiles":
        return Tiles(
            self.features[rows],
            None if self.coords is None else self.coords[rows],
            self.size_px[rows],
            None if self.labels is None else self.labels[rows],
        )

    def __repr__(self) -> str:
        return brief(self, tiles=len(self), dim=self.features.shape[1])


class Footprints(NamedTuple):
    """`Tiles` without the cost of reading their vectors."""

    coords: Integers | None
    size_px: Integers
    labels: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Transfer(Tabular):
    """What an import, dump, merge or relink did.

    `embedded` counts the slides that were written or relinked, and is named as in `embed`'s report.
    `tiles` counts the tiles written, and `runtime` is the format of the files.
    """

    embedded: int
    skipped: int
    failed: list[Failure]
    tiles: int
    seconds: float
    runtime: str

    def table(self) -> Rows:
        """One row of counts."""
        return one_row(self, "embedded", "skipped", "tiles", "seconds", failed=len(self.failed))

    def __repr__(self) -> str:
        return brief(
            self,
            "tiles",
            "seconds",
            embedded=self.embedded,
            skipped=self.skipped,
            failed=len(self.failed),
        )
