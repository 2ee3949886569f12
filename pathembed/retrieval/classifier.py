"""The classifier behind a consult: which diagnoses it suggests, and when it suggests none.

Every diagnosis weighs the same, however many cases it has. All that it claims is first tried on
held-out hospitals, or on held-out cases if there is one hospital.
"""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from pathembed.retrieval.calibration import at_size, calibrated, fit_calibration, fit_limits
from pathembed.retrieval.examples import CHECKED_TILES, Examples, balanced_sample, ranks_better
from pathembed.retrieval.hospitals import (
    class_and_hospital_effects,
    confounded,
    folds_of,
    folds_with_several_hospitals,
)
from pathembed.retrieval.novelty import PHOTO_ALLOWANCE, NoveltyDetector, held_out_novelty
from pathembed.retrieval.ranking import Space
from pathembed.stats.linear import case_weights, fit_linear
from pathembed.store.cache import Arrays
from pathembed.support.arrays import Floats, Integers, Mask, Vectors

# When a stored tile is ranked, its known diagnosis gets this share of its probabilities.
_OWN_LABEL = 0.15
# The share of a learned cosine that comes from the diagnosis. The rest comes from likeness.
_DIAGNOSIS_SHARE = 0.6
# Other organs, and diagnoses that the atlas lacks, tend to fall between those that it has. So a
# tile's novelty is raised by this share of the probability that its likeliest diagnosis lacks.
_AMBIGUITY_SHARE = 0.25
_LEAST_NARROWED = 0.05


@dataclass(frozen=True, eq=False)
class Discriminant:
    """A calibrated linear classifier of features. `cases` counts each class's training cases."""

    centre: Vectors
    weights: Vectors
    offsets: Vectors
    cases: Floats
    calibration: Floats

    def evidence(self, features: Vectors) -> Vectors:
        """Logits, before calibration. Those of several tiles may be averaged."""
        return np.asarray(Space(self.centre).project(features) @ self.weights + self.offsets)

    def probabilities(self, evidence: Vectors, samples: Floats | float = 1) -> Vectors:
        """For `evidence` that is the mean over `samples` independent tiles."""
        settings = np.array([at_size(setting, samples) for setting in self.calibration])
        return calibrated(evidence, self.cases, self.cases > 0, settings)

    def project(self, features: Vectors, classes: Integers | None = None) -> Vectors:
        """Unit vectors whose cosine blends likeness with agreement about the diagnosis."""
        vectors = Space(self.centre).project(features)
        odds = self.probabilities(vectors @ self.weights + self.offsets)
        if classes is not None:
            labelled = np.flatnonzero(classes >= 0)
            odds[labelled] *= 1 - _OWN_LABEL
            odds[labelled, classes[labelled]] += _OWN_LABEL
        parts = (1 - _DIAGNOSIS_SHARE) ** 0.5 * vectors, np.sqrt(_DIAGNOSIS_SHARE * odds)
        return np.hstack(parts, dtype=np.float32)

    @classmethod
    def fit(cls, examples: Examples, space: Space, variations: Vectors) -> Self:
        """One that is still to be calibrated. It learns to overlook what `variations` change."""
        vectors, classes, means = space.project(examples.units), examples.classes, None
        if np.ptp(examples.hospitals):
            means = class_and_hospital_effects(examples, vectors)[0]
        weights, (before, after) = case_weights(classes, examples.cases), space.project(variations)
        linear = fit_linear(
            vectors, classes, examples.count, weights, means=means, changes=after - before
        )
        cases = examples.cases_by_hospital().sum(axis=1, dtype=float)
        return cls(space.centre, linear.weights, linear.biases, cases, np.empty((3, 0)))


