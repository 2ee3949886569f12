"""The GPU path. Sessions on the CPU stand in for CUDA's, except in the test that needs a GPU."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from pathembed.embedding.jobs import PatchJob
from pathembed.embedding.model import Model
from pathembed.embedding.options import Runtime
from pathembed.embedding.ray_cluster import Assignment, RayWorker
from pathembed.errors import DeviceError, ModelError, ParityError, UsageError
from pathembed.export.repository.parity import row_cosines, tissue_like_tiles
from pathembed.export.repository.sessions import open_session, run_session
from pathembed.serving import cuda_install, devices, engines
from pathembed.serving.cuda import BatchingEncoder
from pathembed.serving.local import open_local
from pathembed.serving.tuning import Loader
from pathembed.slides.tiling import Tiling
from pathembed.store.records import SlideInfo
from tests.support.fake_gpus import A100, B200, B300, P100, T4, V100, FakeGpus
from tests.support.models import edit_weights, tiny_entry


def lane(entry, watch, step=64):
    engine = engines.onnxruntime_cpu(entry)
    return replace(engine, run=lambda batch: watch(batch) or engine.run(batch), step=step)


def test_callers_share_steady_batches_and_get_their_own_vectors(entry, tiles, expected):
    sizes = [], [], []
    lanes = [lane(entry, lambda batch, it=it: it.append(len(batch))) for it in sizes]
    spans = [slice(start, start + start % 61) for start in range(120)] + [slice(None)] * 9
    with closing(BatchingEncoder(entry.description, lanes)) as encoder:
        np.testing.assert_allclose(encoder.encode(tiles[:1]), expected[:1], atol=1e-5)
        assert [size for it in sizes for size in it] == [1]
        with ThreadPoolExecutor(encoder.concurrency) as threads:
            answers = threads.map(encoder.encode, [tiles[span] for span in spans])
            for span, got in zip(spans, answers, strict=True):
                np.testing.assert_allclose(got, expected[span], atol=1e-5)
    assert all(it == sorted(it) and it[-1] == 64 for it in sizes)
    assert sum(map(len, sizes)) < len(spans)
    with pytest.raises(UsageError, match="closed"):
        encoder.encode(tiles)


def test_lanes_run_at_the_same_time(entry, tiles, expected):
    both = threading.Barrier(2, timeout=60)
    lanes = [lane(entry, lambda _: both.wait() and None)] * 2
    with closing(BatchingEncoder(entry.description, lanes)) as encoder:
        np.testing.assert_allclose(encoder.encode(tiles[:128]), expected[:128], atol=1e-5)


@pytest.mark.parametrize(
    "failure",
    [
        "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer of size 9",
        "Available memory of 0 is smaller than requested bytes of 3145728",
        "CUDA failure 2: out of memory ; GPU=0 ; expr=cudaMalloc((void**)&p, size);",
        "CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED",
    ],
)
def test_the_batch_is_halved_until_it_fits_in_memory(entry, tiles, expected, failure):
    attempts, room = [], 20

    def overflow(*_):
        raise RuntimeError(failure)

    def watch(batch):
        attempts.append(len(batch))
        if len(batch) > room:
            run_session(SimpleNamespace(run=overflow), batch)

    with closing(BatchingEncoder(entry.description, [lane(entry, watch)])) as encoder:
        np.testing.assert_allclose(encoder.encode(tiles), expected, atol=1e-5)
        assert attempts[:3] == [64, 32, 16] and set(attempts[3:]) == {16}
        room = 0
        with pytest.raises(DeviceError, match="too little free memory"):
            encoder.encode(tiles)
        room = 1
        np.testing.assert_allclose(encoder.encode(tiles[:3]), expected[:3], atol=1e-5)


@pytest.fixture
def machine(monkeypatch):
    return FakeGpus(monkeypatch, [A100] * 3)


@pytest.mark.parametrize(
    ("options", "gpus"),
    [({"bulk": True}, [0, 0, 1, 1, 2, 2]), ({"bulk": True, "device": "cuda:1"}, [1, 1]), ({}, [0])],
)
def test_bulk_work_takes_every_gpu_twice(machine, entry, tiles, expected, options, gpus):
    with closing(open_local(entry, **options)) as encoder:
        assert sorted(machine.loaded) == [(gpu, "fp16", False) for gpu in gpus]
        assert row_cosines(encoder.encode(tiles), expected).min() > 0.999


def test_every_session_is_checked_and_a_bad_one_is_never_used(
    machine, entry, tiles, expected, monkeypatch, caplog
):
    monkeypatch.setattr(Loader, "is_convolutional", True)
    spoiled = [(1, "fp16", True), (2, "fp16", True), (2, "fp16", False)]
    machine.effects |= dict.fromkeys(spoiled, lambda _, vectors: -vectors)
    with closing(open_local(entry, device="cuda", bulk=True)) as encoder:
        assert (encoder.device, encoder.precision) == ("cuda:0,cuda:1", "fp16")
        assert row_cosines(encoder.encode(tiles), expected).min() > 0.999
    assert machine.loaded.count((0, "fp16", True)) == machine.loaded.count((1, "fp16", False)) == 2
    assert "cuda:2 is left out" in caplog.text
    with closing(open_local(entry, device="cuda:2")) as encoder:
        assert (encoder.device, encoder.precision) == ("cuda:2", "tf32")
    with pytest.raises(ParityError):
        open_local(entry, device="cuda:2", precision="fp16")


@pytest.mark.parametrize(
    ("gpu", "steps"), [(A100, ["fp16", "bf16", "tf32", "fp32"]), (T4, ["fp16", "fp32"])]
)
def test_auto_climbs_the_precisions_that_the_gpu_has(monkeypatch, entry, gpu, steps):
    machine = FakeGpus(monkeypatch, [gpu])
    for precision in steps:
        with closing(open_local(entry, device="cuda")) as encoder:
            assert encoder.precision == precision
        machine.effects[0, precision, False] = lambda _, vectors: vectors * np.inf
    with pytest.raises(ParityError, match="overflows"):
        open_local(entry, device="cuda")


def test_a_precision_that_the_gpu_or_the_model_lacks_is_refused(monkeypatch, entry):
    FakeGpus(monkeypatch, [T4, A100])
    for precision in ("tf32", "bf16"):
        with pytest.raises(DeviceError, match="needs an A100 or a later GPU, and this is a Tesla"):
            open_local(entry, device="cuda:0", precision=precision)
    monkeypatch.setattr(Loader, "is_convolutional", True)
    with pytest.raises(DeviceError, match="transformers only"):
        open_local(entry, device="cuda:1", precision="bf16")


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_tiles_that_overflow_fp16_are_redone_a_step_up(
    monkeypatch, tmp_path, tiles, caplog, precision
):
    entry = tiny_entry(tmp_path, input_px=64)
    edit_weights(entry, projection=lambda weights: weights * 1e5)
    late = tiles.copy()
    late[[70, 149], :, :32] = 0
    late[[70, 149], :, 32:] = 255
    expected = run_session(open_session(entry.onnx_path), late)
    assert np.flatnonzero(np.abs(expected).max(axis=1) > 65504).tolist() == [70, 149]
    machine, redone = FakeGpus(monkeypatch, [A100]), []
    machine.effects[0, "bf16", False] = lambda batch, it: redone.append(len(batch)) or it
    with closing(open_local(entry, precision=precision, check_tiles=tiles[:8])) as encoder:
        encoder.encode(late[:64])
        assert machine.loaded == [(0, "fp16", False)]
        with ThreadPoolExecutor(3) as threads:
            for got in threads.map(encoder.encode, [late] * 3):
                assert row_cosines(got, expected).min() > 0.999
    assert machine.loaded == [(0, "fp16", False), (0, "bf16", False)]
    assert max(redone) <= 8
    assert caplog.text.count("overflow fp16 in tiny. They are encoded in bf16") == 1


def test_a_tile_that_no_precision_holds_is_an_error(monkeypatch, entry, tiles):
    machine = FakeGpus(monkeypatch, [A100])
    for precision in ("fp16", "bf16", "tf32", "fp32"):
        machine.effects[0, precision, False] = lambda batch, vectors: np.where(
            (batch == tiles[99]).all(axis=(1, 2, 3))[:, None], np.float32("nan"), vectors
        )
    with closing(open_local(entry, device="cuda")) as encoder:  # noqa: SIM117
        with pytest.raises(ModelError, match="NaN"):
            encoder.encode(tiles)
    assert [precision for _, precision, _ in machine.loaded] == ["fp16", "bf16", "tf32", "fp32"]


@pytest.mark.parametrize(
    ("gpu", "cause", "cure"),
    [
        (replace(A100, driver_cuda=(12, 4)), "driver for CUDA 12.4", "==1.26.0"),
        (replace(A100, driver_cuda=(11, 8)), "driver for CUDA 11.8", "Update NVIDIA's driver"),
        (V100, "too old for CUDA 13", "nvidia-cudnn-cu12==9.10.2.21"),
        (B200, "has no kernels in ONNX Runtime 1.32", "==1.28.0"),
        (B300, "has no kernels in ONNX Runtime 1.32", "==1.26.0"),
        (replace(B200, capability=(12, 1)), "has no kernels in ONNX Runtime 1.32", "==1.28.0"),
        (P100, "too old for CUDA 13", "torch==2.10.0+cu126"),
        (replace(V100, capability=(5, 2)), "too old for ONNX Runtime", "`device='cpu'`"),
    ],
)
def test_an_unsupported_gpu_gets_its_cause_and_cure(monkeypatch, entry, caplog, gpu, cause, cure):
    machine = FakeGpus(monkeypatch, [gpu])
    with pytest.raises(DeviceError) as refusal:
        open_local(entry, device="cuda")
    with closing(open_local(entry)) as encoder:
        assert encoder.device == "cpu"
    for text in (str(refusal.value), caplog.text):
        assert text.count(cause) == 1 and cure in text and gpu.name in text
    assert not machine.loaded


@pytest.mark.parametrize(
    ("gpu", "version", "built_for"),
    [
        (replace(V100, driver_cuda=(12, 2)), "1.26.0", 12),
        (B200, "1.28.0", 13),
        (B200, "1.26.0", 12),
        (B300, "1.26.0", 12),
        (replace(A100, capability=(8, 9)), "1.32.0", 13),
        (V100, "1.26.0", 0),
    ],
)
def test_the_cured_installations_are_accepted(monkeypatch, entry, gpu, version, built_for):
    FakeGpus(monkeypatch, [gpu], version, built_for)
    with closing(open_local(entry)) as encoder:
        assert encoder.device == "cuda:0"


@pytest.mark.parametrize(
    ("failure", "cause", "attempts"),
    [
        ("libcublasLt.so.13: cannot open shared object file", "lacks a library", 1),
        ("cuDNN is not available. Install cuDNN", "lacks a library", 1),
        ("cudaErrorNoKernelImageForDevice:no kernel image is available", "has no kernels", 1),
        ("CUDA failure 46: CUDA-capable device(s) is/are busy", "busy", 4),
    ],
)
def test_a_failure_on_the_gpu_is_never_called_damage(
    monkeypatch, entry, caplog, failure, cause, attempts
):
    def fail(*_):
        raise ModelError(failure)

    machine = FakeGpus(monkeypatch, [A100])
    monkeypatch.setattr(cuda_install, "load_libraries", lambda: "Failed to load libcufft.so.12")
    machine.effects |= {(0, it, False): fail for it in ("fp16", "bf16", "tf32", "fp32")}
    with closing(open_local(entry)) as encoder:
        assert encoder.device == "cpu"
    assert len(machine.loaded) == attempts
    assert cause in caplog.text and "damaged" not in caplog.text
    assert ("pip install" in caplog.text) == (attempts == 1)


@pytest.mark.parametrize(("cudnn", "blamed"), [(91002, False), (91100, True)])
def test_on_a_v100_only_a_cudnn_that_dropped_it_is_blamed(monkeypatch, cudnn, blamed):
    monkeypatch.setattr(cuda_install, "cudnn_version", lambda: cudnn)
    error = cuda_install.install_error(V100, "CUDNN_STATUS_EXECUTION_FAILED", "")
    assert ("nvidia-cudnn-cu12==9.10" in str(error)) == blamed


@pytest.mark.parametrize(
    ("gpu", "installed", "cure"),
    [
        (B300, "1.28.0", "==1.26.0"),
        (B300, "1.33.0", "==1.26.0"),
        (A100, "1.32.0", "==1.28.0"),
        (B300, "1.26.0", "`device='cpu'`"),
    ],
)
def test_a_wheel_without_kernels_is_never_its_own_cure(monkeypatch, gpu, installed, cure):
    FakeGpus(monkeypatch, [gpu], installed)
    failure = "cudaErrorNoKernelImageForDevice:no kernel image is available for execution"
    advice = str(cuda_install.install_error(gpu, failure, ""))
    assert cure in advice and f"=={installed}" not in advice


def test_a_ray_worker_takes_the_cpu_if_auto_cannot_use_its_gpu(monkeypatch, tmp_path):
    entry = tiny_entry(tmp_path / "models")
    FakeGpus(monkeypatch, [V100])
    monkeypatch.setattr(logging.getLogger("pathembed"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("pathembed"), "propagate", True)
    Image.fromarray(tissue_like_tiles(1, 224)[0]).save(path := tmp_path / "p.png")
    info = SlideInfo(slide_id="p", case_id="p", kind="patch", tiles=1, path=str(path))
    job = PatchJob((info,), (path,))
    runtime = Runtime(entry.path.parent, precision="fp32", workers=1)
    recipe = Model(entry.description, entry, runtime).recipe(Tiling())
    worker = RayWorker()
    worker.start(Assignment(tmp_path / "atlas", path, recipe, runtime), 1, True)
    with closing(worker._readers):
        result = worker.embed(job, 1)
    assert result.device == "cpu"
    assert "too old for CUDA 13" in result.messages[0][2]


@pytest.mark.skipif(not devices.gpu_count(), reason="needs a GPU")
def test_real_gpus_match_the_cpu(entry, tiles, expected):
    with closing(open_local(entry, device="cuda", bulk=True)) as encoder:
        assert (encoder.precision, encoder.device.count("cuda")) == ("fp16", devices.gpu_count())
        assert row_cosines(encoder.encode(tiles), expected).min() > 0.999
