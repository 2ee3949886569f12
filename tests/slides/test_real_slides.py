import zipfile

import numpy as np
import pytest
import shapely
import tifffile

from pathembed.errors import ScaleError, SlideError
from pathembed.slides.annotations import read_annotations
from pathembed.slides.discovery import discover
from pathembed.slides.images import load_image
from pathembed.slides.planning import plan_slide
from pathembed.slides.resampling import resize
from pathembed.slides.slide import open_slide
from pathembed.slides.tiling import Tiling
from tests.slides.common import corners, difference, openslide_tiles, planned, tiles_of
from tests.support.slide_formats import write_tiff


@pytest.fixture(scope="module")
def slides(shared_data):
    return shared_data / "slides"


def test_the_folder_holds_eight_slides(slides):
    found = discover([slides])
    assert [source.kind for source in found.sources] == ["slide"] * 8
    assert found.unreadable == []


def test_skin_gives_openslides_own_pixels(slides):
    path = slides / "cmu-1-small-region.svs"
    plan = planned(path)
    assert 45 <= len(plan) <= 65
    assert np.array_equal(tiles_of(path, plan), openslide_tiles(path, plan))


@pytest.mark.parametrize(
    ("name", "loss"),
    [("dicom-cmu", 0), ("CMU-1-Small-Region.jp2.tiff", 3), ("CMU-1-Small-Region.jpeg.tiff", 10)],
)
def test_the_same_skin_in_other_containers(slides, name, loss):
    original = slides / "cmu-1-small-region.svs"
    plan = planned(slides / name, slide_mpp=0.499)
    assert corners(plan) == corners(planned(original))
    tiles = tiles_of(slides / name, plan, fallback_mpp=0.499)
    assert difference(tiles, openslide_tiles(original, plan)) <= loss


@pytest.mark.parametrize(
    "name",
    ["CMU-1-Small-Region.jp2.tiff", "CMU-1-Small-Region.jpeg.tiff", "tcga-cr-7395-01a-01-ts1.svs"],
)
def test_slides_without_a_true_scale_are_refused(slides, name):
    with pytest.raises(ScaleError, match="`slide_mpp`"):
        open_slide(slides / name)


def test_jpeg_2000_with_white_fill_reads_once_given_a_scale(slides):
    path = slides / "tcga-cr-7395-01a-01-ts1.svs"
    plan = planned(path, slide_mpp=0.5)
    assert 170 <= len(plan) <= 215
    assert np.array_equal(tiles_of(path, plan[:16], mpp=0.5), openslide_tiles(path, plan[:16]))


def test_only_the_pale_fragments_are_taken(slides):
    path = slides / "1065626.svs"
    plan = planned(path)
    assert 20 <= len(plan) <= 45
    assert (tiles_of(path, plan).min(axis=3) < 225).mean(axis=(1, 2)).min() > 0.05
    assert (plan.coords[:, 1] < 3000).any() and (plan.coords[:, 0] > 7000).any()


def test_an_overview_scan_is_too_coarse_but_shows_its_fat(slides):
    with pytest.raises(ScaleError, match="far too coarse"):
        planned(slides / "dicom-camelyon")
    taken = corners(planned(slides / "dicom-camelyon", mpp=28.97, tile_px=32))
    node, fat, glass = (128, 384), (288, 256), (576, 64)
    assert node in taken and fat in taken and glass not in taken


def test_fluorescence_is_named(slides):
    with pytest.raises(SlideError, match="not a brightfield"):
        planned(slides / "test3-DAPI-2-(387).ndpi")


def test_real_annotation_files(shared_data, full_slide):
    with open_slide(full_slide) as slide:
        files = (shared_data / "annotations").iterdir()
        regions = {path.name: read_annotations(path, slide) for path in files}
    assert regions["A_tumor_057.xml"] == []
    assert "_2" in {region.label for region in regions["A_tumor_034.xml"]}
    assert [region.label for region in regions["qupath05.geojson"]] == ["UT", "I", "I"]
    qupath, aperio = (regions[f"TCGA-EJ-5519-01Z-00-DX1.{suffix}"] for suffix in ("json", "xml"))
    assert (qupath[0].label, aperio[0].label, len(aperio)) == ("Tumor", "CaP", 3)
    ours, theirs = (shapely.union_all([it.shape for it in both]) for both in (qupath, aperio))
    assert (ours ^ theirs).area < 1e-5 * ours.area


@pytest.fixture(scope="module")
def skin(slides):
    return tifffile.imread(slides / "cmu-1-small-region.svs")


@pytest.mark.parametrize(
    ("glass", "dye"),
    [
        ((238, 228, 200), None),
        ((168, 166, 164), None),
        ((244, 244, 244), (1.5, 0.5, 0.9)),
        ((244, 244, 244), (1.6, 1.1, 0.3)),
        ((244, 244, 244), (1, 1, 1)),
    ],
    ids=["yellowed", "dim", "green", "blue", "silver"],
)
def test_the_skin_gives_its_tiles_on_any_glass_and_in_any_stain(tmp_path, skin, glass, dye):
    light = (skin / np.float32(244)).clip(0, 1)
    light = light.mean(axis=2, keepdims=True) ** np.float32(dye) if dye else light
    path = write_tiff(tmp_path / "a.tif", (light * glass).astype(np.uint8))
    assert len(planned(path)) == pytest.approx(59, abs=3)


@pytest.mark.parametrize("name", ["101", "103", "107", "121", "122", "124", "6", "96", "99-2"])
def test_real_pen_over_tissue_is_left_out_and_measured(shared_data, tmp_path, skin, name):
    with zipfile.ZipFile(shared_data / "pen.zip") as archive:
        pen = load_image(archive.read(f"pen/{name}.jpg"))
    marked = np.tile(skin[672:2912, 448:1792], (1, 3, 1))
    marked[1120:1568, 448:896] = resize(pen, 448, 448)
    with open_slide(write_tiff(tmp_path / "a.tif", marked)) as slide:
        plan = plan_slide(slide, Tiling(min_tissue=0.5))
    assert not corners(plan.tiles) & {(x, y) for x in (448, 672) for y in (1120, 1344)}
    assert plan.appearance.ink_mm2 > 0.02
