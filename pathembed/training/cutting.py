"""Cutting the inputs into tiles, once, and fitting their stains on the way.

A group is one slide, or the patch images that share a stain. Its tiles go into one file of JPEGs,
a pack. Training reads tiles in random order, which from the slides themselves would open a file
and decode several stored tiles for each one.
"""

import hashlib
import json
import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import simplejpeg

from pathembed.errors import Message, SlideError, TableError
from pathembed.slides.annotations import find_annotations
from pathembed.slides.discovery import Source
from pathembed.slides.images import load_image, open_image
from pathembed.slides.inputs import Inputs
from pathembed.slides.planning import plan_slide
from pathembed.slides.reading import read_tiles, split_blocks
from pathembed.slides.resampling import resize
from pathembed.slides.slide import open_slide
from pathembed.slides.tiling import Tiling
from pathembed.support.arrays import Pixels
from pathembed.support.files import as_path, replacing, sampled_digest, write_file
from pathembed.support.progress import progress_bar
from pathembed.support.text import warn_about
from pathembed.tables.cohort import patient_of
from pathembed.tables.reading import column_name
from pathembed.training import processes
from pathembed.training.settings import Settings
from pathembed.training.stain import NO_PIXELS, Stain, fit_stain, stain_sample

log = logging.getLogger(__name__)

_DEFAULT_MPP = 0.5
_MEASURED_PATCHES = 200
_BLOCK_TILES = 64
_FITTED_TILES = 2000
_JPEG_QUALITY = 95


@dataclass(frozen=True)
class Group:
    """One slide, or patch images that share a stain, with how they are cut."""

    name: str
    sources: tuple[Source, ...]
    tiling: Tiling
    slide_mpp: float | None = None
    annotations: Path | None = None

    def key(self) -> str:
        """A hash that changes with the tiles, but not when the inputs move to another disk."""
        files = [(source.id, source.mpp, sampled_digest(source.parts)) for source in self.sources]
        digest = hashlib.sha256(ascii((files, self.tiling, self.slide_mpp)).encode())
        digest.update(self.annotations.read_bytes() if self.annotations else b"")
        return digest.hexdigest()[:32]


@dataclass(frozen=True)
class Pack:
    """A group's tiles. Tile `i` is bytes `offsets[i]` to `offsets[i + 1]` of `path`."""

    name: str
    path: Path
    offsets: list[int]
    source_ids: list[str]
    regions: list[str]
    """Each tile's annotated class, or the empty string."""
    stain: Stain
    failed: list[tuple[str, str]]
    """The path of each source that could not be read, and why."""

    def __len__(self) -> int:
        return len(self.source_ids)

    def read(self, index: int, out: Pixels | None = None) -> Pixels:
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.offsets[index])
            jpeg = file.read(self.offsets[index + 1] - self.offsets[index])
        return np.asarray(simplejpeg.decode_jpeg(jpeg, buffer=out))


@dataclass(frozen=True)
class _Tile:
    pixels: Pixels
    source_id: str
    region: str
    group_size: int


