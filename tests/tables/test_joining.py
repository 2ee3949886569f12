"""Tables as GDC, cBioPortal, STAMP and Slideflow publish them, and cells that only look alike."""

import pytest

import pathembed
from pathembed.errors import TableError
from pathembed.mil.cohort import Study, select_cohort
from pathembed.store.collection import Collection
from tests.support.collections import make_collection, random_bags

A, B = "TCGA-ZZ-0001", "TCGA-ZZ-0002"
SLIDES = [f"{A}-01Z-00-DX1.5E3F", f"{A}-11A-01-TS1.77AB", f"{B}-01Z-00-DX1.90CD"]


@pytest.fixture
def joined(tmp_path):
    def join(text, ids=SLIDES, metadata=None, **options):
        if not (tmp_path / "c").exists():
            make_collection(tmp_path / "c", random_bags(dict.fromkeys(ids, 1)), metadata)
        (tmp_path / "t.txt").write_text(text, "utf-8")
        pathembed.update_metadata(tmp_path / "c", tmp_path / "t.txt", **options)
        return [
            (it.case_id, it.metadata.get("stage")) for it in Collection(tmp_path / "c").slides()
        ]

    return join


@pytest.mark.parametrize(
    "text",
    [
        f"case_id,stage\n{A},I\n{B},II\n",
        f"PATIENT,stage\n{A},I\n{A},I\n{B},II\n",
        f"case_id\tcase_submitter_id\tstage\ttreatment_type\nu1\t{A}\tI\tRadiation\n"
        f"u1\t{A}\tI\tDrug\nu2\t{B}\tII\t'--\n",
        f"cases.case_id\tcases.submitter_id\tstage\nu1\t{A}\tI\nu2\t{B}\tII\n",
        f"#Patient\tStage\n#Who\tStage\n#STRING\tSTRING\n#1\t1\nPATIENT_ID\tSTAGE\n{A}\tI\n{B}\tII\n",
        f"PATIENT_ID\tSAMPLE_ID\tSTAGE\n{A}\t{A}-01\tI\n{A}\t{A}-11\tI\n{B}\t{B}-01\tII\n",
        f"slide_id,stage\n{A}-01Z-00-DX1,I\n{A}-11A-01-TS1,I\n{B}-01Z-00-DX1,II\n",
        f"patient,slide,stage\n{A},{SLIDES[0]},I\n{A},{SLIDES[1]},I\n{B},{SLIDES[2]},II\n",
        f"PATIENT,FILENAME,stage\n{A},x/{SLIDES[0]}.h5,I\n{A},{SLIDES[1]}.h5,I\n{B},{SLIDES[2]}.h5,II\n",
    ],
)
def test_published_tables_give_each_slide_its_patient_and_stage(joined, text):
    assert joined(text) == [(A, "I"), (A, "I"), (B, "II")]


def test_a_barcode_matches_whole_fields_only_and_keeps_a_given_case(joined):
    text = f"case_id,stage\n{A[:-1]},wrong\n{A}-0,wrong\n{B},II\n"
    found = joined(text, metadata={SLIDES[2]: {"case_id": "p2"}})
    assert found == [(SLIDES[0][:12], None), (SLIDES[1][:12], None), ("p2", "II")]


@pytest.mark.parametrize("header", ["block,scan,stage", "slide_id,scan,stage"])
def test_a_refusal_names_the_column_that_would_match(joined, header):
    text = f"{header}\nx,a,I\ny,b,II\n"
    with pytest.raises(TableError, match="add `key='scan'`"):
        joined(text, ["a", "b"])
    assert joined(text, key="Scan") == [("a", "I"), ("b", "II")]
    with pytest.raises(TableError, match="no column scam"):
        joined(text, key="scam")


def test_a_key_may_name_cases(joined):
    cases = {"a": {"case_id": "p1"}, "b": {"case_id": "p1"}}
    assert joined("mrn,stage\np1,I\n", "ab", cases, key="mrn") == [("p1", "I")] * 2


def test_rows_that_differ_are_refused_by_column_or_in_gdc_left_out(joined, caplog):
    with pytest.raises(TableError, match=r"lines 2 and 3 .* in stage\."):
        joined(f"case_id,age,stage\n{A},61,I\n{A},61.0,II\n")
    assert joined(f"case_submitter_id,stage\n{A},I\n{A},II\n{B},II\n")[1:] == [(A, None), (B, "II")]
    assert "disagree in them: stage" in caplog.text


