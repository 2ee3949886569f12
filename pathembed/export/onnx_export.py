"""Export a user's own ONNX file, without torch. This runs in a child process."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pathembed.errors import Message, ModelError, UsageError
from pathembed.export.catalogue import AVERAGE, CLASS_TOKEN
from pathembed.export.graphs.editing import (
    Editor,
    convert_opset,
    files_of,
    load_graph,
    opset_of,
    save,
)
from pathembed.export.graphs.wrapping import InputSpec, free_batch, loop_over_batches, wrap
from pathembed.export.readout import OWN_POOLING, choose_readout
from pathembed.export.repository.description import OPSET, ModelDescription, fingerprint_of_files
from pathembed.export.repository.entry import (
    ONNX_FILE,
    Entry,
    copy_entry,
    is_entry,
    open_entry,
    publish,
    staging,
)
from pathembed.export.repository.parity import (
    LARGEST_ERROR,
    check_tiles,
    compare_graph,
    cosine_summary,
)
from pathembed.export.repository.sessions import open_session
from pathembed.export.sources import (
    ExportJob,
    Overrides,
)
from pathembed.support.arrays import Pixels, Vectors

log = logging.getLogger(__name__)


_LARGEST_FP16_ERROR = 1e-2
_DTYPES = {"float": "float32", "float16": "float16", "double": "float64", "uint8": "uint8"}
_UNSCALED = ((0.0,) * 3, (1 / 255,) * 3)


class UserGraph:
    """The user's file as it is, with the input and the readout that running it reveals."""

    def __init__(self, path: Path, overrides: Overrides) -> None:
        self.path = path
        try:
            self._session = open_session(path)
        except ModelError as error:
            raise ModelError(f"{path} is not a usable ONNX model. {error}") from error
        possible = _possible_inputs(self._session, path, overrides)
        self.input, outputs = self._find_working_input(possible)
        shapes = {
            declared.name: output.shape
            for declared, output in zip(self._session.get_outputs(), outputs, strict=True)
            if isinstance(output, np.ndarray) and output.dtype.kind == "f"
        }
        if not shapes:
            raise ModelError(f"{path} has no output of floating-point numbers to take as features.")
        self.readout = choose_readout(
            shapes,
            overrides,
            self.input.input_px,
            batch=self.input.batch,
            channels_last=self.input.channels_last,
        )

    def output_for(self, tiles: Pixels) -> NDArray[Any]:
        """The chosen output for each tile, not yet pooled."""
        batch, parts = self.input.batch, []
        for start in range(0, len(tiles), batch):
            full = np.resize(tiles[start : start + batch], (batch, *tiles.shape[1:]))
            (output,) = self._run([self.readout.output], self.input, full)
            if output.size != batch * np.prod(self.readout.shape):
                raise ModelError(f"The output of {self.path} does not have one row for each tile.")
            parts.append(output.reshape(batch, *self.readout.shape))
        return np.concatenate(parts)[: len(tiles)]

    def _run(self, outputs: list[str] | None, spec: InputSpec, tiles: Pixels) -> list[Any]:
        try:
            return list(self._session.run(outputs, spec.inputs_for(tiles)))
        except Exception as error:  # The runtime's errors have no base class of their own.
            raise ModelError(
                f"{self.path} fails on RGB tiles of {spec.input_px} px: {str(error).strip()}"
            ) from error

    def _find_working_input(self, specs: list[InputSpec]) -> tuple[InputSpec, list[Any]]:
        working, failures = [], []
        for spec in specs:
            tiles = np.zeros((spec.batch, spec.input_px, spec.input_px, 3), np.uint8)
            try:
                working.append((spec, self._run(None, spec, tiles)))
            except ModelError as error:
                failures.append(error)
        if len(working) > 1:
            raise ModelError(
                f"{self.path} does not show whether channels come first or last. Export it with "
                "their axis fixed at 3."
            )
        if not working:
            raise failures[0]
        return working[0]


def _possible_inputs(session: Any, path: Path, overrides: Overrides) -> list[InputSpec]:
    """One spec for each axis of the declared shape that could hold the channels."""
    inputs = session.get_inputs()
    if len(inputs) != 1:
        names = ", ".join(declared.name for declared in inputs)
        raise ModelError(
            f"An encoder takes only images, and {path} has {len(inputs)} inputs ({names}). "
            "Export its image half alone."
        )
    name, declared = inputs[0].name, inputs[0].shape
    dtype = _DTYPES.get(inputs[0].type.removeprefix("tensor(").removesuffix(")"))
    if dtype is None:
        raise ModelError(f"{path} takes {inputs[0].type}, and not floats or uint8.")
    sizes = [n if isinstance(n, int) and n > 0 else None for n in declared or [None] * 4]
    axes = [axis for axis in (1, 3) if len(sizes) == 4 and sizes[axis] in (3, None)]
    if not axes:
        raise ModelError(
            f"{path} takes shape {declared}, and not RGB images as [N, 3, H, W] or [N, H, W, 3]."
        )
    mean, std = _normalisation(path, dtype, overrides)
    return [
        InputSpec(
            name=name,
            dtype=dtype,
            channels_last=axis == 3,
            batch=sizes[0] or 1,
            input_px=_input_side(path, sizes[2:] if axis == 1 else sizes[1:3], overrides.input_px),
            mean=mean,
            std=std,
        )
        for axis in [axis for axis in axes if sizes[axis] == 3] or axes
    ]


