"""Choosing a file's reader, and for a remote slide, whether it can be fetched in parts."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import openslide

from pathembed.errors import SlideError
from pathembed.remote.staging import Staged, StagedFiles, StagedSeries
from pathembed.slides.formats import is_dicom, is_tiff, is_zarr, refuse_unsupported, series_at
from pathembed.slides.geometry import Box
from pathembed.slides.images import ImageReader
from pathembed.slides.readers.base import Reader
from pathembed.slides.readers.libraries import ISyntaxReader, OpenSlideInParts, OpenSlideReader
from pathembed.support.file_names import CZI, ISYNTAX, MOSAIC_SUFFIXES, SLIDE_SUFFIXES

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

_OWN_TIFFS = (None, "generic-tiff", "aperio")


def open_reader(path: Path) -> Reader:
    """The fastest reader that gives this file's true pixels. Slow imports wait until needed."""
    refuse_unsupported(path)
    if is_zarr(path):
        from pathembed.slides.readers.ome_zarr import open_zarr

        return open_zarr(path)
    if not path.is_dir() and not path.stat().st_size:
        raise SlideError(f"{path} is empty (0 bytes). Copy it again from its source.")
    if path.suffix.lower() == ISYNTAX:
        return ISyntaxReader(path)
    if path.is_dir() or is_dicom(path):
        return _open_dicom([file for file in series_at(path).files if isinstance(file, Path)])
    if path.suffix.lower() == CZI:
        from pathembed.slides.readers.czi import open_czi

        return open_czi(path)
    vendor = openslide.OpenSlide.detect_format(path)
    if vendor == "leica":
        from pathembed.slides.readers.leica import open_leica

        return open_leica(path)
    if vendor in _OWN_TIFFS and is_tiff(path):
        from tifffile import TiffFile

        return _open_tiff(path, TiffFile(path), vendor)
    if vendor is None and path.suffix.lower() not in SLIDE_SUFFIXES:
        return ImageReader(path)
    return OpenSlideReader(path)


def open_staged(staged: Staged) -> Reader:
    """The reader that the slide would have on a disk, and so the same pixels."""
    if isinstance(staged, StagedSeries):
        from pathembed.slides.readers.dicom import open_series

        return open_series(staged)
    assert isinstance(staged, StagedFiles)
    if not staged.is_complete and (reader := _open_in_parts(staged)):
        return reader
    staged.complete()
    return open_reader(staged.local_path)


def _open_in_parts(staged: StagedFiles) -> Reader | None:
    path, local = staged.path, staged.local_path
    if is_dicom(path):
        from pathembed.slides.readers.dicom import open_files

        with suppress(NotImplementedError):
            return open_files(staged)
    if len(staged.parts) != 1 or path.suffix.lower() in MOSAIC_SUFFIXES:
        return None
    if not is_tiff((file := staged.open()).read(4)):
        return None
    from tifffile import TiffFile

    file.seek(0)
    tiff = TiffFile(file, name=local.name)
    # OpenSlide tells vendors apart by tags, of which tifffile has read only some.
    tags = [tag for page in tiff.pages for tag in page.aspage().tags]
    spans = [(tag.valueoffset, tag.valueoffset + tag.valuebytecount) for tag in tags]
    staged.fetch({0: np.array(spans, np.int64).T})
    vendor = openslide.OpenSlide.detect_format(local)
    if vendor in _OWN_TIFFS:
        return _open_tiff(local, tiff, vendor, staged)
    return _openslide_in_parts(staged, tiff) if vendor == "philips" else None


def _open_dicom(files: Sequence[Path]) -> Reader:
    from pathembed.slides.readers.dicom import open_files

    try:
        return open_files(files)
    except NotImplementedError:
        with suppress(openslide.OpenSlideError):
            return OpenSlideReader(files[0], may_be_padded=True)
        raise


def _open_tiff(
    path: Path, tiff: "TiffFile", vendor: str | None, staged: StagedFiles | None = None
) -> Reader:
    from pathembed.slides.readers.tiff import open_tiff
    from pathembed.slides.readers.tiff_level import is_jpeg_tiled

    with ExitStack() as stack:
        stack.enter_context(tiff)
        if not tiff.pages:
            raise ValueError("the file is truncated")
        if vendor is None and path.suffix.lower() in MOSAIC_SUFFIXES:
            raise NotImplementedError("OpenSlide does not recognise its vendor's layout")
        lacks_tiles = vendor and any(0 in page.databytecounts for page in tiff.pages)
        if staged and lacks_tiles and vendor == "aperio":
            staged.complete()
        if vendor == "aperio":
            # OpenSlide redraws the levels above a missing Aperio tile, which hold garbage.
            needs_openslide = lacks_tiles or not is_jpeg_tiled(tiff.pages.first)
            if needs_openslide and not _is_mislabelled(path, tiff.pages.first):
                return _openslide_in_parts(staged, tiff) if staged else OpenSlideReader(path)
        reader = open_tiff(path, tiff, _stored_bounds(path) if lacks_tiles else None, staged)
        stack.pop_all()
        return reader


def _openslide_in_parts(staged: StagedFiles, tiff: "TiffFile") -> Reader:
    """For Aperio and Philips. If the tiled pages are not OpenSlide's levels, all is fetched."""
    from pathembed.slides.readers.tiff_level import JPEG_KINDS, TiffLevel

    pages = [page for page in (each.aspage() for each in tiff.pages) if page.is_tiled]
    widths = [page.imagewidth for page in pages]
    if pages and widths == sorted(widths)[::-1] and {p.compression for p in pages} <= JPEG_KINDS:
        reader = OpenSlideInParts(staged, [TiffLevel(staged.local_path, [page]) for page in pages])
        if reader.has_these_levels:
            return reader
        reader.close()
    staged.complete()
    return OpenSlideReader(staged.local_path)


def _is_mislabelled(path: Path, page: "TiffPage") -> bool:
    """Whether the colour tags are wrong. OpenSlide would believe them."""
    from pathembed.slides.readers.tiff_level import TiffLevel

    with suppress(SlideError, ValueError, IndexError):
        return TiffLevel(path, [page]).is_mislabelled()
    return False


def _stored_bounds(path: Path) -> Box | None:
    """The stored area of a sparse file, as OpenSlide finds it. QuPath counts from its corner."""
    with suppress(openslide.OpenSlideError), closing(OpenSlideReader(path)) as reader:
        return reader.header.bounds
    return None
