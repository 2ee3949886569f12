"""`--preset refine` and `--adapter-rank`, which both leave the start's own weights frozen."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from pathembed.cli.main import main
from pathembed.errors import ModelError, TableError, UsageError
from pathembed.export.backbone import Backbone
from pathembed.export.catalogue import AVERAGE, CLASS_TOKEN, Blueprint
from pathembed.export.checkpoint import (
    load_checkpoint,
    with_packed_mix,
    write_checkpoint,
    write_packed_mix,
)
from pathembed.export.networks import MIXED, Layers, build_network, inner_layers
from pathembed.export.sources import ExportJob, Overrides, local_source
from pathembed.export.torch_export import export_weights
from pathembed.training.backbone import add_adapters, merge_adapters
from pathembed.training.comparison import Comparison, RetrievalTask, score_retrieval
from pathembed.training.dataset import TileLabels
from pathembed.training.recipes import recipe_for
from pathembed.training.refining import Mix, blend, fit_mix, score_held_out
from pathembed.training.settings import Settings
from pathembed.training.train import train_encoder
from tests.support.stains import write_patches

VIT = Blueprint("test_vit", CLASS_TOKEN, {"img_size": 32, "depth": 2})
RESNET = Blueprint("test_resnet", AVERAGE)
_SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 6, "image_size": 32}
DINO = Blueprint("dinov2", CLASS_TOKEN, {"model_type": "dinov2", **_SIZES}, "transformers")


def backbone_of(blueprint):
    torch.manual_seed(0)
    return Backbone(network=build_network(blueprint).eval(), blueprint=blueprint, input_px=32)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_patches(tmp_path_factory.mktemp("patches"), each=16, size_px=32)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    path = tmp_path_factory.mktemp("start") / "start.pt"
    write_checkpoint(path, backbone_of(VIT), {})
    return str(path)


@pytest.fixture(scope="module")
def refined(table, start, tmp_path_factory):
    out = tmp_path_factory.mktemp("refined")
    with pytest.MonkeyPatch.context() as patch:
        # These grades are noise, so chance would decide whether the mix is kept.
        patch.setattr(Comparison, "is_behind", False)
        return train_encoder(table, out, preset="refine", init=start, label="grade")


def test_the_mix_damps_what_views_change_and_keeps_the_starts_spread():
    random = np.random.default_rng(0)
    clean = random.normal(size=(4000, 6)).astype(np.float32) * np.float32([1, 1, 1, 7, 7, 7])
    changed = (clean + random.normal(size=clean.shape) * [0, 5, 5, 35, 0, 0]).astype(np.float32)
    for views in ((changed, clean), (clean, changed)):
        mix = fit_mix(clean, *views, [3, 3], seed=0)
        shares = np.square(mix.matrix * clean.std(axis=0)[:, None]).sum(axis=1) / (3 * 7**2)
        assert shares[[1, 2, 3]].sum() < 0.05 and shares.sum() == pytest.approx(1, abs=0.05)


def test_repeated_tiles_do_not_let_noise_rule_the_mix():
    random = np.random.default_rng(0)
    classes = np.arange(260) % 2
    tiles = (random.normal(size=(260, 120)) + 2 * classes[:, None]).astype(np.float32)
    clean, unseen = np.repeat(tiles[:20], 3, axis=0), tiles[60:]
    views = clean + 0.3 * random.normal(size=(2, *clean.shape)).astype(np.float32)
    vectors = fit_mix(clean, *views, [60, 60], seed=0)(unseen)
    task = RetrievalTask(TileLabels(np.arange(200).astype(str), classes[60:], "c"), np.arange(200))
    assert score_retrieval(task, vectors, vectors).counts["mean_acc"].mean() > 9.5


def test_the_values_of_a_mix_vary_alike():
    random = np.random.default_rng(0)
    clean = (random.normal(size=(2000, 128)) * np.geomspace(30, 0.1, 128)).astype(np.float32)
    views = clean + random.normal(size=(2, *clean.shape)).astype(np.float32)
    spreads = fit_mix(clean, *views, [64, 64], seed=0)(clean).std(axis=0)
    assert spreads.max() < 2 * spreads.min()


def test_a_blend_follows_the_number_of_tiles_and_ignores_rotation():
    random = np.random.default_rng(0)
    start = Mix(np.zeros(8, np.float32), random.normal(size=(8, 3)).astype(np.float32))
    other = replace(start, matrix=random.normal(size=(8, 3)).astype(np.float32))
    tiles = random.normal(size=(100_000, 8)).astype(np.float32)
    turned = replace(start, matrix=5 * start.matrix[:, ::-1])
    np.testing.assert_allclose(blend(start, turned, tiles[:1000]).matrix, start.matrix, atol=1e-4)

    def likeness(first, second):
        return np.corrcoef(*((mix.matrix @ mix.matrix.T).ravel() for mix in (first, second)))[0, 1]

    assert likeness(blend(start, other, tiles[:20]), start) > 0.999
    assert likeness(blend(start, other, tiles), other) > 0.999


def test_a_query_is_judged_by_a_mix_that_never_saw_its_case():
    cases, classes = np.arange(80) // 40, np.arange(80) % 2
    noise = np.random.default_rng(0).normal(size=(80, 2))
    features = np.column_stack([noise, 100 * classes - 50]).astype(np.float32)

    def fit(chosen):
        """It keeps the class only if it has seen the first case."""
        return Mix(np.zeros(3, np.float32), np.diag(np.float32([1, 1, chosen[0]])))

    task = RetrievalTask(TileLabels(cases.astype(str), classes, "label"), np.arange(80))
    counts = score_held_out(task, features, features, fit, cases, cases).counts["mean_acc"]
    assert counts[:40].mean() < 7 and counts[40:].mean() == 10


@pytest.mark.parametrize(
    ("blueprint", "names", "widths"),
    [
        (DINO, [f"encoder.layer.{at}" for at in (2, 3, 4)], [16] * 10),
        (VIT, ["blocks.0"], [64] * 4),
        (RESNET, ["layer1", "layer2", "layer3"], [32, 32, 48, 48, 192, 192, 96]),
    ],
)
def test_inner_layers_are_found_in_each_kind_of_network(blueprint, names, widths):
    network, images = backbone_of(blueprint).network, torch.randn(2, 3, 32, 32)
    assert inner_layers(network) == names
    parts = Layers(network, names).parts(images)
    assert [part.shape[1] for part in parts] == widths
    torch.testing.assert_close(parts[-1], network(images))


def test_refining_keeps_the_weights_and_judges_by_every_case(refined, start):
    before, after = load_checkpoint(Path(start)), load_checkpoint(refined.checkpoint)
    assert (
        replace(after, network=after.network.layers.network).fingerprint() == before.fingerprint()
    )
    assert after.fingerprint() != before.fingerprint()
    comparison = refined.comparison
    assert (comparison.label, comparison.cases, comparison.queries) == ("grade", 4, 64)
    assert comparison.measures["stability"].interval[0] > 0


def test_labels_judge_the_mix_but_do_not_shape_it(refined, table, start, tmp_path):
    arguments = ["train", table, "--preset", "refine", "--init", start, "--out", tmp_path]
    printed = CliRunner().invoke(main, [*map(str, arguments)]).stdout
    assert "better than its start under re-staining" in printed and "Mean-Acc" not in printed
    fingerprints = {
        load_checkpoint(folder / "checkpoint.pt").fingerprint()
        for folder in (tmp_path, refined.checkpoint.parent)
    }
    assert len(fingerprints) == 1
    repeated = json.loads(CliRunner().invoke(main, [*map(str, arguments), "--json"]).stdout)
    assert repeated["comparison"]["verdict"] == "better"


def test_the_graph_holds_the_mix(refined, table, tmp_path):
    backbone = load_checkpoint(refined.checkpoint)
    source = local_source(refined.checkpoint)
    model = export_weights(ExportJob(source, tmp_path, "ours")).description
    assert (model.dim, model.pooling) == (64, MIXED) and model.min_cosine > 0.9999
    with pytest.raises(UsageError, match="Leave out `input_size` and `pooling`"):
        export_weights(ExportJob(source.with_overrides(Overrides(pooling="average")), tmp_path))
    # The centre was taken through the run's own reading and scaling of these tiles.
    tiles = np.stack([Image.open(path) for path in table.parent.glob("*.png")])
    images = torch.tensor((tiles / 255 - backbone.mean) / backbone.std).float().permute(0, 3, 1, 2)
    vectors = backbone.network(images)
    assert vectors.mean(dim=0).norm() < 0.3 * vectors.std(dim=0).norm()


def test_a_refined_start_is_what_the_next_run_must_beat(refined, table, tmp_path):
    options = {"init": str(refined.checkpoint), "label": "grade"}
    again = train_encoder(table, tmp_path / "a", preset="refine", **options).comparison
    assert again.start_rank == pytest.approx(refined.comparison.trained_rank, rel=0.2)
    assert again.verdict != "better"
    tuned = train_encoder(
        table, tmp_path / "b", preset="adapt", method="simclr", epochs=1, validation=0.5, **options
    )
    assert tuned.comparison.start_rank == pytest.approx(again.start_rank, rel=0.01)


def test_a_mix_of_format_2_gives_the_vectors_that_it_gave(start, tmp_path):
    content, images = torch.load(start), torch.randn(2, 3, 32, 32)
    centre, matrix = torch.randn(192), torch.randn(192, 64)
    content["pathembed_checkpoint"] = 2
    content["layer_mix"] = {"layers": ["blocks.0"], "centre": centre, "matrix": matrix}
    torch.save(content, tmp_path / "old.pt")
    vit = load_checkpoint(Path(start)).network
    tokens = vit.blocks[0](vit._pos_embed(vit.patch_embed(images)))
    tokens = torch.nn.functional.layer_norm(tokens, (64,))
    features = torch.cat([tokens[:, 0], tokens.std(dim=1, correction=0), vit(images)], dim=1)
    write_checkpoint(tmp_path / "saved again.pt", load_checkpoint(tmp_path / "old.pt"), {})
    for name in ("old.pt", "saved again.pt"):
        vectors = load_checkpoint(tmp_path / name).network(images)
        torch.testing.assert_close(vectors, (features - centre) @ matrix, atol=1e-3, rtol=1e-4)


def test_a_packed_mix_gives_nearly_the_same_vectors(refined, start, tmp_path):
    mix, images = load_checkpoint(refined.checkpoint).network, torch.randn(4, 3, 32, 32)
    write_packed_mix(tmp_path / "mix", mix)
    packed = with_packed_mix(load_checkpoint(Path(start)).network, tmp_path / "mix")
    assert torch.cosine_similarity(packed(images), mix(images)).min() > 0.999


@pytest.mark.parametrize(
    ("options", "processes", "method"),
    [
        ({}, 1, "layer-mix"),
        ({"init": "phikon", "label": "grade", "fit_tiles": 99}, 1, "layer-mix"),
        ({"preset": "refine"}, 2, "layer-mix"),
        ({}, 2, "pathmoco"),
        ({"preset": "published"}, 1, "pathmoco"),
        ({"epochs": 5}, 1, "pathmoco"),
        ({"init": "random"}, 1, "pathmoco"),
        ({"backbone": "resnet18"}, 1, "pathmoco"),
        ({"method": "tico"}, 1, "tico"),
    ],
)
def test_a_run_refines_unless_it_is_asked_to_train_weights(options, processes, method):
    assert recipe_for(Settings(**options), processes).method == method


def test_a_mix_that_is_behind_its_start_is_not_kept(table, start, tmp_path, monkeypatch):
    def one_direction(clean, *_):
        matrix = np.zeros((clean.shape[1], 64), np.float32)
        matrix[0] = 1
        return Mix(clean.mean(axis=0), matrix)

    monkeypatch.setattr("pathembed.training.refining.fit_mix", one_direction)
    arguments = ["train", table, "--init", start, "--label", "grade", "--out", tmp_path]
    printed = CliRunner().invoke(main, [*map(str, arguments)]).stdout
    assert "holds the start, unchanged" in printed and "pathembed export" not in printed
    kept = load_checkpoint(tmp_path / "checkpoint.pt")
    assert kept.fingerprint() == load_checkpoint(Path(start)).fingerprint()


def test_one_case_is_refined_only_on_request(table, start, tmp_path):
    one_case = pd.read_csv(table).assign(case_id="only")
    one_case.to_csv(path := table.with_name("one.csv"), index=False)
    assert train_encoder(path, tmp_path / "a", init=start).kept_start
    assert not train_encoder(path, tmp_path / "b", init=start, preset="refine").kept_start


def test_no_options_refine_the_default_encoder_and_keep_its_field_of_view(table, tmp_path):
    result = train_encoder(table, tmp_path, fit_tiles=16)
    backbone = load_checkpoint(result.checkpoint)
    assert (backbone.input_px, backbone.tile_px, backbone.mpp) == (168, 224, None)
    assert backbone.network.matrix.shape == (13 * 384, 384) and result.comparison.cases == 4


def test_a_damaged_mix_is_refused(refined, tmp_path):
    content = torch.load(refined.checkpoint)
    content["layer_mix"]["layers"][0] = "blocks.9"
    torch.save(content, tmp_path / "bad.pt")
    with pytest.raises(ModelError, match=r"damaged checkpoint .*no layer blocks\.9"):
        load_checkpoint(tmp_path / "bad.pt")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"learning_rate": 0.1, "epochs": 3}, UsageError, "Leave out `epochs`, `learning_rate`"),
        ({"init": "random"}, UsageError, "needs pretrained weights"),
        ({"preset": "adapt", "fit_tiles": 99}, UsageError, "`fit_tiles` is for `preset='refine'`"),
        ({"validation": 0.7}, UsageError, "`validation` must be 0 to 0.5"),
        ({"label": "grad"}, TableError, "The columns are: case_id, grade"),
    ],
)
def test_bad_options_are_named(table, start, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        train_encoder(table, tmp_path, **{"preset": "refine", "init": start, **options})


@pytest.mark.parametrize("blueprint", [VIT, DINO])
def test_adapters_alone_learn_and_merge_into_the_same_vectors(blueprint):
    backbone, images = backbone_of(blueprint), torch.randn(4, 3, 32, 32)
    names, before = list(backbone.network.state_dict()), backbone.network(images)
    add_adapters(backbone, 2)
    torch.testing.assert_close(backbone.network(images), before)
    backbone.network.train()(images)[:, 0].sum().backward()
    weights = backbone.network.named_parameters()
    learning = [name for name, weight in weights if weight.grad is not None]
    assert {name.rpartition(".")[2] for name in learning} == {"up", "down"}
    torch.optim.SGD(backbone.network.parameters(), 0.1).step()
    after, plain = backbone.network.eval()(images), merge_adapters(backbone.network)
    assert list(plain.state_dict()) == names and not torch.allclose(after, before, atol=1e-3)
    torch.testing.assert_close(plain(images), after, atol=1e-4, rtol=1e-4)


def test_a_run_with_adapters_changes_linear_layers_by_that_rank(table, start, tmp_path):
    options = {"preset": "adapt", "method": "simclr", "init": start, "epochs": 1, "adapter_rank": 2}
    result = train_encoder(table, tmp_path, **options)
    before, after = (
        load_checkpoint(path).network.state_dict() for path in (Path(start), result.checkpoint)
    )
    changes = [after[key] - before[key] for key in before if not after[key].equal(before[key])]
    assert [torch.linalg.matrix_rank(change, rtol=1e-3) for change in changes] == [2] * 8
    with pytest.raises(UsageError, match="test_resnet has none"):
        add_adapters(backbone_of(RESNET), 2)


def test_a_run_that_learns_nothing_says_so(table, start, tmp_path):
    arguments = ["train", table, "--init", start, "--method", "simclr", "--label", "grade"]
    arguments += ["--epochs", 1, "--lr", 1e-20, "--validation", 0.5, "--out", tmp_path]
    printed = CliRunner().invoke(main, [*map(str, arguments)]).stdout
    assert "+0.00 (+0.00 to +0.00)" in printed and "Next:" not in printed
    assert "no better than its start at finding the same grade. Keep using the start." in printed
