"""What all requests share: their threads, their patience, and errors that hold no secret."""

import atexit
import math
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from multiprocessing.pool import ThreadPool
from typing import TypeVar

from cachetools import cached

from pathembed.errors import PathembedError, RemoteError, UsageError

T = TypeVar("T")
R = TypeVar("R")
REQUESTS_AT_ONCE = 24
RETRIES = 4
_STATUS = re.compile(r"status code: (\d{3})")
_PHRASES = {int(status): status.phrase for status in HTTPStatus}
_AGAIN = "Run the command again."
CUT_SHORT = f"its server's reply was cut short. {_AGAIN}"
_FAULTS = {
    "RangeNotSupported|RangeError|NotPartial|ContentRange|UnexpectedRange": (
        "its server does not send the parts of a file that are asked for (range requests). "
        "Download the file, or serve it with nginx or Apache."
    ),
    "Certificate|SSLError": (
        "its server's certificate is not trusted. Name your authority's certificate in "
        "SSL_CERT_FILE and REQUESTS_CA_BUNDLE."
    ),
    "TimedOut|Timeout": f"its server gave no answer in time. {_AGAIN}",
    "Incomplete|MissingContentLength|ChunkedEncoding|JSONDecode": CUT_SHORT,
    "Connect": "its server cannot be reached. Check the address and the network.",
}


def number_in_environment(name: str, default: float) -> float:
    text = os.environ.get(name) or str(default)
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise UsageError(f"{name} must be a number above 0, not {text!r}.")


def timeout_s() -> float:
    """How long a server may stay silent."""
    return number_in_environment("PATHEMBED_REMOTE_TIMEOUT", 30)


def submit(pool: ThreadPool, work: Callable[[], R]) -> Future[R]:
    """Unlike an executor's threads, a pool's do not make a process wait for a server to exit."""
    future: Future[R] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    pool.apply_async(run)
    return future


@cached({}, condition=threading.Condition())
def shared_threads() -> ThreadPool:
    pool = ThreadPool(REQUESTS_AT_ONCE)
    atexit.register(pool.close)
    return pool


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map a function that waits for servers. It may itself call `in_parallel`."""
    listed = list(items)
    futures = [submit(shared_threads(), partial(function, item)) for item in listed]
    # A caller does the work that no thread has begun, so that nested calls cannot block. The main
    # thread only waits, as it would not hear Ctrl-C during a request.
    helps = threading.current_thread() is not threading.main_thread()
    try:
        return [
            function(item) if helps and future.cancel() else future.result()
            for item, future in zip(listed, futures, strict=True)
        ]
    except Exception:
        # Work that has begun may write to what the caller is about to delete.
        wait([future for future in futures if not future.cancel()])
        raise
    finally:
        for future in futures:
            future.cancel()


def changed_error(name: object) -> RemoteError:
    return RemoteError(f"{name} has changed while it was being read. Embed it again.")


@contextmanager
def asking(name: object, if_denied: str) -> Iterator[None]:
    """Report whatever a client raises as a `RemoteError` about the address `name`.

    Clients quote the whole URL and the server's reply, so none of their text is passed on.
    """
    try:
        yield
    except (PathembedError, MemoryError):
        raise
    except Exception as error:  # Each client has errors of its own.
        text, status = f"{type(error).__name__} {error}", _status_of(error)
        if status:
            advice = if_denied if status in (401, 403) else _AGAIN
            advice = "Check the address." if status in (400, 404) else advice
            advice += " Wildcards are not expanded: name the folder." * ("*" in str(name))
            cause = f"its server answered {status} {_PHRASES.get(status, 'Error')}. {advice}"
        elif re.search(r"credential|token|profile|RefreshError", text.partition("://")[0], re.I):
            cause = f"the credentials cannot be loaded ({type(error).__name__}). {if_denied}"
        else:
            unknown = f"the request failed ({type(error).__name__}). {_AGAIN}"
            cause = next((why for sign, why in _FAULTS.items() if re.search(sign, text)), unknown)
        raise RemoteError.of_status(status, f"{name} cannot be read: {cause}") from None


def _status_of(error: Exception) -> int | None:
    if match := _STATUS.search(str(error)):
        return int(match[1])
    # dicomweb-client wraps the last reply when it has given up on its retries.
    attempt = getattr(error, "last_attempt", None)
    reply = attempt.value if attempt else getattr(error, "response", None)
    status: int | None = getattr(reply, "status_code", None)
    return status
