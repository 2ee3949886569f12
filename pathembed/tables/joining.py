"""Joining a table of cases and clinical columns to slides: by id, path, case or TCGA barcode."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from pathembed.errors import Message, Option, TableError, UsageError
from pathembed.remote.locations import Location, is_address, locate, without_secrets
from pathembed.support.file_names import strip_slide_extension
from pathembed.support.files import absolute, as_path, thorough_digest
from pathembed.support.text import brief, some_names, warn_about
from pathembed.tables.cells import as_label, loose_id
from pathembed.tables.cohort import (
    GDC_PATIENT_COLUMNS,
    PATIENT_COLUMNS,
    beginnings,
    hospital_of,
    spelling,
    tcga_patient,
)
from pathembed.tables.frames import Rows, Tabular, is_frame, table_of_frame
from pathembed.tables.reading import (
    ALIASES,
    MAX_CELLS,
    NoHeaderError,
    Table,
    column_name,
    read_table,
)

if TYPE_CHECKING:
    import pandas as pd


AnyTable: TypeAlias = "Path | str | pd.DataFrame"
_KEYS = ("slide_id", "path", "case_id")
# Other columns to join on, in the order in which they are tried, and whether each names slides or
# cases. Slideflow has `slide`, and cBioPortal `sample_id`.
_FURTHER_KEYS = {
    "slide": "slide_id",
    "case_id": "case_id",
    "file_name": "slide_id",
    "sample_id": "slide_id",
    **dict.fromkeys(PATIENT_COLUMNS, "case_id"),
}
_FEATURE_FILE = re.compile(r"\.(h5|hdf5|pth?|np[yz])\Z", re.IGNORECASE)


@dataclass(frozen=True)
class Join(Tabular):
    """The columns by slide id, and the rows and slides that matched nothing."""

    values: dict[str, dict[str, str]]
    rows_without_slide: list[str]
    slides_without_row: list[str]

    def table(self) -> Rows:
        """A row for each slide that was updated."""
        names = list(dict.fromkeys(name for row in self.values.values() for name in row))
        rows = self.values.items()
        return ["slide_id", *names], [[slide_id, *map(row.get, names)] for slide_id, row in rows]

    def __repr__(self) -> str:
        return brief(
            self,
            updated=len(self.values),
            rows_without_slide=len(self.rows_without_slide),
            slides_without_row=len(self.slides_without_row),
        )


class Matcher:
    """Finds the slides that a cell names, with a method for each kind of key.

    `paths` and `cases` are by slide id.
    """

    def __init__(
        self, table: Table, paths: Mapping[str, str | None], cases: Mapping[str, str]
    ) -> None:
        self._table, self._paths = table, paths
        self._by_id: dict[str, list[str]] = defaultdict(list)
        self._by_path: dict[str | None, list[str]] = defaultdict(list)
        self._by_case: dict[str, list[str]] = defaultdict(list)
        self._by_patient: dict[str | None, list[str]] = defaultdict(list)
        for slide_id, path in paths.items():
            self._by_id[loose_id(slide_id)].append(slide_id)
            self._by_path[path].append(slide_id)
            self._by_case[loose_id(cases.get(slide_id, slide_id))].append(slide_id)
            self._by_patient[tcga_patient(slide_id)].append(slide_id)

    def case_id(self, cell: str) -> list[str]:
        return list(dict.fromkeys([*self._by_case.get(loose_id(cell), []), *self._barcode(cell)]))

    def slide_id(self, cell: str) -> list[str]:
        forward = cell.replace("\\", "/")
        # STAMP's tables give the feature file's path.
        bag = _FEATURE_FILE.sub("", forward)
        spellings = [cell, forward, strip_slide_extension(bag)]
        if bag != forward:
            spellings.append(strip_slide_extension(bag.rpartition("/")[2]))
        exact = [name for name in spellings if name in self._paths][:1]
        loose = (self._by_id.get(loose_id(name), []) for name in spellings)
        return exact or next((ids for ids in loose if len(ids) == 1), []) or self._barcode(bag)

    def path(self, cell: str) -> list[str]:
        path = cell
        with suppress(UsageError):  # An address of another kind may still end in a slide's name.
            path = str(path_in_table(self._table, cell))
        if path in self._by_path:
            return self._by_path[path]
        # A path from another machine, or from before a move, matches by its longest ending.
        parts = cell.replace("\\", "/").split("/")
        endings = (self.slide_id("/".join(parts[start:])) for start in range(len(parts)))
        found = next(filter(None, endings), [])
        return [name for name in found if not _are_different_files(path, self._paths[name])]

    def _barcode(self, cell: str) -> list[str]:
        """The slides under a patient's, a sample's or a slide's barcode."""
        if not (patient := tcga_patient(cell)):
            return []
        # A sample's two digits may be followed by its vial's letter.
        start = re.compile(rf"{re.escape(cell)}((?<=-\d\d)[A-Z])?([-._]|\Z)", re.IGNORECASE)
        slides = self._by_patient.get(patient, [])
        return [name for name in slides if start.match(name.rpartition("/")[2])]


