"""The reading stage: a pool of processes that plan slides and decode blocks of tiles.

Pixels are decoded only in these processes, so a crash or a hang costs only that file.
Tiles come back through shared memory, and are never pickled.
"""

import json
import logging
import math
import mmap
import os
import queue
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import ParamSpec, TypeVar

import numpy as np

from pathembed.embedding.fetching import Fetcher
from pathembed.embedding.jobs import Job, PatchJob, Planned, PlannedSlide, SlideJob, settings_of
from pathembed.errors import OUT_OF_MEMORY, Failure, Message, SlideError, is_out_of_memory
from pathembed.remote.address import Address
from pathembed.remote.locations import Location, for_each
from pathembed.remote.staging import Staged, StagedFiles, Wanted, WholeNeededError, joined
from pathembed.slides.focus import Focus, focus_as_read
from pathembed.slides.images import load_image
from pathembed.slides.planning import SlidePlan, plan_slide
from pathembed.slides.reading import read_tiles, split_blocks, wanted_for
from pathembed.slides.resampling import resize
from pathembed.slides.slide import Slide, open_place
from pathembed.slides.tiling import TilePlan
from pathembed.store.collection import Collection
from pathembed.store.measures import read_measures
from pathembed.store.records import StoredSlide
from pathembed.support.arrays import Pixels
from pathembed.support.files import explained
from pathembed.support.processes import WorkerLostError, WorkerPool

log = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")
PatchOutcome = tuple[int, int] | str
"""A patch's width and height, or why it cannot be read."""
_Image = Path | bytes | SlideError
"""A patch on the disk, one that was fetched, or why it could not be."""
_BLOCK_PIXELS = 64 * 224 * 224
# Blocks that the encoder may hold: several for each GPU of a large machine.
_SPARE_SLOTS = 64
_SLIDES_KEPT_OPEN = 2
# So many blocks are fetched together. Their rows of stored tiles then make long ranges.
STRETCH_BLOCKS = 8
_open_slides: dict[SlideJob, Slide] = {}


@dataclass(frozen=True)
class Slot:
    """Room for a block of tiles, in a file that the parent and the readers all have open."""

    descriptor: int
    offset: int
    tile_px: int

    def tiles(self, memory: mmap.mmap, count: int) -> Pixels:
        shape = (count, self.tile_px, self.tile_px, 3)
        return np.ndarray(shape, np.uint8, memory, self.offset)


def _anonymous_file() -> int:
    """Open unnamed memory, because /dev/shm may be small, and keeps its files after a kill."""
    if sys.platform == "linux":
        return os.memfd_create("pathembed-tiles")
    else:
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())


def prefetch(items: Iterable[T], count: int) -> Iterator[T]:
    """Yield the same items, but draw `count` in advance, so that their work has started."""
    waiting: deque[T] = deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > count:
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()


