"""Between pandas and our tables, whose cells are all text. pandas is imported on first use."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from pathembed.tables.cells import as_label, ungrouped
from pathembed.tables.cohort import Row
from pathembed.tables.reading import Table, table_of

if TYPE_CHECKING:
    import pandas as pd


T = TypeVar("T")

# Leading zeros make a code, and past 15 digits a float would change the number.
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)([eE][-+]?\d{1,2})?", re.ASCII)
# pandas writes True and False, and Excel and R write them in capitals.
_TRUTHS = {"True": True, "False": False, "TRUE": True, "FALSE": False}
_ID_COLUMN = re.compile(r"(.*[_.-])?(id|barcode|mrn|accession)")


Rows = tuple[list[str], list[list[object]]]
"""A header, and the rows under it."""


class Tabular:
    """A result that can be had as a DataFrame."""

    def table(self) -> Rows:
        raise NotImplementedError

    def to_frame(self) -> "pd.DataFrame":
        """The result as a table."""
        import pandas as pd

        header, rows = self.table()
        return pd.DataFrame(rows, columns=header)


class ResultList(list[T], Tabular):
    """A list of results that a notebook shows as a table, with a row for each."""

    _html_options: ClassVar[Mapping[str, Any]] = {}

    def _repr_html_(self) -> str:
        return str(self.to_frame().to_html(index=False, **self._html_options))


def rows_of_records(records: Iterable[object], kind: Any) -> Rows:
    """A row for each instance of the dataclass `kind`, with a column for each of its fields."""
    header = [column.name for column in fields(kind)]
    return header, [[getattr(record, name) for name in header] for record in records]


def one_row(record: object, *names: str, **values: object) -> Rows:
    """A table of the attributes with these `names`, and of some more `values`."""
    return [*names, *values], [[*(getattr(record, name) for name in names), *values.values()]]


def numeric_columns(rows: Iterable[Row]) -> set[str]:
    """The columns that hold nothing but numbers and missing values, and are not named as ids."""
    values = defaultdict(set)
    for row in rows:
        for name, cell in row.items():
            values[name].add(ungrouped(as_label(cell)))
    return {
        name
        for name, cells in values.items()
        if not _ID_COLUMN.fullmatch(name) and all(map(_NUMBER.fullmatch, cells - {""}))
    }


def frame_with_metadata(
    own: Mapping[str, Any], metadata: Sequence[Row], numeric: set[str]
) -> "pd.DataFrame":
    """A DataFrame of our `own` columns and then the user's, with a prefix where names clash."""
    import pandas as pd

    columns = dict(own)
    names = list(dict.fromkeys(name for row in metadata for name in row))
    for name in names:
        cells = [row.get(name, "") for row in metadata]
        is_id, title = _ID_COLUMN.fullmatch(name), name
        values = pd.Series([(cell if is_id else as_label(cell)) or None for cell in cells])
        while title in columns or (title != name and title in names):
            title = f"metadata_{title}"
        truths = values.map(_TRUTHS)
        if not is_id and 0 < truths.count() == values.count():
            columns[title] = truths.astype("boolean")
        else:
            columns[title] = (
                pd.to_numeric(values.map(ungrouped, "ignore")) if name in numeric else values
            )
    return pd.DataFrame(columns)


def is_frame(given: object) -> bool:
    """Whether it is a DataFrame. pandas is not imported to find out."""
    return hasattr(given, "itertuples")


def table_of_frame(frame: "pd.DataFrame", *, needs: Sequence[str]) -> Table:
    """A DataFrame as the table that it shows. A named index counts as a column."""
    named = [name for name in frame.index.names if name and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    rows = frame.astype(object).where(frame.notna(), "").itertuples(index=False)
    lines = enumerate(([*map(_cell_text, row)] for row in (tuple(frame.columns), *rows)), 1)
    return table_of(Path("the DataFrame"), [("", lines)], needs=needs)


def _cell_text(value: object) -> str:
    """A value as text. 7.0 becomes 7, as pandas makes floats of integers if one is missing."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
