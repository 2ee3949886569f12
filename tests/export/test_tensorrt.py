from contextlib import closing
from dataclasses import replace

import onnx
import pytest
from click.testing import CliRunner
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from pathembed.cli.main import main
from pathembed.errors import ParityError, ServerError
from pathembed.export import encoder as exporting
from pathembed.export.repository.entry import copy_entry
from pathembed.export.repository.parity import tissue_like_tiles
from pathembed.export.repository.triton_config import CHECK_PARAMETER, check_vectors
from pathembed.serving import triton_client
from pathembed.serving.devices import gpu_count
from tests.support.models import tiny_entry
from tests.support.triton import running_triton


@pytest.fixture
def entry(tmp_path, monkeypatch):
    """`export --tensorrt`, with a tiny graph in place of the one that torch would write."""
    tiny = tiny_entry(tmp_path / "fast")
    monkeypatch.setattr(exporting, "_run_job", lambda *_, **__: tiny)
    arguments = ["export", "resnet18", "--tensorrt", "--json", f"--repository={tiny.path.parent}"]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    return tiny


def config_of(entry):
    text = (entry.path / "config.pbtxt").read_text()
    return text_format.Parse(text, model_config_pb2.ModelConfig())


def test_the_config_fits_tritons_schema_and_covers_every_batch(entry):
    config = config_of(entry)
    accelerator, cuda = config.optimization.execution_accelerators.gpu_execution_accelerator
    options = accelerator.parameters
    assert (accelerator.name, options["precision_mode"]) == ("tensorrt", "FP16")
    assert options["trt_engine_cache_enable"] == "true"
    assert entry.description.fingerprint[:16] in options["trt_engine_cache_path"]
    assert options["trt_profile_min_shapes"] == "tiles:1x224x224x3"
    assert options["trt_profile_max_shapes"] == f"tiles:{config.max_batch_size}x224x224x3"
    assert (cuda.name, cuda.parameters["use_tf32"]) == ("cuda", "1")


def test_the_graph_that_triton_is_given_is_fp16_in_itself(entry, tmp_path):
    graph = onnx.load(entry.onnx_path.with_name(config_of(entry).default_model_filename)).graph
    assert {it.data_type for it in graph.initializer} == {onnx.TensorProto.FLOAT16}
    exact = onnx.load(entry.onnx_path).graph
    assert {it.data_type for it in exact.initializer} == {onnx.TensorProto.FLOAT}
    copy = copy_entry(entry, tmp_path / "copies")
    assert list(copy.onnx_path.parent.iterdir()) == [copy.onnx_path]


def test_the_wheels_server_loads_such_an_entry_beside_its_second_graph(entry):
    """With the GPU and fp16 taken out of its config, as there may be neither."""
    config = entry.path / "config.pbtxt"
    config.write_text(
        config.read_text().replace("KIND_GPU", "KIND_CPU").replace('"fp16"', '"fp32"')
    )
    with running_triton(entry) as server:  # noqa: SIM117
        with closing(triton_client.open_triton(server.grpc_url, "tiny")) as encoder:
            assert encoder.encode(tissue_like_tiles(3, 224)).shape == (3, 32)


@pytest.mark.skipif(gpu_count() > 0, reason="needs a machine without a GPU")
def test_triton_reads_the_config_and_does_not_settle_for_a_cpu(entry):
    with pytest.raises(ServerError, match="no GPUs are available"), running_triton(entry):
        pass


def test_a_client_refuses_a_server_whose_fp16_strays(entry, tmp_path, monkeypatch):
    check = check_vectors(config_of(entry).parameters[CHECK_PARAMETER].string_value, 32)
    served_model = triton_client.served_model
    monkeypatch.setattr(
        triton_client,
        "served_model",
        lambda *it: replace(served_model(*it), check=check, precision="fp16"),
    )
    with running_triton(tiny_entry(tmp_path / "plain")) as server:
        with closing(triton_client.open_triton(server.grpc_url, "tiny")) as encoder:
            assert encoder.precision == "fp16"
        check = check[::-1]
        with pytest.raises(ParityError, match="without `tensorrt`"):
            triton_client.open_triton(server.grpc_url, "tiny")
