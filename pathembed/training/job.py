"""What a run works on, and how its tiles become a network's input on the run's device."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pathembed.export.backbone import Backbone
from pathembed.support.arrays import Integers, Vectors
from pathembed.support.progress import progress_bar
from pathembed.training.dataset import Batch, TileLabels, TileSet
from pathembed.training.recipes import STAIN_RANGES, TrainingRecipe
from pathembed.training.views import View, make_views

Network = Callable[[Tensor], Tensor]

# A CPU is fastest while a batch's activations stay in its cache.
_CPU_BATCH, _GPU_BATCH = 4, 32
_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Job:
    """`start` is the encoder that the run begins with, and `dim` the length of its vectors."""

    recipe: TrainingRecipe
    start: Backbone
    dim: int
    tiles: TileSet
    labels: TileLabels
    device: torch.device
    precision: str

    @cached_property
    def _mean_and_std(self) -> Tensor:
        values = torch.tensor([self.start.mean, self.start.std], device=self.device)
        return 255 * values.view(2, 3, 1, 1)

    def network_inputs(self, batch: Batch, views: Sequence[View]) -> list[Tensor]:
        """Each view of the batch, normalised and on the device."""
        tiles, (mean, std) = batch.tiles.to(self.device, non_blocking=True), self._mean_and_std
        changed = make_views(tiles, batch.stains, views, self.recipe)
        return [images.sub_(mean).div_(std) for images in changed]

    def autocast(self) -> torch.autocast:
        half = _HALF.get(self.precision)
        return torch.autocast(self.device.type, half, enabled=half is not None)

    @torch.no_grad()
    def encode(self, network: Network, rows: Integers, view: View, title: str) -> Vectors:
        """The vectors of some tiles. For the same rows, every network gets the same views."""
        size = _CPU_BATCH if self.device.type == "cpu" else _GPU_BATCH
        plan = np.split(rows, range(size, len(rows), size))
        bar = progress_bar(desc=title, total=len(rows), unit="tile", leave=False, shown=True)
        vectors = []
        torch.manual_seed(self.recipe.seed)
        with bar, closing(self.tiles.batches(plan)) as batches:
            for batch in batches:
                (images,) = self.network_inputs(batch, [view])
                with self.autocast():
                    # A copy, as a class token is a view that would keep every token in memory.
                    vectors.append(network(images).float().cpu().numpy().copy())
                bar.update(len(images))
        return np.concatenate(vectors)

    def encode_restained(self, network: Network, rows: Integers) -> Vectors:
        """The stains do not depend on what the run trained on, so that runs can be compared."""
        fixed = replace(self.recipe, stain_ranges=STAIN_RANGES["narrow"], seed=2**31)
        return replace(self, recipe=fixed).encode(network, rows, View(), "Comparing, re-stained")
