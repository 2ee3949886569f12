import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import RandomResizedCrop
from torchvision.transforms.v2 import functional as reference

from pathembed.training import views as operations
from pathembed.training.recipes import STAIN_RANGES, recipe_for
from pathembed.training.settings import METHODS, Settings
from pathembed.training.stain import Stain
from pathembed.training.views import (
    Stains,
    View,
    draw_boxes,
    draw_strengths,
    make_views,
    perturb,
    reconstruct,
    views_of,
)
from tests.support.stains import WORKED, mixed, stained_tile

IMAGES = torch.rand(3, 3, 48, 48, generator=torch.Generator().manual_seed(0))
IMAGES[:, :, 0, :2] = torch.tensor([0, 0.5])
TILE = stained_tile(16, 0)
OTHER = Stain((0.65, 0.70, 0.29), (0.07, 0.99, 0.11), 0.8, 0.4)


def copies(views, count=1500, tile=TILE, **settings):
    torch.manual_seed(0)
    recipe = recipe_for(Settings(tile_px=16, **settings))
    tiles = torch.from_numpy(tile).expand(count, -1, -1, -1)
    return make_views(tiles, Stains.of([WORKED] * count), views, recipe)


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation", "hue"])
def test_colour_changes_match_torchvision(name):
    changes = torch.tensor([-0.4, 0.03, 0.45])
    result = getattr(operations, name)(255 * IMAGES, changes)
    for image, actual, change in zip(IMAGES, result, changes.tolist(), strict=True):
        expected = getattr(reference, f"adjust_{name}")(image, change + (name != "hue"))
        torch.testing.assert_close(actual, 255 * expected, atol=0.05, rtol=0)


def test_crops_match_torchvision_away_from_their_edges():
    boxes = [(0, 0, 48, 48), (5, 9, 40, 31), (20, 3, 12, 15)]
    result = operations.crop(IMAGES, torch.tensor(boxes).float(), 20)
    for image, actual, (left, top, width, height) in zip(IMAGES, result, boxes, strict=True):
        expected = reference.resized_crop(image, top, left, height, width, [20, 20])
        torch.testing.assert_close(actual[:, 1:-1, 1:-1], expected[:, 1:-1, 1:-1])


def test_blur_matches_torchvision_away_from_the_edges():
    sigmas = [0.1, 0.8, 2.0]
    result = operations.blur(IMAGES, torch.tensor(sigmas))
    for image, actual, sigma in zip(IMAGES, result, sigmas, strict=True):
        expected = reference.gaussian_blur(image, [23, 23], [sigma, sigma])
        torch.testing.assert_close(actual[:, 12:-12, 12:-12], expected[:, 12:-12, 12:-12])


def test_boxes_are_spread_like_torchvisions():
    torch.manual_seed(0)
    left, top, width, height = draw_boxes(3000, 400, 0.2).T
    image = torch.empty(3, 400, 400)
    theirs = [RandomResizedCrop.get_params(image, (0.2, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    ours = torch.stack([top, left, height, width], dim=1)
    quartiles = [np.percentile(boxes, [25, 50, 75], axis=0) for boxes in (ours, theirs)]
    np.testing.assert_allclose(*quartiles, atol=8)
    assert max((left + width).max(), (top + height).max()) <= 400.001


@pytest.mark.parametrize("change", ["jitter", "grey", "solarise", "mirror"])
def test_each_image_takes_its_own_chance(change):
    plain, changed = copies([View(), View(**{change: 0.3})], method="mocov3")
    assert torch.equal(plain[0], torch.from_numpy(TILE).permute(2, 0, 1).float())
    share = (plain != changed).flatten(1).any(dim=1).float().mean()
    assert share == pytest.approx(0.3, abs=0.04)


def test_flips_and_turns_reach_all_eight_poses():
    (view,) = copies([View(mirror=0.5, flip_and_turn=0.5)], 200, method="simclr")
    assert len(view.unique(dim=0)) == 8


@pytest.mark.parametrize("preset", ["wide", "traditional"])
def test_every_image_and_view_gets_its_own_stain(preset):
    views = torch.cat(copies([View(), View()], 10, stain_preset=preset))
    assert len(views.unique(dim=0)) == 20


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("level", [0, 255])
def test_blank_tiles_give_colours_in_range(method, level):
    tile = np.full((16, 16, 3), level, np.uint8)
    for view in copies(views_of(method), 100, tile):
        assert -0.01 <= view.min() <= view.max() <= 255.01


def planes(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).float()


def test_restaining_matches_worked_examples():
    images = planes(np.full((3, 1, 1, 3), (150, 90, 170), np.uint8))
    strengths = torch.tensor([[1.5, 0.5], [0, 0.5], [1.5, 0]])
    result = reconstruct(images, Stains.of([WORKED] * 3), strengths)
    assert result.flatten(1).tolist() == [[122, 92, 150], [246, 216, 221], [126, 109, 173]]


def test_each_image_follows_its_own_stain_and_keeps_negative_amounts():
    pixels = np.random.default_rng(0).integers(0, 256, (2, 40, 40, 3), np.uint8)
    pixels[:, 0, :2] = [[0], [255]]
    stains, strengths = [WORKED, OTHER], np.array([[2.5, 0.1], [0.3, 1.9]], np.float32)
    result = reconstruct(planes(pixels), Stains.of(stains), torch.from_numpy(strengths))
    for image, tile, stain, strength in zip(result, pixels, stains, strengths, strict=True):
        amounts = stain.concentrations(tile)[..., :2] * strength / (stain.h_max, stain.e_max)
        expected = np.floor(np.minimum(255 * 10 ** -(amounts @ stain.matrix[:, :2].T), 255))
        difference = np.abs(image.permute(1, 2, 0).numpy() - expected)
        assert amounts.min() < -0.5
        assert difference.max() <= 1
        assert difference.mean() < 0.01


@pytest.mark.parametrize(
    ("preset", "h_range", "e_range", "drop"),
    [("narrow", (0.5, 2), (0.2, 2), 0), ("wide", (0.1, 2.5), (0.1, 2.5), 0.1)],
)
def test_presets_draw_from_their_ranges(preset, h_range, e_range, drop):
    torch.manual_seed(0)
    drawn = draw_strengths(STAIN_RANGES[preset], 40_000).numpy()
    for column, span in zip(drawn.T, (h_range, e_range), strict=True):
        assert (column == 0).mean() == pytest.approx(drop / 2, abs=0.005)
        assert (column[column > 0].min(), column.max()) == pytest.approx(span, abs=0.005)
    assert drawn.any(axis=1).all()
    assert abs(np.corrcoef(drawn[drawn.all(axis=1)].T)[0, 1]) < 0.02


def test_traditional_augmentation_moves_amounts_a_little_and_never_below_zero():
    torch.manual_seed(0)
    images = planes(mixed(np.full((3000, 1, 1), 0.6), np.zeros((3000, 1, 1))))
    result = perturb(images, Stains.of([WORKED] * 3000)).flatten(1).byte().numpy()
    haematoxylin, eosin, residual = WORKED.concentrations(result).T
    assert (haematoxylin.min(), haematoxylin.max()) == pytest.approx((0.52, 0.68), abs=0.012)
    assert (eosin.min(), eosin.max()) == pytest.approx((0, 0.05), abs=0.012)
    assert np.abs(residual).max() < 0.01
