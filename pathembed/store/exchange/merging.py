"""`merge`: copying other collections of the same recipe into one."""

import shutil
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

import numpy as np

from pathembed.errors import CollectionError, Failure, UnusableFileError, UsageError
from pathembed.export.repository.entry import copy_entry
from pathembed.store.boxes import adopt_boxes, read_boxes_of
from pathembed.store.catalogue import TISSUE_MODEL
from pathembed.store.collection import Collection
from pathembed.store.exchange.patients import with_distinct_cases
from pathembed.store.failures import failed_inputs, note_failures
from pathembed.store.features import Provenance
from pathembed.store.index.updating import update_index
from pathembed.store.integrity import damaged_slides
from pathembed.store.records import SlideInfo, StoredFile, StoredSlide, Tiles, Transfer
from pathembed.store.writer import Metadata, Writer, writing
from pathembed.support.files import (
    as_path,
    as_paths,
    exists,
    explained,
    files_in,
    is_same_digest,
    replacing,
)
from pathembed.support.progress import progress_bar
from pathembed.support.text import warn_about
from pathembed.tables.cohort import patient_of


class Destination:
    """The collection that a merge or an import adds to, and what has become of each slide."""

    def __init__(self, writer: Writer, *, overwrite: bool = False) -> None:
        self._writer, self.collection, self.overwrite = writer, writer.collection, overwrite
        self.known = {slide.slide_id: slide for slide in self.collection.known_slides()}
        self.added: list[SlideInfo] = []
        self.skipped: list[str] = []
        self.failed: list[Failure] = []

    def wants(self, slide: SlideInfo, path: Path) -> bool:
        """Whether to add one of pathembed's own slides. If not, it counts as skipped or failed."""
        ours = self.known.get(slide.slide_id)
        if ours and ours.digest and _is_same(ours, slide):
            if not isinstance(ours, StoredSlide) and ours not in self.added:
                return True  # Its features were lost.
            self.skipped.append(slide.slide_id)
            return False
        if ours and not self.overwrite:
            reason = (
                f"The collection has another slide, or other tiles, under the id {slide.slide_id!r}"
                ". `pathembed remove` one of the two, or embed one under a slide_id of its own."
            )
            self.failed.append(Failure(path, reason))
            return False
        return True

    def add(
        self, provenance: Provenance, slides: Sequence[SlideInfo], tiles: Tiles, metadata: Metadata
    ) -> None:
        runtime, precision = provenance.runtime, provenance.precision
        self._writer.add(slides, tiles, runtime=runtime, precision=precision, metadata=metadata)
        self.added += slides
        self.known |= {slide.slide_id: slide for slide in slides}

    def transfer(self, started: float, tool: str = "pathembed") -> Transfer:
        return Transfer(
            embedded=len(self.added),
            skipped=len(self.skipped),
            failed=self.failed,
            tiles=sum(slide.tiles for slide in self.added),
            seconds=time.monotonic() - started,
            runtime=tool,
        )


def _is_same(ours: SlideInfo, theirs: SlideInfo) -> bool:
    tiles = attrgetter("settings", "tiles", "mpp")
    return is_same_digest(ours.digest, theirs.digest) and tiles(ours) == tiles(theirs)


def merge(
    others: Path | str | Sequence[Path | str],
    collection: Path | str,
    *,
    shared_ids: str | None = None,
    index: bool = True,
    progress: bool = False,
) -> Transfer:
    """Copy the features, metadata, pictures and boxes of `others`, which must have one recipe.

    A slide that the collection has already is skipped. Another slide with its id fails alone.
    Cases with one id but different hospitals stay apart. If the hospitals are not known,
    `shared_ids` must say whether they are the `same` patients or `different` ones.
    """
    started, folder = time.monotonic(), as_path(collection)
    sources = [Collection(path) for path in as_paths(others)]
    if not sources or folder.resolve() in [source.folder.resolve() for source in sources]:
        raise UsageError(f"Name the other collections to merge into {folder}.")
    for source in sources:
        sources[0].recipe.require_same(source.recipe)
        if files_in(source.handover_folder, ".json"):
            raise CollectionError(
                f"{source.folder} has work of shards to take in. Run `pathembed reindex` on it."
            )
    known = Collection(folder).known_slides() if Collection.exists(folder) else []
    arrivals = []
    for source in sources:
        by_id, origin = {slide.slide_id: slide for slide in known}, source.folder.resolve().name
        arrivals.append(with_distinct_cases(source.known_slides(), by_id, origin, shared_ids))
        known = [*arrivals[-1], *known]
    with writing(folder, "merge", sources[0].recipe) as writer:
        destination = Destination(writer)
        for source, slides in zip(sources, arrivals, strict=True):
            if not writer.collection.own_model() and (model := source.own_model()):
                copy_entry(model, writer.collection.models_folder)
            _copy_collection(destination, source, slides, progress=progress)
        if index:
            update_index(writer.collection)
    return destination.transfer(started)


