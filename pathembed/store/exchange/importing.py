"""`import_features`: finding feature files in a folder, and adding them to a collection."""

import hashlib
import logging
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from pathembed.errors import (
    CollectionError,
    Failure,
    FeatureFileError,
    Message,
    RecipeError,
    SlideError,
    UsageError,
)
from pathembed.slides.discovery import discover
from pathembed.slides.slide import open_slide
from pathembed.store.collection import Collection
from pathembed.store.exchange.formats import check_format
from pathembed.store.exchange.merging import Destination
from pathembed.store.exchange.reading import (
    Bag,
    holds_places,
    own_recipe,
    read_bag,
    read_own_file,
    slide_name,
)
from pathembed.store.failures import as_failed_inputs, note_failures
from pathembed.store.features import Provenance
from pathembed.store.index.updating import update_index
from pathembed.store.layout import Layout
from pathembed.store.metadata import store_metadata
from pathembed.store.recipe import UNNAMED, ImportSettings, Origin, Recipe, coords_in_um
from pathembed.store.records import SlideInfo, StoredSlide, Tiles, Transfer
from pathembed.store.relinking import relink
from pathembed.store.writer import Metadata, stored_recipe, writing
from pathembed.support.file_names import file_stem, strip_slide_extension
from pathembed.support.files import absolute, as_path, explained, is_dead_link
from pathembed.support.progress import progress_bar
from pathembed.support.text import some_names, warn_about
from pathembed.tables.joining import AnyTable, join_metadata, read_metadata

log = logging.getLogger(__name__)

# This many files are read to decide what kind of features a folder holds.
_SAMPLED_FILES = 15
# Where one slide has several files, the first of these is taken.
_ALL = (".h5", ".hdf5", ".pt", ".pth", ".npz", ".npy")
_SUFFIXES = {"clam": _ALL, "clam-pt": (".pt", ".pth"), None: _ALL}
_CLAM_FOLDERS = ("h5_files", "pt_files")


def import_features(
    folder: Path | str,
    collection: Path | str,
    *,
    format: str | None = None,
    encoder: str | None = None,
    metadata: "AnyTable | None" = None,
    key: str | None = None,
    slides: Path | str | None = None,
    slide_mpp: float | None = None,
    overwrite: bool = False,
    index: bool = True,
    progress: bool = False,
) -> Transfer:
    """Import the bags under `folder`. A bad bag fails alone, and an unchanged one is skipped.

    `encoder` names the model of files that name none. `slides` is a folder of the slides, which
    gives heatmaps their picture and STAMP's coordinates their scale. `overwrite` lets a bag take
    the place of other features with its id, and inherit their case and metadata.
    """
    started, folder, collection = time.monotonic(), as_path(folder), as_path(collection)
    check_format(format)
    if slide_mpp is not None and not 0 < slide_mpp < math.inf:
        raise UsageError(Message("{slide_mpp} must be a number above 0, not {}.", slide_mpp))
    if folder.resolve() == Layout(collection).features_folder.resolve():
        raise UsageError(f"A collection in {collection} owns {folder}. Choose another collection.")
    if Collection.exists(folder):
        raise UsageError(f"{folder} is a collection. `pathembed merge` takes it with its metadata.")
    paths = _find_bags(absolute(folder), format)
    if recipe := _own_recipe(list(paths.values()), collection, as_foreign=bool(format or encoder)):
        with _importing(collection, recipe, paths, {}, overwrite=overwrite) as destination:
            for name in progress_bar(paths, desc="Importing", unit="file", shown=progress):
                _import_own_file(destination, name, paths[name])
            # Only now are the ids known, as a file may hold many patches.
            taken = {*destination.skipped, *(slide.slide_id for slide in destination.added)}
            rows = _join_table(metadata, key, taken, collection)
            store_metadata(destination.collection, rows.items())
        if slides:
            relink(slides, collection)
        tool = "pathembed"
    else:
        links = _find_slides(as_path(slides), list(paths)) if slides else {}
        rows = _join_table(metadata, key, paths, collection)
        kind = _choose_kind(list(paths.values()), collection, format, encoder)
        with _importing(
            collection, kind.recipe, paths, dict(rows), overwrite=overwrite
        ) as destination:
            had_slides = bool(destination.known)
            for name in progress_bar(paths, desc="Importing", unit="slide", shown=progress):
                file = _ForeignFile(name, paths[name], links.get(name), slide_mpp)
                if not _import_foreign_file(destination, file, kind, rows.get(name, {})):
                    rows.pop(name, None)
            store_metadata(destination.collection, rows.items())
        _warn_of_added(destination.added, unnamed=had_slides and kind.origin.encoder == UNNAMED)
        tool = kind.origin.tool
    if index:
        update_index(destination.collection)
    return destination.transfer(started, tool)


