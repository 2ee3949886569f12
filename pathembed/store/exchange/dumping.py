"""Writing a collection's features for TRIDENT, CLAM or STAMP."""

import io
import json
import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import BinaryIO

import h5py
import numpy as np

from pathembed.errors import (
    CollectionError,
    Failure,
    FeatureFileError,
    TableError,
    UsageError,
    would_replace,
)
from pathembed.store.collection import Collection
from pathembed.store.exchange.formats import check_format, name_for_stamp, name_from_stamp
from pathembed.store.exchange.reading import (
    DUMP_RECORD,
    MADE_UP_COORDS,
    MADE_UP_SIZE,
    dump_checksum,
)
from pathembed.store.recipe import ImportSettings, Origin, Recipe, coords_in_um
from pathembed.store.records import StoredSlide, Tiles, Transfer
from pathembed.support.dependencies import needed_for
from pathembed.support.file_names import file_stem
from pathembed.support.files import as_path, exists, replacing
from pathembed.support.progress import progress_bar
from pathembed.support.text import warn_about
from pathembed.tables.reading import read_own_table
from pathembed.tables.writing import write_csv

log = logging.getLogger(__name__)

_STAMP_DEFAULT_UM = 256.0
_TABLE = "metadata.csv"


@dataclass(frozen=True)
class _OutgoingBag:
    """A slide's rows, and whether its coordinates can be given in the format's unit."""

    collection: Collection
    slide: StoredSlide
    tiles: Tiles
    origin: Origin
    has_coords: bool


_Write = Callable[[BinaryIO, _OutgoingBag], None]


