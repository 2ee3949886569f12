"""`train_encoder`: from the inputs to a checkpoint, and its comparison with the start."""

import hashlib
import logging
import math
import statistics
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from pathembed.errors import DeviceError, Message
from pathembed.export.backbone import Backbone
from pathembed.export.checkpoint import load_checkpoint, write_checkpoint
from pathembed.export.networks import LayerMix
from pathembed.slides.discovery import Source
from pathembed.slides.inputs import Inputs, resolve_inputs
from pathembed.support.files import as_path, as_paths
from pathembed.support.text import brief
from pathembed.tables.cohort import patient_of
from pathembed.tables.frames import Rows, Tabular, one_row
from pathembed.tables.reading import column_name
from pathembed.training import processes
from pathembed.training.backbone import load_start
from pathembed.training.comparison import Comparison, compare_with_start
from pathembed.training.cutting import Group, cut_groups, group_inputs, patch_side, tiling_for
from pathembed.training.dataset import Split, TileSet, hold_out_cases, label_tiles, split_by_case
from pathembed.training.job import Job
from pathembed.training.recipes import TrainingRecipe, fit_to_data, recipe_for
from pathembed.training.refining import Refined, refine
from pathembed.training.run_folder import RunFolder
from pathembed.training.settings import LAYER_MIX, Settings
from pathembed.training.trainer import Trainer
from pathembed.training.views import views_of

log = logging.getLogger(__name__)

_FEWEST_FOR_A_STAIN = 32


@dataclass(frozen=True, kw_only=True)
class TrainingResult(Tabular):
    checkpoint: Path
    method: str
    best_epoch: int
    """Counted from 1."""
    validation_loss: float | None
    epochs: int
    batch_size: int
    mpp: float | None
    train_tiles: int
    validation_tiles: int
    validation_cases: list[str]
    failed: list[dict[str, str]]
    """The `path` and `reason` of each input that was left out as unreadable."""
    comparison: Comparison | None = None
    """With the encoder that the run started from. None with fewer than two held-out cases."""
    kept_start: bool = False
    """Whether the checkpoint holds the start, because refining did not prove to be as good."""

    def table(self) -> Rows:
        """One row, to set beside those of other runs."""
        shown = ("checkpoint", "method", "epochs", "best_epoch", "validation_loss", "kept_start")
        return one_row(self, *shown, verdict=self.comparison and self.comparison.verdict)

    def __repr__(self) -> str:
        verdict = {"verdict": self.comparison.verdict} if self.comparison else {}
        return brief(self, "checkpoint", "best_epoch", "epochs", "validation_loss", **verdict)


def train_encoder(
    inputs: Path | str | Sequence[Path | str],
    out: Path | str,
    *,
    device: str = "auto",
    precision: str = "auto",
    **options: Any,
) -> TrainingResult:
    """Train on slides or patches, into the folder `out`. The same call resumes a stopped run.

    `options` are the fields of `Settings`, such as `preset`, `metadata` or `learning_rate`.
    """
    settings = Settings(**options)
    recipe = recipe_for(settings, processes=processes.started())
    place = processes.choose_device(device)
    precision = processes.choose_precision(precision, place)
    with processes.joined(place), _repeatable(place, recipe.seed):
        found = resolve_inputs(as_paths(inputs), settings.metadata)
        folder = RunFolder(as_path(out))
        with folder.held():
            result = _run(found, folder, recipe, settings, place, precision)
            folder.finish(result)
    stored = result.pop("comparison", None)
    comparison = Comparison.from_json(stored) if stored and stored["cases"] > 1 else None
    return TrainingResult(
        checkpoint=folder.checkpoint, method=recipe.method, comparison=comparison, **result
    )


