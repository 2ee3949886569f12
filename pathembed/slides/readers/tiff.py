"""TIFF, SVS and OME-TIFF: which pages are the pyramid, what scale it claims, and its reader."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import RESUNIT, TiffFile, TiffPage, TiffPageSeries

from pathembed.remote.staging import Staged, StagedFiles, Wanted
from pathembed.slides.colour import bits_in_use
from pathembed.slides.formats import Scene, read_scenes, require_files
from pathembed.slides.geometry import Box
from pathembed.slides.readers.base import Level, Reader, SlideHeader, assembled, segments_to_cache
from pathembed.slides.readers.scenes import Image, regions_among, sharpest, side_by_side
from pathembed.slides.readers.tiff_level import TiffLevel, is_raw
from pathembed.support.arrays import Pixels

_APERIO_MPP = re.compile(rb"\|\s*MPP\s*=\s*(\d*[.,]?\d+(?:[eE][-+]?\d+)?)")
_SIDE_PICTURE = re.compile(r"^(label|macro)\b", re.IGNORECASE | re.MULTILINE)
_UM_PER_UNIT = {"INCH": 25400, "CENTIMETER": 1e4, "MILLIMETER": 1e3, "MICROMETER": 1}


@dataclass(frozen=True)
class Layout:
    """One focal plane of one region.

    `levels` holds each level's pages, largest first: one page, or one for each channel.
    """

    levels: list[list[TiffPage]]
    mpp_xy: tuple[float, float] | None
    stated_bits: int | None = None


def open_tiff(
    path: Path, tiff: TiffFile, bounds: Box | None = None, staged: StagedFiles | None = None
) -> Reader:
    """All of the file's regions, each in its sharpest plane."""
    regions = _ome_layouts(path, tiff) if tiff.is_ome else [_plain_layouts(tiff)]
    if staged and any(
        is_raw(pages) for each in regions for plane in each for pages in plane.levels
    ):
        staged.complete()  # Such a level is mapped into memory, past the fetching.
    reader = partial(TiffReader, path, tiff, bounds=bounds, regions=len(regions), staged=staged)
    return side_by_side([sharpest(list(map(reader, planes))) for planes in regions])


class TiffReader:
    """Offers each JPEG level also at 1/2, 1/4 and 1/8, which the decoder gives for less work."""

    def __init__(
        self,
        path: Path,
        tiff: TiffFile,
        layout: Layout,
        bounds: Box | None = None,
        regions: int = 1,
        staged: Staged | None = None,
    ) -> None:
        self._tiff, self.staged = tiff, staged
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
        largest = max(level.segment_width * level.segment_height for level in stored)
        self._segment = lru_cache(segments_to_cache(largest, regions))(TiffLevel.segment)

    def read(self, level: int, box: Box) -> Pixels:
        stored, factor = self._sources[level]
        if stored.is_raw:
            return stored.read_raw(box)
        width, height = stored.segment_width // factor, stored.segment_height // factor
        return assembled(box, width, height, lambda *at: self._segment(stored, *at, factor))

    def wanted(self, level: int, boxes: Sequence[Box]) -> Wanted:
        stored, factor = self._sources[level]
        return {0: stored.spans_under(boxes, factor)}

    def icc_profile(self) -> bytes | None:
        return self._base_page.iccprofile

    def close(self) -> None:
        self._segment.cache_clear()
        self._tiff.close()


