"""Write our checkpoints, and read ours or other projects' without running any code in them."""

import argparse
import pickle
import re
import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from pathembed.errors import ModelError, refuse_newer_format
from pathembed.export.backbone import Backbone
from pathembed.export.catalogue import AVERAGE, BUILT_INS, Blueprint, BuiltIn, built_in_named
from pathembed.export.networks import (
    UNUSED_TENSORS,
    LayerMix,
    Layers,
    build_network,
    core_of,
    unmixed,
)
from pathembed.support.files import replacing, write_file

FORMAT_VERSION = 3
_VERSION_KEY = "pathembed_checkpoint"
_FACTS = ("input_px", "mean", "std", "licence", "mpp")
_OPTIONAL_FACTS = ("field_um", "tile_px")
Tensors = Mapping[str, torch.Tensor]
# It means nothing to a trained model, and old files lack it.
_STEP_COUNTER = "num_batches_tracked"
_CLASSIFIERS = ("fc.", "head.")
_CONTAINERS = ("state_dict", "teacher", "model")
# Lightly's examples put a torchvision ResNet's children in a Sequential.
_LIGHTLY_CHILDREN = {"0": "conv1", "1": "bn1", **{f"{n + 3}": f"layer{n}" for n in (1, 2, 3, 4)}}
_LIGHTLY_INPUT_PX = 256
_RESNETS = {
    (False, 2): "resnet18",
    (False, 6): "resnet34",
    (True, 6): "resnet50",
    (True, 23): "resnet101",
    (True, 36): "resnet152",
}
"""Keyed by whether the blocks are bottlenecks, and by the number of blocks in `layer3`."""


def write_checkpoint(path: Path, backbone: Backbone, training: Mapping[str, Any]) -> None:
    """Save a backbone as plain data and tensors. `training` records how its weights were made."""
    tensors = core_of(unmixed(backbone.network)).state_dict()
    content = {
        _VERSION_KEY: FORMAT_VERSION,
        "blueprint": asdict(backbone.blueprint),
        **{name: getattr(backbone, name) for name in (*_FACTS, *_OPTIONAL_FACTS)},
        "training": dict(training),
        "state_dict": {name: tensor.cpu().contiguous() for name, tensor in tensors.items()},
    }
    if isinstance(backbone.network, LayerMix):
        content["layer_mix"] = backbone.network.record()
    # Writing through a Python file makes a full disk an OSError.
    with replacing(path) as partial, partial.open("wb") as file:
        torch.save(content, file)


def write_packed_mix(path: Path, mix: LayerMix) -> None:
    """Save a mix alone, small enough for the package: each row of its matrix in 8 bits."""
    record = mix.record()
    steps = record["matrix"].abs().amax(dim=1, keepdim=True) / torch.iinfo(torch.int8).max
    codes = (record["matrix"] / steps).round().to(torch.int8)
    tensors = {"centre": record["centre"], "codes": codes, "steps": steps}
    write_file(path, safetensors.torch.save(tensors, {"layers": " ".join(record["layers"])}))


def with_packed_mix(network: torch.nn.Module, path: Path) -> LayerMix:
    with safetensors.safe_open(path, "pt") as file:
        layers = Layers(network, file.metadata()["layers"].split())
        centre, codes, steps = map(file.get_tensor, ("centre", "codes", "steps"))
        return LayerMix(layers, centre.clone(), codes * steps).eval()


def load_checkpoint(path: Path, named: BuiltIn | None = None) -> Backbone:
    """Load a checkpoint of ours, or of another project whose layout is known.

    `named` is the encoder that the user says it holds. A file that shows another one is refused.
    """
    content = _read_file(path)
    if _VERSION_KEY in content:
        backbone = _load_own_format(content, path)
    else:
        record, tensors = _recognise_layout(content, path, named)
        backbone = Backbone.of(record, load_network(record.blueprint, tensors, path))
        if not named and _is_only_a_guess(record, path):
            unstated = (
                f"{path} does not state its colour statistics. If it is a built-in encoder, name "
                f"that one, as in `pathembed export {record.name} --checkpoint FILE`."
            )
            backbone = replace(backbone, unstated=unstated)
    kind, pooling = backbone.architecture, backbone.blueprint.pooling
    if named and (named.blueprint.architecture, named.blueprint.pooling) != (kind, pooling):
        raise ModelError(
            f"{path} holds a {kind} ({pooling}), not {named.name}. Leave the name out."
        )
    # Other weights never get the name of a pinned built-in, so its statistics need not match.
    if named and not named.revision and (named.mean, named.std) != (backbone.mean, backbone.std):
        raise ModelError(
            f"{path} has other colour statistics than {named.name}. Leave the name out."
        )
    return backbone


def _load_own_format(content: Mapping[str, Any], path: Path) -> Backbone:
    try:
        refuse_newer_format(path, content[_VERSION_KEY], FORMAT_VERSION, ModelError)
        blueprint = Blueprint(**content["blueprint"])
        network = load_network(blueprint, content["state_dict"], path)
        if "layer_mix" in content:
            network = LayerMix.from_record(network, content["layer_mix"])
        facts = {name: content[name] for name in _FACTS}
        facts |= {name: content[name] for name in _OPTIONAL_FACTS if name in content}
        return Backbone(network=network, blueprint=blueprint, **facts)
    except (KeyError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise ModelError(f"{path} is a damaged checkpoint ({error!r}).") from error


def _read_file(path: Path) -> dict[str, Any]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        # Training scripts often store their command line, which is plain data.
        harmless = torch.serialization.safe_globals([argparse.Namespace])
        with harmless, warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} is damaged, or holds Python objects, which are never loaded as they can run "
            "code. Save its state_dict alone; for Ciga's weights, take the pytorchnative release."
        ) from error
    except Exception as error:  # A damaged file raises whatever the loader trips over.
        raise ModelError(f"{path} is not a readable checkpoint ({error!r}).") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} holds a {type(content).__name__}, not named tensors.")
    return content


