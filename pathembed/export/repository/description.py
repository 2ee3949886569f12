"""A model's description and fingerprint, which its entry, its config and a collection store."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from pathembed.errors import ModelError, refuse_newer_format

FORMAT_VERSION = 1
INPUT_NAME = "tiles"
OUTPUT_NAME = "embedding"
# The newest that the ONNX Runtime of every Triton container since 25.01 loads.
OPSET = 18
IR_VERSION = 10


@dataclass(frozen=True, kw_only=True)
class ModelDescription:
    """A model that maps uint8 `[N, input_px, input_px, 3]` RGB to float32 `[N, dim]`."""

    name: str
    source: str
    """The built-in name, hub id or folder that it was exported from."""
    revision: str | None
    """The hub commit, or a digest of a folder's file names, sizes and times."""
    fingerprint: str
    input_px: int
    dim: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    pooling: str
    licence: str
    precision: Literal["fp32", "int8"] = "fp32"
    mpp: float | None = None
    """The scale that it was trained at, if known."""
    field_um: tuple[float, ...] = ()
    tile_px: int | None = None
    """The sides of its training tiles, if known. New collections take them."""
    refetchable: bool = False
    """Whether `source` and `revision` give the same model on another machine."""
    quantized_from: str | None = None
    """The fingerprint of an int8 model's fp32 original."""
    mean_cosine: float | None = None
    min_cosine: float | None = None
    """Agreement on check tiles: of fp32 with torch, of int8 with fp32."""
    cleaned: bool = False
    """Whether its graph was cleaned at export. Any other is cleaned each time it is loaded."""

    def to_json(self, *, indent: int | None = None) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=indent)

    @classmethod
    def from_json(cls, text: str | bytes, *, origin: str = "A model") -> Self:
        """Read what `to_json` wrote. `origin` names the text's place in an error."""
        try:
            stored = json.loads(text)
            refuse_newer_format(origin, stored["format_version"], FORMAT_VERSION, ModelError)
            return cls(**known_fields(cls, stored, tuples=("mean", "std", "field_um")))
        except (ValueError, KeyError, TypeError) as error:
            raise ModelError(
                f"{origin} has a damaged description ({error!r}). Export the model again."
            ) from error


def known_fields(record: Any, stored: Mapping[str, Any], tuples: Sequence[str]) -> dict[str, Any]:
    """The stored values that are fields of the dataclass `record`. Later releases may add keys."""
    names = [field.name for field in fields(record) if field.name in stored]
    return {name: tuple(stored[name]) if name in tuples else stored[name] for name in names}


def fingerprint(tensors: Iterable[NDArray[Any]], settings: Mapping[str, object]) -> str:
    """SHA-256 of the tensors' values and of the settings that shape the output.

    Collections store it, so this calculation must never change. Names, shapes and order are left
    out, since libraries change them between releases.
    """
    digests = sorted(hashlib.sha256(np.ascontiguousarray(t).data).hexdigest() for t in tensors)
    return hashlib.sha256(json.dumps([digests, settings], sort_keys=True).encode()).hexdigest()


def fingerprint_of_files(paths: Iterable[Path], settings: Mapping[str, object]) -> str:
    """The fingerprint of a graph with no known architecture, in which its operators count too."""
    return fingerprint((np.memmap(path, mode="r") for path in paths), settings)
