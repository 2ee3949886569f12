"""What a release promises: its flags and routes, files that it stored, and its answers on them.

To record a release, run this file with that release first on `PYTHONPATH`:

    python -P tests/support/release.py tests/fixtures/releases/COMMIT

It uses only what the manual shows, so the tests can put the same questions to today's code.
"""

import json
import os
import shutil
import sys
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

import click
import numpy as np
import timm
import torch
from PIL import Image

import pathembed
from pathembed.cli.main import main
from pathembed.mil import network
from pathembed.serving.local import open_local
from pathembed.web.app import create_app
from tests.support.slides import tissue_image, tissue_texture, write_svs

FORMATS = Path(__file__).parents[1] / "fixtures/v1.zip"
PLAIN = (str, int, float, bool, type(None), tuple)


def flags_of(command=main, prefix="pathembed"):
    """Each command's flags and arguments, with their defaults."""
    flags = {
        f"{prefix} {flag}": repr(it.default) if isinstance(it.default, PLAIN) else None
        for it in command.params
        for flag in (*it.opts, *it.secondary_opts)
    }
    for name, child in command.commands.items() if isinstance(command, click.Group) else ():
        flags |= flags_of(child, f"{prefix} {name}")
    return flags


def routes_of(collection):
    """Each route with its parameters, and each field of a request or an answer."""
    schema = create_app(collection, repository="models").openapi()
    routes = [
        f"{method.upper()} {path} {name}".strip()
        for path, methods in schema["paths"].items()
        for method, route in methods.items()
        for name in ("", *(it["name"] for it in route.get("parameters", ())))
    ]
    fields = {
        f"field {name}"
        for model in schema["components"]["schemas"].values()
        for name in model.get("properties", ())
    }
    return sorted({*routes, *fields})


def store_files():
    """A checkpoint, its entry, a collection that the entry made, and a classifier."""
    rows = ["slide_id,case_id,grade,age"]
    for number in range(12):
        write_svs(Path(f"slides/s{number:02}.svs"), tissue_image(700, 500, number))
        rows.append(f"s{number:02},{number // 2:03},{'ab'[number // 2 % 2]},{40 + number}")
    Path("cases.csv").write_text("\n".join(rows))
    Image.fromarray(tissue_texture(64, 64, 99)).save("query.png")
    # Narrow networks keep the record small. A stored model holds its own sizes.
    network.REDUCED_DIM, network.ATTENTION_DIM = 16, 8
    options = {"channels": (8, 8, 8, 16), "layers": (1, 1, 1, 1)}
    start = torch.load(zipfile.Path(FORMATS, "checkpoint.pt").open("rb"))
    start["state_dict"] = timm.create_model("resnet18", num_classes=0, **options).state_dict()
    start["blueprint"]["options"] = options
    torch.save(start, "start.pt")
    small = {"init": "start.pt", "tile_px": 224, "input_px": 64}
    pathembed.train_encoder("slides", "run", **small, epochs=2, batch_size=8)
    Path("run/checkpoint.pt").rename("checkpoint.pt")
    pathembed.export_encoder(
        checkpoint=Path("checkpoint.pt"), repository=Path("models"), name="small"
    )
    options = {"mpp": 0.5, "tile_size": 224, "metadata": "cases.csv", "precision": "fp32"}
    pathembed.embed("slides", "atlas", encoder="models/small", **options)
    pathembed.train_mil("atlas", label="grade", out="classifier", folds=3, epochs=3)
    Path("start.pt").unlink()
    for spent in ("run", "slides", "atlas/models", "atlas/cache", "atlas/locks"):
        shutil.rmtree(spent, ignore_errors=True)


def stored():
    atlas = pathembed.open("atlas")
    return {
        it.slide_id: [it.case_id, it.metadata, tiles.coords.tolist(), tiles.features.tolist()]
        for it in pathembed.info("atlas").slides
        for tiles in [atlas.read(it.slide_id)]
    }


def searches():
    with pathembed.open("atlas", repository="models") as atlas:
        found = {
            "image": atlas.search("query.png", k=5),
            "filtered": atlas.search("query.png", k=3, by="case", where=["age>=44"], plain=True),
            "region": atlas.search(slide="s00", region=(224, 0, 224, 224), k=3, by="slide"),
        }
    return {
        name: [[it.slide_id, it.case_id, it.x, it.y, it.score] for it in results.hits]
        for name, results in found.items()
    }


def evaluation():
    figures = pathembed.evaluate("atlas", label="grade", by="tile").to_json()
    return [figures["mean_auc"], figures["mean_acc"]]


def scores():
    return {
        it.slide_id: dict(it.probabilities) for it in pathembed.score_slides("atlas", "classifier")
    }


def checkpoint():
    entry = pathembed.export_encoder(
        checkpoint=Path("checkpoint.pt"), repository=Path("again"), name="small"
    )
    with closing(open_local(entry, precision="fp32")) as encoder:
        vectors = encoder.encode(np.array(Image.open("query.png"))[None])
    return [entry.description.fingerprint, vectors.tolist()]


QUESTIONS = (stored, searches, evaluation, scores, checkpoint)


def record(name):
    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)
        store_files()
        answers = {question.__name__: question() for question in QUESTIONS}
        Path("answers.json").write_text(json.dumps(answers))
        interface = {"flags": flags_of(), "routes": routes_of("atlas")}
        Path("interface.json").write_text(json.dumps(interface, indent=1))
        shutil.rmtree("again")
        shutil.make_archive(str(name), "zip")


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
