"""What a cell's text means: a class, a number or a missing value."""

import math
import re
import unicodedata
from functools import lru_cache

# Marks of a missing value: those of R, pandas and Excel, then of GDC, then the bracketed ones of
# TCGA and cBioPortal.
_MISSING = re.compile(
    r"NA|(?i:n/a|#n/a|#na|<na>|nan|nat|null|#value!|#div/0!|#ref!|#null!|\?"
    r"|'?--|not reported|not allowed to collect"
    r"|\[(not \w+|unknown|discrepancy|pending|completed|error|redacted)\])"
)
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u2060\ufeff"))
# A number with commas or spaces between its thousands.
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([, ])\d{3}(\1\d{3})*(\.\d+)?")
_WHOLE = re.compile(r"(\d+)\.0+")


@lru_cache(maxsize=4096)
def plain(cell: str) -> str:
    """Normalise spaces, accents and invisible characters, so that look-alike texts are equal."""
    if cell.isascii():
        return cell
    text = unicodedata.normalize("NFC", cell.translate(_INVISIBLE))
    return re.sub(r"[^\S\t\n\r]", " ", text).strip()


def as_label(cell: str) -> str:
    """The class in a cell, or nothing for a mark of a missing value."""
    return "" if _MISSING.fullmatch(cell := plain(cell)) else cell


def loose_id(cell: str) -> str:
    """An id without the `.0` that pandas and Excel add. Leading zeros still tell ids apart."""
    return match[1] if (match := _WHOLE.fullmatch(cell := plain(cell))) else cell


def ungrouped(cell: str) -> str:
    """A number without its marks between thousands, or any other text as it is."""
    return re.sub("[, ]", "", cell) if GROUPED.fullmatch(cell := plain(cell)) else cell


def number(cell: str) -> float:
    """The number in a cell, or NaN, which fails every comparison."""
    try:
        return float(ungrouped(cell).replace("−", "-"))
    except ValueError:
        return math.nan
