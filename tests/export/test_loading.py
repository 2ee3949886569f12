"""Transformers whose authors use code of their own, against another library's arithmetic."""

import json
from dataclasses import replace

import pytest
import timm
import torch
import transformers

from pathembed.errors import ModelError
from pathembed.export import loading
from pathembed.export.catalogue import IMAGENET_MEAN, IMAGENET_STD, built_in_named
from pathembed.export.checkpoint import load_checkpoint, write_checkpoint
from pathembed.export.loading import load_source
from pathembed.export.sources import ExportJob, Overrides, local_source, resolve
from pathembed.export.torch_export import export_weights

IMAGES = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
WIDTH, HEADS, DEPTH = 24, 2, 2
SMALL = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": DEPTH}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def shaken(model):
    """Tokens start at zero and norms at one, which would hide a tensor in the wrong place."""
    for tensor in model.parameters():
        tensor.add_(torch.randn_like(tensor) / 10)
    return model.eval()


def cut_down(name):
    record = built_in_named(name)
    options = {**record.blueprint.options, "embed_dim": WIDTH, "num_heads": HEADS, "depth": DEPTH}
    return replace(record, blueprint=replace(record.blueprint, options=options))


def assert_gives(backbone, expected, tmp_path):
    """As it is, and as the checkpoint of a run that started from it."""
    write_checkpoint(tmp_path / "run.pt", backbone, {})
    for it in (backbone, load_checkpoint(tmp_path / "run.pt")):
        torch.testing.assert_close(it.network(IMAGES), expected, atol=1e-4, rtol=1e-4)


def random_dinov2(*, registers, swiglu, grid=16):
    """Tensors by the names of facebookresearch/dinov2."""
    mlp = {"fc1": (4 * WIDTH, WIDTH), "fc2": (WIDTH, 4 * WIDTH)}
    if swiglu:
        mlp = {"w12": (128, WIDTH), "w3": (WIDTH, 64)}
    block = {"norm1": (WIDTH,), "attn.qkv": (3 * WIDTH, WIDTH), "attn.proj": (WIDTH, WIDTH)}
    block |= {"norm2": (WIDTH,)} | {f"mlp.{name}": it for name, it in mlp.items()}
    layers = {f"blocks.{n}.{name}": it for n in range(DEPTH) for name, it in block.items()}
    layers |= {"patch_embed.proj": (WIDTH, 3, 14, 14), "norm": (WIDTH,)}
    shapes = {"cls_token": (1, 1, WIDTH), "pos_embed": (1, 1 + grid**2, WIDTH)}
    shapes |= {"mask_token": (1, WIDTH)} | ({"register_tokens": (1, 4, WIDTH)} if registers else {})
    shapes |= {f"blocks.{n}.ls{k}.gamma": (WIDTH,) for n in range(DEPTH) for k in (1, 2)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {name: torch.randn(shape) / 4 for name, shape in shapes.items()}


def by_timm(record, tensors):
    """Through timm's own conversion, and with positions interpolated in each call."""
    blueprint = record.blueprint
    model = timm.create_model(blueprint.architecture, **blueprint.options, dynamic_img_size=True)
    model.load_state_dict(timm.models.vision_transformer.checkpoint_filter_fn({**tensors}, model))
    return model.eval()(IMAGES)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("gpfm", {"registers": False, "swiglu": False}),
        ("openmidnight", {"registers": True, "swiglu": True}),
        ("kaiko-vitl14", {"registers": True, "swiglu": False, "grid": 37}),
    ],
)
def test_dinov2s_own_layout_is_read_bare_and_as_training_saves_it(name, layout, tmp_path):
    record, tensors = cut_down(name), random_dinov2(**layout)
    chunked = {it.replace("blocks.0", "blocks.0.0"): value for it, value in tensors.items()}
    chunked = {it.replace("blocks.1", "blocks.1.1"): value for it, value in chunked.items()}
    teacher = {f"backbone.{it}": value for it, value in chunked.items()}
    for content in (tensors, {"teacher": teacher | {"dino_head.mlp.0.weight": IMAGES}}):
        torch.save(content, tmp_path / "w.pth")
        backbone, _ = load_source(local_source(tmp_path / "w.pth", record))
        assert backbone.input_px == 224
        assert_gives(backbone, by_timm(record, tensors), tmp_path)


