"""Damaged feature files: working without their slides, and naming them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from pathembed.errors import (
    CollectionChangedError,
    CollectionError,
    DamagedFileError,
    UnusableFileError,
)
from pathembed.store.collection import Collection, retry_if_changed
from pathembed.store.records import StoredFile, StoredSlide
from pathembed.store.snapshot import Snapshot
from pathembed.support.text import warn_about

T = TypeVar("T")
_DAMAGED = "have damaged features, and are left out until `pathembed embed` does them again"
_CHANGED = "have a feature file that is gone or new, and are left out until `pathembed reindex`"


def skipping_damaged(collection: Collection, work: Callable[[Snapshot], T]) -> T:
    """Run `work`. If it meets a damaged feature file, run it again without that slide."""
    failed: set[str] = set()
    faults: dict[str, str] = {}

    def attempt() -> T:
        nonlocal faults
        snapshot, faults = collection.snapshot(), {}
        for file in snapshot.files.values() if failed or snapshot.suspects else ():
            if file.key in snapshot.suspects or file.write_id in failed:
                faults |= _faults_in(collection, snapshot, file)
        return work(_without(snapshot, faults) if faults else snapshot)

    try:
        while True:
            try:
                return retry_if_changed(attempt)
            except UnusableFileError as error:
                files = {file.write_id: file for file in collection.snapshot().files.values()}
                if error.write_id not in files or error.write_id in failed:
                    raise
                failed.add(error.write_id)
                if isinstance(error, DamagedFileError):
                    mark_suspect(collection, files[error.write_id])
                else:
                    failed |= {
                        write_id
                        for write_id, file in files.items()
                        if _is_changed(collection, file)
                    }
    finally:
        for reason in sorted(set(faults.values())):
            warn_about(
                f"slides {reason}", [name for name, fault in faults.items() if fault == reason]
            )


def warn_of_unusable(collection: Collection, slide: StoredSlide, error: UnusableFileError) -> None:
    """Name a slide that is skipped, and mark its file if that is damaged."""
    damaged = isinstance(error, DamagedFileError)
    if damaged:
        mark_suspect(collection, slide.file)
    warn_about(f"slides {_DAMAGED if damaged else _CHANGED}", [slide.slide_id])


def mark_suspect(collection: Collection, file: StoredFile) -> None:
    """Mark a file for readers and the next writer to check, unless the collection is read-only."""
    with suppress(CollectionError, OSError), collection.catalogue(write=True) as catalogue:
        catalogue.set_file_stamp(file.key, "")


def damaged_slides(
    collection: Collection, file: StoredFile, slides: Sequence[StoredSlide]
) -> list[StoredSlide]:
    """Those of a file's `slides` that have a damaged row."""
    try:
        with collection.reader.open(file) as reader:
            intact = reader.intact_rows()
    except DamagedFileError:
        return list(slides)
    if len(intact) != file.rows:
        return list(slides)
    return [
        slide
        for slide in slides
        if not intact[slide.first_row : slide.first_row + slide.tiles].all()
    ]


def _faults_in(collection: Collection, snapshot: Snapshot, file: StoredFile) -> dict[str, str]:
    """What is wrong with each damaged or missing slide of a file."""

    def by_file() -> dict[int, list[StoredSlide]]:
        members = defaultdict(list)
        for slide in snapshot.slides:
            members[slide.file.key].append(slide)
        return members

    examined: dict[int, dict[str, str]] = snapshot.cached("faults", dict)
    if file.key not in examined:
        slides = snapshot.cached("by file", by_file)[file.key]
        try:
            damaged = damaged_slides(collection, file, slides)
            examined[file.key] = {slide.slide_id: _DAMAGED for slide in damaged}
        except CollectionChangedError:
            examined[file.key] = {slide.slide_id: _CHANGED for slide in slides}
    return examined[file.key]


def _without(snapshot: Snapshot, faults: dict[str, str]) -> Snapshot:
    def narrowed() -> Snapshot:
        intact = snapshot.with_slides(
            [slide for slide in snapshot.slides if slide.slide_id not in faults]
        )
        intact.left_out = sorted(faults)
        return intact

    return snapshot.cached(("without", frozenset(faults)), narrowed)


def _is_changed(collection: Collection, file: StoredFile) -> bool:
    try:
        with collection.reader.open(file):
            return False
    except UnusableFileError:
        return True
