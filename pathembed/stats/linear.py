"""The linear classifier: a linear discriminant whose covariance is shrunk towards a sphere.

It has a closed form, so a consult can fit it while the user waits. On held-out slides it was at
least as accurate as logistic regression, and several times as fast (`benchmarks/linear.py`).
scikit-learn's takes no weights for the rows, and needs a second to import.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pathembed.stats.folds import assign_folds
from pathembed.support.arrays import Floats, Integers, Mask, Vectors, numbered

LEAST_SHRINKAGE = 0.03


@dataclass(frozen=True, eq=False)
class Linear:
    """`weights` are [D, classes]. A class that is not `learnt` had no rows, and is never chosen."""

    weights: Vectors
    biases: Vectors
    learnt: Mask

    def logits(self, vectors: Vectors) -> Vectors:
        """Log-probabilities but for a constant, if all classes are equally common."""
        return np.asarray(vectors @ self.weights + self.biases, np.float32)

    def predict(self, vectors: Vectors) -> Integers:
        return np.asarray(np.where(self.learnt, self.logits(vectors), -np.inf).argmax(axis=1))


def fit_linear(
    vectors: Vectors,
    classes: Integers,
    count: int,
    weights: Floats,
    shrinkage: float = LEAST_SHRINKAGE,
    *,
    means: Vectors | None = None,
    changes: Vectors | None = None,
) -> Linear:
    """Learn `count` classes from rows with these `weights`. Few rows raise the `shrinkage`.

    `means` replace the classes' plain means. `changes` are moves that keep a row's class.
    """
    dim, totals = vectors.shape[1], np.bincount(classes, weights, count)
    if means is None:
        shares = (weights / totals[classes]).astype(np.float32)
        means = np.zeros((count, dim), np.float32)
        for number in np.flatnonzero(totals):
            means[number] = shares[classes == number] @ vectors[classes == number]
    # The spread of the rows about their class is taken to be common to all classes.
    residuals = vectors - means[classes]
    residuals *= np.sqrt(weights / weights.sum()).astype(np.float32)[:, None]
    if changes is not None and len(changes):
        residuals = np.concatenate([residuals, changes / len(changes) ** 0.5])
    shrinkage = max(shrinkage, dim / (dim + 4 * len(vectors)))
    variance = float(np.einsum("nd,nd->n", residuals, residuals).sum(dtype=float))
    ridge = shrinkage * max(variance, 1e-3) / dim
    solved = _solve(residuals, 1 - shrinkage, ridge, means.T)
    biases = -0.5 * (means * solved.T).sum(axis=1)
    return Linear(solved.astype(np.float32), biases.astype(np.float32), totals > 0)


def _solve(rows: Vectors, scale: float, ridge: float, right: Vectors) -> Floats:
    """(scale × rowsᵀ rows + ridge × I)⁻¹ `right`, by Woodbury's identity if the rows are few."""
    if len(rows) >= rows.shape[1]:
        scatter = scale * (rows.T @ rows) + ridge * np.eye(rows.shape[1])
        return np.asarray(np.linalg.solve(scatter, right), np.float64)
    few = rows.astype(np.float64)
    inner = np.linalg.solve(few @ few.T + ridge / scale * np.eye(len(few)), few @ right)
    return np.asarray((right - few.T @ inner) / ridge)


def case_weights(classes: Integers, cases: ArrayLike) -> Floats:
    """Of tiles. A case of 400 tiles tells more than one of 4, but not a hundred times more."""
    groups = numbered(numbered(cases) * (classes.max() + 1) + classes)
    return np.asarray(np.bincount(groups)[groups] ** -0.5)


def cross_predict(
    vectors: Vectors, classes: Integers, cases: Integers, folds: Integers
) -> Integers:
    """Each row's class, by a classifier that learnt from the other folds.

    It is -1 where those have fewer than two classes, or lack the row's own.
    """
    predicted, weights = np.full(len(classes), -1), case_weights(classes, cases)
    for fold in np.unique(folds):
        if len(np.unique(classes[train := folds != fold])) > 1:
            model = fit_linear(vectors[train], classes[train], classes.max() + 1, weights[train])
            test = ~train & model.learnt[classes]
            predicted[test] = model.predict(vectors[test])
    return predicted


def held_out_recalls(vectors: Vectors, classes: Integers, cases: Integers) -> dict[int, float]:
    """Each class's share of right answers, in five folds of whole cases.

    A class that lies in one case cannot be both learnt and tested, and has none.
    """
    predicted = cross_predict(vectors, classes, cases, assign_folds(cases, classes, 5))
    tested = predicted >= 0
    return {
        number: float(np.mean(predicted[tested & (classes == number)] == number))
        for number in np.unique(classes[tested]).tolist()
    }
