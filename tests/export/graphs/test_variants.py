"""Each form of a graph against torch. The CPU runs the very graphs that a GPU is given."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from scipy.special import erf, softmax

from pathembed.export import torch_export as exporting
from pathembed.export.graphs.attention import fuse_attention
from pathembed.export.graphs.editing import Editor
from pathembed.export.graphs.variants import lower_precision, write_variant
from pathembed.export.repository.parity import row_cosines, tissue_like_tiles
from pathembed.export.repository.sessions import open_session, run_session
from pathembed.export.sources import resolve
from pathembed.export.torch_export import publish_backbone
from pathembed.serving import engines
from pathembed.serving.local import open_local
from tests.support.fake_cuda import placement_on_cuda
from tests.support.models import tiny_entry
from tests.support.transformers import BLOCKS, KINDS, SIZE_PX, small_vit, torch_vectors

TILES = tissue_like_tiles(3, SIZE_PX)
FUSABLE = [kind for kind in KINDS if kind != "normalised keys"]
WITH_GELU = ("uni", "phikon", "dinov2")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A kind's entry and torch's vectors. Without `cleaned`, the entry is as torch traces it."""

    @cache
    def export(kind, cleaned=True):
        backbone, folder = small_vit(kind), tmp_path_factory.mktemp("vit")
        with pytest.MonkeyPatch.context() as patch:
            if not cleaned:
                patch.setattr(exporting, "clean", lambda model: None)
            entry = publish_backbone(backbone, resolve(str(folder)), folder, "vit", None)
        entry = replace(entry, description=replace(entry.description, cleaned=cleaned))
        return entry, torch_vectors(backbone, TILES)

    return export


def operators(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def readers_of_tiles(path):
    return [node.op_type for node in onnx.load(path).graph.node if "tiles" in node.input]


@pytest.mark.parametrize("kind", KINDS)
def test_an_export_is_standard_and_has_no_idle_work(exported, kind):
    entry, expected = exported(kind)
    onnx.checker.check_model(entry.onnx_path, full_check=True)
    assert [it.domain for it in onnx.load(entry.onnx_path).opset_import] == [""]
    assert readers_of_tiles(entry.onnx_path) == ["Cast"]
    found = operators(entry.onnx_path)
    assert not found.keys() & {"Where", "Resize", "Split"}
    if kind in FUSABLE:
        # Only the activation multiplies: LayerScale and attention's scale are in the weights.
        assert found["Mul"] == 2 * BLOCKS
    got = run_session(open_session(entry.onnx_path), TILES)
    np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize(("kind", "last"), [("uni", 1), ("dinov2", 1), ("virchow2", 21)])
def test_the_last_block_computes_only_the_tokens_that_are_pooled(exported, kind, last):
    graph = ir.load(exported(kind)[0].onnx_path).graph
    asking = [node.outputs[0].shape[2] for node in graph if node.op_type == "Softmax"]
    assert asking[0] >= 17 and asking[-1] == last


@pytest.mark.parametrize("kind", FUSABLE)
@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_cudas_graph_has_one_attention_node_a_block(exported, tmp_path, kind, precision):
    entry, expected = exported(kind)
    path = write_variant(entry, tmp_path / "model.onnx", precision=precision, fused=True)
    found = operators(path)
    assert found["MultiHeadAttention"] == BLOCKS
    assert found["BiasGelu"] == BLOCKS * (kind in WITH_GELU)
    assert (found["Softmax"], found["Erf"], found["Transpose"]) == (0, 0, 2)
    # Separate queries, keys and values with no mask are what flash attention asks for.
    nodes = onnx.load(path).graph.node
    assert {len(it.input) for it in nodes if it.op_type == "MultiHeadAttention"} == {3}
    got = run_session(open_session(path), TILES)
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, expected, atol=1e-4 if precision == "tf32" else 0.02)


