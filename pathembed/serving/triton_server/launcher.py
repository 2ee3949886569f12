"""`serve`: start a Triton Inference Server, and leave nothing behind when it stops."""

import json
import logging
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import psutil
from tritonclient.utils import InferenceServerException

from pathembed.errors import Message, ServerError
from pathembed.export.catalogue import DEFAULT_ENCODER
from pathembed.export.encoder import ensure_exported
from pathembed.export.repository.description import ModelDescription
from pathembed.export.repository.entry import Entry, default_repository, list_entries
from pathembed.export.repository.scorer import ScorerEntry, is_scorer, open_scorer_entry
from pathembed.serving.addresses import bracketed, free_ports, is_listening, is_loopback
from pathembed.serving.devices import parse_device, require_gpu
from pathembed.serving.triton_client import connect
from pathembed.serving.triton_server import supervisor
from pathembed.serving.triton_server.install import DEVICE_VARIABLE, MESSAGE_MARK, prepare_server
from pathembed.serving.triton_server.repository import link_repository
from pathembed.support.files import as_path
from pathembed.support.text import brief

log = logging.getLogger(__name__)


_LOG_TAIL_BYTES = 4000
_LOOK_EVERY_S, _REPORT_EVERY_S, _LONGEST_IDLE_S = 5, 60, 300
# The share of one core above which a server is at work, and not just answering our checks.
_BUSY_SHARE = 0.1
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(eq=False)
class TritonServer:
    """A running server. Its URLs are `host:port`, as `tritonclient` takes them."""

    grpc_url: str
    http_url: str
    metrics_url: str
    models: tuple[ModelDescription, ...]
    scorers: tuple[ScorerEntry, ...]
    backend: str
    _process: subprocess.Popen[bytes] = field(repr=False)
    _log: IO[bytes] = field(repr=False)
    _relayed: int = field(default=0, repr=False)

    @property
    def pid(self) -> int:
        """The process that watches over the server, which is its only child."""
        return self._process.pid

    def log_tail(self) -> str:
        start = max(0, os.fstat(self._log.fileno()).st_size - _LOG_TAIL_BYTES)
        return os.pread(self._log.fileno(), _LOG_TAIL_BYTES, start).decode(errors="replace")

    def relay_messages(self) -> None:
        """Log here what pathembed's backend has logged in the server since the last call."""
        size = os.fstat(self._log.fileno()).st_size
        unread = os.pread(self._log.fileno(), size - self._relayed, self._relayed)
        lines, end, _ = unread.rpartition(b"\n")
        self._relayed += len(lines) + len(end)
        for line in lines.decode(errors="replace").splitlines():
            # Another of the server's processes may have written into the line.
            with suppress(ValueError):
                level, stored = json.loads(line.partition(MESSAGE_MARK)[2])
                log.log(level, Message.from_json(stored))

    def wait(self) -> None:
        """Block while the server runs, and raise `ServerError` if it fails."""
        while self._process.poll() is None:
            self.relay_messages()
            time.sleep(0.2)
        if status := self._process.returncode:
            raise ServerError(f"Triton stopped with status {status}.\n{self.log_tail()}")

    def __repr__(self) -> str:
        return brief(self, "grpc_url", "http_url", models=[model.name for model in self.models])


@contextmanager
def serve(
    names: Path | str | Sequence[Path | str | Entry] = (),
    *,
    repository: Path | str | None = None,
    host: str = "127.0.0.1",
    grpc_port: int = 8001,
    http_port: int = 8000,
    metrics_port: int = 8002,
    device: str = "auto",
    precision: str | None = None,
    start_timeout_s: float | None = None,
) -> Iterator[TritonServer]:
    """Run Triton for the length of a `with` block. Port 0 takes any free port.

    A name is an encoder, which is exported if need be, or a folder from `train_mil`. Without
    names, the whole repository is served, or the default encoder if that is empty.

    `precision` runs fp32 encoders in another than their config's. Without `start_timeout_s`, the
    server may take as long to load as it keeps working.
    """
    listed = [names] if isinstance(names, Path | str) else names
    entries = _find_entries(listed, as_path(repository or default_repository()))
    _warn_of_tissue(entries)
    environment = {**os.environ, **_device_environment(device)}
    ports = free_ports(host, {"grpc": grpc_port, "http": http_port, "metrics": metrics_port})
    if not is_loopback(host):
        log.warning("Triton has no password or encryption: all who reach %s can use it.", host)
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="pathembed-")))
        installation = prepare_server(scratch, local_only=is_loopback(host))
        linked = link_repository(
            entries, scratch / "models", device, precision, installation.native_runtime
        )
        models = tuple(entry.description for entry in linked.values() if isinstance(entry, Entry))
        scorers = tuple(entry for entry in linked.values() if isinstance(entry, ScorerEntry))
        memory_prefix = f"pathembed_triton_{uuid.uuid4().hex}"
        command = [
            *installation.command,
            f"--model-repository={scratch / 'models'}",
            f"--backend-config=python,shm-region-prefix-name={memory_prefix}",
            "--exit-timeout-secs=5",
            "--log-info=false",
            f"--grpc-address={bracketed(host)}",
            f"--http-address={host}",
            f"--metrics-address={host}",
            *(f"--{service}-port={port}" for service, port in ports.items()),
        ]
        log_file = cleanup.enter_context(tempfile.TemporaryFile())
        # In a session of its own, the supervisor survives a kill of this process's whole group.
        watch = [sys.executable, "-I", supervisor.__file__, str(os.getpid())]
        process = subprocess.Popen(
            [*watch, str(scratch), memory_prefix, *command],
            env={**environment, **installation.environment},
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
        )
        cleanup.callback(process.wait)
        cleanup.callback(process.terminate)
        reachable = bracketed(_LOOPBACK_FOR.get(host, host))
        grpc_url, http_url, metrics_url = (f"{reachable}:{port}" for port in ports.values())
        server = TritonServer(
            grpc_url,
            http_url,
            metrics_url,
            models,
            scorers,
            installation.backend,
            process,
            log_file,
        )
        _wait_until_ready(server, list(linked), start_timeout_s)
        yield server


