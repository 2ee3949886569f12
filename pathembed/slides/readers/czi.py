"""Zeiss CZI, through Zeiss's own libCZI. It decodes JPEG XR, and puts every region in its place."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from defusedxml import ElementTree
from pylibCZIrw import czi

from pathembed.slides.colour import bits_in_use
from pathembed.slides.failures import not_colour_error
from pathembed.slides.geometry import Box
from pathembed.slides.readers.base import BACKGROUND, CACHE_BYTES, Level, Reader, SlideHeader
from pathembed.slides.readers.scenes import sharpest
from pathembed.support.arrays import Pixels

_BITS = {"Bgr24": 8, "Bgr48": 16}
_SAMPLED_PX = 1024


def open_czi(path: Path) -> Reader:
    with ExitStack() as stack:
        file = czi.CziReader(
            str(path), cache_options=czi.CacheOptions(max_memory_usage=CACHE_BYTES)
        )
        stack.callback(file.close)
        if file.pixel_types[0] not in _BITS:
            raise not_colour_error(path, len(file.pixel_types))
        downs, planes = _downsamples_and_planes(file)
        header = _header(file, downs)
        chosen = sharpest([_CziPlane(file, header, z) for z in planes])
        stack.pop_all()
        return chosen


def _downsamples_and_planes(file: Any) -> tuple[set[int], list[int]]:
    downs, planes = {1}, set()

    def note_level(_: int, block: Any) -> bool:
        downs.add(round(block.logicalRect.w / block.physicalSize.w))
        planes.add(block.coordinate.to_dict().get("Z", 0))
        return True

    file.enumerate_subblocks(note_level)
    return downs, sorted(planes)


def _header(file: Any, downs: set[int]) -> SlideHeader:
    # With the pyramid's margin, as OpenSlide has it, so that stored positions hold.
    _, _, width, height = file.total_bounding_rectangle
    # Slivers at a region's edge are rounded so much that they seem to be of other levels.
    step = min(downs - {1}, default=2)
    downs &= {step**number for number in range(16)}
    levels = (Level(-(-width // down), -(-height // down), down, down) for down in sorted(downs))
    described = ElementTree.fromstring(file.raw_metadata)
    x, y = (
        1e6 * float(described.findtext(f".//Scaling/Items/Distance[@Id='{axis}']/Value") or 0)
        for axis in "XY"
    )
    return SlideHeader("libczi", tuple(levels), (x, y) if x and y else None)


class _CziPlane:
    def __init__(self, file: Any, header: SlideHeader, z: int) -> None:
        self._file, self.header, self._plane = file, header, {"Z": z}
        self._left, self._top, width, height = file.total_bounding_rectangle
        self._bits = _BITS[file.pixel_types[0]]
        if self._bits > 8:
            zoom = min(1, _SAMPLED_PX / max(width, height))
            self._bits = bits_in_use(int(file.read(plane=self._plane, zoom=zoom).max()))

    def read(self, level: int, box: Box) -> Pixels:
        down = int(self.header.levels[level].down_x)
        corner = self._left + box.x * down, self._top + box.y * down
        region = *corner, box.width * down, box.height * down
        samples = self._file.read(region, self._plane, zoom=1 / down, background_pixel=(1, 1, 1))
        samples = samples[: box.height, : box.width, ::-1]
        # libCZI rounds the size down, so a row or a column may be missing.
        padding = (0, box.height - samples.shape[0]), (0, box.width - samples.shape[1]), (0, 0)
        scaled = np.minimum(samples >> (self._bits - 8), BACKGROUND).astype(np.uint8)
        return np.pad(scaled, padding, "edge")

    def icc_profile(self) -> bytes | None:
        return None

    def close(self) -> None:
        self._file.close()
