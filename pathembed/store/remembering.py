"""A collection for readers that stay: listing 100,000 patches takes over a second."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Generic, TypeVar

from pathembed.errors import RecipeError
from pathembed.store.collection import CATALOGUE_NAME, Collection
from pathembed.store.listing import Listing
from pathembed.store.records import StoredSlide

T = TypeVar("T")
# File times are coarse, so a catalogue this young could change again and keep its time.
_SETTLED_NS = 2 * 10**9


class UntilChanged(Generic[T]):
    """What `read` returns, kept until the collection's catalogue is written. Thread-safe."""

    def __init__(self, collection: Collection, read: Callable[[], T]) -> None:
        self._path, self._read = collection.folder / CATALOGUE_NAME, read
        self._kept: tuple[tuple[int, int], T] | None = None

    def __call__(self) -> T:
        try:
            state = self._path.stat()
        except OSError:
            return self._read()
        version, kept = (state.st_ino, state.st_mtime_ns), self._kept
        if kept and kept[0] == version:
            return kept[1]
        settled = time.time_ns() - state.st_mtime_ns > _SETTLED_NS
        value = self._read()
        self._kept = (version, value) if settled else None
        return value


class RememberingCollection(Collection):
    def __init__(self, folder: Path | str) -> None:
        super().__init__(folder)
        self.listing = UntilChanged(self, self._read_listing)

    def require_same_recipe(self) -> None:
        if Collection(self.folder).recipe != self.recipe:
            raise RecipeError(
                f"{self.folder} was made anew with another encoder or tiling. "
                "Restart `pathembed ui`, or open a new Searcher."
            )

    def _read_listing(self) -> Listing:
        slides = super().slides()
        self.require_same_recipe()
        return Listing(slides)

    def slides(self, slide_ids: Iterable[str] | None = None) -> list[StoredSlide]:
        return list(self.listing().slides) if slide_ids is None else super().slides(slide_ids)
