"""Rankings and suggestions that are learnt from an atlas's diagnoses."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

import pathembed
from pathembed.atlas import Atlas
from pathembed.errors import CollectionError, UsageError
from pathembed.retrieval.evaluation import evaluate
from pathembed.retrieval.novelty import NoveltyDetector
from tests.support.collections import make_collection
from tests.support.searching import found

DIM = 32
RANDOM = np.random.default_rng(0)
# A diagnosis shows in quiet directions. A patient's stain and a tile's content are louder.
SIGNS = {name: np.r_[np.zeros(16), RANDOM.normal(0, 0.6, 16)] for name in "ABCR"}
LOUDNESS = np.r_[np.full(16, 2.0), np.full(16, 0.8)]


def patient(diagnosis, random, tiles=30):
    stain = 0.4 * LOUDNESS * random.normal(size=DIM)
    return 4 + SIGNS[diagnosis] + stain + LOUDNESS * random.normal(size=(tiles, DIM))


def atlas_of(folder, counts, index=False):
    random, diagnoses = np.random.default_rng(1), list(Counter(counts).elements())
    bags = {f"{it}{at:02}": patient(it, random) for at, it in enumerate(diagnoses)}
    metadata = {
        name: {"diagnosis": name[0], "lottery": lot, "same": "x"}
        for name, lot in zip(bags, random.permutation(diagnoses).tolist(), strict=True)
    }
    return make_collection(folder, bags, metadata, index=index).folder, bags


@pytest.fixture(scope="module")
def even(tmp_path_factory):
    return atlas_of(tmp_path_factory.mktemp("even"), {"A": 20, "B": 20, "C": 20}, index=True)


def test_learning_finds_the_diagnosis_more_often(even):
    usual, learned = (evaluate(even[0], by="tile", learn=it) for it in (None, "diagnosis"))
    assert learned.overall.mean_acc > usual.overall.mean_acc + 2


def test_probabilities_and_sets_come_true_as_often_as_they_say(even):
    scores = evaluate(even[0], by="tile").suggestions
    tile, slide = scores["query"], scores["slide"]
    assert tile.top1 + tile.wrong + tile.refused == pytest.approx(1)
    assert tile.confidence == pytest.approx(tile.top1 / (1 - tile.refused), abs=0.04)
    assert 0.9 <= tile.coverage <= 0.95 and tile.set_size < 1.15
    assert tile.refused < 0.1 and slide.refused < 0.1
    assert slide.top1 > tile.top1 > 0.8
    assert tile.top3 is None


def test_a_weak_sign_gives_longer_sets_that_still_hold_the_truth(tmp_path):
    random = np.random.default_rng(6)
    bags = {
        f"{it}{at}": patient(it, random) - 0.55 * SIGNS[it] for it in "ABCR" for at in range(20)
    }
    make_collection(tmp_path, bags, {name: {"diagnosis": name[0]} for name in bags})
    tile = evaluate(tmp_path, by="tile").suggestions["query"]
    assert tile.top1 < 0.65
    assert 0.88 <= tile.coverage <= 0.94 and 1.5 < tile.set_size < 3


def test_evaluate_gives_what_consult_gives(even, tmp_path):
    random = np.random.default_rng(7)
    rows = [(it, row) for it in "ABC" for row in patient(it, random, 40)]
    bags = {
        f"{it}-{at}": row[None] + (at % 5 == 0) * 3 * SIGNS["R"]
        for at, (it, row) in enumerate(rows)
    }
    make_collection(tmp_path, bags, {name: {"diagnosis": name[0]} for name in bags}, kind="patch")
    with Atlas(even[0]) as atlas:
        firsts = [atlas.consult(bag, exact=True).suggestions[:1] for bag in bags.values()]
    right = [bool(it) and it[0].label == name[0] for it, name in zip(firsts, bags, strict=True)]
    scores = evaluate(even[0], queries=tmp_path).suggestions["query"]
    assert (
        scores.refused == pytest.approx(np.mean([not it for it in firsts])) and scores.refused > 0.1
    )
    assert scores.top1 == pytest.approx(np.mean(right))


def test_likeness_still_orders_the_tiles_of_a_diagnosis(even):
    folder, bags = even
    with Atlas(folder) as searcher:
        for name in ("A03", "B25", "C50"):
            assert found(searcher.search(bags[name][7], learn="diagnosis"))[0] == (name, 7)


@pytest.mark.parametrize("by", ["tile", "case"])
def test_the_index_gives_the_learnt_ranking(even, by):
    queries = patient("B", np.random.default_rng(5), 5)
    with Atlas(even[0]) as searcher:
        for query in queries:
            answers = [searcher.search(query, by=by, learn="diagnosis", exact=it) for it in (0, 1)]
            assert found(answers[0]) == found(answers[1])


def test_a_rare_diagnosis_is_found_and_a_common_one_is_not_favoured(tmp_path):
    folder, _ = atlas_of(tmp_path, {"A": 40, "B": 6, "R": 2})
    random = np.random.default_rng(2)
    with Atlas(folder) as searcher:
        answers = {
            it: [searcher.consult(patient(it, random, 1)) for _ in range(40)] for it in "ABR"
        }
        whole = searcher.consult(patient("R", random), learn=True)
    for diagnosis, consults in answers.items():
        firsts = [it.suggestions[0].label for it in consults if it.suggestions]
        assert firsts.count(diagnosis) > 0.7 * len(consults)
    assert [hit.slide_id[0] for hit in whole.hits[:2]] == ["R", "R"]
    assert [it.label for it in whole.suggestions] == ["R"]
    assert whole.notes == ["R is known from 2 of the cases only."]


def test_a_consult_learns_where_that_helps_and_never_from_its_own_case(even):
    with Atlas(even[0]) as searcher:
        helped, unhelped = (searcher.consult(slide="A00", label=it) for it in (None, "lottery"))
    assert (helped.hits.learned, unhelped.hits.learned) == ("diagnosis", None)
    assert helped.to_frame()[["label", "cases"]].to_numpy().tolist() == [["A", 19]]
    assert not unhelped.suggestions and "no better than chance" in unhelped.notes[0]


@pytest.mark.parametrize("where", ["diagnosis=B", "lottery=C", "case_id=B20,C50", "same=y"])
def test_filters_narrow_the_hits_and_leave_the_suggestion_alone(even, where):
    query = patient("A", np.random.default_rng(8), 1)
    with Atlas(even[0]) as atlas:
        whole, narrowed = atlas.consult(query), atlas.consult(query, where=where)
    assert narrowed.suggestions == whole.suggestions and whole.suggestions[0].label == "A"
    column, values = where.split("=")
    for hit in narrowed.hits:
        assert {"case_id": hit.case_id, **hit.metadata}[column] in values


def test_a_diagnosis_that_is_ruled_out_by_name_is_not_suggested(even):
    with Atlas(even[0]) as atlas:
        answer = atlas.consult(slide="B20", where="diagnosis!=A")
    assert (answer.diagnoses, answer.suggestions[0].label) == (2, "B")
    assert answer.notes == ["Ruled out, and so not learnt from: diagnosis!=A."]


def test_undiagnosed_tissue_does_not_make_its_like_familiar(tmp_path):
    random = np.random.default_rng(9)
    bags = {f"{it}{at}": patient(it, random) for it in "AB" for at in range(10)}
    labels = {name: {"diagnosis": name[0]} for name in bags}
    skin = [patient("A", random) + np.r_[np.zeros(16), np.tile([3, -3], 8)] for _ in range(6)]
    make_collection(tmp_path, bags | {f"skin{at}": it for at, it in enumerate(skin[1:])}, labels)
    with Atlas(tmp_path) as atlas:
        assert not any(atlas.consult(tile).suggestions for tile in skin[0])


def test_a_stranger_gets_no_suggestion_and_new_patients_do(even):
    random = np.random.default_rng(3)
    tiles = np.concatenate([patient("C", random, 2) for _ in range(20)])
    strangers = tiles + np.r_[np.zeros(16), np.ones(16)] * random.normal(0, 3, tiles.shape)
    with Atlas(even[0]) as searcher:
        known, odd = (
            [searcher.consult(it, exact=True) for it in rows] for rows in (tiles, strangers)
        )
    assert np.mean([it.familiar for it in known]) >= 0.9
    assert np.mean([not it.familiar and not it.suggestions for it in odd]) >= 0.9


def test_new_diagnoses_are_learnt_again(tmp_path):
    folder, bags = atlas_of(tmp_path / "atlas", {"A": 5, "B": 5})
    rows = "".join(f"{name},{'B' if name[0] == 'A' else 'A'}\n" for name in bags)
    (tmp_path / "swapped.csv").write_text(f"slide_id,diagnosis\n{rows}")
    with Atlas(folder) as searcher:
        assert searcher.consult(bags["A00"]).suggestions[0].label == "A"
        pathembed.update_metadata(folder, tmp_path / "swapped.csv")
        assert searcher.consult(bags["A00"]).suggestions[0].label == "B"


def test_what_cannot_be_learnt_is_refused(even):
    with Atlas(even[0]) as searcher:
        with pytest.raises(CollectionError, match="two diagnoses"):
            searcher.search(slide="A00", learn="same")
        with pytest.raises(UsageError, match="Choose one"):
            searcher.search(slide="A00", learn="diagnosis", plain=True)
        with pytest.raises(UsageError, match="same=x is no value of diagnosis"):
            searcher.search(slide="A00", where="diagnosis=A,same=x")


def test_the_limit_is_as_strict_with_fewer_tiles_than_dimensions():
    random, spread = np.random.default_rng(4), np.geomspace(3, 0.1, 256)
    stored, new = (5 + spread * random.normal(size=(it, 256)) for it in (100, 500))
    novelty = NoveltyDetector.with_limit(stored, np.arange(100)).novelty(new)
    assert np.mean(novelty <= 1) >= 0.9 and np.median(novelty) > 0.78


def test_with_one_case_of_each_diagnosis_a_stranger_is_still_one(tmp_path):
    folder, bags = atlas_of(tmp_path, dict.fromkeys("ABCR", 1))
    answer = pathembed.consult(folder, bags["A00"][0] + np.tile([30, -30], DIM // 2))
    assert not answer.familiar
    pathembed.write_hits_csv(answer.hits, tmp_path / "hits.csv")
    for table in (pd.read_csv(tmp_path / "hits.csv"), answer.hits.to_frame()):
        assert table["refused"].str.contains("unlike anything diagnosed").all()


def test_a_slide_is_shown_by_the_tile_that_set_it_apart_and_not_by_its_fat(tmp_path):
    random = np.random.default_rng(10)
    fat = 12 * random.normal(size=DIM) + random.normal(0, 0.1, (10, DIM))
    kinds = 3 * random.normal(size=(6, DIM))
    tissue = [kinds[at % 6] + random.normal(size=(20, DIM)) for at in range(24)]
    make_collection(tmp_path, {f"s{at:02}": np.r_[fat, it] for at, it in enumerate(tissue)})
    hits = found(pathembed.search(tmp_path, slide="s00", by="case", k=3))
    assert sorted(name for name, _ in hits) == ["s06", "s12", "s18"]
    assert all(row >= len(fat) for _, row in hits)


def test_the_report_has_every_hit_filter_and_note(even, tmp_path):
    answer = pathembed.consult(even[0], slide="A00", k=12, where=["lottery=A,Z", "same=x"])
    pathembed.write_consultation(answer, tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text()
    assert report.count("<figure") == 12 + 1
    for text in (
        "lottery=A,Z; same=x",
        "Nothing has lottery=Z",
        "among the 3 ",
        answer.hits.ranking,
    ):
        assert text in report
