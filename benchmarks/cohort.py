"""Seconds and peak memory of `qc`, the map and the tissue classes, on a large made-up archive.

python benchmarks/cohort.py REAL_COLLECTION FOLDER [--slides 1000] [--tiles 10000] [--dim 384]
python benchmarks/cohort.py --focus SLIDE

The archive is that of archive_data.py. Its slides have made-up thumbnails and focus, as `embed`
would have left them, and two are rescans. Each step is a new process that reads from the disk.
With --focus, it gives the share of `embed` that goes into measuring, if the encoder costs nothing.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from archive_data import Archive, organ_of, store
from feeding import BLOCK_TILES, free_entry

import pathembed
from pathembed.slides.focus import focus_as_read
from pathembed.slides.geometry import Box
from pathembed.slides.images import encode_jpeg
from pathembed.slides.overview import Appearance, appearance_of, read_overview
from pathembed.slides.planning import plan_slide
from pathembed.slides.reading import read_tiles, split_blocks
from pathembed.slides.slide import open_slide
from pathembed.slides.tiling import Tiling
from pathembed.slides.tissue import detect
from pathembed.store.collection import Collection
from pathembed.store.measures import Measures, write_measures

RESCANS = {1: 0, 31: 30}
STEPS = {
    "qc": "print(p.qc(c, batch='hospital', label='organ', html=c + '.html').duplicates)",
    "map of slides": "p.open(c).map('slides')",
    "map of tiles": "p.open(c).map('tiles')",
    "tissue train": "p.train_tissue(c, label='organ', out=c + '-model')",
    "tissue map": "p.map_tissue(c, c + '-model', csv=c + '.csv')",
    "reading the files": "[open(it, 'rb').read() and 0 for it in glob(c + '/features/*')]",
}


def thumbnail(number):
    random = np.random.default_rng(RESCANS.get(number, number))
    shape, grain = (cv2.resize(random.normal(size=(it, it)), (512, 512)) for it in (6, 150))
    grey = np.pad(np.where(shape > -0.3, 160 + 30 * grain, 243)[40:-40, 40:-40], 40, "maximum")
    pixels = np.dstack([grey.clip(0, 243).astype(np.uint8)] * 3)
    return encode_jpeg(np.ascontiguousarray(np.rot90(pixels, int(number in RESCANS))))


def build(options):
    archive = Archive([options.real], options.dim)

    def slides():
        for at in range(options.slides):
            organ = organ_of(at, options.slides)
            vectors = archive.slide(RESCANS.get(at, at), options.tiles, organ)
            vectors += np.float32(0.01 * (at in RESCANS))
            yield f"{at:05}", vectors, {"organ": f"organ {organ}", "hospital": f"h{at % 7}"}

    store(options.folder, options.dim, slides())
    collection, focus = Collection(options.folder), np.full(options.tiles, 0.5, np.float32)
    for at, slide in enumerate(collection.slides()):
        seen = Appearance(120, 0, 0.3, thumbnail(at), Box(0, 0, 30_000, 30_000))
        write_measures(collection, slide, Measures(seen, focus))


def forget(collection):
    shutil.rmtree(collection.cache_folder, ignore_errors=True)
    for path in collection.features_folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_steps(folder):
    for name, code in STEPS.items():
        forget(Collection(folder))
        start = "import sys, pathembed as p; from glob import glob; c = sys.argv[1]; "
        started = time.perf_counter()
        child = subprocess.Popen([sys.executable, "-c", start + code, folder])
        _, status, used = os.wait4(child.pid, 0)
        if status:
            raise SystemExit(f"{name} failed.")
        print(f"{name}: {time.perf_counter() - started:.1f} s, {used.ru_maxrss / 1e6:.2f} GB")


def processor_seconds():
    users = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(it.ru_utime + it.ru_stime for it in users)


def time_focus(path):
    """In processor time, as the difference between two runs would be lost in their noise."""
    with tempfile.TemporaryDirectory() as folder:
        entry, started = free_entry(Path(folder, "models")), processor_seconds()
        options = {"repository": entry.path.parent, "precision": "fp32", "index": False}
        report = pathembed.embed(path, Path(folder, "atlas"), encoder="free", **options)
        whole, tiling = (
            processor_seconds() - started,
            Collection(Path(folder, "atlas")).recipe.tiling,
        )
    room = np.empty((BLOCK_TILES, 224, 224, 3), np.uint8)
    with open_slide(path) as slide:
        tiles, overview = plan_slide(slide, tiling or Tiling()).tiles, read_overview(slide)
        found, started = detect(overview.pixels, overview.mpp), time.thread_time()
        appearance_of(overview, found)
        appearance, focus = time.thread_time() - started, 0
        for rows in split_blocks(tiles, BLOCK_TILES):
            read_tiles(slide, tiles[rows], pixels := room[: len(tiles[rows])])
            started = time.thread_time()
            focus_as_read(slide, tiles[rows], pixels)
            focus += time.thread_time() - started
    print(
        f"{report.tiles} tiles in {whole:.1f} s of processor time: focus {focus / whole:.1%}, "
        f"thumbnail and stain {appearance / whole:.1%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("real", nargs="?", type=Path)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--slides", type=int, default=1000)
    parser.add_argument("--tiles", type=int, default=10_000)
    parser.add_argument("--dim", type=int, default=384)
    parser.add_argument("--focus", type=Path, metavar="SLIDE")
    options = parser.parse_args()
    if options.focus:
        return time_focus(options.focus)
    if not options.folder:
        parser.error("Give a real collection and a folder, or --focus.")
    if not Collection.exists(options.folder):
        build(options)
    return time_steps(options.folder)


if __name__ == "__main__":
    main()
