"""The SQLite catalogue: slides, metadata, files, failed inputs and what the index holds."""

import errno
import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from pathembed.errors import CollectionError, DamagedCatalogueError, refuse_newer_format
from pathembed.store.features import FeatureHeader
from pathembed.store.recipe import Recipe
from pathembed.store.records import SlideInfo, StoredFile, StoredSlide
from pathembed.support.files import write_file
from pathembed.tables.cohort import patient_of

FORMAT_VERSION = 4
CATALOGUE_NAME = "catalogue.sqlite"
COPY_NAME = "catalogue.copy.sqlite"
SET_ASIDE_NAME = "catalogue.damaged.sqlite"
TISSUE_MODEL = "tissue_model"
"""The setting that holds the model of `tissue map`."""
LAST_ERASED = "last_erased_revision"
"""The setting that holds the newest revision with a slide that has since been removed."""
_BUSY_SECONDS = 60
_PERHAPS_DAMAGE = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_INFO = [field.name for field in fields(SlideInfo)]
# A slide's row stays when its file is lost (file_key is then NULL), so that a damaged file costs no
# metadata. A file's row in `indexed` stays too: it marks rows that must still be deleted from
# Milvus.
_SCHEMA = """
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE files (
    key INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE,
    write_id TEXT NOT NULL, rows INTEGER NOT NULL, stamp TEXT NOT NULL
);
CREATE TABLE slides (
    key INTEGER PRIMARY KEY AUTOINCREMENT, slide_id TEXT NOT NULL UNIQUE, case_id TEXT NOT NULL,
    kind TEXT NOT NULL, tiles INTEGER NOT NULL, path TEXT, stamp TEXT, digest TEXT, settings TEXT,
    mpp REAL, width_px INTEGER, height_px INTEGER, origin_x_px INTEGER, origin_y_px INTEGER,
    file_key INTEGER REFERENCES files ON DELETE SET NULL, first_row INTEGER NOT NULL,
    metadata TEXT NOT NULL DEFAULT '{}'
);
CREATE INDEX slides_by_file ON slides (file_key);
CREATE TABLE indexed (file_key INTEGER PRIMARY KEY, rows INTEGER NOT NULL, ready INTEGER NOT NULL);
"""


def create_catalogue(path: Path, recipe: Recipe) -> None:
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(_SCHEMA)
        catalogue = Catalogue(database, path.parent)
        catalogue.set_recipe(recipe)
        catalogue.raise_revision()
        write_file(path, database.serialize())


@contextmanager
def transaction(path: Path, *, write: bool = False) -> Iterator["Catalogue"]:
    """One consistent view of the catalogue. Changes are kept only if the block succeeds."""
    try:
        uri = f"{path.absolute().as_uri()}?mode=rw"
        with closing(sqlite3.connect(uri, _BUSY_SECONDS, uri=True, isolation_level=None)) as db:
            db.row_factory = sqlite3.Row
            db.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;")
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            version = db.execute("PRAGMA user_version").fetchone()[0]
            refuse_newer_format(path.parent, version, FORMAT_VERSION, CollectionError)
            yield (catalogue := Catalogue(db, path.parent))
            catalogue.raise_revision_if_changed()
            db.execute("COMMIT")
    except sqlite3.Error as error:
        # SQLite reports some failed reads as corruption, so the file itself is checked.
        unsure = getattr(error, "sqlite_errorcode", 1) & 0xFF in _PERHAPS_DAMAGE
        if unsure and not is_whole(path.read_bytes()):
            raise DamagedCatalogueError(
                f"The catalogue {path} is damaged ({error}). The features are not affected. "
                "`pathembed reindex` restores it."
            ) from error
        if unsure and "malformed" in str(error):
            raise OSError(errno.EIO, os.strerror(errno.EIO), str(path)) from error
        raise CollectionError(f"Cannot use the catalogue {path}: {error}.") from error


def is_whole(content: bytes) -> bool:
    """Whether these bytes are an undamaged catalogue."""
    with closing(sqlite3.connect(":memory:")) as database, suppress(sqlite3.Error, UnicodeError):
        database.row_factory = sqlite3.Row
        database.deserialize(content or b"empty")
        Catalogue(database, Path()).verify()
        return True
    return False


def _metadata(text: str) -> dict[str, str]:
    try:
        columns: dict[str, str] = json.loads(text)
    except ValueError as error:
        raise sqlite3.DatabaseError("some metadata is garbled") from error
    return columns


