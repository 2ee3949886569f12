"""Finding copies, re-encodings and rescans, by their thumbnails or else by their tiles.

Only a slide's few nearest slides are compared with it. Looking alike is not enough, as slides of
one tissue do. One must fit onto the other by a turn and a shift.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import cv2
import numpy as np
from numpy.typing import NDArray

from pathembed.quality.measuring import measures_of
from pathembed.slides.images import load_image
from pathembed.slides.tiling import grid_step
from pathembed.stats.neighbours import nearest
from pathembed.store.cache import Arrays
from pathembed.store.means import sampled_means, sampled_means_of
from pathembed.store.measures import Measures
from pathembed.store.records import StoredSlide
from pathembed.store.rows import RowReader
from pathembed.store.snapshot import Snapshot
from pathembed.support.arrays import Floats, Integers, Vectors, evenly
from pathembed.support.files import comparable_digests
from pathembed.support.processes import usable_cores

Pair = tuple[int, int]
_CANDIDATES = 5
_MOST_NAMED_COPIES = 20
# Comparing tiles reads both bags whole. The likeliest pairs go first, and the search stops once
# this many floats were read for pairs that did not match.
_FLOATS_IN_VAIN = 600_000_000
_KEYPOINTS, _FEWEST_MATCHES, _MATCH_RATIO, _MATCH_WITHIN_PX = 300, 8, 0.85, 4
_BORDER_PX = 16
_TISSUE_BELOW_GLASS = 10
_LEAST_OVERLAP, _LEAST_CORRELATION = 0.4, 0.7
_RINGS, _RING_UM = 24, 600
_PROBES, _FEWEST_PROBES = 128, 3
_SAME_TILE = 0.5
_LEAST_FITTING_SHARE, _FIT_WITHIN_TILES, _LARGEST_ZOOM = 0.3, 0.8, 1.25


@dataclass(frozen=True)
class Duplicate:
    """Two slides that show one piece of tissue."""

    first: str
    second: str
    same_case: bool

    def __str__(self) -> str:
        return f"{self.first} = {self.second}"


def find_duplicates(
    snapshot: Snapshot, measures: Sequence[Measures | None] | None = None
) -> list[Duplicate]:
    """The pairs, with those of different cases first. Of patches, only exact copies are found."""
    known = measures or measures_of(snapshot, read_slides=False)

    def compute() -> Arrays:
        return {"pairs": _pairs(snapshot, known, sampled_means(snapshot))}

    pictured = [at for at, measured in enumerate(known) if measured]
    pairs = snapshot.stored("duplicates-1", compute, pictured)["pairs"]
    return _named(snapshot, pairs)


def duplicates_among(snapshot: Snapshot) -> list[Duplicate]:
    """As `find_duplicates`, but not cached.

    This is for a snapshot of a few slides, which must not replace the whole cohort's cached pairs.
    """
    known = measures_of(snapshot, read_slides=False)
    means = sampled_means_of(snapshot, np.asarray, snapshot.recipe.dim)
    return _named(snapshot, _pairs(snapshot, known, means))


def _pairs(snapshot: Snapshot, known: Sequence[Measures | None], means: Vectors) -> Integers:
    pairs = set(_copies(snapshot, means))
    whole = np.flatnonzero([slide.tiles and slide.kind != "patch" for slide in snapshot.slides])
    alike = [pair for pair in _near_pairs(whole, means[whole]) if pair not in pairs]
    pairs.update(_by_pictures(snapshot, known, alike))
    unseen = [pair for pair in alike if not all(known[at] for at in pair)]
    pairs.update(_by_tiles(snapshot, unseen))
    return np.array(sorted(pairs), np.int64).reshape(-1, 2)


def _named(snapshot: Snapshot, pairs: Integers) -> list[Duplicate]:
    slides = ((snapshot.slides[first], snapshot.slides[second]) for first, second in pairs)
    found = [Duplicate(a.slide_id, b.slide_id, a.case_id == b.case_id) for a, b in slides]
    return sorted(found, key=lambda pair: pair.same_case)


def _copies(snapshot: Snapshot, means: Vectors) -> Iterator[Pair]:
    """The pairs of exact copies: those with the same source file, or the same mean vector."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    digests = comparable_digests([slide.digest for slide in snapshot.slides])
    for at, slide in enumerate(snapshot.slides):
        if slide.digest and (slide.tiles or slide.kind != "imported"):  # Empty bags are all alike.
            groups[digests[at]].append(at)
        if slide.tiles:
            groups[means[at].tobytes()].append(at)
    for first, *others in groups.values():
        # In a large group, each is paired only with the first: a thousand blank patches would be
        # half a million pairs.
        many = len(others) > _MOST_NAMED_COPIES
        yield from (
            ((first, other) for other in others) if many else combinations([first, *others], 2)
        )


