"""Where and how a model can run: this machine's devices, the precisions, and runtimes' setups."""

import ctypes
import logging
import platform
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pathembed.errors import DeviceError, Message, UsageError

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

PRECISIONS = ("auto", "fp32", "tf32", "fp16", "bf16")
GPU_ONLY = ("fp16", "tf32")
STEPS = ("fp16", "bf16", "tf32", "fp32")
"""The precisions from the lowest up: each has more range or more digits than the one before."""
_GPU_BATCH = 128
_OTHER_GPU_BATCHES = (32, 64, 256)
# Numbers in the driver's `CUdevice_attribute`.
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76

OLDEST_GPU = {12: (6, 0), 13: (7, 5)}
"""The lowest compute capability that the libraries for each major version of CUDA run on."""
# The usual build of torch 2.10 starts at the V100.
_TORCH_FOR_P100 = "torch==2.10.0+cu126 torchvision==0.25.0+cu126"


@dataclass(frozen=True)
class Gpu:
    number: int
    name: str
    capability: tuple[int, int]
    """NVIDIA's compute capability: (7, 0) is a V100, (8, 0) an A100 and (10, 0) a B200."""
    driver_cuda: tuple[int, int]
    """The newest CUDA that its driver runs."""


def parse_device(device: str) -> tuple[str, int | None]:
    """The kind (auto, cpu or cuda), and the GPU's number if one is given."""
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        raise UsageError(f"Unknown device {device!r}. Use auto, cpu, cuda or cuda:N.")
    kind, _, gpu = device.partition(":")
    return kind, int(gpu) if gpu else None


def gpus() -> list[Gpu]:
    """The GPUs that NVIDIA's driver shows to this process."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int(0)
        return 0 if driver[function](ctypes.byref(answer), *arguments) else answer.value

    if driver.cuInit(0):
        return []
    major, rest = divmod(ask("cuDriverGetVersion"), 1000)
    found = []
    for number in range(ask("cuDeviceGetCount")):
        device, name = ask("cuDeviceGet", number), ctypes.create_string_buffer(256)
        driver.cuDeviceGetName(name, len(name), device)
        capability = (
            ask("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device),
            ask("cuDeviceGetAttribute", _CAPABILITY_MINOR, device),
        )
        found.append(Gpu(number, name.value.decode(), capability, (major, rest // 10)))
    return found


def has_kernels(built_for: Iterable[str], capability: tuple[int, int]) -> bool:
    """Whether a library runs on a GPU. `built_for` has NVIDIA's names, such as `sm_90a`.

    Machine code (`sm_`) also runs on later GPUs of the same major version, and PTX (`compute_`) on
    all later ones. With the suffix `a`, either runs on that one capability alone.
    """
    for target in built_for:
        kind, number, suffix = re.split(r"_(\d+)", target)
        lowest = divmod(int(number), 10)
        is_later = capability >= lowest and (kind == "compute" or capability[0] == lowest[0])
        if capability == lowest or (is_later and suffix != "a"):
            return True
    return False


def cuda_12_cure(capability: tuple[int, int]) -> str:
    """How to install the libraries for CUDA 12, which run on every GPU from the P100 on.

    The cuDNN packages for CUDA 12 and 13 overwrite each other, so torch and ONNX Runtime have to
    move together. cuDNN 9.10 is the last that runs on a V100.
    """
    line = (
        "`pip uninstall -y onnxruntime onnxruntime-gpu nvidia-cudnn-cu13 nvidia-cudnn-cu12 && "
        "pip install 'onnxruntime-gpu[cuda,cudnn]==1.26.0' nvidia-cudnn-cu12==9.10.2.21 {}`"
    )
    if capability >= (7, 0):
        return line.format("torch==2.10.0 torchvision==0.25.0")
    index = "with `--extra-index-url` and the address that PyTorch gives for its CUDA 12.6 builds"
    return f"{line.format(_TORCH_FOR_P100)}, {index}"


def gpu_count() -> int:
    return len(gpus())


def require_gpu(number: int) -> Gpu:
    found = gpus()
    if number >= len(found):
        raise _no_gpu(number, f"NVIDIA's driver shows {len(found)}", "CUDA_VISIBLE_DEVICES")
    return found[number]


def processor_name() -> str:
    """The CPU's name, on Linux with its family and model: virtual machines give many one name."""
    facts = Path("/proc/cpuinfo")
    first = facts.read_text().partition("\n\n")[0] if facts.exists() else ""
    found = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", first, re.MULTILINE))
    if len(found) < 3:
        return platform.machine()
    return f"{found['model name']} (family {found['cpu family']}, model {found['model']})"


def torch_device(device: str, default_gpu: int = 0, *, fall_back: bool = True) -> "torch.device":
    """What `device` means to torch, for the commands that train.

    With `fall_back`, auto takes the CPU in place of a GPU for which torch has no kernels.
    """
    import torch

    kind, gpu = parse_device(device)
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    gpu = default_gpu if gpu is None else gpu
    if gpu >= torch.cuda.device_count():
        raise _no_gpu(gpu, f"torch sees {torch.cuda.device_count()}", "that torch is a CUDA build")
    capability = torch.cuda.get_device_capability(gpu)
    # A build for AMD's GPUs names its targets in another way.
    built_for = [name for name in torch.cuda.get_arch_list() if "_" in name]
    if not built_for or has_kernels(built_for, capability):
        return torch.device("cuda", gpu)
    if capability < OLDEST_GPU[12]:
        cure: str = Message("Use {device:cpu}")
    elif capability < OLDEST_GPU[13]:
        cure = f"Run {cuda_12_cure(capability)}"
    else:
        cure = "Run `pip install --upgrade torch torchvision`"
    name = torch.cuda.get_device_name(gpu)
    fault = Message("cuda:{} ({}) has no kernels in torch {}.", gpu, name, torch.__version__)
    if kind == "cuda" or not fall_back:
        raise DeviceError(Message("{} {}.", fault, cure))
    log.warning(Message("Taking the CPU. {} {}.", fault, cure))
    return torch.device("cpu")


def _no_gpu(number: int, count: str, suspect: str) -> DeviceError:
    cause = f"There is no cuda:{number}: {count} GPUs. Check `nvidia-smi` and {suspect}"
    return DeviceError(Message("{}, or use {device:cpu}.", cause))


@dataclass(frozen=True)
class Setup:
    """A runtime with its settings. A `trial` is taken only if it was timed and won."""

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


Candidates = Sequence[Setup]
"""Setups that are all acceptable, so that the fastest is taken. The likeliest comes first."""

EXACT = Setup("onnxruntime", "cpu", "fp32")
"""The reference with which every other setup is compared. It also runs int8 entries."""
OPENVINO_FP32 = Setup("openvino", "cpu", "fp32")
OPENVINO_BF16 = Setup("openvino", "cpu", "bf16")


def gpu_candidates(precision: str, *, convolutional: bool) -> Candidates:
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
