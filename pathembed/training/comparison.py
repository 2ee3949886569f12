"""Whether a trained encoder is better than its start. Each searches with held-out cases' tiles."""

import logging
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from torch import nn

from pathembed.errors import Message
from pathembed.stats.intervals import Interval, difference, mean_over_classes
from pathembed.stats.neighbours import nearest
from pathembed.support.arrays import Integers, Mask, Vectors, numbered, unit_rows
from pathembed.training.dataset import Split, TileLabels
from pathembed.training.job import Job
from pathembed.training.views import PLAIN

log = logging.getLogger(__name__)

Verdict = Literal["better", "no better", "worse", "collapsed"]

MOST_QUERIES = 600
_MOST_OTHER_TILES = 1200
_HITS = 10
_COLLAPSED_SHARE = 0.25
# Unit vectors that are closer together than this differ by little more than rounding.
_LEAST_SPREAD = 1e-4


@dataclass(frozen=True)
class RetrievalTask:
    """The labels of the tiles that are searched, and the places of the queries among them."""

    labels: TileLabels
    queries: Integers


@dataclass(frozen=True)
class Scores:
    """One encoder's count for each measure and query, and the effective rank of its vectors."""

    counts: dict[str, Integers]
    rank: float


@dataclass(frozen=True)
class Measure:
    """One figure of both encoders, with the 95% interval of `trained - start`."""

    start: float
    trained: float
    interval: Interval


@dataclass(frozen=True, kw_only=True)
class Comparison:
    verdict: Verdict
    """By `mean_acc` if there is a `label`, or else by `stability`."""
    label: str | None
    measures: dict[str, Measure]
    """Each counts a query's top ten hits from other cases: those of its class (`mean_acc`), those
    when it is re-stained (`mean_acc_restained`), and those that re-staining keeps (`stability`)."""
    start_rank: float
    trained_rank: float
    """The effective number of dimensions that the vectors use."""
    cases: int
    """Intervals are over these held-out cases."""
    queries: int

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        measures = {
            name: Measure(values["start"], values["trained"], tuple(values["interval"]))
            for name, values in stored["measures"].items()
        }
        return cls(**{**stored, "measures": measures})

    @property
    def is_behind(self) -> bool:
        """Whether the trained encoder scored below its start, even if that may be chance."""
        measure = self.measures[_deciding_measure(self.label)]
        return self.verdict == "collapsed" or measure.trained < measure.start

    @property
    def conclusion(self) -> str:
        if self.verdict == "collapsed":
            return (
                f"The trained encoder has collapsed: its vectors use {self.trained_rank:.1f} "
                f"dimensions, and its start's {self.start_rank:.1f}. Do not use it."
            )
        measure = self.measures[_deciding_measure(self.label)]
        task = f"at finding the same {self.label}" if self.label else "under re-staining"
        text = f"The trained encoder is {self.verdict} than its start {task}."
        if self.verdict == "no better" and measure.trained > measure.start:
            text += f" With {self.cases} held-out cases, its gain may be chance."
        if self.verdict != "better":
            return Message("{} Keep using the start.", text)
        if not self.label:
            return Message("{} Only {label} can tell whether it finds better matches.", text)
        return text


def compare_with_start(job: Job, trained: nn.Module, split: Split) -> Comparison | None:
    labels = labels_to_judge_by(
        job.labels, split.validation, np.union1d(split.train, split.validation)
    )
    queries = labels.sample(split.validation, MOST_QUERIES)
    searched = np.union1d(queries, labels.sample(split.train, _MOST_OTHER_TILES))
    task = RetrievalTask(labels[searched], searched.searchsorted(queries))
    log.info("Comparing the result with its start, on %d held-out tiles.", len(queries))

    def score(network: nn.Module) -> Scores:
        network.to(job.device).eval()
        clean = job.encode(network, searched, PLAIN, "Comparing")
        return score_retrieval(task, clean, job.encode_restained(network, queries))

    return compare(task, score(job.start.network), score(trained))


