"""The compact index: keeping its parts up to the feature files, and searching them."""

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

from pathembed.arrays import Integers, Mask, Vectors
from pathembed.errors import BrokenIndexError, CollectionChangedError
from pathembed.index.parts import Part, plan_parts, read_parts, write_part
from pathembed.processes import WorkerPool
from pathembed.store.collection import Collection
from pathembed.store.listing import Listing, rows_of
from pathembed.store.records import StoredFile

if TYPE_CHECKING:
    from pathembed.index.codes import Codes

T = TypeVar("T")
log = logging.getLogger(__name__)
FAISS_APART = sys.platform == "darwin"
"""There, faiss and torch each bring an OpenMP library, and a process with both can crash."""
_PLACES_APART = 48
_ROWS_AT_ONCE = 2048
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
    from pathembed.index.codes import on_threads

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
    from pathembed.index.codes import on_threads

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
        # Searches use an outdated part until it is replaced, but `remove` must work on a full disk.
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
        # Files that a writer is changing have no part now, which a search must not call damage.
        catalogue.mark_pending(catalogue.keys_with_indexed_rows() - {file.key for file in newest})
    _keep_only(collection, kept)
    return kept


def _keep_only(collection: Collection, parts: Sequence[Part]) -> None:
    for path in set(collection.codes_folder.iterdir()) - {part.path for part in parts}:
        path.unlink()


class PartLookup:
    """The sound parts, for the files of which they hold the very version that is listed."""

    def __init__(self, parts: Sequence[Part], listing: Listing, faiss: Faiss) -> None:
        self._listing, self._faiss = listing, faiss
        held: set[int] = set()
        self._spans: list[tuple[Part, Integers, Integers]] = []
        self._representatives: dict[Path, tuple[Integers, NDArray[np.float16]]] = {}
        for part in parts:
            ours = {it.key for it in part.files if listing.files.get(it.key) == it} - held
            held |= ours
            self._spans.append((part, *self._spans_of(part, ours)))
        self.covered: Mask = np.isin(listing.file_keys, list(held))

    def _spans_of(self, part: Part, file_keys: set[int]) -> tuple[Integers, Integers]:
        """The part's rows as runs: each one's slide, or -1, and each one's length."""
        listing = self._listing
        slides = np.flatnonzero(np.isin(listing.file_keys, list(file_keys)) & (listing.tiles > 0))
        files = np.searchsorted(part.file_keys, listing.file_keys[slides])
        starts = part.file_starts[files] + rows_of(listing.first_ids[slides])
        edges = np.unique([0, part.rows, *starts, *(starts + listing.tiles[slides])])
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
        # A rare finding lies off its part's axes, so it may lead there and still look far away.
        own_places = np.concatenate([np.arange(it.shape[1]) * _PLACES_APART for it, _ in found])
        places = np.minimum(distances.argsort(axis=1).argsort(axis=1), own_places)
        order = np.argsort(places, axis=1, kind="stable")
        kept = np.take_along_axis((places < limit) & (ids >= 0), order, 1)
        return [row[it] for row, it in zip(np.take_along_axis(ids, order, 1), kept, strict=True)]

    def representatives(self) -> Iterator[tuple[Integers, Vectors]]:
        for part, owners, _ in self._spans:
            if part.path not in self._representatives:
                ids = part.representative_ids()
                live = np.isin(self._listing.owners(ids), owners[owners >= 0])
                self._representatives[part.path] = ids[live], part.representatives()[live]
            ids, vectors = self._representatives[part.path]
            for start in range(0, len(ids), _ROWS_AT_ONCE):
                some = slice(start, start + _ROWS_AT_ONCE)
                yield ids[some], vectors[some].astype(np.float32)
