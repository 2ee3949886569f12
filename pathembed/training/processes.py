"""The processes of a run: each one's device, and what they exchange under `torchrun`."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from lightly.utils import dist as gathering
from torch import Tensor, distributed

from pathembed.errors import DeviceError, Message, UsageError
from pathembed.serving.devices import torch_device
from pathembed.support.processes import usable_cores
from pathembed.training.settings import PRECISIONS

# Processes wait for each other while they cut slides.
_LONGEST_WAIT = timedelta(hours=12)
T = TypeVar("T")


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def is_first() -> bool:
    return rank() == 0


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def started() -> int:
    """The number of processes, also before they have joined."""
    return count() if distributed.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def cores() -> int:
    """This process's share of the machine's cores."""
    return max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def choose_device(name: str) -> torch.device:
    """Under `torchrun`, `auto` and `cuda` mean this process's own GPU."""
    # One process on a CPU could not exchange tensors with the others on their GPUs.
    device = torch_device(name, int(os.environ.get("LOCAL_RANK", "0")), fall_back=started() == 1)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def choose_precision(name: str, device: torch.device) -> str:
    if name not in PRECISIONS:
        names = ", ".join(PRECISIONS)
        raise UsageError(Message("{precision} must be one of {}, not {!r}.", names, name))
    if device.type == "cpu":
        if name == "fp16":
            raise DeviceError(Message("fp16 needs a GPU. On a CPU, use {precision:fp32} or bf16."))
        return "fp32" if name == "auto" else name
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return name if name != "auto" else "bf16" if has_bf16 else "fp16"


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join the other processes, if `torchrun` started several and the caller has not joined."""
    if distributed.is_initialized() or started() == 1:
        yield
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, timeout=_LONGEST_WAIT)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def wait_for_all() -> None:
    if count() > 1:
        distributed.barrier()


def all_agree(value: object) -> bool:
    values = [value] * count()
    if count() > 1:
        distributed.all_gather_object(values, value)
    return all(other == value for other in values)


def on_first(work: Callable[[], T]) -> T:
    """Run `work` on the first process only, and return its result on all."""
    values: list[Any] = [work() if is_first() else None]
    if count() > 1:
        distributed.broadcast_object_list(values, src=0)
    result: T = values[0]
    return result


def gather(rows: Tensor) -> Tensor:
    """Every process's rows in order of rank. Gradients flow back to their owners."""
    return torch.cat(gathering.gather(rows)) if count() > 1 else rows


def average(tensors: list[Tensor]) -> None:
    """Replace each tensor by its mean over the processes, in one exchange."""
    if count() == 1:
        return
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    distributed.all_reduce(flat)
    means = flat.div_(count()).split_with_sizes([tensor.numel() for tensor in tensors])
    for tensor, mean in zip(tensors, means, strict=True):
        tensor.copy_(mean.view(tensor.shape))


def copy_from_first(tensors: Iterable[Tensor]) -> None:
    if count() > 1:
        for tensor in tensors:
            distributed.broadcast(tensor, src=0)
