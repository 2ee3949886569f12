import json
import subprocess
import sys
import time

import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from pathembed.cli.main import main
from pathembed.errors import UsageError
from pathembed.export.checkpoint import load_checkpoint
from pathembed.store.collection import Collection
from pathembed.training.run_folder import RunFolder
from pathembed.training.train import train_encoder
from tests.support.slides import tissue_image, tissue_texture, write_svs
from tests.support.stains import write_patches

SMALL = {"backbone": "test_resnet", "init": "random", "input_px": 32, "epochs": 1, "batch_size": 8}
SMALL_FLAGS = ["--backbone", "test_resnet", "--input-size", "32", "--batch-size", "8"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_patches(tmp_path_factory.mktemp("patches"))


def run(*arguments, status=0):
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"])
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def test_from_slides_to_a_collection_at_the_trained_scale(tmp_path):
    for seed, name in enumerate("abc"):
        write_svs(tmp_path / "slides" / f"{name}.svs", tissue_image(600, 600, seed))
    (tmp_path / "slides" / "bad.svs").touch()
    options = [*SMALL_FLAGS, "--mpp", 1, "--epochs", 2, "--out", tmp_path / "run"]
    trained = run("train", tmp_path / "slides", *options, status=1)
    assert [each["path"] for each in trained["failed"]] == [str(tmp_path / "slides" / "bad.svs")]
    assert len(trained["validation_cases"]) == 1
    assert (tmp_path / "run" / "history.csv").read_text().count("\n") == 3
    models = ["--repository", tmp_path / "models"]
    assert run("export", "--checkpoint", trained["checkpoint"], *models)["name"] == "run"
    atlas = ["-c", tmp_path / "atlas", "--no-index"]
    run("embed", tmp_path / "slides" / "a.svs", "--encoder", "run", *models, *atlas)
    collection = Collection(tmp_path / "atlas")
    assert (collection.recipe.tiling.mpp, collection.recipe.tiling.tile_px) == (1, 57)
    assert collection.own_model()


@pytest.mark.parametrize("method", ["mocov3", "simclr", "tico", "supervised"])
def test_each_method_lowers_its_loss_and_keeps_the_best_epoch(table, tmp_path, method):
    chosen = {"method": method, "label": "grade" if method == "supervised" else None}
    chosen |= {"preset": "adapt", "epochs": 10, "batch_size": 12}
    result = train_encoder([table], tmp_path, **SMALL | chosen)
    rows = [line.split(",") for line in (tmp_path / "history.csv").read_text().split()[1:]]
    training, validation = ([float(row[at]) for row in rows] for at in (1, 2))
    if method != "tico":  # Its loss rises at first, as its covariance starts from zero.
        assert sum(training[-3:]) < sum(training[1:4])
    assert validation[result.best_epoch - 1] == min(validation) == result.validation_loss
    assert (result.train_tiles, result.validation_tiles) == (24, 8)
    assert torch.load(result.checkpoint)["training"]["epoch"] == result.best_epoch


def test_a_killed_run_resumes_to_the_same_weights(table, tmp_path):
    arguments = ["train", str(table), *SMALL_FLAGS, "--epochs", "6", "--validation", "0", "--out"]
    with subprocess.Popen([sys.executable, "-m", "pathembed", *arguments, tmp_path / "a"]) as child:
        while child.poll() is None and not (tmp_path / "a/.in-progress/state.pt").exists():
            time.sleep(0.01)
        child.kill()
    assert "Resuming after step" in CliRunner().invoke(main, [*arguments, tmp_path / "a"]).stderr
    run(*arguments, tmp_path / "b")
    resumed, unbroken = (load_checkpoint(tmp_path / name / "checkpoint.pt") for name in "ab")
    assert resumed.fingerprint() == unbroken.fingerprint()
    with pytest.raises(UsageError, match=r"holds another run: .*epochs was 6, not 1"):
        train_encoder([table], tmp_path / "a", **SMALL)


@pytest.mark.parametrize(("stored", "held_out"), [(["case1"], "case1"), (None, "case2")])
def test_a_resumed_run_keeps_its_validation_cases(table, tmp_path, monkeypatch, stored, held_out):
    """A state of format 1 lists none. With this table and seed, its release held out case2."""
    save_state = RunFolder.save_state

    def save_and_stop(folder, state):
        assert state.pop("validation_cases") != [held_out]
        save_state(folder, state | ({"validation_cases": stored} if stored else {}))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "save_state", save_and_stop)
        train_encoder(table, tmp_path, **SMALL)
    assert train_encoder(table, tmp_path, **SMALL).validation_cases == [held_out]


def test_a_usual_column_with_one_class_gives_way_to_the_next(table, tmp_path):
    rows = [f"case{number},tumour,{number % 2}" for number in range(4)]
    (tmp_path / "cases.csv").write_text("\n".join(["case_id,diagnosis,category", *rows]))
    result = train_encoder(
        table, tmp_path / "run", metadata=tmp_path / "cases.csv", validation=0.5, **SMALL
    )
    assert result.comparison.label == "category"


def test_init_starts_from_the_given_weights(table, tmp_path):
    first = train_encoder([table], tmp_path / "a", **SMALL)
    chosen = {"init": str(first.checkpoint), "learning_rate": 1e-12, "seed": 1}
    second = train_encoder([table], tmp_path / "b", **SMALL | chosen)
    weights = [load_checkpoint(each.checkpoint).network.conv1[0].weight for each in (first, second)]
    torch.testing.assert_close(*weights)


def test_two_processes_train_under_torchrun(table, tmp_path, torchrun):
    arguments = ["train", table, *SMALL_FLAGS, "--epochs", "1", "--out", tmp_path, "--json"]
    printed = subprocess.check_output([*torchrun, "-m", "pathembed", *arguments])
    assert load_checkpoint(tmp_path / "checkpoint.pt").input_px == 32
    assert json.loads(printed)["batch_size"] == 8


def test_stains_draws_sheets_and_names_a_fallback(table, tmp_path):
    Image.new("RGB", (64, 64), "white").save(tmp_path / "blank.png")
    inputs = [table, tmp_path / "blank.png"]
    survey = run("stains", *inputs, "--out", tmp_path / "out", "--slide", "case1")
    fallbacks = [stain["fallback"] for stain in survey["stains"].values()]
    assert fallbacks == ["too little clean tissue", None, None, None, None]
    assert all(Image.open(path).width > 500 for path in (survey["plot"], *survey["sheets"]))


def test_a_run_knows_its_inputs_by_content_and_may_lie_among_them(tmp_path):
    def write(seed):
        for number in range(8):
            Image.fromarray(tissue_texture(48, 48, seed + number)).save(tmp_path / f"{number}.bmp")

    write(0)
    arguments = str(tmp_path), tmp_path / "run"
    first = train_encoder(*arguments, **SMALL)
    assert train_encoder(*arguments, **SMALL) == first
    write(100)
    with pytest.raises(UsageError, match="holds another run: inputs"):
        train_encoder(*arguments, **SMALL)
