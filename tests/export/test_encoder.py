"""Real exports, compared with vectors that timm and transformers compute on their own."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import timm
import torch
import transformers
from click.testing import CliRunner
from PIL import Image
from torchvision.transforms import functional

from pathembed.cli.main import main
from pathembed.errors import ModelError, ParityError, RecipeError
from pathembed.export.backbone import Backbone
from pathembed.export.catalogue import Blueprint
from pathembed.export.encoder import ensure_exported, quantize
from pathembed.export.graphs.variants import write_variant
from pathembed.export.loading import load_folder
from pathembed.export.repository.entry import list_entries, open_entry
from pathembed.export.repository.parity import row_cosines, tissue_like_tiles
from pathembed.export.repository.sessions import open_session, run_session
from pathembed.export.sources import ExportJob, resolve
from pathembed.export.torch_export import (
    export_weights,
    publish_backbone,
)
from pathembed.serving.local import open_local
from tests.support.fake_cuda import placement_on_cuda
from tests.support.models import tiny_entry

COMMITTED = Path(__file__).parents[2] / "model_repository"
SMALL_VIT = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "image_size": 32,
    "patch_size": 8,
}


def encode(entry, tiles):
    with closing(open_local(entry, device="cpu", precision="fp32")) as encoder:
        return encoder.encode(tiles)


def save_vit(folder, seed=0):
    torch.manual_seed(seed)
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**SMALL_VIT)).eval()
    model.save_pretrained(folder)
    processor = transformers.ViTImageProcessor(
        size={"height": 32, "width": 32}, image_mean=[0.7, 0.5, 0.6], image_std=[0.2, 0.3, 0.1]
    )
    processor.save_pretrained(folder)
    return model, processor


@pytest.fixture(scope="module")
def resnet18(tmp_path_factory):
    """Exported on first use by two callers at once, beside another model of the same name."""
    repository = tmp_path_factory.mktemp("models")
    other = tiny_entry(repository, "resnet18")
    wanted = json.loads((COMMITTED / "resnet18" / "description.json").read_text())
    recipe = {key: wanted[key] for key in ("revision", "fingerprint")}
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(ensure_exported, "resnet18", repository, **recipe) for _ in range(2)]
    first, second = (call.result() for call in calls)
    assert first == second
    assert list_entries(repository) == [other, first]
    return first


def test_a_built_in_matches_timm_and_its_committed_description(resnet18):
    tiles = tissue_like_tiles(5, 224)
    network = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=0)
    images = torch.stack([functional.to_tensor(tile) for tile in tiles])
    config = network.pretrained_cfg
    with torch.no_grad():
        expected = network.eval()(functional.normalize(images, config["mean"], config["std"]))
    np.testing.assert_allclose(encode(resnet18, tiles), expected, atol=1e-3)
    committed = json.loads((COMMITTED / "resnet18" / "description.json").read_text())
    assert {**json.loads(resnet18.description.to_json()), "name": "resnet18"} == committed


def test_the_graph_loads_in_tritons_containers_and_holds_no_local_path(resnet18):
    model = onnx.load(resnet18.onnx_path)
    assert (model.ir_version, [opset.version for opset in model.opset_import]) == (10, [18])
    assert [node.op_type for node in model.graph.node if "tiles" in node.input] == ["Cast"]
    assert not {"Shape", "Gather"} & {node.op_type for node in model.graph.node}
    assert b"site-packages" not in resnet18.onnx_path.read_bytes()


def test_cuda_runs_a_convolutional_network_channels_last_throughout(resnet18, tmp_path):
    nodes, options = placement_on_cuda(resnet18, ["fp16"], tmp_path)["fp16"]
    assert (options["prefer_nhwc"], options["use_tf32"]) == ("1", "1")
    assert not [name for name in nodes if name.startswith("Memcpy")]
    assert nodes.count("Transpose") <= 1


def test_int8_from_the_command_line_reports_its_true_drift(resnet18, tmp_path):
    tiles = tissue_like_tiles(24, 224)
    for number, tile in enumerate(tiles[:16]):
        Image.fromarray(tile).save(tmp_path / f"{number}.png")
    repository = tmp_path / "models"
    arguments = ["export", str(resnet18.path), "--precision=int8", f"--calibrate={tmp_path}"]
    result = CliRunner().invoke(main, [*arguments, f"--repository={repository}", "--json"])
    assert result.exit_code == 0, result.output
    printed = json.loads(result.stdout)
    int8 = open_entry(Path(printed["path"]))
    cosines = row_cosines(encode(int8, tiles[16:]), encode(resnet18, tiles[16:]))
    assert 0.97 < cosines.mean() < 0.99999
    assert printed["mean_cosine"] == pytest.approx(cosines.mean(), abs=0.01)
    assert printed["quantized_from"] == resnet18.description.fingerprint != printed["fingerprint"]
    assert not printed["refetchable"]
    assert "int8 drift" in result.stderr
    with closing(open_local(int8)) as encoder:
        assert (encoder.runtime, encoder.precision) == ("onnxruntime", "int8")


def test_a_transformers_folder_matches_its_own_processor_in_each_precision(tmp_path):
    folder, repository = tmp_path / "my vit", tmp_path / "models"
    model, processor = save_vit(folder)
    entry = export_weights(ExportJob(resolve(str(folder)), repository))
    tiles = tissue_like_tiles(12, 32)
    with torch.no_grad():
        expected = model.vit(**processor(list(tiles), return_tensors="pt")).last_hidden_state[:, 0]
    np.testing.assert_allclose(encode(entry, tiles), expected, atol=1e-4)
    described = entry.description
    assert (described.name, described.pooling) == ("my-vit", "class token")
    assert not described.refetchable
    assert described.fingerprint == load_folder(folder).fingerprint()
    assert ensure_exported(str(folder), repository) == entry

    lowered = write_variant(entry, tmp_path / "fp16.onnx", precision="fp16", fused=True)
    fp16 = run_session(open_session(lowered), tiles)
    assert row_cosines(fp16, expected.numpy()).min() > 0.999
    int8 = quantize(entry, tiles, repository)
    assert row_cosines(encode(int8, tiles), expected.numpy()).min() > 0.99
    written = int8.onnx_path.stat().st_mtime_ns
    assert quantize(entry, tiles, repository).onnx_path.stat().st_mtime_ns == written

    save_vit(folder, seed=1)
    assert resolve(str(folder)).revision != described.revision
    with pytest.raises(ModelError, match="now another model"):
        export_weights(
            ExportJob(resolve(str(folder)), repository, fingerprint=described.fingerprint)
        )


def test_an_image_and_text_model_gives_its_image_half(tmp_path):
    text = {
        key: value for key, value in SMALL_VIT.items() if key not in ("image_size", "patch_size")
    }
    model = transformers.CLIPModel(
        transformers.CLIPConfig(text_config=text, vision_config=SMALL_VIT)
    )
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    model.save_pretrained(tmp_path / "clip")
    processor.save_pretrained(tmp_path / "clip")
    entry = export_weights(ExportJob(resolve(str(tmp_path / "clip")), tmp_path / "models"))
    tiles = tissue_like_tiles(3, 32)
    with torch.no_grad():
        expected = model.vision_model(**processor(list(tiles), return_tensors="pt")).pooler_output
    np.testing.assert_allclose(encode(entry, tiles), expected, atol=1e-4)


def test_a_timm_folder_keeps_its_size_and_statistics(tmp_path):
    statistics = {"mean": (0.1, 0.2, 0.3), "std": (0.4, 0.5, 0.6)}
    network = timm.create_model("test_vit", pretrained_cfg_overlay=statistics).eval()
    timm.models.save_for_hf(network, tmp_path, safe_serialization=True)
    backbone = load_folder(tmp_path)
    assert (backbone.input_px, backbone.mean, backbone.std) == (160, *statistics.values())
    images = torch.rand(2, 3, 160, 160)
    expected = network.forward_head(network.forward_features(images), pre_logits=True)
    torch.testing.assert_close(backbone.network(images), expected)


def test_a_changed_folder_is_not_mistaken_for_the_entry_named_after_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_entry(tmp_path / "models", "vit")
    save_vit(tmp_path / "vit")
    (tmp_path / "vit" / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ModelError, match="does not load"):
        ensure_exported("vit", tmp_path / "models")


def test_folders_that_would_give_wrong_vectors_are_refused(tmp_path):
    with pytest.raises(ModelError, match=r"no config\.json"):
        load_folder(tmp_path)
    save_vit(tmp_path / "partial")
    shutil.copytree(tmp_path / "partial", tmp_path / "cut")
    weights = safetensors.torch.load_file(tmp_path / "cut" / "model.safetensors")
    del weights["vit.layernorm.weight"]
    safetensors.torch.save_file(weights, tmp_path / "partial" / "model.safetensors")
    with pytest.raises(ModelError, match="lack 1 tensors, such as layernorm"):
        load_folder(tmp_path / "partial")
    (tmp_path / "cut" / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ModelError, match="does not load"):
        load_folder(tmp_path / "cut")
    text = transformers.BertConfig(hidden_size=8, num_attention_heads=1, num_hidden_layers=1)
    transformers.BertModel(text).save_pretrained(tmp_path / "text")
    with pytest.raises(ModelError, match="not a vision model"):
        load_folder(tmp_path / "text")


def test_a_graph_that_differs_from_torch_is_not_published(tmp_path):
    class Unfaithful(torch.nn.Module):
        def forward(self, images):
            return images.mean((2, 3)) * (1.01 if torch.onnx.is_in_onnx_export() else 1)

    old = tiny_entry(tmp_path)
    backbone = Backbone(network=Unfaithful(), blueprint=Blueprint("x", ""), input_px=8)
    with pytest.raises(ParityError, match=r"differs from torch by 1\.00%"):
        publish_backbone(backbone, resolve(str(tmp_path)), tmp_path, "tiny", None)
    assert list_entries(tmp_path) == [old]


def test_first_use_finds_entries_by_name_path_and_fingerprint(tmp_path):
    first, second = tiny_entry(tmp_path, "first"), tiny_entry(tmp_path, "second", seed=1)
    assert ensure_exported("first", tmp_path) == first
    assert ensure_exported(str(first.path), tmp_path / "elsewhere") == first
    assert ensure_exported("first", tmp_path, fingerprint=second.description.fingerprint) == second
    with pytest.raises(RecipeError, match="cannot be exported again"):
        ensure_exported("first", tmp_path, fingerprint="0" * 64)
    with pytest.raises(ModelError, match="Unknown encoder 'third'"):
        ensure_exported("third", tmp_path)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["resnet-18"], 1, "Unknown encoder"),
        (["resnet18", "--name=../up"], 2, "cannot name a model"),
        (["resnet18", "--precision=int8"], 2, "--precision int8 and --calibrate go together"),
        (["resnet18", "--input-size=0"], 2, "--input-size must be"),
    ],
)
def test_wrong_arguments_are_explained(tmp_path, arguments, status, message):
    result = CliRunner().invoke(main, ["export", *arguments, f"--repository={tmp_path}"])
    assert result.exit_code == status
    assert message in result.stderr


def test_encoders_lists_built_ins_and_entries(tmp_path):
    tiny_entry(tmp_path)
    result = CliRunner().invoke(main, ["encoders", f"--repository={tmp_path}", "--json"])
    rows = {row["name"]: (row["dim"], row["exported"]) for row in json.loads(result.stdout)}
    assert (rows["resnet50"], rows["tiny"]) == ((2048, False), (32, True))


def test_a_timm_folder_that_lacks_a_tensor_is_refused(tmp_path):
    timm.models._hub.save_for_hf(timm.create_model("resnet10t"), tmp_path, safe_serialization=True)
    assert load_folder(tmp_path).architecture == "resnet10t"
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del weights["bn1.weight"]
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=r"bn1\.weight"):
        load_folder(tmp_path)


def test_a_runs_folder_is_not_mistaken_for_the_entry_named_after_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_entry(tmp_path / "models", "ours")
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours" / "checkpoint.pt").write_bytes(b"cut short")
    with pytest.raises(ModelError, match=r"checkpoint\.pt"):
        ensure_exported("./ours", tmp_path / "models")
