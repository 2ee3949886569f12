"""Finding the slides and patches among files and folders, and naming them."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

from pathembed.errors import Failure, SlideError
from pathembed.slides.failures import PATCH_SIDE_PX, decoding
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
from pathembed.support.files import is_dead_link, is_same_digest, sampled_digest, thorough_digest
from pathembed.support.text import warn_about

SHARED_NAMES = "files share a name with another, so their paths are their ids"
_UNDECODABLE = re.compile(r"[\udc80-\udcff]")
Kind = Literal["slide", "patch"]


@dataclass(frozen=True)
class Source:
    """A slide or patch. `parts` are all the files that hold it; `mpp` overrides the file's."""

    id: str
    path: Path
    kind: Kind
    parts: tuple[Path, ...] = ()
    mpp: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "parts", self.parts or (self.path,))


@dataclass(frozen=True)
class Discovery:
    """What was found, and each file that looks like an image but cannot be used, with why."""

    sources: list[Source]
    unreadable: list[Failure]


def discover(inputs: Sequence[Path], *, as_slides: bool = False) -> Discovery:
    """Search files and folders, recursively. Ids are unique, and sources are sorted by them.

    With `as_slides`, no image is a patch, however small.
    """
    walk = _Walk(as_slides)
    for path in inputs:
        walk.add_input(Path(os.path.abspath(path)))  # noqa: PTH100 - keeps a link's own name
    sources = sorted(_with_unique_ids(list(walk.found.values())), key=lambda source: source.id)
    return Discovery(sources, sorted(set(walk.unreadable)))


def source_at(path: Path, *, as_slide: bool = False) -> Source:
    """The slide or patch at one path: a file, or a DICOM series' folder or member."""
    with decoding(path):
        path.stat()
    refuse_unsupported(path)
    if is_zarr(path):
        return _zarr_source(path)
    if path.is_dir() or is_dicom(path):
        return _series_source(series_at(path))
    return _file_source(path, as_slide)


class _Walk:
    """One walk over the inputs. `found` holds each source with the input folder above it."""

    def __init__(self, as_slides: bool) -> None:
        self._as_slides = as_slides
        self.found: dict[Path, tuple[Source, Path]] = {}
        self.unreadable: list[Failure] = []
        self._visited: set[Path] = set()

    def add_input(self, path: Path) -> None:
        try:
            if path.is_dir():
                self._walk(path, path)
            else:
                self._keep(source_at(path, as_slide=self._as_slides), path.parent)
        except SlideError as error:
            self.unreadable.append(Failure(path, error.message))

    def _walk(self, folder: Path, root: Path) -> None:
        refuse_unsupported(folder)
        with decoding(folder):
            if is_zarr(folder):
                return self._keep(_zarr_source(folder), root)
        if (real := folder.resolve()) in self._visited:
            return
        self._visited.add(real)
        with decoding(folder), os.scandir(folder) as listing:
            entries = {
                entry.name: entry.is_dir() for entry in listing if not entry.name.startswith(".")
            }
        if "catalogue.sqlite" in entries:  # The pictures of a collection are not inputs.
            return
        if "run.json" in entries:
            entries.pop("curves.png", None)  # A training run may lie among its own inputs.
        dicom_files = []
        taken = companions(folder, list(entries))
        for name in sorted(entries.keys() - taken):
            path = folder / name
            try:
                if entries[name]:
                    self._walk(path, root)
                elif _may_be_image_or_folder(path) and is_dead_link(path):
                    source_at(path)  # This raises an error that says where the link points.
                elif is_dicom(path):
                    dicom_files.append(path)
                elif path.suffix.lower() in KNOWN_SUFFIXES:
                    self._keep(_file_source(path, self._as_slides), root)
            except SlideError as error:
                self.unreadable.append(Failure(path, error.message))
        all_series, strays = group_series(dicom_files)
        self.unreadable += strays
        for series in all_series:
            self._keep(_series_source(series), root)

    def _keep(self, source: Source, root: Path) -> None:
        if source.kind == "patch":
            source = replace(source, id="/".join(source.path.parts[len(root.parts) :]))
        if _UNDECODABLE.search(str(source.path)):
            shown = os.fsencode(source.path).decode(errors="replace")
            reason = f"{shown} has a name that is not UTF-8. Rename it."
            self.unreadable.append(Failure(source.path, reason))
        else:
            self.found.setdefault(source.path, (source, root))


def _may_be_image_or_folder(path: Path) -> bool:
    return path.suffix.lower() in KNOWN_SUFFIXES or not path.suffix[1:].isalpha()


def _file_source(path: Path, as_slide: bool) -> Source:
    kind = _kind_of(path)
    kind = "slide" if as_slide else kind
    path, *parts = ome_files(path) or (path, *data_files(path))
    name = strip_slide_extension(path.name) if kind == "slide" else path.name
    return Source(name, path, kind, (path, *parts))


def _zarr_source(folder: Path) -> Source:
    return Source(strip_slide_extension(folder.name), folder, "slide", zarr_sample(folder))


def _series_source(series: Series) -> Source:
    return Source(series.name, series.files[0], "slide", series.files)


def _with_unique_ids(found: list[tuple[Source, Path]]) -> list[Source]:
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


def _longer_ids(source: Source, root: Path) -> list[str]:
    """Ever longer tails of a source's path, to try as its id. The last one is unique."""
    path = source.path
    if source.kind == "slide" and is_dicom(path):
        path = path.parent.with_name(source.id)
    first = min(len(root.parts), len(path.parts) - 1)
    names = []
    for start in range(first, 0, -1):
        name = "/".join(path.parts[start:])
        names += [strip_slide_extension(name), name] if source.kind == "slide" else [name]
    return [*names, source.path.as_posix()]


def _kind_of(path: Path) -> Kind:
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


def _kind_of_tiff(path: Path) -> Kind:
    from tifffile import TiffFile

    with TiffFile(path) as tiff:
        if not tiff.pages:
            raise ValueError("the file is truncated")
        first = tiff.pages.first
        # Some scanners put a small untiled preview first.
        tiled = any(page.aspage().is_tiled for page in tiff.pages[:4])
        large = max(first.imagewidth, first.imagelength) > PATCH_SIDE_PX
        return "slide" if tiled or large or first.subifds else "patch"


def stamp_of(source: Source) -> str:
    """The size and time of its files, which is cheap and changes whenever they are touched."""
    stats = [part.stat() for part in source.parts]
    return f"{sum(stat.st_size for stat in stats)}:{max(stat.st_mtime_ns for stat in stats)}"


def digest_of(source: Source) -> str:
    """A hash of its files' content, which stays the same when they are moved or touched."""
    return thorough_digest(source.parts)


def is_as_embedded(source: Source, stamp: str, digest: str) -> bool:
    """Whether it still has this `digest`. That is quick to tell while it has this `stamp` too."""
    if (now := stamp_of(source)) == stamp:
        return is_same_digest(digest, sampled_digest(source.parts))
    changed_ns = max(part.stat().st_ctime_ns for part in source.parts)
    return is_same_digest(digest, _remembered_digest(source, now, changed_ns))


@lru_cache(maxsize=256)
def _remembered_digest(source: Source, stamp: str, changed_ns: int) -> str:
    return digest_of(source)
