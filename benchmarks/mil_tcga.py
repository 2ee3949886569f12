"""Import HIPT's TCGA lung bags, then cross-validate LUAD against LUSC with the defaults.

python benchmarks/mil_tcga.py FOLDER [--shuffled] [--group none] [--seed 0] [--keep DIR]

FOLDER holds pt_files/ and labels.csv. --shuffled deals the cases' labels out at random.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LABEL = "oncotree_code"


def run(*arguments):
    started = time.monotonic()
    command = [sys.executable, "-m", "pathembed", *map(str, arguments), "--json"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(printed), time.monotonic() - started


def shuffle_labels(source, target):
    with source.open(newline="") as file:
        rows = list(csv.DictReader(file))
    by_case = {row["case_id"]: row[LABEL] for row in rows}
    labels = random.Random(0).sample(list(by_case.values()), len(by_case))
    dealt = dict(zip(by_case, labels, strict=True))
    with target.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(row | {LABEL: dealt[row["case_id"]]} for row in rows)
    return target


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shuffled", action="store_true")
    parser.add_argument("--group")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="keep the collection and the model here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work, table = options.keep or Path(scratch), options.folder / "labels.csv"
        if options.shuffled:
            table = shuffle_labels(table, Path(scratch, "labels.csv"))
        collection, folds = ("-c", work / "collection"), ("--seed", options.seed)
        imported, import_s = run("import", options.folder, *collection, "--metadata", table)
        if options.group:
            folds += ("--group", options.group)
        result, train_s = run(
            "mil", "train", *collection, "--label", LABEL, *folds, "--out", work / "model"
        )
    print(f"Imported {imported['embedded']} bags in {import_s:.0f} s; trained in {train_s:.0f} s.")
    for title in ("slide model", "network", "baseline", "gain"):
        scores = result.get(title, result)
        cells = (
            f"{name} {scores[name]:.3f} ({low:.3f} to {high:.3f})"
            for name, (low, high) in scores["intervals"].items()
        )
        print(f"{title}: {', '.join(cells)}")
    print("The folds chose:", *(fold["chosen"] for fold in result["folds"]))


if __name__ == "__main__":
    main()
