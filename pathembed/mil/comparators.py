"""What a slide model is compared with, as it is saved: its baseline and the clinical columns."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from pathembed.errors import CohortError
from pathembed.store.records import StoredSlide
from pathembed.support.arrays import Floats, Vectors
from pathembed.support.text import some_names, warn_about
from pathembed.tables.cells import as_label, number
from pathembed.tables.cohort import spelling

_MOST_LEVELS = 30
_MOST_NUMERIC_LEVELS = 10
Bag = Sequence[StoredSlide]


def outputs_of(scores: Floats) -> Vectors:
    """Probabilities from each class's score, or else the one value or risk as it is."""
    if scores.shape[1] > 1:
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        scores = odds / odds.sum(axis=1, keepdims=True)
    return scores.astype(np.float32)


@dataclass(frozen=True, eq=False)
class LinearModel:
    """`weights` have a column for each class, or one for a value or a risk."""

    weights: Floats
    biases: Floats

    def scores(self, vectors: Vectors | Floats) -> Floats:
        return np.asarray(vectors @ self.weights + self.biases)

    def outputs(self, vectors: Vectors | Floats) -> Vectors:
        return outputs_of(self.scores(vectors))

    @classmethod
    def mean(cls, models: Sequence[Self]) -> Self:
        weights = np.mean([model.weights for model in models], axis=0)
        return cls(weights, np.mean([model.biases for model in models], axis=0))


@dataclass(frozen=True, eq=False)
class ClinicalModel:
    """A model of the covariates, and the `weights` that add its score to a slide model's.

    `prior` is the score of a patient of whom nothing is known, which must not count twice.
    """

    linear: LinearModel
    prior: Floats
    weights: Floats

    def combined_scores(self, design: Floats, slide_outputs: Vectors) -> Floats:
        slides = np.log(slide_outputs.clip(1e-7)) if len(self.prior) > 1 else slide_outputs
        evidence = np.stack([self.linear.scores(design), slides], axis=-1) - self.prior[:, None]
        return np.asarray(self.prior + evidence @ self.weights)

    def outputs(self, design: Floats, slide_outputs: Vectors) -> dict[str, Vectors]:
        combined = outputs_of(self.combined_scores(design, slide_outputs))
        return {"clinical": self.linear.outputs(design), "combined": combined}

    @classmethod
    def mean(cls, models: Sequence[Self]) -> Self:
        return cls(
            LinearModel.mean([model.linear for model in models]),
            np.mean([model.prior for model in models], axis=0),
            np.mean([model.weights for model in models], axis=0),
        )


@dataclass(frozen=True)
class Covariate:
    """How a column becomes numbers: standardised, or as a flag for each of `levels` but the first.

    No patient is dropped for a missing value. It counts as the usual one, with a flag of its own.
    """

    column: str
    has_gaps: bool
    levels: Sequence[str] = ()
    centre: float = 0
    spread: float = 1

    @classmethod
    def of(cls, column: str, bags: Sequence[Bag]) -> Self:
        cells = _cells(column, bags)
        counts, has_gaps = Counter(filter(None, cells)), not all(cells)
        if len(counts) < 2:
            raise CohortError(
                f"A covariate must vary, and these cases have no two values of {column}."
            )
        words = sorted(cell for cell in counts if not math.isfinite(number(cell)))
        if not words:
            values = np.array(list(map(number, counts.elements())))
            return cls(column, has_gaps, (), float(np.median(values)), float(values.std()) or 1)
        if len(counts) - len(words) > _MOST_NUMERIC_LEVELS:
            raise CohortError(
                f"{column} holds numbers, and also {some_names(words)}. Correct or clear those "
                "with `pathembed metadata`."
            )
        if len(counts) > _MOST_LEVELS:
            raise CohortError(
                f"{column} has {len(counts)} values, and a covariate may have {_MOST_LEVELS}."
            )
        return cls(column, has_gaps, [level for level, _ in counts.most_common()])

    def encode(self, bags: Sequence[Bag]) -> Floats:
        cells = np.array(_cells(self.column, bags))
        if self.levels:
            values = 1.0 * (cells[:, None] == np.array(self.levels[1:]))
            is_known = np.isin(cells, self.levels)
        else:
            values = (np.array(list(map(number, cells)))[:, None] - self.centre) / self.spread
            is_known = np.isfinite(values[:, 0])
        unknown = sorted(set(cells[~is_known].tolist()) - {""})
        if np.isin(cells, unknown).sum() > is_known.sum():
            raise CohortError(
                f"Most values of {self.column} are new to the model: {some_names(unknown)}. "
                f"It knows {some_names(self.levels) or 'numbers'}. Write them in the same way "
                "with `pathembed metadata`."
            )
        warn_about(f"values of {self.column} are new to the model, and count as missing", unknown)
        return np.column_stack(
            [np.where(is_known[:, None], values, 0), *[~is_known] * self.has_gaps]
        )


def _cells(column: str, bags: Sequence[Bag]) -> list[str]:
    written = ((as_label(slide.metadata.get(column, "")) for slide in bag) for bag in bags)
    return [spelling(next(filter(None, cells), "")) for cells in written]


def design_of(covariates: Sequence[Covariate], bags: Sequence[Bag]) -> Floats | None:
    """A row of numbers for each bag."""
    return np.hstack([covariate.encode(bags) for covariate in covariates]) if covariates else None


@dataclass(frozen=True, eq=False)
class Comparators:
    """The mean of the folds' linear models, with the threshold of each."""

    baseline: LinearModel
    thresholds: Mapping[str, float | None]
    covariates: Sequence[Covariate] = ()
    clinical: ClinicalModel | None = None

    def to_json(self) -> dict[str, Any]:
        def listed(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in pairs}

        return asdict(self, dict_factory=listed)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        def linear(part: Mapping[str, Any]) -> LinearModel:
            return LinearModel(np.array(part["weights"]), np.array(part["biases"]))

        clinical = None
        if part := stored["clinical"]:
            arrays = np.array(part["prior"]), np.array(part["weights"])
            clinical = ClinicalModel(linear(part["linear"]), *arrays)
        covariates = [Covariate(**each) for each in stored["covariates"]]
        return cls(linear(stored["baseline"]), stored["thresholds"], covariates, clinical)
