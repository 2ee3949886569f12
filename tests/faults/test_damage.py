"""Flipped bits, lost catalogues and interrupted erasures."""

import shutil

import numpy as np
import pytest

import pathembed
from pathembed.errors import CollectionError, DamagedFileError, ModelError
from pathembed.export.repository.entry import CHECKSUMS_FILE, copy_entry
from pathembed.serving.local import open_local
from pathembed.store import removal
from pathembed.store.collection import Collection
from pathembed.store.index import updating
from pathembed.store.maintenance import check
from pathembed.store.writer import Writer
from tests.support.cohorts import needle_cohort
from tests.support.collections import make_collection, random_bags
from tests.support.commands import finish, start
from tests.support.damage import flip_bit, flip_vector, without_row_checksums
from tests.support.models import tiny_entry
from tests.support.namespace import on_a_read_only_disk
from tests.support.states import assert_index_is_whole, state_of

BAGS = random_bags({"a": 30, "b": 30, "c": 30})
PATCHES = random_bags({f"p{number}": 1 for number in range(5)})
METADATA = {"a": {"case_id": "patient-one", "grade": "rare-sarcoma"}, "b": {"grade": "2"}}


def found(folder, vector, **options):
    return {hit.slide_id for hit in pathembed.search(folder, vector, k=100, **options)}


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize("index", [None, "compact"])
@pytest.mark.parametrize("dataset", ["features", "coords", "size_px"])
def test_a_flipped_bit_is_left_out_and_named(tmp_path, caplog, monkeypatch, dataset, index, older):
    monkeypatch.setattr(updating, "MOST_WHOLE_ROWS", 10)
    make_collection(folder := tmp_path / "c", BAGS)
    if older:
        without_row_checksums(folder)
    if index:
        pathembed.reindex(folder)
    assert found(folder, BAGS["b"][0]) == set(BAGS)
    path = flip_vector(folder, "b", dataset)
    assert found(folder, BAGS["b"][0]) == {"a", "c"}
    assert caplog.messages[-1].endswith("does them again: b")
    assert "b" in pathembed.search(folder, BAGS["a"][5], k=1).caveat
    with pytest.raises(DamagedFileError):
        pathembed.search(folder, slide="b", region=(0, 0, 224, 224))
    done = pathembed.dump_features(folder, tmp_path / "out")
    assert [it.path.name for it in done.failed] == ["b.h5"] and not (tmp_path / "out/b.h5").exists()
    assert pathembed.open(folder).slide_vectors().index.tolist() == ["a", "c"]
    assert path == flip_vector(folder, "b", dataset)  # As if it were restored from a backup.
    assert found(folder, BAGS["b"][0]) == set(BAGS) and check(folder) == []


def test_a_flip_in_any_byte_of_a_row_is_noticed(tmp_path):
    bags = random_bags({"a": 3}, dim=4)
    collection = make_collection(tmp_path, bags)
    (slide,), expected = collection.slides(), collection.read("a")
    path = tmp_path / "features/a.h5"
    content = path.read_bytes()
    parts = (expected.features, expected.coords, expected.size_px)
    starts = [content.index(part.tobytes()) for part in parts]
    places = [
        start + at for start, part in zip(starts, parts, strict=True) for at in range(part.nbytes)
    ]
    for at in places:
        flip_bit(path, at, at % 8)
        with pytest.raises(DamagedFileError):
            collection.read(slide)
        flip_bit(path, at, at % 8)
    np.testing.assert_array_equal(collection.read(slide).features, bags["a"])


def test_a_damaged_patch_costs_no_other(tmp_path):
    make_collection(tmp_path, PATCHES, kind="patch")
    flip_vector(tmp_path, "p1")
    assert "features of p1 in" in check(tmp_path)[0]
    assert found(tmp_path, PATCHES["p0"]) == PATCHES.keys() - {"p1"}
    pathembed.remove(tmp_path, "p0")
    assert list(state_of(tmp_path)["slides"]) == ["p2", "p3", "p4"]
    assert pathembed.info(tmp_path).lost == ["p1"]
    assert PATCHES["p0"].tobytes() not in on_disk(tmp_path)


