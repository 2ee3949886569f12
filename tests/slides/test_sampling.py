import numpy as np
import pytest
from PIL import Image

from pathembed.errors import SlideError
from pathembed.slides.discovery import discover
from pathembed.slides.sampling import sample_tiles
from pathembed.slides.tiling import Tiling
from tests.support.slides import write_svs


def test_tiles_are_seeded_and_spread_over_the_readable_sources(tmp_path, scene):
    write_svs(tmp_path / "a.svs", scene)
    write_svs(tmp_path / "no-scale.svs", scene[..., ::-1].copy(), None)
    (tmp_path / "broken.svs").write_bytes(b"x")
    Image.new("RGB", (50, 50)).save(tmp_path / "black.png")
    sources = discover([tmp_path]).sources
    tiles = sample_tiles(sources, Tiling(), 64, 9, slide_mpp=0.5)
    assert tiles.shape == (9, 64, 64, 3)
    redness = np.sign(tiles[..., 0].mean(axis=(1, 2)) - tiles[..., 2].mean(axis=(1, 2)))
    assert set(redness) == {-1, 0, 1}
    assert np.array_equal(tiles, sample_tiles(sources, Tiling(), 64, 9, slide_mpp=0.5))
    assert not np.array_equal(tiles, sample_tiles(sources, Tiling(), 64, 9, slide_mpp=0.5, seed=1))


def test_no_tile_at_all_gives_the_reason(tmp_path, scene):
    write_svs(tmp_path / "a.svs", scene, None)
    with pytest.raises(SlideError, match="`slide_mpp`"):
        sample_tiles(discover([tmp_path]).sources, Tiling(), 64, 4)
