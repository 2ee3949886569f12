"""Which inputs get a job. A later run never gives a slide another's identity, scale or tiles."""

import json
import os
import shutil

import pytest
from PIL import Image

from pathembed.errors import CollectionError
from pathembed.store.collection import Collection
from pathembed.store.maintenance import reindex
from pathembed.store.metadata import update_metadata
from tests.support.slide_formats import write_tiff
from tests.support.slides import glass_image, tissue_image, tissue_texture, write_svs


def table(folder, text):
    (folder / "t.csv").write_text(text)
    return folder / "t.csv"


def only_slide(atlas):
    (slide,) = Collection(atlas).slides()
    return slide


@pytest.mark.parametrize("shard", [None, "0/1"])
@pytest.mark.parametrize("theirs", ["features/a.h5", "pictures/figure.png", "index/notes.txt"])
def test_a_folder_with_other_peoples_files_is_not_adopted(run, slides, atlas, theirs, shard):
    (atlas / theirs).parent.mkdir(parents=True)
    (atlas / theirs).write_text("ours")
    for _ in range(2):
        with pytest.raises(CollectionError, match="Choose a new folder"):
            run(slides, shard=shard)
    assert (atlas / theirs).read_text() == "ours"


def test_an_annotated_slide_is_not_redone_without_its_regions(run, slides, atlas):
    ring = [[448, 448], [1120, 448], [1120, 896], [448, 896], [448, 448]]
    region = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}}
    (slides / "a.geojson").write_text(json.dumps(region))
    run(slides / "a.svs", annotations=slides)
    os.utime(slides / "a.svs", (1, 1))
    assert "had annotated regions" in run(slides / "a.svs").failed[0].reason
    assert run(slides / "a.svs", annotations=slides).embedded == 1
    assert only_slide(atlas).tiles == 6


def test_a_slide_whose_features_are_lost_keeps_its_id_and_scale(run, slides, atlas, tmp_path):
    run(table(slides, "path,mpp,case_id\na.svs,0.25,p1\n"))
    (atlas / "features" / "a.h5").unlink()
    shutil.copy(slides / "b.svs", tmp_path / "a.svs")
    assert "The id 'a' belongs to" in run(tmp_path / "a.svs").failed[0].reason
    assert run(slides / "a.svs").embedded == 1
    assert (only_slide(atlas).mpp, only_slide(atlas).case_id) == (0.25, "p1")


def test_a_given_scale_does_not_pass_to_a_new_scan(run, slides):
    run(table(slides, "path,mpp\na.svs,0.25\n"))
    write_svs(slides / "a.svs", tissue_image(1000, 1000, seed=5))
    assert "was given 0.25 µm/px" in run(slides / "a.svs").failed[0].reason


def test_a_stored_file_is_not_stored_again_under_another_id(run, slides, atlas):
    run(slides / "a.svs")
    assert (
        "stored already, as 'a'" in run(table(slides, "path,slide_id\na.svs,S1\n")).failed[0].reason
    )
    assert only_slide(atlas).slide_id == "a"


def test_a_path_joins_a_copy_of_a_slide_and_not_its_namesake(run, slides, atlas, tmp_path, caplog):
    run(slides)
    for name in ("a.svs", "b.svs"):
        shutil.copy(slides / "a.svs", tmp_path / name)
    join = update_metadata(atlas, table(tmp_path, "path,mpp\na.svs,0.25\nb.svs,0.5\n"))
    assert (list(join.values), join.rows_without_slide) == (["a"], ["b.svs"])
    assert "keep the scale they were tiled at" in caplog.text


def test_a_correction_outlasts_a_shards_older_note(run, slides, atlas):
    run(slides / "a.svs")
    run(slides / "a.svs", shard="0/1", metadata=table(slides, "slide_id,grade\na,old\n"))
    update_metadata(atlas, table(slides, "slide_id,grade\na,corrected\n"))
    reindex(atlas)
    assert only_slide(atlas).metadata == {"grade": "corrected"}


