"""Running jobs on a Ray cluster. Workers write feature files; the caller catalogues them."""

import logging
import os
import socket
import sys
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, field, replace
from logging.handlers import BufferingHandler
from pathlib import Path
from statistics import fmean
from typing import Any

from pathembed.embedding.jobs import Job, Planned, Written, expected_tiles
from pathembed.embedding.model import choose_model
from pathembed.embedding.options import LOCAL_RAY, Runtime
from pathembed.embedding.pipeline import CHECK_TILES, Pipeline, Task
from pathembed.embedding.report import Progress
from pathembed.errors import (
    CollectionError,
    DeviceError,
    Failure,
    Message,
    PathembedError,
    ServerError,
    logged,
)
from pathembed.serving.devices import GPU_ONLY
from pathembed.store.layout import Layout
from pathembed.store.recipe import Recipe
from pathembed.support.files import PARTIAL_SUFFIX

log = logging.getLogger(__name__)


_JOBS_AT_ONCE = 2
_ATTEMPTS = 3
_POLL_S = 2
_WARN_AFTER_S = 60
_Finished = tuple[Job, list[Written | Failure]]


def run_on_ray(task: Task, address: str) -> Generator[Written, None, None]:
    """Yield each finished feature file."""
    report, folder, runtime = task.report, task.layout.folder, task.model.runtime
    marker = folder / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    runtime = replace(runtime, repository=runtime.repository.absolute())
    assignment = Assignment(folder, marker, task.recipe, runtime)
    int8 = task.model.description.precision == "int8"
    runtimes, precisions = set(), set()
    with ExitStack() as stack:
        marker.touch()
        stack.callback(marker.unlink, missing_ok=True)
        ray = stack.enter_context(_connected(address))
        bar = stack.enter_context(closing(Progress(task.jobs, shown=task.progress)))
        pool = stack.enter_context(closing(_ActorPool(ray, assignment, int8=int8)))
        for job, outcomes in pool.run(task.jobs):
            files = [outcome for outcome in outcomes if isinstance(outcome, Written)]
            bar.finish(job, sum(slide.tiles for file in files for slide in file.header.slides))
            runtimes |= {file.header.provenance.runtime for file in files}
            precisions |= {file.header.provenance.precision for file in files}
            yield from files
            for outcome in outcomes:
                report.record(outcome)
    if runtimes:
        results = list(pool.latest.values())
        devices = {result.device.replace("cuda:0", "cuda") for result in results}
        report.runtime, report.precision = "+".join(sorted(runtimes)), "+".join(sorted(precisions))
        report.device = f"{len(results)} × {'+'.join(sorted(devices))} on Ray"
        for stage in results[0].stage_seconds:
            report.stage_seconds[stage] = fmean(result.stage_seconds[stage] for result in results)


