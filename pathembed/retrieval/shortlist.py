"""Scoring the tiles that the index proposes, and scanning the files that it does not cover."""

import numpy as np

from pathembed.errors import Message
from pathembed.retrieval.ranking import Ranking
from pathembed.store.index.lookup import Index, Lookup
from pathembed.store.index.milvus_table import LONGEST_SHORTLIST
from pathembed.store.selection import Selection
from pathembed.support.arrays import Integers, Mask, Vectors

# A typical cosine between a query and its hits.
_USUAL_COSINE = 0.87
_FIRST_ROWS = 320
_FIRST_ROWS_PER_RESULT = 16
_SHORTEST = 48
_GROWTH = 4
_FEWEST_IN_TAIL = 4
_FLOATS_AT_ONCE = 1 << 19
_FLOATS_IN_A_QUICK_SCAN = 160_000_000
# Opening a feature file costs about as much as scoring this many floats.
_FLOATS_PER_FILE = 20_000
_GROUPS_SCANNED_PER_RESULT = 5
_MOST_PROBES = 16


def score_candidates(
    ranking: Ranking, selection: Selection, index: Index, *, exact: bool
) -> str | None:
    """Score every tile that could be among the best k. Returns a caveat, if it could not."""
    search = _Shortlister(ranking, selection)
    # A mean over several queries needs each one's nearest tile, which only a scan is sure of.
    averages = len(ranking.queries) > 1 and ranking.by != "tile"
    to_scan = None
    if not (
        exact or (averages and search.costs(selection.wanted).sum() <= _FLOATS_IN_A_QUICK_SCAN)
    ):
        to_scan = index.ask(
            ranking.snapshot, search.likeliest_groups if averages else search.score_nearest
        )
    to_scan = selection.wanted if to_scan is None else to_scan
    search.scan(to_scan)
    if search.gave_up:
        return Message(
            "Thousands of tiles are almost as close as these, so a closer one may be missing. "
            "An exact search ({exact}) compares them all."
        )
    if not averages:
        return None
    scanned, total = (
        len(np.unique(ranking.groups[slides])) for slides in (to_scan, selection.wanted)
    )
    if scanned == total:
        return None
    return Message(
        "Only the {:,} likeliest of {:,} {}s were compared tile by tile, so a close one may be "
        "missing. An exact search ({exact}) compares them all.",
        scanned,
        total,
        ranking.by,
    )


def best_tiles(ranking: Ranking, selection: Selection) -> tuple[Integers, Vectors]:
    """The ids and scores of the hits. A slide or case stands by the tile that made its match."""
    snapshot, (ids, scores) = ranking.snapshot, ranking.best()
    if ranking.by == "tile" or len(ranking.queries) == 1 or not len(ids):
        return ids, scores
    groups = ranking.groups[snapshot.owners(ids)]
    telling = ranking.queries[ranking.telling_queries(groups)]
    for at, (group, query) in enumerate(zip(groups, telling, strict=True)):
        nearest = Ranking(ranking.space, query[None], snapshot, "tile", 1)
        _Shortlister(nearest, selection).scan(selection.wanted & (ranking.groups == group))
        ids[at] = nearest.best()[0][0]
    return ids, scores


