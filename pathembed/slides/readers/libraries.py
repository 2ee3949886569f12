"""Readers that wrap a library: OpenSlide, wsidicom and libisyntax."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import openslide

from pathembed.errors import SlideError
from pathembed.slides.colour import over_white
from pathembed.slides.geometry import Box
from pathembed.slides.readers.base import Level, SlideHeader
from pathembed.support.arrays import Pixels


class OpenSlideReader:
    """Vendors' formats, and any other file that OpenSlide opens."""

    def __init__(self, path: Path) -> None:
        self._slide = slide = openslide.OpenSlide(path)
        levels = []
        for size, down in zip(slide.level_dimensions, slide.level_downsamples, strict=True):
            level = Level.under(*slide.dimensions, *size)
            whole = level.down_x == level.down_y == round(down)
            levels.append(level if whole else replace(level, down_x=down, down_y=down))
        properties = dict(slide.properties)
        corner = _property_pair(properties, "openslide.bounds-x", "openslide.bounds-y")
        extent = _property_pair(properties, "openslide.bounds-width", "openslide.bounds-height")
        self.header = SlideHeader(
            "openslide",
            tuple(levels),
            mpp_xy=_property_pair(properties, "openslide.mpp-x", "openslide.mpp-y"),
            bounds=Box(*map(int, corner + extent)) if corner and extent else None,
            centre_offset_nm=_property_pair(
                properties, "hamamatsu.XOffsetFromSlideCentre", "hamamatsu.YOffsetFromSlideCentre"
            ),
        )

    def read(self, level: int, box: Box) -> Pixels:
        # OpenSlide divides by its own downsample, so that is the one to multiply by.
        down = self._slide.level_downsamples[level]
        corner = round(box.x * down), round(box.y * down)
        region = self._slide.read_region(corner, level, (box.width, box.height))
        return over_white(np.asarray(region))

    def icc_profile(self) -> bytes | None:
        profile = self._slide.color_profile
        return None if profile is None else profile.tobytes()

    def close(self) -> None:
        self._slide.close()


def _property_pair(
    properties: Mapping[str, str], first: str, second: str
) -> tuple[float, float] | None:
    if first in properties and second in properties:
        return float(properties[first]), float(properties[second])
    return None


class DicomReader:
    """The files of a DICOM series that OpenSlide rejects."""

    def __init__(self, files: Sequence[Path]) -> None:
        from wsidicom import WsiDicom

        self._slide = slide = WsiDicom.open(list(files))
        stored = list(slide.pyramid.levels)
        self._numbers = [level.level for level in stored]
        width, height = slide.size.width, slide.size.height
        levels = (Level.under(width, height, each.size.width, each.size.height) for each in stored)
        self.header = SlideHeader("wsidicom", tuple(levels), (slide.mpp.width, slide.mpp.height))

    def read(self, level: int, box: Box) -> Pixels:
        size = box.width, box.height
        region = self._slide.read_region((box.x, box.y), self._numbers[level], size)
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
