"""A real but very cheap repository entry, built without torch."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from pathembed.export.repository.description import IR_VERSION, OPSET, ModelDescription, fingerprint
from pathembed.export.repository.entry import publish, record_checksums, staging

CHANNELS = 8
GRID = 8
MEAN, STD = (0.7, 0.55, 0.7), (0.25, 0.25, 0.25)


def tiny_entry(repository, name="tiny", *, seed=0, input_px=224, dim=32):
    """Publish a one-convolution encoder whose vectors follow a tile's colour and layout."""
    random = np.random.default_rng(seed)
    cell_px = input_px // 4 // GRID
    features = CHANNELS * (input_px // 4 // cell_px) ** 2
    weights = {
        "mean": 255 * np.reshape(MEAN, (1, 3, 1, 1)),
        "std": 255 * np.reshape(STD, (1, 3, 1, 1)),
        "kernel": random.normal(size=(CHANNELS, 3, 1, 1)) * np.ones((4, 4)) / 32,
        # Most of a tile's mean colour is removed, or all tissue would look alike.
        "colour_removed": np.array(0.7),
        "projection": random.normal(size=(features, dim)) / features**0.5,
    }
    weights = {key: value.astype(np.float32) for key, value in weights.items()}
    node, cell = helper.make_node, [cell_px, cell_px]
    graph = helper.make_graph(
        [
            node("Cast", ["tiles"], ["floats"], to=TensorProto.FLOAT),
            node("Transpose", ["floats"], ["planes"], perm=[0, 3, 1, 2]),
            node("Sub", ["planes", "mean"], ["centred"]),
            node("Div", ["centred", "std"], ["scaled"]),
            node("Conv", ["scaled", "kernel"], ["filtered"], strides=[4, 4]),
            node("Tanh", ["filtered"], ["active"]),
            node("AveragePool", ["active"], ["cells"], kernel_shape=cell, strides=cell),
            node("GlobalAveragePool", ["cells"], ["colour"]),
            node("Mul", ["colour", "colour_removed"], ["removed"]),
            node("Sub", ["cells", "removed"], ["layout"]),
            node("Flatten", ["layout"], ["flat"]),
            node("MatMul", ["flat", "projection"], ["embedding"]),
        ],
        "tiny",
        [helper.make_tensor_value_info("tiles", TensorProto.UINT8, ["N", input_px, input_px, 3])],
        [helper.make_tensor_value_info("embedding", TensorProto.FLOAT, ["N", dim])],
        [numpy_helper.from_array(value, key) for key, value in weights.items()],
    )
    model = helper.make_model(
        graph, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)]
    )
    description = ModelDescription(
        name=name,
        source=name,
        revision=None,
        fingerprint=fingerprint(weights.values(), {"input_px": input_px}),
        input_px=input_px,
        dim=dim,
        mean=MEAN,
        std=STD,
        pooling="grid",
        licence="cc0-1.0",
    )
    with staging(repository) as onnx_path:
        onnx.save(onnx.shape_inference.infer_shapes(model), onnx_path)
        return publish(onnx_path, description)


def edit_weights(entry, **edits):
    model = onnx.load(entry.onnx_path)
    for tensor in model.graph.initializer:
        if tensor.name in edits:
            values = edits[tensor.name](onnx.numpy_helper.to_array(tensor))
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    onnx.save(model, entry.onnx_path)
    record_checksums(entry.path)
