"""The model repository of one run of Triton, made of links to the entries that it is to serve.

Triton's own way to choose models, explicit control, would let any client load its own code.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from pathembed.errors import DeviceError, UsageError
from pathembed.export.repository.entry import (
    CONFIG_FILE,
    DESCRIPTION_FILE,
    Entry,
    check_name,
    lowered_file,
    record_checksums,
)
from pathembed.export.repository.parity import encode_check_tiles
from pathembed.export.repository.scorer import ScorerEntry
from pathembed.export.repository.triton_config import LowerPrecision, complete_config, triton_config
from pathembed.serving import devices
from pathembed.serving.devices import GPU_ONLY, STEPS

log = logging.getLogger(__name__)


def link_repository(
    entries: Sequence[Entry | ScorerEntry],
    repository: Path,
    device: str,
    precision: str | None,
    native_runtime: tuple[int, ...] | None,
) -> dict[str, Entry | ScorerEntry]:
    """Make the repository, and return its entries by name.

    `native_runtime` is the version of the server's own ONNX Runtime, or None if it uses ours.
    """
    native = native_runtime is not None
    if precision not in (None, *STEPS):
        raise UsageError(f"Unknown precision {precision!r}. Use {', '.join(STEPS)}.")
    # The native backend has no bf16 for CPUs.
    on_gpu = precision in GPU_ONLY or (native and precision == "bf16")
    if on_gpu and device == "cpu":
        raise DeviceError(f"This server runs {precision} on a GPU only.")
    if on_gpu:
        devices.require_gpu(0)
    repository.mkdir()
    linked: dict[str, Entry | ScorerEntry] = {}
    for entry in entries:
        name = entry.description.name if isinstance(entry, Entry) else entry.name
        check_name(name)
        if name in linked:
            if linked[name].description.fingerprint != entry.description.fingerprint:
                raise UsageError(f"Two models are named {name}. Give one another name.")
            continue
        linked[name] = entry
        if isinstance(entry, Entry):
            entry.verify()
        if isinstance(entry, Entry) and entry.description.precision == "fp32":
            if precision:
                _link_in_precision(
                    entry, repository / name, precision, native_runtime, on_gpu=on_gpu
                )
                continue
            if native and not entry.description.cleaned:
                log.warning("%s is slow on a GPU as it was exported. Export it again.", name)
                _link_with_completed_config(entry, repository / name)
                continue
        (repository / name).symlink_to(entry.path.absolute())
    return linked


def _link_with_completed_config(entry: Entry, folder: Path) -> None:
    folder.mkdir()
    for path in entry.path.absolute().iterdir():
        if path.name == CONFIG_FILE:
            (folder / path.name).write_text(complete_config(path.read_text("utf-8")), "utf-8")
        else:
            (folder / path.name).symlink_to(path)


def _link_in_precision(
    entry: Entry,
    folder: Path,
    precision: str,
    native_runtime: tuple[int, ...] | None,
    *,
    on_gpu: bool,
) -> None:
    """Link an entry under a config for `precision`. Only the native backend needs a new graph."""
    # onnx and ONNX Runtime are slow to import, and most servers need neither in this process.
    from pathembed.export.graphs.variants import is_convolutional, write_variant
    from pathembed.serving.cuda import precision_obstacle

    model, served = entry.description, Entry(folder, entry.description)
    folder.mkdir()
    (folder / DESCRIPTION_FILE).write_text(model.to_json())
    check, lower = None, None
    if precision != "fp32":
        check = encode_check_tiles(entry.onnx_path, model.input_px)
        lower = LowerPrecision(precision=precision, on_gpu=on_gpu)
    if lower and native_runtime is not None:
        convolutional, graph_file = is_convolutional(entry), lowered_file(precision)
        if obstacle := precision_obstacle(
            precision, devices.gpus(), convolutional=convolutional, server_runtime=native_runtime
        ):
            raise DeviceError(obstacle)
        served.onnx_path.parent.mkdir()
        write_variant(
            entry, served.onnx_path.with_name(graph_file), precision=precision, fused=True
        )
        lower = LowerPrecision(
            precision=precision, graph_file=graph_file, channels_last=convolutional
        )
    else:
        served.onnx_path.parent.symlink_to(entry.onnx_path.parent.absolute())
        record_checksums(folder)
    (folder / CONFIG_FILE).write_text(triton_config(model, check=check, lower=lower))
