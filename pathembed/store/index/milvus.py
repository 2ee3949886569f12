"""Where a collection's Milvus table is, in Lite or on a server, and how it is reached."""

import hashlib
import json
import logging
import os
import re
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from pathembed.errors import BrokenIndexError, Message, ServerError, UsageError
from pathembed.store.catalogue import CATALOGUE_NAME
from pathembed.store.collection import Collection
from pathembed.store.index import compact
from pathembed.store.index.milvus_table import REPRESENTATIVES, TABLE, MilvusTable
from pathembed.store.layout import holding

LEASE_WAIT_S = 600
_DATABASE = "milvus.db"
_FIRST_CONTACT_S = 5
# Vectors go straight to the address that was named, whatever proxy the shell has set.
_NO_PROXY = {"grpc.enable_http_proxy": 0}
TOKEN_VARIABLE = "PATHEMBED_MILVUS_TOKEN"
LITE = "lite"
_DEFAULT_PORTS = {"http": 19530, "https": 443}


@dataclass(frozen=True)
class Server:
    """A table on a Milvus server.

    `owner` is the hashed path and the inode of the catalogue, and tells the collection from a copy.
    """

    uri: str
    table: str
    owner: list[str]

    @property
    def mark(self) -> str:
        return ":".join(self.owner)

    def belongs_to(self, collection: Collection, claimed_by: str | None) -> bool:
        """Whether the table is this collection's, given the `mark` that is on the table.

        A moved collection keeps its inode, and a restored backup keeps its path, so either will do.
        Both can exist at once, and then the first to write claims the table.
        """
        here = _identity(collection)
        unclaimed = claimed_by in (None, self.mark, ":".join(here))
        return unclaimed and not set(self.owner).isdisjoint(here)


@dataclass(frozen=True)
class Placement:
    """Where the index is. `server` is None for Milvus Lite; `full` keeps every tile in Lite."""

    server: Server | None = None
    full: bool = False


def placement_of(collection: Collection) -> Placement:
    with collection.catalogue() as catalogue:
        server, mode = catalogue.setting("milvus"), catalogue.setting("index")
    return Placement(Server(**json.loads(server)) if server else None, mode == "full")


def save_placement(collection: Collection, placement: Placement) -> None:
    server = placement.server
    with collection.catalogue(write=True) as catalogue:
        catalogue.set_setting("milvus", json.dumps(asdict(server)) if server else None)
        catalogue.set_setting("index", "full" if placement.full else None)


def has_index(collection: Collection) -> bool:
    return collection.index_folder.exists() or placement_of(collection).server is not None


def is_outdated(collection: Collection) -> bool:
    """Whether the index has parts of format version 1, which are rebuilt and never read."""
    return (collection.index_folder / "parts").exists()


def lite_table_name(collection: Collection) -> str:
    only_representatives = collection.codes_folder.exists() and not placement_of(collection).full
    return REPRESENTATIVES if only_representatives else TABLE


def server_for(collection: Collection, uri: str, table: str | None = None) -> Server:
    """A record that makes this folder the owner of `table`, or of a new one."""
    return Server(uri, table or f"pathembed_{uuid.uuid4().hex[:16]}", _identity(collection))


def server_uri(text: str) -> str:
    """`scheme://host:port[/database]` from what a user typed. It holds no secret."""
    if re.search(r"[@?#]", text):
        raise UsageError(
            Message(
                "The collection remembers {milvus}, so the address may hold no password or token. "
                "Put `user:password` or the token in {}.",
                TOKEN_VARIABLE,
            )
        )
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        database = parts.path.rstrip("/")
        plain = re.fullmatch(r"(/\w+)?", database) and not text.endswith(".db")
        if parts.scheme in _DEFAULT_PORTS and parts.hostname and plain:
            port = "" if parts.port else f":{_DEFAULT_PORTS[parts.scheme]}"
            return f"{parts.scheme}://{parts.netloc.lower().rstrip(':')}{port}{database}"
    except ValueError:
        pass
    raise UsageError(
        Message(
            "{!r} is not a Milvus server's address, such as http://localhost:19530. "
            "{milvus:lite} keeps the index in the collection's folder.",
            text,
        )
    )


def _identity(collection: Collection) -> list[str]:
    path = (collection.folder / CATALOGUE_NAME).resolve()
    return [hashlib.sha256(os.fsencode(path)).hexdigest()[:16], str(path.stat().st_ino)]


def leasing(collection: Collection, purpose: str, *, wait_s: float) -> AbstractContextManager[None]:
    """Take the index's lock, the lease, which is needed to open Lite or to change the index."""
    return holding(collection.folder, "index", purpose, wait_s=wait_s)


class _Client:
    """A `MilvusClient` whose calls run on another thread, which Ctrl-C does not interrupt.

    An interrupt would leave a gRPC call half made, and closing the channel would wait for ever.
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
        """Close the client, which also cancels a call that is under way."""
        self._client.close()
        self._thread.shutdown(wait=False)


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
