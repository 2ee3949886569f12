"""A large made-up archive whose vectors are derived from the real embeddings of a collection.

A slide draws on three neighbourhoods of the real tiles. Each of its tiles lies between two real
neighbours, and is moved by real differences between other neighbours, so that the tiles vary as
much as real ones do. One more difference is shared by the whole slide, as a stain would be. The
last two fifths of the slides come from three "new organs", which have half their channels shuffled.
"""

import numpy as np

from pathembed.slides.tiling import Tiling
from pathembed.store.collection import Collection
from pathembed.store.recipe import Recipe
from pathembed.store.records import SlideInfo, Tiles
from pathembed.store.writer import writing
from pathembed.support.arrays import unit_rows

TILE_PX = 224
HELD_OUT = 400
NEIGHBOURS = 10
NEIGHBOURHOOD = 600
ORGANS = 4
# Averaging two tiles halves their variance; two differences of this weight put it back.
WEIGHT = np.float32(8**-0.5)


class Archive:
    def __init__(self, real, dim):
        """Several `real` collections of the same tiles are joined, for wider vectors."""
        features = np.hstack([unit_rows(_all_vectors(Collection(it))) for it in real])
        if features.shape[1] < dim:
            raise SystemExit(f"{real} has vectors of {features.shape[1]}, and {dim} are needed.")
        random = np.random.default_rng(0)
        features = unit_rows(random.permutation(features)[:8000, :dim])
        self.dim, self.held_out, self.real = dim, features[:HELD_OUT], features[HELD_OUT:]
        self.nearest = np.argsort(-self.real @ self.real.T, axis=1)[:, 1 : NEIGHBOURHOOD + 1]
        self.channels = np.tile(np.arange(dim), (ORGANS, 1))
        for channels in self.channels[1:]:
            moved = random.permutation(dim)[: dim // 2]
            channels[moved] = random.permutation(moved)

    def in_organ(self, vectors, organ):
        return vectors.take(self.channels[organ], axis=-1) if organ else vectors

    def slide(self, number, tiles, organ):
        random = np.random.default_rng([1, number])
        pool = self.nearest[random.integers(len(self.real), size=3)]
        anchors = pool[
            random.choice(3, tiles, p=[0.6, 0.3, 0.1]), random.integers(NEIGHBOURHOOD, size=tiles)
        ]
        vectors = (self.real[anchors] + self._neighbours(anchors, random)) / 2
        for _ in range(2):
            others = self.nearest[anchors, random.integers(NEIGHBOURHOOD // 3, size=tiles)]
            vectors += WEIGHT * (self.real[others] - self._neighbours(others, random))
        stain = random.integers(len(self.real), size=1)
        vectors += WEIGHT * (self.real[stain] - self._neighbours(stain, random))
        return self.in_organ(vectors, organ)

    def finding(self, number, tiles):
        """Tiles of one rare thing: a real tile that no slide draws on, with an eighth of its
        channels shuffled. They differ from each other half as much as real neighbours do."""
        random = np.random.default_rng([2, number])
        rare = self.held_out[-1 - number].copy()
        moved = random.permutation(self.dim)[: self.dim // 8]
        rare[moved] = rare[random.permutation(moved)]
        others = random.integers(len(self.real), size=tiles)
        return rare + WEIGHT * (self.real[others] - self._neighbours(others, random))

    def _neighbours(self, rows, random):
        return self.real[self.nearest[rows, random.integers(NEIGHBOURS, size=len(rows))]]


def _all_vectors(collection):
    return np.concatenate([collection.read(slide).features for slide in collection.slides()])


def organ_of(number, slides):
    return 0 if number < 0.6 * slides else 1 + number % (ORGANS - 1)


def store(folder, dim, slides):
    """Write `slides`: triples of an id, its vectors and its metadata. Tiles lie in one row."""
    recipe = Recipe("derived", "d" * 64, dim, source="derived", tiling=Tiling())
    with writing(folder, "benchmark", recipe) as writer:
        for name, vectors, metadata in slides:
            count = len(vectors)
            coords = np.column_stack([np.arange(count) * TILE_PX, np.zeros(count, np.int64)])
            writer.add(
                [SlideInfo(slide_id=name, case_id=name, kind="slide", tiles=count, mpp=0.5)],
                Tiles(vectors, coords, np.full(count, TILE_PX)),
                runtime="derived",
                precision="fp32",
                metadata={name: metadata},
            )
