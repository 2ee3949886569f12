"""Training the network of one fold. Nothing here sees the fold's test part.

A value or a risk is the second logit less the first. So every task has the same network, and a
tile's probability of the second class is its evidence for a higher value.
"""

import copy
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import AveragedModel

from pathembed.errors import Message, ModelError
from pathembed.mil.bags import Bags, Scaling, scaling_of_means
from pathembed.mil.cohort import Cohort
from pathembed.mil.confounders import Blinding, even_weights
from pathembed.mil.network import Dtfd, membership, scoring_split
from pathembed.mil.results import FoldEpoch
from pathembed.mil.settings import Settings
from pathembed.stats.metrics import CHANCE, HEADLINES, measure
from pathembed.stats.survival import cox_weights, cumulative_hazard
from pathembed.support.arrays import Integers, Vectors, evenly

_WEIGHT_DECAY = 1e-4
_LARGEST_GRADIENT_NORM = 5
# An epoch of a small cohort is only a few steps, so training waits for both this many epochs and
# this many steps without a gain.
_PATIENCE_EPOCHS = 8
_PATIENCE_STEPS = 2000
_LEAST_GAIN = 0.002
_LEARNT_LOSS = 0.1
_STEPS_BETWEEN_MEANS = 8
_LEAST_SLOPE, _SLOPE_PENALTY = 0.1, 1e-4
_CENTRING_BAGS = 1000
# Folds run on threads, and a new network draws its weights from torch's one global generator.
_GLOBAL_GENERATOR = threading.Lock()
_LARGEST_LOG_HAZARD = 10


class Objective:
    """A task's loss. The scale of values and the baseline hazard come from `train` alone."""

    def __init__(self, cohort: Cohort, train: Integers, device: torch.device) -> None:
        self._cohort, targets = cohort, cohort.targets
        self.centre, self.spread = 0.0, 1.0
        if cohort.task == "regress":
            self.centre, self.spread = targets[train].mean(), targets[train].std() or 1.0
            targets = ((targets - self.centre) / self.spread).astype(np.float32)
        elif cohort.events is not None:
            hazards = cumulative_hazard(targets[train], cohort.events[train], targets)
            targets = np.column_stack([hazards, cohort.events]).astype(np.float32)
        self._targets = torch.from_numpy(targets).to(device)

    def loss(self, logits: Tensor, bags: int | Integers) -> Tensor:
        """The mean loss over the rows of `logits`, which are all of one bag or one for each bag."""
        targets = self._targets[bags]
        if self._cohort.task == "classify":
            return cross_entropy(logits, targets.expand(len(logits)))
        output = logits[:, 1] - logits[:, 0]
        if self._cohort.task == "regress":
            return (output - targets).square().mean() / 2
        # Proportional hazards as a Poisson likelihood, which needs no other bag in the step.
        hazard, event = targets.unbind(-1)
        return (hazard * output.clamp(max=_LARGEST_LOG_HAZARD).exp() - event * output).mean()

    def headline_metric(self, outputs: Vectors, bags: Integers) -> float:
        """The AUC, r or C-index of some bags, or its level by chance if it is not defined."""
        task, found = self._cohort.task, self._cohort.predictions(bags, outputs, None)
        return measure(found, None).get(HEADLINES[task][0], CHANCE[task])


class Member:
    """One fold's network with its scaling: a member of the ensemble."""

    def __init__(
        self,
        network: Dtfd,
        scaling: Scaling,
        pseudo_bags: int,
        salt: int,
        device: torch.device,
        task: str = "classify",
    ) -> None:
        self.network, self.scaling = network.to(device), scaling
        self.pseudo_bags, self.salt, self.device = pseudo_bags, salt, device
        self.task = task
        self._mean = torch.from_numpy(scaling.mean).to(device)
        self._spread = torch.from_numpy(scaling.spread).to(device)

    def scaled(self, bag: Vectors) -> Tensor:
        return (torch.from_numpy(bag).to(self.device) - self._mean).div_(self._spread)

    @torch.no_grad()
    def logits(self, bag: Vectors) -> Tensor:
        members = membership(scoring_split(len(bag), self.pseudo_bags, self.salt), self.device)
        logits: Tensor = self.network(self.scaled(bag), members).slide_logits
        return logits

    def outputs(self, logits: Tensor) -> Vectors:
        return np.asarray((logits.softmax(-1) if self.task == "classify" else logits.diff()).cpu())

    def probabilities(self, bag: Vectors) -> Vectors:
        """A bag's probability of each class, or in other tasks its one value or risk."""
        return self.outputs(self.logits(bag))

    def predict(self, bags: Bags, slides: Integers) -> Vectors:
        return np.stack([self.probabilities(bag) for bag in bags.stream(slides)])

    @torch.no_grad()
    def rescale(self, factor: float, shift: float) -> None:
        """Make its value or risk `factor` times what it was, plus `shift`."""
        last = self.network.slide_classifier
        last.weight.mul_(factor)
        last.bias.mul_(factor)
        last.bias[1] += shift


