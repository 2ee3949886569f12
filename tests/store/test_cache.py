"""What is derived from a collection ends with its revision, or on disk with its features."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np

import pathembed
from pathembed.store.boxes import add_box
from pathembed.store.collection import Collection
from tests.support.collections import make_collection, random_bags


def relabel(collection, value):
    with collection.catalogue(write=True) as catalogue:
        catalogue.update_slide("a", {"site": value})


def test_every_write_raises_the_revision_and_no_read_does(tmp_path):
    collection = make_collection(tmp_path, random_bags({"a": 3, "b": 2}))
    writes = [
        lambda: relabel(collection, "lip"),
        lambda: relabel(collection, "jaw"),
        lambda: add_box(collection, collection.slides()[0], pathembed.Box(0, 0, 9, 9), "fat"),
        lambda: pathembed.remove(tmp_path, "b"),
        lambda: ((tmp_path / "catalogue.sqlite").unlink(), pathembed.reindex(tmp_path)),
    ]
    for write in writes:
        before = collection.snapshot()
        pathembed.search(tmp_path, np.ones(before.recipe.dim, np.float32))
        assert collection.snapshot() is before
        write()
        assert collection.snapshot().revision > before.revision
    assert [slide.metadata for slide in collection.slides()] == [{"site": "jaw"}]


def test_a_file_outlives_new_metadata_but_not_new_features(tmp_path):
    collection, calls = make_collection(tmp_path, random_bags({"a": 3})), []

    def compute():
        calls.append(1)
        return {"calls": np.array(len(calls))}

    def stored(given=None):
        return Collection(tmp_path).snapshot().stored("test-1", compute, given)["calls"]

    assert stored() == 1
    relabel(collection, "lip")
    assert stored() == 1
    make_collection(tmp_path, random_bags({"b": 3}))
    assert stored() == 2
    (tmp_path / "cache/test-1.npz").write_bytes(b"PK damaged")
    assert (stored(), stored(), stored("other")) == (3, 3, 4)


def test_an_earlier_catalogue_is_only_upgraded_by_a_write(tmp_path):
    def version():
        with closing(sqlite3.connect(tmp_path / "atlas/catalogue.sqlite")) as database:
            return database.execute("PRAGMA user_version").fetchone()[0]

    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/releases/4271a9c.zip", tmp_path)
    collection = Collection(tmp_path / "atlas")
    before = collection.snapshot()
    pathembed.search(collection.folder, slide="s00")
    assert version() == 2
    with collection.catalogue(write=True) as catalogue:
        catalogue.update_slide("s00", {})
    assert version() == 4 and collection.snapshot() is not before
    assert collection.slides() == before.slides
