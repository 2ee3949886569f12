"""Where a collection's index lives, and whether it must hold whole vectors."""

import hashlib
import json
import os
import re
import uuid
from dataclasses import asdict, dataclass
from urllib.parse import urlsplit

from pathembed.errors import UsageError
from pathembed.store.collection import CATALOGUE_NAME, Collection

TOKEN_VARIABLE = "PATHEMBED_MILVUS_TOKEN"
LITE = "lite"
_DEFAULT_PORTS = {"http": 19530, "https": 443}


@dataclass(frozen=True)
class Server:
    """A table on a Milvus server. `owner` tells the folder that made it from a copy."""

    uri: str
    table: str
    owner: list[str]

    @property
    def mark(self) -> str:
        return ":".join(self.owner)

    def belongs_to(self, collection: Collection, claimed_by: str | None) -> bool:
        """A move keeps the catalogue's inode, and a restored backup keeps its path.

        Both can exist at once, so the first of them to write leaves its `mark` on the table.
        """
        here = _identity(collection)
        unclaimed = claimed_by in (None, self.mark, ":".join(here))
        return unclaimed and not set(self.owner).isdisjoint(here)


@dataclass(frozen=True)
class Placement:
    """`server` is None for Milvus Lite in the collection's folder."""

    server: Server | None = None
    full: bool = False


def placement_of(collection: Collection) -> Placement:
    with collection.catalogue() as catalogue:
        server, mode = catalogue.setting("milvus"), catalogue.setting("index")
    return Placement(Server(**json.loads(server)) if server else None, mode == "full")


def remember(collection: Collection, placement: Placement) -> None:
    server = placement.server
    with collection.catalogue(write=True) as catalogue:
        catalogue.set_setting("milvus", json.dumps(asdict(server)) if server else None)
        catalogue.set_setting("index", "full" if placement.full else None)


def has_index(collection: Collection) -> bool:
    return collection.index_folder.exists() or placement_of(collection).server is not None


def is_outdated(collection: Collection) -> bool:
    """Whether the index has parts of format version 1, which are rebuilt and never read."""
    return (collection.index_folder / "parts").exists()


def server_for(collection: Collection, uri: str, table: str | None = None) -> Server:
    """A record that makes this folder the owner of `table`, or of a new one."""
    return Server(uri, table or f"pathembed_{uuid.uuid4().hex[:16]}", _identity(collection))


def server_uri(text: str) -> str:
    """`scheme://host:port[/database]` from what a user typed. It holds no secret."""
    if re.search(r"[@?#]", text):
        raise UsageError(
            "The collection remembers --milvus, so the address may hold no password or token. "
            f"Put `user:password` or the token in {TOKEN_VARIABLE}."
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
        f"{text!r} is not a Milvus server's address, such as http://localhost:19530. "
        f"`--milvus {LITE}` keeps the index in the collection's folder."
    )


def _identity(collection: Collection) -> list[str]:
    path = (collection.folder / CATALOGUE_NAME).resolve()
    return [hashlib.sha256(os.fsencode(path)).hexdigest()[:16], str(path.stat().st_ino)]
