"""Time and peak memory of the whole `mil score` command on a bag of 100,000 × 1,024.

python benchmarks/mil_large_bag.py [--distill afs] [--keep DIR]

The model is a five-fold ensemble. Its weights do not matter here, so it trains for one epoch.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

ROWS, DIM = 100_000, 1024


def prepare(work, distill):
    import numpy as np

    from pathembed.mil.training import train_mil
    from pathembed.store.recipe import Origin
    from pathembed.store.records import SlideInfo, Tiles
    from pathembed.store.writer import writing

    random = np.random.default_rng(0)
    recipe = Origin(tool="clam", encoder="random").recipe(DIM)
    for folder, sizes in {"cohort": [8] * 20, "large": [ROWS]}.items():
        with writing(work / folder, "benchmark", recipe) as writer:
            for number, rows in enumerate(sizes):
                name = f"{folder}-{number}"
                writer.add(
                    [SlideInfo(slide_id=name, case_id=name, kind="imported", tiles=rows)],
                    Tiles(random.standard_normal((rows, DIM), np.float32), None, np.zeros(rows)),
                    runtime="benchmark",
                    precision="fp32",
                    metadata={name: {"label": "ab"[number % 2]}},
                )
    settings = {"distill": distill, "epochs": 1}
    train_mil(work / "cohort", label="label", out=work / distill, **settings)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--distill", default="afs")
    parser.add_argument("--keep", type=Path, help="keep the bag and the model here, and reuse them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = options.keep or Path(scratch)
        if not (work / options.distill).exists():
            # Elsewhere, as a child's peak memory starts from its parent's.
            child = get_context("spawn").Process(target=prepare, args=(work, options.distill))
            child.start()
            child.join()
        command = [sys.executable, "-m", "pathembed", "mil", "score", work / options.distill]
        for _ in range(3):
            started = time.monotonic()
            scoring = subprocess.Popen([*command, "-c", work / "large"], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(scoring.pid, 0)
            if status:
                raise SystemExit("Scoring failed.")
            print(f"{time.monotonic() - started:.2f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
