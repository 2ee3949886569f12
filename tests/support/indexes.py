"""Asking an index directly, and seeing what a search reads without it."""

from contextlib import closing

import numpy as np

from pathembed.store.index.lookup import Index
from pathembed.store.snapshot import Snapshot


def proposed(collection, limit, query=None, slide_ids=None):
    """The vectors of the tiles that the index proposes, sorted. None if it cannot be used."""
    snapshot = collection.snapshot()
    query = np.ones((1, collection.recipe.dim), np.float32) if query is None else query
    wanted = np.array([not slide_ids or it.slide_id in slide_ids for it in snapshot.slides])
    with closing(Index(collection)) as index:
        found = index.ask(snapshot, lambda it: it.nearest(query, limit, wanted & it.covered))
        return found and sorted(snapshot.vectors(np.sort(found[0])).tolist())


def watch_scans(monkeypatch):
    """A list that gains the id of each slide that a search reads whole."""
    scanned, blocks = [], Snapshot.blocks

    def watched(snapshot, wanted=None, size=None):
        if wanted is not None:
            scanned.extend(snapshot.slides[at].slide_id for at in np.flatnonzero(wanted))
        return blocks(snapshot, wanted, size)

    monkeypatch.setattr(Snapshot, "blocks", watched)
    return scanned
