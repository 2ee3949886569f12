"""The one reader of users' tables. Every cell is text: `007` is not `7`."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise, takewhile, zip_longest
from pathlib import Path

from pathembed.errors import TableError
from pathembed.support.files import read_unpacked
from pathembed.tables.cells import GROUPED, number, plain
from pathembed.tables.writing import restored

log = logging.getLogger(__name__)
_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls")
MAX_BYTES = 256 << 20
MAX_ROWS, MAX_COLUMNS, MAX_CELLS = 2_000_000, 5_000, 10_000_000
_LONGEST_LINE = 1 << 20
_FEWER_COLUMNS = "Keep only the columns that you will filter by or learn."
_HEADER_WITHIN_ROWS = 50
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+|\d{1,3}([. ]\d{3})+),\d+([eE][-+]?\d+)?")
_THOUSANDS_POINT = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
_ID_COLUMNS = {"slide_id", "case_id", "path"}
# The names that TRIDENT and STAMP have for our columns.
ALIASES = {"wsi": "path", "filename": "slide_id", "patient": "case_id"}
Line = tuple[int, list[str]]


class NoHeaderError(TableError):
    """No row names a column that is needed."""


@dataclass(frozen=True)
class Table:
    """Rows by normalised column name, each with its line number for messages."""

    path: Path
    columns: tuple[str, ...]
    rows: list[dict[str, str]]
    lines: list[int]


def column_name(header: str) -> str:
    """A header in normal form: `Case ID` and ` case_id` are both `case_id`."""
    return "_".join(plain(header).lower().split())


def read_table(path: Path, *, needs: Sequence[str], row_names: str = "") -> Table:
    """Read CSV, TSV or XLSX, also from a `.gz` or `.zip`.

    The header is the first row that has one of the `needs` columns, or without `needs` the first
    with several cells. A first column without a name is dropped, unless `row_names` gives it one.
    """
    name, content = _content_of(path)
    if name.endswith(".xls"):
        raise TableError(f"{path} is in Excel's old format. Save it as XLSX or CSV UTF-8.")
    split = _sheets if name.endswith(".xlsx") else _rows_by_separator
    return table_of(path, split(path, content), needs=needs, row_names=row_names)


def read_own_table(path: Path) -> list[dict[str, str]]:
    """The rows of a file from `write_csv`, with its names and cells exactly as they were given."""
    lines = (cells for _, cells in dict(_rows_by_separator(path, path.read_bytes()))[","])
    header = next(lines, [])
    return [dict(zip(header, cells, strict=False)) for cells in lines if cells]


def is_table(path: Path) -> bool:
    """By its name. No slide is read from a packed file, so any such is taken for a table."""
    return path.suffix.lower() in (*_SUFFIXES, ".gz", ".zip")


def _content_of(path: Path) -> tuple[str, bytes]:
    _require_at_most(path, path.stat().st_size, MAX_BYTES, "bytes")
    try:
        name, content = read_unpacked(path, MAX_BYTES, _SUFFIXES)
    except ValueError as error:
        raise TableError(f"{path} cannot be read as a table: {error}.") from error
    return name.lower(), content


def table_of(
    path: Path,
    sheets: Iterable[tuple[str, Iterable[Line]]],
    *,
    needs: Sequence[str],
    row_names: str = "",
) -> Table:
    """The table in the first of `sheets` that has a header.

    A sheet is a separator with its lines. A text file gives one for each separator that it might
    use, and a workbook's have the empty separator.
    """
    for attempt, (delimiter, lines) in enumerate(sheets):
        lines = iter(lines)
        try:
            start = _without_preamble(list(islice(lines, _HEADER_WITHIN_ROWS)))
        except TableError:
            if attempt and delimiter:
                continue  # Under the wrong separator, correct quotes look wrong.
            raise
        for at, (_, cells) in enumerate(start):
            header = _header(cells)
            if set(needs) & set(header) if needs else sum(map(bool, header)) > 1:
                header, at = _with_second_row([cells for _, cells in start], at, needs)
                if not header[0] and row_names not in header:
                    header[0] = row_names
                rest = chain(start[at + 1 :], lines)
                return _table(path, header, rest, decimal_comma=delimiter == ";")
    raise NoHeaderError(f"{path} needs a column named {' or '.join(needs)}, and has none.")


def _without_preamble(lines: list[Line]) -> list[Line]:
    """Drop the titles and types that open cBioPortal's files, as they look like a header."""
    marked = list(takewhile(lambda line: "".join(line[1]).startswith("#"), lines))
    typed = any(cells[0] in ("#STRING", "#NUMBER") for _, cells in marked)
    return lines[len(marked) :] if typed else lines


def _with_second_row(rows: list[list[str]], at: int, needs: Sequence[str]) -> tuple[list[str], int]:
    """The names of a header at this row, and its last row.

    In a header of two rows, a merged cell of the first names a group of columns of the second.
    """
    header = _header(rows[at])
    if at + 1 < len(rows) and _has_groups(rows[at], rows[at + 1], needs):
        return _header(_grouped_names(rows[at], rows[at + 1])), at + 1
    named = list(filter(None, header))
    above = [cell.strip() for cell in rows[at - 1]] if at else []
    # A name that is merged over both rows stands only in the first.
    has_gaps = any(top and not name for top, name in zip_longest(above[1:], header[1:]))
    if at and (len(set(named)) < len(named) or (has_gaps and sum(map(bool, above)) > 1)):
        return _header(_grouped_names(rows[at - 1], rows[at], always=True)), at
    return header, at


