"""Torch networks and their poolings. Each maps normalised images `[N, 3, H, W]` to `[N, D]`."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pathembed.export.catalogue import (
    AVERAGE,
    CLASS_AND_MEAN,
    CLASS_TOKEN,
    LAYER3,
    PROJECTION,
    TEXTURE,
    Blueprint,
)
from pathembed.export.readout import OWN_POOLING, Readout

_VGG_LAYERS_KEPT = 23
_TEXTURE_SHAPE = (512, 1024)
UNUSED_TENSORS = {
    LAYER3: ("layer4.",),
    TEXTURE: ("features.24.", "features.26.", "features.28.", "pre_logits.", "classifier."),
}
"""For each pooling, the prefixes of a whole model's tensors that it leaves unused."""
MIXED = "a fitted mix of layers"
"""The pooling that the entry of a `LayerMix` states."""
# The shares of a network's depth that are read. Texture shows early in it, and glands late.
_DEPTHS = (6 / 12, 8 / 12, 10 / 12, 11 / 12)


class Pooling(nn.Module):
    """Wraps a library's `model` to pool its output in a way that the library does not offer."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model


class PooledTransformer(Pooling):
    def __init__(self, model: nn.Module, pooling: str) -> None:
        super().__init__(model)
        self.pooling = pooling
        self._arguments = {"return_dict": True}
        if pooling in (CLASS_TOKEN, CLASS_AND_MEAN):
            # Classifiers lack this layer, and its random weights would change each export.
            self.model.pooler = None

    def take_any_size(self) -> None:
        """Ask the model to interpolate its position embeddings, which some do only on request."""
        if "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters:
            self._arguments["interpolate_pos_encoding"] = True

    def outputs(self, images: Tensor) -> Any:
        return self.model(pixel_values=images, **self._arguments)

    def forward(self, images: Tensor) -> Any:
        output = self.outputs(images)
        if self.pooling == "pooler":
            return output.pooler_output.flatten(1)
        if self.pooling == PROJECTION:
            return output.image_embeds
        states = output.last_hidden_state
        if self.pooling == CLASS_TOKEN:
            return states[:, 0]
        if self.pooling == CLASS_AND_MEAN:
            registers = getattr(self.model.config, "num_register_tokens", 0)
            return _class_and_mean(states, 1 + registers)
        return states.mean((2, 3) if states.ndim == 4 else 1)


class ReadOut(Pooling):
    """Any module, with one of its outputs pooled as `readout` says."""

    def __init__(self, model: nn.Module, readout: Readout) -> None:
        super().__init__(model)
        self.readout = readout

    def forward(self, images: Tensor) -> Tensor:
        readout = self.readout
        rows = named_tensors(self.model(images))[readout.output].float().reshape(-1, *readout.shape)
        if readout.pooling == OWN_POOLING:
            return rows
        if readout.pooling == AVERAGE:
            return rows[:, readout.first_patch :].mean(dim=readout.axis)
        if readout.pooling == CLASS_TOKEN:
            return rows[:, 0]
        return _class_and_mean(rows, readout.first_patch)


def has_class_token(network: nn.Module) -> bool:
    return any(name.endswith(("cls_token", "class_embedding")) for name in network.state_dict())


def named_tensors(result: Any) -> dict[str, Tensor]:
    """The floating-point tensors that a module returned, by their key, field or place."""
    if hasattr(result, "_asdict"):
        result = result._asdict()
    elif hasattr(result, "__dataclass_fields__") and not isinstance(result, Mapping):
        result = vars(result)
    if not isinstance(result, Mapping):
        result = dict(enumerate(result if isinstance(result, tuple | list) else [result]))
    tensors = {str(name): value for name, value in result.items() if isinstance(value, Tensor)}
    return {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}


class _ClassAndMean(Pooling):
    def forward(self, images: Tensor) -> Tensor:
        return _class_and_mean(self.model.forward_features(images), self.model.num_prefix_tokens)


class _Texture(Pooling):
    """Compact bilinear pooling, as in Komura et al.'s deep texture representations."""

    def __init__(self, vgg: Any) -> None:
        super().__init__(nn.ModuleDict({"features": vgg.features[:_VGG_LAYERS_KEPT]}))
        # NumPy keeps the legacy generator's stream fixed for ever, as stored vectors need.
        signs = np.random.RandomState(0).randint(2, size=(2, *_TEXTURE_SHAPE)) * 2.0 - 1
        self.signs = nn.Buffer(torch.tensor(signs, dtype=torch.float32), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        positions = self.model["features"](images).flatten(2).mT
        pooled = ((positions @ self.signs[0]) * (positions @ self.signs[1])).mean(dim=1)
        return nn.functional.normalize(pooled.sign() * pooled.abs().sqrt())


def _class_and_mean(tokens: Tensor, first_patch: int) -> Tensor:
    return torch.cat([tokens[:, 0], tokens[:, first_patch:].mean(dim=1)], dim=1)


def core_of(network: nn.Module) -> nn.Module:
    """The library's own model inside any `Pooling`. Checkpoints use its tensors' names."""
    core: nn.Module = network.model if isinstance(network, Pooling) else network
    return core


def build_network(blueprint: Blueprint) -> nn.Module:
    """Build a network with random weights. Nothing is downloaded."""
    if blueprint.library == "transformers":
        from transformers import AutoConfig, AutoModel

        config: Any = AutoConfig.for_model(**blueprint.options)
        if blueprint.pooling == PROJECTION:
            from transformers import CLIPVisionModelWithProjection

            config._attn_implementation = "eager"
            return PooledTransformer(CLIPVisionModelWithProjection(config), PROJECTION)
        model = AutoModel.from_config(  # type: ignore[no-untyped-call]
            config, trust_remote_code=False, attn_implementation="eager", dtype=torch.float32
        )
        return PooledTransformer(model, blueprint.pooling)
    import timm

    options = dict(blueprint.options)
    if "mlp_layer" in options:
        options["mlp_layer"] = getattr(timm.layers, options["mlp_layer"])
    build = timm.models.model_entrypoint(blueprint.architecture)
    network: nn.Module = build(pretrained=False, num_classes=0, **options)
    if blueprint.pooling == LAYER3:
        network.layer4 = nn.Identity()
    wrapper = {CLASS_AND_MEAN: _ClassAndMean, TEXTURE: _Texture}.get(blueprint.pooling)
    return wrapper(network) if wrapper else network


class Layers(nn.Module):
    """Concatenates summaries of each named layer with `network`'s own vector.

    They are the layer's class token, if there is one, and its mean and deviation over the tile.
    `as_in_format_2` gives the summaries that checkpoints of that format were fitted to.
    """

    def __init__(
        self, network: nn.Module, names: Sequence[str], *, as_in_format_2: bool = False
    ) -> None:
        super().__init__()
        self.network = network
        self.names = list(names)
        self.as_in_format_2 = as_in_format_2
        self._has_class_token = has_class_token(network)

    def parts(self, images: Tensor) -> list[Tensor]:
        parts: list[Tensor] = []
        layers = map(core_of(self.network).get_submodule, self.names)
        hooks = [layer.register_forward_hook(partial(self._summarise, parts)) for layer in layers]
        try:
            vectors = self.network(images)
        finally:
            for hook in hooks:
                hook.remove()
        return [*parts, vectors]

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat(self.parts(images), dim=1)

    def _summarise(self, parts: list[Tensor], layer: nn.Module, inputs: Any, output: Any) -> None:
        states = (output[0] if isinstance(output, tuple) else output).float()
        if states.ndim == 4 and states.shape[2] == states.shape[3]:
            states = states.flatten(2).mT
        else:
            states = self._normalised(states.flatten(1, -2))
        mean = states.mean(dim=1, keepdim=True)
        if self._has_class_token:
            parts.append(states[:, 0])
        if not (self._has_class_token and self.as_in_format_2):
            parts.append(mean[:, 0])
        parts.append((states - mean).square().mean(dim=1).sqrt())

    def _normalised(self, tokens: Tensor) -> Tensor:
        """A few of a transformer's tokens have norms so large that they would dominate."""
        # The network's last norm has also learnt which channels matter.
        for last in () if self.as_in_format_2 else core_of(self.network).children():
            if isinstance(last, nn.LayerNorm) and last.normalized_shape == tokens.shape[-1:]:
                normalised: Tensor = last(tokens)
                return normalised
        return nn.functional.layer_norm(tokens, tokens.shape[-1:])


class LayerMix(nn.Module):
    """A refined encoder, whose vector is `(layers(images) - centre) @ matrix`."""

    def __init__(self, layers: Layers, centre: Tensor, matrix: Tensor) -> None:
        super().__init__()
        self.layers = layers
        self.centre, self.matrix = nn.Buffer(centre), nn.Buffer(matrix)

    @classmethod
    def from_record(cls, network: nn.Module, record: Mapping[str, Any]) -> Self:
        names, centre, matrix = record["layers"], record["centre"], record["matrix"]
        if unknown := set(names) - dict(core_of(network).named_modules()).keys():
            raise ValueError(f"there is no layer {min(unknown)}")
        if matrix.ndim != 2 or centre.shape != matrix.shape[:1]:
            raise ValueError("the centre does not fit the matrix")
        layers = Layers(network, names, as_in_format_2=record.get("as_in_format_2", True))
        return cls(layers, centre, matrix).eval()

    def record(self) -> dict[str, Any]:
        tensors = {name: getattr(self, name).cpu().contiguous() for name in ("centre", "matrix")}
        return {
            "layers": self.layers.names,
            "as_in_format_2": self.layers.as_in_format_2,
            **tensors,
        }

    def forward(self, images: Tensor) -> Tensor:
        vectors: Tensor = (self.layers(images) - self.centre) @ self.matrix
        return vectors


def unmixed(network: nn.Module) -> nn.Module:
    return network.layers.network if isinstance(network, LayerMix) else network


def inner_layers(network: nn.Module) -> list[str]:
    """The names of up to four blocks or stages from half of the depth on, if any are found."""
    core: Any = core_of(network)
    modules = dict(core.named_modules())
    if isinstance(stages := getattr(core, "feature_info", None), list):  # timm's own list.
        names = [stage["module"] for stage in stages if stage["module"] in modules]
    else:
        lists = {name: part for name, part in modules.items() if isinstance(part, nn.ModuleList)}
        longest = max(lists, key=lambda name: len(lists[name]), default="")
        names = [f"{longest}.{number}" for number in range(len(lists.get(longest, ())))]
    # The last block is left out, so that an export can compute it for the class token alone.
    places = {max(min(round(depth * len(names)), len(names) - 1), 1) for depth in _DEPTHS}
    return [name for place, name in enumerate(names, 1) if place in places]
