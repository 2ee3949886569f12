"""Collections past Lite's limits, which are lowered here to a few thousand tiles."""

import gc
import itertools
import os
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import pytest
from click.testing import CliRunner

from pathembed.atlas import Atlas, search
from pathembed.cli.main import main
from pathembed.errors import UsageError
from pathembed.retrieval import shortlist
from pathembed.store.collection import Collection
from pathembed.store.index import compact, parts, updating
from pathembed.store.index.milvus import connected, leasing
from pathembed.store.index.updating import update_index
from pathembed.store.maintenance import check, info, reindex
from pathembed.store.removal import remove
from tests.support.collections import make_collection
from tests.support.indexes import proposed, watch_scans
from tests.support.searching import found, nearest, tile_box

DIM = 256


def organ(number, slides, tiles=500):
    """Slides whose tiles vary along 60 directions that no other organ shares."""
    random = np.random.default_rng(number)
    axes = random.normal(size=(60, DIM)) / np.sqrt(np.arange(1, 61))[:, None]
    return {
        f"o{number}-{at}": (
            3 + random.normal(size=(tiles, 60)) @ axes + 0.1 * random.normal(size=(tiles, DIM))
        ).astype(np.float32)
        for at in range(slides)
    }


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(updating, "MOST_WHOLE_ROWS", 600)
    monkeypatch.setattr(parts, "PART_ROWS", 2000)
    monkeypatch.setattr(shortlist, "_FIRST_ROWS", 64)


def part_files(folder):
    return {path.name: path.read_bytes() for path in (folder / "index" / "codes").iterdir()}


def ask(folder, slide="o0-0", **options):
    return found(search(folder, slide=slide, region=tile_box(0), plain=True, **options))


def answer(bags, slide="o0-0", k=10):
    return nearest({name: it for name, it in bags.items() if name != slide}, bags[slide][0], k)


