"""A MIL model's scores and heatmaps."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Depends, HTTPException, Query
from PIL import Image

from pathembed.errors import SlideError
from pathembed.mil.heatmaps import colours
from pathembed.mil.results import Score
from pathembed.slides.images import encode_jpeg
from pathembed.store.collection import retry_if_changed
from pathembed.store.pixels import fitted
from pathembed.web.api.slides import Jpeg
from pathembed.web.atlas import IN_TURN, Classifier, TheAtlas

router = APIRouter(tags=["Scores"], dependencies=IN_TURN)
_PICTURE_PX = 512
_NO_IMAGE_GREY = 235


def _classifier(atlas: TheAtlas) -> Classifier:
    if atlas.classifier is None:
        raise HTTPException(
            404, "There is no model. Start the server with `pathembed ui --model FOLDER`."
        )
    return atlas.classifier


TheClassifier = Annotated[Classifier, Depends(_classifier)]


@dataclass(frozen=True)
class Heatmap:
    """Each tile's probability of the class `shown`.

    `strength` is -1 or 1 at the slide's strongest tile against or for it, and gives the `colours`.
    """

    shown: str
    coords: list[list[int]] | None
    size_px: list[int]
    probabilities: list[float]
    strength: list[float]
    colours: list[str]


@router.get("/scores", response_model=None, responses={200: {"model": list[Score]}})
def list_scores(
    atlas: TheAtlas,
    classifier: TheClassifier,
    slide: Annotated[list[str] | None, Query(description="Repeatable. Default: all.")] = None,
) -> list[dict[str, Any]]:
    """The list that `pathembed mil score --json` prints."""

    def read() -> list[Score]:
        return classifier.scores([*map(atlas.slide, slide)] if slide else atlas.collection.slides())

    return [score.to_json() for score in retry_if_changed(read)]


@router.get("/heatmap")
def get_heatmap(atlas: TheAtlas, classifier: TheClassifier, slide: str) -> Heatmap:
    """The evidence of each of a slide's tiles, in their stored order."""
    found = retry_if_changed(lambda: classifier.heatmap(atlas.slide(slide)))
    return Heatmap(
        found.shown,
        None if found.coords is None else found.coords.tolist(),
        found.size_px.tolist(),
        found.probabilities.tolist(),
        found.strength.astype(float).round(4).tolist(),
        [f"#{colour.tobytes().hex()}" for colour in colours(found.strength)],
    )


@router.get("/heatmap/picture", response_class=Jpeg)
def picture_of_heatmap(atlas: TheAtlas, classifier: TheClassifier, slide: str) -> Jpeg:
    """The heatmap over the slide, which is grey so that stain is not taken for evidence."""
    found = retry_if_changed(lambda: classifier.heatmap(atlas.slide(slide)))
    box = found.extent
    if found.slide.kind == "patch":
        raise HTTPException(404, f"{slide} is a patch, which has no heatmap.")
    try:
        tissue = Image.fromarray(atlas.open_slides.read(found.slide, box, _PICTURE_PX))
    except SlideError:
        tissue = Image.new("L", fitted(box, _PICTURE_PX), _NO_IMAGE_GREY)
    return Jpeg(encode_jpeg(np.asarray(found.over(tissue, box))))
