"""Users' own graphs of each kind, against the same arithmetic in NumPy."""

import logging
import os
import re
import sys
from contextlib import closing

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from onnx import helper, numpy_helper
from PIL import Image
from tritonclient.grpc import model_config_pb2

from pathembed.cli.output import printable
from pathembed.embedding.embed import embed
from pathembed.errors import ModelError, PathembedError
from pathembed.export.encoder import ensure_exported
from pathembed.export.graphs.variants import write_variant
from pathembed.export.onnx_export import export_onnx
from pathembed.export.repository.entry import list_entries, open_entry
from pathembed.export.repository.parity import row_cosines, tissue_like_tiles
from pathembed.export.repository.sessions import open_session, run_session
from pathembed.export.sources import ExportJob, Overrides, resolve
from pathembed.serving.local import open_local
from pathembed.store.collection import Collection
from tests.support.commands import finish, start
from tests.support.models import tiny_entry

SIDE, PATCH, WIDTH = 16, 4, 6
MEAN, STD = (0.7, 0.5, 0.6), (0.2, 0.3, 0.1)
STATISTICS = {"mean": MEAN, "std": STD}
RANDOM = np.random.default_rng(0)
KERNEL = RANDOM.normal(size=(WIDTH, 3, PATCH, PATCH)).astype(np.float32) / 20
LEADING = RANDOM.normal(size=(1, 3, WIDTH)).astype(np.float32)
TILES = tissue_like_tiles(5, SIDE)


def by_numpy(dtype="float32"):
    """Every output that `write_graph` offers, pooled in each way."""
    images = TILES / 1.0 if dtype == "uint8" else (TILES / 255 - MEAN) / STD
    grid = SIDE // PATCH
    cells = images.reshape(-1, grid, PATCH, grid, PATCH, 3)
    mean = np.einsum("nyaxbc,dcab->nyxd", cells, KERNEL).clip(0).mean((1, 2))
    first = LEADING[0, 0] + mean
    return {"mean": mean, "first": first, "both": np.hstack([first, 2 * mean])}


def write_graph(
    path,
    *,
    dtype="float32",
    last=False,
    batch="N",
    side=SIDE,
    opset=17,
    outputs=("vector",),
    **save,
):
    """A convolution, read as a map, a vector, or a class token, two registers and 16 patches."""
    node, fixed = helper.make_node, isinstance(batch, int)
    rows = batch if fixed else 0
    weights = {
        "kernel": KERNEL,
        "leading": np.repeat(LEADING, rows or 1, axis=0),
        "by_patch": np.array([rows, WIDTH, 16]),
        "by_token": np.array([rows, 1, WIDTH]),
        "mixing": np.ones((rows, rows), np.float32),
        "all": np.array([-1]),
        "places": np.arange(rows * WIDTH).reshape(rows, WIDTH),
        "zero": np.float32(0),
    }
    nodes = [
        # "tiles" and "embedding" are the names that an entry's graph needs for itself.
        node("Cast", ["tiles"], ["floats"], to=onnx.TensorProto.FLOAT),
        node("Transpose", ["floats"], ["planes"], perm=[0, 3, 1, 2] if last else [0, 1, 2, 3]),
        node("Conv", ["planes", "kernel"], ["embedding"], strides=[PATCH] * 2),
        node("Relu", ["embedding"], ["map"]),
        node("Transpose", ["map"], ["map_last"], perm=[0, 2, 3, 1]),
        node("GlobalAveragePool", ["map"], ["pooled"]),
        node("Flatten", ["pooled"], ["vector"]),
        node("Squeeze", ["pooled"], ["squeezed"]),
        node("Identity", ["vector"], ["logits"]),
        node("Reshape", ["pooled", "all"], ["values"]),
        node("Gather", ["values", "places"], ["view"]),
        node("Reshape", ["map", "by_patch"], ["flat"]),
        node("Transpose", ["flat"], ["patches"], perm=[0, 2, 1]),
        node("Reshape", ["vector", "by_token"], ["context"]),
        node("Mul", ["context", "zero"], ["zeros"]),
        node("Add", ["leading", "zeros"], ["repeated"]),
        node("Concat", ["leading" if fixed else "repeated", "patches"], ["joined"], axis=1),
        node("Add", ["joined", "context"], ["tokens"]),
        node("RandomUniformLike", ["vector"], ["random"]),
        node("Log", ["vector"], ["logarithm"]),
        node("Log", ["logarithm"], ["undefined"]),
    ]
    if fixed:
        # No rewriting frees the batch size of a square matrix.
        weights["identity"] = np.eye(batch, dtype=np.float32)
        nodes += [node("MatMul", ["identity", "vector"], ["stubborn"])]
        nodes += [node("MatMul", ["mixing", "vector"], ["mixed"])]
    branch = helper.make_graph(
        [node("Flatten", ["pooled"], ["inner"])],
        "branch",
        [],
        [helper.make_tensor_value_info("inner", onnx.TensorProto.FLOAT, None)],
    )
    nodes += [node("ReduceMax", ["pooled"], ["largest"], keepdims=0)]
    nodes += [node("Cast", ["largest"], ["any"], to=onnx.TensorProto.BOOL)]
    nodes += [node("If", ["any"], ["branched"], then_branch=branch, else_branch=branch)]
    if opset >= 20:
        nodes += [node("Gelu", ["zero"], ["nothing"]), node("Add", ["vector", "nothing"], ["new"])]
    needed = set(outputs)
    for it in reversed(nodes):
        needed |= set(it.input) if it.output[0] in needed else set()
    shape = [batch, side, side, 3] if last else [batch, 3, side, side]
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        [it for it in nodes if it.output[0] in needed],
        "own",
        [helper.make_tensor_value_info("tiles", kind, shape)],
        [helper.make_tensor_value_info(it, onnx.TensorProto.FLOAT, None) for it in outputs],
        [numpy_helper.from_array(it, name) for name, it in weights.items() if name in needed],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    onnx.save(onnx.shape_inference.infer_shapes(model), path, **save)
    return path


