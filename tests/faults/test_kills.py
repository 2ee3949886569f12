"""After `kill -9` at any moment, the same command ends with what an unbroken run gives."""

import random
import shutil
import time

import psutil
import pytest

from pathembed.store.maintenance import reindex
from tests.support.commands import finish, start, wait_until
from tests.support.states import assert_index_is_whole
from tests.support.writing_commands import COMMANDS, outcome, prepare

KILLS = dict.fromkeys(COMMANDS, 25) | {"embed": 45, "remove": 45, "export": 10}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kills")
    prepare(folder / "work", index=True)
    return (folder / "work").rename(folder / "template")


def started_writing(template, words):
    """Start on a fresh copy, and return once a folder has changed: earlier kills do nothing."""
    shutil.rmtree(work := template.with_name("work"), ignore_errors=True)
    shutil.copytree(template, work, ignore=shutil.ignore_patterns("locks", "*.lock"))
    folders = [work, *(path for path in work.iterdir() if path.is_dir())]
    before = [folder.stat().st_mtime_ns for folder in folders]
    process = start(*words, cwd=work)
    wait_until(lambda: [it.stat().st_mtime_ns for it in folders] != before or process.poll())
    return process


def settled(work, command):
    if command == "shard":
        reindex(work / "north.atlas")
    assert_index_is_whole(work / ("imported" if command == "import" else "north.atlas"))
    return outcome(work)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("command", "kills"),
    [
        *((command, 1) for command in ("embed", "remove", "reindex")),
        *(pytest.param(*it, marks=pytest.mark.slow) for it in KILLS.items()),
    ],
)
def test_a_killed_command_loses_nothing(template, command, kills):
    words, work = COMMANDS[command].split(), template.with_name("work")
    process = started_writing(template, words)
    began = time.monotonic()
    finish(process)
    duration_s, expected = time.monotonic() - began, settled(work, command)
    moments, landed = random.Random(command), 0
    while landed < kills:
        process = started_writing(template, words)
        time.sleep(duration_s * (landed + moments.random()) / kills)
        children = psutil.Process(process.pid).children() if process.returncode is None else []
        process.kill()
        process.communicate()
        if process.returncode != -9:
            duration_s *= 0.9
            continue
        landed += 1
        wait_until(lambda children=children: not any(map(is_working, children)), timeout_s=10)
        again = start(*words, cwd=work)
        messages = again.communicate()[1]
        # A `remove` that was killed as it exited has nothing left to remove.
        assert again.returncode == 0 or "so nothing was removed" in messages, messages
        assert settled(work, command) == expected


def is_working(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
