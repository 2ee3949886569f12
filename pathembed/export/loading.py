"""Load a backbone from the hub, a timm or transformers folder, or a checkpoint.

No code that comes with a model is run, and the hub gets no telemetry.
"""

import json
import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pathembed.errors import Message, ModelError
from pathembed.export.backbone import Backbone, apply_overrides, resize_input
from pathembed.export.catalogue import (
    AVERAGE,
    CLASS_TOKEN,
    IMAGENET_MEAN,
    IMAGENET_STD,
    PROJECTION,
    Blueprint,
    BuiltIn,
)
from pathembed.export.checkpoint import load_checkpoint, load_network, with_packed_mix
from pathembed.export.networks import PooledTransformer, core_of
from pathembed.export.sources import CHECKPOINT_NAME, WeightsSource

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import GatedRepoError

# The variable comes too late in a program that imported the hub's client first.
constants.HF_HUB_DISABLE_TELEMETRY = True

log = logging.getLogger(__name__)


_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
_SETTINGS = ["config.json", "preprocessor_config.json", "processor_config.json", "README.md"]
_SAFETENSORS = ["model.safetensors", "model-*.safetensors", "model.safetensors.index.json"]
_PICKLES = ["pytorch_model.bin", "pytorch_model-*.bin", "pytorch_model.bin.index.json"]
_TIMM_POOLINGS = {"avg": AVERAGE, "token": CLASS_TOKEN}
_IMAGE_TENSORS = ("vision_model.", "visual_projection.")
_CUSTOM_CODE_KEYS = ("architectures", "auto_map", "model_type")
_NEEDS_CODE = (
    "needs code of its own, which is never run. Use its name if `pathembed encoders` lists it. "
    "Otherwise load it in Python, and give the module to `pathembed.export_encoder`."
)


def load_source(
    source: WeightsSource, *, may_guess: bool = False
) -> tuple[Backbone, WeightsSource]:
    """Load a backbone with its overrides. Also return the source with its exact revision.

    `may_guess` accepts a model that does not state its colour statistics. It is for one that was
    exported before, whose fingerprint shows whether the guess is right.
    """
    if source.onnx_file:
        raise ModelError(f"{source.onnx_file} is an ONNX graph, which torch cannot load or train.")
    backbone, source = _load_published(source)
    backbone = apply_overrides(backbone, source.overrides)
    if backbone.unstated and not may_guess:
        advice = Message(
            "Wrong statistics give wrong vectors, so give `export` or `train` the {mean} and {std} "
            "that it was trained with. ImageNet's are {mean:0.485,0.456,0.406} "
            "{std:0.229,0.224,0.225}."
        )
        raise ModelError(Message("{} {}", backbone.unstated, advice))
    return backbone, source


def _load_published(source: WeightsSource) -> tuple[Backbone, WeightsSource]:
    record, place = source.built_in, source.folder or source.checkpoint
    if place is None:
        if source.hub_id is None:
            assert record
            raise ModelError(
                f"The weights of {record.name} are not on the hub. Download {record.download}, "
                f"then run `pathembed export {record.name} --checkpoint FILE`."
            )
        place = _download(source.hub_id, source.revision, record)
        source = replace(source, revision=place.name)
    if record:
        return _load_built_in(record, place), source
    if place.is_file():
        return load_checkpoint(place), source
    backbone = load_folder(place)
    return replace(backbone, licence=_card_licence(place) or backbone.licence), source


def _load_built_in(record: BuiltIn, place: Path) -> Backbone:
    if record.blueprint.library == "transformers":
        if place.is_dir() or place.name in _WEIGHTS_FILES:
            return _load_built_in_transformer(record, place if place.is_dir() else place.parent)
        if place.name != CHECKPOINT_NAME:
            raise ModelError(
                f"The weights of {record.name} must keep their name, "
                f"{' or '.join(_WEIGHTS_FILES)}, and have its config.json beside them."
            )
    elif place.is_dir():
        names = [name for name in (record.weights_file, *_WEIGHTS_FILES) if name]
        if not (files := [place / name for name in names if (place / name).is_file()]):
            raise ModelError(f"{place} has no {' or '.join(names)}. Name the weights' file.")
        place = files[0]
    backbone = load_checkpoint(place, record)
    stored_px = backbone.blueprint.options.get("img_size", backbone.input_px)
    if backbone.blueprint == record.blueprint and stored_px != backbone.input_px:
        return resize_input(replace(backbone, input_px=stored_px), backbone.input_px)
    return backbone


