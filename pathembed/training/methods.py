"""The training methods. Each wraps a backbone, takes a batch's views, and gives their loss.

Losses are over the batches of all processes. Those of MoCo and TiCo are not lightly's, whose MoCo
loss lacks the 2τ factor, and whose TiCo loss stops the gradient at the covariance.
"""

import copy
import math

import torch
from lightly.loss import NTXentLoss
from lightly.models.modules.heads import SimCLRProjectionHead, TiCoProjectionHead
from lightly.models.utils import update_momentum
from torch import Tensor, nn
from torch.nn import functional

from pathembed.training import processes
from pathembed.training.recipes import TrainingRecipe

_TICO_MEMORY = 0.9
_TICO_CONTRAST = 20


class Method(nn.Module):
    """`forward` runs the networks, perhaps in half precision. `loss` gets their float32 outputs."""

    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def before_step(self, progress: float) -> None:
        """`progress` is the share of the run that is done."""

    def forward(self, views: list[Tensor]) -> list[Tensor]:
        return [self.head(self.backbone(view)) for view in views]

    def loss(self, outputs: list[Tensor], labels: Tensor) -> Tensor:
        raise NotImplementedError


class MoCo(Method):
    """MoCo v3 (Chen et al., 2021), or PathMoCo with `extra_loss`."""

    def __init__(self, backbone: nn.Module, dim: int, temperature: float, extra_loss: bool) -> None:
        super().__init__(backbone, nn.Sequential(*_mlp(dim), nn.BatchNorm1d(256, affine=False)))
        self.predictor = nn.Sequential(*_mlp(256))
        self.momentum_encoder = copy.deepcopy(nn.Sequential(backbone, self.head))
        self.momentum_encoder.requires_grad_(False)
        self.temperature = temperature
        self.extra_loss = extra_loss

    def before_step(self, progress: float) -> None:
        momentum = 1 - 0.005 * (1 + math.cos(math.pi * progress))
        update_momentum(nn.Sequential(self.backbone, self.head), self.momentum_encoder, momentum)

    def forward(self, views: list[Tensor]) -> list[Tensor]:
        with torch.no_grad():
            keys = [self.momentum_encoder(view) for view in views]
        return [*map(self.predictor, super().forward(views)), *keys]

    def loss(self, outputs: list[Tensor], labels: Tensor) -> Tensor:
        q1, q2, k1, k2 = outputs
        return moco_loss(q1, q2, k1, k2, self.temperature, extra=self.extra_loss)


class SimCLR(Method):
    def __init__(self, backbone: nn.Module, dim: int, temperature: float) -> None:
        super().__init__(backbone, SimCLRProjectionHead(dim, 512, 128, batch_norm=False))
        self.nt_xent = NTXentLoss(temperature, gather_distributed=processes.count() > 1)

    def loss(self, outputs: list[Tensor], labels: Tensor) -> Tensor:
        loss: Tensor = self.nt_xent(*outputs)
        return loss


class TiCo(Method):
    """As the retrieval paper ran it: no momentum encoder, and gradients through both views."""

    def __init__(self, backbone: nn.Module, dim: int) -> None:
        super().__init__(backbone, TiCoProjectionHead(dim, 512, 128))
        self.covariance = nn.Buffer(torch.zeros(128, 128))

    def loss(self, outputs: list[Tensor], labels: Tensor) -> Tensor:
        loss, covariance = tico_loss(outputs[0], outputs[1], self.covariance)
        if self.training:
            self.covariance.copy_(covariance)
        return loss


class Supervised(Method):
    def __init__(self, backbone: nn.Module, dim: int, classes: int) -> None:
        super().__init__(backbone, nn.Linear(dim, classes))

    def loss(self, outputs: list[Tensor], labels: Tensor) -> Tensor:
        return functional.cross_entropy(outputs[0], labels)


def build_method(recipe: TrainingRecipe, backbone: nn.Module, dim: int, classes: int) -> Method:
    match recipe.method:
        case "supervised":
            return Supervised(backbone, dim, classes)
        case "simclr":
            return SimCLR(backbone, dim, recipe.temperature)
        case "tico":
            return TiCo(backbone, dim)
    return MoCo(backbone, dim, recipe.temperature, recipe.extra_loss)


def _mlp(inputs: int) -> list[nn.Module]:
    return [
        nn.Linear(inputs, 4096, bias=False),
        nn.BatchNorm1d(4096),
        nn.ReLU(inplace=True),
        nn.Linear(4096, 256, bias=False),
    ]


def contrastive_loss(queries: Tensor, keys: Tensor, temperature: float) -> Tensor:
    """InfoNCE of each query with its own key among all keys. No gradient reaches the keys."""
    keys = processes.gather(functional.normalize(keys.detach()))
    logits = functional.normalize(queries) @ keys.T / temperature
    own = torch.arange(len(queries), device=queries.device) + len(queries) * processes.rank()
    return 2 * temperature * functional.cross_entropy(logits, own)


def moco_loss(
    q1: Tensor, q2: Tensor, k1: Tensor, k2: Tensor, temperature: float, *, extra: bool
) -> Tensor:
    """MoCo v3's loss. With `extra`, PathMoCo's, which also contrasts views within an encoder."""
    across = contrastive_loss(q1, k2, temperature) + contrastive_loss(q2, k1, temperature)
    if not extra:
        return across
    within = contrastive_loss(q1, q2, temperature) + contrastive_loss(k1.detach(), k2, temperature)
    return (across + within) / 2


def tico_loss(z1: Tensor, z2: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
    """The loss, and the running covariance that follows `previous`."""
    z1, z2 = (processes.gather(functional.normalize(z)) for z in (z1, z2))
    covariance = _TICO_MEMORY * previous + (1 - _TICO_MEMORY) * z1.T @ z1 / len(z1)
    invariance = 1 - (z1 * z2).sum(dim=1).mean()
    contrast = (z1 @ covariance * z1).sum(dim=1).mean()
    return invariance + _TICO_CONTRAST * contrast, covariance.detach()
