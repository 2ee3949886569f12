"""Studies by patient and by hospital, of classes, numbers and survival."""

import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from lifelines import CoxPHFitter
from lifelines.statistics import logrank_test
from lifelines.utils import concordance_index
from sklearn.metrics import roc_auc_score

from pathembed.cli.main import main
from pathembed.errors import CohortError, UsageError
from pathembed.mil.cohort import Study, select_cohort
from pathembed.mil.comparison import compare_mil
from pathembed.mil.confounders import confounders
from pathembed.mil.folds import make_folds
from pathembed.mil.linear import fit_baseline
from pathembed.mil.scorer import Scorer
from pathembed.mil.scoring import score_metrics, score_slides
from pathembed.mil.training import train_mil
from tests.support.cohorts import STUDY
from tests.support.collections import make_collection, random_bags


def run(*words):
    result = CliRunner().invoke(main, ["mil", *map(str, words)])
    assert result.exit_code == 0, result.output
    return result.stdout


def table_of(model, name="predictions.csv"):
    return pd.read_csv(model / name)


def test_survival_finds_a_planted_risk_and_scores_an_external_cohort(study, survival, tmp_path):
    table = table_of(survival.model)
    assert table.case_id.is_unique and "slide_id" not in table
    by_fold = [concordance_index(it.label, -it.risk, it.event) for _, it in table.groupby("fold")]
    assert survival.metrics["c_index"].value == pytest.approx(np.mean(by_fold))
    assert survival.metrics["c_index"].value > 0.7 and survival.baseline["c_index"].low > 0.5
    assert 0.35 < (table.prediction == "higher risk").mean() < 0.65

    files = ["--html", tmp_path / "new.html", "--metrics", tmp_path / "m.json"]
    files += ["--heatmaps", tmp_path / "heat", "--label", "months", "--by", "case", "--json"]
    scores = pd.DataFrame(
        json.loads(
            run("score", survival.model, "-c", study.folder, "--where", "cohort=new", *files)
        )
    )
    assert len(scores) == 30 and not scores.case_trained_on.any()
    expected = concordance_index(scores.label.astype(float), -scores.risk, scores.event)
    assert json.loads((tmp_path / "m.json").read_text())["c_index"] == pytest.approx(expected)
    assert expected > 0.7
    page = (tmp_path / "new.html").read_text()
    assert "180 slides do not meet the filter on cohort.</p>" in page and "log-rank p" in page
    assert "Higher risk" in "".join(
        ElementTree.parse(tmp_path / "new-kaplan-meier.svg").getroot().itertext()
    )
    worst = scores.loc[scores.risk.idxmax()].case_id
    tiles = table_of(tmp_path / "heat", f"{worst}-0.csv")
    assert tiles.tile[0] < 4


def test_regression_gives_values_in_the_labels_units(study, tmp_path):
    result = train_mil(study.folder, label="age", task="regress", out=tmp_path, **STUDY)
    assert min(result.metrics["pearson"].value, result.baseline["pearson"].value) > 0.85
    assert result.metrics["mae"].value < 5
    scores = score_slides(study.folder, tmp_path, where="cohort=new", label="age").to_frame()
    assert (scores.value - scores.label.astype(float)).abs().mean() < 5
    assert (tmp_path / "report-scatter.svg").exists()
    assert "value" in run("score", tmp_path, "-c", study.folder, "--slide", "c000-0")


@pytest.mark.parametrize(
    ("options", "metric", "chance"),
    [({"task": "regress"}, "pearson", 0), ({"task": "survival", "event": "died"}, "c_index", 0.5)],
)
def test_an_outcome_that_the_slides_do_not_show_gives_chance(
    study, tmp_path, options, metric, chance
):
    found = train_mil(study.folder, label="lottery", out=tmp_path, **options, **STUDY).metrics[
        metric
    ]
    assert found.low < chance < found.high


