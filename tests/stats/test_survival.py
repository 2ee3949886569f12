"""Statistics of censored times, against lifelines."""

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter, NelsonAalenFitter
from lifelines.statistics import logrank_test
from lifelines.utils import concordance_index

from pathembed.stats import survival

RANDOM = np.random.default_rng(0)
RISKS = RANDOM.normal(size=600).round(1)
TIMES = np.ceil(RANDOM.exponential(8 * np.exp(-RISKS)))
EVENTS = RANDOM.random(600) < 0.6
COUNTS = RANDOM.integers(1, 4, 600)


def test_the_c_index_with_tied_times_and_risks():
    found = survival.concordance(TIMES, EVENTS, RISKS, np.stack([np.ones(600), COUNTS]))
    repeated = [np.repeat(it, COUNTS) for it in (TIMES, -RISKS, EVENTS)]
    expected = [concordance_index(TIMES, -RISKS, EVENTS), concordance_index(*repeated)]
    assert found == pytest.approx(expected)
    assert np.isnan(survival.concordance(TIMES, EVENTS & False, RISKS, np.ones((1, 600))))


def test_curves_and_the_log_rank_test():
    steps, alive = survival.kaplan_meier(TIMES, EVENTS)
    assert alive == pytest.approx(KaplanMeierFitter().fit(TIMES, EVENTS).predict(steps).to_numpy())
    hazard = NelsonAalenFitter(nelson_aalen_smoothing=False).fit(TIMES, EVENTS).predict(steps)
    assert survival.cumulative_hazard(TIMES, EVENTS, steps) == pytest.approx(hazard.to_numpy())
    first = COUNTS == 1
    test = logrank_test(TIMES[first], TIMES[~first], EVENTS[first], EVENTS[~first])
    assert survival.log_rank_p(TIMES, EVENTS, first) == pytest.approx(test.p_value)


def test_the_band_of_a_curve():
    fitted, steps = KaplanMeierFitter().fit(TIMES, EVENTS), np.unique(TIMES)[:-1]
    band = np.transpose(survival.kaplan_meier_band(TIMES, EVENTS))[:-1]
    assert band == pytest.approx(fitted.confidence_interval_.loc[steps].to_numpy(), abs=1e-6)


def test_the_cox_model_with_tied_times():
    vectors = np.column_stack([RISKS, COUNTS])
    vectors = (vectors - vectors.mean(axis=0)) / vectors.std(axis=0, ddof=1)
    table = pd.DataFrame(vectors, columns=["a", "b"]).assign(time=TIMES, event=EVENTS)
    expected = CoxPHFitter(penalizer=0.1).fit(table, "time", "event").params_.to_numpy()
    assert survival.cox_weights(vectors, TIMES, EVENTS, 0.1) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("covariates", [{}, {"risk": RISKS, "count": COUNTS}])
def test_the_hazard_ratio_and_its_interval(covariates):
    table = pd.DataFrame({"high": RISKS > 0, "time": TIMES, "event": EVENTS, **covariates})
    row = CoxPHFitter().fit(table, "time", "event").summary.loc["high"]
    design = np.column_stack(list(covariates.values())) if covariates else None
    found = survival.hazard_ratio(TIMES, EVENTS, RISKS > 0, design)
    expected = [row[f"exp(coef){end}"] for end in ("", " lower 95%", " upper 95%")]
    assert [found.value, *found.interval] == pytest.approx(expected, rel=1e-3)
    assert survival.hazard_ratio(TIMES, EVENTS & (RISKS > 0), RISKS > 0, design) is None
