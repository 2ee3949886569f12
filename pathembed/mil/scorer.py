"""A saved slide classifier, and which embeddings it accepts. Nothing here needs torch."""

import hashlib
import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pathembed.errors import CohortError, Message, RecipeError, UnusableFileError
from pathembed.export.repository.scorer import ScorerSession, open_scorer_entry
from pathembed.mil.comparators import Comparators
from pathembed.stats.metrics import predict
from pathembed.store.collection import Collection
from pathembed.store.groups import hospital_of_slide, person_of
from pathembed.store.recipe import UNNAMED, Recipe
from pathembed.store.records import StoredSlide
from pathembed.support.arrays import Integers, Vectors
from pathembed.support.files import as_path
from pathembed.tables.cohort import spelling
from pathembed.tissue.model import TissueChoice

if TYPE_CHECKING:
    from pathembed.mil.large_bags import Bf16Session
log = logging.getLogger(__name__)


_SAMPLED_SLIDES, _SAMPLED_ROWS = 32, 512
_LEAST_PROFILE_SHARE, _LEAST_CORRELATION, _LEAST_PROFILE_DIM = 0.1, 0.25, 64
_LARGE_BAG_VALUES = 30_000_000
_SAME_ENCODER_ADVICE = Message(
    "If you know that one encoder made both in the same way, add {same_encoder}."
)
_CONTENT_ROWS = 64
_IDS_APART_FROM_FORMAT = 5


@dataclass(frozen=True, eq=False)
class BagScore:
    """`probabilities` is by class, and `tile_probabilities` by tile and class, in class order."""

    prediction: str
    probabilities: dict[str, float]
    tile_probabilities: Vectors
    output: float | None = None
    """The value or the risk, in place of `probabilities`."""
    rows: Integers | None = None
    """The tiles that were scored, if the model keeps to some classes of tissue."""


class NoSuchTissueError(CohortError):
    """A bag has no tile of the classes that the model keeps to."""


