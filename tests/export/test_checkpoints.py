"""Random weights in each published layout, against the library that the authors used."""

import argparse
import json
import os
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from click.testing import CliRunner

from pathembed.cli.main import main
from pathembed.errors import ModelError
from pathembed.export import loading
from pathembed.export.catalogue import BUILT_INS, built_in_named
from pathembed.export.checkpoint import FORMAT_VERSION, load_checkpoint, write_checkpoint
from pathembed.export.encoder import export_encoder
from pathembed.export.loading import load_source
from pathembed.export.networks import build_network, core_of
from pathembed.export.repository.entry import open_entry
from pathembed.export.repository.parity import row_cosines, tissue_like_tiles
from pathembed.export.sources import local_source, resolve
from pathembed.export.torch_export import publish_backbone
from pathembed.serving.local import open_local

IMAGES = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
IMAGENET, LUNIT = (0.485, 0.456, 0.406), (0.70322989, 0.53606487, 0.66096631)
pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def resnet(depth):
    model = getattr(torchvision.models, f"resnet{depth}")()
    model(IMAGES)  # Moves the batch norms' statistics off their defaults.
    model.fc = torch.nn.Identity()
    return model.eval()


def prefixed(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


def moco(model):
    others = {"module.base_encoder.fc.0.weight": IMAGES, "module.predictor.0.weight": IMAGES}
    others |= prefixed("module.momentum_encoder.", resnet(18))
    return {"epoch": 1, "state_dict": prefixed("module.base_encoder.", model) | others}


def lightly(model):
    backbone = torch.nn.Sequential(*list(model.children())[:-1])
    others = {"projection_head.layers.0.weight": IMAGES, "backbone_momentum.0.weight": IMAGES}
    return {"state_dict": prefixed("backbone.", backbone) | others}


def ciga(model):
    return {"state_dict": prefixed("model.resnet.", model) | {"model.resnet.fc.1.weight": IMAGES}}


@pytest.mark.parametrize(
    ("layout", "depth", "input_px", "mean"),
    [
        (moco, 50, 224, IMAGENET),
        (lightly, 18, 256, IMAGENET),
        (ciga, 18, 224, (0.5, 0.5, 0.5)),
        (lambda model: model.state_dict(), 50, 224, LUNIT),
    ],
    ids=["moco", "lightly", "ciga", "lunit"],
)
def test_resnet_layouts_are_recognised(tmp_path, layout, depth, input_px, mean):
    model = resnet(depth)
    torch.save(layout(model), tmp_path / "bt_rn50_ep200.torch")
    backbone, _ = load_source(local_source(tmp_path / "bt_rn50_ep200.torch"))
    assert (backbone.input_px, backbone.mean) == (input_px, mean)
    torch.testing.assert_close(backbone.network(IMAGES), model(IMAGES))


def test_pathdino_is_recognised(tmp_path):
    model = timm.models.VisionTransformer(
        512, 16, num_classes=0, embed_dim=384, depth=5, num_heads=6
    )
    tensors = prefixed("backbone.", model) | {"head.mlp.0.weight": IMAGES}
    torch.save({"teacher": tensors, "args": argparse.Namespace(lr=1)}, tmp_path / "p.pth")
    backbone, images = load_checkpoint(tmp_path / "p.pth"), torch.randn(1, 3, 512, 512)
    assert backbone.input_px == 512
    torch.testing.assert_close(backbone.network(images), model.eval()(images))


def test_a_checkpoint_exports_from_the_command_line(tmp_path):
    model = resnet(18)
    torch.save(ciga(model), tmp_path / "w.ckpt")
    arguments = ["export", "ciga", "--checkpoint", tmp_path / "w.ckpt", "--repository", tmp_path]
    assert json.loads(CliRunner().invoke(main, [*arguments, "--json"]).stdout)["name"] == "ciga"
    tiles = tissue_like_tiles(2, 224)
    with closing(open_local(open_entry(tmp_path / "ciga"), precision="fp32")) as encoder:
        expected = model(torch.from_numpy(tiles).permute(0, 3, 1, 2) / 127.5 - 1).numpy()
        assert row_cosines(encoder.encode(tiles), expected).min() > 0.99999


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_files_that_would_give_wrong_vectors_or_run_code_are_refused(tmp_path):
    whole = ciga(resnet(18))["state_dict"]
    lacking = {name: it for name, it in whole.items() if "layer2.1.conv1" not in name}
    contents = {
        "1 missing, such as layer2.1.conv1.weight": lacking,
        "left over, such as layer1.2": ciga(resnet(34)),
        "1 of another shape, such as conv1.weight": whole | {"model.resnet.conv1.weight": IMAGES},
        "Lightly's command line": {"state_dict": {"model.backbone.0.weight": IMAGES}},
        "Name the encoder": {"conv1.weight": IMAGES},
        "never loaded": {"state_dict": Payload(tmp_path / "ran")},
        "Upgrade pathembed": {"pathembed_checkpoint": 99},
    }
    for message, content in contents.items():
        torch.save(content, tmp_path / "w.pt")
        with pytest.raises(ModelError, match=message):
            load_checkpoint(tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()
    torch.save(whole, tmp_path / "w.pt")
    with pytest.raises(ModelError, match=r"holds a resnet18 .* not resnet50"):
        load_checkpoint(tmp_path / "w.pt", built_in_named("resnet50"))


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("uni", 303),
        ("uni2-h", 681),
        ("virchow", 631),
        ("virchow2", 631),
        ("h-optimus-0", 1135),
        ("h-optimus-1", 1135),
        ("h0-mini", 85.7),
        ("openmidnight", 1135),
        ("gpfm", 303),
        ("lunit-vits8", 21.7),
        ("kaiko-vitb16", 85.8),
        ("prov-gigapath", 1135),
        ("pathdino", 9.6),
    ],
)
def test_blueprints_have_their_published_size(name, millions):
    record = built_in_named(name)
    with torch.device("meta"):
        network = build_network(record.blueprint)
        vectors = network(torch.zeros(1, 3, record.input_px, record.input_px))
    assert vectors.shape == (1, record.dim)
    assert sum(it.numel() for it in network.parameters()) / 1e6 == pytest.approx(millions, rel=0.01)


