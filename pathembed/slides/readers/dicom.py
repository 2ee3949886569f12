"""DICOM, from files or from DICOMweb. wsidicom finds each tile's frame, and decodes it."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, lru_cache
from itertools import accumulate
from operator import attrgetter
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
from PIL import Image
from pydicom import Dataset
from pydicom.uid import UID, JPEGBaseline8Bit
from upath import UPath
from wsidicom.codec import Decoder
from wsidicom.errors import WsiDicomError, WsiDicomNotSupportedError
from wsidicom.file.io import WsiDicomReader
from wsidicom.file.io.wsidicom_io import WsiDicomReadIO
from wsidicom.geometry import Point
from wsidicom.instance import TileType, WsiDataset
from wsidicom.instance.tile_index.full_tile_index import FullTileIndex

from pathembed.remote.locations import Location
from pathembed.remote.staging import Staged, StagedFiles, StagedSeries, Wanted
from pathembed.slides.colour import holds_ycbcr, ycbcr_to_rgb
from pathembed.slides.failures import IMAGE_PIXELS
from pathembed.slides.formats import dicom_header
from pathembed.slides.geometry import Box
from pathembed.slides.images import as_rgb
from pathembed.slides.readers.base import (
    BACKGROUND,
    Level,
    Reader,
    SlideHeader,
    assembled,
    segments_to_cache,
    segments_under,
)
from pathembed.slides.readers.jpeg import decode_tile, decodes_as_stored
from pathembed.slides.readers.scenes import sharpest, side_by_side
from pathembed.support.arrays import Pixels, evenly

_ITEM, _ITEM_HEAD = b"\xfe\xff\x00\xe0", 8
_IMAGE_TYPE = "00080008"
_SAME_ORIGIN_MM = 0.2
_SAMPLED_FRAMES = 15


class _Instance(Protocol):
    """One file, or its like on a server. `number` is its place in the series."""

    number: int
    dataset: Any

    def frame(self, index: int) -> tuple[str, bytes]:
        """A frame's transfer syntax and its bytes."""

    def span(self, index: int) -> tuple[int, int]:
        """What to fetch for a frame."""


class _File:
    def __init__(self, number: int, file: IO[bytes], reader: Any) -> None:
        self.number, self.dataset, self._file, self._reader = number, reader.dataset, file, reader
        self._head = _ITEM_HEAD if reader.transfer_syntax.is_encapsulated else 0

    def span(self, index: int) -> tuple[int, int]:
        if len(self._reader.frame_index) > self.dataset.frame_count:
            raise NotImplementedError("its frames are stored in several fragments")
        position, length = self._reader.frame_index[index]
        return position - self._head, position + length

    def frame(self, index: int) -> tuple[str, bytes]:
        start, stop = self.span(index)
        self._file.seek(start)
        if len(stored := self._file.read(stop - start)) < stop - start:
            raise ValueError("the file is truncated")
        content = stored[self._head :]
        if self._head and not stored.startswith(_ITEM):
            raise ValueError("its table of frames does not match them")
        if self._head and int.from_bytes(stored[len(_ITEM) : self._head], "little") < len(content):
            raise NotImplementedError("its frames are stored in several fragments")
        return self._reader.transfer_syntax, content


class _Served:
    def __init__(self, number: int, series: StagedSeries) -> None:
        self.number, self._series = number, series
        header = Dataset.from_json(series.headers[number], lambda link: b"")
        if not WsiDataset.is_supported(header):
            raise NotImplementedError("it lacks attributes, or its pixels are not 8-bit")
        self.dataset = WsiDataset(header)

    def span(self, index: int) -> tuple[int, int]:
        return index, index + 1

    def frame(self, index: int) -> tuple[str, bytes]:
        return self._series.frame(self.number, index)


def open_series(series: StagedSeries) -> Reader:
    kinds = [header.get(_IMAGE_TYPE, {}).get("Value", ()) for header in series.headers]
    instances = [_Served(at, series) for at, kind in enumerate(kinds) if "VOLUME" in kind]
    return _reader_of(instances, series, ExitStack())


def open_files(files: Sequence[Path] | StagedFiles) -> Reader:
    """Raises `NotImplementedError` for a series that OpenSlide may know better."""
    staged = files if isinstance(files, StagedFiles) else None
    with ExitStack() as stack:
        instances = []
        paths: Sequence[Location] = files.parts if isinstance(files, StagedFiles) else files
        for number, path in enumerate(paths):
            file = staged.open(number) if staged else stack.enter_context(path.open("rb"))
            # wsidicom would open a local path again, and a staged file has holes.
            name = UPath(path if isinstance(path, Path) else "memory://staged")
            try:
                reader = WsiDicomReader(WsiDicomReadIO(file, name))
            except WsiDicomNotSupportedError as error:
                if "VOLUME" in dicom_header(path).get("ImageType", ()):
                    raise NotImplementedError("it lacks attributes, or is not 8-bit") from error
                continue
            if reader.image_type.name == "VOLUME":
                instances.append(_File(number, file, reader))
        try:
            return _reader_of(instances, staged, stack)
        except (WsiDicomError, KeyError, AttributeError) as error:
            raise NotImplementedError(f"its attributes are unusual: {error}") from error


