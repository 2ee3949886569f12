"""Child processes that run one call at a time, so that a crash or a hang costs only that call.

They are started afresh, not through `multiprocessing`, which would run a user's script again.
"""

import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection, Pipe
from typing import IO, TypeVar

from pathembed.errors import PathembedError, logged

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


T = TypeVar("T")
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OPENCV_FOR_THREADS_NUM": "1", "OMP_NUM_THREADS": "1"}


def usable_cores() -> int:
    """The cores that this process may run on, which a scheduler may have narrowed."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def until_stopped() -> Iterator[None]:
    """For a server's command: Ctrl-C and SIGTERM both end the block, without an error."""
    # SIGINT is set too, since a shell starts background jobs with it ignored.
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        yield


@contextmanager
def cleaning_up_when_terminated(clean_up: Callable[[], None]) -> Iterator[None]:
    """SIGTERM, with which schedulers stop a job, still ends the process, but calls this first."""

    def terminate(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        clean_up()
        signal.raise_signal(signal.SIGTERM)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, terminate))
        yield


class WorkerLostError(PathembedError):
    """The child crashed, hung or was stopped. Its message reads on from "the process"."""


class WorkerCrashError(WorkerLostError):
    """The child ended by itself."""


class Worker:
    """A child process that is restarted after a crash or a hang, and ends when its parent does.

    Its libraries keep to one thread, unless it is to work `alone` on the machine.
    """

    def __init__(
        self, inherit: Sequence[int] = (), *, alone: bool = False, stderr: IO[str] | None = None
    ) -> None:
        self.busy_s = 0.0
        self._inherit, self._stderr = inherit, stderr
        self._threads = {} if alone else _ONE_THREAD
        self._closed = False
        self._starting = threading.Lock()
        self._start()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=os.environ | self._threads | {"PYTHONPATH": os.pathsep.join(_import_path())},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=self._stderr,
                pass_fds=[theirs.fileno(), *self._inherit],
                # Ctrl-C is for the parent, which then stops its children in order.
                start_new_session=True,
            )

    def call(self, job: Callable[[], T], timeout_s: float | None = None) -> T:
        """Run a picklable `job` in the child. Its errors and log messages arrive here."""
        with self._starting:
            if self._closed:
                raise WorkerLostError("was stopped")
            if self._process.poll() is not None:
                self._end()
                self._start()
        started = time.perf_counter()
        try:
            self._pipe.send(job)
            if not self._pipe.poll(timeout_s):
                self._end()
                raise WorkerLostError(f"gave no answer in {timeout_s:g} s")
            result: T
            result, error, messages = self._pipe.recv()
        except (EOFError, OSError):
            raise WorkerCrashError(f"crashed ({self._end()})") from None
        except KeyboardInterrupt:
            self._end()  # Or the next call would get this one's answer.
            raise
        finally:
            self.busy_s += time.perf_counter() - started
        for name, level, text in messages:
            logging.getLogger(name).log(level, text)
        if error:
            raise error
        return result

    def close(self) -> None:
        """End the child at once. A call that is waiting on it raises `WorkerLostError`."""
        with self._starting:
            self._closed = True
            self._end()

    def _end(self) -> str:
        self._process.kill()
        status = self._process.wait()
        if self._process.stdin:
            self._process.stdin.close()
        return str(signal.strsignal(-status)) if status < 0 else f"status {status}"


class WorkerPool:
    """Workers that threads share. The one used last is used next, as its caches are warm."""

    def __init__(self, count: int, timeout_s: float | None, inherit: Sequence[int] = ()) -> None:
        self._timeout_s = timeout_s
        self.workers = [Worker(inherit) for _ in range(count)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self.workers:
            self._idle.put(worker)

    def call(self, job: Callable[[], T]) -> T:
        worker = self._idle.get()
        try:
            return worker.call(job, self._timeout_s)
        except WorkerCrashError:
            # An earlier job may have caused the crash, so this one gets a second try in a fresh
            # process.
            return worker.call(job, self._timeout_s)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self.workers:
            worker.close()


def _import_path() -> list[str]:
    return [os.path.abspath(folder) for folder in sys.path]  # noqa: PTH100


def _end_with_parent() -> None:
    """Exit when the parent dies, which closes this child's stdin."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _serve(pipe: Connection) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    records = BufferingHandler(sys.maxsize)
    logger = logging.getLogger("pathembed")
    logger.addHandler(records)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    while True:
        job = pipe.recv_bytes()
        result = None
        error: Exception | None = None
        try:
            result = pickle.loads(job)()
        except (PathembedError, OSError, MemoryError) as expected:
            error = expected
        except Exception:
            error = RuntimeError(traceback.format_exc())
        messages = [(record.name, record.levelno, logged(record)) for record in records.buffer]
        records.flush()
        pipe.send((result, error, messages))


if __name__ == "__main__":
    try:
        _serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        os._exit(1)
