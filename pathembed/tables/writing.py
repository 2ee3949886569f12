"""Writing CSV files that are safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from pathembed.support.files import replacing
from pathembed.support.text import with_flags

_FORMULA = re.compile(r"\s*[-=+@]")
_SIGNED_NUMBER = re.compile(r"[-+]\d+(\.\d+)?")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV in which text that a spreadsheet would run as a formula starts with '."""
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_escaped, header))
        writer.writerows(map(_escaped, row) for row in rows)


def _escaped(cell: object) -> object:
    cell = with_flags(cell)
    runs = isinstance(cell, str) and _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell)
    return f"'{cell}" if runs else cell


def restored(cell: str) -> str:
    """A cell without the ' that `write_csv` put before a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell
