"""`embed`: slides, patches and tables in, a searchable collection out."""

import os
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pathembed.embedding.indexer import Indexer
from pathembed.embedding.jobs import Job, PlannedSlide, Selection, TileRequest, Written, select_work
from pathembed.embedding.model import Model, choose_model
from pathembed.embedding.options import Distribution, Runtime, Shard
from pathembed.embedding.pipeline import Stopwatch, Task, run_locally
from pathembed.embedding.ray_cluster import run_on_ray
from pathembed.embedding.readers import Readers
from pathembed.embedding.report import EmbedReport
from pathembed.errors import Failure, Message, RecipeError, SlideError, UsageError
from pathembed.export.encoder import CALIBRATION_TILES, quantize
from pathembed.export.field_of_view import report_field_of_view
from pathembed.export.repository.entry import default_repository
from pathembed.remote.dicomweb import slides_on
from pathembed.remote.locations import Location, for_each, locate
from pathembed.slides.discovery import Source, examine
from pathembed.slides.inputs import Inputs, resolve_inputs, with_metadata
from pathembed.slides.sampling import sample_tiles
from pathembed.store.collection import Collection
from pathembed.store.failures import FailedInput, as_failed_inputs, note_failures
from pathembed.store.index.updating import place_index
from pathembed.store.layout import Layout
from pathembed.store.recipe import Recipe
from pathembed.store.records import SlideInfo
from pathembed.store.shards import ShardLayout, finished_slides, leave_note, writing_as_shard
from pathembed.store.writer import stored_recipe, warn_of_copies, writing
from pathembed.support.files import as_path
from pathembed.tables.frames import is_frame
from pathembed.tables.joining import AnyTable, read_any_table
from pathembed.tables.reading import Table

AnyPath = Path | str


def embed(
    inputs: "AnyTable | Sequence[AnyPath]",
    collection: AnyPath,
    *,
    dicomweb: str | None = None,
    studies: str | Sequence[str] = (),
    encoder: AnyPath | None = None,
    mpp: float | None = None,
    tile_size: int | None = None,
    overlap: int | None = None,
    min_tissue: float | None = None,
    field_um: float | Sequence[float] | None = None,
    sample: int | None = None,
    seed: int | None = None,
    icc: bool | None = None,
    scale_tolerance: float | None = None,
    skip_blurred: bool | None = None,
    slide_mpp: float | None = None,
    as_slides: bool = False,
    like: AnyPath | None = None,
    metadata: "AnyTable | None" = None,
    key: str | None = None,
    annotations: AnyPath | None = None,
    repository: AnyPath | None = None,
    device: str = "auto",
    precision: str = "auto",
    triton: str | None = None,
    ray: str | None = None,
    shard: str | None = None,
    milvus: str | None = None,
    index: bool = True,
    index_mode: str | None = None,
    workers: int | None = None,
    read_timeout_s: float = 300,
    dry_run: bool = False,
    progress: bool = False,
) -> EmbedReport:
    """Embed what is new or changed among `inputs`. The keywords are the command's options.

    `inputs` are files and folders, on a disk or by their addresses, or a DataFrame with a column
    `path`. With `dicomweb`, they may be `[]`.
    The encoder and tiling options that are left out come from the collection. An input that
    cannot be read is listed in the report's `failed`; anything that stops the whole run raises.
    """
    started = time.perf_counter()
    tiling_options = {
        "mpp": mpp,
        "tile_px": tile_size,
        "overlap_px": overlap,
        "min_tissue": min_tissue,
        "field_um": field_um or None,
        "sample": sample,
        "seed": seed,
        "icc": icc,
        "scale_tolerance": scale_tolerance,
        "skip_blurred": skip_blurred,
    }
    given = {name: value for name, value in tiling_options.items() if value is not None}
    if like and (annotations or given):
        raise UsageError(
            Message("{like} brings its own tiles. Leave out the tiling and {annotations}.")
        )
    if studies and not dicomweb:
        raise UsageError(Message("{studies} chooses among the slides of {dicomweb}."))
    listed = _listed(inputs)
    annotation_folder = as_path(annotations).absolute() if annotations else None
    layout = Layout(collection) if shard is None else ShardLayout(collection)
    models_folder = as_path(repository or default_repository())
    runtime = Runtime(models_folder, device, precision, triton, workers, read_timeout_s)
    share = None if shard is None else Shard.parse(shard)
    distribution = Distribution(ray, share, milvus, index, index_mode)
    distribution.check(runtime)

    template = Collection(as_path(like).absolute()) if like else None
    stored = stored_recipe(layout.folder)
    if any(recipe and recipe.tiling is None for recipe in (stored, template and template.recipe)):
        raise RecipeError("A collection of imported features neither takes tiles nor lends them.")
    if dicomweb:
        studies = [studies] if isinstance(studies, str) else studies
        listed = [*listed, *slides_on(locate(dicomweb), studies)]
    found = with_metadata(_find_inputs(listed, template, as_slides=as_slides), metadata, key)
    found = share.share_of(found) if share else found
    with Stopwatch() as exporting:
        model = choose_model(encoder, runtime, stored, layout)
    tiling = model.choose_tiling(template.recipe if template else stored, given)
    if stored:
        stored.require_same(model.recipe(tiling))
    else:
        report_field_of_view(model.description, tiling)

    request = TileRequest(tiling, slide_mpp, annotation_folder, template)
    report = _Run(found, request, layout, model, distribution, progress).execute(dry_run=dry_run)
    report.seconds, report.export_seconds = time.perf_counter() - started, exporting.seconds
    return report