@contextmanager
def _importing(
    collection: Path, recipe: Recipe, paths: Mapping[str, Path], rows: Metadata, *, overwrite: bool
) -> Iterator[Destination]:
    """Hold the collection for writing, and at the end note in it which of the files failed."""
    with writing(collection, "import", recipe) as writer:
        yield (destination := Destination(writer, overwrite=overwrite))
        ids = {str(path): name for name, path in paths.items()}
        failed = as_failed_inputs(destination.failed, ids, rows)
        with writer.collection.catalogue(write=True) as catalogue:
            note_failures(catalogue, failed, paths.keys() - {each.slide_id for each in failed})


def _find_bags(folder: Path, format: str | None) -> dict[str, Path]:
    """Feature files by slide id. Where CLAM wrote both of its forms, the `.h5` is taken."""
    suffixes = _SUFFIXES.get(format, _ALL[:2])
    files = _list_files(folder, set())
    paths = [path for path in files if path.suffix.lower() in suffixes]
    paths = [path for path in paths if not holds_places(path)]
    dead = [str(path) for path in files if not path.suffix and is_dead_link(path)]
    warn_about("links point nowhere, so any features under them are missed", dead)
    if not paths:
        *others, last = suffixes
        raise FeatureFileError(f"{folder} holds no {', '.join(others)} or {last} files.")
    runs = {path.parent for path in paths if path.parent.name.startswith("features_")}
    if len(runs) > 1:
        raise FeatureFileError(
            f"{folder} holds several sets of features: {some_names(sorted(map(str, runs)))}. "
            "Import one at a time."
        )
    by_place: dict[str, Path] = {}
    for path in sorted(paths, key=lambda path: _ALL.index(path.suffix.lower())):
        folders = path.relative_to(folder).parts[:-1]
        parents = [name for name in folders if name not in _CLAM_FOLDERS]
        place = "/".join([*parents, strip_slide_extension(slide_name(path))])
        if by_place.setdefault(place, path) != path and by_place[place].suffix == path.suffix:
            raise FeatureFileError(f"{by_place[place]} and {path} name one slide. Move one away.")
    names = {place: place.rpartition("/")[2] for place in sorted(by_place)}
    counts = Counter(names.values())
    shared = [place for place, name in names.items() if counts[name] > 1]
    warn_about("files share a name with another, so their paths are their ids", shared)
    return {place if counts[name] > 1 else name: by_place[place] for place, name in names.items()}


def _list_files(folder: Path, visited: set[Path]) -> list[Path]:
    if (real := folder.resolve()) in visited or Collection.exists(folder):
        return []
    visited.add(real)
    inside = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".")]
    # A tool's job folder keeps lists of patches, and vectors of whole slides, beside its bags.
    is_job = any(path.name.startswith(("features", *_CLAM_FOLDERS)) for path in inside)
    found = []
    for path in inside:
        if not path.is_dir():
            found.append(path)
        elif not (is_job and (path.name == "patches" or path.name.startswith("slide_features_"))):
            found += _list_files(path, visited)
    return found


def _own_recipe(paths: Sequence[Path], collection: Path, *, as_foreign: bool) -> Recipe | None:
    """The files' recipe, if they are to be imported as pathembed's own features.

    A dump counts as our own only in an existing collection. In a new one it counts as TRIDENT's.
    """
    stated = [found for path in paths[:_SAMPLED_FILES] if (found := own_recipe(path))]
    if not stated:
        return None
    (recipe, is_dump), stored = stated[0], stored_recipe(collection)
    if stored is None:
        return None if is_dump or as_foreign else recipe
    return recipe if stored.source or stored.fingerprint == recipe.fingerprint else None


