"""OME-Zarr, as a folder: versions 0.1 to 0.5, alone or in bioformats2raw's layout."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from pathembed.errors import SlideError
from pathembed.slides.colour import bits_in_use
from pathembed.slides.failures import IMAGE_PIXELS, not_colour_error
from pathembed.slides.geometry import Box
from pathembed.slides.readers.base import (
    BACKGROUND,
    Level,
    Reader,
    SlideHeader,
    assembled,
    segments_to_cache,
)
from pathembed.slides.readers.scenes import Image, regions_among, sharpest, side_by_side
from pathembed.support.arrays import Pixels

_UM_PER_UNIT = {"nanometer": 1e-3, "micrometer": 1, "millimeter": 1e3, "centimeter": 1e4}
_RGB = ("FF0000", "00FF00", "0000FF")
_SAMPLED_CHUNKS = 5


def open_zarr(path: Path) -> Reader:
    """All of the folder's regions, each in its sharpest plane."""
    groups = _images_in(path)
    regions = [groups[at] for at in regions_among(list(map(_described, groups)))]

    def planes(group: Any) -> list[Reader]:
        return [_ZarrPlane(path, group, z, len(regions)) for z in range(_sizes(group).get("z", 1))]

    return side_by_side([sharpest(planes(group)) for group in regions])


class _ZarrPlane:
    """One focal plane of an image's first time point."""

    def __init__(self, path: Path, group: Any, z: int, regions: int) -> None:
        self._z = z
        described = _attributes(group)
        pyramid, self._axes = _pyramid(group), list(_sizes(group))
        self._arrays = [group[dataset["path"]] for dataset in pyramid["datasets"]]
        base = self._arrays[0]
        channels = described.get("omero", {}).get("channels", ())
        colours = [channel.get("color", "").upper() for channel in channels]
        named = set(_RGB) <= set(colours)
        self._rgb = [*map(colours.index, _RGB)] if named else [0, 1, 2]
        self._check(path, named=named)
        sizes = [self._xy(array.shape) for array in self._arrays]
        steps = [_steps(dataset, self._axes)["x"] or 1 for dataset in pyramid["datasets"]]
        levels = tuple(
            Level.under(*sizes[0], *size, step / steps[0])
            for size, step in zip(sizes, steps, strict=True)
        )
        self.header = SlideHeader("zarr", levels, _mpp_xy(group), best_read="tiles")
        self._bits = 8 if base.dtype == np.uint8 else bits_in_use(self._peak())
        width, height = self._xy(base.chunks)
        self._chunk = lru_cache(segments_to_cache(width * height, regions))(self._read_chunk)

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

    def _samples(self, level: int, column: int, row: int) -> NDArray[Any]:
        array = self._arrays[level]
        width, height = self._xy(array.chunks)
        spans = {
            "y": slice(row * height, (row + 1) * height),
            "x": slice(column * width, (column + 1) * width),
            "c": slice(None),
        }
        # A coarser level may have fewer planes.
        depths = [
            dict(zip(self._axes, each.shape, strict=True)).get("z", 1) for each in self._arrays
        ]
        fixed = {"z": self._z * depths[level] // depths[0]}
        samples = array[tuple(spans.get(axis, fixed.get(axis, 0)) for axis in self._axes)]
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


def _pyramid(group: Any) -> Any:
    return _attributes(group)["multiscales"][0]


def _axes(group: Any) -> list[dict[str, Any]]:
    listed = _pyramid(group).get("axes", "tczyx")
    return [axis if isinstance(axis, dict) else {"name": axis} for axis in listed]


def _sizes(group: Any) -> dict[str, int]:
    """The length of level 0 along each axis, in their order."""
    shape = group[_pyramid(group)["datasets"][0]["path"]].shape
    return dict(zip((axis["name"].lower() for axis in _axes(group)), shape, strict=True))


def _steps(holder: Mapping[str, Any], axes: Sequence[str]) -> dict[str, float]:
    """The scale that is stated for each axis, or 0."""
    listed = holder.get("coordinateTransformations", ())
    scales = [step["scale"] for step in listed if step["type"] == "scale"] or [[0] * len(axes)]
    return dict(zip(axes, np.prod(scales, axis=0).tolist(), strict=True))


def _mpp_xy(group: Any) -> tuple[float, float] | None:
    pyramid, names = _pyramid(group), list(_sizes(group))
    own, shared = _steps(pyramid["datasets"][0], names), _steps(pyramid, names)
    units = {name: axis.get("unit", "") for name, axis in zip(names, _axes(group), strict=True)}
    x, y = (own[name] * (shared[name] or 1) * _UM_PER_UNIT.get(units[name], 0) for name in "xy")
    return (x, y) if x and y else None


def _described(group: Any) -> Image:
    sizes, mpp_xy = _sizes(group), _mpp_xy(group)
    name = str(_pyramid(group).get("name", ""))
    return Image(name, sizes["x"], sizes["y"], mpp_xy[0] if mpp_xy else None)


def _images_in(path: Path) -> list[Any]:
    try:
        root = zarr.open_group(path, mode="r")
    except (zarr.errors.GroupNotFoundError, zarr.errors.ContainsArrayError):
        groups = []
    else:
        groups = [root] if "multiscales" in _attributes(root) else list(root.group_values())
    if not (images := [group for group in groups if "multiscales" in _attributes(group)]):
        raise SlideError(
            f"{path} is not an OME-Zarr image: it describes no `multiscales`. "
            "Name the folder of one image, or convert it with bioformats2raw."
        )
    # The order of a folder's entries differs between disks, and decides where each region lies.
    return sorted(images, key=lambda group: (len(group.path), group.path))
