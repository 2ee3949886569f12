"""For `evaluate`: how often a consult is right, is wrong, and suggests nothing."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from pathembed.retrieval.classifier import DiagnosisClassifier
from pathembed.retrieval.held_out import LabelledTiles
from pathembed.retrieval.queries import MOST_STORED_TILES
from pathembed.support.arrays import Floats, Integers, Mask, Vectors, evenly

_BINS = 10
_FIRST_FEW = 3
UNITS = {
    "query": "each query",
    "slide": "each whole slide",
    "unknown": "each query whose diagnosis the other cases lack",
}
"""What suggestions are scored for."""


class _Answers(NamedTuple):
    """A row for each query. `true` marks its diagnosis, if that is one of the classifier's."""

    categories: Integers
    true: Mask
    probabilities: Vectors
    suggested: Mask
    familiar: Mask


@dataclass(frozen=True, kw_only=True)
class SuggestionScores:
    """What a consult gave some `queries`. Every diagnosis weighs the same.

    `top1`, `wrong` and `refused` sum to one: the first suggestion is right, it is wrong, or there
    is none. `top3` is the share with their diagnosis among the first three.

    The rest is of the queries that got suggestions. `coverage` is the share whose diagnosis is
    among them, and `set_size` their mean number. `confidence` is the first one's mean probability,
    and `calibration_error` the mean gap between that and being right, in ten bins. `brier` is the
    squared error of all probabilities. A figure that would say nothing is None.
    """

    queries: int
    top1: float
    wrong: float
    refused: float
    top3: float | None = None
    coverage: float | None = None
    set_size: float | None = None
    confidence: float | None = None
    calibration_error: float | None = None
    brier: float | None = None

    @classmethod
    def of(cls, answers: _Answers) -> Self:
        categories, true, odds, suggested, _ = answers
        counts = np.bincount(categories)
        weights = 1 / counts[categories] / np.count_nonzero(counts)
        found = np.take_along_axis(true & suggested, np.argsort(-odds, axis=1, stable=True), axis=1)
        answered, right, sure = suggested.any(axis=1), found[:, 0], odds.max(axis=1)
        figures = {"top1": right, "wrong": answered & ~right, "refused": ~answered}
        if odds.shape[1] > _FIRST_FEW and true.any():
            figures["top3"] = found[:, :_FIRST_FEW].any(axis=1)
        scores = {name: float(weights @ rows) for name, rows in figures.items()}
        if answered.any():
            weights = weights * answered / (weights @ answered)
            scores["confidence"] = float(weights @ sure)
            scores["set_size"] = float(weights @ suggested.sum(axis=1))
        if answered.any() and true.any():
            bins = np.minimum((sure * _BINS).astype(int), _BINS - 1)
            gaps = np.bincount(bins, weights * (sure - right))
            scores["coverage"] = float(weights @ found.any(axis=1))
            scores["calibration_error"] = float(np.abs(gaps).sum())
            scores["brier"] = float(weights @ np.square(odds - true).sum(axis=1))
        return cls(queries=len(categories), **scores)


class SuggestionScorer:
    """Consults with each query, and with each slide whose tiles have one diagnosis.

    `categories` number the queries' diagnoses. `truths` does so as the classifiers do, and is -1
    for a diagnosis that no other case has. The classifiers know `count` diagnoses.
    """

    def __init__(
        self, asked: LabelledTiles, categories: Integers, truths: Integers, count: int
    ) -> None:
        self._asked, self._categories, self._truths, self._count = asked, categories, truths, count
        self._found: dict[str, list[_Answers]] = {unit: [] for unit in UNITS}

    def add(self, queries: Integers, classifier: DiagnosisClassifier | None) -> None:
        asked, known = self._asked, self._truths[queries] >= 0
        for unit, ours in (("query", queries[known]), ("unknown", queries[~known])):
            tiles = asked.rows_of(ours), asked.counts[ours]
            self._consult(unit, classifier, ours, *tiles, asked.samples[ours])
        # The tiles of a slide are next to each other in `asked`.
        queries = queries[known & (asked.counts[queries] == 1)]
        names = asked.slide_ids[queries]
        slides = [
            tiles[evenly(len(tiles), MOST_STORED_TILES)]
            for tiles in np.split(queries, np.flatnonzero(names[1:] != names[:-1]) + 1)
            if len(tiles) > 1 and not np.ptp(self._truths[tiles])
        ]
        if slides:
            firsts, counts = np.array([(tiles[0], len(tiles)) for tiles in slides]).T
            rows = asked.rows_of(np.concatenate(slides))
            self._consult("slide", classifier, firsts, rows, counts, counts)

    def scores(self) -> dict[str, SuggestionScores]:
        return {
            unit: SuggestionScores.of(_Answers(*map(np.concatenate, zip(*found, strict=True))))
            for unit, found in self._found.items()
            if found
        }

    def familiar_share(self) -> float:
        queries = self._found["query"] + self._found["unknown"]
        return float(np.concatenate([answers.familiar for answers in queries]).mean())

    def _consult(
        self,
        unit: str,
        classifier: DiagnosisClassifier | None,
        queries: Integers,
        rows: Integers,
        counts: Integers,
        samples: Floats,
    ) -> None:
        """Each of the `queries` stands for the next `counts` of the `rows` of vectors."""
        if not len(queries):
            return
        asked, true = self._asked, self._truths[queries, None] == np.arange(self._count)
        odds, suggested = np.zeros(true.shape, np.float32), np.zeros_like(true)
        familiar = ~asked.blank[queries]
        if classifier:
            features, starts = asked.vectors[rows], np.cumsum(counts) - counts
            strangeness = classifier.strangeness(features)
            if len(rows) > len(queries):
                strangeness = np.array(list(map(np.median, np.split(strangeness, starts[1:]))))
            familiar &= strangeness <= classifier.limit(samples, asked.photo[queries])
            sums = np.add.reduceat(classifier.linear.evidence(features), starts)
            means = np.asarray(sums / counts[:, None], np.float32)
            odds = classifier.linear.probabilities(means, samples)
            suggested = classifier.suggested(odds, samples) & familiar[:, None]
        self._found[unit].append(
            _Answers(self._categories[queries], true, odds, suggested, familiar)
        )