def labels_to_judge_by(labels: TileLabels, queries: Integers, searched: Integers) -> TileLabels:
    """Drop the classes, unless at least two queries can find their own class in another case."""
    if not labels.column:
        return labels
    asking, findable = labels[queries], 0
    for number in set(asking.classes.tolist()) - {-1}:
        owners = np.unique(labels.cases[searched[labels.classes[searched] == number]])
        is_owner = np.isin(asking.cases[asking.classes == number], owners)
        findable += int(np.count_nonzero(len(owners) > is_owner))
    if findable >= 2:
        return labels
    log.warning(
        "No held-out case shares its %s with another case, so the comparison does without it.",
        labels.column,
    )
    return labels.without_classes()


def score_retrieval(task: RetrievalTask, clean: Vectors, restained: Vectors) -> Scores:
    """Score an encoder by its vectors of the task's tiles, and of the re-stained queries.

    Tiles are ranked as `search` ranks them: by cosine, after their centre is taken away.
    """
    centre = unit_rows(clean).mean(axis=0)
    searched, changed = (unit_rows(unit_rows(vectors) - centre) for vectors in (clean, restained))
    cases, classes = numbered(task.labels.cases), task.labels.classes

    def hits(queries: Vectors) -> Mask:
        rows, distances = nearest(queries, searched, _HITS, (cases[task.queries], cases))
        is_hit = np.zeros((len(queries), len(searched)), bool)
        np.put_along_axis(is_hit, rows, np.isfinite(distances), axis=1)
        return is_hit

    is_hit, is_hit_restained = hits(searched[task.queries]), hits(changed)
    counted = {}
    if task.labels.column:
        is_same = classes[task.queries, None] == classes
        counted = {"mean_acc": is_hit & is_same, "mean_acc_restained": is_hit_restained & is_same}
    counted["stability"] = is_hit & is_hit_restained
    return Scores({name: mask.sum(axis=1) for name, mask in counted.items()}, effective_rank(clean))


def compare(task: RetrievalTask, start: Scores, trained: Scores) -> Comparison | None:
    """None if the queries are of one case, which is no evidence about others."""
    asking, count = task.labels[task.queries], len(task.queries)
    units, classes = asking.cases, asking.classes
    if (held_out := len(np.unique(units))) < 2:
        return None
    measures = {}
    for name, before in start.counts.items():
        after = trained.counts[name]
        interval = difference(mean_over_classes(after - before, classes, units)).interval
        assert interval
        was, now = (float(mean_over_classes(each, classes, units)[0]) for each in (before, after))
        measures[name] = Measure(was, now, interval)
    low, high = measures[_deciding_measure(asking.column)].interval
    verdict: Verdict = "better" if low > 0 else "worse" if high < 0 else "no better"
    # Learning a few classes rightly narrows the vectors, so a proven gain is no collapse.
    is_proven = asking.column and verdict == "better" and trained.rank > 0
    if trained.rank < _COLLAPSED_SHARE * start.rank and not is_proven:
        verdict = "collapsed"
    return Comparison(
        verdict=verdict,
        label=asking.column,
        measures=measures,
        start_rank=start.rank,
        trained_rank=trained.rank,
        cases=held_out,
        queries=count,
    )


def effective_rank(vectors: Vectors) -> float:
    """RankMe (Garrido et al., 2023) of the centred unit vectors, or 0 if they are all equal."""
    units = unit_rows(vectors).astype(np.float64)
    units -= units.mean(axis=0)
    if not np.linalg.norm(units) >= _LEAST_SPREAD * np.sqrt(len(units)):
        return 0.0
    strengths = np.linalg.svd(units, compute_uv=False)
    shares = strengths[strengths > 0] / strengths.sum()
    return float(np.exp(-shares @ np.log(shares)))


def _deciding_measure(label: str | None) -> str:
    return "mean_acc" if label else "stability"