def test_classifiers_neither_learn_from_damage_nor_score_it(tmp_path, caplog):
    needle_cohort(folder := tmp_path / "c", cases=8)
    flip_vector(folder, "s03")
    result = pathembed.train_mil(
        folder, label="grade", by="slide", out=tmp_path / "m", folds=2, epochs=1
    )
    assert sum(result.classes.values()) == 15 and "again: s03" in caplog.text
    scores = finish(start("mil", "score", tmp_path / "m", "-c", folder), status=1)
    assert len(scores) == 15 and np.isfinite([it["probabilities"]["tumour"] for it in scores]).all()
    assert pathembed.score_slides(folder, tmp_path / "m", by="case").left_out == ["c01"]
    assert pathembed.reindex(folder) == pathembed.info(folder).tiles


@pytest.mark.parametrize("recorded", [True, False])
def test_a_flipped_bit_in_a_model_gives_no_vectors(tmp_path, monkeypatch, recorded):
    monkeypatch.setenv("PATHEMBED_CACHE", str(tmp_path / "cache"))
    entry = tiny_entry(tmp_path / "models")
    if not recorded:
        (entry.path / CHECKSUMS_FILE).unlink()
    open_local(entry, precision="fp32").close()
    flip_bit(entry.onnx_path, entry.onnx_path.stat().st_size // 2, 0)
    for use in (open_local, lambda it: copy_entry(it, tmp_path / "copies")):
        with pytest.raises(ModelError, match="do not match the checksums"):
            use(entry)


def test_a_shards_new_version_waits_beside_the_catalogued_one(cohort, tmp_path):
    slide = shutil.copy(cohort.inputs / "s00.svs", tmp_path / "c.svs")
    options = {"encoder": cohort.entry.path, "precision": "fp32"}
    inputs, atlas = [cohort.inputs / "s01.svs", slide], tmp_path / "atlas"
    pathembed.embed(inputs, atlas, **options)
    before = state_of(atlas)
    slide.touch()
    assert pathembed.embed(inputs, atlas, shard="0/1", **options).embedded == 1
    assert pathembed.embed(inputs, atlas, shard="0/1", **options).embedded == 0
    assert pathembed.search(atlas, slide="s01")[0].slide_id == "c" and check(atlas) == []
    assert pathembed.embed(inputs, atlas).skipped == 2
    assert state_of(atlas) == before and not list(atlas.glob("handover/*"))


def test_a_file_that_a_killed_writer_replaced_is_not_called_damaged(tmp_path, monkeypatch, caplog):
    make_collection(tmp_path, BAGS)
    monkeypatch.setattr(Writer, "register", lambda *_: None)
    make_collection(tmp_path, {"b": BAGS["b"]})
    assert found(tmp_path, BAGS["a"][0]) == {"a", "c"}
    assert caplog.messages[-1].endswith("until `pathembed reindex`: b")
    assert check(tmp_path) == ["b.h5 is newer than the catalogue. `pathembed reindex` takes it in."]


def test_a_lost_catalogue_comes_back_with_its_metadata(tmp_path, caplog):
    make_collection(folder := tmp_path / "c", BAGS, METADATA, index=True)
    (tmp_path / "t.csv").write_text("slide_id,case_id\nc,late\n")
    pathembed.update_metadata(folder, tmp_path / "t.csv")
    before = state_of(folder)
    (folder / "catalogue.sqlite").unlink()
    make_collection(folder, {"b": BAGS["b"]}, index=True)
    assert state_of(folder) == before and "restored from its copy" in caplog.text
    assert_index_is_whole(folder)


def test_without_a_copy_only_reindex_accepts_the_loss(tmp_path):
    make_collection(tmp_path, BAGS, METADATA, index=True)
    for path in tmp_path.glob("catalogue.*"):
        path.unlink()
    with pytest.raises(CollectionError, match="from a backup, or run `pathembed reindex`"):
        make_collection(tmp_path, {"b": BAGS["b"]})
    assert pathembed.reindex(tmp_path) == 90


@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.9])
def test_a_truncated_catalogue_is_restored_and_remove_erases_every_copy(tmp_path, kept):
    make_collection(tmp_path, BAGS, METADATA)
    before, path = state_of(tmp_path), tmp_path / "catalogue.sqlite"
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    for command in (pathembed.info, lambda it: pathembed.remove(it, "a"), state_of):
        with pytest.raises(CollectionError, match=r"damaged.*`pathembed reindex` restores"):
            command(tmp_path)
    assert "`pathembed reindex` restores" in check(tmp_path)[0]
    pathembed.reindex(tmp_path)
    assert state_of(tmp_path) == before
    pathembed.remove(tmp_path, "a")
    assert b"patient-one" not in on_disk(tmp_path) and b"rare-sarcoma" not in on_disk(tmp_path)
    path.unlink()
    assert pathembed.reindex(tmp_path) == 60 and Collection(tmp_path).slides("b")[0].metadata


