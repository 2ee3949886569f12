"""Write, read and run a slide classifier's folder, which Triton can also serve.

It names no patient. `mil train` puts it inside the study's folder, whose other files do.
"""

import hashlib
import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pathembed.errors import Message, ModelError, UsageError, refuse_newer_format, would_replace
from pathembed.export.repository.description import known_fields
from pathembed.export.repository.entry import CONFIG_FILE, ONNX_FILE
from pathembed.export.repository.triton_config import parameter_lines
from pathembed.support.arrays import Vectors
from pathembed.support.files import exists, finish_replacing, write_json

FORMAT_VERSION = 5
SCORER_FILE = "scorer.json"
MODEL_FOLDER, STUDY_FILE = "model", "study.json"
FEATURES = "features"
PROBABILITIES = "probabilities"
OUTPUTS = {"classify": PROBABILITIES, "regress": "value", "survival": "risk"}
TILE_PROBABILITIES = "tile_probabilities"


@dataclass(frozen=True, kw_only=True)
class ScorerDescription:
    """A model that maps a bag, float32 `[N, dim]`, to a probability for each of `classes`.

    For another `task` it gives one value or risk, and `classes` are the ends of that scale.
    """

    label: str
    classes: tuple[str, ...]
    positive: str | None
    threshold: float | None
    """With two classes, `positive` is predicted from this probability up."""
    recipe: dict[str, Any]
    """How the vectors that it learnt from were made."""
    fingerprint: str
    """SHA-256 of the ONNX file."""
    training: dict[str, Any]
    feature_mean: list[float]
    feature_variance: float
    seen: list[str]
    """Digests of the features that it trained or validated on, and before format 5 of the ids."""
    task: str = "classify"
    event: str | None = None
    by: str = "slide"
    tissue: dict[str, Any] | None = None
    """The tissue `classes` to which a bag is limited, and the `model` that classifies tiles."""
    comparators: dict[str, Any] | None = None
    """The baseline and the clinical model, to be scored beside it on an external cohort."""

    @property
    def dim(self) -> int:
        return int(self.recipe["dim"])


@dataclass(frozen=True)
class ScorerEntry:
    path: Path
    description: ScorerDescription
    format_version: int
    """The version in which the folder was written."""
    study: Path
    """The folder of the study's tables, if the model is still in it, or else the model's own."""
    seen_ids: Sequence[str] = ()
    """The study's digests of the slides, patients and hospitals that the model learnt from."""

    @property
    def name(self) -> str:
        """The name under which Triton serves it."""
        return self.study.resolve().name

    @property
    def onnx_path(self) -> Path:
        return self.path / ONNX_FILE


def is_scorer(path: Path) -> bool:
    return exists(_model_in(path) / SCORER_FILE)


def _model_in(folder: Path) -> Path:
    """The model's folder, given that or its study's."""
    finish_replacing(folder.parent if folder.name == MODEL_FOLDER else folder)
    finish_replacing(folder)
    return folder / MODEL_FOLDER if exists(folder / STUDY_FILE) else folder


def _study_record(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / STUDY_FILE).read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError) as error:
        raise ModelError(
            f"{folder / STUDY_FILE} is damaged ({error!r}). Copy or train the model again."
        ) from error


def open_scorer_entry(folder: Path) -> ScorerEntry:
    """Read a scorer's description, and check that the graph beside it is its own."""
    path = _model_in(folder)
    if not exists(path / SCORER_FILE) or not exists(path / ONNX_FILE):
        raise ModelError(
            f"{folder} is not a slide classifier: it needs {SCORER_FILE} and {ONNX_FILE}. "
            "Give the folder that `pathembed mil train` wrote."
        )
    try:
        stored = json.loads((path / SCORER_FILE).read_bytes())
        refuse_newer_format(path, stored["format_version"], FORMAT_VERSION, ModelError)
        description = ScorerDescription(**known_fields(ScorerDescription, stored, ["classes"]))
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(
            f"{path / SCORER_FILE} is damaged ({error!r}). Copy or train the model again."
        ) from error
    if hashlib.sha256((path / ONNX_FILE).read_bytes()).hexdigest() != description.fingerprint:
        raise ModelError(
            f"{path / ONNX_FILE} is damaged, or another model's. Copy or train the model again."
        )
    around = path.resolve().parent
    record = _study_record(around) if path.resolve().name == MODEL_FOLDER else {}
    if record.get("fingerprint") != description.fingerprint:
        return ScorerEntry(path, description, stored["format_version"], path)
    return ScorerEntry(path, description, stored["format_version"], around, record["seen"])


