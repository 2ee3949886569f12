"""Each method's published recipe, the user's changes to it, and its fit to a small data set."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

from pathembed.errors import Message, Option, UsageError
from pathembed.export.catalogue import DEFAULT_ENCODER
from pathembed.training.settings import LAYER_MIX, Settings

log = logging.getLogger(__name__)

IMAGENET = "imagenet"
"""As `init`: the backbone's own pretrained weights."""
_FEWEST_STEPS = 2
_LONGEST_WARMUP = 0.1


@dataclass(frozen=True)
class StainRanges:
    """Where each view's stain strengths are drawn from, and the chance that one stain is absent."""

    haematoxylin: tuple[float, float]
    eosin: tuple[float, float]
    drop: float


STAIN_RANGES = {
    "narrow": StainRanges((0.5, 2.0), (0.2, 2.0), 0.0),
    "wide": StainRanges((0.1, 2.5), (0.1, 2.5), 0.1),
}


@dataclass(frozen=True, kw_only=True)
class TrainingRecipe:
    """Everything that decides a run's result, apart from its data. Run folders store its fields."""

    method: str
    backbone: str
    init: str | None = None
    tile_px: int
    input_px: int
    stain_ranges: StainRanges | None = None
    traditional_stain: bool = False
    extra_loss: bool = False
    temperature: float = 1.0
    epochs: int
    warmup_epochs: float = 0
    cosine_decay: bool = False
    steps_per_epoch: int | None = None
    batch_size: int
    """Over all processes."""
    accumulate: int = 1
    optimizer: str
    learning_rate: float
    weight_decay: float = 0
    adapter_rank: int | None = None
    fit_tiles: int | None = None
    validation: float = 0.1
    seed: int = 0

    def learning_rate_at(self, epoch: float) -> float:
        if epoch < self.warmup_epochs:
            return self.learning_rate * epoch / self.warmup_epochs
        if not self.cosine_decay:
            return self.learning_rate
        done = (epoch - self.warmup_epochs) / (self.epochs - self.warmup_epochs)
        return self.learning_rate * (1 + math.cos(math.pi * done)) / 2


_MOCO = TrainingRecipe(
    method="mocov3",
    backbone="resnet50",
    tile_px=400,
    input_px=224,
    epochs=400,
    warmup_epochs=10,
    cosine_decay=True,
    batch_size=512,
    optimizer="lars",
    learning_rate=1.2,
    weight_decay=1e-6,
)
# The paper's code calls LARS without decay or momentum, which makes it plain SGD.
_SIMCLR = TrainingRecipe(
    method="simclr",
    backbone="resnet18",
    tile_px=256,
    input_px=256,
    temperature=0.5,
    epochs=1000,
    batch_size=32,
    accumulate=32,
    optimizer="sgd",
    learning_rate=1.2,
)
_PUBLISHED = {
    "mocov3": _MOCO,
    "pathmoco": replace(
        _MOCO, method="pathmoco", stain_ranges=STAIN_RANGES["wide"], extra_loss=True
    ),
    "simclr": _SIMCLR,
    "tico": replace(_SIMCLR, method="tico"),
    "supervised": TrainingRecipe(
        method="supervised",
        backbone="resnet18",
        init=IMAGENET,
        tile_px=256,
        input_px=256,
        epochs=100,
        batch_size=32,
        optimizer="adam",
        learning_rate=1e-3,
        validation=0.2,
    ),
}
_ADAPT: dict[str, Any] = {
    "backbone": "resnet18",
    "init": IMAGENET,
    "temperature": 0.2,
    "epochs": 15,
    "warmup_epochs": 0.5,
    "cosine_decay": True,
    "batch_size": 128,
    "accumulate": 1,
    "optimizer": "adamw",
    "learning_rate": 1e-3,
    "weight_decay": 0.01,
}
_REFINE = TrainingRecipe(
    method=LAYER_MIX,
    backbone=DEFAULT_ENCODER,
    init=IMAGENET,
    tile_px=224,
    input_px=224,
    stain_ranges=STAIN_RANGES["narrow"],
    epochs=1,
    batch_size=1,
    optimizer="none",
    learning_rate=0,
    fit_tiles=2000,
    validation=0.2,
)
_TAKEN_AS_GIVEN = (
    *("backbone", "init", "extra_loss", "temperature", "epochs", "steps_per_epoch", "optimizer"),
    *("learning_rate", "validation", "seed", "adapter_rank", "fit_tiles"),
)


