"""Whether the installed ONNX Runtime can use a GPU, and the pip line that makes it so.

The versions follow from the GPU generations that each of its wheels was compiled for.
"""

import ctypes
import io
import re
from contextlib import redirect_stdout, suppress
from importlib import import_module

from pathembed.errors import DeviceError
from pathembed.repository.sessions import onnxruntime
from pathembed.serving.devices import Gpu

# The cuDNN packages for CUDA 12 and 13 overwrite each other, so torch has to move with them.
# cuDNN 9.10 is the last that runs on a V100.
_FOR_CUDA_12 = (
    "`pip uninstall -y onnxruntime onnxruntime-gpu nvidia-cudnn-cu13 nvidia-cudnn-cu12 && "
    "pip install 'onnxruntime-gpu[cuda,cudnn]==1.26.0' nvidia-cudnn-cu12==9.10.2.21 "
    "torch==2.10.0 torchvision==0.25.0`"
)
_FOR_B200 = "`pip install 'onnxruntime-gpu[cuda,cudnn]==1.28.0'`"
_WITHOUT_B200 = ((1, 29), (1, 32))
_ERRORS_ONLY = 3
_OLDEST_GPU = {12: (6, 0), 13: (7, 5)}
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
    """The major version of CUDA that ONNX Runtime was built for, if for any; 0 if it is silent."""
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        return None
    return int(onnxruntime.cuda_version.partition(".")[0] or 0)


def require_support(gpu: Gpu) -> None:
    """Refuse a GPU that is known not to work with what is installed."""
    built_for, (driver, minor) = runtime_cuda(), gpu.driver_cuda
    ours = f"ONNX Runtime {onnxruntime.__version__}"
    if gpu.capability < _OLDEST_GPU[12]:
        cause = "is too old for ONNX Runtime, which needs a P100 or later. Use --device cpu."
    elif driver < 12:
        cause = f"has a driver for CUDA {driver}.{minor}. Update NVIDIA's driver to 580 or later."
    elif built_for is None:
        cause = f"needs a build of {ours} with CUDA. Run {_install_line(gpu)}."
    elif built_for >= 13 and gpu.capability < _OLDEST_GPU[13]:
        cause = f"is too old for CUDA {built_for}, which {ours} uses. Run {_FOR_CUDA_12}."
    elif driver < built_for:
        cause = (
            f"has a driver for CUDA {driver}.{minor}, and {ours} uses CUDA {built_for}. Update "
            f"NVIDIA's driver, or run {_FOR_CUDA_12}."
        )
    elif gpu.capability == (10, 0) and _WITHOUT_B200[0] <= runtime_version() <= _WITHOUT_B200[1]:
        cause = f"has no kernels in {ours}. Run {_FOR_B200}."
    else:
        return
    raise CudaInstallError(f"cuda:{gpu.number} ({gpu.name}) {cause}")


def load_libraries() -> str:
    """Load CUDA and cuDNN from pip's packages. Returns what the runtime says of missing ones."""
    onnxruntime.set_default_logger_severity(_ERRORS_ONLY)
    with redirect_stdout(io.StringIO()) as complaints:
        onnxruntime.preload_dlls()
    return " ".join(it for it in complaints.getvalue().splitlines() if it.startswith("Failed"))


def install_error(gpu: Gpu, failure: str, complaints: str) -> CudaInstallError | None:
    """What the installation lacks, if that is the cause of the runtime's `failure`.

    `complaints`, from `load_libraries`, prove nothing: they also name libraries that no model uses.
    """
    # Before a V100's convolutions fail, a newer cuDNN gives no sign that it has dropped them.
    dropped = (
        gpu.capability < _OLDEST_GPU[13]
        and "CUDNN" in failure
        and cudnn_version() >= _FIRST_CUDNN_WITHOUT_V100
    )
    if _LIBRARY_MISSING.search(failure):
        cause = f"lacks a library of CUDA or cuDNN. Run {_install_line(gpu)}."
    elif dropped or _KERNEL_MISSING.search(failure):
        cause = f"has no kernels in this ONNX Runtime or cuDNN. Run {_install_line(gpu)}."
    else:
        return None
    return CudaInstallError(
        f"cuda:{gpu.number} ({gpu.name}) {cause}\n{failure} {complaints}".strip()
    )


def _install_line(gpu: Gpu) -> str:
    if gpu.driver_cuda[0] < 13 or gpu.capability < _OLDEST_GPU[13]:
        return _FOR_CUDA_12
    if gpu.capability == (10, 0):
        return _FOR_B200
    return (
        "`pip uninstall -y onnxruntime onnxruntime-gpu nvidia-cudnn-cu12 nvidia-cudnn-cu13 && "
        "pip install 'onnxruntime-gpu[cuda,cudnn]'`"
    )


def cudnn_version() -> int:
    """As cuDNN numbers itself, such as 91002 for 9.10.2; 0 if it is not there."""
    try:
        return int(ctypes.CDLL("libcudnn.so.9").cudnnGetVersion())
    except OSError:
        return 0


def tensorrt_version() -> int | None:
    """Load TensorRT 10, which ONNX Runtime's wheels are linked to, if it is installed."""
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
