"""Encode on a Triton server. The client survives restarts, and refuses any other model."""

import logging
import math
import mmap
import os
import queue
import re
import ssl
import threading
import time
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tritonclient import grpc as triton
from tritonclient.utils import InferenceServerException

from pathembed.errors import Message, ModelError, ParityError, RecipeError, ServerError, UsageError
from pathembed.export.repository.description import INPUT_NAME, OUTPUT_NAME, ModelDescription
from pathembed.export.repository.parity import tissue_like_tiles
from pathembed.export.repository.triton_config import (
    CHECK_PARAMETER,
    PRECISION_PARAMETER,
    check_vectors,
    served_precision,
)
from pathembed.serving.addresses import grpc_address, host_of, is_loopback, wants_tls
from pathembed.serving.encoder import (
    LOWEST_COSINE,
    Encoder,
    NotFiniteError,
    join_vectors,
    require_parity,
    validate_tiles,
)
from pathembed.support.arrays import Pixels, Vectors

log = logging.getLogger(__name__)


TIMEOUT_VARIABLE = "PATHEMBED_TRITON_TIMEOUT"
_DEFAULT_TIMEOUT_S = 60.0
_FIRST_CONTACT_S = 10.0
_RETRY_PAUSE_S = 0.25
_BATCH_SIZE = 32
_IN_FLIGHT = 4
_GPU_BATCH_SIZE = 64
_IN_FLIGHT_PER_GPU_INSTANCE = 4
_MOST_IN_FLIGHT = 32
# A transformer's int8 ranges, and so its vectors, shift with the requests that share its batch.
_LOWEST_INT8_COSINE = 0.95
_INT8_REMEDY = "Triton's native backend needs a CPU with VNNI for int8. Serve the original model."
_REMEDY = Message("Serve it in a higher {precision}, or export it again without {tensorrt}.")
_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # Tiles go straight to the server that was named, whatever proxy the shell has set.
    ("grpc.enable_http_proxy", 0),
    # By default a channel waits up to two minutes to notice that a server is back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]
_LOST_CONTACT = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED")
# In the environment, a secret stays out of shell histories and process lists.
CA_VARIABLE = "PATHEMBED_TRITON_CA"
CERT_VARIABLE = "PATHEMBED_TRITON_CERT"
KEY_VARIABLE = "PATHEMBED_TRITON_KEY"
HEADER_VARIABLE = "PATHEMBED_TRITON_HEADER"
_HEADER_PREFIX = "triton-grpc-protocol-"
_SHARED_FOLDER = Path("/dev/shm")
_REGION_NAME = re.compile(r"pathembed_client_([0-9]{1,9})_[0-9a-f]{32}")
_RELEASE_TIMEOUT_S = 1


def _tls_files() -> dict[str, str | None]:
    """`tritonclient`'s arguments for TLS: the authority to trust, and this client's own pair."""
    variables = (CA_VARIABLE, CERT_VARIABLE, KEY_VARIABLE)
    ca, cert, key = (os.environ.get(name) or None for name in variables)
    if bool(cert) != bool(key):
        raise UsageError(f"{CERT_VARIABLE} and {KEY_VARIABLE} go together.")
    # gRPC reports a bad file only as a server that does not answer.
    context, loading = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), CA_VARIABLE
    try:
        if ca:
            context.load_verify_locations(Path(ca))
        if cert:
            loading = f"{CERT_VARIABLE} and {KEY_VARIABLE}"
            context.load_cert_chain(cert, key, password="")
    except OSError as error:
        raise UsageError(f"{loading} must name PEM files without a passphrase: {error}") from error
    return {"root_certificates": ca, "certificate_chain": cert, "private_key": key}


def _restricted_header() -> dict[str, str]:
    """The header for a server that runs with `--grpc-restricted-protocol=GROUPS:KEY=VALUE`."""
    text = os.environ.get(HEADER_VARIABLE)
    if not text:
        return {}
    match = re.fullmatch(r"([A-Za-z0-9_.-]+)=([ -~]+)", text)
    if not match:
        raise UsageError(f"{HEADER_VARIABLE} must be KEY=VALUE, in ASCII.")
    return {_HEADER_PREFIX + match[1].lower().removeprefix(_HEADER_PREFIX): match[2]}


@dataclass(frozen=True)
class ServedModel:
    description: ModelDescription
    max_batch_size: int
    gpu_instances: int
    precision: str
    check: Vectors | None
    """For a model that does not run in fp32, the vectors to compare it with."""


class _Headers(triton.InferenceServerClientPlugin):  # type: ignore[misc]
    def __init__(self, headers: dict[str, str]) -> None:
        self._headers = headers

    def __call__(self, request: Any) -> None:
        request.headers = self._headers


