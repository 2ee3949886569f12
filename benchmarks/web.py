"""How long `pathembed ui` takes to answer with 100,000 tiles stored, and with 20 clients at once.

python benchmarks/web.py [--encoder dinov2-small] [--slides 100] [--keep DIR] [--prepare]

The encoder is real. It embeds 100 generated tiles, which are planted in the collection; the other
rows are noisy blends of those. An answer is right if it starts with the planted tile, and lists
the tiles that an exact scan lists.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import cv2
import httpx2
import numpy as np

from pathembed.export.encoder import ensure_exported
from pathembed.export.repository.entry import default_repository
from pathembed.export.repository.parity import tissue_like_tiles
from pathembed.serving.local import open_local
from pathembed.slides.tiling import Tiling
from pathembed.store.collection import Collection
from pathembed.store.index.updating import update_index
from pathembed.store.recipe import Recipe
from pathembed.store.records import SlideInfo, Tiles
from pathembed.store.writer import writing

TILES, PLANTED, CLIENTS, ROUNDS, REPEATS = 100_000, 100, 20, 3, 7
PATCHES_IN_FILE = 2000


def prepare(folder, encoder_name, slides):
    entry = ensure_exported(encoder_name, default_repository())
    model, random = entry.description, np.random.default_rng(0)
    with closing(open_local(entry, precision="fp32")) as encoder:
        real = encoder.encode(tissue_like_tiles(PLANTED, model.input_px))
    vectors = (random.dirichlet(np.full(PLANTED, 0.05), TILES) @ real).astype(np.float32)
    vectors += random.standard_normal(vectors.shape, np.float32) * real.std(axis=0) / 2
    vectors[:: TILES // PLANTED] = real
    recipe = Recipe(
        model.name, model.fingerprint, model.dim, model.source, model.revision, Tiling()
    )
    each, kind = TILES // slides, "patch" if slides == TILES else "slide"
    in_file = PATCHES_IN_FILE if kind == "patch" else each
    with writing(folder, "benchmark", recipe) as writer:
        for start in range(0, TILES, in_file):
            rows = np.arange(start, start + in_file)
            names = {f"slide-{row // each}": row // 2000 for row in rows[::each].tolist()}
            coords = np.stack([rows % each % 40, rows % each // 40], 1) * 224
            writer.add(
                [
                    SlideInfo(slide_id=name, case_id=f"case-{case}", kind=kind, tiles=each, mpp=0.5)
                    for name, case in names.items()
                ],
                Tiles(vectors[rows], coords, np.full(in_file, 224)),
                runtime="benchmark",
                precision="fp32",
                metadata={name: {"age": str(25 + case)} for name, case in names.items()},
            )
    update_index(Collection(folder))


def encoded(pixels, suffix):
    return cv2.imencode(suffix, pixels[..., ::-1])[1].tobytes()


def phone_photo(tiles):
    """12 megapixels, with an eyepiece's disc."""
    mosaic = np.vstack([np.hstack(tiles[row * 8 : row * 8 + 8]) for row in range(6)])
    disc = cv2.circle(np.zeros((3000, 4000), np.uint8), (2000, 1500), 1400, 1, cv2.FILLED)
    return encoded(cv2.resize(mosaic, (4000, 3000)) * disc[..., None], ".jpg")


def search(client, image=None, **form):
    started = time.perf_counter()
    response = client.post("api/search", files=image and {"images": image}, data=form)
    hits = response.raise_for_status().json()
    return [(hit["slide_id"], hit["x"], hit["y"]) for hit in hits], time.perf_counter() - started


def report(title, seconds):
    print(f"{title}: median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s")


def measure(client, tiles, slides):
    patches, photo = [encoded(tile, ".png") for tile in tiles], phone_photo(tiles)
    print(f"The first search: {search(client, patches[0])[1]:.2f} s")
    kinds = {
        "A patch, by tile": {"image": patches[1]},
        "A patch, by case": {"image": patches[2], "by": "case"},
        "A patch, by case, filtered": {"image": patches[3], "by": "case", "where": "age>=50"},
        "A 12-megapixel photo, by case": {"image": photo, "by": "case"},
        "The same, naming its objective": {"image": photo, "by": "case", "objective": 40},
        "A stored region, by case": {"slide": "slide-0", "region": "0,0,900,900", "by": "case"},
        "A patch, by tile, exact": {"image": patches[1], "exact": True},
    }
    for title, form in kinds.items():
        report(title, [search(client, **form)[1] for _ in range(REPEATS)])

    queries = patches[: CLIENTS * ROUNDS]
    started = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        answers = list(clients.map(lambda query: search(client, query), queries))
    rate = len(queries) / (time.perf_counter() - started)
    report(f"{CLIENTS} clients, {rate:.1f} searches/s", [seconds for _, seconds in answers])
    right = 0
    for at, (found, _) in enumerate(answers):
        slide, row = divmod(at * TILES // PLANTED, TILES // slides)
        planted = (f"slide-{slide}", row % 40 * 224, row // 40 * 224)
        right += found[0] == planted and found == search(client, queries[at], exact=True)[0]
    print(f"{right} of {len(answers)} answers are right, and none is an error.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--encoder", default="dinov2-small")
    parser.add_argument("--slides", type=int, default=100, help="100000 stores patch images")
    parser.add_argument("--keep", type=Path, help="keep the collection here, and reuse it")
    parser.add_argument("--prepare", action="store_true", help="only make the collection")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)) / f"{options.encoder}-{options.slides}"
        if not Collection.exists(folder):
            prepare(folder, options.encoder, options.slides)
        if options.prepare:
            return
        input_px = ensure_exported(options.encoder, default_repository()).description.input_px
        command = [sys.executable, "-m", "pathembed", "ui", "-c", folder, "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                link, token = server.stdout.readline().split()[1].split("?token=")
                with httpx2.Client(base_url=link, timeout=120, trust_env=False) as client:
                    client.headers["Authorization"] = f"Bearer {token}"
                    measure(client, tissue_like_tiles(PLANTED, input_px), options.slides)
                status = Path(f"/proc/{server.pid}/status").read_text()
                peak_kb = int(status.partition("VmHWM:")[2].split()[0])
                print(f"The server's peak memory: {peak_kb * 1024 / 1e9:.2f} GB")
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
