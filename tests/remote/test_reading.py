"""Every format gives the same pixels from a bucket as from a disk, for few bytes."""

from functools import partial

import numpy as np
import pytest
import tifffile

from pathembed.errors import RemoteError, SlideError
from pathembed.remote.locations import locate
from pathembed.slides.planning import plan_slide
from pathembed.slides.reading import read_tiles
from pathembed.slides.slide import open_slide
from pathembed.slides.tiling import Tiling
from tests.slides.test_slide import CONTAINERS
from tests.support import slide_formats
from tests.support.remote import staged_slides
from tests.support.slides import tissue_image, write_svs

pytestmark = pytest.mark.isolated
PIXELS = tissue_image(2416, 1904)


def write_rewritten(rewrite, path, pixels):
    rewrite(slide_formats.write_dicom(path, pixels)[0])
    return path


def write_with_a_missing_tile(path, pixels):
    write_svs(path, pixels)
    with tifffile.TiffFile(path) as tiff:
        counts = tiff.pages.first.databytecounts
    slide_formats.overwrite_tag(path, "TileByteCounts", (*counts[:40], 0, *counts[41:]))
    return path


WHOLE = ("raw.tiff", "planar-raw.tiff", "hamamatsu.vms", "plain.png")
OTHERS = {
    "philips.tiff": slide_formats.write_philips,
    "sparse": partial(write_rewritten, slide_formats.make_sparse),
    "concatenated": partial(write_rewritten, slide_formats.concatenate),
}
WHOLE_OTHERS = {
    "leica.scn": partial(slide_formats.write_scn, origin_px=(512, 256)),
    "zeiss.czi": lambda path, pixels: slide_formats.write_czi(path, [((0, 0), [pixels])]),
    "holed.svs": write_with_a_missing_tile,
    "no-table": partial(write_rewritten, partial(slide_formats.encapsulate_again, has_bot=False)),
}
WRITERS = {name: write for name, (write, *_) in CONTAINERS.items()} | OTHERS | WHOLE_OTHERS


def seen_by(slide):
    """The reader, the tiles and their pixels at two scales, and so from two levels."""
    seen = [slide.reader, slide.mpp, slide.bounds]
    for mpp in (0.5, 2.2):
        plan = plan_slide(slide, Tiling(mpp=mpp, tile_px=112)).tiles[:40]
        read_tiles(slide, plan, tiles := np.empty((len(plan), 112, 112, 3), np.uint8))
        seen += [plan.coords.tolist(), tiles.tobytes()]
    return seen


# One of each way of fetching. `make test-slow` has the others.
QUICK = (
    "jpeg.svs",
    "33003.svs",
    "channels.ome.tiff",
    "raw.tiff",
    "hamamatsu.vms",
    "dicom",
    *OTHERS,
)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in WRITERS],
)
def test_every_container_gives_the_pixels_of_the_local_file(tmp_path, put, relay, name):
    (folder := tmp_path / "disk").mkdir()
    path = WRITERS[name](folder / name, PIXELS)
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    opener = partial(open_slide, fallback_mpp=0.5)
    with opener(path) as local, opener(f"{put(folder)}/{name}") as remote:
        patch = 1200, 900, 200, 200, 200, 200
        assert np.array_equal(remote.read_region(*patch), local.read_region(*patch))
        is_whole = name in (*WHOLE, *WHOLE_OTHERS)
        assert (relay.bytes_sent() > 0.7 * size) == is_whole
        assert seen_by(remote) == seen_by(local)
        assert relay.bytes_sent() < 1.1 * size + 50_000


@pytest.mark.parametrize(
    "name",
    ["cmu-1-small-region.svs", "dicom-cmu"],
)
def test_real_slides(shared_data, put, name):
    path = shared_data / "slides" / name
    with open_slide(path, mpp=0.5) as local, open_slide(put(path), mpp=0.5) as remote:
        assert seen_by(remote) == seen_by(local)


def test_a_message_names_the_address_and_not_the_copy(tmp_path, put):
    grey = slide_formats.write_tiff(tmp_path / "a.tif", PIXELS[..., 0], photometric="minisblack")
    with pytest.raises(SlideError, match=f"^{put(grey)} has 1 channel"):
        open_slide(put(grey))
    (tmp_path / "empty.svs").touch()
    with pytest.raises(SlideError, match=r"^s3://.*empty.svs is empty"):
        open_slide(put(tmp_path / "empty.svs"))


@pytest.mark.parametrize("name", ["jpeg.svs", "33003.svs", "rgb.ome.tiff", "dicom"])
def test_no_failed_request_goes_unnoticed(tmp_path, put, relay, name):
    """tifffile and wsidicom pass over what they cannot read, such as a level or a tag."""
    path = WRITERS[name](tmp_path / name, PIXELS[:1200, :1600])
    address, region = put(path), (0, 0, 1600, 1200, 400, 300)

    def read(place):
        with open_slide(place) as slide:
            return slide.mpp, slide.read_region(*region).tobytes()

    assert read(address) == read(path)
    relay.requests.clear()
    read(address)
    outcomes = []
    for failing in range(len(relay.requests)):
        turns = iter(range(10_000))
        relay.fault = lambda _, turns=turns, failing=failing: (
            403 if next(turns) == failing else None
        )
        try:
            outcomes.append(read(address) == read(path))
        except RemoteError as error:
            outcomes.append("403 Forbidden" in str(error))
    assert all(outcomes) and len(outcomes) >= 3


def test_an_object_that_is_replaced_is_not_mixed_with_the_old_one(slides, tmp_path, put):
    content = bytearray((slides / "a.svs").read_bytes())
    with open_slide(put(slides / "a.svs")) as slide:
        content[-1] ^= 1
        (tmp_path / "a.svs").write_bytes(content)
        put(tmp_path / "a.svs")
        with pytest.raises(RemoteError, match="has changed while it was being read"):
            slide.read_region(0, 0, 2000, 1500, 2000, 1500)


def test_many_small_reads_fetch_a_long_header_once(tmp_path, put, relay):
    (tmp_path / "long").write_bytes(content := np.random.default_rng(0).bytes(20 << 20))
    with locate(put(tmp_path / "long")).open("rb") as file:
        assert b"".join(iter(partial(file.read, 1000), b"")) == content
    assert relay.bytes_sent() == len(content) and len(relay.requests) < 30


def test_the_staging_cache_has_a_limit(tmp_path, put, relay, monkeypatch):
    path = WRITERS["leica.scn"](tmp_path / "a.scn", PIXELS)
    monkeypatch.setenv("PATHEMBED_STAGING_GB", f"{1.5 * path.stat().st_size / 1e9:f}")
    with open_slide(address := put(path)):
        assert staged_slides()[0].stat().st_mode & 0o077 == 0
        with pytest.raises(SlideError, match="no room beside the open slides"):
            open_slide(address)
    open_slide(address).close()
    relay.requests.clear()
    monkeypatch.setenv("PATHEMBED_STAGING_GB", "0.0001")
    with pytest.raises(SlideError, match=r"more than the limit.*PATHEMBED_STAGING_GB"):
        open_slide(address)
    assert relay.bytes_sent() < 20_000
