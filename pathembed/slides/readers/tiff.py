"""TIFF, SVS and OME-TIFF: which pages are the pyramid, what scale it claims, and its reader."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import RESUNIT, TiffFile, TiffPage, TiffPageSeries

from pathembed.slides.colour import bits_in_use
from pathembed.slides.failures import PATCH_SIDE_PX
from pathembed.slides.formats import read_scenes, require_files
from pathembed.slides.geometry import Box
from pathembed.slides.readers.base import CACHE_BYTES, Level, SlideHeader, assembled
from pathembed.slides.readers.tiff_level import TiffLevel
from pathembed.support.arrays import Pixels

log = logging.getLogger(__name__)
_APERIO_MPP = re.compile(rb"\|\s*MPP\s*=\s*(\d*[.,]?\d+(?:[eE][-+]?\d+)?)")
_SIDE_PICTURE = re.compile(r"^(label|macro)\b", re.IGNORECASE | re.MULTILINE)
_UM_PER_UNIT = {"INCH": 25400, "CENTIMETER": 1e4, "MILLIMETER": 1e3, "MICROMETER": 1}


class TiffReader:
    """Offers each JPEG level also at 1/2, 1/4 and 1/8, which the decoder gives for less work."""

    def __init__(self, path: Path, tiff: TiffFile, bounds: Box | None = None) -> None:
        self._tiff = tiff
        layout = _read_layout(path, tiff)
        self._base_page = layout.levels[0][0]
        stored = [TiffLevel(path, pages) for pages in layout.levels]
        base = stored[0]
        if base.bits > 8:
            bits = bits_in_use(base.peak(), layout.stated_bits or base.bits % 16)
            for level in stored:
                level.bits = bits
        self._sources = [(level, factor) for level in stored for factor in level.reductions]
        # Where two sources have one downsample the first is used: put the cheaper one first.
        self._sources.sort(key=lambda source: source[1])
        self.header = SlideHeader(
            "jpeg-tiles" if base.is_jpeg else "tifffile",
            tuple(_reduced_level(base, *source) for source in self._sources),
            mpp_xy=layout.mpp_xy,
            bounds=bounds,
            best_read="tiles" if self._base_page.is_tiled else "rows",
        )
        # Neighbouring tiles share stored tiles; remembering the latest decodes each once.
        largest = max(3 * level.segment_width * level.segment_height for level in stored)
        self._segment = lru_cache(max(1, CACHE_BYTES // largest))(TiffLevel.segment)

    def read(self, level: int, box: Box) -> Pixels:
        stored, factor = self._sources[level]
        if stored.is_raw:
            return stored.read_raw(box)
        width, height = stored.segment_width // factor, stored.segment_height // factor
        return assembled(box, width, height, lambda *at: self._segment(stored, *at, factor))

    def icc_profile(self) -> bytes | None:
        return self._base_page.iccprofile

    def close(self) -> None:
        self._segment.cache_clear()
        self._tiff.close()


def _reduced_level(base: TiffLevel, stored: TiffLevel, factor: int) -> Level:
    level = Level.under(base.width, base.height, stored.width, stored.height)
    width, height = -(-level.width // factor), -(-level.height // factor)
    return Level(width, height, level.down_x * factor, level.down_y * factor, stored is base)


@dataclass(frozen=True)
class _Layout:
    """`levels` holds each level's pages, largest first: one page, or one for each channel."""

    levels: list[list[TiffPage]]
    mpp_xy: tuple[float, float] | None
    stated_bits: int | None