def _case_of(row: sqlite3.Row, metadata: Mapping[str, str]) -> str:
    """The table holds what the user gave, so that old collections gain from a better rule."""
    return patient_of(row["slide_id"], {**metadata, "case_id": row["case_id"]})


def _info(row: sqlite3.Row, metadata: Mapping[str, str]) -> dict[str, Any]:
    return {name: row[name] for name in _INFO} | {"case_id": _case_of(row, metadata)}


class Catalogue:
    """The queries of one open `transaction`."""

    def __init__(self, database: sqlite3.Connection, folder: Path) -> None:
        self._db, self._folder = database, folder
        self._changes_seen = 0

    def verify(self) -> None:
        if (finding := self._db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(finding)
        if self._db.execute("SELECT 1 FROM slides WHERE NOT json_valid(metadata)").fetchone():
            raise sqlite3.DatabaseError("some metadata is garbled")
        self.recipe()

    def save_copy(self) -> None:
        """Write a backup of the catalogue, as cases and metadata cannot be computed again.

        Call it in a write transaction, whose lock keeps two processes from saving at once.
        """
        self.verify()
        self.raise_revision_if_changed()
        write_file(self._folder / COPY_NAME, self._db.serialize())

    def revision(self) -> int:
        """A number that every write raises.

        Before format 4 none was stored, so until the first write it is the file's time.
        """
        stored = self.setting("revision")
        return int(stored) if stored else (self._folder / CATALOGUE_NAME).stat().st_mtime_ns // 1000

    def raise_revision(self) -> None:
        # It follows the clock, so that a restored or remade catalogue repeats no number.
        raised = max(int(self.setting("revision") or 0) + 1, time.time_ns() // 1000)
        self.set_setting("revision", str(raised))
        # Earlier releases must refuse it now, as their writes would not raise the revision.
        self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        self._changes_seen = self._db.total_changes

    def raise_revision_if_changed(self) -> None:
        if self._db.total_changes != self._changes_seen:
            self.raise_revision()

    def recipe(self) -> Recipe:
        try:
            return Recipe.from_json(self.setting("recipe") or "")
        except (ValueError, KeyError, TypeError) as error:
            raise sqlite3.DatabaseError("its recipe is garbled") from error

    def set_recipe(self, recipe: Recipe) -> None:
        self.set_setting("recipe", recipe.to_json())

    def setting(self, name: str) -> str | None:
        row = self._db.execute("SELECT value FROM settings WHERE name = ?", (name,)).fetchone()
        return row[0] if row else None

    def set_setting(self, name: str, value: str | None) -> None:
        self._db.execute("DELETE FROM settings WHERE name = ?", (name,))
        if value is not None:
            self._db.execute("INSERT INTO settings VALUES (?, ?)", (name, value))

    def files(self) -> dict[int, StoredFile]:
        rows = self._db.execute("SELECT key, name, write_id, rows FROM files ORDER BY key")
        return {row["key"]: StoredFile(*row) for row in rows}

    def file_stamps(self) -> dict[int, str]:
        return dict(map(tuple, self._db.execute("SELECT key, stamp FROM files")))

    def suspect_files(self) -> list[int]:
        """The keys of files that failed a check. An empty stamp marks them."""
        return [row[0] for row in self._db.execute("SELECT key FROM files WHERE stamp = ''")]

    def set_file_stamp(self, key: int, stamp: str) -> None:
        self._db.execute("UPDATE files SET stamp = ? WHERE key = ?", (stamp, key))

    def files_with_dead_rows(self) -> list[StoredFile]:
        """Files that still hold a slide which was removed or has been embedded anew."""
        rows = self._db.execute(
            "SELECT files.key, name, write_id, rows FROM files"
            " LEFT JOIN slides ON file_key = files.key GROUP BY files.key"
            " HAVING COUNT(slides.key) = 0 OR SUM(tiles) != rows"
        )
        return [StoredFile(*row) for row in rows]

    def add_file(self, name: str, header: FeatureHeader, stamp: str) -> None:
        """Point the header's slides at a new file. Known slides keep their case and metadata."""
        self._db.execute("DELETE FROM files WHERE name = ?", (name,))
        file_key = self._db.execute(
            "INSERT INTO files (name, write_id, rows, stamp) VALUES (?, ?, ?, ?)",
            (name, header.write_id, sum(slide.tiles for slide in header.slides), stamp),
        ).lastrowid
        columns = [*_INFO, "file_key", "first_row"]
        upsert = (
            f"INSERT INTO slides ({', '.join(columns)}) VALUES (:{', :'.join(columns)})"
            " ON CONFLICT (slide_id) DO UPDATE SET "
            + ", ".join(f"{name} = excluded.{name}" for name in columns if name != "case_id")
        )
        first_row = 0
        for slide in header.slides:
            self._db.execute(upsert, asdict(slide) | {"file_key": file_key, "first_row": first_row})
            first_row += slide.tiles

    def forget_file(self, key: int) -> None:
        self._db.execute("DELETE FROM files WHERE key = ?", (key,))

    def slides(
        self, *, file_key: int | None = None, slide_id: str | None = None
    ) -> list[StoredSlide]:
        """The slides that have features, in order of id: all, those of a file, or the one named."""
        rows = self._db.execute(
            "SELECT slides.*, name, write_id, rows FROM slides JOIN files ON files.key = file_key"
            f" {'' if file_key is None else 'AND file_key = :key'}"
            f" {'' if slide_id is None else 'AND slide_id = :id'} ORDER BY slide_id",
            {"key": file_key, "id": slide_id},
        )
        return [
            StoredSlide(
                **_info(row, metadata := _metadata(row["metadata"])),
                key=row["key"],
                first_row=row["first_row"],
                file=StoredFile(row["file_key"], row["name"], row["write_id"], row["rows"]),
                metadata=metadata,
            )
            for row in rows
        ]

    def case_ids(self) -> dict[str, str]:
        """The case of every slide, with or without its features."""
        rows = self._db.execute("SELECT slide_id, case_id, metadata FROM slides")
        return {row["slide_id"]: _case_of(row, _metadata(row["metadata"])) for row in rows}

    def lost_slides(self) -> list[SlideInfo]:
        """Slides whose feature file was found damaged or missing."""
        rows = self._db.execute("SELECT * FROM slides WHERE file_key IS NULL ORDER BY slide_id")
        return [SlideInfo(**_info(row, _metadata(row["metadata"]))) for row in rows]

    def lost_slide_ids(self) -> list[str]:
        return [slide.slide_id for slide in self.lost_slides()]

    def update_slide(self, slide_id: str, values: Mapping[str, str]) -> None:
        """Set metadata columns and `case_id`. An empty value clears its column."""
        query = "SELECT case_id, metadata FROM slides WHERE slide_id = ?"
        if row := self._db.execute(query, (slide_id,)).fetchone():
            # SQLite's own `json_patch` takes time by the square of the columns.
            merged = _metadata(row["metadata"]) | {"case_id": row["case_id"], **values}
            case_id = merged.pop("case_id") or slide_id
            filled = {name: value for name, value in merged.items() if value}
            self._db.execute(
                "UPDATE slides SET metadata = ?, case_id = ? WHERE slide_id = ?",
                (json.dumps(filled, separators=(",", ":")), case_id, slide_id),
            )

    def relink_slide(self, slide_id: str, path: str, stamp: str) -> None:
        self._db.execute(
            "UPDATE slides SET path = ?, stamp = ? WHERE slide_id = ?", (path, stamp, slide_id)
        )

    def delete_slides(self, slide_ids: Iterable[str]) -> None:
        self._db.executemany("DELETE FROM slides WHERE slide_id = ?", zip(slide_ids))

    def indexed_files(self, *, ready: bool) -> dict[int, int]:
        """Row counts by file key: of the fully indexed files if `ready`, or else of the pending."""
        query = "SELECT file_key, rows FROM indexed WHERE ready = ?"
        return dict(map(tuple, self._db.execute(query, (ready,))))

    def keys_with_indexed_rows(self) -> set[int]:
        return {key for key, rows in self.indexed_files(ready=True).items() if rows}

    def mark_indexed(self, rows_by_key: Mapping[int, int], *, ready: bool) -> None:
        """Record how many of each file's rows the index's table holds, or is being given."""
        self._db.executemany(
            "INSERT OR REPLACE INTO indexed VALUES (?, ?, ?)",
            ((key, rows, ready) for key, rows in rows_by_key.items()),
        )

    def mark_pending(self, file_keys: Iterable[int]) -> None:
        """Record that the index may hold any number of these files' rows."""
        self._db.executemany("UPDATE indexed SET ready = 0 WHERE file_key = ?", zip(file_keys))

    def unmark_indexed(self, file_keys: Iterable[int] | None = None) -> None:
        """Record that the index holds nothing of these files, or nothing at all."""
        if file_keys is None:
            self._db.execute("DELETE FROM indexed")
        else:
            self._db.executemany("DELETE FROM indexed WHERE file_key = ?", zip(file_keys))
