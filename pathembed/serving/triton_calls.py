"""Connecting to Triton over gRPC, and what its answers mean."""

from dataclasses import dataclass
from typing import Any

from tritonclient import grpc as triton
from tritonclient.utils import InferenceServerException

from pathembed.arrays import Vectors
from pathembed.errors import ServerError
from pathembed.repository.description import ModelDescription
from pathembed.repository.triton_config import (
    CHECK_PARAMETER,
    PRECISION_PARAMETER,
    check_vectors,
    served_precision,
)
from pathembed.serving.triton_access import restricted_header, tls_files

_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # Tiles go straight to the server that was named, whatever proxy the shell has set.
    ("grpc.enable_http_proxy", 0),
    # By default a channel waits up to two minutes to notice that a server is back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]
_LOST_CONTACT = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED")


@dataclass(frozen=True)
class ServedModel:
    description: ModelDescription
    max_batch_size: int
    gpu_instances: int
    precision: str
    check: Vectors | None
    """For a model that does not run in fp32, the vectors to compare it with."""


class _Headers(triton.InferenceServerClientPlugin):  # type: ignore[misc]
    def __init__(self, headers: dict[str, str]) -> None:
        self._headers = headers

    def __call__(self, request: Any) -> None:
        request.headers = self._headers


def connect(address: str, *, tls: bool = False) -> Any:
    """A thread-safe `tritonclient` client. It reaches the server only when first called."""
    headers, files = restricted_header(), tls_files() if tls else {}
    client = triton.InferenceServerClient(address, ssl=tls, channel_args=_CHANNEL_OPTIONS, **files)
    client.register_plugin(_Headers(headers))
    return client


def served_model(client: Any, name: str, timeout_s: float) -> ServedModel:
    config = client.get_model_config(name, client_timeout=timeout_s).config
    parameters = {key: value.string_value for key, value in config.parameters.items()}
    if "description" not in parameters:
        raise ServerError(
            f"The config of {name} on the server has no description, so nothing says "
            "which model it is. Serve an entry that `pathembed export` wrote."
        )
    origin = f"The server's {name}"
    description = ModelDescription.from_json(parameters["description"], origin=origin)
    # The server fills in which GPUs each group of instances got.
    gpu_instances = sum(group.count * len(group.gpus) for group in config.instance_group)
    precision, check = served_precision(description, parameters), None
    if gpu_instances and precision == "fp32" and PRECISION_PARAMETER not in parameters:
        precision = "tf32"  # Such a config leaves the native backend's default in force.
    if CHECK_PARAMETER in parameters:
        check = check_vectors(parameters[CHECK_PARAMETER], description.dim)
    return ServedModel(description, config.max_batch_size, gpu_instances, precision, check)


def status_of(error: InferenceServerException) -> str:
    return str(error.status()).removeprefix("StatusCode.")


def lost_contact(error: InferenceServerException) -> bool:
    """Whether the server is down or silent. A restricted one also says UNAVAILABLE, for good."""
    return status_of(error) in _LOST_CONTACT and not is_restricted(error)


def is_restricted(error: InferenceServerException) -> bool:
    return "restricted" in error.message()
