import io
import shutil

import numpy as np
import openslide
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from pathembed.errors import RecipeError, UsageError
from pathembed.store.collection import Collection
from pathembed.web.app import create_app
from tests.support.collections import make_collection, random_bags
from tests.support.slides import tissue_texture, write_svs
from tests.web.support import BEARER, ODD_ID, ROWS, TOKEN, files, tile_of


def get(client, route, **query):
    response = client.get(f"/api/{route}", params=query)
    assert response.status_code == 200, response.text
    if response.headers["content-type"] == "image/jpeg":
        return np.asarray(Image.open(io.BytesIO(response.content)), int)
    return response.json()


def test_slides_are_listed_found_and_paged(client, example):
    keys = ("slide_id", "case_id", "tiles", "metadata")
    listed, known = get(client, "slides")["slides"], example.command("info")["slides"]
    assert [[it[key] for key in keys] for it in listed] == [
        [it[key] for key in keys] for it in known
    ]
    assert get(client, "slides", offset=2, limit=3) == {"total": len(ROWS), "slides": listed[2:5]}
    assert [it["slide_id"] for it in get(client, "slides", find="WART lip")["slides"]] == ["a", "b"]
    assert get(client, "slide", slide=ODD_ID) == listed[0]


def test_filters_are_drawn_from_the_metadata(client):
    overview = get(client, "collection")
    columns = {column["name"]: column for column in overview["columns"]}
    assert (overview["label"], overview["cases"], overview["model"]) == ("diagnosis", 7, None)
    assert {"value": "Wart", "slides": 3} in columns["diagnosis"]["values"]
    assert (columns["age"]["low"], columns["age"]["high"], columns["site"]["low"]) == (7, 80, None)
    assert columns["magnification"]["values"] == [{"value": "20", "slides": 7}]


def test_the_diagnosis_column_can_be_named(example):
    with example.client(label="Site") as client:
        assert get(client, "collection")["label"] == "site"
    with pytest.raises(UsageError, match="no column 'organ'"):
        example.app(label="organ")


def test_tiles_are_the_stored_ones(client, example):
    collection = Collection(example.atlas)
    stored = collection.read(*collection.slides([ODD_ID]))
    tiles = get(client, "tiles", slide=ODD_ID)
    assert (tiles["coords"], tiles["size_px"]) == (stored.coords.tolist(), stored.size_px.tolist())
    assert get(client, "tiles/picture", slide=ODD_ID).shape[2] == 3


def test_a_picture_shows_the_pixels_that_openslide_reads(client, example):
    with openslide.OpenSlide(example.folder / "2.svs") as slide:
        expected = np.asarray(slide.read_region((500, 300), 0, (400, 200)))[..., :3]
    shown = get(client, "picture", slide="c", region="500,300,400,200", size=400)
    assert np.abs(shown - expected).mean() < 4
    assert get(client, "picture", slide="c", size=200).shape == (150, 200, 3)
    assert get(client, "picture", slide="c", region="5000,0,512,512").min() > 250
    assert get(client, "picture", slide="patch").shape == (300, 300, 3)


@pytest.mark.parametrize("route", ["slide", "tiles", "tiles/picture", "picture"])
def test_only_catalogued_slides_can_be_read(client, example, route):
    for name in (example.folder / "0.svs", "../0.svs", "../../patch", "a\0", "' OR ''='", ""):
        assert client.get(f"/api/{route}", params={"slide": str(name)}).status_code == 404


def test_static_folders_cannot_be_left(client):
    assert client.get("/static/main.js").status_code == 200
    for path in ("/static/%2e%2e/app.py", "/static/..%2fapp.py", "/leaflet/%2e%2e/__init__.py"):
        assert client.get(path).status_code == 404


def test_a_slide_that_changes_or_goes_while_it_is_open_is_not_shown(own_example, tmp_path):
    path = write_svs(tmp_path / "new.svs", tissue_texture(700, 700, seed=8))
    own_example.embed(path)
    with own_example.client() as client:
        get(client, "picture", slide="new")
        write_svs(path, tissue_texture(700, 700, seed=9))
        assert "has changed" in client.get("/api/picture?slide=new").json()["detail"]
        path.unlink()
        assert "is gone" in client.get("/api/picture?slide=new").json()["detail"]


def test_a_collection_made_anew_with_another_encoder_is_not_searched(own_example):
    with own_example.client() as client:
        shutil.rmtree(own_example.atlas)
        make_collection(own_example.atlas, random_bags({"x": 5}, dim=32))
        response = client.post("/api/search", files=files(tile_of(0)))
    assert response.status_code == 409 and "Restart" in response.json()["detail"]


def test_imported_features_are_searched_by_slide(imported):
    with TestClient(
        create_app(imported, token=TOKEN), "http://localhost", headers=BEARER
    ) as client:
        assert not get(client, "collection")["takes_images"]
        assert get(client, "picture", slide="0", size=160).shape == (120, 160, 3)
        assert get(client, "tiles", slide="bare")["coords"] is None
        hits = client.post("/api/search", data={"slide": "0", "by": "slide"}).json()
        assert {hit["slide_id"] for hit in hits} == {"bare", "unlinked"}
        refusal = client.post("/api/search", files=files(tile_of(0)))
    assert refusal.status_code == 409 and "imported features" in refusal.json()["detail"]


def test_scores_and_heatmaps_are_the_commands(example, model, tmp_path):
    expected = example.command("mil", "score", model, "--heatmaps", tmp_path)
    table = np.loadtxt(tmp_path / "c.csv", delimiter=",", skiprows=1, encoding="utf-8-sig")
    table = table[table[:, 0].argsort()]
    with example.client(model=model) as client:
        assert get(client, "scores", slide=["c", ODD_ID]) == [expected[3], expected[0]]
        assert get(client, "scores") == expected
        heatmap = get(client, "heatmap", slide="c")
        picture = get(client, "heatmap/picture", slide="c")
    assert heatmap["coords"] == table[:, 1:3].tolist()
    np.testing.assert_allclose(heatmap["probabilities"], table[:, -1], atol=1e-4)
    coords, strongest = np.array(heatmap["coords"]), np.abs(heatmap["strength"]).argmax()
    scale = picture.shape[1] / (np.ptp(coords[:, 0]) + 224)
    x, y = ((coords[strongest] - coords.min(axis=0) + 112) * scale).astype(int)
    red, _, blue = picture[y, x]
    assert (red - blue) * heatmap["strength"][strongest] > 60


def test_a_slide_that_is_embedded_again_is_scored_again(own_example, model, tmp_path):
    with own_example.client(model=model) as client:
        for seed in (0, 2):
            own_example.embed(write_svs(tmp_path / "new.svs", tissue_texture(700, 700, seed)))
            expected = own_example.command("mil", "score", model, "--slide", "new")
            assert get(client, "scores", slide="new") == expected


def test_scores_need_a_model_of_the_collections_recipe(client, model, imported):
    assert "--model" in client.get("/api/scores").json()["detail"]
    with pytest.raises(RecipeError, match="another recipe"):
        create_app(imported, model=model)
