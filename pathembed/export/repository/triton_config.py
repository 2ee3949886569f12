"""An entry's `config.pbtxt`, for Triton's native ONNX Runtime backend and ours alike."""

import base64
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pathembed.export.repository.description import INPUT_NAME, OUTPUT_NAME, ModelDescription
from pathembed.support.arrays import Vectors, unit_rows

MAX_BATCH_SIZE = 128
CHECK_TILES = 2
CHECK_PARAMETER = "check_vectors"
PRECISION_PARAMETER = "precision"
ENGINE_CACHE = "/var/tmp/pathembed-tensorrt"
# The backend reads these two only as a model's parameters: HEURISTIC and kSameAsRequested.
_CUDA_PARAMETERS = {"cudnn_conv_algo_search": "1", "arena_extend_strategy": "1"}
# The backend's default is TF32, which is not the fp32 that a collection would record.
_STRICT_FP32 = {"use_tf32": 0}


@dataclass(frozen=True, kw_only=True)
class LowerPrecision:
    """How a server runs an fp32 entry in a lower precision."""

    precision: str
    on_gpu: bool = True
    graph_file: str | None = None
    """The graph that the native backend loads, in place of `model.onnx`."""
    tensorrt: bool = False
    channels_last: bool = False


def served_precision(description: ModelDescription, parameters: Mapping[str, str]) -> str:
    """The precision that a config's `parameters` ask for."""
    if PRECISION_PARAMETER in parameters:
        return parameters[PRECISION_PARAMETER]
    # An older config states no precision, and gives an fp32 entry check vectors only for TensorRT.
    tensorrt = CHECK_PARAMETER in parameters and description.precision == "fp32"
    return "fp16" if tensorrt else description.precision


def triton_config(
    description: ModelDescription,
    *,
    check: Vectors | None = None,
    lower: LowerPrecision | None = None,
) -> str:
    """The text of a config. `check` holds the entry's exact vectors for `CHECK_TILES` tiles.

    What a lower precision gives depends on the server, so clients compare it with `check`.
    """
    tile_dims = f"[{description.input_px}, {description.input_px}, 3]"
    parameters = {
        **_CUDA_PARAMETERS,
        PRECISION_PARAMETER: lower.precision if lower else description.precision,
        "fingerprint": description.fingerprint,
        "description": description.to_json(),
    }
    if check is not None:
        vectors = unit_rows(check).astype("<f2").tobytes()
        parameters[CHECK_PARAMETER] = base64.b64encode(vectors).decode()
    return f"""\
# Written by `pathembed export`.
name: {json.dumps(description.name)}
backend: "onnxruntime"
max_batch_size: {MAX_BATCH_SIZE}
input [{{ name: "{INPUT_NAME}" data_type: TYPE_UINT8 dims: {tile_dims} }}]
output [{{ name: "{OUTPUT_NAME}" data_type: TYPE_FP32 dims: [{description.dim}] }}]
{_execution(description, lower)}
dynamic_batching {{ max_queue_delay_microseconds: 1000 }}
model_warmup [{{
  name: "random_tiles"
  batch_size: 2
  inputs {{
    key: "{INPUT_NAME}"
    value {{ data_type: TYPE_UINT8 dims: {tile_dims} random_data: true }}
  }}
}}]
{parameter_lines(parameters)}"""


def complete_config(text: str) -> str:
    """Add to an older fp32 entry's config the CUDA settings that it lacks."""
    missing = {key: value for key, value in _CUDA_PARAMETERS.items() if f'"{key}"' not in text}
    added = parameter_lines(missing)
    if not re.search(r"^\s*optimization\b", text, re.MULTILINE):
        added += _optimization({"cuda": _STRICT_FP32})
    return f"{text}\n{added}" if added else text


def parameter_lines(parameters: Mapping[str, str]) -> str:
    # ASCII text quoted as JSON is also a valid protobuf string.
    return "".join(
        f'parameters {{ key: "{key}" value {{ string_value: {json.dumps(value)} }} }}\n'
        for key, value in parameters.items()
    )


def _execution(description: ModelDescription, lower: LowerPrecision | None) -> str:
    """The part of a config that says where and how the graph runs."""
    if description.precision == "int8":
        return "instance_group [{ count: 1 kind: KIND_CPU }]"  # CUDA lacks its kernels.
    # Without a kind, Triton takes every GPU, or the CPU if there is none.
    lines = ["instance_group [{ count: 1 }]"]
    if lower is None:
        return "\n".join([*lines, _optimization({"cuda": _STRICT_FP32})])
    if lower.on_gpu:
        lines = [
            "# While one instance copies its batch to the GPU, the other computes.",
            "instance_group [{ count: 2 kind: KIND_GPU }]",
        ]
    if lower.graph_file:
        lines.append(f"default_model_filename: {json.dumps(lower.graph_file)}")
    accelerators: dict[str, Mapping[str, object]] = {}
    if lower.tensorrt:
        # TensorRT tells cached engines apart by the graph's names and not by its weights, so each
        # model needs its own folder. It creates only the last folder of the path.
        cache = f"{ENGINE_CACHE}-{description.fingerprint[:16]}"
        options = tensorrt_options(description, MAX_BATCH_SIZE, cache)
        # TensorRT 10 needs the mode, and TensorRT 11 goes by the graph's own types.
        accelerators["tensorrt"] = {"precision_mode": "FP16", **options}
    accelerators["cuda"] = {
        "use_tf32": 1,
        "prefer_nhwc": int(lower.channels_last),
        # Up to ONNX Runtime 1.26, the fused norm otherwise sums squares in fp16.
        "enable_skip_layer_norm_strict_mode": 1,
    }
    return "\n".join([*lines, _optimization(accelerators)])


def _optimization(accelerators: Mapping[str, Mapping[str, object]]) -> str:
    listed = ", ".join(_accelerator(name, options) for name, options in accelerators.items())
    return f"optimization {{ execution_accelerators {{ gpu_execution_accelerator [{listed}] }} }}"


def _accelerator(name: str, options: Mapping[str, object]) -> str:
    lines = "".join(f'  parameters {{ key: "{k}" value: "{v}" }}\n' for k, v in options.items())
    return f'{{\n  name: "{name}"\n{lines}}}'


def tensorrt_options(description: ModelDescription, batch: int, cache: str) -> dict[str, str]:
    """TensorRT's options for batches of up to `batch` tiles, for ONNX Runtime and Triton alike."""
    shape = f"{INPUT_NAME}:{{}}x{description.input_px}x{description.input_px}x3"
    return {
        # A transformer's variances can overflow fp16.
        "trt_layer_norm_fp32_fallback": "true",
        "trt_engine_cache_enable": "true",
        "trt_engine_cache_path": cache,
        # Without a profile, each new batch size builds another engine.
        "trt_profile_min_shapes": shape.format(1),
        "trt_profile_opt_shapes": shape.format(batch),
        "trt_profile_max_shapes": shape.format(batch),
    }


def check_vectors(text: str, dim: int) -> Vectors:
    """The vectors in a config's `CHECK_PARAMETER`."""
    return np.frombuffer(base64.b64decode(text), "<f2").reshape(CHECK_TILES, dim).astype(np.float32)
