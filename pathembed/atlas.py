"""`pathembed.open`: a collection as DataFrames, arrays and AnnData, with its search."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from pathembed.cohort_map import Of, points_of
from pathembed.retrieval.consult import run_consult
from pathembed.retrieval.queries import Query
from pathembed.retrieval.query_encoding import QueryEncoder
from pathembed.retrieval.results import Consultation, Results
from pathembed.retrieval.search import Search, SearchOptions
from pathembed.serving.encoder import Encoder
from pathembed.store.collection import Collection, retry_if_changed
from pathembed.store.index.lookup import Index
from pathembed.store.integrity import skipping_damaged
from pathembed.store.means import slide_means
from pathembed.store.recipe import Recipe, coords_in_um
from pathembed.store.records import StoredSlide, Tiles
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Vectors
from pathembed.support.dependencies import needed_for
from pathembed.support.logs import gathered_warnings
from pathembed.support.text import brief, warn_about
from pathembed.tables.frames import frame_with_metadata, numeric_columns
from pathembed.tissue.model import TISSUE_CLASS, tissue_model
from pathembed.tissue.tile_classes import classes_of

if TYPE_CHECKING:
    import anndata
    import pandas as pd

log = logging.getLogger(__name__)


def open(
    collection: Path | str,
    *,
    triton: str | None = None,
    device: str = "auto",
    repository: Path | str | None = None,
) -> "Atlas":
    """Open a collection for reading and searching. The options say where images are encoded."""
    return Atlas(collection, triton=triton, device=device, repository=repository)


def search(collection: Path | str, images: Query | Iterable[Query] = (), **options: Any) -> Results:
    """One search, with the `options` of `open` and of `Atlas.search`.

    For several, use `pathembed.open`, which loads the model once.
    """
    with _open_with(collection, options) as atlas:
        return atlas.search(images, **options)


def consult(
    collection: Path | str, images: Query | Iterable[Query] = (), **options: Any
) -> Consultation:
    """One consult, with the `options` of `open` and of `Atlas.consult`."""
    with _open_with(collection, options) as atlas:
        return atlas.consult(images, **options)


def _open_with(collection: Path | str, options: dict[str, Any]) -> "Atlas":
    """Open the collection with those `options` that `open` takes, and remove them from the dict."""
    own = options.keys() & {"triton", "device", "repository"}
    return open(collection, **{name: options.pop(name) for name in own})


class Atlas:
    """An open collection. It takes no lock, and sees what other commands add to it.

    The encoder is loaded by the first search with an image, and is kept until `close` or the end
    of a `with` block. Threads may share one atlas.
    """

    def __init__(
        self,
        collection: Path | str,
        *,
        triton: str | None = None,
        device: str = "auto",
        repository: Path | str | None = None,
        triton_patience_s: float | None = None,
    ) -> None:
        self.collection = Collection(collection)
        self._index = Index(self.collection)
        self._queries = QueryEncoder(
            self.collection,
            triton=triton,
            device=device,
            repository=repository,
            triton_patience_s=triton_patience_s,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the encoder and the index. The next search loads them again."""
        self._index.close()
        self._queries.close()

    def encoder(self) -> Encoder:
        """The model that made the collection's vectors. No other is used in its place."""
        return self._queries.encoder()

    def search(
        self, images: Query | Iterable[Query] = (), *, learn: str | None = None, **options: Any
    ) -> Results:
        """The best matches to images of one case, to vectors, or to a stored `slide`.

        An image is a path, a PIL image or uint8 RGB pixels. `learn` ranks in a space that is fitted
        to the diagnoses in that column. The `options` are the fields of `SearchOptions`: `k`, `by`,
        `where`, `tissue`, `across`, `slide`, `region`, `include_own_case`, `crop`, `objective`,
        `slide_mpp`, `rotations`, `label`, `group`, `plain`, `expand` and `exact`.
        """
        query = self._query(images, options)
        return skipping_damaged(self.collection, lambda snapshot: query.run(snapshot, learn))

    def consult(
        self, images: Query | Iterable[Query] = (), *, learn: bool | None = None, **options: Any
    ) -> Consultation:
        """The hits of `search`, with the diagnoses that the collection suggests for the query.

        Filters narrow the hits. They leave the suggestions alone, except for `!=` on the diagnosis
        or an id. The hits are ranked by the diagnoses too if that helps on held-out cases, unless
        `learn` is True or False.
        """
        query = self._query(images, {"by": "case"} | options)
        with gathered_warnings() as warnings:
            found = skipping_damaged(self.collection, partial(run_consult, query, learn=learn))
        return replace(found, warnings=warnings)

    def _query(self, images: Query | Iterable[Query], options: dict[str, Any]) -> Search:
        return Search(self.collection, self._index, self._queries, images, SearchOptions(**options))

    @property
    def recipe(self) -> Recipe:
        """The encoder and the tiling that made the vectors."""
        return self.collection.recipe

    def __repr__(self) -> str:
        snapshot = self.collection.snapshot()
        counts = {"slides": len(snapshot.slides), "tiles": int(snapshot.tiles.sum())}
        return brief(self, folder=self.collection.folder, encoder=self.recipe.encoder, **counts)

    def slides(self) -> "pd.DataFrame":
        """A row for each slide, in order of id: `slide_id`, `case_id`, `tiles` and the metadata.

        A column of numbers is numeric. Ids, and codes with leading zeros, stay text.
        """
        return _slide_frame(self.collection.snapshot())

    def read(self, slide: StoredSlide | str) -> Tiles:
        """A slide's vectors, positions and labels together, as arrays."""
        return self.collection.read(slide)

    def features(self, slide: str) -> Vectors:
        """A slide's vectors: float32, a row for each tile, not normalised."""
        return self.read(slide).features

    def tiles(self, slide: str) -> "pd.DataFrame":
        """A row for each row of `features`: `x`, `y` and `size_px` in level-0 pixels, and `label`.

        `x` and `y` are the top-left corner. `label` is the annotation that the tile lies in.
        What is not known is missing. After `map_tissue` there is a `tissue_class` too.
        """
        return retry_if_changed(lambda: self._tile_frame(self.collection.slides(slide)[0]))

    def slide_vectors(self) -> "pd.DataFrame":
        """The mean of each slide's vectors, indexed by `slide_id`. Empty slides are left out."""
        import pandas as pd

        snapshot, means = self._means()
        ids = [slide.slide_id for slide in snapshot.slides if slide.tiles]
        return pd.DataFrame(means, pd.Index(ids, name="slide_id"))

    def map(self, of: Of = "slides") -> "pd.DataFrame":
        """The points of the page's map: `map_x` and `map_y`, from 0 to 1, and the slide's columns.

        With "tiles", a row is one of a sample of tiles, and has its `x`, `y` and `size_px` too.
        """
        points = skipping_damaged(self.collection, lambda snapshot: points_of(snapshot, of))
        numeric = numeric_columns([slide.metadata for slide in points.slides])
        metadata = [points.slides[at].metadata for at in points.owners]
        return frame_with_metadata(points.own_columns(), metadata, numeric)

    def to_anndata(self, slide: str | None = None) -> "anndata.AnnData":
        """For scanpy: the `slide_vectors` with `slides` as `obs`, or the tiles of one `slide`.

        The centres of tiles are in `obsm["spatial"]`, in level-0 pixels.
        """
        with needed_for("AnnData"):
            import anndata

        places = {}
        if slide is None:
            snapshot, vectors = self._means()
            rows = _slide_frame(snapshot)[snapshot.tiles > 0]
            rows.index = rows["slide_id"].tolist()
        else:
            stored, vectors, rows = retry_if_changed(lambda: self._read_with_frame(slide))
            rows.index = [f"{stored.slide_id}:{at}" for at in range(len(rows))]
            rows = rows.assign(slide_id=stored.slide_id, case_id=stored.case_id)
            if rows["x"].notna().all():
                halves = rows[["size_px"]].fillna(0).to_numpy(float) / 2
                places["spatial"] = rows[["x", "y"]].to_numpy(float) + halves
        # An .h5ad file holds missing text only in a categorical column.
        texts = rows.select_dtypes(exclude="number").columns
        rows = rows.astype(dict.fromkeys(texts, object)).astype(dict.fromkeys(texts, "category"))
        rows.index = rows.index.astype(object)
        origin = {"encoder": self.recipe.encoder, "fingerprint": self.recipe.fingerprint}
        return anndata.AnnData(vectors, rows, obsm=places, uns={"pathembed": origin})

    def _read_with_frame(self, slide_id: str) -> "tuple[StoredSlide, Vectors, pd.DataFrame]":
        (slide,) = self.collection.slides(slide_id)
        return slide, self.read(slide).features, self._tile_frame(slide)

    def _tile_frame(self, slide: StoredSlide) -> "pd.DataFrame":
        import pandas as pd

        coords, sizes, labels = self.collection.footprints(slide)
        if coords_in_um(slide):
            log.warning("%s was imported without a scale, so its places are in µm.", slide.slide_id)
        x, y = np.full((2, len(sizes)), np.nan) if coords is None else coords.T
        known = sizes if sizes.all() else np.where(sizes, sizes, np.nan)
        names = pd.Series([label or None for label in labels], dtype=object)
        frame = pd.DataFrame({"x": x, "y": y, "size_px": known, "label": names})
        if model := tissue_model(self.collection.snapshot()):
            frame[TISSUE_CLASS] = model.names(classes_of(self.collection, slide, model))
        return frame

    def _means(self) -> tuple[Snapshot, Vectors]:
        def read(snapshot: Snapshot) -> tuple[Snapshot, Vectors]:
            return snapshot, slide_means(snapshot)

        snapshot, means = skipping_damaged(self.collection, read)
        empty = [slide.slide_id for slide in snapshot.slides if not slide.tiles]
        warn_about("slides have no tiles, and so no vector", empty)
        return snapshot, means[snapshot.tiles > 0]


def _slide_frame(snapshot: Snapshot) -> "pd.DataFrame":
    own = {
        name: [getattr(slide, name) for slide in snapshot.slides]
        for name in ("slide_id", "case_id", "tiles")
    }
    metadata = [slide.metadata for slide in snapshot.slides]
    return frame_with_metadata(own, metadata, numeric_columns(metadata))