def save_blank(architecture, path):
    with torch.device("meta"):
        shapes = timm.create_model(architecture, num_classes=0).state_dict()
    torch.save({name: torch.zeros(()).expand(it.shape) for name, it in shapes.items()}, path)
    return path


def test_a_bare_vit_is_known_only_by_its_published_name(tmp_path):
    path = save_blank("vit_small_patch16_224", tmp_path / "w.pth")
    with pytest.raises(ModelError, match="Name the encoder"):
        load_checkpoint(path)
    path = path.rename(tmp_path / "dino_vit_small_patch16_ep200.torch")
    assert load_source(local_source(path))[0].mean[0] == 0.70322989


def without_processor(folder):
    transformers.ViTModel(transformers.ViTConfig(**SMALL)).save_pretrained(folder)
    return folder


def timm_without_statistics(folder):
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)
    config = json.loads((folder / "config.json").read_text())
    del config["pretrained_cfg"]["mean"], config["pretrained_cfg"]["std"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    "save",
    [
        without_processor,
        timm_without_statistics,
        lambda folder: save_blank("resnet50", folder / "ours.pth"),
        lambda folder: save_blank("vit_small_patch16_224", folder / "vits16.pth"),
    ],
)
def test_colour_statistics_are_never_guessed(tmp_path, save):
    source = local_source(save(tmp_path))
    for given in (Overrides(), Overrides.parse(mean=0.6)):
        with pytest.raises(ModelError, match="colour statistics") as refusal:
            load_source(source.with_overrides(given))
        assert {"mean", "std"} <= set(refusal.value.options)
    backbone, _ = load_source(source.with_overrides(Overrides.parse(mean=0.6, std=0.3)))
    assert (backbone.mean, backbone.std) == ((0.6,) * 3, (0.3,) * 3)


def test_a_collections_model_is_exported_again_with_the_statistics_it_once_got(tmp_path):
    source = local_source(without_processor(tmp_path / "model"))
    stored = load_source(source.with_overrides(Overrides.parse(IMAGENET_MEAN, IMAGENET_STD)))[0]
    entry = export_weights(ExportJob(source, tmp_path / "models", fingerprint=stored.fingerprint()))
    assert entry.description.mean == IMAGENET_MEAN


def test_only_the_named_file_of_a_hub_page_is_fetched(tmp_path, monkeypatch):
    asked = []

    def download(hub_id, repo_type, revision, allow_patterns):
        asked.append((hub_id, repo_type, *allow_patterns))
        return tmp_path

    monkeypatch.setattr(loading, "snapshot_download", download)
    for name in ("gpfm", "pathdino"):
        with pytest.raises(ModelError, match=r"has no \w+\.pth"):
            load_source(resolve(name))
    assert asked == [
        ("majiabo/GPFM", "model", "GPFM.pth"),
        ("Saghir/PathDino", "space", "PathDino512.pth"),
    ]


def test_hibou_keeps_its_registers_and_its_code_is_not_run(tmp_path):
    config = transformers.Dinov2WithRegistersConfig(**SMALL, use_swiglu_ffn=True, patch_size=14)
    model = shaken(transformers.Dinov2WithRegistersModel(config))
    model.save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit")
    settings = json.loads((tmp_path / "config.json").read_text())
    settings["auto_map"] = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    for model_type in ("dinov2", "unheard-of"):
        (tmp_path / "config.json").write_text(json.dumps(settings | {"model_type": model_type}))
        backbone, _ = load_source(local_source(tmp_path, built_in_named("hibou-b")))
        assert_gives(backbone, model(IMAGES).pooler_output, tmp_path)
        with pytest.raises(ModelError, match="needs code of its own"):
            load_source(local_source(tmp_path))


def test_plip_gives_the_vectors_that_it_compares_with_text(tmp_path):
    text = SMALL | {"vocab_size": 8, "intermediate_size": 8}
    config = transformers.CLIPConfig(vision_config=SMALL, text_config=text, projection_dim=10)
    model = shaken(transformers.CLIPModel(config))
    model.save_pretrained(tmp_path)
    backbone, _ = load_source(local_source(tmp_path, built_in_named("plip")))
    expected = model.visual_projection(model.vision_model(IMAGES).pooler_output)
    assert_gives(backbone, expected, tmp_path)
