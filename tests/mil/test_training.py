import csv
import json
import zipfile

import pytest
from click.testing import CliRunner
from sklearn.metrics import roc_auc_score

from pathembed.cli.main import main
from pathembed.errors import CohortError, UsageError
from pathembed.mil import bags
from pathembed.mil.cohort import Study, select_cohort
from pathembed.mil.folds import folds_from_files, make_folds
from pathembed.mil.training import train_mil
from pathembed.store.collection import Collection
from pathembed.store.exchange.importing import import_features
from tests.support.cohorts import needle_cohort
from tests.support.collections import make_collection, random_bags


def write_split(folder, **parts):
    folder.mkdir(exist_ok=True)
    rows = [
        [at, *(f"s{it[at]:02}.svs" if at < len(it) else "" for it in parts.values())]
        for at in range(60)
    ]
    with (folder / "splits_0.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["", *parts], *rows])
    return folder


def test_it_finds_needles_that_mean_pooling_misses(trained):
    assert trained.metrics["auc"].value > 0.95 > 0.85 > trained.baseline["auc"].value
    with (trained.model / "predictions.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert sorted(row["slide_id"] for row in rows) == [f"s{at:02}" for at in range(60)]
    for fold in trained.folds:
        own = [row for row in rows if row["fold"] == str(fold.fold)]
        truth, scores = (
            [it["label"] == "tumour" for it in own],
            [float(it["p_tumour"]) for it in own],
        )
        assert fold.metrics["auc"] == pytest.approx(roc_auc_score(truth, scores))


def test_the_test_part_shapes_nothing_and_streaming_changes_nothing(cohort, tmp_path, monkeypatch):
    splits = write_split(tmp_path / "s", train=range(32), val=range(32, 44), test=range(44, 60))
    slides = cohort.slides()
    changed = {
        it.slide_id: cohort.read(it).features * (1 + (it.slide_id >= "s44")) for it in slides
    }
    metadata = {it.slide_id: {**it.metadata, "case_id": it.case_id} for it in slides}
    other = make_collection(tmp_path / "other", changed, metadata)
    train_mil(cohort.folder, label="grade", splits=splits, out=tmp_path / "a", epochs=2)
    monkeypatch.setattr(bags, "CACHE_BYTES", 0)
    train_mil(other.folder, label="grade", splits=splits, out=tmp_path / "b", epochs=2)
    assert len({(tmp_path / it / "model/scorer.json").read_text() for it in "ab"}) == 1


def test_splits_that_leak_a_case_are_refused_unless_allowed(cohort, tmp_path):
    splits = write_split(tmp_path / "s", train=range(41), test=range(41, 62))
    options = {
        "label": "grade",
        "splits": splits,
        "out": tmp_path / "m",
        "epochs": 2,
        "by": "slide",
    }
    with pytest.raises(CohortError, match=r"split 0, 1 cases: c20\n.*`allow_leaks`"):
        train_mil(cohort.folder, **options)
    assert train_mil(cohort.folder, **options, allow_leaks=True).folds[0].leaked_cases == ["c20"]


def test_the_published_tcga_splits_are_refused(shared_data, tmp_path, caplog):
    zipfile.ZipFile(shared_data / "tcga-lung.zip").extractall(tmp_path)
    (folder,) = tmp_path.iterdir()
    done = import_features(folder, tmp_path / "c", metadata=folder / "labels.csv", index=False)
    assert (done.embedded, done.failed) == (958, [])
    chosen = select_cohort(
        Collection(tmp_path / "c").snapshot(),
        Study(label="oncotree_code", group="none", by="slide"),
    )
    with pytest.raises(CohortError, match=r"split 0, \d+ cases: TCGA-"):
        folds_from_files(chosen, folder / "splits", 0, allow_leaks=False)
    assert "listed slides have no features" in caplog.text


def test_three_classes_from_the_command_line(tmp_path):
    collection = needle_cohort(tmp_path / "c", ("<b>none", "=low", "high"), cases=36)
    arguments = ["mil", "train", "-c", collection.folder, "--label", "Grade", "--folds", "2"]
    arguments += ["--distill", "maxmins", "--epochs", "10", "--learning-rate", "1e-3"]
    result = json.loads(
        CliRunner().invoke(main, [*arguments, "--out", tmp_path / "m", "--json"]).stdout
    )
    assert result["auc"] > max(0.85, result["baseline"]["auc"])
    assert (len(result["folds"]), result["positive"]) == (2, None)
    page = (tmp_path / "m" / "report.html").read_text()
    assert "&lt;b&gt;none" in page and "<b>none" not in page
    assert ",=low" not in (tmp_path / "m" / "predictions.csv").read_text()


def test_it_stops_early_unless_the_papers_schedule_is_asked_for(cohort, tmp_path, monkeypatch):
    monkeypatch.setattr("pathembed.mil.fitting._PATIENCE_STEPS", 1)
    splits = write_split(tmp_path / "s", train=range(4), val=range(4, 8), test=range(8, 12))

    def fold(schedule):
        settings = {"epochs": 20, "schedule": schedule, "learning_rate": 1e-9}
        options = {"label": "grade", "splits": splits, "out": tmp_path / schedule, **settings}
        return train_mil(cohort.folder, **options).folds[0]

    early, paper = fold("early"), fold("paper")
    assert (len(early.history), len(paper.history)) == (9, 20)
    assert paper.best_epoch > 17


def test_odd_cohorts_get_clear_messages(tmp_path, caplog):
    sizes = {f"s{at}": 1 + at % 3 for at in range(10)} | {"blank": 0, "unknown": 5}
    labels = {f"s{at}": {"grade": "ab"[at % 2], "site": "ab"[at == 0]} for at in range(10)}
    folder = make_collection(tmp_path / "c", random_bags(sizes), labels).folder
    arguments = ["mil", "train", "-c", folder, "--label", "grade", "--epochs", "1", "--folds", "2"]
    result = CliRunner().invoke(main, [*arguments, "--out", tmp_path / "m"])
    assert "Positive class: b" in result.stdout
    assert "no tiles, and are left out: blank" in result.stderr
    assert "count in no metric: unknown" in result.stderr
    with pytest.raises(CohortError, match=r"5 folds need 5 cases .* 'b' \(1\)"):
        train_mil(folder, label="site", out=tmp_path / "m")
    with pytest.raises(UsageError, match=r"Its columns are: .*grade.*site"):
        train_mil(folder, label="stage", out=tmp_path / "m")
    with pytest.raises(UsageError, match="`positive` must name one of two"):
        train_mil(folder, label="grade", positive="c", out=tmp_path / "m")


def folds_of(folder, slides_by_case, count):
    """`slides_by_case` lists, for each class, how many slides each of its cases has."""
    rows = {
        f"{name}{case}-{slide}": {"case_id": f"{name}{case}", "grade": name}
        for name, sizes in slides_by_case.items()
        for case, size in enumerate(sizes)
        for slide in range(size)
    }
    collection = make_collection(folder, random_bags(dict.fromkeys(rows, 1)), rows, kind="patch")
    cohort = select_cohort(collection.snapshot(), Study(label="grade", by="slide"))

    def cases(bags):
        return [len(set(cohort.cases[bags][cohort.targets[bags] == at])) for at in (0, 1)]

    return [list(map(cases, fold.parts.values())) for fold in make_folds(cohort, count, 0)]


def test_folds_share_out_cases_however_many_slides_each_has(tmp_path):
    few = folds_of(tmp_path / "few", {"a": [1] * 8, "b": [3, 1, 1, 1]}, 2)
    assert few == [[[3, 1], [1, 1], [4, 2]]] * 2
    uneven = folds_of(tmp_path / "uneven", {"a": [1] * 450, "b": [40] + [1] * 19}, 5)
    # The rare class gives a quarter to validation, and the common one still a ninth.
    assert uneven == [[[320, 12], [40, 4], [90, 4]]] * 5
