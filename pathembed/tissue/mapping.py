"""`tissue map`: a class for every stored tile, and each slide's share of each."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from threadpoolctl import threadpool_limits

from pathembed.errors import RecipeError
from pathembed.store.collection import Collection
from pathembed.store.integrity import skipping_damaged
from pathembed.store.means import sampled_means_of
from pathembed.store.outlines import write_outlines
from pathembed.store.recipe import UNNAMED, Recipe
from pathembed.store.snapshot import Snapshot
from pathembed.support.files import as_path
from pathembed.support.text import brief, warn_about
from pathembed.tables.frames import ResultList, Rows
from pathembed.tables.writing import write_csv
from pathembed.tissue.model import TissueModel, store_model
from pathembed.tissue.tile_classes import TileClasses

log = logging.getLogger(__name__)
_MANY_UNFAMILIAR = 0.3


@dataclass(frozen=True)
class SlideShares:
    """The share of a slide's tiles in each class. Without tiles, all are 0.

    `unfamiliar` is the share of a sample that is unlike every class, and got the nearest.
    """

    slide_id: str
    case_id: str
    tiles: int
    shares: dict[str, float]
    unfamiliar: float


class TissueShares(ResultList[SlideShares]):
    """The shares of each slide, as a list that a notebook shows as a table."""

    _html_options: ClassVar = {"max_rows": 20, "float_format": "{:.3f}".format}

    def __init__(
        self, slides: Iterable[SlideShares], classes: Sequence[str], left_out: Sequence[str]
    ) -> None:
        super().__init__(slides)
        self.classes = classes
        self.left_out = left_out
        """The slides whose features are damaged or missing."""

    def table(self) -> Rows:
        """A header, with a column `share_CLASS` for each class, and a row for each slide."""
        header = ["slide_id", "case_id", "tiles", *(f"share_{name}" for name in self.classes)]
        rows: list[list[object]] = [
            [slide.slide_id, slide.case_id, slide.tiles, *slide.shares.values(), slide.unfamiliar]
            for slide in self
        ]
        return [*header, "unfamiliar"], rows

    def __repr__(self) -> str:
        return brief(self, slides=len(self), classes=len(self.classes))


def map_tissue(
    collection: Path | str,
    model: Path | str,
    *,
    geojson: Path | str | None = None,
    csv: Path | str | None = None,
    progress: bool = False,
) -> TissueShares:
    """Classify every tile with the `model` of `train_tissue`, which the collection then keeps.

    `geojson` is a folder for polygons that QuPath opens, and `csv` a file for the shares.
    """
    opened, loaded = Collection(collection), TissueModel.load(as_path(model))
    _require_compatible(loaded, opened.recipe)

    def work(snapshot: Snapshot) -> TissueShares:
        classes = TileClasses(snapshot, loaded, progress=progress)
        if geojson:
            classed = ((slide, classes.of_slide(at)) for at, slide in enumerate(snapshot.slides))
            write_outlines(as_path(geojson), "tissue classes", snapshot, classed, loaded.colours)
        table = (classes.counts / snapshot.tiles.clip(1)[:, None]).tolist()
        shares = (dict(zip(loaded.classes, row, strict=True)) for row in table)
        unfamiliar_shares = sampled_means_of(
            snapshot, lambda rows: loaded.is_unfamiliar(rows)[:, None], 1
        )
        rows = (
            SlideShares(
                slide.slide_id, slide.case_id, slide.tiles, own, round(float(unfamiliar), 3)
            )
            for slide, own, unfamiliar in zip(
                snapshot.slides, shares, unfamiliar_shares[:, 0], strict=True
            )
        )
        return TissueShares(rows, loaded.classes, snapshot.left_out)

    # The products are small, and BLAS's threads would spin on the cores of the readers.
    with threadpool_limits(1, "blas"):
        found = skipping_damaged(opened, work)
    warn_about(
        "slides have many tiles unlike all that the model learnt from, so their shares may be "
        "wrong. Train one on boxes in this collection, with some on these slides",
        [
            slide.slide_id
            for slide in found
            if slide.tiles > 1 and slide.unfamiliar >= _MANY_UNFAMILIAR
        ],
    )
    if csv:
        write_csv(as_path(csv), *found.table())
    store_model(opened, loaded)
    return found


def _require_compatible(model: TissueModel, recipe: Recipe) -> None:
    try:
        recipe.require_same_model(model.recipe)
    except RecipeError as error:
        raise RecipeError(f"The tissue model was trained with another encoder. {error}") from None
    if recipe.source is None and recipe.encoder == UNNAMED:
        log.warning(
            "These features do not name their encoder. The classes mean something only if the "
            "model learnt from features of the same one."
        )
    ours, theirs = (
        each.tiling.sizes_um if each.tiling else None for each in (model.recipe, recipe)
    )
    sizes = ", ".join(f"{size:g}" for size in theirs or ())
    if model.from_patches and theirs:
        log.info("The model learnt from patches. It does best if they showed about %s µm.", sizes)
    elif ours and theirs and not set(theirs) <= set(ours):
        raise RecipeError(
            f"The tissue model learnt from tiles of another size than these, of {sizes} µm. "
            "Train one in a collection that is tiled as this one is."
        )
