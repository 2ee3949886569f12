"""Which engine is taken. The clock is left out: each engine is given its rate."""

import math
from contextlib import closing

import numpy as np
import pytest

from pathembed.serving import cuda_install, engines, tuning
from pathembed.serving.local import open_local
from tests.support.fake_gpus import A100, T4, FakeGpus
from tests.support.models import tiny_entry

needs_openvino = pytest.mark.skipif(not engines.has_openvino(), reason="needs OpenVINO")


@pytest.fixture
def trials(monkeypatch, tmp_path):
    """The rates to give, by runtime or batch size, and the trials that were run."""
    rates, timed = {}, []

    def rate_of(encoder, *_):
        timed.append((encoder.runtime, encoder.batch_size))
        return rates.get(encoder.runtime) or rates.get(encoder.batch_size, 100)

    monkeypatch.setenv("PATHEMBED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "tiles_per_second", rate_of)
    return rates, timed


def taken(entry, job_tiles, **options):
    with closing(open_local(entry, job_tiles=job_tiles, **options)) as encoder:
        return encoder.runtime, encoder.batch_size


def on_cpu(entry, job_tiles):
    return taken(entry, job_tiles, device="cpu", precision="fp32")[0]


@needs_openvino
def test_a_long_job_times_the_engines_once_and_a_short_one_never(entry, trials, tmp_path):
    rates, timed = trials
    rates["onnxruntime"] = 200
    assert (on_cpu(entry, 10), on_cpu(entry, 300)) == ("onnxruntime", "openvino")
    assert not timed and not (tmp_path / "cache").exists()
    assert on_cpu(entry, math.inf) == "onnxruntime"
    assert len(timed) == 2
    assert on_cpu(entry, math.inf) == on_cpu(entry, 300) == "onnxruntime"
    assert len(timed) == 2


@needs_openvino
def test_the_choice_holds_for_one_model_machine_and_version(entry, trials, tmp_path, monkeypatch):
    timed = trials[1]
    on_cpu(entry, math.inf)
    on_cpu(tiny_entry(tmp_path, seed=1, input_px=64), math.inf)
    monkeypatch.setattr(tuning, "processor_name", lambda: "another")
    on_cpu(entry, math.inf)
    monkeypatch.setattr(tuning, "library_versions", lambda: {"openvino": "2030.1"})
    on_cpu(entry, math.inf)
    assert len(timed) == 8


@needs_openvino
def test_a_lead_within_the_noise_changes_nothing(entry, trials):
    trials[0]["onnxruntime"] = 103
    assert on_cpu(entry, math.inf) == "openvino"


@needs_openvino
def test_a_spoiled_or_unwritable_memory_costs_only_another_trial(entry, trials, tmp_path, caplog):
    on_cpu(entry, math.inf)
    (record,) = (tmp_path / "cache" / "speeds").glob("*.json")
    record.write_text('{"fastest": ')
    on_cpu(entry, math.inf)
    assert len(trials[1]) == 4
    record.parent.rename(tmp_path / "elsewhere")
    record.parent.write_text("in the way")
    assert on_cpu(entry, math.inf) == "openvino"
    assert "not remembered" in caplog.text


def test_a_gpu_tries_batch_sizes_and_then_tensorrt_once_installed(entry, trials, monkeypatch):
    rates, timed = trials
    rates |= {64: 150, "tensorrt": 300}
    FakeGpus(monkeypatch, [A100])
    assert taken(entry, 300, bulk=True) == ("onnxruntime", 128)
    assert taken(entry, math.inf, bulk=True) == ("onnxruntime", 64)
    assert [batch for _, batch in timed] == [128, 32, 64, 256]
    FakeGpus(monkeypatch, [T4])
    assert taken(entry, 300, bulk=True) == ("onnxruntime", 128)
    monkeypatch.setattr(cuda_install, "tensorrt_version", lambda: 101601)
    assert taken(entry, math.inf, bulk=True) == taken(entry, 300, bulk=True) == ("tensorrt", 128)


def test_the_fastest_is_not_taken_if_its_vectors_are_wrong(entry, trials, monkeypatch):
    monkeypatch.setattr("pathembed.serving.tuning.Loader.is_convolutional", True)
    machine = FakeGpus(monkeypatch, [A100])
    monkeypatch.setattr(tuning, "tiles_per_second", lambda *_: 1 if machine.loaded[-1][2] else 9)
    taken(entry, math.inf)
    assert machine.loaded[-1] == (0, "fp16", False)
    # On other tiles, what was remembered no longer passes.
    machine.effects[0, "fp16", False] = lambda _, vectors: -vectors
    taken(entry, 300)
    assert machine.loaded[-2:] == [(0, "fp16", False), (0, "fp16", True)]


def test_a_rival_that_fails_is_not_tried_again_and_a_default_is(entry, trials, monkeypatch):
    monkeypatch.setattr("pathembed.serving.tuning.Loader.is_convolutional", True)
    machine = FakeGpus(monkeypatch, [A100])
    machine.effects[0, "fp16", True] = lambda _, vectors: -vectors
    taken(entry, math.inf)
    machine.loaded.clear()
    taken(entry, math.inf)
    assert machine.loaded == [(0, "fp16", True), (0, "fp16", False)]
    machine.effects.clear()
    taken(entry, math.inf)
    assert machine.loaded[2:] == [(0, "fp16", True)]


@needs_openvino
def test_a_vector_does_not_depend_on_its_neighbour_in_a_step(entry, tiles):
    with closing(open_local(entry, device="cpu", job_tiles=300)) as encoder:
        np.testing.assert_array_equal(encoder.encode(tiles[1:8]), encoder.encode(tiles[:9])[1:8])
