import csv
import gzip
import io
import tracemalloc
import zipfile

import openpyxl
import pytest

from pathembed.errors import TableError
from pathembed.store.metadata import update_metadata
from pathembed.tables.reading import read_own_table, read_table
from pathembed.tables.writing import write_csv
from tests.support.collections import make_collection, random_bags

CLEAN = [{"slide_id": "007", "mpp": "0.25"}, {"slide_id": "NA", "mpp": "0.5"}]


def table(tmp_path, text, name="t.csv"):
    (tmp_path / name).write_text(text, "utf-8", newline="")
    return tmp_path / name


@pytest.mark.parametrize(
    "text",
    [
        "slide_id,mpp\n007,0.25\nNA,0.5\n",
        "\ufeffSlide ID;MPP\r\n007;0,25\r\nNA;0,5\r\n",
        "slide_id\tmpp\n007\t0.25\n\n\t\nNA\t0.5",
        "Cohort 1, March\n\nslide_id, mpp\n 007 , 0.25\nNA,0.5,\n",
        '"","slide_id","mpp"\n"1","007",0.25\n"2","NA",0.5\n',
        "sep=;\nFILENAME;mpp\n007;0,25\nNA;0,5\n",
    ],
)
def test_tables_as_people_save_them_read_like_clean_ones(tmp_path, text):
    assert read_table(table(tmp_path, text), needs=["slide_id"]).rows == CLEAN


