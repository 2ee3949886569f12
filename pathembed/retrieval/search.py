"""`search`: the stored tiles, slides or cases that look most like a query."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import get_args

import numpy as np

from pathembed.errors import CollectionError, Message, UsageError
from pathembed.retrieval.hits import By, Hit, QueryView
from pathembed.retrieval.hospitals import CorrectedSpace
from pathembed.retrieval.learning import LearnedSpace, Learner
from pathembed.retrieval.novelty import novelty_detector
from pathembed.retrieval.queries import Query, QueryImage, split_queries
from pathembed.retrieval.query_encoding import QueryEncoder, QueryPart
from pathembed.retrieval.ranking import EXPANSION_TILES, Ranking, Space, expanded, space_of
from pathembed.retrieval.results import Results
from pathembed.retrieval.shortlist import best_tiles, score_candidates
from pathembed.retrieval.variations import variations_of
from pathembed.slides.geometry import Box
from pathembed.store.collection import Collection
from pathembed.store.columns import Columns, require_tiles
from pathembed.store.groups import Grouping, grouping_of
from pathembed.store.index.lookup import Index
from pathembed.store.selection import Selection
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Vectors
from pathembed.support.text import some_names
from pathembed.tables.cohort import NO_GROUP
from pathembed.tables.conditions import Condition, Where, conditions_of
from pathembed.tables.reading import column_name
from pathembed.tissue.model import TISSUE_CLASS
from pathembed.tissue.tile_classes import select_tiles

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True, eq=False)
class SearchOptions:
    """The keywords that `search` and `consult` share."""

    slide: str | None = None
    """The id of a stored slide to search with, in place of images."""
    region: Box | Sequence[float] | None = None
    """The part of `slide` to use, as (x, y, width, height) in level-0 pixels."""
    include_own_case: bool = False
    """Let `slide` find its own case."""
    crop: Box | Sequence[float] | None = None
    """The part of each image to use, as (x, y, width, height)."""
    objective: float | str | None = None
    """Gives photos their scale: 40, or "40x"."""
    slide_mpp: float | None = None
    """The µm/px of a slide file that states none."""
    rotations: bool = False
    """Average each image's eight turns and flips."""
    k: int = 10
    by: By = "tile"
    """Rank tiles, slides or cases. A consult ranks cases unless it is told otherwise."""
    where: Where | None = ()
    """A filter such as `"age>=40"`, a list of those, or `{"site": ["lip", "palate"]}`."""
    tissue: str | Sequence[str] = ()
    """Keep to the tiles of these classes of `map_tissue`."""
    across: str | None = None
    """A column such as the hospital. Hits come only from other values of it than `slide` has."""
    label: str | None = None
    """The column of the diagnoses, if it is not `diagnosis`, `label` or `category`."""
    group: str | None = None
    """The column of the hospital, or "none". By default it is found as for a study."""
    plain: bool = False
    """Rank by raw cosine."""
    expand: bool = False
    """First blend the query with its nearest tiles."""
    exact: bool = False
    """Scan the feature files in place of asking the index."""

    def __post_init__(self) -> None:
        if self.across and column_name(self.across) == NO_GROUP:
            raise UsageError(Message("{across} takes a column. {group:none} ignores hospitals."))
        if self.k < 1:
            raise UsageError(Message("{k} must be 1 or more, not {}.", self.k))
        if self.by not in get_args(By):
            raise UsageError(Message("{by} takes tile, slide or case, not {!r}.", self.by))
        if self.box and self.slide is None:
            raise UsageError(Message("{region} needs {slide}. An image takes {crop}."))
        if self.box and min(self.box.width, self.box.height) < 1:
            raise UsageError(Message("{region} must be at least 1 px wide and high."))

    @property
    def box(self) -> Box | None:
        return None if self.region is None else Box.of(self.region)

    @cached_property
    def conditions(self) -> list[Condition]:
        of_tissue = conditions_of({TISSUE_CLASS: self.tissue} if self.tissue else ())
        return [*conditions_of(self.where), *of_tissue]

    def require_one_ranking(self, learn: str | bool | None) -> None:
        if learn and self.plain:
            raise UsageError(Message("{learn} and {plain} are two rankings. Choose one."))