def _reduced_level(base: TiffLevel, stored: TiffLevel, factor: int) -> Level:
    level = Level.under(base.width, base.height, stored.width, stored.height)
    width, height = -(-level.width // factor), -(-level.height // factor)
    return Level(width, height, level.down_x * factor, level.down_y * factor, stored is base)


def _plain_layouts(tiff: TiffFile) -> list[Layout]:
    imagej = tiff.imagej_metadata or {}
    is_split = imagej.get("channels", 1) > 1 and tiff.pages.first.samplesperpixel == 1
    if is_split or imagej.get("slices", 1) > 1:
        series = tiff.series[0]
        planes = [[_channel_pages(series, series.pages, z)] for z in _focal_planes(series)]
    else:
        base = tiff.pages.first
        if not base.is_tiled:  # Some scanners put a small preview first.
            base = max((page.aspage() for page in tiff.pages[:4]), key=attrgetter("imagewidth"))
        others = [page.aspage() for page in (*(base.pages or ()), *tiff.pages[1:])]
        reduced = [page for page in others if page.is_reduced or tiff.is_svs]
        planes = [[[base], *([page] for page in reduced if _is_level_of(base, page))]]
    base = planes[0][0][0]
    peak = int(np.max(base.tags.valueof("MaxSampleValue", 0)))
    return [
        Layout(levels, _claimed_mpp(tiff, base), peak.bit_length() or None) for levels in planes
    ]


def _ome_layouts(path: Path, tiff: TiffFile) -> list[list[Layout]]:
    """For each region, its focal planes."""
    scenes = read_scenes(path, tiff.ome_metadata or "")
    # One header may describe the slides of several files.
    own = [at for at, scene in enumerate(scenes) if path in scene.files] or range(len(scenes))
    for at in own:
        require_files(scenes[at].files, path)
    if len(tiff.series) != len(scenes):
        own = range(min(len(tiff.series), len(scenes)))
    images = []
    for at in own:
        frame, mpp_xy = tiff.series[at].keyframe, scenes[at].mpp_xy
        mpp = mpp_xy[0] if mpp_xy else None
        series = tiff.series[at]
        channels = dict(zip(series.axes, series.shape, strict=True)).get("C", 1)
        storage = channels * frame.samplesperpixel, frame.dtype, frame.is_tiled
        images.append(Image(scenes[at].name, frame.imagewidth, frame.imagelength, mpp, storage))
    return [
        [_ome_layout(tiff, scenes[at], tiff.series[at], z) for z in _focal_planes(tiff.series[at])]
        for at in (own[place] for place in regions_among(images))
    ]


def _ome_layout(tiff: TiffFile, scene: Scene, series: TiffPageSeries, z: int) -> Layout:
    levels = [_channel_pages(series, level.pages, z) for level in series.levels]
    if levels[0][0].samplesperpixel >= 3:
        levels = [pages[:1] for pages in levels]
    elif scene.rgb and max(scene.rgb) < len(levels[0]):
        levels = [[pages[channel] for channel in scene.rgb] for pages in levels]
    levels[1:] = [pages for pages in levels[1:] if not _may_be_padded(levels[0][0], pages[0])]
    return Layout(levels, scene.mpp_xy or _claimed_mpp(tiff, levels[0][0]), scene.bits)


def _focal_planes(series: TiffPageSeries) -> range:
    return range(dict(zip(series.axes, series.shape, strict=True)).get("Z", 1))


def _channel_pages(series: TiffPageSeries, pages: Sequence[Any], z: int) -> list[TiffPage]:
    """The page of each channel, in one focal plane of the first time point."""
    sizes = dict(zip(series.axes, series.shape, strict=True))
    channel_step, plane_step = (
        math.prod(sizes[axis] for axis in series.axes.partition(name)[2] if axis not in "YXS")
        for name in "CZ"
    )
    found = []
    for channel in range(sizes.get("C", 1)):
        if (page := pages[z * plane_step + channel * channel_step]) is None:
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
        and not _may_be_padded(base, page)
    )


def _may_be_padded(base: TiffPage, page: TiffPage) -> bool:
    """Whether a level is of whole tiles, and of a size that no whole downsample explains."""
    if not page.is_tiled or page.imagewidth % page.tilewidth or page.imagelength % page.tilelength:
        return False
    level = Level.under(base.imagewidth, base.imagelength, page.imagewidth, page.imagelength)
    return not level.is_whole_reduction