@dataclass(frozen=True, eq=False)
class DiagnosisClassifier:
    """`limits` and `cutoffs` hold, by size of bag, the most strangeness and least probability.

    `confounded` marks the classes that cannot be told from a hospital. `has_skill` says that it
    beats chance, and `helps` that `linear.project` ranks better than likeness alone.
    """

    linear: Discriminant
    detector: NoveltyDetector
    limits: Floats
    cutoffs: Floats
    confounded: Mask
    has_skill: Mask
    helps: Mask

    @property
    def candidates(self) -> Mask:
        """The classes that can be suggested at all."""
        return (self.linear.cases > 0) & ~self.confounded

    def strangeness(self, features: Vectors) -> Floats:
        """Of each tile. That of an image or slide is the median of its tiles."""
        odds = self.linear.probabilities(self.linear.evidence(features))
        return _strangeness(self.detector.novelty(features), odds)

    def limit(self, samples: Floats | float, photo: Mask | bool) -> Floats:
        """The most strangeness that a familiar query has."""
        return np.asarray(at_size(self.limits, samples) * np.where(photo, PHOTO_ALLOWANCE, 1))

    def suggested(self, probabilities: Vectors, samples: Floats | float) -> Mask:
        """The classes that it stands behind, for familiar queries: a conformal set, or none."""
        first = probabilities.argmax(axis=-1)[..., None]
        likely = probabilities >= at_size(self.cutoffs, samples)[..., None]
        listed = likely | (first == np.arange(len(self.confounded)))
        return np.asarray(listed & self.candidates & ~self.confounded[first] & self.has_skill)

    def to_arrays(self) -> Arrays:
        own = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return own | vars(self.linear) | vars(self.detector)

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        rest = dict(arrays)
        linear, detector = (
            {field.name: rest.pop(field.name) for field in fields(part)}
            for part in (Discriminant, NoveltyDetector)
        )
        return cls(Discriminant(**linear), NoveltyDetector(**detector), **rest)

    @classmethod
    def fit(cls, examples: Examples, space: Space, variations: Vectors) -> Self:
        folds, doubtful = folds_of(examples), confounded(examples)
        final, tried = Discriminant.fit(examples, space, variations), {}
        evidence = np.zeros((len(examples), examples.count), np.float32)
        present = np.zeros(evidence.shape, bool)
        for fold in np.unique(folds).tolist() if folds.any() else ():
            ours = folds == fold
            model = tried[fold] = Discriminant.fit(examples[~ours], space, variations)
            evidence[ours], present[ours] = model.evidence(examples.units[ours]), model.cases > 0
        learnt = present[np.arange(len(examples)), examples.classes]
        fair = learnt & ~doubtful[examples.classes]
        tested, held_out = examples[fair], (evidence[fair], final.cases - 1, present[fair])
        calibration, cutoffs = fit_calibration(tested, *held_out)
        has_skill = _has_skill(tested, calibrated(*held_out, calibration[:, 0]), cutoffs)
        tried = {fold: replace(model, calibration=calibration) for fold, model in tried.items()}

        def reranked(fold: int, asked: Examples, stored: Examples) -> Vectors:
            project = tried[fold].project
            return np.asarray(project(asked.units) @ project(stored.units, stored.classes).T)

        rows = balanced_sample(examples.classes, CHECKED_TILES)
        checked, folds = examples[rows], folds[rows]
        can_rank = has_skill and not doubtful.any()
        helps = can_rank and ranks_better(checked, space.project(checked.units), folds, reranked)
        # Without a second case of any class, the other classes' cases must set the limit.
        typical = np.flatnonzero(learnt[rows] if learnt[rows].any() else present[rows].any(axis=1))
        seen = rows[typical]
        odds = calibrated(evidence[seen], final.cases - 1, present[seen], calibration[:, 0])
        novelty = held_out_novelty(checked.units, folds_with_several_hospitals(checked), variations)
        return cls(
            replace(final, calibration=calibration),
            NoveltyDetector.fit(checked.units, variations),
            fit_limits(checked[typical], _strangeness(novelty[typical], odds)),
            cutoffs,
            doubtful,
            np.array(has_skill),
            np.array(helps),
        )


def _has_skill(tested: Examples, probabilities: Vectors, cutoffs: Floats) -> bool:
    """Whether the held-out `probabilities` beat chance, and their sets ever leave a class out."""
    if len(np.unique(tested.classes)) < 2:
        return False
    choices = np.count_nonzero(probabilities, axis=1)
    right = probabilities.argmax(axis=1) == tested.classes
    narrowed = np.count_nonzero(probabilities >= cutoffs.max(), axis=1) < choices
    return tested.shows(right - 1 / choices) and tested.weights() @ narrowed > _LEAST_NARROWED


def _strangeness(novelty: Floats, probabilities: Vectors) -> Floats:
    return np.asarray(novelty * (1 + _AMBIGUITY_SHARE * (1 - probabilities.max(axis=1))))
