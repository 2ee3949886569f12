import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tritonclient.grpc as triton
from click.testing import CliRunner
from PIL import Image
from sklearn.metrics import roc_auc_score

from pathembed.cli.main import main
from pathembed.errors import ModelError, RecipeError, UsageError
from pathembed.mil.scorer import Scorer
from pathembed.mil.scoring import score_slides
from pathembed.mil.training import train_mil
from pathembed.serving.engines import has_bf16
from pathembed.store.records import SlideInfo
from pathembed.store.writer import writing
from pathembed.support.files import sampled_digest
from tests.support.cohorts import NEEDLES, needle_cohort
from tests.support.collections import make_collection, random_bags, recipe_for, tiles_of
from tests.support.slides import tissue_image, write_svs


def test_an_external_cohort_is_scored_without_torch_and_the_same_each_time(trained, tmp_path):
    other = needle_cohort(tmp_path / "c", cases=10, seed=1, prefix="x")
    code = "import sys; sys.modules['torch'] = None; from pathembed.cli.main import main; main()"
    arguments = ["mil", "score", str(trained.model), "-c", other.folder, "--label", "grade"]
    arguments += ["--metrics", tmp_path / "m.json", "--csv", tmp_path / "s.csv", "--json"]
    scores = json.loads(subprocess.check_output([sys.executable, "-c", code, *arguments]))
    assert scores == json.loads(CliRunner().invoke(main, arguments).stdout)
    assert not any(score["case_trained_on"] for score in scores)
    truth = [score["label"] == "tumour" for score in scores]
    auc = roc_auc_score(truth, [score["probabilities"]["tumour"] for score in scores])
    assert json.loads((tmp_path / "m.json").read_text())["auc"] == pytest.approx(auc)
    assert auc > 0.95
    assert (tmp_path / "s.csv").read_text().count("\n") == 21


def test_slides_that_the_model_has_seen_are_marked_under_any_name(trained, cohort, tmp_path):
    seen = cohort.read(cohort.slides()[0]).features
    bags = {"new": seen + 1, "renamed": seen, "sibling": seen + 2}
    folder = make_collection(tmp_path, bags, {"sibling": {"case_id": "c03"}}).folder
    marks = [(it.trained_on, it.case_trained_on) for it in score_slides(folder, trained.model)]
    assert marks == [(False, False), (True, True), (False, True)]


def test_a_case_pools_its_slides(trained, cohort):
    (case,) = score_slides(cohort.folder, trained.model, slide_ids=["s02", "s03"], by="case")
    pooled = np.concatenate([cohort.read(it).features for it in cohort.slides(["s02", "s03"])])
    assert case.probabilities == Scorer(trained.model).score(pooled).probabilities
    assert (case.case_id, case.prediction) == ("c01", "tumour")


def test_another_recipe_and_a_newer_or_damaged_model_are_refused(trained, tmp_path):
    with writing(tmp_path / "c", "test", recipe_for(16, "0" * 64)):
        pass
    with pytest.raises(RecipeError, match="trained on another recipe"):
        score_slides(tmp_path / "c", trained.model)
    model = shutil.copytree(trained.shareable, tmp_path / "model")
    (model / "1" / "model.onnx").write_bytes(b"cut")
    with pytest.raises(ModelError, match="damaged"):
        Scorer(model)
    (model / "scorer.json").write_text('{"format_version": 99}')
    with pytest.raises(ModelError, match="Upgrade pathembed"):
        Scorer(model)


