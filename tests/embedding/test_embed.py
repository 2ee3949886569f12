import json
import os
import shutil
import time

import h5py
import numpy as np
import onnxruntime
import openslide
import pytest
from click.testing import CliRunner
from PIL import Image

from pathembed.atlas import search
from pathembed.cli.main import main
from pathembed.embedding import embed as embedding
from pathembed.embedding import jobs
from pathembed.errors import DeviceError, RecipeError, SlideError
from pathembed.serving.devices import gpu_count
from pathembed.serving.engines import has_openvino
from pathembed.store.collection import Collection
from pathembed.store.maintenance import info
from tests.support.models import tiny_entry
from tests.support.slides import glass_image, tissue_image, tissue_texture, write_svs
from tests.support.triton import running_triton


def stored(folder):
    collection = Collection(folder)
    return {slide.slide_id: collection.read(slide) for slide in collection.slides()}


def vectors_of(entry, images):
    session = onnxruntime.InferenceSession(entry.onnx_path, providers=["CPUExecutionProvider"])
    return session.run(None, {"tiles": np.stack(images)})[0]


def assert_matches_openslide(entry, path, tiles):
    slide = openslide.OpenSlide(path)
    images = [slide.read_region(xy, 0, (224, 224)).convert("RGB") for xy in tiles.coords.tolist()]
    np.testing.assert_allclose(tiles.features, vectors_of(entry, images), atol=1e-4)


def test_each_row_is_the_vector_of_the_tile_at_its_coordinates(run, slides, atlas, entry):
    write_svs(slides / "many-blocks.svs", tissue_image(4000, 3400, seed=3))
    report = run(slides, index=True)
    rows = stored(atlas)
    assert len(rows["many-blocks"]) > 128
    for name, tiles in rows.items():
        assert_matches_openslide(entry, slides / f"{name}.svs", tiles)
        assert Image.open(Collection(atlas).picture_path(name)).format == "JPEG"
    assert (report.embedded, report.precision) == (3, "fp32")
    assert report.tiles == info(atlas).indexed_tiles == sum(map(len, rows.values()))
    assert report.limited_by in report.stage_seconds


def test_triton_gives_the_same_rows(run, slides, atlas, entry):
    with running_triton(entry) as server:
        report = run(slides, triton=server.grpc_url, precision="auto")
    assert (report.embedded, report.runtime) == (2, "triton")
    for name, tiles in stored(atlas).items():
        assert_matches_openslide(entry, slides / f"{name}.svs", tiles)


def test_a_second_run_redoes_only_what_changed(run, slides, atlas, entry):
    write_svs(slides / "blank.svs", glass_image(1000, 1000))
    assert run(slides, overlap=24).empty == ["blank"]
    write_svs(slides / "b.svs", tissue_image(1000, 1400, seed=9))
    report = run(slides, encoder=None)
    assert (report.embedded, report.skipped, report.failed) == (1, 2, [])
    assert_matches_openslide(entry, slides / "b.svs", stored(atlas)["b"])
    assert Collection(atlas).recipe.tiling.overlap_px == 24


