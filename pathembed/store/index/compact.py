"""The compact index: keeping its parts in step with the feature files, and searching them."""

import logging
import sys
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import NDArray

from pathembed.errors import BrokenIndexError, CollectionChangedError
from pathembed.store.collection import Collection
from pathembed.store.index.parts import Part, plan_parts, read_parts, write_part
from pathembed.store.records import StoredFile
from pathembed.store.rows import rows_of
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Integers, Mask, Vectors
from pathembed.support.processes import WorkerPool

if TYPE_CHECKING:
    from pathembed.store.index.codes import Codes

T = TypeVar("T")
log = logging.getLogger(__name__)
FAISS_APART = sys.platform == "darwin"
"""On macOS faiss runs in a child, as a process with its OpenMP library and torch's can crash."""
# A part's nth nearest tile is ranked at most n times this, however far away it looks.
_PLACES_APART = 48
_ROWS_AT_ONCE = 2048
# The codes of each `Faiss`, by its name. They are global, so that a child process can keep them
# too.
_loaded: dict[str, dict[Path, "Codes"]] = {}


class Faiss:
    """Runs what needs faiss, in a child process if it must, and keeps the codes that it loads."""

    def __init__(self) -> None:
        self._name = uuid.uuid4().hex
        self._child = WorkerPool(1, None) if FAISS_APART else None
        self._forget = weakref.finalize(self, _loaded.pop, self._name, None)

    def run(self, job: Callable[[], T]) -> T:
        return self._child.call(job) if self._child else job()

    def load(self, parts: Sequence[Part]) -> dict[Path, BrokenIndexError]:
        """Keep these parts' codes and no others. Returns what is wrong with any of them."""
        return self.run(partial(_load, self._name, parts))

    def nearest(
        self, probes: Vectors, limit: int, wanted: Sequence[tuple[Part, Mask | None]]
    ) -> list[tuple[Vectors, Integers]]:
        return self.run(partial(_nearest, self._name, probes, limit, wanted))

    def close(self) -> None:
        self._forget()
        if self._child:
            self._child.close()


def _load(name: str, parts: Sequence[Part]) -> dict[Path, BrokenIndexError]:
    from pathembed.store.index.codes import on_threads

    before, after, faults = _loaded.get(name, {}), {}, {}

    def load(part: Part) -> None:
        try:
            after[part.path] = before.get(part.path) or part.codes()
        except BrokenIndexError as error:
            faults[part.path] = error

    on_threads(load, parts)
    _loaded[name] = after
    return faults


def _nearest(
    name: str, probes: Vectors, limit: int, wanted: Sequence[tuple[Part, Mask | None]]
) -> list[tuple[Vectors, Integers]]:
    from pathembed.store.index.codes import on_threads

    loaded = _loaded.setdefault(name, {})

    def search(asked: tuple[Part, Mask | None]) -> tuple[Vectors, Integers]:
        part, rows = asked
        if part.path not in loaded:  # A child was restarted, or has moved on to newer parts.
            loaded[part.path] = part.codes()
        distances, found = loaded[part.path].nearest(probes, limit, rows)
        return distances, np.where(found < 0, -1, part.ids(found))

    return on_threads(search, wanted)


def update_parts(
    collection: Collection, files: Sequence[StoredFile], progress: Callable[[int], object]
) -> list[Part]:
    """Make the parts hold `files` and no others. Returns the parts."""
    uncoded, kept = {file for file in files if file.rows}, []
    found, faults = read_parts(collection.codes_folder)
    for part in found:
        try:
            part.representative_ids()  # All that an update reads of a part that it keeps.
        except BrokenIndexError as error:
            faults.append(error)
            continue
        if uncoded.issuperset(part.files):
            uncoded.difference_update(part.files)
            kept.append(part)
    for fault in faults:
        log.warning("%s. It is rebuilt from the feature files.", fault)
    with collection.catalogue(write=True) as catalogue:
        # An outdated part usually serves searches until it is replaced. `remove` must work on a
        # full disk, so it deletes such parts first.
        if erasing := catalogue.setting("erasing"):
            catalogue.mark_pending(file.key for file in uncoded)
    if erasing:
        _keep_only(collection, kept)
    with closing(Faiss()) as faiss:
        for group in plan_parts(list(uncoded), kept):
            # If the writer has replaced one of these files, the next update plans anew.
            with suppress(CollectionChangedError):
                kept.append(faiss.run(partial(write_part, collection.folder, group)))
                progress(sum(file.rows for file in uncoded.intersection(group)))
    newest = {file: part.path for part in kept for file in part.files}
    kept = [part for part in kept if any(newest[file] == part.path for file in part.files)]
    with collection.catalogue(write=True) as catalogue:
        # Files that a writer is changing have no part now. Mark them, or a search would report that
        # as damage.
        catalogue.mark_pending(catalogue.keys_with_indexed_rows() - {file.key for file in newest})
    _keep_only(collection, kept)
    return kept


