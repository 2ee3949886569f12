"""Asking an index directly, and seeing what a search reads without it."""

from contextlib import closing

import numpy as np

from pathembed.index.lookup import Index
from pathembed.store.listing import Listing


def proposed(collection, limit, query=None, slide_ids=None):
    """The vectors of the tiles that the index proposes, sorted. None if it cannot be used."""
    listing = Listing(collection.slides())
    query = np.ones((1, collection.recipe.dim), np.float32) if query is None else query
    wanted = np.array([not slide_ids or it.slide_id in slide_ids for it in listing.slides])
    with closing(Index(collection)) as index:
        found = index.ask(listing, lambda it: it.nearest(query, limit, wanted & it.covered))
        return found and sorted(index.rows.vectors(listing.files, np.sort(found[0])).tolist())


def watch_scans(monkeypatch):
    """A list that gains the id of each slide that a search reads whole."""
    scanned, blocks = [], Listing.blocks

    def watched(listing, wanted, size):
        scanned.extend(listing.slides[at].slide_id for at in np.flatnonzero(wanted))
        return blocks(listing, wanted, size)

    monkeypatch.setattr(Listing, "blocks", watched)
    return scanned