def _find_entries(
    names: Sequence[Path | str | Entry], repository: Path
) -> list[Entry | ScorerEntry]:
    def find(name: Path | str | Entry) -> Entry | ScorerEntry:
        if isinstance(name, Entry):
            return name
        scorer = next(filter(is_scorer, (repository / name, as_path(name))), None)
        return open_scorer_entry(scorer) if scorer else ensure_exported(name, repository)

    if names:
        return list(map(find, names))
    scorers = map(open_scorer_entry, filter(is_scorer, sorted(repository.glob("[!.]*"))))
    return [*list_entries(repository), *scorers] or [find(DEFAULT_ENCODER)]


def _warn_of_tissue(entries: Sequence[Entry | ScorerEntry]) -> None:
    for entry in entries:
        if isinstance(entry, ScorerEntry) and (tissue := entry.description.tissue):
            log.warning(
                "%s learnt from tiles of %s alone, and Triton scores every tile that it is sent. "
                "Send it only those.",
                entry.name,
                " or ".join(tissue["classes"]),
            )


def _device_environment(device: str) -> dict[str, str]:
    """The variables that choose a device. Triton uses every GPU it sees, so others are hidden."""
    kind, gpu = parse_device(device)
    environment = {DEVICE_VARIABLE: kind}
    if kind == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    elif kind == "cuda":
        require_gpu(gpu or 0)
    if gpu is not None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[gpu] if visible else str(gpu)
    return environment


def _wait_until_ready(server: TritonServer, names: list[str], timeout_s: float | None) -> None:
    """Wait for the models. A TensorRT build can take any time, so only idleness means a hang."""
    started = busy_at = reported_at = looked_at = time.monotonic()
    worked_s = 0.0
    with connect(server.grpc_url) as client:
        while server._process.poll() is None:
            ready = _is_ready(client, server, names)
            server.relay_messages()
            if ready:
                return
            now = time.monotonic()
            if timeout_s is not None and now - started > timeout_s:
                raise ServerError(f"Triton was not ready in {timeout_s:g} s.\n{server.log_tail()}")
            if now - looked_at > _LOOK_EVERY_S:
                before, worked_s = worked_s, _processor_seconds(server.pid)
                if abs(worked_s - before) > _BUSY_SHARE * (now - looked_at):
                    busy_at = now
                looked_at = now
            if timeout_s is None and now - busy_at > _LONGEST_IDLE_S:
                fault = f"Triton is not ready, and has done nothing for {_LONGEST_IDLE_S:g} s"
                advice = Message("To wait longer, give {start_timeout_s}.")
                raise ServerError(Message("{}. {}\n{}", fault, advice, server.log_tail()))
            if now - reported_at > _REPORT_EVERY_S:
                reported_at = now
                log.info("Triton is still loading, after %.0f s.", now - started)
            time.sleep(0.05)
    server.relay_messages()
    raise ServerError(f"Triton did not start. The end of its log:\n{server.log_tail()}")


def _is_ready(client: Any, server: TritonServer, names: list[str]) -> bool:
    try:
        loaded = all(client.is_model_ready(name, client_timeout=2) for name in names)
    except InferenceServerException:
        return False
    return loaded and is_listening(server.http_url) and is_listening(server.metrics_url)


def _processor_seconds(pid: int) -> float:
    total = 0.0
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            total += sum(process.cpu_times()[:2])
    return total
