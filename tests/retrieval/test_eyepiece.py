import io
import zipfile

import numpy as np
import pytest
from PIL import Image

from pathembed.retrieval.eyepiece import find_disc
from pathembed.retrieval.queries import QueryImage, cut_image, slide_of
from pathembed.slides.images import load_image
from pathembed.slides.tiling import Tiling
from tests.support.photos import through_eyepiece
from tests.support.slides import tissue_texture

TILE = tissue_texture(600, 600)


@pytest.mark.parametrize("cut_px", [0, 150])
def test_the_square_in_the_disc_is_found_upright(cut_px):
    view, _ = cut_image(QueryImage(through_eyepiece(TILE, cut_px=cut_px)), ())
    box = view.box
    assert (box.x, box.y, box.width, box.height) == pytest.approx(
        (200 - cut_px, 300, 600, 600), abs=6
    )


def test_an_objective_cuts_the_photo_into_the_collections_fields():
    # A 40× objective shows 500 µm, which is 875 px here.
    _, tiles = cut_image(QueryImage(through_eyepiece(TILE), objective=40), (112, 905))
    assert [len(tile) for tile in tiles] == pytest.approx([196] * 9, abs=3)


def test_dark_tissue_in_the_corners_is_no_eyepiece():
    rows, columns = np.ogrid[:600, :600]
    corners = np.hypot(rows - 300, columns - 300)[..., None] > 290
    dense = (tissue_texture(600, 600, seed=3) / 255) ** 3 * (150, 60, 190)
    assert find_disc(np.where(corners, dense, TILE).astype(np.uint8)) is None


def test_real_photos_are_cropped_inside_their_cut_disc(shared_data):
    for path in sorted((shared_data / "photos").glob("*.jpg")):
        pixels = load_image(path)
        box = find_disc(pixels).square(pixels.shape[1], pixels.shape[0])
        crop = pixels[box.y : box.bottom, box.x : box.right].max(axis=2)
        assert box.width > 0.65 * min(pixels.shape[:2])
        assert (crop < 25).mean() < 0.001


def test_no_real_patch_is_taken_for_a_photo(shared_data):
    with zipfile.ZipFile(shared_data / "kather2016.zip") as archive:
        names = [name for name in archive.namelist() if name.endswith(".jpg")][::5]
        patches = (np.asarray(Image.open(io.BytesIO(archive.read(name)))) for name in names)
        assert [find_disc(patch) for patch in patches] == [None] * 1000


@pytest.mark.parametrize("bar", [0, 28])
@pytest.mark.parametrize(("across", "down"), [(0, 400), (250, 0), (60, 300)])
def test_a_screenshots_bars_are_cropped_with_what_is_written_on_them(bar, across, down):
    screen = np.pad(TILE, ((down, down), (across, across), (0, 0)), constant_values=bar)
    screen[20:45, 5:45] = 255  # The clock.
    view, (tile,) = cut_image(QueryImage(screen), ())
    assert not view.photo and np.array_equal(tile, TILE)


@pytest.mark.parametrize("name", ["a.hif", "a.heic", "IMG_0412", "a.download"])
def test_a_large_photo_is_one_whatever_its_file_is_called(tmp_path, name):
    Image.fromarray(np.tile(TILE[:100], (1, 8, 1))).save(tmp_path / name, "JPEG")
    with slide_of(QueryImage(tmp_path / name), Tiling(), None) as slide:
        assert slide is None


def test_a_crosshair_is_no_bar_and_a_light_panel_is_no_picture():
    crossed = TILE.copy()
    crossed[100], crossed[:, 100] = 0, 0
    assert cut_image(QueryImage(crossed), ())[1][0].shape == TILE.shape
    screen = np.pad(TILE, ((100, 3 * len(TILE)), (0, 0), (0, 0)))
    screen[-2 * len(TILE) :] = 215
    assert np.array_equal(cut_image(QueryImage(screen), ())[1][0], TILE)
