"""Encode in this process, on the fastest runtime that gives the right vectors."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import takewhile

import numpy as np

from pathembed.errors import DeviceError, Message, ModelError, UsageError
from pathembed.export.repository.entry import Entry
from pathembed.serving import cuda, devices, engines, tuning
from pathembed.serving.cuda_install import CudaInstallError
from pathembed.serving.devices import EXACT, GPU_ONLY, PRECISIONS, STEPS, Candidates, Setup
from pathembed.serving.encoder import Encoder, NotFiniteError
from pathembed.serving.tuning import Loader
from pathembed.support.arrays import Pixels, Vectors

log = logging.getLogger(__name__)


_LANES_PER_GPU = 2
# A smaller job is finished before a second runtime could be loaded and checked.
FEWEST_TILES_TO_CHOOSE = 256


def open_local(
    entry: Entry,
    *,
    device: str = "auto",
    precision: str = "auto",
    check_tiles: Pixels | None = None,
    bulk: bool = False,
    job_tiles: float = 0,
) -> Encoder:
    """Load an entry on `device` (auto, cpu, cuda or cuda:N) in one of `PRECISIONS`.

    Anything but ONNX Runtime on the CPU must first match it on `check_tiles`, by default
    imitations of tissue. An int8 entry runs as it is, on the CPU. For `bulk` work, every GPU
    that `device` allows holds two copies of the model; otherwise the first holds one. If
    `job_tiles` expects a long job, the engines are timed once and the fastest is taken.
    """
    loader = make_loader(entry, device, precision, check_tiles, bulk=bulk)
    if entry.description.precision == "int8":
        return loader.open(EXACT)
    cpu_allowed = not device.startswith("cuda")
    with closing(loader):
        sizeable = job_tiles >= FEWEST_TILES_TO_CHOOSE
        groups = list(candidate_groups(loader, precision, cpu_allowed=cpu_allowed, large=sizeable))
        encoder = _open_first(loader, groups, job_tiles if sizeable else 0)
    if encoder.precision == "fp32":
        return encoder
    higher = [
        setup
        for candidates in candidate_groups(loader, "auto", cpu_allowed=cpu_allowed, large=False)
        for setup in candidates
        if not setup.trial and (setup.device == "cpu" or encoder.device != "cpu")
    ]
    loader.lanes = 1
    return OverflowFallback(encoder, loader, higher)


def make_loader(
    entry: Entry, device: str, precision: str, check_tiles: Pixels | None, *, bulk: bool
) -> Loader:
    """Check the choices, and make a loader for the GPUs that they and the installation allow."""
    entry.verify()
    kind, number = devices.parse_device(device)
    if precision not in PRECISIONS:
        raise UsageError(f"Unknown precision {precision!r}. Use {', '.join(PRECISIONS)}.")
    if entry.description.precision == "int8":
        if kind == "cuda":
            raise DeviceError("An int8 model runs on the CPU only. On a GPU, use its original.")
        if precision not in ("auto", "fp32"):
            raise UsageError(
                Message("An int8 model cannot run in {}. Leave out {precision}.", precision)
            )
        kind = "cpu"
    if kind == "cpu" and precision in GPU_ONLY:
        raise DeviceError(
            Message("{} runs on a GPU only. On a CPU, use {precision:auto}.", precision)
        )
    required = kind == "cuda" or precision in GPU_ONLY
    if required:
        devices.require_gpu(number or 0)
    gpus = [] if kind == "cpu" else [gpu for gpu in devices.gpus() if number in (None, gpu.number)]
    try:
        gpus = gpus and cuda.usable_gpus(gpus)
    except DeviceError as error:
        if required:
            raise
        log.warning(Message("Taking the CPU. {}", error))
        gpus = []
    return Loader(entry, check_tiles, gpus if bulk else gpus[:1], _LANES_PER_GPU if bulk else 1)


def candidate_groups(
    loader: Loader, precision: str, *, cpu_allowed: bool, large: bool
) -> Iterator[Candidates]:
    """The setups for each of the GPUs' precisions from the lowest up, and then those for the CPU.

    A group is tried only if all before it fail.
    """
    cpu_allowed = cpu_allowed and precision not in GPU_ONLY
    if loader.gpus:
        convolutional = precision != "fp32" and loader.is_convolutional
        for step in STEPS if precision == "auto" else [precision]:
            obstacle = cuda.precision_obstacle(step, loader.gpus, convolutional=convolutional)
            if obstacle is None:
                yield devices.gpu_candidates(step, convolutional=convolutional)
            elif step == precision and not cpu_allowed:
                raise DeviceError(obstacle)
            elif step == precision:
                log.warning("Taking the CPU. %s", obstacle)
    if cpu_allowed and precision == "bf16":
        yield [devices.OPENVINO_BF16]
    elif cpu_allowed:
        bf16 = [devices.OPENVINO_BF16] if precision == "auto" and engines.has_bf16() else []
        yield [*bf16, *([devices.OPENVINO_FP32] if large and engines.has_openvino() else []), EXACT]


def _open_first(loader: Loader, groups: Sequence[Candidates], job_tiles: float) -> Encoder:
    """Open the first setup that works. For a job of `job_tiles`, a faster one may replace it."""
    attempts = [
        (setup, group) for group in groups for setup in _first_choices(loader, group, job_tiles)
    ]
    if attempts[0][0] != EXACT:
        loader.expected  # noqa: B018 - A damaged model fails here, and not once for each setup.
    while True:
        (setup, candidates), *attempts = attempts
        started = time.perf_counter()
        try:
            encoder = loader.open(setup)
        except (DeviceError, ModelError) as error:
            if isinstance(error, CudaInstallError):
                attempts = [attempt for attempt in attempts if attempt[0].device == "cpu"]
            if not attempts:
                raise
            log.warning(Message("Taking a slower runtime. {}", error))
            continue
        if not job_tiles:
            return encoder
        load_s = time.perf_counter() - started
        return tuning.choose_fastest(encoder, setup, loader, candidates, job_tiles, load_s)


def _first_choices(loader: Loader, candidates: Candidates, job_tiles: float) -> list[Setup]:
    """The setups of a group to try in order, with the remembered fastest among the defaults."""
    defaults = [setup for setup in candidates if not setup.trial]
    if not job_tiles:
        return defaults
    winner, timed = tuning.TimingRecord(loader, candidates).read()
    # A default that failed on another job's tiles was never beaten, and may pass on these.
    unbeaten = takewhile(lambda setup: setup.name not in timed, defaults)
    return list(dict.fromkeys(filter(None, [*unbeaten, winner, *defaults])))


class OverflowFallback:
    """Encodes again in a higher precision the tiles that overflow `encoder`'s.

    A check on a few tiles cannot promise that no later tile passes fp16's limit of 65,504. The
    second encoder is loaded at the first overflow.
    """

    def __init__(self, encoder: Encoder, loader: Loader, setups: Sequence[Setup]) -> None:
        self.description, self.runtime = encoder.description, encoder.runtime
        self.device, self.precision = encoder.device, encoder.precision
        self.batch_size, self.concurrency = encoder.batch_size, encoder.concurrency
        step = STEPS.index(encoder.precision)
        self._setups = [setup for setup in setups if STEPS.index(setup.precision) > step]
        self._encoder, self._loader = encoder, loader
        self._higher: Encoder | None = None
        self._closed = False
        self._loading = threading.Lock()

    def encode(self, tiles: Pixels) -> Vectors:
        try:
            return self._encoder.encode(tiles)
        except NotFiniteError as overflow:
            vectors, higher = overflow.vectors, self._load_higher()
            if higher is None:
                raise
        # Tiles do not affect each other, so the other vectors are kept.
        spoiled = ~np.isfinite(vectors).all(axis=1)
        vectors[spoiled] = higher.encode(np.asarray(tiles)[spoiled])
        return vectors

    def close(self) -> None:
        self._encoder.close()
        with self._loading:
            self._closed = True
            if self._higher:
                self._higher.close()

    def _load_higher(self) -> Encoder | None:
        with self._loading:
            if self._closed:
                raise UsageError("This encoder is closed.")
            while self._higher is None and self._setups:
                setup = self._setups.pop(0)
                try:
                    with closing(self._loader):
                        encoder = self._loader.open(setup)
                except (DeviceError, ModelError) as error:
                    fault = f"{setup.name} cannot take over from {self.precision}"
                    log.warning(Message("{}. {}", fault, error))
                    continue
                self._higher = OverflowFallback(encoder, self._loader, self._setups)
                fault = f"Some tiles overflow {self.precision} in {self.description.name}"
                log.warning("%s. They are encoded in %s.", fault, setup.precision)
            return self._higher
