"""Check whether the installed ONNX Runtime can use a GPU, and name the pip command if it cannot.

The versions follow from the GPU generations that each of its wheels was compiled for.
"""

import ctypes
import io
import re
from contextlib import redirect_stdout, suppress
from importlib import import_module

from pathembed.errors import DeviceError, Message
from pathembed.export.repository.sessions import onnxruntime
from pathembed.serving.devices import OLDEST_GPU, Gpu, cuda_12_cure, has_kernels

_KERNELS = {
    (1, 27): ("sm_75", "sm_80", "sm_90a", "sm_100a", "compute_120"),
    (1, 29): ("sm_75", "sm_80", "sm_90a", "sm_120a"),
}
"""The targets in the wheels for CUDA 13, from each version on. 1.26 has PTX for later GPUs."""
_NEWEST_READ = (1, 32)
_ERRORS_ONLY = 3
_FIRST_CUDNN_WITHOUT_V100 = 91100
_LIBRARY_MISSING = re.compile(
    r"cannot open shared object file|Failed to load (shared )?lib|cuDNN is not available"
    r"|SUBLIBRARY_(LOADING_FAILED|VERSION_MISMATCH)"
)
_KERNEL_MISSING = re.compile(r"no kernel image|architectural feature absent|ARCH_MISMATCH")


class CudaInstallError(DeviceError):
    """No model runs on this GPU, in any precision, until the installation changes."""


def runtime_version() -> tuple[int, ...]:
    return tuple(map(int, onnxruntime.__version__.split(".")[:2]))


def runtime_cuda() -> int | None:
    """The major version of CUDA that ONNX Runtime needs: None for a CPU build, 0 if unstated."""
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        return None
    return int(onnxruntime.cuda_version.partition(".")[0] or 0)


def require_support(gpu: Gpu) -> None:
    """Refuse a GPU that is known not to work with what is installed."""
    built_for, (driver, minor) = runtime_cuda(), gpu.driver_cuda
    ours = f"ONNX Runtime {onnxruntime.__version__}"
    cause: str
    if gpu.capability < OLDEST_GPU[12]:
        cause = Message(
            "is too old for ONNX Runtime, which needs a P100 or later. Use {device:cpu}."
        )
    elif driver < 12:
        cause = f"has a driver for CUDA {driver}.{minor}. Update NVIDIA's driver to 580 or later."
    elif built_for is None:
        cause = f"needs a build of {ours} with CUDA. Run {_install_line(gpu)}."
    elif built_for >= 13 and gpu.capability < OLDEST_GPU[13]:
        cause = f"is too old for CUDA {built_for}, which {ours} uses. Run {_install_line(gpu)}."
    elif driver < built_for:
        cause = (
            f"has a driver for CUDA {driver}.{minor}, and {ours} uses CUDA {built_for}. Update "
            f"NVIDIA's driver, or run {cuda_12_cure(gpu.capability)}."
        )
    elif built_for >= 13 and not _may_have_kernels(runtime_version(), gpu):
        cause = f"has no kernels in {ours}. Run {_install_line(gpu)}."
    else:
        return
    raise CudaInstallError(Message("cuda:{} ({}) {}", gpu.number, gpu.name, cause))


def load_libraries() -> str:
    """Load CUDA and cuDNN from pip's packages. Return the runtime's complaints of missing ones."""
    onnxruntime.set_default_logger_severity(_ERRORS_ONLY)
    with redirect_stdout(io.StringIO()) as complaints:
        onnxruntime.preload_dlls()
    lines = complaints.getvalue().splitlines()
    return " ".join(line for line in lines if line.startswith("Failed"))


def install_error(gpu: Gpu, failure: str, complaints: str) -> CudaInstallError | None:
    """An error that names what the installation lacks, if that caused the runtime's `failure`.

    The `complaints` of `load_libraries` are only quoted, as they also name libraries no model uses.
    """
    # A cuDNN that has dropped the V100 shows it only by failing in a convolution.
    dropped = (
        gpu.capability < OLDEST_GPU[13]
        and "CUDNN" in failure
        and cudnn_version() >= _FIRST_CUDNN_WITHOUT_V100
    )
    cause: str
    if _LIBRARY_MISSING.search(failure):
        cause = f"lacks a library of CUDA or cuDNN. Run {_install_line(gpu)}."
    elif dropped or _KERNEL_MISSING.search(failure):
        # The wheel that has just failed is no cure, whatever was known of it.
        line = _install_line(gpu, ruled_out=None if dropped else runtime_version())
        cure = f"Run {line}" if line else Message("Use {device:cpu}")
        cause = Message("has no kernels in this ONNX Runtime or cuDNN. {}.", cure)
    else:
        return None
    details = f"{failure} {complaints}".strip()
    return CudaInstallError(Message("cuda:{} ({}) {}\n{}", gpu.number, gpu.name, cause, details))


def _may_have_kernels(version: tuple[int, ...], gpu: Gpu) -> bool:
    """False if that version's wheel is known to lack the GPU."""
    firsts = [first for first in _KERNELS if first <= version <= _NEWEST_READ]
    return not firsts or has_kernels(_KERNELS[max(firsts)], gpu.capability)


def _install_line(gpu: Gpu, ruled_out: tuple[int, ...] | None = None) -> str | None:
    """The command for the newest wheel with this GPU's kernels, other than `ruled_out`."""
    for version in (_NEWEST_READ, (1, 28)):
        is_left = ruled_out is None or version < ruled_out
        if is_left and gpu.driver_cuda[0] >= 13 and _may_have_kernels(version, gpu):
            return (
                "`pip uninstall -y onnxruntime onnxruntime-gpu nvidia-cudnn-cu12 nvidia-cudnn-cu13 "
                f"&& pip install 'onnxruntime-gpu[cuda,cudnn]=={version[0]}.{version[1]}.0'`"
            )
    return None if ruled_out == (1, 26) else cuda_12_cure(gpu.capability)


def cudnn_version() -> int:
    """cuDNN's version number, such as 91002 for 9.10.2, or 0 if it is not installed."""
    try:
        return int(ctypes.CDLL("libcudnn.so.9").cudnnGetVersion())
    except OSError:
        return 0


def tensorrt_version() -> int | None:
    """Load TensorRT 10, to which ONNX Runtime is linked. Return its version, or None if absent."""
    with suppress(ImportError):
        import_module("tensorrt_libs")  # pip's package, which loads its libraries.
    try:
        return int(ctypes.CDLL("libnvinfer.so.10").getInferLibVersion())
    except OSError:
        return None


def require_tensorrt() -> None:
    if not tensorrt_version():
        line = f"pip install 'tensorrt-cu{runtime_cuda() or 13}<11'"
        raise DeviceError(f"TensorRT 10 is not installed. To try it, run `{line}`.")
