"""How often a consult is right, wrong or silent: for new patients, stains, organs and hospitals.

python benchmarks/consult.py DATA WORK [--queries 120] [--only STEP...]

DATA holds the folders kather2016, oral, organs, mitoses and tcga-lung. The collections are kept in
WORK. The method was chosen on Kather and oral, and the other three had no part in that.
"""

import argparse
import io
import logging
import time
from pathlib import Path

import consult_data
import numpy as np
from PIL import Image
from retrieval_photos import photograph
from training import changed_tiles

import pathembed
from pathembed.retrieval.evaluation_results import figure, suggestion_lines
from pathembed.slides.images import load_image

STEPS = ("kather", "oral", "four-organs", "mitoses", "missing", "hospitals", "confounded")
ATLAS_ORGANS = ["lung", "breast", "kidney", "prostate"]
CHANGED_CASES = 10


def compressed(tile):
    Image.fromarray(tile).save(file := io.BytesIO(), "JPEG", quality=30)
    return file.getvalue()


def changed(tiles):
    """None of these changes is among those that a consult learns from."""
    return changed_tiles(tiles) | {
        "JPEG at quality 30": list(map(compressed, tiles)),
        "photographed": [photograph(tile, seed) for seed, tile in enumerate(tiles)],
    }


def report(name, answers, truths):
    answered = [(it.suggestions, truth) for it, truth in zip(answers, truths, strict=True)]
    answered = [(suggested, truth) for suggested, truth in answered if suggested]
    familiar, share = np.mean([it.familiar for it in answers]), len(answered) / len(answers)
    line = f"  {name}: of {len(answers)}, {familiar:.0%} are familiar and {share:.0%} answered"
    if answered and any(truths):
        right = np.mean([suggested[0].label == truth for suggested, truth in answered])
        sure = np.mean([suggested[0].probability for suggested, _ in answered])
        held = np.mean([truth in {it.label for it in suggested} for suggested, truth in answered])
        line += f"; right {right:.0%} at a probability of {sure:.0%}; listed {held:.0%}"
    print(line, flush=True)


def try_atlas(folder, table, strangers, count, group=None):
    print(folder.name)
    for line in suggestion_lines(pathembed.evaluate(folder, by="tile", group=group)):
        print(f"  {line}")
    table = table[table["label"] != "empty"]
    cases = table["case_id"].drop_duplicates().sample(frac=1, random_state=0)
    cases = cases[: max(CHANGED_CASES, round(count * len(cases) / len(table)))]
    chosen = table[table["case_id"].isin(cases)].sample(frac=1, random_state=0)[:count]
    answers, truths = {}, []
    with pathembed.open(folder) as atlas:
        for case, rows in chosen.groupby("case_id"):
            truths += list(rows["label"])
            tiles = np.stack([load_image(Path(path)) for path in rows["path"]])
            for name, images in changed(tiles).items():
                options = {"where": f"case_id!={case}", "group": group, "exact": True}
                answers.setdefault(name, []).extend(atlas.consult(it, **options) for it in images)
        for name, found in answers.items():
            report(name, found, truths)
        for name, rows in strangers.items():
            paths = rows["path"].sample(frac=1, random_state=0)[:count]
            tiles = [load_image(Path(path)) for path in paths]
            photos = [photograph(tile, seed) for seed, tile in enumerate(tiles[::2])]
            for kind, images in (("", tiles), (", photographed", photos)):
                found = [atlas.consult(image, group=group, exact=True) for image in images]
                report(name + kind, found, [None] * len(found))


def try_missing(folder, table):
    """Leave each diagnosis out of the atlas in turn, and query with it."""
    named = {}
    for label in sorted(set(table["label"]) - {"empty"}):
        found = pathembed.evaluate(folder, queries=folder, where=f"label!={label}", by="tile")
        named[label] = found.suggestions["unknown"].wrong
    each = ", ".join(f"{label} {share:.0%}" for label, share in named.items())
    print(f"{folder.name}: {np.mean(list(named.values())):.0%} are named as another ({each})")


