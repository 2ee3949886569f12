"""The index in Milvus: keeping its table in step with the feature files, and searching it.

Files are marked pending, inserted, flushed and then marked ready. Whatever is still pending at the
next start is deleted and inserted again, so a kill leaves neither gaps nor double rows.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from pathembed.errors import BrokenIndexError, CollectionChangedError, CollectionError
from pathembed.store.collection import Collection
from pathembed.store.index.milvus_table import MilvusTable
from pathembed.store.records import StoredFile
from pathembed.store.rows import ROW_BITS, tile_ids
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Integers, Mask, Vectors, unit_rows

_FLOATS_PER_FLUSH, _FLOATS_AT_ONCE = 32_000_000, 8_000_000
# Only the newest files are compared, since an outdated table either lacks those or has the wrong
# number of rows.
_NEWEST_COMPARED = 8


def update_table(
    collection: Collection,
    table: MilvusTable,
    snapshot: Snapshot,
    files: Sequence[StoredFile],
    chosen: Mapping[int, Integers],
    progress: Callable[[int], object],
) -> None:
    """Insert the `files` that the table lacks, and delete those that the catalogue has dropped.

    `chosen` holds the rows to insert, by file key. A file that is not in it is inserted whole.
    """
    with collection.catalogue(write=True) as catalogue:
        ready = catalogue.indexed_files(ready=True)
        gone = ready.keys() - catalogue.files().keys()
        obsolete = table.deleted_with(catalogue.indexed_files(ready=False).keys() | gone, ready)
        catalogue.mark_pending(obsolete)
    if obsolete:
        table.delete(obsolete)
        table.flush()
        with collection.catalogue(write=True) as catalogue:
            catalogue.unmark_indexed(obsolete)
    ready = require_table_as_recorded(collection, table)
    group: dict[StoredFile, Integers] = {}
    floats = 0
    for file in files:
        if file.key not in ready:
            group[file] = chosen.get(file.key, np.arange(file.rows))
            floats += len(group[file]) * collection.recipe.dim
        if group and (floats >= _FLOATS_PER_FLUSH or file is files[-1]):
            _insert(collection, table, snapshot, group, progress)
            group, floats = {}, 0


def _insert(
    collection: Collection,
    table: MilvusTable,
    snapshot: Snapshot,
    group: dict[StoredFile, Integers],
    progress: Callable[[int], object],
) -> None:
    counts = {file.key: len(rows) for file, rows in group.items()}
    with collection.catalogue(write=True) as catalogue:
        catalogue.mark_indexed(counts, ready=False)
    step = max(1, _FLOATS_AT_ONCE // collection.recipe.dim)
    with table.inserting() as insert:
        for file, rows in group.items():
            try:
                for start in range(0, len(rows), step):
                    some = rows[start : start + step]
                    ids = tile_ids(file.key, some)
                    slides = [snapshot.slides[at] for at in snapshot.owners(ids)]
                    insert(ids, collection.reader.read(file, some), slides)
                    progress(len(some))
            except CollectionChangedError:
                del counts[file.key]  # It stays pending, and the next update cleans up.
    table.flush()
    with collection.catalogue(write=True) as catalogue:
        catalogue.mark_indexed(counts, ready=True)


def require_table_as_recorded(
    collection: Collection, table: MilvusTable, *, every_file: bool = False
) -> dict[int, int]:
    """Check the table against the catalogue, and return the number of rows by file key.

    A file's first tile tells whether the table holds this version of it.
    """

    def recorded() -> tuple[dict[int, int], dict[int, int]]:
        with collection.catalogue() as catalogue:
            return catalogue.indexed_files(ready=True), catalogue.indexed_files(ready=False)

    ready, pending = recorded()
    with collection.catalogue() as catalogue:
        files = [file for file in catalogue.files().values() if ready.get(file.key)]
    held, expected = table.count(), sum(ready.values())
    fault = None
    if not expected <= held <= expected + sum(pending.values()):
        fault = f"holds {held:,} rows where {expected:,} are expected"
    elif stale := _first_stale_file(
        collection, table, files[0 if every_file else -_NEWEST_COMPARED :]
    ):
        fault = f"does not hold the present version of {stale.name}"
    # Another process may have written to a server's table meanwhile, and then a mismatch is no
    # fault.
    if fault and (ready, pending) == recorded():
        raise BrokenIndexError(f"The index {fault}")
    return ready


def _first_stale_file(
    collection: Collection, table: MilvusTable, files: Sequence[StoredFile]
) -> StoredFile | None:
    held = table.vectors([file.key << ROW_BITS for file in files])
    for file in files:
        vector = held.get(file.key << ROW_BITS)
        # A feature file that is damaged or just replaced is no fault of the index.
        with suppress(CollectionError):
            stored = unit_rows(collection.reader.read(file, np.arange(1)).features[0])
            if vector is None or not np.allclose(vector, stored, atol=1e-5):
                return file
    return None


class TableLookup:
    """A `Lookup` in a Milvus table that holds every tile."""

    def __init__(self, collection: Collection, table: MilvusTable, snapshot: Snapshot) -> None:
        self._collection, self._table, self._snapshot = collection, table, snapshot
        ready = require_table_as_recorded(collection, table)
        with collection.catalogue() as catalogue:
            dirty = {file.key for file in catalogue.files_with_dead_rows()}
            written = ready.keys() | catalogue.indexed_files(ready=False).keys()
        self._held = (ready.keys() & snapshot.files.keys()) - dirty
        self._stale = written - self._held
        self.covered: Mask = np.isin(snapshot.file_keys, list(self._held))

    def nearest(self, probes: Vectors, limit: int, wanted: Mask) -> list[Integers]:
        # Leaving out one case of 100,000 should not take a list of all the others.
        others = self.covered & ~wanted
        excluding = others.sum() < wanted.sum()
        found = self._table.search(
            unit_rows(probes),
            min(limit, int(self._snapshot.tiles[wanted].sum())),
            slide_keys=self._snapshot.keys[others if excluding else wanted].tolist(),
            excluding=bool(excluding),
            skip=self._stale,
        )
        # A server may have been given more files since the slides were listed.
        owned = ((ids, self._snapshot.owners(ids)) for ids in found)
        return [ids[wanted[owners] & (owners >= 0)] for ids, owners in owned]

    def representatives(self) -> Iterator[tuple[Integers, Vectors]]:
        return iter(())

    def confirm(self) -> None:
        """Raise `CollectionChangedError` if a server's table lost rows during a search."""
        with self._collection.catalogue() as catalogue:
            if not self._held <= catalogue.indexed_files(ready=True).keys():
                raise CollectionChangedError("The index kept changing during the search.")