def _reader_of(instances: Sequence[_Instance], staged: Staged | None, files: ExitStack) -> Reader:
    """All the regions, each in its sharpest plane. The reader takes over the open `files`."""
    parts = defaultdict(list)
    for instance in {each.dataset.uids.instance: each for each in instances}.values():
        parts[instance.dataset.uids.identifier].append(instance)
    if not parts:
        raise ValueError("it has a label or an overview, but no scan")
    # Files and servers list instances in different orders, and must give the same pixels.
    images = sorted((_Image(parts[uid]) for uid in sorted(parts)), key=attrgetter("fineness"))
    for image in images:
        image.check()
    # Levels of one scan may state different corners, so only full resolutions start a region.
    firsts, closing = images[:1], ExitStack()
    for image in images[1:]:
        is_as_fine = image.mpp_xy and np.allclose(image.mpp_xy, firsts[0].mpp_xy or 0, rtol=0.05)
        is_level = Level.under(*firsts[0].size, *image.size).is_whole_reduction
        if is_as_fine and not is_level and not any(map(image.starts_near, firsts)):
            firsts.append(image)
    regions = (
        [list(filter(first.starts_near, images)) for first in firsts] if firsts[1:] else [images]
    )
    reader = side_by_side(
        [
            sharpest([_Plane(stack, staged, closing) for stack in _planes_of(each)])
            for each in regions
        ]
    )
    closing.push(files.pop_all())
    return reader


def _planes_of(images: Sequence["_Image"]) -> list[list[tuple["_Image", float]]]:
    """For each focal plane of the full resolution, the images that have it. They may be several."""
    base = [image for image in images if image.fineness == images[0].fineness]
    heights = sorted({z for image in base for z in image.tiles.focal_planes})
    if len(heights) == 1:  # Levels may disagree about the height of their only plane.
        return [[(image, image.tiles.focal_planes[0]) for image in images]]
    return [[(image, z) for image in images if z in image.tiles.focal_planes] for z in heights]


class _ScatteredTiles:
    """The frames of a TILED_SPARSE image, with the methods of wsidicom's index.

    That one makes a plane of each height, but a scanner may give each frame a height of its own.
    Here, a tile's lowest frame is in the first plane, and its next one in the second.
    """

    optical_paths = ("first",)

    def __init__(self, datasets: Sequence[Any]) -> None:
        tile, found = datasets[0].tile_size, []
        for dataset in datasets:
            at, count = dataset.frame_positions, len(dataset.frame_positions.columns)
            heights = (
                np.full(count, dataset.read_z_offset()) if at.z_offsets is None else at.z_offsets
            )
            places = (at.columns - 1) // tile.width, (at.rows - 1) // tile.height
            paths, first = at.optical_path_identifiers, datasets[0].optical_path_identifiers[0]
            is_ours = (
                np.ones(count, bool) if paths is None or first not in paths else paths == first
            )
            frames = np.arange(count) + dataset.frame_offset
            found += np.column_stack([*places, heights, frames])[is_ours].tolist()
        self._stacks: dict[tuple[int, int], list[int]] = defaultdict(list)
        heights_by_rank = defaultdict(list)
        for column, row, height, frame in sorted(found):
            stack = self._stacks[int(column), int(row)]
            heights_by_rank[len(stack)].append(height)
            stack.append(int(frame))
        self.focal_planes = [round(float(np.median(each)), 3) for each in heights_by_rank.values()]

    def get_frame_index(self, tile: Any, z: float, path: str) -> int:
        stack = self._stacks.get((tile.x, tile.y), [-1])
        return stack[min(self.focal_planes.index(z), len(stack) - 1)]


