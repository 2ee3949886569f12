"""Export an encoder, find its entry on first use, and list the encoders that there are.

The work is done in a child process, so that torch and its memory never enter the caller's.
"""

import logging
import os
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import astuple, dataclass, fields
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from filelock import FileLock

from pathembed.errors import Message, ModelError, RecipeError, UsageError
from pathembed.export.catalogue import BUILT_INS, built_in_named
from pathembed.export.repository.description import fingerprint
from pathembed.export.repository.entry import (
    CONFIG_FILE,
    Entry,
    check_name,
    default_repository,
    is_entry,
    list_entries,
    lowered_file,
    open_entry,
    require_free,
)
from pathembed.export.repository.parity import encode_check_tiles
from pathembed.export.repository.triton_config import LowerPrecision, triton_config
from pathembed.export.sources import (
    CHECKPOINT_NAME,
    Channels,
    ExportJob,
    Overrides,
    WeightsSource,
    encoder_text,
    is_onnx,
    local_source,
    resolve,
    resolve_recorded,
)
from pathembed.support.arrays import Pixels
from pathembed.support.dependencies import needed_for, require_torch
from pathembed.support.files import as_path, as_paths, explained, replacing, replacing_together
from pathembed.support.processes import Worker, WorkerLostError
from pathembed.support.text import some_names
from pathembed.tables.frames import ResultList, Rows

if TYPE_CHECKING:
    import torch
log = logging.getLogger(__name__)

CALIBRATION_TILES = 128
_FEWEST_CALIBRATION_TILES = 2
_NOTABLE_DRIFT_COSINE = 0.95
_TAIL_CHARACTERS = 2000


def export_encoder(
    encoder: "Path | str | torch.nn.Module | None" = None,
    *,
    checkpoint: Path | str | None = None,
    repository: Path | str | None = None,
    name: str | None = None,
    mean: Channels | None = None,
    std: Channels | None = None,
    input_size: int | None = None,
    pooling: str | None = None,
    output: str | None = None,
    precision: str = "fp32",
    calibrate: Path | str | Sequence[Path | str] = (),
    mpp: float | None = None,
    slide_mpp: float | None = None,
    tensorrt: bool = False,
    overwrite: bool = False,
) -> Entry:
    """Export a built-in, a hub id, a model's folder, an ONNX file or a torch module.

    Another model of that name is replaced only with `overwrite`. `checkpoint` gives the weights,
    of the built-in `encoder` if the file's layout does not say.

    `mean` and `std` (of RGB values scaled to 0-1), `input_size` and `pooling` (class-token, average
    or class-and-mean) overrule a model's own. A module needs the first three, and is given float32
    `[N, 3, H, W]`. `output` names one of a graph's or a module's several outputs.

    int8 also takes an entry's name, and needs slides or patches in `calibrate`. They are cut at
    `mpp`; `slide_mpp` is the scale of slides that state none. `tensorrt` writes a Triton config
    for fp16 on a GPU.
    """
    module = None if isinstance(encoder, str | os.PathLike) else encoder
    text = encoder_text(encoder) if isinstance(encoder, str | os.PathLike) else ""
    overrides = Overrides.parse(mean, std, input_size, pooling, output)
    _check_precision(precision, calibrated=bool(calibrate), tensorrt=tensorrt)
    if module is None and not (text or checkpoint):
        raise UsageError(Message("Name an encoder, or give its file as {checkpoint}."))
    if module is not None and checkpoint:
        raise UsageError("Load the checkpoint into the module yourself, and leave it out here.")
    if calibrate and (checkpoint or module is not None):
        what = "checkpoint" if checkpoint else "module"
        raise UsageError(
            Message("Export the {} first, then its entry with {precision:int8}.", what)
        )
    if checkpoint and not built_in_named(text):
        name = name or text or None
    if name is not None:
        check_name(name)
    if overrides and built_in_named(name):
        raise UsageError(
            Message("{} names a built-in encoder as it is. Choose another {name}.", name)
        )
    repository = as_path(repository or default_repository())
    if module is not None:
        with needed_for("Exporting a module"):
            from pathembed.export.torch_export import export_module
        entry = export_module(module, repository, name, overrides, overwrite=overwrite)
    elif text and calibrate:
        original = overrides.append_to(text)
        base = ensure_exported(original, repository)
        tiles = _calibration_tiles(base, as_paths(calibrate), mpp, slide_mpp)
        name = name or f"{base.description.name}-int8"
        entry = quantize(base, tiles, repository, name=name, overwrite=overwrite)
    else:
        source = _source_of(text, checkpoint).with_overrides(overrides)
        if source.onnx_file:
            log.info("Wrapping %s and comparing the result with it.", checkpoint or text)
        else:
            require_torch("Exporting a model", "export it on another machine and copy its folder")
            log.info("Exporting %s and comparing it with torch.", checkpoint or text)
        entry = _run_job(ExportJob(source, repository, name, "replace" if overwrite else "refuse"))
    if tensorrt:
        _configure_tensorrt(entry)
    return entry


