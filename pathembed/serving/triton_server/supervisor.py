"""Runs Triton for a launcher, and cleans up after it however either of them ends.

Usage: supervisor.py LAUNCHER_PID SCRATCH_FOLDER SHARED_MEMORY_PREFIX COMMAND...
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

_GRACE_S = 8


def supervise(launcher_pid: int, scratch: Path, memory_prefix: str, command: list[str]) -> int:
    signals: list[int] = []
    for stop in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(stop, lambda number, _: signals.append(number))
    server = subprocess.Popen(command, process_group=0)
    while server.poll() is None and not signals and os.getppid() == launcher_pid:
        time.sleep(0.05)
    server.terminate()
    with suppress(subprocess.TimeoutExpired):
        server.wait(_GRACE_S)
    # The backend's stubs outlive a server that was killed.
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    status = server.wait()
    for region in Path("/dev/shm").glob(f"{memory_prefix}*"):
        region.unlink(missing_ok=True)
    shutil.rmtree(scratch, ignore_errors=True)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(supervise(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], sys.argv[4:]))
