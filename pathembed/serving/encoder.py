"""The interface to a model, wherever it runs, and the checks on its tiles and vectors."""

from typing import Protocol

import numpy as np

from pathembed.errors import Message, ModelError, ParityError, UsageError
from pathembed.export.repository.description import ModelDescription
from pathembed.export.repository.parity import row_cosines
from pathembed.support.arrays import Pixels, Vectors

LOWEST_COSINE = 0.995


class NotFiniteError(ModelError):
    """Some of `vectors` hold NaN or infinity."""

    vectors: Vectors


class Encoder(Protocol):
    """Turns uint8 RGB tiles into vectors. `contextlib.closing` makes it a context manager."""

    description: ModelDescription
    runtime: str
    device: str
    precision: str
    batch_size: int
    """The best number of tiles for one call."""
    concurrency: int
    """How many threads should call `encode` at once to keep it busy."""

    def encode(self, tiles: Pixels) -> Vectors:
        """`[N, input_px, input_px, 3]` to `[N, dim]`, for any N, from any thread."""

    def close(self) -> None: ...


def validate_tiles(tiles: Pixels, description: ModelDescription) -> Pixels:
    """Refuse tiles that do not fit the model, and return them as one block of memory."""
    tiles = np.ascontiguousarray(tiles)
    size = description.input_px
    if tiles.dtype != np.uint8 or tiles.shape[1:] != (size, size, 3):
        raise UsageError(
            f"{description.name} takes uint8 RGB tiles shaped [N, {size}, {size}, 3], "
            f"not {tiles.dtype} {list(tiles.shape)}."
        )
    return tiles


def join_vectors(parts: list[Vectors], count: int, description: ModelDescription) -> Vectors:
    """Join the parts, and refuse anything but one finite vector for each of `count` tiles."""
    vectors = np.concatenate(parts) if parts else np.empty((0, description.dim), np.float32)
    if vectors.shape != (count, description.dim):
        raise ModelError(
            f"{description.name} returned shape {list(vectors.shape)} for {count} tiles, but its "
            f"description says {description.dim} values each. Export the model again."
        )
    if not np.isfinite(vectors).all():
        advice = Message("Try {precision:fp32}; if that fails too, its weights are damaged.")
        error = NotFiniteError(Message("{} returned NaN or infinity. {}", description.name, advice))
        error.vectors = vectors
        raise error
    return vectors


def require_parity(
    encoder: Encoder, tiles: Pixels, expected: Vectors, required: float = LOWEST_COSINE
) -> None:
    """Refuse an encoder unless it gives nearly its entry's `expected` vector for every tile."""
    what = f"{encoder.description.name} in {encoder.precision} on {encoder.runtime}"
    try:
        lowest = float(row_cosines(encoder.encode(tiles), expected).min())
    except NotFiniteError as error:
        raise ParityError(f"{what} ({encoder.device}) overflows on a check tile.") from error
    if lowest < required:
        fault = (
            f"{what} ({encoder.device}) has a cosine of {lowest:.4f} to the exact vector of a "
            f"check tile, under the {required} required"
        )
        raise ParityError(Message("{}. {device:cpu} {precision:fp32} is exact.", fault))
