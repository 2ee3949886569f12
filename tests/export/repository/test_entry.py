import errno
import json
import logging
from dataclasses import replace

import numpy as np
import pytest

from pathembed.errors import ModelError, UsageError
from pathembed.export.repository.description import ModelDescription, fingerprint
from pathembed.export.repository.entry import (
    copy_entry,
    default_repository,
    list_entries,
    open_entry,
    publish,
    staging,
)
from tests.support.models import tiny_entry


def test_an_entry_reads_back_as_written(tmp_path):
    entry = tiny_entry(tmp_path)
    assert open_entry(entry.path) == entry
    assert list_entries(tmp_path) == [entry]
    assert list_entries(tmp_path / "absent") == []


def test_the_default_repository_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("PATHEMBED_REPOSITORY", raising=False)
    monkeypatch.setenv("PATHEMBED_CACHE", str(tmp_path))
    assert default_repository() == tmp_path / "models"
    monkeypatch.setenv("PATHEMBED_REPOSITORY", str(tmp_path / "mine"))
    assert default_repository() == tmp_path / "mine"


def test_a_newer_format_is_refused_and_an_added_key_is_not(tmp_path):
    description = tiny_entry(tmp_path).description
    stored = json.loads(description.to_json())
    assert ModelDescription.from_json(json.dumps({**stored, "added": 1})) == description
    with pytest.raises(ModelError, match="Upgrade pathembed"):
        ModelDescription.from_json(json.dumps({**stored, "format_version": 2}))


@pytest.mark.parametrize("text", [b"", b"[]", b'{"format_version": 1}', b"\xff\xfe\xfd"])
def test_a_damaged_entry_is_named_and_does_not_hide_the_others(tmp_path, caplog, text):
    good, bad = tiny_entry(tmp_path, "good"), tiny_entry(tmp_path, "bad")
    (bad.path / "description.json").write_bytes(text)
    with pytest.raises(ModelError, match="bad has a damaged description"):
        open_entry(bad.path)
    with caplog.at_level(logging.WARNING):
        assert list_entries(tmp_path) == [good]
    assert "damaged" in caplog.text


def test_configs_without_weights_are_not_entries_and_can_be_filled(tmp_path):
    tiny_entry(tmp_path).onnx_path.unlink()
    assert list_entries(tmp_path) == []
    assert [tiny_entry(tmp_path)] == list_entries(tmp_path)


def test_a_failed_write_keeps_the_old_entry_and_clears_abandoned_ones(tmp_path):
    entry = tiny_entry(tmp_path)
    (tmp_path / ".killed.partial").mkdir()
    with pytest.raises(OSError, match="full"), staging(tmp_path) as onnx_path:
        onnx_path.write_bytes(b"half")
        raise OSError("full")
    assert [path for path in tmp_path.iterdir() if path.is_dir()] == [entry.path]
    assert open_entry(entry.path) == entry


@pytest.mark.parametrize("name", ["../out", "a/b", "", ".hidden", 'quote"', "a\n"])
def test_a_name_cannot_leave_the_repository(tmp_path, name):
    description = replace(tiny_entry(tmp_path).description, name=name)
    with pytest.raises(UsageError, match="cannot name"), staging(tmp_path) as onnx_path:
        publish(onnx_path, description)


def test_a_folder_of_the_users_is_never_replaced(tmp_path):
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny" / "notes.txt").write_text("mine")
    with pytest.raises(ModelError, match="did not write it"):
        tiny_entry(tmp_path)
    assert (tmp_path / "tiny" / "notes.txt").read_text() == "mine"


def test_a_copy_is_made_once_and_keeps_another_model_of_its_name(tmp_path):
    entry, other = tiny_entry(tmp_path / "a"), tiny_entry(tmp_path / "b", seed=1)
    copy = copy_entry(entry, tmp_path / "b")
    assert copy.onnx_path.read_bytes() == entry.onnx_path.read_bytes()
    assert copy_entry(entry, tmp_path / "b") == copy
    assert list_entries(tmp_path / "b") == [other, copy]


def test_the_fingerprint_follows_values_and_settings_but_not_order():
    first, second = np.ones(3, np.float32), np.zeros(2, np.float32)
    base = fingerprint([first, second], {"pooling": "average"})
    assert base == fingerprint([second, first], {"pooling": "average"})
    assert base != fingerprint([first, second + 1e-9], {"pooling": "average"})
    assert base != fingerprint([first, second], {"pooling": "class token"})


def test_a_copy_that_cannot_be_written_names_the_folder(tmp_path, monkeypatch):
    def fail(source, target):
        raise OSError(errno.ENOSPC, "No space left on device", source, None, target)

    entry = tiny_entry(tmp_path / "models")
    monkeypatch.setattr("shutil.copyfile", fail)
    with pytest.raises(OSError, match="other cannot be written to: its disk is full"):
        copy_entry(entry, tmp_path / "other")
