"""Device names, and the processor and GPUs that are really there."""

import ctypes
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from pathembed.errors import DeviceError, UsageError

# Numbers in the driver's `CUdevice_attribute`.
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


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


def gpu_count() -> int:
    return len(gpus())


def require_gpu(number: int) -> Gpu:
    found = gpus()
    if number >= len(found):
        raise DeviceError(
            f"There is no cuda:{number}: NVIDIA's driver shows {len(found)} GPUs. Check "
            "`nvidia-smi` and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    return found[number]


def processor_name() -> str:
    """With its family and model on Linux, as virtual machines give many processors one name."""
    facts = Path("/proc/cpuinfo")
    first = facts.read_text().partition("\n\n")[0] if facts.exists() else ""
    found = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", first, re.MULTILINE))
    if len(found) < 3:
        return platform.machine()
    return f"{found['model name']} (family {found['cpu family']}, model {found['model']})"