def _check_precision(precision: str, *, calibrated: bool, tensorrt: bool) -> None:
    if precision not in ("fp32", "int8"):
        raise UsageError(
            Message("An export is fp32 or int8. For fp16 or bf16, give `embed` its {precision}.")
        )
    if (precision == "int8") != calibrated:
        raise UsageError(Message("{precision:int8} and {calibrate} go together."))
    if tensorrt and calibrated:
        raise UsageError(Message("An int8 model runs on the CPU only, so {tensorrt} takes fp32."))


def _source_of(encoder: str, checkpoint: Path | str | None) -> WeightsSource:
    if not checkpoint:
        return resolve(encoder)
    path = as_path(checkpoint)
    if not is_onnx(path) or path.is_dir():
        return local_source(path, built_in_named(encoder))
    if built_in_named(encoder):
        raise UsageError(f"{path} is a whole model, not weights. Leave out {encoder}.")
    return resolve(str(path))


def _calibration_tiles(
    entry: Entry, inputs: Sequence[Path], mpp: float | None, slide_mpp: float | None
) -> Pixels:
    from pathembed.export.field_of_view import default_tiling
    from pathembed.slides.discovery import discover
    from pathembed.slides.sampling import sample_tiles

    sources, model = discover(inputs).sources, entry.description
    tiling = default_tiling(model, {"scale_tolerance": 0.0, **({"mpp": mpp} if mpp else {})})
    return sample_tiles(sources, tiling, model.input_px, CALIBRATION_TILES, slide_mpp=slide_mpp)


def quantize(
    entry: Entry,
    tiles: Pixels,
    repository: Path,
    *,
    name: str | None = None,
    overwrite: bool = False,
) -> Entry:
    """Publish an int8 model, and log its drift from fp32 on the quarter of `tiles` held out.

    Without `name`, a second call with the same model and tiles returns the first one's entry.
    """
    model = entry.description
    if model.precision != "fp32":
        raise UsageError(f"{model.name} is {model.precision} already. Start from its original.")
    shape = (model.input_px, model.input_px, 3)
    if (
        tiles.dtype != np.uint8
        or tiles.shape[1:] != shape
        or len(tiles) < _FEWEST_CALIBRATION_TILES
    ):
        raise UsageError(
            f"Calibrating {model.name} needs at least {_FEWEST_CALIBRATION_TILES} uint8 tissue "
            f"tiles of {model.input_px} px, not {tiles.dtype} {list(tiles.shape)}."
        )
    calibration = fingerprint([tiles], {"model": model.fingerprint})
    path = repository / (name or f"{model.name[:180]}-int8-{calibration[:8]}")
    check_name(name or path.name)
    if name is None and is_entry(path):
        quantized = open_entry(path)
    else:
        # Whether it is the same int8 model of this original shows only once it is made.
        is_other = is_entry(path) and not overwrite
        if is_other and open_entry(path).description.quantized_from != model.fingerprint:
            require_free(path, None)
        entry.verify()
        log.info("Calibrating %s for int8 on %d tiles.", model.name, len(tiles))
        quantized = _run_in_child(
            "pathembed.export.quantization", "export_int8", entry, tiles, path, overwrite
        )
    drift = quantized.description
    log.log(
        logging.WARNING if (drift.mean_cosine or 0) < _NOTABLE_DRIFT_COSINE else logging.INFO,
        "int8 drift: cosine to fp32 on held-out tiles has mean %.4f and minimum %.4f.",
        drift.mean_cosine,
        drift.min_cosine,
    )
    return quantized


def _configure_tensorrt(entry: Entry) -> None:
    """Add an fp16 graph and a config for it. The server builds the engine on its first load."""
    from pathembed.export.graphs.variants import write_variant  # onnx is slow to import.

    model, graph_file = entry.description, lowered_file("fp16")
    entry.verify()
    with replacing_together(entry.onnx_path.parent) as staged:
        write_variant(entry, staged / graph_file, precision="fp16")
    check = encode_check_tiles(entry.onnx_path, model.input_px)
    lower = LowerPrecision(precision="fp16", graph_file=graph_file, tensorrt=True)
    with replacing(entry.path / CONFIG_FILE) as config:
        config.write_text(triton_config(model, check=check, lower=lower))


