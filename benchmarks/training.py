"""Train on Kather et al.'s slides 01-06 without labels, and query with 07-10.

python benchmarks/training.py KATHER_FOLDER WORK_FOLDER [--size 64] [--epochs 6] [--precision bf16]

Every run uses `--preset adapt`. Queries are clean, re-stained by the model that PathMoCo itself
uses (H 0.5, E 1.2), and tinted by a gamma for each channel, which no method's augmentation makes.
"""

import argparse
import csv
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from pathembed.embedding.embed import embed
from pathembed.export.checkpoint import write_checkpoint
from pathembed.export.encoder import export_encoder
from pathembed.export.loading import load_source
from pathembed.export.sources import resolve
from pathembed.retrieval.evaluation import evaluate
from pathembed.slides.images import load_image
from pathembed.tables.reading import read_table
from pathembed.tables.writing import write_csv
from pathembed.training.probe import probe
from pathembed.training.stain import fit_stain, stain_sample
from pathembed.training.train import train_encoder
from pathembed.training.views import Stains, reconstruct

RUNS = {
    "start": None,
    "mocov3": {"method": "mocov3"},
    "mocov3-traditional": {"method": "mocov3", "stain_preset": "traditional"},
    "pathmoco": {"method": "pathmoco"},
    "simclr": {"method": "simclr"},
    "tico": {"method": "tico"},
}
QUERIES = ("clean", "restained", "tinted")
COLUMNS = ("path", "case_id", "label")


def changed_tiles(tiles):
    stains = Stains.of([fit_stain(np.concatenate([stain_sample(tile) for tile in tiles]))])
    planes = torch.from_numpy(tiles).permute(0, 3, 1, 2).float().contiguous()
    restained = reconstruct(planes, stains, torch.tensor([[0.5, 1.2]]))
    return {
        "clean": tiles,
        "restained": restained.permute(0, 2, 3, 1).byte().numpy(),
        "tinted": (255 * (tiles / 255) ** (1.5, 0.7, 0.6)).astype(np.uint8),
    }


def write_tables(kather, work):
    rows = read_table(kather / "metadata.csv", needs=("path",)).rows
    cases = sorted({row["case_id"] for row in rows})
    tables = {name: [] for name in QUERIES}
    for case in cases[6:]:
        own = [row for row in rows if row["case_id"] == case]
        tiles = np.stack([load_image(kather / row["path"]) for row in own])
        for name, changed in changed_tiles(tiles).items():
            (work / name).mkdir(parents=True, exist_ok=True)
            for number, (row, tile) in enumerate(zip(own, changed, strict=True)):
                path = f"{name}/{case}-{number}.png"
                Image.fromarray(tile).save(work / path, compress_level=1)
                tables[name].append([path, case, row["label"]])
    known = (row for row in rows if row["case_id"] in cases[:6])
    tables["atlas"] = [[kather / row["path"], row["case_id"], row["label"]] for row in known]
    for name, table in tables.items():
        write_csv(work / f"{name}.csv", COLUMNS, table)


def trained(name, options):
    """The checkpoint, and the share of its training that was spent waiting for data."""
    run = options.work / "runs" / name
    if RUNS[name] is None:
        start = replace(load_source(resolve("resnet18"))[0], input_px=options.size)
        write_checkpoint(run / "checkpoint.pt", start, {})
        return run / "checkpoint.pt", 0
    # All six slides are trained on, as the epoch count is fixed.
    common = {"preset": "adapt", "validation": 0, "input_px": options.size}
    common |= {"epochs": options.epochs, "seed": options.seed, "precision": options.precision}
    result = train_encoder(options.work / "atlas.csv", run, **common, **RUNS[name])
    with (run / "history.csv").open() as file:
        waits = [float(row["data_wait"]) for row in csv.DictReader(file)]
    return result.checkpoint, statistics.fmean(waits)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kather", type=lambda text: Path(text).absolute())
    parser.add_argument("work", type=Path)
    parser.add_argument("--size", type=int, default=64, help="the encoder's input in px")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    options = parser.parse_args()
    work = options.work
    if not (work / "atlas.csv").exists():
        write_tables(options.kather, work)
    for name in options.runs:
        checkpoint, waiting = trained(name, options)
        export_encoder(name, checkpoint=checkpoint, repository=work / "models")
        folders = {part: work / "collections" / name / part for part in ("atlas", *QUERIES)}
        for part, folder in folders.items():
            model = {"encoder": name, "repository": work / "models", "precision": "fp32"}
            embed(work / f"{part}.csv", folder, index=False, **model)
        for part in QUERIES:
            atlas, queries = folders["atlas"], folders[part]
            plain, default = (
                evaluate(atlas, queries=queries, by="tile", plain=is_plain).overall.mean_acc
                for is_plain in (True, False)
            )
            accuracy = probe(atlas, "label", test=queries).balanced_accuracy
            print(
                f"{name}, {part}: Mean-Acc {default:.2f} (plain {plain:.2f}), probe {accuracy:.3f}"
            )
        print(f"{name}: {waiting:.1%} of training waited for data", flush=True)


if __name__ == "__main__":
    main()
