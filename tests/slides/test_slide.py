import io
from functools import partial

import numpy as np
import pytest
import tifffile
from imagecodecs import jpeg8_encode
from PIL import Image, ImageCms

from pathembed.errors import ScaleError, SlideError
from pathembed.slides.slide import open_slide
from tests.slides.common import corners, difference, openslide_tiles, planned, tiles_of
from tests.support.slide_formats import (
    APERIO,
    overwrite_tag,
    stored_tiles,
    write_dicom,
    write_encoded,
    write_jpeg2000_svs,
    write_ome_tiff,
    write_scn,
    write_tiff,
    write_vms,
)
from tests.support.slides import write_svs


def write_png(path, pixels):
    Image.fromarray(pixels).save(path, compress_level=1)
    return path


def write_planar(path, pixels, **options):
    return write_tiff(path, np.moveaxis(pixels, 2, 0), planarconfig="separate", **options)


def write_sixteen_bits(path, pixels):
    return write_tiff(path, pixels.astype(np.uint16) * 257)


def write_series(path, pixels, **options):
    write_dicom(path, pixels, **options)
    return path


CONTAINERS = {
    "jpeg.svs": (write_svs, "jpeg-tiles", 5),
    "33003.svs": (partial(write_jpeg2000_svs, compression=33003), "openslide", 2),
    "33005.svs": (partial(write_jpeg2000_svs, compression=33005), "openslide", 0),
    "jpeg.tiff": (partial(write_tiff, compression="jpeg", levels=(1, 2, 4)), "jpeg-tiles", 5),
    "jp2.tiff": (partial(write_tiff, compression="jpeg2000"), "tifffile", 0),
    "webp.tiff": (partial(write_tiff, compression="webp"), "tifffile", 0),
    "lzw-strips.tiff": (partial(write_tiff, compression="lzw", tile=None), "tifffile", 0),
    "jpeg-strips.tiff": (partial(write_tiff, compression="jpeg", tile=None), "tifffile", 5),
    "raw.tiff": (partial(write_tiff, tile=None), "tifffile", 0),
    "planar.tiff": (partial(write_planar, compression="zlib"), "tifffile", 0),
    "planar-raw.tiff": (partial(write_planar, tile=None), "tifffile", 0),
    "16-bit.tiff": (write_sixteen_bits, "tifffile", 0),
    "rgb.ome.tiff": (partial(write_ome_tiff, compression="zlib"), "tifffile", 0),
    "jpeg.ome.tiff": (partial(write_ome_tiff, compression="jpeg"), "jpeg-tiles", 5),
    "channels.ome.tiff": (partial(write_ome_tiff, channels_apart=True), "tifffile", 0),
    "hamamatsu.vms": (write_vms, "openslide", 5),
    "dicom": (write_series, "wsidicom", 5),
    "dicom-ybr-full": (partial(write_series, photometric="YBR_FULL"), "wsidicom", 5),
    "plain.png": (write_png, "pillow", 0),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_tiles(tmp_path, scene, name):
    write, reader, loss = CONTAINERS[name]
    path = write(tmp_path / name, scene)
    with open_slide(path, fallback_mpp=0.5) as slide:
        assert (slide.reader, slide.width_px, slide.height_px) == (reader, 1200, 960)
        assert slide.mpp_in_file == (None if reader == "pillow" else pytest.approx(0.5))
    plan = planned(path, slide_mpp=0.5)
    assert corners(plan) == corners(planned(write_tiff(tmp_path / "reference.tiff", scene)))
    truth = np.stack([scene[y : y + 224, x : x + 224] for x, y in plan.coords])
    tiles = tiles_of(path, plan, fallback_mpp=0.5)
    assert difference(tiles, truth) <= loss
    if name.endswith(".svs"):
        assert np.array_equal(tiles, openslide_tiles(path, plan))


@pytest.mark.parametrize("claimed", [None, 352.8, 0.005, 0])
def test_a_missing_or_absurd_scale_is_refused_until_one_is_given(tmp_path, scene, claimed):
    path = write_svs(tmp_path / "a.svs", scene, claimed)
    with pytest.raises(ScaleError, match=r"`slide_mpp`.*`mpp` column"):
        open_slide(path)
    with open_slide(path, fallback_mpp=0.3) as slide:
        assert (slide.mpp, slide.mpp_in_file) == (0.3, None)


@pytest.mark.parametrize("dots_per_inch", [(72, 72), (300, 300), (600, 600), (50_800, 25_400)])
def test_printing_resolutions_and_oblong_pixels_are_not_believed(tmp_path, scene, dots_per_inch):
    path = write_tiff(tmp_path / "a.tiff", scene, resolution=dots_per_inch, resolutionunit="INCH")
    with pytest.raises(ScaleError, match="not believable"):
        open_slide(path)


def test_an_override_beats_the_file_and_a_fallback_does_not(full_slide):
    with open_slide(full_slide, mpp=0.25, fallback_mpp=1) as slide:
        assert (slide.mpp, slide.mpp_in_file) == (0.25, 0.5)
    with open_slide(full_slide, fallback_mpp=1) as slide:
        assert slide.mpp == 0.5
    with pytest.raises(ScaleError, match="outside"):
        open_slide(full_slide, mpp=float("nan"))


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}], ids=["fast", "openslide"])
@pytest.mark.parametrize("note", [b"|User = J\xf6rg", b"|Title = \x81\x8d", "|é".encode()])
def test_scale_is_read_past_any_byte_in_the_description(tmp_path, scene, note, options):
    with open_slide(write_svs(tmp_path / "a.svs", scene, 0.2527, note=note, **options)) as slide:
        assert slide.mpp == 0.2527


