"""Changing a collection, one writer at a time.

A file is renamed into place first and catalogued second. Each writer starts by taking in what the
last one left between the two, so a kill at any moment loses at most an unfinished file.
"""

import errno
import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from pathembed.errors import (
    CollectionError,
    DamagedFileError,
    RecipeError,
    UnusableFileError,
)
from pathembed.store.catalogue import (
    COPY_NAME,
)
from pathembed.store.collection import Collection
from pathembed.store.features import (
    FeatureHeader,
    FeatureReader,
    Provenance,
    new_patch_file_name,
    read_with_retry,
    slide_file_name,
    verified_header,
    write_features,
)
from pathembed.store.layout import Layout, holding
from pathembed.store.recipe import Recipe
from pathembed.store.records import SlideInfo, StoredFile, StoredSlide, Tiles
from pathembed.store.restoring import provide_catalogue, recipe_of_files, set_aside_if_damaged
from pathembed.store.shards import apply_notes, require_no_shards, take_in_replacements
from pathembed.support.files import (
    PARTIAL_SUFFIX,
    comparable_digests,
    exists,
    explained,
    files_in,
    is_same_digest,
)
from pathembed.support.text import warn_about

log = logging.getLogger(__name__)


Metadata = Mapping[str, Mapping[str, str]]
"""Columns and their values, by slide id."""


@contextmanager
def writing(
    folder: Path, purpose: str, recipe: Recipe | None = None, *, repair: bool = False
) -> Iterator["Writer"]:
    """Lock the collection for `purpose`. With a `recipe`, create it or require that recipe.

    With `repair`, a damaged catalogue is replaced, even if that loses its metadata.
    """
    layout = Layout(folder)
    if not (Collection.exists(folder) or exists(folder / COPY_NAME) or recipe_of_files(folder)):
        if recipe is None:
            Collection(folder)  # This raises the error that says what is missing.
        layout.require_unclaimed()
    with _explaining_full_disk(folder), holding(folder, "write", purpose, wait_s=1):
        require_no_shards(folder)
        if repair:
            set_aside_if_damaged(folder)
        if not Collection.exists(folder):
            provide_catalogue(layout, recipe, accept_loss=repair)
        elif recipe and stored_recipe(folder) is None:
            with layout.catalogue(write=True) as catalogue:  # It is empty, so takes any recipe.
                catalogue.set_recipe(recipe)
        collection = Collection(folder)
        if recipe:
            collection.recipe.require_same(recipe)
        writer = Writer(collection)
        try:
            writer.recover()
            yield writer
        finally:
            _save_copy(collection)
        if writer.added:
            warn_of_copies(collection.slides(), writer.added, collection)


def _save_copy(collection: Collection) -> None:
    try:
        with collection.catalogue(write=True) as catalogue:
            catalogue.save_copy()
    except (CollectionError, OSError) as error:
        log.warning("The copy of the catalogue is not up to date. %s", explained(error))


@contextmanager
def _explaining_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise CollectionError(
            f"The disk that holds {folder} is full. Finished slides are kept: free some space "
            "and run the command again."
        ) from error


def stored_recipe(folder: Path) -> Recipe | None:
    """The recipe that new vectors must follow. A collection that holds nothing has none yet."""
    if Collection.exists(folder):
        collection = Collection(folder)
        with collection.catalogue() as catalogue:
            if catalogue.files() or catalogue.lost_slide_ids():
                return collection.recipe
    return recipe_of_files(folder)


