"""From each image, slide or region of a query to its vectors, by the collection's own encoder."""

import hashlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import cv2
import numpy as np

from pathembed.errors import Message, RecipeError, SlideError
from pathembed.export.repository.entry import default_repository
from pathembed.retrieval.hits import QueryView
from pathembed.retrieval.queries import (
    MOST_STORED_TILES,
    QueryImage,
    covering,
    cut_image,
    cut_slide,
    in_region,
    model_inputs,
    slide_of,
)
from pathembed.serving.encoder import Encoder
from pathembed.slides.geometry import Box
from pathembed.slides.resampling import resize
from pathembed.slides.tiling import Tiling
from pathembed.store.cache import Cache
from pathembed.store.collection import Collection
from pathembed.store.pixels import read_boxes
from pathembed.store.records import StoredSlide
from pathembed.support.arrays import Pixels, Vectors, evenly, unit_rows
from pathembed.support.files import as_path

_REMEMBERED = 8
_DETAIL_PX = 112
# The least fine detail that counts as tissue, in percent of the brightness. Glass has about 1, and
# fat seldom under 9.
_LEAST_DETAIL = 5
# Neighbouring tiles are alike, so a region counts as only a few independent ones.
_SAMPLES_IN_A_REGION = 4


@dataclass(frozen=True, eq=False)
class QueryPart:
    """One image, slide or set of vectors. `samples` is how many independent tiles it is worth."""

    view: QueryView
    vectors: Vectors
    samples: int = 1
    from_pixels: bool = False
    blank: bool = False


class QueryEncoder:
    """Encodes queries with the collection's model.

    Thread-safe. The model is opened by the first image, and stays open until `close`.
    """

    def __init__(
        self,
        collection: Collection,
        *,
        triton: str | None,
        device: str,
        repository: Path | str | None,
        triton_patience_s: float | None = None,
    ) -> None:
        self._collection = collection
        self._repository = as_path(repository or default_repository())
        self._triton, self._device, self._patience_s = triton, device, triton_patience_s
        self._encoder: Encoder | None = None
        self._latest = Cache(_REMEMBERED)
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            encoder, self._encoder = self._encoder, None
            self._latest.clear()
        if encoder:
            encoder.close()

    def encoder(self) -> Encoder:
        with self._lock:
            self._encoder = self._encoder or self._open()
            return self._encoder

    def of_image(
        self, image: QueryImage, *, rotations: bool = False, slide_mpp: float | None = None
    ) -> QueryPart:
        tiling = self._collection.recipe.tiling
        with slide_of(image, tiling or Tiling(), slide_mpp) as slide:
            if slide:
                view, tiles = cut_slide(slide, image, tiling or Tiling(), self._input_px())
                assert view.pixels is not None
                vectors = self._encode(tiles or [view.pixels], rotations)
                whole = image.crop is None
                samples = max(1, len(tiles) if whole else min(len(tiles), _SAMPLES_IN_A_REGION))
                return QueryPart(view, vectors, samples, from_pixels=True, blank=not tiles)
        return self._of_pixels(*cut_image(image, tiling.sizes_um if tiling else ()), rotations)

    def of_stored(self, slide: StoredSlide, region: Box | None) -> QueryPart:
        """An even sample of a slide's stored tiles: of all, or of those in a level-0 region."""
        collection, rows = self._collection, slide.rows
        view, tiling = QueryView(slide.slide_id, region, slide=slide), collection.recipe.tiling
        if region and slide.tiles:
            rows = rows[in_region(slide.slide_id, collection.footprints(slide), region)]
        if len(rows):
            sample = rows[evenly(len(rows), MOST_STORED_TILES)]
            vectors = collection.reader.read(slide.file, sample).features
            most = _SAMPLES_IN_A_REGION if region else len(vectors)
            return QueryPart(view, vectors, min(len(vectors), most))
        whole = Box(0, 0, slide.width_px or 0, slide.height_px or 0)
        inside = region and region.overlap(whole)
        if not (inside and tiling and slide.mpp):
            place = f" in that region; it is {whole.width} × {whole.height} px" if region else ""
            raise SlideError(f"{slide.slide_id} has no tiles{place}.")
        # No stored tile lies in the region, as is common in a sampled collection, so its pixels are
        # read and encoded.
        sides_px = [tiling.side_px(size_um, slide.mpp) for size_um in tiling.sizes_um]
        most = max(1, MOST_STORED_TILES // len(sides_px))
        boxes = tuple(box for side_px in sides_px for box in covering(inside, side_px, most))
        tiles = read_boxes(slide, boxes, self._input_px(), icc=tiling.icc)
        return self._of_pixels(replace(view, tiles=boxes), tiles, rotations=False)

    def _of_pixels(self, view: QueryView, tiles: Sequence[Pixels], rotations: bool) -> QueryPart:
        """Encode the tiles that show tissue. If all are bare glass, the first is encoded."""
        shown = [not is_blank(tile) for tile in tiles]
        kept = shown if any(shown) else [True]
        vectors = self._encode(list(compress(tiles, kept)), rotations)
        view = replace(view, tiles=tuple(compress(view.tiles, kept)))
        return QueryPart(view, vectors, from_pixels=True, blank=not any(shown))

    def _input_px(self) -> int:
        return self.encoder().description.input_px

    def _encode(self, tiles: Sequence[Pixels], rotations: bool) -> Vectors:
        """The tiles' vectors. Several are cached, as a query often returns with a new filter."""
        inputs = model_inputs(tiles, self._input_px(), rotations=rotations)

        def encode() -> Vectors:
            units = unit_rows(self.encoder().encode(inputs.reshape(-1, *inputs.shape[2:])))
            return np.asarray(units.reshape(*inputs.shape[:2], -1).mean(axis=1))

        if len(tiles) == 1:
            return encode()
        return self._latest.get((hashlib.sha256(inputs.tobytes()).digest(), rotations), encode)

    def _open(self) -> Encoder:
        recipe = self._collection.recipe
        if recipe.source is None:
            raise RecipeError(
                Message(
                    "{} holds imported features, whose model is not here to encode an image. "
                    "Search with one of its slides, by giving {slide}.",
                    self._collection.folder,
                )
            )
        if self._triton:
            from pathembed.serving.triton_client import open_triton

            return open_triton(
                self._triton,
                recipe.encoder,
                fingerprint=recipe.fingerprint,
                patience_s=self._patience_s,
            )
        from pathembed.export.encoder import ensure_exported
        from pathembed.serving.local import open_local

        entry = self._collection.own_model() or ensure_exported(
            recipe.source,
            self._repository,
            revision=recipe.revision,
            fingerprint=recipe.fingerprint,
        )
        return open_local(entry, device=self._device, precision="fp32")


def is_blank(pixels: Pixels) -> bool:
    """Whether an image is glass, black or any other even field, however it is lit."""
    small = resize(np.ascontiguousarray(pixels), _DETAIL_PX, _DETAIL_PX)
    grey = cv2.cvtColor(small, cv2.COLOR_RGB2GRAY).astype(np.float32)
    detail = cv2.GaussianBlur(grey, (0, 0), 1) - cv2.GaussianBlur(grey, (0, 0), 8)
    return bool(100 * np.percentile(np.abs(detail), 99) < _LEAST_DETAIL * max(grey.mean(), 60))
