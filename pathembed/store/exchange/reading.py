"""Reading one feature file outside a collection: another tool's or a script's, or our own.

Our own are a collection's files and TRIDENT dumps, which both state their recipe.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from imagecodecs import deflate_crc32
from numpy.typing import NDArray

from pathembed.errors import FeatureFileError, PathembedError
from pathembed.slides.tiling import grid_step
from pathembed.store.exchange.tensors import PICKLED, read_tensors
from pathembed.store.features import (
    FeatureReader,
    Provenance,
    disk_errno,
    place_checksums,
    reading_features,
    verified_header,
)
from pathembed.store.recipe import UNNAMED, Origin, Recipe
from pathembed.store.records import SlideInfo, Tiles
from pathembed.support.arrays import Floats, Vectors
from pathembed.support.files import explained
from pathembed.support.text import some_names

MADE_UP_COORDS, MADE_UP_SIZE = "placeholder_coords", "placeholder_tile_size"
"""Attributes of a STAMP dump. They mark values that were made up because STAMP needs them."""
_LARGEST_VALUE = 1e12
DUMP_RECORD = "pathembed"
"""The attribute of a TRIDENT dump that lets it be imported as pathembed's own features."""
_SLIDEFLOW_PLACES, _TIATOOLBOX_PLACES = ".index.npz", ".position.npy"
_TIATOOLBOX_ENDING = re.compile(r"\.features(\.0)?$")
_TRIDENT_UM_PER_PX_AT_1X = 10
_FEATURE_NAMES = ("feats", "features", "patch_embeddings", "embeddings", "embedding", "feature")
_COORD_NAMES = ("coords", "coordinates")


@dataclass(frozen=True, eq=False)
class Bag:
    """`coords` and `tile_side` are µm for STAMP, else level-0 pixels. An unknown side is 0."""

    origin: Origin
    features: Vectors
    coords: Floats | None = None
    tile_side: float | Floats = 0
    width_px: int | None = None
    height_px: int | None = None


def read_bag(path: Path) -> Bag:
    """Read a file of any of the formats. In HDF5, the content tells which tool wrote it."""
    suffix = path.suffix.lower()
    try:
        path.open("rb").close()
        if suffix in (".h5", ".hdf5"):
            with h5py.File(path, "r", locking=False) as file:
                return _hdf5_bag(file)
        arrays = read_tensors(path) if suffix in (".pt", ".pth") else _numpy_arrays(path)
        features, coords = _features_and_coords(arrays, _features_name(arrays))
        bag = Bag(Origin(tool="clam", encoder=UNNAMED), features, coords)
        return _with_places(bag, path) if coords is None and len(features) else bag
    except (PathembedError, MemoryError):
        raise
    except Exception as error:  # A damaged file raises whatever the loader trips over.
        if number := disk_errno(error):
            cause = OSError(number, os.strerror(number), str(path))
            raise FeatureFileError(explained(cause)) from error
        reason = f"It is not a readable {suffix} file of features ({error})."
        raise FeatureFileError(reason) from error


