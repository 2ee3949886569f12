"""A table of tiles in Milvus, Lite or server, in the public schema. Filters hold integers only."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from collections.abc import Collection as Several
from contextlib import contextmanager
from typing import Any

import numpy as np

from pathembed.store.records import StoredSlide, Tiles
from pathembed.store.rows import ROW_BITS
from pathembed.support.arrays import Integers, Vectors, unit_rows

TABLE = "tiles"
REPRESENTATIVES = "representatives"
LONGEST_SHORTLIST = 16_384
_FILES_IN_PARTITION = 64
_MESSAGE_BYTES = 16 << 20
_LONGEST_ID_BYTES = 4096
_OWNER_PROPERTY = "pathembed_owner"
_GRAPH = {"index_type": "HNSW", "metric_type": "COSINE", "M": 16, "efConstruction": 200}
# A user may replace our index by an IVF one, whose default of 8 lists misses neighbours.
_SEARCH = {"metric_type": "COSINE", "params": {"nprobe": 64}}
# Without a deadline, the client retries a dead server for minutes, and a silent one for ever.
_DEADLINE_S, _LONG_DEADLINE_S = 60, 1800

Insert = Callable[[Integers, Tiles, Sequence[StoredSlide]], None]
"""Inserts tiles of one file, given their ids, their rows and the slide of each."""


class MilvusTable:
    """The calls on one table, in Milvus Lite or on a server.

    Lite keeps deleted rows in its files, unless their whole partition is dropped. So representative
    tiles lie in partitions of a few files each, and `remove` can erase a slide without rebuilding
    the table.
    """

    def __init__(self, client: Any, name: str, *, on_server: bool) -> None:
        self._client, self._name, self._on_server = client, name, on_server
        # Lite runs in this process, which may be suspended for any length of time.
        self._deadline_s = _DEADLINE_S if on_server else None
        self._long_deadline_s = _LONG_DEADLINE_S if on_server else None

    def _call(self, method: str, *arguments: Any, long: bool = False, **options: Any) -> Any:
        deadline_s = self._long_deadline_s if long else self._deadline_s
        return getattr(self._client, method)(self._name, *arguments, **options, timeout=deadline_s)

    def exists(self) -> bool:
        return bool(self._call("has_collection"))

    def create(self, width: int) -> None:
        """Make whatever is missing of the table."""
        from pymilvus import DataType

        if not self.exists():
            schema = self._client.create_schema(auto_id=False)
            schema.add_field("id", DataType.INT64, is_primary=True)
            for name in ("slide_key", "file_key", "x", "y", "size_px"):
                schema.add_field(name, DataType.INT64)
            schema.add_field("slide_id", DataType.VARCHAR, max_length=_LONGEST_ID_BYTES)
            schema.add_field("vector", DataType.FLOAT_VECTOR, dim=width)
            # By default a server answers from a view that may lack the last seconds' writes.
            self._call("create_collection", schema=schema, consistency_level="Strong")
        # Lite gets no vector index: it then searches exactly, and has no index file that a kill
        # could corrupt. A server needs one. If its administrator has replaced ours, theirs is kept.
        if self._on_server and not self._call("list_indexes", "vector"):
            graph = self._client.prepare_index_params("vector", **_GRAPH)
            self._call("create_index", graph, long=True)

    def width(self) -> int | None:
        fields = self._call("describe_collection")["fields"]
        return next(
            (int(field["params"]["dim"]) for field in fields if field["name"] == "vector"), None
        )

    def owner(self) -> str | None:
        """The mark of the collection that last claimed a server's table, if any has."""
        properties = self._call("describe_collection")["properties"] if self.exists() else {}
        return properties.get(_OWNER_PROPERTY)

    def claim(self, owner: str) -> None:
        self._call("alter_collection_properties", {_OWNER_PROPERTY: owner})

    def load(self) -> None:
        self._call("load_collection", long=True)

    def drop(self) -> None:
        if self.exists():
            self._call("drop_collection")

    def count(self) -> int:
        return int(self._call("query", "", output_fields=["count(*)"])[0]["count(*)"])

    def vectors(self, ids: Sequence[int]) -> dict[int, Vectors]:
        """The vectors of those of these tiles that the table holds, by id."""
        return {
            row["id"]: np.array(row["vector"], np.float32)
            for start in range(0, len(ids), 1000)
            for row in self._call(
                "query", f"id in {_integers(ids[start : start + 1000])}", output_fields=["vector"]
            )
        }

    @contextmanager
    def inserting(self) -> Iterator[Insert]:
        """Yield an `Insert`. It batches rows into messages that stay well under Milvus's limit."""
        waiting: dict[str, list[dict[str, Any]]] = defaultdict(list)
        size = 0

        def send() -> None:
            nonlocal size
            for partition, rows in waiting.items():
                if partition and not self._call("has_partition", partition):
                    self._call("create_partition", partition)
                self._call("insert", rows, partition_name=partition)
            waiting.clear()
            size = 0

        def insert(ids: Integers, tiles: Tiles, slides: Sequence[StoredSlide]) -> None:
            nonlocal size
            for row in _rows(ids, tiles, slides):
                waiting[self._partition(row["file_key"])].append(row)
                size += 4 * len(row["vector"]) + 256
                if size >= _MESSAGE_BYTES:
                    send()

        yield insert
        send()

    def _partition(self, file_key: int) -> str:
        return f"files_{file_key // _FILES_IN_PARTITION}" if self._name == REPRESENTATIVES else ""

    def deleted_with(self, file_keys: Several[int], others: Several[int]) -> set[int]:
        """`file_keys`, with those `others` that share a partition and so are deleted too."""
        partitions = set(map(self._partition, file_keys)) - {""}
        return {*file_keys, *(key for key in others if self._partition(key) in partitions)}

    def delete(self, file_keys: Several[int]) -> None:
        for partition in set(map(self._partition, file_keys)):
            if not partition:
                self._call("delete", filter=f"file_key in {_integers(file_keys)}", long=True)
            elif self._call("has_partition", partition):
                self._call("drop_partition", partition)

    def flush(self) -> None:
        """Write Lite's rows to the disk. A server has logged them by the time that it answers."""
        if not self._on_server:
            self._call("flush", long=True)

    def expunge(self) -> None:
        """Ask a server to rewrite the segments that hold deleted rows."""
        self._call("flush", long=True)
        self._call("compact", long=True)

    def search(
        self,
        probes: Vectors,
        limit: int,
        *,
        slide_keys: Several[int],
        excluding: bool,
        skip: Several[int],
    ) -> list[Integers]:
        """The nearest tiles of `slide_keys`, or if `excluding` of all the other slides.

        The files with the keys in `skip` are left out.
        """
        conditions = [f"file_key not in {_integers(skip)}"] if skip else []
        if slide_keys:
            conditions.append(
                f"slide_key {'not in' if excluding else 'in'} {_integers(slide_keys)}"
            )
        answers = self._call(
            "search",
            probes.tolist(),
            filter=" and ".join(conditions),
            limit=limit,
            output_fields=["id"],
            search_params=_SEARCH,
        )
        return [np.array([hit["id"] for hit in hits], np.int64) for hits in answers]


def _rows(ids: Integers, tiles: Tiles, slides: Sequence[StoredSlide]) -> Iterator[dict[str, Any]]:
    coords = np.zeros((len(tiles), 2), np.int64) if tiles.coords is None else tiles.coords
    columns = ids.tolist(), slides, coords.tolist(), tiles.size_px.tolist()
    for tile, slide, (x, y), size_px, unit in zip(*columns, unit_rows(tiles.features), strict=True):
        yield {
            "id": tile,
            "slide_key": slide.key,
            "file_key": tile >> ROW_BITS,
            "x": x,
            "y": y,
            "size_px": size_px,
            "slide_id": slide.slide_id,
            "vector": unit.tolist(),
        }


def _integers(keys: Several[int]) -> str:
    return str(sorted(map(int, keys)))
