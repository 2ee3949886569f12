"""Shards: processes that write feature files side by side, and leave notes for the catalogue."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pathembed.errors import CollectionError, DamagedFileError
from pathembed.store.collection import Collection
from pathembed.store.failures import FailedInput, note_failures
from pathembed.store.features import (
    PATCH_FILE_PREFIX,
    reading_features,
    slide_file_name,
)
from pathembed.store.layout import Layout, holding
from pathembed.store.recipe import Recipe
from pathembed.store.records import SlideInfo, StoredFile, StoredSlide
from pathembed.support.files import PARTIAL_SUFFIX, exists, files_in, write_file

# Sibling shards take the writer's lock too, each for a moment.
_SIBLINGS_WAIT_S = 20


class ShardLayout(Layout):
    def new_file_path(self, name: str) -> Path:
        """A replacement waits in `handover/`, so that searches still find the catalogued file."""
        path = self.features_folder / name
        return self.handover_folder / name if exists(path) else path


def take_in_replacements(layout: Layout) -> None:
    """Move the files that shards have left in `handover/` into `features/`."""
    for path in files_in(layout.handover_folder, ".h5"):
        path.replace(layout.features_folder / path.name)


@contextmanager
def writing_as_shard(layout: Layout, name: str, purpose: str) -> Iterator[None]:
    """Hold a shard's lock, which keeps other writers out until the block ends.

    They would delete a shard's unfinished file, or miss a new one.
    """
    layout.require_unclaimed()
    with holding(layout.folder, f"shard-{name}", purpose, wait_s=1):
        # Wait for a writer that is already running. Later ones see the shard's lock.
        with holding(layout.folder, "write", purpose, wait_s=_SIBLINGS_WAIT_S):
            pass
        yield


def require_no_shards(folder: Path) -> None:
    """Raise `CollectionBusyError` if a shard is running. The caller holds the writer's lock."""
    for path in (folder / "locks").glob("shard-*.lock"):
        with holding(folder, path.stem, None, wait_s=0):
            pass


def finished_slides(layout: Layout, recipe: Recipe, slide_ids: Iterable[str]) -> list[SlideInfo]:
    """The catalogued slides, and those of `slide_ids` that only a feature file knows of yet."""
    catalogued = (
        Collection(layout.folder).known_slides() if Collection.exists(layout.folder) else []
    )
    known = {slide.file.write_id for slide in catalogued if isinstance(slide, StoredSlide)}
    folders = (layout.features_folder, layout.handover_folder)
    paths = [folder / slide_file_name(name) for name in slide_ids for folder in folders]
    headers = {}
    for path in [*paths, *layout.features_folder.glob(f"{PATCH_FILE_PREFIX}*.h5")]:
        with suppress(FileNotFoundError, DamagedFileError), reading_features(path) as reader:
            if reader.write_id not in known:
                headers[path.name] = reader.header()
    slides = {slide.slide_id: slide for slide in catalogued}
    for name, header in sorted(headers.items(), key=lambda item: item[1].written_ns):
        header.provenance.recipe.require_same(recipe)
        file = StoredFile(0, name, header.write_id, sum(info.tiles for info in header.slides))
        for info in header.slides:
            stored = StoredSlide(**asdict(info), key=0, file=file, first_row=0, metadata={})
            slides[info.slide_id] = stored
    return list(slides.values())


def leave_note(
    layout: Layout,
    name: str,
    metadata: Mapping[str, Mapping[str, str]],
    moved: Sequence[tuple[str, str, str]],
    failed: Sequence[FailedInput] = (),
    stored_ids: Sequence[str] = (),
) -> None:
    """Leave a note of what belongs in the catalogue: columns by id, new paths and failures."""
    note = {"metadata": metadata, "moved": moved, "sound_ids": stored_ids}
    text = json.dumps(note | {"failed": list(map(FailedInput.to_json, failed))})
    write_file(layout.handover_folder / f"{time.time_ns()}-{name}.json", text)


def apply_notes(collection: Collection) -> None:
    """Enter the notes in the catalogue, the oldest first, and delete them."""
    paths = files_in(collection.handover_folder, ".json")
    if paths:
        with collection.catalogue(write=True) as catalogue:
            for note in map(_read_note, paths):
                for move in note["moved"]:
                    catalogue.relink_slide(*move)
                for slide_id, columns in note["metadata"].items():
                    catalogue.update_slide(slide_id, columns)
                failed = [FailedInput.from_json(record) for record in note.get("failed", ())]
                note_failures(catalogue, failed, note.get("sound_ids", ()))
            catalogue.save_copy()
    for path in paths:
        path.unlink()
    for path in collection.handover_folder.glob(f".*{PARTIAL_SUFFIX}"):
        path.unlink()


def _read_note(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise CollectionError(
            f"{path} is damaged ({error}). Delete it, and give that shard's metadata again."
        ) from error
