"""Reading any level-0 window at any size from a reader's levels, in bounded memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pathembed.remote.staging import Wanted, joined
from pathembed.slides.geometry import Box
from pathembed.slides.readers.base import BACKGROUND, PartReader, Reader
from pathembed.slides.resampling import Window, best_level, resample
from pathembed.support.arrays import Pixels

_BLOCK_PIXELS = 2**22
_BLOCK_SIDE_PX = 2**14
_DENSE_BLOCK = 0.7


class _Block(NamedTuple):
    """A box of one level, which is read at once, and the windows that are cut from it."""

    level: int
    box: Box
    jobs: Sequence[tuple[Window, Pixels]]


class Pyramid:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._remote = reader if isinstance(reader, PartReader) and reader.staged else None
        self._levels, self._best_read = reader.header.levels, reader.header.best_read

    def read(self, window: Window, width: int, height: int) -> Pixels:
        self.read_windows([window], [out := np.empty((height, width, 3), np.uint8)])
        return out

    def read_windows(self, windows: Sequence[Window], outs: Sequence[Pixels]) -> None:
        """Fill each array with its level-0 window. Neighbours in the list share their reading."""
        self._fill(list(self._blocks(windows, outs)))

    def wanted(self, windows: Sequence[Window], side_px: int) -> Wanted:
        """What must be fetched of a remote slide to read these windows to squares of that side."""
        outs = [np.empty((side_px, side_px, 3), np.uint8)] * len(windows)
        return self._wanted_by(list(self._blocks(windows, outs)))

    def _wanted_by(self, blocks: Sequence[_Block]) -> Wanted:
        if self._remote is None:
            return {}
        found = []
        for level in {block.level for block in blocks}:
            frame = Box(0, 0, self._levels[level].width, self._levels[level].height)
            boxes = (frame.overlap(block.box) for block in blocks if block.level == level)
            found.append(self._remote.wanted(level, list(filter(None, boxes))))
        return joined(found)

    def _fill(self, blocks: Sequence[_Block]) -> None:
        if self._remote and self._remote.staged:
            self._remote.staged.fetch(self._wanted_by(blocks))
        for level, box, jobs in blocks:
            pixels = self._read_padded(level, box)
            for window, out in jobs:
                out[:] = resample(pixels, box, window, out.shape[1], out.shape[0])

    def _blocks(self, windows: Sequence[Window], outs: Sequence[Pixels]) -> Iterator[_Block]:
        by_level: dict[int, list[tuple[Window, Pixels]]] = {}
        for window, out in zip(windows, outs, strict=True):
            level = best_level(self._levels, window, out.shape[1], out.shape[0])
            by_level.setdefault(level, []).append((window.on(self._levels[level]), out))
        for level, jobs in by_level.items():
            pieces = [piece for job in jobs for piece in self._pieces(level, *job)]
            if self._best_read != "tiles" and pieces:
                yield from self._together(level, pieces)
            else:
                for piece in pieces:
                    yield from self._together(level, [piece])

    def _pieces(self, level: int, window: Window, out: Pixels) -> Iterator[tuple[Window, Pixels]]:
        """Halve a window until each piece fits in bounded memory."""
        x, y, width, height = window.x, window.y, window.width, window.height
        extent = self._levels[level]
        rows, columns = out.shape[:2]
        too_large = width * height > _BLOCK_PIXELS
        by_rows = height >= width or columns == 1 or (too_large and self._best_read == "rows")
        if x >= extent.width or y >= extent.height or x + width <= 0 or y + height <= 0:
            out[:] = BACKGROUND
        elif not too_large and max(width, height) <= _BLOCK_SIDE_PX:
            yield window, out
        elif rows > 1 and by_rows:
            half = rows // 2
            top = height * half / rows
            yield from self._pieces(level, Window(x, y, width, top), out[:half])
            yield from self._pieces(level, Window(x, y + top, width, height - top), out[half:])
        elif columns > 1:
            half = columns // 2
            left = width * half / columns
            yield from self._pieces(level, Window(x, y, left, height), out[:, :half])
            yield from self._pieces(level, Window(x + left, y, width - left, height), out[:, half:])
        else:  # One output pixel covers too much, so it is the mean of four.
            quarters = np.empty((2, 2, 3), np.uint8)
            for piece in self._pieces(level, window, quarters):
                self._fill(list(self._together(level, [piece])))
            out[:] = quarters.mean(axis=(0, 1)).round()

    def _together(self, level: int, jobs: Sequence[tuple[Window, Pixels]]) -> Iterator[_Block]:
        """One block around the windows, or several if it would be large or sparse."""
        boxes = [window.support(self._levels[level]) for window, _ in jobs]
        x, y = min(box.x for box in boxes), min(box.y for box in boxes)
        block = Box(x, y, max(b.right for b in boxes) - x, max(b.bottom for b in boxes) - y)
        needed = sum(box.width * box.height for box in boxes)
        if len(jobs) > 1 and (
            block.width * block.height > min(_BLOCK_PIXELS, needed / _DENSE_BLOCK)
            or max(block.width, block.height) > _BLOCK_SIDE_PX
        ):
            yield from self._together(level, jobs[: len(jobs) // 2])
            yield from self._together(level, jobs[len(jobs) // 2 :])
        else:
            yield _Block(level, block, jobs)

    def _read_padded(self, level: int, box: Box) -> Pixels:
        extent = self._levels[level]
        inside = box.overlap(Box(0, 0, extent.width, extent.height))
        if inside == box:
            return self._reader.read(level, box)
        pixels = np.full((box.height, box.width, 3), BACKGROUND, np.uint8)
        if inside:
            pixels[inside.within(box)] = self._reader.read(level, inside)
        return pixels