def _load_built_in_transformer(record: BuiltIn, folder: Path) -> Backbone:
    found = load_folder(folder, record)
    blueprint = replace(found.blueprint, pooling=record.blueprint.pooling)
    if replace(blueprint, options={}) != record.blueprint:
        raise ModelError(f"{folder} holds a {blueprint.architecture} model, not {record.name}.")
    network: torch.nn.Module = PooledTransformer(core_of(found.network), blueprint.pooling).eval()
    if record.mix_file:
        network = with_packed_mix(network, record.mix_file)
    return replace(Backbone.of(record, network), blueprint=blueprint)


def _download(hub_id: str, revision: str | None, record: BuiltIn | None = None) -> Path:
    """Fetch the settings and one copy of the weights into a folder named after their commit."""
    if record and record.weights_file:
        return _snapshot(hub_id, revision, [record.weights_file], record.hub_kind)
    folder = _snapshot(hub_id, revision, _SETTINGS + _SAFETENSORS)
    if not any(folder.glob("*.safetensors")):
        folder = _snapshot(hub_id, folder.name, _PICKLES)
    return folder


def _snapshot(hub_id: str, revision: str | None, names: list[str], kind: str = "model") -> Path:
    try:
        folder = snapshot_download(hub_id, repo_type=kind, revision=revision, allow_patterns=names)
    except GatedRepoError as error:
        raise ModelError(
            f"{hub_id} is gated. Ask for access on its hub page, then run `hf auth login`."
        ) from error
    except Exception as error:  # Network, HTTP and validation errors share no base class.
        fault = f"{hub_id} is not a folder here, and cannot be downloaded from the hub"
        advice = Message(
            "Check the id and the network, or download the model elsewhere and give it to "
            "`pathembed export` as {checkpoint}."
        )
        raise ModelError(Message("{}. {} {}", fault, advice, error)) from error
    return Path(folder)


def _card_licence(folder: Path) -> str | None:
    """The licence in the header of the folder's model card."""
    card = folder / "README.md"
    text = card.read_text("utf-8", "replace") if card.is_file() else ""
    match = re.search(r"^license: *['\"]?([\w.+-]+)", text, re.MULTILINE)
    return match[1] if match else None


def load_folder(folder: Path, record: BuiltIn | None = None) -> Backbone:
    """Load a model without its classifier. The files must hold every tensor that it uses.

    For a transformers model, `record` gives the preprocessing and replaces any custom code.
    """
    config_path = folder / "config.json"
    if not config_path.is_file():
        raise ModelError(
            f"{folder} has no config.json. Give a folder written by transformers' "
            "`save_pretrained` or timm's `save_for_hf`."
        )
    try:
        config = json.loads(config_path.read_bytes())
        if "architecture" in config:
            return _from_timm(folder, config)
        return _from_transformers(folder, config, record)
    except ModelError:
        raise
    except Exception as error:  # Both libraries raise almost any type on bad files.
        raise ModelError(
            f"{folder} does not load as a timm or transformers vision model: "
            f"{type(error).__name__}: {error}"
        ) from error


def _from_timm(folder: Path, stored: dict[str, Any]) -> Backbone:
    import timm

    # timm checks for missing tensors only when it loads the classifier too.
    timm.create_model(f"local-dir:{folder}", pretrained=True)
    network: Any = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0)
    config = network.pretrained_cfg
    pool = getattr(network, "global_pool", None) or getattr(network.head, "global_pool", "")
    pooling = str(getattr(pool, "pool_type", pool if isinstance(pool, str) else "attention"))
    pooling = _TIMM_POOLINGS.get(pooling, pooling or "pooler")
    arguments = stored.get("model_args", {})
    options = {name: value for name, value in arguments.items() if name != "num_classes"}
    # timm fills in ImageNet's statistics without a word.
    is_stated = {"mean", "std"} <= stored.get("pretrained_cfg", stored).keys()
    return Backbone(
        network=network.eval(),
        blueprint=Blueprint(config["architecture"], pooling, options),
        input_px=_square_side(config["input_size"]),
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        unstated=None if is_stated else f"The config.json in {folder} has no colour statistics.",
        licence=config.get("license"),
    )