@dataclass(frozen=True)
class Fit:
    """`validated` are the outputs for the validation bags, from before they were learnt."""

    member: Member
    validated: Vectors
    best_epoch: int
    history: list[FoldEpoch]


def fit_member(
    cohort: Cohort,
    bags: Bags,
    train: Integers,
    validation: Integers,
    settings: Settings,
    random: np.random.Generator,
    device: torch.device,
    on_step: Callable[[list[FoldEpoch]], object],
    blinding: Blinding | None = None,
) -> Fit:
    """Train on `train` up to the epoch that is best on `validation`, then once more on both."""
    seed, salt = random.integers(2**31, size=2).tolist()
    with _GLOBAL_GENERATOR, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = Dtfd(bags.means.shape[1], len(cohort.classes), settings.distill, cohort.positive)
    scaling = bags.scaling(train)
    if blinding:  # Its directions were found among scaled means, so tiles get that scaling.
        scaling = Scaling(scaling.mean, _tile_scale(scaling, scaling_of_means(bags.means[train])))
    member = Member(network, scaling, settings.pseudo_bags, salt, device, cohort.task)
    removed = torch.from_numpy(blinding.directions).to(device) if blinding else None
    _blind(network, removed)
    # Tier 2's input is detached and Adam treats each weight alone, so one optimiser on the sum
    # of both losses makes the same updates as the paper's two.
    optimiser = torch.optim.Adam(
        network.parameters(), settings.learning_rate, weight_decay=_WEIGHT_DECAY, fused=True
    )
    clipping_groups = network.clipping_groups()
    objective = Objective(cohort, train, device)
    history: list[FoldEpoch] = []
    best_weights = {}

    def steps(rows: Integers) -> Iterator[Tensor]:
        """One pass over these bags. It yields the loss of tier 2 after each step."""
        order = random.permutation(rows)
        if blinding:
            weights = even_weights(cohort, rows)
            order = random.choice(rows, len(rows), p=weights / weights.sum())
        for at, bag in zip(order.tolist(), bags.stream(order), strict=True):
            members = membership(random.permutation(len(bag)) % settings.pseudo_bags, device)
            slide_logits, pseudo_bag_logits = network(member.scaled(bag), members)
            tier_1 = objective.loss(pseudo_bag_logits, at)
            tier_2 = objective.loss(slide_logits[None], at)
            optimiser.zero_grad()
            torch.autograd.backward([tier_1, tier_2])
            for group in clipping_groups:
                torch.nn.utils.clip_grad_norm_(group, _LARGEST_GRADIENT_NORM, foreach=True)
            optimiser.step()
            _blind(network, removed)
            on_step(history)
            yield tier_2.detach()

    def finished(weights: Mapping[str, Tensor], trust: float = 1) -> Member:
        """A copy with these weights, and its value in the label's units or its risk centred."""
        done = copy.deepcopy(member)
        done.network.load_state_dict(weights)
        if cohort.task == "regress":
            done.rescale(trust * objective.spread, objective.centre)
        elif cohort.task == "survival":
            sample = train[evenly(len(train), _CENTRING_BAGS)]
            done.rescale(trust, -trust * float(np.median(done.predict(bags, sample))))
        return done

    while not _is_finished(history, settings, len(train)):
        if settings.schedule == "paper" and len(history) == math.ceil(settings.epochs / 2):
            optimiser.param_groups[0]["lr"] *= 0.2
        loss = float(sum(steps(train))) / len(train)
        history.append(
            FoldEpoch(len(history) + 1, loss, *_validate(member, objective, bags, validation))
        )
        if best_epoch(history, settings) == len(history):
            best_weights = copy.deepcopy(network.state_dict())
    validated, trust = finished(best_weights).predict(bags, validation), 1.0
    if cohort.task != "classify":
        trust = _calibration_slope(cohort, validation, validated)
        validated = (objective.centre + trust * (validated - objective.centre)).astype(np.float32)
    if settings.schedule == "early":
        # The validation bags have done their job, and may be the only ones from their hospitals.
        network.load_state_dict(best_weights)
        mean = AveragedModel(network)  # Nothing checks these steps, so their noise is averaged out.
        for count, _ in enumerate(steps(np.r_[train, validation, validation])):
            if count % _STEPS_BETWEEN_MEANS == 0:
                mean.update_parameters(network)
        best_weights = mean.module.state_dict()
    return Fit(finished(best_weights, trust), validated, best_epoch(history, settings), history)


