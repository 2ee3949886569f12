"""Epochs: after each, validate, keep the best weights, and save the state to resume from."""

import logging
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import astuple

from pathembed.errors import UsageError
from pathembed.progress import progress_bar
from pathembed.training import processes
from pathembed.training.history import Epoch, best_epoch, write_history
from pathembed.training.run_folder import RunFolder
from pathembed.training.trainer import Step, Trainer

logger = logging.getLogger(__name__)

_SAVE_EVERY_SECONDS = 600


def run_epochs(
    trainer: Trainer, folder: RunFolder, tiles: int, keep: Callable[[Epoch], None]
) -> list[Epoch]:
    """Train from where the folder's state left off. `keep` is called for each new best epoch."""
    history, steps = _resume(trainer, folder, tiles)
    is_first = processes.rank() == 0
    saved_at = time.monotonic()
    bar = progress_bar(
        desc="Training",
        total=trainer.total_steps,
        initial=trainer.steps_done,
        unit="step",
        leave=False,
        shown=is_first,
    )
    with bar, closing(trainer.steps()) as remaining:
        for step in remaining:
            steps.append(step)
            bar.update()
            if len(steps) == trainer.steps_per_epoch:
                history.append(_summary(len(history) + 1, steps, trainer.validate()))
                steps = []
                if is_first:
                    if best_epoch(history) is history[-1]:
                        keep(history[-1])
                    write_history(history, folder.path)
            if is_first and (not steps or time.monotonic() - saved_at > _SAVE_EVERY_SECONDS):
                log = {"history": [*map(astuple, history)], "steps": [*map(astuple, steps)]}
                folder.save_state({**trainer.state(), **log, "tiles": tiles})
                saved_at = time.monotonic()
            if not steps:
                _announce(history[-1], trainer.recipe.epochs)
    return history


def _resume(trainer: Trainer, folder: RunFolder, tiles: int) -> tuple[list[Epoch], list[Step]]:
    state = folder.load_state()
    if not processes.all_agree((tiles, state and state["steps_done"])):
        raise UsageError(
            "The processes see different tiles or saved states. Every machine must see the same "
            "inputs and the same --out folder."
        )
    if state is None:
        return [], []
    if state["tiles"] != tiles:
        raise UsageError(
            f"The run in {folder.path} began with {state['tiles']} tiles, and the inputs now give "
            f"{tiles}. Restore the inputs, or use another --out."
        )
    trainer.restore(state)
    logger.info("Resuming after step %d of %d.", trainer.steps_done, trainer.total_steps)
    return [Epoch(*row) for row in state["history"]], [Step(*row) for row in state["steps"]]


def _summary(number: int, steps: list[Step], validation_loss: float | None) -> Epoch:
    seconds = sum(step.seconds for step in steps)
    waiting = sum(step.waiting_seconds for step in steps)
    loss = statistics.fmean(step.loss for step in steps)
    return Epoch(number, loss, validation_loss, steps[-1].learning_rate, seconds, waiting / seconds)


def _announce(epoch: Epoch, epochs: int) -> None:
    validation = (
        "" if epoch.validation_loss is None else f", validation {epoch.validation_loss:.4f}"
    )
    logger.info(
        "Epoch %d of %d: loss %.4f%s; %.0f s, %.0f%% of it waiting for data.",
        *(epoch.epoch, epochs, epoch.train_loss, validation, epoch.seconds, 100 * epoch.data_wait),
    )
