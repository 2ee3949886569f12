"""Export a torch model as an ONNX graph that includes its preprocessing. This imports torch."""

import copy
import logging
import math
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset18
from timm.layers.config import set_fused_attn

from pathembed.errors import Message, ModelError, UsageError
from pathembed.export.backbone import Backbone
from pathembed.export.catalogue import Blueprint
from pathembed.export.graphs.cleaning import clean
from pathembed.export.graphs.editing import files_of, load_graph, save
from pathembed.export.loading import load_source
from pathembed.export.networks import MIXED, LayerMix, ReadOut, named_tensors
from pathembed.export.readout import choose_readout
from pathembed.export.repository.description import (
    INPUT_NAME,
    IR_VERSION,
    OPSET,
    OUTPUT_NAME,
    ModelDescription,
    fingerprint_of_files,
)
from pathembed.export.repository.entry import Entry, publish, staging
from pathembed.export.repository.parity import check_tiles, compare_graph, cosine_summary
from pathembed.export.sources import (
    ExportJob,
    Overrides,
    WeightsSource,
    local_name,
)
from pathembed.support.arrays import Vectors

_EXAMPLE_BATCH = 2


def export_weights(job: ExportJob) -> Entry:
    """Export a model from the hub, a folder or a checkpoint. This runs in a child process."""
    set_fused_attn(False)  # Fused attention exports with slow guards against NaN.
    backbone, source = load_source(job.source, may_guess=job.fingerprint is not None)
    fingerprint = backbone.fingerprint()
    name = job.entry_name(fingerprint)
    return publish_backbone(
        backbone, source, job.repository, name, fingerprint, overwrite=job.overwrite
    )


def export_module(
    module: object, repository: Path, name: str | None, overrides: Overrides, *, overwrite: bool
) -> Entry:
    """Export the caller's own module, in the caller's process, and leave the module as it was."""
    kind = type(module).__name__
    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"An encoder is a name, a path or a torch.nn.Module, not a {kind}.")
    if not (overrides.mean and overrides.std and overrides.input_px):
        advice = Message("Give the {mean}, {std} and {input_size} that it was trained with.")
        raise UsageError(Message("A module does not say how its images are prepared. {}", advice))
    text = f"torch module {type(module).__module__}.{kind}"
    source = WeightsSource(text=text, default_name=local_name(kind.lower()), revision=None)
    with _for_inference(module) as ready:
        network = _with_readout(ready, overrides, overrides.input_px)
        backbone = Backbone(
            network=network,
            blueprint=Blueprint(kind, network.readout.pooling),
            input_px=overrides.input_px,
            mean=overrides.mean,
            std=overrides.std,
        )
        # Two modules can run different code on the same weights, so the graph is fingerprinted.
        return publish_backbone(
            backbone, source, repository, name or source.default_name, None, overwrite=overwrite
        )


