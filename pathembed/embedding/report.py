"""The report of a run, and its progress bar."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from pathembed.embedding.jobs import Job, PatchJob, Planned, PlannedSlide, Written, settings_of
from pathembed.errors import Failure, Message
from pathembed.slides.focus import BLURRED_SLIDE
from pathembed.slides.planning import SPARSE_TISSUE
from pathembed.store.records import SlideInfo
from pathembed.support.progress import progress_bar
from pathembed.support.text import brief
from pathembed.tables.frames import Rows, Tabular, one_row

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SlidePreview:
    """A slide as a dry run finds it."""

    slide_id: str
    path: str
    mpp: float | None
    tiles: int


@dataclass
class EmbedReport(Tabular):
    """Counts are of slides and patches. In a dry run, they are what a real run would do.

    `stage_seconds` is how long each stage was busy; the stages overlap. `runtime`, `device` and
    `precision` are None if nothing had to be encoded. `export_seconds` is the part of `seconds`
    that went into finding the model, or into exporting it on first use. `blurred` has the share of
    tiles that are out of focus, for each slide that has many.
    """

    embedded: int = 0
    skipped: int = 0
    failed: list[Failure] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    tiles: int = 0
    seconds: float = 0.0
    encoder: str | None = None
    runtime: str | None = None
    device: str | None = None
    precision: str | None = None
    stage_seconds: dict[str, float] = field(default_factory=dict)
    planned: list[SlidePreview] = field(default_factory=list)
    export_seconds: float = 0.0
    blurred: dict[str, float] = field(default_factory=dict)

    @property
    def tiles_per_second(self) -> float | None:
        """The rate of the run, leaving out the export, which no later run repeats."""
        return self.tiles / (self.seconds - self.export_seconds) if self.runtime else None

    @property
    def limited_by(self) -> str | None:
        """The busiest stage."""
        stages = self.stage_seconds
        return max(stages, key=stages.__getitem__) if self.runtime and stages else None

    def record(self, outcome: Written | Planned) -> None:
        """Count a finished file, a failure, or in a dry run a planned job."""
        infos: Sequence[SlideInfo] = ()
        match outcome:
            case Failure():
                self.failed.append(outcome)
                log.warning(outcome.reason)
            case PatchJob():
                infos = outcome.infos
            case PlannedSlide(info=info):
                infos = [info]
                preview = SlidePreview(info.slide_id, str(info.path), info.mpp, info.tiles)
                self.planned.append(preview)
            case Written():
                infos = outcome.header.slides
                if outcome.blurred and outcome.blurred >= BLURRED_SLIDE:
                    self.blurred[infos[0].slide_id] = outcome.blurred
        self.embedded += len(infos)
        for info in infos:
            self.tiles += info.tiles
            if not info.tiles:
                self.empty.append(info.slide_id)
                why = settings_of(info).get("empty", "has no tissue")
                advice = Message(" Lower {min_tissue} to get some.") if why == SPARSE_TISSUE else ""
                log.warning(Message("{} {}, so it has 0 tiles.{}", info.path, why, advice))

    def table(self) -> Rows:
        """One row of counts."""
        counted = ("embedded", "skipped", "tiles", "seconds", "tiles_per_second", "encoder")
        return one_row(self, *counted, failed=len(self.failed), empty=len(self.empty))

    def __repr__(self) -> str:
        counts = {"embedded": self.embedded, "skipped": self.skipped, "failed": len(self.failed)}
        return brief(self, "tiles", "seconds", **counts)


class Progress:
    """A bar over tiles. Its total assumes that the slides to come are like those seen so far."""

    def __init__(self, jobs: Sequence[Job], *, shown: bool) -> None:
        self._patches = sum(len(job.infos) for job in jobs if isinstance(job, PatchJob))
        self._slides = sum(not isinstance(job, PatchJob) for job in jobs)
        self._bar = progress_bar(
            total=self._patches, unit=" tiles", smoothing=0.05, mininterval=1, shown=shown
        )
        self.advance = self._bar.update
        self._seen = self._tiles = 0

    def track(self, planned: Iterable[Planned]) -> Iterator[Planned]:
        """Pass the jobs on, and correct the total by each."""
        for item in planned:
            if not isinstance(item, PatchJob):
                self._count_slide(len(item.tiles) if isinstance(item, PlannedSlide) else 0)
            yield item

    def finish(self, job: Job, tiles: int) -> None:
        """Count a job that was planned and encoded elsewhere."""
        if not isinstance(job, PatchJob):
            self._count_slide(tiles)
        self.advance(tiles)

    def _count_slide(self, tiles: int) -> None:
        self._seen, self._tiles = self._seen + 1, self._tiles + tiles
        self._bar.total = self._patches + self._tiles * self._slides // self._seen

    def close(self) -> None:
        self._bar.close()