def _near_pairs(slides: Integers, vectors: Vectors) -> list[Pair]:
    """Each slide paired with its nearest. Pairs that are unusually close for a slide come first."""
    if len(slides) < 2:
        return []
    rows, distances = nearest(vectors, vectors, min(_CANDIDATES, len(slides) - 1), (slides, slides))
    closeness = distances / distances[:, -1:].clip(1e-12)
    starts, ranks = np.unravel_index(np.argsort(closeness, axis=None, kind="stable"), rows.shape)
    ends = np.sort([slides[starts], slides[rows[starts, ranks]]], axis=0)
    return list(dict.fromkeys(zip(*ends.tolist(), strict=True)))


def _by_pictures(
    snapshot: Snapshot, measures: Sequence[Measures | None], alike: Sequence[Pair]
) -> list[Pair]:
    seen = {
        at: measured.appearance
        for at, measured in enumerate(measures)
        if measured and measured.appearance.tissue_mm2
    }

    def thumbnail(at: int) -> Thumbnail:
        return Thumbnail(seen[at].thumbnail, seen[at].box.width * (snapshot.slides[at].mpp or 1))

    with ThreadPoolExecutor(usable_cores()) as threads:
        shown = dict(zip(seen, threads.map(thumbnail, seen), strict=True))
        # Another scanner can change a slide's vectors much, but not the shape of its tissue.
        shaped = _near_pairs(
            np.array(list(shown)), np.array([thumbnail.profile for thumbnail in shown.values()])
        )
        pairs = [pair for pair in {*alike, *shaped} if pair[0] in shown and pair[1] in shown]
        verdicts = threads.map(lambda pair: same_picture(shown[pair[0]], shown[pair[1]]), pairs)
        return [pair for pair, same in zip(pairs, verdicts, strict=True) if same]


def _by_tiles(snapshot: Snapshot, pairs: Sequence[Pair]) -> Iterator[Pair]:
    in_vain = 0
    for pair in pairs:
        first, second = (Bag(snapshot.reader, snapshot.slides[at]) for at in pair)
        if same_tiles(first, second):
            yield pair
        elif (in_vain := in_vain + first.vectors.size + second.vectors.size) > _FLOATS_IN_VAIN:
            return


class Thumbnail:
    """A thumbnail's keypoints. Its pixels are decoded on demand, to spare the memory."""

    def __init__(self, jpeg: bytes, width_um: float) -> None:
        self._jpeg = jpeg
        grey = self.grey()
        # Without a border, tissue at the edge would have no keypoints.
        framed = np.pad(grey, _BORDER_PX, "edge")
        orb = cv2.ORB.create(_KEYPOINTS, nlevels=4, edgeThreshold=_BORDER_PX, fastThreshold=4)
        keypoints, self.descriptors = orb.detectAndCompute(framed, None)
        self.points = np.array([keypoint.pt for keypoint in keypoints], np.float32) - _BORDER_PX
        self.profile = _radial_profile(_tissue(grey), width_um / grey.shape[1])

    def grey(self) -> NDArray[np.uint8]:
        return np.asarray(cv2.cvtColor(load_image(self._jpeg), cv2.COLOR_RGB2GRAY), np.uint8)


def _tissue(grey: NDArray[np.uint8]) -> NDArray[np.uint8]:
    glass = np.percentile(grey[::4, ::4], 98)
    stained = cv2.blur(grey, (5, 5)) < glass - _TISSUE_BELOW_GLASS
    return np.asarray(stained).view(np.uint8)


def _radial_profile(tissue: NDArray[np.uint8], mpp: float) -> Vectors:
    """How much tissue lies within each ring around its centre, which no turn or shift changes."""
    places = np.argwhere(tissue[::2, ::2]) * 2 * mpp
    radii = np.linalg.norm(places - places.mean(axis=0), axis=1) if len(places) else np.empty(0)
    within = np.searchsorted(np.sort(radii), np.arange(1, _RINGS + 1) * _RING_UM)
    return np.asarray(np.sqrt(within) * mpp, np.float32)


