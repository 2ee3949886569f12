"""What one server keeps open between requests."""

import asyncio
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
import psutil
from fastapi import Depends, HTTPException, Query, Request

from pathembed.atlas import Atlas
from pathembed.errors import CohortError
from pathembed.export.repository.entry import default_repository
from pathembed.mil.heatmaps import Heatmap, heatmap_of
from pathembed.mil.results import Score
from pathembed.mil.scorer import Scorer
from pathembed.mil.scoring import score_slides
from pathembed.quality.measuring import measures_of
from pathembed.quality.qc import assess
from pathembed.quality.report import Quality
from pathembed.remote.staging import NoRoomError
from pathembed.slides.geometry import Box
from pathembed.slides.slide import Slide
from pathembed.slides.tiling import Tiling
from pathembed.store.cache import Cache
from pathembed.store.collection import Collection
from pathembed.store.columns import Columns
from pathembed.store.groups import hospital_of_slide
from pathembed.store.integrity import skipping_damaged
from pathembed.store.pixels import open_stored, read_box, read_patch
from pathembed.store.records import StoredSlide
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Pixels
from pathembed.support.files import as_path, cache_folder

T = TypeVar("T")


# This many requests compute at once, as each may hold a decoded photo and a block of vectors.
_MOST_AT_ONCE = 8
# Somebody is waiting at the page, and would rather hear that Triton is down.
_TRITON_PATIENCE_S = 1
_MOST_OPEN = 8


class Classifier:
    """A MIL model on one collection. It keeps each slide's score until that slide changes."""

    def __init__(self, collection: Collection, model: Path | str, *, same_encoder: bool) -> None:
        self.scorer = Scorer(model)
        self.scorer.require_recipe(collection, same_encoder=same_encoder)
        self._collection, self._same_encoder = collection, same_encoder
        self._scores: dict[tuple[str, ...], Score] = {}

    def scores(self, slides: Sequence[StoredSlide]) -> list[Score]:
        """The scores of `mil score`. Slides without tiles, or with damaged ones, are left out."""
        keys = {
            slide.slide_id: (
                slide.slide_id,
                slide.case_id,
                hospital_of_slide(slide),
                slide.file.write_id,
            )
            for slide in slides
            if slide.tiles
        }
        if missing := [name for name, key in keys.items() if key not in self._scores]:
            folder, vouched = self._collection.folder, self._same_encoder
            found = score_slides(folder, self.scorer, slide_ids=missing, same_encoder=vouched)
            self._scores.update({keys[score.slide_id]: score for score in found if score.slide_id})
        return [self._scores[key] for key in keys.values() if key in self._scores]

    def heatmap(self, slide: StoredSlide) -> Heatmap:
        if not slide.tiles:
            raise CohortError(f"{slide.slide_id} has no tiles.")
        tiles = self._collection.read(slide)
        return heatmap_of(slide, tiles, self.scorer, self.scorer.score(tiles.features))


class _Handle:
    """Closes its slide once the cache and every reader have let go of it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.slide: Slide | None = None


class OpenSlides:
    """The most recently read slides. Threads may share it."""

    def __init__(self, *, icc: bool) -> None:
        self._icc = icc
        self._handles = Cache(_MOST_OPEN)

    def read(self, stored: StoredSlide, box: Box | None, longest_px: int) -> Pixels:
        """A level-0 box of a slide, or all of it. A patch is always read whole."""
        if stored.kind == "patch":
            return read_patch(stored, longest_px)
        # A file that was touched is opened again, and so checked again.
        key = stored.path, stored.stamp, stored.digest, _file_state(stored.path)
        try:
            return self._read(key, stored, box, longest_px)
        except NoRoomError:
            self.close()
            return self._read(key, stored, box, longest_px)

    def _read(self, key: Hashable, stored: StoredSlide, box: Box | None, longest_px: int) -> Pixels:
        handle = self._handles.get(key, _Handle)
        with handle.lock:
            if handle.slide is None:
                handle.slide = open_stored(stored, icc=self._icc)
                weakref.finalize(handle, handle.slide.close)
            return read_box(handle.slide, box or handle.slide.bounds, longest_px)

    def close(self) -> None:
        self._handles.clear()


def _file_state(path: str | None) -> tuple[int, int] | None:
    try:
        state = Path(path).stat() if path else None
    except OSError:
        return None
    return (state.st_ino, state.st_ctime_ns) if state else None


class ServedAtlas(Atlas):
    """An atlas with what the routes share: a classifier, open slides and a queue for searches."""

    def __init__(
        self,
        collection: Path | str,
        *,
        model: Path | str | None,
        same_encoder: bool,
        label: str | None,
        **encoding: Any,
    ) -> None:
        super().__init__(collection, triton_patience_s=_TRITON_PATIENCE_S, **encoding)
        snapshot, recipe = self.collection.snapshot(), self.recipe
        repository = encoding.get("repository") or default_repository()
        given = [self.collection.folder, repository, cache_folder(), *([model] if model else [])]
        self.own_folders = sorted((as_path(each).absolute() for each in given), reverse=True)
        """Where the server keeps things, inner folders first. No message tells a client."""
        self.label = Columns(snapshot).require(label) if label else None
        self.classifier = (
            Classifier(self.collection, model, same_encoder=same_encoder) if model else None
        )
        self.tiling = recipe.tiling or Tiling()
        self.open_slides = OpenSlides(icc=self.tiling.icc)
        self.turns = asyncio.Semaphore(min(psutil.cpu_count() or 1, _MOST_AT_ONCE))
        self._cohort_lock = threading.Lock()
        if recipe.source and snapshot.tiles.any():
            # Run one consult now, so that a missing model stops the start, and the first user does
            # not wait for it to load.
            self.consult(np.full((8, 8, 3), 200, np.uint8), k=1, label=self.label)

    def close(self) -> None:
        super().close()
        self.open_slides.close()

    def run_on_cohort(self, work: Callable[[Snapshot], T]) -> T:
        """Run one job on the whole cohort at a time, so that a second client finds it cached."""
        with self._cohort_lock:
            return skipping_damaged(self.collection, work)

    def quality(self) -> Quality:
        def work(snapshot: Snapshot) -> Quality:
            return snapshot.cached(
                "quality", lambda: assess(snapshot, measures_of(snapshot, read_slides=False))
            )

        return self.run_on_cohort(work)

    def slide(self, slide_id: str) -> StoredSlide:
        """Look a client's id up in the catalogue, so that its text never becomes part of a path."""
        with self.collection.catalogue() as catalogue:
            found = catalogue.slides(slide_id=slide_id)
        if not found:
            raise HTTPException(404, f"The collection has no slide {slide_id!r}.")
        return found[0]


def _atlas(request: Request) -> ServedAtlas:
    atlas: ServedAtlas = request.app.state.atlas
    with atlas.collection.catalogue() as catalogue:
        atlas.collection.require_same_recipe(catalogue)
    return atlas


TheAtlas = Annotated[ServedAtlas, Depends(_atlas)]


def _slide(
    atlas: TheAtlas, slide: Annotated[str, Query(description="A slide's id.")]
) -> StoredSlide:
    return atlas.slide(slide)


TheSlide = Annotated[StoredSlide, Depends(_slide)]


async def _turn(atlas: TheAtlas, request: Request) -> AsyncIterator[None]:
    async with atlas.turns:
        # The page drops a search as soon as its query changes.
        if await request.is_disconnected():
            raise HTTPException(408, "The client has gone.")
        yield


IN_TURN = [Depends(_turn, scope="function")]
"""For routes that compute. They queue without a thread, so pictures are served meanwhile."""
