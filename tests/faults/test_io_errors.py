"""A read or write that fails, or a kill just before it, loses nothing and is not called damage."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.writing_commands import COMMANDS, prepare

ROOT = Path(__file__).parents[2]
EVERY = 10**6
SOME = {"remove": 80, "metadata": 20, "merge": 20, "import": 20, "dump": 10, "mil train": 4}
SOME |= {"reindex": 6, "export over": 15}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    folder = tmp_path_factory.mktemp("faults")
    source = ROOT / "tests/support/faulty_io.c"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", folder / "faulty.so", source, "-ldl"], check=True
    )
    # The collections name their slides by path, so each copy goes back to this place.
    prepare(folder / "work", index=False)
    (folder / "work").rename(folder / "template")
    return folder


@pytest.mark.timeout(7200)
@pytest.mark.parametrize(
    ("command", "most", "fault"),
    [
        *((command, most, "error") for command, most in SOME.items()),
        *(
            pytest.param(command, EVERY, fault, marks=pytest.mark.slow)
            for command in COMMANDS
            for fault in ("error", "kill")
        ),
    ],
)
def test_the_same_command_then_ends_as_a_clean_run(folder, command, most, fault):
    arguments = [folder / "template", folder / "work", command, str(most), fault]
    environment = os.environ | {"LD_PRELOAD": str(folder / "faulty.so")}
    line = [sys.executable, "-m", "tests.support.injecting", *arguments]
    done = subprocess.run(line, env=environment, cwd=ROOT, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
