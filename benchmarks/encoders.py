"""Compare encoders by Mean-Acc on labelled patches, with clean, re-stained and tinted queries.

python benchmarks/encoders.py TABLE... [--encoders dinov2-small pathembed-small] [--most 1200]

A table has `path` and `label`. If it has `case_id`, a query finds only other cases. Each encoder is
compared with the first. The queries are changed as in `training.py`.
"""

import argparse
from contextlib import closing
from pathlib import Path

import numpy as np
from training import QUERIES, changed_tiles

from pathembed.export.encoder import ensure_exported
from pathembed.export.repository.entry import default_repository
from pathembed.retrieval.queries import model_inputs
from pathembed.serving.local import open_local
from pathembed.slides.images import load_image
from pathembed.stats.intervals import difference, mean_over_classes
from pathembed.support.arrays import numbered
from pathembed.tables.reading import read_table
from pathembed.training.comparison import RetrievalTask, score_retrieval
from pathembed.training.dataset import TileLabels, balanced_sample


def read_patches(table, most):
    """A sample with every class alike: each kind of its tiles, and their labels."""
    rows = read_table(table, needs=("path", "label")).rows
    classes = numbered(np.array([row["label"] for row in rows]))
    taken = balanced_sample(np.arange(len(rows)), classes, most, seed=1)
    cases = np.array([rows[at].get("case_id") or rows[at]["path"] for at in taken])
    tiles = np.stack([load_image(table.parent / rows[at]["path"]) for at in taken])
    kinds = {name: np.empty_like(tiles) for name in QUERIES}
    for case in np.unique(cases):
        for name, changed in changed_tiles(tiles[cases == case]).items():
            kinds[name][cases == case] = changed
    return kinds, TileLabels(cases, classes[taken], "label")


def right_hits(encoder, kinds, labels):
    """For each kind of query, how many of each query's ten hits have its class."""
    side = encoder.description.input_px
    vectors = {
        name: encoder.encode(model_inputs(tiles, side, rotations=False)[:, 0])
        for name, tiles in kinds.items()
    }
    task = RetrievalTask(labels, np.arange(len(labels.cases)))
    return {
        name: score_retrieval(task, vectors["clean"], queries).counts["mean_acc_restained"]
        for name, queries in vectors.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--encoders", nargs="+", default=["dinov2-small", "pathembed-small"])
    parser.add_argument("--most", type=int, default=1200, help="patches of each table")
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    for table in options.tables:
        kinds, labels = read_patches(table, options.most)
        print(f"{table}: {len(labels.cases)} patches of {len(set(labels.cases))} cases")
        first = None
        for name in options.encoders:
            entry = ensure_exported(name, default_repository())
            opened = open_local(
                entry, precision=options.precision, check_tiles=None, bulk=True, job_tiles=1000
            )
            with closing(opened) as encoder:
                counts = right_hits(encoder, kinds, labels)
            first = first or counts
            for kind, hits in counts.items():
                score = mean_over_classes(hits, labels.classes, labels.cases)[0]
                gains = mean_over_classes(hits - first[kind], labels.classes, labels.cases)
                print(f"  {name}, {kind}: {score:.2f}, {difference(gains):.2f} more", flush=True)


if __name__ == "__main__":
    main()
