"""Loading one entry in any setup, and proving each on tiles whose exact vectors are known."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path

from pathembed.arrays import Pixels, Vectors
from pathembed.errors import DeviceError
from pathembed.repository.entry import Entry
from pathembed.repository.parity import tissue_like_tiles
from pathembed.serving import cuda, cuda_install, engines
from pathembed.serving.devices import Gpu
from pathembed.serving.encoder import LOWEST_COSINE, Encoder, require_parity
from pathembed.serving.setups import EXACT, Setup

_CHECK_TILES = 16
_LOWEST_FP32_COSINE = 0.9999


class Loader:
    """`close` deletes the graphs that it wrote. Its encoders live on, and it can load again."""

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
        from pathembed.graphs.forms import is_convolutional

        self.expected  # noqa: B018 - It names the cause if the graph does not load.
        return is_convolutional(self.entry)

    def open(self, setup: Setup) -> Encoder:
        """An encoder that has passed the check, or else a `DeviceError` or `ModelError`."""
        description = self.entry.description
        if setup == EXACT:
            return engines.CpuEncoder(description, engines.onnxruntime_cpu(self.entry))
        # First, so that a damaged model is not blamed on a runtime, nor held in memory twice.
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
        """The form of the graph that a setup runs, written on first use."""
        # OpenVINO lowers the precision itself.
        precision = setup.precision if setup.device == "cuda" else "fp32"
        # CUDA's fused attention takes the tensor cores whatever it is told, so fp32 goes without.
        fused = setup.runtime == "onnxruntime" and precision != "fp32"
        if precision == "fp32" and (self.entry.description.cleaned or setup.device == "cuda"):
            return self.entry.onnx_path
        if (precision, fused) not in self._graphs:
            from pathembed.graphs.forms import write_form  # onnx takes a while to import.

            try:
                folder = self._scratch.enter_context(tempfile.TemporaryDirectory())
                self._graphs[precision, fused] = write_form(
                    self.entry, Path(folder, "model.onnx"), precision=precision, fused=fused
                )
            except OSError as error:
                raise DeviceError(
                    f"The graph for {setup.name} cannot be written to {tempfile.gettempdir()}: "
                    f"{error}. Point TMPDIR at a folder with room for the model."
                ) from error
        return self._graphs[precision, fused]
