"""A run's folder: its settings, its state to resume from, its history and its result.

Of several processes, only the first one writes.
"""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any

import filelock
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pathembed.errors import Message, ModelError, UsageError
from pathembed.export.sources import CHECKPOINT_NAME
from pathembed.support.files import PARTIAL_SUFFIX, replacing, write_file
from pathembed.tables.writing import write_csv
from pathembed.training import processes

# Format 2 lists the validation cases in the state.
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Epoch:
    """Epochs count from 1. `data_wait` is the share of `seconds` spent waiting for tiles."""

    epoch: int
    train_loss: float
    validation_loss: float | None
    learning_rate: float
    seconds: float
    data_wait: float


def best_epoch(history: Sequence[Epoch]) -> Epoch:
    """The epoch with the lowest validation loss. In a tie, or without validation, the latest."""
    return min(reversed(history), key=lambda epoch: epoch.validation_loss or 0)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.checkpoint = self.path / CHECKPOINT_NAME
        self._work = self.path / ".in-progress"
        self.tiles = self._work / "tiles"
        self._state = self._work / "state.pt"
        self._record = self.path / "run.json"

    @contextmanager
    def held(self) -> Iterator[None]:
        """Lock the folder against other runs, and delete the unfinished files of a killed one."""
        if not processes.is_first():
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            cause = f"Another run is training in {self.path}"
            raise ModelError(Message("{}. Wait for it, or use another {out}.", cause)) from None
        with lock:
            for abandoned in self._work.rglob(f".*{PARTIAL_SUFFIX}"):
                abandoned.unlink()
            yield

    def claim(self, identity: dict[str, Any]) -> dict[str, Any] | None:
        """Refuse a folder that holds another run's work. Return this run's result, if it ended."""
        identity = json.loads(json.dumps(identity))
        record = self._read_record()
        if record and (record["result"] or self._state.exists()):
            stored = record["settings"]
            if changed := [name for name in identity if stored.get(name) != identity[name]]:
                changes = (f"{key} was {stored.get(key)}, not {identity[key]}" for key in changed)
                cause = f"{self.path} holds another run: {'; '.join(changes)}"
                advice = Message("Repeat its command to resume it, or use another {out}.")
                raise UsageError(Message("{}. {}", cause, advice))
        elif not record and self.checkpoint.exists():
            raise UsageError(
                Message("{} would be overwritten. Use another {out}.", self.checkpoint)
            )
        result: dict[str, Any] | None = record.get("result") if self.checkpoint.exists() else None
        processes.wait_for_all()
        self._write_record(identity, result)
        return result

    def load_state(self, tiles: int) -> dict[str, Any] | None:
        """The state of a stopped run, which must have had this many `tiles`."""
        state: dict[str, Any] | None = None
        try:
            if self._state.exists():
                state = torch.load(self._state, "cpu", weights_only=True)
        except Exception as error:  # Damaged bytes make the unpickler raise almost any type.
            raise ModelError(f"{self._state} is damaged. Delete it to start again.") from error
        if not processes.all_agree((tiles, state and state["steps_done"])):
            advice = Message("Every machine must see the same inputs and the same {out} folder.")
            raise UsageError(Message("The processes see different tiles or states. {}", advice))
        if state and state["tiles"] != tiles:
            cause = f"began with {state['tiles']} tiles, and the inputs now give {tiles}"
            advice = Message("Restore the inputs, or use another {out}.")
            raise UsageError(Message("The run in {} {}. {}", self.path, cause, advice))
        return state

    def save_state(self, state: dict[str, Any]) -> None:
        # Through a Python file, so that a full disk is an OSError.
        with replacing(self._state) as partial, partial.open("wb") as file:
            torch.save(state, file)

    def write_history(self, history: Sequence[Epoch]) -> None:
        header = [field.name for field in fields(Epoch)]
        write_csv(self.path / "history.csv", header, map(astuple, history))
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        numbers, train_losses, validation_losses, *_ = zip(*map(astuple, history), strict=True)
        axes.plot(numbers, train_losses, ".-", label="training")
        if None not in validation_losses:
            axes.plot(numbers, validation_losses, ".-", label="validation")
        axes.axvline(best_epoch(history).epoch, color="grey", linestyle=":", label="kept")
        axes.set(xlabel="epoch", ylabel="loss")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
        with replacing(self.path / "curves.png") as partial:
            figure.savefig(partial, format="png")

    def finish(self, result: dict[str, Any]) -> None:
        """Record the result, and drop the tiles and the optimiser's state."""
        processes.wait_for_all()
        if processes.is_first():
            self._write_record(self._read_record()["settings"], result)
            shutil.rmtree(self._work, ignore_errors=True)

    def _read_record(self) -> dict[str, Any]:
        if not self._record.exists():
            return {}
        try:
            record: dict[str, Any] = json.loads(self._record.read_bytes())
            is_readable = record["format_version"] <= FORMAT_VERSION and "result" in record
        except (ValueError, KeyError, TypeError):
            is_readable = False
        if not is_readable:
            cause = f"{self._record} is not from this version of pathembed"
            raise ModelError(Message("{}. Use another {out}.", cause))
        return record

    def _write_record(self, identity: dict[str, Any], result: dict[str, Any] | None) -> None:
        if processes.is_first():
            record = {"format_version": FORMAT_VERSION, "settings": identity, "result": result}
            write_file(self._record, json.dumps(record, indent=2))
