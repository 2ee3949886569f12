"""Slides as converters write them. Each must give the plain file's pixels, or name its fault."""

import errno
import os
import sys
from types import SimpleNamespace

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
import zarr
from PIL import Image

from pathembed.errors import SlideError
from pathembed.slides.digests import digest_of
from pathembed.slides.discovery import discover
from pathembed.slides.images import load_image
from pathembed.slides.readers.tiff_level import TiffLevel
from pathembed.slides.slide import open_slide
from tests.slides.common import difference, planned
from tests.support.slide_formats import (
    APERIO,
    overwrite_tag,
    stored_tiles,
    write_dicom,
    write_encoded,
    write_ome_tiff,
    write_tiff,
)
from tests.support.slides import reduced, tissue_texture

SCALE = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
TILED = {"tile": (256, 256)}


def ycbcr(pixels):
    return np.asarray(Image.fromarray(pixels).convert("YCbCr"))


def planes(pixels):
    return np.moveaxis(pixels, 2, 0)


def opaque(pixels):
    return np.dstack([pixels, np.full(pixels.shape[:2], 255, np.uint8)])


def assert_reads_as(path, pixels, loss=0, **options):
    height, width = pixels.shape[:2]
    with open_slide(path, **options) as slide:
        assert slide.mpp == pytest.approx(0.5)
        assert difference(slide.read_region(0, 0, width, height, width, height), pixels) <= loss
        small = slide.read_region(0, 0, width, height, width // 4, height // 4)
        assert difference(small, reduced(pixels, 4)) <= loss + 1


@pytest.mark.parametrize("description", ["generic", APERIO.format(0.5)])
@pytest.mark.parametrize("glass", [True, False])
@pytest.mark.parametrize(
    ("compression", "photometric", "samples"),
    [
        *((code, tag, it) for code in (33003, 33005) for tag in (2,) for it in ("rgb", "ycbcr")),
        *(
            (code, tag, it)
            for code in (33004, 34712, 7)
            for tag in (2, 6)
            for it in ("rgb", "ycbcr")
        ),
    ],
)
def test_samples_overrule_tags_about_colour(
    tmp_path, scene, compression, photometric, samples, glass, description
):
    pixels = scene[:512, :512] if glass else tissue_texture(512, 512)
    if compression == 7:
        space = {"outcolorspace": samples.upper(), "subsampling": "444"}
        segments = [imagecodecs.jpeg8_encode(it, 95, **space) for it in stored_tiles(pixels, 256)]
    else:
        tiles = stored_tiles(ycbcr(pixels) if samples == "ycbcr" else pixels, 256)
        segments = [imagecodecs.jpeg2k_encode(it, codecformat="j2k", mct=False) for it in tiles]
    options = {"compression": "jpeg2000", "photometric": "rgb"}
    path = write_encoded(tmp_path / "a.tif", segments, pixels.shape, 256, description, **options)
    overwrite_tag(path, "Compression", compression)
    overwrite_tag(path, "PhotometricInterpretation", photometric)
    assert_reads_as(path, pixels, 3, fallback_mpp=0.5)


def test_false_colours_that_cannot_be_undone_are_refused(tmp_path, scene):
    twice = np.asarray(Image.frombytes("YCbCr", (1200, 960), scene.tobytes()).convert("RGB"))
    write_dicom(tmp_path / "series", ycbcr(scene))
    for path in (write_tiff(tmp_path / "twice.tif", twice), tmp_path / "series"):
        with pytest.raises(SlideError, match=r"false colours.*YCbCr"):
            planned(path)


def deep(pixels, bits):
    return pixels.astype(np.uint16) << (bits - 8)


def write_ome(path, data, axes, photometric="minisblack", tile=(256, 256), **header):
    metadata = {"axes": axes, **SCALE, **header}
    tifffile.imwrite(path, data, ome=True, photometric=photometric, tile=tile, metadata=metadata)


def write_after_a_preview(path, pixels):
    tifffile.imwrite(path, reduced(pixels, 8), photometric="rgb", metadata=None)
    scale = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
    tifffile.imwrite(path, pixels, photometric="rgb", append=True, metadata=None, **TILED, **scale)


def write_imagej(path, pixels):
    header = {"axes": "CYX", "unit": "um"}
    tifffile.imwrite(path, planes(pixels), imagej=True, resolution=(2, 2), metadata=header)


LAYOUTS = {
    "12 bits, stated": lambda p, it: write_ome(p, deep(it, 12), "YXS", "rgb", SignificantBits=12),
    "11 bits, stated": lambda p, it: write_ome(p, deep(it, 11), "YXS", "rgb", SignificantBits=11),
    "12 called 16": lambda p, it: write_ome(p, deep(it, 12), "YXS", "rgb", SignificantBits=16),
    "16 called 12": lambda p, it: write_ome(p, deep(it, 16), "YXS", "rgb", SignificantBits=12),
    "8 of 16 bits": lambda p, it: write_tiff(p, deep(it, 8), compression="zlib"),
    "14 bits, big-endian": lambda p, it: write_tiff(p, deep(it, 14), tile=None) and big_endian(p),
    "10 bits in planes": lambda p, it: write_ome(p, planes(deep(it, 10)), "CYX"),
    "an alpha page": lambda p, it: write_ome(p, planes(opaque(it)), "CYX"),
    "an unnamed sample": lambda p, it: write_tiff(p, opaque(it), extrasamples=["unspecified"]),
    "focal planes first": lambda p, it: write_ome(p, np.stack([planes(it), ~planes(it)]), "ZCYX"),
    "focal planes last": lambda p, it: write_ome(p, np.stack([planes(it), ~planes(it)], 1), "CZYX"),
    "two colour channels": lambda p, it: write_ome(p, np.stack([it, ~it]), "CYXS", "rgb"),
    "blue first": lambda p, it: write_ome(
        p, planes(it)[::-1], "CYX", Channel={"Name": ["Blue", "Green", "Red"]}
    ),
    "ImageJ's channels": write_imagej,
    "a preview first": write_after_a_preview,
}


def big_endian(path):
    scale = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
    tifffile.imwrite(path, tifffile.imread(path), byteorder=">", photometric="rgb", **scale)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_sample_layout_gives_the_plain_pixels(tmp_path, scene, layout):
    LAYOUTS[layout](tmp_path / "a.tif", scene)
    assert_reads_as(tmp_path / "a.tif", scene)


def test_small_images_of_such_layouts_are_true_too(tmp_path, scene):
    patch = scene[:300, :300]
    write_ome(tmp_path / "planes.tif", planes(patch), "CYX", tile=None)
    write_tiff(tmp_path / "12.tif", deep(patch, 12), tile=None)
    write_imagej(tmp_path / "imagej.tif", patch)
    (tmp_path / "12.png").write_bytes(imagecodecs.png_encode(deep(patch, 12)))
    for path in tmp_path.iterdir():
        assert difference(load_image(path), patch) < 1, path.name
        assert difference(load_image(path.read_bytes()), patch) < 1, path.name


def test_fluorescence_is_not_taken_for_colour_with_an_extra_plane(tmp_path, scene):
    write_ome(tmp_path / "a.tif", planes(np.dstack([~scene, ~scene[..., 0]])), "CYX")
    with pytest.raises(SlideError, match="4 channel"):
        open_slide(tmp_path / "a.tif")


def write_a_file_for_each_plane(folder, pixels, name="s_c{}.ome.tif"):
    uuid = "urn:uuid:0000000{}-0000-4000-8000-000000000000".format
    inner = "".join(f'<Channel ID="Channel:0:{c}" SamplesPerPixel="1"/>' for c in range(3))
    for c in range(3):
        link = f'<UUID FileName="{name.format(c)}">{uuid(c)}</UUID>'
        inner += f'<TiffData FirstC="{c}" IFD="0" PlaneCount="1">{link}</TiffData>'
    for c in range(3):
        header = (
            f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{uuid(c)}">'
            '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint8" '
            f'SizeX="{pixels.shape[1]}" SizeY="{pixels.shape[0]}" SizeC="3" SizeZ="1" SizeT="1" '
            f'PhysicalSizeX="0.5" PhysicalSizeY="0.5">{inner}</Pixels></Image></OME>'
        )
        options = {"description": header, "metadata": None, "compression": "zlib", **TILED}
        tifffile.imwrite(folder / f"s_c{c}.ome.tif", pixels[..., c], **options)


def test_a_file_for_each_plane_is_one_slide(tmp_path, scene):
    write_a_file_for_each_plane(tmp_path, scene)
    (source,) = discover([tmp_path]).sources
    assert (source.id, len(source.parts)) == ("s_c0", 3)
    for path in source.parts:
        assert_reads_as(path, scene)
    source.parts[1].unlink()
    found = discover([tmp_path])
    assert not found.sources
    assert all("multi-file OME-TIFF, which lacks s_c1" in it.reason for it in found.unreadable)


def test_a_header_leads_to_no_other_folder(tmp_path, scene):
    write_a_file_for_each_plane(tmp_path, scene, "../s_c{}.ome.tif")
    with pytest.raises(SlideError, match="in another folder"):
        load_image((tmp_path / "s_c0.ome.tif").read_bytes())


def test_a_sparse_tiff_has_openslides_origin(tmp_path, scene):
    tiles = [imagecodecs.jpeg8_encode(tile, subsampling="420") for tile in stored_tiles(scene, 240)]
    segments = [tile if at % 5 >= 2 and at >= 5 else b"" for at, tile in enumerate(tiles)]
    options = {"compression": "jpeg", "photometric": "ycbcr"}
    path = write_encoded(tmp_path / "a.tif", segments, scene.shape, 240, "generic", **options)
    theirs = openslide.OpenSlide(path).properties
    with open_slide(path, mpp=0.5) as slide:
        assert slide.origin_px == (480, 240)
        assert slide.origin_px == tuple(int(theirs[f"openslide.bounds-{axis}"]) for axis in "xy")


def write_zarr(path, pixels, version=2, inside="", bits=8):
    root = zarr.open_group(path, mode="w", zarr_format=version)
    group = root.create_group(inside) if inside else root
    axes = [{"name": "t"}, {"name": "c"}, {"name": "z"}]
    axes += [{"name": name, "type": "space", "unit": "nanometer"} for name in "yx"]
    datasets = []
    for down in (1, 4):
        level = planes(reduced(pixels, down) if bits == 8 else deep(reduced(pixels, down), bits))
        group.create_array(f"s{down}", data=level[None, :, None], chunks=(1, 1, 1, 256, 256))
        scale = {"type": "scale", "scale": [1, 1, 1, 500 * down, 500 * down]}
        datasets.append({"path": f"s{down}", "coordinateTransformations": [scale]})
    described = {"multiscales": [{"axes": axes, "datasets": datasets}]}
    group.attrs.update(described if version == 2 else {"ome": {"version": "0.5", **described}})
    return path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.ome.zarr", {}),
        ("a.zarr", {"version": 3}),
        ("a.zarr", {"inside": "0"}),
        ("a", {"bits": 12}),
    ],
)
def test_ome_zarr_is_one_slide_with_its_scale(tmp_path, scene, name, options):
    write_zarr(tmp_path / "one" / name, scene, **options)
    write_zarr(tmp_path / "two" / name, scene[::-1], **options)
    (one,), (two,) = (discover([tmp_path / folder]).sources for folder in ("one", "two"))
    assert (one.id, one.kind) == ("a", "slide") and digest_of(one) != digest_of(two)
    assert_reads_as(one.path, scene)


