"""`survey_stains`: pictures of the stains that training would find, and of the views it makes."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from pathembed.errors import UsageError
from pathembed.slides.inputs import resolve_inputs
from pathembed.store.collection import as_ids
from pathembed.support.file_names import file_stem, strip_slide_extension
from pathembed.support.files import as_path, as_paths, replacing
from pathembed.support.text import brief, some_names
from pathembed.tables.frames import Rows, Tabular, rows_of_records
from pathembed.training.cutting import Pack, cut_groups, group_inputs, patch_side
from pathembed.training.recipes import STAIN_RANGES, StainRanges, TrainingRecipe, recipe_for
from pathembed.training.settings import Settings
from pathembed.training.stain import Stain
from pathembed.training.views import PLAIN, Stains, View, make_views, reconstruct, views_of

_SAMPLED_TILES = 200
_SHEET_TILES = 6
_CANDIDATES = 24
_RESTAINED = 4
_COLOURS = {"narrow": "tab:green", "wide": "tab:blue", "chosen": "tab:red"}


@dataclass(frozen=True, kw_only=True)
class StainSurvey(Tabular):
    stains: dict[str, Stain]
    """By slide, or by the case or folder of a group of patches."""
    plot: Path
    sheets: list[Path]
    failed: list[dict[str, str]]

    def table(self) -> Rows:
        """A row for each slide or group of patches."""
        header, rows = rows_of_records(self.stains.values(), Stain)
        return ["name", *header], [
            [name, *row] for name, row in zip(self.stains, rows, strict=True)
        ]

    def __repr__(self) -> str:
        return brief(self, "plot", stains=len(self.stains), failed=len(self.failed))


def survey_stains(
    inputs: Path | str | Sequence[Path | str],
    out: Path | str,
    *,
    slides: str | Sequence[str] = (),
    **options: Any,
) -> StainSurvey:
    """Fit every slide's stain, plot their strengths, and draw a contact sheet for each of `slides`.

    By default those are the palest, the middle and the darkest slide. `options` are as for
    `train_encoder`.
    """
    settings, out = Settings(**{"method": "pathmoco", **options}), as_path(out).absolute()
    recipe = recipe_for(settings)
    found = resolve_inputs(as_paths(inputs), settings.metadata)
    tile_px = min(recipe.tile_px, patch_side(found.sources) or recipe.tile_px)
    settings = replace(settings, sample=settings.sample or _SAMPLED_TILES)
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tiles-", dir=out) as folder:
        packs, failed = cut_groups(found, group_inputs(found, settings, tile_px), Path(folder))
        shown = _choose_shown(packs, as_ids(slides))
        sheets = {out / f"sheet-{file_stem(pack.name)}.png": pack for pack in shown}
        for path, pack in sheets.items():
            _write_contact_sheet(path, pack, recipe)
    ranges = dict(STAIN_RANGES)
    if settings.has_own_ranges and recipe.stain_ranges:
        ranges["chosen"] = recipe.stain_ranges
    plot, stains = out / "strengths.png", {pack.name: pack.stain for pack in packs}
    _plot_strengths(plot, [pack.stain for pack in packs], ranges)
    return StainSurvey(stains=stains, plot=plot, sheets=list(sheets), failed=failed)


def _choose_shown(packs: list[Pack], names: Sequence[str]) -> list[Pack]:
    if not names:
        by_strength = sorted(packs, key=lambda pack: pack.stain.h_max + pack.stain.e_max)
        return [by_strength[0], by_strength[len(packs) // 2], by_strength[-1]]
    by_name = {pack.name: pack for pack in packs}
    names = [name if name in by_name else strip_slide_extension(name) for name in names]
    if unknown := [name for name in names if name not in by_name]:
        known = some_names(list(by_name))
        raise UsageError(f"There are no tiles of {some_names(unknown)}, but only of {known}.")
    return [by_name[name] for name in names]


def _write_contact_sheet(path: Path, pack: Pack, recipe: TrainingRecipe) -> None:
    """Draw a row for each of a few tiles: its two stains, re-stainings, and two training views."""
    numbers = np.linspace(0, len(pack) - 1, min(len(pack), _CANDIDATES)).astype(int)
    # Tiles with the most contrast say more about a stain than glass does.
    chosen = sorted(map(pack.read, numbers), key=lambda tile: -tile[..., 1].std())[:_SHEET_TILES]
    tiles, stains = torch.from_numpy(np.stack(chosen)), Stains.of([pack.stain] * len(chosen))
    views = [PLAIN, *[View()] * _RESTAINED, *views_of(recipe.method)]
    with torch.random.fork_rng([]):
        torch.manual_seed(recipe.seed)
        plain, *augmented = make_views(tiles, stains, views, recipe)
    separated = [reconstruct(plain, stains, stains.maxima * keep) for keep in torch.eye(2)]
    titles = ["tile", "haematoxylin", "eosin", *["re-stained"] * _RESTAINED, "view 1", "view 2"]
    figure = Figure((1.7 * len(titles), 1.7 * len(chosen) + 0.7), layout="constrained")
    grid = figure.subplots(len(chosen), len(titles), squeeze=False)
    for column, title, images in zip(grid.T, titles, [plain, *separated, *augmented], strict=True):
        column[0].set_title(title)
        for axes, image in zip(column, images.round().byte(), strict=True):
            axes.imshow(image.permute(1, 2, 0).numpy())
            axes.set(xticks=[], yticks=[])
    stain = pack.stain
    strengths = f"H {stain.h_max:.2f}, E {stain.e_max:.2f}"
    note = f" (typical values: {stain.fallback})" if stain.fallback else ""
    figure.suptitle(f"{pack.name}: {strengths}{note}", parse_math=False)
    _save(figure, path)


def _plot_strengths(path: Path, stains: Sequence[Stain], ranges: Mapping[str, StainRanges]) -> None:
    """Draw each fitted slide as a point, and each range of strengths as a box."""
    fitted = [(stain.h_max, stain.e_max) for stain in stains if not stain.fallback]
    figure = Figure((7, 6.5), layout="constrained")
    axes = figure.subplots()
    for name, box in ranges.items():
        (left, right), (bottom, top) = box.haematoxylin, box.eosin
        inside = sum(left <= h_max <= right and bottom <= e_max <= top for h_max, e_max in fitted)
        outline = Rectangle((left, bottom), right - left, top - bottom, fill=False, linewidth=2)
        outline.set(edgecolor=_COLOURS[name], label=f"{name}: holds {inside} of {len(fitted)}")
        axes.add_patch(outline)
    axes.scatter(*np.reshape(fitted, (-1, 2)).T, color="purple", alpha=0.6, label="slides")
    left_out = len(stains) - len(fitted)
    axes.set(
        title="Stain strengths" + (f" ({left_out} could not be fitted)" if left_out else ""),
        xlabel="haematoxylin (99th percentile of concentration)",
        ylabel="eosin (99th percentile of concentration)",
        xlim=(0, None),
        ylim=(0, None),
    )
    figure.legend(loc="outside lower center", ncols=2)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as partial:
        figure.savefig(partial, format="png")
