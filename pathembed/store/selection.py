"""`--where`: the slides and tiles of a collection that meet some conditions."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pathembed.errors import UsageError
from pathembed.store.columns import (
    SCALE_COLUMNS,
    TILE_COLUMNS,
    WHOLE_SLIDE,
    Columns,
    TileKind,
    cell,
    kinds_of_tiles,
    tile_kinds,
)
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Integers, Mask
from pathembed.support.text import some_names, warn_about
from pathembed.tables.conditions import (
    Condition,
    accepted,
    not_numbers,
    second_condition,
    unmatched,
)

log = logging.getLogger(__name__)

# Scales match loosely, since a tile's side is rounded to whole pixels, and a tile of 905 µm is
# 2.48× and not exactly 2.5×.
_SCALE_TOLERANCE = 0.03


@dataclass(frozen=True, eq=False)
class Selection:
    """The tiles of a snapshot that a filter keeps.

    `wanted` marks the slides. Of the slides in `partial`, only the listed kinds of tile are kept.
    `only` may hold a further test of tile ids, with a key that stands for that test in caches.
    """

    snapshot: Snapshot
    wanted: Mask
    partial: Mapping[int, set[TileKind]]
    only: tuple[str, Callable[[Integers], Mask]] | None = None

    @property
    def is_whole(self) -> bool:
        every_slide = bool((self.wanted == (self.snapshot.tiles > 0)).all())
        return every_slide and not (self.partial or self.only)

    @property
    def key(self) -> bytes:
        """A key for caches, which equal selections of one snapshot share."""
        kinds = sorted((slide, sorted(kinds)) for slide, kinds in self.partial.items())
        tests = repr([kinds, self.only and self.only[0]])
        return hashlib.sha256(self.wanted.tobytes() + tests.encode()).digest()

    def without_case(self, case_id: str | None) -> "Selection":
        return replace(self, wanted=self.wanted & self.snapshot.of_other_cases(case_id))

    def narrow(self, ids: Integers) -> Integers:
        """The selected tiles among `ids`, which are rising and belong to wanted slides."""
        if self.only:
            ids = ids[self.only[1](ids)]
        if not self.partial:
            return ids
        owners = self.snapshot.owners(ids)
        kept = ~np.isin(owners, list(self.partial))
        tested = zip(owners[~kept].tolist(), kinds_of_tiles(self.snapshot, ids[~kept]), strict=True)
        kept[~kept] = [kind in self.partial[owner] for owner, kind in tested]
        return ids[kept]

    def ids(self) -> Integers:
        """The ids of all selected tiles, in rising order."""
        blocks = map(self.narrow, self.snapshot.blocks(self.wanted))
        return np.concatenate([np.empty(0, np.int64), *blocks])


def select(
    snapshot: Snapshot, conditions: Sequence[Condition], *, annotations: bool = True
) -> Selection:
    """The tiles that meet the conditions. Without `annotations`, `label` is the slide's own."""
    wanted, by_column = snapshot.tiles > 0, defaultdict(list)
    for condition in conditions:
        by_column[Columns(snapshot).require(condition.column)].append(condition)
    if not by_column:
        return Selection(snapshot, wanted, {})
    by_kind = bool(by_column.keys() & (TILE_COLUMNS if annotations else SCALE_COLUMNS))
    layout = by_kind, annotations
    table = snapshot.cached(("table", layout), lambda: _Table(snapshot, *layout))
    passing = np.logical_and.reduce([table.meets(*each) for each in by_column.items()])
    some, others = (
        np.bincount(table.owners[rows], minlength=len(wanted)) > 0 for rows in (passing, ~passing)
    )
    kinds = defaultdict(set)
    for row in np.flatnonzero(passing & others[table.owners]):
        kinds[int(table.owners[row])].add(table.kinds[row])
    return Selection(snapshot, wanted & some, dict(kinds))


class _Table:
    """The table that conditions are tested on: a row for each slide, or each kind of tile in it."""

    def __init__(self, snapshot: Snapshot, by_kind: bool, annotations: bool) -> None:
        self._recipe, self._slides = snapshot.recipe, snapshot.slides
        self._annotations = annotations
        each = tile_kinds(snapshot) if by_kind else [[WHOLE_SLIDE]] * len(snapshot.slides)
        self.owners = np.repeat(np.arange(len(each)), list(map(len, each)))
        self.kinds = [kind for kinds in each for kind in kinds]
        self._columns: dict[str, tuple[dict[str, int], Integers]] = {}

    def meets(self, column: str, conditions: Sequence[Condition]) -> Mask:
        numbers, cells = self._column(column)
        values, tolerance = numbers.keys(), _SCALE_TOLERANCE if column in SCALE_COLUMNS else 0
        wanted = accepted(conditions, values, tolerance=tolerance)
        unknown = unmatched(conditions, values, tolerance)
        if any("," in each.value for each in conditions) and (joined := second_condition(unknown)):
            raise UsageError(f"{joined} is no value of {column}. Give each filter by itself.")
        absent = [f"{column}={value}" for value in unknown]
        if absent or not wanted:
            log.warning(
                "Nothing has %s. The column holds: %s.",
                " or ".join(absent) if wanted else " with ".join(map(str, conditions)),
                some_names(sorted(values - {""})) or "no values",
            )
        passed_over = list(map(repr, not_numbers(conditions, values)))
        warn_about(f"values of {column} are not numbers, and meet no comparison", passed_over)
        return np.isin(cells, [numbers[value] for value in wanted])

    def _column(self, name: str) -> tuple[dict[str, int], Integers]:
        """A number for each of the column's values, and each row's number."""
        if name not in self._columns:
            numbers: dict[str, int] = {}
            texts = (
                cell(
                    self._recipe,
                    self._slides[at],
                    name,
                    (size_px, label if self._annotations else ""),
                )
                for at, (size_px, label) in zip(self.owners.tolist(), self.kinds, strict=True)
            )
            cells = np.array([numbers.setdefault(text, len(numbers)) for text in texts], np.int64)
            self._columns[name] = numbers, cells
        return self._columns[name]
