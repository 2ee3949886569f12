import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from tritonclient import grpc, http

from pathembed.errors import ParityError, RecipeError, ServerError, UsageError
from pathembed.export.encoder import quantize
from pathembed.export.repository.entry import copy_entry, record_checksums
from pathembed.export.repository.parity import tissue_like_tiles
from pathembed.serving import triton_client
from pathembed.serving.addresses import grpc_address
from pathembed.serving.triton_client import open_triton
from tests.support.models import tiny_entry
from tests.support.triton import running_triton, triton_process


@pytest.fixture(scope="module")
def server(entry):
    with running_triton(entry) as running:
        yield running


def regions(server):
    with grpc.InferenceServerClient(server.grpc_url) as client:
        return list(client.get_system_shared_memory_status().regions)


def kill(server):
    triton_process(server).kill()
    with pytest.raises(ServerError, match="status 137"):
        server.wait()


@pytest.mark.parametrize("protocol", [grpc, http], ids=["grpc", "http"])
def test_a_stock_client_gets_the_in_process_vectors(server, tiles, expected, protocol):
    url = server.grpc_url if protocol is grpc else server.http_url
    request = protocol.InferInput("tiles", [9, 64, 64, 3], "UINT8")
    request.set_data_from_numpy(tiles[:9])
    with protocol.InferenceServerClient(url) as client:
        got = client.infer("tiny", [request]).as_numpy("embedding")
    np.testing.assert_allclose(got, expected[:9], atol=1e-5)
    assert "Traceback" not in server.log_tail()


@pytest.mark.parametrize("shared", [True, False])
def test_batched_requests_each_get_their_own_vectors(server, entry, tiles, expected, shared):
    spans = [slice(start, start + 1 + start % 7) for start in range(100)] + [slice(0), slice(None)]
    encoder = open_triton(server.grpc_url, "tiny", shared_memory=shared)
    with closing(encoder), ThreadPoolExecutor(6) as pool:
        assert encoder.description == entry.description
        for span, got in zip(
            spans, pool.map(encoder.encode, [tiles[s] for s in spans]), strict=True
        ):
            np.testing.assert_allclose(got, expected[span], atol=1e-5)
        assert 1 <= len(regions(server)) <= encoder.concurrency if shared else not regions(server)
    assert not regions(server)
    with grpc.InferenceServerClient(server.grpc_url) as client:
        stats = client.get_inference_statistics("tiny").model_stats[0]
    assert stats.execution_count < stats.inference_stats.success.count


def test_grpc_is_used_if_the_server_cannot_see_our_memory(
    server, tiles, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(triton_client, "_SHARED_FOLDER", tmp_path)
    with closing(open_triton(server.grpc_url, "tiny")) as encoder:
        np.testing.assert_allclose(encoder.encode(tiles), expected, atol=1e-5)
        assert not encoder.shared_memory


def test_a_killed_client_leaves_no_file_and_the_next_frees_its_memory(server, tiles):
    script = """
import os, sys, numpy
from pathembed.serving.triton_client import open_triton
open_triton(sys.argv[1], "tiny").encode(numpy.zeros((1, 64, 64, 3), "uint8"))
os.kill(os.getpid(), 9)
"""
    client = subprocess.Popen([sys.executable, "-c", script, server.grpc_url])
    assert client.wait() == -signal.SIGKILL
    assert not list(Path("/dev/shm").glob(f"pathembed_client_{client.pid}_*"))
    assert len(regions(server)) == 1
    with closing(open_triton(server.grpc_url, "tiny")) as encoder:
        encoder.encode(tiles[:1])
    assert not regions(server)


def test_a_wrong_name_model_or_port_is_explained(server):
    with pytest.raises(ServerError, match=r"does not serve other\. It serves: tiny"):
        open_triton(server.grpc_url, "other")
    with pytest.raises(RecipeError, match="another model"):
        open_triton(server.grpc_url, "tiny", fingerprint="0" * 64)
    with pytest.raises(ServerError, match="gRPC port"):
        open_triton(server.http_url, "tiny", timeout_s=2)


def test_addresses_as_people_type_them():
    assert grpc_address("localhost") == grpc_address("grpc://localhost:8001/") == "localhost:8001"
    assert grpc_address("[::1]:9") == "[::1]:9"
    for wrong in ("", "localhost:port", "ftp://localhost:8001", "localhost:8000/v2"):
        with pytest.raises(UsageError):
            grpc_address(wrong)


def test_a_hanging_server_is_given_up_on_and_closing_ends_the_wait(server, tiles, expected):
    hasty = open_triton(server.grpc_url, "tiny", timeout_s=2)
    patient = open_triton(server.grpc_url, "tiny", timeout_s=3000)
    with closing(hasty), closing(patient), ThreadPoolExecutor(1) as pool:
        hasty.encode(tiles[:1])
        patient.encode(tiles[:1])
        triton_process(server).suspend()
        try:
            waiting = pool.submit(patient.encode, tiles)
            with pytest.raises(ServerError, match=r"has not served tiny for 2 s"):
                hasty.encode(tiles)
            patient.close()
            with pytest.raises(ServerError, match="closed"):
                waiting.result(timeout=30)
        finally:
            triton_process(server).resume()
    with closing(open_triton(server.grpc_url, "tiny")) as encoder:
        np.testing.assert_allclose(encoder.encode(tiles), expected, atol=1e-5)


def test_a_restart_is_survived_unless_it_brings_another_model(entry, tiles, expected, tmp_path):
    with running_triton(entry) as first, ThreadPoolExecutor(1) as pool:
        busy, idle, inline = (
            open_triton(first.grpc_url, "tiny", shared_memory=shared)
            for shared in (True, True, False)
        )
        with closing(busy), closing(idle), closing(inline):
            for encoder in (busy, idle, inline):
                encoder.encode(tiles[:1])
            kill(first)
            during_outage = pool.submit(busy.encode, tiles)
            with running_triton(entry, like=first) as second:
                np.testing.assert_allclose(during_outage.result(), expected, atol=1e-5)
                np.testing.assert_allclose(idle.encode(tiles), expected, atol=1e-5)
                assert len(regions(second)) == 2
                kill(second)
            with running_triton(tiny_entry(tmp_path, seed=1, input_px=64), like=first) as third:
                for encoder in (busy, inline):
                    with pytest.raises(RecipeError, match="another model"):
                        encoder.encode(tiles)
                kill(third)


def test_a_server_whose_int8_strays_is_refused(tmp_path):
    tiles = tissue_like_tiles(16, 224)
    int8 = quantize(tiny_entry(tmp_path), tiles, tmp_path)
    strays = quantize(tiny_entry(tmp_path, "strays", seed=1), tiles, tmp_path / "bad")
    strays = copy_entry(strays, tmp_path)
    # Another graph stands in for a CPU that gets this one's sums wrong.
    strays.onnx_path.write_bytes(int8.onnx_path.read_bytes())
    record_checksums(strays.path)
    with running_triton(int8, strays) as server:
        with closing(open_triton(server.grpc_url, int8.description.name)) as encoder:
            assert encoder.precision == "int8"
        with pytest.raises(ParityError, match="CPU with VNNI"):
            open_triton(server.grpc_url, strays.description.name)
