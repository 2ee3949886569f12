"""Where on a slide the evidence for a class lies: as numbers, pictures, GeoJSON and a table."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from pathembed.errors import CohortError, Message, SlideError, UsageError
from pathembed.mil.scorer import BagScore, Scorer
from pathembed.slides.geometry import Box
from pathembed.slides.slide import Slide
from pathembed.slides.tiling import drawn_sides
from pathembed.store.pixels import open_stored
from pathembed.store.recipe import coords_in_um
from pathembed.store.records import StoredSlide, Tiles
from pathembed.support.arrays import Integers, Pixels, Vectors
from pathembed.support.file_names import file_stem
from pathembed.support.files import replacing, write_file
from pathembed.tables.writing import write_csv

# Blue, near-white and red: a diverging scale that survives colour blindness.
_SCALE = np.array([(33, 102, 172), (247, 247, 247), (202, 0, 32)])
_OVERLAY_SIDE_PX = 1600
_LEGEND_WIDTH_PX, _LEGEND_HEIGHT_PX = 560, 84
_TOP_TILES, _TOP_COLUMNS, _TOP_TILE_PX, _CAPTION_PX = 12, 4, 224, 24


@dataclass(frozen=True, eq=False)
class Heatmap:
    """Each tile's probability of the class `shown`: the positive one, or else the predicted one.

    A tile that says nothing has 1 / classes, and in a large bag all stay close to that. So
    `strength` rescales them for display: -1 or 1 is the slide's strongest tile against or for.
    """

    slide: StoredSlide
    shown: str
    slide_probability: float | None
    probabilities: Vectors
    strength: Vectors
    coords: Integers | None
    size_px: Integers
    prediction: str = ""
    rows: Integers | None = None
    """The tiles' numbers in the slide, if only some were scored."""

    @property
    def extent(self) -> Box:
        """The level-0 box around all tiles."""
        left, top = self._corners().min(axis=0).tolist()
        right, bottom = (self._corners() + self.size_px[:, None]).max(axis=0).tolist()
        return Box(left, top, right - left, bottom - top)

    def ranking(self) -> Integers:
        """Tile numbers, the likeliest first."""
        return np.argsort(-self.probabilities, kind="stable")

    def layer(self, box: Box, width: int, height: int) -> Pixels:
        """RGBA to lay over the level-0 `box`. Where tiles overlap, the stronger is on top."""
        corners = self._corners() - (box.x, box.y)
        scale = np.tile([width / box.width, height / box.height], 2)
        edges = np.rint(np.hstack([corners, corners + self.size_px[:, None]]) * scale).astype(int)
        edges[:, 2:] = np.maximum(edges[:, 2:], edges[:, :2] + 1)
        opacity = 255 * (0.3 + 0.5 * np.abs(self.strength))
        rgba = np.column_stack([colours(self.strength), opacity]).astype(np.uint8)
        layer = np.zeros((height, width, 4), np.uint8)
        for at in np.argsort(np.abs(self.strength)):
            left, top, right, bottom = edges[at].clip(0)
            layer[top:bottom, left:right] = rgba[at]
        return layer

    def over(self, tissue: Image.Image, box: Box) -> Image.Image:
        """The heatmap laid over a picture of the level-0 `box`, as RGB."""
        # The tissue is made grey, as the stain's own pink and blue would be taken for evidence.
        grey, layer = tissue.convert("L"), Image.fromarray(self.layer(box, *tissue.size))
        return Image.alpha_composite(grey.convert("RGBA"), layer).convert("RGB")

    def geojson(self) -> str:
        """Tiles for QuPath, whose origin is the corner of the slide's scanned area."""
        if coords_in_um(self.slide):
            raise CohortError(
                Message(
                    "{} has its coordinates in µm. Import it with {slides}.", self.slide.slide_id
                )
            )
        corners = self._corners() - (self.slide.origin_x_px, self.slide.origin_y_px)
        square = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)])
        rings = corners[:, None] + square * self.size_px[:, None, None]
        columns = (rings, colours(self.strength), self.probabilities, self.strength)
        features = [
            {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [ring]},
                "properties": {
                    "objectType": "tile",
                    "color": colour,
                    "measurements": {f"P({self.shown})": probability, "Strength": strength},
                },
            }
            for ring, colour, probability, strength in zip(
                *(column.tolist() for column in columns), strict=True
            )
        ]
        collection = {"type": "FeatureCollection", "features": features}
        return json.dumps(collection, separators=(",", ":"))

    def _corners(self) -> Integers:
        if self.coords is None:
            raise CohortError(f"{self.slide.slide_id} was imported without coordinates.")
        return self.coords


def heatmap_of(slide: StoredSlide, tiles: Tiles, scorer: Scorer, score: BagScore) -> Heatmap:
    shown = scorer.positive or score.prediction
    probabilities = score.tile_probabilities[:, scorer.classes.index(shown)]
    bounded = probabilities.astype(float).clip(1e-6, 1 - 1e-6)
    evidence = np.log(bounded * (len(scorer.classes) - 1) / (1 - bounded))
    # The root keeps weaker tiles visible beside the strongest.
    strength = np.sign(evidence) * np.sqrt(np.abs(evidence) / (np.abs(evidence).max() or 1))
    scored = slice(None) if score.rows is None else score.rows
    return Heatmap(
        slide,
        shown,
        score.probabilities.get(shown),
        probabilities,
        strength.astype(np.float32),
        None if tiles.coords is None else tiles.coords[scored],
        drawn_sides(tiles.coords, tiles.size_px)[scored],
        score.prediction,
        score.rows,
    )


