"""Collections made straight from vectors, for tests that need no slides and no model."""

import numpy as np

from pathembed.slides.tiling import Tiling
from pathembed.store.collection import Collection
from pathembed.store.index.updating import update_index
from pathembed.store.recipe import Recipe
from pathembed.store.records import SlideInfo, Tiles
from pathembed.store.writer import writing


def recipe_for(dim, fingerprint="f" * 64):
    return Recipe("made-up", fingerprint, dim, source="made-up", tiling=Tiling())


def tiles_of(features):
    """Tiles of 224 px in rows of ten."""
    at = np.arange(len(features))
    coords = np.stack([at % 10, at // 10], axis=1) * 224
    return Tiles(np.asarray(features, np.float32), coords, np.full(len(features), 224))


def make_collection(folder, bags, metadata=None, *, kind="slide", index=False):
    """Store `bags` (vectors by slide id) with `metadata` (columns, and case_id, by slide id).

    With kind="patch" every bag is one row, and all share one file.
    """
    dim = next(iter(bags.values())).shape[1]
    groups = [list(bags)] if kind == "patch" else [[slide_id] for slide_id in bags]
    with writing(folder, "test", recipe_for(dim)) as writer:
        for ids in groups:
            writer.add(
                [
                    SlideInfo(
                        slide_id=name, case_id=name, kind=kind, tiles=len(bags[name]), mpp=0.5
                    )
                    for name in ids
                ],
                tiles_of(np.concatenate([bags[name] for name in ids])),
                runtime="test",
                precision="fp32",
                metadata={name: metadata[name] for name in ids if name in (metadata or {})},
            )
    collection = Collection(folder)
    if index:
        update_index(collection)
    return collection


def random_bags(sizes, dim=16, seed=0):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=(n, dim)).astype(np.float32) for name, n in sizes.items()}
