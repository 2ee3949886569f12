"""Put preprocessing before a user's ONNX graph and pooling after it, and free its batch size."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common as passes

from pathembed.export.catalogue import AVERAGE, CLASS_TOKEN
from pathembed.export.graphs.editing import Editor, constant, is_scalar, operands, producer_of
from pathembed.export.readout import OWN_POOLING, Readout
from pathembed.export.repository.description import INPUT_NAME, OUTPUT_NAME
from pathembed.support.arrays import Pixels

_FLOAT = ir.DataType.FLOAT


@dataclass(frozen=True, kw_only=True)
class InputSpec:
    """How tiles become the graph's input. `batch` is a size that it is known to take."""

    name: str
    dtype: str
    channels_last: bool
    batch: int
    input_px: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def grey_levels(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The mean and the deviation on the scale of uint8."""
        mean, std = (255 * np.array([self.mean, self.std])).astype(np.float32)
        return mean, std

    def inputs_for(self, tiles: Pixels) -> dict[str, NDArray[Any]]:
        mean, std = self.grey_levels()
        images = tiles if self.dtype == "uint8" else ((tiles - mean) / std).astype(self.dtype)
        return {self.name: images if self.channels_last else images.transpose(0, 3, 1, 2)}


def wrap(
    model: ir.Model, spec: InputSpec, readout: Readout, rebatch: Callable[[Editor], None]
) -> None:
    """Make a model take uint8 tiles and give float32 vectors.

    `rebatch` frees its batch size, in a graph whose input is read by one `Cast` and whose output is
    `[batch, dim]`.
    """
    graph = model.graph
    (images,) = graph.inputs
    features = next(value for value in graph.outputs if value.name == readout.output)
    # A prefix keeps the graph's own names apart from ours.
    for part in model.graphs():
        outputs = (value for node in part for value in node.outputs)
        for value in dict.fromkeys([*part.inputs, *part.initializers.values(), *outputs]):
            value.name = value.name and f"model/{value.name}"
        for node in part:
            node.name = node.name and f"model/{node.name}"
    editor = Editor(model)
    shape = ir.Shape(["batch", spec.input_px, spec.input_px, 3])
    tiles = ir.Value(name=INPUT_NAME, type=ir.TensorType(ir.DataType.UINT8), shape=shape)
    graph.outputs.clear()
    graph.outputs.append(_add_pooling(editor, features, readout))
    images.replace_all_uses_with(_add_preprocessing(editor, tiles, spec))
    graph.inputs[0] = tiles
    editor.tidy()
    rebatch(editor)
    editor.tidy()
    _infer_shapes_afresh(model)
    vectors = graph.outputs[0]
    vectors.name, vectors.type = OUTPUT_NAME, ir.TensorType(_FLOAT)
    vectors.shape = ir.Shape(["batch", readout.dim])


def _cast(editor: Editor, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    result = editor.add("Cast", [value], (), to=int(dtype))
    result.dtype = dtype
    return result


def _add_preprocessing(editor: Editor, tiles: ir.Value, spec: InputSpec) -> ir.Value:
    # TensorRT takes uint8 only straight into a cast.
    images = _cast(editor, tiles, _FLOAT)
    if not spec.channels_last:
        images = editor.add("Transpose", [images], (), perm=(0, 3, 1, 2))
    if spec.dtype != "uint8":
        shape = (3,) if spec.channels_last else (3, 1, 1)
        mean, std = (editor.weights(levels.reshape(shape)) for levels in spec.grey_levels())
        images = editor.add("Div", [editor.add("Sub", [images, mean], ()), std], ())
    dtype = ir.DataType.from_numpy(np.dtype(spec.dtype))
    return images if dtype == _FLOAT else _cast(editor, images, dtype)


def _add_pooling(editor: Editor, features: ir.Value, readout: Readout) -> ir.Value:
    floats = _cast(editor, features, _FLOAT)
    rows = editor.add("Reshape", [floats, editor.weights([-1, *readout.shape])], ())
    if readout.pooling == OWN_POOLING:
        return rows
    first = editor.add("Gather", [rows, editor.weights(0)], (), axis=1)
    span = (readout.first_patch, readout.shape[readout.axis - 1], readout.axis)
    start, end, axis = (editor.weights([number]) for number in span)
    patches = editor.add("Slice", [rows, start, end, axis], ())
    mean = editor.add("ReduceMean", [patches, axis], (), keepdims=0)
    both = editor.add("Concat", [first, mean], (), axis=1)
    return {CLASS_TOKEN: first, AVERAGE: mean}.get(readout.pooling, both)


def _infer_shapes_afresh(model: ir.Model) -> None:
    """Drop the recorded shapes, which may hold the old batch size, and infer them again."""
    for part in model.graphs():
        for node in part:
            # An exporter's notes hold stack traces, with the paths of the machine that ran it.
            node.metadata_props.clear()
            node.doc_string = None
            for value in node.outputs:
                value.shape = None
                if not value.is_graph_output():
                    value.type = None
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)


def free_batch(editor: Editor, batch: int) -> None:
    """Rewrite the places where tracing commonly leaves the batch size. Check the result.

    They are the first number of a `Reshape`, a class token that was copied for each tile, and
    the look-up of each value that torch writes for a view.
    """
    varying = set(editor.graph.inputs)
    for node in list(editor.graph):
        inputs = operands(node)
        of_tiles = [value for value in inputs if value in varying]
        if not of_tiles or node.op_type == "Shape":
            continue
        varying.update(node.outputs)
        if node.op_type == "Reshape":
            _free_reshape(editor, node, batch)
        elif node.op_type == "Gather":
            _free_view(editor, node, batch)
        elif node.op_type == "Concat" and node.attributes.get_int("axis") != 0:
            for place, value in enumerate(inputs):
                if value not in varying:
                    node.replace_input_with(place, _for_each_tile(editor, value, of_tiles[0]))


def _free_reshape(editor: Editor, node: ir.Node, batch: int) -> None:
    shape = constant(node.inputs[1])
    if shape is None or not shape.size:
        return
    if -1 not in shape and shape[0] > 0 and shape[0] % batch == 0:
        node.replace_input_with(1, editor.weights(np.array([-1, *shape[1:]])))
    elif shape[0] == batch:
        node.replace_input_with(1, editor.weights(np.array([0, *shape[1:]])))
        node.attributes.pop("allowzero", None)  # A 0 then stands for the input's own size.


def _free_view(editor: Editor, node: ir.Node, batch: int) -> None:
    values, places = operands(node)[0], constant(node.inputs[1])
    flattening = producer_of(values, "Reshape")
    if flattening is None or places is None or not is_scalar(flattening.inputs[1], -1):
        return
    if places.shape[:1] == (batch,) and np.array_equal(places.ravel(), np.arange(places.size)):
        shape = editor.weights([-1, *places.shape[1:]])
        editor.replace(node.outputs[0], editor.add("Reshape", [values, shape], ()))


def _for_each_tile(editor: Editor, fixed: ir.Value, tiles: ir.Value) -> ir.Value:
    first = editor.add("Gather", [fixed, editor.weights([0])], ())
    sizes = [editor.add("Shape", [tiles], (), end=1), editor.add("Shape", [first], (), start=1)]
    return editor.add("Expand", [first, editor.add("Concat", sizes, (), axis=0)], ())


def loop_over_batches(editor: Editor, batch: int, dim: int) -> None:
    """Run the graph unchanged on `batch` tiles at a time. Tiles repeat to fill the last batch."""
    graph = editor.graph
    (cast,) = graph.inputs[0].consumers()
    floats, vectors = cast.outputs[0], graph.outputs.pop()
    one_batch = ir.Value(name=f"{floats.name}.batch", type=floats.type)
    floats.replace_all_uses_with(one_batch)
    nodes = [node for node in graph if node is not cast]
    graph.remove(nodes)
    body = ir.Graph([one_batch], [vectors], nodes=nodes, name="one_batch")

    def add(op_type: str, *inputs: ir.Value | int | list[int]) -> ir.Value:
        values = [arg if isinstance(arg, ir.Value) else editor.weights(arg) for arg in inputs]
        return editor.add(op_type, values, ())

    count = add("Gather", add("Shape", floats), 0)
    filled = add("Mul", add("Div", add("Add", count, batch - 1), batch), batch)
    rows = add("Reshape", add("Mod", add("Range", 0, filled, 1), count), [-1, batch])
    results = editor.add("Scan", [add("Gather", floats, rows)], (), body=body, num_scan_inputs=1)
    graph.outputs.append(
        add("Gather", add("Reshape", results, [-1, dim]), add("Range", 0, count, 1))
    )
