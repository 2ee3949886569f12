"""For `evaluate`: ranking labelled tiles and suggesting diagnoses, without a query's own case."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pathembed.errors import CollectionError, TableError
from pathembed.retrieval.classifier import (
    DiagnosisClassifier,
    balanced_sample,
    class_weights,
    tiles_per_class,
)
from pathembed.retrieval.queries import MOST_STORED_TILES, QueryImage
from pathembed.retrieval.query_encoding import QueryEncoder, QueryPart
from pathembed.retrieval.ranking import EXPANSION_TILES, Space, expanded
from pathembed.stats.folds import assign_folds
from pathembed.store.columns import (
    ID_COLUMNS,
    cells_of_tiles,
)
from pathembed.store.selection import Selection
from pathembed.support.arrays import Integers, Texts, Vectors, evenly, numbered
from pathembed.support.text import some_names, warn_about
from pathembed.tables.cells import as_label, number
from pathembed.tables.cohort import label_column, patient_of
from pathembed.tables.joining import path_in_table
from pathembed.tables.reading import read_table

log = logging.getLogger(__name__)


_ROWS_AT_ONCE = 8192
_SCORES_AT_ONCE = 8 << 20
_FOLDS = 10
_BINS = 10


@dataclass(frozen=True)
class LabelledTiles:
    """Projected vectors, listed by slide id and row, with what is known of each.

    A photo that is cut into tiles is one entry, with several vectors. `counts` says how many.
    """

    vectors: Vectors
    counts: Integers
    slide_ids: Texts
    case_ids: Texts
    labels: Texts
    magnifications: Texts

    def __len__(self) -> int:
        return len(self.counts)

    def rows_of(self, entries: Integers) -> Integers:
        """The rows of `vectors` that belong to these entries."""
        if len(self.vectors) == len(self):
            return entries
        ends = np.cumsum(self.counts)
        return np.concatenate([np.arange(ends[at] - self.counts[at], ends[at]) for at in entries])


def labelled_tiles(
    selection: Selection, column: str, space: Space
) -> tuple[LabelledTiles, Integers]:
    """The selected tiles that have a value in `column`, and the position of each one's slide."""
    snapshot, ids = selection.snapshot, selection.ids()
    folder = snapshot.layout.folder
    if not len(ids):
        raise CollectionError(f"No tile of {folder} meets the filters.")
    labels = np.array(list(map(as_label, cells_of_tiles(snapshot, ids, column))), object)
    if (unlabelled := labels == "").all():
        raise CollectionError(
            f"No tile of {folder} has a {column}. `pathembed metadata TABLE` adds it."
        )
    if unlabelled.any():
        log.warning(
            "%d of the %d tiles of %s have no %s and are left out. They are in: %s.",
            *(unlabelled.sum(), len(ids), folder.name, column),
            some_names(sorted(set(cells_of_tiles(snapshot, ids[unlabelled], "slide_id")))),
        )
    ids, labels = ids[~unlabelled], labels[~unlabelled]
    # Ties are broken by slide id and row, as in a search.
    order = np.argsort(snapshot.places_of(ids))
    vectors, places = np.empty((len(ids), snapshot.recipe.dim), np.float32), np.argsort(order)
    for start in range(0, len(ids), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        vectors[places[part]] = space.project(snapshot.vectors(ids[part]))
    slides, cases, scales = (
        cells_of_tiles(snapshot, ids, name)[order] for name in (*ID_COLUMNS, "magnification")
    )
    tiles = LabelledTiles(
        vectors, np.ones(len(ids), np.int64), slides, cases, labels[order], scales
    )
    return tiles, snapshot.owners(ids)[order]


def labelled_images(
    path: Path, column: str, encoder: QueryEncoder, space: Space
) -> tuple[LabelledTiles, list[QueryPart]]:
    """The images of a table, each cropped and cut as a search would."""
    table = read_table(path, needs=["path"])
    name = column if column in table.columns else label_column(table.columns)
    if name is None:
        raise TableError(f"{path} needs a column named {column}, with each image's diagnosis.")
    parts, facts, unlabelled = [], [], []
    for line, row in zip(table.lines, table.rows, strict=True):
        if not (label := as_label(row[name])):
            unlabelled.append(row["path"])
            continue
        written = as_label(row.get("objective", "")).rstrip("x×X ")
        if written and not 0 < number(written) < np.inf:
            raise TableError(f"{path}, line {line}: the objective {written!r} is not a number.")
        image = QueryImage(
            path_in_table(table, row["path"]), None, number(written) if written else None
        )
        parts.append(encoder.of_image(image))
        facts.append((row["path"], patient_of(row["path"], row), label, written))
    warn_about(f"images have no {name}, and are left out", unlabelled)
    if not parts:
        raise TableError(f"{path} lists no image with a {name}.")
    if all(image == case for image, case, *_ in facts):
        log.warning("%s has no case_id, so an image may find its own case.", path.name)
    vectors = space.project(np.concatenate([part.vectors for part in parts]))
    counts = np.array([len(part.vectors) for part in parts])
    return LabelledTiles(vectors, counts, *np.array(facts, object).T), parts


def whole_rankings(
    atlas: LabelledTiles, asked: LabelledTiles, queries: Integers, *, by: str, expand: bool
) -> Iterator[tuple[int, Integers]]:
    """For each of the `queries` among `asked`, the atlas's rows in other cases, best first.

    By case, each case appears once, as its best row.
    """
    case_ids, cases = np.unique(atlas.case_ids, return_inverse=True)
    numbers = {case_id: number for number, case_id in enumerate(case_ids)}
    rows_by_case = np.argsort(cases, kind="stable")
    starts = np.searchsorted(cases[rows_by_case], np.arange(len(case_ids)))
    step = max(1, _SCORES_AT_ONCE // len(atlas) // int(asked.counts.max()))
    for start in range(0, len(queries), step):
        block = queries[start : start + step]
        vectors, counts = asked.vectors[asked.rows_of(block)], asked.counts[block]
        own = [numbers.get(case_id, -1) for case_id in asked.case_ids[block]]
        if expand:
            for at, (case, scores) in enumerate(
                zip(np.repeat(own, counts), vectors @ atlas.vectors.T, strict=True)
            ):
                rows = _places(np.sort(_sort_keys(scores)))
                nearest = rows[cases[rows] != case][:EXPANSION_TILES]
                vectors[at] = expanded(vectors[at], atlas.vectors[nearest])
        cosines = np.split(vectors @ atlas.vectors.T, np.cumsum(counts)[:-1])
        for query, case, each in zip(block, own, cosines, strict=True):
            keys = _sort_keys(each.max(axis=0))
            if by == "tile":
                rows = _places(np.sort(keys))
            else:
                best = _places(np.minimum.reduceat(keys[rows_by_case], starts))
                means = np.maximum.reduceat(each[:, rows_by_case], starts, axis=1).mean(axis=0)
                rows = best[np.argsort(-means, kind="stable")]
            yield int(query), rows[cases[rows] != case]


def _sort_keys(scores: Vectors) -> Integers:
    """Integers whose rising order is that of falling score, with ties in order of position.

    NumPy sorts these ten times as fast as it makes a stable `argsort` of the scores.
    """
    bits = (0 - scores).view(np.int32)
    # The bits of negative floats count down where integers count up.
    rising = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return np.asarray(rising.astype(np.int64) << 32 | np.arange(len(scores)))


def _places(keys: Integers) -> Integers:
    """The positions that `_sort_keys` packed into its keys."""
    return keys & 0xFFFFFFFF


def held_out_classifiers(
    atlas: LabelledTiles,
    classes: Integers,
    asked: LabelledTiles,
    truths: Integers,
    queries: Integers,
) -> Iterator[tuple[Integers, DiagnosisClassifier]]:
    """The `queries` in groups, each with a classifier that has seen none of their cases."""
    cases = numbered([*atlas.case_ids, *asked.case_ids])
    stored, theirs = cases[: len(atlas)], cases[len(atlas) :][queries]
    count, folds = max(classes.max(), truths.max()) + 1, np.zeros(len(queries), np.int64)
    if (shared := np.isin(theirs, stored)).any():
        folds[shared] = assign_folds(theirs[shared], truths[queries][shared], _FOLDS)
    for fold in np.unique(folds):
        rows = np.flatnonzero(~np.isin(stored, theirs[folds == fold]) & (classes >= 0))
        if not len(rows):
            continue
        rows = rows[balanced_sample(classes[rows], tiles_per_class(len(np.unique(classes[rows]))))]
        yield (
            queries[folds == fold],
            DiagnosisClassifier.fit(atlas.vectors[rows], classes[rows], stored[rows], count),
        )


@dataclass(frozen=True, kw_only=True)
class SuggestionScores:
    """How good the suggestions for some `queries` were. Every diagnosis weighs the same.

    `top1` and `top3` are the shares whose diagnosis is suggested first, or among the first three.
    `confidence` is the first suggestion's mean probability, and `calibration_error` the mean gap
    between that and being right, in ten bins. `brier` is the squared error of all probabilities.
    """

    top1: float
    top3: float
    confidence: float
    calibration_error: float
    brier: float
    queries: int

    @classmethod
    def of(cls, probabilities: Vectors, classes: Integers) -> "SuggestionScores":
        weights, rows = class_weights(classes), np.arange(len(classes))
        order = np.argsort(-probabilities, axis=1, kind="stable")
        right, sure = order[:, 0] == classes, probabilities.max(axis=1)
        bins = np.minimum((sure * _BINS).astype(int), _BINS - 1)
        errors = np.square(probabilities).sum(axis=1) - 2 * probabilities[rows, classes] + 1
        return cls(
            top1=float(weights @ right),
            top3=float(weights @ (order[:, :3] == classes[:, None]).any(axis=1)),
            confidence=float(weights @ sure),
            calibration_error=float(np.abs(np.bincount(bins, weights * (sure - right))).sum()),
            brier=float(weights @ errors),
            queries=len(classes),
        )


class SuggestionScorer:
    """Gathers the probabilities of each query, and of each slide whose tiles have one diagnosis."""

    def __init__(self, asked: LabelledTiles, truths: Integers) -> None:
        self._asked, self._truths = asked, truths
        self._found: dict[str, list[tuple[Vectors, Integers]]] = {"query": [], "slide": []}

    def add(self, queries: Integers, classifier: DiagnosisClassifier) -> None:
        asked, truths = self._asked, self._truths[queries]
        each = classifier.evidence(asked.vectors[asked.rows_of(queries)])
        evidence = _means(each, asked.counts[queries])
        self._found["query"].append((classifier.probabilities(evidence), truths))
        # The tiles of a slide are next to each other in `asked`.
        names = asked.slide_ids[queries]
        for rows in np.split(np.arange(len(names)), np.flatnonzero(names[1:] != names[:-1]) + 1):
            if len(rows) > 1 and len(set(truths[rows])) == 1:
                rows = rows[evenly(len(rows), MOST_STORED_TILES)]
                odds = classifier.probabilities(evidence[rows].mean(axis=0), len(rows))
                self._found["slide"].append((odds[None], truths[rows[:1]]))

    def scores(self) -> dict[str, SuggestionScores]:
        return {
            unit: SuggestionScores.of(*map(np.concatenate, zip(*found, strict=True)))
            for unit, found in self._found.items()
            if found
        }


def _means(values: Vectors, counts: Integers) -> Vectors:
    sums = np.add.reduceat(values, np.cumsum(counts) - counts)
    return np.asarray(sums / counts[:, None], np.float32)