def read_any_table(given: AnyTable, *, needs: Sequence[str]) -> Table:
    if isinstance(given, os.PathLike | str):
        return read_table(as_path(given), needs=needs)
    if not is_frame(given):
        raise UsageError(f"A table is a file or a pandas DataFrame, not a {type(given).__name__}.")
    return table_of_frame(given, needs=needs)


def read_metadata(given: AnyTable, key: str | None = None) -> Table:
    """Read a table from a file or a DataFrame.

    A table without a known key is read too, so that the join can say which column would do.
    """

    def read(needs: Sequence[str]) -> Table:
        table = read_any_table(given, needs=needs)
        for row in table.rows:
            row.update(
                {name: without_secrets(name, cell) for name, cell in row.items() if ":/" in cell}
            )
        return table

    named = [column_name(key), ALIASES.get(column_name(key), column_name(key))] if key else []
    for needs in [named, ()] if key else [_KEYS, list(_FURTHER_KEYS), ()]:
        with suppress(NoHeaderError):
            return read(needs=needs)
    return read(needs=named[:1] or _KEYS)


def join_metadata(
    table: Table,
    paths: Mapping[str, str | None],
    cases: Mapping[str, str] | None = None,
    key: str | None = None,
    hospitals: Mapping[str, str] | None = None,
) -> Join:
    """Match rows to the slides in `paths` (source path by id), and warn of those left over.

    `key` is the column that names the slides, or their `cases`. `hospitals` are by slide id.
    """
    cases = cases or {}
    matcher = Matcher(table, paths, cases)
    if _lists_slides_as_patients(table, matcher, key):
        table, key = _slides_under_patients(table, matcher), None
    column, role = _key_of(table, matcher, list(paths), key)
    matches = getattr(matcher, role)
    spellings = {loose_id(case): case for name, case in cases.items() if case != name}
    # A table that has the ids which `merge` gave needs no help to tell their cases apart.
    twins = {} if any(":" in row[column] for row in table.rows) else _renamed_by_merge(cases)
    values: dict[str, dict[str, str]] = {}
    first_lines: dict[str, int] = {}
    unmatched = []
    disputed: dict[str, set[str]] = defaultdict(set)
    for line, row in zip(table.lines, table.rows, strict=True):
        slide_ids = matches(row[column]) if row[column] else []
        if role == "case_id" and twins:
            slide_ids = _of_own_hospital(row, column, slide_ids, twins, hospitals or {})
        if not slide_ids:
            unmatched.append(row[column] or f"line {line}")
        # A case's row is stored with each of its slides or patches.
        if (len(values) + len(slide_ids)) * len(row) > MAX_CELLS and not values.keys() >= {
            *slide_ids
        }:
            raise TableError(
                f"{table.path} would give its slides more than {MAX_CELLS:,} cells, the limit for "
                "a table. Keep only the columns that you will filter by or learn."
            )
        for slide_id in slide_ids:
            columns = _columns(row, column, role)
            if case := columns.get("case_id"):
                columns["case_id"] = spellings.setdefault(loose_id(case), case)
            first = values.setdefault(slide_id, columns)
            first_line = first_lines.setdefault(slide_id, line)
            differing = [
                name
                for name in (() if first is columns else columns)
                if name != column and _differ(first[name], columns[name])
            ]
            # GDC gives a patient a row for each treatment and diagnosis.
            if differing and column not in GDC_PATIENT_COLUMNS:
                raise TableError(
                    f"{table.path}: lines {first_line} and {line} say different things about "
                    f"{slide_id!r}, in {some_names(differing)}. Keep one of the rows, or delete "
                    "those columns."
                )
            disputed[slide_id].update(differing)
    for slide_id, names in disputed.items():
        values[slide_id] = {
            name: text for name, text in values[slide_id].items() if name not in names
        }
    join = Join(values, unmatched, [slide_id for slide_id in paths if slide_id not in values])
    warn_about(
        "columns are left out for each patient whose rows disagree in them",
        sorted(set().union(*disputed.values())),
    )
    warn_about(f"rows of {table.path.name} match no slide", join.rows_without_slide)
    warn_about(f"slides have no row in {table.path.name}", join.slides_without_row)
    return join


