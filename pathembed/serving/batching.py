"""Keeping GPUs busy: every caller's tiles are packed into batches of one steady size."""

import logging
import re
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from pathembed.arrays import Pixels, Vectors
from pathembed.errors import DeviceError, ModelError, UsageError
from pathembed.repository.description import ModelDescription
from pathembed.serving.encoder import checked_tiles, joined_vectors
from pathembed.serving.engines import Engine

logger = logging.getLogger(__name__)

_TILES_PER_CALL = 64
_FEWEST_CALLERS_PER_LANE = 4
_OUT_OF_MEMORY = re.compile(
    r"out of memory|failed to allocate memory|ALLOC(ATION)?_FAILED|smaller than requested bytes",
    re.IGNORECASE,
)


@dataclass(eq=False)
class _Call:
    tiles: Pixels
    taken: int = 0
    answered: int = 0
    parts: dict[int, Vectors] = field(default_factory=dict)
    done: Future[None] = field(default_factory=Future)


class _Lane:
    """One engine's batches. cuDNN plans anew for each new shape, so a short batch is padded."""

    def __init__(self, engine: Engine, description: ModelDescription) -> None:
        self.largest = engine.step
        self._engine, self._name = engine, description.name
        self._size = 1
        self._batch = np.zeros((engine.step, *[description.input_px] * 2, 3), np.uint8)

    def run(self, pieces: Sequence[Pixels]) -> Vectors:
        count = sum(map(len, pieces))
        np.concatenate(pieces, out=self._batch[:count])
        while True:
            # It grows with the demand, so that a single query does not pay for a whole batch.
            size = self._size = min(self.largest, max(self._size, 1 << (count - 1).bit_length()))
            try:
                batches = (self._batch[at : at + size] for at in range(0, count, size))
                return np.concatenate([self._engine.run(batch) for batch in batches])[:count]
            except ModelError as error:
                if not _OUT_OF_MEMORY.search(str(error)):
                    raise
                device = self._engine.device
                if size == 1:
                    raise DeviceError(
                        f"{device} has too little free memory for one tile of {self._name}. "
                        "Free some, or choose another --device."
                    ) from error
                self.largest = size // 2
                logger.warning("%s is out of memory: batches are now %d.", device, self.largest)


class BatchingEncoder:
    """A thread for each engine takes from one queue, so a faster GPU does more of the work.

    Two engines on one GPU have a CUDA stream each: one copies its batch while the other computes.
    """

    def __init__(self, description: ModelDescription, engines: Sequence[Engine]) -> None:
        first = engines[0]
        self.description = description
        self.runtime, self.precision, self.batch_size = first.runtime, first.precision, first.step
        self.device = ",".join(dict.fromkeys(engine.device for engine in engines))
        # Enough for one batch in each lane and one waiting.
        callers = max(_FEWEST_CALLERS_PER_LANE, 2 * first.step // _TILES_PER_CALL)
        self.concurrency = callers * len(engines)
        self._queue: deque[_Call] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._threads = [
            threading.Thread(target=self._serve, args=[_Lane(engine, description)], daemon=True)
            for engine in engines
        ]
        for thread in self._threads:
            thread.start()

    def encode(self, tiles: Pixels) -> Vectors:
        call = _Call(checked_tiles(tiles, self.description))
        with self._changed:
            if self._closed:
                raise UsageError("This encoder is closed.")
            if len(tiles):
                self._queue.append(call)
                self._changed.notify_all()
        if len(tiles):
            call.done.result()
        parts = [call.parts[start] for start in sorted(call.parts)]
        return joined_vectors(parts, len(tiles), self.description)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            while self._queue:
                _fail(self._queue.pop(), UsageError("This encoder is closed."))
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _serve(self, lane: _Lane) -> None:
        while taken := self._take(lane.largest):
            pieces = [call.tiles[rows] for call, rows in taken]
            try:
                vectors = lane.run(pieces)
            except Exception as error:
                for call, _ in taken:
                    _fail(call, error)
                continue
            parts = np.split(vectors, np.cumsum([len(piece) for piece in pieces])[:-1])
            with self._changed:
                for (call, rows), part in zip(taken, parts, strict=True):
                    call.parts[rows.start] = part
                    call.answered += rows.stop - rows.start
                    if call.answered == len(call.tiles):
                        call.done.set_result(None)

    def _take(self, room: int) -> list[tuple[_Call, slice]]:
        """Whatever is waiting, up to `room` tiles. Nothing, once the encoder is closed."""
        taken = []
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            while room and self._queue:
                call = self._queue[0]
                count = min(room, len(call.tiles) - call.taken)
                taken.append((call, slice(call.taken, call.taken + count)))
                call.taken, room = call.taken + count, room - count
                if call.taken == len(call.tiles):
                    self._queue.popleft()
        return taken


def _fail(call: _Call, error: Exception) -> None:
    with suppress(InvalidStateError):
        call.done.set_exception(error)