def _has_groups(upper: list[str], lower: list[str], needs: Sequence[str]) -> bool:
    """Whether `lower` has text where `upper` has none, and no id under the column of the ids."""
    pairs, header = _stacked(upper, lower), _header(upper)
    first = next(at for at, name in enumerate(header) if name)
    top, below = pairs[next((at for at, name in enumerate(header) if name in needs), first)]
    has_id = below not in ("", top) and column_name(below) not in needs
    return not has_id and any(below and not top for top, below in pairs[first:])


def _stacked(upper: list[str], lower: list[str]) -> list[tuple[str, str]]:
    """Each column's two cells. A group's name stands only over its first column."""
    tops = (top.strip() if top != left else "" for left, top in pairwise(["", *upper]))
    return list(zip_longest(tops, map(str.strip, lower), fillvalue=""))


def _grouped_names(upper: list[str], lower: list[str], *, always: bool = False) -> list[str]:
    """A column of a group has its own name, with the group's before it if that is needed."""
    pairs = _stacked(upper, lower)
    counts, names, group = Counter(column_name(below) for _, below in pairs), [], ""
    for (top, below), (next_top, next_below) in pairwise([*pairs, ("", "")]):
        group = top or group
        if below and counts[column_name(below)] > 1 and below != top:
            names.append(f"{group} {below}")
        else:
            is_grouped = always or not top or (next_below and not next_top)
            names.append(below if below and is_grouped else top)
    return names


def _header(cells: list[str]) -> list[str]:
    names = [column_name(cell) for cell in cells]
    aliases = {alias: name for alias, name in ALIASES.items() if name not in names}
    return [aliases.get(name, name) for name in names]


def _table(path: Path, header: list[str], lines: Iterable[Line], *, decimal_comma: bool) -> Table:
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise TableError(f"{path} has the column {repeated[0]!r} twice. Rename one.")
    # Columns without a name are the row numbers of R and pandas.
    named = {name: at for at, name in enumerate(header) if name}
    _require_at_most(path, len(named), MAX_COLUMNS, "columns", _FEWER_COLUMNS)
    rows, numbers = [], []
    for line, raw in lines:
        cells = [cell.strip() for cell in raw]
        if not any(cells):
            continue
        if any(cells[len(header) :]):
            raise TableError(
                f"{path}, line {line}: {len(cells)} cells under {len(header)} column names. "
                "Put quotes around a value that holds the separator, and name every column."
            )
        rows.append({name: cells[at] if at < len(cells) else "" for name, at in named.items()})
        numbers.append(line)
        _require_at_most(path, len(rows), MAX_ROWS, "rows")
        _require_at_most(path, len(rows) * len(named), MAX_CELLS, "cells")
    columns = tuple(named)
    for name in columns:
        if name not in _ID_COLUMNS:
            _tidy_column(path, name, rows, decimal_comma=decimal_comma)
    return Table(path, columns, rows, numbers)


def _tidy_column(path: Path, name: str, rows: list[dict[str, str]], *, decimal_comma: bool) -> None:
    """Normalise a column's text in place, and decide whether its commas mark decimals."""
    tidied = {cell: plain(cell) for cell in {row[name] for row in rows}}
    with_comma = sorted(cell for cell in tidied if _DECIMAL_COMMA.fullmatch(tidied[cell]))
    unsure = list(filter(GROUPED.fullmatch, with_comma))
    settled = len(unsure) < len(with_comma) or name == "mpp"
    if decimal_comma or (settled and (unsure or name == "mpp")):
        tidied |= {cell: re.sub("[. ]", "", tidied[cell]).replace(",", ".") for cell in with_comma}
    if settled:
        unsure = sorted(filter(_THOUSANDS_POINT.fullmatch, tidied)) if with_comma else []
    if unsure:
        log.warning(
            "%s: %s has %r, which is read as %g. If that is wrong, write it without the mark.",
            *(path.name, name, unsure[0], number(tidied[unsure[0]])),
        )
    for row in rows:
        row[name] = tidied[row[name]]


def _rows_by_separator(path: Path, content: bytes) -> Iterable[tuple[str, Iterable[Line]]]:
    """The file's rows as split by each separator, with the likeliest separator first."""
    try:
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise TableError(f"{path} is not UTF-8 text. Save it as CSV UTF-8 or XLSX.") from error

    _require_at_most(path, text.count("\n") - _HEADER_WITHIN_ROWS, MAX_ROWS, "rows")

    def text_lines() -> Iterable[str]:
        for line in re.finditer(r".+\n?|\n", text):
            length = line.end() - line.start()
            _require_at_most(path, length, _LONGEST_LINE, "characters in a row", _FEWER_COLUMNS)
            yield line[0]

    def lines(delimiter: str) -> Iterable[Line]:
        reader = csv.reader(text_lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield reader.line_num, [*map(restored, cells)]
        except csv.Error as error:
            raise TableError(
                f"{path}, line {reader.line_num}: {error}. Check its quotation marks."
            ) from error

    start = text[:65536].splitlines()[:_HEADER_WITHIN_ROWS]
    separators = sorted(",;\t", key=lambda mark: -sum(mark in line for line in start))
    return ((separator, lines(separator)) for separator in separators)


def _sheets(path: Path, content: bytes) -> Iterable[tuple[str, Iterable[Line]]]:
    from pathembed.tables.workbook import sheets  # openpyxl takes a while to import.

    return (("", lines) for lines in sheets(path, content, 4 * MAX_BYTES))


def _require_at_most(
    path: Path, amount: int, limit: int, unit: str, advice: str = "Split it."
) -> None:
    if amount > limit:
        raise TableError(f"{path} has more than {limit:,} {unit}, the limit for a table. {advice}")
