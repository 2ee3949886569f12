"""Augmentation: the random views that each method learns from, made for a whole batch at once.

Images are float [N, 3, H, W], with colours from 0 to 255. Each gets parameters of its own, which
are drawn on the CPU so that a seed gives the same views on any device.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pathembed.training.recipes import StainRanges, TrainingRecipe
from pathembed.training.settings import LAYER_MIX
from pathembed.training.stain import Stain

_CROP_ATTEMPTS = 10
_BLUR_REFERENCE_PX = 224


@dataclass(frozen=True, kw_only=True)
class View:
    """The chance of each change. By default a tile is only resized and re-stained."""

    least_area: float = 1.0
    restain: bool = True
    jitter: float = 0.0
    jitter_limits: tuple[float, float, float, float] = (0.1, 0.7, 0.7, 0.1)
    """Of brightness, contrast, saturation and hue."""
    grey: float = 0.0
    blur: float = 0.0
    solarise: float = 0.0
    mirror: float = 0.0
    flip_and_turn: float = 0.0
    """Of a vertical flip and, on its own, of a quarter turn."""


PLAIN = View(restain=False)
_MOCO = View(
    least_area=0.2, jitter=0.8, jitter_limits=(0.4, 0.4, 0.2, 0.1), grey=0.2, blur=1, mirror=0.5
)
_SUPERVISED = View(jitter=0.5, blur=0.5, mirror=0.5, flip_and_turn=0.5)
_RETRIEVAL = replace(_SUPERVISED, least_area=0.15, grey=0.2)
_TURNED = View(restain=False, mirror=0.5, flip_and_turn=0.5)
_RECOLOURED = replace(
    _TURNED, least_area=0.8, restain=True, jitter=0.8, jitter_limits=(0.2, 0.2, 0.2, 0.05)
)


@dataclass(frozen=True)
class Stains:
    """A stain for each image: `mixing` [N, 3, 2], `unmixing` [N, 2, 3] and `maxima` [N, 2]."""

    mixing: Tensor
    unmixing: Tensor
    maxima: Tensor

    @classmethod
    def of(cls, stains: Sequence[Stain]) -> Self:
        matrices = np.stack([stain.matrix for stain in stains])
        maxima = np.array([(stain.h_max, stain.e_max) for stain in stains])
        parts = matrices[:, :, :2], np.linalg.inv(matrices)[:, :2], maxima
        return cls(*(torch.tensor(part, dtype=torch.float32) for part in parts))

    def __getitem__(self, rows: Tensor) -> "Stains":
        return Stains(self.mixing[rows], self.unmixing[rows], self.maxima[rows])


def views_of(method: str, *, validation: bool = False) -> tuple[View, ...]:
    """Self-supervised losses are validated on random views too; a classifier, on plain tiles."""
    if method == "supervised":
        return (PLAIN if validation else _SUPERVISED,)
    if method == LAYER_MIX:
        return PLAIN, _TURNED, _RECOLOURED
    if method in ("simclr", "tico"):
        return _RETRIEVAL, _RETRIEVAL
    return _MOCO, replace(_MOCO, blur=0.1, solarise=0.2)


def make_views(
    tiles: Tensor, stains: Stains, views: Sequence[View], recipe: TrainingRecipe
) -> list[Tensor]:
    """From uint8 [N, S, S, 3], a float [N, 3, input_px, input_px] batch for each view, 0 to 255."""
    planes = tiles.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    return [_make_view(planes, stains, view, recipe) for view in views]


def draw_boxes(count: int, side_px: int, least_area: float) -> Tensor:
    """Random crops [count, 4] with sides from 3:4 to 4:3, or the whole tile if none fits."""
    draws = count * _CROP_ATTEMPTS
    area = _uniform(draws, least_area, 1)
    aspect = _uniform(draws, math.log(3 / 4), math.log(4 / 3)).exp()
    sides = torch.stack([area * aspect, area / aspect], dim=1).sqrt().view(count, -1, 2)
    sides = torch.cat([sides, torch.ones(count, 1, 2)], dim=1)
    first_fit = (sides <= 1).all(dim=2).int().argmax(dim=1)
    sides = sides[torch.arange(count), first_fit]
    return side_px * torch.cat([torch.rand(count, 2) * (1 - sides), sides], dim=1)


def _make_view(planes: Tensor, stains: Stains, view: View, recipe: TrainingRecipe) -> Tensor:
    count = len(planes)
    boxes = draw_boxes(count, planes.shape[3], view.least_area)
    images = crop(planes, boxes, recipe.input_px)
    if view.restain and recipe.stain_ranges:
        strengths = draw_strengths(recipe.stain_ranges, count)
        images = reconstruct(images, stains, strengths)
    elif view.restain and recipe.traditional_stain:
        images = perturb(images, stains)
    _jitter(images, view)
    _sometimes(view.grey, images, grey)
    # The papers' blur would wipe out a smaller view.
    scale = min(1, recipe.input_px / _BLUR_REFERENCE_PX)
    _sometimes(view.blur, images, lambda some: blur(some, scale * _uniform(len(some), 0.1, 2)))
    _sometimes(view.solarise, images, lambda some: torch.where(some < 128, some, 255 - some))
    _sometimes(view.flip_and_turn, images, lambda some: some.rot90(1, (2, 3)))
    _sometimes(view.mirror, images, lambda some: some.flip(3))
    _sometimes(view.flip_and_turn, images, lambda some: some.flip(2))
    return images


def _jitter(images: Tensor, view: View) -> None:
    """Each chosen image gets all four changes, in an order of its own."""
    changes = brightness, contrast, saturation, hue
    chosen = torch.rand(len(images)) < view.jitter
    for turn in torch.rand(len(changes), len(images)).argsort(dim=0):
        for number, (change, limit) in enumerate(zip(changes, view.jitter_limits, strict=True)):
            rows = _move((chosen & (turn == number)).nonzero()[:, 0], images)
            if len(rows):
                images[rows] = change(images[rows], _uniform(len(rows), -limit, limit))


def _sometimes(chance: float, images: Tensor, change: Callable[[Tensor], Tensor]) -> None:
    rows = _move((torch.rand(len(images)) < chance).nonzero()[:, 0], images)
    if len(rows):
        images[rows] = change(images[rows])


def draw_strengths(ranges: StainRanges, count: int) -> Tensor:
    """[count, 2] strengths of haematoxylin and eosin, of which at most one is dropped."""
    chance = torch.rand(count)
    haematoxylin = _uniform(count, *ranges.haematoxylin) * (chance >= ranges.drop / 2)
    eosin = _uniform(count, *ranges.eosin) * ((chance < ranges.drop / 2) | (chance >= ranges.drop))
    return torch.stack([haematoxylin, eosin], dim=1)


def reconstruct(images: Tensor, stains: Stains, strengths: Tensor) -> Tensor:
    """Stain Reconstruction Augmentation: the images as if their slides had these strengths."""
    # Unmixing, scaling and mixing are all linear in density, so they are one matrix.
    matrices = (stains.mixing * (strengths / stains.maxima)[:, None]) @ stains.unmixing
    return _pixels(_move(matrices, images) @ _density(images)).view(images.shape)


def perturb(images: Tensor, stains: Stains) -> Tensor:
    """The traditional augmentation: each concentration is scaled and shifted by up to 0.05."""
    scale, shift = (
        _move(_uniform(2 * len(images), centre - 0.05, centre + 0.05).view(-1, 2, 1), images)
        for centre in (1, 0)
    )
    amounts = _move(stains.unmixing, images) @ _density(images)
    amounts = amounts.mul_(scale).add_(shift).clamp_(min=0)
    return _pixels(_move(stains.mixing, images) @ amounts).view(images.shape)


def _density(images: Tensor) -> Tensor:
    return images.flatten(2).clamp(min=1).div_(255).log_().mul_(-1 / math.log(10))


def _pixels(density: Tensor) -> Tensor:
    return density.mul_(-math.log(10)).exp_().mul_(255).clamp_(max=255).floor_()


def crop(images: Tensor, boxes: Tensor, size_px: int) -> Tensor:
    """Resize `boxes` [N, 4] (left, top, width, height in pixels), bilinearly with antialiasing."""
    left, top, width, height = _move(boxes, images).T
    down = _resampling(top, height, images.shape[2], size_px)
    across = _resampling(left, width, images.shape[3], size_px)
    return _filter(images, down, across)


def blur(images: Tensor, sigma_px: Tensor) -> Tensor:
    """A Gaussian blur of square images."""
    at = torch.arange(images.shape[3], device=images.device)
    distance = (at[:, None] - at) / _move(sigma_px, images)[:, None, None]
    # Far tails would be denormal numbers, which are very slow on a CPU.
    weights = distance.square().clamp_(max=60).mul_(-0.5).softmax(dim=2)
    return _filter(images, weights, weights)


def grey(images: Tensor) -> Tensor:
    """Luma, as [N, 1, H, W]."""
    red, green, blue = images.chunk(3, dim=1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def brightness(images: Tensor, change: Tensor) -> Tensor:
    return _away_from(images.new_zeros(()), images, change)


def contrast(images: Tensor, change: Tensor) -> Tensor:
    return _away_from(grey(images).mean((2, 3), keepdim=True), images, change)


def saturation(images: Tensor, change: Tensor) -> Tensor:
    return _away_from(grey(images), images, change)


def hue(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate the hue of HSV."""
    red, green, blue = images.chunk(3, dim=1)
    value = images.amax(dim=1, keepdim=True)
    chroma = value - images.amin(dim=1, keepdim=True)
    unless_red = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, unless_red) / chroma.clamp(min=1e-6)
    offsets = 6 * turns.view(-1, 1, 1, 1) + torch.tensor([5, 3, 1]).view(3, 1, 1)
    phase = sixths + _move(offsets, images)
    phase -= 6 * (phase / 6).floor_()
    return value - chroma * torch.minimum(phase, 4 - phase).clamp_(0, 1)


