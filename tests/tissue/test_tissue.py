import csv
import json
import re
import shutil

import numpy as np
import pytest
import shapely

import pathembed
from pathembed.errors import CohortError, ModelError, RecipeError, UsageError
from pathembed.slides.geometry import Box
from pathembed.store.boxes import add_box, read_boxes_of
from pathembed.store.collection import Collection
from tests.support.collections import make_collection, random_bags

TUMOUR_ROWS = {f"s{at:02}": 1 + at % 4 for at in range(16)} | {"benign": 0}
"""Each slide has five rows of ten tiles, and tumour in the top ones."""


def tumour_of(name):
    return np.arange(50) < 10 * TUMOUR_ROWS[name]


def bags():
    found = random_bags(dict.fromkeys(TUMOUR_ROWS, 50))
    for name, bag in found.items():
        bag[:, :8] += 6 * tumour_of(name)[:, None]
    return found


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    folder = tmp_path_factory.mktemp("taught")
    grades = {name: {"grade": "AB"[at % 2]} for at, name in enumerate(TUMOUR_ROWS)}
    collection = make_collection(folder / "atlas", bags(), grades)
    for slide in collection.slides(["s00", "s01", "s02"]):
        add_box(collection, slide, Box(0, 0, 2240, 224), "tumour")
        add_box(collection, slide, Box(0, 896, 2240, 224), "=stroma")
    result = pathembed.train_tissue(collection.folder, out=folder / "model")
    assert result.balanced_accuracy == 1
    assert [(it.name, it.tiles, it.cases) for it in result.classes] == [
        ("=stroma", 30, 3),
        ("tumour", 30, 3),
    ]
    pathembed.map_tissue(collection.folder, result.model)
    return collection.folder, result.model


def test_every_tile_is_classed_from_a_few_boxes(taught, tmp_path):
    found = pathembed.map_tissue(*taught, csv=tmp_path / "shares.csv", geojson=tmp_path / "qupath")
    shares = {name: rows / 5 for name, rows in TUMOUR_ROWS.items()}
    assert {it.slide_id: it.shares["tumour"] for it in found} == shares
    with (tmp_path / "shares.csv").open() as table:
        assert {it["slide_id"]: float(it["share_tumour"]) for it in csv.DictReader(table)} == shares
    features = json.loads((tmp_path / "qupath" / "s06.geojson").read_text())["features"]
    shapes = {it["properties"]["classification"]["name"]: it["geometry"] for it in features}
    assert shapely.geometry.shape(shapes["tumour"]).equals(shapely.box(0, 0, 2240, 3 * 224))
    classes = pathembed.open(taught[0]).tiles("s06").tissue_class
    assert np.array_equal(classes == "tumour", tumour_of("s06"))


def test_tissue_that_was_never_taught_is_called_unfamiliar(taught, tmp_path, caplog):
    other = {"known": bags()["s09"], "fat": bags()["benign"] - 5 * tumour_of("s02")[:, None]}
    found = pathembed.map_tissue(make_collection(tmp_path, other).folder, taught[1])
    assert [it.unfamiliar for it in found] == pytest.approx([0.6, 0], abs=0.12)
    assert re.search("1 slides have many tiles unlike .*: fat", caplog.text)


def test_the_polygons_of_another_collection_stay(taught, tmp_path):
    other = make_collection(tmp_path / "other", {"new": bags()["s01"]}).folder
    for collection in (taught[0], other):
        pathembed.map_tissue(collection, taught[1], geojson=tmp_path / "qupath")
    assert {it.stem for it in (tmp_path / "qupath").iterdir()} == {*TUMOUR_ROWS, "new"}


def test_doubtful_labels_are_warned_of_and_a_copy_validates_nothing(tmp_path, caplog):
    slides = {"a": bags()["s01"], "again": bags()["s01"], "b": bags()["benign"]}
    make_collection(tmp_path / "atlas", slides, {it: {"label": it[0]} for it in slides})
    result = pathembed.train_tissue(tmp_path / "atlas", out=tmp_path / "model")
    assert "3 slides give their label to all their tiles" in caplog.text
    assert [it.recall for it in result.classes] == [None, None]


def test_a_search_keeps_to_a_class(taught):
    stroma = bags()["benign"][0]
    with pathembed.open(taught[0]) as atlas:
        hits = atlas.search(stroma, k=400, where="tissue_class=tumour")
        with pytest.raises(UsageError, match="no class tumor"):
            atlas.search(stroma, where="tissue_class=tumor")
    assert len(hits) == 400 and all(it.y < 224 * TUMOUR_ROWS[it.slide_id] for it in hits)


