import shutil

import h5py
import numpy as np
import pytest

from pathembed.errors import (
    CollectionBusyError,
    CollectionChangedError,
    RecipeError,
    UsageError,
)
from pathembed.store.collection import Collection
from pathembed.store.writer import Writer, writing
from tests.support.collections import make_collection, random_bags, recipe_for


def contents(folder):
    collection = Collection(folder)
    return {slide.slide_id: collection.read(slide).features for slide in collection.slides()}


def recover(folder):
    with writing(folder, "test"):
        pass


def test_a_feature_file_is_plain_hdf5_in_tridents_layout(tmp_path):
    bags = random_bags({"a.1": 12})
    make_collection(tmp_path, bags)
    with h5py.File(tmp_path / "features" / "a.1.h5") as file:
        np.testing.assert_array_equal(file["features"], bags["a.1"])
        assert (file["features"].dtype, file["coords"].dtype) == (np.float32, np.int64)
        assert file["coords"][11].tolist() == [224, 224]
        assert file["coords"].attrs["patch_size_level0"] == 224
        assert file["coords"].attrs["target_magnification"] == 20
        assert file.attrs["format_version"] == 4


def test_odd_ids_stay_apart_and_inside_the_folder(tmp_path):
    ids = ["007", "7", "../up", "p1/s", "p1%2Fs", ".hidden", "@patches-1", "é " * 200, "a'\"b"]
    bags = random_bags(dict.fromkeys(ids, 2))
    make_collection(tmp_path / "c", bags)
    recover(tmp_path / "c")
    np.testing.assert_equal(contents(tmp_path / "c"), bags)
    assert {path.parent.name for path in tmp_path.rglob("*.h5")} == {"features"}


def test_a_patch_embedded_anew_leaves_its_old_file(tmp_path):
    bags = random_bags({"a": 1, "b": 1, "c": 1})
    make_collection(tmp_path, bags, {"b": {"label": "kept"}}, kind="patch")
    newer = random_bags({"b": 1}, seed=1)
    make_collection(tmp_path, newer, kind="patch")
    recover(tmp_path)
    np.testing.assert_equal(contents(tmp_path), bags | newer)
    assert Collection(tmp_path).slides(["b"])[0].metadata == {"label": "kept"}
    stored = [list(h5py.File(path)["ids"].asstr()) for path in tmp_path.glob("features/*.h5")]
    assert sorted(stored) == [["a", "c"], ["b"]]


def test_a_file_written_but_not_catalogued_is_taken_in(tmp_path, monkeypatch):
    make_collection(tmp_path, random_bags({"a": 3}))
    newer = random_bags({"a": 5, "b": 2}, seed=1)
    with monkeypatch.context() as killed:
        killed.setattr(Writer, "register", lambda *arguments: None)
        make_collection(tmp_path, newer)
    with pytest.raises(CollectionChangedError, match="reindex"):
        contents(tmp_path)
    recover(tmp_path)
    np.testing.assert_equal(contents(tmp_path), newer)


def test_a_lost_catalogue_is_rebuilt_from_the_files(tmp_path, caplog):
    bags = random_bags({"a": 3, "blank": 0})
    make_collection(tmp_path, bags)
    for path in tmp_path.glob("catalogue.*"):
        path.unlink()
    recover(tmp_path)
    np.testing.assert_equal(contents(tmp_path), bags)
    assert "without the metadata" in caplog.text


def test_a_damaged_file_is_dropped_and_its_metadata_kept(tmp_path):
    bags = random_bags({"a": 50, "b": 2})
    make_collection(tmp_path, bags, {"a": {"case_id": "p1", "grade": "2"}})
    with h5py.File(tmp_path / "features" / "a.h5", "r+") as file:
        file["features"][7, 3] += 1
    recover(tmp_path)
    assert list(contents(tmp_path)) == ["b"]
    again = make_collection(tmp_path, {"a": bags["a"]}).slides(["a"])[0]
    assert (again.case_id, again.metadata) == ("p1", {"grade": "2"})


def test_a_copied_collection_opens_whole(tmp_path):
    bags = random_bags({"a": 3})
    make_collection(tmp_path / "here", bags)
    shutil.copytree(tmp_path / "here", tmp_path / "there?#", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "here")
    recover(tmp_path / "there?#")
    np.testing.assert_equal(contents(tmp_path / "there?#"), bags)


def test_blocks_give_only_the_wanted_patches(tmp_path):
    bags = random_bags(dict.fromkeys("abcde", 1))
    snapshot = make_collection(tmp_path, bags, kind="patch").snapshot()
    (ids,) = snapshot.blocks(np.array([False, True, False, True, False]))
    np.testing.assert_array_equal(snapshot.vectors(ids), np.concatenate([bags["b"], bags["d"]]))
    assert snapshot.owners(ids).tolist() == [1, 3]


def test_another_model_is_refused(tmp_path):
    make_collection(tmp_path, random_bags({"a": 1}))
    with (
        pytest.raises(RecipeError, match="cannot be mixed"),
        writing(tmp_path, "test", recipe_for(16, "0" * 64)),
    ):
        pass


def test_nan_is_refused_and_leaves_no_file(tmp_path):
    with pytest.raises(UsageError, match="NaN"):
        make_collection(tmp_path, {"a": np.full((2, 4), np.nan)})
    assert not list((tmp_path / "features").iterdir())


def test_a_second_writer_learns_who_holds_the_collection(tmp_path):
    make_collection(tmp_path, random_bags({"a": 1}))
    with writing(tmp_path, "embed"), pytest.raises(CollectionBusyError, match=r"`embed` \(process"):
        recover(tmp_path)
