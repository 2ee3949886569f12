"""The options of a training run, checked once. This module loads no library."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pathembed.errors import Message, Option, UsageError

if TYPE_CHECKING:
    import pandas as pd

METHODS = ("pathmoco", "mocov3", "simclr", "tico", "supervised")
LAYER_MIX = "layer-mix"
"""The method of the preset `refine`, which takes no gradient steps."""
PRESETS = ("published", "adapt", "refine")
STAIN_PRESETS = ("wide", "narrow", "traditional", "none")
OPTIMIZERS = ("lars", "sgd", "adam", "adamw")
PRECISIONS = ("auto", "fp32", "bf16", "fp16")

_CHOICES = {
    "method": METHODS,
    "preset": PRESETS,
    "stain_preset": STAIN_PRESETS,
    "optimizer": OPTIMIZERS,
}
_MINIMUMS = {
    "tile_px": 16,
    "input_px": 16,
    "epochs": 1,
    "steps_per_epoch": 1,
    "batch_size": 2,
    "accumulate": 1,
    "adapter_rank": 1,
    "fit_tiles": 16,
    "seed": 0,
}
_GRADIENT_OPTIONS = (
    *("method", "epochs", "steps_per_epoch", "batch_size", "accumulate", "optimizer"),
    *("learning_rate", "temperature", "extra_loss", "adapter_rank"),
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keywords of `train_encoder` and `survey_stains`. None takes the recipe's own value."""

    metadata: "Path | str | pd.DataFrame | None" = None
    annotations: Path | str | None = None
    mpp: float | None = None
    """The scale to cut slides at (default 0.5), or the scale that patch images have."""
    slide_mpp: float | None = None
    field_um: tuple[float, ...] = ()
    sample: int | None = None
    stain_by: str | None = None
    """The column whose values group patch images for the stain fit. Default: their case."""
    method: str | None = None
    preset: str | None = None
    """Default: `refine`, or `published` if any option asks for weights to be trained."""
    backbone: str | None = None
    init: str | None = None
    mean: str | Sequence[float] | None = None
    std: str | Sequence[float] | None = None
    """The colour statistics of `init`, if its file does not state them."""
    label: str | None = None
    tile_px: int | None = None
    input_px: int | None = None
    stain_preset: str | None = None
    h_range: tuple[float, float] | None = None
    e_range: tuple[float, float] | None = None
    drop_stain: float | None = None
    extra_loss: bool | None = None
    temperature: float | None = None
    epochs: int | None = None
    steps_per_epoch: int | None = None
    batch_size: int | None = None
    accumulate: int | None = None
    optimizer: str | None = None
    learning_rate: float | None = None
    adapter_rank: int | None = None
    fit_tiles: int | None = None
    validation: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and (allowed := _unmet_requirement(name, value)):
                raise UsageError(Message("{} must be {}, not {}.", Option(name), allowed, value))
        is_moco = self.method in (None, "pathmoco", "mocov3")
        if self.preset == "refine":
            self._refuse_gradient_options()
        elif self.fit_tiles is not None and self.trains_weights:
            raise UsageError(Message("{fit_tiles} is for {preset:refine}."))
        if self.method == "supervised" and self.label is None:
            raise UsageError(Message("{method:supervised} needs a column of classes as {label}."))
        if self.extra_loss and not is_moco:
            raise UsageError(Message("{extra_loss} is for {method:pathmoco} or mocov3."))
        if self.temperature is not None and not is_moco and self.method != "simclr":
            raise UsageError(Message("{} has no {temperature}.", Option("method", self.method)))
        if self.has_own_ranges and self.stain_preset in ("traditional", "none"):
            rule = Message("{h_range}, {e_range} and {drop_stain} adjust {stain_preset:wide}")
            raise UsageError(Message("{} or narrow, not {}.", rule, self.stain_preset))

    @property
    def trains_weights(self) -> bool:
        if self.preset:
            return self.preset != "refine"
        asked = (getattr(self, name) for name in (*_GRADIENT_OPTIONS, "backbone"))
        return self.init == "random" or any(value is not None for value in asked)

    @property
    def has_own_ranges(self) -> bool:
        return (self.h_range, self.e_range, self.drop_stain) != (None, None, None)

    def _refuse_gradient_options(self) -> None:
        harmless = {"method": "pathmoco", "epochs": 1}
        listed = Message()
        for name in _GRADIENT_OPTIONS:
            if getattr(self, name) not in (None, harmless.get(name)):
                listed = Message("{}{}, ", listed, Option(name))
        if listed:
            cause = Message("{preset:refine} takes no gradient steps")
            raise UsageError(Message("{}. Leave out {}or use {preset:adapt}.", cause, listed))


def _unmet_requirement(name: str, value: Any) -> str | None:
    """What an option must be, in words, if its value is not that."""
    if name in _CHOICES and value not in _CHOICES[name]:
        return f"one of {', '.join(_CHOICES[name])}"
    if name in _MINIMUMS and not value >= _MINIMUMS[name]:
        return f"{_MINIMUMS[name]} or more"
    if name in ("mpp", "learning_rate", "temperature") and not 0 < value < math.inf:
        return "above 0"
    if name in ("h_range", "e_range") and not 0 <= value[0] <= value[1] < math.inf:
        return "two strengths from 0 up, the lower one first"
    if (most := {"drop_stain": 1, "validation": 0.5}.get(name)) and not 0 <= value <= most:
        return f"0 to {most}"
    return None
