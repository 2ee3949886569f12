import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pathembed.stats.folds import assign_folds, hold_out

SIZES = st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=9), min_size=1, max_size=4)


def cohort(sizes):
    """Rows' groups and classes, from the sizes of each class's groups."""
    flat = [size for of_class in sizes for size in of_class]
    classes = np.repeat(np.arange(len(sizes)), list(map(len, sizes)))
    return np.repeat(np.arange(len(flat)), flat), np.repeat(classes, flat)


@given(SIZES, st.integers(2, 5))
def test_groups_stay_whole_and_a_class_reaches_as_many_folds_as_it_can(sizes, count):
    groups, classes = cohort(sizes)
    folds = assign_folds(groups, classes, count)
    assert len(set(zip(groups, folds, strict=True))) == groups.max() + 1
    assert folds.max() + 1 == min(count, groups.max() + 1)
    for number, of_class in enumerate(sizes):
        assert len(set(folds[classes == number])) == min(count, len(of_class))


@given(SIZES, st.floats(0.05, 0.5))
def test_every_class_is_left_to_learn_and_is_held_out_if_it_can_be(sizes, share):
    groups, classes = cohort(sizes)
    held = hold_out(groups, classes, share)
    assert not set(groups[held]) & set(groups[~held])
    assert set(classes[~held]) == set(classes)
    assert set(classes[held]) == {at for at, of_class in enumerate(sizes) if len(of_class) > 1}


def test_groups_of_uneven_size_are_shared_evenly():
    groups = np.repeat(np.arange(40), np.random.default_rng(1).integers(1, 40, 40))
    folds, held = assign_folds(groups, groups % 2, 5), hold_out(groups, groups % 2, 0.3)
    for ours in (groups % 2 == 0, groups % 2 == 1):
        assert np.bincount(folds[ours]) / ours.sum() == pytest.approx(0.2, abs=0.02)
        assert held[ours].mean() == pytest.approx(0.3, abs=0.02)
