"""Tell from their shapes which of a model's outputs gives a tile's vector, and how to pool it."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pathembed.errors import Message, UsageError
from pathembed.export.catalogue import AVERAGE, CLASS_AND_MEAN
from pathembed.export.sources import POOLINGS, Overrides

log = logging.getLogger(__name__)

OWN_POOLING = "its own"
Shape = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Readout:
    """How a vector is read from a model.

    `output` is reshaped to `[N, *shape]`, and its patches lie along `axis` from `first_patch` on.
    """

    output: str
    shape: Shape
    pooling: str = OWN_POOLING
    axis: int = 1
    first_patch: int = 0

    @property
    def dim(self) -> int:
        width = self.shape[0] if self.axis == 2 else self.shape[-1]
        return width * (2 if self.pooling == CLASS_AND_MEAN else 1)


def choose_readout(
    outputs: Mapping[str, Sequence[int]],
    overrides: Overrides,
    input_px: int,
    *,
    batch: int = 1,
    channels_last: bool = False,
    first_patch: int | None = None,
) -> Readout:
    """Choose from the shapes of the `outputs` for a `batch` of tiles.

    `first_patch` is inferred if not given. `channels_last` matters only for a feature map that has
    as many channels as columns.
    """
    shapes = {name: _shape_of_one_tile(shape, batch) for name, shape in outputs.items()}
    name = _choose_output(shapes, overrides)
    shape, pooling = shapes[name], overrides.pooling
    what = f"For each tile, the output {name!r} has shape {list(shape)}"
    if len(shape) == 1:
        if pooling:
            raise UsageError(Message("{}, which is one vector already. Leave out {pooling}.", what))
        return Readout(output=name, shape=shape)
    if len(shape) == 2:
        if not pooling:
            choices = ", ".join(POOLINGS)
            raise UsageError(Message("{}, which are tokens. Give {pooling} {}.", what, choices))
        if first_patch == 0 and pooling != AVERAGE:
            raise UsageError(Message("This model has no class token. Give {pooling:average}."))
        if first_patch is None:
            first_patch = _count_leading_tokens(shape[0], input_px, pooling)
        return Readout(output=name, shape=shape, pooling=pooling, first_patch=first_patch)
    if len(shape) != 3 or shape[1] not in (shape[0], shape[2]):
        raise UsageError(f"{what}, which is neither a vector, tokens nor a square feature map.")
    if pooling != AVERAGE:
        raise UsageError(
            Message("{}, a feature map without a class token. Give {pooling:average}.", what)
        )
    if shape[0] == shape[1] and (channels_last or shape[1] != shape[2]):
        return Readout(output=name, shape=(shape[0] ** 2, shape[2]), pooling=pooling)
    return Readout(output=name, shape=(shape[0], shape[1] ** 2), pooling=pooling, axis=2)


def _shape_of_one_tile(shape: Sequence[int], batch: int) -> Shape:
    """The shape without the batch or any axis of length 1."""
    has_batch = len(shape) > 0 and shape[0] == batch
    return tuple(size for size in shape[has_batch:] if size != 1)


def _choose_output(shapes: Mapping[str, Shape], overrides: Overrides) -> str:
    listed = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items()) or "none"
    if overrides.output is not None:
        if overrides.output not in shapes:
            raise UsageError(f"No output is named {overrides.output!r}. There are: {listed}.")
        return overrides.output
    if len(shapes) == 1:
        return next(iter(shapes))
    ranks = (2, 3) if overrides.pooling else (1,)
    fitting = [
        name for name in shapes if len(shapes[name]) in ranks and "logit" not in name.lower()
    ]
    if len(fitting) != 1:
        raise UsageError(
            Message("Name the features with {output}. For each tile, there are: {}.", listed)
        )
    log.warning(
        Message("Taking the output {!r}, of {}. {output} chooses another.", fitting[0], listed)
    )
    return fitting[0]


def _count_leading_tokens(tokens: int, input_px: int, pooling: str) -> int:
    """Count the class token and registers: the patches fill a square grid, and come after them."""
    widest = math.isqrt(tokens)
    # Without an even division, patches overlap or leave a margin.
    sides = (side for side in range(widest, max(1, widest - 3), -1) if input_px % side == 0)
    patches = next(sides, widest) ** 2
    if patches == tokens and pooling != AVERAGE:
        log.warning("%d tokens fill a grid, so the first may not be a class token.", tokens)
    elif pooling in (AVERAGE, CLASS_AND_MEAN):
        log.info("Of %d tokens, the last %d are averaged as patches.", tokens, patches)
    return tokens - patches
