"""The collection as a whole, with the columns that a search can be filtered by."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal

import numpy as np
from fastapi import APIRouter

from pathembed.store.collection import Collection
from pathembed.store.columns import Columns, cell, tile_kinds
from pathembed.store.integrity import skipping_damaged
from pathembed.store.snapshot import Snapshot
from pathembed.tables.cells import number
from pathembed.tables.cohort import LABEL, one_spelling
from pathembed.tissue.model import TISSUE_CLASS, tissue_model
from pathembed.tissue.tile_classes import TileClasses
from pathembed.web.atlas import TheAtlas
from pathembed.web.transfers import LIMITS, Limits

router = APIRouter(tags=["Collection"])

_MOST_VALUES = 500
_FEWEST_FOR_A_RANGE = 7


@dataclass(frozen=True)
class Value:
    value: str
    slides: int


@dataclass(frozen=True)
class Column:
    """A column to filter by. `values` is empty if there are over 500.

    A column of many numbers also has its `low` and `high` ends.
    """

    name: str
    values: list[Value]
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Model:
    """A model of the column `label`. Of two classes, `positive` wins from `threshold` up."""

    label: str
    classes: list[str]
    positive: str | None
    threshold: float | None
    task: str


@dataclass(frozen=True)
class Overview:
    """The collection, as the page needs it.

    `label` is the column that holds the diagnosis. Imported features take no images.
    `tissue_classes` are those of `pathembed tissue map`, with their colours.
    """

    name: str
    encoder: str
    takes_images: bool
    cases: int
    slides: int
    tiles: int
    label: str | None
    columns: list[Column]
    model: Model | None
    limits: Limits
    tissue_classes: dict[str, str]


@dataclass(frozen=True)
class Health:
    """`version` is the collection's revision, which every write raises.

    `setup` changes if the server is started with another model or label.
    """

    status: Literal["ok"]
    encoder: str
    tiles: int
    version: str
    setup: str


@router.get("/collection")
def describe_collection(atlas: TheAtlas) -> Overview:
    """Counts, the columns to filter by, the classifier and the limits on uploads."""
    collection, model = atlas.collection, None
    if atlas.classifier:
        scorer = atlas.classifier.scorer
        model = Model(
            scorer.label, list(scorer.classes), scorer.positive, scorer.threshold, scorer.task
        )
    slides, columns = collection.slides(), columns_of(collection)
    return Overview(
        name=collection.folder.name,
        encoder=collection.recipe.encoder,
        takes_images=collection.recipe.source is not None,
        cases=len({slide.case_id for slide in slides}),
        slides=len(slides),
        tiles=sum(slide.tiles for slide in slides),
        label=Columns(collection.snapshot()).label(atlas.label),
        columns=columns,
        model=model,
        limits=LIMITS,
        tissue_classes=tissue.colours if (tissue := tissue_model(collection.snapshot())) else {},
    )


@router.get("/health")
def health(atlas: TheAtlas) -> Health:
    """Answers if the catalogue can be read."""
    snapshot = atlas.collection.snapshot()
    setup = f"{atlas.label} {atlas.classifier and atlas.classifier.scorer.fingerprint}"
    tiles = int(snapshot.tiles.sum())
    return Health("ok", atlas.recipe.encoder, tiles, str(snapshot.revision), setup)


def columns_of(collection: Collection) -> list[Column]:
    """The metadata, and the tiles' labels, magnification and classes, where any slide has them."""
    return skipping_damaged(
        collection, lambda snapshot: snapshot.cached("filters", lambda: _columns(snapshot))
    )


def _columns(snapshot: Snapshot) -> list[Column]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for slide, kinds in zip(snapshot.slides, tile_kinds(snapshot), strict=True):
        for name in dict.fromkeys([*slide.metadata, LABEL, "magnification"]):
            values = {cell(snapshot.recipe, slide, name, kind) for kind in kinds}
            counts[name].update(values - {""})
    if TISSUE_CLASS not in counts and (model := tissue_model(snapshot)):
        holders = np.count_nonzero(TileClasses.of(snapshot, model).counts, axis=0)
        counts[TISSUE_CLASS].update(dict(zip(model.classes, holders.tolist(), strict=True)))
    return [_column(name, values) for name, values in counts.items() if values]


def _column(name: str, written: Counter[str]) -> Column:
    counts: Counter[str] = Counter()
    for text, spelt in one_spelling(written).items():
        counts[spelt] += written[text]
    numbers = {text: value for text in counts if math.isfinite(value := number(text))}
    listed = sorted(counts, key=lambda text: (numbers.get(text, math.inf), text.casefold()))
    values = [Value(text, counts[text]) for text in listed] if len(listed) <= _MOST_VALUES else []
    # A few cells such as "unknown" do not stop age from being a number.
    if len(numbers) >= max(_FEWEST_FOR_A_RANGE, 0.8 * len(counts)):
        return Column(name, values, min(numbers.values()), max(numbers.values()))
    return Column(name, values)
