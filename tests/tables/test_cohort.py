"""One answer to which label a cell holds, in every command."""

import numpy as np
import pytest

import pathembed
from pathembed.errors import CohortError
from pathembed.mil.cohort import Study, select_cohort
from pathembed.store.records import SlideInfo, Tiles
from pathembed.store.writer import writing
from pathembed.tables.cohort import hospital_of
from tests.support.collections import make_collection

SPELLINGS = ["LUAD", "Small cell", "luad", "small  Cell"]


@pytest.fixture
def lung(tmp_path):
    random = np.random.default_rng(0)
    bags = {
        f"s{at:02}": random.normal(at % 2 * 3, size=(4, 8)).astype(np.float32) for at in range(24)
    }
    rows = {
        name: {"diagnosis": SPELLINGS[at % 4], "site": f"h{at % 3}"} for at, name in enumerate(bags)
    }
    return make_collection(tmp_path / "lung", bags, rows)


def test_spellings_of_a_label_are_one_class_everywhere(lung, tmp_path):
    folder, names = lung.folder, ["LUAD", "Small cell"]
    cohort = select_cohort(lung.snapshot(), Study(label="diagnosis", positive="luad"))
    assert (list(cohort.classes), cohort.positive) == (names, 0)
    assert pathembed.probe(folder, "diagnosis").classes == names
    assert list(pathembed.evaluate(folder).categories) == names
    answer = pathembed.consult(folder, slide="s00")
    assert (answer.diagnoses, answer.suggestions[0].label) == (2, names[0])
    assert pathembed.qc(folder, batch="site").batch.diagnosis.values == 2
    tissue = pathembed.train_tissue(folder, label="diagnosis", out=tmp_path / "tissue")
    assert [each.name for each in tissue.classes] == names


def test_a_study_takes_the_filters_of_a_search(lung):
    def slides(where):
        cohort = select_cohort(lung.snapshot(), Study(label="diagnosis", where=where))
        return {slide.slide_id for slide in cohort.slides}

    hits = pathembed.search(
        lung.folder, np.ones(8, np.float32), by="slide", k=24, where="site=h0,h2"
    )
    assert slides("site=h0,h2") == {hit.slide_id for hit in hits} and len(hits) == 16
    with pytest.raises(pathembed.PathembedError, match="Give each filter by itself"):
        slides("site=h0,diagnosis=LUAD")
    with pytest.raises(CohortError, match="No slide is left"):
        slides("site=h9")


def test_a_hospital_comes_from_its_column_before_a_barcode():
    slide = "TCGA-05-4250-01Z-00-DX1"
    assert hospital_of({"centre": "Leeds"}, slide) == "Leeds"
    assert hospital_of({"hospital": "NA", "site": "lung"}, "case 7", slide) == "05"
    assert hospital_of({"site": "lung"}, "case 7") == ""


@pytest.mark.parametrize(("column", "options"), [("category", {}), ("dx", {"learn": "dx"})])
def test_annotations_do_not_take_the_place_of_the_diagnosis(tmp_path, column, options):
    recipe = make_collection(tmp_path, {"first": np.ones((2, 8), np.float32)}).recipe
    with writing(tmp_path, "test", recipe) as writer:
        for at in range(8):
            vectors = np.random.default_rng(at).normal(at % 2, size=(2, 8)).astype(np.float32)
            tiles = Tiles(
                vectors, np.eye(2, dtype=int), np.ones(2, int), np.array(["fat", "skin"], object)
            )
            slide = SlideInfo(slide_id=f"s{at}", case_id=f"s{at}", kind="slide", tiles=2)
            metadata = {slide.slide_id: {column: "ab"[at % 2]}}
            writer.add([slide], tiles, runtime="test", precision="fp32", metadata=metadata)
    assert pathembed.evaluate(tmp_path, **options).label == column
    assert pathembed.consult(tmp_path, slide="s0").label == ("label" if options else column)
