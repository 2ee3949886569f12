import csv
import json

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.stats import wilcoxon
from sklearn.metrics import roc_auc_score

import pathembed
from pathembed.atlas import Atlas
from pathembed.cli.main import main
from pathembed.errors import CollectionError, TableError, UsageError
from pathembed.retrieval.differentials import read_differentials
from pathembed.retrieval.evaluation import evaluate
from pathembed.retrieval.evaluation_results import compare
from pathembed.slides.geometry import Box
from tests.support.collections import make_collection, random_bags


@pytest.fixture(scope="module")
def few(bags):
    return {name: bag[:3] for name, bag in bags.items()}


@pytest.fixture(scope="module")
def small(tmp_path_factory, few, metadata):
    return make_collection(tmp_path_factory.mktemp("small"), few, metadata).folder


@pytest.mark.parametrize(
    ("by", "ranking"), [("tile", {}), ("case", {"plain": True}), ("case", {"expand": True})]
)
def test_it_scores_the_ranking_that_search_returns(small, few, metadata, by, ranking):
    scores = []
    with Atlas(small) as searcher:
        for name in few:
            for row in range(3):
                region = Box(224 * row, 0, 224, 224)
                hits = searcher.search(slide=name, region=region, by=by, k=99, **ranking).hits
                same = [hit.metadata["diagnosis"] == metadata[name]["diagnosis"] for hit in hits]
                auc = roc_auc_score(same, -np.arange(len(same)))
                scores.append([auc, sum(same[:5]), 100 * any(same[:5]), 5 - sum(same[:5])])
    it = evaluate(small, by=by, k=5, **ranking).over_queries
    assert [it.mean_auc, it.mean_acc, it.percent_query, it.mean_hi] == pytest.approx(
        np.mean(scores, axis=0), abs=1e-4
    )


def test_a_query_collection_never_finds_its_own_case(tmp_path, small, few, metadata):
    renamed = {f"photo of {name}": bag for name, bag in few.items()}
    described = {f"photo of {name}": row for name, row in metadata.items()}
    queries = make_collection(tmp_path, renamed, described).folder
    assert evaluate(small, queries=queries, by="tile").overall == evaluate(small, by="tile").overall


def test_differentials_hold_one_way(tmp_path, small):
    (table := tmp_path / "d.csv").write_text(
        'category,differential\nWarthin\'s tumor,"Cyst, dentigerous"\n'
        "Warthin's tumor,Ameloblastoma\n"
    )
    categories = evaluate(small, by="tile", differentials=table).categories
    assert categories["Warthin’s tumor"].mean_hi == 0
    assert categories["Ameloblastoma"].mean_hi == pytest.approx(
        10 - categories["Ameloblastoma"].mean_acc
    )
    table.write_text("category,differential\nLipoma,Liposarcoma\n")
    with pytest.raises(TableError, match="Check the table and `label`"):
        evaluate(small, differentials=table)


def test_the_papers_differentials_table_is_read(shared_data):
    pairs = read_differentials(shared_data / "oral_differentials.csv").pairs
    assert (len(pairs), sum(map(len, pairs.values()))) == (19, 42)


def test_lone_categories_and_missing_labels_are_left_out_and_named(tmp_path, few, metadata, caplog):
    changed = metadata | {"s00": {"diagnosis": "Rare"}, "s01": {"age": "1"}}
    result = evaluate(make_collection(tmp_path, few, changed).folder, by="tile")
    assert (result.left_out, result.overall.queries) == ({"Rare": 3}, 66)
    assert "no diagnosis and are left out. They are in: s01" in caplog.text
    assert "no other case has their category: Rare" in caplog.text


def test_what_cannot_be_scored_is_refused(tmp_path, few, small):
    with pytest.raises(UsageError, match="no column 'grade'"):
        evaluate(small, label="grade")
    lone = make_collection(tmp_path, few, {name: {"label": name} for name in few})
    with pytest.raises(CollectionError, match="needs two cases or more"):
        evaluate(lone.folder)


def test_encoders_are_compared_on_the_same_images(tmp_path, small, few, metadata):
    random = np.random.default_rng(1)
    folders = [small]
    for name in ("=noise", "<b>more"):
        noise = {slide_id: random.normal(size=bag.shape) for slide_id, bag in few.items()}
        folders.append(make_collection(tmp_path / name, noise, metadata).folder)
    arguments = ["evaluate", "--by", "tile", *(f"-c{folder}" for folder in folders)]
    arguments += ["--csv", tmp_path / "e.csv", "--html", tmp_path / "e.html"]
    printed = json.loads(CliRunner().invoke(main, [*arguments, "--json"]).stdout)
    first, second = (evaluate(folder, by="tile") for folder in folders[:2])
    p = wilcoxon((first.acc_by_case - second.acc_by_case).round(9)).pvalue
    assert printed["comparisons"][0]["p_adjusted"] == pytest.approx(3 * p)
    assert printed["mean_acc"] == first.overall.mean_acc > second.overall.mean_acc
    assert list(printed["magnifications"]) == ["20"]
    with (tmp_path / "e.csv").open(encoding="utf-8-sig") as file:
        assert float(next(csv.DictReader(file))["mean_acc"]) == pytest.approx(printed["mean_acc"])
    page = (tmp_path / "e.html").read_text()
    assert "&lt;b&gt;more" in page and "<b>more" not in page
    assert "Bonferroni p" in CliRunner().invoke(main, arguments).stdout

    fewer = make_collection(tmp_path / "fewer", dict(list(few.items())[1:]), metadata)
    with pytest.raises(CollectionError, match=r"cannot be compared.*s00"):
        compare([first, evaluate(fewer.folder, by="tile")])


def test_a_large_collection_is_judged_by_a_sample_of_every_case(tmp_path, monkeypatch):
    bags = random_bags({f"s{at:02}": 100 if at else 3 for at in range(30)})
    for at, bag in enumerate(bags.values()):
        bag[:, at % 2] += 1.5
    rows = {name: {"diagnosis": "AB"[at % 2]} for at, name in enumerate(bags)}
    folder = make_collection(tmp_path, bags, rows).folder
    whole = pathembed.evaluate(folder, by="tile").overall
    monkeypatch.setattr("pathembed.retrieval.held_out._MOST_TILES", 1500)
    monkeypatch.setattr("pathembed.retrieval.held_out._MOST_PAIRS", 1500 * 600)
    sampled = pathembed.evaluate(folder, by="tile").overall
    assert sampled.cases == 30 and sampled.queries == pytest.approx(600, rel=0.1)
    assert sampled.mean_auc == pytest.approx(whole.mean_auc, abs=0.015)
