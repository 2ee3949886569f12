"""How many of the exact top 10 the compact index finds among a collection's real vectors.

python benchmarks/recall.py COLLECTION [--queries 200]

The vectors are copied, and coded however few they are. Each query is a tile, less its own case.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from archive_data import TILE_PX, store

from pathembed.atlas import Atlas
from pathembed.retrieval.ranking import space_of
from pathembed.slides.geometry import Box
from pathembed.store.collection import Collection
from pathembed.store.index import updating
from pathembed.support.arrays import unit_rows

K = 10


def measure(collection, queries):
    slides = collection.slides()
    vectors = unit_rows(np.concatenate([collection.read(slide).features for slide in slides]))
    tiles = [(slide.slide_id, row) for slide in slides for row in range(slide.tiles)]
    cases = np.array([name for name, _ in tiles])
    asked = np.random.default_rng(0).choice(len(tiles), queries, replace=False)
    with Atlas(collection.folder) as searcher:
        for plain in (False, True):
            seen, right = (
                unit_rows(vectors - space_of(collection.snapshot(), plain=plain).centre),
                0,
            )
            for query in asked:
                name, row = tiles[query]
                scores = np.where(cases == name, -np.inf, seen @ seen[query])
                region = Box(row * TILE_PX, 0, TILE_PX, TILE_PX)
                hits = searcher.search(slide=name, region=region, k=K, plain=plain).hits
                found = {(hit.slide_id, hit.x // TILE_PX) for hit in hits}
                right += len(found & {tiles[at] for at in np.argsort(-scores)[:K]})
            ranking = "plain" if plain else "default"
            print(f"{vectors.shape}, {ranking}: recall@{K} {right / K / queries:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("collection", type=Path)
    parser.add_argument("--queries", type=int, default=200)
    options = parser.parse_args()
    real, cases = Collection(options.collection), {}
    for slide in real.slides():
        cases.setdefault(slide.case_id, []).append(real.read(slide).features)
    with tempfile.TemporaryDirectory() as folder:
        store(Path(folder), real.recipe.dim, ((n, np.vstack(it), {}) for n, it in cases.items()))
        updating.MOST_WHOLE_ROWS = 0
        updating.update_index(Collection(folder))
        measure(Collection(folder), options.queries)


if __name__ == "__main__":
    main()