def connect(address: str, *, tls: bool = False) -> Any:
    """A thread-safe `tritonclient` client. It reaches the server only when first called."""
    headers, files = _restricted_header(), _tls_files() if tls else {}
    client = triton.InferenceServerClient(address, ssl=tls, channel_args=_CHANNEL_OPTIONS, **files)
    client.register_plugin(_Headers(headers))
    return client


def served_model(client: Any, name: str, timeout_s: float) -> ServedModel:
    config = client.get_model_config(name, client_timeout=timeout_s).config
    parameters = {key: value.string_value for key, value in config.parameters.items()}
    if "description" not in parameters:
        raise ServerError(
            f"The config of {name} on the server has no description, so nothing says "
            "which model it is. Serve an entry that `pathembed export` wrote."
        )
    origin = f"The server's {name}"
    description = ModelDescription.from_json(parameters["description"], origin=origin)
    # The server fills in which GPUs each group of instances got.
    gpu_instances = sum(group.count * len(group.gpus) for group in config.instance_group)
    precision, check = served_precision(description, parameters), None
    if gpu_instances and precision == "fp32" and PRECISION_PARAMETER not in parameters:
        precision = "tf32"  # Such a config leaves the native backend's default in force.
    if CHECK_PARAMETER in parameters:
        check = check_vectors(parameters[CHECK_PARAMETER], description.dim)
    return ServedModel(description, config.max_batch_size, gpu_instances, precision, check)


def _status_of(error: InferenceServerException) -> str:
    return str(error.status()).removeprefix("StatusCode.")


def _lost_contact(error: InferenceServerException) -> bool:
    """Whether the server is down or silent. A restricted one says UNAVAILABLE too."""
    return _status_of(error) in _LOST_CONTACT and not _is_restricted(error)


def _is_restricted(error: InferenceServerException) -> bool:
    return "restricted" in error.message()


@dataclass(frozen=True)
class _SharedMemory:
    name: str
    memory: mmap.mmap


def _register_region(client: Any, size: int, timeout_s: float) -> _SharedMemory:
    """Share new memory with the server. Its file is deleted at once, so a kill leaves none."""
    path = _SHARED_FOLDER / f"pathembed_client_{os.getpid()}_{uuid.uuid4().hex}"
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        # Without this, a full /dev/shm would kill the process at its first write.
        os.posix_fallocate(descriptor, 0, size)
        memory = mmap.mmap(descriptor, size)
        client.register_system_shared_memory(
            path.name, f"/{path.name}", size, client_timeout=timeout_s
        )
    finally:
        os.close(descriptor)
        path.unlink()
    return _SharedMemory(path.name, memory)


def _release_regions(client: Any, names: set[str]) -> None:
    """Free these regions on the server, and any whose client has died. Never fails."""
    with suppress(InferenceServerException):
        status = client.get_system_shared_memory_status(client_timeout=_RELEASE_TIMEOUT_S)
        for name in status.regions:
            owner = _REGION_NAME.fullmatch(name)
            if name in names or (owner and not Path("/proc", owner[1]).exists()):
                with suppress(InferenceServerException):
                    client.unregister_system_shared_memory(name, client_timeout=_RELEASE_TIMEOUT_S)


