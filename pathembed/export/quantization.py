"""Make an int8 entry with ONNX Runtime's quantiser. This runs in a child process."""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from pathembed.errors import Message, ParityError, UsageError
from pathembed.export.graphs.editing import ONE_FILE_BYTES
from pathembed.export.repository.description import INPUT_NAME, fingerprint
from pathembed.export.repository.entry import Entry, publish, staging
from pathembed.export.repository.parity import cosine_summary, row_cosines
from pathembed.export.repository.sessions import open_session, run_session
from pathembed.support.arrays import Pixels, Vectors

# isort: split
# This must follow the import of `sessions`, which turns the runtime's telemetry off.
from onnxruntime import quantization

_HELD_OUT_EVERY = 4
_USELESS_COSINE = 0.8


class _CalibrationReader:
    """Gives the calibrator one tile at a time, since it keeps every layer's output in memory."""

    def __init__(self, tiles: Pixels) -> None:
        self._inputs = ({INPUT_NAME: tile[None]} for tile in tiles)

    def get_next(self) -> dict[str, Pixels] | None:
        return next(self._inputs, None)


def export_int8(original: Entry, tiles: Pixels, target: Path, overwrite: bool) -> Entry:
    """Calibrate on three quarters of `tiles`, and measure the drift from fp32 on the others."""
    model = original.description
    held_out = np.arange(len(tiles)) % _HELD_OUT_EVERY == 0
    with staging(target.parent) as onnx_path:
        _write_int8(original, tiles[~held_out], onnx_path)
        cosines = row_cosines(
            _encode(onnx_path, tiles[held_out]), _encode(original.onnx_path, tiles[held_out])
        )
        if cosines.mean() < _USELESS_COSINE:
            drift = f"{model.name} has a mean cosine of only {cosines.mean():.3f} to fp32"
            raise ParityError(
                Message("Not published: in int8, {}. Use {precision:auto} with this model.", drift)
            )
        tensors = map(onnx.numpy_helper.to_array, onnx.load(onnx_path).graph.initializer)
        description = replace(
            model,
            name=target.name,
            fingerprint=fingerprint(tensors, {"int8_of": model.fingerprint}),
            precision="int8",
            refetchable=False,
            quantized_from=model.fingerprint,
            **cosine_summary(cosines),
        )
        return publish(onnx_path, description, overwrite=overwrite)


def _write_int8(original: Entry, tiles: Pixels, path: Path) -> None:
    # Given a path, the quantiser writes scratch files beside it, inside the original entry.
    model = onnx.load(original.onnx_path)
    if any(node.op_type == "Scan" for node in model.graph.node):
        raise UsageError(
            f"{original.description.name} runs in a loop over batches, which cannot be quantised. "
            "Export its original with a free batch size."
        )
    weight_bytes = sum(file.stat().st_size for file in original.onnx_path.parent.iterdir())
    shared = {
        "per_channel": True,
        "weight_type": quantization.QuantType.QInt8,
        "use_external_data_format": weight_bytes > ONE_FILE_BYTES,
    }
    if _is_mostly_convolutions(model):
        quantization.quantize_static(
            model,
            path,
            _CalibrationReader(tiles),
            quant_format=quantization.QuantFormat.QDQ,
            activation_type=quantization.QuantType.QUInt8,
            **shared,
        )
    else:
        # A few tokens have huge activations, so ranges are taken from each input as it runs.
        quantization.quantize_dynamic(model, path, op_types_to_quantize=["MatMul"], **shared)


def _is_mostly_convolutions(model: onnx.ModelProto) -> bool:
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    weights: Counter[str] = Counter()
    for node in model.graph.node:
        weights[node.op_type] += sum(sizes.get(name, 0) for name in node.input)
    return weights["Conv"] >= weights["MatMul"] + weights["Gemm"]


def _encode(onnx_path: Path, tiles: Pixels) -> Vectors:
    session = open_session(onnx_path)
    return np.concatenate([run_session(session, tile[None]) for tile in tiles])
