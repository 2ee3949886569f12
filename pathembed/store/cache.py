"""Caches of what is derived from a collection: in memory, or in an `.npz` file.

`Snapshot` uses both, so that nothing outlives the revision or the features that it came from.
"""

import threading
import zipfile
from collections.abc import Callable, Hashable, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from pathembed.support.files import replacing

T = TypeVar("T")

Arrays = dict[str, NDArray[Any]]


class Cache:
    """The `size` values that were used last. Threads may share it."""

    def __init__(self, size: int) -> None:
        self._values: MutableMapping[Hashable, Any] = LRUCache(size)
        self._lock = threading.Lock()

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        """The value for `key`, computed if it is not kept.

        Two threads that miss at once both compute it, and both get the value that was stored first.
        """
        with self._lock:
            if key in self._values:
                return cast(T, self._values[key])
        value = compute()
        with self._lock:
            return cast(T, self._values.setdefault(key, value))

    def clear(self) -> None:
        with self._lock:
            self._values.clear()


def load_arrays(path: Path, subject: str) -> Arrays | None:
    """What `save_arrays` stored for this `subject`. None if it is missing, stale or damaged."""
    unusable = suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)
    with unusable, path.open("rb") as file, np.load(file) as stored:
        if stored["subject"] == subject:
            return {name: stored[name] for name in stored.files if name != "subject"}
    return None


def save_arrays(path: Path, subject: str, arrays: Arrays) -> None:
    """Write the arrays with their `subject`, which identifies what they were computed from."""
    with replacing(path) as partial, partial.open("wb") as file:
        np.savez(file, allow_pickle=False, subject=subject, **arrays)


def cached_arrays(
    path: Path,
    subject: str,
    compute: Callable[[], Arrays],
    save: Callable[[Path, str, Arrays], None] = save_arrays,
) -> Arrays:
    """Load the arrays, or compute and `save` them. In a read-only folder they are not saved."""
    if (arrays := load_arrays(path, subject)) is None:
        arrays = compute()
        with suppress(OSError):
            save(path, subject, arrays)
    return arrays
