"""Who the patient is in a collection, also after a merge, and what a study keeps apart."""

import numpy as np
import pytest

from pathembed import evaluate, merge, probe, remove
from pathembed.errors import CohortError, CollectionError, TableError
from pathembed.store.collection import Collection
from pathembed.store.metadata import update_metadata
from pathembed.store.selection import select
from pathembed.tables.conditions import conditions_of
from tests.support.collections import make_collection, random_bags


def collection_of(folder, rows, **options):
    return make_collection(folder, random_bags(dict.fromkeys(rows, 1)), rows, **options)


def cases_in(folder):
    return [slide.case_id for slide in Collection(folder).slides()]


@pytest.mark.parametrize(
    "column", ["Patient ID", "patient", "PatientID", "submitter_id", "case_id"]
)
def test_the_patient_is_read_from_a_table_and_a_missing_one_joins_nobody(tmp_path, column):
    collection_of(tmp_path / "c", {name: {} for name in "abcdef"})
    cells = ["p1", "p1", "NA", "NA", "[Not Available]", ""]
    rows = (f"{name},{cell}\n" for name, cell in zip("abcdef", cells, strict=True))
    (tmp_path / "t.csv").write_text(f"slide_id,{column}\n{''.join(rows)}")
    update_metadata(tmp_path / "c", tmp_path / "t.csv")
    assert cases_in(tmp_path / "c") == ["p1", "p1", "c", "d", "e", "f"]
    (tmp_path / "u.csv").write_text(f"{column},age\np1,60\n")
    assert list(update_metadata(tmp_path / "c", tmp_path / "u.csv", key=column).values) == [
        "a",
        "b",
    ]


def test_stored_slides_gain_patients_and_keep_those_that_were_given(tmp_path):
    rows = {
        "TCGA-05-4250-01Z-00-DX1.ab": {},
        "TCGA-05-4250-01Z-00-DX2.cd": {},
        "TCGA-05-4382-01Z-00-DX1.ef": {"case_id": "mine", "patient_id": "theirs"},
        "x": {"case_id": "NA", "patient_id": "7.0"},
        "y": {"case_id": "NA"},
    }
    collection_of(tmp_path, rows)
    assert cases_in(tmp_path) == ["TCGA-05-4250", "TCGA-05-4250", "mine", "7", "y"]
    with pytest.raises(CollectionError, match="has no case NA"):
        remove(tmp_path, "NA", cases=True)
    assert len(remove(tmp_path, "TCGA-05-4250", cases=True)) == 2


@pytest.mark.parametrize(
    ("case", "hospitals", "shared_ids", "merged"),
    [
        ("1", ("Leeds", "York"), None, "York:1"),
        ("1", ("Leeds", "LEEDS"), None, "1"),
        ("1", ("Leeds", ""), "same", "1"),
        ("1", ("Leeds", "York"), "same", "York:1"),
        ("1", ("", ""), "different", "b:1"),
        ("TCGA-05-4250", ("", ""), None, "TCGA-05-4250"),
    ],
)
def test_a_merge_keeps_two_hospitals_cases_apart(tmp_path, case, hospitals, shared_ids, merged):
    for name, hospital in zip("ab", hospitals, strict=True):
        collection_of(tmp_path / name, {name: {"case_id": case, "hospital": hospital}})
    merge(tmp_path / "b", tmp_path / "a", shared_ids=shared_ids, index=False)
    assert cases_in(tmp_path / "a") == [case, merged]


def test_a_table_finds_its_own_hospitals_patient_after_a_merge(tmp_path):
    for name in "ab":
        collection_of(tmp_path / name, {name: {"patient_id": "1", "hospital": name.upper()}})
    merge([tmp_path / "a", tmp_path / "b"], both := tmp_path / "both", index=False)

    def updated(text):
        (tmp_path / "t.csv").write_text(text)
        return list(update_metadata(both, tmp_path / "t.csv").values)

    assert updated("patient_id,hospital,grade\n1,B,high\n") == ["b"]
    assert updated("patient_id,hospital,grade\n1,A,low\n") == ["a"]
    with pytest.raises(TableError, match="names several patients"):
        updated("patient_id,grade\n1,high\n")
    updated("slide_id,patient_id\na,2\n")
    assert cases_in(both) == ["2", "B:1"]


def test_a_merge_that_cannot_tell_copies_nothing(tmp_path):
    for name in "ab":
        collection_of(tmp_path / name, {name: {"patient_id": "1"}})
    with pytest.raises(CollectionError, match="Add `shared_ids='same'`"):
        merge([tmp_path / "a", tmp_path / "b"], tmp_path / "all")
    assert not (tmp_path / "all").exists()


def test_a_filter_takes_every_spelling_of_a_label_but_not_of_an_id(tmp_path):
    rows = {"a": {"dx": "LUAD"}, "A": {"dx": "luad"}, "b": {"dx": "LUSC"}}
    snapshot = collection_of(tmp_path, rows, kind="patch").snapshot()
    wheres = ("dx=Luad", "dx!=luad", "slide_id=a")
    assert [select(snapshot, conditions_of(it)).wanted.sum() for it in wheres] == [2, 1, 1]


def test_patches_without_patients_give_no_figure(tmp_path):
    collection_of(tmp_path, {f"p{at}": {"label": "ab"[at % 2]} for at in range(20)}, kind="patch")
    for measure in (lambda: evaluate(tmp_path), lambda: probe(tmp_path, "label")):
        with pytest.raises(CohortError, match="20 patches have no case_id"):
            measure()


def test_a_probe_does_not_take_the_hospital_for_the_class(tmp_path):
    random = np.random.default_rng(0)
    stains = 3 * random.normal(size=(20, 32))
    bags = {f"s{at}": stains[at % 20] + random.normal(size=(4, 32)) for at in range(120)}
    rows = {name: {"lab": f"h{at % 20}", "label": "ab"[at % 2]} for at, name in enumerate(bags)}
    make_collection(tmp_path, bags, rows)
    honest, flattering = probe(tmp_path, "label"), probe(tmp_path, "label", group="none")
    assert honest.group == "lab" and honest.interval[0] < 0.5 < 0.9 < flattering.balanced_accuracy