def require_replaceable(out: Path, reports: Sequence[str], inputs: str, *, overwrite: bool) -> None:
    """Refuse to write a study over other files. One with the same `inputs` may be repeated."""
    if is_scorer(out):
        if not overwrite and _study_record(out).get("inputs") != inputs:
            raise would_replace(out, "another study's model", Message("{out}"))
    elif not overwrite:
        for name in (MODEL_FOLDER, STUDY_FILE, *reports):
            if exists(out / name):
                raise would_replace(out, name, Message("{out}"))


def write_study_record(folder: Path, fingerprint: str, inputs: str, seen: Sequence[str]) -> None:
    write_json(folder / STUDY_FILE, {"fingerprint": fingerprint, "inputs": inputs, "seen": seen})


def delete_earlier_model(out: Path) -> None:
    """Before format 5 a model lay among its study's files, where a new one does not replace it."""
    if exists(out / SCORER_FILE):
        with suppress(FileNotFoundError):
            shutil.rmtree(out / ONNX_FILE.parent)
        for name in (CONFIG_FILE, SCORER_FILE):
            (out / name).unlink(missing_ok=True)


def write_scorer(path: Path, graph: bytes, description: ScorerDescription) -> None:
    """Write a scorer into a new folder."""
    stored = {"format_version": FORMAT_VERSION, **asdict(description)}
    (path / ONNX_FILE).parent.mkdir(parents=True)
    (path / ONNX_FILE).write_bytes(graph)
    (path / SCORER_FILE).write_text(json.dumps(stored, indent=2) + "\n")
    (path / CONFIG_FILE).write_text(_triton_config(description))


def _triton_config(description: ScorerDescription) -> str:
    classes = len(description.classes)
    width = classes if description.task == "classify" else 1
    public = ("label", "classes", "positive", "threshold", "recipe", "task")
    summary = json.dumps({name: getattr(description, name) for name in public})
    parameters = parameter_lines({"fingerprint": description.fingerprint, "scorer": summary})
    # The config has no name, so Triton takes the folder's.
    return f"""\
# Written by `pathembed mil train`. One request is one bag.
backend: "onnxruntime"
max_batch_size: 0
input [{{ name: "{FEATURES}" data_type: TYPE_FP32 dims: [-1, {description.dim}] }}]
output [
  {{ name: "{OUTPUTS[description.task]}" data_type: TYPE_FP32 dims: [{width}] }},
  {{ name: "{TILE_PROBABILITIES}" data_type: TYPE_FP32 dims: [-1, {classes}] }}
]
instance_group [{{ count: 1 kind: KIND_CPU }}]
{parameters}"""


class ScorerSession:
    """Scores bags from any thread, on the CPU, so that no result depends on the device."""

    def __init__(self, entry: ScorerEntry) -> None:
        # Listing or serving scorers does without ONNX Runtime.
        from pathembed.export.repository.sessions import open_session

        self._dim = entry.description.dim
        self.outputs = [OUTPUTS[entry.description.task], TILE_PROBABILITIES]
        self._session = open_session(entry.onnx_path)

    def run(self, features: Vectors) -> tuple[Vectors, Vectors]:
        """The bag's probabilities, value or risk, and the `[tiles, classes]` of its tiles."""
        if features.ndim != 2 or features.shape[1] != self._dim or not len(features):
            raise UsageError(
                f"A bag needs one or more rows of {self._dim} values, and this one has the shape "
                f"{features.shape}."
            )
        features = np.ascontiguousarray(features, np.float32)
        if not np.isfinite([features.min(), features.max()]).all():
            raise UsageError("The bag holds NaN or infinity.")
        try:
            bag, tiles = self._session.run(self.outputs, {FEATURES: features})
        except Exception as error:  # The runtime's errors have no base class of their own.
            raise ModelError(f"ONNX Runtime failed on {len(features)} tiles: {error}") from error
        if not np.isfinite(bag).all():
            raise ModelError("The bag's values are far outside the range that the model knows.")
        return bag, tiles
