"""What a cohort's columns say: who the patient is, which hospital, and which label.

Search, consults, `qc`, tissue classes, MIL and training all ask here, so that they agree.
"""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from functools import cache, lru_cache
from itertools import chain

import numpy as np

from pathembed.support.arrays import Integers
from pathembed.tables.cells import as_label, loose_id, plain
from pathembed.tables.reading import column_name

log = logging.getLogger(__name__)

Row = Mapping[str, str]

LABEL = "label"
"""The column that also holds the class of an annotated tile."""
LABEL_COLUMNS = ("diagnosis", LABEL, "category")
HOSPITAL = "hospital"
"""The name of a slide's hospital, wherever that is read from."""
NO_GROUP = "none"
GDC_PATIENT_COLUMNS = ("case_submitter_id", "cases.submitter_id")
PATIENT_COLUMNS = (*GDC_PATIENT_COLUMNS, "patient_id", "bcr_patient_barcode", "submitter_id")

# These match a column's name without its separators, and the first that matches is taken.
_PATIENT_NAMES = (
    r"(bcr)?(patient|pat(?=id|n[or]))s?(id|identifier|no|nr|number|barcode|code)?",
    r"(subject|participant)(id|identifier|no|nr|number|code)|caseid(entifier)?",
    r"(cases?)?submitterid",
)
# A `site` may be an organ, and a `lab_id` is mostly a specimen's, so neither is among them.
_HOSPITAL_NAMES = (
    r"(hospital|institution|institute)(id|name|code)?",
    r"(medical|clinical)?cent(re|er)(id|name|code)?|lab(oratory)?(name)?|dataprovider",
    r"((tissue)?sourcesite|tss)(id|name|code)?",
)
_OUTCOME_NAME = re.compile(
    r"vital|surviv|death|dead|died|deceas|alive|censor|follow|last_?contact|recur|relaps|progress"
    r"|outcome|(?<![a-z])(event|os|dfs|dss|pfs|pfi|dfi|rfs|cens|cnsr)(?![a-z])"
)
_TCGA_PATIENT = re.compile(r"TCGA-\w\w-\w{4}(?![^-._])", re.IGNORECASE)
# These often mark a missing value, but may be real classes: "-" for negative, or "None" for no
# necrosis. So they are kept, with a warning.
_PERHAPS_MISSING = re.compile(
    r"[-–—.]|na|n\.[ad]\.?|none|unk|unknown|missing|not (available|applicable|known|done)|-99+",
    re.IGNORECASE,
)


def patient_of(slide_id: str, row: Row) -> str:
    """Who a slide is from. A missing id joins nobody, so such a slide is a patient of its own.

    That is its `case_id`, or else a column such as `patient_id`, or else its TCGA barcode.
    """
    if (given := row.get("case_id", "")) != slide_id and is_id(given):
        return given
    for column in _columns_named(_PATIENT_NAMES, tuple(row)):
        if column != "case_id" and is_id(cell := row[column]):
            return tcga_patient(cell) or loose_id(cell)
    return next(filter(None, map(tcga_patient, slide_id.split("/"))), slide_id)


def is_id(cell: str) -> bool:
    """Whether a cell names someone or something, unlike `NA` or `Unknown`."""
    return bool(as_label(cell)) and not _PERHAPS_MISSING.fullmatch(plain(cell))


@lru_cache(maxsize=256)
def _columns_named(patterns: tuple[str, ...], columns: tuple[str, ...]) -> list[str]:
    bare = {column: re.sub(r"[\W_]", "", column) for column in sorted(columns)}
    return [name for pattern in patterns for name in bare if re.fullmatch(pattern, bare[name])]


def tcga_patient(name: str) -> str | None:
    """The patient's barcode, with which TCGA's samples, slides and files all begin."""
    match = _TCGA_PATIENT.match(name.rpartition("/")[2])
    return match[0].upper() if match else None


def beginnings(slide_id: str) -> list[str]:
    """The patients after whom a slide may be named, the shortest first: `P17` for `P17_A`."""
    return [slide_id[: mark.start()] for mark in re.finditer(r"(?<=.)[\W_]", slide_id)]


def hospital_columns(columns: Iterable[str]) -> list[str]:
    """Those of the `columns` that name a hospital, the surest first."""
    return _columns_named(_HOSPITAL_NAMES, tuple(columns))


def hospital_of(row: Row, *ids: str) -> str:
    """A slide's hospital, or the empty string.

    It is the first hospital column that is filled, or else the site code of a TCGA barcode among
    the `ids`.
    """
    written = (plain(row[column]) for column in hospital_columns(row) if is_id(row[column]))
    coded = (barcode.split("-")[1] for barcode in map(tcga_patient, ids) if barcode)
    return next(chain(written, coded), "")


def is_outcome(column: str) -> bool:
    """Whether a column's name says that it holds what happened to the patient later."""
    return bool(_OUTCOME_NAME.search(column))


def label_column(present: Container[str], named: str | None = None) -> str | None:
    """The column that the user `named`, or else the first of `LABEL_COLUMNS` that is `present`."""
    if named:
        return column_name(named)
    return next((column for column in LABEL_COLUMNS if column in present), None)


def spelling(label: str) -> str:
    """A label without what differs between typists: capitals, spacing, apostrophes and `.0`."""
    text = unicodedata.normalize("NFKC", loose_id(label)).casefold()
    return " ".join(text.replace("’", "'").split())


def one_spelling(cells: Iterable[str]) -> dict[str, str]:
    """For each text, the first in sorted order of those that differ from it only in spelling."""
    first: dict[str, str] = {}
    return {text: first.setdefault(spelling(text), text) for text in sorted(set(cells))}


class Classes:
    """The classes among a column's cells. All spellings of a label are one class.

    `names` are in sorted order. A missing value is no class, and has the number -1.
    """

    def __init__(self, cells: Iterable[str]) -> None:
        self._written: dict[str, list[str]] = defaultdict(list)
        for label in sorted(set(map(as_label, set(cells))) - {""}):
            self._written[spelling(label)].append(label)
        self.names = [labels[0] for labels in self._written.values()]
        self._numbers = {key: number for number, key in enumerate(self._written)}

    def numbers(self, cells: Iterable[str]) -> Integers:
        """Each cell's place in `names`, or -1."""

        @cache
        def number(cell: str) -> int:
            return self._numbers.get(spelling(as_label(cell)), -1)

        return np.fromiter(map(number, cells), np.int64)

    def warn_of_doubts(self, column: str) -> None:
        """Warn of spellings that were merged, and of classes that look like missing values."""
        for name, labels in zip(self.names, self._written.values(), strict=True):
            if len(labels) > 1:
                log.warning("These labels count as one class: %s.", ", ".join(map(repr, labels)))
            if _PERHAPS_MISSING.fullmatch(name):
                log.warning(
                    "%r counts as a class of %s. If it marks a missing value, clear those cells.",
                    *(name, column),
                )
