import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from pathembed.stats.linear import fit_linear, held_out_recalls


@pytest.mark.parametrize(("rows", "dim"), [(300, 10), (30, 60)])
def test_it_is_scikit_learns_shrunk_discriminant_on_repeated_rows(rows, dim):
    random, classes = np.random.default_rng(0), np.arange(rows) % 3
    vectors = (random.normal(size=(rows, dim)) + np.eye(dim)[classes]).astype(np.float32)
    counts = random.integers(1, 4, rows // 3).repeat(3)
    reference = LinearDiscriminantAnalysis("lsqr", shrinkage=0.5)
    reference.fit(vectors.repeat(counts, axis=0), classes.repeat(counts))
    found = fit_linear(vectors, classes, 4, counts.astype(float), shrinkage=0.5)
    expected = reference.decision_function(vectors) + np.log(3)
    np.testing.assert_allclose(found.logits(vectors)[:, :3], expected, atol=1e-3)
    assert 3 not in found.predict(-10 * vectors)


def test_knowing_the_case_does_not_help_and_a_class_of_one_case_has_no_recall():
    random, cases = np.random.default_rng(0), np.arange(410) // 10
    vectors = random.normal(size=(41, 64))[cases] + 0.1 * random.normal(size=(410, 64))
    recalls = held_out_recalls(
        vectors.astype(np.float32), np.where(cases == 40, 2, cases % 2), cases
    )
    assert set(recalls) == {0, 1} and np.mean(list(recalls.values())) < 0.7
