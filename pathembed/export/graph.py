"""Write a backbone as an ONNX graph that owns its preprocessing, and prove it equal to torch."""

import logging
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnxscript import opset18

from pathembed.arrays import Pixels, Vectors
from pathembed.errors import ModelError, ParityError
from pathembed.export.backbone import Backbone
from pathembed.graphs.cleaning import clean
from pathembed.graphs.editing import save
from pathembed.repository.description import INPUT_NAME, IR_VERSION, OPSET, OUTPUT_NAME
from pathembed.repository.parity import row_cosines, tissue_like_tiles
from pathembed.repository.sessions import open_session, run_session

# As a share of a vector's length. Rounding alone gives about 1e-5.
_LARGEST_ERROR = 2e-3
_TRACED_BATCH = 2
_CHECKED_BATCHES = (1, 3, 8)


class _FromTiles(torch.nn.Module):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.network = backbone.network
        self.mean = torch.nn.Buffer(255 * torch.tensor(backbone.mean).float().view(1, 3, 1, 1))
        self.std = torch.nn.Buffer(255 * torch.tensor(backbone.std).float().view(1, 3, 1, 1))

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        # TensorRT takes uint8 only straight into a cast.
        planes = tiles.float().permute(0, 3, 1, 2)
        # Traced channels-last, a ResNet's pooling becomes a look-up of each value by its stride.
        planes = planes.contiguous()
        vectors: torch.Tensor = self.network((planes - self.mean) / self.std)
        return vectors


def _gelu(x: Any, approximate: str = "none") -> Any:
    """GELU in the order of operations that ONNX Runtime fuses into one kernel."""
    op: Any = opset18
    if approximate == "tanh":
        curve = op.Tanh(op.Mul(op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi)))
    else:
        curve = op.Erf(op.Div(x, math.sqrt(2)))
    return op.Mul(op.Mul(x, op.Add(curve, 1.0)), 0.5)


def write_graph(backbone: Backbone, path: Path) -> None:
    """Weights too large for one file go beside `path`."""
    example = torch.zeros(_TRACED_BATCH, backbone.input_px, backbone.input_px, 3, dtype=torch.uint8)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                _FromTiles(backbone).eval(),
                (example,),
                input_names=[INPUT_NAME],
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                custom_translation_table={torch.ops.aten.gelu.default: _gelu},
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error)[:1000]
        raise ModelError(f"torch cannot write {backbone.architecture} as ONNX: {cause}") from error
    assert program is not None
    program.model.ir_version = IR_VERSION
    graph = program.model.graph
    values = list(graph.initializers.values())
    for node in graph.all_nodes():
        # The exporter's notes hold stack traces, with the paths of the machine that ran it.
        node.metadata_props.clear()
        values += node.outputs
    # Values are named after operations, and a table look-up is called "embedding" too.
    for value in values:
        if value.name == OUTPUT_NAME:
            value.name = f"inner.{OUTPUT_NAME}"
    graph.outputs[0].name = OUTPUT_NAME
    clean(program.model)
    save(program.model, path)


def check_graph(backbone: Backbone, path: Path) -> tuple[int, Vectors]:
    """The output's length and each check tile's cosine to torch, or `ParityError`."""
    tiles = _check_tiles(backbone.input_px)
    normalised = ((tiles / 255 - backbone.mean) / backbone.std).astype(np.float32)
    with torch.no_grad():
        expected = backbone.network(torch.from_numpy(normalised).permute(0, 3, 1, 2)).numpy()
    if expected.ndim != 2 or not np.isfinite(expected).all():
        raise ModelError(
            f"{backbone.architecture} does not give one finite vector for each tile in torch "
            f"(shape {list(expected.shape)}). Check its weights and pooling."
        )
    session = open_session(path)
    lengths = np.linalg.norm(expected, axis=1)
    for count in _CHECKED_BATCHES:
        try:
            actual = run_session(session, tiles[:count])
        except ModelError as error:
            raise ParityError(
                f"Not published: the graph fails where torch works. {error}"
            ) from error
        errors = np.full(count, np.inf)
        if actual.shape == expected[:count].shape:
            errors = np.linalg.norm(actual - expected[:count], axis=1) / (lengths[:count] + 1e-6)
        if not errors.max() <= _LARGEST_ERROR:
            raise ParityError(
                f"Not published: on a batch of {count}, the ONNX graph of {backbone.architecture} "
                f"differs from torch by {errors.max():.2%}. Try a newer torch and onnxscript."
            )
    return expected.shape[1], np.where(lengths > 0, row_cosines(actual, expected), np.float32(1))


def _check_tiles(size_px: int) -> Pixels:
    """Tissue, noise, glass and near-black: one tile for each place in the largest batch."""
    tiles = tissue_like_tiles(max(_CHECKED_BATCHES), size_px)
    random = np.random.default_rng(0)
    for tile, (low, high) in zip(tiles[-3:], [(0, 256), (240, 256), (0, 16)], strict=True):
        tile[:] = random.integers(low, high, tile.shape)
    return tiles
