"""Turning jobs into feature files on one machine. Reading, encoding and writing overlap.

Each thread carries one block from a reader to the encoder, and the calling thread writes the
results in order. The number of blocks under way is bounded.
"""

import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice
from typing import Self

import numpy as np

from pathembed.embedding.fetching import how_many_fit
from pathembed.embedding.jobs import Job, PatchJob, Planned, PlannedSlide, Written, expected_tiles
from pathembed.embedding.model import Model
from pathembed.embedding.readers import STRETCH_BLOCKS, PatchOutcome, Readers, prefetch
from pathembed.embedding.report import EmbedReport, Progress
from pathembed.errors import Failure, SlideError
from pathembed.serving.encoder import Encoder
from pathembed.serving.local import FEWEST_TILES_TO_CHOOSE
from pathembed.slides.focus import Focus, unmeasured
from pathembed.slides.reading import split_blocks
from pathembed.store.features import (
    Provenance,
    new_patch_file_name,
    slide_file_name,
    writing_features,
)
from pathembed.store.layout import Layout
from pathembed.store.measures import Measures, blurred_share_of, write_measures
from pathembed.store.recipe import Recipe
from pathembed.store.records import SlideInfo
from pathembed.support.arrays import Pixels, Vectors
from pathembed.support.files import write_file

CHECK_TILES = 16
_JOBS_TO_SAMPLE = 4
_RESULTS_PER_THREAD = 4
# Patches are saved after this long, or after this share of the run so far if that is longer. So a
# kill costs little, and a long run still makes few files.
_SAVE_PATCHES_S, _SAVE_PATCHES_SHARE = 2, 0.1
# Only whole blocks are saved, and a CPU would take much longer than that for a full one.
_CPU_PATCH_BLOCK = 32


@dataclass(frozen=True)
class Task:
    """Jobs to run into the folders of `layout`. Outcomes and timings go into `report`."""

    jobs: Sequence[Job]
    model: Model
    recipe: Recipe
    layout: Layout
    report: EmbedReport
    progress: bool = False


def run_locally(task: Task, readers: Readers, stored_tiles: int) -> Generator[Written, None, None]:
    """Yield each finished feature file. The collection holds `stored_tiles` already."""
    report, started = task.report, time.perf_counter()
    planned = readers.plan_jobs(task.jobs)
    first = list(islice(planned, how_many_fit(task.jobs[:_JOBS_TO_SAMPLE])))
    tiles = expected_tiles(task.jobs, first)
    # The engine depends on a job's size. The short rest of a large job must take the same one.
    tiles = max(tiles, min(tiles + stored_tiles, FEWEST_TILES_TO_CHOOSE))
    encoder = task.model.open(lambda: readers.sample(first, CHECK_TILES), tiles)
    report.runtime, report.device = encoder.runtime, encoder.device
    report.precision = encoder.precision
    ready, read_before = time.perf_counter(), readers.busy_s
    with (
        closing(Progress(task.jobs, shown=task.progress)) as bar,
        closing(Pipeline(readers, encoder, task.layout, task.recipe, bar.advance)) as pipeline,
    ):
        for outcome in pipeline.run(bar.track(chain(first, planned))):
            if isinstance(outcome, Written):
                yield outcome
            report.record(outcome)
        report.stage_seconds.update(
            starting=ready - started,
            reading=readers.busy_s - read_before + pipeline.fetching.seconds,
            encoding=pipeline.encoding.seconds,
            writing=time.perf_counter() - ready - pipeline.waiting.seconds,
        )