def _numpy_arrays(path: Path) -> dict[str, NDArray[Any]]:
    with path.open("rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            return {"features": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except ValueError as error:
            if "pickle" not in str(error):
                raise
            raise FeatureFileError(PICKLED) from error


def slide_name(path: Path) -> str:
    """The slide that a bag is named after. TIAToolbox adds `.features` to it."""
    return _TIATOOLBOX_ENDING.sub("", path.stem) if path.suffix == ".npy" else path.stem


def holds_places(path: Path) -> bool:
    """Whether a file is no bag, but holds the positions of the tiles of one."""
    return path.name.endswith((_SLIDEFLOW_PLACES, _TIATOOLBOX_PLACES, "coords.npy"))


def _with_places(bag: Bag, path: Path) -> Bag:
    """The bag with the positions that its tool wrote to a second file, if there is one."""
    name, rows = slide_name(path), len(bag.features)
    if (centres := path.with_name(name + _SLIDEFLOW_PLACES)).exists():
        coords = _checked_coords(_numpy_arrays(centres)["arr_0"], rows)
        return replace(bag, coords=coords - grid_step(coords.astype(np.int64)) // 2)
    if (bounds := path.with_name(name + _TIATOOLBOX_PLACES)).exists():
        boxes = _numpy_arrays(bounds)["features"].reshape(-1, 4).astype(np.float64)
        coords = _checked_coords(boxes[:, :2], rows)
        return replace(bag, coords=coords, tile_side=boxes[:, 2] - boxes[:, 0])
    patches = path.parent.parent / "patches" / f"{name}_patches.h5"
    if path.parent.name.startswith("features_") and patches.exists():
        with h5py.File(patches, "r", locking=False) as file:
            coords = _checked_coords(file["coords"][()], rows)
            side = _number(file["coords"].attrs, "patch_size_level0")
        return replace(bag, coords=coords, tile_side=side)
    return bag


def _features_name(arrays: Mapping[str, Any]) -> str:
    """Which array holds the features: one with a usual name, or else the only one of floats."""
    floats = [
        name
        for name, array in arrays.items()
        if name not in _COORD_NAMES and hasattr(array, "dtype") and array.dtype.kind == "f"
    ]
    usual = [name for name in _FEATURE_NAMES if name in arrays]
    if not usual and len(floats) != 1:
        raise FeatureFileError(
            f"It has no dataset named features or feats, but {some_names(list(arrays)) or 'none'}."
        )
    return (usual or floats)[0]


def _features_and_coords(arrays: Mapping[str, Any], name: str) -> tuple[Vectors, Floats | None]:
    values = _squeezed(arrays[name][()])
    features = _checked_features(values[None] if values.ndim == 1 and values.size else values)
    places = next((arrays[key] for key in _COORD_NAMES if key in arrays), None)
    coords = None if places is None else _squeezed(places[()])
    # One vector of a whole slide may come with the coordinates of all its tiles.
    if coords is None or (len(features) == 1 and (values.ndim == 1 or len(coords) > 1)):
        return features, None
    return features, _checked_coords(coords, len(features))


def _squeezed(values: NDArray[Any]) -> NDArray[Any]:
    """Drop a batch axis, as in [1, N, D], and the axes that pooling leaves, as in [N, D, 1, 1]."""
    values = np.asarray(values)
    while values.ndim > 2 and 1 in values.shape:
        values = values.squeeze(values.shape.index(1))
    return values


def _hdf5_bag(file: h5py.File) -> Bag:
    name = _features_name(file)
    if "ids" in file and "write_id" in file.attrs:
        raise FeatureFileError("It holds patches of a collection. Run `pathembed dump` on that.")
    if "write_id" in file.attrs:
        FeatureReader(file, None).verify()
    features, coords = _features_and_coords(file, name)
    if name == "feats" or "extractor" in file.attrs:
        return _stamp_bag(file.attrs, features, coords)
    attrs = {**(file["coords"].attrs if "coords" in file else {}), **file[name].attrs}
    if not attrs.keys() & {"encoder", "patch_size_level0"}:
        return Bag(Origin(tool="clam", encoder=UNNAMED), features, coords)
    tile_px = _number(attrs, "patch_size")
    magnification = _number(attrs, "target_magnification")
    origin = Origin(
        tool="trident",
        encoder=_text(attrs, "encoder") or UNNAMED,
        tile_px=round(tile_px) or None,
        tile_um=(magnification and tile_px * _TRIDENT_UM_PER_PX_AT_1X / magnification) or None,
        overlap_px=round(_number(attrs, "overlap")),
    )
    # Our own files add each row's size, as they may hold several fields of view.
    sides = file["size_px"][()].reshape(len(features)) if "size_px" in file else None
    return Bag(
        origin,
        features,
        coords,
        _number(attrs, "patch_size_level0") if sides is None else sides.astype(np.float64),
        round(_number(attrs, "level0_width")) or None,
        round(_number(attrs, "level0_height")) or None,
    )


def _stamp_bag(attrs: Mapping[str, Any], features: Vectors, coords: Floats | None) -> Bag:
    tile_um = _number(attrs, "tile_size_um") or _number(attrs, "tile_size")
    if MADE_UP_COORDS in attrs:
        coords = None
    if MADE_UP_SIZE in attrs:
        tile_um = 0
    origin = Origin(
        tool="stamp",
        encoder=_text(attrs, "extractor") or _text(attrs, "encoder") or UNNAMED,
        tile_px=round(_number(attrs, "tile_size_px")) or None,
        tile_um=tile_um or None,
    )
    # Early releases state no unit, and count in pixels of a rescaled slide.
    in_um = _text(attrs, "unit") == "um" or "tile_size_um" in attrs
    return Bag(origin, features, coords if in_um else None, tile_um)


def _checked_features(values: NDArray[Any]) -> Vectors:
    if values.size == 0:
        return np.empty((0, 0), np.float32)
    if values.ndim != 2 or values.dtype.kind != "f":
        raise FeatureFileError(
            f"Its features are {values.dtype} of shape {values.shape}, where a bag is "
            "floating-point with one row for each tile."
        )
    with np.errstate(over="ignore"):
        features = np.ascontiguousarray(values, np.float32)
    if len(bad := np.flatnonzero(~np.isfinite(features).all(axis=1))):
        raise FeatureFileError(
            f"{len(bad)} of its {len(features)} rows hold NaN or infinity, first row {bad[0]}. "
            "Extract its features again."
        )
    largest = max(features.max(initial=0), -features.min(initial=0))
    # Squares of such values, and their sums, leave the range of float32.
    if largest and not 1 / _LARGEST_VALUE < largest < _LARGEST_VALUE:
        raise FeatureFileError(
            f"Its largest value is {largest:.2g}, and must lie between {1 / _LARGEST_VALUE:g} and "
            f"{_LARGEST_VALUE:g}. Extract its features again."
        )
    return features


def _checked_coords(values: NDArray[Any], rows: int) -> Floats:
    if rows == values.size == 0:
        return np.empty((0, 2))
    coords = np.asarray(values, np.float64)
    if coords.shape != (rows, 2) or not np.isfinite(coords).all():
        raise FeatureFileError(
            f"Its {rows} rows of features need as many finite x, y pairs, and its coords have "
            f"the shape {coords.shape}."
        )
    return coords


def _text(attrs: Mapping[str, Any], name: str) -> str:
    value = attrs.get(name, "")
    return value.decode() if isinstance(value, bytes) else str(value)


def _number(attrs: Mapping[str, Any], name: str) -> float:
    """A positive attribute, or 0. TRIDENT writes a missing value as the text None."""
    text = _text(attrs, name)
    value = 0.0 if text in ("", "None") else float(text)
    return value if 0 < value < np.inf else 0.0


def own_recipe(path: Path) -> tuple[Recipe, bool] | None:
    """The recipe that a file of ours states, and whether it is a dump. None for any other file."""
    unreadable = suppress(OSError, KeyError, ValueError, TypeError, RuntimeError)
    with unreadable, h5py.File(path, "r", locking=False) as file:
        if DUMP_RECORD in file.attrs:
            return Recipe.from_json(json.dumps(json.loads(file.attrs[DUMP_RECORD])["recipe"])), True
        return Recipe.from_json(file.attrs["recipe"]), False
    return None


def read_own_file(path: Path) -> tuple[Provenance, Sequence[SlideInfo], Tiles]:
    if (stated := own_recipe(path)) is None:
        path.open("rb").close()  # A file that cannot be opened gives its own reason.
        raise FeatureFileError("It is another tool's file, or is damaged. Import it apart.")
    recipe, is_dump = stated
    if not is_dump:
        header = verified_header(path)
        with reading_features(path) as reader:
            return header.provenance, header.slides, reader.read(slice(None))
    try:
        with h5py.File(path, "r", locking=False) as file:
            record = json.loads(file.attrs[DUMP_RECORD])
            labels = file["label"].asstr()[()] if "label" in file else None
            tiles = Tiles(file["features"][()], file["coords"][()], file["size_px"][()], labels)
        if dump_checksum(tiles) != record["checksum"]:
            raise ValueError("its checksum does not match")
        provenance = Provenance(recipe, record["runtime"], record["precision"])
        return provenance, [SlideInfo(**record["slide"])], tiles
    except (KeyError, ValueError, TypeError, RuntimeError) as error:
        raise FeatureFileError(f"It has changed since it was dumped ({error}).") from error


def dump_checksum(tiles: Tiles) -> int:
    labels = None if tiles.labels is None else list(tiles.labels)
    places = place_checksums(tiles.coords, tiles.size_px, labels)
    return deflate_crc32(tiles.features.tobytes(), deflate_crc32(places.tobytes()))
