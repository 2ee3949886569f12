"""Readers that wrap a library: OpenSlide, wsidicom and libisyntax."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import openslide

from pathembed.errors import SlideError
from pathembed.slides.colour import over_white
from pathembed.slides.formats import DicomLevels, dicom_levels
from pathembed.slides.geometry import Box
from pathembed.slides.readers.base import Level, Reader, SlideHeader
from pathembed.slides.readers.scenes import sharpest
from pathembed.support.arrays import Pixels


class OpenSlideReader:
    """Vendors' formats, and any other file that OpenSlide opens."""

    def __init__(self, path: Path, stated: DicomLevels | None = None) -> None:
        self._slide = slide = openslide.OpenSlide(path)
        sizes = slide.level_dimensions
        levels = _levels(sizes, stated.downsamples if stated else {})
        for at, down in enumerate(() if stated else slide.level_downsamples):
            if not levels[at].down_x == levels[at].down_y == round(down):
                levels[at] = replace(levels[at], down_x=down, down_y=down)
        self._numbers = list(levels)
        properties = dict(slide.properties)
        corner = _property_pair(properties, "openslide.bounds-x", "openslide.bounds-y")
        extent = _property_pair(properties, "openslide.bounds-width", "openslide.bounds-height")
        self.header = SlideHeader(
            "openslide",
            tuple(levels.values()),
            mpp_xy=_property_pair(properties, "openslide.mpp-x", "openslide.mpp-y"),
            bounds=Box(*map(int, corner + extent)) if corner and extent else None,
            centre_offset_nm=_property_pair(
                properties, "hamamatsu.XOffsetFromSlideCentre", "hamamatsu.YOffsetFromSlideCentre"
            ),
        )

    def read(self, level: int, box: Box) -> Pixels:
        # OpenSlide divides by its own downsample, so that is the one to multiply by.
        down = self._slide.level_downsamples[level := self._numbers[level]]
        corner = round(box.x * down), round(box.y * down)
        region = self._slide.read_region(corner, level, (box.width, box.height))
        return over_white(np.asarray(region))

    def icc_profile(self) -> bytes | None:
        profile = self._slide.color_profile
        return None if profile is None else profile.tobytes()

    def close(self) -> None:
        self._slide.close()


def _levels(
    sizes: Sequence[tuple[int, int]], downsamples: Mapping[tuple[int, int], float | None]
) -> dict[int, Level]:
    """The levels of these sizes by their number, but for those whose downsample is not known."""
    stated = {at: downsamples.get(size, 1) if at else 1 for at, size in enumerate(sizes)}
    return {at: Level.under(*sizes[0], *sizes[at], down) for at, down in stated.items() if down}


def _property_pair(
    properties: Mapping[str, str], first: str, second: str
) -> tuple[float, float] | None:
    if first in properties and second in properties:
        return float(properties[first]), float(properties[second])
    return None


def open_dicom(files: Sequence[Path]) -> Reader:
    """By OpenSlide, which is faster, unless it rejects the series or would see only one plane."""
    stated = dicom_levels(files)
    if stated.planes == 1:
        with suppress(openslide.OpenSlideError):
            return OpenSlideReader(files[0], stated)
    from wsidicom import WsiDicom

    with ExitStack() as stack:
        slide = stack.enter_context(WsiDicom.open(list(files)))
        planes = slide.pyramid.base_level.focal_planes
        chosen = sharpest([_DicomPlane(slide, stated, z) for z in planes])
        stack.pop_all()
        return chosen


class _DicomPlane:
    def __init__(self, slide: Any, stated: DicomLevels, z: float) -> None:
        self._slide, self._z = slide, z
        stored = [level for level in slide.pyramid.levels if z in level.focal_planes]
        levels = _levels([level.size.to_tuple() for level in stored], stated.downsamples)
        self._numbers = [stored[at].level for at in levels]
        mpp_xy = slide.mpp.width, slide.mpp.height
        self.header = SlideHeader("wsidicom", tuple(levels.values()), mpp_xy)

    def read(self, level: int, box: Box) -> Pixels:
        size = box.width, box.height
        region = self._slide.read_region((box.x, box.y), self._numbers[level], size, z=self._z)
        return np.asarray(region.convert("RGB"))

    def icc_profile(self) -> bytes | None:
        paths = self._slide.metadata.optical_paths
        return paths[0].icc_profile if paths else None

    def close(self) -> None:
        self._slide.close()


class ISyntaxReader:
    """Philips iSyntax."""

    def __init__(self, path: Path) -> None:
        try:
            from isyntax import ISyntax
        except ImportError as error:
            raise SlideError(
                f"{path} is in the Philips iSyntax format, which needs `pip install pyisyntax`. "
                "Or convert it to a pyramidal OME-TIFF."
            ) from error
        self._slide = slide = ISyntax.open(path)
        stored = zip(slide.level_dimensions, slide.level_downsamples, strict=True)
        levels = tuple(Level(width, height, down, down) for (width, height), down in stored)
        self.header = SlideHeader("isyntax", levels, (slide.mpp_x, slide.mpp_y))

    def read(self, level: int, box: Box) -> Pixels:
        return over_white(self._slide.read_region(box.x, box.y, box.width, box.height, level))

    def icc_profile(self) -> bytes | None:
        return bytes(self._slide.read_icc_profile() or b"") or None

    def close(self) -> None:
        self._slide.close()
