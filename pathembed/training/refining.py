"""The preset `refine`: the start's weights stay, and a linear mix of its layers is fitted.

The mix keeps what tells tiles apart, and drops what a new view of a tile changes. It is a linear
discriminant analysis in which each tile is a class, so it needs no labels.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg
import torch
from sklearn.utils.extmath import randomized_svd
from torch import nn

from pathembed.errors import Message, ModelError
from pathembed.export.networks import LayerMix, Layers, inner_layers
from pathembed.stats.folds import assign_folds
from pathembed.support.arrays import Integers, Mask, Vectors, numbered
from pathembed.training.comparison import (
    MOST_QUERIES,
    Comparison,
    RetrievalTask,
    Scores,
    compare,
    labels_to_judge_by,
    score_retrieval,
)
from pathembed.training.dataset import balanced_sample
from pathembed.training.job import Job
from pathembed.training.recipes import require_tiles
from pathembed.training.views import views_of

log = logging.getLogger(__name__)

_FEWEST_TILES = 16
_MOST_FOLDS = 10
# Colour tells tissues apart too, so its changes count for less than a turn of the tile.
_RECOLOURED_SHARE = 0.25
# A direction is damped once it holds more than this share of all that views change.
_RIDGE = 1 / 400
# The mix is sought among this many principal components for each value that it gives.
_SPARE_COMPONENTS = 2
# Each direction is divided by this power of its variance, so that the first few do not rule.
_FLATTENING = 1 / 8
_LEAST_VARIANCE = 1e-4
# A start's own mix weighs as much as this many new tiles.
_START_TILES = 1000
_TINY = 1e-12


@dataclass(frozen=True)
class Mix:
    centre: Vectors
    matrix: Vectors

    def __call__(self, features: Vectors) -> Vectors:
        return (features - self.centre) @ self.matrix


@dataclass(frozen=True)
class Refined:
    network: nn.Module
    tiles: int
    comparison: Comparison | None


def fit_mix(
    clean: Vectors, turned: Vectors, recoloured: Vectors, widths: Sequence[int], seed: int
) -> Mix:
    """Fit a mix to the features of tiles, and of two changed views of each.

    `widths` are those of the features' parts. The last is the encoder's own vector, whose width
    and spread the result keeps, so that a classifier's learning rate suits both.
    """
    centre = clean.mean(axis=0)
    starts = np.cumsum([0, *widths[:-1]])
    spreads = np.sqrt(np.add.reduceat(clean.var(axis=0), starts))
    weights = np.repeat(1 / np.where(spreads > _TINY, spreads, np.inf), widths)
    shares = (1 - _RECOLOURED_SHARE, turned), (_RECOLOURED_SHARE, recoloured)
    changes = [(view - clean) * math.sqrt(share) for share, view in shares]
    rows = np.concatenate([clean - centre, *changes]) * weights
    count = min(_SPARE_COMPONENTS * widths[-1], *rows.shape)
    basis = randomized_svd(rows, count, n_iter=3, random_state=seed)[2].T
    projected = np.split((rows @ basis).astype(np.float64), [len(clean)])
    between, within = (part.T @ part / len(clean) for part in projected)
    within += max(_RIDGE * np.trace(within), _TINY) * np.eye(count)
    variances, directions = (
        rising[..., ::-1][..., : widths[-1]] for rising in scipy.linalg.eigh(between, within)
    )
    # Few or repeated tiles leave directions with no variance, which must not be blown up.
    gains = variances.clip(max(_LEAST_VARIANCE * variances[0], _TINY)) ** -_FLATTENING
    gains *= spreads[-1] / np.sqrt(max(variances @ gains**2, _TINY))
    # Slide models standardise each value, which would blow up the weak directions. A rotation
    # gives every value a like share of all of them, and changes no ranking.
    turn = np.linalg.qr(np.random.default_rng(seed).standard_normal((len(gains),) * 2))[0]
    return Mix(
        centre, (weights[:, None] * (basis @ (directions * gains) @ turn)).astype(np.float32)
    )


def blend(start: Mix, fitted: Mix, clean: Vectors) -> Mix:
    """Move `start` towards `fitted`, the further the more tiles `clean` has."""
    old, new = Mix(fitted.centre, start.matrix)(clean), fitted(clean)
    # Rankings do not change when vectors are rotated, so first rotate the new onto the old.
    left, _, right = np.linalg.svd(new.T @ old, full_matrices=False)
    aligned = fitted.matrix @ left @ right * np.linalg.norm(old) / (np.linalg.norm(new) + _TINY)
    share = len(clean) / (len(clean) + _START_TILES)
    return Mix(fitted.centre, ((1 - share) * start.matrix + share * aligned).astype(np.float32))


def refine(job: Job) -> Refined:
    """Fit a mix to every case. The comparison fits others, each without one fold of the cases."""
    recipe, start, cases = job.recipe, job.start.network, numbered(job.labels.cases)
    assert recipe.fit_tiles
    rows = balanced_sample(np.arange(len(cases)), cases, recipe.fit_tiles, recipe.seed)
    require_tiles(len(rows), _FEWEST_TILES)
    start.to(job.device).eval()
    if isinstance(start, LayerMix):
        layers, own = start.layers, Mix(start.centre.cpu().numpy(), start.matrix.cpu().numpy())
    else:
        layers, own = Layers(start, inner_layers(start)), None
    with torch.no_grad():
        blank = torch.zeros(1, 3, recipe.input_px, recipe.input_px, device=job.device)
        widths = [part.shape[1] for part in layers.parts(blank)]
    log.info(
        "Refining %s on %s in %s: %d of %d tiles, and %d inner layers.",
        *(recipe.backbone, job.device, job.precision, len(rows), len(cases), len(layers.names)),
    )
    titled = zip(views_of(recipe.method), ("Tiles", "Turned", "Recoloured"), strict=True)
    clean, turned, recoloured = views = [job.encode(layers, rows, *each) for each in titled]
    if not all(np.isfinite(features).all() for features in views):
        cause = f"{recipe.backbone} gives values that are not finite in {job.precision}"
        raise ModelError(Message("{}. Check its weights, or use {precision:fp32}.", cause))

    def fit(chosen: Mask) -> Mix:
        mix = fit_mix(clean[chosen], turned[chosen], recoloured[chosen], widths, recipe.seed)
        return blend(own, mix, clean[chosen]) if own else mix

    def start_vectors(features: Vectors) -> Vectors:
        """What the start gives for the same tiles, without running it again."""
        return own(features) if own else features[:, -widths[-1] :]

    comparison = None
    if recipe.validation and (case_count := len(np.unique(cases[rows]))) > 1:
        labels = labels_to_judge_by(job.labels, rows, rows)
        searched = labels.sample(rows, len(rows))
        queries = labels.sample(searched, MOST_QUERIES)
        task = RetrievalTask(labels[searched], searched.searchsorted(queries))
        log.info("Comparing with the start, holding out each case in turn.")
        features = clean[rows.searchsorted(searched)], job.encode_restained(layers, queries)
        fold_count = min(round(1 / recipe.validation), case_count, _MOST_FOLDS)
        folds = assign_folds(cases[rows], np.zeros(len(rows)), fold_count, recipe.seed)
        after = score_held_out(task, *features, fit, folds, folds[rows.searchsorted(queries)])
        comparison = compare(task, score_retrieval(task, *map(start_vectors, features)), after)
    mix = fit(np.full(len(rows), True))
    network = LayerMix(layers, torch.from_numpy(mix.centre), torch.from_numpy(mix.matrix))
    return Refined(network, len(rows), comparison)


def score_held_out(
    task: RetrievalTask,
    clean: Vectors,
    restained: Vectors,
    fit: Callable[[Mask], Mix],
    folds: Integers,
    query_folds: Integers,
) -> Scores:
    """Score each query under a mix that was fitted without its fold of the tiles."""
    counts: dict[str, Integers] = defaultdict(lambda: np.zeros(len(query_folds), np.int64))
    ranks = []
    for fold in np.unique(query_folds):
        mix, is_held = fit(folds != fold), query_folds == fold
        part = replace(task, queries=task.queries[is_held])
        scores = score_retrieval(part, mix(clean), mix(restained[is_held]))
        ranks.append(scores.rank)
        for name, values in scores.counts.items():
            counts[name][is_held] = values
    return Scores(dict(counts), float(np.mean(ranks)))
