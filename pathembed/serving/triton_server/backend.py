"""Triton's `onnxruntime` backend, for the server in NVIDIA's wheel, which has only Python's.

This runs inside Triton's stub process. Tensors cross by DLPack, because under NumPy 2 the stub's
own conversions return wrong values without an error.
"""

import json
import logging
import math
import os
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from pathembed.errors import DeviceError, Message, ModelError, PathembedError, logged
from pathembed.export.repository.description import INPUT_NAME, OUTPUT_NAME
from pathembed.export.repository.entry import open_entry
from pathembed.export.repository.scorer import (
    FEATURES,
    ScorerSession,
    is_scorer,
    open_scorer_entry,
)
from pathembed.export.repository.triton_config import served_precision
from pathembed.serving.devices import GPU_ONLY
from pathembed.serving.local import open_local
from pathembed.serving.triton_server.install import DEVICE_VARIABLE, MESSAGE_MARK

log = logging.getLogger(__name__)


class _ForLauncher(logging.Formatter):
    """Writes a record as one marked line of JSON, in which the message keeps its options."""

    def format(self, record: logging.LogRecord) -> str:
        parts = Message("{}", logged(record)).to_json()
        return MESSAGE_MARK + json.dumps([record.levelno, parts])


def _report_unless_harmless(unraisable: Any) -> None:
    # NumPy objects to the name that the stub gives each used DLPack capsule, filling the log.
    if "PyCapsule_GetPointer" not in str(unraisable.exc_value):
        sys.__unraisablehook__(unraisable)


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        sys.unraisablehook = _report_unless_harmless
        handler, ours = logging.StreamHandler(), logging.getLogger("pathembed")
        handler.setFormatter(_ForLauncher())
        ours.handlers = [handler]
        ours.setLevel(logging.INFO)
        triton = import_module("triton_python_backend_utils")
        path = Path(arguments["model_repository"])
        try:
            self._model = (
                _Scorer(triton, path) if is_scorer(path) else _Encoder(triton, path, arguments)
            )
        except PathembedError as error:
            if error.options:  # The server's own log would spell them for Python only.
                log.error(error.message)
            raise

    def execute(self, requests: list[Any]) -> list[Any]:
        return self._model.execute(requests)

    def finalize(self) -> None:
        if isinstance(self._model, _Encoder):
            self._model.close()


class _Scorer:
    def __init__(self, triton: Any, path: Path) -> None:
        self._triton, self._session = triton, ScorerSession(open_scorer_entry(path))

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        triton = self._triton
        bag: Any = np.from_dlpack(triton.get_input_tensor_by_name(request, FEATURES))
        try:
            outputs = zip(self._session.outputs, self._session.run(bag), strict=True)
        except PathembedError as error:
            return triton.InferenceResponse([], triton.TritonError(str(error)))
        return triton.InferenceResponse([triton.Tensor.from_dlpack(*pair) for pair in outputs])


class _Encoder:
    def __init__(self, triton: Any, path: Path, arguments: dict[str, str]) -> None:
        self._triton, entry = triton, open_entry(path)
        listed = json.loads(arguments["model_config"])["parameters"]
        parameters = {key: value["string_value"] for key, value in listed.items()}
        model = entry.description
        if parameters["fingerprint"] != model.fingerprint:
            raise ModelError(f"The config in {entry.path} is another model's. Export it again.")
        precision = served_precision(model, parameters).replace("int8", "auto")
        asked = os.environ[DEVICE_VARIABLE]
        load = partial(open_local, entry, precision=precision, job_tiles=math.inf)
        if arguments["model_instance_kind"] != "GPU":
            self._encoder = load(device="cpu" if model.precision == "int8" else asked)
        else:
            try:
                self._encoder = load(device=f"cuda:{arguments['model_instance_device_id']}")
            except DeviceError as error:
                # Triton hands out every GPU that it sees, whether or not ONNX Runtime can use it.
                if asked != "auto" or precision in GPU_ONLY:
                    raise
                log.warning(Message("Taking the CPU. {}", error))
                self._encoder = load(device="cpu")
        setup = (self._encoder.runtime, self._encoder.device, self._encoder.precision)
        log.info("%s runs on %s.", model.name, ", ".join(setup))

    def execute(self, requests: list[Any]) -> list[Any]:
        # Errors are not caught, since an error response during warm-up crashes the server.
        triton = self._triton
        batches: list[Any] = [
            np.from_dlpack(triton.get_input_tensor_by_name(request, INPUT_NAME))
            for request in requests
        ]
        vectors = self._encoder.encode(batches[0] if len(batches) == 1 else np.concatenate(batches))
        ends = np.cumsum([len(batch) for batch in batches])
        return [
            triton.InferenceResponse([triton.Tensor.from_dlpack(OUTPUT_NAME, part)])
            for part in np.split(vectors, ends[:-1])
        ]

    def close(self) -> None:
        self._encoder.close()
