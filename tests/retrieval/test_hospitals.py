"""A consult and a search among hospitals whose stains differ more than their diagnoses do."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

from pathembed import evaluate
from pathembed.atlas import Atlas
from pathembed.cli.main import main
from pathembed.errors import CollectionError, UsageError
from tests.support.collections import make_collection
from tests.support.searching import found

DIM = 24
RANDOM = np.random.default_rng(0)
SIGNS = {name: RANDOM.normal(0, 0.4, DIM) for name in ("benign", "cancer", "rare", "other")}
# As real ones do, the stains differ along a few common directions.
STAINS = dict(
    zip("PQRSTU", RANDOM.normal(0, 1.2, (6, 2)) @ RANDOM.normal(size=(2, DIM)), strict=True)
)


def patient(diagnosis, hospital, random, tiles=20):
    own = random.normal(0, 0.3, DIM) + random.normal(size=(tiles, DIM))
    return 5 + SIGNS[diagnosis] + STAINS[hospital] + own


def atlas_of(folder, counts, index=False):
    random, bags, columns = np.random.default_rng(1), {}, {}
    for cell, count in counts.items():
        diagnosis, hospital = cell.split()
        for at in range(count):
            bags[name := f"{diagnosis}-{hospital}-{at}"] = patient(diagnosis, hospital[0], random)
            columns[name] = {
                "diagnosis": diagnosis,
                "hospital": "" if "?" in hospital else hospital,
            }
    return make_collection(folder, bags, columns, index=index).folder


def consults(folder, diagnosis, hospital, **options):
    random = np.random.default_rng(2)
    with Atlas(folder) as atlas:
        return [
            atlas.consult(patient(diagnosis, hospital, random, 1), **options) for _ in range(60)
        ]


def firsts(answers):
    return [answer.suggestions[0] for answer in answers if answer.suggestions]


@pytest.mark.parametrize(
    "more", [{}, {"benign R": 15}, {"rare P": 15}, {"benign P?": 2, "cancer Q?": 2}], ids=str
)
def test_a_diagnosis_that_cannot_be_told_from_its_hospital_gets_no_probability(tmp_path, more):
    folder = atlas_of(tmp_path, {"benign P": 15, "cancer Q": 15} | more)
    fooled = firsts(consults(folder, "cancer", "P", group="none"))
    assert sum(it.label != "cancer" for it in fooled) > 15
    for hospital in "PQ":
        answers = consults(folder, "cancer", hospital)
        assert not firsts(answers)
        assert all("comes from one hospital" in it.notes[0] for it in answers if it.familiar)
    with Atlas(folder) as atlas:
        assert not atlas.consult(slide="benign-P-0", across="case_id").suggestions


def test_evaluate_refuses_an_atlas_whose_diagnoses_are_its_hospitals(tmp_path):
    folder = atlas_of(tmp_path, {"benign P": 15, "cancer Q": 15, "benign P?": 1, "cancer Q?": 1})
    with pytest.raises(CollectionError, match="cannot be told from its hospital"):
        evaluate(folder)
    assert evaluate(folder, group="none").suggestions["query"].top1 > 0.85


def test_a_few_cases_against_the_rule_keep_the_hospital_from_deciding(tmp_path):
    folder = atlas_of(tmp_path, {"benign P": 30, "cancer Q": 30, "benign Q": 2, "cancer P": 2})
    answers = firsts(consults(folder, "cancer", "P"))
    assert sum(it.label == "benign" and it.probability > 0.9 for it in answers) <= 1
    assert sum(it.label == "cancer" for it in answers) > 0.7 * len(answers) > 20


@pytest.mark.parametrize("visitors", [{"benign Q": 1, "cancer Q": 1}, {"other Q": 3}])
def test_a_few_cases_from_elsewhere_do_not_silence_an_atlas(tmp_path, visitors):
    folder = atlas_of(tmp_path, {"benign P": 20, "cancer P": 20, "rare P": 5} | visitors)
    assert sum(it.label == "cancer" for it in firsts(consults(folder, "cancer", "P"))) > 36
    assert "other" not in {it.label for it in firsts(consults(folder, "other", "Q"))}


@pytest.fixture(scope="module")
def five(tmp_path_factory):
    cells = {f"{it} {hospital}": 5 for it in ("benign", "cancer", "rare") for hospital in "PQRST"}
    return atlas_of(tmp_path_factory.mktemp("five"), cells, index=True)


def test_probabilities_hold_at_a_held_out_hospital(five):
    scored = evaluate(five, by="tile")
    tile = scored.suggestions["query"]
    assert scored.across == "hospital" and tile.coverage > 0.87
    assert tile.confidence < tile.top1 / (1 - tile.refused) + 0.05


def test_taking_out_the_hospitals_helps_the_ranking_at_a_held_out_one(five):
    corrected, as_stored = (
        evaluate(five, by="tile", across="hospital", group=it) for it in (None, "none")
    )
    assert corrected.overall.mean_acc > as_stored.overall.mean_acc + 0.3
    with Atlas(five) as atlas:
        for query in patient("cancer", "U", np.random.default_rng(3), 5):
            indexed, exact = (atlas.search(query, exact=it) for it in (False, True))
            assert indexed.corrected and found(indexed) == found(exact)
        assert atlas.search(atlas.features("rare-P-0")[3])[0].score == pytest.approx(1, abs=1e-4)


def test_hospitals_that_add_nothing_leave_the_ranking_alone(tmp_path):
    random = np.random.default_rng(4)
    bags = {f"{it}-{at}": patient(it, "P", random) for it in SIGNS for at in range(12)}
    columns = {
        name: {"label": name.split("-")[0], "lab": str(at % 4)} for at, name in enumerate(bags)
    }
    with Atlas(make_collection(tmp_path, bags, columns).folder) as atlas:
        assert not atlas.search(slide="rare-0").corrected


def test_across_finds_only_other_hospitals(five):
    command = ["search", "-c", str(five), "--slide", "cancer-P-0", "--across", "Hospital", "--json"]
    hits = json.loads(CliRunner().invoke(main, [*command, "-k", "99", "--by", "case"]).stdout)
    assert len(hits) == 60 and {hit["metadata"]["hospital"] for hit in hits} == set("QRST")
    with Atlas(five) as atlas, pytest.raises(UsageError, match="needs a stored"):
        atlas.search(np.ones(DIM), across="hospital")
