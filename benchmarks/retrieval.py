"""Mean-Acc of each ranking that was considered, and of simulated phone photos.

python benchmarks/retrieval.py COLLECTION [--label COLUMN] [--queries 5000] [--photos 320]

Each query searches the tiles of the other cases. --photos needs a collection of patch images.
"""

import argparse
from pathlib import Path

import numpy as np
from retrieval_photos import photograph

from pathembed.atlas import Atlas
from pathembed.retrieval.held_out import labelled_tiles
from pathembed.retrieval.queries import QueryImage
from pathembed.retrieval.ranking import EXPANSION_TILES, expanded
from pathembed.slides.geometry import Box
from pathembed.slides.images import load_image
from pathembed.store.collection import Collection
from pathembed.store.selection import select
from pathembed.support.arrays import unit_rows


def mean_acc(counts, labels):
    return np.mean([np.mean(counts[labels == label]) for label in set(labels)])


def rankings(units, cases):
    centred = units - units.mean(axis=0)
    case_means = np.stack([units[cases == case].mean(axis=0) for case in range(cases.max() + 1)])
    variances, axes = np.linalg.eigh(np.cov(centred.T))
    whitened = centred @ (axes / (variances + 0.03 * variances.sum()) ** 0.25).astype(np.float32)
    yield "plain cosine", units, False
    yield "centred (default)", centred, False
    yield "centred, expanded", centred, True
    yield "centred on each case", units - case_means[cases], False
    yield "centred, mildly whitened", whitened, False


def compare_rankings(collection, label, count):
    snapshot = collection.snapshot()
    atlas, _ = labelled_tiles(select(snapshot, ()), label)
    cases = np.unique(atlas.case_ids, return_inverse=True)[1]
    asked = np.random.default_rng(0).permutation(len(atlas))[:count]

    def nearest(queries, vectors, k):
        scores = np.where(cases[asked, None] == cases, np.inf, -queries @ vectors.T)
        return np.argpartition(scores, k)[:, :k]

    for name, vectors, expand in rankings(atlas.vectors, cases):
        vectors = unit_rows(vectors)
        queries = vectors[asked]
        if expand:
            pairs = zip(queries, nearest(queries, vectors, EXPANSION_TILES), strict=True)
            queries = np.stack([expanded(query, vectors[rows]) for query, rows in pairs])
        same = atlas.labels[nearest(queries, vectors, 10)] == atlas.labels[asked, None]
        print(f"{name}: {mean_acc(same.sum(axis=1), atlas.labels[asked]):.2f}", flush=True)


def compare_photos(collection, label, count):
    patches = collection.slides()
    chosen = [patches[at] for at in np.random.default_rng(1).permutation(len(patches))[:count]]
    tiles = [load_image(Path(patch.path)) for patch in chosen]
    photos = [photograph(tile, seed) for seed, tile in enumerate(tiles)]
    kinds = {
        "clean patch": (tiles, {}),
        "photo, not cropped": ([QueryImage(it, Box(0, 0, 10_000, 10_000)) for it in photos], {}),
        "photo, cropped": (photos, {}),
        "photo, cropped, --expand": (photos, {"expand": True}),
        "photo, cropped, --rotations": (photos, {"rotations": True}),
    }
    labels = np.array([patch.metadata[label] for patch in chosen])
    with Atlas(collection.folder) as searcher:
        for name, (images, options) in kinds.items():
            counts = [
                searcher.search(image, where=f"case_id!={patch.case_id}", exact=True, **options)
                .diagnoses(label)
                .get(patch.metadata[label], 0)
                for image, patch in zip(images, chosen, strict=True)
            ]
            print(f"{name}: {mean_acc(np.array(counts), labels):.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("collection", type=Collection)
    parser.add_argument("--label", default="label")
    parser.add_argument("--queries", type=int, default=5000)
    parser.add_argument("--photos", type=int, default=0)
    options = parser.parse_args()
    compare_rankings(options.collection, options.label, options.queries)
    if options.photos:
        compare_photos(options.collection, options.label, options.photos)


if __name__ == "__main__":
    main()
