"""The indexing stage, in a process of its own so that it never holds back encoding."""

import logging
import threading
import time
from functools import partial
from pathlib import Path

from pathembed.errors import CollectionError, PathembedError
from pathembed.store.collection import Collection
from pathembed.store.index.milvus import load_client
from pathembed.store.index.updating import update_index
from pathembed.support.processes import Worker, WorkerLostError

log = logging.getLogger(__name__)
_SHORTEST_REST_S = 20
_REST_PER_BUSY_S = 2


def _update(folder: Path) -> None:
    update_index(Collection(folder))


class Indexer:
    """Indexes new files in rounds. It rests between them, so that `search` can use the index."""

    def __init__(self, folder: Path) -> None:
        self._update = partial(_update, folder)
        self._worker = Worker()
        self._wanted, self._ending = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run_rounds, name="indexer")
        self._thread.start()

    def notify(self) -> None:
        """Ask for a round, because there are new files."""
        self._wanted.set()

    def finish(self) -> None:
        """Wait until the index holds everything."""
        self._end_rounds()
        try:
            self._worker.call(self._update)
        except WorkerLostError as lost:
            raise CollectionError(
                f"The features are stored, but the indexing process {lost}. Search still works, "
                "and `pathembed reindex` builds the index."
            ) from None

    def close(self) -> None:
        self._worker.close()
        self._end_rounds()

    def _end_rounds(self) -> None:
        self._ending.set()
        self._wanted.set()
        self._thread.join()

    def _run_rounds(self) -> None:
        try:
            self._worker.call(load_client)
            while self._wanted.wait() and not self._ending.is_set():
                self._wanted.clear()
                started = time.perf_counter()
                self._worker.call(self._update)
                busy_s = time.perf_counter() - started
                if self._ending.wait(max(_SHORTEST_REST_S, _REST_PER_BUSY_S * busy_s)):
                    return
        except (PathembedError, OSError) as error:
            log.debug("Indexing waits for the end of the run, which reports any error: %s", error)
