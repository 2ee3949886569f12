"""Find bags that hold 1-5% tumour tiles, built from Kather et al. 2016, with each distillation.

python benchmarks/mil_needle.py COLLECTION [--distill afs maxs ...] [--seed 0]

COLLECTION is what `pathembed embed metadata.csv` made of the tiles, with `case_id` (the source
slide) and `label`. Training, validation and test bags come from different source slides.
"""

import argparse
import tempfile
from itertools import zip_longest
from pathlib import Path

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score

from pathembed.mil.scorer import Scorer
from pathembed.mil.settings import DISTILLATIONS
from pathembed.mil.training import train_mil
from pathembed.store.collection import Collection
from pathembed.store.means import slide_means
from pathembed.store.records import SlideInfo, Tiles
from pathembed.store.writer import writing
from pathembed.tables.writing import write_csv

TILES_PER_BAG = 100
# For each part: its source slides, in order of name, and its number of bags.
PARTS = {"train": (slice(0, 5), 200), "val": (slice(5, 7), 60), "test": (slice(7, 10), 300)}
# Complex stroma holds single tumour cells, so it is neither needle nor hay.
HAY = ("stroma", "lympho", "debris", "mucosa", "adipose")


def make_bags(collection, random):
    """For each part, its bags by name: their vectors, and which of them are tumour."""
    patches = collection.slides()
    features = slide_means(collection.snapshot())
    labels = np.array([patch.metadata["label"] for patch in patches])
    sources = np.array([patch.case_id for patch in patches])
    parts = {part: {} for part in PARTS}
    for part, (span, count) in PARTS.items():
        names = np.unique(sources)[span]
        for number in range(count):
            # Needles and hay share a source slide, so that its stain gives nothing away.
            own = sources == names[number // 2 % len(names)]
            needles = random.integers(1, 6) * TILES_PER_BAG // 100 * (number % 2)
            tumour, hay = (np.flatnonzero(own & np.isin(labels, it)) for it in (["tumor"], HAY))
            rows = [*random.choice(tumour, needles, replace=False)]
            rows += [*random.choice(hay, TILES_PER_BAG - needles, replace=False)]
            rows = random.permutation(rows)
            parts[part][f"{part}-{number}"] = features[rows], labels[rows] == "tumor"
    return parts


def store(parts, recipe, work):
    with writing(work / "bags", "benchmark", recipe) as writer:
        for bags in parts.values():
            for name, (features, is_tumour) in bags.items():
                writer.add(
                    [SlideInfo(slide_id=name, case_id=name, kind="imported", tiles=len(features))],
                    Tiles(features, None, np.zeros(len(features), int)),
                    runtime="benchmark",
                    precision="fp32",
                    metadata={name: {"label": "tumour" if is_tumour.any() else "normal"}},
                )
    write_csv(work / "splits_0.csv", list(parts), zip_longest(*parts.values()))


def tile_metrics(scorer, bags):
    """Means over the positive bags: tile AUC, average precision, and a tumour tile on top."""
    found = []
    for features, is_tumour in bags.values():
        if is_tumour.any():
            scores = scorer.score(features).tile_probabilities[:, scorer.positive_index]
            ranked = roc_auc_score(is_tumour, scores), average_precision_score(is_tumour, scores)
            found.append((*ranked, is_tumour[scores.argmax()]))
    return np.mean(found, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("collection", type=Collection)
    parser.add_argument("--distill", nargs="+", choices=DISTILLATIONS, default=DISTILLATIONS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    parts = make_bags(options.collection, np.random.default_rng(options.seed))
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        store(parts, options.collection.recipe, work)
        for distill in options.distill:
            settings = {"model": "dtfd", "distill": distill, "seed": options.seed}
            result = train_mil(
                work / "bags", label="label", splits=work, out=work / distill, **settings
            )
            auc, precision, on_top = tile_metrics(Scorer(work / distill), parts["test"])
            (fold,) = result.folds
            print(
                f"{distill}: slide AUC {result.metrics['auc']}, tile AUC {auc:.3f}, average "
                f"precision {precision:.3f}, top tile is tumour {on_top:.0%}, "
                f"epoch {fold.best_epoch} of {len(fold.history)}",
                flush=True,
            )
        print(f"baseline: slide AUC {result.baseline['auc']}")


if __name__ == "__main__":
    main()
