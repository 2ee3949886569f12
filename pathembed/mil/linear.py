"""Fitting a fold's linear models: the baseline on mean vectors, and that of the covariates."""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression, RidgeCV

from pathembed.mil.bags import floored, scaling_of_means
from pathembed.mil.cohort import Cohort
from pathembed.mil.comparators import ClinicalModel, LinearModel
from pathembed.mil.confounders import Blinding, even_weights
from pathembed.mil.folds import Fold
from pathembed.stats.linear import fit_linear
from pathembed.stats.metrics import auc
from pathembed.stats.survival import cox_misfit, cox_weights
from pathembed.support.arrays import Floats, Integers, Vectors

_SHRINKAGES = (0.9, 0.7, 0.3, 0.1)
_SHARPNESSES = np.geomspace(0.01, 1, 9)
_COX_COMPONENTS, _COX_PENALTY = 32, 0.1
_CLINICAL_COX_PENALTY = 0.01
# Validation sets are small, so the weights of the clinical and the slide score start from these.
_USUAL_WEIGHTS, _PULL = np.array([1, 0.5]), 2


def fit_baseline(
    cohort: Cohort, means: Vectors, fold: Fold, blinding: Blinding | None
) -> tuple[LinearModel, LinearModel]:
    """A model of the training bags, to validate, and one of the validation bags too, to test."""
    scaling, known = scaling_of_means(means[fold.train]), np.r_[fold.train, fold.validation]
    scaled = (means - scaling.mean) / scaling.spread
    if cohort.task == "classify":
        models = _discriminants(cohort, scaled, fold, blinding)
    else:
        fit = _ridge if cohort.events is None else _cox_on_components
        models = [fit(cohort, scaled, rows) for rows in (fold.train, known)]
    first, second = (
        LinearModel(raw := each.weights / scaling.spread[:, None], each.biases - scaling.mean @ raw)
        for each in models
    )
    return first, second


def _discriminants(
    cohort: Cohort, scaled: Vectors, fold: Fold, blinding: Blinding | None
) -> list[LinearModel]:
    """The shrinkage is that of the best AUC in validation, and the sharpness the likeliest."""
    seen = blinding.applied(scaled) if blinding else scaled
    truths, held_out = cohort.targets[fold.validation], scaled[fold.validation]

    def fitted(rows: Integers, shrinkage: float) -> LinearModel:
        weights = even_weights(cohort, rows) if blinding else np.ones(len(rows))
        found = fit_linear(
            seen[rows], cohort.targets[rows], len(cohort.classes), weights, shrinkage
        )
        blind = blinding.applied(found.weights.T).T if blinding else found.weights
        return LinearModel(blind.astype(float), found.biases.astype(float))

    def sharpened(model: LinearModel, factor: float) -> LinearModel:
        return LinearModel(
            factor * model.weights, factor * model.biases + _prior(cohort, fold.train)
        )

    def likelihood(model: LinearModel) -> float:
        return float(
            log_softmax(model.scores(held_out), axis=1)[np.arange(len(truths)), truths].sum()
        )

    def calibrated(shrinkage: float) -> tuple[LinearModel, float, float]:
        model = fitted(fold.train, shrinkage)
        factor = max(_SHARPNESSES, key=lambda each: likelihood(sharpened(model, each)))
        return sharpened(model, factor), shrinkage, factor

    tried = map(calibrated, _SHRINKAGES)
    model, shrinkage, factor = max(
        tried, key=lambda each: auc(truths, each[0].outputs(held_out))[0]
    )
    return [model, sharpened(fitted(np.r_[fold.train, fold.validation], shrinkage), factor)]


def _prior(cohort: Cohort, rows: Integers) -> Floats:
    """The scores of a model that knows nothing of a patient."""
    if cohort.task == "classify":
        return np.log(np.bincount(cohort.targets[rows]) / len(rows))
    return np.array([cohort.targets[rows].mean() if cohort.events is None else 0.0])


def _ridge(cohort: Cohort, vectors: Vectors | Floats, rows: Integers) -> LinearModel:
    model = RidgeCV(np.geomspace(1, 1e5, 11)).fit(vectors[rows], cohort.targets[rows])
    return LinearModel(model.coef_[:, None].astype(float), np.array([model.intercept_], float))


def _cox_on_components(cohort: Cohort, scaled: Vectors | Floats, rows: Integers) -> LinearModel:
    axes = np.linalg.svd(scaled[rows], full_matrices=False)[2]
    axes = axes[: min(_COX_COMPONENTS, max(1, len(rows) // 2))].T.astype(float)
    axes /= floored((scaled[rows] @ axes).std(axis=0))
    model = _cox(cohort, scaled @ axes, rows, _COX_PENALTY)
    return LinearModel(axes @ model.weights, model.biases)


def _cox(cohort: Cohort, vectors: Floats, rows: Integers, penalty: float) -> LinearModel:
    """Its risk is 0 for the median case."""
    assert cohort.events is not None
    weights = cox_weights(vectors[rows], cohort.targets[rows], cohort.events[rows], penalty)
    return LinearModel(weights[:, None], -np.median(vectors[rows] @ weights, keepdims=True))


def fit_clinical(
    cohort: Cohort, design: Floats, fold: Fold, validated: Vectors
) -> tuple[ClinicalModel, ClinicalModel]:
    """As `fit_baseline`, for the covariates in `design`.

    `validated` are the slide model's outputs for the validation bags, which weigh the two.
    """

    def fitted(rows: Integers) -> LinearModel:
        if cohort.events is not None:
            return _cox(cohort, design, rows, _CLINICAL_COX_PENALTY)
        if cohort.task == "regress":
            return _ridge(cohort, design, rows)
        model = LogisticRegression(max_iter=1000).fit(design[rows], cohort.targets[rows])
        first = len(cohort.classes) - len(model.coef_)  # With two classes, the first has no row.
        weights = np.pad(model.coef_.T, ((0, 0), (first, 0)))
        return LinearModel(weights, np.pad(model.intercept_, (first, 0)))

    rows, prior = fold.validation, _prior(cohort, fold.train)
    model = ClinicalModel(fitted(fold.train), prior, _USUAL_WEIGHTS)

    def loss(weights: Floats) -> float:
        scores = replace(model, weights=weights).combined_scores(design[rows], validated)
        return _misfit(cohort, rows, scores) + _PULL * float(
            np.square(weights - _USUAL_WEIGHTS).sum()
        )

    model = replace(model, weights=minimize(loss, _USUAL_WEIGHTS, bounds=[(0, None)] * 2).x)
    return model, replace(model, linear=fitted(np.r_[fold.train, rows]))


def _misfit(cohort: Cohort, rows: Integers, scores: Floats) -> float:
    """The negative log-likelihood of these bags' outcomes, but for a constant."""
    truths = cohort.targets[rows]
    if cohort.task == "classify":
        return -float(log_softmax(scores, axis=1)[np.arange(len(rows)), truths].sum())
    if cohort.events is None:
        return len(rows) / 2 * float(np.log(np.square(scores[:, 0] - truths).mean() + 1e-12))
    return cox_misfit(scores, np.ones(1), truths, cohort.events[rows]).value