def _away_from(centre: Tensor, images: Tensor, change: Tensor) -> Tensor:
    factor = _move(1 + change, images).view(-1, 1, 1, 1)
    return (images - centre).mul_(factor).add_(centre).clamp_(0, 255)


def _resampling(start: Tensor, length: Tensor, source_px: int, size_px: int) -> Tensor:
    """[N, size_px, source_px]: how much each source pixel gives to each output pixel."""
    step = (length / size_px)[:, None, None]
    outputs = torch.arange(size_px, device=start.device)[:, None] + 0.5
    sources = torch.arange(source_px, device=start.device) + 0.5
    distance = (sources - (start[:, None, None] + step * outputs)).abs_()
    weights = distance.div_(-step.clamp(min=1)).add_(1).clamp_(min=0)
    return weights.div_(weights.sum(dim=2, keepdim=True))


def _filter(images: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """A separable filter as two matrix products, which differ freely between images."""
    narrowed = (images.flatten(1, 2) @ across.mT).view(*images.shape[:3], -1)
    return down[:, None] @ narrowed


def _uniform(count: int, low: float, high: float) -> Tensor:
    return torch.empty(count).uniform_(low, high)


def _move(values: Tensor, images: Tensor) -> Tensor:
    """Copy `values` to the images' device, without waiting for that device."""
    return values.to(images.device, non_blocking=True)