def _listed(inputs: Any) -> Sequence[Location | Table]:
    if is_frame(inputs):
        return [read_any_table(inputs, needs=["path"])]
    several: Iterable[Any] = [inputs] if isinstance(inputs, os.PathLike | str) else inputs
    return [locate(given) for given in several]


def _find_inputs(
    listed: Sequence[Location | Table], template: Collection | None, *, as_slides: bool
) -> Inputs:
    if listed:
        found = resolve_inputs(listed, as_slides=as_slides)
    elif template:
        found = _inputs_of(template)
    else:
        raise UsageError("Name at least one slide, patch image, folder or table to embed.")
    if not found.sources and not found.unreadable:
        places = (str(each.path if isinstance(each, Table) else each) for each in listed)
        raise SlideError(f"There is no slide or patch image in {', '.join(places)}.")
    return found


def _inputs_of(collection: Collection) -> Inputs:
    """The files that a collection was made from, under its ids."""
    slides = collection.slides()
    found = for_each(examine, [locate(str(slide.path)) for slide in slides])
    sources = [
        replace(each, id=slide.slide_id)
        for slide, each in zip(slides, found, strict=True)
        if isinstance(each, Source)
    ]
    unreadable = [each for each in found if isinstance(each, Failure)]
    return Inputs(sources, unreadable, named=frozenset(source.id for source in sources))