def colours(strength: NDArray[np.floating]) -> Pixels:
    channels = [np.interp(strength, (-1, 0, 1), channel) for channel in _SCALE.T]
    return np.stack(channels, axis=-1).round().astype(np.uint8)


def write_heatmap(heatmap: Heatmap, folder: Path) -> list[str]:
    """Write as many of a heatmap's files as the slide allows.

    Returns why any are missing, as phrases that follow "N slides" in a warning.
    """
    base = folder / file_stem(heatmap.slide.slide_id)
    # The table is written first, so a GeoJSON without one is somebody's annotations.
    if Path(f"{base}.geojson").exists() and not Path(f"{base}.csv").exists():
        raise UsageError(
            Message("{}.geojson is not a heatmap. Choose another folder for {heatmaps}.", base)
        )
    _write_table(heatmap, Path(f"{base}.csv"))
    if heatmap.coords is None or heatmap.slide.kind == "patch":
        return ["have no coordinates, so they get only a table of their tiles"]
    shortfalls: list[str] = []
    if coords_in_um(heatmap.slide):
        shortfalls.append(Message("get no GeoJSON, as they were imported in µm with no {slides}"))
    else:
        write_file(Path(f"{base}.geojson"), heatmap.geojson())
    pictures = _pictures_from_slide(heatmap)
    if not pictures:
        shortfalls.append("are gone or changed, so get a blank background and no tile pictures")
        Path(f"{base}.top.jpg").unlink(missing_ok=True)
        pictures = {"png": _overlay(heatmap, None)}
    for suffix, picture in pictures.items():
        with replacing(Path(f"{base}.{suffix}")) as partial:
            picture.save(partial, "PNG" if suffix == "png" else "JPEG", quality=90)
    return shortfalls


def _write_table(heatmap: Heatmap, path: Path) -> None:
    numbers = np.arange(len(heatmap.probabilities)) if heatmap.rows is None else heatmap.rows
    columns: dict[str, NDArray[Any]] = {"tile": numbers}
    if heatmap.coords is not None:
        unit = "um" if coords_in_um(heatmap.slide) else "px"
        places = zip(("x", "y", "size"), (*heatmap.coords.T, heatmap.size_px), strict=True)
        columns |= {f"{name}_{unit}": values for name, values in places}
    ranking = heatmap.ranking()
    rows = zip(*(v[ranking] for v in (*columns.values(), heatmap.probabilities)), strict=True)
    write_csv(path, [*columns, f"p_{heatmap.shown}"], rows)


def _pictures_from_slide(heatmap: Heatmap) -> dict[str, Image.Image]:
    stored = heatmap.slide
    with suppress(SlideError), open_stored(stored) as slide:
        if (slide.width_px, slide.height_px) == (stored.width_px, stored.height_px):
            return {"png": _overlay(heatmap, slide), "top.jpg": _top_tiles(heatmap, slide)}
    return {}


def _overlay(heatmap: Heatmap, slide: Slide | None) -> Image.Image:
    box: Box = slide.bounds if slide else heatmap.extent
    zoom = min(1, _OVERLAY_SIDE_PX / max(box.width, box.height))
    size = max(1, round(box.width * zoom)), max(1, round(box.height * zoom))
    tissue = Image.new("L", size, 205)
    if slide:
        tissue = Image.fromarray(slide.read_region(box.x, box.y, box.width, box.height, *size))
    page = Image.new("RGB", (max(size[0], _LEGEND_WIDTH_PX), size[1] + _LEGEND_HEIGHT_PX), "white")
    page.paste(heatmap.over(tissue, box))
    page.paste(_legend(heatmap, page.width), (0, size[1]))
    return page


def _legend(heatmap: Heatmap, width: int) -> Image.Image:
    legend = Image.new("RGB", (width, _LEGEND_HEIGHT_PX), "white")
    left, right = 12, _LEGEND_WIDTH_PX - 12
    bar = np.tile(colours(np.linspace(-1, 1, right - left)), (14, 1, 1))
    legend.paste(Image.fromarray(bar), (left, 36))
    draw, font = ImageDraw.Draw(legend), ImageFont.load_default(16)
    title = f"Predicted: {heatmap.prediction}."
    if heatmap.slide_probability is not None:
        title = f"P({heatmap.shown}) = {heatmap.slide_probability:.3f}."
    draw.text((left, 10), f"{title} Colours are relative to the strongest tile.", "black", font)
    draw.text((left, 56), "Against", "black", font)
    draw.text((right, 56), f"For {heatmap.shown}", "black", font, anchor="ra")
    return legend


def _top_tiles(heatmap: Heatmap, slide: Slide) -> Image.Image:
    assert heatmap.coords is not None
    top = heatmap.ranking()[:_TOP_TILES]
    across, down = _TOP_TILE_PX + 4, _TOP_TILE_PX + _CAPTION_PX
    rows = -(-len(top) // _TOP_COLUMNS)
    sheet = Image.new("RGB", (across * min(len(top), _TOP_COLUMNS), down * rows), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for rank, at in enumerate(top):
        (x, y), side = heatmap.coords[at].tolist(), int(heatmap.size_px[at])
        left, upper = rank % _TOP_COLUMNS * across, rank // _TOP_COLUMNS * down
        pixels = slide.read_region(x, y, side, side, _TOP_TILE_PX, _TOP_TILE_PX)
        sheet.paste(Image.fromarray(pixels), (left, upper))
        caption = f"{rank + 1}. p {heatmap.probabilities[at]:.4f} at {x}, {y}"
        draw.text((left + 2, upper + _TOP_TILE_PX + 3), caption, "black", font)
    return sheet
