import json
from contextlib import closing

import numpy as np
import openslide
import pytest
from click.testing import CliRunner

from pathembed.benchmarking.machine import benchmark, write_slide
from pathembed.cli.main import main
from pathembed.errors import ModelError
from pathembed.export.encoder import ensure_exported
from pathembed.export.repository.entry import default_repository
from pathembed.serving import tuning
from pathembed.serving.local import open_local
from tests.support.fake_gpus import A100, V100, FakeGpus
from tests.support.models import tiny_entry
from tests.support.slides import glass_image, tissue_image, write_svs
from tests.support.triton import running_triton


@pytest.fixture
def slide(tmp_path):
    return write_svs(tmp_path / "Jane Roe.svs", tissue_image(1200, 1200))


@pytest.fixture
def tiny(tmp_path):
    entry = tiny_entry(tmp_path / "models")
    return entry, {"encoder": "tiny", "repository": entry.path.parent, "seconds": 0.2}


@pytest.mark.slow
def test_a_real_model_is_checked_on_each_engine_and_beside_torch(tmp_path, monkeypatch):
    entry = ensure_exported("resnet18", default_repository())
    monkeypatch.setenv("PATHEMBED_CACHE", str(tmp_path))
    arguments = ["benchmark", "--encoder", str(entry.path), "--device=cpu", "--seconds=1", "--json"]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    report = json.loads(result.stdout)
    engines = {it["name"]: it for it in report["engines"]}
    assert engines["onnxruntime cpu fp32"]["lowest_cosine"] == pytest.approx(1)
    assert all(it["lowest_cosine"] > 0.995 for it in engines.values())
    assert engines[report["in_process"]["engine"]]["tiles_per_second"] == report["encoder_alone"]
    assert report["peer"]["problem"] is None and report["peer"]["tiles_per_second"] > 0
    assert report["slide"].endswith("0.2527 µm/px, 1,764 tiles of 448 px")
    monkeypatch.setattr(tuning, "tiles_per_second", None)
    with closing(open_local(entry, device="cpu", job_tiles=10**9)) as encoder:
        assert f"{encoder.runtime} cpu {encoder.precision}" == report["in_process"]["engine"]


def test_the_text_covers_triton_and_names_no_file(tiny, slide, tmp_path):
    entry = tiny[0]
    with running_triton(entry) as server:
        arguments = [str(slide), f"--encoder={entry.path}", f"--triton={server.grpc_url}"]
        result = CliRunner().invoke(main, ["benchmark", *arguments, "--seconds=0.2"])
    assert result.exit_code == 0, result.output
    assert "pathembed on triton fp32" in result.stdout
    assert "Unknown encoder 'tiny'" in result.stdout  # torch has no such model to run.
    assert "Roe" not in result.stdout and str(tmp_path) not in result.stdout


def test_gpus_are_reported_with_what_fails_and_why(tiny, slide, tmp_path, monkeypatch):
    monkeypatch.setenv("PATHEMBED_CACHE", str(tmp_path))
    monkeypatch.setattr("pathembed.benchmarking.machine._time_peer", lambda *_: None)
    machine = FakeGpus(monkeypatch, [A100, V100])
    machine.effects[0, "bf16", False] = lambda _, vectors: -vectors

    def fail(*_):
        raise ModelError(f"{tiny[0].onnx_path} does not fit.")

    machine.effects[0, "tf32", False] = fail
    report = benchmark(slide, **tiny[1], device="cuda")
    problems = {it.name: it.problem for it in report.engines if it.problem}
    assert "pip install 'tensorrt-cu13<11'" in problems.pop("tensorrt cuda fp16, batch 128")
    assert "under the 0.995" in problems.pop("onnxruntime cuda bf16, batch 128")
    assert "tiny/1/model.onnx" in problems.pop("onnxruntime cuda tf32, batch 128").split()
    assert not problems and len(report.engines) == 8
    assert "too old for CUDA 13" in report.machine["cuda:1"]
    assert report.in_process.engine == "onnxruntime cuda:0 fp16"


def test_a_slide_without_tissue_is_refused(tiny, tmp_path):
    glass = write_svs(tmp_path / "glass.svs", glass_image(900, 900))
    result = CliRunner().invoke(main, ["benchmark", str(glass), f"--encoder={tiny[0].path}"])
    assert result.exit_code == 1 and "gives no tile" in result.stderr


def test_openslide_reads_the_made_slide_as_one_pyramid(tmp_path):
    with openslide.OpenSlide(write_slide(tmp_path / "made.svs")) as slide:
        assert slide.properties["openslide.vendor"] == "aperio"
        fine = slide.read_region((4000, 8000), 0, (1600, 1600)).convert("RGB").reduce(4)
        coarse = slide.read_region((4000, 8000), 1, (400, 400)).convert("RGB")
    assert np.corrcoef(np.ravel(fine), np.ravel(coarse))[0, 1] > 0.9