def test_hospitals_stay_whole_and_what_only_they_tell_is_not_learnt(study, tmp_path):
    def trained(name, **options):
        return train_mil(study.folder, label="custom", out=tmp_path / name, **STUDY, **options)

    mixed, apart = trained("mixed", group="none"), trained("apart", breakdown=["sex", "age"])
    assert (mixed.group, apart.group, len(mixed.warnings)) == (None, "hospital", 1)
    assert apart.headline.endswith("by patient, at unseen hospitals.")
    assert mixed.metrics["auc"].low > 0.5 > apart.metrics["auc"].low
    for written in ("report.html", "metrics.json"):
        assert "Leave out --group" in (mixed.model / written).read_text()
    assert not apart.warnings
    splits = table_of(apart.model, "splits.csv")
    splits["hospital"] = [study.slides([it])[0].metadata["hospital"] for it in splits.slide_id]
    assert splits.groupby(["fold", "hospital"]).part.nunique().max() == 1
    page = (apart.model / "report.html").read_text()
    assert all(it in page for it in ("By hospital", "By sex", "Brier score", "seed was 0"))
    assert len(re.findall(r"<tr><td>\d+ to \d+</td>", page.partition("By age")[2])) == 4
    assert len(list(apart.model.glob("*.svg"))) == 4
    assert f"AUC {apart.metrics['auc']:.2f}" in (apart.model / "report-roc.svg").read_text()

    (gap,) = json.loads(run("compare", mixed.model, apart.model, "--json"))["differences"]
    assert gap["auc"] == pytest.approx(mixed.metrics["auc"].value - apart.metrics["auc"].value)
    assert gap["intervals"]["auc"][0] > 0 and gap["cases"] == 90
    with pytest.raises(CohortError, match="cases or their hospital are in test"):
        train_mil(
            study.folder, label="custom", group="hospital", splits=mixed.model, out=tmp_path / "no"
        )


def test_our_own_splits_give_the_same_model_again(study, survival, tmp_path):
    options = {**STUDY, "folds": None, "splits": survival.model / "splits.csv"}
    train_mil(study.folder, label="months", task="survival", event="died", out=tmp_path, **options)
    assert table_of(tmp_path).equals(table_of(survival.model))
    assert compare_mil([tmp_path, survival.model])[0].metrics["c_index"].value == 0


def test_a_fold_without_events_is_left_out_of_the_mean(study, tmp_path, caplog):
    options = {**STUDY, "folds": 4, "epochs": 1, "group": "none"}
    result = train_mil(
        study.folder, label="months", task="survival", event="rare", out=tmp_path, **options
    )
    scored = [fold.metrics["c_index"] for fold in result.folds if fold.metrics]
    assert len(scored) == 3 and "the mean leaves it out" in caplog.text
    assert result.metrics["c_index"].value == pytest.approx(np.mean(scored))


def cohort_of(folder, rows, **study):
    collection = make_collection(folder, random_bags(dict.fromkeys(rows, 2)), rows)
    return select_cohort(collection.snapshot(), Study(**study))


def test_barcodes_give_the_patient_and_the_hospital_and_a_site_is_no_hospital(tmp_path):
    rows = {
        f"TCGA-{at % 6:02}-{at:04}-01Z-00-DX{n}.x": {"grade": "ab"[at % 2], "site": "xy"[at % 2]}
        for at in range(48)
        for n in (1, 2)
    }
    cohort = cohort_of(tmp_path / "a", rows, label="grade")
    assert (cohort.by, len(cohort.members), cohort.group) == ("case", 48, "hospital")
    folds = make_folds(cohort, None, 0)
    assert [len(set(cohort.groups[fold.test])) for fold in folds] == [2, 2, 2]
    renamed = {name.removeprefix("TCGA"): row for name, row in rows.items()}
    cohort = cohort_of(tmp_path / "b", renamed, label="grade")
    assert (cohort.by, cohort.group) == ("slide", None)
    assert "`group='site'`" in next(confounders(cohort, make_folds(cohort, 3, 0)))


