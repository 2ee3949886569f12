"""Letting a fold's validation bags choose between DTFD-MIL, the linear model and their blend."""

from dataclasses import dataclass

import numpy as np

from pathembed.mil.cohort import Cohort
from pathembed.mil.comparators import LinearModel
from pathembed.mil.fitting import Member
from pathembed.stats.intervals import leave_one_out, standard_error
from pathembed.stats.metrics import CHANCE, HEADLINES, weighted_metrics
from pathembed.support.arrays import Floats, Integers, Vectors, numbered

_NETWORK_SHARES = {"dtfd": 1, "blend": 0.5, "linear": 0}


@dataclass(frozen=True, eq=False)
class Choice:
    """A fold's two models, and which `kind` of answer it gives."""

    network: Member
    linear: LinearModel
    kind: str

    def outputs(self, bag: Vectors) -> Vectors:
        mean = bag.mean(axis=0, dtype=float, keepdims=True)
        return blended(self.kind, self.network.probabilities(bag), self.linear.outputs(mean)[0])


def blended(kind: str, network: Vectors, linear: Vectors) -> Vectors:
    share = _NETWORK_SHARES[kind]
    return np.asarray(share * network + (1 - share) * linear, np.float32)


def choose(cohort: Cohort, rows: Integers, network: Vectors, linear: Vectors) -> str:
    """The blend, unless a model alone leads it by a standard error on the bags `rows`.

    A smaller lead is mostly luck, and a blend is seldom far behind the better of the two.
    """
    blend = _headline(cohort, rows, blended("blend", network, linear))
    leads = {
        "dtfd": _headline(cohort, rows, network) - blend,
        "linear": _headline(cohort, rows, linear) - blend,
    }
    best = max(leads, key=lambda kind: leads[kind][0])
    return best if leads[best][0] > standard_error(leads[best]) + 1e-9 else "blend"


def beats_chance(cohort: Cohort, rows: Integers, outputs: Vectors) -> bool:
    """Whether these outputs are a standard error above chance."""
    replicates = _headline(cohort, rows, outputs)
    return bool(replicates[0] - standard_error(replicates) > CHANCE[cohort.task])


def _headline(cohort: Cohort, rows: Integers, outputs: Vectors) -> Floats:
    """Replicates of the AUC, r or C-index, or its level by chance if it is not defined."""
    cases = numbered(cohort.cases[rows])
    weights = leave_one_out(cases.max() + 1)[:, cases]
    found = weighted_metrics(cohort.predictions(rows, outputs, None), None, weights)
    return found.get(HEADLINES[cohort.task][0], np.full(len(weights), CHANCE[cohort.task]))
