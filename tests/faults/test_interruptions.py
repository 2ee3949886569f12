"""Ctrl-C, a full disk, broken decoders, and other commands beside a run."""

import os
import shutil
import signal
import struct
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from pathembed.cli.main import main
from pathembed.store import maintenance
from pathembed.store.maintenance import check
from tests.support.commands import finish, finished_slides, start
from tests.support.namespace import on_a_small_disk
from tests.support.sabotage import release, sabotaged, stuck_on_the_last_slide
from tests.support.states import assert_index_is_whole, state_of


def test_ctrl_c_stops_a_run_and_keeps_finished_slides(cohort, tmp_path):
    atlas = tmp_path / "atlas"
    with stuck_on_the_last_slide(cohort.embed, tmp_path) as process:
        process.send_signal(signal.SIGINT)
        assert "Aborted" in finish(process, status=1)
    kept = finished_slides(atlas)
    assert len(kept) >= 4
    assert not state_of(atlas)["partial"]
    assert finish(start(*cohort.embed, "-c", atlas))["skipped"] >= len(kept)
    assert state_of(atlas) == state_of(cohort.unbroken)


def test_a_ctrl_c_that_lands_in_a_finaliser_still_stops_the_command(monkeypatch):
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    def work(*_, **__):
        Interrupted()
        time.sleep(30)
        raise AssertionError("it went on")

    monkeypatch.setattr(maintenance, "reindex", work)
    assert "Aborted" in CliRunner().invoke(main, ["reindex", "-c", "atlas"]).output


def test_search_works_beside_a_run_and_a_second_writer_is_told_who_holds_it(cohort, tmp_path):
    atlas = tmp_path / "atlas"
    with stuck_on_the_last_slide(cohort.embed, tmp_path) as process:
        assert len(finish(start("search", cohort.inputs / "p0.png", "-c", atlas))) == 10
        refusal = finish(start("remove", "s00", "-c", atlas), status=1)
        assert f"`embed` (process {process.pid} " in refusal
        release(tmp_path)
        finish(process)
    assert state_of(atlas) == state_of(cohort.unbroken)
    assert_index_is_whole(atlas)


def test_a_decoder_that_crashes_or_hangs_costs_only_its_file(cohort, tmp_path):
    environment = sabotaged(tmp_path, CRASH_ON="s02.svs p1.png", HANG_ON="s05.svs")
    arguments = [*cohort.embed, "-c", tmp_path / "atlas", "--read-timeout", 12, "--no-index"]
    report = finish(start(*arguments, env=environment), status=1)
    reasons = {Path(failure["path"]).name: failure["reason"] for failure in report["failed"]}
    assert reasons.keys() == {"s02.svs", "s05.svs", "p1.png"}
    assert "crashed (Abort" in reasons["s02.svs"]
    assert "no answer in 12 s" in reasons["s05.svs"]
    others = state_of(cohort.unbroken)["slides"]
    del others["s02"], others["s05"], others["p1.png"]
    assert state_of(tmp_path / "atlas")["slides"] == others


@pytest.mark.parametrize(
    "size_kb", [700, *(pytest.param(size, marks=pytest.mark.slow) for size in range(20, 1200, 110))]
)
def test_a_full_disk_is_a_clear_error_and_leaves_nothing_half_written(cohort, tmp_path, size_kb):
    (small := tmp_path / "small").mkdir()
    prefix = on_a_small_disk(small, size_kb, atlas := tmp_path / "atlas")
    assert "is full" in finish(start(*cohort.embed, "-c", small, prefix=prefix), status=1)
    assert not list(atlas.rglob("*.partial"))
    if finished_slides(atlas):
        assert not [problem for problem in check(atlas) if "reindex" not in problem]
    finish(start(*cohort.embed, "-c", atlas))
    assert state_of(atlas) == state_of(cohort.unbroken)
    assert_index_is_whole(atlas)


def test_embed_redoes_the_damaged_file_that_doctor_found(cohort, tmp_path):
    atlas = shutil.copytree(cohort.unbroken, tmp_path / "atlas")
    finish(start(*cohort.embed, "-c", atlas, "--no-index"))
    path = atlas / "features" / "s07.h5"
    before, content = path.stat(), bytearray(path.read_bytes())
    first_vector = state_of(atlas)["slides"]["s07"][-1][0]
    content[content.index(struct.pack("<2f", *first_vector[:2]))] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # Rot leaves no such trace.
    assert "features of s07" in finish(start("doctor", "-c", atlas), status=1)["problems"][0]
    assert finish(start(*cohort.embed, "-c", atlas))["embedded"] == 1
    assert state_of(atlas) == state_of(cohort.unbroken)
    assert_index_is_whole(atlas)


@pytest.mark.parametrize("format", ["clam-pt", "stamp"])
def test_a_dump_onto_a_full_disk_says_so(cohort, tmp_path, format):
    (small := tmp_path / "small").mkdir()
    prefix = on_a_small_disk(small, 16, tmp_path / "left")
    dumping = start("dump", small, "-c", cohort.unbroken, "--format", format, prefix=prefix)
    assert "its disk is full" in finish(dumping, status=1)
    assert not list(tmp_path.rglob("*.partial"))