def test_attention_of_another_kind_is_left_alone(exported, tmp_path):
    entry, expected = exported("normalised keys")
    path = write_variant(entry, tmp_path / "model.onnx", precision="fp16", fused=True)
    assert operators(path)["Softmax"] == BLOCKS
    assert row_cosines(run_session(open_session(path), TILES), expected).min() > 0.9999


@pytest.mark.parametrize(
    ("heads", "mask", "fused"),
    [
        ("[0, 2, 1, 3]", "0, 0, 0, 0", 1),
        ("[0, 2, 1, 3]", "0, 0, 0, -99", 0),
        ("[0, 1, 2, 3]", "0, 0, 0, 0", 0),
    ],
)
def test_a_real_mask_or_another_order_is_not_taken_for_plain_attention(heads, mask, fused):
    model = ir.from_onnx_text(f"""
    <ir_version: 10, opset_import: ["" : 18]>
    g (float[N, 4, 8] x) => (float[N, 4, 8] y)
    <int64[4] apart = {{-1, 4, 4, 2}}, int64[3] joined = {{-1, 4, 8}}, float[4] mask = {{{mask}}},
     float[N, 4, 4, 2] split, float[N, 4, 4, 2] q, float[N, 4, 2, 4] k, float[N, 4, 4, 2] v>
    {{
        split = Reshape(x, apart)
        q = Transpose<perm = {heads}>(split)
        k = Transpose<perm = [0, 2, 3, 1]>(split)
        v = Transpose<perm = [0, 2, 1, 3]>(split)
        scores = MatMul(q, k)
        masked = Add(scores, mask)
        shares = Softmax(masked)
        mixed = MatMul(shares, v)
        back = Transpose<perm = [0, 2, 1, 3]>(mixed)
        y = Reshape(back, joined)
    }}""")
    tokens = {"x": np.random.default_rng(0).normal(size=(3, 4, 8)).astype(np.float32)}
    before = open_session(ir.to_proto(model).SerializeToString()).run(["y"], tokens)
    fuse_attention(editor := Editor(model))
    assert len(editor.nodes("MultiHeadAttention")) == fused
    after = open_session(ir.to_proto(model).SerializeToString()).run(["y"], tokens)
    np.testing.assert_allclose(after, before, atol=1e-5)


class MultiHeadAttention(OpRun):
    op_domain = "com.microsoft"

    def _run(self, *tokens, num_heads, scale):
        q, k, v = (it.astype("f4").reshape(*it.shape[:2], num_heads, -1) for it in tokens)
        shares = softmax(np.einsum("nqhd,nkhd->nhqk", q, k) * scale, axis=-1)
        mixed = np.einsum("nhqk,nkhd->nqhd", shares, v)
        return (mixed.reshape(tokens[0].shape).astype(tokens[0].dtype),)


class BiasGelu(OpRun):
    op_domain = "com.microsoft"

    def _run(self, values, bias):
        x = values.astype("f4") + bias.astype("f4")
        return ((x * (1 + erf(x / 2**0.5)) / 2).astype(values.dtype),)


@pytest.mark.parametrize("kind", ["dinov2", "virchow2"])
def test_bf16_keeps_the_vectors_in_onnxs_own_evaluator(exported, tmp_path, kind):
    """ONNX Runtime has no bf16 on a CPU."""
    entry, expected = exported(kind)
    path = write_variant(entry, tmp_path / "model.onnx", precision="bf16", fused=True)
    graph = ir.load(path).graph
    products = [node for node in graph if node.op_type in ("MatMul", "MultiHeadAttention")]
    assert {it.dtype for node in products for it in node.inputs} == {ir.DataType.BFLOAT16}
    evaluator = ReferenceEvaluator(onnx.load(path), new_ops=[MultiHeadAttention, BiasGelu])
    (got,) = evaluator.run(None, {"tiles": TILES})
    assert got.dtype == np.float32
    assert 0.999 < row_cosines(got, expected).min() < 1 - 1e-6


