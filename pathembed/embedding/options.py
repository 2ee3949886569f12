"""The options of `embed`, as records that are made and checked once."""

import re
import socket
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from pathembed.errors import Message, ServerError, UsageError
from pathembed.remote.address import Address
from pathembed.remote.dicomweb import WebSeries
from pathembed.serving.devices import PRECISIONS, gpu_count, parse_device, require_gpu
from pathembed.slides.discovery import Source
from pathembed.slides.inputs import Inputs
from pathembed.store.index.updating import check_placement
from pathembed.support.file_names import DICOM_SUFFIXES, KNOWN_SUFFIXES
from pathembed.support.processes import usable_cores

LOCAL_RAY = "local"
_RAY_CONNECT_S = 10
_CORES_PER_READER = 4


@dataclass(frozen=True)
class Runtime:
    """Where models are kept, and how tiles are read and encoded."""

    repository: Path
    device: str = "auto"
    precision: str = "auto"
    triton: str | None = None
    workers: int | None = None
    read_timeout_s: float = 300

    def __post_init__(self) -> None:
        parse_device(self.device)
        if self.precision not in (*PRECISIONS, "int8"):
            raise UsageError(Message("{precision} is one of {} and int8.", ", ".join(PRECISIONS)))
        if self.triton and (self.device, self.precision) != ("auto", "auto"):
            raise UsageError(Message("With {triton}, the server decides the device and precision."))
        if (self.workers is not None and self.workers < 1) or self.read_timeout_s <= 0:
            raise UsageError(Message("{workers} and {read_timeout_s} must be above 0."))

    def require_device(self) -> None:
        kind, gpu = parse_device(self.device)
        if kind == "cuda":
            require_gpu(gpu or 0)

    def reader_count(self, cores: int | None = None) -> int:
        """One reader for each core, or only a few if the encoder needs the same cores."""
        cores = usable_cores() if cores is None else cores
        on_gpu = self.device != "cpu" and self.precision != "int8" and gpu_count() > 0
        spare_cores = cores if self.triton or on_gpu else cores // _CORES_PER_READER
        return self.workers or max(2, spare_cores)


@dataclass(frozen=True)
class Shard:
    number: int
    count: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `I/N`. N/N is the same as 0/N, so that a job array may count from 0 or from 1."""
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
        if not match or not int(match[2]) or int(match[1]) > int(match[2]):
            raise UsageError(
                Message("{shard} takes I/N, such as 3/10, with I from 0 to N; not {!r}.", text)
            )
        return cls(int(match[1]) % int(match[2]), int(match[2]))

    def share_of(self, inputs: Inputs) -> Inputs:
        """Every Nth input by id or address. The share does not depend on what is finished."""
        ours = slice(self.number, None, self.count)
        sources = sorted(inputs.sources, key=_place_of)
        # A withheld folder or DICOM file may stand for any number of inputs, of any share.
        unlisted = [each for each in sources if each.fault and _may_be_several(each)]
        share = list(dict.fromkeys([*sources[ours], *unlisted]))
        unreadable = sorted(inputs.unreadable, key=lambda failure: Path(failure.path))
        return replace(inputs, sources=share, unreadable=unreadable[ours])


def _may_be_several(source: Source) -> bool:
    path = source.path
    return (
        not isinstance(path, WebSeries)
        and path.suffix.lower() not in KNOWN_SUFFIXES - DICOM_SUFFIXES
    )


def _place_of(source: Source) -> str:
    """A remote input's id depends on its server, which may have answered only some shards."""
    return str(source.path) if isinstance(source.path, Address) else source.id


@dataclass(frozen=True)
class Distribution:
    """Which machines do the work, and where the index goes."""

    ray: str | None
    shard: Shard | None
    milvus: str | None
    index: bool
    index_mode: str | None

    def check(self, runtime: Runtime) -> None:
        check_placement(self.milvus, self.index_mode)
        if self.shard and (self.ray or self.milvus or self.index_mode):
            raise UsageError(
                Message(
                    "A shard only writes feature files, on its own machine. Leave out {ray}, and "
                    "give {milvus} and {index_mode} to the `reindex` or `embed` that takes them in."
                )
            )
        if self.ray is None:
            runtime.require_device()
        elif ":" in runtime.device:
            raise UsageError(Message("Ray picks each GPU. Use {device:cuda}, without a number."))
        else:
            _require_ray(self.ray)


def _require_ray(address: str) -> None:
    """Check the address now, because Ray itself would retry for minutes."""
    if find_spec("ray") is None:
        raise UsageError(Message("{ray} needs Ray: `pip install ray`."))
    if address in (LOCAL_RAY, "auto"):
        return
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or "/" in address:
        raise UsageError(
            Message("{ray} takes local, auto or a head's HOST:PORT, not {!r}.", address)
        )
    try:
        socket.create_connection((host, port), _RAY_CONNECT_S).close()
    except OSError as error:
        advice = Message("Start one with `ray start --head`, or use {ray:local}.")
        raise ServerError(
            Message("No Ray head answers at {}: {}. {}", address, error, advice)
        ) from error
