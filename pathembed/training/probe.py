"""`probe`: how well a linear classifier tells classes from stored embeddings."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pathembed.errors import Message, TableError, UsageError
from pathembed.stats.folds import assign_folds
from pathembed.stats.intervals import Interval, bounded_mean, mean_over_classes
from pathembed.stats.linear import case_weights, fit_linear
from pathembed.store.collection import Collection
from pathembed.store.columns import (
    Columns,
    cells_of_tiles,
    require_tiles,
    warn_of_patches_without_case,
)
from pathembed.store.groups import (
    grouping_of,
    linked,
    most_honest_folds,
    person_of,
    require_known_groups,
    require_patients,
)
from pathembed.store.integrity import skipping_damaged
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Integers, Mask, Vectors
from pathembed.support.text import brief, some_names, warn_about
from pathembed.tables.cells import as_label
from pathembed.tables.cohort import NO_GROUP, Classes
from pathembed.tables.frames import Rows, Tabular
from pathembed.tables.reading import column_name

log = logging.getLogger(__name__)

_MOST_TILES = 200_000


@dataclass(frozen=True, kw_only=True)
class ProbeResult(Tabular):
    """Figures over all tested tiles. `confusion` has a row for each true class in `classes`."""

    balanced_accuracy: float
    interval: Interval | None = None
    """The 95% interval of the balanced accuracy. None if only one case was tested."""
    accuracy: float
    recall: dict[str, float]
    classes: list[str]
    confusion: list[list[int]]
    tiles: int
    test_cases: list[list[str]]
    """The cases that each fold tested."""
    group: str | None = None
    """The column, such as the hospital, whose values each stayed in one fold."""

    def table(self) -> Rows:
        """A row for each true class: its recall, and how many tiles were taken for each class."""
        rows = zip(self.classes, self.confusion, strict=True)
        header = ["class", "recall", *(f"as_{name}" for name in self.classes)]
        return header, [[name, self.recall.get(name), *counts] for name, counts in rows]

    def __repr__(self) -> str:
        return brief(self, "balanced_accuracy", "accuracy", "tiles")


@dataclass(frozen=True)
class _LabelledTiles:
    vectors: Vectors
    labels: NDArray[np.str_]
    cases: NDArray[np.str_]
    units: Integers
    """What stays in one fold: each tile's case, or its value of `group`."""
    group: str | None

    def __getitem__(self, rows: Mask) -> "_LabelledTiles":
        arrays: Any = {k: v[rows] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **arrays)


def probe(
    collection: Path | str,
    label: str,
    *,
    test: Path | str | None = None,
    folds: int = 5,
    group: str | None = None,
    seed: int = 0,
) -> ProbeResult:
    """Cross-validate, or learn from `collection` and score the collection `test`.

    Folds keep cases whole, and hospitals if they are known. `group` names another column, or none.
    """
    if folds < 2 or seed < 0:
        raise UsageError(Message("{folds} must be 2 or more, and {seed} 0 or more."))
    label, opened = column_name(label), Collection(collection)
    read = partial(_read_tiles, label, seed, NO_GROUP if test else group, will_split=not test)
    known = skipping_damaged(opened, read)
    classes = Classes(known.labels)
    if len(classes.names) < 2:
        raise TableError(f"A probe needs two classes, and {label} has {len(classes.names)}.")
    classes.warn_of_doubts(label)
    known = replace(known, labels=np.array(classes.names)[classes.numbers(known.labels)])
    splits: Iterator[tuple[_LabelledTiles, _LabelledTiles]]
    if test is None:
        known = _drop_classes_of_one_case(known, label)
        if known.group:
            folds = min(folds, most_honest_folds(known.units, known.labels.tolist(), known.group))
        fold_of = assign_folds(known.units, known.labels, folds, seed)
        if (used := fold_of.max() + 1) < folds:
            log.info("There are cases for %d folds only.", used)
        splits = ((known[fold_of != fold], known[fold_of == fold]) for fold in range(used))
    else:
        splits = iter([(known, _read_test_tiles(opened, known, test, label, seed))])
    classes = Classes(known.labels)
    answers, test_cases = [], []
    for train, tested in splits:
        taught, truths = classes.numbers(train.labels), classes.numbers(tested.labels)
        if unseen := [classes.names[number] for number in np.setdiff1d(truths, taught)]:
            log.warning("One fold has no tiles to learn %s from.", some_names(unseen))
        weights = case_weights(taught, train.cases)
        model = fit_linear(train.vectors, taught, len(classes.names), weights)
        answers.append((truths, model.predict(tested.vectors), tested.units))
        test_cases.append(np.unique(tested.cases).tolist())
    result = _summarise(classes.names, test_cases, *map(np.concatenate, zip(*answers, strict=True)))
    return replace(result, group=known.group)


