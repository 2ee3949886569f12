"""An entry's graph in the form that one engine runs fastest."""

import math
from pathlib import Path

import onnx
import onnx_ir as ir

from pathembed.graphs.attention import fuse_attention
from pathembed.graphs.cleaning import clean
from pathembed.graphs.editing import (
    RUNTIME_DOMAIN,
    Editor,
    constant,
    dims,
    is_scalar,
    made_by,
    only_reader,
    operands,
    save,
)
from pathembed.graphs.precision import lower_precision
from pathembed.repository.entry import Entry


def write_form(entry: Entry, path: Path, *, precision: str = "fp32", fused: bool = False) -> Path:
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
    """A transformer convolves only once, to cut its patches."""
    nodes = onnx.load(entry.onnx_path, load_external_data=False).graph.node
    return sum(node.op_type == "Conv" for node in nodes) > 1


def _fuse_gelu(editor: Editor) -> None:
    """x (1 + erf(x / √2)) / 2 and the bias before it. The runtime's own fusion skips bf16."""
    for erf in editor.nodes("Erf"):
        dividing = made_by(erf.inputs[0], "Div")
        adding = only_reader(erf.outputs[0], "Add")
        gating = None if adding is None else only_reader(adding.outputs[0], "Mul")
        halving = None if gating is None else only_reader(gating.outputs[0], "Mul")
        if dividing is None or adding is None or gating is None or halving is None:
            continue
        biased = made_by(dividing.inputs[0], "Add")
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
