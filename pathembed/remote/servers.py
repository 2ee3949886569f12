"""What all requests share: their threads, their patience, and errors that hold no secret."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from http import HTTPStatus
from typing import TypeVar

from pathembed.errors import PathembedError, RemoteError, UsageError

T = TypeVar("T")
R = TypeVar("R")
REQUESTS_AT_ONCE = 24
RETRIES = 4
_THREADS = ThreadPoolExecutor(REQUESTS_AT_ONCE, "request")
_STATUS = re.compile(r"status code: (\d{3})")
_PHRASES = {int(status): status.phrase for status in HTTPStatus}
_AGAIN = "Run the command again."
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
    "Incomplete|MissingContentLength|ChunkedEncoding|JSONDecode": (
        f"its server's reply was cut short. {_AGAIN}"
    ),
    "Connect": "its server cannot be reached. Check the address and the network.",
}


def number_in_environment(name: str, default: float) -> float:
    text = os.environ.get(name) or str(default)
    if not re.fullmatch(r"\d*\.?\d+", text) or not float(text):
        raise UsageError(f"{name} must be a number above 0, not {text!r}.")
    return float(text)


def timeout_s() -> float:
    """How long a server may stay silent."""
    return number_in_environment("PATHEMBED_REMOTE_TIMEOUT", 30)


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map a function that waits for servers. It may itself call `in_parallel`."""
    listed = list(items)
    if len(listed) == 1:
        return [function(listed[0])]
    futures = [_THREADS.submit(function, item) for item in listed]
    try:
        # A caller does the work that no thread has begun, so that nested calls cannot block.
        return [
            function(item) if future.cancel() else future.result()
            for item, future in zip(listed, futures, strict=True)
        ]
    except Exception:
        # Work that has begun may write to what the caller is about to delete.
        wait([future for future in futures if not future.cancel()])
        raise
    finally:
        for future in futures:
            future.cancel()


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