def _import_own_file(destination: Destination, name: str, path: Path) -> None:
    try:
        provenance, slides, tiles = read_own_file(path)
        destination.collection.recipe.require_same(provenance.recipe)
    except (FeatureFileError, CollectionError, RecipeError, OSError) as error:
        destination.failed.append(Failure(path, explained(error)))
        return
    first = slides[0]
    if first.kind != "patch" and path.stem != file_stem(first.slide_id):
        # The file was renamed, which gives its slide a new id.
        case_id = name if first.case_id == first.slide_id else first.case_id
        slides = [replace(first, slide_id=name, case_id=case_id)]
    wanted = [destination.wants(slide, path) for slide in slides]
    if any(wanted):
        rows = np.repeat(wanted, [slide.tiles for slide in slides])
        destination.add(provenance, list(compress(slides, wanted)), tiles[rows], {})


@dataclass(frozen=True)
class _BagKind:
    """What all the bags of a collection must have in common."""

    origin: Origin
    dim: int

    @property
    def recipe(self) -> Recipe:
        return self.origin.recipe(self.dim)

    def check(self, bag: Bag) -> None:
        if not len(bag.features):
            return
        if (width := bag.features.shape[1]) != self.dim:
            raise FeatureFileError(
                f"Its features are {width} wide, and the collection's are {self.dim}."
            )
        if _with_encoder(bag.origin, self.origin.encoder) != self.origin:
            raise FeatureFileError(
                f"Its features ({bag.origin}) are not the collection's ({self.origin}). "
                "Import them into another collection."
            )


def _with_encoder(origin: Origin, encoder: str | None) -> Origin:
    return replace(origin, encoder=encoder) if encoder and origin.encoder == UNNAMED else origin


