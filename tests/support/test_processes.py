import os
import subprocess
import sys
import time
from contextlib import closing
from functools import partial

import pytest

from pathembed.errors import UsageError
from pathembed.slides.tiling import Tiling
from pathembed.support.processes import Worker, WorkerLostError


def test_a_worker_outlives_errors_crashes_and_hangs():
    with closing(Worker()) as worker:
        first = worker.call(os.getpid)
        with pytest.raises(UsageError, match="`mpp`"):
            worker.call(partial(Tiling, mpp=0))
        assert worker.call(os.getpid) == first != os.getpid()
        with pytest.raises(WorkerLostError, match="Killed"):
            worker.call(partial(os.kill, first, 9))
        with pytest.raises(WorkerLostError, match="no answer"):
            worker.call(partial(time.sleep, 600), timeout_s=0.5)
        assert worker.call(os.getpid) != first


def test_after_ctrl_c_a_call_gets_its_own_answer(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with closing(Worker()) as worker:
        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setattr("multiprocessing.connection.Connection.poll", interrupt)
            worker.call(partial(str, "first"))
        assert worker.call(partial(str, "second")) == "second"


def test_no_command_leaves_threads_to_spin():
    script = (
        "import os, pathembed.cli.main, numpy, threadpoolctl;"
        "print(os.environ['GOMP_SPINCOUNT'], threadpoolctl.threadpool_info()[0]['num_threads'])"
    )
    plain = {name: it for name, it in os.environ.items() if not name.startswith(("OMP", "OPENB"))}
    assert subprocess.check_output([sys.executable, "-c", script], env=plain) == b"5000 1\n"
