"""Tables of differential diagnoses: what a category may fairly be confused with."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pathembed.errors import Message, TableError
from pathembed.support.files import as_path
from pathembed.support.text import some_names
from pathembed.tables.cohort import label_column, spelling
from pathembed.tables.reading import read_table

log = logging.getLogger(__name__)
Verdict = Literal["same", "differential", "other"]
_DIFFERENTIAL_COLUMNS = ("differential", "differentials", "differential_diagnosis")


@dataclass(frozen=True)
class Differentials:
    """The differentials of each category, all by their `spelling`. A pair is not symmetric."""

    pairs: Mapping[str, set[str]] = field(default_factory=dict)

    def verdict(self, truth: str, found: str) -> Verdict:
        truth, found = spelling(truth), spelling(found)
        if found == truth:
            return "same"
        return "differential" if found in self.pairs.get(truth, ()) else "other"

    def check_against(self, categories: Iterable[str]) -> None:
        """Refuse a table that shares no label with `categories`, and warn of its unknown labels."""
        known = {spelling(name) for name in categories}
        named = set(self.pairs).union(*self.pairs.values())
        if named and not named & known:
            raise TableError(
                Message(
                    "The differentials name {}, but the labels are {}. Check the table and "
                    "{label}.",
                    some_names(sorted(named)),
                    some_names(sorted(known)),
                )
            )
        if unknown := sorted(named - known):
            log.warning("No tile has these labels of the differentials: %s.", some_names(unknown))


def read_differentials(path: Path | str | None) -> Differentials:
    """Read a table with a `category` and a `differential` in each row. None gives no pairs."""
    if path is None:
        return Differentials()
    table = read_table(as_path(path), needs=_DIFFERENTIAL_COLUMNS)
    category = label_column(table.columns)
    differential = next(name for name in _DIFFERENTIAL_COLUMNS if name in table.columns)
    if category is None:
        raise TableError(f"{path} needs a column named category beside {differential}.")
    pairs = defaultdict(set)
    for line, row in zip(table.lines, table.rows, strict=True):
        if row[differential] and not row[category]:
            raise TableError(
                f"{path}, line {line}: {row[differential]!r} has no {category}. "
                "Repeat it in every row."
            )
        if row[differential]:
            pairs[spelling(row[category])].add(spelling(row[differential]))
    if not pairs:
        raise TableError(f"{path} lists no differentials.")
    return Differentials(dict(pairs))
