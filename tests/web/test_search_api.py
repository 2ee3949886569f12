import json
import tempfile
from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import psutil
import pytest
from PIL import Image

from pathembed.export.repository.entry import open_entry
from pathembed.store.collection import Collection
from pathembed.web.transfers import LIMITS
from tests.support.slides import tissue_texture, write_svs
from tests.support.triton import running_triton, triton_process
from tests.web.support import (
    BEARER,
    ODD_ID,
    ROWS,
    encoded,
    eyepiece_photo,
    files,
    pixels_of,
    running,
    tile_of,
)


def search(client, *images, **form):
    response = client.post("/api/search", files=files(*images), data=form)
    assert response.status_code == 200, response.text
    return response.json()


def place(hit):
    return hit["slide_id"], hit["x"], hit["y"]


@pytest.mark.parametrize(
    "form, flags",
    [
        ({}, []),
        ({"expand": True}, ["--expand"]),
        ({"k": 3, "by": "case", "plain": True}, ["-k", 3, "--by", "case", "--plain"]),
        ({"where": ["age>40", "site=jaw"]}, ["--where", "age>40", "--where", "site=jaw"]),
        ({"crop": "10,20,300,280", "exact": True}, ["--crop", "10,20,300,280", "--exact"]),
        ({"objective": 40, "rotations": True}, ["--objective", 40, "--rotations"]),
    ],
)
def test_a_search_returns_the_commands_list(client, example, tmp_path, form, flags):
    (photo := tmp_path / "photo.png").write_bytes(encoded(eyepiece_photo()))
    hits = search(client, photo.read_bytes(), **form)
    assert hits and hits == example.command("search", photo, *flags)


def test_each_image_takes_its_own_crop(client):
    crops = ["672,448,224,224", ""]
    hits = search(client, pixels_of(2), tile_of(3, 448, 448), crop=crops, k=2)
    assert set(map(place, hits)) == {("c", 672, 448), ("d", 448, 448)}


def test_a_region_of_a_stored_slide_is_a_query(client, example):
    region = "672,448,224,224"
    hits = search(client, slide="a", region=region)
    assert hits == example.command("search", "--slide", "a", "--region", region)
    assert "case-1" not in {hit["case_id"] for hit in hits}
    own = search(client, slide=ODD_ID, region=region, include_own_case=True)
    assert place(own[0]) == (ODD_ID, 672, 448)


def test_a_condition_takes_any_column_name(client):
    condition = json.dumps({"column": "ki67>20%", "operator": "=", "value": "yes"})
    hits = search(client, tile_of(0), by="slide", condition=condition)
    assert {hit["slide_id"] for hit in hits} == {"c", "d"}


def test_embed_gives_the_vector_that_the_command_stored(client, example):
    answer = client.post("/api/embed", files=files((example.folder / "patch.png").read_bytes()))
    collection = Collection(example.atlas)
    stored = collection.read(*collection.slides(["patch"])).features
    np.testing.assert_allclose(answer.json()["embeddings"], stored, atol=1e-5)
    assert answer.json()["fingerprint"] == collection.recipe.fingerprint


def test_the_preview_is_upright_and_shows_the_crop_that_is_searched(client):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = encoded(eyepiece_photo(), "JPEG", exif=exif)
    preview = client.post("/api/preview", files=files(photo, field="image")).json()
    assert (preview["width"], preview["height"], preview["eyepiece"]) == (600, 800, True)
    assert preview["crop"]["width"] == pytest.approx(280 * 2**0.5, rel=0.06)
    crop = ",".join(map(str, preview["crop"].values()))
    assert search(client, photo, crop=crop) == search(client, photo)


