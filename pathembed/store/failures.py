"""The inputs that could not be stored, which the catalogue remembers for `info` and `qc`."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

from pathembed.errors import Failure, Message
from pathembed.remote.locations import is_address
from pathembed.store.catalogue import Catalogue
from pathembed.support.file_names import strip_slide_extension
from pathembed.support.files import absolute
from pathembed.tables.cohort import Row, patient_of

_FAILURES = "failures"


@dataclass(frozen=True, order=True)
class FailedInput:
    """An input that could not be stored. It is remembered until it succeeds or is removed."""

    slide_id: str
    path: str
    reason: str
    case_id: str = ""
    """Its patient, if a table has named one."""

    @property
    def patient(self) -> str:
        return self.case_id or patient_of(self.slide_id, {})

    def to_json(self) -> dict[str, object]:
        """The reason is stored in parts, so that any front end can spell its options."""
        return vars(self) | {"reason": Message("{}", self.reason).to_json()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        # Before format 4 the reason was one text.
        parts = [stored["reason"]] if isinstance(stored["reason"], str) else stored["reason"]
        return cls(
            stored["slide_id"], stored["path"], Message.from_json(parts), stored.get("case_id", "")
        )


def as_failed_inputs(
    failures: Iterable[Failure], ids: Mapping[str, str], rows: Mapping[str, Row]
) -> list[FailedInput]:
    """Failures as records for the catalogue.

    `ids` holds slide ids by path. An input that failed before it had an id is named after its file.
    `rows` holds metadata by slide id.
    """
    failed = [
        FailedInput(
            _as_text(ids.get(str(failure.path)) or strip_slide_extension(Path(failure.path).name)),
            _as_text(failure.path if is_address(failure.path) else absolute(Path(failure.path))),
            Message("{}", failure.reason).edited(_as_text),
        )
        for failure in failures
    ]
    return [with_patient(failure, rows.get(failure.slide_id, {})) for failure in failed]


def with_patient(failure: FailedInput, row: Row) -> FailedInput:
    patient = patient_of(failure.slide_id, row)
    return failure if patient == failure.slide_id else replace(failure, case_id=patient)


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
    # A folder that a server would not list has been listed, if a slide in it is settled.
    for path in [path for path in paths if path and is_address(path)]:
        paths.update(accumulate(path.split("/"), "{}/{}".format))
    by_path = {
        old.path: old for old in before if old.slide_id not in settled and old.path not in paths
    }
    patients = {old.path: old.case_id for old in before}
    for new in failed:
        failure = replace(new, case_id=new.case_id or patients.get(new.path, ""))
        # A failure must not share a good slide's id, or `remove` would erase both.
        taken = failure.slide_id in stored and stored[failure.slide_id].path != failure.path
        by_path[failure.path] = replace(failure, slide_id=failure.path) if taken else failure
    catalogue.set_setting(
        _FAILURES, json.dumps(list(map(FailedInput.to_json, sorted(by_path.values()))))
    )