class Writer:
    """Adds feature files to a locked collection. `added` collects the ids of their slides."""

    def __init__(self, collection: Collection) -> None:
        self.collection = collection
        self.added: set[str] = set()

    def add(
        self,
        slides: Sequence[SlideInfo],
        tiles: Tiles,
        *,
        runtime: str,
        precision: str,
        metadata: Metadata | None = None,
    ) -> None:
        """Store one slide, or many patches, whose rows are all in memory."""
        patches = slides[0].kind == "patch"
        name = new_patch_file_name() if patches else slide_file_name(slides[0].slide_id)
        provenance = Provenance(self.collection.recipe, runtime, precision)
        path = self.collection.features_folder / name
        self.register(name, write_features(path, provenance, slides, tiles), metadata)

    def register(self, name: str, header: FeatureHeader, metadata: Metadata | None = None) -> None:
        """Catalogue a finished feature file, together with what `metadata` has on its slides."""
        with self.collection.catalogue(write=True) as catalogue:
            catalogue.add_file(name, header, file_stamp(self.collection.features_folder / name))
            for slide in header.slides:
                if metadata and slide.slide_id in metadata:
                    catalogue.update_slide(slide.slide_id, metadata[slide.slide_id])
        self.added.update(slide.slide_id for slide in header.slides)

    def recover(self) -> None:
        """Make the catalogue agree with the feature files."""
        collection = self.collection
        # Under the catalogue's lock, as `metadata` may be saving its copy beside us.
        with collection.catalogue(write=True) as catalogue:
            folders = (collection.features_folder, collection.pictures_folder)
            for folder in (collection.folder, *folders):
                for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):
                    partial.unlink(missing_ok=True)
            known = {file.name: file for file in catalogue.files().values()}
            stamps = catalogue.file_stamps()
        take_in_replacements(collection)
        found = []
        on_disk = {path.name: path for path in files_in(collection.features_folder, ".h5")}
        for name, path in on_disk.items():
            file = known.get(name)
            if file and stamps[file.key] == file_stamp(path):
                continue
            header = self._intact_header(path)
            if header is None:
                if file and not self._keep_intact_patches(file):
                    self._forget(file)
            elif file and file.write_id == header.write_id:
                with collection.catalogue(write=True) as catalogue:
                    catalogue.set_file_stamp(file.key, file_stamp(path))
            else:
                found.append((name, header))
        for name in known.keys() - on_disk.keys():
            log.warning("The feature file %s is missing; embed its slides again.", name)
            self._forget(known[name])
        # Where two files hold one patch, the later one wins.
        owners = {slide.slide_id: slide for slide in collection.known_slides()} if found else {}
        for name, header in sorted(found, key=lambda item: item[1].written_ns):
            if namesake := _namesake(header, owners):
                log.warning(
                    "%s is left out, as its %r is not the image that has this id here.",
                    on_disk[name],
                    namesake,
                )
                self._forget(known.get(name))
            else:
                self.register(name, header)
        apply_notes(collection)
        self.purge()

    def purge(self) -> None:
        """Erase the rows of removed and superseded slides from the feature files."""
        with self.collection.catalogue() as catalogue:
            files = catalogue.files_with_dead_rows()
        for file in files:
            if not self._keep_intact_patches(file):
                (self.collection.features_folder / file.name).unlink(missing_ok=True)
                self._forget(file)

    def _keep_intact_patches(self, file: StoredFile) -> bool:
        """Rewrite a file of patches with only those that are catalogued and undamaged.

        Returns False, and writes nothing, if there are none.
        """
        with self.collection.catalogue() as catalogue:
            patches = [
                slide for slide in catalogue.slides(file_key=file.key) if slide.kind == "patch"
            ]
        patches.sort(key=lambda patch: patch.first_row)

        def read(reader: FeatureReader) -> tuple[Provenance, list[StoredSlide], Tiles]:
            if reader.write_id != file.write_id:
                raise ValueError("it is not the file in the catalogue")
            rows = np.array([patch.first_row for patch in patches])
            intact = reader.intact_rows()[rows]
            return reader.provenance(), list(compress(patches, intact)), reader.read(rows[intact])

        path = self.collection.features_folder / file.name
        kept: list[StoredSlide] = []
        with suppress(DamagedFileError):
            if patches:
                provenance, kept, tiles = read_with_retry(path, read)
        lost = {patch.slide_id for patch in patches} - {patch.slide_id for patch in kept}
        warn_about("patches have damaged features, so embed them again", sorted(lost))
        if kept:
            provenance = replace(provenance, recipe=self.collection.recipe)
            header = write_features(path, provenance, [patch.info() for patch in kept], tiles)
            with self.collection.catalogue(write=True) as catalogue:
                catalogue.add_file(file.name, header, file_stamp(path))
        return bool(kept)

    def rewrite(self, file: StoredFile) -> None:
        """Write a file again, so that its header has the catalogue's cases. Damaged slides go."""
        with self.collection.catalogue() as catalogue:
            slides = catalogue.slides(file_key=file.key)
        path = self.collection.features_folder / file.name
        if slides[0].kind != "patch":
            with suppress(DamagedFileError):
                provenance, tiles = read_with_retry(
                    path, lambda reader: (reader.provenance(), reader.read(slice(None)))
                )
                header = write_features(path, provenance, [slides[0].info()], tiles)
                with self.collection.catalogue(write=True) as catalogue:
                    catalogue.add_file(file.name, header, file_stamp(path))
                return
            log.warning("%s has damaged features, so embed it again.", slides[0].slide_id)
        elif self._keep_intact_patches(file):
            return
        path.unlink()
        self._forget(file)

    def _intact_header(self, path: Path) -> FeatureHeader | None:
        """The header of a file that is whole and of this collection's recipe."""
        try:
            header = verified_header(path)
            self.collection.recipe.require_same(header.provenance.recipe)
            first = header.slides[0]
            if first.kind != "patch" and slide_file_name(first.slide_id) != path.name:
                raise RecipeError(f"It holds the slide {first.slide_id!r} under another name.")
        except DamagedFileError as error:
            log.warning(
                "%s is damaged (%s), so its damaged slides are left out.", path, error.__cause__
            )
            return None
        except RecipeError as error:
            log.warning("%s is left out. %s", path, error)
            return None
        return header

    def _forget(self, file: StoredFile | None) -> None:
        if file:
            with self.collection.catalogue(write=True) as catalogue:
                catalogue.forget_file(file.key)


