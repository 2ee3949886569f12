"""How fast a large archive's diagnoses are learnt, and whether its index keeps the learnt ranking.

python benchmarks/learning.py WORK REAL [--slides 1000] [--tiles 10000] [--queries 20]

The archive is derived from the collection REAL, and kept in WORK. A slide's diagnosis is the
nearest of 12 real tiles to its mean, so many of its tiles do not show it.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from archive_data import Archive, store

from pathembed.atlas import Atlas
from pathembed.store.collection import Collection
from pathembed.store.index.updating import update_index
from pathembed.support.arrays import unit_rows

DIAGNOSES = 12


def prepare(archive, folder, slides, tiles):
    centre = archive.real.mean(axis=0)
    typical = unit_rows(archive.real[:DIAGNOSES] - centre)

    def slide(number):
        vectors = archive.slide(number, tiles, 0)
        diagnosis = np.argmax(typical @ (vectors.mean(axis=0) - centre))
        return f"s{number:05}", vectors, {"diagnosis": f"d{diagnosis}"}

    store(folder, archive.dim, map(slide, range(slides)))
    update_index(Collection(folder))


def timed(call, *query, **options):
    start = time.perf_counter()
    return call(*query, **options), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path)
    parser.add_argument("real", type=Path)
    parser.add_argument("--slides", type=int, default=1000)
    parser.add_argument("--tiles", type=int, default=10_000)
    parser.add_argument("--queries", type=int, default=20)
    options = parser.parse_args()
    archive = Archive([options.real], Collection(options.real).recipe.dim)
    if not options.work.exists():
        prepare(archive, options.work, options.slides, options.tiles)
    queries = archive.held_out[: options.queries]
    with Atlas(options.work) as searcher:
        searcher.search(queries[0])
        print(f"first consult: {timed(searcher.consult, queries[0])[1]:.2f} s")
        took = timed(searcher.consult, slide="s00001", region=(0, 0, 224, 224))[1]
        print(f"first consult of a stored tile: {took:.2f} s")
        for by in ("tile", "case"):
            recalls, seconds = [], []
            for query in queries:
                found, took = timed(searcher.search, query, by=by, learn="diagnosis")
                exact = searcher.search(query, by=by, learn="diagnosis", exact=True)
                got, wanted = ({(it.slide_id, it.x) for it in hits} for hits in (found, exact))
                recalls.append(len(got & wanted) / len(wanted))
                seconds.append(took)
            print(
                f"by {by}: recall {np.mean(recalls):.3f}, median {np.median(seconds):.2f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
