"""Measuring each engine's parity and speed, then the whole pipeline beside a usual torch loop."""

import logging
import math
import platform
import tempfile
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from itertools import product
from pathlib import Path

import numpy as np
import psutil
import simplejpeg
import tifffile

from pathembed.embedding.jobs import PlannedSlide, SlideJob
from pathembed.embedding.model import Model, choose_model
from pathembed.embedding.options import Runtime
from pathembed.embedding.pipeline import CHECK_TILES, Stopwatch, Task, run_locally
from pathembed.embedding.report import EmbedReport
from pathembed.errors import (
    DeviceError,
    Failure,
    Message,
    ModelError,
    PathembedError,
    SlideError,
    UsageError,
)
from pathembed.export.repository.entry import Entry, default_repository
from pathembed.export.repository.parity import row_cosines, tissue_like_tiles
from pathembed.serving import cuda_install, devices, tuning
from pathembed.serving.devices import EXACT, Setup
from pathembed.serving.local import FEWEST_TILES_TO_CHOOSE, candidate_groups, make_loader
from pathembed.serving.tuning import Loader
from pathembed.slides.discovery import Source
from pathembed.slides.resampling import resize
from pathembed.slides.tiling import TilePlan
from pathembed.store.layout import Layout
from pathembed.store.records import SlideInfo
from pathembed.support.arrays import Pixels
from pathembed.support.dependencies import needed_for
from pathembed.support.files import as_path
from pathembed.support.processes import Worker, usable_cores
from pathembed.support.text import brief
from pathembed.tables.frames import Rows, Tabular, rows_of_records

log = logging.getLogger(__name__)
_MOST_COPIES = 200
_MADE_MPP = 0.2527
_STORED_PX = 240
_PATTERN_PX = 16 * _STORED_PX
_PATTERNS_ACROSS = 5


@dataclass(frozen=True)
class EngineResult:
    """`lowest_cosine` is to ONNX Runtime on the CPU. An engine that fails has a `problem`."""

    name: str
    lowest_cosine: float | None = None
    tiles_per_second: float | None = None
    problem: str | None = None


@dataclass(frozen=True)
class SlideResult:
    """The rate from slide to features. Like the peer's, it leaves out `starting_seconds`."""

    engine: str
    tiles: int
    tiles_per_second: float
    starting_seconds: float
    limited_by: str


@dataclass(frozen=True)
class BenchmarkReport(Tabular):
    """`encoder_alone` is the rate of the engine that `embed` takes when it never has to wait."""

    machine: dict[str, str]
    encoder: str
    slide: str
    engines: list[EngineResult]
    encoder_alone: float
    in_process: SlideResult
    through_triton: SlideResult | None
    peer: EngineResult

    def table(self) -> Rows:
        """A row for each engine, and one for the peer."""
        return rows_of_records([*self.engines, self.peer], EngineResult)

    def __repr__(self) -> str:
        run = self.in_process
        return brief(self, "encoder", engine=run.engine, tiles_per_second=run.tiles_per_second)


def benchmark(
    slide: Path | str | None = None,
    *,
    encoder: Path | str | None = None,
    repository: Path | str | None = None,
    device: str = "auto",
    triton: str | None = None,
    slide_mpp: float | None = None,
    seconds: float = 20,
) -> BenchmarkReport:
    """Measure this machine on `slide`, or on a made-up 40× scan, and remember its fastest engine.

    Each run from the slide lasts about `seconds`, and each engine is timed for a tenth of that.
    """
    if not 0 < seconds < math.inf:
        raise UsageError(Message("{seconds} must be a number above 0, not {}.", seconds))
    runtime = Runtime(as_path(repository or default_repository()), device)
    runtime.require_device()
    with tempfile.TemporaryDirectory(prefix="pathembed-") as folder:
        layout = Layout(Path(folder, "features"))
        model = choose_model(encoder, runtime, None, layout)
        assert model.entry
        served = None
        if triton:
            remote = replace(runtime, device="auto", triton=triton)
            served = choose_model(None, remote, model.recipe(None), layout)
        path = as_path(slide).absolute() if slide else write_slide(Path(folder, "made.svs"))
        info = SlideInfo(slide_id="slide", case_id="slide", kind="slide", tiles=1, path=str(path))
        source, tiling = Source("slide", path, "slide"), model.choose_tiling(None, {})
        planned, tiles = _plan(SlideJob(source, info, tiling, slide_mpp), model)
        engines, alone, best_device = _time_engines(model.entry, device, tiles, seconds / 10)
        run = partial(_time_pipeline, planned, alone * seconds, layout)
        return BenchmarkReport(
            machine=_describe_machine(),
            encoder=model.description.name,
            slide=_describe_slide(planned, made=slide is None),
            engines=engines,
            encoder_alone=alone,
            in_process=run(model),
            through_triton=run(served) if served else None,
            peer=_time_peer(model.entry, path, planned.tiles, best_device, seconds),
        )


