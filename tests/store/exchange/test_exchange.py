import json
import os

import h5py
import numpy as np
import pytest
import torch
from click.testing import CliRunner

import pathembed
from pathembed.cli.main import main
from pathembed.errors import RecipeError, UsageError
from pathembed.store.collection import Collection
from pathembed.store.exchange.dumping import dump_features
from pathembed.store.exchange.importing import import_features
from pathembed.store.maintenance import info
from tests.support.collections import make_collection, random_bags

BAGS = random_bags({"a.1": 5, "007": 3})


def grid(count):
    return np.stack([np.arange(count) * 512, np.full(count, 1024)], axis=1)


def write_bag(folder, name, bag, tool):
    """A file as the tool itself writes it, of a slide at 0.25 µm/px."""
    folder.mkdir(exist_ok=True)
    if tool == "clam-pt":
        return torch.save(torch.from_numpy(bag), folder / f"{name}.pt")
    with h5py.File(folder / f"{name}.h5", "w") as file:
        if tool == "stamp":
            file["feats"], file["coords"] = bag.astype("f2"), grid(len(bag)).astype("f4") / 4
            file.attrs.update(extractor="uni", unit="um", tile_size_um=128, tile_size_px=224)
            return None
        file["features"], file["coords"] = bag, grid(len(bag))
        if tool == "trident":
            file["features"].attrs.update(name=name, encoder="uni_v1")
            file["coords"].attrs.update(
                patch_size=256, patch_size_level0=512, target_magnification=20, overlap=0
            )
    return None


@pytest.mark.parametrize("tool", ["trident", "clam-h5", "clam-pt", "stamp"])
def test_each_tools_files_come_in_and_go_out_the_same(tmp_path, tool):
    for name, bag in BAGS.items():
        write_bag(tmp_path / "in", name, bag, tool)
    done = import_features(tmp_path / "in", tmp_path / "c", slide_mpp=0.25, index=False)
    assert (done.embedded, done.runtime) == (2, tool.partition("-")[0])
    collection = Collection(tmp_path / "c")
    tiles = collection.read(collection.slides(["007"])[0])
    np.testing.assert_allclose(tiles.features, BAGS["007"], rtol=1e-3 if tool == "stamp" else 0)
    assert tiles.coords is None if tool == "clam-pt" else (tiles.coords == grid(3)).all()
    assert import_features(tmp_path / "in", tmp_path / "c", index=False).skipped == 2

    dump_features(tmp_path / "c", tmp_path / "out", format=tool)
    (path,) = (tmp_path / "out").rglob("a.1.*")
    if tool == "clam-pt":
        assert (torch.load(path).numpy() == BAGS["a.1"]).all()
        return
    with h5py.File(tmp_path / "in" / "a.1.h5") as theirs, h5py.File(path) as ours:
        assert dict(theirs.attrs).items() <= dict(ours.attrs).items()
        for name in theirs:
            assert (ours[name][()] == theirs[name][()]).all()
            assert dict(theirs[name].attrs).items() <= dict(ours[name].attrs).items()


@pytest.mark.parametrize("tool", ["trident", "clam", "stamp"])
def test_a_dump_carries_its_cases_and_labels_to_a_new_collection(tmp_path, tool):
    make_collection(tmp_path / "c", BAGS, {"007": {"case_id": "p1", "grade": "2"}})
    runner, out = CliRunner(), str(tmp_path / "out")
    assert runner.invoke(main, ["dump", out, "-c", tmp_path / "c", "--format", tool]).exit_code == 0
    arguments = ["import", out, "-c", tmp_path / "d", "--metadata", f"{out}/metadata.csv", "--json"]
    assert json.loads(runner.invoke(main, arguments).stdout)["tiles"] == 8
    summary = info(tmp_path / "d")
    assert (summary.slides[0].case_id, summary.slides[0].metadata) == ("p1", {"grade": "2"})
    assert summary.indexed_tiles == 8


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_bad_bags_fail_by_name_and_no_code_runs(tmp_path):
    folder = tmp_path / "in"
    odd = {"0-wide": np.ones((2, 9), "f4"), "nan": np.full((2, 16), np.nan, "f4")}
    for name, bag in (BAGS | odd | {"empty": np.empty(0, "f4")}).items():
        write_bag(folder, name, bag, "clam-pt")
    torch.save(Payload(tmp_path / "ran"), folder / "code.pt")
    torch.save(np.array([Payload(tmp_path / "ran")]), folder / "inside.pt")
    torch.save(np.array([1.0], object), folder / "objects.pt")
    (folder / "cut.h5").write_bytes(b"\x89HDF")
    done = import_features(folder, tmp_path / "c", index=False)
    reasons = {failure.path.stem: failure.reason for failure in done.failed}
    expected = {"0-wide": "9 wide", "nan": "NaN", "code": "never loaded", "cut": "not a readable"}
    expected |= {"inside": "never loaded", "objects": "never loaded"}
    assert reasons.keys() == expected.keys()
    assert all(phrase in reasons[name] for name, phrase in expected.items())
    assert (done.embedded, (tmp_path / "ran").exists()) == (3, False)