def dump_features(
    collection: Path | str,
    folder: Path | str,
    *,
    format: str = "trident",
    slide_ids: str | Sequence[str] | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Transfer:
    """Write a file for each slide, and `metadata.csv` with the column names that the tool reads.

    Files that are there already, with other contents, are replaced only with `overwrite`.
    """
    started = time.monotonic()
    check_format(format)
    source, folder = Collection(collection), as_path(folder)
    if folder.resolve() == source.features_folder.resolve():
        raise UsageError(f"{folder} holds the collection's own files. Choose another folder.")
    slides = source.slides(slide_ids)
    finished = set() if overwrite else _finished_files(source, slides, folder, format)
    written, failed, unplaced = [], [], []
    for slide in progress_bar(slides, desc="Writing", unit="slide", shown=progress):
        writers = _writers(slide, folder, format)
        try:
            bag = _bag_of(source, slide, format)
            for path, write in writers.items():
                if path not in finished:
                    with replacing(path) as partial, partial.open("w+b") as file:
                        write(file, bag)
        except (CollectionError, FeatureFileError) as error:
            failed.append(Failure(next(iter(writers)), error.message))
            continue
        written.append(slide)
        if not bag.has_coords and format != "clam-pt":
            unplaced.append(slide.slide_id)
    coords = "made-up coordinates, which STAMP needs" if format == "stamp" else "no coordinates"
    warn_about(f"slides lack coordinates or a scale, so are written with {coords}", unplaced)
    name = name_for_stamp(source.recipe.encoder, source.recipe.dim)
    if format == "stamp" and name != source.recipe.encoder:
        log.warning("For STAMP, these features of %s are named %s.", source.recipe.encoder, name)
    # A slide that failed keeps its row if an earlier dump has left its file.
    present = [slide for slide in slides if all(map(exists, _writers(slide, folder, format)))]
    write_csv(folder / _TABLE, *_table(present, format))
    return Transfer(
        embedded=len(written),
        skipped=0,
        failed=failed,
        tiles=sum(slide.tiles for slide in written),
        seconds=time.monotonic() - started,
        runtime=format,
    )


def _writers(slide: StoredSlide, folder: Path, format: str) -> dict[Path, _Write]:
    stem = file_stem(slide.slide_id)
    return {folder / pattern.format(stem): write for pattern, write in _FILES[format]}


def _bag_of(source: Collection, slide: StoredSlide, format: str) -> _OutgoingBag:
    tiles = source.read(slide)
    in_unit = bool(slide.mpp) if format == "stamp" else not coords_in_um(slide)
    has_coords = tiles.coords is not None and in_unit
    return _OutgoingBag(source, slide, tiles, _origin(source.recipe, slide), has_coords)


def _finished_files(
    source: Collection, slides: Sequence[StoredSlide], folder: Path, format: str
) -> set[Path]:
    """The files that are there already, as they would be written. Any other one is refused.

    The table may gain rows and columns.
    """
    finished = set()
    if exists(table := folder / _TABLE) and not _is_within(table, *_table(slides, format)):
        raise would_replace(table, "another table", "folder")
    for slide in slides:
        for path, write in _writers(slide, folder, format).items():
            with suppress(CollectionError, FeatureFileError):  # It fails again, and is reported.
                if exists(path):
                    write(content := io.BytesIO(), _bag_of(source, slide, format))
                    if content.getbuffer() != path.read_bytes():
                        raise would_replace(path, "other features", "folder")
                    finished.add(path)
    return finished


def _is_within(path: Path, header: list[str], rows: list[list[str]]) -> bool:
    """Whether the new rows keep all that the table in a file says."""
    try:
        stored = read_own_table(path)
    except TableError:
        return False
    by_slide = {row[1]: dict(zip(header, row, strict=True)) for row in rows}
    return all(
        not cell or by_slide.get(row.get(header[1], ""), {}).get(name) == cell
        for row in stored
        for name, cell in row.items()
    )


def _origin(recipe: Recipe, slide: StoredSlide) -> Origin:
    if settings := ImportSettings.of(slide):
        return settings.origin
    tiling = recipe.tiling
    return Origin(
        tool="pathembed",
        encoder=recipe.encoder,
        tile_px=tiling.tile_px if tiling else None,
        tile_um=tiling.sizes_um[0] if tiling else None,
        overlap_px=tiling.overlap_px if tiling else 0,
    )


def _without_unknown(**attributes: object) -> dict[str, object]:
    return {name: value for name, value in attributes.items() if value}


def _write_trident(raw: BinaryIO, bag: _OutgoingBag) -> None:
    slide, tiles, origin = bag.slide, bag.tiles, bag.origin
    with h5py.File(raw, "w") as file:
        file["features"] = tiles.features
        encoder = name_from_stamp(origin.encoder) if origin.tool == "stamp" else origin.encoder
        file["features"].attrs.update(name=slide.slide_id, encoder=encoder)
        if not bag.has_coords:
            return
        side_px = int(tiles.size_px[0]) if len(tiles) else 0
        target = 10 * origin.tile_px / origin.tile_um if origin.tile_px and origin.tile_um else 0.0
        level0 = target * side_px / origin.tile_px if origin.tile_px else 0
        file["coords"] = tiles.coords
        file["coords"].attrs.update(
            _without_unknown(
                name=slide.slide_id,
                patch_size=origin.tile_px,
                patch_size_level0=side_px,
                level0_magnification=round(level0),
                target_magnification=round(target) if target.is_integer() else target,
                level0_width=slide.width_px,
                level0_height=slide.height_px,
            ),
            overlap=origin.overlap_px,
        )
        is_own = bag.collection.recipe.source
        if is_own or len(np.unique(tiles.size_px)) > 1:
            file["size_px"] = tiles.size_px
        if is_own:
            _add_record(file, bag)


def _add_record(file: h5py.File, bag: _OutgoingBag) -> None:
    """Add what an import needs to restore the slide as it was, but for its path and its case."""
    if bag.tiles.labels is not None:
        file.create_dataset("label", data=list(bag.tiles.labels), dtype=h5py.string_dtype())
    with bag.collection.reader.open(bag.slide.file) as reader:
        provenance = replace(reader.provenance(), recipe=bag.collection.recipe)
    info = replace(bag.slide.info(), case_id=bag.slide.slide_id, path=None, stamp="")
    record = {**asdict(provenance), "slide": asdict(info), "checksum": dump_checksum(bag.tiles)}
    file.attrs[DUMP_RECORD] = json.dumps(record)


def _write_clam_h5(raw: BinaryIO, bag: _OutgoingBag) -> None:
    with h5py.File(raw, "w") as file:
        file["features"] = bag.tiles.features
        if bag.has_coords:
            file["coords"] = np.asarray(bag.tiles.coords, np.int32)


def _write_clam_pt(raw: BinaryIO, bag: _OutgoingBag) -> None:
    with needed_for("Writing a .pt file (the format clam-h5 has none)"):
        import torch

    torch.save(torch.from_numpy(bag.tiles.features), raw)


def _write_stamp(raw: BinaryIO, bag: _OutgoingBag) -> None:
    tiles, origin = bag.tiles, bag.origin
    if np.abs(tiles.features).max(initial=0) > np.finfo(np.float16).max:
        raise FeatureFileError("Its values are too large for STAMP's float16. Use another format.")
    if len(np.unique(tiles.size_px)) > 1:
        raise FeatureFileError("It has several fields of view, and STAMP one. Use trident.")
    with h5py.File(raw, "w") as file:
        file["feats"] = tiles.features.astype(np.float16)
        # STAMP reads no bag that lacks coordinates or a tile size.
        tile_um = origin.tile_um or _STAMP_DEFAULT_UM
        file.attrs.update(
            _without_unknown(tile_size_um=tile_um, tile_size_px=origin.tile_px),
            extractor=name_for_stamp(origin.encoder, tiles.features.shape[1]),
            unit="um",
            feat_type="tile",
        )
        if not origin.tile_um:
            file.attrs[MADE_UP_SIZE] = True
        if bag.has_coords and tiles.coords is not None and bag.slide.mpp:
            file["coords"] = (tiles.coords * bag.slide.mpp).astype(np.float32)
        else:
            grid = np.divmod(np.arange(len(tiles)), math.isqrt(len(tiles)) + 1)
            file["coords"] = (np.column_stack(grid) * tile_um).astype(np.float32)
            file.attrs[MADE_UP_COORDS] = True


def _table(slides: Sequence[StoredSlide], format: str) -> tuple[list[str], list[list[str]]]:
    columns = sorted({name for slide in slides for name in slide.metadata})
    keys, suffix = ["case_id", "slide_id"], ""
    if format == "stamp":
        keys, suffix = ["PATIENT", "FILENAME"], ".h5"
        # Of a patient's rows, STAMP keeps only the last unbroken run.
        slides = sorted(slides, key=lambda slide: slide.case_id)
    rows = [
        [slide.case_id, file_stem(slide.slide_id) + suffix]
        + [slide.metadata.get(name, "") for name in columns]
        for slide in slides
    ]
    return [*keys, *columns], rows


_CLAM_H5 = ("h5_files/{}.h5", _write_clam_h5)
_CLAM_PT = ("pt_files/{}.pt", _write_clam_pt)
_FILES: dict[str, list[tuple[str, _Write]]] = {
    "trident": [("{}.h5", _write_trident)],
    "clam": [_CLAM_H5, _CLAM_PT],
    "clam-h5": [_CLAM_H5],
    "clam-pt": [_CLAM_PT],
    "stamp": [("{}.h5", _write_stamp)],
}
