"""Remove from a traced graph the work that does not change its vectors.

The result holds standard operators only, so any runtime loads it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common as passes

from pathembed.export.graphs.attention import ATTENTION, expand_attention, fuse_attention
from pathembed.export.graphs.editing import (
    Editor,
    constant,
    dims,
    only_consumer,
    operands,
    producer_of,
)
from pathembed.export.repository.sessions import open_session

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Pow", "Erf", "Tanh", "Sigmoid", "Relu")


def clean(model: ir.Model) -> None:
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    editor = Editor(model)
    _read_tiles_only_to_cast(editor)
    _fold_constants(editor)
    fuse_attention(editor)
    _separate_packed_layers(editor)
    _keep_class_token_only(editor)
    expand_attention(editor)
    _fold_scales(editor)


def _read_tiles_only_to_cast(editor: Editor) -> None:
    """Read the batch size after the first cast: TensorRT allows no other operator on uint8."""
    (tiles,) = editor.graph.inputs
    casts = [node for node in tiles.consumers() if node.op_type == "Cast"]
    for node in tiles.consumers():
        if casts and node.op_type == "Shape":
            node.replace_input_with(0, casts[0].outputs[0])
    editor.tidy()


def _fold_constants(editor: Editor) -> None:
    """Compute once what no tile affects, such as position embeddings resized to the input."""
    known = set(editor.graph.initializers.values())
    fixed = []
    for node in editor.graph:
        is_random = node.op_type.startswith("Random")
        if known.issuperset(operands(node)) and not (is_random or node.attributes.get("body")):
            fixed.append(node)
            known.update(node.outputs)
    inside = set(fixed)
    outputs = (value for node in fixed for value in node.outputs)
    results = [value for value in outputs if not inside.issuperset(value.consumers())]
    if not results:
        return
    part = ir.convenience.extract(editor.graph, [], results)
    proto = ir.to_proto(ir.Model(part, ir_version=editor.model.ir_version))
    arrays = open_session(proto.SerializeToString()).run(None, {})
    for value, array in zip(results, arrays, strict=True):
        editor.replace(value, editor.weights(array))
    editor.tidy()


@dataclass(frozen=True)
class _Linear:
    """A linear layer, `source @ weights + bias`, found in a graph."""

    source: ir.Value
    weights: NDArray[Any]
    bias: NDArray[Any] | None

    @classmethod
    def producing(cls, value: ir.Value) -> "_Linear | None":
        bias = None
        if (adding := producer_of(value, "Add")) is not None:
            value, bias = operands(adding)[0], constant(adding.inputs[1])
            if bias is None or only_consumer(value, "Add") is None:
                return None
        product = producer_of(value, "MatMul")
        weights = None if product is None else constant(product.inputs[1])
        if product is None or weights is None or weights.ndim != 2:
            return None
        fits = bias is None or bias.shape == weights.shape[1:]
        return cls(operands(product)[0], weights, bias) if fits else None

    def emit(self, editor: Editor, old: ir.Value, columns: slice, scale: Any = 1) -> None:
        """Compute `old` as these columns of the layer, times `scale`."""
        weights = editor.weights(self.weights[:, columns] * scale)
        new = editor.add("MatMul", [self.source, weights], dims(old))
        if self.bias is not None:
            new = editor.add("Add", [new, editor.weights(self.bias[columns] * scale)], dims(old))
        editor.replace(old, new)


def _separate_packed_layers(editor: Editor) -> None:
    """Split a layer that packs queries, keys and values, or SwiGLU's halves, to save a copy."""
    for node in editor.nodes("Split", "Slice"):
        packed = operands(node)[0]
        layer = _Linear.producing(packed)
        if layer is None or len(dims(packed)) != 3:
            continue
        if node.op_type == "Split" and node.attributes.get_int("axis", 0) in (-1, 2):
            widths = [dims(part)[-1] for part in node.outputs if dims(part)]
            if len(widths) == len(node.outputs) and all(isinstance(n, int) for n in widths):
                ends = np.cumsum(np.array(widths)).tolist()
                for part, start, end in zip(node.outputs, [0, *ends], ends, strict=False):
                    layer.emit(editor, part, slice(start, end))
        elif node.op_type == "Slice" and (columns := _slice_along(node, 2)):
            layer.emit(editor, node.outputs[0], columns)
    editor.tidy()


def _slice_along(node: ir.Node, axis: int) -> slice | None:
    """The span that a `Slice` takes of `[batch, tokens, channels]`, if it cuts only `axis`."""
    arguments = [constant(value) for value in node.inputs[1:]]
    numbers = [int(array.item()) for array in arguments if array is not None and array.size == 1]
    if len(numbers) != len(arguments) or len(numbers) < 3 or numbers[2] % 3 != axis:
        return None
    return slice(*numbers[:2], *numbers[3:])


def _fold_scales(editor: Editor) -> None:
    """Multiply LayerScale and attention's scale into the layer before them."""
    for node in editor.nodes("Mul"):
        scaled, scale = operands(node)[0], constant(node.inputs[1])
        layer = _Linear.producing(scaled)
        if scale is not None and scale.ndim <= 1 and layer and only_consumer(scaled, "Mul"):
            layer.emit(editor, node.outputs[0], slice(None), scale)
    editor.tidy()


def _keep_class_token_only(editor: Editor) -> None:
    """If only the class token is read, compute the last block for that token alone.

    The others are then needed only as keys and values. That saves a fifteenth of a 12-block ViT.
    """
    narrowed: set[ir.Node] = set()

    def reads_first_token(node: ir.Node, place: int) -> bool:
        if node.op_type == "Gather":
            index = constant(node.inputs[1])
            return node.attributes.get_int("axis") == 1 and index is not None and not index.any()
        return node in narrowed and place in _tokenwise_inputs(node)

    for node in reversed(editor.graph):
        output = node.outputs[0]
        if (
            len(node.outputs) == 1
            and not output.is_graph_output()
            and _tokenwise_inputs(node)
            and all(reads_first_token(*use) for use in output.uses())
        ):
            narrowed.add(node)
    # In the graph's order, so that every export writes the same file.
    places = {node: _tokenwise_inputs(node) for node in editor.graph if node in narrowed}
    for node, token_places in places.items():
        batch, _, channels = dims(node.outputs[0])
        for place in token_places:
            whole = node.inputs[place]
            assert whole is not None
            if whole.producer() not in narrowed:
                first = [editor.weights([limit]) for limit in (0, 1, 1)]
                shape = (batch, 1, dims(whole)[2])
                node.replace_input_with(place, editor.add("Slice", [whole, *first], shape))
        node.outputs[0].shape = ir.Shape((batch, 1, channels))
    editor.tidy()


def _tokenwise_inputs(node: ir.Node) -> list[int]:
    """The positions of the inputs that a node maps token by token; none if it mixes tokens."""
    shape = dims(node.outputs[0])
    if len(shape) != 3 or not isinstance(shape[1], int):
        return []
    inputs = operands(node)
    if node.op_type in _ELEMENTWISE:
        places = [place for place, value in enumerate(inputs) if dims(value)[:-1] == shape[:-1]]
        others = [constant(value) for place, value in enumerate(inputs) if place not in places]
        return places if all(value is not None and value.ndim <= 1 for value in others) else []
    by_token = (
        node.op_type == ATTENTION
        or (node.op_type == "LayerNormalization" and node.attributes.get_int("axis", -1) in (-1, 2))
        or (node.op_type == "MatMul" and len(dims(inputs[1])) == 2)
    )
    return [0] if by_token and dims(inputs[0])[:-1] == shape[:-1] else []
