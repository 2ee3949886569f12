"""Rankings and suggestions that are learnt from an atlas's diagnoses."""

from collections import Counter

import numpy as np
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


def test_labels_that_mean_nothing_give_chance(even):
    scored = evaluate(even[0], by="tile", label="lottery", learn="lottery")
    assert scored.overall.mean_acc < 10 / 3 + 0.4
    assert scored.suggestions["query"].top1 < 0.4
    assert scored.suggestions["query"].confidence < 0.42


def test_probabilities_come_true_as_often_as_they_say(even):
    scores = evaluate(even[0], by="tile").suggestions
    assert scores["query"].confidence == pytest.approx(scores["query"].top1, abs=0.04)
    assert scores["slide"].top1 > scores["query"].top1 > 0.8
    assert scores["query"].top3 == pytest.approx(1)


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
        firsts = [it.suggestions[0].label for it in consults if it.familiar]
        assert firsts.count(diagnosis) > 0.7 * len(consults)
    assert [hit.slide_id[0] for hit in whole.hits[:2]] == ["R", "R"]
    assert sum(it.probability for it in whole.suggestions) == pytest.approx(1, abs=1e-4)
    assert whole.notes == ["R is known from 2 of the cases only."]


def test_a_consult_learns_where_that_helps_and_never_from_its_own_case(even):
    with Atlas(even[0]) as searcher:
        helped, unhelped = (searcher.consult(slide="A00", label=it) for it in (None, "lottery"))
        narrowed = searcher.consult(slide="A00", where="diagnosis=B")
    assert (helped.hits.learned, unhelped.hits.learned) == ("diagnosis", None)
    assert {it.label: it.cases for it in helped.suggestions} == {"A": 19, "B": 20, "C": 20}
    assert narrowed.suggestions[0].label == "A"
    assert {hit.slide_id[0] for hit in narrowed.hits} == {"B"}


def test_a_stranger_gets_no_suggestion_and_new_patients_do(even):
    random = np.random.default_rng(3)
    tiles = np.concatenate([patient("C", random, 2) for _ in range(20)])
    strangers = tiles + np.r_[np.zeros(16), np.ones(16)] * random.normal(0, 3, tiles.shape)
    with Atlas(even[0]) as searcher:
        known, odd = ([searcher.consult(it) for it in rows] for rows in (tiles, strangers))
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
    novelty = NoveltyDetector.fit(stored, np.arange(100)).novelty(new)
    assert np.mean(novelty <= 1) >= 0.9 and np.median(novelty) > 0.78
