"""Collecting the warnings of one piece of work, for an answer that is read away from the log."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pathembed.errors import logged

_HANDLERS_LOCK = threading.Lock()


class _Gatherer(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.thread, self.messages = threading.get_ident(), list[str]()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self.thread and logged(record) not in self.messages:
            self.messages.append(logged(record))


@contextmanager
def gathered_warnings() -> Iterator[list[str]]:
    """Collect the warnings that this thread logs in the block. They are still logged as well."""
    logger, gatherer = logging.getLogger("pathembed"), _Gatherer()
    # A new list each time, as other threads may be going through the old one.
    with _HANDLERS_LOCK:
        # Python prints warnings by itself only while there is no handler at all.
        added = [gatherer, None if logger.hasHandlers() else logging.lastResort]
        logger.handlers = [*logger.handlers, *filter(None, added)]
    try:
        yield gatherer.messages
    finally:
        with _HANDLERS_LOCK:
            logger.handlers = [handler for handler in logger.handlers if handler not in added]
