"""What earlier releases stored. A fixture is never made again; a new version gets a new one."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import h5py
import pytest
import torch

from pathembed.atlas import search
from pathembed.embedding.embed import embed
from pathembed.errors import PathembedError
from pathembed.export.checkpoint import load_checkpoint
from pathembed.mil.scoring import score_slides
from pathembed.quality.qc import qc
from pathembed.store.collection import Collection
from pathembed.store.maintenance import reindex
from pathembed.tissue.mapping import map_tissue
from pathembed.tissue.training import train_tissue
from tests.support.slides import tissue_image, write_svs
from tests.support.states import assert_index_is_whole, state_of


@pytest.fixture(params=sorted(Path(__file__).parent.glob("fixtures/*.zip")), ids=lambda it: it.stem)
def expected(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def test_a_collection_opens_whole_and_takes_more_with_its_encoders_entry(expected):
    slides = state_of(Path("atlas"))["slides"]
    assert {name: list(facts) for name, facts in slides.items()} == expected["slides"]
    assert_index_is_whole(Path("atlas"))
    best = search("atlas", "query.png").hits[0]
    assert (best.slide_id, best.score) == ("p.png", pytest.approx(1, abs=1e-4))
    assert embed("query.png", "atlas", encoder="models/tiny", precision="fp32").embedded == 1
    assert_index_is_whole(Path("atlas"))


def test_a_classifier_and_a_checkpoint_give_what_they_gave(expected):
    scores = {it.slide_id: it.probabilities["b"] for it in score_slides("atlas", "classifier")}
    assert scores == pytest.approx(expected["probabilities"], abs=1e-5)
    assert load_checkpoint(Path("checkpoint.pt")).fingerprint() == expected["checkpoint"]


def test_a_refined_checkpoint_gives_the_vector_that_it_gave():
    network = load_checkpoint(Path(__file__).parent / "fixtures/refined-v2.pt").network
    vector = network(torch.linspace(-2, 2, 3 * 16 * 16).view(1, 3, 16, 16))[0]
    assert vector[:3].tolist() == pytest.approx([-0.10003, -0.04782, 0.09723], abs=1e-4)


def test_newer_versions_are_refused_and_left_alone(expected):
    with h5py.File("atlas/features/s0.h5", "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(PathembedError, match="Upgrade pathembed"):
        reindex("atlas")
    with pytest.raises(PathembedError, match="Upgrade pathembed"):
        Collection("atlas").read("s0")
    assert Path("atlas/features/s0.h5").exists()
    with closing(sqlite3.connect("atlas/catalogue.sqlite")) as catalogue:
        catalogue.execute("PRAGMA user_version = 99")
    with pytest.raises(PathembedError, match="Upgrade pathembed"):
        Collection("atlas")


def test_a_collection_keeps_its_tiles_and_its_classifier_scores_a_new_one(expected):
    slide = write_svs(Path("late.svs"), tissue_image(1400, 1400), mpp=0.2527)
    for folder, side_px in (("atlas", expected.get("side_px", 443)), ("new", 448)):
        embed(slide, folder, encoder="models/tiny", index=False)
        collection = Collection(folder)
        (late,) = (it for it in collection.slides() if it.slide_id == "late")
        assert set(collection.read(late).size_px) == {side_px}
    assert [it.slide_id for it in score_slides("new", "classifier")] == ["late"]


def test_blur_boxes_failures_and_tissue_models_open_as_they_were_stored(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "fixtures/cohort/v3.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    expected = json.loads(Path("expected.json").read_text())
    assert Collection("atlas").recipe.tiling.skip_blurred
    assert {it.slide_id: it.flags for it in qc("atlas")} == expected["flags"]
    (score,) = score_slides("atlas", "classifier")
    assert score.tiles == expected["tiles"]
    assert score.probabilities["b"] == pytest.approx(expected["probability"], abs=1e-5)
    assert map_tissue("atlas", "tissue")[0].shares == expected["shares"]
    stored = json.loads(Path("tissue/tissue.json").read_text())["validation"]["classes"]
    from_boxes = train_tissue("atlas", out="from-the-boxes").classes
    assert [(it.name, it.tiles) for it in from_boxes] == [
        (it["name"], it["tiles"]) for it in stored
    ]
