"""Listening: the address, TLS, and the links that lead to the page."""

import html
import re
import socket
import ssl
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import psutil
import uvicorn

from pathembed.errors import Message, ServerError, UsageError
from pathembed.serving.addresses import bracketed, is_loopback
from pathembed.support.files import as_path
from pathembed.support.text import brief
from pathembed.web.app import create_app
from pathembed.web.guard import token_or_new

_EVERY_ADDRESS = ("0.0.0.0", "::")


def serve(
    collection: Path | str, *, ready: Callable[[list[str]], None] = print, **settings: Any
) -> None:
    """Serve until interrupted. `ready` gets the page's links; `settings` are those of `ui`."""
    server, listener, links = _prepare_server(collection, **settings)
    with listener:
        ready(links)
        server.run([listener])


class RunningPage:
    """The page, served by a thread of this process until `close` or the end of a `with` block."""

    def __init__(self, server: uvicorn.Server, listener: socket.socket, links: list[str]) -> None:
        self.url, self.links = links[0], links
        self.token = self.url.partition("?token=")[2]
        self._server, self._listener = server, listener
        self._thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return brief(self, "url")

    def _repr_html_(self) -> str:
        return '<a href="{0}" target="_blank">{0}</a>'.format(html.escape(self.url))

    def close(self) -> None:
        """Stop serving."""
        self._server.should_exit = True
        self._thread.join()
        self._listener.close()


def ui(collection: Path | str, **settings: Any) -> RunningPage:
    """Start the page in the background, and return at once with its `url` and `token`.

    `settings` are the command's options: `host`, `port`, `tls_cert`, `tls_key`, `token`,
    `allowed_hosts`, `label`, `model`, `same_encoder`, `triton`, `device` and `repository`.
    """
    return RunningPage(*_prepare_server(collection, **settings))


def _prepare_server(
    collection: Path | str,
    *,
    host: str = "127.0.0.1",
    port: int = 8080,
    tls_cert: Path | str | None = None,
    tls_key: Path | str | None = None,
    token: str | None = None,
    allowed_hosts: str | Sequence[str] = (),
    **settings: Any,
) -> tuple[uvicorn.Server, socket.socket, list[str]]:
    """Set up a server, its socket, and its links, which carry the token."""
    tls_cert, tls_key = (as_path(path) if path else None for path in (tls_cert, tls_key))
    allowed_hosts = [allowed_hosts] if isinstance(allowed_hosts, str) else allowed_hosts
    token = token_or_new(token)
    if not host or any(not name or re.search("[:/*]", name) for name in allowed_hosts):
        raise UsageError(
            Message("{host} and {allowed_hosts} take a plain name, such as atlas.example.org.")
        )
    if tls_cert or tls_key:
        _check_tls(tls_cert, tls_key)
    names = [*allowed_hosts, host, socket.gethostname()]
    with ExitStack() as on_failure:
        listener = on_failure.enter_context(_listen(host, port))
        app = create_app(collection, token=token, allowed_hosts=names, **settings)
        config = uvicorn.Config(
            app,
            ssl_certfile=tls_cert,
            ssl_keyfile=tls_key,
            ws="none",
            # An access log would hold slide ids and the token.
            access_log=False,
            log_level="warning",
            timeout_graceful_shutdown=5,
        )
        scheme, port = "https" if tls_cert else "http", listener.getsockname()[1]
        reachable = [*allowed_hosts, *_addresses(host, listener.family)]
        on_failure.pop_all()
    links = [f"{scheme}://{bracketed(name)}:{port}/?token={token}" for name in reachable]
    return uvicorn.Server(config), listener, links


def _check_tls(cert: Path | None, key: Path | None) -> None:
    if not (cert and key):
        raise UsageError(Message("{tls_cert} and {tls_key} go together."))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        raise UsageError(
            f"{cert} and {key} are not a PEM certificate and its unencrypted key: {error}"
        ) from error


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise ServerError(
            Message(
                "Cannot listen on {}:{}. Choose another {port} or {host}. {}",
                bracketed(host),
                port,
                error.strerror,
            )
        ) from error
    # Connections inherit it. Otherwise each answer waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _addresses(host: str, family: socket.AddressFamily) -> list[str]:
    """What to type to reach `host`, with loopback last."""
    if host not in _EVERY_ADDRESS:
        return [host]
    running = {name for name, state in psutil.net_if_stats().items() if state.isup}
    found = [
        address.address
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if name in running and address.family == family and "%" not in address.address
    ]
    return sorted(found, key=is_loopback)
