import subprocess
import sys

import cv2
import numpy as np
import openslide
import pytest
import simplejpeg
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from pathembed.errors import UsageError
from pathembed.slides.reading import split_blocks
from pathembed.slides.slide import open_slide
from pathembed.slides.tiling import TilePlan
from tests.slides.common import difference, openslide_tiles, planned, tiles_of
from tests.support.slide_formats import (
    APERIO,
    write_encoded,
    write_svs_with_tables,
    write_tiff,
)
from tests.support.slides import glass_image, reduced, tissue_image, tissue_texture, write_svs


@pytest.fixture(scope="module")
def jpeg_slides(tmp_path_factory):
    folder, pixels = tmp_path_factory.mktemp("jpeg"), tissue_texture(1003, 907)
    kinds = (("rgb", 240), ("444", 256), ("422", 512), ("420", 240), ("420", 16))
    return [write_svs_with_tables(folder / f"{c}-{px}.svs", pixels, c, px) for c, px in kinds]


@settings(derandomize=True, deadline=None, max_examples=120)
@given(
    kind=st.integers(0, 4),
    x=st.integers(0, 500),
    y=st.integers(0, 400),
    size=st.sampled_from([224, 448, 443, 491]) | st.integers(224, 500),
)
def test_fast_decoder_agrees_with_openslide(jpeg_slides, kind, x, y, size):
    plan = TilePlan(np.array([[x, y]]), np.array([size]))
    error = difference(tiles_of(jpeg_slides[kind], plan), openslide_tiles(jpeg_slides[kind], plan))
    assert error == 0 if size == 224 else error < 1.5


def test_shared_tables_give_the_true_colours(jpeg_slides):
    for path in jpeg_slides:
        with open_slide(path) as slide:
            assert slide.reader == "jpeg-tiles"
            pixels = slide.read_region(0, 0, 1003, 907, 1003, 907)
        assert difference(pixels, tissue_texture(1003, 907)) < 5


def test_each_stored_tile_is_decoded_once_at_half_scale(tmp_path, monkeypatch):
    path = write_svs(tmp_path / "a.svs", tissue_texture(1920, 1920), 0.25)
    plan, decoded, decode = planned(path), [], simplejpeg.decode_jpeg

    def counting(*arguments, **options):
        decoded.append(decode(*arguments, **options))
        return decoded[-1]

    monkeypatch.setattr(simplejpeg, "decode_jpeg", counting)
    tiles = tiles_of(path, plan)
    # Seven are decoded first, to learn their colour space.
    assert [it.shape for it in decoded] == [(240, 240, 3)] * 7 + [(120, 120, 3)] * 64
    assert difference(tiles, openslide_tiles(path, plan)) < 1.5


@pytest.mark.parametrize("mpp", [0.2527, 0.2277, 0.2456, 0.17, 0.46, 0.5026])
def test_real_scanners_scales_are_true_to_the_recorded_geometry(tmp_path, scene, mpp):
    path = write_svs(tmp_path / "a.svs", scene, mpp, levels=(1, 2, 4))
    plan = planned(path)
    assert set(plan.size_px) == {round(112 / mpp)}
    assert difference(tiles_of(path, plan), openslide_tiles(path, plan)) < 0.6


def test_one_scene_at_two_scales_gives_the_same_fields(tmp_path):
    pixels = tissue_image(2400, 1920)
    fine = write_svs(tmp_path / "fine.svs", pixels, 0.25, levels=(1, 4, 16))
    coarse = write_svs(tmp_path / "coarse.svs", reduced(pixels, 2), 0.5, levels=(1, 2, 4))
    fine_plan, coarse_plan = planned(fine), planned(coarse)
    assert np.array_equal(fine_plan.coords, coarse_plan.coords * 2)
    assert difference(tiles_of(fine, fine_plan), tiles_of(coarse, coarse_plan)) < 5


@pytest.mark.parametrize("compression", ["zlib", "jpeg"])
@pytest.mark.parametrize("level_width", [3000, 3001])
def test_a_level_of_nearly_four_serves_four_without_drift(tmp_path, compression, level_width):
    # Level 0 is blank here, so the texture can only have come from the level above.
    level = tissue_texture(level_width, 224)
    path = tmp_path / "a.svs"
    with tifffile.TiffWriter(path) as tiff:
        for pixels in (glass_image(12_003, 896), level):
            options = {"description": APERIO.format(0.25), "metadata": None}
            tiff.write(pixels, tile=(256, 256), compression=compression, **options)
    with openslide.OpenSlide(path) as reference:
        assert reference.level_downsamples[1] != 4
    stored = tifffile.imread(path, key=1)
    plan = TilePlan(np.array([[0, 0], [10_752, 0]]), np.array([896, 896]))
    first, last = tiles_of(path, plan)
    assert difference(first, stored[:, :224]) == 0
    assert difference(last, stored[:, 2688:2912]) < 1
    assert difference(last, stored[:, 2687:2911]) > 2.5


