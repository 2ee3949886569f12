"""GPUs whose sessions run on the CPU, to test what is loaded when, and what follows a failure."""

from dataclasses import replace

import numpy as np

from pathembed.export.repository.sessions import onnxruntime, open_session, run_session
from pathembed.serving import cuda, cuda_install, devices
from pathembed.serving.devices import Gpu
from pathembed.serving.engines import Engine
from pathembed.serving.tuning import Loader

P100 = Gpu(0, "Tesla P100", (6, 0), (13, 0))
V100 = Gpu(0, "Tesla V100", (7, 0), (13, 0))
T4 = Gpu(0, "Tesla T4", (7, 5), (13, 0))
A100 = Gpu(0, "NVIDIA A100", (8, 0), (13, 0))
B200 = Gpu(0, "NVIDIA B200", (10, 0), (13, 0))
B300 = Gpu(0, "NVIDIA B300", (10, 3), (13, 0))


class FakeGpus:
    """`loaded` lists each session as (GPU, precision, channels-last).

    Under that key, `effects` may hold a function that changes a batch's vectors.
    """

    def __init__(self, monkeypatch, gpus, version="1.32.0", built_for=13):
        self.loaded, self.effects = [], {}
        numbered = [replace(gpu, number=number) for number, gpu in enumerate(gpus)]
        monkeypatch.setattr(devices, "gpus", lambda: numbered)
        monkeypatch.setattr(onnxruntime, "__version__", version)
        monkeypatch.setattr(cuda_install, "runtime_cuda", lambda: built_for)
        monkeypatch.setattr(cuda_install, "load_libraries", lambda: "")
        monkeypatch.setattr(cuda_install, "tensorrt_version", lambda: None)
        monkeypatch.setattr(cuda, "load_engine", self._load)
        graph = Loader.graph

        def runnable_on_a_cpu(loader, setup):
            return graph(loader, replace(setup, precision=setup.precision.replace("bf16", "tf32")))

        monkeypatch.setattr(Loader, "graph", runnable_on_a_cpu)

    def _load(self, graph, description, setup, gpu):
        session, key = open_session(graph), (gpu.number, setup.precision, setup.channels_last)
        self.loaded.append(key)

        def run(tiles):
            vectors = run_session(session, tiles)
            if setup.precision == "fp16":  # The CPU provider computes an fp16 graph in fp32.
                with np.errstate(over="ignore"):
                    vectors = vectors.astype(np.float16).astype(np.float32)
            return self.effects[key](tiles, vectors) if key in self.effects else vectors

        return Engine(run, setup.runtime, f"cuda:{gpu.number}", setup.precision, setup.batch, 1)
