"""Confounders such as the hospital: noticing them, and removing them from the features."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from pathembed.errors import Message, Option
from pathembed.mil.cohort import Cohort
from pathembed.mil.folds import Fold
from pathembed.stats.folds import assign_folds
from pathembed.stats.linear import fit_linear
from pathembed.stats.metrics import auc
from pathembed.store.groups import hospital_of_slide
from pathembed.support.arrays import Floats, Integers, Vectors, numbered
from pathembed.tables.cells import as_label
from pathembed.tables.cohort import hospital_columns, is_outcome, spelling

_LARGEST_P, _LEAST_CRAMERS_V, _FEWEST_CASES_A_VALUE = 0.01, 0.35, 3
_BATCH_NAME = re.compile(
    r"site|scan|batch|stain|cohort|source|dataset|study|project|origin|clinic(?!al)|klinik|country"
    r"|city|vendor|device|magnif|mpp|protocol"
)
_SHARES_REMOVED = (0, 0.1, 0.2, 0.35, 0.5)
_INNER_FOLDS, _SHRINKAGE = 5, 0.5
# A group's offset and weight are shrunk, as if it had this many more average cases.
_PRIOR_CASES = 4


def confounders(cohort: Cohort, folds: Sequence[Fold]) -> Iterator[str]:
    """Yield a warning for each possible batch that predicts the label from both sides of a fold.

    Only the user knows whether a `site` is a hospital or an organ.
    """
    hospitals = np.array(list(map(hospital_of_slide, cohort.slides)))
    if _confounds(cohort, folds, hospitals):
        yield Message(
            "The hospital predicts {}, and is on both sides of a fold, so these figures may be far "
            "too high. Leave out {group} to test on unseen hospitals.",
            cohort.label,
        )
    names = {name for slide in cohort.slides for name in slide.metadata} - {cohort.label}
    for name in sorted(names - set(hospital_columns(names))):
        if is_outcome(name) or not _BATCH_NAME.search(name):
            continue
        values = np.array(
            [spelling(as_label(each.metadata.get(name, ""))) for each in cohort.slides]
        )
        if _confounds(cohort, folds, values):
            yield Message(
                "{} predicts {}, and is on both sides of a fold. Is it a hospital, scanner or "
                "batch? Then these figures are too high, and {} keeps it apart. If it is the "
                "patient's own, like an anatomical site, they stand.",
                *(name, cohort.label, Option("group", name)),
            )


def _confounds(cohort: Cohort, folds: Sequence[Fold], values: np.ndarray) -> bool:
    from scipy.stats import chi2_contingency

    rows = np.unique(cohort.cases, return_index=True)[1]
    rows = rows[values[rows] != ""]
    kinds, strata = (numbered(series[rows]) for series in (values, cohort.strata))
    if not len(rows) or not strata.any() or not 0 < kinds.max() < len(rows) / _FEWEST_CASES_A_VALUE:
        return False
    if not any(set(values[fold.test]) & set(values[fold.train]) - {""} for fold in folds):
        return False
    table = np.zeros((kinds.max() + 1, strata.max() + 1))
    np.add.at(table, (kinds, strata), 1)
    test = chi2_contingency(table, correction=False)
    cramers_v_squared = (test.statistic - test.dof) / len(rows) / (min(table.shape) - 1)
    return bool(test.pvalue < _LARGEST_P and cramers_v_squared > _LEAST_CRAMERS_V**2)


@dataclass(frozen=True, eq=False)
class Blinding:
    """Orthonormal `directions` of scaled features to remove, and each training bag's weight."""

    directions: Vectors
    weights: Floats

    def applied(self, scaled: Vectors) -> Vectors:
        return np.asarray(scaled - scaled @ self.directions.T @ self.directions)


def blinding_of(
    cohort: Cohort, scaled_means: Vectors, fold: Fold, random: np.random.Generator
) -> Blinding:
    """The main directions in which the groups differ within a class, to be removed in a fold.

    A linear model on held-out groups chooses how many. The fold's test part is never used.
    """
    known = np.concatenate([fold.train, fold.validation])
    parts = assign_folds(cohort.groups[known], cohort.targets[known], _INNER_FOLDS, random)
    merits, count = np.zeros(len(_SHARES_REMOVED)), len(cohort.classes)
    for part in np.unique(parts):
        train, held_out = known[parts != part], known[parts == part]
        if min(len(set(cohort.targets[side])) for side in (train, held_out)) < 2:
            continue
        for at, blinding in enumerate(_candidates(cohort, scaled_means, train)):
            seen = blinding.applied(scaled_means)
            model = fit_linear(
                seen[train], cohort.targets[train], count, blinding.weights, _SHRINKAGE
            )
            merits[at] += auc(
                cohort.targets[held_out],
                log_softmax(model.logits(seen[held_out]).astype(float), axis=1),
            )[0]
    return _candidates(cohort, scaled_means, fold.train)[int(merits.argmax())]


def _candidates(cohort: Cohort, scaled_means: Vectors, rows: Integers) -> list[Blinding]:
    """A `Blinding` for each of `_SHARES_REMOVED`, from the bags in `rows`."""
    targets, means = cohort.targets[rows], scaled_means[rows]
    pairs = cohort.groups[rows] * len(cohort.classes) + targets
    _, firsts, cells, sizes = np.unique(
        pairs, return_index=True, return_inverse=True, return_counts=True
    )
    offsets = np.array(
        [
            means[cells == cell].mean(axis=0) - means[targets == targets[first]].mean(axis=0)
            for cell, first in enumerate(firsts)
        ]
    )
    trust = np.sqrt(sizes / (sizes + _PRIOR_CASES))[:, None]
    directions = np.linalg.svd(offsets * trust, full_matrices=False)[2].astype(np.float32)
    most = min(len(sizes) - len(set(targets)), len(directions))
    weights = even_weights(cohort, rows)
    return [
        Blinding(directions[: int(np.ceil(share * most))], weights) for share in _SHARES_REMOVED
    ]


def even_weights(cohort: Cohort, rows: Integers) -> Floats:
    """Weights of these bags that even out the groups within each class."""
    targets = cohort.targets[rows]
    cells = numbered(cohort.groups[rows] * len(cohort.classes) + targets)
    weights = 1 / (np.bincount(cells)[cells] + _PRIOR_CASES)
    return np.asarray(
        weights * np.bincount(targets)[targets] / np.bincount(targets, weights)[targets]
    )