def test_ids_that_a_spreadsheet_made_floats_still_match(joined):
    text = "slide_id,case_id,stage\n1001.0,5.0,I\n7.0,6,II\n1002,5,I\n"
    assert joined(text, ["007", "1001", "1002"]) == [("007", None), ("5.0", "I"), ("5.0", "I")]
    assert joined("case_id,stage\n5,III\n")[1:] == [("5.0", "III")] * 2


def test_marks_of_missing_values_are_no_class_and_doubtful_ones_are_named(tmp_path, caplog):
    marks = ["'--", "--", "[Not Available]", "[Discrepancy]", "not reported", "n/a", "#N/A", "<NA>"]
    cells = [*marks, "Ductal\xa0carcinoma", "Ductal carcinoma", "Unknown", "-"]
    metadata = {f"s{at:02}": {"dx": cell} for at, cell in enumerate(cells)}
    collection = make_collection(tmp_path, random_bags(dict.fromkeys(metadata, 1)), metadata)
    assert select_cohort(collection.snapshot(), Study(label="dx")).classes == (
        "-",
        "Ductal carcinoma",
        "Unknown",
    )
    assert "8 slides have no dx" in caplog.text
    assert "'Unknown' counts as a class" in caplog.text and "'-' counts" in caplog.text


def test_filters_see_through_spaces_and_thousands_and_name_other_text(tmp_path, caplog):
    cells = {"a": "1,250", "b": "1\u202f300", "c": "900", "d": ">2000", "e": "[Not Available]"}
    metadata = {name: {"days": cell, "dx": "Ductal carcinoma"} for name, cell in cells.items()}
    metadata["a"]["dx"], metadata["c"]["dx"] = "Ductal\xa0carcinoma", "Benign"
    bags = random_bags(dict.fromkeys(cells, 1))
    make_collection(tmp_path, bags, metadata)

    def found(where):
        return "".join(
            sorted(it.slide_id for it in pathembed.search(tmp_path, bags["a"], where=where))
        )

    assert found("dx=Ductal carcinoma") == found("dx!=Benign") == "abde"
    assert found("days=1250") == found("days=1,250") == "a" and not caplog.text
    assert found("days>1000") == found("days=1000..1500") == "ab"
    assert caplog.messages[-1].endswith("meet no comparison: '>2000'")


@pytest.mark.parametrize(
    ("other", "numbers", "warned"), [("1300", [1250, 1300], True), ("0,5", [1.25, 0.5], False)]
)
def test_a_comma_in_a_number_is_settled_by_its_column(
    joined, tmp_path, caplog, other, numbers, warned
):
    joined(f'slide_id,stage\na,"1,250"\nb,"{other}"\n', "ab")
    assert pathembed.open(tmp_path / "c").slides()["stage"].tolist() == numbers
    assert ("is read as 1250" in caplog.text) == warned


def test_slides_that_are_listed_under_their_patient_get_both_rows(joined, tmp_path):
    slides = [f"patient_{case}_node_{node}" for case in ("001", "010") for node in (0, 1)]
    rows = [f"{slide}.tif,{stage}" for slide, stage in zip(slides, "abcd", strict=True)]
    lines = ["patient,stage", "patient_001.zip,pN0", *rows[:2], "patient_010.zip,pN1", *rows[2:]]
    for _ in range(2):
        assert joined("\n".join(lines), slides) == [
            (slide[:11], stage) for slide, stage in zip(slides, "abcd", strict=True)
        ]
    assert Collection(tmp_path / "c").slides()[3].metadata["patient_stage"] == "pN1"


def test_numbered_cases_are_not_taken_for_the_slides_with_their_numbers(joined):
    slides = ["1", "2", "3", "4"]
    joined("slide_id,case_id,stage\n1,1,x\n2,1,x\n3,2,x\n4,2,x", slides)
    assert [row[1] for row in joined("case_id,stage\n1,A\n2,B\n3,C", slides)] == list("AABB")


def test_a_patients_row_need_not_stand_above_its_slides(joined):
    text = "patient,stage\np1_a.tif,x\np2_a.tif,y\np1.zip,pN0\np2.zip,pN1"
    assert joined(text, ["p1_a", "p2_a"]) == [("p1", "x"), ("p2", "y")]


def test_a_cases_row_counts_for_each_of_its_slides(joined, monkeypatch):
    slides = list("abcdef")
    joined("slide_id,case_id,stage\n" + "".join(f"{it},1,x\n" for it in slides), slides)
    monkeypatch.setattr("pathembed.tables.joining.MAX_CELLS", 10)
    with pytest.raises(TableError, match="more than 10 cells"):
        joined("case_id,stage\n1,A", slides)
