import json
import re
import shutil
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import shapely
from click.testing import CliRunner
from PIL import Image

from pathembed.atlas import Atlas
from pathembed.cli.main import main
from pathembed.embedding.embed import embed
from pathembed.errors import SlideError, UsageError
from pathembed.retrieval.evaluation import evaluate
from pathembed.retrieval.queries import QueryImage
from pathembed.retrieval.query_encoding import QueryEncoder
from pathembed.retrieval.results import write_hits_geojson
from pathembed.retrieval.variations import variations_of
from pathembed.slides.geometry import Box
from pathembed.store.collection import Collection
from pathembed.support.arrays import unit_rows
from tests.support.models import tiny_entry
from tests.support.photos import heic, through_eyepiece
from tests.support.slides import tissue_image, write_svs

PIXELS = {name: tissue_image(1400, 1200, seed) for seed, name in enumerate("abc")}
TILE = PIXELS["a"][448:672, 672:896]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    tiny_entry(folder / "models")
    for name, pixels in PIXELS.items():
        write_svs(folder / "slides" / f"{name}.svs", pixels)
    (folder / "t.csv").write_text("slide_id,diagnosis\na,Wart\nb,Cyst\nc,<script>\n")
    options = {"repository": folder / "models", "metadata": folder / "t.csv", "index": False}
    embed(folder / "slides", folder / "atlas", encoder="tiny", precision="fp32", **options)
    return folder


@pytest.fixture(scope="module")
def searcher(folder):
    with Atlas(folder / "atlas", repository=folder / "models") as searcher:
        yield searcher


def best(searcher, *images, **options):
    hit = searcher.search(images, **options).hits[0]
    return hit.slide_id, hit.x, hit.y


@pytest.mark.parametrize("name", ["q.jpg", "q.png", "q.tiff"])
def test_a_crop_in_any_format_finds_its_place(searcher, tmp_path, name):
    Image.fromarray(TILE).save(tmp_path / name, quality=90)
    assert best(searcher, tmp_path / name) == ("a", 672, 448)


def test_a_heic_crop_finds_its_place(searcher):
    assert best(searcher, heic("tile")) == ("a", 672, 448)


def test_a_tinted_photo_through_an_eyepiece_finds_its_place(searcher):
    assert best(searcher, through_eyepiece(TILE, tint=(0.9, 0.8, 0.6))) == ("a", 672, 448)


def test_a_crop_of_a_larger_image_is_searched_alone(searcher):
    assert best(searcher, QueryImage(PIXELS["b"], Box(224, 448, 224, 224))) == ("b", 224, 448)


def test_several_images_vote_for_a_case(searcher):
    images = [TILE, PIXELS["c"][224:448, 448:672], PIXELS["c"][672:896, 672:896]]
    assert best(searcher, *images, by="case")[0] == "c"


def test_with_rotations_a_turned_image_gives_the_same_hits(searcher):
    upright, turned = (searcher.search(it, rotations=True).hits for it in (TILE, np.rot90(TILE)))
    assert [(it.slide_id, it.x, it.y) for it in upright] == [
        (it.slide_id, it.x, it.y) for it in turned
    ]


def test_an_unreadable_image_is_named(searcher, tmp_path):
    (tmp_path / "q.jpg").write_text("no image")
    with pytest.raises(SlideError, match=r"q\.jpg is empty, damaged or not an image"):
        searcher.search(tmp_path / "q.jpg")


def test_the_gallery_stands_alone_and_outlines_each_verdict(folder, tmp_path):
    Image.fromarray(TILE).save(tmp_path / "q.png")
    (tmp_path / "d.csv").write_text("category,differential\nWart,Cyst\n")
    arguments = ["search", str(tmp_path / "q.png"), "-c", folder / "atlas", "--by", "case"]
    arguments += ["--repository", folder / "models", "--html", tmp_path / "g.html", "--json"]
    arguments += ["--truth", "Wart", "--differentials", tmp_path / "d.csv"]
    hits = json.loads(CliRunner().invoke(main, arguments).stdout)
    page = (tmp_path / "g.html").read_text()
    verdicts = {"a": "same", "b": "differential", "c": "other"}
    assert re.findall('<figure class="(.*?)"', page) == [verdicts[it["slide_id"]] for it in hits]
    assert re.findall('(?:src|href)="(.{15})', page) == ["data:image/jpeg"] * 4
    assert "<script>" not in page


def run(folder, command, *words):
    where = ["-c", folder / "atlas", "--repository", folder / "models"]
    result = CliRunner().invoke(main, [command, *map(str, [*where, *words])])
    assert result.exit_code == 0, result.output
    return result


def test_a_slide_file_searches_as_its_stored_self_and_is_not_stored(searcher, folder):
    path, region = folder / "slides" / "b.svs", Box(448, 448, 448, 224)
    for file, stored in (
        (searcher.search(path, by="slide"), None),
        (searcher.search(path, crop=region, by="slide"), region),
    ):
        expected = searcher.search(slide="b", region=stored, by="slide", include_own_case=True)
        assert [it.slide_id for it in file] == [it.slide_id for it in expected]
        assert [it.score for it in file] == pytest.approx([it.score for it in expected], abs=2e-3)
    assert len(searcher.collection.slides()) == 3


def test_the_true_objective_of_a_patch_changes_nothing(searcher):
    assert searcher.search(TILE, objective=20).hits == searcher.search(TILE).hits


