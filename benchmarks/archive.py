"""Indexing and searching millions of tiles, derived from the embeddings in a REAL collection.

python benchmarks/archive.py prepare WORK REAL... --slides 100 --dim 1024 [--findings 50]
python benchmarks/archive.py index WORK [--index full] [--milvus URI]
python benchmarks/archive.py search WORK [--queries 30] [--cold]
python benchmarks/archive.py peers WORK
python benchmarks/archive.py whole WORK [--queries 10] [--from-milvus 64]
python benchmarks/archive.py change WORK
python benchmarks/archive.py findings WORK [--queries 30]

Each step is a process of its own, so that the peak memory is that step's.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from timeit import timeit

import faiss
import h5py
import numpy as np
from archive_data import ORGANS, TILE_PX, Archive, organ_of, store

from pathembed.atlas import Atlas
from pathembed.retrieval.queries import MOST_STORED_TILES
from pathembed.retrieval.ranking import space_of
from pathembed.slides.geometry import Box
from pathembed.store.collection import Collection
from pathembed.store.index.compact import PartLookup
from pathembed.store.index.milvus import TOKEN_VARIABLE, connected, load_client
from pathembed.store.index.parts import read_parts
from pathembed.store.index.updating import update_index
from pathembed.store.maintenance import info, reindex
from pathembed.store.removal import remove
from pathembed.support.arrays import evenly, unit_rows

K = 10
QUERIES = 100
FINDING_TILES = 5
KINDS = {
    "tiles": {},
    "fifth": {"where": "grade=1"},
    "hundredth": {"where": "hundredth=1"},
    "by case": {"by": "case"},
}


def prepare(options):
    archive, count = Archive(options.real, options.dim), options.slides
    hosts = np.linspace(0, count - 1, options.findings).astype(int).tolist()
    findings = [archive.finding(number, FINDING_TILES + 1) for number in range(len(hosts))]
    # Real tiles that no slide draws on. Every other one asks about a new organ.
    queries = [
        archive.in_organ(tile, number % 2 * (1 + number // 2 % (ORGANS - 1)))
        for number, tile in enumerate(archive.held_out[:QUERIES])
    ]

    def made_up():
        yield "queries", np.array(queries + [tiles[-1] for tiles in findings]), {}
        for number in range(count):
            vectors = archive.slide(number, options.tiles, organ_of(number, count))
            metadata = {"grade": str(number % 5), "hundredth": str(number % 100)}
            if number in hosts:
                row = np.random.default_rng(number).integers(options.tiles - FINDING_TILES)
                vectors[row : row + FINDING_TILES] = findings[hosts.index(number)][:-1]
                metadata |= {"finding": str(hosts.index(number)), "finding_row": str(row)}
            yield f"s{number:05}", vectors, metadata

    store(options.work, options.dim, made_up())
    np.savez(options.work / "truth.npz", **best_of_each_slide(Collection(options.work)))


def cohort(collection):
    return [slide for slide in collection.slides() if slide.slide_id != "queries"]


def best_of_each_slide(collection):
    """For both rankings, each slide's K best rows and scores for every query, by NumPy alone."""
    queries = unit_rows(collection.read(collection.slides(["queries"])[0]).features)
    centres = {"default": space_of(collection.snapshot()).centre, "plain": 0}
    truth = {f"{ranking}_{what}": [] for ranking in centres for what in ("rows", "scores")}
    for slide in cohort(collection):
        vectors = unit_rows(collection.read(slide).features)
        for ranking, centre in centres.items():
            scores = unit_rows(queries - centre) @ unit_rows(vectors - centre).T
            rows = np.argpartition(scores, -K)[:, -K:].copy()
            truth[f"{ranking}_rows"].append(rows)
            truth[f"{ranking}_scores"].append(np.take_along_axis(scores, rows, 1))
    return truth


