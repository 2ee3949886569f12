import numpy as np
import onnxruntime
import pytest
import torch

from pathembed.mil.bags import Scaling
from pathembed.mil.choosing import Choice
from pathembed.mil.comparators import LinearModel
from pathembed.mil.fitting import Member
from pathembed.mil.network import Dtfd, membership, scoring_split
from pathembed.mil.saving import ensemble_graph
from pathembed.mil.settings import DISTILLATIONS

CPU = torch.device("cpu")


def softmax(values):
    raised = np.exp(values - values.max(axis=-1, keepdims=True))
    return raised / raised.sum(axis=-1, keepdims=True)


def by_the_paper(member, bag):
    """The slide's and the tiles' probabilities, one pseudo-bag at a time."""
    network = member.network
    w = {name: it.double().numpy() for name, it in network.state_dict().items()}

    def attend(name, h):
        both = h @ w[f"{name}.branches.weight"].T + w[f"{name}.branches.bias"]
        gated = np.tanh(both[:, :128]) / (1 + np.exp(-both[:, 128:]))
        return softmax(gated @ w[f"{name}.score.weight"][0])

    reduced = ((bag - member.scaling.mean) / member.scaling.spread @ w["reducer.weight"].T).clip(0)
    split = scoring_split(len(bag), member.pseudo_bags, member.salt)
    distilled, tiles = [], np.empty((len(bag), len(w["classifier.bias"])))
    for number in np.unique(split):
        h = reduced[split == number]
        a = attend("attention", h)
        tiles[split == number] = p = softmax(a[:, None] * h @ w["classifier.weight"].T)
        own = (w["classifier.weight"] @ (a @ h) + w["classifier.bias"]).argmax()
        ranks = p[:, own if network.positive is None else network.positive]
        distilled += {
            "afs": [a @ h],
            "mas": [h[a.argmax()]],
            "maxs": [h[ranks.argmax()]],
            "maxmins": [h[ranks.argmax()], h[ranks.argmin()]],
        }[network.distill]
    slide = attend("slide_attention", np.array(distilled)) @ distilled
    return softmax(w["slide_classifier.weight"] @ slide + w["slide_classifier.bias"]), tiles


@pytest.mark.parametrize(("classes", "positive"), [(2, 0), (3, None)])
@pytest.mark.parametrize("distill", DISTILLATIONS)
def test_torch_and_the_graph_follow_the_paper(distill, classes, positive):
    torch.manual_seed(0)
    scaling = Scaling(*np.float32([[2] * 6, [0.2] * 6]))
    members = [Member(Dtfd(6, classes, distill, positive), scaling, 4, it, CPU) for it in (1, 99)]
    unused = LinearModel(np.zeros((6, classes)), np.zeros(classes))
    session = onnxruntime.InferenceSession(
        ensemble_graph([Choice(member, unused, "dtfd") for member in members]),
        providers=["CPUExecutionProvider"],
    )
    for tiles in (1, 3, 37, 9000):
        bag = np.random.default_rng(tiles).normal(2, 1, (tiles, 6)).astype(np.float32)
        slides, rows = zip(*(by_the_paper(member, bag) for member in members), strict=True)
        np.testing.assert_allclose(members[0].probabilities(bag), slides[0], atol=1e-4)
        slide, by_tile = session.run(None, {"features": bag})
        np.testing.assert_allclose(slide, np.mean(slides, axis=0), atol=1e-4)
        np.testing.assert_allclose(by_tile, np.mean(rows, axis=0), atol=1e-4)


def test_pseudo_bags_differ_by_one_tile_at_most():
    assert all(np.ptp(np.bincount(scoring_split(n, 5, 7), minlength=5)) <= 1 for n in range(1, 60))


def test_the_second_tiers_loss_leaves_the_first_tier_alone():
    network = Dtfd(6, 2, "afs", 1)
    network(torch.randn(8, 6), membership(np.arange(8) % 4, CPU)).slide_logits[0].backward()
    reached = {name.split(".")[0] for name, it in network.named_parameters() if it.grad is not None}
    assert reached == {"slide_attention", "slide_classifier"}
