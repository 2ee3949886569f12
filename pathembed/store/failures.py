"""The inputs that could not be stored, which the catalogue remembers for `info` and `qc`."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pathembed.errors import Failure, Message
from pathembed.store.catalogue import Catalogue
from pathembed.support.file_names import strip_slide_extension
from pathembed.support.files import absolute

_FAILURES = "failures"


@dataclass(frozen=True, order=True)
class FailedInput:
    """An input that could not be stored. It is remembered until it succeeds or is removed."""

    slide_id: str
    path: str
    reason: str

    def to_json(self) -> dict[str, object]:
        """The reason is stored in parts, so that any front end can spell its options."""
        reason = Message("{}", self.reason).to_json()
        return {"slide_id": self.slide_id, "path": self.path, "reason": reason}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        # Before format 4 the reason was one text.
        parts = [stored["reason"]] if isinstance(stored["reason"], str) else stored["reason"]
        return cls(stored["slide_id"], stored["path"], Message.from_json(parts))


def as_failed_inputs(failures: Iterable[Failure], ids: Mapping[str, str]) -> list[FailedInput]:
    """Failures as records for the catalogue.

    `ids` holds slide ids by path. An input that failed before it had an id is named after its file.
    """
    return [
        FailedInput(
            _as_text(ids.get(str(failure.path)) or strip_slide_extension(Path(failure.path).name)),
            _as_text(absolute(Path(failure.path))),
            Message("{}", failure.reason).edited(_as_text),
        )
        for failure in failures
    ]


def _as_text(name: Path | str) -> str:
    """A name as valid text. A file's name need not be UTF-8, which may be why it failed."""
    return os.fsencode(name).decode(errors="backslashreplace")


def failed_inputs(catalogue: Catalogue) -> list[FailedInput]:
    return [
        FailedInput.from_json(record) for record in json.loads(catalogue.setting(_FAILURES) or "[]")
    ]


def note_failures(
    catalogue: Catalogue, failed: Sequence[FailedInput], settled_ids: Iterable[str]
) -> None:
    """Record the `failed` inputs, and forget the earlier failures of `settled_ids`.

    Those are the slides that have since been stored or removed.
    """
    before = failed_inputs(catalogue)
    if not (before or failed):
        return
    stored, settled = {slide.slide_id: slide for slide in catalogue.slides()}, set(settled_ids)
    paths = {stored[name].path for name in settled & stored.keys()}
    by_path = {
        old.path: old for old in before if old.slide_id not in settled and old.path not in paths
    }
    for failure in failed:
        # A failure must not share a good slide's id, or `remove` would erase both.
        taken = failure.slide_id in stored and stored[failure.slide_id].path != failure.path
        by_path[failure.path] = replace(failure, slide_id=failure.path) if taken else failure
    catalogue.set_setting(
        _FAILURES, json.dumps(list(map(FailedInput.to_json, sorted(by_path.values()))))
    )
