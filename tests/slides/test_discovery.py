import os

import numpy as np
import pytest
from PIL import Image

from pathembed.errors import SlideError
from pathembed.slides.digests import digest_of
from pathembed.slides.discovery import discover, source_at
from pathembed.support import files
from pathembed.support.file_names import strip_slide_extension
from tests.support.slide_formats import write_dicom, write_tiff, write_vms


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"x")


def ids(*inputs):
    return [source.id for source in discover(inputs).sources]


def test_odd_names_are_all_kept_and_litter_is_not(tmp_path, caplog):
    touch(tmp_path, "a.1.svs", "a.2.svs", "B.SVS", "p1/s.svs", "p2/s.svs", "é 1.svs", "007.svs")
    touch(tmp_path, "._a.svs", ".DS_Store", "__MACOSX/a.svs", "notes.csv", "a.1.xml", "README")
    touch(tmp_path, "out/catalogue.sqlite", "out/pictures/a.jpg")
    assert ids(tmp_path) == ["007", "B", "a.1", "a.2", "p1/s", "p2/s", "é 1"]
    assert discover([tmp_path]).unreadable == []
    assert "p1/s, p2/s" in caplog.text


def test_ids_stay_unique_across_extensions_and_inputs(tmp_path):
    touch(tmp_path, "x/a.svs", "x/a.ndpi", "y/b.svs", "z/b.svs")
    assert ids(*(tmp_path / name for name in "xyz")) == ["a.ndpi", "a.svs", "y/b", "z/b"]


def test_a_file_given_twice_and_a_loop_of_links_count_once(tmp_path):
    touch(tmp_path, "d/a.svs")
    (tmp_path / "d/loop").symlink_to(tmp_path)
    assert ids(tmp_path, tmp_path / "d/a.svs", tmp_path / "d") == ["a"]


def test_tiled_or_large_is_a_slide_and_the_rest_are_patches(tmp_path, scene):
    (tmp_path / "class").mkdir()
    write_tiff(tmp_path / "tiled.ome.tiff", scene)
    write_tiff(tmp_path / "class/strips.tif", scene, tile=None)
    Image.new("RGB", (4097, 8)).save(tmp_path / "large.png")
    Image.new("RGB", (4096, 8)).save(tmp_path / "class/small.png")
    assert {source.id: source.kind for source in discover([tmp_path]).sources} == {
        "tiled": "slide",
        "large": "slide",
        "class/strips.tif": "patch",
        "class/small.png": "patch",
    }


def test_a_slide_of_many_files_is_one_source(tmp_path, scene):
    touch(tmp_path, "m.mrxs", "m/Slidedat.ini", "m/Data0000.dat", "m/label.jpg")
    write_vms(tmp_path / "h.vms", scene)
    series = write_dicom(tmp_path / "case 1", scene, suffix="")
    found = discover([tmp_path])
    assert {it.id: len(it.parts) for it in found.sources} == {"case 1": 2, "h": 4, "m": 4}
    assert found.unreadable == []
    assert source_at(series[1]) == source_at(tmp_path / "case 1") == found.sources[0]
    assert ids(*series) == ["case 1"]


def test_series_that_share_a_folder_carry_their_uids(tmp_path, scene):
    first, _ = (write_dicom(tmp_path / "d", scene[:300, :300]) for _ in range(2))
    found = ids(tmp_path)
    assert len(found) == 2 and all(name.startswith("d_1.2.") for name in found)
    assert set(source_at(first[0]).parts) == set(first)
    with pytest.raises(SlideError, match="2 DICOM slide series"):
        source_at(tmp_path / "d")


def test_nothing_unreadable_is_passed_over(tmp_path):
    touch(tmp_path, "a.vsi", "_a_/stack1/frame.tif", "b.png", "c.dcm", "d.mrxs", "e.zarr/0/0")
    touch(tmp_path, os.fsdecode(b"caf\xe9.svs"))
    found = discover([tmp_path, tmp_path / "gone.svs"])
    reasons = {it.path.name: it.reason for it in found.unreadable}
    causes = {
        "a.vsi": "Olympus VSI",
        "b.png": "not an image",
        "c.dcm": "damaged",
        os.fsdecode(b"caf\xe9.svs"): "Rename",
        "d.mrxs": "data folder",
        "e.zarr": "Zarr",
        "gone.svs": "No such file",
    }
    assert found.sources == [] and reasons.keys() == causes.keys()
    assert all(cause in reasons[name] for name, cause in causes.items())


@pytest.mark.parametrize(
    ("name", "stem"),
    [("a.1.svs", "a.1"), ("a.1", "a.1"), ("b.OME.TIFF", "b"), ("1e3", "1e3"), (".svs", ".svs")],
)
def test_strip_slide_extension(name, stem):
    assert strip_slide_extension(name) == stem


@pytest.mark.parametrize("most_hashed_whole", [1 << 10, 1 << 30])
def test_slides_that_differ_only_between_the_samples_are_two(
    tmp_path, monkeypatch, most_hashed_whole
):
    monkeypatch.setattr(files, "_MOST_HASHED_WHOLE", most_hashed_whole)
    for name, shade in (("a", 90), ("b", 91), ("copy", 90)):
        pixels = np.full((2048, 2048, 3), 240, np.uint8)
        pixels[520:530, 260:270] = shade
        write_tiff(tmp_path / f"{name}.tif", pixels)
    a, b, copy = discover([tmp_path]).sources
    assert (earlier := files.sampled_digest(a.parts)) == files.sampled_digest(b.parts)
    assert digest_of(a) == digest_of(copy) and not files.is_same_digest(digest_of(a), digest_of(b))
    assert files.is_same_digest(earlier, digest_of(a))


def test_large_raw_tissue_is_not_taken_for_compressed(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MOST_HASHED_WHOLE", 0)
    pixels = np.cumsum(np.random.default_rng(0).integers(-9, 10, 1 << 23)).astype(np.uint8)
    pixels.tofile(path := tmp_path / "raw")
    before, pixels[100_000] = files.thorough_digest([path]), ~pixels[100_000]
    pixels.tofile(path)
    assert (after := files.thorough_digest([path])) != before
    assert files.comparable_digests([before, after]) == [before, after]
    assert len(set(files.comparable_digests([before, before[:32]]))) == 1
