"""Variants of an entry's graph for one engine: with fused operators, or in fp16 or bf16.

Each still takes uint8 tiles and returns float32 vectors.
"""

import math
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from pathembed.export.graphs.attention import ATTENTION, fuse_attention
from pathembed.export.graphs.cleaning import clean
from pathembed.export.graphs.editing import (
    RUNTIME_DOMAIN,
    Editor,
    constant,
    dims,
    is_scalar,
    only_consumer,
    operands,
    producer_of,
    save,
)
from pathembed.export.repository.entry import Entry

_FLOAT = ir.DataType.FLOAT
_TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
# Operators with a CUDA kernel for the type at opset 18. All others stay in fp32.
_PRODUCTS = {"bf16": {"MatMul", "Gemm", ATTENTION}, "fp16": {"MatMul", "Gemm", ATTENTION, "Conv"}}
_EITHER = {
    *("Add", "Sub", "Mul", "Div", "Relu", "Sigmoid", "BiasGelu", "LayerNormalization", "Softmax"),
    *("Reshape", "Transpose", "Concat", "Slice", "Split", "Gather", "Squeeze", "Unsqueeze"),
}
_FOLLOWERS = {
    "bf16": _EITHER,
    "fp16": {
        *_EITHER,
        *("Erf", "Tanh", "Pow", "Clip", "HardSigmoid", "BatchNormalization", "Flatten", "Pad"),
        *("MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean"),
    },
}


def write_variant(
    entry: Entry, path: Path, *, precision: str = "fp32", fused: bool = False
) -> Path:
    """Write the cleaned graph, in fp16 or bf16 if that is its `precision`.

    `fused` is for ONNX Runtime on CUDA, which does not find a ViT's attention by itself. TensorRT
    and OpenVINO do, and do not know the fused operators.
    """
    model = ir.load(entry.onnx_path)
    if not entry.description.cleaned:
        clean(model)
    editor = Editor(model)
    if fused:
        fuse_attention(editor)
        _fuse_gelu(editor)
    if precision in ("fp16", "bf16"):
        lower_precision(editor, precision)
    save(model, path)
    return path


def is_convolutional(entry: Entry) -> bool:
    """Whether it convolves more than once. A transformer does so only to cut its patches."""
    nodes = onnx.load(entry.onnx_path, load_external_data=False).graph.node
    return sum(node.op_type == "Conv" for node in nodes) > 1


def _fuse_gelu(editor: Editor) -> None:
    """Fuse x (1 + erf(x / √2)) / 2 with the bias before it. The runtime's own fusion skips bf16."""
    for erf in editor.nodes("Erf"):
        dividing = producer_of(erf.inputs[0], "Div")
        adding = only_consumer(erf.outputs[0], "Add")
        gating = None if adding is None else only_consumer(adding.outputs[0], "Mul")
        halving = None if gating is None else only_consumer(gating.outputs[0], "Mul")
        if dividing is None or adding is None or gating is None or halving is None:
            continue
        biased = producer_of(dividing.inputs[0], "Add")
        bias = None if biased is None else constant(biased.inputs[1])
        if (
            biased is not None
            and bias is not None
            and bias.shape == dims(biased.outputs[0])[-1:]
            and gating.inputs[0] is biased.outputs[0]
            and is_scalar(dividing.inputs[1], math.sqrt(2))
            and is_scalar(adding.inputs[1], 1)
            and is_scalar(halving.inputs[1], 0.5)
        ):
            shape = dims(halving.outputs[0])
            fused = editor.add("BiasGelu", operands(biased), shape, domain=RUNTIME_DOMAIN)
            editor.replace(halving.outputs[0], fused)
    editor.tidy()


def lower_precision(editor: Editor, precision: str) -> None:
    """Compute products in `precision`, and also the nodes after them that have a kernel for it."""
    low = _TYPES[precision]
    if any(value.dtype == low for node in editor.graph for value in node.outputs):
        return  # A user's own graph has already chosen where to use this precision.
    converted: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}

    def as_type(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype not in (_FLOAT, low) or value.dtype == dtype:
            return value
        if (value, dtype) not in converted:
            if (array := constant(value)) is not None:
                converted[value, dtype] = editor.weights(array.astype(dtype.numpy()))
            else:
                converted[value, dtype] = editor.add("Cast", [value], dims(value), to=int(dtype))
                converted[value, dtype].dtype = dtype
        return converted[value, dtype]

    for node in list(editor.graph):
        inputs = {place: value for place, value in enumerate(node.inputs) if value is not None}
        if node.op_type == "Cast":
            # fp16 holds every grey level, and their normalised values closely enough.
            if precision == "fp16" and inputs[0].is_graph_input():
                node.attributes["to"], node.outputs[0].dtype = ir.AttrInt64("to", int(low)), low
            continue
        follows = node.op_type in _FOLLOWERS[precision] and any(
            value.dtype == low for value in inputs.values()
        )
        lowered = (follows or node.op_type in _PRODUCTS[precision]) and (
            precision == "bf16" or (all(map(_fits_fp16, inputs.values())) and not _is_square(node))
        )
        if node.op_type != "Shape":
            for place, value in inputs.items():
                node.replace_input_with(place, as_type(value, low if lowered else _FLOAT))
        for output in node.outputs:
            if lowered and output.dtype == _FLOAT:
                output.dtype = low
    # Branches and loops stay in fp32, and read values without listing them as inputs.
    for node in [node for node in editor.graph.all_nodes() if node.graph is not editor.graph]:
        for place, read in enumerate(node.inputs):
            if read is not None and read.graph is editor.graph and not read.is_initializer():
                node.replace_input_with(place, as_type(read, _FLOAT))
    vectors = editor.graph.outputs[0]
    editor.graph.outputs[0] = widened = as_type(vectors, _FLOAT)
    vectors.name, widened.name = widened.name, vectors.name
    editor.tidy()


def _is_square(node: ir.Node) -> bool:
    """Whether a node squares its input, which must not be done in fp16.

    A norm divides by its squares, so their overflow gives zeros that no later check notices. GELU's
    cube is harmless, as it only saturates a tanh.
    """
    if node.op_type == "Pow":
        return not is_scalar(node.inputs[1], 3)
    return node.op_type == "Mul" and node.inputs[0] is node.inputs[1]


def _fits_fp16(value: ir.Value) -> bool:
    array = constant(value)
    if array is None or value.dtype != _FLOAT:
        return True
    return bool(np.abs(array).max(initial=0) <= np.finfo(np.float16).max)
