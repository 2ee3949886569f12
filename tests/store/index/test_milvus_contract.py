"""What every index must do, whether it is Milvus Lite, compact or a real server."""

import json
import shutil
import subprocess
import sys
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import openslide
import pytest

from pathembed.atlas import search
from pathembed.embedding.embed import embed
from pathembed.errors import ServerError
from pathembed.store.collection import Collection
from pathembed.store.index import milvus as reaching
from pathembed.store.index import parts, updating
from pathembed.store.index.milvus import TOKEN_VARIABLE, connected, on_server, placement_of
from pathembed.store.index.milvus_table import MilvusTable
from pathembed.store.index.updating import place_index, update_index
from pathembed.store.maintenance import check, info, reindex
from pathembed.store.removal import remove
from tests.support.collections import make_collection, random_bags
from tests.support.indexes import proposed, watch_scans
from tests.support.milvus import TOKEN, running_milvus
from tests.support.models import tiny_entry
from tests.support.searching import found, nearest, tile_box
from tests.support.slides import tissue_image, write_svs
from tests.support.triton import running_triton

ODD_ID = '病理 "x" or 1==1'
BAGS = random_bags({"a": 1500, "b": 900, ODD_ID: 400, "d": 300, "query": 3})
CASES = {"a": "one", "b": "one", ODD_ID: "two", "d": "three", "query": "query"}
METADATA = {name: {"case_id": case, "site": f"{len(name)}"} for name, case in CASES.items()}
ON_SERVER = pytest.param("server", marks=pytest.mark.isolated)
EXAMPLE = Path(__file__).parents[3] / "examples" / "stock_clients.py"
only_on_a_server = pytest.mark.parametrize("place", [ON_SERVER], indirect=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not find_spec("milvus"):
        pytest.skip("needs the Milvus server's wheel, which is for x86-64 Linux")
    folder = tmp_path_factory.mktemp("milvus")
    with running_milvus(folder) as running:
        yield running
    shutil.rmtree(folder)


@pytest.fixture(params=["lite", "compact", ON_SERVER])
def place(request, monkeypatch):
    """The value of `--milvus`."""
    if request.param == "compact":
        monkeypatch.setattr(updating, "MOST_WHOLE_ROWS", 100)
        monkeypatch.setattr(parts, "PART_ROWS", 1200)
    if request.param != "server":
        return "lite"
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    return request.getfixturevalue("server").uri


@pytest.fixture
def unindexed(tmp_path, place):
    collection = make_collection(tmp_path / "atlas", BAGS, METADATA)
    place_index(collection, place, None)
    return collection


@pytest.fixture
def collection(unindexed):
    update_index(unindexed)
    return unindexed


def assert_holds(collection, bags):
    rows = sorted(np.concatenate(list(bags.values())).tolist())
    assert proposed(collection, 16_000) == rows
    assert (info(collection.folder).indexed_tiles, check(collection.folder)) == (len(rows), [])


def ask(collection, **options):
    return found(
        search(collection.folder, slide="query", region=tile_box(1), plain=True, **options)
    )


def others(bags, *left_out):
    return {name: bag for name, bag in bags.items() if name not in ("query", *left_out)}


def test_searches_are_numpys_without_a_scan(collection, monkeypatch):
    scanned = watch_scans(monkeypatch)
    query = BAGS["query"][1]
    assert ask(collection) == nearest(others(BAGS), query, 10)
    assert ask(collection, where="site=1") == nearest(others(BAGS, ODD_ID), query, 10)
    assert ask(collection, by="case") == nearest(others(BAGS), query, 10, CASES)
    assert not scanned
    assert check(collection.folder) == []


def test_a_replaced_slide_and_a_removed_one_leave_no_rows(collection):
    newer = random_bags({"a": 700}, seed=1)
    make_collection(collection.folder, newer)
    assert ask(collection) == nearest(others(BAGS | newer), BAGS["query"][1], 10)
    update_index(collection)
    assert_holds(collection, BAGS | newer)
    remove(collection.folder, [ODD_ID])
    assert_holds(collection, {name: bag for name, bag in (BAGS | newer).items() if name != ODD_ID})


def test_an_interrupted_update_leaves_neither_gaps_nor_double_rows(unindexed, monkeypatch, caplog):
    def interrupt(self):
        raise KeyboardInterrupt

    with monkeypatch.context() as killed, pytest.raises(KeyboardInterrupt):
        killed.setattr(MilvusTable, "flush", interrupt)
        update_index(unindexed)
    assert ask(unindexed) == nearest(others(BAGS), BAGS["query"][1], 10)
    update_index(unindexed)
    assert_holds(unindexed, BAGS)
    assert "rebuilt" not in caplog.text


def test_rows_that_vanish_are_noticed_and_put_back(collection, caplog):
    if collection.codes_folder.exists():
        min(collection.codes_folder.iterdir()).unlink()
    else:
        with connected(collection) as table:
            table.delete([collection.slides(["a"])[0].file.key])
    assert "reindex" in check(collection.folder)[0]
    assert ask(collection) == nearest(others(BAGS), BAGS["query"][1], 10)
    assert "scanned instead" in caplog.text
    update_index(collection)
    assert_holds(collection, BAGS)


@pytest.mark.parametrize("place", ["lite", "compact"], indirect=True)
def test_an_index_from_before_a_slide_was_embedded_again_is_noticed(collection, tmp_path, caplog):
    shutil.copytree(collection.index_folder, tmp_path / "saved")
    remove(collection.folder, ["d"])
    newer = random_bags({"d": 300}, seed=1)
    newer["d"][7] = BAGS["query"][1]
    make_collection(collection.folder, newer, index=True)
    shutil.rmtree(collection.index_folder)
    shutil.copytree(tmp_path / "saved", collection.index_folder)
    assert ask(collection)[0] == ("d", 7)
    assert "present version of d.h5" in caplog.text
    assert "present version of d.h5" in check(collection.folder)[0]
    update_index(collection)
    assert_holds(collection, BAGS | newer)


@pytest.mark.parametrize("place", ["lite", ON_SERVER], indirect=True)
def test_stock_clients_find_an_embedded_tile(tmp_path, place):
    entry, atlas = tiny_entry(tmp_path / "models"), tmp_path / "atlas"
    slide = write_svs(tmp_path / "a.svs", tissue_image(1600, 1200, seed=1))
    options = {"encoder": "tiny", "repository": entry.path.parent, "precision": "fp32"}
    embed(slide, atlas, milvus=place, index_mode="full", **options)
    collection, index = Collection(atlas), info(atlas).index
    x, y = collection.read(collection.slides()[0]).coords[7].tolist()
    openslide.OpenSlide(slide).read_region((x, y), 0, (224, 224)).save(tmp_path / "tile.png")
    with running_triton(entry) as triton:
        command = [sys.executable, EXAMPLE, tmp_path / "tile.png", "--encoder", "tiny"]
        command += ["--triton", triton.grpc_url, "--table", index.table]
        command += ["--milvus", index.milvus or atlas / "index" / "milvus.db"]
        lines = subprocess.check_output(command, text=True).splitlines()
    assert len(lines) == 10
    assert lines[0].split("\t") == ["1.0000", "a", str(x), str(y)]


@only_on_a_server
def test_the_address_is_remembered_and_the_token_is_not(tmp_path, place, monkeypatch, caplog):
    collection = make_collection(tmp_path, BAGS, METADATA, index=True)
    command = [sys.executable, "-m", "pathembed"]
    subprocess.run([*command, "reindex", "-c", tmp_path, "--milvus", "127.0.0.1"], check=True)
    shown = json.loads(subprocess.check_output([*command, "info", "-c", tmp_path, "--json"]))
    assert (shown["index"]["milvus"], shown["indexed_tiles"]) == (place, shown["tiles"])
    assert not collection.index_folder.exists()
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(TOKEN.encode() in path.read_bytes() for path in files)

    with monkeypatch.context() as refused:
        refused.setenv(TOKEN_VARIABLE, "root:not-the-password")
        with pytest.raises(ServerError, match=TOKEN_VARIABLE) as raised:
            reindex(tmp_path)
        assert "not-the-password" not in str(raised.value)
    assert_holds(collection, BAGS)

    server = placement_of(collection).server
    reindex(tmp_path, milvus="lite")
    assert_holds(collection, BAGS)
    with on_server(server) as table:
        assert not table.exists()


@only_on_a_server
@pytest.mark.slow
def test_a_copy_never_touches_its_originals_table(collection, tmp_path):
    shutil.copytree(collection.folder, tmp_path / "copy")
    moved = Collection(collection.folder.rename(tmp_path / "moved"))
    remove(tmp_path / "copy", ["a"])
    assert_holds(Collection(tmp_path / "copy"), others(BAGS, "a") | {"query": BAGS["query"]})
    assert_holds(moved, BAGS)


@only_on_a_server
@pytest.mark.slow
@pytest.mark.parametrize("first", ["old", "atlas"])
def test_a_moved_collection_and_a_copy_in_its_place_never_share(collection, tmp_path, first):
    shutil.copytree(collection.folder.rename(tmp_path / "old"), tmp_path / "atlas")
    second = Collection(tmp_path / ("atlas" if first == "old" else "old"))
    remove(tmp_path / first, ["a"])
    assert ask(second) == nearest(others(BAGS), BAGS["query"][1], 10)
    remove(second.folder, ["b"])
    assert_holds(Collection(tmp_path / first), others(BAGS, "a") | {"query": BAGS["query"]})
    assert_holds(second, others(BAGS, "b") | {"query": BAGS["query"]})


@only_on_a_server
@pytest.mark.slow
def test_an_owners_quantised_index_is_kept_and_searched(collection, place, monkeypatch):
    from pymilvus import MilvusClient

    table = placement_of(collection).server.table
    with closing(MilvusClient(place, token=TOKEN)) as client:
        client.flush(table)
        client.release_collection(table)
        client.drop_index(table, "vector")
        quantised = {"index_type": "IVF_SQ8", "metric_type": "COSINE", "nlist": 64}
        client.create_index(table, client.prepare_index_params("vector", **quantised))
        update_index(collection)
        assert client.describe_index(table, "vector")["index_type"] == "IVF_SQ8"
    scanned = watch_scans(monkeypatch)
    assert ask(collection) == nearest(others(BAGS), BAGS["query"][1], 10)
    assert not scanned


@only_on_a_server
def test_an_outage_costs_neither_results_nor_the_index(collection, server, monkeypatch, caplog):
    monkeypatch.setattr(reaching, "_FIRST_CONTACT_S", 1)
    server.process.suspend()
    try:
        assert ask(collection) == nearest(others(BAGS), BAGS["query"][1], 10)
        assert "does not answer" in caplog.text
        for command in (
            partial(update_index, collection),
            partial(remove, collection.folder, ["d"]),
        ):
            with pytest.raises(ServerError, match="does not answer"):
                command()
    finally:
        server.process.resume()
    assert "interrupted" in check(collection.folder)[0]
    remove(collection.folder, ["d"])
    assert_holds(collection, others(BAGS, "d") | {"query": BAGS["query"]})
    assert "rebuilt" not in caplog.text
