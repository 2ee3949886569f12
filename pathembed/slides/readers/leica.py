"""Leica SCN. OpenSlide reads it, unless its regions differ in their levels or have focal planes."""

from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from xml.etree.ElementTree import Element

import openslide
from defusedxml import ElementTree
from tifffile import TiffFile

from pathembed.slides.geometry import Box
from pathembed.slides.readers.base import Reader
from pathembed.slides.readers.libraries import OpenSlideReader
from pathembed.slides.readers.scenes import Mosaic, sharpest
from pathembed.slides.readers.tiff import Layout, TiffReader

_SIZES, _OFFSETS = ("sizeX", "sizeY"), ("offsetX", "offsetY")


def open_leica(path: Path) -> Reader:
    with ExitStack() as stack:
        tiff = stack.enter_context(TiffFile(path))
        glass = ElementTree.fromstring(tiff.pages.first.description).find("{*}collection")
        glass_nm = _numbers(glass, *_SIZES)
        # The overview is the image that shows the whole glass.
        images = [
            image
            for image in glass.findall("{*}image")
            if image.findtext(".//{*}illuminationSource") == "brightfield"
            and _numbers(image.find("{*}view"), *_SIZES) != glass_nm
        ]
        stacks = [_planes(path, tiff, image) for image in images]
        if not stacks:
            return OpenSlideReader(path)
        if all(len(planes) == 1 for planes in stacks):
            with suppress(openslide.OpenSlideError):
                return OpenSlideReader(path)
        views = [_numbers(image.find("{*}view"), *_OFFSETS, *_SIZES) for image in images]
        regions = list(map(sharpest, stacks))
        nm_per_px = views[0][2] / regions[0].header.levels[0].width
        boxes = [Box.of([nm / nm_per_px for nm in view]) for view in views]
        mosaic = Mosaic(regions, boxes, Box.of([0, 0, *(nm / nm_per_px for nm in glass_nm)]))
        stack.pop_all()
        return mosaic


def _numbers(element: Element | None, *names: str) -> list[int]:
    if element is None:
        raise ValueError("its description is incomplete")
    return [int(element.get(name, 0)) for name in names]


def _planes(path: Path, tiff: TiffFile, image: Element) -> list[Reader]:
    pages = defaultdict(list)
    for level in image.findall("{*}pixels/{*}dimension"):
        z, number = _numbers(level, "z", "ifd")
        pages[z].append(tiff.pages[number].aspage())
    planes: list[Reader] = []
    for _, levels in sorted(pages.items()):
        levels.sort(key=lambda page: -page.imagewidth)
        mpp = _numbers(image.find("{*}view"), "sizeX")[0] / levels[0].imagewidth / 1000
        planes.append(TiffReader(path, tiff, Layout([[page] for page in levels], (mpp, mpp))))
    return planes