def file_stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}"


def _namesake(header: FeatureHeader, owners: Mapping[str, SlideInfo]) -> str | None:
    """An id in a foreign file that belongs to another image here, and would take its metadata."""
    for slide in header.slides:
        owner = owners.get(slide.slide_id, slide)
        if owner.path != slide.path and not is_same_digest(owner.digest, slide.digest):
            return slide.slide_id
    return None


def warn_of_copies(
    slides: Iterable[SlideInfo], new_ids: Set[str], collection: Collection | None = None
) -> None:
    """Name the slides that are copies of one scan, if one of the copies is among the `new_ids`.

    Other tools write a slide's name into its file, so imported ones are compared by their vectors.
    """
    groups: dict[Hashable, list[SlideInfo]] = defaultdict(list)
    slides = list(slides)
    digests = comparable_digests([slide.digest for slide in slides])
    for slide, digest in zip(slides, digests, strict=True):
        if slide.kind == "imported" and slide.tiles:
            groups[slide.tiles].append(slide)
        elif slide.digest and slide.kind != "imported":
            groups[digest].append(slide)
    copies: dict[Hashable, list[str]] = defaultdict(list)
    for key, members in groups.items():
        if len(members) > 1 and any(slide.slide_id in new_ids for slide in members):
            for slide in members:
                copies[key, _content(slide, collection)].append(slide.slide_id)
    warn_about(
        "sets of duplicates, each one scan under several ids, would find each other and may span "
        "a fold. `pathembed remove` all but one of each",
        [" = ".join(sorted(ids)) for ids in copies.values() if len(ids) > 1 and new_ids & set(ids)],
    )


def _content(slide: SlideInfo, collection: Collection | None) -> Hashable:
    """What tells imported slides of one size apart: a few vectors, or else the file's digest."""
    if slide.kind == "imported" and collection and isinstance(slide, StoredSlide):
        rows = slide.first_row + np.unique([0, slide.tiles // 2, slide.tiles - 1])
        with suppress(UnusableFileError):
            return collection.reader.read(slide.file, rows).features.tobytes()
    return slide.digest if slide.kind == "imported" else None
