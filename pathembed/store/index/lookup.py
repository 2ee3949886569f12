"""Asking the index for candidates, and learning which slides it cannot answer for."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol, TypeVar

from pathembed.errors import BrokenIndexError, CollectionBusyError, ServerError
from pathembed.store.collection import Collection
from pathembed.store.index.compact import Faiss, PartLookup
from pathembed.store.index.milvus import connected, has_index, is_outdated, leasing, placement_of
from pathembed.store.index.milvus_index import TableLookup, require_table_as_recorded
from pathembed.store.index.milvus_table import MilvusTable
from pathembed.store.index.parts import Part, read_parts
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Integers, Mask, Vectors

T = TypeVar("T")
log = logging.getLogger(__name__)


class Lookup(Protocol):
    """An open index of any kind. It only proposes tiles, which the caller scores."""

    covered: Mask
    """Which of the snapshot's slides it holds in their present version. The others are scanned."""

    def nearest(self, probes: Vectors, limit: int, wanted: Mask) -> list[Integers]:
        """For each probe, the ids of the nearest tiles of some covered slides, nearest first."""

    def representatives(self) -> Iterator[tuple[Integers, Vectors]]:
        """The ids and approximate vectors of a few typical tiles of each slide, if it has any."""


class Index:
    """A collection's index, for any number of threads. Codes stay in memory until `close`."""

    def __init__(self, collection: Collection) -> None:
        self._collection = collection
        self._faiss: Faiss | None = None
        self._kept: tuple[object, PartLookup, list[BrokenIndexError]] | None = None
        self._opening = threading.Lock()

    def ask(self, snapshot: Snapshot, ask_index: Callable[[Lookup], T]) -> T | None:
        """Run `ask_index` on the open index. Returns None if the files must be scanned instead."""
        collection = self._collection
        try:
            if is_outdated(collection):
                raise BrokenIndexError("An earlier release built this index")
            if collection.codes_folder.exists():
                parts, faults = self._parts(snapshot)
                for fault in faults[:1]:
                    _warn(fault, "Some feature files are")
                return ask_index(parts)
            with ExitStack() as stack:
                if not (table := self._table(stack)):
                    return None
                answer = ask_index(lookup := TableLookup(collection, table, snapshot))
                lookup.confirm()
                return answer
        except (BrokenIndexError, ServerError) as error:
            _warn(error, "The feature files are")
            return None

    def close(self) -> None:
        with self._opening:
            faiss, self._faiss, self._kept = self._faiss, None, None
        if faiss:
            faiss.close()

    def _table(self, stack: ExitStack) -> MilvusTable | None:
        """The open table. None if there is none yet, or if Milvus Lite is busy or read-only."""
        try:
            if _indexed_keys(self._collection):
                return stack.enter_context(_reading(self._collection, "search"))
        except (CollectionBusyError, OSError) as error:
            log.debug("Scanning the feature files: %s", error)
        return None

    def _parts(self, snapshot: Snapshot) -> tuple[PartLookup, list[BrokenIndexError]]:
        with self._opening:
            state = snapshot, set(self._collection.codes_folder.glob("[!.]*"))
            if not (self._kept and self._kept[0] == state):
                self._faiss = self._faiss or Faiss()
                lookup, faults = self._load(snapshot, self._faiss)
                if faults:  # The indexer may have replaced a part just then.
                    lookup, faults = self._load(snapshot, self._faiss)
                self._kept = state, lookup, faults
            return self._kept[1:]

    def _load(self, snapshot: Snapshot, faiss: Faiss) -> tuple[PartLookup, list[BrokenIndexError]]:
        indexed = _indexed_keys(self._collection)
        parts, faults = read_parts(self._collection.codes_folder)
        damaged = faiss.load(parts)
        parts = [part for part in parts if part.path not in damaged]
        # A part knows where its files keep their rows, which spares opening each with HDF5.
        for write_id, address in (item for part in parts for item in part.addresses.items()):
            self._collection.reader.addresses.setdefault(write_id, address)
        lookup = PartLookup(parts, snapshot, faiss)
        faults += [*damaged.values(), *_unindexed_files(snapshot, indexed, parts)]
        return lookup, faults


def _indexed_keys(collection: Collection) -> set[int]:
    with collection.catalogue() as catalogue:
        return catalogue.keys_with_indexed_rows()


def _unindexed_files(
    snapshot: Snapshot, indexed: set[int], parts: list[Part]
) -> list[BrokenIndexError]:
    coded = {file for part in parts for file in part.files}
    files = (file for key, file in snapshot.files.items() if key in indexed and file not in coded)
    return [
        BrokenIndexError(f"The index does not hold the present version of {file.name}")
        for file in files
    ]


@contextmanager
def _reading(collection: Collection, purpose: str) -> Iterator[MilvusTable]:
    if not has_index(collection):
        raise BrokenIndexError("The index was deleted")
    with ExitStack() as stack:
        if not placement_of(collection).server:
            stack.enter_context(leasing(collection, purpose, wait_s=0))
        yield stack.enter_context(connected(collection, create=False))


def _warn(error: BrokenIndexError | ServerError, which: str) -> None:
    repair = "; `pathembed reindex` repairs it" if isinstance(error, BrokenIndexError) else ""
    log.warning("%s. %s scanned instead%s.", str(error).rstrip("."), which, repair)


def index_problem(collection: Collection) -> str | None:
    """Why the index cannot be used, with the fix. One that is in use is not checked."""
    indexed = _indexed_keys(collection)
    if not indexed or is_outdated(collection):
        return None
    try:
        with _reading(collection, "doctor") as table:
            parts, faults = read_parts(collection.codes_folder)
            for part in parts:
                part.arrays()
            if collection.codes_folder.exists():
                faults += _unindexed_files(collection.snapshot(), indexed, parts)
            if faults:
                raise faults[0]
            require_table_as_recorded(collection, table, every_file=True)
    except BrokenIndexError as error:
        return f"{str(error).rstrip('.')}. `pathembed reindex` rebuilds it."
    except ServerError as error:
        return str(error)
    except (CollectionBusyError, OSError) as error:
        log.debug("The index is not checked: %s", error)
    return None
