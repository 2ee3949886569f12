"""A hub model with a user's facts in place of its own, and a user's own torch module."""

from collections import namedtuple

import numpy as np
import pytest
import timm
import torch
import transformers

from pathembed.errors import ModelError, UsageError
from pathembed.export.encoder import ensure_exported, export_encoder
from pathembed.export.loading import load_source
from pathembed.export.repository.entry import list_entries
from pathembed.export.repository.parity import tissue_like_tiles
from pathembed.export.repository.sessions import open_session, run_session
from pathembed.export.sources import ExportJob, Overrides, resolve, resolve_recorded
from pathembed.export.torch_export import export_weights

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
MEAN, STD = (0.7, 0.5, 0.6), (0.2, 0.3, 0.1)
TILES = tissue_like_tiles(3, 48)
IMAGES = torch.from_numpy((TILES / 255 - MEAN) / STD).float().permute(0, 3, 1, 2)
PREPARED = {"mean": MEAN, "std": STD, "input_size": 48}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def save_vit(folder):
    model = transformers.ViTModel(transformers.ViTConfig(**SMALL, image_size=32)).eval()
    model.save_pretrained(folder)
    return model


def loaded(folder, **options):
    return load_source(resolve(str(folder)).with_overrides(Overrides.parse(**options)))[0]


def encode(entry):
    return run_session(open_session(entry.onnx_path), TILES)


@pytest.mark.slow
def test_an_overridden_model_is_exported_as_a_model_of_its_own(tmp_path, monkeypatch):
    model, repository = save_vit(folder := tmp_path / "vit"), tmp_path / "models"
    overrides = Overrides.parse(**PREPARED, pooling="class-and-mean")
    entry = export_weights(ExportJob(resolve(str(folder)).with_overrides(overrides), repository))
    tokens = model(IMAGES, interpolate_pos_encoding=True).last_hidden_state
    expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
    np.testing.assert_allclose(encode(entry), expected, atol=1e-4)
    described = entry.description
    assert described.name.startswith("vit-48px-class-and-mean-")
    assert load_source(resolve_recorded(described.source))[0].fingerprint() == described.fingerprint
    assert ensure_exported(described.source, repository) == entry
    monkeypatch.setattr("pathembed.export.encoder._run_job", lambda job: job.source.text)
    assert ensure_exported(str(folder), repository) == str(folder)


def test_a_stored_source_keeps_its_flags_and_its_meaning():
    stored = "resnet50 --mean 0.5,0.5,0.5 --input-size 256 --pooling class-token --output 'a b'"
    source = resolve_recorded(stored)
    facts = {"mean": (0.5,) * 3, "input_px": 256, "pooling": "class token", "output": "a b"}
    assert (source.built_in.name, source.overrides) == ("resnet50", Overrides(**facts))
    assert source.text == stored


def test_each_override_changes_the_fingerprint_and_the_name(tmp_path):
    save_vit(tmp_path)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    changes = [{}, {"mean": 0.4}, {"std": 0.4}, {"input_size": 48}, {"pooling": "average"}]
    assert len({loaded(tmp_path, **it).fingerprint() for it in changes}) == 5
    assert len({Overrides.parse(**it).vary_name("vit") for it in changes}) == 5
    with pytest.raises(UsageError, match="patches of 8 px"):
        loaded(tmp_path, input_size=50)
    with pytest.raises(UsageError, match="names a built-in"):
        export_encoder("resnet18", name="resnet18", mean=0.5, repository=tmp_path)


def test_a_timm_transformer_is_resized_and_pooled_as_timm_does_it(tmp_path):
    options = {"reg_tokens": 2, "depth": 1}
    saved = timm.create_model("test_vit", **options)
    timm.models.save_for_hf(saved, tmp_path, model_args=options, safe_serialization=True)
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, img_size=48).eval()
    network = loaded(tmp_path, input_size=48, pooling="average").network
    torch.testing.assert_close(network(IMAGES), model.forward_features(IMAGES)[:, 3:].mean(1))


def test_a_convolutional_model_takes_any_size_and_has_no_class_token(tmp_path):
    model = timm.create_model("test_resnet", num_classes=0).eval()
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True)
    torch.testing.assert_close(loaded(tmp_path, input_size=48).network(IMAGES), model(IMAGES))
    with pytest.raises(UsageError, match="without a class token"):
        loaded(tmp_path, pooling="class-token")


class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.dropout = torch.nn.Conv2d(3, 4, 8, 8), torch.nn.Dropout()
        self.activation = torch.relu

    def forward(self, images):
        features = self.activation(self.dropout(self.convolution(images)))
        return namedtuple("Result", "features brightest")(features, features.amax((2, 3)))


def test_a_module_is_exported_as_it_evaluates_and_left_as_it_was(tmp_path):
    module = Own()
    entry = export_encoder(module, repository=tmp_path, **PREPARED, pooling="average")
    assert module.dropout.training and entry.path == tmp_path / "own"
    expected = module.convolution(IMAGES).relu().mean((2, 3))
    np.testing.assert_allclose(encode(entry), expected, atol=1e-4)
    module.activation = torch.tanh
    other = export_encoder(module, repository=tmp_path, **PREPARED, pooling="average", name="tanh")
    assert other.description.fingerprint != entry.description.fingerprint


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (Own(), {"mean": None}, "`mean`, `std` and `input_size`"),
        (Own(), {"output": "tokens"}, r"features \[4, 6, 6\], brightest \[4\]"),
        (torch.nn.Conv2d(3, 4, 8), {}, "Give `pooling='average'`"),
        (torch.nn.Bilinear(1, 1, 1), {}, "wrap it in a module that takes only images"),
        (torch.nn.Flatten(0), {}, "no tensor with one row for each image"),
        (len, {}, "not a builtin_function"),
    ],
)
def test_a_module_that_cannot_be_an_encoder_is_refused(module, options, message, tmp_path):
    with pytest.raises((UsageError, ModelError), match=message):
        export_encoder(module, repository=tmp_path, **PREPARED | options)
    assert list_entries(tmp_path) == []


@pytest.mark.slow
def test_a_module_that_torch_cannot_write_is_refused(tmp_path):
    class Branching(torch.nn.Module):
        def forward(self, images):
            return (images / 255 if images.max() > 9 else images).mean((2, 3))

    frozen = torch.export.export(Own().eval(), (IMAGES,)).module()
    for module, message in ((Branching(), "data-dependent"), (frozen, "no evaluation mode")):
        with pytest.raises((UsageError, ModelError), match=message):
            export_encoder(module, repository=tmp_path, **PREPARED)
    assert list_entries(tmp_path) == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit:FutureWarning")
@pytest.mark.parametrize("form", ["half", "traced", "scripted"])
def test_a_module_in_another_form_is_exported(form, tmp_path):
    module = timm.create_model("test_resnet", num_classes=0).eval().half().float()
    expected = module(IMAGES)
    convert = {"half": torch.nn.Module.half, "scripted": torch.jit.script}
    module = convert.get(form, lambda it: torch.jit.trace(it, IMAGES))(module)
    entry = export_encoder(module, repository=tmp_path, **PREPARED)
    np.testing.assert_allclose(encode(entry), expected, atol=1e-4)