@pytest.mark.parametrize("size", [400, 426, 448, 487])
def test_a_40x_tile_for_the_default_encoder_is_an_area_average(tmp_path, size):
    pixels = tissue_texture(600, 600)
    with open_slide(write_tiff(tmp_path / "a.tiff", pixels)) as slide:
        whole = slide.read_region(0, 0, size, size, size, size)
        ours = slide.read_region(0, 0, size, size, 168, 168)
    assert difference(ours, cv2.resize(whole, (168, 168), interpolation=cv2.INTER_AREA)) < 1.5


@pytest.mark.parametrize("size", [443, 450, 701, 1001])
def test_pyramid_reads_have_no_sub_pixel_shift(tmp_path, size):
    pixels = cv2.GaussianBlur(tissue_texture(1200, 1200), (0, 0), 5)
    path = write_tiff(tmp_path / "a.tiff", pixels, levels=(1, 4))
    with open_slide(path) as slide:
        ours = slide.read_region(37, 51, size, size, 112, 112)
    errors = {
        (dx, dy): difference(
            ours,
            cv2.resize(
                pixels[51 + dy :, 37 + dx :][:size, :size], (112, 112), interpolation=cv2.INTER_AREA
            ),
        )
        for dx in (-1, 0, 1)
        for dy in (-1, 0, 1)
    }
    assert min(errors, key=errors.get) == (0, 0)


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}], ids=["fast", "openslide"])
def test_scattered_tiles_of_mixed_sizes_come_back_in_order(tmp_path, scene, options):
    path = write_svs(tmp_path / "a.svs", scene, **options)
    random = np.random.default_rng(0)
    plan = TilePlan(random.integers(0, 600, (30, 2)), random.choice([224, 300], 30))
    assert np.array_equal(tiles_of(path, plan), openslide_tiles(path, plan))


def test_outside_the_slide_is_white(full_slide):
    with open_slide(full_slide) as slide:
        straddling = slide.read_region(-100, -100, 200, 200, 200, 200)
        assert (straddling[:100] == 255).all() and (straddling[:, :100] == 255).all()
        assert np.array_equal(straddling[100:, 100:], slide.read_region(0, 0, 100, 100, 100, 100))
        assert (slide.read_region(9000, 0, 500, 500, 50, 50) == 255).all()
        assert (slide.read_region(-(10**9), -(10**9), 2 * 10**9, 2 * 10**9, 3, 3) == 255).all()
        with pytest.raises(UsageError, match="at least 1 px"):
            slide.read_region(0, 0, 0, 10, 10, 10)


@pytest.mark.parametrize("max_tiles", [1, 7, 20, 64, 500])
def test_blocks_cover_the_plan_and_are_compact(full_slide, max_tiles):
    plan = planned(full_slide)
    blocks = split_blocks(plan, max_tiles)
    assert [row for rows in blocks for row in range(len(plan))[rows]] == list(range(80))
    for block in (plan[rows] for rows in blocks):
        assert 0 < len(block) <= max_tiles
        assert np.ptp(block.coords[:, 0]) <= 224 * (len(block) // 8 + 1)


def test_a_gigapixel_slide_without_a_pyramid_needs_little_memory(tmp_path):
    tissue, glass = map(simplejpeg.encode_jpeg, (tissue_texture(240, 240), glass_image(240, 240)))
    segments = [tissue if 50 <= index // 125 < 53 else glass for index in range(125 * 125)]
    options = {"compression": "jpeg", "photometric": "ycbcr", "subsampling": (1, 1)}
    shape = (30_000, 30_000, 3)
    path = write_encoded(tmp_path / "a.svs", segments, shape, 240, APERIO.format(0.5), **options)
    script = """
import pathlib, sys, tracemalloc
from tests.slides.common import planned, tiles_of
tracemalloc.start()
path = pathlib.Path(sys.argv[1])
plan = planned(path)
print(len(plan), tiles_of(path, plan[:64]).mean(), tracemalloc.get_traced_memory()[1])
"""
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    count, brightness, peak_bytes = map(float, output.split())
    assert 3 * 133 <= count <= 4 * 133
    assert brightness < 200
    assert peak_bytes < 250e6
