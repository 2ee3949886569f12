"""Scoring a very large bag in bf16, where a sample of it shows that this changes little."""

import threading

import numpy as np
import onnx
from onnx.utils import Extractor

from pathembed.export.repository.scorer import FEATURES, ScorerEntry, ScorerSession
from pathembed.export.repository.sessions import open_session
from pathembed.serving.engines import openvino_core
from pathembed.support.arrays import Vectors, evenly

_SAMPLED_TILES = 1024
_LARGEST_GAP = 1e-3
_LARGEST_TILE_ERROR = 0.05


class Bf16Session:
    """The classifier's graph in bf16 through OpenVINO. Threads may share it."""

    def __init__(self, entry: ScorerEntry, exact: ScorerSession) -> None:
        model = onnx.shape_inference.infer_shapes(onnx.load(entry.onnx_path))
        # OpenVINO has no 64-bit integers for the hash that splits tiles into pseudo-bags.
        members = [node.output[0] for node in model.graph.node if node.op_type == "Equal"]
        cutter, core = Extractor(model), openvino_core()
        self._splitting = open_session(
            cutter.extract_model([FEATURES], members).SerializeToString()
        )
        rest = cutter.extract_model([FEATURES, *members], exact.outputs).SerializeToString()
        settings = {"INFERENCE_PRECISION_HINT": "bf16"}
        self._compiled = core.compile_model(core.read_model(rest), "CPU", settings)
        self._exact, self._threshold = exact, entry.description.threshold
        self._lock = threading.Lock()

    def run(self, features: Vectors) -> tuple[Vectors, Vectors] | None:
        """As `ScorerSession.run`, or None if bf16 is not exact enough for this bag."""
        sample = features[evenly(len(features), _SAMPLED_TILES)]
        (truth, true_tiles), (found, tiles) = self._exact.run(sample), self._run(sample)
        allowed = _LARGEST_GAP * max(1, np.abs(truth).max())
        evidence = np.linalg.norm(true_tiles - 1 / true_tiles.shape[1])
        tiles_agree = np.linalg.norm(tiles - true_tiles) <= _LARGEST_TILE_ERROR * evidence
        if not (tiles_agree and np.abs(found - truth).max() <= allowed):
            return None
        found, tiles = self._run(features)
        # Rounding must not decide the prediction.
        close = np.diff(np.sort(found))[-1:] if self._threshold is None else found - self._threshold
        is_finite = np.isfinite(found).all() and np.isfinite(tiles).all()
        return (found, tiles) if is_finite and (np.abs(close) > 5 * allowed).all() else None

    def _run(self, features: Vectors) -> tuple[Vectors, Vectors]:
        features = np.ascontiguousarray(features, np.float32)
        inputs = [features, *self._splitting.run(None, {FEATURES: features})]
        with self._lock:
            outputs = self._compiled(inputs, share_inputs=True)
        return outputs[0], outputs[1]
