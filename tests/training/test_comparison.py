"""The verdict on a run, and the intervals behind it."""

import numpy as np
import pytest

from pathembed.training.comparison import (
    RetrievalTask,
    compare,
    effective_rank,
    labels_to_judge_by,
    score_retrieval,
)
from pathembed.training.dataset import TileLabels

CASES, CLASSES = np.arange(240) // 40, np.arange(240) % 4


def task_of(held_out=6, labelled=True):
    labels = TileLabels(CASES.astype(str), CLASSES, "grade")
    queries = np.flatnonzero(held_out > CASES)
    return RetrievalTask(labels if labelled else labels.without_classes(), queries)


def scores(task, signal=0.0, shift=0.0, seed=0):
    """Of vectors that hold `signal` of their class, and that re-staining moves by `shift`."""
    noise, moves = np.random.default_rng(seed).normal(size=(2, 240, 32))
    clean = (signal * np.eye(32)[CLASSES] + noise).astype(np.float32)
    return score_retrieval(task, clean, (clean + shift * moves).astype(np.float32)[task.queries])


def test_a_query_never_finds_its_own_case():
    labels = TileLabels(np.array(list("xxxxyyy")), np.array([0, 0, 0, 1, 0, 0, 1]), "label")
    vectors = np.eye(7, dtype=np.float32)
    found = score_retrieval(RetrievalTask(labels, np.array([0, 3, 4])), vectors, vectors[:3])
    assert found.counts["mean_acc"].tolist() == [2, 1, 3]


@pytest.mark.parametrize(("signal", "verdict"), [(5, "better"), (2, "no better"), (0, "worse")])
def test_labels_decide_the_verdict(signal, verdict):
    task = task_of()
    found = compare(task, scores(task, 2), scores(task, signal, shift=1))
    assert (found.verdict, found.cases, found.queries) == (verdict, 6, 240)
    assert f"is {verdict} than its start at finding the same grade" in found.conclusion
    assert ("Keep using the start" in found.conclusion) == (verdict != "better")


def test_without_labels_stability_decides_and_one_case_gives_no_figure():
    task = task_of(labelled=False)
    found = compare(task, scores(task, shift=2), scores(task))
    assert (found.verdict, list(found.measures)) == ("better", ["stability"])
    assert found.measures["stability"].trained == 10 and "Only `label`" in found.conclusion
    task = task_of(held_out=1)
    assert compare(task, scores(task, shift=2), scores(task)) is None


@pytest.mark.parametrize("width", [0, 2])
def test_collapse_is_not_taken_for_stability(width):
    task, vectors = task_of(labelled=False), np.ones((240, 32), np.float32)
    vectors[:, :width] = np.random.default_rng(0).normal(size=(240, width))
    found = compare(task, scores(task, shift=2), score_retrieval(task, vectors, vectors))
    assert found.measures["stability"].trained == 10
    assert found.verdict == "collapsed" and "Do not use it" in found.conclusion


def test_the_rank_counts_directions_of_equal_strength():
    axes = np.eye(9, dtype=np.float32)[:5]
    assert effective_rank(np.concatenate([axes, -axes])) == pytest.approx(5)


def test_labels_that_no_other_case_shares_cannot_judge(caplog):
    labels = TileLabels(np.array(list("xxyyzz")), np.array([0, 0, 1, 1, 1, 1]), "grade")
    rows = np.arange(6)
    assert labels_to_judge_by(labels, rows[2:4], rows).column == "grade"
    assert labels_to_judge_by(labels, rows[:2], rows).column is None
    assert "No held-out case shares its grade" in caplog.text