def _load_whole_model(
    folder: Path, config: dict[str, Any], record: BuiltIn | None
) -> tuple[Any, set[str]]:
    """The model as transformers builds it, and the names of the tensors that the files lack."""
    import transformers

    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    has_code, stand_in = "AutoModel" in config.get("auto_map", ()), None
    if has_code and record:
        settings = {name: value for name, value in config.items() if name not in _CUSTOM_CODE_KEYS}
        stand_in = transformers.AutoConfig.for_model(record.blueprint.architecture, **settings)
    elif has_code and config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ModelError(f"{folder} {_NEEDS_CODE}")
    whole, report = transformers.AutoModel.from_pretrained(
        folder,
        config=stand_in,
        dtype=torch.float32,
        trust_remote_code=False,
        output_loading_info=True,
        attn_implementation="eager",  # The fused form exports with slow guards against NaN.
    )
    # Custom code often extends a known model type, which would load silently and be wrong.
    layers = dict(whole.named_children())
    unused = [name for name in report["unexpected_keys"] if name.partition(".")[0] in layers]
    if has_code and unused:
        raise ModelError(f"{folder} holds {min(unused)}, so it {_NEEDS_CODE}")
    if has_code and not record:
        log.warning(
            "The code in %s is not run: the model is built as transformers' own %s.",
            folder,
            whole.config.model_type,
        )
    return whole, set(report["missing_keys"])


def _from_transformers(folder: Path, config: dict[str, Any], record: BuiltIn | None) -> Backbone:
    whole, missing = _load_whole_model(folder, config, record)
    # Of a model for images and text, only the image half is kept.
    model = getattr(whole, "vision_model", whole).eval()
    if model.main_input_name != "pixel_values" and model is whole:
        raise ModelError(f"{folder} holds a {whole.config.model_type} model, not a vision model.")
    if hasattr(model.config, "mask_ratio"):
        model.config.mask_ratio = 0.0  # A masked autoencoder would hide most of each tile.
    pinned = record and (record.input_px, record.mean, record.std)
    stated = pinned or _preprocessing(folder)
    unstated = f"{folder} has no preprocessor_config.json to state its colour statistics."
    input_px, mean, std = stated or (_configured_side(model.config), IMAGENET_MEAN, IMAGENET_STD)
    if any(name.endswith("cls_token") for name in model.state_dict()):
        pooling = CLASS_TOKEN
        missing = {name for name in missing if not name.startswith("pooler.")}
    else:
        with torch.no_grad():
            output = model(pixel_values=torch.zeros(1, 3, input_px, input_px), return_dict=True)
        pooling = AVERAGE if output.get("pooler_output") is None else "pooler"
    if missing:
        raise ModelError(
            f"The weights in {folder} lack {len(missing)} tensors, such as {min(missing)}, which "
            "would be left random. Check that config.json belongs to these weights."
        )
    options = json.loads(model.config.to_json_string(use_diff=False))
    options = {name: value for name, value in options.items() if not name.startswith("_")}
    blueprint = Blueprint(whole.config.model_type, pooling, options, "transformers")
    network: torch.nn.Module = PooledTransformer(model, pooling).eval()
    if record and record.blueprint.pooling == PROJECTION and blueprint.architecture == "clip":
        options["projection_dim"] = whole.config.projection_dim
        blueprint = replace(blueprint, pooling=PROJECTION, options=options)
        state = whole.state_dict()
        tensors = {name: state[name] for name in state if name.startswith(_IMAGE_TENSORS)}
        network = load_network(blueprint, tensors, folder)
    return Backbone(
        network=network,
        blueprint=blueprint,
        input_px=input_px,
        mean=mean,
        std=std,
        unstated=None if stated else unstated,
    )


def _configured_side(config: Any) -> int:
    side = getattr(config, "image_size", 224)
    return _square_side((3, side, side) if isinstance(side, int) else (3, *side))


def _preprocessing(folder: Path) -> tuple[int, tuple[float, ...], tuple[float, ...]] | None:
    """The input size, mean and deviation that a folder states, checked against its processor."""
    from PIL import Image
    from transformers import AutoImageProcessor

    if not any(folder.glob("*processor_config.json")):
        return None
    processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    normalises = getattr(processor, "do_normalize", False)
    mean = np.broadcast_to(processor.image_mean if normalises else 0.0, 3)
    std = np.broadcast_to(processor.image_std if normalises else 1.0, 3)
    colour = (200, 120, 40)
    processed = processor(Image.new("RGB", (224, 224), colour), return_tensors="pt")
    pixels = processed["pixel_values"][0].numpy()
    input_px = _square_side(pixels.shape)
    centre = pixels[:, input_px // 2, input_px // 2]
    if not np.allclose(centre, (np.divide(colour, 255) - mean) / std, atol=1e-3):
        raise ModelError(
            f"The image processor in {folder} does more to colours than subtract a mean and "
            "divide by a deviation, which an exported graph cannot follow."
        )
    return input_px, tuple(mean.tolist()), tuple(std.tolist())


def _square_side(shape: tuple[int, ...]) -> int:
    if len(shape) != 3 or shape[0] != 3 or shape[1] != shape[2]:
        raise ModelError(f"Tiles are square and RGB, but this model takes shape {list(shape)}.")
    return int(shape[1])
