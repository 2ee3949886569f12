"""`evaluate`: how often a search, and a consult, find a query's diagnosis in other cases."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pathembed.errors import CollectionError, Message, Option, UsageError
from pathembed.retrieval.differentials import Differentials, read_differentials
from pathembed.retrieval.evaluation_results import Evaluation, write_evaluations
from pathembed.retrieval.held_out import (
    LabelledTiles,
    labelled_images,
    labelled_tiles,
    searched_with,
    shared_numbers,
    whole_rankings,
)
from pathembed.retrieval.learning import Learner
from pathembed.retrieval.query_encoding import QueryEncoder
from pathembed.retrieval.ranking import Space, space_of
from pathembed.retrieval.search import SearchOptions
from pathembed.retrieval.suggestion_scores import SuggestionScorer
from pathembed.stats.folds import assign_folds
from pathembed.stats.retrieval_metrics import Summary, case_means, query_scores, summarise
from pathembed.store.collection import Collection
from pathembed.store.columns import Columns, require_tiles
from pathembed.store.groups import Grouping, grouping_of, require_patients
from pathembed.store.integrity import skipping_damaged
from pathembed.store.selection import Selection, select
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Floats, Integers, Mask, numbered
from pathembed.support.files import as_path
from pathembed.support.text import some_names, warn_about
from pathembed.tables.cohort import LABEL, NO_GROUP, Classes, spelling
from pathembed.tables.conditions import Where
from pathembed.tables.joining import AnyTable, read_any_table
from pathembed.tables.reading import Table, column_name
from pathembed.tissue.tile_classes import select_tiles

log = logging.getLogger(__name__)

_FOLDS = 10


def evaluate(
    collection: Path | str,
    *,
    label: str | None = None,
    queries: "AnyTable | None" = None,
    by: Literal["tile", "case"] = "case",
    k: int = 10,
    differentials: Path | str | None = None,
    plain: bool = False,
    expand: bool = False,
    learn: str | None = None,
    where: Where | None = (),
    across: str | None = None,
    group: str | None = None,
    html: Path | str | None = None,
    csv: Path | str | None = None,
    triton: str | None = None,
    device: str = "auto",
    repository: Path | str | None = None,
) -> Evaluation:
    """Score a search and a consult with each labelled tile of `queries`, or of the collection.

    `label` is the column of the diagnoses. `queries` is a collection, or a table or DataFrame of
    images, which are encoded where `triton`, `device` and `repository` say. `learn` ranks in a
    space fitted to that column. `where` narrows the collection. `html` and `csv` are written.

    A query's own case is neither found nor learnt from, and nor is its own value of the column
    `across`. For the collection's own tiles that is the hospital, unless `group` is "none".
    """
    if by not in ("tile", "case"):
        raise UsageError(Message("{by} takes tile or case, not {!r}.", by))
    options = SearchOptions(
        k=k, by=by, where=where, plain=plain, expand=expand, label=label, across=across, group=group
    )
    options.require_one_ranking(learn)
    table, opened = read_differentials(differentials), Collection(collection)
    source: Table | Collection | None = None
    if isinstance(queries, PathLike | str) and not as_path(queries).is_file():
        source = Collection(queries)
        opened.recipe.require_same_model(source.recipe)
    elif queries is not None:
        source = read_any_table(queries, needs=["path"])
    learn = column_name(learn) if learn else None
    with closing(
        QueryEncoder(opened, triton=triton, device=device, repository=repository)
    ) as encoder:
        trial = partial(_Trial, source=source, learn=learn, options=options, encoder=encoder)
        found = skipping_damaged(opened, lambda state: trial(state).run(str(collection), table))
    write_evaluations([found], html=html, csv=csv)
    return found


class _Trial:
    """The collection's labelled tiles (`atlas`) and the queries (`asked`), in one snapshot."""

    def __init__(
        self,
        snapshot: Snapshot,
        source: Table | Collection | None,
        learn: str | None,
        options: SearchOptions,
        encoder: QueryEncoder,
    ) -> None:
        require_tiles(snapshot)
        self._snapshot, self._options, self._encoder = snapshot, options, encoder
        self._source, columns = source, Columns(snapshot)
        self._column = columns.label(options.label, learn) or columns.require(LABEL)
        self._learner = Learner.of(snapshot, self._column, options.group, options.across)
        self._learn = learn and columns.require(learn)
        self._selection = select_tiles(snapshot, options.conditions)
        self._grouping = self._held_out_grouping()
        self._across = self._grouping.column if self._grouping else None
        self._selection = _with_a_group(self._selection, self._grouping)
        self._atlas, self._ids = labelled_tiles(self._selection, self._column, self._grouping)
        if isinstance(source, Table):
            self._asked = labelled_images(source, self._column, self._across, encoder)
        elif source:
            self._asked = skipping_damaged(source, self._tiles_of_another)
        else:
            require_patients(snapshot.slides[at] for at in np.unique(snapshot.owners(self._ids)))
            self._asked = self._atlas

    def _held_out_grouping(self) -> Grouping | None:
        """Queries from elsewhere meet the whole collection, as in a consult, unless told not to."""
        options, labelled = self._options, self._learner.labels.labelled_slides()
        if self._source and not options.across:
            return None
        slides = [self._snapshot.slides[at] for at in labelled if self._selection.wanted[at]]
        return grouping_of(self._snapshot, slides, options.across or options.group)

    def _tiles_of_another(self, snapshot: Snapshot) -> LabelledTiles:
        require_tiles(snapshot)
        grouping = grouping_of(snapshot, snapshot.slides, self._across or NO_GROUP)
        column = Columns(snapshot).require(self._column)
        return labelled_tiles(_with_a_group(select(snapshot, ()), grouping), column, grouping)[0]

    def run(self, name: str, differentials: Differentials) -> Evaluation:
        atlas, asked, options, learner = self._atlas, self._asked, self._options, self._learner
        classes = Classes([*atlas.labels, *asked.labels])
        classes.warn_of_doubts(self._column)
        differentials.check_against(names := classes.names)
        stored, categories = classes.numbers(atlas.labels), classes.numbers(asked.labels)
        answerable = _answerable(atlas, stored, asked, categories)
        counts = np.bincount(categories[~answerable], minlength=len(names)).tolist()
        left_out = {name: count for name, count in zip(names, counts, strict=True) if count}
        self._check_design(left_out)
        truths = np.where(answerable, learner.labels.classes.numbers(asked.labels), -1)
        scorer = SuggestionScorer(asked, categories, truths, len(learner.labels.names))
        related, scores, longest = _related(names, differentials), np.empty((len(asked), 4)), 0
        ranked = answerable & searched_with(asked, categories, len(atlas))
        for queries, learnt_from in self._folds(categories):
            scorer.add(queries, learner.classifier(learnt_from, self._encoder))
            for query, rows in self._rankings(queries[ranked[queries]], learnt_from):
                category, found = categories[query], stored[rows]
                top = np.isin(found[: options.k], related[category])
                scores[query], longest = (
                    query_scores(found == category, top),
                    max(longest, len(rows)),
                )
        if longest <= options.k:
            scores[:, 1:] = np.nan
            cause = f"The top {options.k} holds every {options.by}, so only Mean-AUC is given"
            other = Message(", or {by:tile}") if options.by == "case" else ""
            log.warning(Message("{}. Try a smaller {k}{}.", cause, other))
        has_choice = len(np.unique(stored)) > 1
        return Evaluation(
            collection=name,
            encoder=self._snapshot.recipe.encoder,
            label=self._column,
            by=options.by,
            k=options.k,
            plain=options.plain,
            expand=options.expand,
            learn=self._learn,
            across=self._across,
            left_out=left_out,
            suggestions=scorer.scores() if has_choice else {},
            familiar=scorer.familiar_share() if has_choice and self._source else None,
            contents=frozenset(
                (role, *facts)
                for role, tiles in (("atlas", atlas), ("query", asked))
                for facts in zip(tiles.slide_ids, tiles.case_ids, tiles.labels, strict=True)
            ),
            **self._summaries(scores[ranked], categories[ranked], ranked, names),
        )

    def _folds(self, categories: Integers) -> Iterator[tuple[Integers, Selection]]:
        """The queries in groups, each with the part of the collection that may be learnt from."""
        atlas, asked, snapshot = self._atlas, self._asked, self._snapshot
        cases, own_cases = shared_numbers(atlas.case_ids, asked.case_ids)
        groups, own_groups = shared_numbers(atlas.groups, asked.groups)
        folds, owners = np.full(len(asked), -1), snapshot.owners(self._ids)
        if (shared := np.isin(own_cases, cases) | np.isin(own_groups, groups)).any():
            folds[shared] = assign_folds(own_groups[shared], categories[shared], _FOLDS)
        for fold in np.unique(folds):
            queries, wanted = np.flatnonzero(folds == fold), self._selection.wanted.copy()
            held_out = np.isin(cases, own_cases[queries]) | np.isin(groups, own_groups[queries])
            wanted[np.isin(snapshot.cases, snapshot.cases[owners[held_out]])] = False
            yield queries, replace(self._selection, wanted=wanted)

    def _rankings(
        self, queries: Integers, learnt_from: Selection
    ) -> Iterator[tuple[int, Integers]]:
        if not len(queries):
            return
        atlas, asked, space = self._atlas, self._asked[queries], self._space(learnt_from)
        atlas = replace(atlas, vectors=space.project_stored(atlas.vectors, self._ids))
        asked = replace(asked, vectors=space.project(asked.vectors))
        options = self._options
        found = whole_rankings(atlas, asked, by=options.by, expand=options.expand)
        yield from zip(queries.tolist(), found, strict=True)

    def _space(self, learnt_from: Selection) -> Space:
        if self._options.plain:
            return space_of(self._snapshot, plain=True)
        if not self._learn:
            return self._learner.usual_space(learnt_from)
        learner = Learner.of(self._snapshot, self._learn, self._options.group, self._options.across)
        if not (classifier := learner.classifier(learnt_from, self._encoder)):
            raise CollectionError(
                f"Learning needs two diagnoses in {self._learn}, and several cases."
            )
        return learner.learned_space(classifier)

    def _summaries(
        self, scores: Floats, categories: Integers, chosen: Mask, names: Sequence[str]
    ) -> dict[str, Any]:
        asked, k = self._asked, self._options.k
        cases, groups = numbered(asked.case_ids[chosen]), numbered(asked.groups[chosen])
        units, scales = groups if groups.any() else cases, asked.magnifications[chosen]

        def summary(rows: Any, kinds: Integers = categories) -> Summary:
            return summarise(scores[rows], kinds[rows], cases[rows], k, units[rows])

        in_order = sorted(set(scales) - {""}, key=lambda text: (len(text.split(".")[0]), text))
        return {
            "overall": summary(slice(None)),
            "over_queries": summary(slice(None), np.zeros_like(categories)),
            "categories": {names[at]: summary(categories == at) for at in np.unique(categories)},
            "magnifications": {scale: summary(scales == scale) for scale in in_order},
            "acc_by_case": case_means(scores[:, 1], cases),
        }

    def _warn_of_little_left(self) -> None:
        of_cases = dict(zip(self._atlas.case_ids, self._atlas.groups, strict=True))
        sizes = Counter(of_cases.values())
        if self._across and (len(sizes) == 2 or max(sizes.values()) > len(of_cases) / 2):
            log.warning(
                "Without its largest %s, the collection has %d of its %d cases to learn from. A "
                "consult learns from all, and so is likely to refuse fewer queries.",
                *(self._across, len(of_cases) - max(sizes.values()), len(of_cases)),
            )

    def _check_design(self, left_out: dict[str, int]) -> None:
        """Refuse an evaluation in which nothing can be scored."""
        names, count = some_names(list(left_out)), sum(left_out.values())
        unit, folder = self._across or "case", self._snapshot.layout.folder
        if count < len(self._asked):
            self._warn_of_little_left()
            if count:
                log.warning(
                    "%d queries are not searched with, as no other %s has their category: %s.",
                    *(count, unit, names),
                )
            return
        advice: str = "A category needs two cases or more."
        if self._across:
            advice = Message(
                "So a category cannot be told from its {}. Add cases from elsewhere, or accept "
                "figures that may be far too high with {}.",
                *(unit, Option("group", NO_GROUP)),
            )
        raise CollectionError(
            Message(
                "Nothing can be scored: no query's category ({}) is in a {} of {} other than its "
                "own. {}",
                *(names, unit, folder, advice),
            )
        )


