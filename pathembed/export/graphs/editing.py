"""Load, inspect, change and save an ONNX graph."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray
from onnx_ir.passes import common as passes

from pathembed.errors import ModelError
from pathembed.export.repository.description import IR_VERSION, OPSET

RUNTIME_DOMAIN = "com.microsoft"
"""Operators that only ONNX Runtime has."""
Dims = Sequence[int | ir.SymbolicDim]
ONE_FILE_BYTES = 1_500_000_000
"""Weights above this size go into a file beside the graph."""
# Shape inference needs the values of small tensors, and cannot read them from another file.
_SMALL_BYTES = 1024


def constant(value: ir.Value | None) -> NDArray[Any] | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def is_scalar(value: ir.Value | None, expected: float) -> bool:
    array = constant(value)
    return (
        array is not None and array.size == 1 and math.isclose(array.item(), expected, rel_tol=1e-6)
    )


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def producer_of(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types else None


def only_consumer(value: ir.Value, *op_types: str) -> ir.Node | None:
    readers = value.consumers()
    alone = len(readers) == 1 and not value.is_graph_output()
    return readers[0] if alone and readers[0].op_type in op_types else None


def dims(value: ir.Value) -> Dims:
    """A value's dimensions, in which the batch is a symbol. An unknown shape has none."""
    return () if value.shape is None else tuple(value.shape)


class Editor:
    """Adds nodes to a graph, in any order. `tidy` sorts them, and drops what they replaced."""

    def __init__(self, model: ir.Model) -> None:
        self.model, self.graph = model, model.graph
        self._names = {value.name for node in self.graph.all_nodes() for value in node.outputs}
        self._names |= self.graph.initializers.keys()

    def nodes(self, *op_types: str) -> list[ir.Node]:
        return [node for node in self.graph if node.op_type in op_types]

    def weights(self, array: ArrayLike) -> ir.Value:
        name = self._new_name("weights")
        tensor = ir.tensor(np.array(array, order="C", copy=None), name=name)
        value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def add(
        self,
        op_type: str,
        inputs: Sequence[ir.Value],
        shape: Dims,
        *,
        domain: str = "",
        **attributes: Any,
    ) -> ir.Value:
        """Add a node with one output, which has the type of its first input."""
        name = self._new_name(op_type.lower())
        output = ir.Value(name=name, shape=ir.Shape(shape) if shape else None)
        if dtype := inputs[0].dtype:
            output.dtype = dtype
        self.graph.append(
            ir.node(op_type, inputs, attributes, domain=domain, outputs=[output], name=name)
        )
        if domain:
            self.graph.opset_imports[domain] = 1
        return output

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        if old.is_graph_output():
            old.name, new.name = new.name, old.name
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def tidy(self) -> None:
        self.graph.sort()
        passes.RemoveUnusedNodesPass()(self.model)
        passes.RemoveUnusedOpsetsPass()(self.model)

    def _new_name(self, stem: str) -> str:
        number = len(self._names)
        while (name := f"{stem}.{number}") in self._names:
            number += 1
        self._names.add(name)
        return name


def save(model: ir.Model, path: Path) -> None:
    """Save a model, with its weights beside `path` if they are too large for one file."""
    tensors = (value.const_value for value in model.graph.initializers.values())
    large = sum(tensor.nbytes for tensor in tensors if tensor is not None) > ONE_FILE_BYTES
    if not large:
        ir.external_data.load_to_model(model)
    ir.save(model, path, external_data=f"{path.name}.data" if large else None)


def load_graph(path: Path) -> ir.Model:
    """Load another tool's model, with its functions inlined and no weights among its inputs."""
    model = ir.load(path)
    passes.InlinePass()(model)
    passes.RemoveInitializersFromInputsPass()(model)
    for value in model.graph.initializers.values():
        tensor = value.const_value
        if isinstance(tensor, ir.ExternalTensor) and tensor.nbytes <= _SMALL_BYTES:
            value.const_value = ir.tensor(tensor.numpy().copy(), name=value.name)
    imports = model.graph.opset_imports
    imports[""] = imports.pop("ai.onnx", imports.get("", OPSET))
    model.ir_version = max(model.ir_version, IR_VERSION)
    return model


def opset_of(model: ir.Model) -> int:
    return model.graph.opset_imports[""]


def files_of(path: Path) -> list[Path]:
    """The graph's file, and those in which it keeps weights."""
    graph = ir.load(path).graph
    nodes = list(graph.all_nodes())
    graphs = dict.fromkeys([graph, *(node.graph for node in nodes if node.graph is not None)])
    tensors = [value.const_value for part in graphs for value in part.initializers.values()]
    tensors += [attribute.value for node in nodes for attribute in node.attributes.values()]
    external = (tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor))
    return [path, *sorted({path.parent / tensor.location for tensor in external})]


def convert_opset(model: ir.Model, folder: Path) -> ir.Model:
    """Convert a model to the opset and IR version of every entry. `folder` holds its weights."""
    if opset_of(model) != OPSET:
        try:
            proto = _inline_newer_operators(ir.to_proto(model))
            model = ir.from_proto(onnx.version_converter.convert_version(proto, OPSET))
        except Exception as error:  # The converter's errors have no base class of their own.
            raise ModelError(
                f"The graph cannot be converted from opset {opset_of(model)} to {OPSET}. Export it "
                f"again with opset {OPSET}. {error}"
            ) from error
        ir.external_data.set_base_dir(model.graph, folder)
    model.ir_version = IR_VERSION
    return model


def _inline_newer_operators(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Replace operators that our opset lacks, such as Gelu, by their standard definitions."""
    used = {node.op_type for node in proto.graph.node if not node.domain}
    newer = [("", op_type) for op_type in used if not onnx.defs.has(op_type, OPSET, "")]
    if not newer:
        return proto
    typed = onnx.shape_inference.infer_shapes(proto)
    return onnx.inliner.inline_selected_functions(typed, newer, inline_schema_functions=True)
