import csv
import json
import shutil

import cv2
import numpy as np
import pytest
import shapely
from click.testing import CliRunner

import pathembed
from pathembed.cli.main import main
from pathembed.errors import CohortError, RecipeError, UsageError
from pathembed.slides.focus import blurred_share, focus_of
from pathembed.slides.slide import open_slide
from pathembed.store.collection import Collection
from pathembed.store.writer import Writer
from tests.quality.conftest import MPP, SIDE
from tests.support.collections import make_collection, random_bags

FLAGS = {
    "torn": ["failed"],
    "glass": ["empty"],
    "good": ["duplicate"],
    "rescan": ["duplicate"],
    "blurred": ["blurred"],
    "half": ["blurred"],
    "inked": ["ink"],
    "pale": [],
}


def by_id(found):
    return {it.slide_id: it for it in found}


@pytest.fixture
def atlas(lab, tmp_path):
    return shutil.copytree(lab.atlas, tmp_path / "atlas")


def test_each_fault_gets_its_flag_and_the_worst_come_first(lab, tmp_path):
    files = ["--html", tmp_path / "qc.html", "--csv", tmp_path / "qc.csv"]
    result = CliRunner().invoke(main, list(map(str, ["qc", "-c", lab.atlas, *files, "--json"])))
    rows = json.loads(result.stdout)
    assert {it["slide_id"]: it["flags"] for it in rows} == FLAGS
    assert [it["flags"] for it in rows] == list(FLAGS.values())
    found = {it["slide_id"]: it for it in rows}
    assert (found["good"]["duplicate_of"], found["rescan"]["duplicate_of"]) == (
        ["rescan"],
        ["good"],
    )
    assert "DIFFERENT CASES" in result.stderr and "torn.svs" in found["torn"]["reason"]
    assert found["blurred"]["blurred"] > 0.9 and found["pale"]["blurred"] == 0
    oval_mm2 = np.pi * (0.46 * SIDE * MPP / 1000) ** 2
    assert found["good"]["tissue_mm2"] == pytest.approx(oval_mm2, rel=0.05)
    assert found["inked"]["ink_mm2"] == pytest.approx(1000 * 200 * (MPP / 1000) ** 2, rel=0.15)
    assert found["pale"]["stain"] < found["good"]["stain"] / 2
    with (tmp_path / "qc.csv").open() as table:
        assert [it["slide_id"] for it in csv.DictReader(table)] == list(found)
    assert (tmp_path / "qc.html").read_text().count("data:image/jpeg") == 7 + 2


def test_blur_is_outlined_where_it_is(lab, tmp_path):
    pathembed.qc(lab.atlas, geojson=tmp_path)
    assert sorted(it.stem for it in tmp_path.iterdir()) == ["blurred", "half"]
    outline = shapely.from_geojson((tmp_path / "half.geojson").read_text())
    tiles = pathembed.open(lab.atlas).tiles("half")
    inside = shapely.contains_xy(outline, tiles.x + 112, tiles.y + 112)
    assert not inside[tiles.x < 896].any() and inside[tiles.x >= 896].mean() > 0.7


def test_a_collection_without_measures_gets_them_from_its_slides(atlas):
    for path in (atlas / "pictures").glob("*.npz"):
        path.unlink()
    (atlas / "pictures" / "half.npz").write_bytes(b"PK damaged")
    assert {it.slide_id: it.flags for it in pathembed.qc(atlas)} == FLAGS


def test_a_failure_is_remembered_until_the_slide_is_stored_or_removed(lab, atlas, tmp_path):
    pathembed.reindex(atlas)
    pathembed.merge(atlas, tmp_path / "merged", index=False)
    assert [it.slide_id for it in pathembed.info(tmp_path / "merged").failed] == ["torn"]
    (tmp_path / "later.svs").write_bytes(b"II*\0")
    lab.embed(tmp_path / "later.svs", atlas)
    assert [it.slide_id for it in pathembed.info(atlas).failed] == ["later", "torn"]
    shutil.copyfile(lab.slides / "pale.svs", tmp_path / "later.svs")
    lab.embed(tmp_path / "later.svs", atlas)
    pathembed.remove(atlas, "torn")
    assert pathembed.info(atlas).failed == []


def test_a_run_that_is_cut_short_remembers_its_failures(lab, tmp_path, monkeypatch):
    def register(writer, name, *rest, original=Writer.register):
        if name == "pale.h5":
            raise KeyboardInterrupt
        return original(writer, name, *rest)

    (tmp_path / "a.svs").write_bytes(b"II*\0")
    monkeypatch.setattr(Writer, "register", register)
    slides = [tmp_path / "a.svs", lab.slides / "good.svs", lab.slides / "pale.svs"]
    with pytest.raises(KeyboardInterrupt):
        lab.embed(slides, tmp_path / "atlas")
    assert [it.slide_id for it in pathembed.info(tmp_path / "atlas").failed] == ["a"]


def test_blurred_tiles_can_be_left_out_and_the_recipe_says_so(lab, tmp_path):
    slides, atlas = [lab.slides / "half.svs", lab.slides / "pale.svs"], tmp_path / "atlas"
    lab.embed(slides, atlas, skip_blurred=True)
    kept, every = pathembed.open(atlas), pathembed.open(lab.atlas)
    assert kept.recipe.tiling.skip_blurred and not every.recipe.tiling.skip_blurred
    np.testing.assert_allclose(kept.features("pale"), every.features("pale"), atol=1e-5)
    left = [(it.tiles("half").x < 896).sum() for it in (kept, every)]
    assert left[0] == left[1] > 0.75 * len(kept.tiles("half"))
    assert by_id(pathembed.qc(atlas))["half"].flags == ["blurred"]
    with pytest.raises(RecipeError, match="blurred"):
        lab.embed(slides, atlas, skip_blurred=False)
    (atlas / "catalogue.sqlite").unlink()
    pathembed.reindex(atlas)
    assert Collection(atlas).recipe == kept.recipe


