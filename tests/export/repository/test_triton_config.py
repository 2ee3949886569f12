from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from pathembed.export.catalogue import BUILT_INS
from pathembed.export.repository.description import ModelDescription
from pathembed.export.repository.triton_config import triton_config
from pathembed.serving.triton_client import served_model
from tests.support.models import tiny_entry

COMMITTED = Path(__file__).parents[3] / "model_repository"


def test_the_config_fits_tritons_schema_and_carries_any_text(tmp_path):
    description = replace(tiny_entry(tmp_path).description, source='/a "b"\\ }\n µ 病理 🔬')
    config = text_format.Parse(triton_config(description), model_config_pb2.ModelConfig())
    assert ModelDescription.from_json(config.parameters["description"].string_value) == description
    assert config.parameters["fingerprint"].string_value == description.fingerprint
    assert config.HasField("dynamic_batching") and config.model_warmup
    assert (config.input[0].dims, config.output[0].dims) == ([224, 224, 3], [32])


def test_the_default_config_is_as_strict_as_it_says_and_skips_the_slow_search(tmp_path):
    text = triton_config(tiny_entry(tmp_path).description)
    config = text_format.Parse(text, model_config_pb2.ModelConfig())
    (cuda,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert (cuda.name, dict(cuda.parameters)) == ("cuda", {"use_tf32": "0"})
    assert config.parameters["precision"].string_value == "fp32"
    assert config.parameters["cudnn_conv_algo_search"].string_value == "1"


@pytest.mark.parametrize(
    ("gpus", "checked", "precision"),
    [([], False, "fp32"), ([0], False, "tf32"), ([0], True, "fp16")],
)
def test_a_config_that_names_no_precision_is_recorded_as_it_runs(
    tmp_path, gpus, checked, precision
):
    check = np.ones((2, 32), np.float32) if checked else None
    text = triton_config(tiny_entry(tmp_path).description, check=check)
    config = text_format.Parse(text, model_config_pb2.ModelConfig())
    del config.parameters["precision"]
    config.instance_group[0].gpus.extend(gpus)
    client = SimpleNamespace(get_model_config=lambda *_, **__: SimpleNamespace(config=config))
    assert served_model(client, "tiny", 1).precision == precision


@pytest.mark.parametrize(
    "built_in", [it for it in BUILT_INS if it.revision], ids=lambda built_in: built_in.name
)
def test_the_committed_configs_are_what_the_code_writes(built_in):
    folder = COMMITTED / built_in.name
    description = ModelDescription.from_json((folder / "description.json").read_text())
    assert (folder / "config.pbtxt").read_text() == triton_config(description)
    assert (description.dim, description.revision) == (built_in.dim, built_in.revision)
