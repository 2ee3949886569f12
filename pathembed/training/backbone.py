"""The network that a run trains: its starting weights, and low-rank adapters for a large one."""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from pathembed.errors import Message, ModelError, Option, UsageError
from pathembed.export.backbone import Backbone
from pathembed.export.catalogue import AVERAGE, CLASS_TOKEN, Blueprint, built_in_named
from pathembed.export.checkpoint import load_checkpoint, write_checkpoint
from pathembed.export.loading import load_source
from pathembed.export.networks import build_network, core_of, unmixed
from pathembed.export.sources import Overrides, resolve
from pathembed.training.recipes import IMAGENET, TrainingRecipe, with_input_size
from pathembed.training.settings import LAYER_MIX, Settings


def load_start(recipe: TrainingRecipe, settings: Settings) -> tuple[Backbone, int, TrainingRecipe]:
    """The backbone to start from, the length of its vectors, and the recipe with its sizes."""
    if recipe.init is None:
        backbone = _random_backbone(recipe.backbone, recipe.input_px)
    else:
        backbone = _pretrained_backbone(recipe.init, recipe.backbone, settings)
    recipe = replace(recipe, backbone=backbone.architecture)
    # A transformer's position table was learnt for one size.
    has_positions = any("pos" in name for name in backbone.network.state_dict())
    if recipe.method == LAYER_MIX and settings.input_px is None:
        tile_px = settings.tile_px or backbone.tile_px or backbone.input_px
        recipe = replace(recipe, input_px=backbone.input_px, tile_px=tile_px)
    elif has_positions and (settings.input_px, settings.tile_px) == (None, None):
        recipe = with_input_size(recipe, backbone.input_px)
    try:
        with torch.no_grad():
            blank = torch.zeros(2, 3, recipe.input_px, recipe.input_px)
            vectors = unmixed(backbone.network.eval())(blank)
    except (AssertionError, RuntimeError, ValueError) as error:
        cause = f"{backbone.architecture} does not take {recipe.input_px} px"
        own_size = Option("input_px", str(backbone.input_px))
        raise UsageError(Message("{}. Use {}. ({})", cause, own_size, error)) from error
    return replace(backbone, input_px=recipe.input_px), vectors.shape[1], recipe


def _random_backbone(architecture: str, input_px: int) -> Backbone:
    if "." in architecture or not timm.is_model(architecture):
        cause = f"{architecture} is not a timm architecture like resnet18 or vit_small_patch16_224"
        raise UsageError(Message("{}. To start from an encoder's weights, use {init}.", cause))
    config = timm.models.get_pretrained_cfg(architecture)
    is_fixed = config is not None and config.fixed_input_size
    pooling = CLASS_TOKEN if architecture.startswith("vit_") else AVERAGE
    blueprint = Blueprint(architecture, pooling, {"img_size": input_px} if is_fixed else {})
    return Backbone(network=build_network(blueprint), blueprint=blueprint, input_px=input_px)


def _pretrained_backbone(init: str, architecture: str, settings: Settings) -> Backbone:
    source = resolve(_usual_weights(architecture) if init == IMAGENET else init)
    if source.built_in and not source.hub_id:
        advice = Message("Download {}, and give the file as {init}.", source.built_in.download)
        raise UsageError(Message("The weights of {} are not on the hub. {}", init, advice))
    backbone, _ = load_source(source.with_overrides(Overrides.parse(settings.mean, settings.std)))
    wanted = settings.backbone
    if init != IMAGENET and wanted not in (None, init, backbone.architecture):
        cause = f"{init} is a {backbone.architecture}, not a {wanted}"
        raise UsageError(Message("{}. Leave {backbone} out.", cause))
    if source.built_in is None and source.checkpoint is None:
        # Find out now, and not after days of training, whether its checkpoint will load.
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(Path(folder, "start.pt"), backbone, {})
            if load_checkpoint(Path(folder, "start.pt")).fingerprint() != backbone.fingerprint():
                cause = f"{init} cannot be rebuilt from a checkpoint"
                raise ModelError(Message("{}. Use another {init}.", cause))
    return backbone


def _usual_weights(architecture: str) -> str:
    if built_in_named(architecture):
        return architecture
    config = timm.models.get_pretrained_cfg(architecture) if timm.is_model(architecture) else None
    if config is None or not config.hf_hub_id:
        cause = f"No pretrained weights are known for {architecture}"
        raise UsageError(Message("{}. Give an encoder, a hub id or a file as {init}.", cause))
    return str(config.hf_hub_id)


class _AdaptedLinear(nn.Module):
    """LoRA (Hu et al., 2021): a frozen linear layer plus `up @ down`, which starts at zero."""

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Parameter(torch.randn(rank, frozen.in_features) / frozen.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(frozen.out_features, rank))

    # Some attention layers read these two in place of calling the layer.
    @property
    def weight(self) -> Tensor:
        return self.frozen.weight + self.up @ self.down

    @property
    def bias(self) -> Tensor:
        return self.frozen.bias

    def forward(self, inputs: Tensor) -> Tensor:
        change = functional.linear(functional.linear(inputs, self.down), self.up)
        outputs: Tensor = self.frozen(inputs) + change
        return outputs


def add_adapters(backbone: Backbone, rank: int) -> None:
    """Freeze the network, and give each of its linear layers an adapter."""
    layers = list(_find_layers(backbone.network, nn.Linear))
    if not layers:
        cause = f"adapts linear layers, and {backbone.architecture} has none"
        raise UsageError(Message("{adapter_rank} {}. Give a transformer as {init}.", cause))
    backbone.network.requires_grad_(False)
    for parent, name, layer in layers:
        setattr(parent, name, _AdaptedLinear(layer, rank))
    _recompute_activations(core_of(backbone.network))


def merge_adapters(network: nn.Module) -> nn.Module:
    """The network in its library's own layers, with any adapters added into their weights."""
    if not any(_find_layers(network, _AdaptedLinear)):
        return network
    network = copy.deepcopy(network)
    for parent, name, layer in list(_find_layers(network, _AdaptedLinear)):
        layer.frozen.weight.data = layer.weight.detach()
        setattr(parent, name, layer.frozen)
    return network


def _find_layers(network: nn.Module, kind: type[nn.Module]) -> Iterator[tuple[nn.Module, str, Any]]:
    for parent in network.modules():
        for name, child in parent.named_children():
            if isinstance(child, kind):
                yield parent, name, child


def _recompute_activations(model: Any) -> None:
    """Turn on gradient checkpointing. With frozen weights, activations take most of the memory."""
    if getattr(model, "supports_gradient_checkpointing", False):
        # transformers has renamed the method.
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    elif hasattr(model, "set_grad_checkpointing"):
        # A few of timm's models have the method only to refuse.
        with suppress(AssertionError):
            model.set_grad_checkpointing()
