from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pytest

import pathembed
from tests.support.models import tiny_entry
from tests.support.slides import GLASS, glass_image, tissue_image, write_svs

MPP, SIDE = 0.5, 1800


def grainy(seed):
    """Tissue with detail down to the pixel, as a scan in focus has."""
    pixels = tissue_image(SIDE, SIDE, seed)
    grain = cv2.GaussianBlur(np.random.default_rng(seed).normal(0, 40, (SIDE, SIDE)), (0, 0), 1)
    return (pixels + grain[..., None] * (pixels != GLASS)).clip(0, 255).astype(np.uint8)


def rescanned(pixels):
    motion = cv2.getRotationMatrix2D((SIDE / 2, SIDE / 2), 70, 1)
    motion[:, 2] += 290, 130
    moved = cv2.warpAffine(pixels, motion, (SIDE + 400,) * 2, borderValue=(GLASS,) * 3)
    return cv2.convertScaleAbs(moved, alpha=0.93)


@dataclass(frozen=True)
class Lab:
    slides: Path
    atlas: Path
    repository: Path

    def embed(self, inputs, collection, **options):
        usual = {"encoder": "tiny", "precision": "fp32", "workers": 1, "index": False}
        return pathembed.embed(inputs, collection, repository=self.repository, **usual | options)


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """A night's slides, each with the fault that it is named after. The right half of `half` is
    out of focus, and `rescan` is `good` again."""
    folder = tmp_path_factory.mktemp("lab")
    lab = Lab(folder / "slides", folder / "atlas", tiny_entry(folder / "models").path.parent)
    half = grainy(3)
    half[:, 896:] = cv2.GaussianBlur(half, (0, 0), 3)[:, 896:]
    images = {
        "good": grainy(0),
        "pale": cv2.addWeighted(grainy(1), 0.3, glass_image(SIDE, SIDE), 0.7, 0),
        "blurred": cv2.GaussianBlur(grainy(2), (0, 0), 3),
        "half": half,
        "inked": cv2.rectangle(grainy(4), (100, 200), (1100, 400), (25, 70, 160), cv2.FILLED),
        "glass": glass_image(SIDE, SIDE),
        "rescan": rescanned(grainy(0)),
    }
    for name, pixels in images.items():
        write_svs(lab.slides / f"{name}.svs", pixels, MPP)
    (lab.slides / "torn.svs").write_bytes((lab.slides / "good.svs").read_bytes()[:9000])
    report = lab.embed(lab.slides, lab.atlas)
    assert sorted(report.blurred) == ["blurred", "half"]
    return lab
