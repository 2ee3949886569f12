"""Finding the slides and patches among files and folders, and naming them."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Literal

from pathembed.errors import Failure, RemoteError, SlideError
from pathembed.remote.address import Address
from pathembed.remote.dicomweb import WebSeries
from pathembed.remote.locations import Location, for_each
from pathembed.slides.failures import PATCH_SIDE_PX, decoding, failure_of
from pathembed.slides.formats import (
    Series,
    companions,
    data_files,
    group_series,
    is_dicom,
    is_tiff,
    is_zarr,
    ome_files,
    refuse_unsupported,
    series_at,
    zarr_sample,
)
from pathembed.support.file_names import (
    IMAGE_SUFFIXES,
    KNOWN_SUFFIXES,
    SLIDE_SUFFIXES,
    strip_slide_extension,
)
from pathembed.support.files import (
    is_dead_link,
)
from pathembed.support.text import warn_about
from pathembed.tables.cohort import is_id

SHARED_NAMES = "files share a name with another, so their paths are their ids"
_UNDECODABLE = re.compile(r"[\udc80-\udcff]")
Kind = Literal["slide", "patch"]


@dataclass(frozen=True)
class Source:
    """A slide or patch. `parts` are all the files that hold it; `mpp` overrides the file's.

    `case_id` is its patient on a DICOMweb server. `fault` says why a server did not give it.
    """

    id: str
    path: Location
    kind: Kind
    parts: tuple[Location, ...] = ()
    mpp: float | None = None
    case_id: str = ""
    fault: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "parts", self.parts or (self.path,))


@dataclass(frozen=True)
class Discovery:
    """What was found, and each file that looks like an image but cannot be used, with why."""

    sources: list[Source]
    unreadable: list[Failure]


def discover(inputs: Sequence[Location], *, as_slides: bool = False) -> Discovery:
    """Search files and folders, recursively. Ids are unique, and sources are sorted by them.

    With `as_slides`, no image is a patch, however small.
    """
    walk = _Walk(as_slides)
    for found in for_each(walk.find_input, list(map(_absolute, inputs))):
        walk.keep(found)
    sources = sorted(_with_unique_ids(list(walk.found.values())), key=lambda source: source.id)
    return Discovery(sources, sorted(set(walk.unreadable), key=lambda failure: str(failure.path)))


def _absolute(path: Location) -> Location:
    # Unlike `resolve`, this keeps a link's own name.
    return path if isinstance(path, Address) else Path(os.path.abspath(path))  # noqa: PTH100


def source_at(path: Location, *, as_slide: bool = False) -> Source:
    """The slide or patch at one path: a file, or a DICOM series' folder or member."""
    if isinstance(path, WebSeries):
        slide_id, patient = path.names()
        name = slide_id if is_id(slide_id) else path.name
        return Source(name, path, "slide", case_id=patient if is_id(patient) else "")
    with decoding(path):
        if not path.is_dir():
            path.stat()
    refuse_unsupported(path)
    if is_zarr(path):
        return _zarr_source(path)
    if path.is_dir() or is_dicom(path):
        return _series_source(series_at(path))
    return _file_source(path, as_slide)


def examine(path: Location, *, as_slide: bool = False) -> Source | Failure:
    """`source_at`, or what to list in its place."""
    try:
        return source_at(path, as_slide=as_slide)
    except SlideError as error:
        return _unread(path, error)


def _unread(path: Location, error: SlideError) -> Source | Failure:
    """What to list for an input that cannot be read.

    One that a server withholds keeps its place, as the shards of a run must all see one list.
    """
    if not isinstance(error, RemoteError):
        return failure_of(path, error.message)
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return Source(path.name, path, "patch", fault=error.message)
    return Source(strip_slide_extension(path.name), path, "slide", fault=error.message)


_Found = list[tuple[Source | Failure, Location]]
"""Sources and failures, each with the input folder above it."""