@dataclass
class _Run:
    """One call of `embed`, from the point where its inputs, model and tiling are known."""

    inputs: Inputs
    request: TileRequest
    layout: Layout
    model: Model
    distribution: Distribution
    progress: bool
    report: EmbedReport = field(default_factory=EmbedReport)

    def execute(self, *, dry_run: bool) -> EmbedReport:
        shard, ray = self.distribution.shard, self.distribution.ray
        if shard and self.model.awaits_int8:
            raise UsageError(
                Message(
                    "Each shard would calibrate an int8 model of its own. Make one first with "
                    "`pathembed export --precision int8`, and name it with {encoder}."
                )
            )
        # On Ray, this machine reads only the tiles that int8 is calibrated on.
        with closing(self.model.start_readers(1 if ray and not dry_run else None)) as readers:
            if dry_run:
                self._preview(readers)
            elif shard:
                self._write_shard(readers, shard)
            else:
                if self.model.awaits_int8:
                    self._quantize(readers)
                self._write_collection(readers)
        self.report.encoder = self.model.description.name
        return self.report

    def _preview(self, readers: Readers) -> None:
        folder = self.layout.folder
        known = Collection(folder).known_slides() if Collection.exists(folder) else []
        jobs = self._select(known).jobs
        for planned in readers.plan_jobs(jobs):
            self.report.record(planned)
            if isinstance(planned, PlannedSlide):
                readers.fetcher.release(planned.job)
        new = {info.slide_id: info for job in jobs for info in job.infos}
        warn_of_copies(({slide.slide_id: slide for slide in known} | new).values(), new.keys())

    def _quantize(self, readers: Readers) -> None:
        """Replace the model with an int8 one, calibrated on the run's own inputs."""
        model, request = self.model, self.request
        assert model.entry
        tiles = readers.call(
            "tiles to calibrate on",
            sample_tiles,
            self.inputs.sources,
            request.tiling,
            model.description.input_px,
            CALIBRATION_TILES,
            slide_mpp=request.slide_mpp,
        )
        entry = quantize(model.entry, tiles, model.runtime.repository)
        self.model = Model(entry.description, entry, model.runtime)

    def _write_shard(self, readers: Readers, shard: Shard) -> None:
        """Write feature files only. What the catalogue must learn is left in the shard's note."""
        name, recipe = f"{shard.number}-of-{shard.count}", self.model.recipe(self.request.tiling)
        with writing_as_shard(self.layout, name, f"embed --shard {shard.number}/{shard.count}"):
            self.model.copy_into(self.layout)
            slide_ids = [source.id for source in self.inputs.sources if source.kind == "slide"]
            known = finished_slides(self.layout, recipe, slide_ids)
            work = self._select(known)
            leave_note(self.layout, name, work.metadata, work.moved)
            with closing(self._run_jobs(readers, work.jobs, recipe, known)) as files:
                written = [slide.slide_id for file in files for slide in file.header.slides]
            leave_note(self.layout, name, {}, [], self._failed_inputs(), work.skipped + written)

    def _write_collection(self, readers: Readers) -> None:
        """Write feature files, and catalogue and index each one as it is finished."""
        folder, recipe = self.layout.folder, self.model.recipe(self.request.tiling)
        report, distribution = self.report, self.distribution
        with writing(folder, "embed", recipe) as writer, ExitStack() as stack:
            collection = writer.collection
            place_index(collection, distribution.milvus, distribution.index_mode)
            self.model.copy_into(self.layout)
            indexer = stack.enter_context(closing(Indexer(folder))) if distribution.index else None
            known = collection.known_slides()
            work = self._select(known)
            with collection.catalogue(write=True) as catalogue:
                for move in work.moved:
                    catalogue.relink_slide(*move)
                for slide_id in work.metadata.keys() & work.skipped:
                    catalogue.update_slide(slide_id, work.metadata[slide_id])

            def store_failures() -> int:
                with collection.catalogue(write=True) as catalogue:
                    note_failures(catalogue, self._failed_inputs(), [*writer.added, *work.skipped])
                return len(report.failed)

            if work.jobs:
                stored_failures = 0
                files = self._run_jobs(readers, work.jobs, collection.recipe, known)
                for file in stack.enter_context(closing(files)):
                    writer.register(file.name, file.header, work.metadata)
                    if len(report.failed) > stored_failures:  # The run may be cut short.
                        stored_failures = store_failures()
                    if indexer:
                        indexer.notify()
                if distribution.ray:
                    writer.recover()  # A lost worker leaves the same remains as a killed run.
                writer.purge()
            store_failures()
            if indexer:
                with Stopwatch() as indexing:
                    indexer.finish()
                report.stage_seconds["indexing"] = indexing.seconds

    def _select(self, known: Sequence[SlideInfo]) -> Selection:
        work = select_work(self.inputs, known, self.request)
        self.report.skipped = len(work.skipped)
        for failure in work.failed:
            self.report.record(failure)
        return work

    def _failed_inputs(self) -> list[FailedInput]:
        ids = {str(source.path): source.id for source in self.inputs.sources}
        return as_failed_inputs(self.report.failed, ids, self.inputs.rows())

    def _run_jobs(
        self, readers: Readers, jobs: Sequence[Job], recipe: Recipe, known: Sequence[SlideInfo]
    ) -> Generator[Written, None, None]:
        task = Task(jobs, self.model, recipe, self.layout, self.report, self.progress)
        if self.distribution.ray:
            yield from run_on_ray(task, self.distribution.ray)
        elif jobs:
            yield from run_locally(task, readers, sum(slide.tiles for slide in known))
