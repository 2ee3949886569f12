"""Run a graph on GPUs through ONNX Runtime's CUDA and TensorRT providers, in steady batches.

A lane is one session with its own CUDA stream and thread. With two lanes on a GPU, one copies its
batch while the other computes.
"""

import gc
import logging
import re
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from pathembed.errors import DeviceError, Message, ModelError, UsageError
from pathembed.export.repository.description import ModelDescription
from pathembed.export.repository.sessions import Provider, onnxruntime, open_session, run_session
from pathembed.export.repository.triton_config import tensorrt_options
from pathembed.serving import cuda_install
from pathembed.serving.devices import Gpu, Setup
from pathembed.serving.encoder import Encoder, join_vectors, validate_tiles
from pathembed.serving.engines import Engine
from pathembed.support import files
from pathembed.support.arrays import Pixels, Vectors
from pathembed.support.file_names import file_stem

log = logging.getLogger(__name__)


_AMPERE = (8, 0)
_FIRST_WITH_BF16 = (1, 24)
_TILES_PER_CALL = 64
_FEWEST_CALLERS_PER_LANE = 4
_OUT_OF_MEMORY = re.compile(
    r"out of memory|failed to allocate memory|ALLOC(ATION)?_FAILED|smaller than requested bytes",
    re.IGNORECASE,
)


