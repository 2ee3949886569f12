"""Short text for messages and for `repr`."""

import logging
import os
from collections.abc import Sequence

from pathembed.errors import Message, as_flag, spelt

_NAMES_SHOWN = 10
log = logging.getLogger(__name__)


def some_names(names: Sequence[str]) -> str:
    """The first few names, and how many more there are."""
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def warn_about(what: str, names: Sequence[str]) -> None:
    """Warn "COUNT `what`: NAMES", unless there are no names."""
    if names:
        log.warning(Message("{} {}: {}", len(names), what, some_names(names)))


def brief(record: object, *names: str, **values: object) -> str:
    """A `repr` that shows only some `values`, and the attributes with these `names`."""
    shown = values | {name: getattr(record, name) for name in names}
    texts = (f"{name}={_short(value)}" for name, value in shown.items())
    return f"{type(record).__name__}({', '.join(texts)})"


def _short(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return repr(os.fspath(value) if isinstance(value, os.PathLike) else value)


def percent(probability: float) -> str:
    """A probability in percent. It is never shown as 0% or 100%, as no model is that sure."""
    return ">99%" if probability > 0.99 else "<1%" if probability < 0.01 else f"{probability:.0%}"


def with_flags(value: object) -> object:
    """For output. Reports and tables name options as flags too, as the manual does."""
    if isinstance(value, dict):
        return {key: with_flags(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(with_flags, value))
    return spelt(value, as_flag) if isinstance(value, Message) else value
