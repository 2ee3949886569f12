"""Earlier work is replaced only when that is asked for, or changes nothing."""

import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

import pathembed
from pathembed.errors import CollectionError, UsageError
from pathembed.export.repository.entry import copy_entry, list_entries, staging
from pathembed.mil.scorer import hospital_hash, patient_hashes, slide_hash
from tests.support.cohorts import needle_cohort
from tests.support.collections import make_collection, random_bags
from tests.support.damage import flip_vector
from tests.support.models import tiny_entry


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def check_replacing(folder, first, other):
    first()
    first()
    before = contents(folder)
    with pytest.raises(UsageError, match="overwrite"):
        other()
    assert contents(folder) == before
    other(overwrite=True)
    assert contents(folder) != before


def test_a_study(tmp_path, monkeypatch):
    cohort, out = needle_cohort(tmp_path / "cohort", cases=8).folder, tmp_path / "out"
    train = partial(pathembed.train_mil, cohort, label="grade", out=out, folds=2, epochs=1)
    check_replacing(out, train, partial(train, seed=1))
    monkeypatch.setattr("pathembed.mil.training.Bags", None)
    with pytest.raises(UsageError, match="overwrite"):
        train()


def test_the_model_in_a_study_names_nobody_and_scores_alone(tmp_path, caplog):
    cohort = needle_cohort(tmp_path / "cohort", cases=8, prefix="Smith")
    study = pathembed.train_mil(cohort.folder, label="grade", out=tmp_path / "m", folds=2, epochs=1)
    shared = shutil.copytree(study.shareable, tmp_path / "shared")
    slide, published = cohort.slides()[0], b"".join(contents(shared).values())
    for secret in ("Smith", slide_hash(slide.slide_id), hospital_hash(""), *patient_hashes(slide)):
        assert secret.encode() not in published
    scores = pathembed.score_slides(cohort.folder, shared)
    assert scores == pathembed.score_slides(cohort.folder, study.model)
    assert all(score.trained_on for score in scores)
    others = needle_cohort(tmp_path / "others", cases=8, prefix="Smith", seed=3).folder
    assert pathembed.score_slides(others, study.model, label="grade").summary is None
    pathembed.score_slides(others, shared, label="grade")
    assert "not their patients" in caplog.text


@pytest.mark.parametrize("format", ["trident", "clam", "stamp"])
def test_a_dump(tmp_path, format):
    first, other = (
        make_collection(tmp_path / str(seed), random_bags({"a": 5, "b": 6}, seed=seed)).folder
        for seed in (0, 1)
    )
    dump = partial(pathembed.dump_features, folder=tmp_path / "out", format=format)
    dump(first, slide_ids="a")
    check_replacing(tmp_path / "out", partial(dump, first), partial(dump, other))
    with pytest.raises(UsageError, match="another table"):
        dump(other, slide_ids="a")
    before = contents(tmp_path / "out")
    flip_vector(other, "a")
    assert dump(other).failed and contents(tmp_path / "out") == before


def test_a_tissue_model(tmp_path, monkeypatch):
    bags = random_bags(dict.fromkeys("abcd", 20))
    rows = {name: {"one": "xy"[at % 2], "two": "xy"[at // 2]} for at, name in enumerate(bags)}
    atlas, out = make_collection(tmp_path / "atlas", bags, rows).folder, tmp_path / "out"
    train = partial(pathembed.train_tissue, atlas, out=out)
    check_replacing(out, partial(train, label="one"), partial(train, label="two"))
    (atlas / "catalogue.copy.sqlite").unlink()
    (atlas / "catalogue.copy.sqlite").mkdir()
    with pytest.raises((CollectionError, OSError)):
        pathembed.map_tissue(atlas, out)


def test_an_encoder(tmp_path):
    export = partial(pathembed.export_encoder, repository=tmp_path / "models", name="ours")
    graphs = [tiny_entry(tmp_path / str(seed), seed=seed).onnx_path for seed in (0, 1)]
    check_replacing(tmp_path / "models/ours", *(partial(export, graph) for graph in graphs))
    (tmp_path / "models/ours/config.pbtxt").write_text("# tuned")
    assert (export(graphs[1]).path / "config.pbtxt").read_text() == "# tuned"


@pytest.mark.parametrize("renames", range(4))
def test_an_encoder_outlives_a_kill_at_any_rename(tmp_path, monkeypatch, renames):
    old, new = tiny_entry(tmp_path / "models"), tiny_entry(tmp_path / "other", seed=1)
    rename, allowed = Path.rename, iter(range(renames))

    def rename_or_die(path, target):
        if path.exists() and next(allowed, None) is None:
            shutil.copytree(tmp_path / "models", tmp_path / "left")
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patched, suppress(KeyboardInterrupt):
        patched.setattr(Path, "rename", rename_or_die)
        copy_entry(new, tmp_path / "models", "tiny", overwrite=True)
        shutil.copytree(tmp_path / "models", tmp_path / "left")
    with staging(tmp_path / "left"):
        (entry,) = list_entries(tmp_path / "left")
    entry.verify()
    assert entry.description == (old if renames < 2 else new).description
