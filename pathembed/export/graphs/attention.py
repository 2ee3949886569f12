"""Fuse attention into one node, and expand it into the operators that every runtime knows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from pathembed.export.graphs.editing import (
    RUNTIME_DOMAIN,
    Editor,
    constant,
    dims,
    only_consumer,
    operands,
    producer_of,
)

ATTENTION = "MultiHeadAttention"
_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Identity")
_MOVES = (*_RESHAPES, "Transpose", "Slice", "Split", "Gather")
# From [batch, tokens, heads, head size] to the operands of the two products.
_BY_HEAD, _KEYS_BY_HEAD = (0, 2, 1, 3), (0, 2, 3, 1)


@dataclass(frozen=True)
class _Operand:
    """Queries, keys or values: part `part` of `parts` along the channels of `tokens`."""

    tokens: ir.Value
    part: int
    parts: int
    heads: int
    scale: float


def fuse_attention(editor: Editor) -> None:
    """Replace each softmax(QKᵀ)V by one node on `[batch, tokens, channels]`.

    Attention with a bias, rotated keys or windows is left as it is.
    """
    for softmax in editor.nodes("Softmax"):
        _fuse(editor, softmax)
    editor.tidy()


def expand_attention(editor: Editor) -> None:
    """Undo `fuse_attention`, in the form that TensorRT and OpenVINO fuse by themselves."""
    for node in editor.nodes(ATTENTION):
        _expand(editor, node)
    editor.tidy()


def _expand(editor: Editor, node: ir.Node) -> None:
    queries, keys, values = operands(node)
    heads = node.attributes["num_heads"].as_int()
    batch, query_count, channels = dims(queries)
    assert isinstance(query_count, int) and isinstance(channels, int)

    def by_head(tokens: ir.Value) -> ir.Value:
        shape = (batch, dims(tokens)[1], heads, channels // heads)
        split = editor.add("Reshape", [tokens, editor.weights(np.array([-1, *shape[1:]]))], shape)
        return editor.add("Transpose", [split], [shape[axis] for axis in _BY_HEAD], perm=_BY_HEAD)

    # The scale comes before the product, which could otherwise overflow fp16.
    scale = editor.weights(np.float32(node.attributes["scale"].as_float()))
    queries = by_head(editor.add("Mul", [queries, scale], dims(queries)))
    pairs = (batch, heads, query_count, dims(keys)[1])
    # Keys are transposed twice: OpenVINO folds the second into the product, and is slow at one.
    transposed = (batch, heads, channels // heads, dims(keys)[1])
    keys = editor.add("Transpose", [by_head(keys)], transposed, perm=(0, 1, 3, 2))
    scores = editor.add("MatMul", [queries, keys], pairs)
    probabilities = editor.add("Softmax", [scores], pairs, axis=-1)
    mixed = editor.add("MatMul", [probabilities, by_head(values)], dims(queries))
    by_token = (batch, query_count, heads, channels // heads)
    mixed = editor.add("Transpose", [mixed], by_token, perm=_BY_HEAD)
    joined = editor.weights([-1, query_count, channels])
    editor.replace(node.outputs[0], editor.add("Reshape", [mixed, joined], dims(node.outputs[0])))


def _fuse(editor: Editor, softmax: ir.Node) -> None:
    scores, scale = _strip_scale(operands(softmax)[0])
    product = producer_of(scores, "MatMul")
    mixing = only_consumer(softmax.outputs[0], "MatMul")
    if product is None or mixing is None or softmax.attributes.get_int("axis", -1) not in (-1, 3):
        return
    by_token = only_consumer(mixing.outputs[0], "Transpose")
    if by_token is None or tuple(by_token.attributes.get_ints("perm", ())) != _BY_HEAD:
        return
    joining = only_consumer(by_token.outputs[0], "Reshape")
    queries = _trace_operand(operands(product)[0], _BY_HEAD)
    keys = _trace_operand(operands(product)[1], _KEYS_BY_HEAD)
    values = _trace_operand(operands(mixing)[1], _BY_HEAD)
    if joining is None or not (queries and keys and values) or values.scale != 1:
        return
    shapes = [_part_shape(operand) for operand in (queries, keys, values)]
    if shapes[0] != dims(joining.outputs[0]) or len({shape[::2] for shape in shapes}) > 1:
        return
    fused = editor.add(
        ATTENTION,
        [_slice_part(editor, operand) for operand in (queries, keys, values)],
        shapes[0],
        domain=RUNTIME_DOMAIN,
        num_heads=queries.heads,
        scale=scale * queries.scale * keys.scale,
    )
    editor.replace(joining.outputs[0], fused)


def _strip_scale(value: ir.Value) -> tuple[ir.Value, float]:
    """Skip constant factors and masks of zeros. Return the value below, and the whole factor."""
    scale = 1.0
    while (node := producer_of(value, "Mul", "Div", "Add")) is not None:
        first, second = operands(node)
        number = _filled_with(second)
        if number is None or (number == 0) != (node.op_type == "Add"):
            break
        scale *= {"Mul": number, "Div": 1 / (number or 1), "Add": 1}[node.op_type]
        value = first
    return value, scale


def _filled_with(value: ir.Value) -> float | None:
    """The one number that a tensor holds everywhere, whatever the tiles are."""
    if (array := constant(value)) is not None:
        return float(array.flat[0]) if array.size and (array == array.flat[0]).all() else None
    if (node := producer_of(value, "Expand")) is not None:
        return _filled_with(operands(node)[0])
    if (node := producer_of(value, "Where")) is not None:
        condition, chosen, otherwise = operands(node)
        holds = _filled_with(condition)
        return None if holds is None else _filled_with(chosen if holds else otherwise)
    return None


def _trace_operand(value: ir.Value, order: tuple[int, ...]) -> _Operand | None:
    """Find the tokens from which an operand of attention was split, or None.

    Libraries split tokens into heads in many ways, so the steps are replayed on indices.
    """
    moves: list[ir.Value] = []
    value, scale = _strip_scale(value)
    while len(dims(value)) != 3:
        if (node := producer_of(value, *_MOVES)) is None:
            return None
        moves.append(value)
        value, factor = _strip_scale(operands(node)[0])
        scale *= factor
    batch, *sizes = dims(value)
    if isinstance(batch, int) or not all(isinstance(size, int) for size in sizes):
        return None
    shape = _example_shape(value)
    places = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    moved = places
    try:
        for step in reversed(moves):
            moved = _replay(moved, step)
        moved = moved.transpose(np.argsort(order))
        heads, moved = moved.shape[2], moved.reshape(*shape[:2], -1)
        parts = np.split(places, shape[2] // moved.shape[2], axis=2)
    except (ValueError, TypeError, IndexError, ZeroDivisionError):
        return None
    found = (number for number, part in enumerate(parts) if np.array_equal(part, moved))
    return next((_Operand(value, number, len(parts), heads, scale) for number in found), None)


def _example_shape(value: ir.Value) -> list[int]:
    """The value's shape for a batch of two tiles."""
    return [size if isinstance(size, int) else 2 for size in dims(value)]