def test_a_copied_feature_file_does_not_take_over_a_namesake(run, atlas, tmp_path, caplog):
    for seed, collection in enumerate((atlas, tmp_path / "other")):
        (folder := tmp_path / str(seed)).mkdir()
        Image.fromarray(tissue_texture(150, 150, seed)).save(folder / "1.png")
        run(folder, collection=collection)
    shutil.copytree(tmp_path / "other" / "features", atlas / "features", dirs_exist_ok=True)
    reindex(atlas)
    assert only_slide(atlas).path == str(tmp_path / "0" / "1.png")
    assert "is not the image that has this id" in caplog.text


def stored(atlas):
    return {it.slide_id: (it.kind, it.tiles) for it in Collection(atlas).slides()}


@pytest.fixture
def cores(tmp_path):
    Image.fromarray(tissue_texture(672, 448)).save(tmp_path / "core.png")
    write_tiff(tmp_path / "region.tif", tissue_texture(672, 448, 1), tile=None)
    write_tiff(tmp_path / "patch.tif", tissue_texture(224, 224, 2), tile=None)
    (tmp_path / "list.csv").write_text("path,mpp\ncore.png,0.5\nregion.tif,\npatch.tif,\n")
    return tmp_path / "list.csv"


def test_a_scale_that_goes_unused_is_named(run, cores, atlas, caplog):
    run(cores)
    assert set(stored(atlas).values()) == {("patch", 1)}
    assert caplog.messages[-1].endswith("`as_slides`: core.png, region.tif")
    assert all("stored as the patch" in it.reason for it in run(cores, as_slides=True).failed)
    assert set(stored(atlas).values()) == {("patch", 1)}


def test_small_images_are_tiled_on_request_and_stay_so(run, cores, atlas, tmp_path):
    expected = {"core": ("slide", 6), "region": ("slide", 6), "patch": ("slide", 1)}
    run(cores, as_slides=True)
    (tmp_path / "region.tif").touch()
    assert (run(cores).embedded, stored(atlas)) == (1, expected)
    run([], like=atlas, collection=tmp_path / "like")
    assert stored(tmp_path / "like") == expected


def test_a_slide_without_tiles_has_its_true_cause(run, tmp_path, caplog):
    ring = [[0, 0], [100, 0], [100, 100], [0, 100]]
    images = {
        "a": tissue_texture(500, 500),
        "b": glass_image(500, 500),
        "c": tissue_texture(99, 99),
    }
    for name, pixels in images.items():
        write_svs(tmp_path / f"in/{name}.svs", pixels)
        (tmp_path / f"{name}.json").write_text(
            json.dumps({"type": "Polygon", "coordinates": [ring]})
        )
    assert run(tmp_path / "in", annotations=tmp_path).empty == ["a", "b", "c"]
    for cause in ("a.svs has tissue, but no annotated", "b.svs has no tissue", "c.svs is smaller"):
        assert cause in caplog.text


@pytest.mark.parametrize("make", [shutil.copy, os.link, os.symlink, os.rename])
@pytest.mark.parametrize("options", [{}, {"dry_run": True}])
def test_a_later_copy_is_named(run, slides, caplog, make, options):
    run(slides)
    assert "duplicates" not in caplog.text
    make(slides / "a.svs", slides / "z.svs")
    run(slides, **options)
    assert "duplicates" in caplog.messages[-1] and caplog.messages[-1].endswith(": a = z")


def test_copies_in_one_run_are_named(run, slides, caplog):
    shutil.copy(slides / "b.svs", slides / "c.svs")
    for name in ("p.png", "q.png"):
        Image.fromarray(tissue_texture(64, 64)).save(slides / name)
    run(slides)
    assert caplog.messages[-1].endswith(": b = c, p.png = q.png")
