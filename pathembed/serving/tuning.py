"""Load an entry in candidate setups, check and time each, and remember which was fastest."""

import hashlib
import json
import logging
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np
from filelock import FileLock

from pathembed.errors import DeviceError, Message, ModelError
from pathembed.export.repository.entry import Entry
from pathembed.export.repository.parity import tissue_like_tiles
from pathembed.export.repository.sessions import onnxruntime
from pathembed.serving import cuda, cuda_install, engines
from pathembed.serving.devices import EXACT, Candidates, Gpu, Setup, processor_name
from pathembed.serving.encoder import LOWEST_COSINE, Encoder, require_parity
from pathembed.support import files
from pathembed.support.arrays import Pixels, Vectors
from pathembed.support.processes import usable_cores

log = logging.getLogger(__name__)


_CHECK_TILES = 16
_LOWEST_FP32_COSINE = 0.9999
TRIAL_S = 2.0
_ROUNDS = 3
_SHARE_OF_JOB = 1 / 20
_TENSORRT_BUILD_S = 300
# Timings differ by this much from one minute to the next.
_CLEAR_LEAD = 1.05
_LIBRARIES = ("pathembed", "openvino", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")


class Loader:
    """Loads one entry in any setup, and checks that it gives the exact vectors of some tiles.

    `close` deletes the graphs that it wrote. Its encoders keep working, and it can load again.
    """

    def __init__(
        self, entry: Entry, check_tiles: Pixels | None, gpus: Sequence[Gpu] = (), lanes: int = 1
    ) -> None:
        self.entry, self.gpus, self.lanes = entry, gpus, lanes
        self._given_tiles = check_tiles
        self._graphs: dict[tuple[str, bool], Path] = {}
        self._scratch = ExitStack()

    @cached_property
    def tiles(self) -> Pixels:
        if self._given_tiles is not None and len(self._given_tiles):
            return self._given_tiles
        return tissue_like_tiles(_CHECK_TILES, self.entry.description.input_px)

    @cached_property
    def expected(self) -> Vectors:
        with closing(self.open(EXACT)) as exact:
            return exact.encode(self.tiles)

    @cached_property
    def is_convolutional(self) -> bool:
        from pathembed.export.graphs.variants import is_convolutional

        self.expected  # noqa: B018 - It names the cause if the graph does not load.
        return is_convolutional(self.entry)

    def open(self, setup: Setup) -> Encoder:
        """Load and check an encoder. A failure is a `DeviceError` or a `ModelError`."""
        description = self.entry.description
        if setup == EXACT:
            return engines.CpuEncoder(description, engines.onnxruntime_cpu(self.entry))
        # This comes first, so that damage is not blamed on a runtime, nor the model held twice.
        expected = self.expected
        required = _LOWEST_FP32_COSINE if setup.precision == "fp32" else LOWEST_COSINE

        def check(encoder: Encoder) -> None:
            require_parity(encoder, self.tiles, expected, required)

        if setup.runtime == "tensorrt":
            cuda_install.require_tensorrt()
        graph = self.graph(setup)
        if setup.device == "cuda":
            return cuda.open_cuda(graph, description, setup, self.gpus, self.lanes, check)
        engine = engines.openvino_cpu(graph, description, setup.precision)
        with ExitStack() as on_failure:
            encoder = on_failure.enter_context(closing(engines.CpuEncoder(description, engine)))
            check(encoder)
            on_failure.pop_all()
        return encoder

    def close(self) -> None:
        self._graphs.clear()
        self._scratch.close()

    def graph(self, setup: Setup) -> Path:
        """The variant of the graph that a setup runs, written on first use."""
        # OpenVINO lowers the precision itself.
        precision = setup.precision if setup.device == "cuda" else "fp32"
        # CUDA's fused attention always uses the tensor cores, so strict fp32 is not fused.
        fused = setup.runtime == "onnxruntime" and precision != "fp32"
        if precision == "fp32" and (self.entry.description.cleaned or setup.device == "cuda"):
            return self.entry.onnx_path
        if (precision, fused) not in self._graphs:
            from pathembed.export.graphs.variants import write_variant  # onnx is slow to import.

            try:
                folder = self._scratch.enter_context(tempfile.TemporaryDirectory())
                self._graphs[precision, fused] = write_variant(
                    self.entry, Path(folder, "model.onnx"), precision=precision, fused=fused
                )
            except OSError as error:
                raise DeviceError(
                    f"The graph for {setup.name} cannot be written to {tempfile.gettempdir()}: "
                    f"{error}. Point TMPDIR at a folder with room for the model."
                ) from error
        return self._graphs[precision, fused]


def tiles_per_second(encoder: Encoder, tiles: Pixels, seconds: float) -> float:
    """The rate of an encoder that is kept busy: the best of a few rounds, after one to warm up."""
    batch = np.resize(tiles, (encoder.batch_size, *tiles.shape[1:]))

    def keep_busy(until: float) -> int:
        count = len(encoder.encode(batch))
        while time.perf_counter() < until:
            count += len(encoder.encode(batch))
        return count

    def one_round(seconds: float) -> float:
        started = time.perf_counter()
        count = sum(threads.map(keep_busy, [started + seconds] * encoder.concurrency))
        return count / (time.perf_counter() - started)

    with ThreadPoolExecutor(encoder.concurrency) as threads:
        # A slow encoder has no time for more rounds, and its warm-up hardly shows.
        rates, until = [one_round(0)], time.perf_counter() + seconds
        while len(rates) <= _ROUNDS and until - time.perf_counter() > len(batch) / rates[0]:
            rates.append(one_round(seconds / _ROUNDS))
    return max(rates)


def library_versions() -> dict[str, str]:
    found = {"onnxruntime": onnxruntime.__version__}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def fastest(rates: Mapping[Setup, float]) -> Setup:
    """The first setup, unless another is clearly faster."""
    first, best = next(iter(rates)), max(rates, key=rates.__getitem__)
    return best if rates[best] > rates[first] * _CLEAR_LEAD else first


class TimingRecord:
    """Remembers which candidates were timed with this model and machine, and which won."""

    def __init__(self, loader: Loader, candidates: Candidates) -> None:
        on_gpu = candidates[0].device == "cuda"
        gpus = sorted({(gpu.name, gpu.driver_cuda) for gpu in loader.gpus})
        hardware = [gpus, loader.lanes] if on_gpu else [processor_name(), usable_cores()]
        model = loader.entry.description
        self._key = {
            "model": model.fingerprint,
            "precisions": sorted({setup.precision for setup in candidates}),
            "hardware": hardware,
            "libraries": library_versions(),
            "tensorrt": cuda_install.tensorrt_version() if on_gpu else None,
        }
        folder = files.cache_folder() / "speeds"
        self._path = folder / f"{_digest(self._key)}.json"
        self._lock = folder / f"{_digest(hardware)}.lock"
        self._candidates = candidates

    def read(self) -> tuple[Setup | None, set[str]]:
        """The winner, and the names of all that had their trial, whether or not they passed."""
        try:
            stored = json.loads(self._path.read_bytes())
            winner = {setup.name: setup for setup in self._candidates}.get(stored["fastest"])
            return winner, set(stored["timed"]) if winner else set()
        except (OSError, ValueError, KeyError, TypeError):
            return None, set()

    def write(self, winner: Setup, timed: set[str]) -> None:
        stored = {**self._key, "fastest": winner.name, "timed": sorted(timed)}
        try:
            files.write_json(self._path, stored)
        except OSError as error:
            log.warning("The fastest engine is not remembered, and is timed again: %s", error)

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Hold a lock, so that workers that start together do not time each other's load."""
        with ExitStack() as held:
            with suppress(OSError):
                held.enter_context(FileLock(self._lock))
            yield


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def choose_fastest(
    encoder: Encoder,
    setup: Setup,
    loader: Loader,
    candidates: Candidates,
    job_tiles: float,
    load_s: float,
) -> Encoder:
    """Return `encoder`, which runs `setup`, or a faster candidate if the job repays timing them."""
    record = TimingRecord(loader, candidates)

    def worth_timing() -> list[Setup]:
        untried = _untried(candidates, setup, timed=record.read()[1])
        if not untried:
            return []
        budget_s = _seconds_per_tile(encoder, setup, loader) * job_tiles * _SHARE_OF_JOB
        quick = [other for other in untried if other.runtime != "tensorrt"]
        cost_s = (len(quick) + 1) * (load_s + TRIAL_S)
        if budget_s >= cost_s + _TENSORRT_BUILD_S:
            return untried
        return quick if budget_s >= cost_s else []

    if not worth_timing():
        return encoder
    with record.timing():
        winner, timed = record.read()  # Another worker may have timed them meanwhile.
        if trials := worth_timing():
            log.info("Timing %d engines on this machine. This happens once.", len(trials) + 1)
            # Each encoder is closed before the next is loaded, as a GPU may not hold two.
            with closing(encoder):
                rates = {setup: tiles_per_second(encoder, loader.tiles, TRIAL_S)}
            rates |= _time_setups(loader, trials)
            winner = fastest(rates)
            record.write(winner, timed | {tried.name for tried in (setup, *trials)})
            log.info("The fastest is %s, at %.1f tiles/s.", winner.name, rates[winner])
        elif winner in (None, setup):
            return encoder
    encoder.close()
    try:
        return loader.open(winner or setup)
    except (DeviceError, ModelError) as error:
        log.warning(Message("Taking a slower runtime. {}", error))
        return loader.open(setup)


def _untried(candidates: Candidates, setup: Setup, timed: set[str]) -> list[Setup]:
    # The defaults ahead of `setup` have had their trial, or have just failed on this job's tiles.
    ahead = [other.name for other in candidates[: candidates.index(setup)] if not other.trial]
    return [
        other
        for other in candidates
        if other.name not in {*timed, *ahead, setup.name}
        and (other.runtime != "tensorrt" or cuda_install.tensorrt_version())
    ]


def _seconds_per_tile(encoder: Encoder, setup: Setup, loader: Loader) -> float:
    """Estimate it from as few tiles as keep one GPU, or every core, busy."""
    on_gpu = setup.device == "cuda"
    count = setup.batch if on_gpu else min(encoder.batch_size, 2 * usable_cores())
    few = np.resize(loader.tiles, (count, *loader.tiles.shape[1:]))
    started = time.perf_counter()
    encoder.encode(few)
    return (time.perf_counter() - started) / count / (len(loader.gpus) if on_gpu else 1)


def _time_setups(loader: Loader, setups: Candidates) -> dict[Setup, float]:
    rates = {}
    for setup in setups:
        try:
            with closing(loader.open(setup)) as encoder:
                rates[setup] = tiles_per_second(encoder, loader.tiles, TRIAL_S)
        except (DeviceError, ModelError) as error:
            log.info(Message("{} is passed over. {}", setup.name, error))
    return rates
