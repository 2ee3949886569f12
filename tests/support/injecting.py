"""Runs a command once for each of its reads and writes, which fails. Needs `faulty_io.c`."""

import ctypes
import json
import os
import shutil
import sys
import traceback
from importlib import import_module
from pathlib import Path

from click.testing import CliRunner

from pathembed.cli.main import main
from pathembed.errors import PathembedError
from pathembed.export import encoder
from tests.support.writing_commands import COMMANDS, outcome

FAULTS = ctypes.CDLL(None)
NEVER = 10**9
NEW = ("imported", "out")


class InThisProcess:
    """For an export's child process, whose reads and writes would otherwise meet no fault."""

    def __init__(self, **_):
        pass

    def call(self, job):
        try:
            return job()
        except (PathembedError, OSError):
            raise
        except Exception as error:
            raise RuntimeError(repr(error)) from None

    def close(self):
        pass


def run(words, root, call=NEVER, kills=False):
    """In a fork, which has imported everything. Gives the status, the output and the calls."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        os.chdir(root)
        encoder.Worker = InThisProcess
        FAULTS.arm(bytes(root), ctypes.c_long(call), kills)
        # The library sees only whole paths.
        words = [str(root / it) if (root / it).exists() or it in NEW else it for it in words]
        result = CliRunner().invoke(main, words)
        calls = call - ctypes.c_long.in_dll(FAULTS, "calls_left").value
        crashed = result.exception and not isinstance(result.exception, SystemExit)
        text = "".join(traceback.format_exception(result.exception)) if crashed else result.output
        os.write(writing, json.dumps([result.exit_code, text[-9000:], calls]).encode())
        os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as answer:
        told = answer.read()
    os.waitpid(child, 0)
    return json.loads(told) if told else [-9, "", call]


def check(template, root, command, most, kills):
    words = COMMANDS[command].split() + ["--no-index"] * (command in ("embed", "import", "merge"))
    # A shard's work shows once a writer has taken it in.
    settling = [["relink", "bags", "-c", "north.atlas"]] * (command == "shard")

    def start_over():
        shutil.rmtree(root, ignore_errors=True)
        shutil.copytree(template, root)

    def settled():
        assert all(run(it, root)[0] == 0 for it in settling)
        return outcome(root)

    start_over()
    before = outcome(root)
    status, text, calls = run(words, root)
    expected = settled()
    assert status == 0, text
    for call in range(1, calls + 1, max(1, calls // most)):
        start_over()
        status, text, _ = run(words, root, call, kills)
        place = f"{command}, call {call} of {calls}: {text}"
        # ONNX Runtime does not say which of the two it met.
        claimed = text.replace("could not be read, or are damaged", "")
        assert "Traceback" not in text and " damaged" not in claimed, place
        if command == "mil train":
            assert run(["mil", "score", "classifier", "-c", "cohort"], root)[0] == 0, place
            pair = [
                outcome(root)[f"classifier/{it}"] for it in ("model/scorer.json", "predictions.csv")
            ]
            assert any(set(pair) <= set(filter(is_text, it.values())) for it in (before, expected))
        if status:
            status, text, _ = run(words, root)
            assert status == 0 or "so nothing was removed" in text, place + text
        found = settled()
        if not kills:  # If deleting one fails, the next writer does it.
            found["hidden"] = []
        assert found == expected, (place, [it for it in expected if found.get(it) != expected[it]])
    print(f"{command}: {len(range(1, calls + 1, max(1, calls // most)))} of {calls} calls")


def is_text(value):
    return isinstance(value, str)


if __name__ == "__main__":
    template, root, command, most, fault = sys.argv[1:]
    for name in ("embedding.embed", "store.exchange.importing", "store.maintenance"):
        import_module(f"pathembed.{name}")
    if command == "mil train":
        for name in ("pathembed.mil.training", "sklearn.metrics", "torch._dynamo"):
            import_module(name)
    check(Path(template), Path(root), command, int(most), fault == "kill")
