"""Whom a consult turns away, on a collection of labelled patches.

python benchmarks/consult.py COLLECTION [--label COLUMN] [--photos 200] [--strangers FOLDER...]

Tissue is judged without its own case. Each image in a folder of strangers is tried whole and in
four random crops.
"""

import argparse
from contextlib import closing
from pathlib import Path

import numpy as np
from retrieval_photos import photograph

from pathembed.export.repository.entry import default_repository
from pathembed.retrieval.novelty import NoveltyDetector, novelty_detector
from pathembed.retrieval.queries import QueryImage, cut_image
from pathembed.retrieval.query_encoding import QueryEncoder, is_blank
from pathembed.slides.images import load_image
from pathembed.store.collection import Collection

RANDOM = np.random.default_rng(7)


def with_crops(path):
    (pixels,) = cut_image(QueryImage(path), ())[1]
    yield path
    for _ in range(4):
        side = int(min(pixels.shape[:2]) * RANDOM.uniform(0.25, 1))
        top, left = (RANDOM.integers(length - side + 1) for length in pixels.shape[:2])
        yield pixels[top : top + side, left : left + side]


def made_up_strangers():
    def noisy(level, spread, side):
        return RANDOM.normal(level, spread, (side, side, 3)).clip(0, 255).astype(np.uint8)

    sides, pinks = (16, 32, 64, 128, 224, 500), (128, (200, 120, 180), (230, 180, 210))
    return {
        "even fields": [noisy(level, 3, side) for level in (0, 128, 240) for side in sides[3:]],
        "noise": [noisy(level, it, side) for level in pinks for it in (30, 90) for side in sides],
    }


def report(name, passed):
    print(f"{name}: {np.mean(passed):.1%} of {len(passed)} pass", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("collection", type=Collection)
    parser.add_argument("--label", default="label")
    parser.add_argument("--photos", type=int, default=200)
    parser.add_argument("--strangers", type=Path, nargs="*", default=[])
    options = parser.parse_args()
    collection, snapshot = options.collection, options.collection.snapshot()
    patches = snapshot.slides
    vectors = np.concatenate([snapshot.vectors(it[None]) for it in snapshot.first_ids])
    labels = np.array([patch.metadata[options.label] for patch in patches])
    judges = {it: novelty_detector(snapshot, it) for it in snapshot.case_numbers}

    blank = np.array([is_blank(load_image(Path(patch.path))) for patch in patches])
    known = [judges[it.case_id].knows(row[None]) for it, row in zip(patches, vectors, strict=True)]
    for label in sorted(set(labels)):
        ours = labels == label
        report(f"{label}, new patient", (known & ~blank)[ours])
        without = NoveltyDetector.fit(vectors[~ours], snapshot.cases[~ours])
        report(f"{label}, not in the atlas", (without.novelty(vectors[ours]) <= 1) & ~blank[ours])

    models = default_repository()
    with closing(
        QueryEncoder(collection, triton=None, device="auto", repository=models)
    ) as encoder:

        def passes(source, judge):
            part = encoder.of_image(QueryImage(source))
            return not part.blank and judge.knows(part.vectors, photo=part.view.photo)

        shown = [it for it in np.unique(labels) if blank[labels == it].mean() < 0.5]
        chosen = RANDOM.permutation(np.flatnonzero(np.isin(labels, shown)))[: options.photos]
        photos = ((photograph(load_image(Path(patches[at].path)), at), at) for at in chosen)
        report("photos of tissue", [passes(it, judges[patches[at].case_id]) for it, at in photos])
        strangers = made_up_strangers() | {
            folder.name: [it for path in sorted(folder.iterdir()) for it in with_crops(path)]
            for folder in options.strangers
        }
        judge = novelty_detector(snapshot)
        for name, sources in strangers.items():
            report(name, [passes(source, judge) for source in sources])


if __name__ == "__main__":
    main()
