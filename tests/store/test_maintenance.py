import shutil

import h5py
import numpy as np
import pytest

from pathembed.errors import CollectionError
from pathembed.store.collection import Collection
from pathembed.store.maintenance import check, info, reindex
from pathembed.store.removal import remove
from tests.support.collections import make_collection, random_bags


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(("kind", "rows"), [("slide", 5), ("patch", 1)])
def test_remove_leaves_nothing_of_a_patient(tmp_path, kind, rows):
    bags = random_bags({"slide-of-p1": rows, "other": rows})
    metadata = {"slide-of-p1": {"case_id": "patient-one", "diagnosis": "rare-sarcoma"}}
    collection = make_collection(tmp_path, bags, metadata, kind=kind, index=True)
    collection.pictures_folder.mkdir()
    collection.picture_path("slide-of-p1").write_bytes(b"picture-of-p1")
    traces = [bags["slide-of-p1"][0].tobytes(), b"of-p1", b"patient-one", b"rare-sarcoma"]
    assert all(trace in on_disk(tmp_path) for trace in traces)
    assert remove(tmp_path, ["patient-one"], cases=True) == ["slide-of-p1"]
    assert not any(trace in on_disk(tmp_path) for trace in traces)
    (left,) = collection.slides()
    np.testing.assert_array_equal(collection.read(left).features, bags["other"])
    assert info(tmp_path).indexed_tiles == rows
    assert check(tmp_path) == []


@pytest.mark.parametrize("kind", ["slide", "patch"])
def test_remove_erases_a_damaged_file_too(tmp_path, kind):
    make_collection(tmp_path, random_bags({"a": 1}), kind=kind)
    (path,) = tmp_path.glob("features/*")
    path.write_bytes(b"torn" + path.read_bytes()[4:])
    assert remove(tmp_path, ["a"]) == ["a"]
    assert not path.exists()


def test_an_unknown_id_removes_nothing(tmp_path):
    make_collection(tmp_path, random_bags({"a": 2}))
    with pytest.raises(CollectionError, match="no slide b, so nothing was removed"):
        remove(tmp_path, ["a", "b"])
    assert info(tmp_path).tiles == 2


def test_reindex_takes_in_a_file_from_elsewhere(tmp_path):
    make_collection(tmp_path / "one", random_bags({"a": 2}))
    make_collection(tmp_path / "two", random_bags({"b": 3}))
    shutil.copy(tmp_path / "two" / "features" / "b.h5", tmp_path / "one" / "features")
    assert reindex(tmp_path / "one") == 5


def test_check_finds_a_flipped_value_and_a_deleted_index(tmp_path):
    collection = make_collection(tmp_path, random_bags({"a": 20, "b": 2}), index=True)
    with h5py.File(tmp_path / "features" / "a.h5", "r+") as file:
        file["features"][3, 3] = 0
    shutil.rmtree(collection.index_folder)
    damaged, deleted = check(tmp_path)
    assert "features of a" in damaged
    assert "reindex" in deleted
    assert reindex(tmp_path) == 2
    assert info(tmp_path).lost == ["a"]


def test_a_folder_that_is_no_collection_is_left_alone(tmp_path):
    for command in (Collection, reindex, check):
        with pytest.raises(CollectionError, match="not a collection"):
            command(tmp_path)
    assert not list(tmp_path.iterdir())