def recipe_for(settings: Settings, processes: int = 1) -> TrainingRecipe:
    """The method's recipe under the preset, with whatever the user set."""
    # Refining uses one process, so whoever starts several means to train weights.
    is_shared = processes > 1 and not (settings.preset or settings.fit_tiles)
    trains_weights = settings.trains_weights or is_shared
    base = _PUBLISHED[settings.method or "pathmoco"] if trains_weights else _REFINE
    if settings.preset == "adapt":
        base = replace(base, **_ADAPT)
    optimizer = settings.optimizer or base.optimizer
    if _is_adam(optimizer) != _is_adam(base.optimizer) and settings.learning_rate is None:
        cause = f"The recipe's learning rate is for {base.optimizer}"
        raise UsageError(Message("{}. Give {learning_rate} for {}.", cause, optimizer))
    recipe = _with_batch(
        base, settings.batch_size or base.batch_size, settings.accumulate or base.accumulate
    )
    given = [name for name in _TAKEN_AS_GIVEN if getattr(settings, name) is not None]
    recipe = replace(recipe, **{name: getattr(settings, name) for name in given})
    if recipe.init == "random":
        recipe = replace(recipe, init=None)
    if recipe.init is None and (recipe.adapter_rank or recipe.method == LAYER_MIX):
        option = Option("adapter_rank") if recipe.adapter_rank else Option("preset", "refine")
        raise UsageError(Message("{} needs pretrained weights. Give an encoder as {init}.", option))
    if recipe.init is None and (settings.mean or settings.std):
        raise UsageError(Message("{mean} and {std} describe the encoder that is given as {init}."))
    if settings.tile_px:
        input_px = settings.input_px or min(recipe.input_px, settings.tile_px)
        recipe = replace(recipe, tile_px=settings.tile_px, input_px=input_px)
    elif settings.input_px:
        recipe = with_input_size(recipe, settings.input_px)
    return _with_stain(recipe, settings)


def with_input_size(recipe: TrainingRecipe, input_px: int) -> TrainingRecipe:
    """Change the input size, and the tile size in proportion."""
    tile_px = round(input_px * recipe.tile_px / recipe.input_px)
    return replace(recipe, input_px=input_px, tile_px=tile_px)


def require_tiles(tiles: int, least: int) -> None:
    if tiles < least:
        cause = f"This run needs at least {least} tiles, and has {tiles}"
        raise UsageError(Message("{}. Add slides, or cut more with a smaller {tile_px}.", cause))


def fit_to_data(
    recipe: TrainingRecipe, tiles: int, processes: int, *, keep_rate: bool
) -> TrainingRecipe:
    """Shrink the batch until a pass over `tiles` has two steps, and the warm-up to a tenth."""
    require_tiles(tiles, 2 * processes)
    room = tiles // _FEWEST_STEPS
    batch_size = max(2, min(recipe.batch_size, room) // processes) * processes
    fitted = _with_batch(recipe, batch_size, max(1, min(recipe.accumulate, room // batch_size)))
    if keep_rate:
        fitted = replace(fitted, learning_rate=recipe.learning_rate)
    if fitted != recipe:
        log.info(
            "To fit %d training tiles%s, the batch is %s instead of %s, at learning rate %.3g.",
            tiles,
            f" and {processes} processes" if processes > 1 else "",
            _batch_text(fitted),
            _batch_text(recipe),
            fitted.learning_rate,
        )
    warmup = min(recipe.warmup_epochs, _LONGEST_WARMUP * recipe.epochs)
    if warmup < recipe.warmup_epochs:
        log.info(
            "To fit %d epochs, the warm-up takes %.3g instead of %g.",
            *(recipe.epochs, warmup, recipe.warmup_epochs),
        )
    return replace(fitted, warmup_epochs=warmup)


def _is_adam(optimizer: str) -> bool:
    return optimizer.startswith("adam")


def _with_batch(recipe: TrainingRecipe, batch_size: int, accumulate: int) -> TrainingRecipe:
    """The learning rates of LARS and SGD grow in proportion to the tiles in a step."""
    growth = batch_size * accumulate / (recipe.batch_size * recipe.accumulate)
    rate = recipe.learning_rate * (1 if _is_adam(recipe.optimizer) else growth)
    return replace(recipe, batch_size=batch_size, accumulate=accumulate, learning_rate=rate)


def _batch_text(recipe: TrainingRecipe) -> str:
    return f"{recipe.batch_size}" + (f" × {recipe.accumulate}" if recipe.accumulate > 1 else "")


def _with_stain(recipe: TrainingRecipe, settings: Settings) -> TrainingRecipe:
    preset = settings.stain_preset
    ranges = STAIN_RANGES.get(preset) if preset else recipe.stain_ranges
    if settings.has_own_ranges:
        ranges = ranges or STAIN_RANGES["wide"]
        ranges = StainRanges(
            settings.h_range or ranges.haematoxylin,
            settings.e_range or ranges.eosin,
            ranges.drop if settings.drop_stain is None else settings.drop_stain,
        )
    return replace(recipe, stain_ranges=ranges, traditional_stain=preset == "traditional")
