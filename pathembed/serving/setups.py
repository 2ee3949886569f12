"""The ways in which a model can run, and the order in which they are tried."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

PRECISIONS = ("auto", "fp32", "tf32", "fp16", "bf16")
GPU_ONLY = ("fp16", "tf32")
STEPS = ("fp16", "bf16", "tf32", "fp32")
"""Each holds larger numbers than the one before it, or more of their digits."""
_GPU_BATCH = 128
_OTHER_GPU_BATCHES = (32, 64, 256)


@dataclass(frozen=True)
class Setup:
    """A runtime with its settings. A `trial` is only ever chosen by timing it."""

    runtime: Literal["onnxruntime", "openvino", "tensorrt"]
    device: Literal["cpu", "cuda"]
    precision: str
    batch: int = 0
    channels_last: bool = False
    trial: bool = False

    @property
    def name(self) -> str:
        layout = ", channels-last" if self.channels_last else ""
        batch = f", batch {self.batch}" if self.batch else ""
        return f"{self.runtime} {self.device} {self.precision}{layout}{batch}"


Rivals = Sequence[Setup]
"""Setups of which the fastest will do, with the likeliest first."""

EXACT = Setup("onnxruntime", "cpu", "fp32")
"""What all others are compared with. It also runs int8 entries."""
OPENVINO_FP32 = Setup("openvino", "cpu", "fp32")
OPENVINO_BF16 = Setup("openvino", "cpu", "bf16")


def on_gpu(precision: str, *, convolutional: bool) -> Rivals:
    # Tensor cores convolve channels-last, and strict fp32 does not use them.
    layouts = (True, False) if convolutional and precision != "fp32" else (False,)
    setups = [
        Setup("onnxruntime", "cuda", precision, batch, layout, trial=batch != _GPU_BATCH)
        for batch in (_GPU_BATCH, *_OTHER_GPU_BATCHES)
        for layout in layouts
    ]
    if precision == "fp16":
        setups.append(Setup("tensorrt", "cuda", precision, _GPU_BATCH, trial=True))
    return setups
