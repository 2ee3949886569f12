"""How another stain or camera moves a collection's vectors, found by changing some of its tiles."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import cv2
import numpy as np

from pathembed.errors import Message, PathembedError, SlideError
from pathembed.retrieval.query_encoding import QueryEncoder, is_blank
from pathembed.slides.geometry import Box
from pathembed.slides.resampling import resize
from pathembed.store.cache import Arrays
from pathembed.store.pixels import read_boxes
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Integers, Pixels, Vectors, unit_rows

log = logging.getLogger(__name__)

_TILES, _MOST_REPEATS = 128, 4
_READ_PX = 224
# The usual optical densities of haematoxylin, eosin and DAB.
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])


class _NoImagesError(Exception):
    """Nothing is saved then, as the slides may be back the next time."""


def variations_of(snapshot: Snapshot, encoder: QueryEncoder) -> Vectors:
    """Unit vectors shaped [2, N, D]: of stored tiles, and of the same tiles changed.

    N is zero if the tiles' images or their encoder are not at hand. The result is kept until the
    collection has doubled, as it depends on the kind of tissue and not on the single slide.
    """
    subject = f"{snapshot.recipe.fingerprint}, {int(snapshot.tiles.sum()).bit_length()}"

    def load() -> Vectors:
        path = snapshot.layout.cache_folder / "variations-1.npz"
        with suppress(_NoImagesError):
            return snapshot.cached_file(path, subject, partial(_measure, snapshot, encoder))[
                "pairs"
            ]
        return np.empty((2, 0, snapshot.recipe.dim), np.float32)

    return snapshot.cached("variations", load)


def _measure(snapshot: Snapshot, encoder: QueryEncoder) -> Arrays:
    ids = snapshot.spread_ids(_TILES // 2, 2)
    tiles = dict(_tiles_with_tissue(snapshot, ids)) if snapshot.recipe.source else {}
    if not tiles:
        raise _NoImagesError
    rows = np.arange(min(_TILES, _MOST_REPEATS * len(tiles))) % len(tiles)
    ids, random = np.array(sorted(tiles)), np.random.default_rng(0)
    log.info("Encoding %d tiles with another stain or camera, to learn what that does.", len(rows))
    try:
        side_px = (model := encoder.encoder()).description.input_px
        changed = [varied(resize(tiles[tile], side_px, side_px), random) for tile in ids[rows]]
        after = model.encode(np.stack(changed))
    except PathembedError as error:
        log.warning(Message("Another stain or camera cannot be allowed for. {}", error))
        raise _NoImagesError from error
    return {"pairs": unit_rows(np.stack([snapshot.vectors(ids)[rows], after]))}


def _tiles_with_tissue(snapshot: Snapshot, ids: Integers) -> Iterator[tuple[int, Pixels]]:
    boxes: dict[int, dict[int, Box]] = defaultdict(dict)
    for part, (corners, sides, _) in snapshot.footprints(ids):
        for at, owner in enumerate(snapshot.owners(ids[part]).tolist()):
            x, y = (0, 0) if corners is None else corners[at].tolist()
            if snapshot.slides[owner].kind == "patch" or (corners is not None and sides[at]):
                boxes[owner][int(ids[part][at])] = Box(x, y, int(sides[at]), int(sides[at]))
    icc = bool(snapshot.recipe.tiling and snapshot.recipe.tiling.icc)
    for owner, own in boxes.items():
        with suppress(SlideError):
            tiles = read_boxes(snapshot.slides[owner], list(own.values()), _READ_PX, icc=icc)
            yield from (pair for pair in zip(own, tiles, strict=True) if not is_blank(pair[1]))


def varied(tile: Pixels, random: np.random.Generator) -> Pixels:
    """The tile with another stain, through another camera, or both."""
    light = (tile + 1.0) / 256
    restained, photographed = ((True, False), (False, True), (True, True))[random.integers(3)]
    if restained:
        stains = np.exp(random.normal(0, 0.4, (3, 1))) * (_STAINS + random.normal(0, 0.08, (3, 3)))
        light = np.exp(np.log(light) @ np.linalg.solve(_STAINS, stains)).clip(0, 1)
    if not photographed:
        return np.asarray(255 * light, np.uint8)
    gammas, gains = np.exp(random.normal(0, 0.2, 3)), np.exp(random.normal(0, 0.06, 3))
    light = light**gammas * gains * random.uniform(0.75, 1)
    light = cv2.GaussianBlur(light, (0, 0), random.uniform(0.1, 1.2))
    light += random.normal(0, random.uniform(0, 0.015), light.shape)
    bgr = (255 * light[..., ::-1]).clip(0, 255).astype(np.uint8)
    jpeg = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, int(random.integers(25, 95))])[1]
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR), np.uint8)[..., ::-1]
