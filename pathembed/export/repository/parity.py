"""Check that two versions of a model give the same vectors, on synthetic tiles.

ONNX Runtime is imported only to run a graph, since a Triton client does without it.
"""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pathembed.errors import Message, ModelError, ParityError
from pathembed.export.repository.triton_config import CHECK_TILES
from pathembed.support.arrays import Pixels, Vectors, unit_rows

# Optical densities per RGB channel (Ruifrok and Johnston, 2001).
_HAEMATOXYLIN = np.array([0.65, 0.70, 0.29])
_EOSIN = np.array([0.07, 0.99, 0.11])
LARGEST_ERROR = 2e-3
"""How far a graph may differ, as a share of a vector's length. Rounding alone gives 1e-5."""
_CHECKED_BATCHES = (1, 3, 8)


def row_cosines(first: Vectors, second: Vectors) -> Vectors:
    """The cosine of each pair of rows; NaN and infinity count as -1."""
    with np.errstate(invalid="ignore"):
        cosines: Vectors = np.einsum("nd,nd->n", unit_rows(first), unit_rows(second))
    return np.nan_to_num(cosines, nan=-1.0).clip(-1, 1)


def tissue_like_tiles(count: int, size_px: int) -> Pixels:
    """Seeded imitations of H&E, varied in cell density, stain strength and gaps."""
    random = np.random.default_rng(0)
    squared_frequency = np.fft.fftfreq(size_px)[:, None] ** 2 + np.fft.rfftfreq(size_px) ** 2

    def blobs(width_px: float) -> NDArray[np.float64]:
        spectrum = np.fft.rfft2(random.standard_normal((size_px, size_px)))
        blur = np.exp(-2 * (np.pi * min(width_px, size_px / 8)) ** 2 * squared_frequency)
        field = np.fft.irfft2(spectrum * blur, (size_px, size_px))
        return np.asarray(field / field.std())

    tiles = np.empty((count, size_px, size_px, 3), np.uint8)
    for tile in tiles:
        tissue = np.clip(3 * (blobs(random.uniform(6, 20)) + random.uniform(0.2, 2)), 0, 1)
        nuclei = np.clip(3 * (blobs(random.uniform(2, 5)) - random.uniform(0.5, 1.8)), 0, 1)
        grain = np.exp(0.25 * blobs(0.8))
        haematoxylin = (0.15 + nuclei * random.uniform(1, 2)) * grain * tissue
        eosin = random.uniform(0.2, 0.8) * np.exp(0.4 * blobs(2)) * grain * tissue
        density = haematoxylin[..., None] * _HAEMATOXYLIN + eosin[..., None] * _EOSIN
        tile[:] = np.clip(242 * np.exp(-density) + random.normal(0, 1.5, tile.shape), 0, 255)
    return tiles


def check_tiles(size_px: int) -> Pixels:
    """Tissue, noise, glass and near-black: one tile for each place in the largest batch."""
    tiles = tissue_like_tiles(max(_CHECKED_BATCHES), size_px)
    random = np.random.default_rng(0)
    for tile, (low, high) in zip(tiles[-3:], [(0, 256), (240, 256), (0, 16)], strict=True):
        tile[:] = random.integers(low, high, tile.shape)
    return tiles


def compare_graph(
    path: Path,
    expected: Vectors,
    input_px: int,
    original: str,
    advice: str,
    largest_error: float = LARGEST_ERROR,
) -> Vectors:
    """Refuse a graph unless it gives the check tiles' `expected` vectors at each batch size.

    Return each tile's cosine. `original` and `advice` go into the error.
    """
    from pathembed.export.repository.sessions import open_session, run_session

    session, tiles = open_session(path), check_tiles(input_px)
    lengths = np.linalg.norm(expected, axis=1)
    for count in _CHECKED_BATCHES:
        try:
            actual = run_session(session, tiles[:count])
        except ModelError as error:
            raise ParityError(
                Message("Not published: the graph fails where {} works. {}", original, error)
            ) from error
        errors = np.full(count, np.inf)
        if actual.shape == expected[:count].shape:
            errors = np.linalg.norm(actual - expected[:count], axis=1) / (lengths[:count] + 1e-6)
        if not errors.max() <= largest_error:
            raise ParityError(
                f"Not published: on a batch of {count}, the exported graph differs from "
                f"{original} by {errors.max():.2%}. {advice}"
            )
    return np.where(lengths > 0, row_cosines(actual, expected), np.float32(1))


def cosine_summary(cosines: Vectors) -> dict[str, Any]:
    """A description's fields of agreement, rounded so that every machine writes the same config."""
    return {
        "mean_cosine": round(float(cosines.mean()), 5),
        "min_cosine": round(float(cosines.min()), 5),
    }


def encode_check_tiles(onnx_path: Path, input_px: int) -> Vectors:
    """The vectors that a config carries, for clients to compare a server's with."""
    from pathembed.export.repository.sessions import open_session, run_session

    return run_session(open_session(onnx_path), tissue_like_tiles(CHECK_TILES, input_px))