def test_imported_features_never_mix_with_others(tmp_path):
    write_bag(tmp_path / "in", "x", BAGS["007"], "trident")
    make_collection(tmp_path / "c", BAGS)
    with pytest.raises(RecipeError, match="made another way"):
        import_features(tmp_path / "in", tmp_path / "c")


def test_other_features_with_a_stored_id_replace_it_only_on_request(tmp_path):
    for name, bag in zip("AB", BAGS.values(), strict=True):
        write_bag(tmp_path / name, "1", bag, "trident")
        (tmp_path / f"{name}.csv").write_text(f"slide_id,case_id\n1,{name}\n")

    def imported(name, **options):
        table = tmp_path / f"{name}.csv"
        done = import_features(
            tmp_path / name, tmp_path / "c", metadata=table, index=False, **options
        )
        (slide,) = Collection(tmp_path / "c").slides()
        return len(done.failed), slide.case_id, slide.tiles

    assert imported("A") == (0, "A", 5)
    assert imported("B") == (1, "A", 5)
    assert imported("B", overwrite=True) == (0, "B", 3)


def test_an_import_does_not_write_over_its_own_source(tmp_path):
    write_bag(tmp_path / "features", "1", BAGS["007"], "stamp")
    with pytest.raises(UsageError, match="Choose another collection"):
        import_features(tmp_path / "features", tmp_path)


def save_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def save_tensors(path, **arrays):
    torch.save({"name": "a", **{key: torch.from_numpy(rows) for key, rows in arrays.items()}}, path)


@pytest.mark.parametrize("batch_axis", [False, True])
@pytest.mark.parametrize(
    ("suffix", "save"),
    [(".h5", save_hdf5), (".hdf5", save_hdf5), (".npz", np.savez), (".pth", save_tensors)],
)
def test_bags_as_scripts_save_them(tmp_path, suffix, save, batch_axis):
    bag, coords = BAGS["a.1"], grid(5)
    at = None if batch_axis else slice(None)
    (tmp_path / "in").mkdir()
    save(tmp_path / f"in/a{suffix}", features=bag[at], coords=coords[at])
    save(tmp_path / f"in/b{suffix}", uni=bag[1][at], coords=coords)
    np.save(tmp_path / "in/c.npy", bag[:2][at])
    np.save(tmp_path / "in/d.npy", np.array([Payload(tmp_path / "ran")]))
    (failure,) = import_features(tmp_path / "in", tmp_path / "c", index=False).failed
    assert "never loaded" in failure.reason and not (tmp_path / "ran").exists()
    a, b, c = map(Collection(tmp_path / "c").read, "abc")
    np.testing.assert_equal([a.features, a.coords], [bag, coords])
    np.testing.assert_equal([b.features, b.coords, c.features], [bag[1:2], None, bag[:2]])


def test_one_bag_under_two_names_is_named(tmp_path, caplog):
    for name, bag in {"a": BAGS["a.1"], "b": BAGS["a.1"], "c": -BAGS["a.1"]}.items():
        write_bag(tmp_path / "in", name, bag, "trident")
    import_features(tmp_path / "in", tmp_path / "c", index=False)
    assert caplog.messages[-1].endswith(": a = b")


