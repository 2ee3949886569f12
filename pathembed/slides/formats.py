"""Recognising formats, and finding all the files of one slide. No pixels are decoded here."""

import io
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING, BinaryIO, cast
from xml.etree.ElementTree import Element

from defusedxml import ElementTree

from pathembed.errors import Failure, RemoteError, SlideError
from pathembed.remote.address import Address
from pathembed.remote.dicomweb import WHOLE_SLIDE
from pathembed.remote.locations import Location, for_each
from pathembed.slides.failures import HOW_TO_CONVERT, decoding, failure_of
from pathembed.support.file_names import DICOM_SUFFIXES, TIFF_SUFFIXES, UNSUPPORTED, ZARR

if TYPE_CHECKING:
    from pydicom import FileDataset

_SERIES_UID_TAG = 0x0020000E
_OME_ZARR = re.compile(rb'"(multiscales|bioformats2raw\.layout)"')
_UM_PER_OME_UNIT = {"nm": 1e-3, "µm": 1, "μm": 1, "um": 1, "mm": 1e3, "cm": 1e4, "m": 1e6}
_CHANNEL_COLOURS = {0xFF0000: "r", 0x00FF00: "g", 0x0000FF: "b"}
_CHANNEL_NAMES = {"r": "r", "red": "r", "g": "g", "green": "g", "b": "b", "blue": "b"}
_HAMAMATSU_PART = re.compile(rb"^\w*(?:File|Image)[(),\d]*=(.+?)\s*$", re.MULTILINE)
_ZARR_METADATA = (".zattrs", ".zarray", "zarr.json")
# How many entries of a Zarr folder are sampled, at each depth.
_ZARR_SAMPLES = (8, 3, 1)
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def refuse_unsupported(path: Location) -> None:
    """Raise for a slide format that no reader opens."""
    if name := UNSUPPORTED.get(path.suffix.lower()):
        raise SlideError(f"{path} is in the {name} format, which cannot be read. {HOW_TO_CONVERT}")


def is_zarr(path: Location) -> bool:
    """Whether a folder is named `.zarr`, or holds the metadata of an OME image."""
    if path.suffix.lower() == ZARR:
        return True
    if isinstance(path, Address) and not (path.is_dir() and any(path.iterdir())):
        return False
    described = (path / name for name in (".zattrs", "zarr.json"))
    return any(file.is_file() and _OME_ZARR.search(file.read_bytes()) for file in described)


def is_tiff(source: Location | bytes) -> bool:
    """Whether the file starts as a TIFF or BigTIFF does."""
    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
        return file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@dataclass(frozen=True)
class Series:
    """The DICOM files of one slide. `name` is its folder's, plus its UID if it shares that."""

    name: str
    files: tuple[Location, ...]


def is_dicom(path: Location) -> bool:
    """Judge by the extension, or by the content if the name has none or is numbered."""
    suffix = path.suffix.lower()
    if suffix in DICOM_SUFFIXES:
        return True
    if (suffix and not suffix[1:].isdigit()) or path.name == "DICOMDIR" or not path.is_file():
        return False
    with decoding(path), path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def group_series(files: Iterable[Location]) -> tuple[list[Series], list[Failure]]:
    """The series among one folder's DICOM files, and the files that belong to none, with why."""

    def series_of(path: Location) -> str | Failure:
        try:
            return _series_uid(path)
        except RemoteError:
            raise  # It may be the full resolution, and the series would pass without it.
        except SlideError as error:
            return failure_of(path, error.message)

    members: dict[str, list[Location]] = defaultdict(list)
    listed, unreadable = sorted(files), []
    for path, found in zip(listed, for_each(series_of, listed), strict=True):
        if isinstance(found, Failure):
            unreadable.append(found)
        else:
            members[found].append(path)
    series = []
    for uid, paths in members.items():
        folder = paths[0].parent.resolve().name
        series.append(Series(folder if len(members) == 1 else f"{folder}_{uid}", tuple(paths)))
    return series, unreadable


def series_at(path: Location) -> Series:
    """The series that a file belongs to, or the only series in a folder."""
    folder = path if path.is_dir() else path.parent
    with decoding(path):
        files = [file for file in folder.iterdir() if file.name[0] != "." and is_dicom(file)]
    found, _ = group_series(files)
    if path != folder:
        uid = _series_uid(path)
        found = [series for series in found if _series_uid(series.files[0]) == uid]
    if len(found) != 1:
        raise SlideError(
            f"{path} holds {len(found)} DICOM slide series, not one. Name one file of the slide."
        )
    return found[0]


def dicom_header(path: Location) -> "FileDataset":
    """The attributes up to the series' UID. Those that follow can fill many megabytes."""
    from pydicom.filereader import read_partial

    with decoding(path), path.open("rb") as file:
        return read_partial(cast(BinaryIO, file), lambda tag, *_: tag > _SERIES_UID_TAG)


def _series_uid(path: Location) -> str:
    header = dicom_header(path)
    with decoding(path):
        if header.get("SOPClassUID") != WHOLE_SLIDE:
            raise SlideError(f"{path} is DICOM, but not a whole-slide image. Leave it out.")
        return str(header.SeriesInstanceUID)