def _keep_only(collection: Collection, parts: Sequence[Part]) -> None:
    for path in set(collection.codes_folder.iterdir()) - {part.path for part in parts}:
        path.unlink()


class PartLookup:
    """Searches the undamaged parts, for the files whose present version they hold."""

    def __init__(self, parts: Sequence[Part], snapshot: Snapshot, faiss: Faiss) -> None:
        self._snapshot, self._faiss = snapshot, faiss
        held: set[int] = set()
        self._spans: list[tuple[Part, Integers, Integers]] = []
        self._representatives: dict[Path, tuple[Integers, NDArray[np.float16]]] = {}
        for part in parts:
            ours = {file.key for file in part.files if snapshot.files.get(file.key) == file} - held
            held |= ours
            self._spans.append((part, *self._spans_of(part, ours)))
        self.covered: Mask = np.isin(snapshot.file_keys, list(held))

    def _spans_of(self, part: Part, file_keys: set[int]) -> tuple[Integers, Integers]:
        """The part's rows as runs: each run's slide, or -1 if it has none now, and its length."""
        snapshot = self._snapshot
        slides = np.flatnonzero(np.isin(snapshot.file_keys, list(file_keys)) & (snapshot.tiles > 0))
        files = np.searchsorted(part.file_keys, snapshot.file_keys[slides])
        starts = part.file_starts[files] + rows_of(snapshot.first_ids[slides])
        edges = np.unique([0, part.rows, *starts, *(starts + snapshot.tiles[slides])])
        owners = np.full(len(edges) - 1, -1)
        owners[np.searchsorted(edges, starts)] = slides
        return owners, np.diff(edges)

    def nearest(self, probes: Vectors, limit: int, wanted: Mask) -> list[Integers]:
        asked = []
        for part, owners, lengths in self._spans:
            runs = wanted[owners] & (owners >= 0)
            if runs.any():
                asked.append((part, None if runs.all() else np.repeat(runs, lengths)))
        found = self._faiss.nearest(probes, limit, asked)
        distances, ids = map(np.hstack, zip(*found, strict=True))
        # A part's axes describe a rare finding badly, so it may be first in its part and still look
        # far away. Each part's leading tiles therefore get places of their own.
        own_places = np.concatenate([np.arange(rows.shape[1]) * _PLACES_APART for _, rows in found])
        places = np.minimum(distances.argsort(axis=1).argsort(axis=1), own_places)
        order = np.argsort(places, axis=1, kind="stable")
        kept = np.take_along_axis((places < limit) & (ids >= 0), order, 1)
        return [
            row[is_kept]
            for row, is_kept in zip(np.take_along_axis(ids, order, 1), kept, strict=True)
        ]

    def representatives(self) -> Iterator[tuple[Integers, Vectors]]:
        for part, owners, _ in self._spans:
            if part.path not in self._representatives:
                ids = part.representative_ids()
                live = np.isin(self._snapshot.owners(ids), owners[owners >= 0])
                self._representatives[part.path] = ids[live], part.representatives()[live]
            ids, vectors = self._representatives[part.path]
            for start in range(0, len(ids), _ROWS_AT_ONCE):
                some = slice(start, start + _ROWS_AT_ONCE)
                yield ids[some], vectors[some].astype(np.float32)