def _block_tiles(tile_px: int) -> int:
    return max(8, _BLOCK_PIXELS // tile_px**2)


def _fetched(path: Location) -> _Image:
    try:
        return path.read_bytes() if isinstance(path, Address) else path
    except SlideError as error:
        return error


class Readers:
    """The pool, for any thread to use. A crash or a hang is a `SlideError` of its file."""

    def __init__(self, count: int, tile_px: int, timeout_s: float) -> None:
        self.count, self._tile_px = count, tile_px
        self.block_tiles = _block_tiles(tile_px)
        self.fetcher = Fetcher()
        self._descriptor = _anonymous_file()
        slot_count, slot_bytes = count + _SPARE_SLOTS, self.block_tiles * tile_px * tile_px * 3
        # Pages take memory only once they are used, and the slot used last is used first.
        os.ftruncate(self._descriptor, slot_count * slot_bytes)
        self._memory = mmap.mmap(self._descriptor, 0)
        self._free: queue.LifoQueue[Slot] = queue.LifoQueue()
        for number in range(slot_count):
            self._free.put(Slot(self._descriptor, number * slot_bytes, tile_px))
        self._pool = WorkerPool(count, timeout_s, [self._descriptor])
        self._planners = ThreadPoolExecutor(count, "planner")

    @property
    def busy_s(self) -> float:
        """The time that an average reader has worked."""
        return sum(worker.busy_s for worker in self._pool.workers) / self.count

    def close(self) -> None:
        self._pool.close()
        self.fetcher.close()  # This ends a planner's wait for its download.
        self._planners.shutdown(cancel_futures=True)
        self.fetcher.close()  # A planner may have staged one more.
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def call(self, what: object, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `function` in a reader. `what` names the file for a message."""
        try:
            return self._pool.call(partial(function, *args, **kwargs))
        except WorkerLostError as lost:
            raise SlideError(f"The process that was reading {what} {lost}.") from None
        except (RuntimeError, MemoryError) as error:
            cause = OUT_OF_MEMORY if is_out_of_memory(error) else str(error).splitlines()[-1]
            raise SlideError(Message("Reading {} failed: {}", what, cause)) from error

    def plan_jobs(self, jobs: Iterable[Job]) -> Iterator[Planned]:
        """Each job with its tiles, in order. The next slides are planned in the meantime.

        A remote slide takes room until `fetcher` releases it, and the next may wait for that.
        """
        started: deque[Future[Planned]] = deque()
        for job in jobs:
            while not self.fetcher.reserve(job, wait=not started):
                yield started.popleft().result()
            started.append(self._planners.submit(self._plan, job))
            if len(started) > self.count:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()

    def _plan(self, job: Job) -> Planned:
        if isinstance(job, PatchJob):
            return job
        try:
            staged = self.fetcher.stage(job)
            plan = partial(_plan_job, job, staged, self._tile_px)
            try:
                return self.call(job.source.path, plan)
            except WholeNeededError:
                # Here it keeps no reader waiting, and `--read-timeout` does not cut it short.
                assert isinstance(staged, StagedFiles)
                self.fetcher.run(staged.complete)
                return self.call(job.source.path, plan)
        except (SlideError, OSError) as error:
            self.fetcher.release(job)
            return Failure(str(job.source.path), explained(error))

    @contextmanager
    def _slot(self) -> Iterator[Slot]:
        slot = self._free.get()
        try:
            yield slot
        finally:
            self._free.put(slot)

    @contextmanager
    def slide_block(self, job: SlideJob, tiles: TilePlan) -> Iterator[tuple[Pixels, Focus]]:
        """Read at most `block_tiles` tiles and their focus. The pixels are valid until exit."""
        with self._slot() as slot:
            staged = self.fetcher.staged(job)
            focus = self.call(job.source.path, _read_slide_block, job, staged, tiles, slot)
            yield slot.tiles(self._memory, len(tiles)), focus

    @contextmanager
    def patch_block(self, paths: Sequence[Location]) -> Iterator[tuple[Pixels, list[PatchOutcome]]]:
        """The readable ones of at most `block_tiles` images, and each image's outcome."""
        fetch = partial(for_each, _fetched, paths)
        is_remote = any(isinstance(path, Address) for path in paths)
        images = self.fetcher.run(fetch) if is_remote else fetch()
        with self._slot() as slot:
            try:
                outcomes = self.call("patches", _read_patches, images, slot)
            except SlideError:
                yield self._one_by_one(paths, images, slot)
            else:
                readable = sum(not isinstance(outcome, str) for outcome in outcomes)
                yield slot.tiles(self._memory, readable), outcomes

    def _one_by_one(
        self, paths: Sequence[Location], images: Sequence[_Image], slot: Slot
    ) -> tuple[Pixels, list[PatchOutcome]]:
        """Read each image alone, so that the one that crashes a reader costs no other."""
        pixels, outcomes = [slot.tiles(self._memory, 0)], []
        for path, image in zip(paths, images, strict=True):
            try:
                outcomes += self.call(path, _read_patches, [image], slot)
            except SlideError as error:
                outcomes.append(error.message)
            if not isinstance(outcomes[-1], str):
                pixels.append(slot.tiles(self._memory, 1).copy())
        return np.concatenate(pixels), outcomes

    def sample(self, planned: Sequence[Planned], count: int) -> Pixels | None:
        """About `count` tiles from all over these jobs, to check a runtime on."""
        usable = [item for item in planned if not isinstance(item, Failure)]
        share = min(self.block_tiles, -(-count // max(1, len(usable))))
        samples = []
        for item in usable:
            total = len(item.infos if isinstance(item, PatchJob) else item.tiles)
            rows = np.linspace(0, total - 1, min(share, total)).astype(np.int64)
            block = (
                self.patch_block([item.paths[row] for row in rows])
                if isinstance(item, PatchJob)
                else self.slide_block(item.job, item.tiles[rows])
            )
            # A slide that fails here is reported when its turn comes.
            with suppress(SlideError), block as (pixels, _):
                samples.append(pixels.copy())
        return np.concatenate(samples) if samples else None


# The functions below run in the reader processes.


def _plan_job(job: SlideJob, staged: Staged | None, tile_px: int) -> PlannedSlide:
    slide, name = _open_cached(job, staged), job.source.id
    if job.like:
        planned = _copy_plan(job.like, name)
    else:
        planned = plan_slide(slide, job.tiling, annotations=job.annotations, slide_id=name)
    scale = "given" if job.source.mpp else "file" if slide.mpp_in_file else "fallback"
    if scale == "file" and not math.isclose(job.fallback_mpp or slide.mpp, slide.mpp, rel_tol=0.05):
        log.warning(
            Message(
                "{} keeps its own scale of {:.4g} µm/px: {slide_mpp} is for slides that have "
                "none. To overrule a file, use a table's `mpp` column.",
                name,
                slide.mpp,
            )
        )
    notes = {"scale": scale, "empty": planned.why_empty, "blurred": planned.blurred}
    settings = {name: value for name, value in notes.items() if value}
    info = replace(
        job.info,
        tiles=len(planned.tiles),
        settings=json.dumps(settings | settings_of(job.info)),
        mpp=slide.mpp,
        width_px=slide.width_px,
        height_px=slide.height_px,
        origin_x_px=slide.origin_px[0],
        origin_y_px=slide.origin_px[1],
    )
    stretches = _stretches(slide, planned.tiles, tile_px) if staged else []
    return PlannedSlide(job, info, planned, stretches)


def _stretches(slide: Slide, tiles: TilePlan, tile_px: int) -> list[Wanted]:
    blocks = split_blocks(tiles, _block_tiles(tile_px))
    wanted = [wanted_for(slide, tiles[rows], tile_px) for rows in blocks]
    return [
        joined(wanted[at : at + STRETCH_BLOCKS]) for at in range(0, len(wanted), STRETCH_BLOCKS)
    ]


def _read_slide_block(job: SlideJob, staged: Staged | None, tiles: TilePlan, slot: Slot) -> Focus:
    slide, pixels = (
        _open_cached(job, staged),
        slot.tiles(_shared_memory(slot.descriptor), len(tiles)),
    )
    read_tiles(slide, tiles, pixels)
    return focus_as_read(slide, tiles, pixels)


def _read_patches(images: Sequence[_Image], slot: Slot) -> list[PatchOutcome]:
    """Fill the slot with the readable images. For each: its width and height, or why not."""
    free = iter(slot.tiles(_shared_memory(slot.descriptor), len(images)))
    outcomes: list[PatchOutcome] = []
    for image in images:
        try:
            if isinstance(image, SlideError):
                raise image
            pixels = load_image(image)
        except SlideError as error:
            outcomes.append(error.message)
            continue
        next(free)[:] = resize(pixels, slot.tile_px, slot.tile_px)
        outcomes.append((pixels.shape[1], pixels.shape[0]))
    return outcomes


@cache
def _shared_memory(descriptor: int) -> mmap.mmap:
    return mmap.mmap(descriptor, 0)


def _open_cached(job: SlideJob, staged: Staged | None) -> Slide:
    """Open a slide, and close the one that was used longest ago."""
    slide = _open_slides.pop(job, None) or open_place(
        staged or Path(str(job.source.path)),
        mpp=job.source.mpp,
        fallback_mpp=job.fallback_mpp,
        icc=job.tiling.icc,
    )
    _open_slides[job] = slide
    if len(_open_slides) > _SLIDES_KEPT_OPEN:
        _open_slides.pop(next(iter(_open_slides))).close()
    return slide


@cache
def _slides_of(folder: Path) -> tuple[Collection, dict[str, StoredSlide]]:
    collection = Collection(folder)
    return collection, {slide.slide_id: slide for slide in collection.slides()}


def _copy_plan(folder: Path, slide_id: str) -> SlidePlan:
    """The plan that a slide had in another collection."""
    collection, slides = _slides_of(folder)
    coords, sizes, labels = collection.footprints(slides[slide_id])
    assert coords is not None
    picture, tissue = collection.picture_path(slide_id), collection.tissue_path(slide_id)
    measures = read_measures(collection, slides[slide_id])
    return SlidePlan(
        TilePlan(coords, sizes, tuple(labels) if any(labels) else None),
        picture.read_bytes() if picture.exists() else b"",
        tissue.read_text("utf-8") if tissue.exists() else "",
        appearance=measures.appearance if measures else None,
    )
