"""Errors that users can act on. Each message names the cause and, where there is one, the fix.

A message that speaks of an option is a `Message`, so that the command line can spell it as
`--slide-mpp`, Python as `slide_mpp`, and the page in words.
"""

import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from pathlib import Path
from string import Formatter
from typing import Any, Self


@dataclass(frozen=True)
class Option:
    """An option by its keyword in Python, and the value to give it, if the message names one."""

    name: str
    value: str | None = None

    def __str__(self) -> str:
        if self.value is None:
            return f"`{self.name}`"
        is_number = self.value.replace(".", "", 1).isdigit()
        return f"`{self.name}={self.value if is_number else repr(self.value)}`"


Spelling = Callable[[Option], str]

# The keywords whose flag is not simply their name with dashes.
_FLAGS = {
    "k": "-k",
    "allowed_hosts": "--allow-host",
    "index_mode": "--index",
    "input_px": "--input-size",
    "tile_px": "--tile-size",
    "read_timeout_s": "--read-timeout",
    "start_timeout_s": "--start-timeout",
    "cases": "--case",
    "covariates": "--covariate",
    "studies": "--study",
}


def as_flag(option: Option) -> str:
    """An option as it is typed on the command line."""
    flag = _FLAGS.get(option.name, f"--{option.name.replace('_', '-')}")
    return flag if option.value is None else f"{flag} {option.value}"


class Message(str):
    """Text that knows which of its words are options. As a string, it is spelt for Python.

    In the template, `{}` takes the next value, `{folds}` is an option, and `{device:cpu}` is an
    option with its value. A value that is an `Option`, a `Message` or an error keeps its options,
    which an f-string would lose. Users' text is always a value, and never part of the template.
    """

    parts: tuple[str | Option, ...]

    def __new__(cls, template: str = "", *values: object) -> Self:
        parts: list[str | Option] = []
        remaining = iter(values)
        for text, name, detail, conversion in Formatter().parse(template):
            parts.append(text)
            if name:
                parts.append(Option(name, detail or None))
            elif name is not None:
                value = next(remaining)
                is_plain = detail or conversion
                shown = repr(value) if conversion else value
                parts += [format(shown, detail or "")] if is_plain else _parts_of(value)
        return cls.of_parts(parts)

    @classmethod
    def of_parts(cls, parts: Iterable[str | Option]) -> Self:
        kept = tuple(filter(None, parts))
        message = str.__new__(cls, "".join(map(str, kept)))
        message.parts = kept
        return message

    @classmethod
    def from_json(cls, stored: Iterable[Any]) -> Self:
        return cls.of_parts(part if isinstance(part, str) else Option(*part) for part in stored)

    def to_json(self) -> list[object]:
        return [part if isinstance(part, str) else astuple(part) for part in self.parts]

    def edited(self, edit: Callable[[str], str]) -> Self:
        """The message with `edit` applied to the text between its options."""
        return self.of_parts(edit(part) if isinstance(part, str) else part for part in self.parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.of_parts, (self.parts,)


def _parts_of(value: object) -> tuple[str | Option, ...]:
    if isinstance(value, PathembedError) and len(value.args) == 1:
        value = value.args[0]
    if isinstance(value, Message):
        return value.parts
    return (value if isinstance(value, Option) else str(value),)


def spelt(text: object, spelling: Spelling) -> str:
    """A message or an error as text, with its options in a front end's `spelling`."""
    return "".join(part if isinstance(part, str) else spelling(part) for part in _parts_of(text))


def logged(record: logging.LogRecord) -> str:
    """A log record's text. `log.warning(Message(...))` keeps its options."""
    return record.msg if isinstance(record.msg, Message) else record.getMessage()


OUT_OF_MEMORY = Message(
    "There is too little memory. Raise the job's limit (`ulimit -v` counts address space, of "
    "which threads take much), or use fewer {workers} or a smaller encoder."
)
_NO_MEMORY = re.compile(
    "bad_alloc|allocate|out of memory|can't start new thread|failed to map segment|"
    "pthread_create|Resource temporarily unavailable"
)


def is_out_of_memory(error: BaseException) -> bool:
    """Libraries in C++ report it as a `RuntimeError`, and the loader as an `ImportError`."""
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


@dataclass(frozen=True, order=True)
class Failure:
    """A file that a command left out, while it went on with the others."""

    path: Path | str
    reason: str


class PathembedError(Exception):
    """Base of every error that the command line prints without a traceback."""

    @property
    def message(self) -> Message:
        """Its text, which unlike `str(error)` a front end can still spell."""
        return Message("{}", self)

    @property
    def options(self) -> list[str]:
        """The keywords of the options that it speaks of."""
        return [part.name for part in self.message.parts if isinstance(part, Option)]


class UsageError(PathembedError):
    """The arguments make no sense, whatever the data."""


class SlideError(PathembedError):
    """A slide or image cannot be read correctly."""


class ScaleError(SlideError):
    """A slide's µm/px is missing, implausible or too coarse for the request."""


class RemoteError(SlideError):
    """A server does not give a slide. `status` is that of its reply, if one came."""

    status: int | None = None

    @classmethod
    def of_status(cls, status: int | None, message: str) -> Self:
        error = cls(message)
        error.status = status
        return error


class TableError(PathembedError):
    """A table cannot be read, or lacks what the command needs."""


class FeatureFileError(PathembedError):
    """Another tool's feature file cannot be read or written, or does not fit the collection."""


class CohortError(PathembedError):
    """The slides, labels or splits do not allow a classifier to be trained or judged."""


class ModelError(PathembedError):
    """A model cannot be found, loaded, exported or run."""


class ParityError(ModelError):
    """A graph, runtime or precision gives other vectors than its reference."""


class InstallationError(PathembedError):
    """A package that the task needs is not installed."""


class DeviceError(PathembedError):
    """The device or precision that was asked for does not work on this machine."""


class ServerError(PathembedError):
    """A server does not start, cannot be reached or gives a wrong answer."""


class CollectionError(PathembedError):
    """A collection is missing, damaged or cannot be written."""


class CollectionBusyError(CollectionError):
    """Another process holds the collection or its index."""


class BrokenIndexError(CollectionError):
    """The index is damaged, or does not hold what the catalogue says."""


class DamagedCatalogueError(CollectionError):
    """The catalogue's bytes can be read, and are not a whole database."""


class UnusableFileError(CollectionError):
    """One feature file cannot be used, while the rest of the collection may be intact."""

    write_id: str | None = None


class DamagedFileError(UnusableFileError):
    """A feature file's bytes can be read, and are not what was written."""


class CollectionChangedError(UnusableFileError):
    """A feature file was replaced or removed after the catalogue was read."""


class RecipeError(PathembedError):
    """Vectors from different models or tilings would be mixed."""


def refuse_newer_format(
    origin: object, version: int, newest: int, error: type[PathembedError]
) -> None:
    """Raise `error` if a later release wrote the file or folder `origin`."""
    if version > newest:
        raise error(
            f"{origin} has format version {version}, and this release reads up to {newest}. "
            "Upgrade pathembed."
        )


def would_replace(path: object, what: str, elsewhere: str) -> UsageError:
    """The refusal to replace earlier work. `elsewhere` is what to change so as to keep both."""
    return UsageError(
        Message(
            "{} holds {}. Choose another {}, or add {overwrite} to replace it.",
            path,
            what,
            elsewhere,
        )
    )