def expected(truth, slides, query, ranking, kind):
    rows, scores = (truth[f"{ranking}_{what}"][:, query] for what in ("rows", "scores"))
    if step := {"fifth": 5, "hundredth": 100}.get(kind):
        scores = np.where(np.arange(len(slides))[:, None] % step == 1, scores, -np.inf)
    if kind == "by case":
        scores = np.where(scores == scores.max(axis=1, keepdims=True), scores, -np.inf)
    best = [at for at in np.argsort(-scores, axis=None)[:K] if scores.flat[at] > -np.inf]
    return {(slides[at // K].slide_id, int(rows.flat[at])) for at in best}


def ask(atlas, query, **options):
    """The hits as slides and rows, and the seconds that they took."""
    started, region = time.perf_counter(), Box(query * TILE_PX, 0, TILE_PX, TILE_PX)
    hits = atlas.search(slide="queries", region=region, k=K, **options).hits
    return {(hit.slide_id, hit.x // TILE_PX) for hit in hits}, time.perf_counter() - started


def index(options):
    started = time.perf_counter()
    rows = reindex(options.work, milvus=options.milvus, index_mode=options.index)
    seconds, found = time.perf_counter() - started, info(options.work)
    size = sum(path.stat().st_size for path in (options.work / "index").rglob("*"))
    print(
        f"{found.index.form}: {rows:,} rows for {found.tiles:,} tiles in {seconds:.0f} s, "
        f"{found.tiles / seconds:,.0f} tiles/s, {size / 1e6:,.0f} MB in the folder"
    )
    if found.index.milvus:
        await_graph(found.index)
        print(f"With its HNSW graph built: {time.perf_counter() - started:.0f} s")


def await_graph(index):
    """A server scans new rows exactly until it has built their graph, which flatters recall."""
    from pymilvus import MilvusClient

    client = MilvusClient(index.milvus, token=os.environ.get(TOKEN_VARIABLE, ""))
    client.flush(index.table)
    while client.describe_index(index.table, "vector")["indexed_rows"] < index.covered_tiles:
        time.sleep(1)
    client.release_collection(index.table)
    client.load_collection(index.table)


def search(options):
    truth, slides = dict(np.load(options.work / "truth.npz")), cohort(Collection(options.work))
    with Atlas(options.work) as atlas:
        print(f"First query, which opens the index: {ask(atlas, 0)[1]:.2f} s", flush=True)
        for ranking in options.rankings:
            for kind in options.kinds:
                hits = wanted = cases = 0
                seconds = []
                for query in range(options.queries):
                    if options.cold:
                        drop_from_page_cache(options.work / "features")
                    found, took = ask(atlas, query, plain=ranking == "plain", **KINDS[kind])
                    right = expected(truth, slides, query, ranking, kind)
                    hits, wanted = hits + len(found & right), wanted + len(right)
                    cases += len(dict(found).keys() & dict(right).keys())
                    seconds.append(took)
                same_cases = f" ({cases / wanted:.3f} of the cases)" if kind == "by case" else ""
                print(
                    f"{ranking}, {kind}: recall@{K} {hits / wanted:.3f}{same_cases}, median "
                    f"{statistics.median(seconds):.3f} s, slowest {max(seconds):.3f} s",
                    flush=True,
                )


def drop_from_page_cache(folder):
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def median_seconds(call, arguments):
    return statistics.median(timeit(partial(call, it), number=1) for it in arguments)


def peers(options):
    """pathembed beside a NumPy scan, and beside faiss alone on the same codes."""
    work, collection = options.work, Collection(options.work)
    truth, slides = dict(np.load(work / "truth.npz")), cohort(collection)
    with Atlas(work) as atlas:
        found, took = ask(atlas, 0, exact=True)
        ours = median_seconds(partial(ask, atlas), range(options.queries))
    agrees = found == expected(truth, slides, 0, "default", "tiles")
    print(f"--exact: {took:.2f} s; it {'agrees' if agrees else 'DISAGREES'} with NumPy")
    queries = unit_rows(collection.read(collection.slides(["queries"])[0]).features)

    def scan(query):
        for slide in slides:
            with h5py.File(work / "features" / slide.file.name) as file:
                vectors = file["features"][()]
            np.partition(vectors @ query / np.sqrt(np.einsum("nd,nd->n", vectors, vectors)), -K)

    print(f"NumPy scan of the files: {median_seconds(scan, queries[:1]):.2f} s")
    codes = [part.codes() for part in read_parts(collection.codes_folder)[0]]
    faiss.omp_set_num_threads(1)
    bare = median_seconds(lambda it: [c.nearest(it[None], 100, None) for c in codes], queries[:30])
    print(f"faiss alone, on one thread: {bare:.3f} s. A whole query: {ours:.3f} s")
    command = [sys.executable, "-m", "pathembed", "search", "-c", work, "--slide", "queries"]
    command += ["--region", f"0,0,{TILE_PX},{TILE_PX}"]
    seconds = median_seconds(subprocess.check_output, [command] * 5)
    print(f"The command, from start to exit: {seconds:.2f} s")


def shortlist_from_milvus(collection, slide, limit):
    """Judge slides by the representatives that Lite finds, in place of the copy of them all."""
    tiles = unit_rows(collection.read(slide).features[evenly(slide.tiles, MOST_STORED_TILES)])

    def nearest(_):
        with connected(collection, create=False) as table:
            found = table.search(tiles, limit, slide_keys=(), excluding=False, skip=())
        ids = np.unique(np.concatenate(found))
        yield ids, collection.snapshot().vectors(ids)

    PartLookup.representatives = nearest


def whole(options):
    """Whole slides as queries, by case, against NumPy's mean of each query tile's best match."""
    collection = Collection(options.work)
    everyone = collection.slides()
    asking = cohort(collection)[:: len(everyone) // options.queries][: options.queries]
    centre = space_of(collection.snapshot()).centre
    tiles = np.concatenate(
        [
            collection.read(slide).features[evenly(slide.tiles, MOST_STORED_TILES)]
            for slide in asking
        ]
    )
    queries, means = unit_rows(unit_rows(tiles) - centre), []
    for slide in everyone:
        vectors = unit_rows(unit_rows(collection.read(slide).features) - centre)
        means.append((queries @ vectors.T).max(axis=1).reshape(len(asking), -1).mean(axis=1))
    right, seconds = 0, []
    with Atlas(options.work) as atlas:
        for slide, scores in zip(asking, np.transpose(means), strict=True):
            best = [everyone[at].slide_id for at in np.argsort(-scores) if everyone[at] != slide]
            if options.from_milvus:
                shortlist_from_milvus(collection, slide, options.from_milvus)
            started = time.perf_counter()
            hits = atlas.search(slide=slide.slide_id, by="case", k=K).hits
            seconds.append(time.perf_counter() - started)
            right += len({hit.slide_id for hit in hits} & set(best[:K]))
    print(
        f"{right / K / len(asking):.3f} of the exact top {K}; the first query {seconds[0]:.2f} s, "
        f"median {statistics.median(seconds):.2f} s"
    )


def change(options):
    """Index a few more slides, one at a time. Then remove them, and one from a full part."""
    collection = Collection(options.work)
    first = cohort(collection)[0]
    vectors, added = collection.read(first).features, [f"new{number}" for number in range(8)]
    load_client()  # As `embed` does while it encodes.
    seconds = []
    for name in added:
        store(options.work, vectors.shape[1], [(name, vectors[::-1], {})])
        seconds.append(timeit(partial(update_index, collection), number=1))
    print(
        f"Adding a slide: median {statistics.median(seconds):.1f} s, slowest {max(seconds):.1f} s"
    )
    remove(options.work, added)
    command = [sys.executable, "-m", "pathembed", "remove", "-c", options.work, first.slide_id]
    print(
        f"`remove`, from start to exit: {median_seconds(subprocess.check_output, [command]):.1f} s"
    )
    store(options.work, vectors.shape[1], [(first.slide_id, vectors, first.metadata)])
    update_index(collection)


def findings(options):
    """A sixth tile of each finding is the query. One of the five among the results finds it."""
    truth, slides = dict(np.load(options.work / "truth.npz")), cohort(Collection(options.work))
    hosts = [slide for slide in slides if "finding" in slide.metadata]
    hosts = hosts[:: max(1, len(hosts) // options.queries)]
    missed = missed_by_exact = 0
    with Atlas(options.work) as atlas:
        for host in hosts:
            query, row = QUERIES + int(host.metadata["finding"]), int(host.metadata["finding_row"])
            planted = {(host.slide_id, row + step) for step in range(FINDING_TILES)}
            missed += not planted & ask(atlas, query)[0]
            missed_by_exact += not planted & expected(truth, slides, query, "default", "tiles")
    print(f"Of {len(hosts)} findings, {missed} are missed; exact search misses {missed_by_exact}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    steps = {it.__name__: it for it in (prepare, index, search, peers, whole, change, findings)}
    parser.add_argument("step", choices=steps)
    parser.add_argument("work", type=Path, help="a folder for the made-up collection")
    parser.add_argument("real", type=Path, nargs="*", help="collections of real embeddings")
    parser.add_argument("--slides", type=int, default=100)
    parser.add_argument("--tiles", type=int, default=10_000, help="of each slide")
    parser.add_argument("--dim", type=int, default=1024, help="the first so many real channels")
    parser.add_argument("--findings", type=int, default=0)
    parser.add_argument("--index", choices=["auto", "full"], default="auto")
    parser.add_argument("--milvus", default="lite")
    parser.add_argument("--queries", type=int, default=30)
    parser.add_argument("--rankings", nargs="+", default=["default", "plain"])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--from-milvus", type=int, help="representatives for each query tile")
    parser.add_argument("--cold", action="store_true", help="with no feature file in memory")
    options = parser.parse_args()
    steps[options.step](options)
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"Peak memory: {peak_kib * 1024 / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
