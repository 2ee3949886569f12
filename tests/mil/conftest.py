import pytest

from pathembed.mil.training import train_mil
from tests.support.cohorts import STUDY, needle_cohort, study_cohort


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    return needle_cohort(tmp_path_factory.mktemp("cohort"))


@pytest.fixture(scope="session")
def trained(tmp_path_factory, cohort):
    out, settings = (
        tmp_path_factory.mktemp("model"),
        {"epochs": 8, "learning_rate": 1e-3, "by": "slide"},
    )
    return train_mil(cohort.folder, label="grade", out=out, folds=3, **settings)


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    return study_cohort(tmp_path_factory.mktemp("study"))


@pytest.fixture(scope="session")
def survival(tmp_path_factory, study):
    outcome = {"label": "months", "task": "survival", "event": "died"}
    return train_mil(study.folder, out=tmp_path_factory.mktemp("risk"), **outcome, **STUDY)