@dataclass(frozen=True)
class Scene:
    """One image in an OME-TIFF's header.

    `files` hold its planes, in order. `rgb` numbers the red, green and blue channels, if named.
    """

    name: str
    files: tuple[Location, ...]
    mpp_xy: tuple[float, float] | None
    bits: int | None
    rgb: tuple[int, ...] | None


def read_scenes(path: Location, header: str) -> list[Scene]:
    root = ElementTree.fromstring(header)
    if (elsewhere := root.find("{*}BinaryOnly")) is not None:
        raise SlideError(
            f"{path} is part of a multi-file OME-TIFF that {elsewhere.get('MetadataFile')} "
            "describes. Convert the set to one OME-TIFF, for example with QuPath."
        )
    return [
        _read_scene(path, image.get("Name", ""), pixels, root.get("UUID"))
        for image in root.findall("{*}Image")
        for pixels in image.findall("{*}Pixels")
    ]


def require_files(files: Iterable[Location], path: Location) -> None:
    if missing := [file.name for file in files if not file.is_file()]:
        raise SlideError(
            f"{path} is part of a multi-file OME-TIFF, which lacks {', '.join(missing)}. "
            "Put its files in one folder, under the names that they were given."
        )


def _read_scene(path: Location, title: str, pixels: Element, own_uuid: str | None) -> Scene:
    files = []
    for plane in sorted(pixels.findall("{*}TiffData"), key=lambda tag: int(tag.get("FirstC", 0))):
        link = plane.find("{*}UUID")
        name = None if link is None or link.text == own_uuid else link.get("FileName")
        if name and PurePath(name).name != name:
            raise SlideError(f"{path} is a multi-file OME-TIFF with planes in another folder.")
        files.append(path.with_name(name) if name else path)
    x, y = (
        float(pixels.get(f"PhysicalSize{axis}", 0))
        * _UM_PER_OME_UNIT.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
        for axis in "XY"
    )
    colours = [
        _CHANNEL_NAMES.get(channel.get("Name", "").lower())
        or _CHANNEL_COLOURS.get(int(channel.get("Color", -1)) >> 8 & 0xFFFFFF)
        for channel in pixels.findall("{*}Channel")
    ]
    named = all(colours.count(colour) == 1 for colour in "rgb")
    return Scene(
        title,
        tuple(dict.fromkeys(files)) or (path,),
        (x, y) if x and y else None,
        int(pixels.get("SignificantBits", 0)) or None,
        tuple(map(colours.index, "rgb")) if named else None,
    )


def data_files(path: Location) -> list[Location]:
    """The other files of a slide whose main file is only an index."""
    suffix = path.suffix.lower()
    if suffix == ".mrxs":
        with decoding(path):
            folder = path.with_name(path.stem)
            files = (
                [file for file in folder.iterdir() if file.name[0] != "."]
                if folder.is_dir()
                else []
            )
        if not files:
            raise SlideError(f"{path} lacks its data folder. Put '{path.stem}' beside it.")
        return sorted(files)
    if suffix in (".vms", ".vmu"):
        with decoding(path):
            names = _HAMAMATSU_PART.findall(path.read_bytes())
        return [part for name in names if (part := path.parent / os.fsdecode(name)).is_file()]
    return []


def companions(folder: Location, names: list[str]) -> set[str]:
    """The names in a folder that are not inputs: parts of a slide, and system folders."""
    taken = set(_SYSTEM_FOLDERS)
    for name in names:
        stem, _, suffix = name.rpartition(".")
        match suffix.lower():
            case "mrxs":
                taken.add(stem)
            case "vsi":
                taken.add(f"_{stem}_")
            case "vms" | "vmu":
                taken.update(part.name for part in data_files(folder / name))
    return taken


def ome_files(path: Location) -> tuple[Location, ...]:
    """All the files of an OME-TIFF, which may have one for each plane. Empty for other files."""
    if path.suffix.lower() not in TIFF_SUFFIXES:
        return ()
    from tifffile import TiffFile

    with decoding(path):
        if not is_tiff(path):
            return ()
        with path.open("rb") as file, TiffFile(file) as tiff:
            scenes = read_scenes(path, tiff.ome_metadata) if tiff.ome_metadata else []
    own = [scene.files for scene in scenes if path in scene.files]
    files = max(own, key=len, default=())
    require_files(files, path)
    return files


def zarr_sample(folder: Location) -> tuple[Location, ...]:
    """Enough of a Zarr image's files to recognise it: the metadata, and chunks of each level."""

    def sample(path: Location, depth: int) -> list[Location]:
        inside: list[Location] = sorted(path.iterdir(), key=str)
        files = [file for file in inside if file.name in _ZARR_METADATA]
        rest = [entry for entry in inside if entry not in files and entry.name[0] != "."]
        count = _ZARR_SAMPLES[min(depth, len(_ZARR_SAMPLES) - 1)]
        spread = [rest[(2 * at + 1) * len(rest) // (2 * count)] for at in range(count) if rest]
        for entry in dict.fromkeys(spread):
            files += sample(entry, depth + 1) if entry.is_dir() else [entry]
        return files

    with decoding(folder):
        parts = sample(folder, 0)
    if not any(part.name in _ZARR_METADATA for part in parts):
        raise SlideError(
            f"{folder} lacks the files that describe a Zarr image. Copy it again, hidden files too."
        )
    return tuple(parts)
