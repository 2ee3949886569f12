"""The library's errors and warnings, as a client of the API should read them."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from pathembed import errors
from pathembed.errors import Message, Option, spelt
from pathembed.support.files import explained
from pathembed.web.atlas import ServedAtlas

_STATUSES = {
    errors.UsageError: 422,
    errors.SlideError: 422,
    errors.CollectionBusyError: 503,
    errors.ModelError: 503,
    errors.DeviceError: 503,
    errors.ServerError: 503,
    errors.PathembedError: 409,
}
# Other options have the same name in a request as in Python.
_WORDS = {
    "crop": "a crop",
    "include_own_case": "Including its own case",
    "objective": "the objective",
    "region": "the region",
    "slide": "a stored slide",
    "slide_mpp": "`pathembed embed`",
    "where": "the filter",
}


class ErrorDetail(BaseModel):
    detail: str


RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {
        "model": ErrorDetail,
        "description": "The request cannot be met, and `detail` says why.",
    },
    503: {"model": ErrorDetail, "description": "The encoder or the collection is not available."},
}


def failure(status: int, detail: str) -> JSONResponse:
    return JSONResponse({"detail": detail}, status)


def install_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(errors.PathembedError)
    def refused(request: Request, error: errors.PathembedError) -> JSONResponse:
        status = next(code for kind, code in _STATUSES.items() if isinstance(error, kind))
        sequel = (
            " Then search with the stored slide." if isinstance(error, errors.ScaleError) else ""
        )
        return failure(status, for_client(error, request.app.state.atlas) + sequel)

    @app.exception_handler(OSError)
    def unreadable(request: Request, error: OSError) -> JSONResponse:
        return failure(503, for_client(explained(error), request.app.state.atlas))

    @app.exception_handler(RequestValidationError)
    def malformed(_: Request, error: RequestValidationError) -> JSONResponse:
        faults = (
            f"{'.'.join(map(str, fault['loc'][1:]))}: {fault['msg']}." for fault in error.errors()
        )
        return failure(422, " ".join(faults))


def for_client(text: object, atlas: ServedAtlas) -> str:
    """A message with its options in the page's words, and the server's folders by name only."""
    sentences = spelt(text, _in_words)
    for folder in atlas.own_folders:
        sentences = sentences.replace(str(folder), folder.name)
    opens_with_option = any(isinstance(part, Option) for part in Message("{}", text).parts[:1])
    return sentences[0].upper() + sentences[1:] if opens_with_option else sentences


def _in_words(option: Option) -> str:
    words = _WORDS.get(option.name, option.name)
    return words if option.value is None else f"{words}={option.value}"