class _Image:
    """One resolution, whose frames may be spread over several instances."""

    def __init__(self, instances: Sequence[_Instance]) -> None:
        self.instances = sorted(instances, key=attrgetter("dataset.frame_offset"))
        datasets = [instance.dataset for instance in self.instances]
        self.dataset = first = datasets[0]
        self._starts = [dataset.frame_offset for dataset in datasets]
        counts = [dataset.frame_count for dataset in datasets]
        is_full = first.tile_type == TileType.FULL
        may_lack_its_end = first.uids.concatenation and not is_full
        total = first.as_dataset().get("InConcatenationTotalNumber") if may_lack_its_end else 0
        if self._starts != [0, *accumulate(counts[:-1])] or len(counts) < (total or 0):
            raise ValueError("one of its files is missing")
        self.tiles = (FullTileIndex if is_full else _ScatteredTiles)(datasets)
        self.size: tuple[int, int] = first.image_size.to_tuple()
        self.tile_size: tuple[int, int] = first.tile_size.to_tuple()
        if first.tile_size.area > IMAGE_PIXELS:
            raise NotImplementedError(f"a frame has more than {IMAGE_PIXELS:,} pixels")
        spacing = first.pixel_spacing
        self.mpp_xy = (1000 * spacing.width, 1000 * spacing.height) if spacing else None
        # Levels that are padded to whole tiles can have one size.
        self.fineness = -self.size[0], self.mpp_xy or ()
        self._decoder = lru_cache(self._make_decoder)

    def starts_near(self, other: "_Image") -> bool:
        ours, theirs = self.dataset.image_coordinate_system, other.dataset.image_coordinate_system
        if ours is None or theirs is None:
            return True
        return math.dist(ours.origin.to_tuple(), theirs.origin.to_tuple()) < _SAME_ORIGIN_MM

    def check(self) -> None:
        """Raise now if its frames cannot be found, while another library can still be tried."""
        if isinstance(first := self.instances[0], _File):
            first.frame(0)

    def find(self, column: int, row: int, z: float) -> tuple[_Instance, int] | None:
        """The instance that holds a tile of the first optical path, and its frame in there."""
        frame = self.tiles.get_frame_index(Point(column, row), z, self.tiles.optical_paths[0])
        if frame < 0:
            return None
        at = bisect(self._starts, frame) - 1
        if frame - self._starts[at] >= self.instances[at].dataset.frame_count:
            raise ValueError("one of its files is missing")
        return self.instances[at], frame - self._starts[at]

    def tile(self, column: int, row: int, z: float) -> Pixels:
        """A tile that was never stored is background."""
        if (found := self.find(column, row, z)) is None:
            return np.full((*self.tile_size[::-1], 3), BACKGROUND, np.uint8)
        syntax, frame = found[0].frame(found[1])
        is_ycbcr = self.dataset.photometric_interpretation.startswith("YBR")
        if syntax == JPEGBaseline8Bit and self.dataset.samples_per_pixel == 3:
            # Some converters copy a scanner's RGB tiles, and call them YCbCr.
            return decode_tile(frame, self.tile_size, ycbcr=None if is_ycbcr else False)
        if is_ycbcr and not UID(syntax).is_compressed:
            raise NotImplementedError("its frames are YCbCr, and not compressed")
        pixels = as_rgb(Image.fromarray(self._decoder(syntax).decode(frame)))
        is_unconverted = is_ycbcr and decodes_as_stored(frame) and self._holds_ycbcr
        return ycbcr_to_rgb(pixels) if is_unconverted else pixels

    @cached_property
    def _holds_ycbcr(self) -> bool:
        """Judged from the samples, because converters call plain RGB in JPEG 2000 YBR_ICT too."""
        first = self.instances[0]
        frames = map(first.frame, evenly(first.dataset.frame_count, _SAMPLED_FRAMES).tolist())
        return holds_ycbcr([self._decoder(syntax).decode(it) for syntax, it in frames]) is not False

    def _make_decoder(self, syntax: str) -> Any:
        dataset = self.dataset
        storage = dataset.samples_per_pixel, dataset.bits, dataset.tile_size
        return Decoder.create(UID(syntax), *storage, dataset.photometric_interpretation)


class _Plane:
    """One focal plane: an image of each resolution, finest first, with the plane's height in it."""

    def __init__(
        self, stack: Sequence[tuple[_Image, float]], staged: Staged | None, files: ExitStack
    ) -> None:
        self.staged, self._files, base = staged, files, stack[0][0]
        self._sources, levels = [], list[Level]()
        for image, z in stack:
            stated = image.mpp_xy[1] / base.mpp_xy[1] if image.mpp_xy and base.mpp_xy else 1
            level = Level.under(*base.size, *image.size, stated)
            if level not in levels and (level.down_x > 1 or not levels):
                self._sources.append((image, z))
                levels.append(level)
        self.header = SlideHeader("wsidicom", tuple(levels), base.mpp_xy, best_read="tiles")
        largest = max(math.prod(image.tile_size) for image, _ in stack)
        self._tile = lru_cache(segments_to_cache(largest, 1))(_Image.tile)

    def read(self, level: int, box: Box) -> Pixels:
        image, z = self._sources[level]
        return assembled(box, *image.tile_size, lambda *at: self._tile(image, *at, z))

    def wanted(self, level: int, boxes: Sequence[Box]) -> Wanted:
        (image, z), spans = self._sources[level], defaultdict(list)
        for column, row in segments_under(boxes, *image.tile_size).tolist():
            if found := image.find(column, row, z):
                spans[found[0].number].append(found[0].span(found[1]))
        return {number: np.array(pairs).T for number, pairs in spans.items()}

    def icc_profile(self) -> bytes | None:
        paths = self._sources[0][0].dataset.as_dataset().get("OpticalPathSequence")
        if not paths or "ICCProfile" not in paths[0]:
            return None
        if not paths[0].ICCProfile and isinstance(self.staged, StagedSeries):
            number = self._sources[0][0].instances[0].number
            return self.staged.path.icc_profile(self.staged.headers[number])
        return paths[0].ICCProfile or None

    def close(self) -> None:
        self._tile.cache_clear()
        self._files.close()
