"""DTFD-MIL (Zhang et al., CVPR 2022): double-tier feature distillation over pseudo-bags."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pathembed.support.arrays import Integers

REDUCED_DIM = 512
ATTENTION_DIM = 128
HASH_MODULUS = 2**31 - 1
HASH_MULTIPLIER = 48271


def scoring_split(tiles: int, pseudo_bags: int, salt: int) -> Integers:
    """Each tile's pseudo-bag outside training: pseudo-random, and simple enough for a graph.

    Each run of `pseudo_bags` tiles is spread from a hashed start, so their sizes are within one.
    """
    at = np.arange(tiles)
    mixed = (at // pseudo_bags + salt) * HASH_MULTIPLIER % HASH_MODULUS
    return (at + mixed * mixed % HASH_MODULUS) % pseudo_bags


class Outputs(NamedTuple):
    slide_logits: Tensor
    """[classes], from tier 2."""
    pseudo_bag_logits: Tensor
    """[pseudo-bags, classes], from tier 1."""


class GatedAttention(nn.Module):
    """Scores `wᵀ(tanh(V h) ⊙ sigmoid(U h))`. V and U are the two halves of one layer."""

    def __init__(self) -> None:
        super().__init__()
        self.branches = nn.Linear(REDUCED_DIM, 2 * ATTENTION_DIM)
        self.score = nn.Linear(ATTENTION_DIM, 1)

    def forward(self, vectors: Tensor) -> Tensor:
        content, gate = self.branches(vectors).chunk(2, dim=1)
        scores: Tensor = self.score(content.tanh() * gate.sigmoid())
        return scores.T


class Dtfd(nn.Module):
    """The two-tier network.

    MaxS and MaxMinS rank a pseudo-bag's tiles by the class `positive`, or if that is None by the
    class that is predicted for the pseudo-bag.
    """

    def __init__(self, dim: int, classes: int, distill: str, positive: int | None) -> None:
        super().__init__()
        self.distill, self.positive = distill, positive
        self.reducer = nn.Linear(dim, REDUCED_DIM, bias=False)
        self.attention = GatedAttention()
        self.classifier = nn.Linear(REDUCED_DIM, classes)
        self.slide_attention = GatedAttention()
        self.slide_classifier = nn.Linear(REDUCED_DIM, classes)

    def clipping_groups(self) -> list[list[nn.Parameter]]:
        tier_1 = (self.reducer, self.attention, self.classifier)
        tier_2 = [*self.slide_attention.parameters(), *self.slide_classifier.parameters()]
        return [*(list(module.parameters()) for module in tier_1), tier_2]

    def forward(self, features: Tensor, members: Tensor) -> Outputs:
        """`features` is [tiles, dim]; `members` [pseudo-bags, tiles] marks who is in which."""
        reduced = self.reducer(features).relu()
        attention = torch.where(members, self.attention(reduced), -torch.inf).softmax(dim=1)
        pooled = attention @ reduced
        logits = self.classifier(pooled)
        with torch.no_grad():
            distilled = self._distilled(reduced, attention, members, pooled, logits).detach()
        slide_vector = self.slide_attention(distilled).softmax(dim=1) @ distilled
        return Outputs(self.slide_classifier(slide_vector)[0], logits)

    def _distilled(
        self, reduced: Tensor, attention: Tensor, members: Tensor, pooled: Tensor, logits: Tensor
    ) -> Tensor:
        if self.distill == "afs":
            return pooled
        if self.distill == "mas":
            return reduced[attention.argmax(dim=1)]
        # Log-probabilities rank as probabilities do. In float64 they also tell apart the tiles of
        # a large bag, whose tiny attention leaves them all near 1 / classes.
        tile_logits = attention.sum(dim=0)[:, None] * (reduced @ self.classifier.weight.T)
        by_class = tile_logits.double().log_softmax(dim=1).T
        ranks = by_class[logits.argmax(dim=1) if self.positive is None else self.positive]
        chosen = [torch.where(members, ranks, -torch.inf).argmax(dim=1)]
        if self.distill == "maxmins":
            chosen.append(torch.where(members, -ranks, -torch.inf).argmax(dim=1))
        return reduced[torch.cat(chosen)]


def membership(pseudo_bag_of: Integers, device: torch.device) -> Tensor:
    """A mask [pseudo-bags, tiles] of which tile is in which. Empty pseudo-bags get no row."""
    return torch.from_numpy(pseudo_bag_of == np.unique(pseudo_bag_of)[:, None]).to(device)
