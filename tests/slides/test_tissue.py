"""Scenes are drawn at 2 µm/px, where a tile of 112 µm is 56 px."""

import json

import cv2
import numpy as np
import pytest

from pathembed.errors import SlideError
from pathembed.slides.tissue import detect
from pathembed.store.recipe import Recipe
from tests.slides.common import planned
from tests.support.collections import recipe_for
from tests.support.slide_formats import write_tiff
from tests.support.slides import GLASS, glass_image, reduced, tissue_texture

TILE = 56
LEFT, RIGHT = np.s_[112:448, 112:448], np.s_[112:448, 672:1008]


@pytest.fixture(scope="module")
def dark():
    return reduced(tissue_texture(1344, 1344), 4)


@pytest.fixture
def canvas():
    noise = np.random.default_rng(0).integers(0, 3, (560, 1120, 3), np.uint8)
    return glass_image(1120, 560) - noise


@pytest.fixture
def taken(tmp_path):
    """A map [10, 20] of the tiles that a scene gives."""

    def plan(pixels, **tiling):
        path = write_tiff(tmp_path / "a.tiff", pixels, 2, compression="jpeg")
        found = np.zeros((10, 20), bool)
        columns, rows = planned(path, mpp=2, tile_px=TILE, **tiling).coords.T // TILE
        found[rows, columns] = True
        return found

    return plan


def tiles_at(*places):
    covered = np.zeros((560, 1120), bool)
    for place in places:
        covered[place] = True
    return covered[::TILE, ::TILE]


def stained(texture, colour):
    """The same structure in another stain, whose mean colour is `colour`."""
    density = (GLASS - texture.mean(axis=2, keepdims=True)).clip(0)
    return (GLASS - density / density.mean() * (GLASS - np.array(colour))).clip(0).astype(np.uint8)


def fat():
    cells = glass_image(336, 336)
    for row in range(11):
        for column in range(10):
            cv2.circle(cells, (column * 40 + row % 2 * 20, row * 35), 21, (215, 170, 200), 1)
    return cells


@pytest.mark.parametrize(
    "colour",
    [(236, 222, 232), (222, 225, 234), (150, 110, 70), (170, 50, 65), (70, 35, 110)],
    ids=["pale", "ihc-negative", "dab", "blood", "lymphoid"],
)
def test_tissue_of_any_strength_is_kept_beside_dark_tissue(canvas, dark, taken, colour):
    canvas[LEFT], canvas[RIGHT] = dark, stained(dark, colour)
    assert np.array_equal(taken(canvas), tiles_at(LEFT, RIGHT))


def test_a_strongly_blue_follicle_in_ihc_is_kept(canvas, dark, taken):
    canvas[LEFT] = canvas[RIGHT] = stained(dark, (200, 200, 218))
    canvas[224:336, 224:336] = stained(dark, (85, 95, 175))[:112, :112]
    assert np.array_equal(taken(canvas), tiles_at(LEFT, RIGHT))


@pytest.mark.parametrize("colour", [(95, 45, 8), (150, 100, 55)])
def test_a_small_solid_focus_of_dab_is_kept(canvas, dark, taken, colour):
    canvas[LEFT] = canvas[RIGHT] = stained(dark, (200, 200, 218))
    canvas[224:280, 224:280] = colour
    assert np.array_equal(taken(canvas), tiles_at(LEFT, RIGHT))


def test_fat_is_kept(canvas, dark, taken):
    canvas[LEFT], canvas[RIGHT] = dark, fat()
    assert np.array_equal(taken(canvas), tiles_at(LEFT, RIGHT))


@pytest.mark.parametrize("ink", [None, (20, 20, 25), (30, 130, 80), (30, 60, 170), (200, 60, 170)])
@pytest.mark.parametrize(
    "colour", [(80, 130, 200), (110, 185, 150), (120, 120, 120)], ids=["blue", "green", "silver"]
)
def test_a_special_stain_is_told_from_pen(canvas, dark, taken, colour, ink):
    canvas[LEFT] = stained(dark, colour)
    if ink:
        cv2.circle(canvas, (830, 280), 170, ink, 90, cv2.LINE_AA)
    assert np.array_equal(taken(canvas), tiles_at(LEFT))


ACROSS = np.linspace(0, 1, 1120)[:, None]
TINTS = {
    "yellow": (0.98, 0.94, 0.8),
    "dim": (0.62, 0.61, 0.6),
    "blue": (0.85, 0.92, 1),
    "yellowing": 1 - ACROSS * (0.03, 0.07, 0.2),
    "darkening": 1 - ACROSS * (0.35, 0.35, 0.35),
    "half under an old coverslip": 1 - (ACROSS > 0.5) * (0.01, 0.03, 0.1),
}