class TritonEncoder:
    runtime = "triton"

    def __init__(
        self,
        address: str,
        name: str,
        model: ServedModel,
        timeout_s: float,
        shared_memory: bool,
        tls: bool = False,
        patience_s: float | None = None,
    ) -> None:
        self.description = model.description
        self.device = address
        self.precision = model.precision
        # A CPU is given little at once, so that no request waits past its deadline.
        gpus = model.gpu_instances
        self.batch_size = min(_GPU_BATCH_SIZE if gpus else _BATCH_SIZE, model.max_batch_size)
        self.concurrency = min(_MOST_IN_FLIGHT, _IN_FLIGHT_PER_GPU_INSTANCE * gpus or _IN_FLIGHT)
        self.shared_memory = shared_memory
        self._name = name
        self._timeout_s = timeout_s
        self._patience_s = min(patience_s or timeout_s, timeout_s)
        self._tls = tls
        self._client = connect(address, tls=tls)
        self._closed = threading.Event()
        self._warned_at = -math.inf
        self._region_names: set[str] = set()
        # One slot for each request in flight, holding the region that it used last.
        self._slots: queue.LifoQueue[_SharedMemory | None] = queue.LifoQueue()
        for _ in range(self.concurrency):
            self._slots.put(None)

    def encode(self, tiles: Pixels) -> Vectors:
        tiles = validate_tiles(tiles, self.description)
        step = self.batch_size
        batches = (tiles[start : start + step] for start in range(0, len(tiles), step))
        parts = list(map(self._encode_with_retries, batches))
        try:
            return join_vectors(parts, len(tiles), self.description)
        except NotFiniteError as error:
            if self.precision != "fp16":
                raise
            fault = f"Some tiles overflow fp16 in {self._name} on Triton at {self.device}"
            raise ModelError(Message("{}. {} Finished slides are kept.", fault, _REMEDY)) from error

    def close(self) -> None:
        """Close the connection, which also ends the calls that other threads are waiting on."""
        self._closed.set()
        self._client.close()
        names, self._region_names = self._region_names, set()
        if names:
            with connect(self.device, tls=self._tls) as client:
                _release_regions(client, names)

    def _encode_with_retries(self, tiles: Pixels) -> Vectors:
        give_up_at = math.inf
        # Only a quick request for its config tells a silent server from a busy one.
        impatient = self._patience_s < self._timeout_s
        while not self._closed.is_set():
            try:
                return self._attempt(tiles, check_first=impatient or give_up_at < math.inf)
            except ValueError:  # gRPC's answer to a call on a closed channel.
                if not self._closed.is_set():
                    raise
            except InferenceServerException as error:
                now, first_failure = time.monotonic(), give_up_at == math.inf
                give_up_at = min(give_up_at, now + self._patience_s)
                if _is_restricted(error):
                    raise ServerError(_needs_header(self.device, error)) from error
                # Any error gets one retry: after a restart, the server has lost our regions.
                transient = _lost_contact(error) or _status_of(error) == "NOT_FOUND"
                if not (transient or first_failure):
                    raise ServerError(f"Triton at {self.device} failed: {error}") from error
                if now >= give_up_at:
                    slow = "" if impatient else f"; if it is only slow, raise {TIMEOUT_VARIABLE}"
                    raise ServerError(
                        f"Triton at {self.device} has not served {self._name} for "
                        f"{self._patience_s:g} s. Restart it and run this again{slow}. {error}"
                    ) from error
                if not self._closed.is_set() and now - self._warned_at > self._timeout_s:
                    self._warned_at = now
                    log.warning("Retrying Triton at %s. %s", self.device, error)
                self._closed.wait(_RETRY_PAUSE_S)
        raise ServerError(f"The connection to Triton at {self.device} was closed.")

    def _attempt(self, tiles: Pixels, *, check_first: bool) -> Vectors:
        region, reusable = self._slots.get(), None
        try:
            if check_first:
                self._check_model(self._patience_s)
            region = region or self._new_region()
            vectors = self._infer_shared(tiles, region) if region else self._infer_inline(tiles)
            reusable = region
        finally:
            # After a failure the server may still write to the region, so it is not used again.
            self._slots.put(reusable)
        # gRPC reconnects by itself, so a restart between two requests would otherwise go unseen.
        self._check_model(self._timeout_s)
        return vectors

    def _check_model(self, deadline_s: float) -> None:
        model = served_model(self._client, self._name, deadline_s)
        _require_fingerprint(model, self.description.fingerprint, self.device)

    def _new_region(self) -> _SharedMemory | None:
        if not self.shared_memory:
            return None
        model = self.description
        size = self.batch_size * (4 * model.dim + 3 * model.input_px**2)
        try:
            region = _register_region(self._client, size, self._timeout_s)
        except (OSError, InferenceServerException) as error:
            if isinstance(error, InferenceServerException) and _lost_contact(error):
                raise
            # A container or a tunnel looks local too, and newer servers may forbid it.
            log.debug("Sending tiles over gRPC, as shared memory was refused: %s", error)
            self.shared_memory = False
            return None
        self._region_names.add(region.name)
        return region

    def _infer_shared(self, tiles: Pixels, region: _SharedMemory) -> Vectors:
        """The region holds the vectors first, where they are aligned, and then the tiles."""
        vectors = np.frombuffer(region.memory, np.float32, len(tiles) * self.description.dim)
        np.frombuffer(region.memory, np.uint8, tiles.size, vectors.nbytes)[:] = tiles.ravel()
        tiles_input = triton.InferInput(INPUT_NAME, tiles.shape, "UINT8")
        tiles_input.set_shared_memory(region.name, tiles.nbytes, offset=vectors.nbytes)
        output = triton.InferRequestedOutput(OUTPUT_NAME)
        output.set_shared_memory(region.name, vectors.nbytes)
        shape = self._infer(tiles_input, output).get_output(OUTPUT_NAME).shape
        return vectors[: math.prod(shape)].reshape(tuple(shape)).copy()

    def _infer_inline(self, tiles: Pixels) -> Vectors:
        tiles_input = triton.InferInput(INPUT_NAME, tiles.shape, "UINT8")
        tiles_input.set_data_from_numpy(tiles)
        result = self._infer(tiles_input, triton.InferRequestedOutput(OUTPUT_NAME))
        return np.asarray(result.as_numpy(OUTPUT_NAME))

    def _infer(self, tiles_input: Any, output: Any) -> Any:
        return self._client.infer(
            self._name, [tiles_input], outputs=[output], client_timeout=self._timeout_s
        )


