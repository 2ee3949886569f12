"""Progress on stderr: a bar on a terminal or in a notebook, and now and then a line in a log."""

import sys
from collections.abc import Iterable
from time import monotonic
from typing import Any

from tqdm import tqdm

_LINE_EVERY_S = 30


class _Lines(tqdm):  # type: ignore[misc]
    """Progress as lines for a log file. It waits a while first, so that a short job prints none."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._written_at = monotonic()
        super().__init__(*arguments, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and monotonic() - self._written_at >= _LINE_EVERY_S:
            self._written_at = monotonic()
            print(str(self).strip(), file=self.fp, flush=True)

    def clear(self, nolock: bool = False) -> None:
        """Do nothing: unlike a bar, a printed line need not be erased before a message."""


def progress_bar(items: Iterable[Any] | None = None, *, shown: bool, **options: Any) -> Any:
    """A `tqdm` with these `options`. Outside a terminal or notebook, it prints lines instead."""
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    if not shown or in_notebook or sys.stderr.isatty():
        return tqdm(items, disable=not shown, **options)
    return _Lines(items, **options | {"ncols": 0, "leave": False})
