"""Files with several scanned regions, several focal planes, or padded levels."""

import cv2
import numpy as np
import pytest
import tifffile
import zarr
from pylibCZIrw import czi

from pathembed.slides.readers.base import Level
from pathembed.slides.slide import open_slide
from tests.slides.common import corners, difference, planned, tiles_of
from tests.support.slide_formats import write_czi, write_dicom, write_scn_regions, write_tiff
from tests.support.slides import glass_image, reduced, tissue_texture

LARGE, SMALL = tissue_texture(1344, 896, seed=1), tissue_texture(896, 672, seed=2)
BLURRED = [cv2.GaussianBlur(LARGE, (0, 0), sigma) for sigma in (5, 2)]


def write_ome(path, images):
    """Each image is its name, its focal planes, and its scale."""
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for name, planes, mpp in images:
            scale = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}
            header = {"axes": "ZYXS", "Name": name, **scale}
            tiff.write(np.stack(planes), photometric="rgb", tile=(256, 256), metadata=header)
    return path


def write_zarr(path, images):
    root = zarr.open_group(path, mode="w")
    axes = [{"name": "c"}, {"name": "z"}, *({"name": it, "unit": "micrometer"} for it in "yx")]
    for number, (name, planes, mpp) in enumerate(images):
        group = root.create_group(str(number))
        group.create_array("0", data=np.moveaxis(planes, 3, 0), chunks=(3, 1, 256, 256))
        scale = [{"type": "scale", "scale": [1, 1, mpp, mpp]}] if mpp else []
        levels = [{"path": "0", "coordinateTransformations": scale}]
        group.attrs["multiscales"] = [{"name": name, "axes": axes, "datasets": levels}]
    return path


def place_of(slide, pixels):
    """Where a picture lies in a slide, and how much the slide differs from it there."""
    size = slide.width_px, slide.height_px
    whole = slide.read_region(0, 0, *size, *size)
    x, y = cv2.minMaxLoc(cv2.matchTemplate(whole[..., 1], pixels[..., 1], cv2.TM_SQDIFF))[2]
    return (x, y), difference(whole[y : y + len(pixels), x : x + pixels.shape[1]], pixels)


@pytest.mark.parametrize(("name", "write"), [("a.ome.tif", write_ome), ("a.zarr", write_zarr)])
def test_every_region_is_read_and_no_label_or_overview(tmp_path, name, write):
    label = np.full((700, 500, 3), (200, 0, 0), np.uint8)
    images = [
        ("Region 2", [SMALL], 0.5),
        ("Region 1", [LARGE], 0.5),
        ("Region 1, reduced", [reduced(LARGE, 2)], 1),
        ("label image", [label], 0.5),
        ("", [label], 8),
        ("", [label], None),
    ]
    with open_slide(path := write(tmp_path / name, images)) as slide:
        assert place_of(slide, LARGE) == ((0, 0), 0)
        (x, y), error = place_of(slide, SMALL)
        assert error == 0 and (slide.width_px, slide.height_px) == (1344, y + 672)
        assert difference(slide.read_region(x, y, 896, 672, 112, 84), reduced(SMALL, 8)) < 1
    assert len(planned(path, min_tissue=0.5)) == 24 + 12


def test_a_region_at_another_objective_is_brought_to_the_slides_scale(tmp_path):
    path = write_ome(tmp_path / "a.ome.tif", [("a", [LARGE], 0.5), ("b", [reduced(SMALL, 2)], 1)])
    with open_slide(path) as slide:
        assert place_of(slide, SMALL)[1] < 3


