"""The class of each stored tile, and filters on it."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property

import numpy as np

from pathembed.store.cache import Arrays
from pathembed.store.collection import Collection
from pathembed.store.columns import Columns
from pathembed.store.records import StoredFile, StoredSlide
from pathembed.store.rows import RowReader, tile_ids
from pathembed.store.selection import Selection, select
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Integers
from pathembed.support.file_names import file_stem
from pathembed.support.progress import progress_bar
from pathembed.tables.conditions import Condition, accepted, unmatched
from pathembed.tissue.model import TISSUE_CLASS, ClassNumbers, TissueModel, required_model

_FLOATS_AT_ONCE = 1 << 22
_READERS = 4


def classes_of(collection: Collection, slide: StoredSlide, model: TissueModel) -> ClassNumbers:
    """The classes of one slide's tiles, without classifying the rest of the collection."""
    return _classify_rows(collection.reader, slide.file, slide.rows, model)


def _classify_rows(
    reader: RowReader, file: StoredFile, rows: Integers, model: TissueModel
) -> ClassNumbers:
    step = max(1, _FLOATS_AT_ONCE // model.recipe.dim)
    blocks = np.split(tile_ids(file.key, rows), np.arange(step, len(rows), step))
    return np.concatenate([model.classify(reader.vectors({file.key: file}, ids)) for ids in blocks])


class TileClasses:
    """The class of every tile in a snapshot. Each file is classified once, and then cached."""

    def __init__(self, snapshot: Snapshot, model: TissueModel, *, progress: bool = False) -> None:
        self.model, self._snapshot = model, snapshot
        members = defaultdict(list)
        for at in np.flatnonzero(snapshot.tiles).tolist():
            members[snapshot.slides[at].file].append(at)
        self._classes = np.zeros(snapshot.tiles.sum(), np.uint8)
        bar = progress_bar(total=len(self._classes), desc="Classing", unit=" tiles", shown=progress)
        with bar, ThreadPoolExecutor(_READERS) as threads:
            slides = ([snapshot.slides[at] for at in positions] for positions in members.values())
            for ours, rows in zip(
                members.values(), threads.map(self._of_file, members, slides), strict=True
            ):
                for at in ours:
                    first = snapshot.slides[at].first_row
                    self.of_slide(at)[:] = rows[first : first + snapshot.tiles[at]]
                bar.update(int(snapshot.tiles[ours].sum()))

    @classmethod
    def of(cls, snapshot: Snapshot, model: TissueModel) -> "TileClasses":
        return snapshot.cached(("tissue", model.fingerprint), lambda: cls(snapshot, model))

    def of_slide(self, at: int) -> ClassNumbers:
        first = self._snapshot.first_places[at]
        return self._classes[first : first + self._snapshot.tiles[at]]

    def of_tiles(self, ids: Integers) -> ClassNumbers:
        return self._classes[self._snapshot.places_of(ids)]

    @cached_property
    def counts(self) -> Integers:
        """Tiles by slide and class."""
        count, slides = len(self.model.classes), range(len(self._snapshot.slides))
        rows = [np.bincount(self.of_slide(at), minlength=count) for at in slides]
        return np.array(rows, np.int64).reshape(-1, count)

    def _of_file(self, file: StoredFile, slides: Sequence[StoredSlide]) -> ClassNumbers:
        def compute() -> Arrays:
            rows = np.sort(np.concatenate([slide.rows for slide in slides]))
            classes = np.zeros(file.rows, np.uint8)
            classes[rows] = _classify_rows(self._snapshot.reader, file, rows, self.model)
            return {"classes": classes}

        path = self._snapshot.layout.cache_folder / "tissue-1" / f"{file_stem(file.write_id)}.npz"
        subject = f"{self.model.fingerprint} {len(slides)}"
        return self._snapshot.cached_file(path, subject, compute)["classes"]


def select_tiles(
    snapshot: Snapshot, conditions: Sequence[Condition], *, annotations: bool = True
) -> Selection:
    """`select`, where the column `tissue_class` holds the classes of `tissue map`."""
    ours = [condition for condition in conditions if condition.column == TISSUE_CLASS]
    if not ours or TISSUE_CLASS in Columns(snapshot):
        return select(snapshot, conditions, annotations=annotations)
    model = required_model(snapshot)
    model.numbers(unmatched(ours, model.classes, 0))  # This refuses a class that it lacks.
    numbers = model.numbers(sorted(accepted(ours, model.classes)))
    classes = TileClasses.of(snapshot, model)
    others = [condition for condition in conditions if condition not in ours]
    selection = select(snapshot, others, annotations=annotations)
    return replace(
        selection,
        wanted=selection.wanted & classes.counts[:, numbers].any(axis=1),
        only=(
            f"{model.fingerprint} {numbers}",
            lambda ids: np.isin(classes.of_tiles(ids), numbers),
        ),
    )
