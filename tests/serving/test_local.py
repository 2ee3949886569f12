import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import onnx
import pytest

from pathembed.errors import DeviceError, ModelError, ParityError, UsageError
from pathembed.export.repository.parity import row_cosines
from pathembed.export.repository.sessions import open_session
from pathembed.serving import devices, engines
from pathembed.serving.devices import gpu_count
from pathembed.serving.local import open_local
from pathembed.serving.probes import probe_runtimes
from tests.support.fake_gpus import A100
from tests.support.models import edit_weights, tiny_entry

needs_bf16 = pytest.mark.skipif(not engines.has_bf16(), reason="needs a CPU with bf16")
needs_no_gpu = pytest.mark.skipif(gpu_count() > 0, reason="needs a machine without a GPU")


def test_any_number_of_tiles_from_many_threads_keeps_its_order(entry, tiles, expected):
    counts = [0, 1, 17, 150] * 2
    encoder = open_local(entry, device="cpu", precision="fp32")
    with closing(encoder), ThreadPoolExecutor(4) as pool:
        for count, got in zip(
            counts, pool.map(encoder.encode, [tiles[:n] for n in counts]), strict=True
        ):
            assert got.dtype == np.float32
            np.testing.assert_allclose(got, expected[:count], atol=1e-5)
        np.testing.assert_allclose(encoder.encode(tiles[::-7]), expected[::-7], atol=1e-5)
    assert (encoder.runtime, encoder.device, encoder.precision) == ("onnxruntime", "cpu", "fp32")
    with pytest.raises(UsageError, match="closed"):
        encoder.encode(tiles)


def test_tiles_of_the_wrong_kind_are_refused(entry, tiles):
    with closing(open_local(entry, precision="fp32")) as encoder:
        for wrong in (tiles / 255, tiles[0], tiles[:, :32], tiles.transpose(0, 3, 1, 2)):
            with pytest.raises(UsageError, match=r"\[N, 64, 64, 3\]"):
                encoder.encode(wrong)


@needs_bf16
def test_auto_takes_bf16_where_it_matches(entry, tiles, expected):
    with closing(open_local(entry, device="cpu", check_tiles=tiles[:8])) as encoder:
        assert (encoder.runtime, encoder.precision) == ("openvino", "bf16")
        assert row_cosines(encoder.encode(tiles), expected).min() > 0.995


@needs_bf16
def test_a_model_that_bf16_ruins_runs_in_fp32_or_is_refused(tmp_path, caplog):
    entry = tiny_entry(tmp_path, input_px=64)
    # The vectors become small differences between numbers near 1, which bf16 cannot hold.
    edit_weights(entry, mean=lambda mean: mean - 300, colour_removed=np.ones_like)
    with closing(open_local(entry, device="cpu")) as encoder:
        assert encoder.precision == "fp32"
    assert "under the 0.995 required" in caplog.text
    with pytest.raises(ParityError, match="cosine"):
        open_local(entry, precision="bf16")


@needs_no_gpu
@pytest.mark.parametrize(
    "choice",
    [{"device": "cuda"}, {"device": "cuda:1", "precision": "fp32"}, {"precision": "fp16"}],
)
def test_a_gpu_that_was_asked_for_never_becomes_the_cpu(entry, choice):
    with pytest.raises(DeviceError, match="There is no cuda"):
        open_local(entry, **choice)


@needs_no_gpu
def test_a_gpu_whose_libraries_fail_is_refused_or_passed_over_aloud(entry, monkeypatch, caplog):
    monkeypatch.setattr(devices, "gpus", lambda: [A100])
    with pytest.raises(DeviceError, match=r"pip install 'onnxruntime-gpu\[cuda,cudnn\]==1\.\d+"):
        open_local(entry, device="cuda")
    caplog.clear()
    with closing(open_local(entry, precision="fp32")) as encoder:
        assert encoder.device == "cpu"
    assert "pip install" in caplog.text


@pytest.mark.parametrize(
    ("choice", "error"),
    [
        ({"device": "gpu"}, UsageError),
        ({"precision": "fp8"}, UsageError),
        ({"device": "cpu", "precision": "fp16"}, DeviceError),
        ({"device": "cpu", "precision": "tf32"}, DeviceError),
    ],
)
def test_impossible_choices_are_refused(entry, choice, error):
    with pytest.raises(error):
        open_local(entry, **choice)


def test_an_int8_entry_is_not_run_as_something_else(entry):
    int8 = replace(entry, description=replace(entry.description, precision="int8"))
    with pytest.raises(DeviceError, match="CPU only"):
        open_local(int8, device="cuda")
    with pytest.raises(UsageError, match="cannot run in bf16"):
        open_local(int8, precision="bf16")


def test_only_damage_is_called_damage(entry, tmp_path):
    model = onnx.load(entry.onnx_path)
    model.ir_version = 99
    onnx.save(model, tmp_path / "newer.onnx")
    with pytest.raises(ModelError, match="older than the graph") as newer:
        open_session(tmp_path / "newer.onnx")
    with pytest.raises(ModelError, match="NO_SUCHFILE") as absent:
        open_session(tmp_path / "absent.onnx")
    assert "damaged" not in str(newer.value) + str(absent.value)
    model = onnx.load(entry.onnx_path)
    onnx.save(model, tmp_path / "large.onnx", save_as_external_data=True, location="data")
    (tmp_path / "data").write_bytes(b"cut short")
    (tmp_path / "empty.onnx").touch()
    for name in ("large.onnx", "empty.onnx"):
        with pytest.raises(ModelError, match="damaged"):
            open_session(tmp_path / name)


def test_damaged_models_give_errors_and_no_vectors(tmp_path, tiles):
    entry = tiny_entry(tmp_path, input_px=64)
    edit_weights(entry, projection=lambda weights: weights * np.nan)
    with closing(open_local(entry, precision="fp32")) as encoder:  # noqa: SIM117
        with pytest.raises(ModelError, match="NaN"):
            encoder.encode(tiles)
    entry.onnx_path.write_bytes(entry.onnx_path.read_bytes()[:500])
    with pytest.raises(ModelError, match="export the model again"):
        open_local(entry)


def test_encoding_loads_neither_torch_nor_telemetry(entry):
    script = """
import os, pathlib, sys
import pathembed.export.encoder
from pathembed.export.repository.entry import open_entry
from pathembed.serving.local import open_local
open_local(open_entry(pathlib.Path(sys.argv[1]))).close()
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
assert not sys.modules.get("torch") and not sys.modules.get("openvino_telemetry")
"""
    subprocess.run([sys.executable, "-c", script, entry.path], check=True)


def test_probes_report_what_really_runs():
    probes = {probe.name: probe for probe in probe_runtimes()}
    assert probes["onnxruntime cpu fp32"].works
    assert probes["openvino cpu bf16"].works == engines.has_bf16()
    if not gpu_count():
        assert not probes["onnxruntime cuda:0 fp16"].works
        assert "nvidia-smi" in probes["onnxruntime cuda:0 fp16"].detail
