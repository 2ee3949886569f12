"""What a tile that is a few percent too large or too small does to vectors and to retrieval.

python benchmarks/scale_tolerance.py KATHER_FOLDER SLIDE [--encoder dinov2-small] [--every 1]

SLIDE is real tissue. Its pixels are taken as a 40× scan's, whatever scale it states.
"""

import argparse
import csv
from contextlib import closing
from pathlib import Path

import numpy as np
from retrieval import mean_acc

from pathembed.export.encoder import ensure_exported
from pathembed.export.repository.entry import default_repository
from pathembed.export.repository.parity import row_cosines
from pathembed.serving.local import open_local
from pathembed.slides.images import load_image
from pathembed.slides.planning import plan_slide
from pathembed.slides.resampling import resize
from pathembed.slides.slide import open_slide
from pathembed.slides.tiling import Tiling
from pathembed.support.arrays import unit_rows

# Of Kather's 150 px, so that there is room on both sides: 2.9% less, exact, and 2.9% more.
SMALLER, EXACT, LARGER = 136, 140, 144


def compare_vectors(encoder, path):
    with open_slide(path, mpp=0.25) as slide:
        plan = plan_slide(slide, Tiling(overlap_px=56, min_tissue=0.5)).tiles

        def vectors(side_px, shift_px=0):
            corners = (plan.coords + (448 - side_px) // 2 + shift_px).tolist()
            tiles = [slide.read_region(x, y, side_px, side_px, 224, 224) for x, y in corners]
            return encoder.encode(np.stack(tiles))

        whole = vectors(448)
        others = {
            f"exact at {112 / side:.4f} µm/px": vectors(side) for side in (443, 456, 435, 461)
        }
        others["the same size, 4 px aside"] = vectors(448, 4)
    for name, other in others.items():
        cosines = row_cosines(whole, other)
        print(f"448 px against {name}: mean {cosines.mean():.3f}, min {cosines.min():.3f}")
    print(f"    over {len(plan)} tiles", flush=True)


def compare_retrieval(encoder, folder, every):
    with (folder / "metadata.csv").open() as file:
        rows = list(csv.DictReader(file))[::every]
    images = [load_image(folder / row["path"]) for row in rows]
    labels = np.array([row["label"] for row in rows])
    cases = np.unique([row["case_id"] for row in rows], return_inverse=True)[1]

    def vectors(side_px):
        crop = slice((150 - side_px) // 2, (150 + side_px) // 2)
        tiles = np.stack([resize(image[crop, crop], 224, 224) for image in images])
        return unit_rows(encoder.encode(tiles))

    def score(queries, atlas):
        centre = atlas.mean(axis=0)
        scores = unit_rows(queries - centre) @ unit_rows(atlas - centre).T
        nearest = np.argpartition(np.where(cases[:, None] == cases, np.inf, -scores), 10)[:, :10]
        return mean_acc((labels[nearest] == labels[:, None]).sum(axis=1), labels)

    smaller, exact, larger = map(vectors, (SMALLER, EXACT, LARGER))
    mixed = np.where(cases[:, None] % 2, smaller, larger)
    print(f"Mean-Acc, every slide exact: {score(exact, exact):.2f}")
    print(f"Half of the slides at each end of the tolerance: {score(mixed, mixed):.2f}")
    print(f"Queries at one end, the atlas at the other: {score(smaller, larger):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kather", type=Path)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--encoder", default="dinov2-small")
    parser.add_argument("--every", type=int, default=1, help="take every Nth of Kather's tiles")
    options = parser.parse_args()
    entry = ensure_exported(options.encoder, default_repository())
    with closing(open_local(entry, precision="fp32", job_tiles=5000)) as encoder:
        compare_vectors(encoder, options.slide)
        compare_retrieval(encoder, options.kather, options.every)


if __name__ == "__main__":
    main()