class Search:
    """One query, with what is needed to answer it from any snapshot of a collection."""

    def __init__(
        self,
        collection: Collection,
        index: Index,
        encoder: QueryEncoder,
        images: Query | Iterable[Query] | None,
        options: SearchOptions,
    ) -> None:
        self.options, self.encoder = options, encoder
        self._collection, self._index = collection, index
        sources, self._vectors = split_queries(
            () if images is None else images, collection.recipe.dim
        )
        if (options.crop is not None or options.objective is not None) and not sources:
            raise UsageError(
                Message("{crop} and {objective} are for images. A slide takes {region}.")
            )
        if bool(len(sources) + len(self._vectors)) == (options.slide is not None):
            raise UsageError(Message("Search with either images (or vectors) or {slide}."))
        if options.across and options.slide is None:
            raise UsageError(
                Message(
                    "{across} needs a stored {slide}, as an image has no {}. Leave its own out "
                    "with {where}, such as {}!=NAME.",
                    *(options.across, options.across),
                )
            )
        self._images = [
            source
            if isinstance(source, QueryImage)
            else QueryImage(source, options.crop, options.objective)
            for source in sources
        ]

    def run(self, snapshot: Snapshot, learn: str | None = None) -> Results:
        """`learn` is a column whose diagnoses the ranking is fitted to."""
        self.options.require_one_ranking(learn)
        selection = self.findable(snapshot)
        if self.options.label:
            Columns(snapshot).require(self.options.label)
        # Vectors and stored tiles are not checked for novelty, so that their searches stay quick.
        parts = self.judge(
            self.parts(), lambda part: not part.from_pixels or self.is_like_any_tile(snapshot, part)
        )
        for part in parts:
            if part.view.doubt:
                log.warning("%s Its hits mean little.", part.view.doubt)
        if not learn:
            return self.rank(parts, selection, self.usual_space(snapshot))
        column = Columns(snapshot).require(learn)
        learner = self.learner(snapshot, column)
        if not (classifier := learner.classifier(self.select(snapshot, ()), self.encoder)):
            raise CollectionError(f"Learning needs two diagnoses, and {column} has fewer.")
        return self.rank(parts, selection, learner.learned_space(classifier))

    def learner(self, snapshot: Snapshot, column: str) -> Learner:
        return Learner.of(snapshot, column, self.options.group, self.options.across)

    def usual_space(self, snapshot: Snapshot) -> Space:
        """The centred space, without what hospitals add to it where that is known to help."""
        options = self.options
        is_corrected = not options.plain and (options.across or _grouping(snapshot, options.group))
        if not (is_corrected and (column := Columns(snapshot).label(options.label))):
            return space_of(snapshot, plain=options.plain)
        return self.learner(snapshot, column).usual_space(select_tiles(snapshot, ()))

    @cached_property
    def own_case(self) -> str | None:
        """The case of a stored query, which is neither found nor learnt from."""
        if self.options.slide is None or self.options.include_own_case:
            return None
        return self._collection.slides(self.options.slide)[0].case_id

    def select(self, snapshot: Snapshot, conditions: Sequence[Condition]) -> Selection:
        require_tiles(snapshot)
        return select_tiles(snapshot, conditions).without_case(self.own_case)

    def findable(self, snapshot: Snapshot) -> Selection:
        """The tiles that may be hits."""
        selection, across = self.select(snapshot, self.options.conditions), self.options.across
        if not (across and (grouping := _grouping(snapshot, across))):
            return selection
        (slide,) = self._collection.slides(str(self.options.slide))
        if not (own := grouping.names.get(slide.slide_id)):
            raise UsageError(Message("{} has no {}, which {across} needs.", slide.slide_id, across))
        names = (grouping.names[stored.slide_id] for stored in snapshot.slides)
        elsewhere = np.fromiter((name not in (own, "") for name in names), bool)
        return replace(selection, wanted=selection.wanted & elsewhere)

    def parts(self) -> list[QueryPart]:
        if self.options.slide is None:
            return self._given_parts
        (slide,) = self._collection.slides(self.options.slide)
        return [self.encoder.of_stored(slide, self.options.box)]

    @cached_property
    def _given_parts(self) -> list[QueryPart]:
        """The query's images and vectors. They are encoded once, even if the search restarts."""
        rotations, slide_mpp = self.options.rotations, self.options.slide_mpp
        encode = partial(self.encoder.of_image, rotations=rotations, slide_mpp=slide_mpp)
        count, view = len(self._vectors), QueryView("Vector", None)
        vectors = [QueryPart(view, self._vectors, count)] if count else []
        return [*vectors, *map(encode, self._images)]

    def is_like_any_tile(self, snapshot: Snapshot, part: QueryPart) -> bool:
        def passes(variations: Vectors | None) -> bool:
            detector = novelty_detector(snapshot, self.own_case, variations)
            return not detector or detector.knows(part.vectors, photo=part.view.photo)

        # The variations take a few seconds to make, and most queries pass without them.
        return passes(None) or passes(variations_of(snapshot, self.encoder))

    def judge(
        self,
        parts: Sequence[QueryPart],
        knows: Callable[[QueryPart], bool],
        among: str = "anything in",
    ) -> list[QueryPart]:
        """The parts, with a `doubt` on those that show no tissue or are not known."""

        def doubt(part: QueryPart) -> str | None:
            view = part.view
            name = f"That part of {view.name}" if view.slide and view.box else view.name
            if part.blank:
                return f"{name} shows no tissue."
            if knows(part):
                return None
            return f"{name} is unlike {among} {self._collection.folder.name}."

        return [replace(part, view=replace(part.view, doubt=doubt(part))) for part in parts]

    def rank(self, parts: Sequence[QueryPart], selection: Selection, space: Space) -> Results:
        snapshot, options, views = selection.snapshot, self.options, [part.view for part in parts]
        filters = [*map(str, options.conditions)]
        filters += [f"{options.across} other than the query's"] if options.across else []
        if not selection.wanted.any():
            if all(slide.case_id == self.own_case for slide in snapshot.slides if slide.tiles):
                log.warning(
                    Message("There is no other case. {include_own_case} searches this one.")
                )
            return Results([], views, options.by, filters=filters)
        queries = space.project(np.concatenate([part.vectors for part in parts]))
        caveats: list[str | None] = []
        if options.expand:
            blends, caveats[:] = zip(
                *(self._expand(row, space, selection) for row in queries), strict=True
            )
            queries = np.stack(blends)
        ranking = Ranking(space, queries, snapshot, options.by, options.k, tile_weights(parts))
        caveats.insert(0, score_candidates(ranking, selection, self._index, exact=options.exact))
        if snapshot.left_out:
            damaged = some_names(snapshot.left_out)
            caveats.insert(0, f"Not searched, as their features are damaged or missing: {damaged}.")
        best = zip(*(column.tolist() for column in best_tiles(ranking, selection)), strict=True)
        hits = [Hit.of(snapshot, rank, tile, score) for rank, (tile, score) in enumerate(best, 1)]
        learned = space.labels.column if isinstance(space, LearnedSpace) else None
        caveat = next(filter(None, caveats), None)
        corrected = isinstance(space, CorrectedSpace)
        return Results(
            hits, views, options.by, caveat, snapshot.slides, learned, corrected, filters
        )

    def _expand(
        self, query: Vectors, space: Space, selection: Selection
    ) -> tuple[Vectors, str | None]:
        ranking = Ranking(space, query[None], selection.snapshot, "tile", EXPANSION_TILES)
        caveat = score_candidates(ranking, selection, self._index, exact=self.options.exact)
        ids = np.sort(ranking.best()[0])
        return expanded(query, space.project_stored(selection.snapshot.vectors(ids), ids)), caveat


def _grouping(snapshot: Snapshot, column: str | None) -> Grouping | None:
    return snapshot.cached(
        ("grouping", column), partial(grouping_of, snapshot, snapshot.slides, column)
    )


def tile_weights(parts: Sequence[QueryPart]) -> Vectors:
    """Weights by which every image counts the same. Each given vector counts as an image."""
    counts = [len(part.vectors) for part in parts]
    is_image = [part.view.box is not None or part.view.slide is not None for part in parts]
    weights = np.repeat(np.where(is_image, 1 / np.array(counts), 1), counts)
    return np.asarray(weights / weights.sum(), np.float32)
