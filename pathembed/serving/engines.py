"""A loaded graph, and the runtimes that load one on the CPU."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from pathembed.errors import (
    DeviceError,
    Message,
    ModelError,
    UsageError,
)
from pathembed.export.repository.description import ModelDescription
from pathembed.export.repository.entry import Entry
from pathembed.export.repository.sessions import cause_of, open_session, run_session
from pathembed.serving.encoder import join_vectors, validate_tiles
from pathembed.support.arrays import Pixels, Vectors
from pathembed.support.processes import usable_cores

# Independent one-thread runs beat one run on all cores, but each holds its own activations.
_MOST_STREAMS = 16
_SMALLEST_BATCH = 16
# bf16 is limited by reading the weights, and two tiles in one step read them only once.
_OPENVINO_STEPS = {"fp32": 1, "bf16": 2}


@dataclass(frozen=True)
class Engine:
    """A loaded graph that is fastest with `streams` threads, each running `step` tiles at once."""

    run: Callable[[Pixels], Vectors]
    runtime: str
    device: str
    precision: str
    step: int
    streams: int


class CpuEncoder:
    """Spreads each call's tiles over an engine's streams."""

    def __init__(self, description: ModelDescription, engine: Engine) -> None:
        self.description = description
        self.runtime, self.device, self.precision = engine.runtime, engine.device, engine.precision
        self.batch_size = max(_SMALLEST_BATCH, engine.step * engine.streams)
        # The second caller's tiles are queued by the time that the first one's end.
        self.concurrency = 2
        self._engine: Engine | None = engine
        self._streams = ThreadPoolExecutor(engine.streams, "encoder")

    def encode(self, tiles: Pixels) -> Vectors:
        tiles = validate_tiles(tiles, self.description)
        if self._engine is None:
            raise UsageError("This encoder is closed.")
        step = self._engine.step
        batches = (tiles[start : start + step] for start in range(0, len(tiles), step))
        parts = self._streams.map(self._engine.run, batches)
        return join_vectors(list(parts), len(tiles), self.description)

    def close(self) -> None:
        self._engine = None
        self._streams.shutdown(cancel_futures=True)


def onnxruntime_cpu(entry: Entry) -> Engine:
    cores = usable_cores()
    streams = min(cores, _MOST_STREAMS)
    # Each calling thread computes too, and they share the session's other threads.
    session = open_session(entry.onnx_path, threads=cores - streams + 1)
    precision = entry.description.precision
    return Engine(partial(run_session, session), "onnxruntime", "cpu", precision, 1, streams)


def has_openvino() -> bool:
    return find_spec("openvino") is not None


def openvino_core() -> Any:
    # Importing OpenVINO reports usage, unless its telemetry package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        import openvino
    except ImportError as error:
        raise DeviceError(f"OpenVINO does not load ({error}): `pip install openvino`.") from error
    return openvino.Core()


def has_bf16() -> bool:
    """Whether OpenVINO is installed and the processor has bf16 instructions."""
    try:
        return "BF16" in openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    except (DeviceError, RuntimeError, MemoryError):
        return False


def openvino_cpu(graph: Path, description: ModelDescription, precision: str) -> Engine:
    core, name = openvino_core(), description.name
    if precision == "bf16" and not has_bf16():
        raise DeviceError(
            Message("This processor has no bf16 instructions. Use {precision:fp32} or int8.")
        )
    cores = usable_cores()
    streams, step = min(cores, _MOST_STREAMS), _OPENVINO_STEPS[precision]
    shape = [step, description.input_px, description.input_px, 3]
    settings = {
        "INFERENCE_PRECISION_HINT": precision.replace("fp", "f"),
        "NUM_STREAMS": streams,
        "INFERENCE_NUM_THREADS": cores,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
    }
    try:
        model = core.read_model(graph)
        model.reshape(shape)  # Fixed shapes get faster kernels.
        compiled = core.compile_model(model, "CPU", settings)
    except (RuntimeError, MemoryError) as error:
        raise DeviceError(Message("OpenVINO cannot load {}. {}", name, cause_of(error))) from error
    per_thread = threading.local()

    def run(tiles: Pixels) -> Vectors:
        try:
            if not hasattr(per_thread, "request"):
                per_thread.request = compiled.create_infer_request()
            padded = tiles if len(tiles) == step else np.resize(tiles, shape)
            vectors: Vectors = per_thread.request.infer(padded)[0]
        except (RuntimeError, MemoryError) as error:
            raise ModelError(Message("OpenVINO failed on {}. {}", name, cause_of(error))) from error
        return vectors[: len(tiles)]

    # Two threads in OpenVINO's very first call can deadlock: one holds the GIL while it waits for
    # a C++ static that the other is initialising.
    run(np.zeros(shape, np.uint8))
    return Engine(run, "openvino", "cpu", precision, step, streams)