def load_network(blueprint: Blueprint, tensors: Tensors, origin: Path) -> torch.nn.Module:
    """Build a network and load `tensors`. All must fit, and only unused layers may be left over."""
    network = build_network(blueprint)
    wanted = core_of(network).state_dict()
    unused = (*_CLASSIFIERS, *UNUSED_TENSORS.get(blueprint.pooling, ()))
    given = {key: tensors[key] for key in tensors if key in wanted or not key.startswith(unused)}
    shared = wanted.keys() & given.keys()
    faults = {
        "missing": [key for key in wanted.keys() - shared if not key.endswith(_STEP_COUNTER)],
        "left over": given.keys() - shared,
        "of another shape": [key for key in shared if given[key].shape != wanted[key].shape],
    }
    found = [f"{len(keys)} {fault}, such as {min(keys)}" for fault, keys in faults.items() if keys]
    if found:
        raise ModelError(
            f"The tensors in {origin} do not fit {blueprint.architecture}: {'; '.join(found)}."
        )
    core_of(network).load_state_dict({**wanted, **given})
    return network.eval()


def _recognise_layout(
    content: Mapping[str, Any], path: Path, named: BuiltIn | None
) -> tuple[BuiltIn, Tensors]:
    """Tell the encoder from its tensors' names. Return it, and the tensors by timm's names."""
    inner = next(
        (content[key] for key in _CONTAINERS if isinstance(content.get(key), dict)), content
    )
    tensors = {
        str(name).removeprefix("module."): value
        for name, value in inner.items()
        if isinstance(value, torch.Tensor)
    }
    if not named and tensors.keys() & {"cls_token", "backbone.cls_token"}:
        named = next((known for known in BUILT_INS if known.weights_file == path.name), None)
    if named and {"mask_token", "backbone.mask_token"} & tensors.keys():
        return named, _from_dinov2(_with_prefix("backbone.", tensors) or tensors)
    if _with_prefix("model.backbone.", tensors):
        raise ModelError(
            f"{path} is from Lightly's command line, whose ResNet is not torchvision's and cannot "
            "be exported. Train with a torchvision backbone, or with `pathembed train`."
        )
    if own := _with_prefix("base_encoder.", tensors):
        return _identify_resnet(own, path), own
    if own := _with_prefix("model.resnet.", tensors):
        return _built_in("ciga"), own
    if own := _with_prefix("backbone.", tensors):
        if "0.weight" in own:
            own = {_from_lightly(name): value for name, value in own.items()}
            return replace(_identify_resnet(own, path), input_px=_LIGHTLY_INPUT_PX), own
        if named or "cls_token" in own:
            return named or _built_in("pathdino"), own
    if named:
        return named, tensors
    if "layer1.0.conv3.weight" in tensors and "fc.weight" not in tensors:
        return _built_in("lunit-bt"), tensors
    raise ModelError(
        f"{path} is not laid out as a checkpoint of pathembed, MoCo v3, Lightly, Lunit, Ciga or "
        f"PathDino (its first tensor is {next(iter(tensors), 'missing')}). Name the encoder whose "
        "shape and statistics it has, as in `pathembed export resnet50 --checkpoint FILE`."
    )


def _is_only_a_guess(record: BuiltIn, path: Path) -> bool:
    """Whether anyone's weights could have this layout and file name.

    Lunit's and Kaiko's files hold bare tensors, and Kaiko's are named after the architecture alone.
    """
    if record.name.startswith("lunit"):
        return all(path.name != known.weights_file for known in BUILT_INS)
    return record.name.startswith("kaiko")


def _with_prefix(prefix: str, tensors: Tensors) -> Tensors:
    """The tensors whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}


def _from_lightly(name: str) -> str:
    child, _, rest = name.partition(".")
    return f"{_LIGHTLY_CHILDREN.get(child, child)}.{rest}"


def _from_dinov2(tensors: Tensors) -> Tensors:
    """Rename tensors from DINOv2's own code, which trains most pathology ViTs, for timm."""
    own = {}
    for name, tensor in tensors.items():
        # For training, blocks are grouped in chunks. They keep their numbers there.
        name = re.sub(r"^blocks\.\d+\.(?=\d)", "blocks.", name)
        own[name.replace(".w12.", ".fc1.").replace(".w3.", ".fc2.")] = tensor
    del own["mask_token"]
    if {"register_tokens", "cls_token", "pos_embed"} <= own.keys():
        # With registers, timm adds positions to the patches only.
        own["reg_token"] = own.pop("register_tokens")
        own["cls_token"] = own["cls_token"] + own["pos_embed"][:, :1]
        own["pos_embed"] = own["pos_embed"][:, 1:]
    return own


def _built_in(name: str) -> BuiltIn:
    built_in = built_in_named(name)
    assert built_in
    return built_in


def _identify_resnet(tensors: Tensors, path: Path) -> BuiltIn:
    blocks = {match[1] for name in tensors if (match := re.match(r"layer3\.(\d+)\.", name))}
    bottleneck = "layer1.0.conv3.weight" in tensors
    if not (architecture := _RESNETS.get((bottleneck, len(blocks)))):
        raise ModelError(f"The backbone in {path} is none of {', '.join(_RESNETS.values())}.")
    blueprint, dim = Blueprint(architecture, AVERAGE), 2048 if bottleneck else 512
    return BuiltIn(name=architecture, blueprint=blueprint, dim=dim, licence="unknown")
