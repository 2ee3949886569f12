"""Comparing two collections."""

import numpy as np

from pathembed.store.collection import Collection
from pathembed.store.maintenance import check, info
from tests.support.indexes import proposed


class CloseVectors(list):
    """Vectors that equal those of another run, which may have used another fp32 engine.

    The engine depends on the size of the job, and on the timings in the user's cache.
    """

    def __init__(self, vectors):
        super().__init__(vectors.tolist())

    def __eq__(self, other):
        ours, theirs = np.ravel(self), np.ravel(other)
        return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=0, atol=1e-5)


def state_of(folder):
    """All that a collection holds, less the names and keys that differ from run to run."""
    collection = Collection(folder)
    slides = {}
    for slide in collection.slides():
        tiles = collection.read(slide)
        coords = None if tiles.coords is None else tiles.coords.tolist()
        features = CloseVectors(tiles.features)
        slides[slide.slide_id] = (slide.case_id, slide.metadata, coords, features)
    catalogued = {slide.file.name for slide in collection.slides()}
    return {
        "slides": slides,
        "pictures": sorted(path.name for path in folder.glob("pictures/*")),
        "strays": sorted({path.name for path in folder.glob("features/*")} - catalogued),
        "partial": list(folder.rglob("*.partial")),
    }


def assert_same_vectors(folder, expected_folder, *, some=False):
    found, expected = state_of(folder)["slides"], state_of(expected_folder)["slides"]
    assert found and (some or found.keys() == expected.keys())
    for slide_id, (*_, features) in found.items():
        np.testing.assert_allclose(features, expected[slide_id][-1], atol=1e-5)


def assert_index_is_whole(folder):
    """The index itself gives back every row, and no more rows than the catalogue has."""
    collection, summary = Collection(folder), info(folder)
    assert summary.indexed_tiles == summary.tiles
    assert check(folder) == []
    assert len(proposed(collection, summary.tiles)) == summary.tiles
