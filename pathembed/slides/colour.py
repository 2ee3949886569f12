"""Stored samples as 8-bit RGB: their colour space and depth, whatever the tags say, and alpha."""

from collections.abc import Sequence

import cv2
import numpy as np

from pathembed.support.arrays import Pixels

_TO_RGB = np.array([[1, 0, 1.402, -179.456], [1, -0.344, -0.714, 135.459], [1, 1.772, 0, -226.816]])
# Compression takes a true colour no further than this outside the RGB cube.
_OVERSHOOT = 16
DIMMEST_GLASS = 170
_NEUTRAL_WITHIN = 8
_DEPTHS = (8, 10, 12, 14, 16)


def holds_ycbcr(pieces: Sequence[Pixels]) -> bool | None:
    """Whether the stored samples in some pieces of a slide are YCbCr, or None if unsure.

    RGB glass and eosin, if converted as YCbCr, give colours outside the RGB cube. True YCbCr does
    not. Its glass is at 128 in the second and third samples, and its detail is in the first.
    """
    pieces = [piece[::2, ::2].astype(np.float32) for piece in pieces if piece.shape[1] > 2]
    if not pieces:
        return None
    samples = np.concatenate([piece.reshape(-1, 3) for piece in pieces])
    colours = samples @ _TO_RGB[:, :3].T + _TO_RGB[:, 3]
    impossible = (np.abs(colours - 127.5) > 127.5 + _OVERSHOOT).any(axis=1)
    # Converters fill what was not scanned with black or white, in whatever space.
    fill = (samples.max(axis=1) < 4) | (samples.min(axis=1) > 251)
    share = impossible[~fill].mean() if not fill.all() else 1
    if share > 0.02:
        return False if share > 0.1 else None
    neutral = (np.abs(samples[:, 1:] - 128) <= _NEUTRAL_WITHIN).all(axis=1)
    glass = (neutral & (samples[:, 0] >= DIMMEST_GLASS))[~fill].mean()
    if glass < 0.05 and (samples.min(axis=1) >= DIMMEST_GLASS).mean() > 0.02:
        return None
    detail = np.sum([np.abs(np.diff(piece, axis=1)).sum(axis=(0, 1)) for piece in pieces], axis=0)
    return True if glass >= 0.05 or np.max(detail[1:]) < 0.5 * detail[0] else None


def ycbcr_to_rgb(samples: Pixels) -> Pixels:
    return np.asarray(cv2.transform(np.ascontiguousarray(samples), _TO_RGB), np.uint8)


def false_glass(overview: Pixels) -> tuple[int, ...] | None:
    """The glass's colour, if it is that of YCbCr shown as RGB, or of RGB converted as YCbCr."""
    sample = overview[::4, ::4].reshape(-1, 3).astype(np.int16)
    red, green, blue = sample.T
    floor = sample.min(axis=1)
    if ((floor >= DIMMEST_GLASS) & (floor < 254) & (np.ptp(sample, axis=1) < 20)).mean() > 0.02:
        return None
    salmon = (red >= 190) & (abs(green - 128) <= 5) & (abs(blue - 128) <= 5)
    magenta = (red >= 252) & (blue >= 252) & (abs(green - 122) <= 10)
    for suspect in (salmon, magenta):
        if suspect.mean() > 0.05:
            return tuple(map(int, np.median(sample[suspect], axis=0)))
    return None


def bits_in_use(peak: int, stated: int | None = None) -> int:
    """The true depth of samples in a wider type. Glass is always near the top of the range."""
    if stated and 8 <= stated <= 16 and 0 <= stated - peak.bit_length() <= 1:
        return stated
    return next((bits for bits in _DEPTHS if peak.bit_length() <= bits), _DEPTHS[-1])


def over_white(rgba: Pixels) -> Pixels:
    """Flatten straight (not premultiplied) alpha."""
    rgb: Pixels = np.asarray(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB))
    if cv2.extractChannel(rgba, 3).min() == 255:
        return rgb
    alpha = cv2.cvtColor(rgba[..., 3], cv2.COLOR_GRAY2RGB)
    return ~np.asarray(cv2.multiply(~rgb, alpha, scale=1 / 255), dtype=np.uint8)
