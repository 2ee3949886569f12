"""How a slide classifier is trained."""

import math
from dataclasses import dataclass

from pathembed.errors import Message, UsageError

DISTILLATIONS = ("afs", "maxs", "maxmins", "mas")
TASKS = ("classify", "regress", "survival")
MODELS = {"dtfd": "DTFD-MIL", "linear": "the linear model", "blend": "a blend of the two models"}
SCHEDULES = ("early", "paper")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The defaults are those of Zhang et al. 2022, but for stopping early.

    The `paper` schedule runs all `epochs`, cuts the learning rate to a fifth halfway, and keeps
    the best validation AUC of the last fifth.
    """

    model: str = "auto"
    """One of `MODELS`, or auto to let each fold's validation cases choose."""
    distill: str = "afs"
    pseudo_bags: int = 4
    epochs: int = 200
    schedule: str = "early"
    learning_rate: float = 1e-4
    seed: int = 0

    def __post_init__(self) -> None:
        if self.model not in ("auto", *MODELS):
            raise UsageError(Message("{model} must be auto or one of {}.", ", ".join(MODELS)))
        if self.distill not in DISTILLATIONS:
            raise UsageError(Message("{distill} must be one of {}.", ", ".join(DISTILLATIONS)))
        if self.schedule not in SCHEDULES:
            raise UsageError(Message("{schedule} must be one of {}.", ", ".join(SCHEDULES)))
        if min(self.pseudo_bags, self.epochs) < 1:
            raise UsageError(Message("{pseudo_bags} and {epochs} must be 1 or more."))
        if not 0 < self.learning_rate < math.inf:
            raise UsageError(
                Message("{learning_rate} must be above 0, not {}.", self.learning_rate)
            )
        if self.seed < 0:
            raise UsageError(Message("{seed} must be 0 or more, not {}.", self.seed))
