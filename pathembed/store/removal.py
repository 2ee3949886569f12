"""`remove`: erasing slides from the catalogue, files, index, pictures and caches."""

import json
import logging
import mmap
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path

import numpy as np

from pathembed.errors import CollectionError, DamagedFileError, Message
from pathembed.store.catalogue import COPY_NAME, LAST_ERASED, SET_ASIDE_NAME
from pathembed.store.collection import Collection, as_ids
from pathembed.store.failures import failed_inputs, note_failures
from pathembed.store.features import (
    read_with_retry,
    slide_file_name,
    verified_header,
    write_features,
)
from pathembed.store.index.milvus import (
    LEASE_WAIT_S,
    connected,
    erase,
    has_index,
    leasing,
    placement_of,
)
from pathembed.store.index.updating import erases_in_place, update_index_with_bar
from pathembed.store.records import SlideInfo
from pathembed.store.traces import (
    erase_orphaned_pictures,
    files_naming,
    forget_tissue_model_of,
    patient_of_failure,
)
from pathembed.store.writer import Writer, writing
from pathembed.support.file_names import file_stem, strip_slide_extension
from pathembed.support.files import as_path, exists, files_in, files_under, is_same_digest
from pathembed.support.text import some_names, warn_about

log = logging.getLogger(__name__)


def remove(
    collection: Path | str, ids: str | Sequence[str], *, cases: bool = False, progress: bool = False
) -> list[str]:
    """Erase slides, or whole `cases`, from the disk. Returns the ids of the slides."""
    ids = as_ids(ids)
    with writing(as_path(collection), "remove") as writer:
        opened = writer.collection
        with opened.catalogue() as catalogue:
            case_ids, unfinished = catalogue.case_ids(), catalogue.setting("erasing")
            begun: dict[str, str] = json.loads(catalogue.setting("erasing_slides") or "{}")
            failures = failed_inputs(catalogue)
        known_cases = {*case_ids.values(), *(ids if cases else ())}
        failed = {each.slide_id: patient_of_failure(each, known_cases) for each in failures}
        # A killed `embed` leaves the picture of a slide that was never catalogued.
        orphans = {name: name for name in ids if exists(opened.picture_path(name)) and not cases}
        owners = failed | orphans | begun | case_ids
        slide_ids, unknown = _resolve(ids, owners, cases=cases)
        if unknown and cases:
            # All slides of such a case may have been given to another.
            unknown = sorted(set(unknown).difference(*files_naming(opened, set(unknown)).values()))
        if unknown:
            if unfinished:
                _erase(writer, {}, begun, (), progress=progress)
            raise CollectionError(
                Message(
                    "{} has no {} {}, so nothing was removed. `pathembed info` lists its slides; "
                    "{cases} takes case ids.{}",
                    opened.folder,
                    "case" if cases else "slide",
                    some_names(unknown),
                    " An earlier, interrupted `remove` has been finished." if unfinished else "",
                )
            )
        named = {name: owners.get(name, name) for name in slide_ids}
        _erase(writer, named, begun, ids if cases else (), progress=progress)
    return slide_ids


def _erase(
    writer: Writer,
    named: dict[str, str],
    begun: dict[str, str],
    cases: Sequence[str],
    *,
    progress: bool,
) -> None:
    """Erase the `named` slides, and what an interrupted `remove` left of the `begun` ones.

    Both map slides to their cases. `cases` are those that were asked for.
    """
    opened = writer.collection
    slides = {slide.slide_id: slide for slide in opened.known_slides() if slide.slide_id in named}
    erase_strays(opened, slides)
    forget_tissue_model_of(opened, named.keys())
    with leasing(opened, "remove", wait_s=LEASE_WAIT_S):
        indexed = has_index(opened)
        with opened.catalogue(write=True) as catalogue:
            indexed |= catalogue.setting("erasing") == "index"
            catalogue.set_setting("erasing", "index" if indexed else "files")
            catalogue.set_setting("erasing_slides", json.dumps(begun | named))
            catalogue.set_setting(LAST_ERASED, str(catalogue.revision()))
            # The reason why another input failed may be that one of these had its id.
            paths = [slide.path for slide in slides.values() if slide.path]
            failed = failed_inputs(catalogue)
            telling = [
                each.slide_id for each in failed if any(path in each.reason for path in paths)
            ]
            note_failures(catalogue, [], [*named, *telling])
            catalogue.delete_slides(named)
            remaining = catalogue.case_ids()
        if not erases_in_place(opened):
            erase(opened)
    writer.purge()
    erase_orphaned_pictures(opened)
    erase_derived(opened, (begun | named).keys() - remaining.keys())
    for file in files_naming(opened, {*cases, *(begun | named).values()} - {*remaining.values()}):
        writer.rewrite(file)
    if indexed:
        update_index_with_bar(opened, rebuild=False, progress=progress)
    if placement_of(opened).server:
        with connected(opened) as table:
            table.expunge()
    with opened.catalogue(write=True) as catalogue:
        catalogue.set_setting("erasing", None)
        catalogue.set_setting("erasing_slides", None)


