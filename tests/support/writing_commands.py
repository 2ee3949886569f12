"""Every command that writes, on a small folder, and what each leaves there."""

import json
import shutil

import h5py
from PIL import Image

import pathembed
from pathembed.export.repository.entry import list_entries
from pathembed.store.collection import Collection
from tests.support.cohorts import needle_cohort
from tests.support.collections import random_bags
from tests.support.models import tiny_entry
from tests.support.slides import tissue_image, tissue_texture, write_svs
from tests.support.states import state_of

EMBED = "--encoder models/tiny --precision fp32 --metadata cases.csv"
TRAIN = "mil train -c cohort --label grade --folds 2 --epochs 1 --out classifier"
COMMANDS = {
    "embed": f"embed south -c north.atlas {EMBED}",
    "shard": f"embed north south --shard 0/1 -c north.atlas {EMBED}",
    "import": "import bags -c imported --metadata cases.csv",
    "merge": "merge south.atlas -c north.atlas",
    "remove": "remove n0 n0.png -c north.atlas",
    "reindex": "reindex -c north.atlas",
    "relink": "relink moved -c north.atlas",
    "metadata": "metadata grades.csv -c north.atlas",
    "dump": "dump out -c north.atlas --format clam-h5",
    "mil train": f"{TRAIN} --seed 1 --overwrite",
    "export": "export tiny --precision int8 --calibrate north --repository models",
    "export over": "export other/tiny/1/model.onnx --repository models --overwrite",
}


def prepare(root, *, index):
    """Make in `root` all that the commands need."""
    encoder = tiny_entry(root / "models").path
    tiny_entry(root / "other", seed=1)
    rows = ["slide_id,case_id,grade", "b0,bag,9"]
    for offset, name in enumerate(("north", "south")):
        for number in range(2):
            seed, stem = 2 * offset + number, f"{name[0]}{number}"
            write_svs(root / name / f"{stem}.svs", tissue_image(700, 700, seed))
            Image.fromarray(tissue_texture(64, 64, seed)).save(root / name / f"{stem}.png")
            rows += [f"{stem},case{seed},{seed}", f"{stem}.png,case{seed},{seed}"]
        (root / "cases.csv").write_text("\n".join(rows))
        options = {"encoder": encoder, "precision": "fp32", "metadata": root / "cases.csv"}
        pathembed.embed(root / name, root / f"{name}.atlas", index=index, **options)
    (root / "north/n1.svs").touch()
    shutil.copytree(root / "north", root / "moved")
    (root / "grades.csv").write_text("slide_id,grade\nn0,high\nn1,low\n")
    (root / "bags").mkdir()
    for name, bag in random_bags({"b0": 20, "b1": 21}).items():
        with h5py.File(root / f"bags/{name}.h5", "w") as file:
            file["features"] = bag
    needle_cohort(root / "cohort", cases=8)
    pathembed.train_mil(root / "cohort", label="grade", folds=2, epochs=1, out=root / "classifier")


def outcome(root):
    """All that the commands change, less what differs from run to run."""
    found = {"hidden": sorted(map(str, [*root.rglob("*.partial"), *root.rglob(".finished")]))}
    for folder in (root / "north.atlas", root / "imported"):
        if Collection.exists(folder):
            found[folder.name] = state_of(folder), [it.path for it in Collection(folder).slides()]
    for path in root.glob("out/h5_files/*"):
        with h5py.File(path) as file:
            found[path.name] = file["features"][()].tolist()
    for name in ("out/metadata.csv", "classifier/predictions.csv", "classifier/model/scorer.json"):
        found[name] = (root / name).exists() and (root / name).read_text()
    for entry in list_entries(root / "models"):
        entry.verify()
        found[entry.path.name] = entry.description.fingerprint
    return json.loads(json.dumps(found, default=str))
