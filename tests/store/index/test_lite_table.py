import shutil
import signal
import threading

import numpy as np
import pytest

from pathembed.store.index.milvus import leasing
from pathembed.store.index.milvus_table import MilvusTable
from pathembed.store.index.updating import indexed_rows, update_index
from pathembed.store.removal import remove
from tests.support.collections import make_collection, random_bags
from tests.support.indexes import proposed

BAGS = random_bags({"a": 150, "b": 90, "c": 40})
QUERY = np.random.default_rng(5).normal(size=(1, 16)).astype(np.float32)


def exact_nearest(bags, count):
    rows = np.concatenate(list(bags.values()))
    cosines = rows @ QUERY[0] / np.linalg.norm(rows, axis=1)
    return sorted(rows[np.argsort(-cosines)[:count]].tolist())


def indexed_nearest(collection, count, ids=None):
    return proposed(collection, count, QUERY, ids)


@pytest.fixture
def collection(tmp_path):
    return make_collection(tmp_path, BAGS, index=True)


def test_the_index_finds_numpys_neighbours(collection):
    assert indexed_rows(collection) == 280
    assert indexed_nearest(collection, 10) == exact_nearest(BAGS, 10)
    assert indexed_nearest(collection, 10, ["c"]) == exact_nearest({"c": BAGS["c"]}, 10)


def test_rows_of_a_replaced_slide_are_never_returned(collection):
    newer = random_bags({"a": 20}, seed=1)
    make_collection(collection.folder, newer)
    assert indexed_nearest(collection, 10) == exact_nearest({"b": BAGS["b"], "c": BAGS["c"]}, 10)
    update_index(collection)
    assert indexed_nearest(collection, 500) == exact_nearest(BAGS | newer, 500)


def test_an_interrupted_update_leaves_no_double_rows(tmp_path, monkeypatch, caplog):
    collection = make_collection(tmp_path, BAGS)

    def interrupt(self):
        raise KeyboardInterrupt

    with monkeypatch.context() as killed, pytest.raises(KeyboardInterrupt):
        killed.setattr(MilvusTable, "flush", interrupt)
        update_index(collection)
    assert indexed_rows(collection) == 0
    update_index(collection)
    assert indexed_nearest(collection, 500) == exact_nearest(BAGS, 500)
    assert "rebuilt" not in caplog.text


def test_a_reader_does_not_wait_for_a_taken_index(collection):
    with leasing(collection, "index", wait_s=0):
        assert proposed(collection, 1) is None


@pytest.mark.parametrize("damage", ["deleted", "*.parquet", "*.json"])
def test_a_damaged_index_is_passed_over_and_rebuilt(collection, damage, caplog):
    if damage == "deleted":
        shutil.rmtree(collection.index_folder)
    else:
        for path in collection.index_folder.rglob(damage):
            path.write_bytes(b"torn")
    assert proposed(collection, 1) is None
    assert "scanned instead" in caplog.text
    update_index(collection)
    assert indexed_nearest(collection, 10) == exact_nearest(BAGS, 10)


def test_an_emptied_collection_takes_vectors_of_another_width(collection):
    remove(collection.folder, list(BAGS))
    bags = random_bags({"a": 5}, dim=8)
    collection = make_collection(collection.folder, bags, index=True)
    assert proposed(collection, 9) == sorted(bags["a"].tolist())


def test_ctrl_c_never_lands_inside_a_grpc_call(tmp_path, monkeypatch):
    """There it would leave the channel unable to close, and the write lock held."""
    from grpc import _channel

    collection, deadline, interrupts = make_collection(tmp_path, BAGS), _channel._deadline, []

    def interrupt(*arguments):
        assert threading.current_thread() is not threading.main_thread()
        interrupts.append(None)
        if len(interrupts) == 6:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return deadline(*arguments)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setattr(_channel, "_deadline", interrupt)
            update_index(collection)
    finally:
        signal.signal(signal.SIGINT, before)
    update_index(collection)
    assert indexed_nearest(collection, 500) == exact_nearest(BAGS, 500)
