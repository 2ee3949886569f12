"""Stain Reconstruction Augmentation: batched in torch, beside one image at a time in NumPy.

python benchmarks/restaining.py [--device cuda]
"""

import argparse
import timeit

import numpy as np
import torch

from pathembed.export.repository.parity import tissue_like_tiles
from pathembed.training.recipes import STAIN_RANGES
from pathembed.training.stain import fit_stain
from pathembed.training.views import Stains, draw_strengths, reconstruct

BATCH = 128


def one_at_a_time(tiles, stain, strengths):
    for tile, strength in zip(tiles, strengths, strict=True):
        amounts = stain.concentrations(tile)[..., :2] * strength / (stain.h_max, stain.e_max)
        yield (255 * 10 ** -(amounts @ stain.matrix[:, :2].T)).clip(0, 255).astype(np.uint8)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    tiles = tissue_like_tiles(BATCH, 224)
    stain = fit_stain(tiles[:, ::10, ::10].reshape(-1, 3))
    stains, strengths = Stains.of([stain] * BATCH), draw_strengths(STAIN_RANGES["wide"], BATCH)
    planes = torch.from_numpy(tiles).permute(0, 3, 1, 2).float().contiguous().to(device)
    versions = {
        "NumPy, per image": lambda: list(one_at_a_time(tiles, stain, strengths.numpy())),
        # Reading one value waits for a GPU.
        f"Batched on {device}": lambda: reconstruct(planes, stains, strengths)[0, 0, 0, 0].item(),
    }
    for name, run in versions.items():
        print(f"{name}: {BATCH / min(timeit.repeat(run, number=1, repeat=5)):,.0f} images/s")


if __name__ == "__main__":
    main()