def open_triton(
    url: str,
    name: str,
    *,
    fingerprint: str | None = None,
    timeout_s: float | None = None,
    shared_memory: bool = True,
    patience_s: float | None = None,
) -> Encoder:
    """Connect to the model `name` on a server's gRPC port; with `fingerprint`, to that model only.

    `timeout_s` (default: `PATHEMBED_TRITON_TIMEOUT`, or 60) is each request's deadline, and also
    how long a failed request is retried, unless `patience_s` is shorter. Memory is shared only with
    a local server that allows it.
    `grpcs://` asks for TLS. Certificates and a restricted API's header come from the environment.
    """
    address, tls = grpc_address(url), wants_tls(url)
    timeout_s = timeout_s or _default_timeout_s()
    with connect(address, tls=tls) as client:
        try:
            model = served_model(client, name, min(timeout_s, _FIRST_CONTACT_S))
        except InferenceServerException as error:
            raise ServerError(_why_not_served(client, address, name, error, tls)) from error
    if fingerprint is not None:
        _require_fingerprint(model, fingerprint, address)
    local = is_loopback(host_of(address))
    encoder = TritonEncoder(
        address, name, model, timeout_s, shared_memory and local, tls, patience_s
    )
    with ExitStack() as on_failure:
        on_failure.callback(encoder.close)
        if model.check is not None:
            _require_served_parity(encoder, name, model.check)
        on_failure.pop_all()
    return encoder


def _require_served_parity(encoder: TritonEncoder, name: str, check: Vectors) -> None:
    tiles = tissue_like_tiles(len(check), encoder.description.input_px)
    int8 = encoder.precision == "int8"
    try:
        require_parity(encoder, tiles, check, _LOWEST_INT8_COSINE if int8 else LOWEST_COSINE)
    except ModelError as error:
        cause = f"Triton at {encoder.device} runs {name} in {encoder.precision}"
        remedy = _INT8_REMEDY if int8 else _REMEDY
        raise ParityError(
            Message("{}, which spoils its vectors. {} {}", cause, remedy, error)
        ) from error


def _default_timeout_s() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT_S
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise UsageError(f"{TIMEOUT_VARIABLE} must be a positive number of seconds, not {text!r}.")


def _require_fingerprint(model: ServedModel, fingerprint: str, address: str) -> None:
    served = model.description
    if served.fingerprint != fingerprint:
        raise RecipeError(
            f"Triton at {address} serves another model as {served.name}: its fingerprint is "
            f"{served.fingerprint[:12]}, not {fingerprint[:12]}. Serve the original model."
        )


def _needs_header(address: str, error: InferenceServerException) -> str:
    return f"Triton at {address} is restricted. Set {HEADER_VARIABLE} to its KEY=VALUE. {error}"


def only_served_model(url: str) -> str | None:
    """The name of a server's model, if it says that it has just one."""
    with connect(grpc_address(url), tls=wants_tls(url)) as client:
        try:
            names = _ready_models(client)
        except InferenceServerException:
            return None  # Opening the model will name the cause.
    return names[0] if len(names) == 1 else None


def _ready_models(client: Any) -> list[str]:
    index = client.get_model_repository_index(client_timeout=_FIRST_CONTACT_S)
    return sorted({model.name for model in index.models if model.state == "READY"})


def _why_not_served(
    client: Any, address: str, name: str, error: InferenceServerException, tls: bool
) -> str:
    if _is_restricted(error):
        return _needs_header(address, error)
    if _status_of(error) != "DEADLINE_EXCEEDED":
        with suppress(InferenceServerException):
            ready = ", ".join(_ready_models(client))
            fault = f"Triton at {address} does not serve {name}. It serves: {ready or 'nothing'}"
            return Message(
                "{}. Choose one with {encoder}, or start it with `pathembed serve {}`.", fault, name
            )
    hint = "If it uses TLS, write grpcs:// before the address."
    if tls:
        hint = f"Check that it uses TLS, and {CA_VARIABLE} and {CERT_VARIABLE}."
    return (
        f"Triton does not answer at {address}. Start it with `pathembed serve`, and give its gRPC "
        f"port (8001 by default), not its HTTP port. {hint} {error}"
    )
