"""Decoding the stored tiles or strips of one TIFF level."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from imagecodecs import jpeg2k_decode
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffPage

from pathembed.errors import SlideError
from pathembed.slides.colour import holds_ycbcr, over_white, ycbcr_to_rgb
from pathembed.slides.failures import IMAGE_PIXELS, not_colour_error
from pathembed.slides.geometry import Box
from pathembed.slides.readers.base import BACKGROUND, segments_under
from pathembed.slides.readers.jpeg import (
    ADOBE,
    JFIF,
    decode_tile,
    is_subsampled_jpeg2000,
    without_colour_markers,
)
from pathembed.support.arrays import Integers, Pixels

_JPEG_2000 = (
    COMPRESSION.JPEG2000,
    COMPRESSION.JPEG_2000_LOSSY,
    COMPRESSION.APERIO_JP2000_RGB,
    COMPRESSION.APERIO_JP2000_YCBC,
)
JPEG_KINDS = frozenset({COMPRESSION.JPEG, *_JPEG_2000})
_SAMPLED_SEGMENTS = 7
_SAMPLED_PIXELS = 1 << 21
_SAMPLED_SIDE_PX = 256


def is_jpeg_tiled(page: TiffPage) -> bool:
    """Whether the page has the layout that the fast decoder reads."""
    return (
        page.is_tiled
        and page.compression == COMPRESSION.JPEG
        and page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        and page.planarconfig == PLANARCONFIG.CONTIG
        and (page.samplesperpixel, page.bitspersample) == (3, 8)
    )


def is_raw(pages: Sequence[TiffPage]) -> bool:
    """Whether a level is one run of uncompressed samples."""
    return len(pages) == 1 and pages[0].is_final and not pages[0].is_tiled


class TiffLevel:
    """A grid of segments: tiles, or strips as wide as the image.

    `bits` is the depth of its samples, which may be less than their type holds.
    """

    def __init__(self, path: Path, pages: Sequence[TiffPage]) -> None:
        self._path, self._pages = path, pages
        self._files = [page.parent.filehandle for page in pages]
        page = pages[0]
        self.width, self.height = page.imagewidth, page.imagelength
        self.segment_width = page.tilewidth or self.width
        self.segment_height = page.tilelength or min(page.rowsperstrip, self.height)
        self._columns = -(-self.width // self.segment_width)
        self._count = self._columns * -(-self.height // self.segment_height)
        self._spans = [np.array([p.dataoffsets, p.databytecounts], np.int64) for p in pages]
        self.is_jpeg = is_jpeg_tiled(page)
        self.is_raw = is_raw(pages)
        self.bits = page.bitspersample
        self._tables, _ = without_colour_markers(page.jpegtables or b"")
        self._check()

    @property
    def reductions(self) -> list[int]:
        """The factors by which a segment can shrink while it is decoded."""
        factors = (1, 2, 4, 8) if self.is_jpeg else (1,)
        return [f for f in factors if self.segment_width % f == self.segment_height % f == 0]

    def segment(self, column: int, row: int, reduction: int) -> Pixels:
        """One decoded segment. A segment that was never stored is background."""
        width, height = self.segment_width // reduction, self.segment_height // reduction
        index = row * self._columns + column
        if not self._spans[0][1, index]:
            return np.full((height, width, 3), BACKGROUND, np.uint8)
        if self.is_jpeg:
            return self._decode_jpeg(index, reduction, ycbcr=self.is_ycbcr)
        pixels = self._to_rgb(self._samples(index))
        return ycbcr_to_rgb(pixels) if self.is_ycbcr else pixels

    def spans_under(self, boxes: Sequence[Box], reduction: int = 1) -> Integers:
        """Where the bytes that these boxes are decoded from start and stop, as two rows."""
        size = self.segment_width // reduction, self.segment_height // reduction
        columns, rows = segments_under(boxes, *size).T
        indices = (rows * self._columns + columns).clip(0, self._count - 1)
        planes = [spans.reshape(2, -1, self._count)[..., indices] for spans in self._spans]
        return np.concatenate(planes, axis=1).reshape(2, -1).cumsum(axis=0)

    def read_raw(self, box: Box) -> Pixels:
        """Part of an uncompressed image, whose one strip may be gigabytes long."""
        return self._to_rgb(self._raw_samples(box))

    @cached_property
    def is_ycbcr(self) -> bool:
        """Judged from the samples, because converters often tag JPEG and JPEG 2000 wrongly."""
        if self._pages[0].compression not in JPEG_KINDS:
            return False
        found = holds_ycbcr([self._to_rgb(piece) for piece in self._sampled()])
        return self._claims_ycbcr() if found is None else found

    def is_mislabelled(self) -> bool:
        """Whether a reader that believes Aperio's tags would get false colours, or none."""
        compression = self._pages[0].compression
        if compression not in _JPEG_2000:
            return self.is_ycbcr != self._claims_ycbcr()
        ycbcr = is_subsampled_jpeg2000(self._largest_segment()) or self.is_ycbcr
        return compression != (
            COMPRESSION.APERIO_JP2000_YCBC if ycbcr else COMPRESSION.APERIO_JP2000_RGB
        )

    def _largest_segment(self) -> bytes:
        return self._stored(0, int(self._spans[0][1].argmax()))

    def _claims_ycbcr(self) -> bool:
        page = self._pages[0]
        if not self.is_jpeg:
            claimed = page.compression == COMPRESSION.APERIO_JP2000_YCBC
            return claimed and not is_subsampled_jpeg2000(self._largest_segment())
        _, markers = without_colour_markers(self._largest_segment())
        # A JFIF marker means YCbCr. OpenSlide believes the tag even then; OME's readers do not.
        if JFIF in markers and page.parent.is_ome:
            return True
        return bool(
            markers[ADOBE][-1] if ADOBE in markers else page.photometric == PHOTOMETRIC.YCBCR
        )

    def peak(self) -> int:
        """The highest colour value in the sampled segments."""
        return max((int(piece[..., :3].max()) for piece in self._sampled()), default=0)

    def _extra_channels_are_blank(self) -> bool:
        """Whether channels after the third are constant, as an undeclared alpha plane is."""
        return all(np.ptp(piece[..., 3:], axis=(0, 1)).max() == 0 for piece in self._sampled())

    def _sampled(self) -> list[NDArray[Any]]:
        """The stored samples of a few segments. Every process picks the same ones."""
        if self.is_raw:
            spots = [np.linspace(0, side - 1, 5, dtype=int) for side in (self.width, self.height)]
            boxes = (Box(x, y, _SAMPLED_SIDE_PX, _SAMPLED_SIDE_PX) for x, y in product(*spots))
            return list(map(self._raw_samples, boxes))
        stored = np.flatnonzero(self._spans[0][1, : self._count])
        size = self.segment_width, self.segment_height
        count = min(len(stored), _SAMPLED_SEGMENTS, max(1, _SAMPLED_PIXELS // math.prod(size)))
        # From the smallest to the largest, which is from glass to the densest tissue.
        by_bytes = stored[np.argsort(self._spans[0][1, stored], kind="stable")]
        pieces = []
        for index in by_bytes[np.linspace(len(stored) - 1, 0, count, dtype=int)].tolist():
            row, column = divmod(index, self._columns)
            with suppress(ValueError, RuntimeError):  # A damaged one fails when it is read.
                piece = self._decode_jpeg(index) if self.is_jpeg else self._samples(index)
                pieces.append(piece[: self.height - row * size[1], : self.width - column * size[0]])
        return pieces

    def _samples(self, index: int) -> NDArray[Any]:
        planes = [
            _decoded(page, self._stored(number, at), at)
            for number, page in enumerate(self._pages)
            for at in range(index, self._spans[number].shape[1], self._count)
        ]
        return np.concatenate(planes, axis=-1)

    def _raw_samples(self, box: Box) -> NDArray[Any]:
        page = self._pages[0]
        planes, _, *shape = page.shaped
        dtype = np.dtype(page.dtype).newbyteorder(page.parent.byteorder)
        # Mapped anew for each read, so that pages already read leave the process's memory.
        whole = np.memmap(self._path, dtype, "r", page.dataoffsets[0], (planes, *shape))
        return np.concatenate(list(whole[:, box.y : box.bottom, box.x : box.right]), axis=-1)

    def _stored(self, page_number: int, index: int) -> bytes:
        offset, length = self._spans[page_number][:, index].tolist()
        self._files[page_number].seek(offset)
        return self._files[page_number].read(length)

    def _decode_jpeg(self, index: int, reduction: int = 1, *, ycbcr: bool = False) -> Pixels:
        stored, size = self._stored(0, index), (self.segment_width, self.segment_height)
        return decode_tile(stored, size, ycbcr=ycbcr, tables=self._tables, reduction=reduction)

    def _to_rgb(self, samples: NDArray[Any]) -> Pixels:
        page = self._pages[0]
        if samples.dtype != np.uint8:
            samples = np.minimum(samples.astype(np.uint16) >> (self.bits - 8), 255)
        pixels = samples.astype(np.uint8, copy=False)
        if page.extrasamples[:1] == (EXTRASAMPLE.ASSOCALPHA,):
            return np.minimum(pixels[..., :3], pixels[..., 3:4]) + ~pixels[..., 3:4]
        if page.extrasamples[:1] == (EXTRASAMPLE.UNASSALPHA,):
            return over_white(np.ascontiguousarray(pixels[..., :4]))
        return pixels[..., :3]

    def _check(self) -> None:
        page = self._pages[0]
        if page.imagedepth > 1:
            raise SlideError(f"{self._path} is stored as a volume. Export one focal plane.")
        for spans, file in zip(self._spans, self._files, strict=True):
            if spans.shape[1] != self._count * page.shaped[0]:
                raise ValueError("its table of tiles does not match its size")
            if spans.sum(axis=0).max() > file.size:
                raise ValueError("the file is truncated")
        if not self.is_raw and self.segment_width * self.segment_height > IMAGE_PIXELS:
            raise SlideError(
                f"{self._path} is stored in pieces of more than {IMAGE_PIXELS:,} pixels, "
                "the limit. Save it as a tiled TIFF."
            )
        channels = page.samplesperpixel * len(self._pages)
        coloured = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        if channels < 3 or (channels > 3 and not coloured and not self._extra_channels_are_blank()):
            raise not_colour_error(self._path, channels)
        converted = page.compression in JPEG_KINDS
        if (
            page.sampleformat != 1
            or not 8 <= page.bitspersample <= 16
            or page.photometric == PHOTOMETRIC.SEPARATED
            or not (converted or page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK))
        ):
            raise SlideError(
                f"{self._path} stores its pixels as neither 8-bit nor 16-bit RGB. Export it as RGB."
            )


def _decoded(page: TiffPage, stored: bytes, index: int) -> NDArray[Any]:
    if page.compression in _JPEG_2000 and page.photometric == PHOTOMETRIC.YCBCR:
        return np.atleast_3d(jpeg2k_decode(stored))  # tifffile takes YCbCr in JPEG only.
    return np.asarray(np.asarray(page.decode(stored, index, jpegtables=page.jpegtables)[0])[0])
