"""Choosing the index's form and place, and bringing it in step with the feature files."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from pathembed.errors import BrokenIndexError, Message, ServerError, UsageError
from pathembed.store.collection import Collection
from pathembed.store.index.compact import update_parts
from pathembed.store.index.milvus import (
    LEASE_WAIT_S,
    LITE,
    Server,
    connected,
    erase,
    has_index,
    is_outdated,
    leasing,
    lite_table_name,
    on_server,
    placement_of,
    save_placement,
    server_for,
    server_uri,
)
from pathembed.store.index.milvus_index import update_table
from pathembed.store.index.milvus_table import REPRESENTATIVES
from pathembed.store.index.parts import Part
from pathembed.store.integrity import skipping_damaged
from pathembed.store.records import StoredFile
from pathembed.store.rows import ROW_BITS, rows_of
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Integers
from pathembed.support.progress import progress_bar

log = logging.getLogger(__name__)
MODES = ("auto", "full")
MOST_WHOLE_ROWS = 20_000
"""Past this many tiles, a search without a server goes through codes."""


def check_placement(milvus: str | None, mode: str | None) -> None:
    """Check the options of `place_index`, so that bad ones are refused before any work is done."""
    if milvus not in (None, LITE):
        server_uri(str(milvus))
    if mode not in (None, *MODES):
        raise UsageError(Message("{index_mode} takes {}, not {!r}.", " or ".join(MODES), mode))


def place_index(collection: Collection, milvus: str | None, mode: str | None) -> None:
    """Remember a server's address, or `lite`, and a mode. None leaves either as it is.

    The next `update_index` follows them. A server that is named must answer.
    """
    check_placement(milvus, mode)
    before = placement_of(collection)
    placement = before if mode is None else replace(before, full=mode == "full")
    if milvus == LITE:
        placement = replace(placement, server=None)
    elif milvus:
        uri, known = server_uri(milvus), before.server
        server = known if known and known.uri == uri else server_for(collection, uri)
        with on_server(server) as table:
            table.exists()
        placement = replace(placement, server=server)
    if placement != before:
        with leasing(collection, "index", wait_s=LEASE_WAIT_S):
            if placement.server != before.server or collection.codes_folder.exists():
                _erase_old_index(collection, before.server)
            save_placement(collection, placement)


def _erase_old_index(collection: Collection, server: Server | None) -> None:
    try:
        erase(collection)
    except ServerError as error:
        assert server
        log.warning("The table %s is left behind; drop it yourself. %s", server.table, error)
        with collection.catalogue(write=True) as catalogue:
            catalogue.unmark_indexed()


def update_index(
    collection: Collection, *, rebuild: bool = False, progress: Callable[[int], object] = int
) -> None:
    """Index what is new and drop what is gone. A damaged index is rebuilt.

    `progress` is called with the number of tiles of each finished step.
    """
    with leasing(collection, "index", wait_s=LEASE_WAIT_S):
        _claim_table(collection)
        if rebuild:
            erase(collection)
        update = partial(_update, collection, progress)
        try:
            skipping_damaged(collection, update)
        except BrokenIndexError as error:
            log.warning("%s. It is rebuilt from the feature files.", str(error).rstrip("."))
            erase(collection, keep_codes=True)
            skipping_damaged(collection, update)


def update_index_with_bar(collection: Collection, *, rebuild: bool, progress: bool) -> None:
    total = int(collection.snapshot().tiles.sum())
    with progress_bar(total=total, desc="Indexing", unit=" tiles", shown=progress) as bar:
        update_index(collection, rebuild=rebuild, progress=bar.update)


def indexed_rows(collection: Collection) -> int:
    """How many of the collection's tiles the index answers for, going by the catalogue."""
    return sum(file.rows for file in indexed_files(collection))


def indexed_files(collection: Collection) -> list[StoredFile]:
    if not has_index(collection) or is_outdated(collection):
        return []
    with collection.catalogue() as catalogue:
        files, ready = catalogue.files(), catalogue.indexed_files(ready=True)
    return [files[key] for key in ready if key in files]


def erases_in_place(collection: Collection) -> bool:
    """Whether an update erases a removed slide. Lite's table of all tiles keeps deleted rows."""
    if placement_of(collection).server:
        return True
    return lite_table_name(collection) == REPRESENTATIVES and not is_outdated(collection)


def _representative_rows(parts: Sequence[Part]) -> dict[int, Integers]:
    chosen: dict[int, Integers] = {}
    for part in parts:
        ids = part.representative_ids()
        chosen |= {file.key: rows_of(ids[ids >> ROW_BITS == file.key]) for file in part.files}
    return chosen


def _claim_table(collection: Collection) -> None:
    """Give a copied collection a table of its own, so that it cannot spoil its original's."""
    placement = placement_of(collection)
    if not (server := placement.server):
        return
    claimed = server_for(collection, server.uri, server.table)
    with on_server(server) as table:
        owner = table.owner()
        ours = server.belongs_to(collection, owner)
        if ours and claimed != server:
            table.create(collection.recipe.dim)
            table.claim(claimed.mark)
    if not ours:
        log.warning(
            "%s is a copy, so it gets a table of its own on %s. If the original is gone, drop "
            "the table %s.",
            *(collection.folder, server.uri, server.table),
        )
        erase(collection)
        claimed = server_for(collection, server.uri)
    if claimed != server:
        save_placement(collection, replace(placement, server=claimed))


def _update(collection: Collection, progress: Callable[[int], object], snapshot: Snapshot) -> None:
    # A file with a removed or damaged row is not indexed. Searches scan it until it is rewritten.
    listed = np.bincount(snapshot.file_keys, snapshot.tiles)
    files = [file for key, file in sorted(snapshot.files.items()) if listed[key] == file.rows]
    server = placement_of(collection).server
    coded = snapshot.tiles.sum() > MOST_WHOLE_ROWS and not server
    if coded != collection.codes_folder.is_dir() or is_outdated(collection):
        erase(collection)
    chosen: dict[int, Integers] = {}
    if coded:
        collection.codes_folder.mkdir(parents=True, exist_ok=True)
        only_representatives = lite_table_name(collection) == REPRESENTATIVES
        parts = update_parts(collection, files, progress if only_representatives else int)
        held = {file for part in parts for file in part.files}
        files = [file for file in files if file in held or not file.rows]
        if only_representatives:
            chosen, progress = _representative_rows(parts), int
    with connected(collection) as table:
        if server and table.owner() is None:
            table.claim(server.mark)
        update_table(collection, table, snapshot, files, chosen, progress)