@pytest.mark.parametrize("tint", TINTS)
def test_the_glass_may_have_any_tint_and_may_drift(canvas, dark, taken, tint):
    canvas[LEFT], canvas[RIGHT] = stained(dark, (228, 205, 222)), dark
    found = taken((canvas * np.array(TINTS[tint])).astype(np.uint8))
    assert np.array_equal(found, tiles_at(LEFT, RIGHT))


def test_a_collection_of_an_earlier_release_keeps_its_rule(canvas, dark, taken):
    written = json.loads(recipe_for(4).to_json())
    assert Recipe.from_json(json.dumps(written)).tiling.tissue_rule == 2
    del written["tiling"]["tissue_rule"]
    rule = Recipe.from_json(json.dumps(written)).tiling.tissue_rule
    canvas[LEFT] = dark
    assert taken((canvas * np.array(TINTS["yellow"])).astype(np.uint8), tissue_rule=rule).all()


@pytest.mark.parametrize("width_px", [24, 90])
@pytest.mark.parametrize(
    "ink",
    [
        (30, 130, 80),
        (120, 200, 170),
        (30, 60, 170),
        (100, 150, 220),
        (20, 20, 25),
        (45, 40, 60),
        (200, 30, 40),
        (235, 90, 100),
    ],
)
def test_pen_is_left_out(canvas, dark, taken, ink, width_px):
    canvas[LEFT] = dark
    cv2.circle(canvas, (830, 280), 170, ink, width_px, cv2.LINE_AA)
    assert np.array_equal(taken(canvas), tiles_at(LEFT))


@pytest.mark.parametrize("grey", [(30, 30, 30), (95, 92, 90), (160, 160, 163), (205, 205, 205)])
def test_a_coverslip_edge_is_left_out(canvas, dark, taken, grey):
    canvas[LEFT] = dark
    cv2.line(canvas, (900, 0), (930, 560), grey, 25, cv2.LINE_AA)
    assert np.array_equal(taken(canvas), tiles_at(LEFT))


@pytest.mark.parametrize("fill", [0, 255])
@pytest.mark.parametrize("glass", [(243, 243, 243), (228, 218, 226), (226, 222, 200)])
def test_scanner_fill_and_tinted_glass_are_left_out(canvas, dark, taken, fill, glass):
    canvas[LEFT] = dark
    canvas = (canvas * (np.array(glass) / GLASS)).astype(np.uint8)
    canvas[:, 530:] = fill
    assert np.array_equal(taken(canvas), tiles_at(LEFT))


def test_a_needle_core_and_small_fragments_are_found(canvas, dark, taken):
    canvas[120:160, 112:448] = dark[:40]
    fragments = [np.s_[336:392, x : x + TILE] for x in (560, 784, 1008)]
    for place in fragments:
        canvas[place][8:48, 8:48] = dark[:40, :40]
    assert np.array_equal(taken(canvas), tiles_at(np.s_[112:168, 112:448], *fragments))


def test_blank_glass_with_dust_and_shading_gives_no_tiles(canvas, taken):
    for x, y in np.random.default_rng(1).integers(0, 560, (40, 2)).tolist():
        cv2.circle(canvas, (2 * x, y), 3, (90, 85, 80), cv2.FILLED)
    shaded = canvas * np.linspace(0.92, 1, 1120)[:, None]
    assert not taken(shaded.astype(np.uint8)).any()


def test_tissue_from_edge_to_edge_is_all_taken(dark, taken):
    assert taken(np.tile(dark, (2, 4, 1))[:560, :1120]).all()


@pytest.mark.parametrize("dyes", [(0, 0, 1), (0.3, 1, 0.8), (1, 1, 1)])
def test_fluorescence_is_named(dark, taken, dyes):
    glow = np.zeros((560, 1120, 3), np.uint8)
    glow[LEFT] = (dark[..., :1] < 130) * np.array(dyes) * 220
    with pytest.raises(SlideError, match="not a brightfield"):
        taken(glow)


@pytest.mark.parametrize("glass", [(232, 226, 236), (225, 232, 242), (235, 210, 170)])
def test_glass_of_any_pale_colour_is_glass_under_noise(glass):
    noise = np.random.default_rng(0).normal(0, 0 if glass[2] < 200 else 1.5, (300, 300, 3))
    pixels = (glass + noise).round().astype(np.uint8)
    pixels[100:200, 100:200] = tissue_texture(100, 100, seed=1)
    assert detect(pixels, 8).tissue.sum() == pytest.approx(100 * 100, rel=0.1)