@pytest.mark.parametrize("objective", [10, 20])
def test_tiles_at_an_objective_cover_the_crop(searcher, objective):
    (view,) = searcher.search(PIXELS["a"][300:900, 400:1000], objective=objective).queries
    covered = np.zeros((600, 600), bool)
    for tile in view.tiles:
        covered[tile.within(view.box)] = True
    assert covered.mean() > 0.95
    assert view.tiles[0].width == 224 * objective // 20


def test_an_image_of_many_tiles_counts_as_much_as_any_other(searcher):
    images = [QueryImage(PIXELS["b"][224:896, 448:1120], objective=20), TILE]
    first, second, both = (
        {hit.slide_id: hit.score for hit in searcher.search(it, by="slide")}
        for it in (*images, images)
    )
    assert both == pytest.approx({it: (first[it] + second[it]) / 2 for it in both}, abs=1e-4)


@pytest.mark.parametrize("level", [0, 240])
def test_an_image_without_tissue_is_told_so(folder, tmp_path, level):
    noise = np.random.default_rng(0).normal(level, 2, (300, 300, 3))
    Image.fromarray(noise.clip(0, 255).astype(np.uint8)).save(path := tmp_path / "q.png")
    answer = json.loads(run(folder, "consult", path, "--json").stdout)
    assert (answer["familiar"], answer["suggestions"]) == (False, [])
    searched = run(folder, "search", path)
    assert "q.png shows no tissue" in searched.stderr
    assert "By diagnosis" not in searched.stdout


def test_a_box_over_glass_is_told_so(searcher):
    assert searcher.consult(slide="a", region=(0, 0, 60, 60)).familiar is False


def test_hits_go_to_a_table_and_to_qupath(folder, tmp_path):
    files = [
        "--csv",
        tmp_path / "h.csv",
        "--geojson",
        tmp_path / "q",
        "--html",
        tmp_path / "r.html",
    ]
    answer = run(folder, "consult", "--slide", "a", "--by", "tile", "--json", *files)
    hits = json.loads(answer.stdout)["hits"]
    places = [(hit["slide_id"], hit["x"], hit["y"]) for hit in hits]
    table = pd.read_csv(tmp_path / "h.csv")
    assert list(zip(table.slide_id, table.x, table.y, strict=True)) == places
    drawn = {
        (path.stem, *shapely.geometry.shape(it["geometry"]).bounds)
        for path in (tmp_path / "q").iterdir()
        for it in json.loads(path.read_text())["features"]
    }
    assert drawn == {(name, x, y, x + 224, y + 224) for name, x, y in places}
    report = (tmp_path / "r.html").read_text()
    assert "For research use only" in report and "<script>" not in report


def test_hits_never_replace_annotations_of_a_user(searcher, tmp_path):
    (tmp_path / "a.geojson").write_text("[]")
    with pytest.raises(UsageError, match="holds other annotations"):
        write_hits_geojson(searcher.search(TILE), tmp_path)
    assert (tmp_path / "a.geojson").read_text() == "[]"


def test_a_table_of_photos_is_scored_as_search_ranks_them(searcher, folder, tmp_path):
    rows, right = ["path,diagnosis,case_id"], []
    for name, diagnosis in (("a", "Wart"), ("b", "Cyst")):
        (path := tmp_path / f"{name}.jpg").write_bytes(
            through_eyepiece(PIXELS[name][448:672, 672:896])
        )
        rows.append(f"{path.name},{diagnosis},new-{name}")
        right.append(searcher.search(path).diagnoses()[diagnosis])
    (tmp_path / "photos.csv").write_text("\n".join(rows))
    answer = run(folder, "evaluate", "--queries", tmp_path / "photos.csv", "--by", "tile", "--json")
    assert json.loads(answer.stdout)["mean_acc"] == np.mean(right)


def test_dataframes_are_embedded_and_evaluated_as_their_files_are(searcher, folder, tmp_path):
    Image.fromarray(PIXELS["a"][224:896, 448:1120]).save(path := tmp_path / "field.png")
    photos = pd.DataFrame({"path": [path], "diagnosis": "Wart", "objective": "20x", "case_id": 7})
    options = {"repository": folder / "models"}
    scored = evaluate(
        folder / "atlas", queries=photos, by="tile", html=tmp_path / "r.html", **options
    )
    hits = searcher.search(path, objective="20×")
    assert len(hits.queries[0].tiles) == 9
    assert scored.to_frame().loc[0, "mean_acc"] == hits.diagnoses()["Wart"]
    assert "Retrieval report" in (tmp_path / "r.html").read_text()
    report = embed(photos, tmp_path / "new", encoder="tiny", index=False, **options)
    assert report.to_frame().loc[0, "embedded"] == 1
    assert Atlas(tmp_path / "new").slides().loc[0, ["case_id", "diagnosis"]].tolist() == [
        "7",
        "Wart",
    ]


def test_what_a_stain_or_camera_does_is_measured_once_on_the_collections_own_tiles(folder, caplog):
    shutil.rmtree(folder / "atlas" / "cache", ignore_errors=True)
    for _ in range(2):
        collection = Collection(folder / "atlas")
        encoder = QueryEncoder(collection, triton=None, device="cpu", repository=folder / "models")
        with closing(encoder), caplog.at_level("INFO"):
            before, after = variations_of(collection.snapshot(), encoder)
    assert caplog.text.count("another stain or camera") == 1
    stored = np.concatenate([collection.read(name).features for name in "abc"])
    assert len(before) == 128 and (before @ unit_rows(stored).T).max(axis=1) == pytest.approx(
        1, abs=1e-5
    )
    assert (np.linalg.norm(after - before, axis=1) > 1e-4).all()
