"""Feature extraction as most tools do it: OpenSlide, a DataLoader target all cores, and torch."""

import time
from contextlib import suppress
from pathlib import Path

import openslide
import torch
import transformers
from torchvision.transforms import functional

from pathembed.export.loading import load_source
from pathembed.export.networks import PooledTransformer
from pathembed.export.repository.description import ModelDescription
from pathembed.export.sources import resolve_recorded
from pathembed.slides.tiling import TilePlan
from pathembed.support.processes import usable_cores

_BATCHES = {"cuda": 64, "cpu": 8}
_PREFETCHED = 2


class _Tiles(torch.utils.data.Dataset[torch.Tensor]):
    """The plan's tiles, again and again."""

    def __init__(self, path: Path, plan: TilePlan, model: ModelDescription) -> None:
        self._path, self._plan, self._model = path, plan, model
        self._slide: openslide.OpenSlide | None = None

    def __len__(self) -> int:
        return 2**31

    def __getitem__(self, index: int) -> torch.Tensor:
        self._slide = self._slide or openslide.OpenSlide(self._path)
        row, model = index % len(self._plan), self._model
        side = int(self._plan.size_px[row])
        region = self._slide.read_region(self._plan.coords[row].tolist(), 0, (side, side))
        tile = functional.to_tensor(region.convert("RGB").resize((model.input_px,) * 2))
        normalised: torch.Tensor = functional.normalize(tile, model.mean, model.std)
        return normalised


def peer_rate(
    model: ModelDescription, slide: Path, plan: TilePlan, device: str, seconds: float
) -> float:
    """Tiles a second, once the workers have started and their first batches are used up.

    torch gets its fused attention and, on a GPU, autocast and cuDNN's own search.
    """
    target, cores = torch.device(device), usable_cores()
    on_gpu = target.type == "cuda"
    torch.set_num_threads(cores)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    torch.backends.cudnn.benchmark = True
    source = resolve_recorded(model.source, model.revision)
    network = load_source(source, may_guess=True)[0].network.to(target)
    if isinstance(network, PooledTransformer):
        with suppress(ValueError):  # It has no attention.
            network.model.set_attn_implementation("sdpa")
    loader = torch.utils.data.DataLoader(
        _Tiles(slide, plan, model),
        _BATCHES[target.type],
        num_workers=cores,
        pin_memory=on_gpu,
        prefetch_factor=_PREFETCHED,
    )
    batches = iter(loader)

    def one_round() -> int:
        """Encode one batch from each worker, since they all deliver at the same time."""
        with torch.inference_mode(), torch.autocast(target.type, enabled=on_gpu):
            vectors = (network(next(batches).to(target, non_blocking=True)) for _ in range(cores))
            return sum(len(batch.float().cpu()) for batch in vectors)

    for _ in range(_PREFETCHED + 1 if on_gpu else 1):
        one_round()
    started, tiles = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        tiles += one_round()
    return tiles / (time.perf_counter() - started)