def _resolve(
    ids: Sequence[str], case_ids: dict[str, str], *, cases: bool
) -> tuple[list[str], list[str]]:
    """The slides that `ids` name, and the ids that name none."""
    if cases:
        wanted = set(ids)
        found = [slide_id for slide_id, case_id in case_ids.items() if case_id in wanted]
        return found, sorted(wanted - set(case_ids.values()))
    names = {name if name in case_ids else strip_slide_extension(name) for name in ids}
    return sorted(names & case_ids.keys()), sorted(names - case_ids.keys())


def erase_strays(collection: Collection, slides: Mapping[str, SlideInfo]) -> None:
    """Erase these slides from any file in `features/` that the catalogue does not list."""
    with collection.catalogue() as catalogue:
        catalogued = {collection.features_folder / file.name for file in catalogue.files().values()}
    folder = collection.features_folder
    for path in sorted(set(files_under(folder) if exists(folder) else ()) - catalogued):
        try:
            header = verified_header(path)
        except DamagedFileError:
            if _damaged_file_holds(path, slides):
                path.unlink()
            continue
        others = np.array([not _is_among(slide, slides) for slide in header.slides])
        if not others.any():
            path.unlink()
        elif not others.all():  # Only patches share a file, and each is one row.
            tiles = read_with_retry(path, lambda reader: reader.read(slice(None)))[others]
            write_features(path, header.provenance, list(compress(header.slides, others)), tiles)
        if namesakes := [
            slide for slide in compress(header.slides, others) if slide.slide_id in slides
        ]:
            log.warning("%s is kept: its %r is another image.", path, namesakes[0].slide_id)


def _is_among(found: SlideInfo, slides: Mapping[str, SlideInfo]) -> bool:
    ours = slides.get(found.slide_id)
    return ours is not None and (
        found.path == ours.path or is_same_digest(found.digest, ours.digest)
    )


def _damaged_file_holds(path: Path, slide_ids: Iterable[str]) -> bool:
    """Whether an unreadable file has the name of one of these slides, or an id in its bytes."""
    if path.name in map(slide_file_name, slide_ids):
        return True
    if ".h5" not in path.suffixes or not path.stat().st_size:
        return False
    records = (json.dumps({"slide_id": name})[:-1].encode() for name in slide_ids)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(content.find(record) >= 0 for record in records)


def erase_derived(collection: Collection, slide_ids: Iterable[str]) -> None:
    """Delete these slides' pictures and boxes, and each cache and copy that may hold their data."""
    stems = set()
    for slide_id in slide_ids:
        stems.add(file_stem(slide_id))
        for path in (*collection.paths_beside_features(slide_id), collection.boxes_path(slide_id)):
            path.unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        shutil.rmtree(collection.cache_folder)
    for name in (COPY_NAME, SET_ASIDE_NAME):
        (collection.folder / name).unlink(missing_ok=True)
    with collection.catalogue() as catalogue:
        kept = set(map(file_stem, catalogue.case_ids()))
    warn_about(
        "files that pathembed did not write are kept, but may be of the same slides",
        [
            str(path)
            for path in files_in(collection.pictures_folder)
            if path.stem not in kept and any(path.name.startswith(f"{stem}.") for stem in stems)
        ],
    )
