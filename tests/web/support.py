"""A small embedded collection with awkward ids and values, and a server for it."""

import csv
import io
import json
import shutil
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import uvicorn
from click.testing import CliRunner
from fastapi.testclient import TestClient
from PIL import Image

from pathembed.cli.main import main
from pathembed.embedding.embed import embed
from pathembed.store.collection import Collection
from pathembed.store.records import SlideInfo
from pathembed.store.writer import writing
from pathembed.web.app import create_app
from tests.support.collections import tiles_of
from tests.support.models import tiny_entry
from tests.support.slides import tissue_image, tissue_texture, write_svs

MARKUP = '<img src=x onerror="throw 1">'
ODD_ID = f"../a&b #1?/{MARKUP}"
TOKEN = "a-token-for-the-tests"
BEARER = {"authorization": f"Bearer {TOKEN}"}
COLUMNS = ["slide_id", "case_id", "diagnosis", "site", "age", "ki67>20%"]
ROWS = [
    ["a", "case-1", "Wart", "lip", "34", "no"],
    ["b", "case-1", "Wart", "lip", "34", "no"],
    ["c", "case-2", "Cyst, dentigerous", "jaw", "51", "yes"],
    ["d", "case-3", "Wart", "palate", "68", "yes"],
    [ODD_ID, MARKUP, MARKUP, MARKUP, "7", "no"],
    ["e", "case-5", "", "jaw", "45", ""],
    ["f", "case-6", "Fibroma", "lip", "80", "no"],
    ["patch", "case-7", "Fibroma", "lip", "23", "no"],
]


@cache
def pixels_of(number):
    return tissue_image(1600, 1200, seed=number)


def tile_of(number, x=672, y=448):
    """One of the stored tiles of the slide in `ROWS[number]`."""
    return pixels_of(number)[y : y + 224, x : x + 224]


def encoded(pixels, format="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()


def files(*images, field="images"):
    contents = [it if isinstance(it, bytes) else encoded(it) for it in images]
    return [(field, (f"query-{at}.png", content)) for at, content in enumerate(contents)]


def eyepiece_photo():
    """A disc of radius 280 in the middle of 800 × 600 px."""
    inside = cv2.circle(np.zeros((600, 800), np.uint8), (400, 300), 280, 1, cv2.FILLED)
    return np.where(inside[..., None], tissue_texture(800, 600, seed=3), 6).astype(np.uint8)


@dataclass(frozen=True)
class Example:
    folder: Path
    repository: Path

    @classmethod
    def make(cls, folder):
        example = cls(folder, tiny_entry(folder / "models").path.parent)
        paths = [write_svs(folder / f"{at}.svs", pixels_of(at)) for at in range(len(ROWS) - 1)]
        paths.append(folder / "patch.png")
        paths[-1].write_bytes(encoded(tissue_texture(300, 300, seed=50)))
        with (folder / "table.csv").open("w", newline="") as table:
            rows = ([path, *row] for path, row in zip(paths, ROWS, strict=True))
            csv.writer(table).writerows([["path", *COLUMNS], *rows])
        example.embed(folder / "table.csv")
        return example

    @property
    def atlas(self):
        return self.folder / "atlas"

    def copy(self, folder):
        """Another collection of the same slide files."""
        shutil.copytree(self.atlas, folder / "atlas")
        return Example(folder, self.repository)

    def embed(self, inputs, failures=0):
        options = {"encoder": "tiny", "precision": "fp32", "workers": 1}
        report = embed(inputs, self.atlas, repository=self.repository, **options)
        assert len(report.failed) == failures

    def app(self, **options):
        return create_app(self.atlas, repository=self.repository, **{"token": TOKEN} | options)

    def client(self, address="http://127.0.0.1:8080", headers=BEARER, **options):
        """In process: nothing listens on `address`."""
        return TestClient(self.app(**options), address, headers=headers)

    def command(self, *words):
        """What a command prints with --json."""
        env = {
            "PATHEMBED_COLLECTION": str(self.atlas),
            "PATHEMBED_REPOSITORY": str(self.repository),
        }
        result = CliRunner().invoke(main, [*map(str, words), "--json"], env=env)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    def write_cohort(self, folder):
        """Enough bags of this recipe to train a classifier of `grade`."""
        collection = Collection(self.atlas)
        stored = [collection.read(slide).features for slide in collection.slides(["a", "c"])]
        with writing(folder, "test", collection.recipe) as writer:
            for at in range(16):
                # Only the mean is taken over, as copied tiles would make the bags duplicates.
                name, like = f"bag-{at}", stored[at % 2]
                noise = np.random.default_rng(at).normal(size=like.shape)
                bag = (like.mean(axis=0) + like.std() * noise).astype(np.float32)
                writer.add(
                    [SlideInfo(slide_id=name, case_id=name, kind="slide", tiles=len(bag))],
                    tiles_of(bag),
                    runtime="test",
                    precision="fp32",
                    metadata={
                        name: {
                            "grade": ("benign", "malignant")[at % 2],
                            "months": str(at + 1),
                            "died": "1",
                        }
                    },
                )


@contextmanager
def running(app, port=0):
    """Serve on a loopback port, by default a free one."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
    with socket.create_server(("127.0.0.1", port)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