def export(path, **options):
    source = resolve(str(path)).with_overrides(Overrides.parse(**options))
    return export_onnx(ExportJob(source, path.parent / "models", if_taken="replace"))


def encode(entry):
    return run_session(open_session(entry.onnx_path), TILES)


EXTERNAL = {"save_as_external_data": True, "size_threshold": 1000, "location": "weights.bin"}
KINDS = {
    "plain": ({}, {}, "mean"),
    "channels last": ({"last": True}, {}, "mean"),
    "float16": ({"dtype": "float16"}, {}, "mean"),
    "uint8": ({"dtype": "uint8", "batch": 1}, {}, "mean"),
    "uint8, last": ({"dtype": "uint8", "last": True}, {}, "mean"),
    "any size": ({"side": "side"}, {"input_size": SIDE}, "mean"),
    "opset 9": ({"opset": 9, "outputs": ["tokens"]}, {"pooling": "cls"}, "first"),
    "opset 20": ({"opset": 20, "outputs": ["new"]}, {}, "mean"),
    "external weights": ({"opset": 13, **EXTERNAL}, {}, "mean"),
    "squeezed": ({"batch": 1, "outputs": ["squeezed"]}, {}, "mean"),
    "branch": ({"outputs": ["branched"]}, {}, "mean"),
    "view": ({"batch": 1, "outputs": ["view"]}, {}, "mean"),
    "map of one cell": ({"outputs": ["pooled"]}, {}, "mean"),
    "map": ({"outputs": ["map"]}, {"pooling": "average"}, "mean"),
    "map, last": ({"outputs": ["map_last"]}, {"pooling": "average"}, "mean"),
    "tokens of 1": ({"batch": 1, "outputs": ["tokens"]}, {"pooling": "class-and-mean"}, "both"),
    "tokens of 4": ({"batch": 4, "outputs": ["tokens"]}, {"pooling": "class-token"}, "first"),
    "the only vector": ({"outputs": ["logits", "tokens", "vector"]}, {}, "mean"),
    "named": ({"outputs": ["map", "tokens"]}, {"output": "tokens", "pooling": "cls"}, "first"),
    "loop of 1": ({"batch": 1, "outputs": ["stubborn"]}, {}, "mean"),
    "loop of 4": ({"batch": 4, "outputs": ["stubborn"], "dtype": "uint8"}, {}, "mean"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_graph_gives_its_own_vectors(kind, tmp_path, caplog):
    graph, options, pooled = KINDS[kind]
    dtype = graph.get("dtype", "float32")
    path = write_graph(tmp_path / "own.onnx", **graph)
    with caplog.at_level(logging.WARNING):
        entry = export(path, **options, **({} if dtype == "uint8" else STATISTICS))
    for file in (path, tmp_path / "weights.bin"):
        file.unlink(missing_ok=True)
    expected = by_numpy(dtype)[pooled]
    np.testing.assert_allclose(encode(entry), expected, atol=5e-3 if "16" in dtype else 1e-4)
    assert ("in a loop" in caplog.text) == kind.startswith("loop")
    model = onnx.load(entry.onnx_path)
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, [it.version for it in model.opset_import]) == (10, [18])
    assert [it.op_type for it in model.graph.node if "tiles" in it.input] == ["Cast"]
    config = (entry.path / "config.pbtxt").read_text()
    config = text_format.Parse(config, model_config_pb2.ModelConfig())
    for served, own in ((config.input, model.graph.input), (config.output, model.graph.output)):
        batch, *sizes = (it.dim_value for it in own[0].type.tensor_type.shape.dim)
        assert (own[0].name, batch, sizes) == (served[0].name, 0, served[0].dims)
    lowered = write_variant(entry, tmp_path / "fp16.onnx", precision="fp16", fused=True)
    assert row_cosines(run_session(open_session(lowered), TILES), expected).min() > 0.999


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        ({}, {"mean": None, "std": None}, "does not say how they are normalised"),
        ({}, {"std": None}, "--mean and --std"),
        ({}, {"mean": "124,116,104"}, "Divide one for 0-255 by 255"),
        ({}, {"std": "0.5,0.5"}, "three numbers"),
        ({}, {"std": 0}, "above 0"),
        ({"dtype": "uint8"}, {}, "scales them itself"),
        ({"dtype": "int64"}, {}, "not floats or uint8"),
        ({"side": "side"}, {}, "--input-size"),
        ({}, {"input_size": 32}, "takes only 16 px"),
        ({"side": "side"}, {"input_size": 2}, "fails on RGB tiles of 2 px"),
        ({}, {"pooling": "average"}, "one vector already"),
        ({}, {"pooling": "best"}, "--pooling is one of"),
        ({"outputs": ["tokens"]}, {}, "Give --pooling"),
        ({"outputs": ["map"]}, {"pooling": "cls"}, "without a class token"),
        ({"outputs": ["vector", "pooled"]}, {}, r"--output.*vector \[6\], pooled \[6\]"),
        ({"outputs": ["logits", "map"]}, {}, "--output"),
        ({}, {"output": "features"}, "No output is named"),
        ({"outputs": ["random"]}, {}, "Not published"),
        ({"outputs": ["mixed"], "batch": 4}, {}, "mix the tiles of a batch"),
        ({"outputs": ["undefined"]}, {}, "NaN"),
    ],
)
def test_what_would_give_wrong_vectors_is_refused(graph, options, message, tmp_path):
    with pytest.raises(PathembedError) as refusal:
        export(write_graph(tmp_path / "own.onnx", **graph), **STATISTICS | options)
    assert re.search(message, printable(refusal.value))
    assert list_entries(tmp_path / "models") == []