def test_stamp_gets_what_its_loader_needs_and_made_up_places_do_not_come_back(tmp_path, caplog):
    for name in "abc":
        write_bag(tmp_path / "in", name, random_bags({name: 3}, seed=ord(name))[name], "clam-pt")
    (tmp_path / "t.csv").write_text("slide_id,case_id\na,p1\nb,p2\nc,p1\n")
    import_features(tmp_path / "in", tmp_path / "c", metadata=tmp_path / "t.csv", index=False)
    dump_features(tmp_path / "c", tmp_path / "out", format="stamp")
    assert "made-up coordinates" in caplog.text
    with h5py.File(tmp_path / "out/a.h5") as file:
        assert len(np.unique(file["coords"][()], axis=0)) == 3 and file.attrs["tile_size_um"] > 0
    table = (tmp_path / "out/metadata.csv").read_text().split()
    assert table == ["PATIENT,FILENAME", "p1,a.h5", "p1,c.h5", "p2,b.h5"]
    import_features(tmp_path / "out", tmp_path / "d", index=False)
    back = Collection(tmp_path / "d").read("a")
    assert back.coords is None and not back.size_px.any()


@pytest.mark.parametrize(
    ("ours", "dim", "theirs"),
    [
        ("uni2-h", 1536, "uni2"),
        ("prov-gigapath", 1536, "gigapath"),
        ("virchow", 2560, "virchow-full"),
        ("virchow2", 2560, "full-virchow2"),
        ("virchow2", 1280, "virchow2"),
        ("virchow2-cls", 1280, "virchow2"),
        ("conch_v1", 512, "conch"),
        ("conch_v15", 768, "conch1_5"),
        ("uni_v1", 1024, "uni"),
        ("hoptimus0", 1536, "h-optimus-0"),
    ],
)
def test_stamp_is_never_told_the_name_of_other_vectors(tmp_path, ours, dim, theirs):
    write_bag(tmp_path / "in", "a", np.ones((2, dim), "f4"), "clam-h5")
    import_features(tmp_path / "in", tmp_path / "c", encoder=ours, index=False)
    dump_features(tmp_path / "c", tmp_path / "out", format="stamp")
    with h5py.File(tmp_path / "out/a.h5") as file:
        assert file.attrs["extractor"] == theirs


@pytest.mark.parametrize("tool", ["slideflow", "tiatoolbox", "trident"])
def test_positions_in_a_second_file_come_with_their_bag(tmp_path, tool):
    (folder := tmp_path / "job" / "features_uni").mkdir(parents=True)
    bag, places = BAGS["a.1"], grid(5)
    if tool == "slideflow":
        torch.save(torch.from_numpy(bag), folder / "a.1.pt")
        np.savez(folder / "a.1.index.npz", places + 256)
    elif tool == "tiatoolbox":
        np.save(folder / "a.1.features.0.npy", bag)
        np.save(folder / "a.1.position.npy", np.hstack([places, places + 512]))
    else:
        torch.save(np.asfortranarray(bag), folder / "a.1.pt")
        (patches := folder.with_name("patches")).mkdir()
        with h5py.File(patches / "a.1_patches.h5", "w") as file:
            file["coords"] = places
    done = import_features(folder.parent, tmp_path / "c", index=False)
    assert (done.embedded, done.failed) == (1, [])
    tiles = Collection(tmp_path / "c").read("a.1")
    assert np.array_equal(tiles.features, bag) and np.array_equal(tiles.coords, places)


@pytest.mark.parametrize("scale", [1e25, 1e-25])
def test_vectors_whose_squares_leave_float32_are_refused(tmp_path, scale):
    (tmp_path / "bags").mkdir()
    for name, factor in (("good", 1), ("odd", scale)):
        with h5py.File(tmp_path / f"bags/{name}.h5", "w") as file:
            file["features"] = np.random.default_rng(0).normal(size=(5, 8)) * factor
    found = pathembed.import_features(tmp_path / "bags", tmp_path / "atlas", index=False)
    assert found.embedded == 1 and "must lie between" in found.failed[0].reason
