"""After `remove`, no byte of a collection names the patient."""

import numpy as np
import pytest

import pathembed
from pathembed.quality.measuring import measures_of
from pathembed.slides.geometry import Box
from pathembed.store.boxes import add_box
from pathembed.store.collection import Collection
from pathembed.store.exchange.merging import Destination
from pathembed.store.writer import Writer
from tests.support.collections import make_collection, random_bags
from tests.support.damage import flip_vector
from tests.support.models import tiny_entry
from tests.support.slides import tissue_image, write_svs


def naming(folder, text):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if text in path.name or text.encode() in path.read_bytes()]


@pytest.fixture
def embed(tmp_path):
    """Embeds rows of slide and case. A slide whose id ends in `bad` fails."""
    options = {"encoder": tiny_entry(tmp_path / "models").path, "precision": "fp32"}

    def embed(cases, name="atlas", **more):
        for seed, slide in enumerate(cases):
            path = write_svs(tmp_path / f"{slide}.svs", tissue_image(700, 700, seed))
            if slide.endswith("bad"):
                path.write_bytes(b"II*\0 cut short")
        rows = "".join(f"{slide}.svs,{case}\n" for slide, case in cases.items())
        (tmp_path / "cases.csv").write_text("path,case_id\n" + rows)
        pathembed.embed(tmp_path / "cases.csv", tmp_path / name, **options, **more)
        return tmp_path / name

    return embed


@pytest.mark.parametrize("told", ["at once", "later", "by its name"])
def test_a_failed_slide_goes_with_its_patient(embed, tmp_path, told):
    bad = "Smith_bad" if told == "by its name" else "his-bad"
    atlas = embed({"ok": "Smith", bad: "Smith" if told == "at once" else "", "a-bad": "Jones"})
    if told == "later":
        (tmp_path / "more.csv").write_text("slide_id,patient_id\nok,Smith\nhis-bad,Smith\n")
        pathembed.update_metadata(atlas, tmp_path / "more.csv")
    assert set(pathembed.remove(atlas, "Smith", cases=True)) == {"ok", bad}
    assert naming(atlas, "Smith") == naming(atlas, bad) == []
    assert [it.slide_id for it in pathembed.info(atlas).failed] == ["a-bad"]


@pytest.mark.parametrize("moved", [["a"], ["a", "b"]])
def test_a_slide_that_went_to_another_case_forgets_the_first(embed, tmp_path, moved):
    atlas = embed({"a": "Smith", "b": "Smith", "c": "Jones"})
    (tmp_path / "more.csv").write_text(
        "slide_id,case_id\n" + "".join(f"{it},Jones\n" for it in moved)
    )
    pathembed.update_metadata(atlas, tmp_path / "more.csv")
    before = pathembed.open(atlas).search(slide="c", include_own_case=True)
    assert pathembed.remove(atlas, "Smith", cases=True) == ["b"][len(moved) - 1 :]
    assert naming(atlas, "Smith") == []
    after = pathembed.open(atlas).search(slide="c", include_own_case=True)
    assert {"a"} <= {hit.slide_id for hit in after} <= {hit.slide_id for hit in before}


def test_an_interrupted_merge_or_embed_leaves_no_picture(embed, monkeypatch):
    atlas, other = embed({"a": "Smith"}), embed({"b": "Jones", "merged": "Smith"}, "other")
    (atlas / "pictures/mine.jpg").write_bytes(b"the user's")

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Destination, "add", interrupt)
        pathembed.merge(other, atlas, shared_ids="same")
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Writer, "register", interrupt)
        embed({"embedded": "Smith"})
    (atlas / "features/embedded.h5").unlink()
    pathembed.remove(atlas, "Smith", cases=True)
    assert [path.name for path in (atlas / "pictures").iterdir()] == ["mine.jpg"]


@pytest.mark.parametrize("boxes", ["kept", "deleted", "damaged"])
def test_a_class_of_tissue_goes_with_the_last_patient_who_has_it(tmp_path, boxes):
    collection = make_collection(atlas := tmp_path / "atlas", random_bags(dict.fromkeys("abc", 30)))
    for slide, rare in zip(collection.slides(), ("tumour", "tumour", "Smith's"), strict=True):
        add_box(collection, slide, Box(0, 0, 2240, 224), "stroma")
        add_box(collection, slide, Box(0, 448, 2240, 224), rare)
    pathembed.map_tissue(atlas, pathembed.train_tissue(atlas, out=tmp_path / "model").model)
    pathembed.remove(atlas, "a", cases=True)
    assert "tissue_class" in pathembed.open(atlas).tiles("b")
    if boxes == "deleted":
        collection.boxes_path("c").unlink()
    elif boxes == "damaged":
        collection.boxes_path("c").write_text("{")
    pathembed.remove(atlas, "c", cases=True)
    assert naming(atlas, "Smith") == []


def test_work_that_began_before_the_removal_stores_nothing(embed, monkeypatch):
    collection = Collection(embed({"Smith-1": "Smith"}))
    collection.measures_path("Smith-1").unlink()
    snapshot = collection.snapshot()

    def write_too_late(layout, slide, _):
        pathembed.remove(collection.folder, "Smith", cases=True)
        layout.measures_path(slide.slide_id).write_bytes(b"a thumbnail")

    monkeypatch.setattr("pathembed.quality.measuring.write_measures", write_too_late)
    assert measures_of(snapshot, read_slides=True)[0]
    assert snapshot.stored("late-1", lambda: {"names": np.frombuffer(b"Smith", np.uint8)})
    assert naming(collection.folder, "Smith") == []


def test_a_damaged_slide_that_was_the_patients_does_not_stop_it(embed, tmp_path):
    atlas = embed({"a": "Smith", "b": "Smith", "a-bad": ""})
    for row in ("a,Jones", "a-bad,Smith"):
        (tmp_path / "more.csv").write_text(f"slide_id,case_id\n{row}\n")
        pathembed.update_metadata(atlas, tmp_path / "more.csv")
    flip_vector(atlas, "a")
    assert set(pathembed.remove(atlas, "Smith", cases=True)) == {"b", "a-bad"}
    assert naming(atlas, "Smith") == []


def test_a_failed_slide_stays_with_its_patient_through_a_merge(embed):
    atlas, york = (
        embed({"a": "Smith"}),
        embed({"b": "Jones", "y": "Smith", "z-bad": "Smith"}, "York"),
    )
    pathembed.merge(york, atlas, shared_ids="different")
    assert set(pathembed.remove(atlas, "York:Smith", cases=True)) == {"y", "z-bad"}
