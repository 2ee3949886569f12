"""Programs written against a release keep working, and what it stored gives the same answers."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import release

RELEASES = sorted(Path(__file__).parent.glob("fixtures/releases/*.zip"))
# These now follow from the data and the other options. The changelog has their upgrade steps.
NEW_DEFAULTS = (
    *("pathembed train --preset", "pathembed train --method"),
    *("pathembed mil train --by", "pathembed mil score --by"),
)


@pytest.fixture(params=RELEASES, ids=lambda it: it.stem)
def record(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)


def recorded(file, key):
    return json.loads(Path(file).read_text())[key]


def nearly(value):
    if isinstance(value, dict):
        return {key: nearly(it) for key, it in value.items()}
    if isinstance(value, list):
        return list(map(nearly, value))
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value


@pytest.mark.parametrize("question", release.QUESTIONS, ids=lambda it: it.__name__)
def test_stored_files_give_the_same_answers(record, question):
    assert question() == nearly(recorded("answers.json", question.__name__))


def test_flags_and_routes_remain(record):
    flags = recorded("interface.json", "flags") | dict.fromkeys(NEW_DEFAULTS)
    assert flags.items() <= release.flags_of().items()
    assert set(recorded("interface.json", "routes")) <= set(release.routes_of("atlas"))
