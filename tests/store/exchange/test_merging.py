"""`merge`, `relink`, and `import` of pathembed's own features."""

import shutil
from functools import partial

import h5py
import pytest
from PIL import Image

import pathembed
from pathembed.errors import RecipeError
from pathembed.store.collection import Collection
from tests.support.commands import finish, start
from tests.support.damage import flip_vector
from tests.support.models import tiny_entry
from tests.support.slides import tissue_image, tissue_texture, write_svs
from tests.support.states import assert_index_is_whole, state_of


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Two hospitals' collections, and the one that embedding both folders gives."""
    root = tmp_path_factory.mktemp("made")
    embed = partial(
        pathembed.embed, encoder=tiny_entry(root / "models").path, precision="fp32", index=False
    )
    for seed, name in enumerate(["north/a", "north/b", "south/c"]):
        write_svs(root / f"{name}.svs", tissue_image(700, 700, seed))
    for seed, name in enumerate("pq"):
        Image.fromarray(tissue_texture(64, 64, seed)).save(root / f"south/{name}.png")
    (root / "t.csv").write_text("slide_id,case_id,grade\na,n1,1\nb,n2,2\nc,s1,3\np.png,s2,4\n")
    for name in ("north", "south"):
        embed(root / name, root / f"{name}.atlas", metadata=root / "t.csv")
    embed([root / "north", root / "south"], root / "both", metadata=root / "t.csv")
    (root / "other").mkdir()
    shutil.copy(root / "south/c.svs", root / "other/a.svs")
    embed(root / "other", root / "other.atlas")
    embed(root / "other", root / "coarse.atlas", mpp=1)
    return root


@pytest.fixture
def north(made, tmp_path):
    return shutil.copytree(made / "north.atlas", tmp_path / "north")


def test_a_merge_equals_one_run_over_both(made, tmp_path):
    sources, atlas = [made / "north.atlas", made / "south.atlas"], tmp_path / "new"
    assert finish(start("merge", *sources, "-c", atlas))["embedded"] == 5
    assert state_of(atlas) == state_of(made / "both")
    assert_index_is_whole(atlas)
    assert pathembed.search(atlas, made / "south/q.png")[0].slide_id == "q.png"
    assert pathembed.merge(sources, atlas).skipped == 5
    assert pathembed.embed(made / "south", atlas).skipped == 3


def test_clashing_ids_other_recipes_and_damage_are_refused(made, north, tmp_path):
    before = state_of(north)
    with pytest.raises(RecipeError, match="tiled another way"):
        pathembed.merge(made / "coarse.atlas", north)
    (failure,) = pathembed.merge(made / "other.atlas", north, index=False).failed
    assert "under the id 'a'" in failure.reason and state_of(north) == before
    south = shutil.copytree(made / "south.atlas", tmp_path / "south")
    flip_vector(south, "p.png")
    (failure,) = pathembed.merge(south, north, index=False).failed
    assert "'p.png' are damaged" in failure.reason
    assert list(state_of(north)["slides"]) == ["a", "b", "c", "q.png"]


def test_a_slide_in_both_gains_columns_and_loses_none(made, north, tmp_path, caplog):
    copy = shutil.copytree(north, tmp_path / "copy")
    (tmp_path / "t.csv").write_text("slide_id,grade,age\na,9,61\n")
    pathembed.update_metadata(copy, tmp_path / "t.csv")
    pathembed.merge(copy, north, index=False)
    assert Collection(north).slides("a")[0].metadata == {"grade": "1", "age": "61"}
    assert "stay as they are here: a (grade)" in caplog.text


@pytest.mark.parametrize("dumped", [False, True])
def test_import_takes_our_own_features_of_the_same_recipe(made, north, tmp_path, dumped):
    folder = made / "south.atlas/features"
    if dumped:
        pathembed.dump_features(made / "south.atlas", folder := tmp_path / "dump")
        assert str(made).encode() not in (folder / "c.h5").read_bytes()
    done = pathembed.import_features(folder, north, metadata=made / "t.csv", slides=made / "south")
    assert (done.embedded, done.failed) == (3, [])
    assert state_of(north)["slides"] == state_of(made / "both")["slides"]
    assert Collection(north).slides("c")[0].path == str(made / "south/c.svs")
    assert pathembed.import_features(folder, north, index=False).skipped == 3
    with pytest.raises(RecipeError, match="tiled another way"):
        pathembed.import_features(made / "coarse.atlas/features", north)


def test_an_edited_dump_is_not_our_own(made, north, tmp_path):
    pathembed.dump_features(made / "south.atlas", tmp_path / "dump", slide_ids="c")
    with h5py.File(tmp_path / "dump/c.h5", "r+") as file:
        file["features"][0] *= 2
    (failure,) = pathembed.import_features(tmp_path / "dump", north, index=False).failed
    assert "changed since it was dumped" in failure.reason


def test_relink_follows_content_and_not_names(made, tmp_path):
    old, new, atlas = tmp_path / "old", tmp_path / "new", tmp_path / "atlas"
    shutil.copytree(made / "north", old)
    shutil.copy(made / "south/p.png", old)
    pathembed.embed(old, atlas, encoder=made / "models/tiny", index=False)
    before = state_of(atlas)
    (new / "deep").mkdir(parents=True)
    (old / "a.svs").rename(new / "deep/renamed.svs")
    (old / "p.png").rename(new / "p.png")
    (old / "b.svs").unlink()
    shutil.copy(made / "south/c.svs", new / "b.svs")
    assert "a, b, p.png are no longer" in pathembed.doctor(atlas).problems[0]
    report = finish(start("relink", new, "-c", atlas), status=1)
    assert (report["embedded"], report["skipped"]) == (2, 0)
    assert "has its name, and other content" in report["failed"][0]["reason"]
    paths = [slide.path for slide in Collection(atlas).slides()]
    assert paths == [str(new / "deep/renamed.svs"), str(old / "b.svs"), str(new / "p.png")]
    assert state_of(atlas) == before
    assert pathembed.embed([new / "deep", new / "p.png"], atlas, index=False).skipped == 2