def _plan(job: SlideJob, model: Model) -> tuple[PlannedSlide, Pixels]:
    with closing(model.start_readers()) as readers:
        (planned,) = readers.plan_jobs([job])
        if isinstance(planned, Failure):
            raise SlideError(planned.reason)
        tiles = readers.sample([planned], CHECK_TILES)
    if tiles is None or not len(tiles):
        raise SlideError(f"{job.source.path} gives no tile. Name another slide, or none.")
    assert isinstance(planned, PlannedSlide)
    return planned, tiles


def _time_engines(
    entry: Entry, device: str, tiles: Pixels, seconds: float
) -> tuple[list[EngineResult], float, str]:
    """Every engine's result, then the rate and the device of the one that `embed` will take."""
    results: list[EngineResult] = []
    chosen: tuple[float, str] | None = None
    with closing(make_loader(entry, device, "auto", tiles, bulk=True)) as loader:
        groups = candidate_groups(loader, "auto", cpu_allowed=device[:4] != "cuda", large=True)
        for group in [[EXACT]] if entry.description.precision == "int8" else groups:
            # Batch sizes are compared only in the precision that will be used.
            setups = [setup for setup in group if not (chosen and setup.trial)]
            rates = {}
            for setup in setups:
                results.append(_time_engine(loader, setup, seconds))
                if rate := results[-1].tiles_per_second:
                    rates[setup] = rate
            if rates and not chosen:
                winner = tuning.fastest(rates)
                tuning.TimingRecord(loader, group).write(winner, {setup.name for setup in rates})
                on = f"cuda:{loader.gpus[0].number}" if winner.device == "cuda" else "cpu"
                chosen = rates[winner], on
    if chosen is None:
        message = Message("No engine works.")
        for engine in results:
            message = Message("{}\n{}: {}", message, engine.name, engine.problem)
        raise DeviceError(message)
    return results, *chosen


def _time_engine(loader: Loader, setup: Setup, seconds: float) -> EngineResult:
    int8 = loader.entry.description.precision == "int8"
    name, expected = setup.name.replace("fp32", "int8") if int8 else setup.name, loader.expected
    log.info("Timing %s.", name)
    try:
        with closing(loader.open(setup)) as encoder:
            lowest = float(row_cosines(encoder.encode(loader.tiles), expected).min())
            rate = tuning.tiles_per_second(encoder, loader.tiles, seconds)
    except (DeviceError, ModelError) as error:
        return EngineResult(name, problem=_without_paths(error.message, loader.entry))
    return EngineResult(name, lowest, rate)


def _time_pipeline(
    planned: PlannedSlide, wanted_tiles: float, layout: Layout, model: Model
) -> SlideResult:
    """`embed`'s own pipeline, on a sample of the slide or on the slide several times over."""
    log.info("Embedding the slide%s.", " through Triton" if model.runtime.triton else "")
    job, copies = planned.job, min(_MOST_COPIES, round(wanted_tiles / len(planned.tiles)))
    if not copies:
        job = replace(job, tiling=replace(job.tiling, sample=max(CHECK_TILES, int(wanted_tiles))))
    jobs = [replace(job, info=replace(job.info, slide_id=str(n))) for n in range(copies or 1)]
    report = EmbedReport()
    task = Task(jobs, model, model.recipe(job.tiling), layout, report)
    with closing(model.start_readers()) as readers, Stopwatch() as whole:
        # However short this run is, it must take the engine of a long one.
        for written in run_locally(task, readers, stored_tiles=FEWEST_TILES_TO_CHOOSE):
            (layout.features_folder / written.name).unlink()
    if report.failed:
        raise SlideError(report.failed[0].reason)
    starting_s = report.stage_seconds.pop("starting")
    where = "triton" if model.runtime.triton else f"{report.runtime} {report.device}"
    return SlideResult(
        engine=f"{where} {report.precision}",
        tiles=report.tiles,
        tiles_per_second=report.tiles / (whole.seconds - starting_s),
        starting_seconds=starting_s,
        limited_by=str(report.limited_by),
    )