@dataclass(frozen=True)
class WorkerResources:
    """What one worker gets: a GPU of a node with its share of the cores, or a whole node."""

    node_id: str
    number: int
    cores: int
    has_gpu: bool


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    """Yield the `ray` module, connected. A connection that the caller has made is used as it is."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == LOCAL_RAY:
        # Despite its name, this keeps a cluster on the loopback address on Linux too.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    if ray.is_initialized():
        yield ray
        return
    local_options: dict[str, Any] = {"include_dashboard": False, "object_store_memory": 100 << 20}
    logging.getLogger("ray").setLevel(logging.ERROR)
    # What Ray prints, such as about a lost worker, would spoil the JSON on stdout.
    with redirect_stdout(sys.stderr), ExitStack() as connection:
        connection.callback(ray.shutdown)
        options = local_options if address == LOCAL_RAY else {}
        try:
            ray.init(address, configure_logging=False, log_to_driver=False, **options)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise ServerError(f"Cannot join the Ray cluster at {address}: {error}") from error
        yield ray


def worker_resources(
    nodes: list[dict[str, Any]], runtime: Runtime, *, int8: bool
) -> list[WorkerResources]:
    """One worker for each GPU in `ray.nodes()`, or for each node if no GPU is to be used."""
    resources = {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"]}
    # Without a device, bf16 means on the CPU, where every model can run in it.
    wants_cpu = runtime.device == "cpu" or (runtime.device, runtime.precision) == ("auto", "bf16")
    if not (wants_cpu or runtime.triton or int8):
        shares = [
            WorkerResources(node_id, number, int(has.get("CPU", 0) // has["GPU"]), True)
            for node_id, has in resources.items()
            for number in range(int(has.get("GPU", 0)))
        ]
        if shares:
            return shares
    if runtime.device == "cuda" or runtime.precision in GPU_ONLY:
        raise DeviceError(
            Message(
                "The Ray cluster has no GPU that this model can use. Check `ray status`, or "
                "leave out {device} and {precision}."
            )
        )
    return [
        WorkerResources(node_id, 0, int(has["CPU"]), False)
        for node_id, has in resources.items()
        if has.get("CPU", 0) >= 1
    ]


@dataclass(frozen=True)
class Assignment:
    """What all workers share. A node that sees the file `marker` sees the collection."""

    folder: Path
    marker: Path
    recipe: Recipe
    runtime: Runtime


@dataclass(frozen=True)
class JobResult:
    """A job's outcomes and log messages. `stage_seconds` is the worker's total so far."""

    outcomes: list[Written | Failure]
    messages: list[tuple[str, int, str]]
    device: str
    stage_seconds: dict[str, float]


class RayWorker:
    """The Ray actor, which turns jobs into feature files on one GPU or one node's cores.

    `embed` is called from two threads, so that one slide is planned while another is encoded.
    """

    def __init__(self) -> None:
        self._records = BufferingHandler(sys.maxsize)
        package_log = logging.getLogger("pathembed")
        package_log.addHandler(self._records)
        package_log.propagate = False
        self._opening = threading.Lock()
        self._pipeline: Pipeline | None = None

    def start(self, assignment: Assignment, cores: int, has_gpu: bool) -> None:
        if not assignment.marker.exists():
            raise CollectionError(
                f"The Ray node {socket.gethostname()} does not see {assignment.folder}. The "
                "collection, and slides on a disk, must be on a shared file system, under the same "
                "paths."
            )
        runtime, self._recipe = assignment.runtime, assignment.recipe
        # Ray shows a worker only its own GPU, and `auto` may still find that it does not work.
        if not (runtime.triton or has_gpu):
            runtime = replace(runtime, device="cpu")
        self._layout = Layout(assignment.folder)
        self._model = choose_model(None, runtime, self._recipe, self._layout)
        self._readers = self._model.start_readers(runtime.reader_count(cores))

    def embed(self, job: Job, share: int) -> JobResult:
        """`share` is how many such jobs this worker can expect."""
        planned = list(self._readers.plan_jobs([job]))
        pipeline = self._open_pipeline(planned, share * expected_tiles([job], planned))
        outcomes = list(pipeline.run(planned))
        with self._records.lock or nullcontext():
            records, self._records.buffer = self._records.buffer, []
        messages = [(record.name, record.levelno, logged(record)) for record in records]
        reading_s = self._readers.busy_s + pipeline.fetching.seconds
        busy = {"reading": reading_s, "encoding": pipeline.encoding.seconds}
        return JobResult(outcomes, messages, pipeline.encoder.device, busy)

    def _open_pipeline(self, first: list[Planned], job_tiles: int) -> Pipeline:
        """The encoder opens with the first job, whose tiles its precision is checked on."""
        with self._opening:
            if self._pipeline is None:
                readers = self._readers
                encoder = self._model.open(lambda: readers.sample(first, CHECK_TILES), job_tiles)
                self._pipeline = Pipeline(readers, encoder, self._layout, self._recipe)
            return self._pipeline


@dataclass(eq=False)
class _Attempt:
    job: Job
    lost: int = 0


@dataclass(eq=False)
class _Actor:
    resources: WorkerResources
    handle: Any
    ready: bool = False
    attempts: list[_Attempt] = field(default_factory=list)

    def can_take(self, attempt: _Attempt) -> bool:
        """A job that has lost a worker runs alone, so that it takes no other job down."""
        alone = attempt.lost or any(other.lost for other in self.attempts)
        return self.ready and len(self.attempts) < (1 if alone else _JOBS_AT_ONCE)


class _ActorPool:
    """An actor for each GPU or node. Lost ones are replaced, and nodes that join later are used."""

    def __init__(self, ray: Any, assignment: Assignment, *, int8: bool) -> None:
        self.latest: dict[WorkerResources, JobResult] = {}
        self._ray, self._assignment, self._int8 = ray, assignment, int8
        self._actor_class = ray.remote(RayWorker)
        self._actors: dict[WorkerResources, _Actor] = {}
        self._calls: dict[Any, tuple[_Actor, _Attempt | None]] = {}
        self._waiting: deque[_Attempt] = deque()
        self._failed_starts: Counter[WorkerResources] = Counter()
        self._polled_at = self._active_at = time.monotonic()

    def close(self) -> None:
        for actor in self._actors.values():
            self._ray.kill(actor.handle)

    def run(self, jobs: Sequence[Job]) -> Iterator[_Finished]:
        self._waiting.extend(map(_Attempt, jobs))
        while self._waiting or any(actor.attempts for actor in self._actors.values()):
            if not self._actors or time.monotonic() - self._polled_at > _POLL_S:
                self._start_actors()
            self._assign_jobs()
            for call in self._ray.wait(list(self._calls), timeout=_POLL_S)[0]:
                yield from self._collect(call)
                self._active_at = time.monotonic()

    def _start_actors(self) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self._polled_at, runtime = time.monotonic(), self._assignment.runtime
        for resources in worker_resources(self._ray.nodes(), runtime, int8=self._int8):
            usable = resources not in self._actors and self._failed_starts[resources] < _ATTEMPTS
            if self._waiting and usable:
                on_node = NodeAffinitySchedulingStrategy(resources.node_id, soft=False)
                handle = self._actor_class.options(
                    num_cpus=resources.cores,
                    num_gpus=int(resources.has_gpu),
                    max_concurrency=_JOBS_AT_ONCE,
                    scheduling_strategy=on_node,
                ).remote()
                self._actors[resources] = actor = _Actor(resources, handle)
                call = handle.start.remote(self._assignment, resources.cores, resources.has_gpu)
                self._calls[call] = actor, None
        if not self._actors:
            raise ServerError(
                "No node of the Ray cluster can run a worker. Finished slides are kept: check "
                "`ray status`, and that every node has this version of pathembed."
            )
        ready = any(actor.ready for actor in self._actors.values())
        if not ready and self._polled_at - self._active_at > _WARN_AFTER_S:
            self._active_at = self._polled_at
            log.warning("No Ray worker is ready yet. `ray status` shows who holds the cluster.")

    def _assign_jobs(self) -> None:
        while self._waiting:
            free = [actor for actor in self._actors.values() if actor.can_take(self._waiting[0])]
            if not free:
                return
            actor, attempt = (
                min(free, key=lambda actor: len(actor.attempts)),
                self._waiting.popleft(),
            )
            actor.attempts.append(attempt)
            share = 1 + len(self._waiting) // len(self._actors)
            self._calls[actor.handle.embed.remote(attempt.job, share)] = actor, attempt

    def _collect(self, call: Any) -> Iterator[_Finished]:
        actor, attempt = self._calls.pop(call)
        try:
            result: JobResult = self._ray.get(call)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, PathembedError | OSError):
                raise error.cause from None
            raise ServerError(f"A Ray worker failed. {error}") from None
        except self._ray.exceptions.RayError as error:
            yield from self._drop_actor(actor, error)
            return
        if attempt is None:
            actor.ready = True
            return
        actor.attempts.remove(attempt)
        self.latest[actor.resources] = result
        for name, level, text in result.messages:
            logging.getLogger(name).log(level, text)
        yield attempt.job, result.outcomes

    def _drop_actor(self, actor: _Actor, error: Exception) -> Iterator[_Finished]:
        self._ray.kill(actor.handle)
        del self._actors[actor.resources]
        self._calls = {call: work for call, work in self._calls.items() if work[0] is not actor}
        if actor.ready:
            log.warning("A Ray worker was lost. Its work is done again.")
        else:
            self._failed_starts[actor.resources] += 1
            log.warning("A Ray worker did not start. %s", error)
        for attempt in actor.attempts:
            attempt.lost += 1
            if attempt.lost < _ATTEMPTS:
                self._waiting.appendleft(attempt)
                continue
            paths = [str(info.path) for info in attempt.job.infos]
            reason = f"crashed its Ray worker {_ATTEMPTS} times. The workers may lack memory."
            yield attempt.job, [Failure(path, f"{path} {reason}") for path in paths]
