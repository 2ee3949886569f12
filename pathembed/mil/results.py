"""What `mil train` and `mil score` return."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from pathembed.export.repository.scorer import MODEL_FOLDER
from pathembed.mil.settings import MODELS
from pathembed.stats.intervals import Estimate
from pathembed.stats.metrics import HEADLINES, TITLES
from pathembed.support.text import brief
from pathembed.tables.cohort import hospital_columns
from pathembed.tables.frames import ResultList, Rows, Tabular, rows_of_records

OURS = "metrics"
"""Among the names of a study's models, that of the one that is saved."""
TITLES_OF_MODELS = {
    OURS: "Slide model",
    "network": "DTFD-MIL",
    "baseline": "Baseline",
    "gain": "Model less baseline",
    "clinical": "Clinical columns",
    "combined": "Clinical and slides",
    "added": "Added by slides",
}
_OPTIONAL_FIELDS = ("value", "risk", "event", "hospital")
Estimates = dict[str, Estimate]


class Metrics(Estimates, Tabular):
    """Each metric's estimate, by its name."""

    def table(self) -> Rows:
        header, rows = rows_of_records(self.values(), Estimate)
        return ["metric", *header], [[name, *row] for name, row in zip(self, rows, strict=True)]


@dataclass(frozen=True)
class FoldEpoch:
    """One epoch of one fold. `number` counts from 1, and both losses are those of tier 2.

    In regression `validation_auc` holds r, and in survival the C-index.
    """

    number: int
    train_loss: float
    validation_loss: float
    validation_auc: float


@dataclass(frozen=True, kw_only=True)
class FoldResult:
    """`metrics` and `baseline` are of the test part; `slides` counts each part."""

    fold: int
    slides: dict[str, int]
    leaked_cases: list[str]
    best_epoch: int
    threshold: float | None
    metrics: dict[str, float]
    baseline: dict[str, float]
    history: list[FoldEpoch]
    removed_directions: int = 0
    chosen: str
    """What its validation cases chose: dtfd, linear or blend."""
    in_ensemble: bool


@dataclass(frozen=True, kw_only=True)
class Summary(Tabular):
    """A study's figures. Those that it lacks are empty or None.

    `metrics` are of the model that is saved, `network` of DTFD-MIL alone, and `gain` is `metrics`
    less `baseline`. With covariates, `added` is `combined` less `clinical`.
    """

    cases: int
    by: str
    group: str | None
    """The column whose values were kept apart, and are the units of the intervals."""
    metrics: Estimates
    network: Estimates = field(default_factory=dict)
    baseline: Estimates = field(default_factory=dict)
    gain: Estimates = field(default_factory=dict)
    covariates: Sequence[str] = ()
    clinical: Estimates = field(default_factory=dict)
    combined: Estimates = field(default_factory=dict)
    added: Estimates = field(default_factory=dict)
    by_class: dict[str, Estimates] = field(default_factory=dict)
    events: int | None = None
    log_rank_p: float | None = None
    hazard_ratio: Estimate | None = None
    """Of the patients with a higher risk than the median of training, against the others."""
    adjusted_hazard_ratio: Estimate | None = None

    @property
    def rows(self) -> dict[str, Estimates]:
        """The models and differences that it has, by their titles."""
        found = {title: getattr(self, name) for name, title in TITLES_OF_MODELS.items()}
        return {title: values for title, values in found.items() if values}

    @property
    def survival_text(self) -> str:
        if self.log_rank_p is None:
            return ""
        facts = [f"log-rank p = {self.log_rank_p:.2g}"]
        if self.hazard_ratio:
            facts.append(f"hazard ratio {self.hazard_ratio:.2f}")
        if self.adjusted_hazard_ratio:
            adjusted = f"adjusted for {', '.join(self.covariates)}"
            facts.append(f"{adjusted}, {self.adjusted_hazard_ratio:.2f}")
        return f"Higher against lower risk: {'; '.join(facts)}."

    def table(self) -> Rows:
        """A row for each metric of each model, with its 95% interval."""
        rows = ((title, Metrics(values).table()[1]) for title, values in self.rows.items())
        return ["model", *Metrics().table()[0]], [
            [title, *row] for title, own in rows for row in own
        ]

    def as_json(self) -> dict[str, Any]:
        others = {name: getattr(self, name) for name in TITLES_OF_MODELS if name != OURS}
        ratios = {name: getattr(self, name) for name in ("hazard_ratio", "adjusted_hazard_ratio")}
        return {
            **estimates_json(self.metrics | {k: v for k, v in ratios.items() if v}),
            **{name: estimates_json(values) for name, values in others.items() if values},
            "by_class": {name: estimates_json(values) for name, values in self.by_class.items()},
            "covariates": list(self.covariates),
            **{
                name: getattr(self, name)
                for name in ("cases", "by", "group", "events", "log_rank_p")
            },
        }