@pytest.mark.parametrize("description", [APERIO.format(0.5), "generic"])
def test_missing_stored_tiles_are_background(tmp_path, scene, description):
    tiles = [jpeg8_encode(tile, subsampling="420") for tile in stored_tiles(scene, 240)]
    segments = [b"" if index % 5 >= 3 else tile for index, tile in enumerate(tiles)]
    options = {"compression": "jpeg", "photometric": "ycbcr"}
    path = write_encoded(tmp_path / "a.tiff", segments, scene.shape, 240, description, **options)
    with open_slide(path, mpp=0.5) as slide:
        assert (slide.read_region(720, 0, 480, 960, 48, 96) == 255).all()
    assert set(planned(path, slide_mpp=0.5).coords[:, 0]) <= {0, 224, 448, 672}


def test_transparent_pixels_are_background(tmp_path, scene):
    rgba = np.dstack([scene, np.full(scene.shape[:2], 255, np.uint8)])
    rgba[:, 672:] = 0
    for alpha in ("unassalpha", "assocalpha"):
        path = write_tiff(tmp_path / f"{alpha}.tiff", rgba, extrasamples=[alpha])
        assert set(planned(path).coords[:, 0]) == {0, 224, 448}


def test_unscanned_glass_is_background(tmp_path, scene):
    path = write_scn(tmp_path / "a.scn", scene, (2240, 1120))
    with open_slide(path) as slide:
        assert slide.origin_px == (2240, 1120)
        assert (slide.read_region(0, 0, 500, 500, 50, 50) == 255).all()
    plain = planned(write_tiff(tmp_path / "a.tiff", scene))
    assert {(x + 2240, y + 1120) for x, y in corners(plain)} == corners(planned(path))


@pytest.mark.parametrize("compression", ["jpeg", "zlib"])
def test_a_colour_profile_is_applied_only_on_request(tmp_path, scene, compression):
    srgb = ImageCms.createProfile("sRGB")
    swapped = ImageCms.ImageCmsProfile(srgb).tobytes()
    swapped = swapped.replace(b"rXYZ", b"####").replace(b"bXYZ", b"rXYZ").replace(b"####", b"bXYZ")
    path = write_svs(tmp_path / "a.svs", scene, compression=compression, iccprofile=swapped)
    plan = planned(path)[8:10]
    raw = tiles_of(path, plan)
    assert np.array_equal(raw, openslide_tiles(path, plan))
    expected = ImageCms.profileToProfile(Image.fromarray(raw[0]), io.BytesIO(swapped), srgb)
    assert np.array_equal(tiles_of(path, plan, icc=True)[0], np.asarray(expected))
    assert difference(raw[0], np.asarray(expected)) > 5


@pytest.mark.parametrize("name", ["jpeg.svs", "33005.svs", "jp2.tiff", "rgb.ome.tiff"])
@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.9])
def test_a_truncated_or_empty_file_is_refused(tmp_path, scene, name, kept):
    path = CONTAINERS[name][0](tmp_path / name, scene[:500, :500])
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(SlideError, match=r"is (empty|damaged)"):
        tiles_of(path, planned(path, min_tissue=0))


@pytest.mark.parametrize("compression", ["jpeg", "zlib"])
@pytest.mark.parametrize("start", [0, 3000])
def test_one_corrupt_tile_fails_the_slide(tmp_path, scene, compression, start):
    path = write_svs(tmp_path / "a.svs", scene, compression=compression)
    with tifffile.TiffFile(path) as tiff:
        offset, length = tiff.pages.first.dataoffsets[7], tiff.pages.first.databytecounts[7]
    with path.open("r+b") as file:
        file.seek(offset + start)
        file.write(np.random.default_rng(0).bytes(length - start))
    plan = planned(path)
    with pytest.raises(SlideError, match=r"a\.svs is damaged"):
        tiles_of(path, plan)


def test_a_label_is_never_taken_for_a_level(tmp_path, scene):
    path = write_svs(tmp_path / "a.svs", scene, levels=(1,))
    label = {"description": "Aperio Image Library\nlabel 300x240", "metadata": None}
    black = np.zeros((240, 300, 3), np.uint8)
    tifffile.imwrite(path, black, append=True, tile=(240, 240), compression="jpeg", **label)
    with open_slide(path) as slide:
        assert slide.read_region(0, 0, 1200, 960, 300, 240).mean() > 100


def test_files_that_are_no_colour_slides_are_named(tmp_path, scene):
    grey = write_tiff(tmp_path / "grey.tiff", scene[..., 0], photometric="minisblack")
    (tmp_path / "a.vsi").write_bytes(b"II*\0")
    (tmp_path / "text.svs").write_text("hello")
    for path, cause in [
        (grey, "not a brightfield"),
        (tmp_path / "a.vsi", "Olympus VSI"),
        (tmp_path / "text.svs", "damaged"),
        (tmp_path / "gone.svs", "No such file"),
    ]:
        with pytest.raises(SlideError, match=cause):
            open_slide(path)


def test_size_limits(tmp_path):
    wide = np.zeros((1, 2_000_001, 3), np.uint8)
    with pytest.raises(SlideError, match="limit is 2,000,000"):
        open_slide(write_tiff(tmp_path / "wide.tiff", wide, tile=None))
    path = write_tiff(tmp_path / "one-strip.tiff", wide[:, :16], tile=None, compression="zlib")
    for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
        overwrite_tag(path, tag, 30_000)
    with pytest.raises(SlideError, match="Save it as a tiled TIFF"):
        open_slide(path)
