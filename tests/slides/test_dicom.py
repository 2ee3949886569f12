"""The ways in which DICOM stores frames, against OpenSlide where it reads them."""

import shutil
from functools import partial

import imagecodecs
import numpy as np
import openslide
import pytest
from PIL import Image
from pydicom import Dataset, dcmread
from pydicom.encaps import encapsulate, generate_frames
from pydicom.uid import ExplicitVRLittleEndian, JPEG2000Lossless, JPEGBaseline8Bit

from pathembed.errors import SlideError
from pathembed.slides.slide import open_slide
from tests.support.slide_formats import concatenate, encapsulate_again, make_sparse, write_dicom
from tests.support.slides import reduced, tissue_image

PIXELS = tissue_image(1200, 900)
jpeg2000 = partial(imagecodecs.jpeg2k_encode, codecformat="j2k", reversible=True)


def whole(path):
    with open_slide(path) as slide:
        return slide.read_region(0, 0, *[slide.width_px, slide.height_px] * 2)


def by_openslide(path):
    with openslide.OpenSlide(path) as slide:
        region = slide.read_region((0, 0), 0, slide.dimensions)
    return np.asarray(Image.alpha_composite(Image.new("RGBA", region.size, "white"), region))[
        ..., :3
    ]


def pad_frames(path):
    data = dcmread(path)
    bodies = [frame.rstrip(b"\0")[:-2] for frame in generate_frames(data.PixelData)]
    data.PixelData = encapsulate([body + bytes(20) + b"\xff\xd9" for body in bodies])
    data.save_as(path)


def unmarked_rgb(tile):
    """As Aperio's tiles are, once they are copied into DICOM."""
    stream = bytearray(imagecodecs.jpeg8_encode(tile, 95, outcolorspace="RGB", subsampling="444"))
    frame, scan, adobe = (stream.index(bytes([0xFF, marker])) for marker in (0xC0, 0xDA, 0xEE))
    stream[frame + 10 : frame + 17 : 3] = stream[scan + 5 : scan + 10 : 2] = b"\x01\x02\x03"
    del stream[adobe : adobe + 16]
    return bytes(stream)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"photometric": "RGB", "encoding": (JPEGBaseline8Bit, unmarked_rgb)},
        {"photometric": "RGB", "encoding": (ExplicitVRLittleEndian, np.ndarray.tobytes)},
        {"photometric": "RGB", "encoding": (JPEG2000Lossless, partial(jpeg2000, mct=False))},
    ],
)
def test_the_pixels_are_openslides(tmp_path, options):
    base, _ = write_dicom(tmp_path, PIXELS, **options)
    assert np.array_equal(whole(tmp_path), by_openslide(base))
    assert np.abs(whole(tmp_path) - PIXELS.astype(int)).mean() < 3


@pytest.mark.parametrize(
    ("photometric", "encode"),
    [
        ("YBR_RCT", partial(jpeg2000, mct=True)),
        ("YBR_ICT", partial(jpeg2000, mct=False)),
        (
            "YBR_ICT",
            lambda it: jpeg2000(np.asarray(Image.fromarray(it).convert("YCbCr")), mct=False),
        ),
    ],
)
def test_jpeg_2000_is_converted_from_ycbcr_exactly_once(tmp_path, photometric, encode):
    write_dicom(tmp_path, PIXELS, photometric=photometric, encoding=(JPEG2000Lossless, encode))
    assert np.abs(whole(tmp_path) - PIXELS.astype(int)).max() <= 3


@pytest.mark.parametrize(
    "rewrite",
    [
        make_sparse,
        partial(make_sparse, height_of=lambda frame: frame % 3 / 10),
        concatenate,
        lambda path: shutil.copy(path, path.with_name("copy.dcm")),
        pad_frames,
        partial(encapsulate_again, has_bot=False),
        partial(encapsulate_again, fragments_per_frame=2),
    ],
)
def test_the_order_and_the_table_of_frames_change_nothing(tmp_path, rewrite):
    base, _ = write_dicom(tmp_path, PIXELS)
    expected = by_openslide(base)
    rewrite(base)
    assert np.array_equal(whole(tmp_path), expected)


def test_fragments_in_only_a_lower_level(tmp_path):
    _, lower = write_dicom(tmp_path, PIXELS)
    encapsulate_again(lower, fragments_per_frame=2)
    with open_slide(tmp_path) as slide:
        small = slide.read_region(0, 0, 1200, 900, 300, 225)
    assert np.abs(small - reduced(PIXELS, 4).astype(int)).mean() < 4


def test_regions_of_one_series_lie_side_by_side(tmp_path):
    series = {"SeriesInstanceUID": "1.2.3", "ImageOrientationSlide": [0, -1, 0, -1, 0, 0]}
    for x_mm, pixels in ((10, PIXELS), (20, PIXELS[::-1, :800])):
        origin = Dataset()
        origin.XOffsetInSlideCoordinateSystem, origin.YOffsetInSlideCoordinateSystem = x_mm, 40
        write_dicom(tmp_path, pixels, TotalPixelMatrixOriginSequence=[origin], **series)
    tissue = [(pixels.min(axis=2) < 200).sum() for pixels in (PIXELS, PIXELS[:, :800])]
    assert (whole(tmp_path).min(axis=2) < 200).sum() == pytest.approx(sum(tissue), rel=0.03)


def test_a_frame_that_was_not_scanned_is_white(tmp_path):
    base, _ = write_dicom(tmp_path, PIXELS)
    expected = by_openslide(base).copy()
    expected[256:512, 512:768] = 255
    make_sparse(base, left_out=[7])
    assert np.array_equal(whole(tmp_path), expected)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_missing_part_of_a_level_is_named(tmp_path, lost):
    base, _ = write_dicom(tmp_path, PIXELS)
    [base, concatenate(base)][lost].unlink()
    with pytest.raises(SlideError, match="one of its files is missing"):
        whole(tmp_path)


def test_a_frame_that_is_cut_short_is_not_filled_in(tmp_path):
    base, _ = write_dicom(tmp_path, PIXELS)
    data = dcmread(base)
    frames = list(generate_frames(data.PixelData))
    frames[7] = frames[7][: len(frames[7]) // 2]
    data.PixelData = encapsulate(frames)
    data.save_as(base)
    with pytest.raises(SlideError, match="damaged"):
        whole(tmp_path)