@dataclass(frozen=True, kw_only=True, repr=False)
class MilResult(Summary):
    """What `train_mil` found. The metrics are means over the folds."""

    model: Path
    """The study's folder, which scoring takes for the model. Its tables name patients."""
    label: str
    classes: dict[str, int]
    """The number of bags in each class. Empty in other tasks."""
    positive: str | None
    threshold: float | None
    folds: list[FoldResult]
    seconds: float
    task: str = "classify"
    left_out: dict[str, list[str]] = field(default_factory=dict)
    """Slide ids, by the reason."""
    warnings: list[str] = field(default_factory=list)
    """Why the figures may be too high."""

    @property
    def shareable(self) -> Path:
        """The model alone, which names no patient."""
        return self.model / MODEL_FOLDER

    @property
    def headline(self) -> str:
        """The main figure, with what it is a figure of."""
        name = next((name for name in HEADLINES[self.task] if name in self.metrics), "")
        unit = "patient" if self.by == "case" else "slide"
        if any(fold.leaked_cases for fold in self.folds):
            where = "on splits that test cases or groups that they also train on"
        elif (
            self.group is None
            and self.by == "slide"
            and self.cases == sum(self.folds[0].slides.values())
        ):
            where = "with each slide taken for a patient"
        elif self.group is None:
            where = "on unseen patients, with no hospital held out"
        elif hospital_columns([self.group]):
            where = "at unseen hospitals"
        else:
            where = f"at unseen values of {self.group}"
        return f"{TITLES[name]} {self.metrics[name]} by {unit}, {where}."

    @property
    def choice_text(self) -> str:
        counts = Counter(fold.chosen for fold in self.folds).most_common()
        taken = " and ".join(f"{MODELS[kind]} in {count}" for kind, count in counts)
        text = f"Of {len(self.folds)} folds, the slide model is {taken}."
        if weak := [str(fold.fold) for fold in self.folds if not fold.in_ensemble]:
            text += f" It is saved without fold {', '.join(weak)}, at chance in validation."
        return text

    def as_json(self) -> dict[str, Any]:
        plain = ("label", "classes", "positive", "task", "warnings", "left_out", "threshold")
        return {
            **super().as_json(),
            "model": str(self.model),
            **{name: getattr(self, name) for name in (*plain, "seconds")},
            "folds": [
                fold.metrics | {k: v for k, v in asdict(fold).items() if k != "metrics"}
                for fold in self.folds
            ],
        }

    def __repr__(self) -> str:
        name = next(iter(self.metrics))
        baseline = {f"baseline_{name}": self.baseline[name].value} if name in self.baseline else {}
        return brief(
            self, "label", "cases", "model", **{name: self.metrics[name].value}, **baseline
        )


def estimates_json(estimates: dict[str, Estimate]) -> dict[str, Any]:
    """Each metric as a plain number, and all their intervals under `intervals`."""
    intervals = {name: each.interval and list(each.interval) for name, each in estimates.items()}
    return {**{name: each.value for name, each in estimates.items()}, "intervals": intervals}


@dataclass(frozen=True, kw_only=True)
class Score:
    """One slide, or one case, which has no `slide_id` if it pools several slides.

    `trained_on` says that the model has seen the slide (by id or by content), and
    `case_trained_on` that it has seen it or another of its case.
    """

    slide_id: str | None
    case_id: str
    prediction: str
    probabilities: dict[str, float]
    trained_on: bool
    case_trained_on: bool
    tiles: int
    label: str | None
    value: float | None = None
    """Of a regression model, which has no `probabilities`."""
    risk: float | None = None
    """Of a survival model: the log of the hazard, against the median training case's."""
    event: bool | None = None
    hospital: str | None = None

    def to_json(self) -> dict[str, Any]:
        """Its fields, without those that do not apply to it."""
        return {
            name: value
            for name, value in vars(self).items()
            if value is not None or name not in _OPTIONAL_FIELDS
        }

    def as_row(self) -> dict[str, Any]:
        """Its fields as a table's row, with a column `p_CLASS` for each class."""
        values = {name: value for name, value in self.to_json().items() if name != "probabilities"}
        return values | {f"p_{name}": p for name, p in self.probabilities.items()}


class Scores(ResultList[Score]):
    """The scores, as a list that a notebook shows as a table."""

    _html_options: ClassVar = {"max_rows": 20, "float_format": "{:.4f}".format}

    def __init__(self, scores: Iterable[Score] = ()) -> None:
        super().__init__(scores)
        self.left_out: list[str] = []
        """The slides or cases that have no score, as their features are damaged."""
        self.summary: Summary | None = None
        """The figures of the labelled patients that the model was not trained on, if any."""

    def __repr__(self) -> str:
        return brief(
            self,
            count=len(self),
            predicted=dict(Counter(score.prediction for score in self if score.value is None)),
        )

    def table(self) -> Rows:
        """A header, with a column `p_CLASS` for each class, and a row for each score."""
        rows = [score.as_row() for score in self]
        header = list(dict.fromkeys(name for row in rows for name in row))
        return header, [[row.get(name, np.nan) for name in header] for row in rows]