def _replay(array: NDArray[Any], output: ir.Value) -> NDArray[Any]:
    """Apply to `array` the node that produces `output`."""
    node = output.producer()
    assert node is not None
    arguments: list[Any] = [constant(value) for value in node.inputs[1:]]
    axis = node.attributes.get_int("axis", 0)
    if node.op_type == "Transpose":
        array = array.transpose(node.attributes.get_ints("perm"))
    elif node.op_type == "Gather":
        array = array.take(arguments[0], axis)
    elif node.op_type == "Split":
        ends = np.cumsum([_example_shape(part)[axis] for part in node.outputs])
        array = np.split(array, ends, axis)[node.outputs.index(output)]
    elif node.op_type == "Slice":
        (start,), (stop,), (axis,), *step = arguments
        span = slice(start, stop, step[0].item() if step and step[0] is not None else 1)
        array = array.take(np.arange(array.shape[axis])[span], axis)
    return array.reshape(_example_shape(output))


def _part_shape(operand: _Operand) -> tuple[int | ir.SymbolicDim, ...]:
    return (*dims(operand.tokens)[:2], _example_shape(operand.tokens)[2] // operand.parts)


def _slice_part(editor: Editor, operand: _Operand) -> ir.Value:
    if operand.parts == 1:
        return operand.tokens
    width = _example_shape(operand.tokens)[2] // operand.parts
    limits = (operand.part * width, (operand.part + 1) * width, 2)
    arguments = [editor.weights([limit]) for limit in limits]
    return editor.add("Slice", [operand.tokens, *arguments], _part_shape(operand))