def rows_naming(
    table: Table, paths: Mapping[str, str | None], key: str | None
) -> dict[str, Mapping[str, str]]:
    """By slide id, a row that names one of these slides. This neither warns nor refuses."""
    matcher = Matcher(table, paths, {})
    named = (name for name, role in _FURTHER_KEYS.items() if role == "slide_id")
    columns = [
        name for name in (column_name(key or ""), *_KEYS[:2], *named) if name in table.columns
    ]
    return {
        slide_id: row
        for row in (table.rows if paths else ())
        for column in columns
        for slide_id in (matcher.path if column == "path" else matcher.slide_id)(row[column])
    }


def _lists_slides_as_patients(table: Table, matcher: Matcher, key: str | None) -> bool:
    """Whether the column of the patients names slides, as CAMELYON17's does."""
    named = key and ALIASES.get(column_name(key), column_name(key))
    if named not in (None, "case_id") or "case_id" not in table.columns:
        return False
    if not {*_KEYS, *_FURTHER_KEYS}.isdisjoint(set(table.columns) - {"case_id"}):
        return False
    cells = {row["case_id"] for row in table.rows} - {""}
    cases = {cell for cell in cells if tcga_patient(cell) == cell or matcher.case_id(cell)}
    slides = set(filter(matcher.slide_id, cells - cases))
    # Cases and slides may both be numbered, so beside cases only a file's name shows a slide.
    files = {cell for cell in slides if strip_slide_extension(cell) != cell}
    return len(files if cases else slides) > len(cases)


def _slides_under_patients(table: Table, matcher: Matcher) -> Table:
    """The table by slide. A row that names no slide, but begins others' names, is a patient's."""

    def facts(row: Mapping[str, str], prefix: str = "") -> dict[str, str]:
        return {prefix + column: cell for column, cell in row.items() if column != "case_id"}

    cells = [row["case_id"] for row in table.rows]
    starts = {start for cell in cells for start in beginnings(strip_slide_extension(cell))}
    patients = {
        name: {"case_id": name} | facts(row, "patient_")
        for cell, row in zip(cells, table.rows, strict=True)
        if (name := cell.removesuffix(".zip")) in starts and not matcher.slide_id(cell)
    }
    rows, lines = [], []
    for cell, row, line in zip(cells, table.rows, table.lines, strict=True):
        if cell.removesuffix(".zip") not in patients:
            own = [patients[start] for start in beginnings(cell) if start in patients]
            rows.append({"slide_id": cell} | facts(row) | (own[-1] if own else {}))
            lines.append(line)
    columns = tuple(dict.fromkeys(column for row in rows for column in row))
    return Table(table.path, columns, [dict.fromkeys(columns, "") | row for row in rows], lines)


def _renamed_by_merge(cases: Mapping[str, str]) -> dict[str, list[str]]:
    """The slides of cases such as `York:1`, by the id that another case still has."""
    taken, found = set(cases.values()), defaultdict(list)
    for slide_id, case in cases.items():
        if (former := case.partition(":")[2]) in taken:
            found[loose_id(former)].append(slide_id)
    return found