@pytest.mark.parametrize("name", ["cmu-1-small-region.svs", "1065626.svs"])
def test_real_tissue_is_sharp_until_it_is_blurred(shared_data, name):
    with open_slide(shared_data / "slides" / name) as slide:
        corners = pathembed.plan_slide(slide, pathembed.Tiling()).tiles.coords.tolist()
        tiles = np.array([slide.read_region(x, y, 224, 224, 224, 224) for x, y in corners])
    blurred = np.array([cv2.GaussianBlur(it, (0, 0), 3) for it in tiles])
    assert blurred_share(focus_of(tiles)) < 0.05 and blurred_share(focus_of(blurred)) > 0.95


def test_features_alone_show_copies_and_outliers(tmp_path):
    bags = random_bags({f"s{at:02}": 60 for at in range(20)})
    random = np.random.default_rng(1)
    bags["copy"] = bags["s01"].copy()
    bags["noisy"] = random.permutation(bags["s02"])[:50] + random.normal(0.2, 0.05, (50, 16))
    bags["odd"] = 3 + random.normal(size=(60, 16))
    make_collection(tmp_path, bags, {"copy": {"case_id": "s01"}})
    found = pathembed.qc(tmp_path)
    pairs = [(it.first, it.second, it.same_case) for it in found.duplicates]
    assert pairs == [("noisy", "s02", False), ("copy", "s01", True)]
    assert [it.slide_id for it in found if "outlier" in it.flags] == ["odd"]
    assert found.to_frame().blurred.isna().all()


def test_a_small_slide_is_no_duplicate_of_a_large_one_of_the_same_tissues(tmp_path):
    tissues = 10 * np.eye(16)[:4]
    bags = random_bags({"biopsy": 4, "resection": 400})
    make_collection(
        tmp_path, {name: it + np.resize(tissues, it.shape) for name, it in bags.items()}
    )
    assert pathembed.qc(tmp_path).duplicates == []


@pytest.mark.parametrize(
    ("shown", "hidden"), [("hospital", "diagnosis"), ("diagnosis", "hospital")]
)
def test_the_robustness_index_says_which_column_the_neighbours_follow(tmp_path, shown, hidden):
    bags = random_bags({f"s{at:02}": 4 for at in range(40)})
    columns = {name: {shown: str(at % 2), hidden: str(at // 20)} for at, name in enumerate(bags)}
    bags = {name: bag + 4 * int(columns[name][shown]) - 2 for name, bag in bags.items()}
    make_collection(tmp_path, bags, columns)
    effect = pathembed.qc(tmp_path, batch="hospital").batch
    told = {it.column: it for it in (effect.batch, effect.diagnosis)}
    assert (told[shown].balanced_accuracy, told[shown].shared, told[shown].chance) == (1, 1, 0.5)
    assert told[hidden].balanced_accuracy < 0.8
    assert told[hidden].shared_by_chance == pytest.approx(19 / 39)
    means = np.array([bag.mean(axis=0) for bag in bags.values()])
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    near = np.argsort(-means @ means.T, axis=1)[:, 1 : effect.neighbours + 1]
    values = {it: np.array([row[it] for row in columns.values()]) for it in told}
    diagnosis, hospital = (
        values[it][near] == values[it][:, None] for it in ("diagnosis", "hospital")
    )
    same_other, other_same = (diagnosis & ~hospital).sum(), (~diagnosis & hospital).sum()
    assert effect.robustness_index == pytest.approx(same_other / (same_other + other_same))
    assert effect.robustness_by_chance == pytest.approx(0.5)
    assert effect.verdict.endswith(f"follow {shown} more than {hidden}.")
    with pytest.raises(UsageError, match="no column 'scanner'"):
        pathembed.qc(tmp_path, batch="scanner")
    with pytest.raises(CohortError, match="that two cases share"):
        pathembed.qc(tmp_path, batch="case_id")


def test_there_is_no_robustness_index_where_each_hospital_has_one_diagnosis(tmp_path):
    bags = random_bags({f"s{at:02}": 4 for at in range(40)})
    columns = {
        name: {"hospital": str(at % 4), "label": str(at % 2)} for at, name in enumerate(bags)
    }
    effect = pathembed.qc(make_collection(tmp_path, bags, columns).folder, batch="hospital").batch
    assert effect.robustness_index is None and "needs a hospital with two" in effect.verdict


def test_the_map_keeps_kinds_apart_and_follows_the_collection(tmp_path):
    bags = random_bags({f"s{at:02}": 5 for at in range(24)})
    kinds = {name: {"kind": str(at % 3)} for at, name in enumerate(bags)}
    bags = {name: bag + 9 * np.eye(16)[int(kinds[name]["kind"])] for name, bag in bags.items()}
    make_collection(tmp_path, bags, kinds)
    for of, count in (("slides", 24), ("tiles", 120)):
        frame = pathembed.open(tmp_path).map(of)
        places = frame[["map_x", "map_y"]].to_numpy()
        nearest = np.linalg.norm(places - places[:, None], axis=2).argsort(axis=1)[:, 1]
        assert len(frame) == count and (frame.kind[nearest].to_numpy() == frame.kind).all()
    assert frame[frame.slide_id == "s07"].x.tolist() == [0, 224, 448, 672, 896]
    pathembed.remove(tmp_path, "s07")
    assert "s07" not in set(pathembed.open(tmp_path).map("tiles").slide_id)
