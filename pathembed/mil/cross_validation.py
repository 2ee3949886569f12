"""Training and testing on each fold: DTFD-MIL, the linear models, and the choice among them."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from pathembed.mil.bags import Bags, scaling_of_means
from pathembed.mil.choosing import Choice, beats_chance, blended, choose
from pathembed.mil.cohort import Cohort
from pathembed.mil.comparators import ClinicalModel
from pathembed.mil.confounders import blinding_of
from pathembed.mil.fitting import Fit, fit_member
from pathembed.mil.folds import Fold
from pathembed.mil.linear import fit_baseline, fit_clinical
from pathembed.mil.results import OURS, FoldEpoch
from pathembed.mil.settings import MODELS, Settings
from pathembed.stats import metrics
from pathembed.stats.metrics import Predictions
from pathembed.support.arrays import Floats, Integers, Vectors
from pathembed.support.progress import progress_bar

log = logging.getLogger(__name__)


# Under this many tiles a bag, a step is over before a second thread can help.
_TILES_WORTH_THREADS = 256


@dataclass(frozen=True, eq=False)
class FoldRun:
    """One trained fold. `validated` and `tested` have each model's answers, by its name."""

    fold: Fold
    fit: Fit
    choice: Choice
    clinical: ClinicalModel | None
    beats_chance: bool
    validated: dict[str, Vectors]
    threshold: float | None
    tested: dict[str, Predictions]
    removed_directions: int


def cross_validate(
    cohort: Cohort,
    bags: Bags,
    design: Floats | None,
    folds: list[Fold],
    settings: Settings,
    device: torch.device,
    *,
    progress: bool,
) -> list[FoldRun]:
    """Train and test every fold, side by side where that is quicker.

    Each fold has its own random numbers, so the order in which they run changes nothing.
    `design` has each bag's covariates.
    """
    abandoned = threading.Event()
    with fold_workers(device, len(folds), bags.sizes.mean()) as pool:
        try:
            futures = [
                pool.submit(
                    _run_fold, cohort, bags, design, fold, settings, device, progress, abandoned
                )
                for fold in folds
            ]
            runs: list[FoldRun] = []
            for finished in as_completed(futures):
                finished.result()
                while len(runs) < len(futures) and futures[len(runs)].done():
                    runs.append(futures[len(runs)].result())
                    _announce(runs[-1], _headline_title(cohort))
            return runs
        finally:
            abandoned.set()  # After Ctrl-C or a failed fold, the others stop at their next step.


def _run_fold(
    cohort: Cohort,
    bags: Bags,
    design: Floats | None,
    fold: Fold,
    settings: Settings,
    device: torch.device,
    progress: bool,
    abandoned: threading.Event,
) -> FoldRun:
    with progress_bar(total=len(fold.train), leave=False, unit="slide", shown=progress) as bar:

        def on_step(history: list[FoldEpoch]) -> None:
            if abandoned.is_set():
                raise CancelledError
            if bar.n in (0, bar.total):
                last = f", validation {history[-1].validation_auc:z.3f}" if history else ""
                bar.set_description(f"Fold {fold.number}, epoch {len(history) + 1}{last}", False)
                bar.reset()
            bar.update()

        random = np.random.default_rng([settings.seed, fold.number])
        blinding = None
        if cohort.group and cohort.task == "classify":
            scaling = scaling_of_means(bags.means[fold.train])
            blinding = blinding_of(
                cohort, (bags.means - scaling.mean) / scaling.spread, fold, random
            )
        fit = fit_member(
            cohort, bags, fold.train, fold.validation, settings, random, device, on_step, blinding
        )
    parts, linears = (fold.validation, fold.test), fit_baseline(cohort, bags.means, fold, blinding)
    networks = fit.validated, fit.member.predict(bags, fold.test)
    validated, tested = answers = [
        {"network": network, "baseline": linear.outputs(bags.means[rows])}
        for rows, network, linear in zip(parts, networks, linears, strict=True)
    ]
    kind = settings.model
    if kind == "auto":
        kind = choose(cohort, fold.validation, validated["network"], validated["baseline"])
    for found in answers:
        found[OURS] = blended(kind, found["network"], found["baseline"])
    clinical = None
    if design is not None:
        models = fit_clinical(cohort, design, fold, validated[OURS])
        for found, rows, clinical in zip(answers, parts, models, strict=True):
            found |= clinical.outputs(design[rows], found[OURS])
    thresholds = {name: threshold_of(cohort, fold.validation, validated[name]) for name in tested}
    return FoldRun(
        fold=fold,
        fit=fit,
        choice=Choice(fit.member, linears[1], kind),
        clinical=clinical,
        beats_chance=beats_chance(cohort, fold.validation, validated[OURS]),
        validated=validated,
        threshold=thresholds[OURS],
        tested={
            name: cohort.predictions(fold.test, tested[name], thresholds[name]) for name in tested
        },
        removed_directions=len(blinding.directions) if blinding else 0,
    )


def _headline_title(cohort: Cohort) -> str:
    return metrics.TITLES[metrics.HEADLINES[cohort.task][0]]


def _announce(run: FoldRun, metric_title: str) -> None:
    kept = run.fit.history[run.fit.best_epoch - 1]
    log.info(
        "Fold %d: kept epoch %d of %d, with a validation %s of %s, and took %s.",
        *(
            run.fold.number,
            kept.number,
            len(run.fit.history),
            metric_title,
            f"{kept.validation_auc:z.3f}",
            MODELS[run.choice.kind],
        ),
    )


def threshold_of(cohort: Cohort, bags: Integers, outputs: Vectors) -> float | None:
    """The decision threshold for these outputs. It is 0 for risks, whose median was subtracted."""
    if cohort.task == "classify":
        return metrics.fit_threshold(cohort.targets[bags], outputs, cohort.positive)
    return 0.0 if cohort.task == "survival" else None


@contextmanager
def fold_workers(
    device: torch.device, folds: int, tiles_per_bag: float
) -> Iterator[ThreadPoolExecutor]:
    """Threads that train folds side by side on the CPU, or in turn on a GPU."""
    cores = torch.get_num_threads()
    workers = min(folds, cores) if device.type == "cpu" else 1

    def prepare_thread() -> None:
        torch.set_num_threads(1 if tiles_per_bag < _TILES_WORTH_THREADS else cores // workers)
        # Weight decay takes unused weights down to denormal numbers, which are slow on some CPUs.
        torch.set_flush_denormal(True)

    pool = ThreadPoolExecutor(workers, "fold", prepare_thread)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)
