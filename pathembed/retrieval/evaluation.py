"""`evaluate`: how often a collection's ranking puts the query's own diagnosis on top."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from pathembed.errors import CollectionError, Message, UsageError
from pathembed.retrieval.classifier import DiagnosisClassifier
from pathembed.retrieval.differentials import Differentials, read_differentials
from pathembed.retrieval.held_out import (
    LabelledTiles,
    SuggestionScorer,
    SuggestionScores,
    held_out_classifiers,
    labelled_images,
    labelled_tiles,
    whole_rankings,
)
from pathembed.retrieval.novelty import novelty_detector
from pathembed.retrieval.query_encoding import QueryEncoder
from pathembed.retrieval.ranking import space_of
from pathembed.retrieval.search import SearchOptions
from pathembed.stats.retrieval_metrics import Summary, case_means, query_scores, summarise
from pathembed.store.collection import Collection
from pathembed.store.columns import (
    Columns,
    cells_of_slides,
    require_tiles,
)
from pathembed.store.groups import require_patients
from pathembed.store.integrity import skipping_damaged
from pathembed.store.selection import select
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Floats, Integers, Mask, numbered
from pathembed.support.files import as_path
from pathembed.support.text import brief, some_names
from pathembed.tables.cohort import LABEL, Classes, spelling
from pathembed.tables.conditions import Where
from pathembed.tables.reading import column_name
from pathembed.tissue.tile_classes import select_tiles

log = logging.getLogger(__name__)


_PLAIN_FIELDS = (
    "collection",
    "encoder",
    "label",
    "by",
    "k",
    "plain",
    "expand",
    "learn",
    "familiar",
)


@dataclass(frozen=True, kw_only=True, eq=False)
class Evaluation:
    """The result of `evaluate`.

    `overall` and `magnifications` give every category the same weight, and `over_queries` every
    query. `left_out` counts, by category, the queries for which no other case has a right answer.
    `suggestions` scores what `consult` would suggest: for each `query`, and for each whole `slide`.
    `familiar` is the share of a table's images that a consult would find like the collection.
    """

    collection: str
    encoder: str
    label: str
    by: str
    k: int
    plain: bool
    expand: bool
    overall: Summary
    over_queries: Summary
    categories: dict[str, Summary]
    magnifications: dict[str, Summary]
    left_out: dict[str, int]
    acc_by_case: Floats = field(repr=False)
    contents: frozenset[tuple[str, str, str, str]] = field(repr=False)
    learn: str | None = None
    suggestions: dict[str, SuggestionScores] = field(default_factory=dict)
    familiar: float | None = None

    def to_json(self) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if name in _PLAIN_FIELDS}
        return {
            **plain,
            **asdict(self.overall),
            "over_queries": asdict(self.over_queries),
            "categories": {name: asdict(summary) for name, summary in self.categories.items()},
            "magnifications": {
                name: asdict(summary) for name, summary in self.magnifications.items()
            },
            "left_out": self.left_out,
            "suggestions": {unit: asdict(scores) for unit, scores in self.suggestions.items()},
        }

    def __repr__(self) -> str:
        return brief(
            self, "label", "by", "k", mean_acc=self.overall.mean_acc, mean_auc=self.overall.mean_auc
        )


def evaluate(
    collection: Path | str,
    *,
    label: str | None = None,
    queries: Path | str | None = None,
    by: Literal["tile", "case"] = "case",
    k: int = 10,
    differentials: Path | str | None = None,
    plain: bool = False,
    expand: bool = False,
    learn: str | None = None,
    where: Where | None = (),
    triton: str | None = None,
    device: str = "auto",
    repository: Path | str | None = None,
) -> Evaluation:
    """Search with each labelled tile of `queries`, or of the collection itself, and score that.

    A query's own case is left out of its results. `label` is the column of the diagnoses.
    `queries` is a collection, or a table of images or photos, which are encoded where `triton`,
    `device` and `repository` say. `learn` ranks in a space fitted to that column, never with the
    query's case. `where` narrows the collection.
    """
    if by not in ("tile", "case"):
        raise UsageError(Message("{by} takes tile or case, not {!r}.", by))
    options = SearchOptions(k=k, by=by, where=where, plain=plain, expand=expand)
    options.require_one_ranking(learn)
    table, opened = read_differentials(differentials), Collection(collection)
    learn, path = learn and column_name(learn), None if queries is None else as_path(queries)
    with closing(
        QueryEncoder(opened, triton=triton, device=device, repository=repository)
    ) as encoder:
        column, atlas, asked, learnt_classes, familiar = skipping_damaged(
            opened, lambda snapshot: _load(snapshot, path, label, learn, options, encoder)
        )
    classes = Classes([*atlas.labels, *asked.labels])
    classes.warn_of_doubts(column)
    table.check_against(names := classes.names)
    atlas_categories, categories = classes.numbers(atlas.labels), classes.numbers(asked.labels)
    answerable = _answerable(atlas, atlas_categories, asked, categories)
    counts = np.bincount(categories[~answerable], minlength=len(names)).tolist()
    left_out = {name: count for name, count in zip(names, counts, strict=True) if count}
    _check_design(opened, atlas, asked, left_out, by=by, k=k)
    chosen = np.flatnonzero(answerable)
    related = _related(names, table)
    scores = np.empty((len(asked), 4))
    suggestion_scorer, groups = SuggestionScorer(asked, categories), []
    if len(np.unique(atlas_categories)) > 1:
        groups = list(held_out_classifiers(atlas, atlas_categories, asked, categories, chosen))
    for group in groups:
        suggestion_scorer.add(*group)
    rankings = whole_rankings(atlas, asked, chosen, by=by, expand=expand)
    if learn:
        ranked_classes = atlas_categories
        if learnt_classes is not None:
            ranked_classes = learnt_classes
            groups = list(held_out_classifiers(atlas, ranked_classes, asked, categories, chosen))
        if sum(len(queries) for queries, _ in groups) < len(chosen):
            raise CollectionError(f"Learning needs two diagnoses in {learn}, and several cases.")
        rankings = _learned_rankings(atlas, ranked_classes, asked, groups, by=by, expand=expand)
    for query, ranked in rankings:
        category, found = categories[query], atlas_categories[ranked]
        scores[query] = query_scores(found == category, np.isin(found[:k], related[category]))
    scores, categories = scores[chosen], categories[chosen]
    cases = numbered(asked.case_ids[chosen])
    scales = asked.magnifications[chosen]

    def summary(rows: Any) -> Summary:
        return summarise(scores[rows], categories[rows], cases[rows], k)

    return Evaluation(
        collection=str(collection),
        encoder=opened.recipe.encoder,
        label=column,
        by=by,
        k=k,
        plain=plain,
        expand=expand,
        overall=summary(slice(None)),
        over_queries=summarise(scores, np.zeros_like(categories), cases, k),
        categories={
            names[category]: summary(categories == category) for category in np.unique(categories)
        },
        magnifications={
            scale: summary(scales == scale)
            for scale in sorted(
                set(scales) - {""}, key=lambda text: (len(text.split(".")[0]), text)
            )
        },
        left_out=left_out,
        learn=learn or None,
        suggestions=suggestion_scorer.scores(),
        familiar=familiar,
        acc_by_case=case_means(scores[:, 1], cases),
        contents=frozenset(
            (role, *facts)
            for role, tiles in (("atlas", atlas), ("query", asked))
            for facts in zip(tiles.slide_ids, tiles.case_ids, tiles.labels, strict=True)
        ),
    )


class _Loaded(NamedTuple):
    """The collection's tiles (`atlas`) and the queries (`asked`), labelled by `column`.

    `learnt_classes` are the classes to learn from, if they come from another column than that.
    """

    column: str
    atlas: LabelledTiles
    asked: LabelledTiles
    learnt_classes: Integers | None
    familiar: float | None


def _load(
    snapshot: Snapshot,
    queries: Path | None,
    label: str | None,
    learn: str | None,
    options: SearchOptions,
    encoder: QueryEncoder,
) -> _Loaded:
    require_tiles(snapshot)
    columns, space = Columns(snapshot), space_of(snapshot, plain=options.plain)
    column = columns.label(label, learn) or columns.require(LABEL)
    atlas, owners = labelled_tiles(select_tiles(snapshot, options.conditions), column, space)
    asked, learnt_classes, familiar = atlas, None, None
    if learn and learn != column:
        cells = cells_of_slides(snapshot, columns.require(learn))
        learnt_classes = Classes(cells).numbers(cells)[owners]
    if queries is None:
        require_patients(snapshot.slides[at] for at in np.unique(owners))
    elif queries.is_file():
        asked, parts = labelled_images(queries, column, encoder, space)
        if detector := novelty_detector(snapshot):
            seen = (part for part in parts if not part.blank)
            known = sum(detector.knows(part.vectors, photo=part.view.photo) for part in seen)
            familiar = known / len(parts)
    else:
        other = Collection(queries)
        snapshot.recipe.require_same_model(other.recipe)

        def read(theirs: Snapshot) -> LabelledTiles:
            require_tiles(theirs)
            return labelled_tiles(select(theirs, ()), Columns(theirs).require(column), space)[0]

        asked = skipping_damaged(other, read)
    return _Loaded(column, atlas, asked, learnt_classes, familiar)


def _learned_rankings(
    atlas: LabelledTiles,
    classes: Integers,
    asked: LabelledTiles,
    groups: Sequence[tuple[Integers, DiagnosisClassifier]],
    *,
    by: str,
    expand: bool,
) -> Iterator[tuple[int, Integers]]:
    for queries, classifier in groups:
        stored = replace(atlas, vectors=classifier.project(atlas.vectors, classes))
        projected = replace(asked, vectors=classifier.project(asked.vectors))
        yield from whole_rankings(stored, projected, queries, by=by, expand=expand)


def _answerable(
    atlas: LabelledTiles, atlas_categories: Integers, asked: LabelledTiles, categories: Integers
) -> Mask:
    """Whether another case has each query's category."""
    cases = defaultdict(set)
    for category, case_id in zip(atlas_categories.tolist(), atlas.case_ids, strict=True):
        cases[category].add(case_id)
    pairs = zip(categories.tolist(), asked.case_ids, strict=True)
    return np.array([len(cases[category]) > (own in cases[category]) for category, own in pairs])