def same_picture(first: Thumbnail, second: Thumbnail) -> bool:
    """Whether a turn and a shift fit one thumbnail onto the other, down to its fine detail."""
    if min(len(first.points), len(second.points)) < _FEWEST_MATCHES:
        return False
    pairs = cv2.BFMatcher(cv2.NORM_HAMMING).knnMatch(first.descriptors, second.descriptors, k=2)
    clear = {
        match.trainIdx: match.queryIdx
        for match, rival in pairs
        if match.distance < _MATCH_RATIO * rival.distance
    }
    starts, ends = first.points[list(clear.values())], second.points[list(clear)]
    if (motion := _motion(starts, ends, _MATCH_WITHIN_PX, _FEWEST_MATCHES)) is None:
        return False
    ours, theirs = first.grey(), second.grey()
    moved, tissue = (
        cv2.warpAffine(picture, motion, theirs.shape[::-1]) for picture in (ours, _tissue(ours))
    )
    inner = [cv2.erode(mask, np.ones((9, 9), np.uint8)) > 0 for mask in (tissue, _tissue(theirs))]
    # Serial sections share outlines and shading, so only fine detail in the tissue is compared.
    shared = inner[0] & inner[1]
    if shared.sum() <= _LEAST_OVERLAP * max(mask.sum() for mask in inner):
        return False
    details = [_detail(shades)[shared] for shades in (moved, theirs)]
    with np.errstate(invalid="ignore"):
        return bool(np.min(np.corrcoef(details)) >= _LEAST_CORRELATION)


def _detail(grey: NDArray[np.generic]) -> Vectors:
    shades = grey.astype(np.float32)
    return np.asarray(cv2.GaussianBlur(shades, (0, 0), 1) - cv2.GaussianBlur(shades, (0, 0), 2.5))


def _motion(start: Vectors, end: Vectors, within: float, fewest: float) -> Floats | None:
    """The turn, zoom and shift that takes at least the `fewest` of these points to their ends."""
    if len(start) < fewest:
        return None
    motion, fitting = cv2.estimateAffinePartial2D(
        start, end, ransacReprojThreshold=within, maxIters=300
    )
    return np.asarray(motion, float) if motion is not None and fitting.sum() >= fewest else None


class Bag:
    """A slide's tiles, less their mean, which is what a darker scan changes most."""

    def __init__(self, reader: RowReader, slide: StoredSlide) -> None:
        self._reader, self._slide = reader, slide
        self.vectors = reader.read(slide.file, slide.rows).features
        self.vectors -= self.vectors.mean(axis=0)

    @cached_property
    def places(self) -> Vectors | None:
        """The tiles' places, in steps of their grid."""
        slide = self._slide
        coords = self._reader.footprints(slide.file, slide.rows).coords
        return None if coords is None else np.asarray(coords / grid_step(coords), np.float32)


def same_tiles(first: Bag, second: Bag) -> bool:
    """Whether the first bag's tiles have near copies in the second, or match it place by place."""
    if min(len(first.vectors), len(second.vectors)) < _FEWEST_PROBES:
        return False
    rows = evenly(len(first.vectors), _PROBES)
    matches, across = nearest(first.vectors[rows], second.vectors, 2)
    within = nearest(first.vectors[rows], first.vectors, 2)[1]
    # A large bag has something near to any tile, so a copy must be far nearer than the runner-up.
    if np.mean(across[:, 0] < _SAME_TILE * np.minimum(across, within)[:, 1]) > 0.5:
        return True
    if first.places is None or second.places is None:
        return False
    # Tiles at the rim are left out. They match by where their glass is, in any two slides of one
    # shape.
    inner = nearest(first.places[rows], first.places, 5)[1][:, -1] < 1.1
    ends, firsts = np.unique(matches[inner, 0], return_index=True)
    fewest = max(_FEWEST_MATCHES, _LEAST_FITTING_SHARE * inner.sum())
    starts = first.places[rows[inner][firsts]]
    motion = _motion(starts, second.places[ends], _FIT_WITHIN_TILES, fewest)
    return motion is not None and 1 / _LARGEST_ZOOM < np.hypot(*motion[0, :2]) < _LARGEST_ZOOM