def _calibration_slope(cohort: Cohort, rows: Integers, outputs: Vectors) -> float:
    """How much of the spread of these values or risks is borne out by the outcomes.

    A network soon memorises its few noisy outcomes, and its spread would then swamp any blend.
    """
    centred, truths = (outputs - outputs.mean()).astype(float), cohort.targets[rows]
    if not centred.any() or (cohort.events is not None and not cohort.events[rows].any()):
        return 1
    if cohort.events is None:
        slope = truths @ centred[:, 0] / np.square(centred).sum()
    else:
        slope = cox_weights(centred, truths, cohort.events[rows], _SLOPE_PENALTY)[0]
    return float(np.clip(slope, _LEAST_SLOPE, 1))


def _tile_scale(of_tiles: Scaling, of_means: Scaling) -> Vectors:
    """The means' spread, stretched so that tiles vary about as much as they usually do."""
    return np.asarray(of_means.spread * np.median(of_tiles.spread / of_means.spread), np.float32)


@torch.no_grad()
def _blind(network: Dtfd, directions: Tensor | None) -> None:
    """Keep the first layer from seeing these directions."""
    if directions is not None and len(directions):
        weights = network.reducer.weight
        weights.addmm_(weights @ directions.T, directions, alpha=-1)


def _validate(
    member: Member, objective: Objective, bags: Bags, rows: Integers
) -> tuple[float, float]:
    logits = torch.stack([member.logits(bag) for bag in bags.stream(rows)])
    if not logits.isfinite().all():
        raise ModelError(
            Message("Training diverged: the network gives NaN. Lower {learning_rate}.")
        )
    return float(objective.loss(logits, rows)), objective.headline_metric(
        member.outputs(logits), rows
    )


def best_epoch(history: list[FoldEpoch], settings: Settings) -> int:
    """The number of the epoch to keep, of those so far."""
    if settings.schedule == "paper":
        late = [epoch for epoch in history if epoch.number - 1 > 0.8 * settings.epochs]
        return max(late or history[-1:], key=lambda epoch: epoch.validation_auc).number
    return max(history, key=lambda epoch: (epoch.validation_auc, -epoch.validation_loss)).number


def _is_finished(history: list[FoldEpoch], settings: Settings, steps_per_epoch: int) -> bool:
    if len(history) >= settings.epochs:
        return True
    latest = history[-_PATIENCE_EPOCHS:]
    perfect = sum(epoch.validation_auc == 1 for epoch in latest) == _PATIENCE_EPOCHS
    if settings.schedule == "early" and perfect and latest[-1].train_loss < _LEARNT_LOSS:
        return True
    patience = max(_PATIENCE_EPOCHS, math.ceil(_PATIENCE_STEPS / steps_per_epoch))
    if settings.schedule == "paper" or len(history) <= patience:
        return False
    scores = np.array([(epoch.validation_auc, -epoch.validation_loss) for epoch in history])
    gains = scores[-patience:].max(axis=0) - scores[:-patience].max(axis=0)
    return bool((gains < _LEAST_GAIN).all())