def _of_own_hospital(
    row: Mapping[str, str],
    column: str,
    slide_ids: Sequence[str],
    twins: Mapping[str, list[str]],
    hospitals: Mapping[str, str],
) -> list[str]:
    """The slides of a row's case, in a collection whose hospitals use the same ids."""
    others, hospital = twins.get(loose_id(row[column]), []), spelling(hospital_of(row))
    if others and not (hospital and all(map(hospitals.get, [*slide_ids, *others]))):
        raise TableError(
            f"{column} {row[column]} names several patients of merged collections. Give the table "
            "their hospital, a slide_id, or the case_id that `pathembed info` shows."
        )
    found = {name: spelling(hospitals.get(name, "")) for name in (*slide_ids, *others)}
    return [name for name in found if not hospital or found[name] in ("", hospital)]


def _differ(first: str, second: str) -> bool:
    return loose_id(as_label(first)) != loose_id(as_label(second))


def _columns(row: Mapping[str, str], key: str, role: str) -> dict[str, str]:
    """The metadata that a row gives a slide."""
    columns = {name: value for name, value in row.items() if name not in ("slide_id", "path")}
    if "case_id" not in columns:
        return columns
    if role != "case_id":
        return columns | {"case_id": as_label(columns["case_id"])}
    # The slide keeps the case by which it was found. In GDC's tables, this other one is a UUID.
    case_id = columns.pop("case_id")
    return columns if key == "case_id" else columns | {"table_case_id": case_id}


def _key_of(
    table: Table, matcher: Matcher, slide_ids: Sequence[str], key: str | None
) -> tuple[str, str]:
    """The column to join on, and its role: whether it holds slide ids, paths or case ids."""

    def matched(column: str, role: str) -> int:
        cells = {row[column] for row in table.rows} - {""}
        return len({name for cell in cells for name in getattr(matcher, role)(cell)})

    def best_role(column: str) -> str:
        by_case = matched(column, "case_id") > matched(column, "slide_id")
        patients = all(tcga_patient(row[column]) == row[column] for row in table.rows)
        return "case_id" if by_case or patients else "slide_id"

    if key:
        key = column_name(key)
        key = key if key in table.columns else ALIASES.get(key, key)
        if key not in table.columns:
            raise TableError(f"{table.path} has no column {key}, but {some_names(table.columns)}.")
        tried = {key: key if key in _KEYS else best_role(key)}
        if tried[key] == "slide_id" and not matched(key, "slide_id") and key not in _KEYS:
            tried[key] = "path"
    else:
        own = [name for name in _KEYS[:2] if name in table.columns][:1]
        known = {name: name for name in own} or _FURTHER_KEYS
        tried = {name: role for name, role in known.items() if name in table.columns}
    for column, role in tried.items():
        if matched(column, role) or not slide_ids:
            return column, role
    counts = {
        column: max(matched(column, "slide_id"), matched(column, "case_id"))
        for column in table.columns
    }
    best = max(counts, key=counts.__getitem__)
    advice = (
        Message(
            "The column {} would match {} of the {}: add {}.",
            best,
            counts[best],
            len(slide_ids),
            Option("key", best),
        )
        if counts[best]
        else f"No other column matches either. The slides are {some_names(slide_ids)}."
    )
    if not tried:
        raise TableError(
            Message("{} needs a column named {}. {}", table.path, " or ".join(_KEYS), advice)
        )
    first = next(iter(tried))
    cells = some_names([row[first] for row in table.rows]) or "no rows"
    raise TableError(
        Message("No {} in {} matches a slide; it has {}. {}", first, table.path, cells, advice)
    )


def path_in_table(table: Table, written: str) -> Location:
    """The path in a cell, relative to the table's folder or else to the working directory.

    Backslashes count as separators. An address stays as it is.
    """
    if is_address(written):
        return locate(written)
    path = Path(written.replace("\\", "/")).expanduser()
    beside = table.path.parent / path
    return absolute(path if path.exists() and not beside.exists() else beside)


def _are_different_files(*paths: str | None) -> bool:
    files = [Path(path) for path in paths if path and Path(path).is_file()]
    return len(files) > 1 and len({thorough_digest([file]) for file in files}) > 1