class Scorer:
    """The model in a folder that `mil train` wrote. Threads may share one.

    Unless it is `exact`, it scores a very large bag in bf16 where that agrees with fp32.
    """

    def __init__(self, folder: Path | str, *, exact: bool = False) -> None:
        entry = open_scorer_entry(as_path(folder))
        model = entry.description
        self.label, self.classes = model.label, model.classes
        self.positive, self.threshold = model.positive, model.threshold
        self.positive_index = None if model.positive is None else self.classes.index(model.positive)
        self.task, self.event, self.by = model.task, model.event, model.by
        self.recipe = Recipe.from_json(json.dumps(model.recipe))
        self.training, self.fingerprint = model.training, model.fingerprint
        self.seen = frozenset([*model.seen, *entry.seen_ids])
        self.knows_ids = bool(entry.seen_ids) or entry.format_version < _IDS_APART_FROM_FORMAT
        self.tissue = TissueChoice.from_json(model.tissue, entry.path) if model.tissue else None
        self.comparators = Comparators.from_json(model.comparators) if model.comparators else None
        self._model, self._entry = model, entry
        # Only AFS may run in bf16, as rounding could make the other distillations pick another
        # tile. Models of format 1 stay in fp32, so that their scores do not change.
        self._may_round = (
            not exact
            and entry.format_version > 1
            and model.training.get("distill") == "afs"
            and set(model.training.get("members", ())) != {"linear"}
        )
        self._session = ScorerSession(entry)

    def score(self, features: Vectors) -> BagScore:
        """Score one bag, [tiles, dim]. The caller must check its recipe."""
        rows = self._rows_of_tissue(features)
        probabilities, tiles = self._run(features if rows is None else features[rows])
        (predicted,) = predict(probabilities[None], self.positive_index, self.threshold)
        if self.task != "classify":
            output = float(probabilities[0])
            said = f"{output:z.4g}" if self.task == "regress" else self.classes[predicted]
            return BagScore(said, {}, tiles, output, rows)
        by_class = dict(zip(self.classes, probabilities.tolist(), strict=True))
        return BagScore(self.classes[predicted], by_class, tiles, rows=rows)

    def knows_by_id(self, slide: StoredSlide) -> tuple[bool, bool]:
        """Whether it was trained on a slide with this id, and on a case or patient with this one's.

        Hospitals number their own patients, so at one that it never saw, an id means nothing.
        """
        hospital = hospital_of_slide(slide)
        if (
            self.training.get("knows_hospitals")
            and hospital
            and hospital_hash(hospital) not in self.seen
        ):
            return False, False
        is_seen = slide_hash(slide.slide_id) in self.seen
        return is_seen, is_seen or not self.seen.isdisjoint(patient_hashes(slide))

    def baseline_outputs(self, features: Vectors, scored: BagScore) -> Vectors | None:
        """What the linear baseline says of a bag that was `scored`. Early models saved none."""
        if self.comparators is None:
            return None
        kept = features if scored.rows is None else features[scored.rows]
        outputs = self.comparators.baseline.outputs(kept.mean(axis=0, dtype=float, keepdims=True))
        return np.asarray(outputs[0])

    def _rows_of_tissue(self, features: Vectors) -> Integers | None:
        if self.tissue is None:
            return None
        rows = np.flatnonzero(self.tissue.takes(self.tissue.model.classify(features)))
        if not len(rows):
            raise NoSuchTissueError(f"No tile is {self.tissue}, to which the model keeps.")
        return rows

    def _run(self, features: Vectors) -> tuple[Vectors, Vectors]:
        fast = self._may_round and features.size >= _LARGE_BAG_VALUES and self._bf16
        return (fast and fast.run(features)) or self._session.run(features)

    @cached_property
    def _bf16(self) -> "Bf16Session | None":
        from pathembed.mil.large_bags import Bf16Session
        from pathembed.serving.engines import has_bf16

        return Bf16Session(self._entry, self._session) if has_bf16() else None

    def require_recipe(self, collection: Collection, *, same_encoder: bool = False) -> None:
        """Refuse a collection whose embeddings were made another way than the model's.

        `same_encoder` vouches for imported features, whose origin the files cannot prove.
        """
        ours, theirs = self.recipe, collection.recipe
        vouchable = ours.dim == theirs.dim and None in (ours.source, theirs.source)
        if vouchable and same_encoder:
            return
        if not ours.has_same_model(theirs):
            fix = (
                _SAME_ENCODER_ADVICE if vouchable else "Embed the slides with the model's encoder."
            )
            raise RecipeError(
                Message(
                    "The model was trained on another recipe, {}, than that of {}, {}. {}",
                    _model_title(ours),
                    collection.folder,
                    _model_title(theirs),
                    fix,
                )
            )
        changes = ours.tiling_changes(theirs)
        if changes.keys() - {"sample", "seed", "scale_tolerance"}:
            raise RecipeError(
                f"The model was trained on another recipe: {'; '.join(changes.values())}. "
                "Embed the slides into a new collection with the model's tiling."
            )
        if "sample" in changes:
            log.warning("The model learnt from bags of another size: %s.", changes["sample"])
        if "scale_tolerance" in changes:
            log.warning(
                "The model learnt from tiles of a slightly other scale: %s.",
                changes["scale_tolerance"],
            )
        if ours.source is None and ours.encoder == UNNAMED:
            self._require_resemblance(collection)

    def _require_resemblance(self, collection: Collection) -> None:
        """Refuse features of an unnamed encoder whose means do not correlate with the model's."""
        slides = [slide for slide in collection.slides() if slide.tiles]
        samples = []
        for slide in slides[:: 1 + len(slides) // _SAMPLED_SLIDES]:
            with suppress(UnusableFileError):  # It is named when it is scored.
                samples.append(
                    collection.reader.read(slide.file, slide.rows[:_SAMPLED_ROWS]).features
                )
        if not samples or any(content_hash(sample) in self.seen for sample in samples):
            return
        trained = np.array(self._model.feature_mean)
        found = np.mean([sample.mean(axis=0, dtype=float) for sample in samples], axis=0)
        profile_share = max(trained.var(), found.var()) / self._model.feature_variance
        if len(trained) >= _LEAST_PROFILE_DIM and profile_share > _LEAST_PROFILE_SHARE:
            correlation = np.cov(trained, found, bias=True)[0, 1] / (
                trained.std() * found.std() or 1
            )
            if correlation < _LEAST_CORRELATION:
                raise RecipeError(
                    Message(
                        "The features in {} seem to be of another recipe than the model's: their "
                        "means correlate at only {:.2f}. {}",
                        collection.folder,
                        correlation,
                        _SAME_ENCODER_ADVICE,
                    )
                )
        log.warning(
            Message(
                "Neither these features nor the model's name their encoder. The scores mean "
                "something only if it is the same one; {same_encoder} says so."
            )
        )


def _model_title(recipe: Recipe) -> str:
    return ("imported " if recipe.source is None else "") + recipe.model_title


def slide_hash(slide_id: str) -> str:
    return _digest(b"slide:" + slide_id.encode())


def patient_hashes(slide: StoredSlide) -> list[str]:
    return [_digest(b"case:" + name.encode()) for name in (slide.case_id, person_of(slide))]


def hospital_hash(hospital: str) -> str:
    return _digest(b"hospital:" + spelling(hospital).encode())


def content_hash(features: Vectors) -> str:
    """A hash of a bag's first rows, which recognises it under another name."""
    return _digest(b"content:" + features[:_CONTENT_ROWS].tobytes())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