def test_a_slide_model_keeps_to_its_class_in_any_collection(taught, tmp_path):
    options = {"label": "grade", "folds": 2, "epochs": 1, "tissue": "tumour"}
    result = pathembed.train_mil(taught[0], out=tmp_path / "mil", **options)
    assert result.left_out == {"have no tile of tumour": ["benign"]}
    assert "called tumour" in (tmp_path / "mil" / "report.html").read_text()
    whole = {name: bags()[name][::-1] for name in ("s03", "s06", "benign")}
    cut = {name: bags()[name][tumour_of(name)][::-1] for name in ("s03", "s06")}
    scores = [
        pathembed.score_slides(
            make_collection(tmp_path / name, it).folder, result.model, heatmaps=tmp_path / "heat"
        ).to_frame()
        for name, it in (("cut", cut), ("whole", whole))
    ]
    assert scores[1].tiles.tolist() == [40, 30]
    assert scores[1].p_B.tolist() == pytest.approx(scores[0].p_B.tolist(), abs=1e-5)
    with (tmp_path / "heat" / "s06.csv").open() as table:
        rows = {int(it["tile"]): int(it["y_px"]) for it in csv.DictReader(table)}
    assert rows == {at: at // 10 * 224 for at in range(20, 50)}


def test_training_keeps_near_duplicates_in_one_fold(tmp_path):
    doubled = random_bags({f"s{at}": 8 for at in range(12)})
    doubled |= {f"{name}-again": bag + 0.01 for name, bag in doubled.items()}
    make_collection(tmp_path / "atlas", doubled, {it: {"y": str(int(it[1]) % 2)} for it in doubled})
    result = pathembed.train_mil(
        tmp_path / "atlas", label="y", out=tmp_path / "m", folds=2, epochs=1
    )
    with (tmp_path / "m" / "splits.csv").open() as table:
        folds = {it["slide_id"]: it["fold"] for it in csv.DictReader(table) if it["part"] == "test"}
    assert len(result.folds) == 2 and all(
        folds[f"s{at}"] == folds[f"s{at}-again"] for at in range(12)
    )


def test_patches_teach_by_their_column_and_are_validated_by_case(tmp_path):
    """Only the case tells the class, so a validation that split cases would be perfect."""
    patches = random_bags({f"p{at}": 1 for at in range(160)})
    rows = {}
    for at, (name, bag) in enumerate(patches.items()):
        bag[0, at % 16] += 20
        rows[name] = {"case_id": f"c{at % 16}", "kind": "AB"[at % 2]}
    make_collection(tmp_path / "patches", patches, rows, kind="patch")
    result = pathembed.train_tissue(tmp_path / "patches", label="kind", out=tmp_path / "model")
    assert result.balanced_accuracy < 0.75
    found = pathembed.map_tissue(tmp_path / "patches", result.model)
    assert all(it.shares[rows[it.slide_id]["kind"]] == 1 for it in found)


def test_boxes_outlive_the_catalogue_travel_in_a_merge_and_go_with_their_slide(taught, tmp_path):
    atlas = shutil.copytree(taught[0], tmp_path / "atlas")
    drawn = read_boxes_of(Collection(atlas), "s01")
    (atlas / "catalogue.sqlite").unlink()
    pathembed.reindex(atlas)
    pathembed.merge(atlas, tmp_path / "merged", index=False)
    assert len(drawn) == 2 and read_boxes_of(Collection(tmp_path / "merged"), "s01") == drawn
    assert "tissue_class" in pathembed.open(tmp_path / "merged").tiles("s01")
    pathembed.remove(atlas, "s01")
    assert sorted(it.stem for it in (atlas / "drawn-boxes").iterdir()) == ["s00", "s02"]


def test_what_cannot_work_is_refused_with_its_cause(taught, tmp_path):
    other = make_collection(tmp_path / "other", random_bags({"a": 5}, dim=8)).folder
    with pytest.raises(CohortError, match="needs two classes"):
        pathembed.train_tissue(other, out=tmp_path / "none")
    with pytest.raises(RecipeError, match="another encoder"):
        pathembed.map_tissue(other, taught[1])
    with pytest.raises(UsageError, match="no tissue classes yet"):
        pathembed.train_mil(other, label="y", out=tmp_path / "m", tissue="tumour")
    stored = json.loads((taught[1] / "tissue.json").read_text())
    stored["weights"][0][0] += 1
    (tmp_path / "tissue.json").write_text(json.dumps(stored))
    with pytest.raises(ModelError, match="damaged"):
        pathembed.map_tissue(taught[0], tmp_path)