@contextmanager
def _for_inference(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yield the module in evaluation mode, in fp32 and on the CPU, copied if its tensors change."""
    if any(
        not tensor.is_cpu or (tensor.is_floating_point() and tensor.dtype != torch.float32)
        for tensor in (*module.parameters(), *module.buffers())
    ):
        module = copy.deepcopy(module).cpu().float()
    with ExitStack() as restore:
        for part in module.modules():
            restore.callback(setattr, part, "training", part.training)
        try:
            module.eval()
        except NotImplementedError as error:
            raise UsageError(
                "This module has no evaluation mode, like those of torch.export. Give the module "
                "that it was made from, or write it with torch.onnx.export and give that file."
            ) from error
        yield module


def _with_readout(module: torch.nn.Module, overrides: Overrides, input_px: int) -> ReadOut:
    images = torch.zeros(_EXAMPLE_BATCH, 3, input_px, input_px)
    try:
        with torch.no_grad():
            outputs = named_tensors(module(images))
    except Exception as error:  # The caller's code can raise anything.
        raise ModelError(
            f"{type(module).__name__} fails on float32 images of shape {list(images.shape)}: "
            f"{error!r}. If it needs other arguments, wrap it in a module that takes only images."
        ) from error
    shapes = {
        name: out.shape for name, out in outputs.items() if out.shape[:1] == (_EXAMPLE_BATCH,)
    }
    if not shapes:
        raise ModelError(f"{type(module).__name__} returns no tensor with one row for each image.")
    return ReadOut(module, choose_readout(shapes, overrides, input_px, batch=_EXAMPLE_BATCH)).eval()


def publish_backbone(
    backbone: Backbone,
    source: WeightsSource,
    repository: Path,
    name: str,
    fingerprint: str | None,
    *,
    overwrite: bool = False,
) -> Entry:
    """Write, check and publish a graph. Without a `fingerprint`, that of its files is used."""
    with staging(repository) as onnx_path:
        _write_graph(backbone, onnx_path)
        dim, cosines = _check_graph(backbone, onnx_path)
        if (record := source.built_in) and not source.overrides.pooling and dim != record.dim:
            raise ModelError(
                f"{source.text} gives {dim} values for a tile, and {record.name} {record.dim}. "
                "These are another model's weights."
            )
        description = ModelDescription(
            name=name,
            source=source.text,
            revision=source.revision,
            fingerprint=fingerprint or fingerprint_of_files(files_of(onnx_path), {}),
            input_px=backbone.input_px,
            dim=dim,
            mean=backbone.mean,
            std=backbone.std,
            pooling=MIXED if isinstance(backbone.network, LayerMix) else backbone.blueprint.pooling,
            mpp=backbone.mpp,
            field_um=backbone.field_um,
            tile_px=backbone.tile_px,
            licence=backbone.licence or "unknown",
            refetchable=source.hub_id is not None,
            cleaned=True,
            **cosine_summary(cosines),
        )
        return publish(onnx_path, description, overwrite=overwrite)


class _FromTiles(torch.nn.Module):
    """A backbone with its normalisation in front, so that it takes uint8 tiles."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.network = backbone.network
        self.mean = torch.nn.Buffer(255 * torch.tensor(backbone.mean).float().view(1, 3, 1, 1))
        self.std = torch.nn.Buffer(255 * torch.tensor(backbone.std).float().view(1, 3, 1, 1))

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        # TensorRT takes uint8 only straight into a cast.
        planes = tiles.float().permute(0, 3, 1, 2)
        # Without this, a ResNet's pooling is traced as a slow look-up of each value.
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


def _write_graph(backbone: Backbone, path: Path) -> None:
    """Trace the backbone, clean its graph and save it."""
    network = _FromTiles(backbone).eval()
    example = torch.zeros(
        _EXAMPLE_BATCH, backbone.input_px, backbone.input_px, 3, dtype=torch.uint8
    )
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    is_script = any(isinstance(part, torch.jit.ScriptModule) for part in network.modules())
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        try:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                model = (
                    _from_torchscript(network, example, Path(scratch, path.name))
                    if is_script
                    else _from_module(network, example)
                )
        except RuntimeError as error:
            cause = str(error.__cause__ or error)[:1000]
            raise ModelError(
                f"torch cannot write {backbone.architecture} as ONNX: {cause}"
            ) from error
        _name_for_serving(model)
        clean(model)
        save(model, path)


def _from_module(network: torch.nn.Module, example: torch.Tensor) -> ir.Model:
    program = torch.onnx.export(
        network,
        (example,),
        input_names=[INPUT_NAME],
        dynamic_shapes=({0: "batch"},),
        opset_version=OPSET,
        custom_translation_table={torch.ops.aten.gelu.default: _gelu},
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    return program.model


def _from_torchscript(network: torch.nn.Module, example: torch.Tensor, scratch: Path) -> ir.Model:
    """Trace with torch's older exporter, the only one that reads TorchScript."""
    torch.onnx.export(
        torch.jit.trace(network, example, check_trace=False),  # type: ignore[no-untyped-call]
        (example,),
        str(scratch),
        input_names=[INPUT_NAME],
        output_names=[OUTPUT_NAME],
        dynamic_axes={INPUT_NAME: {0: "batch"}, OUTPUT_NAME: {0: "batch"}},
        opset_version=OPSET,
        dynamo=False,
    )
    return load_graph(scratch)


def _name_for_serving(model: ir.Model) -> None:
    model.ir_version = IR_VERSION
    graph = model.graph
    values = list(graph.initializers.values())
    for node in graph.all_nodes():
        # The exporter's notes hold stack traces, with the paths of the machine that ran it.
        node.metadata_props.clear()
        values += node.outputs
    # torch names values after operations, and a table look-up would take our output's name.
    for value in values:
        if value.name == OUTPUT_NAME:
            value.name = f"inner.{OUTPUT_NAME}"
    graph.outputs[0].name = OUTPUT_NAME


def _check_graph(backbone: Backbone, path: Path) -> tuple[int, Vectors]:
    """Compare the graph with torch. Return the vectors' length and each check tile's cosine."""
    tiles = check_tiles(backbone.input_px)
    normalised = ((tiles / 255 - backbone.mean) / backbone.std).astype(np.float32)
    with torch.no_grad():
        expected = backbone.network(torch.from_numpy(normalised).permute(0, 3, 1, 2)).numpy()
    if expected.ndim != 2 or not np.isfinite(expected).all():
        raise ModelError(
            f"{backbone.architecture} does not give one finite vector for each tile in torch "
            f"(shape {list(expected.shape)}). Check its weights and pooling."
        )
    advice = "Try a newer torch and onnxscript."
    return expected.shape[1], compare_graph(path, expected, backbone.input_px, "torch", advice)