def test_chunks_that_zarr_did_not_store_are_background(tmp_path, scene):
    sparse = scene.copy()
    sparse[:256, :256] = 0
    with open_slide(write_zarr(tmp_path / "a.zarr", sparse)) as slide:
        assert (slide.read_region(0, 0, 256, 256, 256, 256) == 255).all()


def test_isyntax_levels_are_read_in_their_own_pixels(tmp_path, scene, monkeypatch):
    """No open tool writes the format, so the library's documented calls stand in for a file."""
    levels = [opaque(reduced(scene, down)) for down in (1, 2, 4)]
    slide = SimpleNamespace(
        level_dimensions=[level.shape[1::-1] for level in levels],
        level_downsamples=[1, 2, 4],
        mpp_x=0.5,
        mpp_y=0.5,
        read_region=lambda x, y, width, height, at: levels[at][
            y : y + height, x : x + width
        ].copy(),
        close=int,
    )
    isyntax = pytest.importorskip("isyntax")
    assert all(hasattr(isyntax.ISyntax, name) for name in vars(slide))
    monkeypatch.setattr(isyntax.ISyntax, "open", lambda _: slide)
    (tmp_path / "a.isyntax").write_bytes(b"<DataObject")
    assert_reads_as(tmp_path / "a.isyntax", scene)
    monkeypatch.setitem(sys.modules, "isyntax", None)
    with pytest.raises(SlideError, match="pip install pyisyntax"):
        open_slide(tmp_path / "a.isyntax")


