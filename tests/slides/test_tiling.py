"""Tilings, also at scanners' true scales such as 0.2527 µm/px."""

import inspect

import cv2
import numpy as np
import openslide
import pytest

import pathembed
from pathembed.errors import UsageError
from pathembed.slides.planning import plan_slide
from pathembed.slides.readers.tiff_level import TiffLevel
from pathembed.slides.reading import read_tiles
from pathembed.slides.slide import open_slide
from pathembed.slides.tiling import Tiling
from tests.support.slides import tissue_image, write_svs


@pytest.mark.parametrize(
    ("slide_mpp", "mpp", "side_px"),
    [
        (0.2527, 0.5, 448),
        (0.2456, 0.5, 448),
        (0.2425, 0.5, 448),
        (0.2527, 1.0, 896),
        (0.5054, 0.5, 224),
        (0.2630, 0.5, 426),
        (0.2269, 0.5, 494),
        (0.1667, 0.5, 672),
        (0.7, 0.5, 160),
    ],
)
def test_a_side_moves_only_within_the_tolerance(slide_mpp, mpp, side_px):
    tiling = Tiling(mpp, scale_tolerance=0.03)
    assert tiling.side_px(224 * mpp, slide_mpp) == side_px
    assert tiling.nominal_um(side_px, slide_mpp) == 224 * mpp
    assert Tiling(mpp).side_px(224 * mpp, slide_mpp) == round(224 * mpp / slide_mpp)


@pytest.mark.parametrize("overlap_px", [0, 33])
def test_such_tiles_are_decoded_at_half_scale_and_match_openslide(
    tmp_path, monkeypatch, overlap_px
):
    path = write_svs(tmp_path / "a.svs", tissue_image(1800, 1400), mpp=0.2527)
    reductions, segment = set(), TiffLevel.segment
    monkeypatch.setattr(TiffLevel, "segment", lambda *it: reductions.add(it[3]) or segment(*it))
    with open_slide(path) as slide, openslide.OpenSlide(path) as reference:
        plan = plan_slide(slide, Tiling(overlap_px=overlap_px, scale_tolerance=0.03)).tiles
        reductions.clear()
        read_tiles(slide, plan, tiles := np.empty((len(plan), 224, 224, 3), np.uint8))
        for tile, corner in zip(tiles, plan.coords.tolist(), strict=True):
            whole = np.asarray(reference.read_region(corner, 0, (448, 448)).convert("RGB"))
            halved = cv2.resize(whole, (224, 224), interpolation=cv2.INTER_AREA)
            assert cv2.absdiff(tile, halved).mean() < 1.5
    assert reductions == {2}


def test_a_training_runs_tiles_keep_their_key():
    assert repr(Tiling()).endswith("sample=None, seed=0, icc=False)")


@pytest.mark.parametrize(
    "options",
    [
        {"mpp": 0},
        {"mpp": float("nan")},
        {"tile_px": 0},
        {"overlap_px": 224},
        {"overlap_px": -1},
        {"min_tissue": 1.1},
        {"field_um": (226, -1)},
        {"sample": 0},
        {"seed": -1},
    ],
)
def test_a_senseless_tiling_is_refused(options):
    with pytest.raises(UsageError) as caught:
        Tiling(**options)
    (named,) = caught.value.options
    assert named in inspect.signature(pathembed.embed).parameters