def test_heatmaps_point_at_the_needles(trained, cohort, tmp_path):
    features = cohort.read(cohort.slides(["s02"])[0]).features
    path = write_svs(tmp_path / "a.svs", tissue_image(2240, 1344))
    facts = {"mpp": 0.5, "width_px": 2240, "height_px": 1344, "origin_x_px": 100, "path": str(path)}
    facts["digest"] = sampled_digest([path])
    info = SlideInfo(slide_id="../a", case_id="a", kind="slide", tiles=len(features), **facts)
    with writing(tmp_path / "c", "test", cohort.recipe) as writer:
        writer.add([info], tiles_of(features), runtime="test", precision="fp32")
    score_slides(tmp_path / "c", trained.model, heatmaps=tmp_path / "out")
    files = {path.suffix: path for path in (tmp_path / "out").iterdir()}
    assert files.keys() == {".csv", ".geojson", ".png", ".jpg"}
    tiles = json.loads(files[".geojson"].read_text())["features"]
    tiles.sort(key=lambda tile: -tile["properties"]["measurements"]["P(tumour)"])
    corners = sorted(tile["geometry"]["coordinates"][0][0] for tile in tiles[:NEEDLES])
    assert corners == [[-100, 0], [124, 0], [348, 0]]
    overlay = np.asarray(Image.open(files[".png"]), int)
    redness = (overlay[..., 0] - overlay[..., 2])[:960]
    assert redness[80, 80] > 60 and redness[200:].max() < redness[80, 80]

    write_svs(path, tissue_image(2240, 1344, seed=5))
    score_slides(tmp_path / "c", trained.model, heatmaps=tmp_path / "out")
    assert not files[".jpg"].exists()
    files[".csv"].unlink()
    with pytest.raises(UsageError, match="is not a heatmap"):
        score_slides(tmp_path / "c", trained.model, heatmaps=tmp_path / "out")


def test_triton_serves_the_same_answers(trained, cohort, survival, study):
    ports = [f"--{name}-port=0" for name in ("grpc", "http", "metrics")]
    command = [sys.executable, "-m", "pathembed", "serve", trained.model, survival.model, *ports]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stdout if "gRPC" in line).split()[-1]

            def served(bag, model=trained.model):
                request = triton.InferInput("features", bag.shape, "FP32").set_data_from_numpy(bag)
                return triton.InferenceServerClient(url).infer(model.name, [request])

            with pytest.raises(triton.InferenceServerException, match="NaN"):
                served(np.full((2, 16), np.nan, np.float32))
            for slide in cohort.slides()[:4]:
                bag = cohort.read(slide).features
                expected, answer = Scorer(trained.model).score(bag), served(bag)
                assert answer.as_numpy("probabilities").tolist() == [
                    *expected.probabilities.values()
                ]
                assert (answer.as_numpy("tile_probabilities") == expected.tile_probabilities).all()
            bag = study.read(study.slides()[0]).features
            risk = served(bag, survival.model).as_numpy("risk").tolist()
            assert risk == [Scorer(survival.model).score(bag).output]
        finally:
            server.terminate()


@pytest.mark.skipif(not has_bf16(), reason="needs a processor with bf16")
def test_large_bags_go_in_bf16_only_where_that_agrees(tmp_path, monkeypatch):
    monkeypatch.setattr("pathembed.mil.scorer._LARGE_BAG_VALUES", 1)
    for offset, rounded in ((0, True), (1000, False)):
        bags = {
            k: v + offset for k, v in random_bags({f"s{at}": 20 for at in range(8)}, 64).items()
        }
        labels = {name: {"grade": "ab"[at % 2]} for at, name in enumerate(bags)}
        cohort = make_collection(tmp_path / f"c{offset}", bags, labels)
        model = train_mil(
            cohort.folder, label="grade", out=tmp_path / f"m{offset}", folds=2, epochs=1
        ).shareable
        stored = json.loads((model / "scorer.json").read_text())
        (model / "scorer.json").write_text(json.dumps(stored | {"threshold": 0.9}))
        bag = random_bags({"large": 5000}, 64)["large"] + offset
        fast, exact = (Scorer(model, exact=it).score(bag).probabilities for it in (False, True))
        assert (fast != exact) == rounded
        assert fast == pytest.approx(exact, abs=1e-3)