def _copy_collection(
    destination: Destination, source: Collection, slides: Sequence[SlideInfo], *, progress: bool
) -> None:
    by_file, repeated = defaultdict(list), []
    for slide in slides:
        if not isinstance(slide, StoredSlide):
            reason = f"The features of {slide.slide_id!r} were lost. Embed it again."
            destination.failed.append(Failure(source.folder, reason))
        elif destination.wants(slide, source.features_folder / slide.file.name):
            by_file[slide.file].append(slide)
        elif destination.skipped[-1:] == [slide.slide_id]:
            repeated.append(slide)
    for file in progress_bar(by_file, desc="Merging", unit="file", shown=progress):
        _copy_file(destination, source, file, by_file[file])
    _copy_pictures(source, destination.collection, repeated, replacing_ours=False)
    _complete_metadata(destination.collection, repeated)
    _copy_notes(destination, source, slides)


def _copy_notes(destination: Destination, source: Collection, slides: Sequence[SlideInfo]) -> None:
    """Copy the drawn boxes and the failed inputs, and the tissue model if there is none here."""
    target = destination.collection
    for slide in slides:
        ours = destination.known.get(slide.slide_id)
        same_scan = ours and is_same_digest(ours.digest, slide.digest)
        if ours and same_scan and (boxes := read_boxes_of(source, slide.slide_id)):
            adopt_boxes(target, ours, boxes)
    with source.catalogue() as catalogue:
        failed, former = failed_inputs(catalogue), catalogue.case_ids()
        tissue_model = catalogue.setting(TISSUE_MODEL)
    cases = {former.get(slide.slide_id): slide.case_id for slide in slides}
    absent = [
        replace(failure, case_id=cases.get(failure.patient, failure.case_id))
        for failure in failed
        if failure.slide_id not in destination.known
    ]
    with target.catalogue(write=True) as catalogue:
        note_failures(catalogue, absent, [slide.slide_id for slide in destination.added])
        catalogue.set_setting(TISSUE_MODEL, catalogue.setting(TISSUE_MODEL) or tissue_model)


def _copy_file(
    destination: Destination, source: Collection, file: StoredFile, slides: list[StoredSlide]
) -> None:
    path = source.features_folder / file.name
    try:
        damaged = {slide.slide_id for slide in damaged_slides(source, file, slides)}
        slides = [slide for slide in slides if slide.slide_id not in damaged]
        slides.sort(key=lambda slide: slide.first_row)
        destination.failed += [
            Failure(path, f"The features of {name!r} are damaged. Embed it again.")
            for name in sorted(damaged)
        ]
        if not slides:
            return
        tiles = source.reader.read(file, np.concatenate([slide.rows for slide in slides]))
        with source.reader.open(file) as reader:
            provenance = reader.provenance()
    except (UnusableFileError, OSError) as error:
        destination.failed.append(Failure(path, explained(error)))
        return
    metadata = {slide.slide_id: slide.metadata for slide in slides}
    destination.add(
        provenance,
        [replace(each.info(), case_id=_given_case(each)) for each in slides],
        tiles,
        metadata,
    )
    _copy_pictures(source, destination.collection, slides, replacing_ours=True)


def _copy_pictures(
    source: Collection, target: Collection, slides: Sequence[StoredSlide], *, replacing_ours: bool
) -> None:
    """These follow their slides, so that a kill leaves none that `remove` knows nothing of."""
    for slide in slides:
        paths = (side.paths_beside_features(slide.slide_id) for side in (source, target))
        for original, copy in zip(*paths, strict=True) if slide.kind != "patch" else ():
            if exists(original) and (replacing_ours or not exists(copy)):
                with replacing(copy) as partial:
                    shutil.copyfile(original, partial)


def _complete_metadata(target: Collection, repeated: Sequence[StoredSlide]) -> None:
    """A slide that is in both collections gains the columns that it lacks here."""
    disputed = []
    with target.catalogue(write=True) as catalogue:
        for slide in repeated:
            ours, theirs = _row_of(catalogue.slides(slide_id=slide.slide_id)[0]), _row_of(slide)
            catalogue.update_slide(slide.slide_id, theirs | ours)
            differing = (name for name, value in ours.items() if theirs.get(name, value) != value)
            disputed += [f"{slide.slide_id} ({name})" for name in differing]
    warn_about("values differ in the two collections, and stay as they are here", disputed)


def _given_case(slide: StoredSlide) -> str:
    """A case that follows from other columns is not stored, so that it still follows them."""
    is_derived = slide.case_id == patient_of(slide.slide_id, slide.metadata)
    return slide.slide_id if is_derived else slide.case_id


def _row_of(slide: StoredSlide) -> dict[str, str]:
    case = {} if _given_case(slide) == slide.slide_id else {"case_id": slide.case_id}
    return {**slide.metadata, **case}