def usable_gpus(gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs that the installation supports. Warns of the others, and fails if none is left."""
    failures: dict[Gpu, Exception] = {}
    for gpu in gpus:
        try:
            cuda_install.require_support(gpu)
        except DeviceError as error:
            failures[gpu] = error
    return _drop_failed(gpus, failures)


def precision_obstacle(
    precision: str,
    gpus: Sequence[Gpu],
    *,
    convolutional: bool,
    server_runtime: tuple[int, ...] | None = None,
) -> str | None:
    """Why a model cannot run in `precision` on these GPUs, or None if it can.

    `server_runtime` is the version of the ONNX Runtime inside Triton, if that one is to run the
    model. It is empty if unknown.
    """
    oldest = min(gpus, key=lambda gpu: gpu.capability)
    if precision in ("bf16", "tf32") and oldest.capability < _AMPERE:
        return f"{precision} needs an A100 or a later GPU, and this is a {oldest.name}."
    if precision == "bf16" and convolutional:
        return "On a GPU, ONNX Runtime has bf16 for transformers only. Use fp16 or tf32."
    runtime = cuda_install.runtime_version() if server_runtime is None else server_runtime
    if precision != "bf16" or runtime >= _FIRST_WITH_BF16:
        return None
    need = "On a GPU, bf16 needs ONNX Runtime 1.24 or later"
    if server_runtime is None:
        return f"{need}."
    found = ".".join(map(str, server_runtime)) or "an unknown version"
    return f"{need}, and this Triton has {found}. Use Triton 26.02 or later, or fp16 or tf32."


def open_cuda(
    graph: Path,
    description: ModelDescription,
    setup: Setup,
    gpus: Sequence[Gpu],
    lanes: int,
    check: Callable[[Encoder], None],
) -> Encoder:
    """Load and check `lanes` sessions on each GPU. A GPU that fails is left out with a warning."""
    gc.collect()  # The tracebacks of an earlier attempt hold its sessions, and so GPU memory.
    missing = cuda_install.load_libraries()

    def load_checked(gpu: Gpu, setup: Setup) -> Engine:
        try:
            engine = load_engine(graph, description, setup, gpu)
            with closing(BatchingEncoder(description, [engine])) as encoder:
                check(encoder)
        except (DeviceError, ModelError) as error:
            cause = cuda_install.install_error(gpu, str(error), missing)
            # CUDA may still work where TensorRT's own libraries do not.
            if cause and setup.runtime != "tensorrt":
                raise cause from error
            raise
        return engine

    def load_lanes(gpu: Gpu, setup: Setup) -> list[Engine]:
        return [load_checked(gpu, setup) for _ in range(lanes)]

    def load_on(gpus: Sequence[Gpu], setup: Setup) -> dict[Gpu, Exception]:
        with ThreadPoolExecutor(len(gpus)) as threads:
            attempts = {gpu: threads.submit(load_lanes, gpu, setup) for gpu in gpus}
        failures: dict[Gpu, Exception] = {}
        for gpu, attempt in attempts.items():
            try:
                loaded.extend(attempt.result())
            except (DeviceError, ModelError) as error:
                failures[gpu] = error
        return failures

    loaded: list[Engine] = []
    failures = load_on(gpus, setup)
    if loaded and failures and setup.channels_last:
        failures = load_on(list(failures), replace(setup, channels_last=False))
    _drop_failed(gpus, failures)
    return BatchingEncoder(description, loaded)


def _drop_failed(gpus: Sequence[Gpu], failures: dict[Gpu, Exception]) -> list[Gpu]:
    if len(failures) == len(gpus):
        raise failures[gpus[0]]
    for gpu, failure in failures.items():
        log.warning(Message("cuda:{} is left out. {}", gpu.number, failure))
    return [gpu for gpu in gpus if gpu not in failures]


def load_engine(graph: Path, description: ModelDescription, setup: Setup, gpu: Gpu) -> Engine:
    """Load one session, which has a CUDA stream of its own."""
    providers = [_cuda_provider(setup, gpu)]
    if setup.runtime == "tensorrt":
        cache = _engine_cache(description, gpu)
        providers.insert(0, _tensorrt_provider(description, setup, gpu, cache))
        # The first session builds the engine, and those that waited for it only read it.
        with FileLock(cache / "build.lock"):
            if not any(cache.glob("*.engine")):
                log.info("TensorRT builds an engine, which takes minutes. This happens once.")
            session = open_session(graph, threads=1, providers=providers)
    else:
        session = open_session(graph, threads=1, providers=providers)
    # When a library is missing, the runtime takes its next provider without raising.
    if session.get_providers()[0] != providers[0][0]:
        raise DeviceError(f"Failed to load libraries for ONNX Runtime's {providers[0][0]}.")
    run = partial(run_session, session)
    return Engine(run, setup.runtime, f"cuda:{gpu.number}", setup.precision, setup.batch, 1)


def _cuda_provider(setup: Setup, gpu: Gpu) -> Provider:
    return "CUDAExecutionProvider", {
        "device_id": gpu.number,
        # Without TF32, no convolution uses the tensor cores, not even one in fp16.
        "use_tf32": int(setup.precision != "fp32"),
        # The default search is slower, and is repeated whenever the batch size changes.
        "cudnn_conv_algo_search": "HEURISTIC",
        # By default the arena doubles as it grows, and one session would starve the other.
        "arena_extend_strategy": "kSameAsRequested",
        "prefer_nhwc": int(setup.channels_last),
    }


def _tensorrt_provider(
    description: ModelDescription, setup: Setup, gpu: Gpu, cache: Path
) -> Provider:
    options = tensorrt_options(description, setup.batch, str(cache))
    # The Python binding takes only True and False for a switch.
    typed = {name: value == "true" or value for name, value in options.items()}
    return "TensorrtExecutionProvider", {"device_id": gpu.number, "trt_fp16_enable": True, **typed}


def _engine_cache(description: ModelDescription, gpu: Gpu) -> Path:
    """The folder of TensorRT's engine, which fits one model, kind of GPU and set of libraries."""
    parts = (description.fingerprint[:16], gpu.name, onnxruntime.__version__)
    name = file_stem("-".join([*parts, str(cuda_install.tensorrt_version())]))
    folder = files.cache_folder() / "tensorrt" / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@dataclass(eq=False)
class _Call:
    tiles: Pixels
    taken: int = 0
    answered: int = 0
    parts: dict[int, Vectors] = field(default_factory=dict)
    done: Future[None] = field(default_factory=Future)


class _Lane:
    """Runs one engine's batches. cuDNN plans anew for each shape, so a short batch is padded."""

    def __init__(self, engine: Engine, description: ModelDescription) -> None:
        self.largest = engine.step
        self._engine, self._name = engine, description.name
        self._size = 1
        self._batch = np.zeros((engine.step, *[description.input_px] * 2, 3), np.uint8)

    def run(self, pieces: Sequence[Pixels]) -> Vectors:
        count = sum(map(len, pieces))
        np.concatenate(pieces, out=self._batch[:count])
        while True:
            # The size grows with the demand, so that one query does not pay for a whole batch.
            size = self._size = min(self.largest, max(self._size, 1 << (count - 1).bit_length()))
            try:
                batches = (self._batch[at : at + size] for at in range(0, count, size))
                return np.concatenate([self._engine.run(batch) for batch in batches])[:count]
            except ModelError as error:
                # The runtime's own words are in the cause, where advice has taken their place.
                if not _OUT_OF_MEMORY.search(f"{error} {error.__cause__}"):
                    raise
                device = self._engine.device
                if size == 1:
                    cause = f"{device} has too little free memory for one tile of {self._name}"
                    raise DeviceError(
                        Message("{}. Free some, or choose another {device}.", cause)
                    ) from error
                self.largest = size // 2
                log.warning("%s is out of memory: batches are now %d.", device, self.largest)


class BatchingEncoder:
    """Packs all callers' tiles into batches. Lanes share one queue, so a faster GPU does more."""

    def __init__(self, description: ModelDescription, engines: Sequence[Engine]) -> None:
        first = engines[0]
        self.description = description
        self.runtime, self.precision, self.batch_size = first.runtime, first.precision, first.step
        self.device = ",".join(dict.fromkeys(engine.device for engine in engines))
        # These callers fill one batch for each lane, and another that waits.
        callers = max(_FEWEST_CALLERS_PER_LANE, 2 * first.step // _TILES_PER_CALL)
        self.concurrency = callers * len(engines)
        self._queue: deque[_Call] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._threads = [
            threading.Thread(target=self._serve, args=[_Lane(engine, description)], daemon=True)
            for engine in engines
        ]
        for thread in self._threads:
            thread.start()

    def encode(self, tiles: Pixels) -> Vectors:
        call = _Call(validate_tiles(tiles, self.description))
        with self._changed:
            if self._closed:
                raise UsageError("This encoder is closed.")
            if len(tiles):
                self._queue.append(call)
                self._changed.notify_all()
        if len(tiles):
            call.done.result()
        parts = [call.parts[start] for start in sorted(call.parts)]
        return join_vectors(parts, len(tiles), self.description)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            while self._queue:
                _fail(self._queue.pop(), UsageError("This encoder is closed."))
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _serve(self, lane: _Lane) -> None:
        while taken := self._take(lane.largest):
            pieces = [call.tiles[rows] for call, rows in taken]
            try:
                vectors = lane.run(pieces)
            except Exception as error:
                for call, _ in taken:
                    _fail(call, error)
                continue
            parts = np.split(vectors, np.cumsum([len(piece) for piece in pieces])[:-1])
            with self._changed:
                for (call, rows), part in zip(taken, parts, strict=True):
                    call.parts[rows.start] = part
                    call.answered += rows.stop - rows.start
                    if call.answered == len(call.tiles):
                        call.done.set_result(None)

    def _take(self, room: int) -> list[tuple[_Call, slice]]:
        """Wait for tiles, and take up to `room` of them. Return none once the encoder is closed."""
        taken = []
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            while room and self._queue:
                call = self._queue[0]
                count = min(room, len(call.tiles) - call.taken)
                taken.append((call, slice(call.taken, call.taken + count)))
                call.taken, room = call.taken + count, room - count
                if call.taken == len(call.tiles):
                    self._queue.popleft()
        return taken


def _fail(call: _Call, error: Exception) -> None:
    with suppress(InvalidStateError):
        call.done.set_exception(error)