def _related(names: Sequence[str], table: Differentials) -> list[list[int]]:
    """For each category, its own number and those of its differentials."""
    numbers = {spelling(name): at for at, name in enumerate(names)}
    return [
        [at, *(numbers[other] for other in table.pairs.get(name, ()) if other in numbers)]
        for name, at in numbers.items()
    ]


def _check_design(
    collection: Collection,
    atlas: LabelledTiles,
    asked: LabelledTiles,
    left_out: dict[str, int],
    *,
    by: str,
    k: int,
) -> None:
    """Refuse an evaluation in which nothing can be scored, and warn of one that says little."""
    names, count = some_names(list(left_out)), sum(left_out.values())
    if count == len(asked):
        raise CollectionError(
            f"Nothing can be scored: no query's category ({names}) is in a case of "
            f"{collection.folder} other than its own. A category needs two cases or more."
        )
    if count:
        log.warning(
            "%d queries are left out, as no case but their own has their category: %s.",
            count,
            names,
        )
    cases = set(atlas.case_ids)
    if by == "case" and len(cases) - cases.issuperset(asked.case_ids) <= k:
        log.warning(
            Message(
                "With only {} cases, the top {} holds them all. Try {by:tile}, or a smaller {k}.",
                len(cases),
                k,
            )
        )
