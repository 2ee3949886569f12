"""A collection's table in Milvus: keeping it up to the feature files, and searching it.

Files are marked pending, inserted, flushed and then marked ready. Whatever is still pending at
the next start is deleted and inserted again, so a kill leaves neither gaps nor double rows.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from pathembed.arrays import Integers, Mask, Vectors, unit_rows
from pathembed.errors import BrokenIndexError, CollectionChangedError, CollectionError
from pathembed.index.milvus_table import MilvusTable
from pathembed.store.collection import Collection
from pathembed.store.listing import ROW_BITS, Listing, tile_ids
from pathembed.store.records import StoredFile

_FLOATS_PER_FLUSH, _FLOATS_AT_ONCE = 32_000_000, 8_000_000
# A table from another time lacks the newest files, or else has the wrong number of rows.
_NEWEST_COMPARED = 8


def update_table(
    collection: Collection,
    table: MilvusTable,
    listing: Listing,
    files: Sequence[StoredFile],
    chosen: Mapping[int, Integers],
    progress: Callable[[int], object],
) -> None:
    """Make the table hold `files` and no lost ones: the rows `chosen` by file key, or else all."""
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
            _insert(collection, table, listing, group, progress)
            group, floats = {}, 0


def _insert(
    collection: Collection,
    table: MilvusTable,
    listing: Listing,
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
                    slides = [listing.slides[at] for at in listing.owners(ids)]
                    insert(ids, collection.read_rows(file, some), slides)
                    progress(len(some))
            except CollectionChangedError:
                del counts[file.key]  # It stays pending, and the next update cleans up.
    table.flush()
    with collection.catalogue(write=True) as catalogue:
        catalogue.mark_indexed(counts, ready=True)


def require_table_as_recorded(
    collection: Collection, table: MilvusTable, *, every_file: bool = False
) -> dict[int, int]:
    """Refuse a table that does not hold what the catalogue says. Returns that: rows by file key.

    A file's first tile tells whether the table holds this version of it.
    """

    def recorded() -> tuple[dict[int, int], dict[int, int]]:
        with collection.catalogue() as catalogue:
            return catalogue.indexed_files(ready=True), catalogue.indexed_files(ready=False)

    ready, pending = recorded()
    with collection.catalogue() as catalogue:
        files = [it for it in catalogue.files().values() if ready.get(it.key)]
    held, expected = table.count(), sum(ready.values())
    fault = None
    if not expected <= held <= expected + sum(pending.values()):
        fault = f"holds {held:,} rows where {expected:,} are expected"
    elif stale := _stale(collection, table, files[0 if every_file else -_NEWEST_COMPARED :]):
        fault = f"does not hold the present version of {stale.name}"
    # A server's table may be written to meanwhile, and then it says nothing.
    if fault and (ready, pending) == recorded():
        raise BrokenIndexError(f"The index {fault}")
    return ready


def _stale(
    collection: Collection, table: MilvusTable, files: Sequence[StoredFile]
) -> StoredFile | None:
    held = table.vectors([file.key << ROW_BITS for file in files])
    for file in files:
        vector = held.get(file.key << ROW_BITS)
        # A feature file that is damaged or just replaced is no fault of the index.
        with suppress(CollectionError):
            stored = unit_rows(collection.read_rows(file, slice(1)).features[0])
            if vector is None or not np.allclose(vector, stored, atol=1e-5):
                return file
    return None


class TableLookup:
    """An open table of every tile."""

    def __init__(self, collection: Collection, table: MilvusTable, listing: Listing) -> None:
        self._collection, self._table, self._listing = collection, table, listing
        ready = require_table_as_recorded(collection, table)
        with collection.catalogue() as catalogue:
            dirty = {file.key for file in catalogue.files_with_dead_rows()}
            written = ready.keys() | catalogue.indexed_files(ready=False).keys()
        self._held = (ready.keys() & listing.files.keys()) - dirty
        self._stale = written - self._held
        self.covered: Mask = np.isin(listing.file_keys, list(self._held))

    def nearest(self, probes: Vectors, limit: int, wanted: Mask) -> list[Integers]:
        # Leaving out one case of 100,000 should not take a list of all the others.
        others = self.covered & ~wanted
        excluding = others.sum() < wanted.sum()
        found = self._table.search(
            unit_rows(probes),
            min(limit, int(self._listing.tiles[wanted].sum())),
            slide_keys=self._listing.keys[others if excluding else wanted].tolist(),
            excluding=bool(excluding),
            skip=self._stale,
        )
        # A server may have been given more files since the slides were listed.
        owners = map(self._listing.owners, found)
        return [ids[wanted[it] & (it >= 0)] for ids, it in zip(found, owners, strict=True)]

    def representatives(self) -> Iterator[tuple[Integers, Vectors]]:
        return iter(())

    def confirm(self) -> None:
        """Raise `CollectionChangedError` if a server's table lost rows during a search."""
        with self._collection.catalogue() as catalogue:
            if not self._held <= catalogue.indexed_files(ready=True).keys():
                raise CollectionChangedError("The index kept changing during the search.")
