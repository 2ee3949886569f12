"""The file extensions of slides and images, and turning ids into safe file names."""

import hashlib
import os
import re
from urllib.parse import quote

MOSAIC_SUFFIXES = frozenset({".ndpi", ".scn", ".bif"})
"""TIFF inside, but read as plain TIFF they give the wrong page or unstitched tiles."""
CZI, ISYNTAX, ZARR = ".czi", ".isyntax", ".zarr"
SLIDE_SUFFIXES = MOSAIC_SUFFIXES | {
    ISYNTAX,
    ZARR,
    ".svs",
    ".mrxs",
    ".vms",
    ".vmu",
    ".svslide",
    CZI,
    ".avs",
}
TIFF_SUFFIXES = frozenset({".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff"})
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".jp2", ".gif"}
    | {".heic", ".heif", ".hif"}
)
DICOM_SUFFIXES = frozenset({".dcm", ".dicom"})
UNSUPPORTED = {
    ".vsi": "Olympus VSI",
    ".oir": "Olympus OIR",
    ".i2syntax": "Philips iSyntax 2",
    ".kfb": "KFBio",
    ".sdpc": "Sqray SDPC",
    ".mds": "Motic MDS",
    ".mdsx": "Motic MDSX",
    ".tmap": "UNIC TMAP",
    ".nd2": "Nikon ND2",
    ".lif": "Leica LIF",
    ".zvi": "Zeiss ZVI",
    ".ims": "Imaris",
    ".ndpis": "Hamamatsu multichannel",
}
KNOWN_SUFFIXES = SLIDE_SUFFIXES.union(TIFF_SUFFIXES, IMAGE_SUFFIXES, DICOM_SUFFIXES, UNSUPPORTED)
_EXTENSION = re.compile(
    rf"(?<=[^/])(\.ome)?({'|'.join(map(re.escape, sorted(KNOWN_SUFFIXES)))})\Z", re.IGNORECASE
)
_UNSAFE = re.compile(r'^[.@]|[\x00-\x1f%/\\:*?"<>|]')
_LONGEST_STEM_BYTES = 200


def strip_slide_extension(name: str) -> str:
    """`a.1.svs` gives `a.1` and `b.ome.tiff` gives `b`; `a.1` stays as it is."""
    return _EXTENSION.sub("", name)


def file_stem(identifier: str) -> str:
    """A file name for an id. Different ids get different names, and none starts with . or @."""
    stem = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", identifier)
    if len(os.fsencode(stem)) <= _LONGEST_STEM_BYTES:
        return stem
    digest = hashlib.sha256(os.fsencode(identifier)).hexdigest()[:32]
    return f"{quote(stem, safe='')[:120]}%~{digest}"
