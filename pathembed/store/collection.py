"""Reading a collection. Readers take no lock, so they work beside a running `embed`."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from pathembed.errors import (
    CollectionChangedError,
    CollectionError,
    RecipeError,
    UsageError,
)
from pathembed.export.repository.entry import Entry, list_entries
from pathembed.store.catalogue import CATALOGUE_NAME, Catalogue
from pathembed.store.layout import Layout
from pathembed.store.records import Footprints, SlideInfo, StoredSlide, Tiles
from pathembed.store.rows import RowReader
from pathembed.store.snapshot import Snapshot
from pathembed.support.file_names import strip_slide_extension

T = TypeVar("T")


class Collection(Layout):
    """A folder of feature files with their catalogue and index. Threads may share one."""

    def __init__(self, folder: Path | str) -> None:
        super().__init__(folder)
        if not self.exists(self.folder):
            raise CollectionError(
                f"{self.folder} is not a collection: it has no {CATALOGUE_NAME}. "
                "`pathembed embed` makes one, and `pathembed reindex` restores a lost catalogue."
            )
        with self.catalogue() as catalogue:
            self.recipe = catalogue.recipe()
        # The reader and snapshots get a plain `Layout`. If they held `self`, the reference cycle
        # would keep their caches in memory after the collection is dropped.
        self._layout = Layout(self.folder)
        self.reader = RowReader(self._layout, self.recipe.dim)
        self._latest: Snapshot | None = None

    def snapshot(self) -> Snapshot:
        """The collection as it is now. It is the same object until something is written."""
        with self.catalogue() as catalogue:
            revision, latest = catalogue.revision(), self._latest
            if latest and latest.revision == revision:
                return latest
            self.require_same_recipe(catalogue)
            slides, suspects = catalogue.slides(), catalogue.suspect_files()
        self._latest = latest = Snapshot(
            self._layout, self.recipe, self.reader, revision, slides, suspects
        )
        return latest

    def require_same_recipe(self, catalogue: Catalogue) -> None:
        if catalogue.recipe() != self.recipe:
            raise RecipeError(
                f"{self.folder} was made anew with another encoder or tiling. "
                "Restart `pathembed ui`, or open it again."
            )

    def footprints(self, slide: StoredSlide) -> Footprints:
        return self.reader.footprints(slide.file, slide.rows)

    def slides(self, slide_ids: str | Iterable[str] | None = None) -> list[StoredSlide]:
        """All slides and patches in order of id, or the named ones in the order given."""
        if slide_ids is None:
            return list(self.snapshot().slides)
        with self.catalogue() as catalogue:
            named = {
                name: catalogue.slides(slide_id=name)
                or catalogue.slides(slide_id=strip_slide_extension(name))
                for name in as_ids(slide_ids)
            }
        if unknown := [name for name, found in named.items() if not found]:
            raise CollectionError(
                f"{self.folder} has no slide {', '.join(map(repr, unknown))}. "
                "`pathembed info` lists its slides."
            )
        return list({slide.key: slide for (slide,) in named.values()}.values())

    def known_slides(self) -> list[SlideInfo]:
        """All slides, also those whose features are lost. Only the others are `StoredSlide`s."""
        with self.catalogue() as catalogue:
            return [*catalogue.lost_slides(), *catalogue.slides()]

    def own_model(self) -> Entry | None:
        """The collection's copy of its model, if it has one."""
        copies = list_entries(self.models_folder)
        wanted = self.recipe.fingerprint
        return next((copy for copy in copies if copy.description.fingerprint == wanted), None)

    def read(self, slide: StoredSlide | str) -> Tiles:
        """All rows of one slide, which may be named by its id."""
        if not isinstance(slide, StoredSlide):
            return retry_if_changed(lambda: self.read(self.slides([slide])[0]))
        return self.reader.read(slide.file, slide.rows)


def as_ids(given: str | Iterable[str]) -> list[str]:
    """One id or several. A number is refused, as 7 could stand for `007`."""
    ids = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if odd := [slide_id for slide_id in ids if not isinstance(slide_id, str)]:
        raise UsageError(f"An id is text, and {odd[0]!r} is not. Write it in quotes.")
    return ids


def retry_if_changed(read: Callable[[], T], attempts: int = 5) -> T:
    """Run `read`, and again if a writer replaced a file meanwhile.

    `read` must look its slides up in the catalogue each time, or it would ask for the old file
    again.
    """
    for attempt in range(1, attempts):
        try:
            return read()
        except CollectionChangedError:
            time.sleep(0.1 * attempt)
    return read()
