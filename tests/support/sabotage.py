"""Reader processes that crash or hang on a chosen file, as a broken decoder would."""

import os
import sys
from contextlib import contextmanager

from tests.support.commands import finished_slides, start, wait_until

# Python runs this in each process. It acts in readers only, when they open a file of that name.
SABOTAGE = """
import os, sys, time

def on_event(event, arguments):
    if event == "open" and "pathembed.support.processes" in sys.orig_argv:
        name = os.path.basename(str(arguments[0]))
        if name in os.environ.get("CRASH_ON", "").split():
            os.abort()
        while name == os.environ.get("HANG_ON") and not os.path.exists(os.environ["RELEASE"]):
            time.sleep(0.05)

sys.addaudithook(on_event)
"""


def sabotaged(folder, **names):
    (folder / "sitecustomize.py").write_text(SABOTAGE)
    path = os.pathsep.join([str(folder), *sys.path])
    return os.environ | {"PYTHONPATH": path, "RELEASE": str(folder / "release")} | names


@contextmanager
def stuck_on_the_last_slide(arguments, folder, **environment):
    """A run on the fault tests' cohort into `folder/atlas`, which goes on after `release`."""
    environment = sabotaged(folder, HANG_ON="s23.svs", **environment)
    with start(*arguments, "-c", folder / "atlas", env=environment) as process:
        try:
            wait_until(lambda: len(finished_slides(folder / "atlas")) >= 4)
            yield process
        finally:
            process.kill()


def release(folder):
    (folder / "release").touch()
