"""Parse and check the hosts and ports of servers."""

import ipaddress
import socket
from collections.abc import Mapping
from contextlib import ExitStack
from urllib.parse import urlsplit

from pathembed.errors import Message, Option, ServerError, UsageError

_GRPC_PORT = 8001
_TLS_SCHEMES = ("grpcs", "https")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def bracketed(host: str) -> str:
    """The host as it is written before a port."""
    return f"[{host}]" if ":" in host else host


def free_ports(host: str, wanted: Mapping[str, int]) -> dict[str, int]:
    """The wanted port of each service, or any free one for 0. Fails if one is taken."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    ports = {}
    with ExitStack() as listeners:
        for service, port in wanted.items():
            try:
                listener = socket.create_server((host, port), family=family)
            except OSError as error:
                address, option = f"{bracketed(host)}:{port}", Option(f"{service}_port")
                advice = Message("Choose another {} or {host}.", option)
                raise ServerError(
                    Message("Cannot listen on {}. {} {}", address, advice, error.strerror)
                ) from error
            ports[service] = listeners.enter_context(listener).getsockname()[1]
    return ports


def grpc_address(url: str) -> str:
    """`host:port` from what a user typed; the port defaults to Triton's."""
    try:
        parts = urlsplit(url if "://" in url else f"grpc://{url}")
        if (
            parts.scheme in ("grpc", "http", *_TLS_SCHEMES)
            and parts.hostname
            and not parts.path.strip("/")
        ):
            return f"{bracketed(parts.hostname)}:{parts.port or _GRPC_PORT}"
    except ValueError:
        pass
    raise UsageError(f"{url!r} is not a Triton address. Give its gRPC port, as in localhost:8001.")


def wants_tls(url: str) -> bool:
    return url.lower().startswith(tuple(f"{scheme}://" for scheme in _TLS_SCHEMES))


def host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def is_listening(address: str) -> bool:
    try:
        socket.create_connection((host_of(address), int(address.rpartition(":")[2])), 1).close()
    except OSError:
        return False
    return True