def _input_side(path: Path, sides: list[int | None], asked: int | None) -> int:
    fixed = {side for side in sides if side}
    if len(fixed) > 1:
        raise ModelError(f"Tiles are square, but {path} takes {sides[0]} × {sides[1]} px.")
    if fixed and asked and asked not in fixed:
        raise UsageError(Message("{} takes only {} px. Leave out {input_size}.", path, min(fixed)))
    if not (side := min(fixed, default=asked)):
        advice = "Give `pathembed export` the side that the model was trained on"
        raise UsageError(
            Message("{} takes images of any size. {}, as in {input_size:224}.", path, advice)
        )
    return side


def _normalisation(
    path: Path, dtype: str, overrides: Overrides
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and deviation to apply. A graph that takes floats does not state its own."""
    if dtype == "uint8":
        if overrides.mean or overrides.std:
            cause = f"{path} takes uint8 pixels, so it scales them itself"
            raise UsageError(Message("{}. Leave out {mean} and {std}.", cause))
        return _UNSCALED
    if not (overrides.mean and overrides.std):
        raise UsageError(
            Message(
                "{} takes {} images, and does not say how they are normalised. Give `pathembed "
                "export` the {mean} and {std} that the model was trained with. ImageNet's are "
                "{mean:0.485,0.456,0.406} {std:0.229,0.224,0.225}; {mean:0} {std:1} gives it "
                "values from 0 to 1.",
                path,
                dtype,
            )
        )
    return overrides.mean, overrides.std


def export_onnx(job: ExportJob) -> Entry:
    """Wrap the job's ONNX file, check the result against that file, and publish it."""
    source, path = job.source, job.source.onnx_file
    assert path
    folder = path.parent.parent
    if path == folder / ONNX_FILE and is_entry(folder) and not source.overrides:
        # An entry's own graph keeps its fingerprint, so that its collections still accept it.
        entry = open_entry(folder)
        if job.fingerprint in (None, entry.description.fingerprint):
            name = (job.name or entry.description.name) if job.if_taken != "rename" else None
            return copy_entry(entry, job.repository, name, overwrite=job.overwrite)
    original = UserGraph(path, source.overrides)
    spec, readout = original.input, original.readout
    settings = {"input_px": spec.input_px, "mean": spec.mean, "std": spec.std, **asdict(readout)}
    fingerprint = fingerprint_of_files(files_of(path), settings)
    name, expected = job.entry_name(fingerprint), _expected_vectors(original)
    with staging(job.repository) as onnx_path:
        try:
            cosines = _write_checked(original, expected, onnx_path, convert=True)
        except ModelError:
            if (opset := opset_of(load_graph(path))) <= OPSET:
                raise
            cosines = _write_checked(original, expected, onnx_path, convert=False)
            log.warning("The graph keeps opset %d, which an older Triton may not load.", opset)
        description = ModelDescription(
            name=name,
            source=source.text,
            revision=source.revision,
            fingerprint=fingerprint,
            input_px=spec.input_px,
            dim=readout.dim,
            mean=spec.mean,
            std=spec.std,
            pooling=readout.pooling,
            licence="unknown",
            # Cleaning expects the patterns of torch's exporter, so this graph must be spared it.
            cleaned=True,
            **cosine_summary(cosines),
        )
        return publish(onnx_path, description, overwrite=job.overwrite)


def _expected_vectors(original: UserGraph) -> Vectors:
    """The check tiles' vectors from the user's own file, pooled by NumPy."""
    readout = original.readout
    rows = original.output_for(check_tiles(original.input.input_px)).astype(np.float32)
    if not np.isfinite(rows).all():
        fault = f"{original.path} gives NaN or infinity for some tiles"
        raise ModelError(Message("{}. Check its weights, {mean} and {std}.", fault))
    if readout.pooling == OWN_POOLING:
        return rows
    first, mean = rows[:, 0], rows[:, readout.first_patch :].mean(readout.axis)
    parts = {CLASS_TOKEN: [first], AVERAGE: [mean]}.get(readout.pooling, [first, mean])
    return np.concatenate(parts, axis=1)


def _write_checked(original: UserGraph, expected: Vectors, path: Path, *, convert: bool) -> Vectors:
    """Write the fastest graph that gives `expected` at every batch size. Return its cosines."""
    spec, readout = original.input, original.readout
    tolerance = _LARGEST_FP16_ERROR if spec.dtype == "float16" else LARGEST_ERROR

    def attempt(rebatch: Callable[[Editor], None]) -> Vectors:
        model = load_graph(original.path)
        model = convert_opset(model, original.path.parent) if convert else model
        wrap(model, spec, readout, rebatch)
        save(model, path)
        advice = "It may be random, or mix the tiles of a batch: export it in evaluation mode."
        return compare_graph(path, expected, spec.input_px, str(original.path), advice, tolerance)

    for rebatch in (lambda _: None, partial(free_batch, batch=spec.batch)):
        try:
            return attempt(rebatch)
        except ModelError as error:
            log.debug("%s", error)
    cosines = attempt(partial(loop_over_batches, batch=spec.batch, dim=readout.dim))
    log.warning(
        "%s is right only for batches of %d, so it runs in a loop, which is slow on a GPU. For "
        "speed, export it with a free batch size.",
        original.path.name,
        spec.batch,
    )
    return cosines
