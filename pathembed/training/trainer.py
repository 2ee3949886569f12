"""Training by gradient descent: optimisers, steps, validation and epochs.

A step depends only on the weights, the seed and its number, so a resumed run ends at the same
weights as an unbroken one.
"""

import copy
import itertools
import logging
import math
import statistics
import time
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

import numpy as np
import torch
from timm.layers.norm_act import convert_sync_batchnorm
from torch import nn

from pathembed.errors import Message, ModelError
from pathembed.export.checkpoint import write_checkpoint
from pathembed.export.networks import unmixed
from pathembed.support.arrays import Integers
from pathembed.support.progress import progress_bar
from pathembed.training import processes
from pathembed.training.backbone import add_adapters, merge_adapters
from pathembed.training.dataset import Batch, Split, shuffled_batches
from pathembed.training.job import Job
from pathembed.training.methods import build_method
from pathembed.training.recipes import TrainingRecipe
from pathembed.training.run_folder import Epoch, RunFolder, best_epoch
from pathembed.training.views import views_of

log = logging.getLogger(__name__)

_MOMENTUM = 0.9
_TRUST = 0.001
_SAVE_EVERY_SECONDS = 600
_TRAINING, _VALIDATION = range(2)


class Lars(torch.optim.Optimizer):
    """LARS as in MoCo v3, where biases and norms' scales are neither decayed nor rescaled.

    lightly's divides by ‖g‖ + decay·‖w‖ instead of ‖g + decay·w‖.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if (change := weight.grad) is None:
                    continue
                if weight.ndim > 1:
                    change = change.add(weight, alpha=group["weight_decay"])
                    size, speed = weight.norm(), change.norm()
                    change *= torch.where((size > 0) & (speed > 0), _TRUST * size / speed, 1)
                state = self.state[weight]
                if not state:
                    state["velocity"] = torch.zeros_like(weight)
                weight.sub_(state["velocity"].mul_(_MOMENTUM).add_(change), alpha=group["lr"])


def build_optimizer(model: nn.Module, recipe: TrainingRecipe) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if recipe.optimizer == "lars":
        return Lars(trained, recipe.learning_rate, recipe.weight_decay)
    matrices = [parameter for parameter in trained if parameter.ndim > 1]
    vectors = [parameter for parameter in trained if parameter.ndim <= 1]
    groups = [
        {"params": matrices, "weight_decay": recipe.weight_decay},
        {"params": vectors, "weight_decay": 0},
    ]
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
    optimizer: torch.optim.Optimizer = kind[recipe.optimizer](groups, recipe.learning_rate)
    return optimizer


@dataclass(frozen=True)
class Step:
    loss: float
    learning_rate: float
    seconds: float
    waiting_seconds: float


class Trainer:
    """Trains a copy of the job's start, and keeps the best epoch in the folder's checkpoint."""

    def __init__(self, job: Job, split: Split, folder: RunFolder) -> None:
        self._job, self._recipe, self._split, self._folder = job, job.recipe, split, folder
        recipe, device = job.recipe, job.device
        in_a_pass = len(split.train) // (recipe.batch_size * recipe.accumulate)
        self._steps_per_epoch = recipe.steps_per_epoch or in_a_pass
        self._total_steps = recipe.epochs * self._steps_per_epoch
        self._steps_done = 0
        self._history: list[Epoch] = []
        self._epoch_steps: list[Step] = []
        backbone = replace(job.start, network=copy.deepcopy(unmixed(job.start.network)))
        if recipe.adapter_rank:
            add_adapters(backbone, recipe.adapter_rank)
        class_count = int(job.labels.classes.max()) + 1
        model: Any = build_method(recipe, backbone.network, job.dim, class_count)
        if device.type == "cuda" and processes.count() > 1:
            # timm's, because torch's drops the activation of a layer that holds both.
            model = convert_sync_batchnorm(model)  # type: ignore[no-untyped-call]
        self.model = model.to(device, memory_format=torch.channels_last)
        self._optimizer = build_optimizer(self.model, recipe)
        self._scaler = torch.amp.GradScaler(device.type, enabled=job.precision == "fp16")

    def run(self) -> Epoch:
        """Take the remaining steps, and return the best epoch."""
        is_first, saved_at = processes.is_first(), time.monotonic()
        counts: dict[str, Any] = {"total": self._total_steps, "initial": self._steps_done}
        bar = progress_bar(desc="Training", unit="step", leave=False, shown=is_first, **counts)
        with bar, closing(self._take_steps()) as steps:
            for step in steps:
                self._epoch_steps.append(step)
                bar.update()
                if ends_epoch := len(self._epoch_steps) == self._steps_per_epoch:
                    self._end_epoch()
                if is_first and (ends_epoch or time.monotonic() - saved_at > _SAVE_EVERY_SECONDS):
                    self._folder.save_state(self._state())
                    saved_at = time.monotonic()
                if ends_epoch:
                    _announce(self._history[-1], self._recipe.epochs)
        return best_epoch(self._history)

    def _state(self) -> dict[str, Any]:
        return {
            "tiles": len(self._job.tiles),
            "validation_cases": self._split.validation_cases,
            "steps_done": self._steps_done,
            "history": [*map(astuple, self._history)],
            "steps": [*map(astuple, self._epoch_steps)],
            "model": self.model.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._steps_done = state["steps_done"]
        self._history = [Epoch(*row) for row in state["history"]]
        self._epoch_steps = [Step(*row) for row in state["steps"]]
        try:
            self.model.load_state_dict(state["model"])
        except RuntimeError as error:  # Format 1 took each spelling of a label for a class.
            cause = f"The state in {self._folder.path} has other classes or layers than this run"
            raise ModelError(Message("{}. Start again in another {out}.", cause)) from error
        self._optimizer.load_state_dict(state["optimizer"])
        self._scaler.load_state_dict(state["scaler"])
        log.info("Resuming after step %d of %d.", self._steps_done, self._total_steps)

    def _end_epoch(self) -> None:
        steps, self._epoch_steps = self._epoch_steps, []
        seconds = sum(step.seconds for step in steps)
        epoch = Epoch(
            epoch=len(self._history) + 1,
            train_loss=statistics.fmean(step.loss for step in steps),
            validation_loss=self._validate(),
            learning_rate=steps[-1].learning_rate,
            seconds=seconds,
            data_wait=sum(step.waiting_seconds for step in steps) / seconds,
        )
        self._history.append(epoch)
        if processes.is_first():
            if best_epoch(self._history) is epoch:
                trained = replace(self._job.start, network=merge_adapters(self.model.backbone))
                record = {**asdict(self._recipe), "epoch": epoch.epoch}
                write_checkpoint(self._folder.checkpoint, trained, record)
            self._folder.write_history(self._history)

    def _take_steps(self) -> Generator[Step, None, None]:
        recipe, accumulate = self._recipe, self._recipe.accumulate
        first = self._steps_done * accumulate
        plan = shuffled_batches(self._split.train, recipe.batch_size, recipe.seed, first)
        with closing(self._batches(plan, self._total_steps * accumulate - first)) as batches:
            while self._steps_done < self._total_steps:
                started, waiting = time.perf_counter(), 0.0
                rate = self._begin_step()
                loss = torch.zeros((), device=self._job.device)
                for _ in range(accumulate):
                    asked = time.perf_counter()
                    batch = next(batches)
                    waiting += time.perf_counter() - asked
                    part = self._loss(batch) / accumulate
                    self._scaler.scale(part).backward()  # type: ignore[no-untyped-call]
                    loss += part.detach()
                yield Step(self._end_step(loss), rate, time.perf_counter() - started, waiting)

    @torch.no_grad()
    def _validate(self) -> float | None:
        """The loss on the held-out cases, with the same batches and views after every epoch."""
        rows, workers = self._split.validation, processes.count()
        size = min(self._recipe.batch_size, len(rows)) // workers * workers
        if size < 2:
            return None
        processes.copy_from_first(self.model.buffers())
        self.model.eval()
        self._seed(_VALIDATION, 0)
        count = min(len(rows) // size, self._steps_per_epoch * self._recipe.accumulate)
        batches = self._batches(shuffled_batches(rows, size, self._recipe.seed), count)
        loss = torch.stack([self._loss(batch) for batch in batches]).mean()
        processes.average([loss])
        return self._finite(loss)

    def _begin_step(self) -> float:
        self.model.train()
        self._seed(_TRAINING, self._steps_done)
        rate = self._recipe.learning_rate_at(self._steps_done / self._steps_per_epoch)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self.model.before_step(self._steps_done / self._total_steps)
        return rate

    def _end_step(self, loss: torch.Tensor) -> float:
        # Not DistributedDataParallel: it regroups gradients after a process's first step, so a
        # resumed run would add them up in another order.
        gradients = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
        processes.average([loss, *gradients])
        value = self._finite(loss)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self._steps_done += 1
        return value

    def _batches(self, plan: Iterable[Integers], count: int) -> Generator[Batch, None, None]:
        """This process's part of each batch."""
        mine = (np.split(rows, processes.count())[processes.rank()] for rows in plan)
        pinned = self._job.device.type == "cuda"
        return self._job.tiles.batches(itertools.islice(mine, count), pinned=pinned)

    def _loss(self, batch: Batch) -> torch.Tensor:
        job, views = self._job, views_of(self._recipe.method, validation=not self.model.training)
        classes = torch.from_numpy(job.labels.classes[batch.rows]).to(job.device)
        inputs = [
            images.contiguous(memory_format=torch.channels_last)
            for images in job.network_inputs(batch, views)
        ]
        with job.autocast():
            outputs = self.model(inputs)
        loss: torch.Tensor = self.model.loss([output.float() for output in outputs], classes)
        return loss

    def _seed(self, purpose: int, step: int) -> None:
        entropy = [self._recipe.seed, purpose, step, processes.rank()]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def _finite(self, loss: torch.Tensor) -> float:
        if not math.isfinite(value := loss.item()):
            cause = f"Training diverged: the loss is {value} after {self._steps_done} steps"
            advice = Message("Start again in another {out} folder, with a lower {learning_rate}.")
            raise ModelError(Message("{}. {}", cause, advice))
        return value


def _announce(epoch: Epoch, epochs: int) -> None:
    loss = epoch.validation_loss
    validation = "" if loss is None else f", validation {loss:.4f}"
    log.info(
        "Epoch %d of %d: loss %.4f%s; %.0f s, %.0f%% of it waiting for data.",
        *(epoch.epoch, epochs, epoch.train_loss, validation, epoch.seconds, 100 * epoch.data_wait),
    )
