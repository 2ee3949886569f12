"""The map: slides, or a sample of tiles, laid out in two dimensions by t-SNE."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pathembed.errors import UsageError
from pathembed.stats.neighbours import nearest
from pathembed.store.cache import Arrays
from pathembed.store.means import sampled_means
from pathembed.store.records import StoredSlide
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Integers, Vectors, evenly, unit_rows
from pathembed.tables.cohort import LABEL
from pathembed.tables.frames import Rows
from pathembed.tissue.model import TISSUE_CLASS, tissue_model
from pathembed.tissue.tile_classes import TileClasses

Of = Literal["slides", "tiles"]
MOST_POINTS = 50_000
_MOST_FITTED, _STEPS, _PERPLEXITY = 3000, 500, 30
_COMPONENTS = 50
_ANCHORS = 6
_FEWEST_FOR_TSNE = 10


@dataclass(frozen=True, eq=False)
class Points:
    """The points of a map. `places` lie in the unit square, and `owners` index `slides`.

    A tile also has a footprint (x, y and side, or -1 where unknown), and values in `columns`.
    """

    slides: Sequence[StoredSlide]
    places: Vectors
    owners: Integers
    footprints: Integers | None
    columns: dict[str, list[str]]

    def own_columns(self) -> dict[str, list[object]]:
        """The points' columns, without the slides' metadata. What is not known is None."""
        slides = [self.slides[at] for at in self.owners]
        own: dict[str, list[object]] = {
            name: [getattr(slide, name) for slide in slides] for name in ("slide_id", "case_id")
        }
        own |= zip(("map_x", "map_y"), self.places.astype(float).round(5).T.tolist(), strict=True)
        if self.footprints is not None:
            known = np.where(self.footprints[:, 2:] < 0, None, self.footprints)  # type: ignore[call-overload]
            own |= zip(("x", "y", "size_px"), known.T.tolist(), strict=True)
        return own | {
            name: [cell or None for cell in cells] for name, cells in self.columns.items()
        }

    def table(self, rows: Integers) -> Rows:
        """A header, and these points' rows with their slides' metadata."""
        own = self.own_columns()
        names = list(
            dict.fromkeys(n for slide in self.slides for n in slide.metadata if n not in own)
        )
        return [*own, *names], [
            [
                *(cells[at] for cells in own.values()),
                *map(self.slides[self.owners[at]].metadata.get, names),
            ]
            for at in rows.tolist()
        ]


def points_of(snapshot: Snapshot, of: Of) -> Points:
    found, columns = _project(snapshot, of), {}
    shown, owners = np.unique(found["owners"], return_inverse=True)
    slides = [snapshot.slides[at] for at in shown]
    if any(found.get("labels", ())):
        pairs = zip(found["labels"].tolist(), owners, strict=True)
        columns[LABEL] = [label or slides[at].metadata.get(LABEL, "") for label, at in pairs]
    if "ids" in found and (model := tissue_model(snapshot)):
        classes = TileClasses.of(snapshot, model).of_tiles(found["ids"])
        columns[TISSUE_CLASS] = model.names(classes).tolist()
    return Points(slides, found["places"], owners, found.get("footprints"), columns)


def _project(snapshot: Snapshot, of: Of) -> Arrays:
    """The points' `places` and `owners`. Tiles also have `ids`, `footprints` and `labels`."""
    if of not in ("slides", "tiles"):
        raise UsageError(f"A map is of slides or of tiles, not of {of!r}.")

    def of_slides() -> Arrays:
        owners = np.flatnonzero(snapshot.tiles)
        owners = owners[evenly(len(owners), MOST_POINTS)]
        return {"places": lay_out(sampled_means(snapshot)[owners]), "owners": owners}

    def of_tiles() -> Arrays:
        ids = _sampled_ids(snapshot)
        footprints, labels = np.full((len(ids), 3), -1), np.full(len(ids), "", object)
        for part, (coords, sizes, names) in snapshot.footprints(ids):
            labels[part] = names
            if coords is not None:
                footprints[part] = np.column_stack([coords, sizes])
        places, owners = lay_out(snapshot.vectors(ids)), snapshot.owners(ids)
        found: Arrays = {"places": places, "owners": owners, "ids": ids, "footprints": footprints}
        return found | {"labels": labels.astype(str)}

    compute = of_slides if of == "slides" else of_tiles
    return snapshot.stored(f"map-of-{of}-1", compute, sorted(snapshot.files))


def _sampled_ids(snapshot: Snapshot) -> Integers:
    """An equal number of tiles from each slide, or all of a slide that has fewer."""
    ordered = np.sort(snapshot.tiles)
    # For each slide, the size of the sample if no slide gave more tiles than this one has.
    totals = np.cumsum(ordered) + ordered * np.arange(len(ordered))[::-1]
    whole = int(np.searchsorted(totals, MOST_POINTS, "right"))
    share = max(1, (MOST_POINTS - ordered[:whole].sum()) // max(1, len(ordered) - whole))
    each = (
        first + evenly(tiles, share if whole < len(ordered) else tiles)
        for first, tiles in zip(snapshot.first_ids, snapshot.tiles.tolist(), strict=True)
    )
    ids = np.sort(np.concatenate([np.empty(0, np.int64), *each]))
    return ids[evenly(len(ids), MOST_POINTS)]


def lay_out(vectors: Vectors) -> Vectors:
    """Run t-SNE on a few thousand vectors, and put each other one among its nearest of those."""
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    fitted = evenly(len(vectors), _MOST_FITTED)
    if len(vectors) < 2 or not np.ptp(vectors[fitted], axis=0).any():
        return np.full((len(vectors), 2), 0.5, np.float32)
    vectors = unit_rows(vectors - vectors[fitted].mean(axis=0))
    components = min(_COMPONENTS, len(fitted), vectors.shape[1])
    reduced = PCA(components, random_state=0).fit(vectors[fitted]).transform(vectors)
    reduced = np.pad(reduced, ((0, 0), (0, max(0, 2 - components))))
    places = reduced[:, :2].copy()
    if len(fitted) >= _FEWEST_FOR_TSNE:
        perplexity = min(_PERPLEXITY, len(fitted) / 4)
        tsne = TSNE(perplexity=perplexity, max_iter=_STEPS, angle=0.7, random_state=0)
        anchors = tsne.fit_transform(reduced[fitted])
        if len(fitted) < len(vectors):
            places = _place_among(anchors, *nearest(reduced, reduced[fitted], _ANCHORS))
        places[fitted] = anchors
    places -= (places.min(axis=0) + places.max(axis=0)) / 2
    return np.asarray(places / (2 * np.abs(places).max()) + 0.5, np.float32)


def _place_among(anchors: Vectors, rows: Integers, distances: Vectors) -> Vectors:
    """Place each point at the weighted mean of its nearest anchors, which t-SNE has placed.

    Anchors that lie far from the very nearest are ignored. Otherwise a point could land between two
    clusters, where nothing is like it.
    """
    near = anchors[rows]
    apart = np.linalg.norm(near - near[:, :1], axis=2)
    weights = (apart <= 3 * np.median(apart[:, 1:])) / distances.clip(1e-6) ** 4
    return np.asarray(np.einsum("nk,nkd->nd", weights, near) / weights.sum(axis=1)[:, None])