def test_tensorrts_graph_is_fp16_in_itself_and_standard(exported, tmp_path):
    entry, expected = exported("dinov2")
    path = write_variant(entry, tmp_path / "model.onnx", precision="fp16")
    onnx.checker.check_model(path, full_check=True)
    products = [node for node in ir.load(path).graph if node.op_type in ("Conv", "MatMul")]
    assert {it.dtype for node in products for it in node.inputs} == {ir.DataType.FLOAT16}
    assert readers_of_tiles(path) == ["Cast"]
    assert row_cosines(run_session(open_session(path), TILES), expected).min() > 0.9999


def test_weights_beyond_fp16_stay_in_fp32(tmp_path):
    entry = tiny_entry(tmp_path, input_px=SIZE_PX)
    model = ir.load(entry.onnx_path)
    projection = model.graph.initializers["projection"]
    projection.const_value = ir.tensor(projection.const_value.numpy() * 1e7, name="projection")
    ir.save(model, entry.onnx_path)
    path = write_variant(entry, tmp_path / "fp16.onnx", precision="fp16")
    got, expected = (run_session(open_session(it), TILES) for it in (path, entry.onnx_path))
    assert row_cosines(got, expected).min() > 0.9999


@pytest.mark.parametrize("squaring", ["Pow(x, two)", "Mul(x, x)"])
def test_a_norm_of_values_whose_squares_pass_fp16_is_still_right(squaring):
    model = ir.from_onnx_text(f"""
    <ir_version: 10, opset_import: ["" : 18]>
    g (float[1, 2] given) => (float[1, 2] y)
    <float[2, 2] weights = {{100, 0, 0, 100}}, float two = {{2}}, float[1, 2] x,
     float[1, 2] squares, float[1, 1] mean, float[1, 1] length>
    {{
        x = MatMul(given, weights)
        squares = {squaring}
        mean = ReduceMean(squares)
        length = Sqrt(mean)
        y = Div(x, length)
    }}""")
    lower_precision(Editor(model), "fp16")
    (got,) = ReferenceEvaluator(ir.to_proto(model)).run(None, {"given": np.float32([[1, 7]])})
    np.testing.assert_allclose(got, [[0.2, 1.4]], rtol=1e-3)


def test_a_graph_that_was_exported_uncleaned_is_cleaned_on_loading(exported, tmp_path):
    entry, expected = exported("dinov2", cleaned=False)
    stored = entry.onnx_path.read_bytes()
    assert "Shape" in readers_of_tiles(entry.onnx_path)
    forms = [
        write_variant(it, tmp_path / f"{number}.onnx", precision="fp16", fused=True)
        for number, it in enumerate([entry, exported("dinov2")[0]])
    ]
    assert operators(forms[0]) == operators(forms[1])
    assert readers_of_tiles(forms[0]) == ["Cast"]
    with closing(open_local(entry, device="cpu", precision="fp32", job_tiles=300)) as encoder:
        assert (encoder.runtime == "openvino") == engines.has_openvino()
        np.testing.assert_allclose(encoder.encode(TILES), expected, atol=1e-4)
    assert entry.onnx_path.read_bytes() == stored


@pytest.mark.parametrize("kind", ["dinov2", "virchow2"])
def test_the_cuda_provider_takes_our_options_and_every_node(exported, tmp_path, kind):
    placed = placement_on_cuda(exported(kind)[0], ["fp16", "bf16", "tf32", "fp32"], tmp_path)
    for precision, (nodes, options) in placed.items():
        assert not [name for name in nodes if name.startswith("Memcpy")], precision
        assert nodes.count("MultiHeadAttention") == BLOCKS * (precision != "fp32")
        assert "SkipLayerNormalization" not in nodes
        assert options["use_tf32"] == ("0" if precision == "fp32" else "1")
        assert options["cudnn_conv_algo_search"] == "HEURISTIC"
