import pickle
from pathlib import Path

import pytest
from click.testing import CliRunner

from pathembed.cli.main import main
from pathembed.errors import SlideError, UsageError
from pathembed.remote.locations import locate, without_secrets
from pathembed.remote.servers import in_parallel
from pathembed.slides.inputs import resolve_inputs
from tests.support.slides import tissue_image, write_svs


@pytest.mark.parametrize(
    ("given", "shown", "name"),
    [
        ("s3://lab/a b/c#1?.svs", "s3://lab/a b/c#1?.svs", "c#1?.svs"),
        ("S3://lab/2024/", "s3://lab/2024", "2024"),
        (Path("gs://lab/a.svs"), "gs://lab/a.svs", "a.svs"),
        ("https://lab.test/a b.svs", "https://lab.test/a%20b.svs", "a b.svs"),
        ("https://me:SECRET@lab.test:8443/a%20b.svs", "https://lab.test:8443/a%20b.svs", "a b.svs"),
        ("https://lab.test/a.svs?X-Amz-Signature=SECRET", "https://lab.test/a.svs", "a.svs"),
        ("https://lab.test/a.svs?sv=2024&sig=SECRET#SECRET", "https://lab.test/a.svs", "a.svs"),
    ],
)
def test_an_address_as_text_has_no_secret_and_finds_itself_again(given, shown, name):
    address = locate(given)
    assert (str(address), address.name) == (shown, name)
    assert "SECRET" not in repr(address)
    assert locate(shown) == address == pickle.loads(pickle.dumps(address))


def test_files_that_only_a_query_names_stay_apart():
    first, second = (locate(f"https://lab.test/get?id={n}&token=SECRET") for n in (1, 2))
    assert first != second and str(first) != str(second)
    assert "SECRET" not in str(first) and locate(str(first)) == first


@pytest.mark.parametrize(
    "given",
    ["s3://key:SECRET@lab/a.svs", "https://me:SECRET/1@lab.test/a.svs", "ftp://me:SECRET@lab/a"],
)
def test_a_wrong_address_is_refused_without_being_quoted(given):
    with pytest.raises(UsageError) as caught:
        locate(given)
    assert "SECRET" not in f"{caught.value} {without_secrets('path', given)}"


def test_a_link_in_a_table_loses_only_secrets():
    for link in ("https://lis.test:8443/@me?case_key=1&design=4&author=x", "ftp://lab/a?id=3"):
        assert without_secrets("note", link) == link
    for link in ("lab.test/view?api_key=SECRET", "me:SECRET@lab.test/view"):
        assert without_secrets("note", f"see https://{link} too") == "see https://lab.test/view too"


def test_an_argument_that_takes_no_address_does_not_quote_one(tmp_path):
    words = ["stains", "https://lab.test/a.svs?sig=SECRET", "--out", str(tmp_path)]
    output = CliRunner().invoke(main, words).output
    assert "not an address" in output and "SECRET" not in output


def test_a_row_with_a_wrong_address_costs_only_itself(tmp_path):
    write_svs(tmp_path / "a.svs", tissue_image(300, 300))
    (tmp_path / "table.csv").write_text("path\naz://lab/b.svs?sig=SECRET\na.svs\n")
    found = resolve_inputs([tmp_path / "table.csv"])
    assert [source.id for source in found.sources] == ["a"]
    assert "line 2: Addresses that start with az://" in found.unreadable[0].reason


def test_a_slide_cannot_name_a_file_outside_its_folder():
    with pytest.raises(SlideError, match="another folder"):
        locate("s3://lab/slides") / "../../.bashrc"


def test_nested_parallel_work_does_not_wait_for_threads():
    sums = in_parallel(lambda n: sum(in_parallel(abs, range(n))), range(100))
    assert sums == [n * (n - 1) // 2 for n in range(100)]
