"""Find which runtimes and devices work on this machine, by running a small graph on each."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from pathembed.errors import ParityError, PathembedError
from pathembed.export.repository.description import (
    INPUT_NAME,
    IR_VERSION,
    OPSET,
    OUTPUT_NAME,
    ModelDescription,
)
from pathembed.export.repository.entry import Entry, record_checksums
from pathembed.export.repository.parity import row_cosines, tissue_like_tiles
from pathembed.serving.devices import gpu_count
from pathembed.serving.encoder import LOWEST_COSINE
from pathembed.serving.triton_server import install as triton_install

_SIZE_PX = 16
_DIM = 8
_KERNEL = np.random.default_rng(0).normal(0, 1e-3, (_DIM, 3, _SIZE_PX, _SIZE_PX)).astype("float32")


@dataclass(frozen=True)
class Probe:
    name: str
    works: bool
    detail: str
    """What was found, or what to install."""


def probe_runtimes() -> list[Probe]:
    """Try ONNX Runtime on the CPU, which is all that is needed, then OpenVINO, GPUs and Triton."""
    with tempfile.TemporaryDirectory() as folder:
        run = partial(_run_graph, _write_probe_entry(Path(folder)))
        return [
            _probe("onnxruntime cpu fp32", partial(run, "cpu", "fp32")),
            _probe("openvino cpu bf16", partial(run, "cpu", "bf16")),
            *(
                _probe(f"onnxruntime cuda:{gpu} fp16", partial(run, f"cuda:{gpu}", "fp16"))
                for gpu in range(max(1, gpu_count()))
            ),
            _probe("triton", _find_triton),
        ]


def _probe(name: str, attempt: Callable[[], str]) -> Probe:
    try:
        return Probe(name, True, attempt())
    except PathembedError as error:
        return Probe(name, False, error.message)
    except (ImportError, AttributeError) as error:
        advice = "Uninstall onnxruntime and onnxruntime-gpu, then install just one of them."
        return Probe(name, False, f"{error}. {advice}")


def _run_graph(entry: Entry, device: str, precision: str) -> str:
    # Imported here, so that a broken installation is a finding and not a crash.
    from pathembed.serving.local import open_local

    tiles = tissue_like_tiles(4, _SIZE_PX)
    expected = np.einsum("nhwc,dchw->nd", tiles, _KERNEL)
    with closing(open_local(entry, device=device, precision=precision)) as encoder:
        lowest = row_cosines(encoder.encode(tiles), expected).min()
    if lowest < LOWEST_COSINE:
        raise ParityError(f"It gives wrong values (cosine {lowest:.3f}). Install it again.")
    return "Ran a convolution and matched NumPy."


def _find_triton() -> str:
    if native := shutil.which("tritonserver"):
        return f"Found {native}."
    triton_install.check_wheel_runs_here()
    folder = triton_install.wheel_folder()
    if folder.is_dir():
        return f"Installed in {folder}."
    return f"`pathembed serve` will install {triton_install.WHEEL} (55 MB) when first run."


def _write_probe_entry(folder: Path) -> Entry:
    import onnx

    model = onnx.parser.parse_model(f"""
    <ir_version: {IR_VERSION}, opset_import: ["" : {OPSET}]>
    probe (uint8[N, {_SIZE_PX}, {_SIZE_PX}, 3] {INPUT_NAME}) => (float[N, {_DIM}] {OUTPUT_NAME}) {{
        floats = Cast<to = {onnx.TensorProto.FLOAT}>({INPUT_NAME})
        planes = Transpose<perm = [0, 3, 1, 2]>(floats)
        filtered = Conv(planes, kernel)
        {OUTPUT_NAME} = Flatten(filtered)
    }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(_KERNEL, "kernel"))
    description = ModelDescription(
        name="probe",
        source="",
        revision=None,
        fingerprint="",
        input_px=_SIZE_PX,
        dim=_DIM,
        mean=(0, 0, 0),
        std=(1, 1, 1),
        pooling="none",
        licence="",
    )
    entry = Entry(folder, description)
    entry.onnx_path.parent.mkdir()
    onnx.save(onnx.shape_inference.infer_shapes(model), entry.onnx_path)
    record_checksums(folder)
    return entry
