"""Cut tiles that show as much tissue as a model's training tiles did, where that is known."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pathembed.errors import Message
from pathembed.export.repository.description import ModelDescription
from pathembed.slides.tiling import SCALE_TOLERANCE, Tiling

log = logging.getLogger(__name__)


def default_tiling(model: ModelDescription, given: Mapping[str, Any]) -> Tiling:
    """The model's own tiling, in which the `given` fields of `Tiling` are replaced."""
    tiling = Tiling(model.mpp or Tiling.mpp, model.input_px, scale_tolerance=SCALE_TOLERANCE)
    if model.tile_px:
        tiling = replace(tiling, tile_px=model.tile_px)
    if len(model.field_um) == 1:
        tiling = replace(tiling, mpp=float(f"{model.field_um[0] / tiling.tile_px:.6g}"))
    elif not given.keys() & {"mpp", "tile_px"}:  # Fields in µm would overrule those two.
        tiling = replace(tiling, field_um=model.field_um)
    return replace(tiling, **given)


def report_field_of_view(model: ModelDescription, tiling: Tiling) -> None:
    """Say whether a new collection's tiles show what the model's training tiles did."""
    if not model.field_um:
        return

    def was_trained_on(size_um: float) -> bool:
        return any(math.isclose(size_um, own, rel_tol=SCALE_TOLERANCE) for own in model.field_um)

    cut = _listed(tiling.sizes_um)
    if all(map(was_trained_on, tiling.sizes_um)):
        log.info("Slides are cut into tiles of %s µm, as %s was trained on.", cut, model.name)
    else:
        log.warning(
            Message(
                "{} was trained on tiles of {} µm, and this collection's show {} µm. To keep its "
                "field of view, leave out {mpp}, {tile_size}, {field_um} and {like}.",
                model.name,
                _listed(model.field_um),
                cut,
            )
        )


def _listed(sizes_um: Sequence[float]) -> str:
    return ", ".join(f"{size:.4g}" for size in sizes_um)
