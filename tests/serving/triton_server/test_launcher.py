import json
import logging
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from pathembed.cli.output import printable
from pathembed.errors import DeviceError, ServerError
from pathembed.export.repository.entry import open_entry, record_checksums
from pathembed.export.repository.parity import row_cosines
from pathembed.export.repository.sessions import onnxruntime, open_session, run_session
from pathembed.serving.cuda_install import runtime_version
from pathembed.serving.devices import gpu_count
from pathembed.serving.engines import has_bf16
from pathembed.serving.triton_client import open_triton
from pathembed.serving.triton_server import backend as triton_backend
from pathembed.serving.triton_server import launcher
from pathembed.serving.triton_server.install import DEVICE_VARIABLE, Installation, prepare_server
from pathembed.serving.triton_server.launcher import serve
from pathembed.serving.triton_server.repository import link_repository
from tests.support.fake_gpus import A100, V100, FakeGpus
from tests.support.models import tiny_entry
from tests.support.triton import running_triton


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_serve_listens_on_loopback_and_leaves_nothing(entry, stop, tmp_path):
    ports = ["--grpc-port=0", "--http-port=0", "--metrics-port=0"]
    with subprocess.Popen(
        [sys.executable, "-m", "pathembed", "serve", "--repository", entry.path.parent, *ports],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as command:
        try:
            greeting = "".join(command.stdout.readline() for _ in range(6))
            assert re.search(
                r"ready.*--encoder tiny --triton 127\.0\.0\.1:\d+", greeting, re.DOTALL
            )
            family = psutil.Process(command.pid).children(recursive=True)
            sockets = [c for p in family for c in p.net_connections() if c.status == "LISTEN"]
            assert [c.laddr.ip.removeprefix("::ffff:") for c in sockets] == ["127.0.0.1"] * 3
            prefix = re.search(r"pathembed_triton_\w+", " ".join(family[0].cmdline()))[0]
            assert list(Path("/dev/shm").glob(f"{prefix}*"))
        finally:
            os.killpg(command.pid, stop)
    if stop == signal.SIGKILL:
        psutil.wait_procs(family, timeout=20)
    else:
        assert command.returncode == 0
    assert not [process for process in family if is_running(process)]
    assert not list(Path("/dev/shm").glob(f"{prefix}*"))
    assert not list(tmp_path.glob("pathembed-*"))


def test_a_model_that_does_not_load_shows_the_log(tmp_path):
    entry = tiny_entry(tmp_path)
    entry.onnx_path.write_bytes(b"not a graph")
    record_checksums(entry.path)
    with pytest.raises(ServerError, match=r"(?s)did not start.*cannot load"), running_triton(entry):
        pass


@pytest.mark.skipif(gpu_count() > 0, reason="needs a machine without a GPU")
def test_the_backends_advice_reaches_the_user_with_its_options(tmp_path, caplog):
    entry = tiny_entry(tmp_path)
    config = entry.path / "config.pbtxt"
    config.write_text(config.read_text().replace('string_value: "fp32"', 'string_value: "fp16"'))
    with pytest.raises(ServerError, match="did not start"), running_triton(entry):
        pass
    assert any("or use --device cpu" in printable(record.msg) for record in caplog.records)


def test_a_taken_port_is_named(entry):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        launch = serve([entry], grpc_port=0, http_port=taken.getsockname()[1])
        with pytest.raises(ServerError, match="`http_port`"), launch:
            pass


@pytest.mark.skipif(gpu_count() > 0, reason="needs a machine without a GPU")
def test_a_missing_gpu_is_refused(entry):
    with pytest.raises(DeviceError, match="no cuda"), serve([entry], device="cuda"):
        pass


def test_a_server_on_the_path_is_preferred(tmp_path, monkeypatch):
    from_wheel = prepare_server(tmp_path, local_only=True)
    binary = Path(from_wheel.command[0])
    monkeypatch.setenv("LD_LIBRARY_PATH", from_wheel.environment["LD_LIBRARY_PATH"])
    monkeypatch.setenv("PATH", str(binary.parent))
    # This version does not know --allow-client-shm, so it must not be given it.
    assert prepare_server(tmp_path, local_only=True).command == [str(binary)]


@pytest.mark.skipif(not has_bf16(), reason="needs a CPU with bf16")
def test_a_lower_precision_is_served_checked_and_recorded(entry, tiles, expected, caplog):
    caplog.set_level(logging.INFO, "pathembed")
    stored = (entry.path / "config.pbtxt").read_bytes()
    with running_triton(entry, precision="bf16", device="cpu") as server:  # noqa: SIM117
        with closing(open_triton(server.grpc_url, "tiny")) as encoder:
            assert encoder.precision == "bf16"
            assert 0.995 < row_cosines(encoder.encode(tiles), expected).min() < 1 - 1e-6
    assert "tiny runs on openvino, cpu, bf16." in caplog.text
    assert (entry.path / "config.pbtxt").read_bytes() == stored


def test_the_native_backend_gets_a_graph_in_that_precision(
    entry, tiles, expected, tmp_path, monkeypatch
):
    with pytest.raises(DeviceError, match="GPU only"):
        link_repository([entry], tmp_path / "none", "cpu", "bf16", (1, 24))
    FakeGpus(monkeypatch, [A100])
    link_repository([entry], tmp_path / "models", "auto", "fp16", (1, 24))
    folder = tmp_path / "models" / "tiny"
    config = text_format.Parse((folder / "config.pbtxt").read_text(), ModelConfig())
    assert config.parameters["precision"].string_value == "fp16"
    got = run_session(open_session(folder / "1" / config.default_model_filename), tiles)
    assert row_cosines(got, expected).min() > 0.999 and not np.allclose(got, expected, atol=1e-5)


def test_bf16_goes_by_the_runtime_inside_triton_and_not_by_pips(entry, tmp_path, monkeypatch):
    server = tmp_path / "bin" / "tritonserver"
    server.parent.mkdir()
    server.write_text("#!/bin/sh\n")
    server.chmod(0o755)
    monkeypatch.setenv("PATH", str(server.parent))
    assert prepare_server(tmp_path, local_only=True).native_runtime == ()
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so*")
    (tmp_path / "backends" / "onnxruntime").mkdir(parents=True)
    (tmp_path / "backends" / "onnxruntime" / "libonnxruntime.so").symlink_to(library)
    assert prepare_server(tmp_path, local_only=True).native_runtime == runtime_version()

    monkeypatch.setattr("pathembed.export.graphs.variants.is_convolutional", lambda _: False)
    FakeGpus(monkeypatch, [A100], "1.32.0")
    for version, found in (((1, 23), "1.23"), ((), "an unknown version")):
        with pytest.raises(DeviceError, match=f"this Triton has {found}. Use Triton 26.02"):
            link_repository([entry], tmp_path / found, "auto", "bf16", version)
    FakeGpus(monkeypatch, [A100], "1.23.0")
    assert list(link_repository([entry], tmp_path / "new", "auto", "bf16", (1, 24))) == ["tiny"]


def test_a_released_config_is_served_in_strict_fp32_with_its_edits(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[2] / "fixtures" / "v1.zip", tmp_path)
    stored = tmp_path / "models" / "tiny" / "config.pbtxt"
    stored.write_text(edited := stored.read_text().replace("count: 1", "count: 3"))
    link_repository([open_entry(stored.parent)], tmp_path / "served", "auto", None, (1, 24))
    served = open_entry(tmp_path / "served" / "tiny")
    config = text_format.Parse((served.path / "config.pbtxt").read_text(), ModelConfig())
    (cuda,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert (cuda.parameters["use_tf32"], config.instance_group[0].count) == ("0", 3)
    assert config.parameters["cudnn_conv_algo_search"].string_value == "1"
    assert stored.read_text() == edited


def test_auto_serves_on_the_cpu_if_the_gpu_that_triton_hands_out_is_useless(
    entry, monkeypatch, caplog
):
    FakeGpus(monkeypatch, [V100])
    parameters = {"fingerprint": {"string_value": entry.description.fingerprint}}
    arguments = {
        "model_config": json.dumps({"parameters": parameters}),
        "model_instance_kind": "GPU",
        "model_instance_device_id": "0",
    }
    monkeypatch.setenv(DEVICE_VARIABLE, "auto")
    triton_backend._Encoder(None, entry.path, arguments).close()
    assert "Taking the CPU. cuda:0 (Tesla V100) is too old" in caplog.text
    monkeypatch.setenv(DEVICE_VARIABLE, "cuda")
    with pytest.raises(DeviceError, match="too old"):
        triton_backend._Encoder(None, entry.path, arguments)


@pytest.mark.parametrize(
    ("work", "outcome"),
    [("time.sleep(600)", "done nothing"), ("while time.process_time() < 6: pass", "did not start")],
)
def test_a_server_is_waited_for_only_while_it_works(entry, monkeypatch, work, outcome):
    slow = Installation([sys.executable, "-c", f"import time\n{work}"], "none")
    monkeypatch.setattr(launcher, "prepare_server", lambda *_, **__: slow)
    monkeypatch.setattr(launcher, "_LONGEST_IDLE_S", 3)
    monkeypatch.setattr(launcher, "_LOOK_EVERY_S", 0.5)
    with pytest.raises(ServerError, match=outcome), running_triton(entry, start_timeout_s=None):
        pass
