"""OME-Zarr, as a folder: versions 0.1 to 0.5, alone or in bioformats2raw's layout."""

import logging
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from pathembed.errors import SlideError
from pathembed.slides.colour import bits_in_use
from pathembed.slides.failures import IMAGE_PIXELS, PATCH_SIDE_PX, not_colour_error
from pathembed.slides.geometry import Box
from pathembed.slides.readers.base import BACKGROUND, CACHE_BYTES, Level, SlideHeader, assembled
from pathembed.support.arrays import Pixels

log = logging.getLogger(__name__)
_UM_PER_UNIT = {"nanometer": 1e-3, "micrometer": 1, "millimeter": 1e3, "centimeter": 1e4}
_RGB = ("FF0000", "00FF00", "0000FF")
_SAMPLED_CHUNKS = 5


class ZarrReader:
    """Reads the first focal plane and time point of the largest image."""

    def __init__(self, path: Path) -> None:
        group = _largest_image(path)
        described = _attributes(group)
        pyramid = described["multiscales"][0]
        listed = pyramid.get("axes", "tczyx")
        axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in listed]
        self._axes = [axis["name"].lower() for axis in axes]
        self._arrays = [group[dataset["path"]] for dataset in pyramid["datasets"]]
        base = self._arrays[0]
        channels = described.get("omero", {}).get("channels", ())
        colours = [channel.get("color", "").upper() for channel in channels]
        named = set(_RGB) <= set(colours)
        self._rgb = [*map(colours.index, _RGB)] if named else [0, 1, 2]
        self._check(path, named=named)
        sizes = [self._xy(array.shape) for array in self._arrays]
        levels = tuple(Level.under(*sizes[0], *size) for size in sizes)
        self.header = SlideHeader("zarr", levels, self._scale(pyramid, axes), best_read="tiles")
        self._bits = 8 if base.dtype == np.uint8 else bits_in_use(self._peak())
        width, height = self._xy(base.chunks)
        self._chunk = lru_cache(max(1, CACHE_BYTES // (3 * width * height)))(self._read_chunk)

    def read(self, level: int, box: Box) -> Pixels:
        width, height = self._xy(self._arrays[level].chunks)
        return assembled(box, width, height, lambda *at: self._chunk(level, *at))

    def icc_profile(self) -> bytes | None:
        return None

    def close(self) -> None:
        self._chunk.cache_clear()

    def _xy(self, values: Any) -> tuple[Any, Any]:
        return values[self._axes.index("x")], values[self._axes.index("y")]

    def _check(self, path: Path, *, named: bool) -> None:
        base = self._arrays[0]
        channels = base.shape[self._axes.index("c")] if "c" in self._axes else 1
        if channels != 3 and not (named and channels > 3):
            raise not_colour_error(path, channels)
        if base.dtype.kind != "u" or base.dtype.itemsize > 2:
            raise SlideError(f"{path} stores its pixels as {base.dtype}. Export it as 8-bit RGB.")
        if np.prod(base.chunks) > 3 * IMAGE_PIXELS:
            raise SlideError(
                f"{path} has chunks of over {IMAGE_PIXELS:,} pixels. Use smaller ones."
            )

    def _scale(self, pyramid: Mapping[str, Any], axes: list[Any]) -> tuple[float, float] | None:
        scale = np.array([_UM_PER_UNIT.get(axis.get("unit"), 0) for axis in axes], float)
        steps = [
            step["scale"]
            for holder in (pyramid["datasets"][0], pyramid)
            for step in holder.get("coordinateTransformations", ())
            if step["type"] == "scale"
        ]
        x, y = self._xy(scale * np.prod(steps, axis=0))
        return (float(x), float(y)) if steps and x and y else None

    def _samples(self, level: int, column: int, row: int) -> NDArray[Any]:
        array = self._arrays[level]
        width, height = self._xy(array.chunks)
        spans = {
            "y": slice(row * height, (row + 1) * height),
            "x": slice(column * width, (column + 1) * width),
            "c": slice(None),
        }
        samples = array[tuple(spans.get(axis, 0) for axis in self._axes)]
        order = [axis for axis in self._axes if axis in spans]
        return np.asarray(samples.transpose([*map(order.index, "yxc")])[..., self._rgb])

    def _read_chunk(self, level: int, column: int, row: int) -> Pixels:
        samples = self._samples(level, column, row)
        if not samples.any():  # A chunk that was never stored reads as zeros.
            return np.full(samples.shape, BACKGROUND, np.uint8)
        return np.asarray(np.minimum(samples >> (self._bits - 8), 255), np.uint8)

    def _peak(self) -> int:
        array = self._arrays[-1]
        last = (np.array(self._xy(array.shape)) - 1) // self._xy(array.chunks)
        spots = np.linspace(0, last, _SAMPLED_CHUNKS, dtype=int).tolist()
        return max(int(self._samples(-1, *spot).max()) for spot in spots)


def _attributes(group: Any) -> Any:
    return group.attrs.get("ome", group.attrs)


def _largest_image(path: Path) -> Any:
    try:
        root = zarr.open_group(path, mode="r")
    except (zarr.errors.GroupNotFoundError, zarr.errors.ContainsArrayError):
        groups = []
    else:
        groups = [root] if "multiscales" in _attributes(root) else list(root.group_values())
    sides = {
        at: max(group[_attributes(group)["multiscales"][0]["datasets"][0]["path"]].shape)
        for at, group in enumerate(groups)
        if "multiscales" in _attributes(group)
    }
    if not sides:
        raise SlideError(
            f"{path} is not an OME-Zarr image: it describes no `multiscales`. "
            "Name the folder of one image, or convert it with bioformats2raw."
        )
    if sum(side > PATCH_SIDE_PX for side in sides.values()) > 1:
        log.warning("%s holds several scenes; only the largest is read.", path)
    return groups[max(sides, key=sides.__getitem__)]
