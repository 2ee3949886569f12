"""Fetching remote slides ahead of the readers, within the room that the disk is to give."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

from pathembed.embedding.jobs import Job, PlannedSlide, SlideJob
from pathembed.errors import SlideError
from pathembed.remote.address import Address
from pathembed.remote.servers import shared_threads, submit
from pathembed.remote.staging import Room, Staged, Wanted, limit_bytes, size_of, stage

T = TypeVar("T")


def _size_of(job: Job) -> int:
    """The most that its slide can take on the disk. One that cannot be asked fails in its turn."""
    if isinstance(job, SlideJob) and isinstance(job.source.path, Address):
        with suppress(SlideError):
            return size_of(job.source.path, job.source.parts)
    return 0


def how_many_fit(jobs: Sequence[Job]) -> int:
    """How many of the first jobs can be planned before any is embedded."""
    return max(1, sum(total <= limit_bytes() for total in accumulate(map(_size_of, jobs))))


class Fetcher:
    """It owns the stand-ins of a run's slides, from their planning until their last tile."""

    def __init__(self) -> None:
        self._room, self._lock = Room(), threading.Lock()
        self._sizes: dict[SlideJob, int] = {}
        self._staged: dict[SlideJob, Staged] = {}
        self._closed: Future[None] = Future()

    @cached_property
    def _line(self) -> ThreadPool:
        """One stretch at a time, so that the tiles which are needed first have the whole line."""
        return ThreadPool(1)

    def run(self, work: Callable[[], T]) -> T:
        """Do work that waits for a server, which `close` can leave behind."""
        return self.result(submit(shared_threads(), work))

    def result(self, future: Future[T]) -> T:
        wait(list[Future[Any]]([future, self._closed]), return_when=FIRST_COMPLETED)
        if not future.done():
            raise CancelledError
        return future.result()

    def reserve(self, job: Job, *, wait: bool) -> bool:
        """Take room for a job, which is free for one on a disk."""
        if not isinstance(job, SlideJob) or not (size := _size_of(job)):
            return True
        if found := self._room.take(size, wait=wait):
            self._sizes[job] = size
        return found

    def stage(self, job: SlideJob) -> Staged | None:
        """The stand-in of a remote slide, once its room is reserved."""
        if not isinstance(job.source.path, Address):
            return None
        self._staged[job] = staged = stage(job.source.path, job.source.parts, has_room=True)
        return staged

    def staged(self, job: SlideJob) -> Staged | None:
        return self._staged[job] if isinstance(job.source.path, Address) else None

    def start(self, slide: PlannedSlide) -> list[Future[None]]:
        """Fetch a slide's stretches in order. After a failure, the others fail at once."""

        def fetch(wanted: Wanted, before: Sequence[Future[None]]) -> None:
            for future in before:
                future.result()
            self._staged[slide.job].fetch(wanted)

        futures: list[Future[None]] = []
        for wanted in slide.stretches:
            futures.append(submit(self._line, partial(fetch, wanted, futures[-1:])))
        return futures

    def release(self, job: SlideJob, after: Sequence[Future[Any]] = ()) -> None:
        """Delete a job's stand-in, as soon as all this work on it has ended."""
        if unfinished := [future for future in after if not future.done()]:
            unfinished[-1].add_done_callback(lambda _: self.release(job, unfinished))
            return
        with self._lock:
            if staged := self._staged.pop(job, None):
                staged.close()
            self._room.give_back(self._sizes.pop(job, 0))

    def close(self) -> None:
        if not self._closed.done():
            self._closed.set_result(None)
        if "_line" in vars(self):
            self._line.close()
        for job in [*self._staged, *self._sizes]:
            self.release(job)
