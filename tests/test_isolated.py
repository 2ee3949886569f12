"""Runs the tests marked `isolated`, each file in a network namespace of its own."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import pathembed
from tests.support.namespace import isolating

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("name", "which"),
    [
        ("store/index/test_milvus_contract.py", "isolated and not slow"),
        pytest.param(
            "store/index/test_milvus_contract.py", "isolated and slow", marks=pytest.mark.slow
        ),
        ("embedding/test_ray.py", "isolated"),
    ],
)
def test_in_a_namespace(name, which, tmp_path):
    run_isolated(name, which, tmp_path)


@pytest.mark.parametrize("which", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_remote_slides_in_a_namespace(which, tmp_path, monkeypatch):
    """No hub can be reached in there, so the tutorial's slides and encoder are fetched first."""
    folder = tmp_path / "tutorial"
    subprocess.run([sys.executable, ROOT / "examples/sample_data.py", folder], check=True)
    pathembed.embed(folder / "slides", folder / "atlas", index=False)
    monkeypatch.setenv("PATHEMBED_TUTORIAL", str(folder))
    run_isolated("remote", f"isolated and {which}", tmp_path)


def run_isolated(name, which, tmp_path):
    if not isolating():
        pytest.skip("needs a network namespace (`unshare -n` or `unshare -rn`)")
    command = [sys.executable, "-m", "pytest", "-v", "-m", which, f"tests/{name}"]
    command += [f"--basetemp={tmp_path / 'inner'}", "-p", "no:cacheprovider"]
    log = tmp_path / "log"
    with log.open("w") as out:
        inner = subprocess.Popen(
            [*isolating(), *command], cwd=ROOT, stdout=out, stderr=out, start_new_session=True
        )
    try:
        assert inner.wait() == 0, log.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(inner.pid, signal.SIGKILL)
    if " PASSED" not in log.read_text():
        pytest.skip(log.read_text().partition("short test summary info")[2].strip("= \n"))