def _run(
    inputs: Inputs,
    folder: RunFolder,
    recipe: TrainingRecipe,
    settings: Settings,
    device: torch.device,
    precision: str,
) -> dict[str, Any]:
    """The fields of the result, as `run.json` holds them."""
    start, dim, recipe = load_start(recipe, settings)
    patch_px = patch_side(inputs.sources)
    # A mix is fitted to patches that are enlarged as `embed` will enlarge them.
    least_px = recipe.input_px if recipe.method == LAYER_MIX else 0
    recipe = replace(recipe, tile_px=min(recipe.tile_px, max(patch_px or recipe.tile_px, least_px)))
    slides = sum(source.kind == "slide" for source in inputs.sources)
    if recipe.fit_tiles and slides and settings.sample is None:
        # A fit need not wait for every tile to be cut. Some slides have few, so take double.
        share = 2 * recipe.fit_tiles // slides
        settings = replace(settings, sample=max(share, _FEWEST_FOR_A_STAIN))
    groups = group_inputs(inputs, settings, recipe.tile_px)
    label = settings.label and column_name(settings.label)
    identity = {
        **asdict(recipe),
        "starting_weights": start.fingerprint()[:16] if recipe.init else None,
        "label": label,
        "precision": precision,
        "processes": processes.count(),
        "inputs": _digest_of_inputs(inputs, groups, label),
    }
    if finished := folder.claim(identity):
        log.info("The run in %s has already finished.", folder.path)
        return finished
    packs, failed = cut_groups(inputs, groups, folder.tiles)
    tiles = TileSet(packs, recipe.tile_px)
    labels = label_tiles(tiles, inputs.metadata, label, is_supervised=recipe.method == "supervised")
    if recipe.validation:
        _warn_of_patches_without_case(inputs)
    start = with_scale(start, inputs.sources, patch_px, settings, recipe)
    job = Job(recipe, start, dim, tiles, labels, device, precision)
    if recipe.method == LAYER_MIX:
        must_be_tested = settings.preset is None and recipe.validation > 0
        result = processes.on_first(lambda: _refine(job, folder, must_be_tested=must_be_tested))
    else:
        result = _train_weights(job, folder, keep_rate=settings.learning_rate is not None)
    if result["comparison"] is None and not result.get("kept_start"):
        cause = "Fewer than two cases were held out, so nothing shows whether training helped"
        log.warning(Message("{}. Add cases, or raise {validation}.", cause))
    return {**result, "mpp": start.mpp, "failed": failed}


def _refine(job: Job, folder: RunFolder, *, must_be_tested: bool) -> dict[str, Any]:
    """Write the refined encoder, or else its start if that is the safer one."""
    if must_be_tested and len(set(job.labels.cases)) == 1:
        log.warning(
            Message(
                "One case cannot show whether refining helps. Add cases, or give {preset:refine} "
                "to fit to this one all the same."
            )
        )
        refined = Refined(job.start.network, 0, None)
    else:
        refined = refine(job)
    tiles, comparison = refined.tiles, refined.comparison
    kept_start = comparison.is_behind if comparison else not tiles
    kept = job.start if kept_start else replace(job.start, network=refined.network)
    write_checkpoint(folder.checkpoint, kept, {**asdict(job.recipe), "epoch": int(not kept_start)})
    return {
        "kept_start": kept_start,
        "best_epoch": 1,
        "validation_loss": None,
        "epochs": 1,
        "batch_size": tiles,
        "train_tiles": tiles,
        "validation_tiles": 0,
        "validation_cases": [],
        "comparison": comparison and asdict(comparison),
    }


def _train_weights(job: Job, folder: RunFolder, *, keep_rate: bool) -> dict[str, Any]:
    state = folder.load_state(len(job.tiles))
    split = _split(job, state)
    recipe = fit_to_data(job.recipe, len(split.train), processes.count(), keep_rate=keep_rate)
    job = replace(job, recipe=recipe)
    trainer = Trainer(job, split, folder)
    log.info(
        "Training %s with %s on %s in %s: %d tiles, and %d more of %d cases for validation.",
        *(recipe.backbone, recipe.method, job.device, job.precision),
        *(len(split.train), len(split.validation), len(split.validation_cases)),
    )
    if isinstance(job.start.network, LayerMix):
        log.warning("The start was refined. Its layer mix is dropped, as it will no longer fit.")
    if processes.count() > 1 and job.device.type == "cpu":
        log.warning("On CPUs, batch norm sees only its own process's part of a batch.")
    if state:
        trainer.restore(state)
    del state  # It is as large as the model and its optimiser together.
    best = trainer.run()

    def judge() -> dict[str, Any] | None:
        trainer.model.cpu()
        comparison = compare_with_start(job, load_checkpoint(folder.checkpoint).network, split)
        return asdict(comparison) if comparison else None

    return {
        "best_epoch": best.epoch,
        "validation_loss": best.validation_loss,
        "epochs": recipe.epochs,
        "batch_size": recipe.batch_size,
        "train_tiles": len(split.train),
        "validation_tiles": len(split.validation),
        "validation_cases": split.validation_cases,
        "comparison": processes.on_first(judge) if len(split.validation_cases) > 1 else None,
    }