@pytest.mark.parametrize("name", ["a.czi", "a.scn", "unlike-levels.scn"])
def test_a_scanners_regions_keep_their_places(tmp_path, name):
    if name.endswith("czi"):
        path = write_czi(tmp_path / name, [((-5000, 64), [LARGE]), ((-3208, 512), [SMALL])])
    else:
        downs = (1, 4) if name == "a.scn" else (1,)
        regions = [((0, 0), [LARGE], (1, 4)), ((1792, 448), [SMALL], downs)]
        path = write_scn_regions(tmp_path / name, (3000, 1200), regions)
    with open_slide(path) as slide:
        assert slide.mpp == pytest.approx(0.5)
        for pixels, (x, y) in ((LARGE, (0, 0)), (SMALL, (1792, 448))):
            height, width = pixels.shape[:2]
            for down in (1, 4):
                read = slide.read_region(x, y, width, height, width // down, height // down)
                assert difference(read, reduced(pixels, down)) < 5
        assert slide.read_region(1400, 0, 300, 300, 30, 30).min() == 255
    assert len(planned(path)) == 24 + 12


def write_imagej(path, planes):
    header = {"axes": "ZYXS", "unit": "um"}
    tifffile.imwrite(path, np.stack(planes), imagej=True, resolution=(2, 2), metadata=header)


STACKS = {
    "a.ome.tif": lambda path, planes: write_ome(path, [("a", planes, 0.5)]),
    "a.zarr": lambda path, planes: write_zarr(path, [("a", planes, 0.5)]),
    "imagej.tif": write_imagej,
    "a.czi": lambda path, planes: write_czi(path, [((0, 0), planes)]),
    "a.scn": lambda path, planes: write_scn_regions(path, (1400, 900), [((0, 0), planes, (1,))]),
    "dicom": lambda path, planes: write_dicom(path, planes[-1], before=planes[:-1]),
}


@pytest.mark.parametrize("name", STACKS)
def test_a_focal_stack_gives_its_sharpest_plane(tmp_path, name):
    STACKS[name](tmp_path / name, [BLURRED[0], BLURRED[1], LARGE, BLURRED[1]])
    with open_slide(tmp_path / name) as slide:
        read = slide.read_region(0, 0, 1344, 896, 1344, 896)
    assert difference(read, LARGE) < 0.6 * difference(read, BLURRED[1])


@pytest.fixture(scope="module")
def off_centre():
    pixels = glass_image(2300, 2300)
    pixels[1344:2240, 896:2240] = LARGE
    return pixels


@pytest.mark.parametrize("photometric", ["YBR_FULL_422", "YBR_FULL"])
def test_padded_dicom_levels_take_their_scale_from_their_spacing(tmp_path, off_centre, photometric):
    write_dicom(tmp_path, off_centre, padded=True, photometric=photometric)
    plan = planned(tmp_path)
    assert corners(plan) == {(896 + 224 * x, 1344 + 224 * y) for x in range(6) for y in range(4)}
    assert difference(tiles_of(tmp_path, plan[:1], side=56)[0], reduced(LARGE[:224, :224], 4)) < 5


def test_a_padded_tiff_level_is_not_stretched_over_the_slide(tmp_path, off_centre):
    path, level = write_tiff(tmp_path / "a.tif", off_centre), reduced(off_centre, 4)
    padded = np.pad(level, ((0, 768 - len(level)),) * 2 + ((0, 0),), constant_values=255)
    options = {"tile": (256, 256), "photometric": "rgb", "subfiletype": 1, "metadata": None}
    tifffile.imwrite(path, padded, append=True, **options)
    assert min(corners(planned(path))) == (896, 1344)


def test_a_czi_from_the_librarys_own_writer_has_its_pixels_and_places(tmp_path):
    with czi.create_czi(str(path := tmp_path / "a.czi")) as file:
        for scene, (pixels, corner) in enumerate([(LARGE, (-700, 30)), (SMALL, (900, -200))]):
            file.write(np.ascontiguousarray(pixels[..., ::-1]), corner, scene=scene)
        file.write_metadata(scale_x=5e-7, scale_y=5e-7)
    with open_slide(path) as slide:
        assert [place_of(slide, it) for it in (LARGE, SMALL)] == [((0, 230), 0), ((1600, 0), 0)]


def test_a_mask_or_a_copy_is_no_region_whatever_the_file_is_called(tmp_path):
    header = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    images = [LARGE, SMALL, LARGE[..., 0], reduced(LARGE, 2)]
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif", ome=True) as tiff:
        for at, pixels in enumerate(images):
            tiff.write(pixels, tile=(256, 256), metadata=header | {"Name": f"macro_07.czi #{at}"})
    assert len(planned(path, min_tissue=0.5)) == 24 + 12


def test_a_level_of_exactly_a_quarter_outweighs_a_rounded_scale():
    assert Level.under(2220, 2968, 555, 742, stated=0.0019 / 0.0005).down_x == 4