def test_only_damage_is_called_damage(tmp_path, scene, monkeypatch):
    def cause(path, read=planned):
        with pytest.raises(SlideError) as caught:
            read(path)
        assert "damaged" not in str(caught.value)
        return str(caught.value)

    overwrite_tag(odd := write_tiff(tmp_path / "codec.tif", scene), "Compression", 34661)
    assert "of a kind that cannot be read" in cause(odd)
    assert "neither 8-bit" in cause(write_tiff(tmp_path / "float.tif", scene.astype("f4")))
    Image.fromarray(scene).save(tmp_path / "a.pdf")
    assert "not in a format" in cause(tmp_path / "a.pdf", load_image)
    (tmp_path / "dead.svs").symlink_to("unmounted/a.svs")
    assert "points nowhere" in cause(tmp_path / "dead.svs")

    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    sound = write_ome_tiff(tmp_path / "sound.tif", scene)
    monkeypatch.setattr(TiffLevel, "_stored", fail)
    assert "Input/output error" in cause(sound)


def test_dead_links_in_a_folder_are_named(tmp_path):
    for name in ("batch2", "batch.2024", "a.svs", "notes.txt"):
        (tmp_path / name).symlink_to(f"unmounted/{name}")
    reasons = {it.path.name: it.reason for it in discover([tmp_path]).unreadable}
    assert reasons.keys() == {"batch2", "batch.2024", "a.svs"}
    assert all("points nowhere" in reason for reason in reasons.values())