def test_a_workbook_reads_as_excel_shows_it(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in (["Title"], [], ["Slide_ID", "mpp"], [7, 0.25], ["NA", 0.5]):
        sheet.append(row)
    sheet["A4"].number_format = "000"
    book.save(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx", needs=["slide_id"]).rows == CLEAN


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (b"id,label\n1,a", "t.csv", "needs a column named slide_id"),
        (b"slide_id,label\n1,a,b", "t.csv", "line 2: 3 cells"),
        (b"slide_id,a,A\n1,2,3", "t.csv", "'a' twice"),
        (b'slide_id,a\n1,"open\n2,b\n', "t.csv", "quotation marks"),
        (b"slide_id\ncaf\xe9", "t.csv", "not UTF-8"),
        (b"not a zip", "t.xlsx", "not a readable XLSX"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, content, name, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TableError, match=cause):
        read_table(tmp_path / name, needs=["slide_id"])


def test_written_text_cannot_run_as_a_formula(tmp_path):
    write_csv(tmp_path / "t.csv", ["=a", "b"], [["=1+1", -2], ["@x", "plain"]])
    with (tmp_path / "t.csv").open() as file:
        assert list(csv.reader(file)) == [["'=a", "b"], ["'=1+1", "-2"], ["'@x", "plain"]]


def test_metadata_joins_on_text_and_names_what_is_left(tmp_path):
    collection = make_collection(tmp_path / "c", random_bags({"007": 1, "7": 1, "1e3": 1}))
    text = "slide_id,Case ID,Grade\n007.svs,p1,2\n1e3,,3\n1000,p3,1\n"
    join = update_metadata(collection.folder, table(tmp_path, text))
    assert (join.rows_without_slide, join.slides_without_row) == (["1000"], ["7"])
    update_metadata(collection.folder, table(tmp_path, "case_id,age\np1,61\n"))
    update_metadata(collection.folder, table(tmp_path, "path,grade\nD:\\scans\\1e3.svs,\n"))
    assert {s.slide_id: (s.case_id, s.metadata) for s in collection.slides()} == {
        "007": ("p1", {"grade": "2", "age": "61"}),
        "1e3": ("1e3", {}),
        "7": ("7", {}),
    }


def test_rows_that_disagree_change_nothing(tmp_path):
    collection = make_collection(tmp_path / "c", random_bags({"a": 1}))
    with pytest.raises(TableError, match="lines 2 and 3"):
        update_metadata(collection.folder, table(tmp_path, "slide_id,grade\na,1\na.svs,2\n"))
    assert collection.slides()[0].metadata == {}


def test_written_text_is_read_back_as_it_was(tmp_path):
    values = ["+", "-", "-1.5", "=1+1", "'quoted'", "+2 or more"]
    write_csv(tmp_path / "t.csv", ["slide_id"], zip(values))
    rows = read_table(tmp_path / "t.csv", needs=["slide_id"]).rows
    assert [row["slide_id"] for row in rows] == values


def test_a_merged_cell_holds_for_each_of_its_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Title"], ["slide_id", "case_id"], ["a", "P1"], ["b"], ["c"], ["d"], ["e", "P2"]):
        book.active.append(row)
    book.active.merge_cells("A1:B1")
    book.active.merge_cells("B3:B5")
    book.save(tmp_path / "t.xlsx")
    rows = read_table(tmp_path / "t.xlsx", needs=["slide_id"]).rows
    assert [row["case_id"] for row in rows] == ["P1", "P1", "P1", "", "P2"]


def test_thousands_beside_decimal_commas(tmp_path, caplog):
    text = "slide_id;size\na;1.250,5\nb;1\xa0250,5\nc;12.000\n"
    rows = read_table(table(tmp_path, text), needs=["slide_id"]).rows
    assert [row["size"] for row in rows] == ["1250.5", "1250.5", "12.000"]
    assert "'12.000', which is read as 12." in caplog.text


def test_our_own_table_keeps_names_that_a_users_would_lose(tmp_path):
    row = {"p_A": "1,000", "p_a": "=1+1", "p_a b": "007", "p_a_b": ""}
    write_csv(tmp_path / "t.csv", list(row), [list(row.values())])
    assert read_own_table(tmp_path / "t.csv") == [row]


@pytest.mark.parametrize("name", ["t.csv.gz", "t.zip", "T.XLSX.GZ"])
def test_a_packed_table_is_read_as_it_is_unpacked(tmp_path, name):
    text, path = b"slide_id,mpp\n007,0.25\nNA,0.5\n", tmp_path / name
    if "XLSX" in name:
        book = openpyxl.Workbook()
        for line in text.decode().split():
            book.active.append(line.split(","))
        book.save(file := io.BytesIO())
        text = file.getvalue()
    path.write_bytes(gzip.compress(text))
    if name.endswith("zip"):
        with zipfile.ZipFile(path, "w") as archive:
            for member in ("README.md", "data/", "./data/t.csv", "__MACOSX/data/._t.csv"):
                archive.writestr(member, text * member.endswith("/t.csv"))
    assert read_table(path, needs=["slide_id"]).rows == CLEAN
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(TableError, match="cannot be unpacked"):
        read_table(path, needs=["slide_id"])


@pytest.mark.parametrize(
    ("upper", "lower", "columns"),
    [
        ("slide_id,Receptors,,Age", ",ER,PR,", "er pr age"),
        ("slide_id,Receptors,,Age", "slide_id,ER,PR,years", "er pr age"),
        ("slide_id,Primary,,Node", ",ER,PR,ER", "primary_er pr node_er"),
        ("slide_id,Receptors,Receptors,Age", ",ER,PR,", "er pr age"),
        ("Patient,,Receptors,", "slide_id,Age,ER,PR", "age er pr"),
        (",Receptors,,Diagnosis", "slide_id,ER,PR,", "er pr diagnosis"),
        (",Primary,,Node", "slide_id,ER,PR,ER", "primary_er pr node_er"),
    ],
)
def test_a_header_of_two_rows_names_each_column(tmp_path, upper, lower, columns):
    found = read_table(table(tmp_path, f"{upper}\n{lower}\ns1,a,b,c\n"), needs=["slide_id"])
    assert found.rows == [{"slide_id": "s1", **dict(zip(columns.split(), "abc", strict=True))}]


def test_a_workbooks_merged_header_names_each_column(tmp_path):
    book = openpyxl.Workbook()
    for row in (["slide_id", "Receptors", None], [None, "ER", "PR"], ["s1", "pos", "neg"]):
        book.active.append(row)
    for cells in ("A1:A2", "B1:C1"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "t.xlsx")
    found = read_table(tmp_path / "t.xlsx", needs=["slide_id"])
    assert found.rows == [{"slide_id": "s1", "er": "pos", "pr": "neg"}]


def test_a_row_with_an_id_is_no_part_of_the_header(tmp_path):
    found = read_table(table(tmp_path, "block,slide_id,dx,\n,s0,LUAD,recut\n"), needs=["slide_id"])
    assert found.rows == [{"block": "", "slide_id": "s0", "dx": "LUAD"}]


@pytest.mark.parametrize(
    ("columns", "rows", "cause"),
    [
        (20_000, 200, "5,000 columns"),
        (4_999, 50_000, "10,000,000 cells"),
        (1, 2_100_000, "2,000,000 rows"),
        (200_000, 1, "in a row"),
    ],
)
def test_a_table_past_a_limit_is_refused_before_it_is_built(tmp_path, columns, rows, cause):
    path = table(tmp_path, "slide_id," + ",".join(map("g{}".format, range(columns))) + "\ns" * rows)
    tracemalloc.start()
    try:
        with pytest.raises(TableError, match=cause):
            read_table(path, needs=["slide_id"])
        assert tracemalloc.get_traced_memory()[1] < 400e6
    finally:
        tracemalloc.stop()
