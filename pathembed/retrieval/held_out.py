"""For `evaluate`: labelled queries, and their rankings without their own case or hospital."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pathembed.errors import CollectionError, Message, TableError, UsageError
from pathembed.remote.locations import without_secrets
from pathembed.retrieval.queries import QueryImage
from pathembed.retrieval.query_encoding import QueryEncoder
from pathembed.retrieval.ranking import EXPANSION_TILES, expanded
from pathembed.store.columns import ID_COLUMNS, cells_of_tiles
from pathembed.store.groups import Grouping
from pathembed.store.selection import Selection
from pathembed.support.arrays import (
    Floats,
    Integers,
    Mask,
    Texts,
    Vectors,
    evenly,
    numbered,
    unit_rows,
)
from pathembed.support.text import some_names, warn_about
from pathembed.tables.cells import as_label
from pathembed.tables.cohort import HOSPITAL, hospital_of, label_column, patient_of, spelling
from pathembed.tables.joining import path_in_table
from pathembed.tables.reading import Table

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 8192
_SCORES_AT_ONCE = 8 << 20
_MOST_TILES, _MOST_PAIRS = 200_000, 500_000_000


@dataclass(frozen=True, kw_only=True)
class LabelledTiles:
    """Unit vectors, listed by slide id and row, with what is known of each.

    A photo that is cut into tiles is one entry, with several vectors. `counts` says how many.
    `samples`, `photo` and `blank` are as in a query. An entry finds no other of its group: that is
    its hospital if hospitals are held out, and else its case.
    """

    vectors: Vectors
    counts: Integers
    samples: Floats
    photo: Mask
    blank: Mask
    slide_ids: Texts
    case_ids: Texts
    groups: Texts
    labels: Texts
    magnifications: Texts

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, entries: Integers) -> "LabelledTiles":
        facts = {name: cells[entries] for name, cells in vars(self).items() if name != "vectors"}
        return LabelledTiles(vectors=self.vectors[self.rows_of(entries)], **facts)

    def rows_of(self, entries: Integers) -> Integers:
        """The rows of `vectors` that belong to these entries."""
        counts = self.counts[entries]
        shifts = np.cumsum(self.counts)[entries] - np.cumsum(counts)
        return np.asarray(np.arange(counts.sum()) + np.repeat(shifts, counts))


def labelled_tiles(
    selection: Selection, column: str, grouping: Grouping | None = None
) -> tuple[LabelledTiles, Integers]:
    """The selected tiles that have a value in `column`, and their ids."""
    snapshot, ids = selection.snapshot, selection.ids()
    folder = snapshot.layout.folder
    if not len(ids):
        raise CollectionError(f"No tile of {folder} meets the filters.")
    if len(ids) > _MOST_TILES:
        owners, total = snapshot.owners(ids), len(ids)
        # Every slide stays in the sample, and of patches every case.
        units = np.where(snapshot.tiles[owners] > 1, owners, -1 - snapshot.cases[owners])
        ids = ids[_share_of_each(units, _MOST_TILES / total)]
        log.info("Of the %d tiles of %s, an even %d are used.", total, folder.name, len(ids))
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
        vectors[places[part]] = unit_rows(snapshot.vectors(ids[part]))
    slides, cases, scales = (
        cells_of_tiles(snapshot, ids, name)[order] for name in (*ID_COLUMNS, "magnification")
    )
    groups = cases
    if grouping:
        names = [spelling(grouping.names.get(slide.slide_id, "")) for slide in snapshot.slides]
        groups = np.array(names, object)[snapshot.owners(ids)[order]]
    tiles = LabelledTiles(
        vectors=vectors,
        counts=np.ones(len(ids), np.int64),
        samples=np.ones(len(ids)),
        photo=np.zeros(len(ids), bool),
        blank=np.zeros(len(ids), bool),
        slide_ids=slides,
        case_ids=cases,
        groups=groups,
        labels=labels[order],
        magnifications=scales,
    )
    return tiles, ids[order]


def searched_with(asked: LabelledTiles, categories: Integers, stored: int) -> Mask:
    """The queries to rank `stored` tiles for: all, or some of each category in each case."""
    units = numbered(asked.case_ids) * (categories.max() + 1) + categories
    chosen = _share_of_each(units, _MOST_PAIRS / stored / len(asked.vectors))
    if not chosen.all():
        log.info("Of the %d queries, an even %d are searched with.", len(chosen), chosen.sum())
    return chosen


def _share_of_each(units: Integers, share: float) -> Mask:
    """Mark an evenly spread `share` of each unit's rows, and at least one."""
    order, chosen = np.argsort(units, kind="stable"), np.zeros(len(units), bool)
    for rows in np.split(order, np.flatnonzero(np.diff(units[order])) + 1):
        chosen[rows[evenly(len(rows), max(1, round(share * len(rows))))]] = True
    return chosen


