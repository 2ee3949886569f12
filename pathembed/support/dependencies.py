"""The packages that a small installation leaves out, and the advice when one is needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from pathembed.errors import InstallationError

_FOR_TORCH = ("torch", "torchvision", "timm", "transformers", "huggingface-hub", "onnxscript")
_FOR_TRAINING = (*_FOR_TORCH, "lightly", "matplotlib")
LEFT_OUT = (*_FOR_TRAINING, "anndata")


@contextmanager
def needed_for(task: str) -> Iterator[None]:
    """Turn the failed import of a package that was left out into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0].replace("_", "-")
        if package not in LEFT_OUT:
            raise
        raise _missing_package_error(task, package) from error


def require_torch(task: str, otherwise: str = "") -> None:
    """Raise at once if torch is missing, for a task that imports it only in a child process."""
    for package in _FOR_TORCH:
        if find_spec(package.replace("-", "_")) is None:
            raise _missing_package_error(task, package, otherwise)


def _missing_package_error(task: str, package: str, otherwise: str = "") -> InstallationError:
    wanted = " ".join(_FOR_TRAINING) if package in _FOR_TRAINING else package
    return InstallationError(
        f"{task} needs {package}, which is not installed. Add it with `pip install {wanted}`"
        + (f", or {otherwise}." if otherwise else ".")
    )