def _with_a_group(selection: Selection, grouping: Grouping | None) -> Selection:
    """Without the slides whose group is not known, as they might be of any query's."""
    if not grouping:
        return selection
    unknown = [slide_id for slide_id, name in grouping.names.items() if not name]
    warn_about(f"slides have no {grouping.column}, and are left out", unknown)
    known = [bool(grouping.names.get(slide.slide_id)) for slide in selection.snapshot.slides]
    return replace(selection, wanted=selection.wanted & known)


def _answerable(
    atlas: LabelledTiles, stored: Integers, asked: LabelledTiles, categories: Integers
) -> Mask:
    """Whether a case of another group has each query's category."""
    holders = defaultdict(set)
    for category, *holder in zip(stored.tolist(), atlas.case_ids, atlas.groups, strict=True):
        holders[category].add(tuple(holder))
    queries = list(zip(categories.tolist(), asked.case_ids, asked.groups, strict=True))
    has_answer = {
        (category, case_id, group): any(
            case_id != their_case and group != theirs for their_case, theirs in holders[category]
        )
        for category, case_id, group in set(queries)
    }
    return np.array([has_answer[query] for query in queries])


def _related(names: Sequence[str], table: Differentials) -> list[list[int]]:
    """For each category, its own number and those of its differentials."""
    numbers = {spelling(name): at for at, name in enumerate(names)}
    return [
        [at, *(numbers[other] for other in table.pairs.get(name, ()) if other in numbers)]
        for name, at in numbers.items()
    ]