def with_random_weights(record, folder):
    """The record cut down to one block, with weights saved as its hub page has them."""
    if record.blueprint.library == "transformers":
        width = record.dim // (1 + ("mean" in record.blueprint.pooling))
        sizes = {"hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 4}
        if record.blueprint.architecture == "clip":
            sizes = {"vision_config": sizes, "text_config": sizes | {"vocab_size": 8}}
        config = transformers.AutoConfig.for_model(record.blueprint.architecture, **sizes)
        transformers.AutoModel.from_config(config).save_pretrained(folder)
        return record
    if record.blueprint.options:
        options = {**record.blueprint.options, "depth": 1}
        record = replace(record, blueprint=replace(record.blueprint, options=options))
    tensors = core_of(build_network(record.blueprint)).state_dict()
    torch.save(tensors, folder / (record.weights_file or "pytorch_model.bin"))
    return record


QUICK = ("virchow2", "midnight-12k")


@pytest.mark.parametrize(
    "record",
    [pytest.param(it, marks=() if it.name in QUICK else pytest.mark.slow) for it in BUILT_INS],
    ids=lambda record: record.name,
)
def test_every_encoder_exports_with_its_own_facts(record, tmp_path):
    backbone, source = load_source(local_source(tmp_path, with_random_weights(record, tmp_path)))
    entry = publish_backbone(backbone, source, tmp_path / "models", "x", backbone.fingerprint())
    model = entry.description
    facts = ("dim", "input_px", "mean", "std", "licence")
    assert [getattr(model, it) for it in facts] == [getattr(record, it) for it in facts]
    write_checkpoint(tmp_path / "again.pt", backbone, {})
    assert load_checkpoint(tmp_path / "again.pt").fingerprint() == model.fingerprint
    assert torch.load(tmp_path / "again.pt")["pathembed_checkpoint"] == FORMAT_VERSION


def test_virchow2_leaves_its_registers_out_of_the_mean(tmp_path):
    record = with_random_weights(built_in_named("virchow2"), tmp_path)
    network, images = (
        load_source(local_source(tmp_path, record))[0].network,
        torch.randn(1, 3, 224, 224),
    )
    tokens = core_of(network).forward_features(images)
    assert tokens.shape == (1, 1 + 4 + 256, 1280)
    torch.testing.assert_close(network(images), torch.cat([tokens[:, 0], tokens[:, 5:].mean(1)], 1))


@pytest.mark.slow
def test_clams_resnet50_is_torchvisions_after_layer3():
    options = {"pretrained": True, "features_only": True, "out_indices": (3,)}
    (features,) = timm.create_model("resnet50.tv_in1k", **options).eval()(IMAGES)
    backbone, _ = load_source(resolve("resnet50-clam"))
    torch.testing.assert_close(backbone.network(IMAGES), features.mean((2, 3)))


def test_layer3_of_the_real_resnet50():
    model = timm.create_model("resnet50.a1_in1k", pretrained=True, features_only=True).eval()
    backbone, _ = load_source(resolve("resnet50-layer3"))
    torch.testing.assert_close(backbone.network(IMAGES), model(IMAGES)[3].mean((2, 3)))


def test_vgg16s_texture_follows_the_formula(tmp_path):
    features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    safetensors.torch.save_file(prefixed("features.", features), tmp_path / "model.safetensors")
    network = load_source(local_source(tmp_path, built_in_named("vgg16")))[0].network
    first, second = network.signs.double().numpy()
    assert (first[0, :6].tolist(), np.abs(second).min()) == ([-1, 1, 1, -1, 1, 1], 1)
    positions = features[:23](IMAGES)[0].double().numpy().reshape(512, -1).T
    pooled = np.mean([(x @ first) * (x @ second) for x in positions], axis=0)
    rooted = np.sign(pooled) * np.abs(pooled) ** 0.5
    np.testing.assert_allclose(network(IMAGES)[0], rooted / np.linalg.norm(rooted), atol=1e-4)


def test_weights_that_cannot_be_fetched_say_what_to_do(tmp_path, monkeypatch):
    with pytest.raises(ModelError, match=r"Download swav_rn50.*export lunit-swav --checkpoint"):
        load_source(resolve("lunit-swav"))

    def refusing(error):
        def download(*_, **__):
            raise error

        return download

    gated = loading.GatedRepoError.__new__(loading.GatedRepoError)
    for error, advice in ((gated, "hf auth login"), (ConnectionError(), "as `checkpoint`")):
        monkeypatch.setattr(loading, "snapshot_download", refusing(error))
        with pytest.raises(ModelError, match=advice):
            load_source(resolve("uni"))


@pytest.mark.slow
def test_a_model_over_2_gb_keeps_its_weights_beside_the_graph(tmp_path):
    tensors = core_of(build_network(built_in_named("virchow2").blueprint)).state_dict()
    torch.save(tensors, tmp_path / "w.bin")
    del tensors
    entry = export_encoder("virchow2", checkpoint=tmp_path / "w.bin", repository=tmp_path)
    sizes = sorted(path.stat().st_size for path in entry.onnx_path.parent.iterdir())
    assert sizes[0] == entry.onnx_path.stat().st_size < 2**31 < sizes[-1]
    tiles = tissue_like_tiles(2, 224)
    with closing(open_local(entry, check_tiles=tiles)) as encoder:
        assert encoder.encode(tiles).shape == (2, 2560)


def test_a_name_that_the_file_does_not_fit_is_refused(tmp_path):
    torch.save(moco(resnet(18)), path := tmp_path / "weights.pth")
    with pytest.raises(ModelError, match="other colour statistics than ciga"):
        load_source(local_source(path, built_in_named("ciga")))
    with pytest.raises(ModelError, match="must keep their name"):
        load_source(local_source(path, built_in_named("phikon")))
