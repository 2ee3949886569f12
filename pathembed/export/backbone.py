"""A torch encoder with its preprocessing, and how a user's overrides change it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from pathembed.errors import Message, UsageError
from pathembed.export.catalogue import IMAGENET_MEAN, IMAGENET_STD, TEXTURE, Blueprint, BuiltIn
from pathembed.export.networks import LayerMix, PooledTransformer, ReadOut, core_of, has_class_token
from pathembed.export.readout import choose_readout
from pathembed.export.repository.description import fingerprint
from pathembed.export.sources import Overrides


@dataclass(frozen=True, kw_only=True)
class Backbone:
    network: torch.nn.Module
    """Maps normalised float32 `[N, 3, input_px, input_px]` to `[N, D]`."""
    blueprint: Blueprint
    input_px: int
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    """`mean` and `std` are those of RGB values scaled to 0-1."""
    unstated: str | None = None
    """If `mean` and `std` are only a guess, what is missing and which other remedy there is."""
    licence: str | None = None
    mpp: float | None = None
    """The scale that it was trained at, if known."""
    field_um: tuple[float, ...] = ()
    tile_px: int | None = None
    """The sides of its training tiles before they were cropped and resized, if known."""

    @classmethod
    def of(cls, record: BuiltIn, network: torch.nn.Module) -> Self:
        facts = ("blueprint", "input_px", "mean", "std", "licence", "tile_px")
        return cls(network=network, **{name: getattr(record, name) for name in facts})

    @property
    def architecture(self) -> str:
        return self.blueprint.architecture

    def fingerprint(self) -> str:
        # Integer tensors are step counters and index tables, which libraries add and drop.
        tensors = (t for t in self.network.state_dict().values() if t.is_floating_point())
        settings = {
            "architecture": self.architecture,
            "input_px": self.input_px,
            "mean": [float(value) for value in self.mean],
            "std": [float(value) for value in self.std],
            "pooling": self.blueprint.pooling,
        }
        return fingerprint((tensor.float().numpy() for tensor in tensors), settings)


def apply_overrides(backbone: Backbone, overrides: Overrides) -> Backbone:
    """The backbone with the user's size, pooling and statistics. Its network changes in place."""
    if overrides.output is not None:
        raise UsageError(
            Message("{output} is for an ONNX file or a torch module. Use {pooling} here.")
        )
    if isinstance(backbone.network, LayerMix) and (overrides.input_px or overrides.pooling):
        cause = "This encoder's mix of layers was fitted to its own input size and pooling"
        raise UsageError(
            Message("{}. Leave out {input_size} and {pooling}, or export its backbone.", cause)
        )
    if overrides.input_px and overrides.input_px != backbone.input_px:
        backbone = resize_input(backbone, overrides.input_px)
    if overrides.pooling and overrides.pooling != backbone.blueprint.pooling:
        backbone = _change_pooling(backbone, overrides)
    if overrides.mean and overrides.std:
        backbone = replace(backbone, unstated=None)
    return replace(
        backbone, mean=overrides.mean or backbone.mean, std=overrides.std or backbone.std
    )


def resize_input(backbone: Backbone, input_px: int) -> Backbone:
    """Adapt a backbone to another input size. Its library interpolates position embeddings."""
    network, blueprint = backbone.network, backbone.blueprint
    core: Any = core_of(network)
    if (patch_px := _patch_px(core)) and input_px % patch_px:
        cause = (
            f"{backbone.architecture} cuts patches of {patch_px} px, and would ignore the edge of "
            f"a {input_px} px tile"
        )
        raise UsageError(Message("{}. Give a multiple of {} as {input_size}.", cause, patch_px))
    try:
        with torch.no_grad():
            if isinstance(network, PooledTransformer):
                network.take_any_size()
            elif hasattr(core, "set_input_size"):
                core.set_input_size(img_size=(input_px, input_px))
                blueprint = replace(blueprint, options={**blueprint.options, "img_size": input_px})
            network(torch.zeros(1, 3, input_px, input_px))
    except (AssertionError, RuntimeError, ValueError) as error:
        raise UsageError(
            f"{backbone.architecture} does not take {input_px} px. Its own size is "
            f"{backbone.input_px}. ({error})"
        ) from error
    return replace(backbone, blueprint=blueprint, input_px=input_px)


def _patch_px(core: Any) -> int | None:
    holder = getattr(core, "config", None) or getattr(core, "patch_embed", None)
    size = getattr(holder, "patch_size", None)
    return size[0] if isinstance(size, tuple | list) else size


class _Unpooled(torch.nn.Module):
    """Runs a library's model up to its last tokens or feature map."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network: Any = network

    def forward(self, images: torch.Tensor) -> Any:
        if isinstance(self.network, PooledTransformer):
            return {"features": self.network.outputs(images).last_hidden_state}
        core: Any = core_of(self.network)
        return {"features": core.forward_features(images)}


def _change_pooling(backbone: Backbone, overrides: Overrides) -> Backbone:
    if backbone.blueprint.pooling == TEXTURE:
        raise UsageError("vgg16 has its own pooling. For another, export timm/vgg16.tv_in1k.")
    unpooled, side = _Unpooled(backbone.network).eval(), backbone.input_px
    with torch.no_grad():
        shapes = {"features": unpooled(torch.zeros(1, 3, side, side))["features"].shape}
    readout = choose_readout(shapes, overrides, side, first_patch=_first_patch(backbone.network))
    blueprint = replace(backbone.blueprint, pooling=readout.pooling)
    return replace(backbone, network=ReadOut(unpooled, readout).eval(), blueprint=blueprint)


def _first_patch(network: torch.nn.Module) -> int | None:
    """The number of tokens before the patches, or None if the model does not say."""
    return getattr(core_of(network), "num_prefix_tokens", None if has_class_token(network) else 0)