def test_a_growing_collection_is_compacted_and_new_organs_are_found(tmp_path, monkeypatch):
    make_collection(tmp_path, organ(0, 1), index=True)
    assert info(tmp_path).index.form == "full"
    make_collection(tmp_path, organ(1, 4), index=True)
    before = part_files(tmp_path)
    make_collection(tmp_path, organ(2, 3) | organ(3, 4), index=True)
    summary = info(tmp_path)
    assert (summary.index.form, summary.indexed_tiles, summary.tiles) == ("compact", 6000, 6000)
    assert len(before.keys() - part_files(tmp_path).keys()) == 1  # Only the small part.
    scanned = watch_scans(monkeypatch)
    with Atlas(tmp_path) as searcher:
        for slide, by, plain in itertools.product(["o1-0", "o3-3"], ["tile", "case"], [0, 1]):
            asked = {"slide": slide, "region": tile_box(7), "by": by, "plain": plain, "k": 5}
            hits = searcher.search(**asked).hits
            assert not scanned
            exact = searcher.search(**asked, exact=True)
            assert found(exact) == [(it.slide_id, it.y // 224 * 10 + it.x // 224) for it in hits]
            scanned.clear()


def test_slides_that_arrive_one_by_one_end_in_few_parts(tmp_path):
    bags = organ(0, 8, tiles=350)
    for name, bag in bags.items():
        collection = make_collection(tmp_path, {name: bag}, index=True)
    assert [part.rows for part in parts.read_parts(collection.codes_folder)[0]] == [1400, 1400]
    assert ask(tmp_path) == answer(bags)


def test_other_clients_find_each_slides_representatives_in_the_public_schema(tmp_path):
    from milvus_lite.server_manager import server_manager_instance
    from pymilvus import MilvusClient

    bags = organ(0, 3)
    bags["o0-1"][200:260] = organ(1, 1, tiles=60)["o1-0"] / 10 - 3
    make_collection(tmp_path, bags, index=True)
    path = str(tmp_path / "index" / "milvus.db")
    with closing(MilvusClient(path)) as client:
        client.load_collection(table := info(tmp_path).index.table)
        rows = client.query(table, "id >= 0", output_fields=["slide_id", "x", "y", "vector"])
    server_manager_instance.release_server(path)
    places = [(it["slide_id"], it["y"] // 224 * 10 + it["x"] // 224) for it in rows]
    assert {name for name, _ in places} == bags.keys() and len(rows) <= 3 * 12
    assert any(name == "o0-1" and 200 <= row < 260 for name, row in places)
    tiles = np.array([bags[name][row] for name, row in places])
    units = tiles / np.linalg.norm(tiles, axis=1, keepdims=True)
    np.testing.assert_allclose([it["vector"] for it in rows], units, atol=1e-6)


def test_full_keeps_whole_vectors_until_auto_is_asked_for(tmp_path):
    collection = make_collection(tmp_path, organ(0, 2, tiles=350))
    reindex(tmp_path, index_mode="full")
    make_collection(tmp_path, organ(1, 1, tiles=10), index=True)
    assert (info(tmp_path).index.form, info(tmp_path).index.table) == ("full", "tiles")
    with connected(collection) as table:
        assert table.count() == 710
    assert reindex(tmp_path, index_mode="auto") == 710
    assert (info(tmp_path).index.form, info(tmp_path).index.table) == ("compact", "representatives")


@pytest.mark.parametrize(
    "step", ["compact.write_part", "MilvusTable.delete", "MilvusTable.flush", "compact._keep_only"]
)
def test_a_kill_loses_nothing_and_doubles_nothing(tmp_path, step, caplog):
    bags = organ(0, 3, tiles=300)
    make_collection(tmp_path, bags, index=True)
    bags |= (newer := organ(1, 7, tiles=300) | {"o0-1": organ(0, 5, tiles=300)["o0-4"]})
    collection = make_collection(tmp_path, newer)
    script = f"""
import os, sys
from pathembed.store.index import compact, parts, updating
from pathembed.store.index.milvus_table import MilvusTable
updating.MOST_WHOLE_ROWS, parts.PART_ROWS = 600, 2000
step = {step}
{step} = lambda *arguments: (step(*arguments), os.kill(os.getpid(), 9))
updating.update_index(updating.Collection(sys.argv[1]))
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -9
    assert ask(tmp_path) == answer(bags)
    update_index(collection)
    assert proposed(collection, 9000) == sorted(np.concatenate(list(bags.values())).tolist())
    assert sum(part.rows for part in parts.read_parts(collection.codes_folder)[0]) == 3000
    assert (check(tmp_path), caplog.text) == ([], "")


def test_remove_erases_all_that_a_slide_shaped_and_keeps_the_other_parts(tmp_path):
    collection = make_collection(tmp_path, organ(0, 8), index=True)
    (file,) = (slide.file for slide in collection.slides(["o0-1"]))
    gone, kept = sorted(
        parts.read_parts(collection.codes_folder)[0], key=lambda part: file not in part.files
    )
    traces = [array.tobytes()[:4096] for array in gone.arrays("centre", "axes").values()]
    tables = list(collection.index_folder.rglob("*.parquet"))
    remove(tmp_path, ["o0-1"])
    left = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any(trace in left for trace in [*traces, b"o0-1", file.write_id.encode()])
    assert tables and not any(path.exists() for path in tables)
    assert kept.path.exists()
    assert (info(tmp_path).indexed_tiles, check(tmp_path)) == (3500, [])


def test_any_damage_to_a_part_costs_a_scan_of_its_slides_and_a_warning(
    tmp_path, monkeypatch, caplog
):
    bags = organ(0, 8)
    collection, scanned = make_collection(tmp_path, bags, index=True), watch_scans(monkeypatch)
    path = min(collection.codes_folder.iterdir())
    sound = path.read_bytes()
    flips = [
        sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :]
        for at in (2, sound.index(b"files") + 11, len(sound) // 2, len(sound) - 9)
    ]
    for damaged in [*flips, sound[:-1], b""]:
        path.write_bytes(damaged)
        assert ask(tmp_path) == answer(bags)
        assert "scanned instead" in caplog.text and len(scanned) in (3, 4)
        assert "reindex" in check(tmp_path)[0]
        caplog.clear(), scanned.clear()
    update_index(collection)
    assert check(tmp_path) == []


def test_damaged_representatives_do_not_stop_a_writer(tmp_path):
    collection = make_collection(tmp_path, organ(0, 8), index=True)
    for part in parts.read_parts(collection.codes_folder)[0]:
        ids = part.representative_ids()
        part.path.write_bytes(part.path.read_bytes().replace(ids.tobytes(), (ids + 1).tobytes()))
    remove(tmp_path, ["o0-1"])
    assert (info(tmp_path).indexed_tiles, check(tmp_path)) == (3500, [])


def test_a_searcher_follows_a_part_that_is_replaced_and_frees_its_codes(
    tmp_path, monkeypatch, caplog
):
    collection = make_collection(tmp_path, organ(0, 3), index=True)
    os.utime(tmp_path / "catalogue.sqlite", (1, 1))
    monkeypatch.setattr(shortlist, "_FLOATS_IN_A_QUICK_SCAN", 0)
    searcher = Atlas(tmp_path)
    searcher.search(slide="o0-0", region=tile_box(0))
    (old,), _ = parts.read_parts(collection.codes_folder)
    for file in old.files:
        parts.write_part(tmp_path, [file])
    old.path.unlink()
    assert len(searcher.search(slide="o0-0", by="case").hits) == 2
    assert not caplog.text
    codes = weakref.ref(next(iter(compact._loaded[searcher._index._faiss._name].values())))
    del searcher
    gc.collect()
    assert codes() is None


def test_a_damaged_table_is_rebuilt_without_coding_again(tmp_path):
    collection = make_collection(tmp_path, organ(0, 3), index=True)
    codes = {path: path.stat().st_mtime_ns for path in collection.codes_folder.iterdir()}
    for path in collection.index_folder.rglob("*.parquet"):
        path.write_bytes(b"torn")
    assert "reindex" in check(tmp_path)[0]
    update_index(collection)
    assert check(tmp_path) == []
    assert codes == {path: path.stat().st_mtime_ns for path in collection.codes_folder.iterdir()}


def test_a_few_odd_tiles_are_found_without_a_scan(tmp_path, monkeypatch):
    bags = organ(0, 20) | {"query": 2 * organ(5, 1, tiles=1)["o5-0"] - 3}
    bags["o0-13"][201:206] = bags["query"] + 0.1 * organ(6, 1, tiles=5)["o6-0"]
    make_collection(tmp_path, bags, index=True)
    scanned = watch_scans(monkeypatch)
    assert sorted(ask(tmp_path, "query", k=5)) == [("o0-13", row) for row in range(201, 206)]
    assert not scanned


def test_patches_that_share_a_file_are_filtered_replaced_and_removed(tmp_path, caplog):
    bags = {f"p{at:04}": row[None] for at, row in enumerate(organ(0, 1, tiles=1500)["o0-0"])}
    metadata = {name: {"grade": str(at % 50)} for at, name in enumerate(bags)}
    make_collection(tmp_path, bags, metadata, kind="patch", index=True)
    graded = {name: it for name, it in bags.items() if metadata[name]["grade"] == "0"}

    def best(**options):
        return [hit.slide_id for hit in search(tmp_path, slide="p0000", plain=True, **options).hits]

    assert best(where="grade=0") == [name for name, _ in answer(graded, "p0000")]
    first, second, *_ = best()
    bags[first] = -bags[first]
    make_collection(tmp_path, {first: bags[first]}, kind="patch")
    assert best() == [name for name, _ in answer(bags, "p0000")]
    update_index(Collection(tmp_path))
    assert (best(), caplog.text) == ([name for name, _ in answer(bags, "p0000")], "")
    remove(tmp_path, [second])
    del bags[second]
    assert best() == [name for name, _ in answer(bags, "p0000")]


@pytest.mark.parametrize("dim", [2, 6, 200])
def test_identical_tiles_and_narrow_vectors_are_coded(tmp_path, dim):
    make_collection(tmp_path, {name: np.ones((700, dim)) for name in "abc"}, index=True)
    assert ask(tmp_path, "a", k=3) == [("b", 0), ("b", 1), ("b", 2)]


def test_a_shortlist_that_never_settles_says_so_unless_a_scan_is_quick(tmp_path, monkeypatch):
    make_collection(tmp_path, {name: np.ones((700, 8)) for name in "abc"}, index=True)
    monkeypatch.setattr(shortlist, "LONGEST_SHORTLIST", 200)
    asked = {"slide": "a", "region": tile_box(0), "plain": True}
    assert search(tmp_path, **asked).caveat is None
    monkeypatch.setattr(shortlist, "_FLOATS_IN_A_QUICK_SCAN", 0)
    results = search(tmp_path, **asked)
    assert len(results.hits) == 10 and "may be missing" in results.caveat


def test_a_whole_slide_is_compared_with_the_likeliest_and_the_answer_says_so(tmp_path, monkeypatch):
    bags = {name: bag for number in range(6) for name, bag in organ(number, 4, tiles=100).items()}
    make_collection(tmp_path, bags, index=True)
    asked = {"slide": "o2-0", "by": "case", "k": 3}
    exact = search(tmp_path, **asked)
    monkeypatch.setattr(shortlist, "_FLOATS_IN_A_QUICK_SCAN", 0)
    results = search(tmp_path, **asked)
    assert found(results) == found(exact) and exact.caveat is None
    assert "the 15 likeliest of 23 cases" in results.caveat
    assert search(tmp_path, **asked, exact=True).caveat is None
    command = ["search", "-c", str(tmp_path), "--slide=o2-0", "--by=case", "-k3"]
    for option in ("--json", f"--html={tmp_path / 'hits.html'}"):
        assert (
            results.caveat.replace("`exact`", "--exact")
            in CliRunner().invoke(main, [*command, option]).stdout
        )
    assert "(--exact)" in (tmp_path / "hits.html").read_text()


def test_an_open_index_serves_threads_and_follows_changes_without_a_lock(tmp_path, monkeypatch):
    bags = organ(0, 3)
    collection = make_collection(tmp_path, bags, index=True)
    loaded, load = [], parts.Part.codes
    monkeypatch.setattr(parts.Part, "codes", lambda part: loaded.append(part) or load(part))

    def ask(searcher):
        return found(searcher.search(slide="o0-0", region=tile_box(0), plain=True))

    with Atlas(tmp_path) as searcher:
        with leasing(collection, "index", wait_s=0), ThreadPoolExecutor(3) as threads:
            assert list(threads.map(ask, [searcher] * 6)) == [answer(bags)] * 6
        bags |= (newer := {"o0-1": organ(0, 5)["o0-4"]})
        make_collection(tmp_path, newer)
        assert ask(searcher) == answer(bags)
        assert len(loaded) == 1
        remove(tmp_path, ["o0-2"])
        del bags["o0-2"]
        assert ask(searcher) == answer(bags)


def test_a_repacked_feature_file_is_read_through_hdf5(tmp_path):
    bags = organ(0, 3)
    make_collection(tmp_path, bags, index=True)
    with h5py.File(tmp_path / "features" / "o0-1.h5", "r+") as file:
        file["features"][:] = 0
        del file["features"]
        file.create_dataset("features", data=bags["o0-1"], compression="gzip")
    assert ask(tmp_path) == answer(bags)


def test_parts_of_version_1_are_searched_by_a_scan_until_the_next_write(tmp_path, caplog):
    shutil.unpack_archive(Path(__file__).parents[2] / "fixtures" / "index" / "v1.zip", tmp_path)
    collection = Collection(tmp_path)
    bags = {slide.slide_id: collection.read(slide).features for slide in collection.slides()}
    stored = {it: it.read_bytes() for it in collection.index_folder.rglob("*") if it.is_file()}
    assert ask(tmp_path, "a") == answer(bags, "a")
    assert "earlier release" in caplog.text
    assert (info(tmp_path).indexed_tiles, check(tmp_path)) == (0, [])
    assert all(path.read_bytes() == content for path, content in stored.items())
    update_index(collection)
    assert not (collection.index_folder / "parts").exists()
    assert proposed(collection, 9000) == sorted(np.concatenate(list(bags.values())).tolist())


def test_on_macos_faiss_stays_out_of_the_callers_process(tmp_path):
    bags = organ(0, 3)
    make_collection(tmp_path, bags)
    script = """
import sys
from pathembed.store.index import compact, updating
from pathembed import Box, search
from pathembed.store.maintenance import check, reindex
compact.FAISS_APART, updating.MOST_WHOLE_ROWS = True, 600
reindex(sys.argv[1])
hit = search(sys.argv[1], slide="o0-0", region=Box(0, 0, 224, 224), plain=True).hits[0]
print(hit.slide_id, hit.y // 224 * 10 + hit.x // 224, check(sys.argv[1]), "faiss" in sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert (run.stdout.split(), run.stderr) == ([*map(str, answer(bags)[0]), "[]", "False"], "")


@pytest.mark.parametrize(
    "uri", ["http://root:secret@host", "host?token=secret", "atlas.db", "ftp://host", "host:x", ""]
)
def test_an_address_with_a_secret_or_no_server_is_refused(tmp_path, uri):
    with pytest.raises(UsageError, match="`milvus") as raised:
        reindex(tmp_path, milvus=uri)
    assert "secret" not in str(raised.value)
