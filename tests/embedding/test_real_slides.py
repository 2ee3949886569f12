"""Real slides through real weights, against torch on OpenSlide's own pixels."""

import json
from pathlib import Path

import cv2
import numpy as np
import openslide
import pytest
import safetensors.torch
import timm
import torch

from pathembed.embedding.embed import embed
from pathembed.export.catalogue import built_in_named
from pathembed.export.encoder import ensure_exported
from pathembed.export.repository.entry import default_repository
from pathembed.slides.focus import focus_as_read
from pathembed.slides.planning import plan_slide
from pathembed.slides.reading import read_tiles
from pathembed.slides.resampling import resize
from pathembed.slides.slide import open_slide
from pathembed.slides.tiling import Tiling
from pathembed.store.collection import Collection
from pathembed.support.arrays import unit_rows
from tests.support.models import tiny_entry
from tests.support.triton import running_triton

SLIDES = ("cmu-1-small-region.svs", "1065626.svs")
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def torch_encoder(name):
    if name.startswith("resnet"):
        return timm.create_model(f"{name}.a1_in1k", pretrained=True, num_classes=0).eval()
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    if name == "dinov2-small":
        return lambda batch: model(pixel_values=batch).last_hidden_state[:, 0]
    mix = safetensors.torch.load_file(built_in_named(name).mix_file)

    def as_the_manual_says(batch):
        states, parts = model(pixel_values=batch, output_hidden_states=True), []
        for block in (6, 8, 10, 11):
            tokens = model.layernorm(states.hidden_states[block])
            parts += [tokens[:, 0], tokens.mean(dim=1), tokens.std(dim=1, correction=0)]
        features = torch.cat([*parts, states.last_hidden_state[:, 0]], dim=1)
        return (features - mix["centre"]) @ (mix["codes"] * mix["steps"])

    return as_the_manual_says


def cosines_to_torch(folder, path, encode, side):
    collection, slide = Collection(folder), openslide.OpenSlide(path)
    tiles = collection.read(collection.slides()[0])
    images = []
    for corner, size in zip(tiles.coords.tolist(), tiles.size_px.tolist(), strict=True):
        region = np.asarray(slide.read_region(corner, 0, (size, size)).convert("RGB"))
        method = cv2.INTER_AREA if size >= side else cv2.INTER_LINEAR
        images.append(cv2.resize(region, (side, side), interpolation=method))
    batch = torch.from_numpy((np.stack(images) / 255 - MEAN) / STD).float().permute(0, 3, 1, 2)
    with torch.inference_mode():
        expected = encode(batch).numpy()
    return (unit_rows(tiles.features) * unit_rows(expected)).sum(axis=1)


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("resnet18", SLIDES[:1]),
        ("pathembed-small", SLIDES[:1]),
        pytest.param("pathembed-small", SLIDES[1:], marks=pytest.mark.slow),
        pytest.param("resnet18", SLIDES[1:], marks=pytest.mark.slow),
        pytest.param("resnet50", SLIDES, marks=pytest.mark.slow),
        pytest.param("dinov2-small", SLIDES, marks=pytest.mark.slow),
    ],
)
def test_vectors_match_torch_in_process_and_through_triton(shared_data, tmp_path, name, files):
    encode, side = torch_encoder(name), built_in_named(name).input_px
    with running_triton(ensure_exported(name, default_repository())) as server:
        for file in files:
            path = shared_data / "slides" / file
            own_mpp = float(openslide.OpenSlide(path).properties["openslide.mpp-x"])
            runs = {
                "defaults": {},
                "triton": {"triton": server.grpc_url},
                "own scale": {"mpp": own_mpp, "precision": "fp32"},
                "own scale, triton": {"mpp": own_mpp, "triton": server.grpc_url},
            }
            for run, options in runs.items():
                embed(path, tmp_path / file / run, encoder=name, index=False, **options)
                cosines = cosines_to_torch(tmp_path / file / run, path, encode, side)
                print(f"{name} {file} {run}: mean {cosines.mean():.5f}, min {cosines.min():.5f}")
                assert len(cosines) > 10
                assert cosines.min() >= 0.999 if "mpp" in options else cosines.mean() >= 0.99


def test_the_default_encoder_is_the_released_one_and_sees_the_same_tissue(shared_data, tmp_path):
    slide = shared_data / "slides" / SLIDES[0]
    embed(slide, tmp_path / "new", index=False)
    embed(slide, tmp_path / "old", encoder="resnet18", index=False)
    new, old = (Collection(tmp_path / name) for name in ("new", "old"))
    committed = Path(__file__).parents[2] / "model_repository/pathembed-small/description.json"
    assert new.recipe.fingerprint == json.loads(committed.read_text())["fingerprint"]
    assert (new.recipe.dim, new.recipe.tiling) == (384, old.recipe.tiling)
    assert built_in_named("pathembed-small").mix_file.stat().st_size < 2e6


def test_a_new_collection_takes_a_servers_only_model(shared_data, tmp_path):
    with running_triton(tiny_entry(tmp_path / "models", "ours")) as server:
        embed(shared_data / "slides" / SLIDES[0], tmp_path / "a", triton=server.grpc_url)
    assert Collection(tmp_path / "a").recipe.encoder == "ours"


def test_shrunk_tiles_get_the_focus_of_whole_ones(shared_data):
    with open_slide(shared_data / "slides" / SLIDES[0]) as slide:
        plan = plan_slide(slide, Tiling(min_tissue=0.9)).tiles
        read_tiles(slide, plan, sharp := np.empty((len(plan), 224, 224, 3), np.uint8))
        for sigma in (0.01, 1, 3):
            whole = np.stack([cv2.GaussianBlur(tile, (0, 0), sigma) for tile in sharp])
            shrunk = np.stack([resize(tile, 168, 168) for tile in whole])
            wanted, found = (focus_as_read(slide, plan, tiles) for tiles in (whole, shrunk))
            assert np.median(found) == pytest.approx(np.median(wanted), rel=0.08)
