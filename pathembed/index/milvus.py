"""Reaching a collection's table: a lease on the Lite database in its folder, or a server."""

import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from importlib import import_module
from typing import Any

from pathembed.errors import BrokenIndexError, ServerError
from pathembed.index import compact
from pathembed.index.milvus_table import REPRESENTATIVES, TABLE, MilvusTable
from pathembed.index.placement import TOKEN_VARIABLE, Server, placement_of
from pathembed.store.collection import Collection
from pathembed.store.locks import holding

LEASE_WAIT_S = 600
_DATABASE = "milvus.db"
_FIRST_CONTACT_S = 5
# Vectors go straight to the address that was named, whatever proxy the shell has set.
_NO_PROXY = {"grpc.enable_http_proxy": 0}


def leasing(collection: Collection, purpose: str, *, wait_s: float) -> AbstractContextManager[None]:
    """Become the one process that may open Lite or change the index."""
    return holding(collection.folder, "index", purpose, wait_s=wait_s)


def load_client() -> None:
    """Import Milvus, which takes a second, and keep it from logging the errors that it raises."""
    with ExitStack() as hiding:
        # Lite imports faiss if it can, but needs it only for vector indexes, and we make none.
        if compact.FAISS_APART and "faiss" not in sys.modules:
            sys.modules["faiss"] = None  # type: ignore[assignment]
            hiding.callback(sys.modules.pop, "faiss", None)
        for module in ("pymilvus", "milvus_lite.adapter.grpc.server", "milvus_lite.index"):
            import_module(module)
    names = ("decorators", "milvus_client", "client.grpc_handler")
    for name in ("pymilvus", "milvus_lite", *(f"pymilvus.{name}" for name in names)):
        logging.getLogger(name).setLevel(logging.CRITICAL)


class _Client:
    """A `MilvusClient` whose calls run on another thread, where Ctrl-C does not land.

    It would leave a gRPC call half made, and closing the channel waits for such a call for ever.
    """

    def __init__(self, uri: str, **options: Any) -> None:
        from pymilvus import MilvusClient

        self._thread = ThreadPoolExecutor(1, "milvus")
        options |= {"dedicated": True, "grpc_options": _NO_PROXY}
        self._client = self._thread.submit(MilvusClient, uri, **options).result()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._client, name)
        return lambda *given, **named: self._thread.submit(method, *given, **named).result()

    def close(self) -> None:
        """Also cancels a call that is under way."""
        self._client.close()
        self._thread.shutdown(wait=False)


def lite_table_name(collection: Collection) -> str:
    some = collection.codes_folder.exists() and not placement_of(collection).full
    return REPRESENTATIVES if some else TABLE


@contextmanager
def connected(collection: Collection, *, create: bool = True) -> Iterator[MilvusTable]:
    """Open the table. The caller holds the lease, unless it only reads from a server."""
    server = placement_of(collection).server
    with on_server(server) if server else _in_folder(collection) as table:
        if server and not server.belongs_to(collection, table.owner()):
            raise BrokenIndexError(
                f"{collection.folder} is a copy, and the table on {server.uri} follows its original"
            )
        if create:
            table.create(collection.recipe.dim)
        elif not table.exists():
            raise BrokenIndexError("The index has no table")
        if table.width() != collection.recipe.dim:
            raise BrokenIndexError("The index was made for another encoder")
        table.load()
        yield table


@contextmanager
def _in_folder(collection: Collection) -> Iterator[MilvusTable]:
    load_client()
    from grpc import RpcError
    from milvus_lite.server_manager import server_manager_instance
    from pymilvus import MilvusException

    collection.index_folder.mkdir(exist_ok=True)
    path = str(collection.index_folder / _DATABASE)
    try:
        with closing(_Client(path)) as client:
            yield MilvusTable(client, lite_table_name(collection), on_server=False)
    except (MilvusException, RpcError) as error:
        cause = getattr(error, "message", error)
        raise BrokenIndexError(f"Milvus cannot use the index {path}: {cause}") from error
    finally:
        # Closing the client does not free Lite's own lock.
        server_manager_instance.release_server(path)


@contextmanager
def on_server(server: Server) -> Iterator[MilvusTable]:
    """A server's failure is never a `BrokenIndexError`: an outage must not start a rebuild."""
    load_client()
    from grpc import RpcError
    from pymilvus import MilvusException

    token = os.environ.get(TOKEN_VARIABLE, "")
    try:
        client = _Client(server.uri, token=token, timeout=_FIRST_CONTACT_S)
    except (MilvusException, RpcError) as error:
        raise ServerError(
            f"Milvus at {server.uri} does not answer, or refuses "
            f"{'the token in' if token else 'a client that has no'} {TOKEN_VARIABLE}. "
            f"{getattr(error, 'message', error)}"
        ) from error
    try:
        with closing(client):
            yield MilvusTable(client, server.table, on_server=True)
    except (MilvusException, RpcError) as error:
        cause = getattr(error, "message", error)
        raise ServerError(f"Milvus at {server.uri} failed: {cause}") from error


def erase(collection: Collection, *, keep_codes: bool = False) -> None:
    """Delete the index from the disk and from its server. The caller holds the lease."""
    server = placement_of(collection).server
    with ExitStack() as stack:
        # A plain copy has nothing on the server, which therefore need not answer.
        related = server and server.belongs_to(collection, None)
        table = stack.enter_context(on_server(server)) if server and related else None
        with collection.catalogue(write=True) as catalogue:
            catalogue.unmark_indexed()
        if server and table and server.belongs_to(collection, table.owner()):
            table.drop()
    coded = keep_codes and collection.codes_folder.is_dir()
    doomed = collection.index_folder / _DATABASE if coded else collection.index_folder
    if doomed.is_dir():
        shutil.rmtree(doomed)
    doomed.unlink(missing_ok=True)