def test_remove_deletes_strays_that_hold_the_slide_and_nothing_of_the_users(tmp_path, caplog):
    collection = make_collection(tmp_path, BAGS)
    theirs = ["pictures/a.corrected.geojson", "pictures/b.mine.json", "pictures/sub/x.jpg"]
    theirs += ["features/notes.txt", "features/@patches-torn.h5"]
    for name in [*theirs, "pictures/b.jpg"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine")
    for name in ("b (copy).h5", "b.h5.bak", "cut.h5", "a (copy).h5"):
        shutil.copy(
            tmp_path / f"features/{'a' if name[0] == 'a' else 'b'}.h5", tmp_path / "features" / name
        )
    flip_bit(tmp_path / "features/cut.h5", 0)
    pathembed.remove(tmp_path, "b")
    assert BAGS["b"][0].tobytes() not in on_disk(tmp_path)
    assert not collection.picture_path("b").exists() and "b.mine.json" in caplog.text
    assert all((tmp_path / name).exists() for name in [*theirs, "features/a (copy).h5"])


@pytest.mark.parametrize(("name", "cases"), [("a", False), ("patient-one", True)])
@pytest.mark.parametrize("then", ["the same", "a wrong id"])
def test_after_an_interrupted_remove(tmp_path, monkeypatch, name, cases, then):
    def interrupt(*_):
        raise KeyboardInterrupt

    collection = make_collection(tmp_path, BAGS, METADATA)
    collection.pictures_folder.mkdir()
    collection.picture_path("a").write_text("patient-one")
    with monkeypatch.context() as broken, pytest.raises(KeyboardInterrupt):
        broken.setattr(removal, "erase_derived", interrupt)
        pathembed.remove(tmp_path, name, cases=cases)
    if then == "the same":
        assert pathembed.remove(tmp_path, name, cases=cases) == ["a"]
    else:
        with pytest.raises(CollectionError, match="no slide B, so nothing was removed"):
            pathembed.remove(tmp_path, "B")
    assert b"patient-one" not in on_disk(tmp_path) and check(tmp_path) == []
    assert list(state_of(tmp_path)["slides"]) == ["b", "c"]


def test_a_read_only_collection_is_checked_and_searched(tmp_path):
    make_collection(folder := tmp_path / "c", BAGS, index=True)
    flip_vector(folder, "b")
    prefix = on_a_read_only_disk(folder)
    (problem,) = finish(start("doctor", "-c", folder, prefix=prefix), status=1)["problems"]
    assert "features of b" in problem
    hits = finish(start("search", "--slide=a", "--exact", "-c", folder, prefix=prefix))
    assert {hit["slide_id"] for hit in hits} == {"c"}
    for words in (["dump", folder / "out"], ["search", "--slide=a", f"--html={folder}/hits.html"]):
        message = finish(start(*words, "-c", folder, prefix=prefix), status=1)
        assert f"The folder {folder} cannot be written to" in message and ".partial" not in message