class _Shortlister:
    def __init__(self, ranking: Ranking, selection: Selection) -> None:
        self._ranking, self._selection = ranking, selection
        self._snapshot, self.dim = ranking.snapshot, len(ranking.space.centre)
        self.gave_up = False
        # The ranking orders tiles by their angle around the centre, and the index by their
        # distance. The two agree best if the probe is moved out from the centre, by a factor of one
        # over a hit's cosine.
        centre, probes = ranking.space.centre, ranking.space.probes(ranking.queries)
        self._probes = centre + (probes - centre) / _USUAL_COSINE

    def score(self, ids: Integers, ranking: Ranking) -> tuple[Integers, Vectors]:
        """Those of the rising `ids` that are selected, with their scores."""
        ids = self._selection.narrow(ids)
        return ids, ranking.add(ids, self._snapshot.vectors(ids))

    def scan(self, slides: Mask) -> None:
        for ids in self._snapshot.blocks(slides, max(1, _FLOATS_AT_ONCE // self.dim)):
            self.score(ids, self._ranking)

    def costs(self, slides: Mask) -> Integers:
        """What it costs to scan each slide, in floats. Patches share a file, so open none."""
        tiles = self._snapshot.tiles
        return np.where(slides, tiles * self.dim + (tiles > 1) * _FLOATS_PER_FILE, 0)

    def score_nearest(self, lookup: Lookup) -> Mask:
        """Score what the index finds. Returns the slides that must still be scanned.

        The index orders tiles only roughly as the ranking does. So the best exact score in the last
        three quarters of a shortlist, the frontier, estimates the best of the tiles beyond it.
        While the frontier is high enough to make the results, the index is asked again: without the
        slides or cases that already score above it, or else for a longer list.
        """
        ranking, to_scan = self._ranking, self._selection.wanted & ~lookup.covered
        for slides in ranking.space.strata(
            ranking.queries, self._selection.wanted & lookup.covered
        ):
            to_scan |= self._score_nearest(lookup, slides)
        return to_scan

    def _score_nearest(self, lookup: Lookup, asked: Mask) -> Mask:
        ranking, none = self._ranking, np.zeros_like(asked)
        rows = max(_FIRST_ROWS, ranking.k * _FIRST_ROWS_PER_RESULT)
        limit, frontier = max(_SHORTEST, rows // len(self._probes)), np.inf
        while asked.any() and limit <= LONGEST_SHORTLIST:
            shortlists = lookup.nearest(self._probes, limit, asked)
            ids, scores = self.score(np.unique(np.concatenate(shortlists)), ranking)
            if len(ids) == self._snapshot.tiles[asked].sum():
                return none
            heads = np.concatenate(
                [shortlist[: len(shortlist) // _GROWTH] for shortlist in shortlists]
            )
            tail = scores[~np.isin(ids, heads)]
            frontier = tail.max() if len(tail) >= _FEWEST_IN_TAIL else np.inf
            if frontier < ranking.cutoff():
                return none
            settled = np.zeros_like(asked)
            if ranking.by != "tile":
                settled = asked & (ranking.scores() > frontier)[ranking.groups]
            asked, limit = asked & ~settled, limit * (1 if settled.any() else _GROWTH)
        slow = self.costs(asked).sum() > _FLOATS_IN_A_QUICK_SCAN
        if slow and frontier < np.inf and ranking.cutoff() > -np.inf:
            self.gave_up = True
            return none
        return asked

    def likeliest_groups(self, lookup: Lookup) -> Mask:
        """The slides of the ranking's likeliest groups, as many as can be scanned quickly.

        A group is judged by its representative tiles, and by those that the index finds near a
        query.
        """
        final, wanted = self._ranking, self._selection.wanted
        guess = Ranking(
            final.space, final.queries, self._snapshot, final.by, final.k, final.weights
        )
        judged = np.zeros_like(wanted)
        for ids, vectors in lookup.representatives():
            owners = self._snapshot.owners(ids)
            ours = wanted[owners]
            guess.add(ids[ours], vectors[ours])
            judged[owners] = True
        if (asked := wanted & lookup.covered).any():
            probes = self._probes[:: -(-len(self._probes) // _MOST_PROBES) if judged.any() else 1]
            limit = max(_SHORTEST, final.k * _FIRST_ROWS_PER_RESULT * _GROWTH // len(probes))
            found = lookup.nearest(probes, min(limit, LONGEST_SHORTLIST), asked)
            self.score(np.unique(np.concatenate(found)), guess)
        costs = np.bincount(final.groups, self.costs(wanted))
        ranked = np.argsort(-guess.scores(), kind="stable")
        ranked = ranked[costs[ranked] > 0]
        affordable = int((np.cumsum(costs[ranked]) <= _FLOATS_IN_A_QUICK_SCAN // 3).sum())
        leading = ranked[: max(affordable, final.k * _GROUPS_SCANNED_PER_RESULT)]
        unknown = final.groups[wanted & ~lookup.covered]
        return wanted & np.isin(final.groups, np.concatenate([leading, unknown]))
