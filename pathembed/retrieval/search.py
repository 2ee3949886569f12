"""`search`: the stored tiles, slides or cases that look most like a query."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import get_args

import numpy as np

from pathembed.errors import CollectionError, Message, UsageError
from pathembed.retrieval.hits import By, Hit, QueryView
from pathembed.retrieval.learned_space import LearnedSpace, learned_space
from pathembed.retrieval.novelty import NoveltyDetector, novelty_detector
from pathembed.retrieval.queries import Query, QueryImage, split_queries
from pathembed.retrieval.query_encoding import QueryEncoder, QueryPart
from pathembed.retrieval.ranking import EXPANSION_TILES, Ranking, Space, expanded, space_of
from pathembed.retrieval.results import Results
from pathembed.retrieval.shortlist import score_candidates
from pathembed.slides.geometry import Box
from pathembed.store.collection import Collection
from pathembed.store.columns import Columns, require_tiles
from pathembed.store.index.lookup import Index
from pathembed.store.selection import Selection
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Vectors
from pathembed.support.text import some_names
from pathembed.tables.conditions import Condition, Where, conditions_of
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
    objective: float | None = None
    """Gives photos their scale: 40 for 40×."""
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
    plain: bool = False
    """Rank by raw cosine."""
    expand: bool = False
    """First blend the query with its nearest tiles."""
    exact: bool = False
    """Scan the feature files in place of asking the index."""

    def __post_init__(self) -> None:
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

    def require_one_ranking(self, learn: str | None) -> None:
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
        self.options = options
        self._collection, self._index, self._encoder = collection, index, encoder
        sources, self._vectors = split_queries(
            () if images is None else images, collection.recipe.dim
        )
        if (options.crop is not None or options.objective is not None) and not sources:
            raise UsageError(
                Message("{crop} and {objective} are for images. A slide takes {region}.")
            )
        if bool(len(sources) + len(self._vectors)) == (options.slide is not None):
            raise UsageError(Message("Search with either images (or vectors) or {slide}."))
        self._images = [
            source
            if isinstance(source, QueryImage)
            else QueryImage(source, options.crop, options.objective)
            for source in sources
        ]

    def run(self, snapshot: Snapshot, learn: str | None = None) -> Results:
        """`learn` is a column whose diagnoses the ranking is fitted to."""
        self.options.require_one_ranking(learn)
        selection, parts = self.select(snapshot, self.options.conditions), self.parts()
        # Vectors and stored tiles are not checked for novelty, so that their searches stay quick.
        is_checked = any(part.from_pixels and not part.blank for part in parts)
        detector = novelty_detector(snapshot) if is_checked else None
        parts = [self.judge(part, detector if part.from_pixels else None) for part in parts]
        for part in parts:
            if part.view.doubt:
                log.warning("%s Its hits mean little.", part.view.doubt)
        if not learn:
            return self.rank(parts, selection, space_of(snapshot, plain=self.options.plain))
        column = Columns(snapshot).require(learn)
        if not (space := learned_space(self.select(snapshot, ()), column, space_of(snapshot))):
            raise CollectionError(f"Learning needs two diagnoses, and {column} has fewer.")
        return self.rank(parts, selection, space)

    @cached_property
    def own_case(self) -> str | None:
        """The case of a stored query, which is neither found nor learnt from."""
        if self.options.slide is None or self.options.include_own_case:
            return None
        return self._collection.slides(self.options.slide)[0].case_id

    def select(self, snapshot: Snapshot, conditions: Sequence[Condition]) -> Selection:
        require_tiles(snapshot)
        return select_tiles(snapshot, conditions).without_case(self.own_case)

    def parts(self) -> list[QueryPart]:
        if self.options.slide is None:
            return self._given_parts
        (slide,) = self._collection.slides(self.options.slide)
        return [self._encoder.of_stored(slide, self.options.box)]

    @cached_property
    def _given_parts(self) -> list[QueryPart]:
        """The query's images and vectors. They are encoded once, even if the search restarts."""
        rotations, slide_mpp = self.options.rotations, self.options.slide_mpp
        encode = partial(self._encoder.of_image, rotations=rotations, slide_mpp=slide_mpp)
        count, view = len(self._vectors), QueryView("Vector", None)
        vectors = [QueryPart(view, self._vectors, count)] if count else []
        return [*vectors, *map(encode, self._images)]

    def judge(self, part: QueryPart, detector: NoveltyDetector | None) -> QueryPart:
        """The part, with a `doubt` if it shows no tissue or is unlike the collection."""
        view, doubt = part.view, None
        name = f"That part of {view.name}" if view.slide and view.box else view.name
        if part.blank:
            doubt = f"{name} shows no tissue."
        elif detector and not detector.knows(part.vectors, photo=view.photo):
            doubt = f"{name} is unlike anything in {self._collection.folder.name}."
        return replace(part, view=replace(view, doubt=doubt))

    def rank(self, parts: Sequence[QueryPart], selection: Selection, space: Space) -> Results:
        snapshot, options, views = selection.snapshot, self.options, [part.view for part in parts]
        if not selection.wanted.any():
            if all(slide.case_id == self.own_case for slide in snapshot.slides if slide.tiles):
                log.warning(
                    Message("There is no other case. {include_own_case} searches this one.")
                )
            return Results([], views, options.by)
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
        best = zip(*(column.tolist() for column in ranking.best()), strict=True)
        hits = [Hit.of(snapshot, rank, tile, score) for rank, (tile, score) in enumerate(best, 1)]
        learned = space.labels.column if isinstance(space, LearnedSpace) else None
        caveat = next(filter(None, caveats), None)
        return Results(hits, views, options.by, caveat, snapshot.slides, learned)

    def _expand(
        self, query: Vectors, space: Space, selection: Selection
    ) -> tuple[Vectors, str | None]:
        ranking = Ranking(space, query[None], selection.snapshot, "tile", EXPANSION_TILES)
        caveat = score_candidates(ranking, selection, self._index, exact=self.options.exact)
        nearest = selection.snapshot.vectors(np.sort(ranking.best()[0]))
        return expanded(query, space.project(nearest)), caveat


def tile_weights(parts: Sequence[QueryPart]) -> Vectors:
    """Weights by which every image counts the same. Each given vector counts as an image."""
    counts = [len(part.vectors) for part in parts]
    is_image = [part.view.box is not None or part.view.slide is not None for part in parts]
    weights = np.repeat(np.where(is_image, 1 / np.array(counts), 1), counts)
    return np.asarray(weights / weights.sum(), np.float32)
