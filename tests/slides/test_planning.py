import json
import pickle

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from pathembed.errors import ScaleError, SlideError
from pathembed.slides.images import load_image
from pathembed.slides.planning import Grid, plan_slide
from pathembed.slides.slide import open_slide
from pathembed.slides.tiling import Tiling
from tests.slides.common import corners, planned
from tests.support.slides import glass_image, write_svs

seeded = settings(derandomize=True, deadline=None, max_examples=100)


@seeded
@given(st.integers(1, 900), st.integers(1, 900), st.integers(20, 300), st.integers(0, 19))
def test_a_grid_holds_every_whole_tile_once(width, height, size, overlap):
    stride = max(10, size - overlap)
    grid = Grid.over(width, height, size, stride)
    coords = grid.coords(grid.in_reading_order(np.arange(len(grid))))
    across, down = range(0, width - size + 1, stride), range(0, height - size + 1, stride)
    assert sorted(coords.tolist()) == [[x, y] for x in across for y in down]


@seeded
@given(st.integers(-200, 900), st.integers(-200, 900), st.integers(5, 500), st.integers(40, 100))
def test_coverage_is_close_to_the_exact_area(x, y, radius, stride):
    ring = shapely.Point(x, y).buffer(radius) - shapely.Point(x, y).buffer(radius / 2)
    grid = Grid.over(800, 700, 100, stride)
    left, top = grid.coords(np.arange(len(grid))).T
    exact = shapely.area(ring & shapely.box(left, top, left + 100, top + 100)) / 100**2
    assert np.abs(grid.coverage(ring) - exact).max() < 0.1


def test_overlap_is_in_output_pixels(full_slide):
    plan = planned(full_slide, mpp=1, overlap_px=56)
    assert set(plan.size_px) == {448}
    assert sorted(set(plan.coords[:, 0])) == list(range(0, 1793, 336))


def test_only_a_far_coarser_slide_is_refused(tmp_path, scene):
    assert len(planned(write_svs(tmp_path / "near.svs", scene, 0.5026))) > 10
    with pytest.raises(ScaleError, match=r"far too coarse.*larger `mpp`"):
        planned(write_svs(tmp_path / "far.svs", scene, 1))


def test_a_grid_past_the_limit_is_refused(tmp_path):
    path = write_svs(tmp_path / "a.svs", glass_image(4800, 4800), levels=(1,))
    with pytest.raises(SlideError, match="tile positions"):
        planned(path, overlap_px=223)


@pytest.mark.parametrize("size", [(900, 700), (100, 100), (5, 5)])
def test_a_blank_or_tiny_slide_has_an_empty_plan(tmp_path, size):
    with open_slide(write_svs(tmp_path / "a.svs", glass_image(*size))) as slide:
        plan = plan_slide(slide, Tiling())
    assert (plan.tiles.coords.shape, plan.tiles.coords.dtype) == ((0, 2), np.int64)
    assert json.loads(plan.tissue_geojson)["features"] == []


def test_samples_are_seeded_for_each_slide_and_field(full_slide):
    def sample(slide_id, seed=0):
        with open_slide(full_slide) as slide:
            tiling = Tiling(field_um=(905, 226, 112), sample=5, seed=seed)
            return plan_slide(slide, tiling, slide_id=slide_id).tiles

    plan = sample("a")
    # The slide is 896 µm high, so the largest field does not fit.
    assert plan.size_px.tolist() == [452] * 5 + [224] * 5
    assert np.array_equal(plan.coords, sample("a").coords)
    assert corners(plan) not in (corners(sample("b")), corners(sample("a", seed=1)))


def test_a_plan_pickles_and_its_picture_shows_the_tiles(tmp_path, scene):
    with open_slide(write_svs(tmp_path / "a.svs", scene)) as slide:
        plan = pickle.loads(pickle.dumps(plan_slide(slide, Tiling())))
    assert plan.tiles[2:5].coords.tolist() == plan.tiles.coords[2:5].tolist()
    red, green, _ = np.moveaxis(load_image(plan.picture).astype(int), 2, 0)
    assert 0.01 < (green - red > 60).mean() < 0.1
