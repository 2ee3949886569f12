"""Reading the arrays in a `.pt` file, without running any code that it names."""

import io
import pickle
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pathembed.errors import FeatureFileError
from pathembed.support.dependencies import needed_for

PICKLED = (
    "It is damaged, or holds Python objects, which are never loaded as they can run code. "
    "Save the features as a bare tensor or array."
)


class _PickledPart:
    """Takes the place of NumPy's own classes, which a file could turn against memory."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, tuple[Any, ...]()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state

    def array(self) -> NDArray[Any]:
        _, shape, described, is_fortran, content = self.state
        dtype = np.dtype(described.arguments[0]).newbyteorder(described.state[1])
        if dtype.kind not in "fiu":
            raise FeatureFileError(PICKLED)
        return np.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran else "C")


# TRIDENT saves a NumPy array. NumPy 2 has renamed the module that its pickles name.
_STAND_INS: list[Any] = [
    (_PickledPart, f"numpy.{name}")
    for name in (
        "core.multiarray._reconstruct",
        "_core.multiarray._reconstruct",
        "ndarray",
        "dtype",
    )
]


def read_tensors(path: Path) -> dict[str, NDArray[Any]]:
    with needed_for("Reading a .pt file"):
        import torch

    try:
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(_STAND_INS):
            loaded = torch.load(io.BytesIO(path.read_bytes()), "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise FeatureFileError(PICKLED) from error
    arrays = {}
    for name, value in (loaded if isinstance(loaded, dict) else {"features": loaded}).items():
        if isinstance(value, _PickledPart):
            arrays[str(name)] = value.array()
        elif torch.is_tensor(value):
            if value.layout != torch.strided or value.is_meta:
                raise FeatureFileError("Its tensor is not a dense one.")
            tensor = value.float() if value.is_floating_point() else value
            arrays[str(name)] = tensor.detach().numpy()
    if not arrays:
        raise FeatureFileError(
            f"It holds a {type(loaded).__name__}. Save the features as a tensor, or a dict of them."
        )
    return arrays
