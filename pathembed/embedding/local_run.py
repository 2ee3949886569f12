"""Running jobs on this machine, and timing its stages."""

import time
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import chain, islice

from pathembed.embedding.jobs import Job, Written, expected_tiles
from pathembed.embedding.model_choice import Model
from pathembed.embedding.pipeline import Pipeline
from pathembed.embedding.readers import Readers
from pathembed.embedding.report import EmbedReport, Progress
from pathembed.serving.local import FEWEST_TILES_TO_CHOOSE
from pathembed.store.collection import Layout
from pathembed.store.features import Provenance
from pathembed.store.recipe import Recipe

CHECK_TILES = 16
_CHECK_JOBS = 4


def run_locally(
    jobs: Sequence[Job],
    model: Model,
    recipe: Recipe,
    readers: Readers,
    layout: Layout,
    report: EmbedReport,
    *,
    progress: bool,
    stored_tiles: int = 0,
) -> Generator[Written, None, None]:
    """Yield each finished feature file. Outcomes and timings go into `report`."""
    started = time.perf_counter()
    planned = readers.planned(jobs)
    first = list(islice(planned, _CHECK_JOBS))
    tiles = expected_tiles(jobs, first)
    # The short rest of a large job takes its engine too, and so ends with the very same vectors.
    tiles = max(tiles, min(tiles + stored_tiles, FEWEST_TILES_TO_CHOOSE))
    encoder = model.open(lambda: readers.sample(first, CHECK_TILES), tiles)
    report.runtime, report.device = encoder.runtime, encoder.device
    report.precision = encoder.precision
    provenance = Provenance(recipe, encoder.runtime, encoder.precision)
    ready, read_before = time.perf_counter(), readers.busy_s
    with (
        closing(Progress(jobs, shown=progress)) as bar,
        closing(Pipeline(readers, encoder, layout, provenance, bar.advance)) as pipeline,
    ):
        for outcome in pipeline.run(bar.following(chain(first, planned))):
            if isinstance(outcome, Written):
                yield outcome
            report.record(outcome)
        report.stage_seconds.update(
            starting=ready - started,
            reading=readers.busy_s - read_before,
            encoding=pipeline.encoding.seconds,
            writing=time.perf_counter() - ready - pipeline.waiting.seconds,
        )