def labelled_images(
    table: Table, column: str, across: str | None, encoder: QueryEncoder
) -> LabelledTiles:
    """The images of a table, each cropped and cut as a search would."""
    name = column if column in table.columns else label_column(table.columns)
    if name is None:
        raise TableError(f"{table.path} needs a column {column}, with each image's diagnosis.")
    images, facts, unlabelled = [], [], []
    for line, row in zip(table.lines, table.rows, strict=True):
        path, place = without_secrets("path", row["path"]), f"{table.path}, line {line}"
        if not (label := as_label(row[name])):
            unlabelled.append(path)
            continue
        try:
            image = QueryImage(
                path_in_table(table, row["path"]), None, as_label(row.get("objective", ""))
            )
        except UsageError as error:
            raise TableError(
                f"{place}: the objective {row['objective']!r} is no number."
            ) from error
        case_id = group = patient_of(path, row)
        if across:
            group = hospital_of(row, case_id) if across == HOSPITAL else row.get(across, "")
            if not (group := spelling(as_label(group))):
                raise TableError(Message("{} has no {}, which {across} needs.", place, across))
        images.append(image)
        facts.append((path, case_id, group, label, f"{image.power:g}" if image.power else ""))
    warn_about(f"images have no {name}, and are left out", unlabelled)
    if not images:
        raise TableError(f"{table.path} lists no image with a {name}.")
    if all(path == case_id for path, case_id, *_ in facts):
        log.warning("%s has no case_id, so an image may find its own case.", table.path.name)
    parts = list(map(encoder.of_image, images))
    paths, cases, groups, labels, scales = np.array(facts, object).T
    return LabelledTiles(
        vectors=unit_rows(np.concatenate([part.vectors for part in parts])),
        counts=np.array([len(part.vectors) for part in parts]),
        samples=np.array([part.samples for part in parts], float),
        photo=np.array([part.view.photo for part in parts]),
        blank=np.array([part.blank for part in parts]),
        slide_ids=paths,
        case_ids=cases,
        groups=groups,
        labels=labels,
        magnifications=scales,
    )


def shared_numbers(ours: Texts, theirs: Texts) -> list[Integers]:
    """Both lists of names as numbers, with the same number for the same name."""
    return np.split(numbered(np.concatenate([ours, theirs]).astype(str)), [len(ours)])


def whole_rankings(
    atlas: LabelledTiles, asked: LabelledTiles, *, by: str, expand: bool
) -> Iterator[Integers]:
    """For each of the `asked`, the rows of other cases and groups, best first.

    The vectors must have been projected. By case, each case appears once, as its best row.
    """
    cases, own_cases = shared_numbers(atlas.case_ids, asked.case_ids)
    groups, own_groups = shared_numbers(atlas.groups, asked.groups)

    def of_others(query: int, rows: Integers) -> Integers:
        return rows.compress(
            (cases[rows] != own_cases[query]) & (groups[rows] != own_groups[query])
        )

    rows_by_case = np.argsort(cases, kind="stable")
    starts = np.flatnonzero(np.diff(cases[rows_by_case], prepend=-1))
    step = max(1, _SCORES_AT_ONCE // len(atlas) // int(asked.counts.max()))
    for start in range(0, len(asked), step):
        block = np.arange(start, min(start + step, len(asked)))
        vectors, counts = asked.vectors[asked.rows_of(block)], asked.counts[block]
        if expand:
            for at, (query, scores) in enumerate(
                zip(np.repeat(block, counts).tolist(), vectors @ atlas.vectors.T, strict=True)
            ):
                nearest = of_others(query, _places(np.sort(_sort_keys(scores))))[:EXPANSION_TILES]
                vectors[at] = expanded(vectors[at], atlas.vectors[nearest])
        cosines = np.split(vectors @ atlas.vectors.T, np.cumsum(counts)[:-1])
        for query, each in zip(block.tolist(), cosines, strict=True):
            keys = _sort_keys(each.max(axis=0))
            if by == "tile":
                rows = _places(np.sort(keys))
            else:
                best = _places(np.minimum.reduceat(keys[rows_by_case], starts))
                means = np.maximum.reduceat(each[:, rows_by_case], starts, axis=1).mean(axis=0)
                rows = best[np.argsort(-means, kind="stable")]
            yield of_others(query, rows)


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
