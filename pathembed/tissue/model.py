"""A classifier of tiles: its file, and its place in a collection."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pathembed.errors import ModelError, UsageError, refuse_newer_format
from pathembed.stats.neighbours import nearest
from pathembed.store.catalogue import TISSUE_MODEL
from pathembed.store.collection import Collection
from pathembed.store.recipe import Recipe
from pathembed.store.snapshot import Snapshot
from pathembed.store.traces import note_own_classes
from pathembed.support.arrays import Mask, Vectors
from pathembed.support.text import brief, some_names
from pathembed.tables.cells import plain

FORMAT_VERSION = 1
MODEL_FILE = "tissue.json"
TISSUE_CLASS = "tissue_class"
"""The column that filters and tables know a tile's class by."""
MOST_CLASSES = 64
ClassNumbers = NDArray[np.uint8]
_ARRAYS = ("weights", "biases", "centres")
_COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#d55e00", "#56b4e9", "#f0e442"),
    *("#cc79a7", "#332288", "#8c6d31", "#999999", "#88cc44", "#882255"),
)


@dataclass(frozen=True, eq=False)
class TissueModel:
    """A tile's class is the largest of `weights @ vector + biases`.

    Nearly all tiles that it learnt from lay within `reach` of one of the classes' `centres`.
    """

    classes: tuple[str, ...]
    weights: Vectors
    biases: Vectors
    centres: Vectors
    reach: float
    recipe: Recipe
    from_patches: bool

    def __repr__(self) -> str:
        return brief(self, "classes", encoder=self.recipe.encoder)

    @property
    def colours(self) -> dict[str, str]:
        return {name: _COLOURS[at % len(_COLOURS)] for at, name in enumerate(self.classes)}

    def classify(self, vectors: Vectors) -> ClassNumbers:
        return np.asarray((vectors @ self.weights.T + self.biases).argmax(axis=1), np.uint8)

    def is_unfamiliar(self, vectors: Vectors) -> Mask:
        return nearest(vectors, self.centres, 1)[1][:, 0] > self.reach

    def names(self, classes: ClassNumbers) -> NDArray[np.object_]:
        return np.array(self.classes, object)[classes]

    def numbers(self, names: Sequence[str]) -> list[int]:
        if unknown := [name for name in names if plain(name) not in self.classes]:
            raise UsageError(
                f"The tissue model has no class {some_names(unknown)}. Its classes are: "
                f"{', '.join(self.classes)}."
            )
        return [self.classes.index(plain(name)) for name in names]

    @cached_property
    def fingerprint(self) -> str:
        numbers = b"".join(getattr(self, name).tobytes() for name in _ARRAYS)
        return hashlib.sha256(json.dumps([self.classes, self.reach]).encode() + numbers).hexdigest()

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "classes": self.classes,
            "recipe": json.loads(self.recipe.to_json()),
            "from_patches": self.from_patches,
            "fingerprint": self.fingerprint,
            "reach": self.reach,
            **{name: getattr(self, name).tolist() for name in _ARRAYS},
        }

    @classmethod
    def parse(cls, text: str | bytes, origin: object) -> Self:
        """Read a model from its JSON. `origin` is what error messages call it."""
        try:
            stored = json.loads(text)
            refuse_newer_format(origin, stored["format_version"], FORMAT_VERSION, ModelError)
            weights, biases, centres = (np.array(stored[name], np.float32) for name in _ARRAYS)
            recipe = Recipe.from_json(json.dumps(stored["recipe"]))
            classes, reach = tuple(stored["classes"]), stored["reach"]
            model = cls(classes, weights, biases, centres, reach, recipe, stored["from_patches"])
            if model.fingerprint != stored["fingerprint"]:
                raise ValueError("its fingerprint does not match")
        except (ValueError, KeyError, TypeError) as error:
            raise ModelError(f"{origin} is damaged ({error}). Copy or train it again.") from error
        return model

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (path := folder / MODEL_FILE).is_file():
            raise ModelError(
                f"{folder} has no {MODEL_FILE}. Give a folder that `pathembed tissue train` wrote."
            )
        return cls.parse(path.read_bytes(), path)


@dataclass(frozen=True)
class TissueChoice:
    """The `classes` of tissue whose tiles a MIL model uses, and the `model` that finds them."""

    model: TissueModel
    classes: tuple[str, ...]

    def __str__(self) -> str:
        return " or ".join(self.classes)

    @classmethod
    def of(cls, snapshot: Snapshot, names: str | Sequence[str]) -> Self:
        model = required_model(snapshot)
        numbers = model.numbers([names] if isinstance(names, str) else names)
        return cls(model, tuple(model.classes[at] for at in sorted(set(numbers))))

    def takes(self, classes: ClassNumbers) -> Mask:
        """Which tiles, given their class numbers, are of the chosen classes."""
        return np.isin(classes, self.model.numbers(self.classes))

    def to_json(self) -> dict[str, Any]:
        return {"classes": self.classes, "model": self.model.to_json()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], origin: object) -> Self:
        model = TissueModel.parse(json.dumps(stored.get("model")), origin)
        return cls(model, tuple(stored["classes"]))


def store_model(collection: Collection, model: TissueModel) -> None:
    """Store the model in a collection, where it then classifies present and future tiles."""
    note_own_classes(collection, model.classes)
    with collection.catalogue(write=True) as catalogue:
        catalogue.set_setting(TISSUE_MODEL, json.dumps(model.to_json()))
        catalogue.save_copy()


def tissue_model(snapshot: Snapshot) -> TissueModel | None:
    """The model that `tissue map` left in the collection, if any."""

    def read() -> TissueModel | None:
        with snapshot.layout.catalogue() as catalogue:
            text = catalogue.setting(TISSUE_MODEL)
        origin = f"The tissue model of {snapshot.layout.folder}"
        return TissueModel.parse(text, origin) if text else None

    return snapshot.cached("tissue model", read)


def required_model(snapshot: Snapshot) -> TissueModel:
    if model := tissue_model(snapshot):
        return model
    raise UsageError(
        f"The tiles of {snapshot.layout.folder} have no tissue classes yet. "
        "`pathembed tissue train` and `pathembed tissue map` give them some."
    )
