"""ONNX Runtime sessions. Import the runtime from here, where its telemetry is turned off."""

import os
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from pathembed.errors import OUT_OF_MEMORY, Message, ModelError, is_out_of_memory
from pathembed.export.repository.description import INPUT_NAME, OUTPUT_NAME
from pathembed.support.arrays import Pixels, Vectors

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

from pathembed.support.processes import usable_cores

__all__ = ["cause_of", "onnxruntime", "open_session", "run_session"]

onnxruntime.disable_telemetry_events()
Provider = tuple[str, dict[str, object]]
_FATAL_ONLY = 4
_REMEDIES = {
    "Unsupported model IR version|official support for domain": (
        "This ONNX Runtime is older than the graph. Upgrade it."
    ),
    "system error number 13|Permission denied": "You may not read that file.",
    "bad_alloc|[Ff]ailed to allocate|out of memory": "There is too little free memory for it.",
    "INVALID_PROTOBUF|does not have a graph|No graph was found|[Ee]xternal (data|initializer)": (
        # The runtime reports a failed read as it does a bad file.
        "Its file or weights could not be read, or are damaged. If that happens twice, export the "
        "model again."
    ),
}


def open_session(
    onnx_path: Path | bytes, *, threads: int | None = None, providers: Sequence[Provider] = ()
) -> Any:
    """Load a graph on `providers`, each a name with its options, or else on the CPU."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or usable_cores()
    # Errors arrive as exceptions too.
    options.log_severity_level = _FATAL_ONLY
    # A spinning thread takes its core from the slide readers.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # The fast int8 kernels overflow on an x86 CPU without VNNI. On others this changes nothing.
    options.add_session_config_entry("session.x64quantprecision", "1")
    try:
        return onnxruntime.InferenceSession(
            onnx_path,
            options,
            providers=[*providers, "CPUExecutionProvider"],
            enable_fallback=False,
            # Up to ONNX Runtime 1.26, this fused norm sums squares in fp16 and gives zeros.
            disabled_optimizers={"SkipLayerNormFusion"} if providers else None,
        )
    except Exception as error:  # The runtime's errors have no base class of their own.
        what = onnx_path if isinstance(onnx_path, Path) else "the graph"
        remedies = (remedy for cause, remedy in _REMEDIES.items() if re.search(cause, str(error)))
        lines = [f"ONNX Runtime cannot load {what}: {str(error).strip()}", *islice(remedies, 1)]
        raise ModelError("\n".join(lines)) from error


def run_session(session: Any, tiles: Pixels) -> Vectors:
    try:
        vectors: Vectors = session.run([OUTPUT_NAME], {INPUT_NAME: tiles})[0]
    except Exception as error:
        message = Message("ONNX Runtime failed on {} tiles: {}", len(tiles), cause_of(error))
        raise ModelError(message) from error
    return vectors


def cause_of(error: Exception) -> str:
    """A runtime's error as text, or advice in its place if memory ran out."""
    return OUT_OF_MEMORY if is_out_of_memory(error) else str(error)
