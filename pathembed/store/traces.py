"""What may still name a patient once `remove` has deleted the slides' own rows and files."""

import json
import logging
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress

from pathembed.errors import CollectionError, DamagedFileError, UnusableFileError
from pathembed.store.boxes import read_boxes_of
from pathembed.store.catalogue import TISSUE_MODEL
from pathembed.store.collection import Collection
from pathembed.store.failures import FailedInput
from pathembed.store.features import FeatureReader, read_with_retry
from pathembed.store.records import SlideInfo, StoredFile, StoredSlide
from pathembed.support.file_names import file_stem
from pathembed.support.files import files_in
from pathembed.tables.cohort import beginnings, spelling

log = logging.getLogger(__name__)
_OWN_CLASSES = "own_tissue_classes"


def patient_of_failure(failure: FailedInput, cases: Set[str]) -> str:
    """If no table has named its patient, a failed `P17_A` is taken to be of the case `P17`."""
    if failure.case_id or failure.patient in cases:
        return failure.patient
    return next(filter(cases.__contains__, reversed(beginnings(failure.slide_id))), failure.patient)


def files_naming(collection: Collection, cases: Set[str]) -> dict[StoredFile, set[str]]:
    """The feature files that were written with these cases, for slides that now have others."""
    with collection.catalogue() as catalogue:
        files, current = catalogue.files().values(), catalogue.case_ids()
    found = {}
    for file in files if cases else ():
        with suppress(DamagedFileError):
            header = read_with_retry(collection.features_folder / file.name, FeatureReader.header)
            moved = (
                slide.case_id
                for slide in header.slides
                if slide.case_id not in (slide.slide_id, current.get(slide.slide_id, slide.case_id))
            )
            if named := set(moved) & cases:
                found[file] = named
    return found


def erase_orphaned_pictures(collection: Collection) -> None:
    """Delete the pictures of slides that were never stored, as nothing says whose they are.

    A killed `embed` leaves them. It writes the measures first, which mark them as ours.
    """
    with collection.catalogue() as catalogue:
        stems = set(map(file_stem, catalogue.case_ids()))
    for path in files_in(collection.pictures_folder, ".npz"):
        if path.stem not in stems and _holds_measures(path.read_bytes()):
            for suffix in (".jpg", ".geojson", ".npz"):
                path.with_suffix(suffix).unlink(missing_ok=True)


def _holds_measures(archive: bytes) -> bool:
    return all(name in archive for name in (b"subject.npy", b"thumbnail.npy", b"focus.npy"))


def note_own_classes(collection: Collection, classes: Sequence[str]) -> None:
    """Remember which classes of a tissue model come from these slides, as their boxes may go."""
    wanted = set(map(spelling, classes))
    own = wanted - _held_by_none(collection, collection.known_slides(), wanted)
    with collection.catalogue(write=True) as catalogue:
        catalogue.set_setting(_OWN_CLASSES, json.dumps(sorted(own)))


def forget_tissue_model_of(collection: Collection, leaving: Set[str]) -> None:
    """Drop the tissue model if a class came from slides here, and none that stays has it."""
    with collection.catalogue() as catalogue:
        stored, own = catalogue.setting(TISSUE_MODEL), catalogue.setting(_OWN_CLASSES)
    if not stored:
        return
    classes, slides = set(map(spelling, json.loads(stored)["classes"])), collection.known_slides()
    theirs = classes - _held_by_none(
        collection, [each for each in slides if each.slide_id in leaving], classes
    )
    staying = [each for each in slides if each.slide_id not in leaving]
    if _held_by_none(collection, staying, theirs | set(json.loads(own or "[]"))):
        with collection.catalogue(write=True) as catalogue:
            catalogue.set_setting(TISSUE_MODEL, None)
            catalogue.set_setting(_OWN_CLASSES, None)
        log.warning(
            "The tissue model has a class that no remaining slide has, so it is erased too. "
            "Run `pathembed tissue train` and `tissue map` again."
        )


def _held_by_none(
    collection: Collection, slides: Sequence[SlideInfo], classes: set[str]
) -> set[str]:
    for names in _names(collection, slides):
        if not (classes := classes - names):
            break
    return classes


def _names(collection: Collection, slides: Sequence[SlideInfo]) -> Iterator[set[str]]:
    """For each slide, the texts from which a class of tissue can get its name."""
    for slide in slides:
        names = {slide.slide_id, slide.case_id}
        with suppress(CollectionError):
            names |= {box.label for box in read_boxes_of(collection, slide.slide_id)}
        if isinstance(slide, StoredSlide):
            names |= set(slide.metadata.values())
            with suppress(UnusableFileError):
                if slide.kind != "patch":
                    names |= set(collection.reader.footprints(slide.file, slide.rows).labels)
        yield set(map(spelling, names))
