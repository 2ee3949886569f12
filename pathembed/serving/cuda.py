"""Loading a graph on GPUs, through ONNX Runtime's CUDA and TensorRT providers."""

import gc
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from filelock import FileLock

from pathembed import files
from pathembed.errors import DeviceError, ModelError
from pathembed.repository.description import ModelDescription
from pathembed.repository.sessions import Provider, onnxruntime, open_session, run_session
from pathembed.repository.triton_config import tensorrt_options
from pathembed.serving import cuda_install
from pathembed.serving.batching import BatchingEncoder
from pathembed.serving.devices import Gpu
from pathembed.serving.encoder import Encoder
from pathembed.serving.engines import Engine
from pathembed.serving.setups import Setup

logger = logging.getLogger(__name__)

_AMPERE = (8, 0)
_FIRST_WITH_BF16 = (1, 24)


def usable_gpus(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Those that the installation supports. The others are left out aloud, if any is left."""
    failures: dict[Gpu, Exception] = {}
    for gpu in gpus:
        try:
            cuda_install.require_support(gpu)
        except DeviceError as error:
            failures[gpu] = error
    return _without(gpus, failures)


def why_not(precision: str, gpus: Sequence[Gpu], *, convolutional: bool) -> str | None:
    """What keeps a model from running in `precision` on these GPUs."""
    oldest = min(gpus, key=lambda gpu: gpu.capability)
    if precision in ("bf16", "tf32") and oldest.capability < _AMPERE:
        return f"{precision} needs an A100 or a later GPU, and this is a {oldest.name}."
    if precision == "bf16" and convolutional:
        return "On a GPU, ONNX Runtime has bf16 for transformers only. Use fp16 or tf32."
    if precision == "bf16" and cuda_install.runtime_version() < _FIRST_WITH_BF16:
        return "On a GPU, bf16 needs ONNX Runtime 1.24 or later."
    return None


def open_cuda(
    graph: Path,
    description: ModelDescription,
    setup: Setup,
    gpus: Sequence[Gpu],
    lanes: int,
    check: Callable[[Encoder], None],
) -> Encoder:
    """`lanes` checked sessions on each GPU. One that fails is left out aloud, if any works."""
    gc.collect()  # The tracebacks of an earlier attempt hold its sessions, and so GPU memory.
    missing = cuda_install.load_libraries()

    def checked(gpu: Gpu, setup: Setup) -> Engine:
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

    def load_on(gpus: Sequence[Gpu], setup: Setup) -> dict[Gpu, Exception]:
        with ThreadPoolExecutor(len(gpus)) as threads:
            attempts = {
                gpu: threads.submit(lambda it: [checked(it, setup) for _ in range(lanes)], gpu)
                for gpu in gpus
            }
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
    _without(gpus, failures)
    return BatchingEncoder(description, loaded)


def _without(gpus: Sequence[Gpu], failures: dict[Gpu, Exception]) -> list[Gpu]:
    if len(failures) == len(gpus):
        raise failures[gpus[0]]
    for gpu, failure in failures.items():
        logger.warning("cuda:%d is left out. %s", gpu.number, failure)
    return [gpu for gpu in gpus if gpu not in failures]


def load_engine(graph: Path, description: ModelDescription, setup: Setup, gpu: Gpu) -> Engine:
    """A session with a CUDA stream of its own."""
    providers = [_cuda_provider(setup, gpu)]
    if setup.runtime == "tensorrt":
        cache = _engine_cache(description, gpu)
        providers.insert(0, _tensorrt_provider(description, setup, gpu, cache))
        # The first session builds the engine, and those that waited for it only read it.
        with FileLock(cache / "build.lock"):
            if not any(cache.glob("*.engine")):
                logger.info("TensorRT builds an engine, which takes minutes. This happens once.")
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
        # Turned off, it keeps every convolution from the tensor cores, those in fp16 too.
        "use_tf32": int(setup.precision != "fp32"),
        # The default search is slower, and is repeated whenever the batch size changes.
        "cudnn_conv_algo_search": "HEURISTIC",
        # By default each extension doubles, which one session would take from the other.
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
    """An engine fits one model, one kind of GPU and one version of the libraries."""
    parts = (description.fingerprint[:16], gpu.name, onnxruntime.__version__)
    name = files.file_stem("-".join([*parts, str(cuda_install.tensorrt_version())]))
    folder = files.cache_folder() / "tensorrt" / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