def _time_peer(
    entry: Entry, slide: Path, tiles: TilePlan, device: str, seconds: float
) -> EngineResult:
    name = f"OpenSlide, DataLoader and torch on {device}"
    log.info("Timing %s.", name)
    with closing(Worker()) as child:
        try:
            rate = child.call(partial(_peer_rate, entry, slide, tiles, device, seconds))
        except (PathembedError, RuntimeError) as error:
            cause = str(error).strip().rpartition("\n")[2].replace(str(slide), "the slide")
            return EngineResult(name, problem=_without_paths(cause, entry))
    return EngineResult(name, tiles_per_second=rate)


def _peer_rate(entry: Entry, slide: Path, tiles: TilePlan, device: str, seconds: float) -> float:
    with needed_for("This comparison"):
        from pathembed.benchmarking.peer_loop import peer_rate  # torch stays in the child.

    return peer_rate(entry.description, slide, tiles, device, seconds)


def _without_paths(problem: str, entry: Entry) -> str:
    """Remove private paths, as the report is made to be pasted in public."""
    name, home = entry.description.name, f"{Path.home()}/"
    return Message("{}", problem).edited(
        lambda text: text.replace(str(entry.path), name).replace(home, "~/")
    )


def _describe_slide(planned: PlannedSlide, *, made: bool) -> str:
    kind = "made up, JPEG" if made else planned.job.source.path.suffix or "a folder"
    size_px = planned.tiles.size_px[0]
    return f"{kind}, {planned.info.mpp:.4g} µm/px, {len(planned.tiles):,} tiles of {size_px} px"


def _describe_machine() -> dict[str, str]:
    libraries = tuning.library_versions()
    with suppress(PackageNotFoundError):
        libraries["torch"] = version("torch")
    memory_gb = psutil.virtual_memory().total / 2**30
    facts = {
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "processor": f"{devices.processor_name()}, {usable_cores()} cores, {memory_gb:.0f} GB",
        "libraries": ", ".join(f"{name} {number}" for name, number in libraries.items()),
    }
    for gpu in devices.gpus():
        text = "{}, capability {}.{}, driver for CUDA {}.{}".format(
            gpu.name, *gpu.capability, *gpu.driver_cuda
        )
        try:
            cuda_install.require_support(gpu)
        except DeviceError as error:
            text = Message("{}. {}", text, error)
        facts[f"cuda:{gpu.number}"] = text
    return facts


def write_slide(path: Path) -> Path:
    """Make up a slide, for a user who has none: imitation tissue, stored as a 40× Aperio scan."""
    patches = tissue_like_tiles(16, _PATTERN_PX // 16)
    row = np.tile(np.hstack(list(patches)), (16, 1, 1))[: _PATTERN_PX // 2, : _PATTERN_PX // 2]
    with tifffile.TiffWriter(path) as tiff:
        for down in (1, 4, 16):
            side = _PATTERN_PX // down
            pattern, starts = resize(row, side, side), range(0, side, _STORED_PX)
            stored = {
                (y, x): simplejpeg.encode_jpeg(
                    pattern[y : y + _STORED_PX, x : x + _STORED_PX].copy(), 75, "RGB", "420"
                )
                for y, x in product(starts, repeat=2)
            }
            corners = product([*starts] * _PATTERNS_ACROSS, repeat=2)
            tiff.write(
                (stored[corner] for corner in corners),
                shape=(side * _PATTERNS_ACROSS, side * _PATTERNS_ACROSS, 3),
                dtype=np.uint8,
                tile=(_STORED_PX, _STORED_PX),
                compression="jpeg",
                photometric="ycbcr",
                subsampling=(2, 2),
                description=f"Aperio Image Library\nmade by pathembed|MPP = {_MADE_MPP}",
                metadata=None,
            )
    return path