def patch_side(sources: Sequence[Source]) -> int | None:
    """The usual side of the inputs in pixels, if all are patches."""
    if any(source.kind == "slide" for source in sources):
        return None
    sides = []
    for source in sources[:: len(sources) // _MEASURED_PATCHES + 1]:
        with suppress(SlideError), open_image(source.path) as image:
            sides.append(max(image.size))
    return statistics.median_high(sides) if sides else None


def tiling_for(settings: Settings, tile_px: int) -> Tiling:
    return Tiling(
        mpp=settings.mpp or _DEFAULT_MPP,
        tile_px=tile_px,
        field_um=settings.field_um,
        sample=settings.sample,
        seed=settings.seed,
    )


def group_inputs(inputs: Inputs, settings: Settings, tile_px: int) -> list[Group]:
    """The groups in order of name. With annotations, a slide that has none is left out."""
    tiling = tiling_for(settings, tile_px)
    folder = as_path(settings.annotations) if settings.annotations else None
    groups, unannotated = [], []
    for slide in (source for source in inputs.sources if source.kind == "slide"):
        annotations = folder and find_annotations(folder, slide.id)
        if folder and not annotations:
            unannotated.append(slide.id)
        else:
            groups.append(Group(slide.id, (slide,), tiling, settings.slide_mpp, annotations))
    warn_about(f"slides have no file in {folder} and are left out", unannotated)
    for name, patches in _patches_by_stain(inputs, settings.stain_by).items():
        groups.append(Group(name, tuple(sorted(patches, key=lambda patch: patch.id)), tiling))
    return sorted(groups, key=lambda group: group.name)


def _patches_by_stain(inputs: Inputs, named: str | None) -> dict[str, list[Source]]:
    patches = [source for source in inputs.sources if source.kind == "patch"]
    column = column_name(named) if named else "case_id"
    if named and patches and not any(column in row for row in inputs.metadata.values()):
        raise TableError(Message("{stain_by} names {!r}, but no table has that column.", column))
    groups, unnamed = defaultdict(list), 0
    for patch in patches:
        row = inputs.metadata.get(patch.id, {})
        name = row.get(column) if named else patient_of(patch.id, row)
        name = None if name == patch.id else name
        unnamed += not name
        groups[name or f"{patch.id.rpartition('/')[0] or '.'}/"].append(patch)
    if unnamed:
        cause = f"{unnamed} patches have no {column}, so each folder of them is taken for one stain"
        log.warning(Message("{}. Give their slide or case in a {metadata} table.", cause))
    return groups


def cut_groups(
    inputs: Inputs, groups: Sequence[Group], folder: Path
) -> tuple[list[Pack], list[dict[str, str]]]:
    """The packs that have tiles, and the `path` and `reason` of each input that failed."""
    packs = _pack_in_parallel(groups, folder)
    failed = [(str(failure.path), failure.reason) for failure in inputs.unreadable]
    failed += [failure for pack in packs for failure in pack.failed]
    if not (filled := [pack for pack in packs if len(pack)]):
        no_tissue = Message("They have no tissue, or too little to fill a tile of {tile_px}.")
        reason = failed[0][1] if failed else no_tissue if packs else "Give slides or patch images."
        raise SlideError(Message("The inputs gave no tiles. {}", reason))
    for _, reason in failed:
        log.warning(Message("Left out: {}", reason))
    empty = [pack.name for pack in packs if not len(pack) and not pack.failed]
    warn_about("slides gave no tiles", empty)
    warn_about(
        "stains cannot be fitted, so typical H&E values stand in as a fallback",
        [f"{pack.name} ({pack.stain.fallback})" for pack in filled if pack.stain.fallback],
    )
    return filled, [{"path": path, "reason": reason} for path, reason in failed]


def _pack_in_parallel(groups: Sequence[Group], folder: Path) -> list[Pack]:
    """Each process cuts its share of the groups, and then reads the others' packs."""
    mine, shown = groups[processes.rank() :: processes.count()], processes.is_first()
    with ThreadPoolExecutor(processes.cores()) as pool:
        cut = pool.map(lambda group: _load_or_cut(group, folder), mine)
        bar = progress_bar(cut, desc="Cutting tiles", total=len(mine), leave=False, shown=shown)
        packs = list(bar)
    if processes.count() == 1:
        return packs
    processes.wait_for_all()
    return [_load_or_cut(group, folder) for group in groups]


def _load_or_cut(group: Group, folder: Path) -> Pack:
    path = folder / f"{group.key()}.jpegs"
    index = path.with_suffix(".json")
    if index.is_file():
        stored = json.loads(index.read_bytes())
        return Pack(**{**stored, "path": path, "stain": Stain(**stored["stain"])})
    try:
        pack = _cut(group, path)
    except SlideError as error:
        failure = str(group.sources[0].path), error.message
        return Pack(group.name, path, [0], [], [], fit_stain(NO_PIXELS), [failure])
    write_file(index, json.dumps({**asdict(pack), "path": None}))
    return pack


def _cut(group: Group, path: Path) -> Pack:
    offsets, source_ids, regions = [0], [], []
    failed: list[tuple[str, str]] = []
    samples = [NO_PIXELS]
    is_slide = group.sources[0].kind == "slide"
    tiles = _slide_tiles(group) if is_slide else _patch_tiles(group, failed)
    with replacing(path) as partial, partial.open("wb") as file:
        for number, tile in enumerate(tiles):
            file.write(simplejpeg.encode_jpeg(tile.pixels, _JPEG_QUALITY, colorsubsampling="444"))
            offsets.append(file.tell())
            source_ids.append(tile.source_id)
            regions.append(tile.region)
            if number % math.ceil(tile.group_size / _FITTED_TILES) == 0:
                samples.append(stain_sample(tile.pixels))
    stain = fit_stain(np.concatenate(samples))
    return Pack(group.name, path, offsets, source_ids, regions, stain, failed)


def _slide_tiles(group: Group) -> Iterator[_Tile]:
    (source,) = group.sources
    size_px = group.tiling.tile_px
    with open_slide(source.path, mpp=source.mpp, fallback_mpp=group.slide_mpp) as slide:
        plan = plan_slide(slide, group.tiling, annotations=group.annotations, slide_id=source.id)
        for rows in split_blocks(plan.tiles, _BLOCK_TILES):
            block = plan.tiles[rows]
            batch = np.empty((len(block), size_px, size_px, 3), np.uint8)
            read_tiles(slide, block, batch)
            for pixels, region in zip(batch, block.labels or [""] * len(block), strict=True):
                yield _Tile(pixels, source.id, region, len(plan.tiles))


def _patch_tiles(group: Group, failed: list[tuple[str, str]]) -> Iterator[_Tile]:
    size_px = group.tiling.tile_px
    for source in group.sources:
        try:
            pixels = resize(load_image(source.path), size_px, size_px)
        except SlideError as error:
            failed.append((str(source.path), error.message))
        else:
            yield _Tile(np.ascontiguousarray(pixels), source.id, "", len(group.sources))