def test_bad_slides_are_reported_and_the_rest_go_on(run, slides, atlas):
    (slides / "empty.svs").touch()
    (slides / "olympus.vsi").write_bytes(b"II*\0")
    content = (slides / "a.svs").read_bytes()
    (slides / "a-cut.svs").write_bytes(content[: len(content) // 2])
    middle = len(content) // 2
    (slides / "a-torn.svs").write_bytes(content[:middle] + bytes(60000) + content[middle + 60000 :])
    report = run(slides)
    failed = {os.path.basename(failure.path) for failure in report.failed}  # noqa: PTH119
    assert failed == {"empty.svs", "olympus.vsi", "a-cut.svs", "a-torn.svs"}
    assert sorted(path.name for path in (atlas / "features").iterdir()) == ["a.h5", "b.h5"]


def test_moved_slides_are_relinked_and_a_namesake_overwrites_nothing(run, slides, atlas, tmp_path):
    run(slides)
    before = stored(atlas)["b"].features
    moved = shutil.move(slides, tmp_path / "moved")
    write_svs(moved / "b.svs", tissue_image(1200, 1200, seed=7))
    report = run(moved)
    assert (report.embedded, report.skipped) == (0, 1)
    assert "The id 'b' belongs to" in report.failed[0].reason
    assert Collection(atlas).slides(["a"])[0].path == str(moved / "a.svs")
    np.testing.assert_array_equal(stored(atlas)["b"].features, before)


def test_patches_share_files_and_fail_one_by_one(run, tmp_path, atlas, entry, monkeypatch):
    monkeypatch.setattr(jobs, "PATCHES_PER_FILE", 100)
    (folder := tmp_path / "patches" / "tumour").mkdir(parents=True)
    texture = tissue_texture(224, 600)
    images = {f"tumour/{n:03}.png": texture[2 * n : 2 * n + 224] for n in range(150)}
    for name, pixels in images.items():
        Image.fromarray(pixels).save(folder.parent / name, compress_level=0)
    del images["tumour/070.png"]
    (folder / "070.png").write_bytes((folder / "070.png").read_bytes()[:5000])
    report = run(folder.parent)
    assert [failure.path for failure in report.failed] == [str(folder / "070.png")]
    images["tumour/003.png"] = texture[-224:]
    Image.fromarray(texture[-224:]).save(folder / "003.png")
    assert run(folder.parent).embedded == 1
    rows = stored(atlas)
    assert list(rows) == list(images)
    features = np.concatenate([tiles.features for tiles in rows.values()])
    np.testing.assert_allclose(features, vectors_of(entry, list(images.values())), atol=1e-4)
    assert len(list((atlas / "features").iterdir())) == 3


def test_a_table_gives_ids_cases_scales_and_metadata(run, slides, atlas):
    table = slides / "cohort.csv"
    table.write_text(
        "wsi,slide_id,case_id,mpp,Grade\na.svs,007,p1,,2\nb.svs,7,p1,0.25,3\nc.svs,,,,\n"
    )
    assert "line 4" in run(table).failed[0].reason
    found = {
        s.slide_id: (s.case_id, s.mpp, s.metadata["grade"]) for s in Collection(atlas).slides()
    }
    assert found == {"007": ("p1", 0.5, "2"), "7": ("p1", 0.25, "3")}
    assert run(slides).skipped == 2
    table.write_text("path,slide_id,mpp,grade\na.svs,007,,1\nb.svs,7,0.5,3\n")
    assert run(table).embedded == 1
    assert Collection(atlas).slides(["007"])[0].metadata["grade"] == "1"
    assert set(stored(atlas)["7"].size_px) == {224}


def test_annotations_label_tiles_and_like_copies_them(run, slides, atlas, entry, tmp_path):
    ring = [[448, 448], [1120, 448], [1120, 896], [448, 896], [448, 448]]
    region = {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [ring]},
        "properties": {"classification": {"name": "Tumor"}},
    }
    (slides / "a.geojson").write_text(json.dumps(region))
    (slides / "t.csv").write_text("slide_id,case_id,grade\na,p1,2\n")
    report = run(slides, annotations=slides, metadata=slides / "t.csv")
    assert "no annotation file named after 'b'" in report.failed[0].reason
    other = tiny_entry(entry.path.parent, "other", seed=1)
    run([], collection=tmp_path / "second", like=atlas, encoder="other")
    first, second = stored(atlas)["a"], stored(tmp_path / "second")["a"]
    assert list(first.labels) == list(second.labels) == ["Tumor"] * 6
    np.testing.assert_array_equal(first.coords, second.coords)
    assert_matches_openslide(other, slides / "a.svs", second)
    (copied,) = Collection(tmp_path / "second").slides()
    assert (copied.case_id, copied.metadata) == ("p1", {"grade": "2"})


def test_several_fields_of_view_share_a_collection(run, slides, atlas):
    run(slides / "a.svs", field_um=[112, 150], sample=3)
    assert sorted(stored(atlas)["a"].size_px) == [224] * 3 + [300] * 3


def test_a_dry_run_foretells_the_real_one_and_stores_nothing(run, slides, atlas):
    preview = run(slides, dry_run=True)
    assert not atlas.exists()
    run(slides)
    real = {name: len(tiles) for name, tiles in stored(atlas).items()}
    assert {slide.slide_id: slide.tiles for slide in preview.planned} == real


def test_another_model_or_tiling_is_refused(run, slides, entry):
    assert len(run(slides, mpp=0.1).failed) == 2
    assert run(slides, mpp=0.5).embedded == 2  # The failed run fixed no recipe.
    tiny_entry(entry.path.parent, "other", seed=1)
    with pytest.raises(RecipeError, match="cannot be mixed"):
        run(slides, encoder="other")
    with pytest.raises(RecipeError, match=r"mpp is 0\.5 there, not 1"):
        run(slides, mpp=1)
    with pytest.raises(RecipeError, match="int8 is another model"):
        run(slides, precision="int8")


def test_an_int8_model_stays_with_its_collection(run, slides, atlas, entry, caplog):
    caplog.set_level("INFO")
    assert run(slides / "a.svs", precision="int8").precision == "int8"
    assert "int8 drift" in caplog.text
    assert run(slides / "a.svs", precision="int8").skipped == 1
    shutil.rmtree(entry.path.parent)
    report = run(slides, encoder=None, precision="auto")
    assert (report.embedded, report.precision) == (1, "int8")


@pytest.mark.skipif(gpu_count() > 0, reason="needs a machine without a GPU")
def test_a_missing_gpu_is_an_error_and_not_a_cpu_run(run, slides, atlas):
    with pytest.raises(DeviceError, match="no cuda:0"):
        run(slides, device="cuda")
    assert not atlas.exists()


def test_a_folder_without_images_is_an_error(run, tmp_path):
    with pytest.raises(SlideError, match="no slide or patch"):
        run(tmp_path / "models")


def test_the_rate_leaves_out_the_export(run, slides, monkeypatch):
    choose = embedding.choose_model
    monkeypatch.setattr(embedding, "choose_model", lambda *a: time.sleep(0.2) or choose(*a))
    report = run(slides)
    assert 0.2 <= report.export_seconds < report.seconds
    assert report.tiles_per_second == report.tiles / (report.seconds - report.export_seconds)


def test_the_true_size_is_stored_and_the_magnification_stays_nominal(run, atlas, tmp_path):
    run(write_svs(tmp_path / "a.svs", tissue_image(1800, 1400), mpp=0.2431))
    run(write_svs(tmp_path / "b.svs", tissue_image(1800, 1400, seed=1), mpp=0.2527))
    hits = search(atlas, slide="b", where="magnification=20").hits
    assert {(it.slide_id, it.size_px, it.size_um) for it in hits} == {("a", 448, 108.91)}
    with h5py.File(atlas / "features" / "a.h5") as file:
        attributes = file["coords"].attrs
        assert (attributes["patch_size_level0"], attributes["target_magnification"]) == (448, 20)
        assert json.loads(file.attrs["recipe"])["tiling"]["scale_tolerance"] == 0.03


def test_a_collection_keeps_its_tolerance(run, atlas, tmp_path):
    pixels = tissue_image(1400, 1400)
    run(write_svs(tmp_path / "a.svs", pixels, mpp=0.2527), scale_tolerance=0)
    run(second := write_svs(tmp_path / "b.svs", pixels[::-1], mpp=0.2527))
    collection = Collection(atlas)
    assert {size for it in collection.slides() for size in collection.read(it).size_px} == {443}
    with pytest.raises(RecipeError, match=r"scale_tolerance is 0 there, not 0\.03"):
        run(second, scale_tolerance=0.03)


@pytest.mark.skipif(not has_openvino(), reason="needs a second engine")
def test_the_short_rest_of_a_large_job_takes_the_same_engine(run, slides, tmp_path, monkeypatch):
    monkeypatch.setenv("PATHEMBED_CACHE", str(tmp_path / "cache"))
    options = {"device": "cpu", "overlap": 160}
    large = run(slides / "a.svs", **options)
    small = write_svs(tmp_path / "small.svs", tissue_texture(300, 300))
    rest, alone = run(small, **options), run(small, collection=tmp_path / "alone", **options)
    assert large.runtime == rest.runtime != alone.runtime


def test_a_readers_advice_reaches_the_command_line_as_flags(entry, atlas, tmp_path):
    write_svs(tmp_path / "in" / "no-scale.svs", tissue_image(500, 500), None)
    write_svs(tmp_path / "in" / "sparse.svs", tissue_image(300, 300))
    arguments = ["embed", tmp_path / "in", "-c", atlas, "--encoder", entry.path, "--no-index"]
    result = CliRunner().invoke(main, [*map(str, arguments), "--min-tissue=1", "--json"])
    assert "--slide-mpp" in json.loads(result.stdout)["failed"][0]["reason"]
    assert "--slide-mpp" in result.stderr and "--min-tissue" in result.stderr
