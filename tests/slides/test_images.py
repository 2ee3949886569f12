import io
import zlib

import numpy as np
import pytest
from PIL import Image

from pathembed.errors import SlideError
from pathembed.slides.images import encode_jpeg, load_image
from pathembed.slides.resampling import resize
from tests.slides.common import difference
from tests.support.photos import heic
from tests.support.slides import tissue_texture

PIXELS = tissue_texture(96, 64)


def saved(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_photos_are_turned_upright(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    options = {} if format == "TIFF" else {"quality": 95}
    content = saved(Image.fromarray(np.rot90(PIXELS)), format, exif=exif.tobytes(), **options)
    assert difference(load_image(content), PIXELS) < 6


def test_a_heic_photo_is_turned_upright_and_refused_if_truncated():
    assert difference(load_image(heic("turned")), PIXELS) < 6
    with pytest.raises(SlideError, match="damaged"):
        load_image(heic("turned")[:-500])


@pytest.mark.parametrize(("mode", "format"), [("CMYK", "JPEG"), ("P", "PNG"), ("RGB", "BMP")])
def test_other_colour_modes_become_rgb(mode, format):
    assert difference(load_image(saved(Image.fromarray(PIXELS).convert(mode), format)), PIXELS) < 20


@pytest.mark.parametrize(
    ("dtype", "white"), [(np.uint8, 255), (np.uint16, 65535), (np.uint16, 4095), (np.float32, 1)]
)
def test_grey_of_any_depth_keeps_its_brightness(dtype, white):
    grey = (PIXELS[..., 1] * (white / 255)).astype(dtype)
    loaded = load_image(saved(Image.fromarray(grey), "TIFF"))
    assert loaded.shape == PIXELS.shape and difference(loaded, PIXELS[..., 1:2]) < 1


def test_alpha_is_laid_over_white():
    rgba = np.array([[[0, 0, 0, 0], [100, 0, 200, 128], [1, 2, 3, 255]]], np.uint8)
    loaded = load_image(saved(Image.fromarray(rgba), "PNG"))
    assert loaded.tolist() == [[[255, 255, 255], [177, 127, 227], [1, 2, 3]]]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "BMP"])
@pytest.mark.parametrize("kept", [0, 0.7])
def test_a_truncated_image_is_refused(format, kept):
    content = saved(Image.fromarray(PIXELS), format)
    with pytest.raises(SlideError, match="damaged"):
        load_image(content[: int(len(content) * kept)])


@pytest.mark.parametrize("side", [13_360, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    content = bytearray(saved(Image.new("L", (1, 1)), "PNG"))
    content[16:24] = side.to_bytes(4) * 2
    content[29:33] = zlib.crc32(content[12:29]).to_bytes(4)
    with pytest.raises(SlideError, match="178,000,000 pixels"):
        load_image(bytes(content))


def test_resize_averages_down_and_interpolates_up():
    means = PIXELS.reshape(16, 4, 24, 4, 3).mean(axis=(1, 3))
    assert np.abs(resize(PIXELS, 24, 16) - means).max() <= 0.5
    bilinear = Image.fromarray(PIXELS).resize((224, 224), Image.Resampling.BILINEAR)
    assert difference(resize(PIXELS, 224, 224), np.asarray(bilinear)) < 0.5


def test_jpeg_round_trip():
    assert difference(load_image(encode_jpeg(PIXELS[:, ::-1])), PIXELS[:, ::-1]) < 5