def _split(job: Job, state: dict[str, Any] | None) -> Split:
    """A resumed run keeps its split, or it would validate on cases that it has learnt from."""
    recipe = job.recipe
    labels = job.labels if recipe.method == "supervised" else job.labels.without_classes()
    if state and "validation_cases" in state:
        held = state["validation_cases"]
    else:
        held = hold_out_cases(labels, recipe.validation, recipe.seed, as_in_format_1=bool(state))
    split = split_by_case(labels, held)
    if recipe.validation and not split.validation_cases:
        log.warning("There are too few cases to validate on, so the last epoch is kept.")
    return split


def with_scale(
    backbone: Backbone,
    sources: Sequence[Source],
    patch_px: int | None,
    settings: Settings,
    recipe: TrainingRecipe,
) -> Backbone:
    """Record the sides of the training tiles, and the µm/px at which the network sees them."""
    tile_px = patch_px or recipe.tile_px
    if patch_px:
        mpp = _common_scale({source.mpp or settings.mpp for source in sources})
        sizes_um: tuple[float, ...] = (mpp * tile_px,) if mpp else ()
    else:
        sizes_um = tiling_for(settings, tile_px).sizes_um
        mpp = _common_scale({size_um / tile_px for size_um in sizes_um})
    if not sizes_um and recipe.method == LAYER_MIX:
        return backbone  # Its weights stay, so the scale that suited them still does.
    seen_mpp = None
    if mpp:
        # Views are cropped and resized. If none of them has the tiles' scale, take the nearest.
        coarsest = mpp * tile_px / recipe.input_px
        finest = coarsest * math.sqrt(views_of(recipe.method)[0].least_area)
        seen_mpp = float(f"{min(max(mpp, finest), coarsest):.6g}")
        if not math.isclose(seen_mpp, mpp, rel_tol=1e-3):
            log.info("Resized to %d px, the tiles show %.3g µm/px.", recipe.input_px, seen_mpp)
    else:
        log.info(Message("The tiles have no one known scale ({mpp}), so the checkpoint has none."))
    field_um = tuple(round(size_um, 6) for size_um in sizes_um)
    return replace(backbone, mpp=seen_mpp, field_um=field_um, tile_px=tile_px if field_um else None)


def _common_scale(scales: Set[float | None]) -> float | None:
    known = [scale for scale in scales if scale]
    agree = len(known) == len(scales) and max(known) <= 1.1 * min(known)
    return statistics.median(known) if agree else None


def _warn_of_patches_without_case(inputs: Inputs) -> None:
    names = (each.id for each in inputs.sources if each.kind == "patch")
    if any(patient_of(name, inputs.metadata.get(name, {})) == name for name in names):
        cause = "A patch without a case_id is its own case, so validation may see trained slides"
        log.warning(Message("{}. Give cases in a {metadata} table.", cause))


def _digest_of_inputs(inputs: Inputs, groups: Sequence[Group], label: str | None) -> str:
    columns = sorted(
        (name, row.get("case_id", ""), row.get(label or "", ""))
        for name, row in inputs.metadata.items()
    )
    keys = [group.key() for group in groups]
    return hashlib.sha256(ascii((keys, columns)).encode()).hexdigest()[:16]


@contextmanager
def _repeatable(device: torch.device, seed: int) -> Iterator[None]:
    """Seed torch and pick deterministic kernels, and leave both as the caller had them."""
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.backends.cudnn.flags(enabled=True, deterministic=True),
    ):
        torch.manual_seed(seed)
        try:
            yield
        except torch.OutOfMemoryError as error:
            advice = Message("Use a smaller {batch_size}, or more GPUs.")
            raise DeviceError(Message("{} ran out of memory. {}", device, advice)) from error