class Stopwatch:
    """Counts the time during which at least one thread is inside its `with` block."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._inside = 0
        self._since = 0.0
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        with self._lock:
            if not self._inside:
                self._since = time.perf_counter()
            self._inside += 1
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self.seconds += time.perf_counter() - self._since


@dataclass(frozen=True)
class _Block:
    first_row: int
    vectors: Vectors
    patches: Sequence[PatchOutcome] = ()
    focus: Focus | None = None


@dataclass(eq=False)
class _RunningJob:
    """A job on its way through. Once it has failed, its remaining blocks are not read."""

    planned: Planned
    failed: threading.Event = field(default_factory=threading.Event)


class Pipeline:
    def __init__(
        self,
        readers: Readers,
        encoder: Encoder,
        layout: Layout,
        recipe: Recipe,
        on_tiles: Callable[[int], object] = lambda count: None,
    ) -> None:
        self.encoding, self.waiting, self.fetching = Stopwatch(), Stopwatch(), Stopwatch()
        self._readers, self.encoder, self._layout = readers, encoder, layout
        self._provenance = Provenance(recipe, encoder.runtime, encoder.precision)
        self._on_tiles, self._started = on_tiles, time.monotonic()
        self._encoder_slots = threading.Semaphore(encoder.concurrency)
        self._stopped = threading.Event()
        self._thread_count = readers.count + encoder.concurrency
        self._threads = ThreadPoolExecutor(self._thread_count, "block")

    def close(self) -> None:
        """Drop the work under way. This closes the readers and the encoder, to end their calls."""
        self._stopped.set()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._readers.close()
        self.encoder.close()
        self._threads.shutdown()

    def run(self, planned: Iterable[Planned]) -> Iterator[Written | Failure]:
        started = prefetch(self._submit_blocks(planned), _RESULTS_PER_THREAD * self._thread_count)
        for running, group in groupby(started, key=lambda item: item[0]):
            blocks = (self._await_block(future) for _, future in group if future)
            if isinstance(running.planned, Failure):
                yield running.planned
            elif isinstance(running.planned, PatchJob):
                yield from self._write_patches(running.planned, blocks)
            else:
                try:
                    written = self._write_slide(running.planned, blocks)
                except SlideError as error:
                    running.failed.set()
                    yield Failure(str(running.planned.job.source.path), error.message)
                else:
                    yield written

    def _submit_blocks(
        self, planned: Iterable[Planned]
    ) -> Iterator[tuple[_RunningJob, Future[_Block] | None]]:
        size, submit = self._readers.block_tiles, self._threads.submit
        remaining = iter(planned)
        while True:
            with self.waiting:
                item = next(remaining, None)
            if item is None:
                return
            running = _RunningJob(item)
            yield running, None  # So that a job without blocks gets its file too.
            if isinstance(item, PatchJob):
                step = min(size, _CPU_PATCH_BLOCK) if self.encoder.device == "cpu" else size
                for start in range(0, len(item.infos), step):
                    rows = slice(start, start + step)
                    yield running, submit(self._encode_patch_block, item, rows)
            elif isinstance(item, PlannedSlide):
                yield from self._submit_slide(item, running)

    def _submit_slide(
        self, slide: PlannedSlide, running: _RunningJob
    ) -> Iterator[tuple[_RunningJob, Future[_Block]]]:
        fetcher, encode = self._readers.fetcher, self._encode_slide_block
        stretches, blocks = fetcher.start(slide), list[Future[_Block]]()
        for number, rows in enumerate(split_blocks(slide.tiles, self._readers.block_tiles)):
            if running.failed.is_set():
                break
            fetched = stretches[number // STRETCH_BLOCKS] if stretches else None
            block = self._threads.submit(encode, slide, rows, fetched, running.failed)
            blocks = [*(each for each in blocks if not each.done()), block]
            yield running, block
        fetcher.release(slide.job, after=blocks)

    def _encode_slide_block(
        self,
        slide: PlannedSlide,
        rows: slice,
        fetched: Future[None] | None,
        failed: threading.Event,
    ) -> _Block:
        if failed.is_set():
            raise CancelledError
        if fetched:
            with self.fetching:
                self._readers.fetcher.result(fetched)
        with self._readers.slide_block(slide.job, slide.tiles[rows]) as (pixels, focus):
            return _Block(rows.start, self._encode(pixels), focus=focus)

    def _encode_patch_block(self, job: PatchJob, rows: slice) -> _Block:
        with self._readers.patch_block(job.paths[rows]) as (pixels, outcomes):
            return _Block(rows.start, self._encode(pixels), outcomes)

    def _encode(self, pixels: Pixels) -> Vectors:
        with self._encoder_slots:
            if self._stopped.is_set():
                raise CancelledError
            with self.encoding:
                return self.encoder.encode(pixels)

    def _await_block(self, future: Future[_Block]) -> _Block:
        with self.waiting:
            block = future.result()
        self._on_tiles(len(block.patches) or len(block.vectors))
        return block

    def _write_slide(self, slide: PlannedSlide, blocks: Iterable[_Block]) -> Written:
        plan, tiles, slide_id = slide.plan, slide.tiles, slide.info.slide_id
        name, focus = slide_file_name(slide_id), unmeasured(len(tiles))
        path = self._layout.new_file_path(name)
        with writing_features(
            path, self._provenance, [slide.info], tiles.coords, tiles.size_px, tiles.labels
        ) as features:
            for block in blocks:
                features.write(block.first_row, block.vectors)
                focus[block.first_row : block.first_row + len(block.vectors)] = block.focus
            focus = focus if plan.focus is None else plan.focus
            # These are written before the features close, so a finished slide always has them.
            if plan.appearance:
                write_measures(self._layout, slide.info, Measures(plan.appearance, focus))
            for target, content in (
                (self._layout.picture_path(slide_id), plan.picture),
                (self._layout.tissue_path(slide_id), plan.tissue_geojson.encode()),
            ):
                if content:
                    write_file(target, content)
        return Written(name, features.header, blurred_share_of(slide.info, focus))

    def _write_patches(
        self, job: PatchJob, blocks: Iterable[_Block]
    ) -> Iterator[Written | Failure]:
        infos: list[SlideInfo] = []
        vectors, saved = [], time.monotonic()
        for block in blocks:
            vectors.append(block.vectors)
            for info, outcome in zip(job.infos[block.first_row :], block.patches, strict=False):
                if isinstance(outcome, str):
                    yield Failure(str(info.path), outcome)
                else:
                    infos.append(replace(info, width_px=outcome[0], height_px=outcome[1]))
            now, is_last = time.monotonic(), block.first_row + len(block.patches) == len(job.infos)
            is_due = now - saved >= max(
                _SAVE_PATCHES_S, _SAVE_PATCHES_SHARE * (now - self._started)
            )
            if infos and (is_due or is_last):
                yield self._write_patch_file(infos, np.concatenate(vectors))
                infos, vectors, saved = [], [], now

    def _write_patch_file(self, infos: Sequence[SlideInfo], vectors: Vectors) -> Written:
        name, corners = new_patch_file_name(), np.zeros((len(infos), 2), np.int64)
        size_px = np.array([max(info.width_px or 0, info.height_px or 0) for info in infos])
        path = self._layout.features_folder / name
        with writing_features(path, self._provenance, infos, corners, size_px) as features:
            features.write(0, vectors)
        return Written(name, features.header)
