"""Find a Triton server: the one on PATH, or else the one in NVIDIA's wheel."""

import ctypes.util
import logging
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from pathembed.errors import Message, ServerError
from pathembed.support import files

log = logging.getLogger(__name__)

WHEEL = "nvidia-pytriton==0.7.0"
DEVICE_VARIABLE = "PATHEMBED_TRITON_DEVICE"
MESSAGE_MARK = "pathembed says "
"""Starts the lines of the server's log that our backend wrote for the launcher."""
_OLDEST_GLIBC = (2, 35)
_NEWEST_PYTHON = (3, 13)
_PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_USE_CONTAINER = Message(
    "Run `pathembed serve` in NVIDIA's Triton container, or embed without {triton}."
)


@dataclass(frozen=True)
class Installation:
    """How to start the server."""

    command: list[str]
    backend: str
    environment: dict[str, str] = field(default_factory=dict)
    native_runtime: tuple[int, ...] | None = None
    """The version of the server's own ONNX Runtime: empty if unknown, and None if it uses ours."""


def wheel_folder() -> Path:
    return files.cache_folder() / WHEEL.replace("==", "-")


def check_wheel_runs_here() -> None:
    glibc = tuple(int(part) for part in platform.libc_ver()[1].split(".")[:2] if part.isdigit())
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or glibc < _OLDEST_GLIBC:
        raise ServerError(
            Message("Triton's wheel needs x86-64 Linux with glibc 2.35+. {}", _USE_CONTAINER)
        )
    if sys.version_info[:2] > _NEWEST_PYTHON:
        raise ServerError(Message("Triton's wheel needs Python 3.13 or older. {}", _USE_CONTAINER))
    library = f"libpython{_PYTHON_VERSION}.so.1.0"
    found = any((folder / library).exists() for folder in _python_library_folders())
    if not found and not ctypes.util.find_library(f"python{_PYTHON_VERSION}"):
        raise ServerError(
            f"Triton needs {library}. Install it (`apt install libpython{_PYTHON_VERSION}`), or "
            "use a Python built with --enable-shared."
        )


def prepare_server(scratch: Path, *, local_only: bool) -> Installation:
    """Find or install the server, and lay out in `scratch` what one run of it needs."""
    if native := shutil.which("tritonserver"):
        usage = subprocess.run([native, "--help"], capture_output=True, text=True)
        # Newer servers refuse clients' shared memory without this flag; older ones refuse the flag.
        wants_flag = local_only and "allow-client-shm" in usage.stdout + usage.stderr
        flags = ["--allow-client-shm=true"] if wants_flag else []
        backend, version = "its native ONNX Runtime backend", native_runtime_version(Path(native))
        return Installation([native, *flags], backend, native_runtime=version)
    check_wheel_runs_here()
    wheel = _install_wheel()
    server = wheel / "pytriton" / "tritonserver"
    backends = scratch / "backends"
    shutil.copytree(server / "backends", backends)
    shutil.copytree(
        server / "python_backend_stubs" / _PYTHON_VERSION, backends / "python", dirs_exist_ok=True
    )
    (backends / "onnxruntime").mkdir()
    # The stub ignores PYTHONPATH, and must import the same pathembed as this process.
    (backends / "onnxruntime" / "model.py").write_text(
        f"import sys\nsys.path[:0] = {[str(Path(path).absolute()) for path in sys.path]!a}\n"
        "from pathembed.serving.triton_server.backend import TritonPythonModel\n"
    )
    libraries = [wheel / "nvidia_pytriton.libs", *_python_library_folders()]
    return Installation(
        [str(server / "bin" / "tritonserver"), f"--backend-directory={backends}"],
        "pathembed's ONNX Runtime backend",
        {
            "LD_LIBRARY_PATH": _prepended("LD_LIBRARY_PATH", libraries),
            # The stub takes its standard library from the first python3 on PATH.
            "PATH": _prepended("PATH", [Path(sys.executable).parent]),
        },
    )


def native_runtime_version(server: Path) -> tuple[int, ...]:
    """Ask the ONNX Runtime that lies beside a `tritonserver`. The result is empty if that fails."""

    class ApiBase(ctypes.Structure):
        _fields_ = (("get_api", ctypes.c_void_p), ("version", ctypes.CFUNCTYPE(ctypes.c_char_p)))

    backend = server.resolve().parents[1] / "backends" / "onnxruntime"
    for library in backend.glob("libonnxruntime.so*"):
        with suppress(OSError):
            get_base = ctypes.CDLL(str(library)).OrtGetApiBase
            get_base.restype = ctypes.POINTER(ApiBase)
            return tuple(map(int, get_base().contents.version().split(b".")[:2]))
    return ()


def _python_library_folders() -> list[Path]:
    return [Path(sys.base_prefix, "lib"), Path(sysconfig.get_config_var("LIBDIR"))]


def _prepended(variable: str, folders: list[Path]) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


def _install_wheel() -> Path:
    """Unpack the wheel into the cache. It pins NumPy 1, so it cannot be a dependency."""
    folder = wheel_folder().absolute()
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            log.info("Installing Triton (%s, 55 MB) into %s. This happens once.", WHEEL, folder)
            partial = Path(f"{folder}{files.PARTIAL_SUFFIX}")
            shutil.rmtree(partial, ignore_errors=True)
            options = ["--no-deps", "--no-compile", "--only-binary=:all:", f"--target={partial}"]
            command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "install"]
            pip = subprocess.run([*command, *options, WHEEL], capture_output=True, text=True)
            if pip.returncode:
                raise ServerError(
                    f"pip could not install {WHEEL}. Without a network, unpack it elsewhere with "
                    f"`pip install --no-deps --target` and copy it to {folder}.\n"
                    f"{pip.stderr[-1500:]}"
                )
            partial.rename(folder)
    return folder
