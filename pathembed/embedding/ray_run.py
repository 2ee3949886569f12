"""Running jobs on a Ray cluster. Workers write feature files; the caller catalogues them."""

import logging
import time
import uuid
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from pathembed.embedding.jobs import Failure, Job, PatchJob, Written
from pathembed.embedding.model_choice import Model
from pathembed.embedding.ray_cluster import Seat, joined, seats_on
from pathembed.embedding.ray_worker import Assignment, RayWorker, Result
from pathembed.embedding.report import EmbedReport, Progress
from pathembed.errors import PathembedError, ServerError
from pathembed.files import PARTIAL_SUFFIX
from pathembed.store.collection import Layout
from pathembed.store.recipe import Recipe

log = logging.getLogger(__name__)
_JOBS_AT_ONCE = 2
_ATTEMPTS = 3
_LOOK_AROUND_S = 2
_PATIENCE_S = 60


def run_on_ray(
    address: str,
    jobs: Sequence[Job],
    model: Model,
    recipe: Recipe,
    layout: Layout,
    repository: Path,
    report: EmbedReport,
    *,
    progress: bool,
) -> Generator[Written, None, None]:
    """Yield each finished feature file. Outcomes and timings go into `report`."""
    sign = layout.folder / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    sign.touch()
    assignment = Assignment(layout.folder, sign, recipe, model.runtime, repository.absolute())
    runtimes, precisions = set(), set()
    try:
        with (
            joined(address) as ray,
            closing(Progress(jobs, shown=progress)) as bar,
            closing(_Crew(ray, assignment, int8=model.description.precision == "int8")) as crew,
        ):
            for job, outcomes in crew.run(jobs):
                files = [outcome for outcome in outcomes if isinstance(outcome, Written)]
                bar.finish(job, sum(it.tiles for file in files for it in file.header.slides))
                runtimes |= {file.header.provenance.runtime for file in files}
                precisions |= {file.header.provenance.precision for file in files}
                yield from files
                for outcome in outcomes:
                    report.record(outcome)
    finally:
        sign.unlink(missing_ok=True)
    if runtimes:
        results = list(crew.latest.values())
        devices = {result.device.replace("cuda:0", "cuda") for result in results}
        report.runtime, report.precision = "+".join(sorted(runtimes)), "+".join(sorted(precisions))
        report.device = f"{len(results)} × {'+'.join(sorted(devices))} on Ray"
        for stage in results[0].stage_seconds:
            report.stage_seconds[stage] = fmean(it.stage_seconds[stage] for it in results)


@dataclass(eq=False)
class _Turn:
    job: Job
    lost: int = 0


@dataclass(eq=False)
class _Member:
    seat: Seat
    actor: Any
    ready: bool = False
    turns: list[_Turn] = field(default_factory=list)

    def can_take(self, turn: _Turn) -> bool:
        """A job that has lost a worker runs alone, so that it takes no other down with it."""
        alone = turn.lost or any(other.lost for other in self.turns)
        return self.ready and len(self.turns) < (1 if alone else _JOBS_AT_ONCE)


class _Crew:
    """An actor on every seat. Lost ones are replaced, and nodes that join later are used."""

    def __init__(self, ray: Any, assignment: Assignment, *, int8: bool) -> None:
        self.latest: dict[Seat, Result] = {}
        self._ray, self._assignment, self._int8 = ray, assignment, int8
        self._actor_class = ray.remote(RayWorker)
        self._members: dict[Seat, _Member] = {}
        self._calls: dict[Any, tuple[_Member, _Turn | None]] = {}
        self._waiting: deque[_Turn] = deque()
        self._false_starts: Counter[Seat] = Counter()
        self._looked_at = self._active_at = time.monotonic()

    def close(self) -> None:
        for member in self._members.values():
            self._ray.kill(member.actor)

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, list[Written | Failure]]]:
        self._waiting.extend(map(_Turn, jobs))
        while self._waiting or any(member.turns for member in self._members.values()):
            if not self._members or time.monotonic() - self._looked_at > _LOOK_AROUND_S:
                self._recruit()
            self._hand_out()
            for call in self._ray.wait(list(self._calls), timeout=_LOOK_AROUND_S)[0]:
                yield from self._collect(call)
                self._active_at = time.monotonic()

    def _recruit(self) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self._looked_at = time.monotonic()
        for seat in seats_on(self._ray.nodes(), self._assignment.runtime, int8=self._int8):
            if self._waiting and seat not in self._members and self._false_starts[seat] < _ATTEMPTS:
                actor = self._actor_class.options(
                    num_cpus=seat.cores,
                    num_gpus=int(seat.has_gpu),
                    max_concurrency=_JOBS_AT_ONCE,
                    scheduling_strategy=NodeAffinitySchedulingStrategy(seat.node_id, soft=False),
                ).remote()
                self._members[seat] = member = _Member(seat, actor)
                call = actor.start.remote(self._assignment, seat.cores, seat.has_gpu)
                self._calls[call] = member, None
        if not self._members:
            raise ServerError(
                "No node of the Ray cluster can run a worker. Finished slides are kept: check "
                "`ray status`, and that every node has this version of pathembed."
            )
        ready = any(member.ready for member in self._members.values())
        if not ready and self._looked_at - self._active_at > _PATIENCE_S:
            self._active_at = self._looked_at
            log.warning("No Ray worker is ready yet. `ray status` shows who holds the cluster.")

    def _hand_out(self) -> None:
        while self._waiting:
            free = [it for it in self._members.values() if it.can_take(self._waiting[0])]
            if not free:
                return
            member, turn = min(free, key=lambda it: len(it.turns)), self._waiting.popleft()
            member.turns.append(turn)
            share = 1 + len(self._waiting) // len(self._members)
            self._calls[member.actor.embed.remote(turn.job, share)] = member, turn

    def _collect(self, call: Any) -> Iterator[tuple[Job, list[Written | Failure]]]:
        member, turn = self._calls.pop(call)
        try:
            result: Result = self._ray.get(call)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, PathembedError | OSError):
                raise error.cause from None
            raise ServerError(f"A Ray worker failed. {error}") from None
        except self._ray.exceptions.RayError as error:
            yield from self._lose(member, error)
            return
        if turn is None:
            member.ready = True
            return
        member.turns.remove(turn)
        self.latest[member.seat] = result
        for name, level, text in result.messages:
            logging.getLogger(name).log(level, "%s", text)
        yield turn.job, result.outcomes

    def _lose(
        self, member: _Member, error: Exception
    ) -> Iterator[tuple[Job, list[Written | Failure]]]:
        self._ray.kill(member.actor)
        del self._members[member.seat]
        self._calls = {call: it for call, it in self._calls.items() if it[0] is not member}
        if member.ready:
            log.warning("A Ray worker was lost. Its work is done again.")
        else:
            self._false_starts[member.seat] += 1
            log.warning("A Ray worker did not start. %s", error)
        for turn in member.turns:
            turn.lost += 1
            if turn.lost < _ATTEMPTS:
                self._waiting.appendleft(turn)
                continue
            job = turn.job
            paths = [it.path for it in (job.infos if isinstance(job, PatchJob) else [job.info])]
            reason = f"was with {_ATTEMPTS} Ray workers when they died. They may lack memory."
            yield job, [Failure(str(path), f"{path} {reason}") for path in paths]
