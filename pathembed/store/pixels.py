"""The pixels behind stored tiles, for as long as their slide is the one that was embedded."""

from collections.abc import Sequence

from pathembed.errors import InstallationError, SlideError
from pathembed.remote.locations import Location, locate
from pathembed.slides.digests import is_as_embedded
from pathembed.slides.discovery import source_at
from pathembed.slides.failures import decoding
from pathembed.slides.geometry import Box
from pathembed.slides.images import load_image
from pathembed.slides.resampling import resize
from pathembed.slides.slide import Slide, open_slide
from pathembed.store.records import StoredSlide
from pathembed.support.arrays import Pixels

# Boxes are in pixels, so any scale serves for a slide that never had one.
_ANY_MPP = 0.5


def read_boxes(
    stored: StoredSlide, boxes: Sequence[Box], longest_px: int, *, icc: bool = False
) -> list[Pixels]:
    """Level-0 boxes of a stored slide, or the whole of a patch, `longest_px` on the longer side."""
    if stored.kind == "patch":
        return [read_patch(stored, longest_px)] * len(boxes)
    with open_stored(stored, icc=icc) as slide:
        return [read_box(slide, box, longest_px) for box in boxes]


def read_patch(stored: StoredSlide, longest_px: int) -> Pixels:
    """The whole image of a stored patch, at most `longest_px` on its longer side."""
    return shrunk(load_image(_unchanged_path(stored)), longest_px)


def open_stored(stored: StoredSlide, *, icc: bool = False) -> Slide:
    """Open the file of a stored slide, unless it has changed or gone."""
    return open_slide(_unchanged_path(stored), mpp=stored.mpp or _ANY_MPP, icc=icc)


def read_box(slide: Slide, box: Box, longest_px: int) -> Pixels:
    return slide.read_region(box.x, box.y, box.width, box.height, *fitted(box, longest_px))


def _unchanged_path(stored: StoredSlide) -> Location:
    if stored.path is None:
        raise SlideError(f"{stored.slide_id} was stored without its image.")
    path = locate(stored.path)
    try:
        is_there = path.exists()
    except InstallationError as error:  # Searching goes on without the pictures.
        raise SlideError(error.message) from error
    if not is_there:
        raise SlideError(f"{path} is gone. If it has moved, `pathembed relink FOLDER` finds it.")
    # An imported slide's digest is that of its feature file.
    digest = "" if stored.kind == "imported" else stored.digest
    with decoding(path):
        if digest and not is_as_embedded(source_at(path), stored.stamp, digest):
            raise SlideError(f"{path} has changed since it was embedded. Embed it again.")
    return path


def shrunk(pixels: Pixels, longest_px: int) -> Pixels:
    """The image with its shape kept, at most `longest_px` on its longer side."""
    height, width = pixels.shape[:2]
    return resize(pixels, *fitted(Box(0, 0, width, height), min(longest_px, max(width, height))))


def fitted(box: Box, longest_px: int) -> tuple[int, int]:
    """The width and height of `box`, scaled to `longest_px` on its longer side."""
    scale = longest_px / max(box.width, box.height)
    return max(1, round(box.width * scale)), max(1, round(box.height * scale))