def test_damaged_and_missing_files_are_named(tmp_path):
    path = write_graph(tmp_path / "own.onnx", **EXTERNAL)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(ModelError, match=r"weights\.bin"):
        export(path, **STATISTICS)
    whole = write_graph(path).read_bytes()
    for content in (b"", b"<html>Sign in</html>", whole[: len(whole) // 2]):
        path.write_bytes(content)
        with pytest.raises(ModelError, match=r"(?s)own\.onnx is not a usable ONNX.*damaged"):
            export(path, **STATISTICS)
    with pytest.raises(ModelError, match=r"no file gone/own\.onnx"):
        ensure_exported("gone/own.onnx", tmp_path)


def test_the_fingerprint_follows_the_graph_its_weights_and_its_preprocessing(tmp_path):
    def fingerprint(path, **options):
        options = {**STATISTICS, "input_size": SIDE, "pooling": "average", **options}
        return export(path, **options).description.fingerprint

    path = write_graph(tmp_path / "own.onnx", side="side", outputs=["map"], **EXTERNAL)
    plain = fingerprint(path)
    path = path.rename(tmp_path / "moved.onnx")
    assert fingerprint(path) == plain
    changes = [{"mean": 0.5}, {"std": 0.5}, {"input_size": 32}]
    found = [plain, *(fingerprint(path, **it) for it in changes)]
    (tmp_path / "weights.bin").write_bytes((2 * KERNEL).tobytes())
    found.append(fingerprint(path))
    write_graph(path, outputs=["tokens"])
    found += [fingerprint(path), fingerprint(path, pooling="cls")]
    assert len(set(found)) == 7


def test_a_collections_source_makes_its_model_again(tmp_path):
    path = write_graph(tmp_path / "my own.onnx", outputs=["map", "tokens"])
    model = export(path, **STATISTICS, output="tokens", pooling="cls").description
    again = ensure_exported(model.source, tmp_path / "other", fingerprint=model.fingerprint)
    assert again.description == model


def test_the_graph_of_an_entry_stays_that_model(tmp_path):
    ours = tiny_entry(tmp_path / "theirs", input_px=32)
    entry = export_onnx(ExportJob(resolve(str(ours.onnx_path)), tmp_path / "models", "again"))
    assert (entry.path.name, entry.description.fingerprint) == (
        "again",
        ours.description.fingerprint,
    )
    alone, tiles = export(ours.onnx_path.rename(tmp_path / "alone.onnx")), tissue_like_tiles(3, 32)
    with closing(open_local(entry, precision="fp32")) as encoder:
        np.testing.assert_allclose(
            run_session(open_session(alone.onnx_path), tiles), encoder.encode(tiles), atol=1e-5
        )


def test_a_graph_is_wrapped_without_torch_and_embeds(tmp_path):
    path = write_graph(tmp_path / "own.onnx", batch=4, outputs=["stubborn"])
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    without_torch = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    options = ["--mean=0.7,0.5,0.6", "--std=0.2,0.3,0.1", f"--repository={tmp_path / 'models'}"]
    printed = finish(start("export", path, *options, env=without_torch))
    assert printed["fingerprint"] == open_entry(tmp_path / "models/own").description.fingerprint
    Image.fromarray(TILES[0]).save(tmp_path / "patch.png")
    options = {"repository": tmp_path / "models", "precision": "fp32", "index": False, "workers": 1}
    embed(tmp_path / "patch.png", tmp_path / "atlas", encoder="own", **options)
    collection = Collection(tmp_path / "atlas")
    (stored,) = collection.slides()
    np.testing.assert_allclose(collection.read(stored).features, by_numpy()["mean"][:1], atol=1e-4)