def _read_layout(path: Path, tiff: TiffFile) -> _Layout:
    if tiff.is_ome:
        return _ome_layout(path, tiff)
    imagej_channels = (tiff.imagej_metadata or {}).get("channels", 1)
    if imagej_channels > 1 and tiff.pages.first.samplesperpixel == 1:
        levels = [_channel_pages(tiff.series[0], tiff.series[0].pages)]
    else:
        base = tiff.pages.first
        if not base.is_tiled:  # Some scanners put a small preview first.
            base = max((page.aspage() for page in tiff.pages[:4]), key=attrgetter("imagewidth"))
        others = [page.aspage() for page in (*(base.pages or ()), *tiff.pages[1:])]
        reduced = [page for page in others if page.is_reduced or tiff.is_svs]
        levels = [[base], *([page] for page in reduced if _is_level_of(base, page))]
    base = levels[0][0]
    peak = int(np.max(base.tags.valueof("MaxSampleValue", 0)))
    return _Layout(levels, _claimed_mpp(tiff, base), peak.bit_length() or None)


def _ome_layout(path: Path, tiff: TiffFile) -> _Layout:
    scenes = read_scenes(path, tiff.ome_metadata or "")
    # One header may describe the slides of several files.
    own = [at for at, scene in enumerate(scenes) if path in scene.files] or range(len(scenes))
    for at in own:
        require_files(scenes[at].files, path)
    if len(tiff.series) != len(scenes):
        own = range(min(len(tiff.series), len(scenes)))
    frames = {at: tiff.series[at].keyframe for at in own}
    at = max(frames, key=lambda at: frames[at].imagewidth * frames[at].imagelength)
    if sum(max(frame.shape) > PATCH_SIDE_PX for frame in frames.values()) > 1:
        log.warning("%s holds several scenes; only the largest is read.", tiff.filename)
    scene, series = scenes[at], tiff.series[at]
    levels = [_channel_pages(series, level.pages) for level in series.levels]
    if levels[0][0].samplesperpixel >= 3:
        levels = [pages[:1] for pages in levels]
    elif scene.rgb and max(scene.rgb) < len(levels[0]):
        levels = [[pages[channel] for channel in scene.rgb] for pages in levels]
    return _Layout(levels, scene.mpp_xy or _claimed_mpp(tiff, levels[0][0]), scene.bits)


def _channel_pages(series: TiffPageSeries, pages: Sequence[Any]) -> list[TiffPage]:
    """The page of each channel, in the first focal plane and time point."""
    sizes = dict(zip(series.axes, series.shape, strict=True))
    step = math.prod(sizes[axis] for axis in series.axes.partition("C")[2] if axis not in "YXS")
    found = []
    for page in (pages[at] for at in range(0, sizes.get("C", 1) * step, step)):
        if page is None:
            raise ValueError("one of its planes is missing")
        # tifffile closes the other files of a set, once it has listed their pages.
        page.parent.filehandle.open()
        found.append(page.aspage())
    return found


def _claimed_mpp(tiff: TiffFile, page: TiffPage) -> tuple[float, float] | None:
    """µm/px along x and y, from the Aperio description or the resolution tags."""
    if tag := tiff.pages.first.tags.get("ImageDescription"):
        # Bytes, because scanners write names in whatever code page their computer has.
        tiff.filehandle.seek(tag.valueoffset)
        if match := _APERIO_MPP.search(tiff.filehandle.read(tag.count)):
            mpp = float(match[1].replace(b",", b"."))
            return mpp, mpp
    unit_um = _UM_PER_UNIT.get(RESUNIT(page.resolutionunit).name)
    if (tiff.imagej_metadata or {}).get("unit") in ("micron", "um", "\\u00B5m"):
        unit_um = 1
    if unit_um and "XResolution" in page.tags and all(page.resolution):
        return unit_um / page.resolution[0], unit_um / page.resolution[1]
    return None


def _is_level_of(base: TiffPage, page: TiffPage) -> bool:
    """Whether `page` is the same picture, smaller: not a label, a macro image or a padded level."""
    if not page.is_tiled or not 0 < page.imagewidth < base.imagewidth:
        return False
    down = max(base.imagewidth, base.imagelength) / max(page.imagewidth, page.imagelength)
    return (
        abs(base.imagewidth / down - page.imagewidth) < 2
        and abs(base.imagelength / down - page.imagelength) < 2
        and page.samplesperpixel == base.samplesperpixel
        and not _SIDE_PICTURE.search(page.description)
    )