def _choose_kind(
    paths: Sequence[Path], collection: Path, format: str | None, encoder: str | None
) -> _BagKind:
    """The commonest kind, so that an odd first file does not set the collection's width."""
    votes: Counter[_BagKind] = Counter()
    step, first_fault = max(1, len(paths) // _SAMPLED_FILES), "It has no tiles."
    for at in sorted(range(len(paths)), key=lambda at: at % step):
        try:
            if len((bag := read_bag(paths[at])).features):
                votes[_BagKind(_with_encoder(bag.origin, encoder), bag.features.shape[1])] += 1
        except FeatureFileError as error:
            first_fault = error.message if at == 0 else first_fault
        if votes.total() == _SAMPLED_FILES:
            break
    if not votes:
        raise FeatureFileError(f"No file holds usable features. {paths[0]}: {first_fault}")
    candidates = [candidate for candidate, _ in votes.most_common()]
    chosen = candidates[0]
    if recipe := stored_recipe(collection):
        fitting = [kind for kind in candidates if kind.recipe == recipe]
        if not fitting:
            cause = (
                f"{collection} holds {recipe.dim}-wide vectors of {recipe.encoder}, made another "
                f"way than {some_names([path.name for path in paths])} ({chosen.origin}, "
                f"{chosen.dim} wide)"
            )
            advice = Message("Use another collection, or the {encoder} of its first import.")
            raise RecipeError(Message("{}. {}", cause, advice))
        chosen = fitting[0]
    if format and not format.startswith(chosen.origin.tool):
        cause = f"The files are {chosen.origin.tool.upper()}'s, not {format}"
        raise FeatureFileError(Message("{}. Leave {format} out.", cause))
    if encoder and chosen.origin.encoder != encoder:
        cause = f"The files name their encoder {chosen.origin.encoder}"
        raise FeatureFileError(Message("{}. Leave {encoder} out.", cause))
    return chosen


def _join_table(
    table: "AnyTable | None", key: str | None, slide_ids: Iterable[str], collection: Path
) -> dict[str, dict[str, str]]:
    """Each slide's row of the table. The collection's cases help where rows name cases."""
    if table is None:
        return {}
    known = Collection(collection).known_slides() if Collection.exists(collection) else []
    cases = {slide.slide_id: slide.case_id for slide in known}
    return join_metadata(read_metadata(table, key), dict.fromkeys(slide_ids), cases, key).values


def _find_slides(folder: Path, slide_ids: Sequence[str]) -> dict[str, Path]:
    found = {source.id: Path(str(source.path)) for source in discover([folder]).sources}
    warn_about(f"bags have no slide in {folder}", [name for name in slide_ids if name not in found])
    return found


@dataclass(frozen=True)
class _ForeignFile:
    """Another tool's feature file, with the slide's image and its scale if the user gave them."""

    slide_id: str
    path: Path
    image: Path | None
    mpp: float | None

    def is_stored_as(self, stored: StoredSlide) -> bool:
        if self.image and stored.path != str(self.image):
            return False
        if self.mpp and (stored.mpp != self.mpp or coords_in_um(stored)):
            return False
        return stored.stamp == self._stamp() or stored.digest == self._digest()

    def read(self, kind: _BagKind) -> tuple[SlideInfo, Tiles]:
        """The bag as a collection stores it, with its coordinates in level-0 pixels if possible."""
        stamp, bag = self._stamp(), read_bag(self.path)
        kind.check(bag)
        rows = len(bag.features)
        info = SlideInfo(
            slide_id=self.slide_id,
            case_id=self.slide_id,
            kind="imported",
            tiles=rows,
            stamp=stamp,
            digest=self._digest(),
            mpp=self.mpp,
            width_px=bag.width_px,
            height_px=bag.height_px,
        )
        if self.image:
            info = _with_image(info, self.image)
        is_stamp = bag.origin.tool == "stamp"
        in_um = is_stamp and info.mpp is None and bag.coords is not None
        settings = ImportSettings(kind.origin, in_um).to_json()
        info = replace(info, mpp=1.0 if in_um else info.mpp, settings=settings)
        px_per_unit = (1 / info.mpp if info.mpp else 0) if is_stamp else 1
        return info, Tiles(
            bag.features.reshape(rows, kind.dim),
            None if bag.coords is None else np.rint(bag.coords * px_per_unit).astype(np.int64),
            np.rint(np.broadcast_to(bag.tile_side, rows) * px_per_unit).astype(np.int64),
        )

    def _stamp(self) -> str:
        status = self.path.stat()
        return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}"

    def _digest(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def _import_foreign_file(
    destination: Destination, file: _ForeignFile, kind: _BagKind, row: Mapping[str, str]
) -> bool:
    """Add the file's slide with its `row` of metadata, or skip it. Returns False if it fails."""
    known = destination.known.get(file.slide_id)
    stored = known if isinstance(known, StoredSlide) else None
    try:
        if stored and file.is_stored_as(stored):
            destination.skipped.append(file.slide_id)
            return True
        info, tiles = file.read(kind)
        if stored and stored.digest != info.digest and not destination.overwrite:
            cause = f"The collection has other features for {file.slide_id!r}"
            advice = Message("Rename the file, or use {overwrite} if it is the same slide.")
            raise FeatureFileError(Message("{}. {}", cause, advice))
    except (FeatureFileError, SlideError, OSError) as error:
        destination.failed.append(Failure(file.path, explained(error)))
        return False
    info = replace(info, case_id=row.get("case_id") or file.slide_id)
    provenance = Provenance(kind.recipe, kind.origin.tool, "fp32")
    destination.add(provenance, [info], tiles, {file.slide_id: row})
    return True


def _with_image(info: SlideInfo, path: Path) -> SlideInfo:
    with open_slide(path, mpp=info.mpp) as slide:
        if info.width_px and (info.width_px, info.height_px) != (slide.width_px, slide.height_px):
            raise FeatureFileError(
                f"It was made from a slide of {info.width_px} × {info.height_px} px, and {path} "
                f"measures {slide.width_px} × {slide.height_px}."
            )
        return replace(
            info,
            path=str(path),
            mpp=slide.mpp,
            width_px=slide.width_px,
            height_px=slide.height_px,
            origin_x_px=slide.origin_px[0],
            origin_y_px=slide.origin_px[1],
        )


def _warn_of_added(added: Sequence[SlideInfo], *, unnamed: bool) -> None:
    warn_about("bags are empty", [slide.slide_id for slide in added if not slide.tiles])
    in_um = [slide.slide_id for slide in added if coords_in_um(slide)]
    warn_about(Message("bags keep their coordinates in µm. Give {slides} or {slide_mpp}"), in_um)
    if added and unnamed:
        log.warning("The files name no encoder, so only their width shows that they belong here.")
