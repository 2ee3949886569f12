"""A collection's folder: where it keeps what, and its locks between processes."""

import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout

from pathembed.errors import CollectionBusyError, CollectionError
from pathembed.store.catalogue import CATALOGUE_NAME, Catalogue, transaction
from pathembed.support.file_names import file_stem
from pathembed.support.files import as_path, exists


class Layout:
    """Where a collection keeps what. Workers that only write feature files need no more."""

    def __init__(self, folder: Path | str) -> None:
        self.folder = as_path(folder).absolute()
        self.features_folder = self.folder / "features"
        self.pictures_folder = self.folder / "pictures"
        self.boxes_folder = self.folder / "drawn-boxes"
        self.index_folder = self.folder / "index"
        self.codes_folder = self.index_folder / "codes"
        self.models_folder = self.folder / "models"
        self.handover_folder = self.folder / "handover"
        self.cache_folder = self.folder / "cache"

    @staticmethod
    def exists(folder: Path) -> bool:
        return exists(folder / CATALOGUE_NAME)

    def catalogue(self, *, write: bool = False) -> AbstractContextManager[Catalogue]:
        return transaction(self.folder / CATALOGUE_NAME, write=write)

    def new_file_path(self, name: str) -> Path:
        """Where a new feature file is written."""
        return self.features_folder / name

    def picture_path(self, slide_id: str) -> Path:
        """Where the picture of the tiles taken from a slide is kept."""
        return self.pictures_folder / f"{file_stem(slide_id)}.jpg"

    def tissue_path(self, slide_id: str) -> Path:
        """Where the outline of a slide's tissue is kept, as GeoJSON for QuPath."""
        return self.pictures_folder / f"{file_stem(slide_id)}.geojson"

    def measures_path(self, slide_id: str) -> Path:
        """Where a slide's focus and appearance are kept."""
        return self.pictures_folder / f"{file_stem(slide_id)}.npz"

    def boxes_path(self, slide_id: str) -> Path:
        """Where the boxes that were drawn on a slide are kept."""
        return self.boxes_folder / f"{file_stem(slide_id)}.json"

    def paths_beside_features(self, slide_id: str) -> list[Path]:
        """A slide's picture, outline and measures, which can be made again from its image."""
        return [
            path_of(slide_id)
            for path_of in (self.picture_path, self.tissue_path, self.measures_path)
        ]

    def require_unclaimed(self) -> None:
        """Refuse to start a collection where it would overwrite or erase somebody's files."""
        if self.exists(self.folder) or (self.folder / "locks" / "write.holder").exists():
            return
        managed = (self.features_folder, self.pictures_folder, self.index_folder, self.cache_folder)
        if taken := [f"{folder.name}/" for folder in managed if any(folder.glob("[!.]*"))]:
            raise CollectionError(
                f"{self.folder} is not a collection, and has files in {', '.join(taken)} that one "
                "would overwrite or erase. Choose a new folder."
            )


@contextmanager
def holding(folder: Path, name: str, purpose: str | None, *, wait_s: float) -> Iterator[None]:
    """Hold the collection's lock `name`, or raise an error that says who has it.

    The system drops a lock when its holder dies. Any thread may leave the block.
    Without a `purpose`, no note of the holder is written.
    """
    locks = folder / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    lock, note = FileLock(locks / f"{name}.lock", thread_local=False), locks / f"{name}.holder"
    try:
        lock.acquire(timeout=wait_s)
    except Timeout:
        holder = note.read_text("utf-8") if note.exists() else ""
        raise CollectionBusyError(
            f"{folder} is held by {holder or 'another process'}. Try again when it has finished."
        ) from None
    try:
        # A failure to write the note is ignored, as `remove` must work on a full disk.
        with suppress(OSError):
            if purpose:
                note.write_text(
                    f"`{purpose}` (process {os.getpid()} on {socket.gethostname()}, "
                    f"since {datetime.now():%Y-%m-%d %H:%M:%S})",
                    "utf-8",
                )
        yield
    finally:
        lock.release()