def try_hospitals(folder, label, across):
    print(f"{folder.name}, by {across}")
    for name, options in (
        ("Only cases held out", {"group": "none"}),
        ("Held out, but not learnt about", {"across": across, "group": "none"}),
        ("Held out", {"across": across}),
    ):
        start = time.perf_counter()
        found = pathembed.evaluate(folder, label=label, by="tile", **options)
        took = time.perf_counter() - start
        print(f"  {name}: Mean-Acc {figure(found.overall, 'mean_acc')}, in {took:.0f} s")
        for line in suggestion_lines(found):
            print(f"    {line}", flush=True)
    effect = pathembed.qc(folder, batch=across, label=label).batch
    print(f"  {effect.verdict}")


def try_confounded(folder, table):
    """Learn normal from one scanner and atypical from another, and query with the other pairs."""
    first, second = (table["scanner"] == name for name in ("Aperio CS2", "Hamamatsu S360"))
    usual = np.where(table["label"] == "normal", first, second)
    crossed = table[(first | second) & ~usual]
    for exceptions in (0, 3):
        learnt = crossed.groupby("label")["case_id"].unique().map(lambda it, n=exceptions: it[:n])
        extra = table.index.isin(crossed.index[crossed["case_id"].isin(learnt.explode())])
        labels = table.assign(taught=table["label"].where(usual | extra))[["path", "taught"]]
        pathembed.update_metadata(folder, labels)
        queries = crossed[~crossed["case_id"].isin(learnt.explode())]
        for group in ("none", "scanner"):
            found = pathembed.evaluate(
                folder, label="taught", queries=queries, group=group, by="tile"
            )
            print(f"{exceptions} cases against the rule, --group {group}:", end=" ")
            print(*suggestion_lines(found), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--queries", type=int, default=100, help="of each changed or other kind")
    parser.add_argument("--only", nargs="+", choices=STEPS, default=STEPS)
    options = parser.parse_args()
    data, work, count = options.data.absolute(), options.work.absolute(), options.queries
    logging.basicConfig(level=logging.ERROR)
    small, middle, large = (
        consult_data.organs(data / "organs", work, px) for px in (128, 296, 448)
    )
    tables = {
        "kather": consult_data.patches(data / "kather2016"),
        "oral": consult_data.oral(data / "oral"),
        "four-organs": large[large["label"].isin(ATLAS_ORGANS)],
        "mitoses": consult_data.patches(data / "mitoses"),
    }
    folders = {name: consult_data.collection(table, work / name) for name, table in tables.items()}
    others = {"Kather": tables["kather"].query("label != 'empty'"), "oral": tables["oral"]}
    strangers = {
        "kather": {
            "oral": others["oral"],
            "TCGA organs": large.query("label != 'colon'"),
            "TCGA organs at the atlas's scale": middle.query("label != 'colon'"),
            "TCGA colon at the atlas's scale": middle.query("label == 'colon'"),
        },
        "oral": {"Kather": others["Kather"], "TCGA organs": large},
        "four-organs": others | {"TCGA organs": large[~large["label"].isin(ATLAS_ORGANS)]},
        "mitoses": others
        | {
            "TCGA organs": large.query("label != 'breast'"),
            "TCGA organs at the atlas's scale": small.query("label != 'breast'"),
        },
    }
    for name in (name for name in tables if name in options.only):
        group = "scanner" if "scanner" in tables[name] else None
        try_atlas(folders[name], tables[name], strangers[name], count, group)
    if "missing" in options.only:
        try_missing(folders["kather"], tables["kather"])
    if "hospitals" in options.only:
        try_hospitals(folders["mitoses"], "label", "scanner")
        try_hospitals(consult_data.lung(data / "tcga-lung", work), "oncotree_code", "hospital")
    if "confounded" in options.only:
        try_confounded(folders["mitoses"], tables["mitoses"])


if __name__ == "__main__":
    main()
