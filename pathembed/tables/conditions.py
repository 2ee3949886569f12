"""Parsing the conditions of `--where`, and finding which of a column's values meet them.

`store.selection` applies them to a collection.
"""

import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from collections.abc import Collection as Several
from dataclasses import dataclass
from typing import Literal, TypeAlias, cast

from pathembed.errors import Message, UsageError
from pathembed.tables.cells import as_label, number, plain, ungrouped
from pathembed.tables.cohort import spelling
from pathembed.tables.reading import column_name

Operator = Literal["=", "!=", "<", "<=", ">", ">="]
Key = Callable[[str], str]
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_CONDITION = re.compile(r"(.+?)(!=|<=|>=|=|<|>)(.*)", re.DOTALL)
# Without leading zeros: 007 is a code, and does not equal 7.
_QUANTITY = re.compile(r"[-+]?(0|[1-9]\d*)(\.\d+)?")


@dataclass(frozen=True)
class Condition:
    """`column operator value`. With = and !=, the value may be `a,b,c` or `low..high`."""

    column: str
    operator: Operator
    value: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "column", column_name(self.column))
        if self.operator in _ORDERINGS and math.isnan(number(self.value)):
            raise UsageError(
                Message("{where} {}: {} needs a number after it.", self, self.operator)
            )

    def __str__(self) -> str:
        return f"{self.column}{self.operator}{self.value}"

    @property
    def key(self) -> Key:
        """What two equal values have in common. Only ids are told apart by their capitals."""
        return plain if self.column in ("slide_id", "case_id") else spelling

    @classmethod
    def parse(cls, text: str) -> "Condition":
        if not (match := _CONDITION.fullmatch(text)):
            raise UsageError(
                Message(
                    "{where} {!r} is not a condition. Write COLUMN=VALUE, COLUMN=A,B, "
                    "COLUMN=LOW..HIGH, or use !=, <, <=, > or >=.",
                    text,
                )
            )
        return cls(match[1], cast(Operator, match[2]), match[3].strip())


Where: TypeAlias = str | Condition | Sequence[str | Condition] | Mapping[str, object]
"""Conditions as `--where` takes them, or the wanted value, or list of values, of each column."""


def conditions_of(where: Where | None) -> list[Condition]:
    if isinstance(where, Mapping):
        return [
            Condition(name, "=", str(value)) for name in where for value in _wanted(name, where)
        ]
    written = [where] if isinstance(where, str | Condition) else where or ()
    return [
        Condition.parse(condition) if isinstance(condition, str) else condition
        for condition in written
    ]


def _wanted(column: str, where: Mapping[str, object]) -> list[object]:
    value = where[column]
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not values:
        raise UsageError(Message("{where} lists no value for {}.", column))
    return values


def accepted(
    conditions: Sequence[Condition], values: Several[str], *, tolerance: float = 0
) -> set[str]:
    """Those of a column's `values` that meet one of the = conditions, and every other condition.

    Numbers count as equal within the relative `tolerance`.
    """
    equal = [
        _equal(condition.value, values, tolerance, condition.key)
        for condition in conditions
        if condition.operator == "="
    ]
    kept = set().union(*equal) if equal else set(values)
    for condition in conditions:
        if condition.operator == "!=":
            kept -= _equal(condition.value, values, tolerance, condition.key)
        elif compare := _ORDERINGS.get(condition.operator):
            bound = number(condition.value)
            kept = {value for value in kept if compare(_snapped(value, bound, tolerance), bound)}
    return kept


def unmatched(conditions: Sequence[Condition], values: Several[str], tolerance: float) -> list[str]:
    """The values that = and != name and the column lacks, which may be typing errors."""
    return [
        item
        for condition in conditions
        if condition.operator in ("=", "!=")
        for item in _items(condition.value, values, condition.key)
        if not _equal(item, values, tolerance, condition.key)
    ]


def second_condition(items: Iterable[str]) -> str | None:
    """The first item of a list of values that is itself a condition, as in `site=lip,age>40`."""
    return next(filter(_CONDITION.fullmatch, items), None)


def not_numbers(conditions: Sequence[Condition], values: Several[str]) -> list[str]:
    """The values that a numeric condition skips, as they are neither numbers nor missing."""
    ranges = (
        condition
        for condition in conditions
        if ".." in condition.value and condition.value not in values
    )
    if not (any(condition.operator in _ORDERINGS for condition in conditions) or any(ranges)):
        return []
    return sorted(value for value in values if as_label(value) and math.isnan(number(value)))


def _equal(text: str, values: Several[str], tolerance: float, key: Key) -> set[str]:
    """The `values` that equal `text`, which may be one value, a list or a range."""
    # A value of the column is not split, as diagnoses have commas in their names.
    wanted = key(text)
    alike = {value for value in values if key(value) == wanted}
    if alike and not _QUANTITY.fullmatch(ungrouped(text)):
        return alike
    text = ungrouped(text) if alike else text
    if "," in text:
        items = _items(text, values, key)
        return set().union(*(_equal(item, values, tolerance, key) for item in items))
    if ".." in text:
        start, _, stop = text.partition("..")
        low, high = number(start or "-inf"), number(stop or "inf")
        if low > high:
            raise UsageError(f"The range {text} is empty. Put its lower end first.")
        return {
            value
            for value in values
            if low <= _snapped(value, low, tolerance) and _snapped(value, high, tolerance) <= high
        }
    if not _QUANTITY.fullmatch(text):
        return set()
    quantities = (value for value in values if _QUANTITY.fullmatch(ungrouped(value)))
    return {value for value in quantities if _snapped(value, float(text), tolerance) == float(text)}


def _items(text: str, values: Several[str], key: Key) -> list[str]:
    """Split at commas, except for those inside one of the column's values."""
    parts, items, values = plain(text).split(","), [], set(map(key, values))
    while parts:
        runs = range(len(parts), 1, -1)
        length = next((n for n in runs if key(",".join(parts[:n]).strip()) in values), 1)
        items.append(",".join(parts[:length]).strip())
        del parts[:length]
    return [item for item in items if item]


def _snapped(text: str, target: float, tolerance: float) -> float:
    """The number in `text`, or `target` itself if it is within the relative `tolerance` of that."""
    value = number(text)
    return target if math.isclose(value, target, rel_tol=tolerance) else value
