"""The sheets of an XLSX workbook, as rows of text."""

import io
import zipfile
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from datetime import datetime, time
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.worksheet._reader import WorkSheetParser

from pathembed.errors import TableError


def sheets(path: Path, packed: bytes, most_bytes: int) -> Iterator[Iterable[tuple[int, list[str]]]]:
    """For each sheet, its rows with their numbers."""
    content = io.BytesIO(packed)
    try:
        archive = zipfile.ZipFile(content)
        if sum(member.file_size for member in archive.infolist()) > most_bytes:
            raise TableError(
                f"{path} has more than {most_bytes:,} bytes unpacked, the limit for a table. "
                "Split it."
            )
        workbook = openpyxl.load_workbook(content, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise TableError(f"{path} is not a readable XLSX workbook: {error}") from error
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # Some programs state a smaller range than they fill.
        yield _rows(sheet)


def _merged_ranges(sheet: Any) -> list[Any]:
    """The sheet's merged cells, from openpyxl's own parser.

    Its streaming reader drops them, and its other reader builds every cell of a range in memory.
    """
    with sheet._get_source() as source:
        parser = WorkSheetParser(source, sheet._shared_strings)
        deque(parser.parse(), maxlen=0)
    return list(parser.merged_cells.mergeCell) if parser.merged_cells else []


def _rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    """The numbered rows. A cell merged over several, as a patient's often is, counts in each."""
    merged = defaultdict(list)
    for span in _merged_ranges(sheet):
        merged[span.min_row].append((span.min_col - 1, span.max_row))
    carried: list[tuple[int, int, str]] = []
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [_cell_text(cell) for cell in row]
        carried = [(at, last, text) for at, last, text in carried if last >= number]
        for at, _, text in carried if any(cells) else ():
            cells += [""] * (at + 1 - len(cells))
            cells[at] = text
        carried += [(at, last, cells[at]) for at, last in merged.pop(number, ()) if at < len(cells)]
        yield number, cells


def _cell_text(cell: Any) -> str:
    """A cell as Excel shows it, as far as ids and plain values need."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and float(value).is_integer():
        zeros = cell.number_format if set(cell.number_format or "") == {"0"} else ""
        return str(int(value)).zfill(len(zeros))
    return str(value)