def test_slides_that_disagree_are_the_unit_and_an_unknown_hospital_drops_nobody(tmp_path):
    rows = {f"s{at}": {"case_id": f"c{at // 2}", "grade": "ab"[at % 2]} for at in range(24)}
    for at in range(0, 16, 2):
        rows[f"s{at}"]["institution"] = ["Leeds", "leeds ", "York", "York"][at // 4]
    with pytest.raises(CohortError, match="8 slides have no institution"):
        cohort_of(tmp_path / "a", rows, label="grade")
    cohort = cohort_of(tmp_path / "b", rows, label="grade", group="institution")
    assert (cohort.by, cohort.group) == ("slide", "institution")
    assert np.bincount(cohort.groups).tolist() == [8, 8, 8]


def test_a_tiny_hospital_is_no_fold_and_no_validation_of_its_own(tmp_path):
    def rows(*sizes):
        places = np.repeat(list("ABC"[: len(sizes)]), sizes)
        return {f"s{at}": {"grade": "ab"[at % 2], "centre": it} for at, it in enumerate(places)}

    folds = make_folds(cohort_of(tmp_path / "a", rows(30, 30, 2), label="grade"), None, 0)
    assert sorted(len(fold.test) for fold in folds) == [30, 32]
    assert min(len(fold.validation) for fold in folds) > 2
    with pytest.raises(CohortError, match="All but 8 slides come from one centre"):
        make_folds(cohort_of(tmp_path / "b", rows(60, 8), label="grade"), None, 0)


def test_a_patients_accessions_stay_together_and_their_number_is_no_hospital(tmp_path):
    rows = {
        f"s{at}": {"case_id": f"a{at}", "patient_id": f"p{at // 2}", "grade": "ab"[at // 2 % 2]}
        for at in range(40)
    }
    cohort = cohort_of(tmp_path / "a", rows, label="grade")
    assert (len(set(cohort.cases)), len(set(cohort.groups))) == (40, 20)
    numbered = {name: {"grade": row["grade"], "hospital_id": name} for name, row in rows.items()}
    assert cohort_of(tmp_path / "b", numbered, label="grade").group is None


def test_the_same_ids_at_another_hospital_are_other_patients(tmp_path):
    def collection(name, hospitals, shift):
        rows = {
            f"s{at}": {"patient_id": str(at), "grade": "ab"[at // 2 % 2], "lab": hospitals[at % 2]}
            for at in range(24)
        }
        bags = {key: bag + shift for key, bag in random_bags(dict.fromkeys(rows, 3)).items()}
        return make_collection(tmp_path / name, bags, rows).folder

    model = train_mil(
        collection("ours", "AB", 0), label="grade", epochs=1, out=tmp_path / "m"
    ).model
    scores = score_slides(collection("theirs", "AX", 1), model, label="grade")
    assert {(it.hospital, it.case_trained_on) for it in scores} == {("A", True), ("X", False)}


def test_duplicate_slides_stay_in_one_part(tmp_path):
    bags = random_bags({f"s{at}": 20 for at in range(20)})
    bags |= {f"copy{at}": bags[f"s{at}"] for at in range(20)}
    rows = {name: {"grade": "ab"[int(name[-1]) % 2]} for name in bags}
    cohort = select_cohort(make_collection(tmp_path, bags, rows).snapshot(), Study(label="grade"))
    for fold in make_folds(cohort, 3, 0):
        for part in fold.parts.values():
            names = {cohort.slides[at].slide_id for at in part}
            assert len(names) == 2 * len({name.lstrip("scopy") for name in names})


def gdc_rows():
    rows = {}
    for at in range(60):
        is_dead, days = at % 3 == 0, str(100 + 30 * at)
        rows[f"s{at:02}"] = {
            "days": days,
            "vital_status": "Dead" if is_dead else "Alive",
            "censorship": str(int(not is_dead)),
            "censor": str(int(is_dead)),
            "status": "21"[not is_dead],
            "dead_or_alive": str(int(is_dead)),
            "status_(1=dead,_0=alive)": str(int(is_dead)),
            "followup_years": days,
            "year_of_death": "2005" * is_dead,
            "days_to_death": days if is_dead else "'--",
            "days_to_last_follow_up": "50" if is_dead else days,
        }
    return rows


def without(rows, *columns):
    return {name: {k: v for k, v in row.items() if k not in columns} for name, row in rows.items()}


@pytest.mark.parametrize(
    ("label", "event", "absent"),
    [
        ("days", "censorship", ["vital_status"]),
        ("days", "censor", []),
        ("days", "censor=1", ["vital_status"]),
        ("days", "status=2", []),
        ("days", "dead_or_alive", []),
        ("days", "Status (1=dead, 0=alive)=1", ["vital_status"]),
        ("followup_years", "vital_status", []),
        ("days_to_death", "vital_status", []),
        ("days_to_last_follow_up", "Vital Status", []),
    ],
)
def test_survival_tables_are_read_the_right_way_round(tmp_path, label, event, absent):
    rows = without(gdc_rows(), *absent)
    cohort = cohort_of(tmp_path, rows, label=label, task="survival", event=event)
    assert cohort.events.tolist() == [at % 3 == 0 for at in range(60)]
    assert cohort.targets.tolist() == [100 + 30 * at for at in range(60)]
    assert not list(confounders(cohort, make_folds(cohort, 3, 0)))


@pytest.mark.parametrize(
    ("options", "absent", "message"),
    [
        ({"event": "censor"}, ["vital_status"], "Give `event='censor=1'` if 1 is the event"),
        ({"event": "status"}, [], "as in `event='status=VALUE'`"),
        ({"event": "dead_or_alive"}, ["vital_status"], "1 may mean an event or none"),
        ({"event": "status=3"}, [], "No status is 3"),
        ({"label": "days_to_death"}, ["days_to_last_follow_up"], "0 of 20 .* 40 of 40 without"),
        ({"group": "censorship"}, [], "censorship is an outcome"),
        ({"covariates": ["days_to_death"]}, [], "days_to_death is an outcome"),
    ],
)
def test_a_survival_table_that_is_unclear_or_biased_is_refused(tmp_path, options, absent, message):
    study = {"label": "days", "task": "survival", "event": "vital_status", **options}
    with pytest.raises((CohortError, UsageError), match=message):
        cohort_of(tmp_path, without(gdc_rows(), *absent), **study)


def test_slides_add_to_covariates_only_what_those_lack(study, tmp_path):
    def trained(*covariates):
        outcome = {"label": "months", "task": "survival", "event": "died", **STUDY}
        return train_mil(
            study.folder, out=tmp_path / covariates[0], covariates=covariates, **outcome
        )

    # Age is the severity itself, and sex is noise.
    beside_sex, beside_age = trained("sex"), trained("age", "sex")
    assert beside_sex.added["c_index"].low > 0.1 > beside_age.added["c_index"].high
    assert beside_age.clinical["c_index"].value > 0.75 > beside_sex.clinical["c_index"].high
    table = table_of(beside_age.model).set_index("case_id").assign(high=lambda it: it.risk >= 0)
    for name in ("clinical", "combined"):
        folds = (fold for _, fold in table.groupby("fold"))
        found = [concordance_index(it.label, -it[f"{name}_risk"], it.event) for it in folds]
        assert getattr(beside_age, name)["c_index"].value == pytest.approx(np.mean(found))
    cases = {slide.case_id: slide.metadata for slide in study.slides()}
    table["age"] = [float(cases[case]["age"]) for case in table.index]
    table["male"] = [cases[case]["sex"] == "M" for case in table.index]
    stored = json.loads((beside_age.model / "metrics.json").read_text())
    for name, columns in (("hazard_ratio", []), ("adjusted_hazard_ratio", ["age", "male"])):
        fitted = CoxPHFitter().fit(table[["label", "event", "high", *columns]], "label", "event")
        limits = np.exp(fitted.confidence_intervals_.loc["high"]).tolist()
        assert stored["intervals"][name] == pytest.approx(limits, rel=1e-3)
    high, low = table[table.high], table[~table.high]
    test = logrank_test(high.label, low.label, high.event, low.event)
    assert stored["log_rank_p"] == pytest.approx(test.p_value)
    assert "Number at risk" in (beside_age.model / "report-kaplan-meier.svg").read_text()

    external = score_slides(study.folder, beside_sex.model, label="months").summary
    assert (external.cases, external.group, external.covariates) == (30, "hospital", ["sex"])
    assert external.added["c_index"].value > 0.1 and external.adjusted_hazard_ratio.value > 1


@pytest.mark.parametrize(("label", "task"), [("old", "classify"), ("age", "regress")])
def test_covariates_of_classes_and_numbers(study, tmp_path, label, task):
    options = {"label": label, "task": task, "covariates": ["sex", "lottery"], **STUDY}
    result = train_mil(study.folder, out=tmp_path, **options)
    name = next(iter(result.metrics))
    assert result.added[name].low > 0.1 and result.combined[name].value > 0.85


@pytest.mark.parametrize("model", ["dtfd", "linear", "blend"])
def test_each_kind_of_model_scores_and_points_at_its_tiles(study, tmp_path, model):
    result = train_mil(study.folder, label="old", model=model, out=tmp_path, **STUDY)
    table, share = table_of(tmp_path), {"dtfd": 1, "linear": 0, "blend": 0.5}[model]
    blend = share * table.dtfd_p_yes + (1 - share) * table.baseline_p_yes
    assert table.p_yes.tolist() == pytest.approx(blend.tolist(), abs=1e-6)
    assert {fold.chosen for fold in result.folds} == {model}
    new = [slide for slide in study.slides() if slide.metadata["cohort"] == "new"]
    oldest = max(new, key=lambda slide: float(slide.metadata["age"]))
    scored = Scorer(tmp_path).score(study.read(oldest).features)
    assert scored.prediction == "yes" and scored.tile_probabilities[:, 1].argmax() < 4


def test_validation_passes_over_a_network_that_learnt_nothing(study, tmp_path):
    options = {**STUDY, "epochs": 1, "learning_rate": 1e-12, "group": "none"}
    result = train_mil(study.folder, label="age", task="regress", out=tmp_path, **options)
    assert result.metrics["pearson"].value > 0.85 > result.network["pearson"].value
    assert "dtfd" not in {fold.chosen for fold in result.folds}


def test_a_fold_at_chance_stays_out_of_the_saved_model(study, tmp_path, monkeypatch):
    def flawed(cohort, means, fold, blinding):
        models = fit_baseline(cohort, means, fold, blinding)
        return [
            replace(it, weights=-it.weights, biases=-it.biases) if fold.number == 1 else it
            for it in models
        ]

    monkeypatch.setattr("pathembed.mil.cross_validation.fit_baseline", flawed)
    options = {**STUDY, "epochs": 1, "model": "linear"}
    result = train_mil(study.folder, label="old", out=tmp_path, **options)
    assert [fold.in_ensemble for fold in result.folds] == [True, False, True]
    assert Scorer(tmp_path).training["members"] == ["linear"] * 2
    assert "without fold 1" in result.choice_text


def test_an_external_cohort_counts_only_unseen_patients_and_compares_models(study, tmp_path):
    for model in ("dtfd", "linear"):
        train_mil(study.folder, label="old", model=model, out=tmp_path / model, **STUDY)
        files = ["--csv", tmp_path / f"{model}.csv", "--metrics", tmp_path / f"{model}.json"]
        files += ["--html", tmp_path / f"{model}.html", "--label", "old"]
        assert "On 30 unseen cases" in run("score", tmp_path / model, "-c", study.folder, *files)
    table = pd.read_csv(tmp_path / "dtfd.csv")
    unseen = table[~table.case_trained_on]
    first, second = (json.loads((tmp_path / f"{it}.json").read_text()) for it in ("dtfd", "linear"))
    assert (len(table), first["group"]) == (120, "hospital")
    assert first["auc"] == pytest.approx(roc_auc_score(unseen.label == "yes", unseen.p_yes))
    assert first["baseline"]["auc"] == pytest.approx(second["auc"], abs=0.03)
    recall = (unseen.prediction[unseen.label == "no"] == "no").mean()
    assert first["by_class"]["no"]["sensitivity"] == pytest.approx(recall)
    page = (tmp_path / "dtfd.html").read_text()
    assert "By hospital" in page and "By died" not in page and "By old" not in page
    (gap,) = compare_mil([tmp_path / "dtfd.csv", tmp_path / "linear.csv"])
    assert gap.cases == 30
    assert gap.metrics["f1"].value == pytest.approx(first["f1"] - second["f1"])
    seen = score_slides(study.folder, tmp_path / "dtfd", where="cohort=old", label="old")
    assert seen.summary is None
    with pytest.raises(CohortError, match="trained on all of these"):
        score_metrics(seen, Scorer(tmp_path / "dtfd"))


def test_a_case_at_two_hospitals_joins_them(study):
    cohort = select_cohort(study.snapshot(), Study(label="custom", group="block"))
    assert not cohort.groups.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "age", "group": "none"}, "use `task='regress'`"),
        ({"label": "sex", "task": "regress"}, "needs numbers in sex, which holds F, M"),
        ({"label": "months", "task": "survival"}, "`event` go together"),
        ({"label": "months", "task": "survival", "event": "sex"}, "must hold 1 for an event"),
        ({"label": "block", "by": "case"}, "different labels"),
        ({"label": "sex", "where": "cohort=other"}, "No slide is left"),
        ({"label": "cohort", "group": "cohort"}, "cohort is an outcome"),
        ({"label": "sex", "group": "block"}, "no honest split.*shared patients"),
        ({"label": "custom", "where": "hospital=h0,h1,h3"}, "All of 'a' comes from one hospital"),
        ({"label": "sex", "covariates": "block", "where": "block=0"}, "A covariate must vary"),
        ({"label": "sex", "breakdown": "stage"}, "column 'stage'"),
    ],
)
def test_a_study_that_cannot_be_done_is_refused(study, tmp_path, options, message):
    with pytest.raises((CohortError, UsageError), match=message):
        train_mil(study.folder, out=tmp_path, **options)


def test_a_perfect_validation_ends_the_training(study, tmp_path):
    options = {**STUDY, "epochs": 200, "where": "age=0..50,70..200", "folds": 2}
    result = train_mil(study.folder, label="old", out=tmp_path, **options)
    assert max(len(fold.history) for fold in result.folds) < 40
