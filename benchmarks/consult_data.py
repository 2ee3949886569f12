"""Labelled patches from public sets, as tables and collections, for consult.py."""

import re

import pandas as pd
from PIL import Image

import pathembed

# The organ of each TCGA source site in MoNuSeg.
SITES = {
    "lung": "18 21 38 44 49 50 69",
    "breast": "A7 AR E2 AC AO",
    "kidney": "B0 HE 2Z GL IZ",
    "prostate": "CH G9 EJ HC",
    "colon": "AY NH A6",
    "bladder": "DK G2 CU ZF",
    "stomach": "KB RD",
    "brain": "FG HT",
}
ORGAN_OF_SITE = {site: organ for organ, sites in SITES.items() for site in sites.split()}
PHOTOS_OF_A_CASE = 12


def patches(folder):
    table = pd.read_csv(folder / "metadata.csv", dtype=str)
    return table.assign(path=[str(folder / path) for path in table["path"]])


def oral(folder):
    """The set names no patients, so each run of photos with consecutive numbers stands for one."""
    table = patches(folder)
    parts = (re.fullmatch(r".*/(.+)_(\d+)\.jpg", path).groups() for path in table["path"])
    cases = [f"{series}_{int(number) // PHOTOS_OF_A_CASE}" for series, number in parts]
    return table.drop(columns="objective").assign(case_id=cases)


def organs(folder, work, side_px):
    """Nine tiles of each field, labelled by its organ. A pixel is 0.25 µm."""
    (out := work / f"organs-{side_px}").mkdir(parents=True, exist_ok=True)
    rows, starts = [], [step * (1000 - side_px) // 2 for step in range(3)]
    for field in patches(folder).itertuples():
        with Image.open(field.path) as image:
            for x, y in ((x, y) for x in starts for y in starts):
                if not (path := out / f"{field.case_id}_{x}_{y}.png").exists():
                    image.crop((x, y, x + side_px, y + side_px)).save(path, compress_level=1)
                rows.append((str(path), ORGAN_OF_SITE[field.hospital], field.case_id))
    return pd.DataFrame(rows, columns=["path", "label", "case_id"])


def collection(table, folder):
    pathembed.embed(table, folder, index=False)
    return folder


def lung(folder, work):
    if not (work / "lung").exists():
        pathembed.import_features(
            folder / "pt_files", work / "lung", metadata=folder / "labels.csv"
        )
    return work / "lung"