class _Walk:
    """One walk over the inputs. Those on servers are searched by several threads."""

    def __init__(self, as_slides: bool) -> None:
        self._as_slides = as_slides
        self.found: dict[Location, tuple[Source, Location]] = {}
        self.unreadable: list[Failure] = []
        self._visited: set[Location] = set()

    def find_input(self, path: Location) -> _Found:
        try:
            if path.is_dir():
                return self._walk(path, path)
            return [(source_at(path, as_slide=self._as_slides), path.parent)]
        except SlideError as error:
            return [(_unread(path, error), path.parent)]

    def _walk(self, folder: Location, root: Location) -> _Found:
        refuse_unsupported(folder)
        with decoding(folder):
            if is_zarr(folder):
                return [(_zarr_source(folder), root)]
        if isinstance(folder, Path):  # Links may lead in a circle.
            if (real := folder.resolve()) in self._visited:
                return []
            self._visited.add(real)
        entries = _entries_of(folder)
        if "catalogue.sqlite" in entries:  # The pictures of a collection are not inputs.
            return []
        if "run.json" in entries:
            entries.pop("curves.png", None)  # A training run may lie among its own inputs.
        dicom_files = []

        def find(path: Location) -> _Found:
            try:
                if entries[path.name]:
                    return self._walk(path, root)
                if isinstance(path, Path) and _may_be_image_or_folder(path) and is_dead_link(path):
                    source_at(path)  # This raises an error that says where the link points.
                elif is_dicom(path):
                    dicom_files.append(path)
                elif path.suffix.lower() in KNOWN_SUFFIXES:
                    return [(_file_source(path, self._as_slides), root)]
            except SlideError as error:
                is_known = entries[path.name] or path.suffix.lower() in KNOWN_SUFFIXES
                if is_known or not isinstance(error, RemoteError):
                    return [(_unread(path, error), root)]
                dicom_files.append(path)  # It may be a level of a series.
            return []

        names = sorted(entries.keys() - companions(folder, list(entries)))
        found = list(chain.from_iterable(for_each(find, [folder / name for name in names])))
        try:
            all_series, strays = group_series(dicom_files)
        except RemoteError as error:
            return [*found, (_unread(folder, error), root)]
        found += [(stray, root) for stray in strays]
        return found + [(_series_source(series), root) for series in all_series]

    def keep(self, found: _Found) -> None:
        for source, root in found:
            if isinstance(source, Failure):
                self.unreadable.append(source)
            elif _UNDECODABLE.search(str(source.path)):
                shown = os.fsencode(str(source.path)).decode(errors="replace")
                reason = f"{shown} has a name that is not UTF-8. Rename it."
                self.unreadable.append(failure_of(source.path, reason))
            else:
                if source.kind == "patch":
                    source = replace(source, id="/".join(source.path.parts[len(root.parts) :]))
                self.found.setdefault(source.path, (source, root))


def _entries_of(folder: Location) -> dict[str, bool]:
    """Whether each visible entry is a folder, by name."""
    with decoding(folder):
        listing: Iterable[Address | os.DirEntry[str]] = (
            folder.iterdir() if isinstance(folder, Address) else list(os.scandir(folder))
        )
        return {entry.name: entry.is_dir() for entry in listing if entry.name[0] != "."}


def _may_be_image_or_folder(path: Path) -> bool:
    return path.suffix.lower() in KNOWN_SUFFIXES or not path.suffix[1:].isalpha()


def _file_source(path: Location, as_slide: bool) -> Source:
    kind = _kind_of(path)
    kind = "slide" if as_slide else kind
    path, *parts = ome_files(path) or (path, *data_files(path))
    name = strip_slide_extension(path.name) if kind == "slide" else path.name
    return Source(name, path, kind, (path, *parts))


def _zarr_source(folder: Location) -> Source:
    return Source(strip_slide_extension(folder.name), folder, "slide", zarr_sample(folder))


def _series_source(series: Series) -> Source:
    return Source(series.name, series.files[0], "slide", series.files)


def _with_unique_ids(found: list[tuple[Source, Location]]) -> list[Source]:
    """Give colliding sources ever longer ids, until no two are the same."""
    ids = [source.id for source, _ in found]
    longer: dict[int, list[str]] = {}
    while True:
        counts = Counter(ids)
        colliding = [index for index, name in enumerate(ids) if counts[name] > 1]
        if not colliding:
            break
        for index in colliding:
            names = longer.setdefault(index, _longer_ids(*found[index]))
            if names:
                ids[index] = names.pop(0)
    warn_about(SHARED_NAMES, [ids[index] for index in longer])
    return [
        replace(source, id=ids[index]) if index in longer else source
        for index, (source, _) in enumerate(found)
    ]


def _longer_ids(source: Source, root: Location) -> list[str]:
    """Ever longer tails of a source's path, to try as its id. The last one is unique."""
    path = source.path
    if isinstance(path, WebSeries):
        return [f"{source.id}_{path.name}", str(path)]
    if source.kind == "slide" and not source.fault and is_dicom(path):
        path = path.parent.with_name(source.id)
    first = min(len(root.parts), len(path.parts) - 1)
    names = []
    for start in range(first, 0, -1):
        name = "/".join(path.parts[start:])
        names += [strip_slide_extension(name), name] if source.kind == "slide" else [name]
    return [*names, str(source.path)]


def _kind_of(path: Location) -> Kind:
    """A tiled or pyramidal file, or a large image, is a slide. No pixels are decoded."""
    refuse_unsupported(path)
    suffix = path.suffix.lower()
    if suffix in SLIDE_SUFFIXES:
        return "slide"
    with decoding(path):
        if suffix not in IMAGE_SUFFIXES and is_tiff(path):
            return _kind_of_tiff(path)
    from pathembed.slides.images import open_image  # OpenCV takes a while to import.

    with open_image(path) as image:
        return "slide" if max(image.size) > PATCH_SIDE_PX else "patch"


def _kind_of_tiff(path: Location) -> Kind:
    from tifffile import TiffFile

    with path.open("rb") as file, TiffFile(file) as tiff:
        if not tiff.pages:
            raise ValueError("the file is truncated")
        first = tiff.pages.first
        # Some scanners put a small untiled preview first.
        tiled = any(page.aspage().is_tiled for page in tiff.pages[:4])
        large = max(first.imagewidth, first.imagelength) > PATCH_SIDE_PX
        return "slide" if tiled or large or first.subifds else "patch"