def _summarise(
    names: list[str],
    test_cases: list[list[str]],
    truths: Integers,
    predicted: Integers,
    units: Integers,
) -> ProbeResult:
    confusion = np.zeros((len(names), len(names)), np.int64)
    np.add.at(confusion, (truths, predicted), 1)
    totals = confusion.sum(axis=1)
    cases = sum(map(len, test_cases))
    balanced = bounded_mean(mean_over_classes(predicted == truths, truths, units), cases)
    return ProbeResult(
        balanced_accuracy=balanced.value,
        interval=balanced.interval,
        accuracy=float(np.mean(predicted == truths)),
        recall={names[at]: float(confusion[at, at] / totals[at]) for at in totals.nonzero()[0]},
        classes=names,
        confusion=confusion.tolist(),
        tiles=len(truths),
        test_cases=test_cases,
    )


def _read_tiles(
    label: str, seed: int, group: str | None, snapshot: Snapshot, *, will_split: bool = False
) -> _LabelledTiles:
    require_tiles(snapshot)
    if (share := _MOST_TILES / snapshot.tiles.sum()) < 1:
        log.info("Using a random %.2g%% of the tiles in %s.", 100 * share, snapshot.layout.folder)
    random = np.random.default_rng(seed)
    ids = np.concatenate([block[random.random(len(block)) < share] for block in snapshot.blocks()])
    cells = cells_of_tiles(snapshot, ids, Columns(snapshot).require(label))
    labels = np.array(list(map(as_label, cells)), np.str_)
    if missing := np.count_nonzero(labels == ""):
        log.warning("%d tiles have no %s and are left out.", missing, label)
    ids, labels = ids[labels != ""], labels[labels != ""]
    cases = cells_of_tiles(snapshot, ids, "case_id").astype(np.str_)
    owners, places = np.unique(snapshot.owners(ids), return_inverse=True)
    slides = [snapshot.slides[at] for at in owners]
    if will_split:
        require_patients(slides)
    else:
        warn_of_patches_without_case(slides)
    units = linked([slide.case_id for slide in slides], list(map(person_of, slides)))
    if grouping := grouping_of(snapshot, slides, group):
        if group is None:
            require_known_groups(grouping)
        units = linked(units, [grouping.names[slide.slide_id] for slide in slides])
    column = grouping.column if grouping else None
    return _LabelledTiles(snapshot.vectors(ids), labels, cases, units[places], column)


def _read_test_tiles(
    collection: Collection, known: _LabelledTiles, test: Path | str, label: str, seed: int
) -> _LabelledTiles:
    other = Collection(test)
    collection.recipe.require_same_model(other.recipe)
    if changes := other.recipe.tiling_changes(collection.recipe).values():
        log.warning("%s was tiled another way: %s.", other.folder, "; ".join(changes))
    tested = skipping_damaged(other, partial(_read_tiles, label, seed, NO_GROUP))
    if shared := np.intersect1d(known.cases, tested.cases).tolist():
        raise TableError(
            f"These cases are in both collections: {some_names(shared)}. Remove them from one."
        )
    if unknown := sorted(set(tested.labels[Classes(known.labels).numbers(tested.labels) < 0])):
        raise TableError(
            f"{other.folder} has classes that {collection.folder} lacks: {some_names(unknown)}. "
            f"Correct or clear their {label} with `pathembed metadata`."
        )
    return tested


def _drop_classes_of_one_case(known: _LabelledTiles, label: str) -> _LabelledTiles:
    """A class in a single case can be learnt or tested, but not both."""
    classes = np.unique(known.labels).tolist()
    lone = [name for name in classes if len(np.unique(known.cases[known.labels == name])) < 2]
    if len(classes) - len(lone) < 2:
        raise TableError(
            f"A split by case needs two classes of {label} with two cases each, and these have "
            f"one case: {some_names(lone)}. Add cases, or merge classes."
        )
    warn_about("classes have only one case and are left out", lone)
    return known[~np.isin(known.labels, lone)]
