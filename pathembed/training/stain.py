"""A slide's haematoxylin and eosin: their colours and strengths (Manoochehri et al., 2024)."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from pathembed.support.arrays import Floats, Pixels

NO_PIXELS = np.empty((0, 3), np.uint8)
_FAINTEST_DENSITY = 0.15
_FEWEST_PIXELS = 200
# H and E lie about 30° apart. Noise alone spreads a single stain over up to about 10°.
_SMALLEST_ANGLE = math.radians(12)


@dataclass(frozen=True)
class Stain:
    """Each stain's direction in RGB optical density, and its 99th percentile of concentration."""

    haematoxylin: tuple[float, ...]
    eosin: tuple[float, ...]
    h_max: float
    e_max: float
    fallback: str | None = None
    """Why the slide could not be fitted, if these are typical values instead of its own."""

    @property
    def matrix(self) -> Floats:
        """Unit columns for haematoxylin, eosin and the residual."""
        columns = np.column_stack(
            [self.haematoxylin, self.eosin, np.cross(self.haematoxylin, self.eosin)]
        )
        return np.asarray(columns / np.linalg.norm(columns, axis=0))

    def concentrations(self, pixels: Pixels) -> Floats:
        """Each pixel's amounts of haematoxylin, eosin and the residual."""
        return optical_density(pixels) @ np.linalg.inv(self.matrix).T


def optical_density(pixels: Pixels) -> Floats:
    return np.log10(255 / np.maximum(pixels, 1).astype(np.float64))


def stain_sample(tile: Pixels) -> Pixels:
    """Every tenth row and column as pixels [N, 3], or none if the tile has glass, ink or a fold."""
    cells = cv2.resize(tile, (4, 4), interpolation=cv2.INTER_AREA).astype(np.int16)
    red, green = cells[..., 0], cells[..., 1]
    is_ink = (np.ptp(cells, axis=2) < 10) | (green > red)
    if np.count_nonzero((green <= 225) & ~is_ink) < 13 or red.min() < 100:
        return NO_PIXELS
    return tile[::10, ::10].reshape(-1, 3).copy()


def fit_stain(pixels: Pixels) -> Stain:
    """Fit pixels [N, 3] of one slide. Blank or single-stain input gets typical values."""
    density = optical_density(pixels)
    if len(density) < _FEWEST_PIXELS:
        return _typical("too little clean tissue")
    plane = np.linalg.eigh(np.cov(density.T)).eigenvectors[:, [2, 1]]
    plane *= np.where(plane[0] * (1, -1) < 0, -1, 1)
    x, y = (density @ plane).T
    angles = np.arctan2(y, x)[np.hypot(x, y) >= _FAINTEST_DENSITY]
    if len(angles) < _FEWEST_PIXELS:
        return _typical("too little stain")
    extremes = np.percentile(angles, [1, 99])
    if not _SMALLEST_ANGLE < extremes[1] - extremes[0] < math.pi - _SMALLEST_ANGLE:
        return _typical("only one stain")
    vectors = plane @ [np.cos(extremes), np.sin(extremes)]
    maxima = []
    for amounts in np.linalg.pinv(vectors) @ density.T:
        present = np.sort(amounts[amounts >= _FAINTEST_DENSITY])
        if not len(present):
            return _typical("only one stain")
        maxima.append(float(present[int(0.99 * len(present))]))
    haematoxylin, eosin = map(tuple, vectors.T.tolist())
    return Stain(haematoxylin, eosin, maxima[0], maxima[1])


def _typical(reason: str) -> Stain:
    """The medians of the paper's 420 slides."""
    return Stain((0.597, 0.730, 0.333), (0.152, 0.746, 0.648), 1.167, 0.750, reason)