def ensure_exported(
    encoder: Path | str,
    repository: Path,
    *,
    revision: str | None = None,
    fingerprint: str | None = None,
) -> Entry:
    """Find an encoder's entry, and export it first if there is none. No other is replaced.

    `encoder` is an entry's name or path, a built-in's name, a hub id, a folder or a file. With
    `fingerprint`, only that model will do, under any name: if neither the repository nor `encoder`
    at `revision` has it, this raises `RecipeError`.
    """
    encoder = encoder_text(encoder)
    find = partial(_find_entry, encoder, repository, revision, fingerprint)
    try:
        if entry := find():
            return entry
        source = resolve_recorded(encoder, revision)
        if not source.onnx_file:
            require_torch(
                f"{encoder} is not in {repository}, and exporting it",
                "run `pathembed export` on another machine and copy the model's folder there",
            )
        repository.mkdir(parents=True, exist_ok=True)
        with FileLock(repository / ".first-use.lock"):
            # Another caller may have exported it while this one waited.
            if entry := find():
                return entry
            log.info("Exporting %s to %s. This happens once.", encoder, repository)
            return _run_job(
                ExportJob(source, repository, if_taken="rename", fingerprint=fingerprint)
            )
    except ModelError as error:
        if fingerprint is None:
            raise
        missing = f"The model with fingerprint {fingerprint[:12]} is not in {repository}"
        advice = Message("Point {repository} at a folder that holds it.")
        raise RecipeError(
            Message("{}, and cannot be exported again. {} {}", missing, advice, error)
        ) from error


def _find_entry(
    encoder: str, repository: Path, revision: str | None, fingerprint: str | None
) -> Entry | None:
    path = Path(encoder)
    if fingerprint:
        entries = list_entries(repository) + ([open_entry(path)] if is_entry(path) else [])
        return next((e for e in entries if e.description.fingerprint == fingerprint), None)
    # A model's or a run's folder may have changed since an entry was named after it.
    has_weights = any((path / name).is_file() for name in ("config.json", CHECKPOINT_NAME))
    places = [] if has_weights else [path] if "/" in encoder else [repository / encoder, path]
    for entry in map(open_entry, filter(is_entry, places)):
        if revision in (None, entry.description.revision):
            return entry
    source = resolve_recorded(encoder, revision)
    for entry in list_entries(repository):
        model = entry.description
        same_source = model.source == source.text and source.revision in (None, model.revision)
        if same_source and model.precision == "fp32":
            return entry
    return None


def _run_job(job: ExportJob) -> Entry:
    if job.source.onnx_file:
        return _run_in_child("pathembed.export.onnx_export", "export_onnx", job)
    return _run_in_child("pathembed.export.torch_export", "export_weights", job)


def _run_in_child(module: str, function: str, *arguments: object) -> Entry:
    """Call a function that only the child imports. Its stderr is shown only after a crash."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as printed,
        closing(Worker(alone=True, stderr=printed)) as worker,
    ):
        try:
            return worker.call(partial(_import_and_call, module, function, *arguments))
        except OSError as error:
            raise ModelError(f"The model cannot be written. {explained(error)}") from error
        except RuntimeError as error:
            trace = str(error)[-_TAIL_CHARACTERS:]
            raise ModelError(f"Preparing the model failed:\n{trace}") from None
        except WorkerLostError as lost:
            printed.seek(0)
            raise ModelError(
                f'The process that was preparing the model {lost}. "Killed" usually means too '
                f"little memory.\n{printed.read()[-_TAIL_CHARACTERS:]}"
            ) from None


def _import_and_call(module: str, function: str, *arguments: object) -> Entry:
    entry: Entry = getattr(import_module(module), function)(*arguments)
    return entry


@dataclass(frozen=True)
class ListedEncoder:
    name: str
    dim: int
    input_px: int
    precision: str
    licence: str
    access: str
    """open, gated (ask on the hub page) or file (download it, and export it as a checkpoint)."""
    exported: bool
    source: str


class Encoders(ResultList[ListedEncoder]):
    """A list that a notebook shows as a table."""

    def __repr__(self) -> str:
        return f"Encoders({some_names([encoder.name for encoder in self])})"

    def table(self) -> Rows:
        header = [column.name for column in fields(ListedEncoder)]
        return header, [list(astuple(encoder)) for encoder in self]


def list_encoders(*, repository: Path | str | None = None) -> Encoders:
    """The built-in encoders, then the repository's other entries."""
    listed = {}
    for known in BUILT_INS:
        facts = (known.dim, known.input_px, "fp32", known.licence, known.access)
        listed[known.name] = ListedEncoder(known.name, *facts, False, known.origin)
    for entry in list_entries(as_path(repository or default_repository())):
        model, name = entry.description, entry.path.name
        built_in = built_in_named(model.source)
        access, source = (built_in.access, built_in.origin) if built_in else ("", model.source)
        listed[name] = ListedEncoder(
            name, model.dim, model.input_px, model.precision, model.licence, access, True, source
        )
    return Encoders(listed.values())