@pytest.mark.parametrize(
    "images, form, status, cause",
    [
        ([], {"k": 1}, 422, "either `images` or"),
        ([b"not an image"], {}, 422, "query-0.png is empty, damaged or not an image"),
        ([b""], {}, 422, "query-0.png is empty"),
        ([encoded(tile_of(0))[:900]], {}, 422, "damaged"),
        ([tile_of(0)], {"k": 0}, 422, "k: Input should be greater"),
        ([tile_of(0)], {"were": "site=lip"}, 422, "were: Extra inputs"),
        ([tile_of(0)], {"where": "organ=lip"}, 422, "no column 'organ'"),
        ([tile_of(0)], {"condition": "{"}, 422, "Invalid JSON"),
        ([tile_of(0)], {"condition": '{"column":"age","operator":"<","value":"x"}'}, 422, "number"),
        ([tile_of(0)], {"crop": "1,2,3"}, 422, "crop takes X,Y,W,H"),
        ([tile_of(0)], {"crop": "900,900,5,5"}, 422, "outside"),
        ([tile_of(0)], {"crop": ["0,0,9,9"] * 2}, 422, "one for each"),
        ([tile_of(0)], {"objective": "nan"}, 422, "above 0"),
        ([tile_of(0)[:8, :8]] * (LIMITS.images + 1), {}, 413, "32 images"),
        ([], {"slide": "z"}, 404, "no slide 'z'"),
        ([], {"slide": "a", "region": "9000,9000,50,50"}, 422, "no tiles in that region"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(client, images, form, status, cause):
    response = client.post("/api/search", files=files(*images), data=form)
    assert response.status_code == status
    assert cause in response.json()["detail"]


def test_options_in_the_url_are_not_silently_ignored(client):
    response = client.post("/api/search?k=3", files=files(tile_of(0)))
    assert (response.status_code, response.json()["detail"][:6]) == (422, "Send k")


@pytest.mark.parametrize("route", ["search", "embed", "preview"])
def test_an_image_over_the_pixel_limit_is_refused(client, route):
    image = encoded(np.zeros((8100, 8100), bool))
    upload = files(image, field="image" if route == "preview" else "images")
    response = client.post(f"/api/{route}", files=upload)
    assert response.status_code == 413
    assert "65 megapixels" in response.json()["detail"]


def test_a_body_over_the_limit_is_refused_whether_or_not_it_says_so(client):
    headers = {"content-type": "multipart/form-data; boundary=x"}
    stated = headers | {"content-length": str(LIMITS.request_bytes + 1)}
    response = client.post("/api/search", headers=stated)
    assert response.status_code == 413 and "100 MB" in response.json()["detail"]
    chunks = iter([bytes(LIMITS.request_bytes + 1)])
    assert client.post("/api/search", headers=headers, content=chunks).status_code == 413


def test_uploads_are_not_kept(client, example, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    search(client, tile_of(0))
    before = set(example.folder.rglob("*"))
    large = encoded(pixels_of(0), "BMP")
    assert len(large) > 1 << 20, "it must be spooled to the disk"
    search(client, large)
    assert set(example.folder.rglob("*")) == before
    assert not list(tmp_path.iterdir())
    assert not [it for it in psutil.Process().open_files() if str(tmp_path) in it.path]


def test_the_collection_changes_under_a_running_server(own_example, tmp_path):
    pixels = tissue_texture(900, 900, seed=99)
    query = pixels[224:448, 224:448]
    with own_example.client() as client:
        assert search(client, query)[0]["slide_id"] != "new"
        own_example.embed(write_svs(tmp_path / "new.svs", pixels))
        assert place(search(client, query)[0]) == ("new", 224, 224)
        info = own_example.command("info")
        assert info["indexed_tiles"] == info["tiles"] == client.get("/api/health").json()["tiles"]

        (tmp_path / "more.csv").write_text("slide_id,stain\nnew,PAS\n")
        own_example.command("metadata", tmp_path / "more.csv")
        assert search(client, query)[0]["metadata"] == {"stain": "PAS"}

        assert client.get("/api/picture?slide=new").status_code == 200
        own_example.command("remove", "new")
        assert search(client, query)[0]["slide_id"] != "new"
        assert client.get("/api/picture?slide=new").status_code == 404


def test_twenty_clients_at_once_each_get_their_own_answer(example):
    wanted = [(at % 7, 448 + 224 * (at % 3), 448) for at in range(20)]

    def ask(tile):
        with httpx2.Client(
            base_url=address, headers=BEARER, timeout=120, trust_env=False
        ) as client:
            hit = search(client, tile_of(*tile))[0]
            picture = client.get("/api/picture", params={"slide": hit["slide_id"], "size": 64})
            return *place(hit), picture.status_code

    with running(example.app()) as address, ThreadPoolExecutor(20) as clients:
        answers = list(clients.map(ask, wanted))
    assert answers == [(ROWS[number][0], x, y, 200) for number, x, y in wanted]


@pytest.mark.parametrize("trouble", ["suspend", "kill"])
def test_a_triton_that_is_down_is_reported_without_the_long_retry(example, trouble):
    with running_triton(open_entry(example.repository / "tiny")) as server:  # noqa: SIM117
        with example.client(triton=server.grpc_url) as client:
            getattr(process := triton_process(server), trouble)()
            response = client.post("/api/search", files=files(tile_of(0)))
            if trouble == "suspend":
                process.resume()
                assert search(client, tile_of(0))[0]["slide_id"] == "a"
    assert response.status_code == 503
    assert "has not served tiny for 1 s" in response.json()["detail"]


def test_a_consult_is_the_commands(client, example):
    answer = client.post("/api/consult", data={"slide": "d", "learn": ""}).json()
    expected = example.command("consult", "--slide", "d")
    assert {name: answer[name] for name in expected} == expected


def test_warnings_and_errors_reach_the_client_without_flags(client):
    answer = client.post("/api/search", data={"slide": "a", "where": "site=zunge"})
    assert "Nothing has site=zunge" in json.loads(answer.headers["Pathembed-Warnings"])[0]
    for form in ({"where": "age>old"}, {"where": "age"}, {"where": "site=lip,age>40"}):
        answer = client.post("/api/consult", data={"slide": "a", **form})
        assert answer.status_code == 422 and "--" not in answer.json()["detail"]
