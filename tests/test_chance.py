"""On labels that carry no information, no figure that is printed shows skill.

`tests/mil/test_studies.py` does this for slide models.
"""

import numpy as np
import pytest

import pathembed
from tests.support.collections import make_collection

DIM, TILES = 24, 8


def noise(folder, seed, counts, scale=1, hospitals=0):
    """Each patient, and each hospital, has a look of its own, which says nothing of the label."""
    random = np.random.default_rng(seed)
    labels = random.permutation(np.repeat(list("ABCDE"[: len(counts)]), counts))
    looks, bags, columns = random.normal(size=(max(hospitals, 1), DIM)), {}, {}
    for at, label in enumerate(labels.tolist()):
        own = looks[at % len(looks)] + random.normal(size=DIM) + random.normal(size=(TILES, DIM))
        bags[f"s{at:02}"] = scale * (3 + own)
        columns[f"s{at:02}"] = {"label": label, "batch": str(at % 3)}
        columns[f"s{at:02}"] |= {"hospital": str(at % hospitals)} if hospitals else {}
    return make_collection(folder / str(seed), bags, columns).folder


def test_bags_of_zeros_get_no_suggestion(tmp_path):
    scored = pathembed.evaluate(noise(tmp_path, 0, [6, 6], scale=0), by="tile")
    assert [scores.refused for scores in scored.suggestions.values()] == pytest.approx([1, 1])
    assert scored.overall.mean_auc == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(
    ("counts", "hospitals"), [([3] * 5, 0), ([12, 4, 2], 0), ([12, 12], 4)], ids=str
)
def test_evaluate_finds_no_skill(tmp_path, counts, hospitals):
    chance, right, answered = 1 / len(counts), 0, 0
    folders = [noise(tmp_path, seed, counts, hospitals=hospitals) for seed in range(6)]
    for learn in (None, "label"):
        runs = [pathembed.evaluate(folder, by="tile", learn=learn) for folder in folders]
        auc, acc, hi = np.mean(
            [(it.overall.mean_auc, it.overall.mean_acc, it.overall.mean_hi) for it in runs], axis=0
        )
        assert auc < 0.55 and acc < 10 * chance + 0.5 and hi > 10 * (1 - chance) - 0.5
    for scores in (run.suggestions["query"] for run in runs):
        right, answered = right + scores.top1, answered + 1 - scores.refused
    assert answered < 0.2 * len(runs)
    assert right <= (chance + 0.05) * answered + 1e-9


def test_linear_probes_and_batch_effects_find_no_skill(tmp_path):
    folders = [noise(tmp_path, seed, [12, 12, 6]) for seed in range(12)]
    probes = [pathembed.probe(folder, "label") for folder in folders]
    models = [pathembed.train_tissue(it, out=it / "model") for it in folders]
    effects = [pathembed.qc(folder, batch="batch").batch for folder in folders]
    for results in (
        probes,
        models,
        *zip(*((it.batch, it.diagnosis) for it in effects), strict=True),
    ):
        assert np.mean([it.balanced_accuracy for it in results]) < 1 / 3 + 0.05
    assert sum(probe.interval[0] > 1 / 3 for probe in probes) <= 1
    gaps = [it.robustness_index - it.robustness_by_chance for it in effects]
    assert abs(np.mean(gaps)) < 0.05
    assert sum("too close to chance" not in it.verdict for it in effects) <= 2
