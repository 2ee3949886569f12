"""`info`, `reindex` and `doctor`: summarising a collection, indexing it anew and checking it."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pathembed.errors import (
    CollectionChangedError,
    CollectionError,
    DamagedCatalogueError,
    DamagedFileError,
    ModelError,
)
from pathembed.remote.locations import Location, can_be_reached, for_each, locate
from pathembed.store.collection import Collection
from pathembed.store.failures import FailedInput, failed_inputs
from pathembed.store.features import (
    verified_header,
)
from pathembed.store.index.lookup import index_problem
from pathembed.store.index.milvus import lite_table_name, placement_of
from pathembed.store.index.milvus_table import REPRESENTATIVES, TABLE
from pathembed.store.index.updating import (
    check_placement,
    indexed_files,
    indexed_rows,
    place_index,
    update_index_with_bar,
)
from pathembed.store.integrity import damaged_slides, mark_suspect
from pathembed.store.recipe import Recipe
from pathembed.store.records import StoredFile, StoredSlide
from pathembed.store.writer import file_stamp, writing
from pathembed.support.files import as_path, explained, files_in
from pathembed.support.text import brief, some_names
from pathembed.tables.frames import Rows, Tabular

if TYPE_CHECKING:
    from pathembed.serving.probes import Probe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class IndexInfo:
    """The state of a collection's index.

    `form` says what it holds of every tile: the whole vector, or a compact code. `milvus` is a
    server's address, or None for Lite. `table` names the table that other Milvus clients may read,
    if there is one; in a compact index it holds each slide's representative tiles. `covered_tiles`
    counts the tiles of the slides that the index answers for.
    """

    form: Literal["none", "full", "compact"]
    milvus: str | None
    table: str | None
    covered_tiles: int


@dataclass(frozen=True)
class CollectionInfo(Tabular):
    """What `info` returns.

    `lost` names slides whose feature file was found damaged or missing. `failed` lists the inputs
    that could not be embedded or imported.
    """

    recipe: Recipe
    tiles: int
    indexed_tiles: int
    slides: list[StoredSlide]
    lost: list[str]
    index: IndexInfo
    failed: list[FailedInput] = field(default_factory=list)

    def table(self) -> Rows:
        """A row for each slide."""
        header = ["slide_id", "case_id", "kind", "tiles", "mpp", "path"]
        return header, [[getattr(slide, name) for name in header] for slide in self.slides]

    def __repr__(self) -> str:
        return brief(
            self, "tiles", "indexed_tiles", encoder=self.recipe.encoder, slides=len(self.slides)
        )


def info(collection: Path | str) -> CollectionInfo:
    """A collection's recipe, slides and index."""
    opened = Collection(collection)
    with opened.catalogue() as catalogue:
        slides, lost = catalogue.slides(), catalogue.lost_slide_ids()
        failed = failed_inputs(catalogue)
    tiles, index = sum(slide.tiles for slide in slides), _index_info(opened)
    return CollectionInfo(opened.recipe, tiles, index.covered_tiles, slides, lost, index, failed)


def _index_info(collection: Collection) -> IndexInfo:
    placement, files = placement_of(collection), indexed_files(collection)
    server, covered = placement.server, sum(file.rows for file in files)
    if not files:
        return IndexInfo("none", server.uri if server else None, None, 0)
    if server:
        return IndexInfo("full", server.uri, server.table, covered)
    if lite_table_name(collection) == REPRESENTATIVES:
        return IndexInfo("compact", None, REPRESENTATIVES, covered)
    return IndexInfo("full", None, TABLE if placement.full else None, covered)


def reindex(
    collection: Path | str,
    *,
    milvus: str | None = None,
    index_mode: str | None = None,
    progress: bool = False,
) -> int:
    """Take in any new feature files and build the index anew. Returns its number of rows.

    The collection remembers `milvus` (a server's address, or `lite`) and `index_mode`.
    """
    check_placement(milvus, index_mode)
    with writing(as_path(collection), "reindex", repair=True) as writer:
        place_index(writer.collection, milvus, index_mode)
        update_index_with_bar(writer.collection, rebuild=True, progress=progress)
        return indexed_rows(writer.collection)


@dataclass(frozen=True)
class Checkup(Tabular):
    """Which runtimes work on this machine, and what is wrong with a collection."""

    runtimes: "list[Probe]"
    problems: list[str]

    def table(self) -> Rows:
        """A row for each runtime, and one for each problem of the collection."""
        rows: list[list[object]] = [[each.name, each.works, each.detail] for each in self.runtimes]
        rows += [["collection", False, problem] for problem in self.problems]
        return ["name", "works", "detail"], rows

    def __repr__(self) -> str:
        working = [probe.name for probe in self.runtimes if probe.works]
        return brief(self, working=working, problems=len(self.problems))


def doctor(collection: Path | str | None = None) -> Checkup:
    """Try each runtime and device, and read all of a `collection` if one is given."""
    from pathembed.serving.probes import probe_runtimes

    problems = [*check(collection), *_unreachable_slides(collection)] if collection else []
    return Checkup(probe_runtimes(), problems)


def _unreachable_slides(collection: Path | str) -> list[str]:
    try:
        slides = Collection(collection).slides()
    except DamagedCatalogueError:
        return []
    paths = {slide.slide_id: locate(slide.path) for slide in slides if slide.path}
    readable = for_each(_can_be_read, list(paths.values()))
    gone = [name for name, is_readable in zip(paths, readable, strict=True) if not is_readable]
    if not gone:
        return []
    return [
        f"The images of {some_names(gone)} are no longer where they were embedded, or may not be "
        "read. Searching and scoring work, without their pictures. `pathembed relink FOLDER` "
        "finds them in a new place."
    ]


def _can_be_read(path: Location) -> bool:
    return os.access(path, os.R_OK) if isinstance(path, Path) else can_be_reached(path)


def check(collection: Path | str) -> list[str]:
    """Read the catalogue, the model, the feature files and the index. Returns their problems.

    A damaged file is noted in the catalogue, so that the next `embed` does its slides again.
    """
    try:
        opened = Collection(collection)
        with opened.catalogue() as catalogue:
            catalogue.verify()
            files, lost = catalogue.files(), catalogue.lost_slide_ids()
            unfinished, suspects = catalogue.setting("erasing"), catalogue.suspect_files()
    except DamagedCatalogueError as error:
        return [str(error)]
    problems = []
    for file in files.values():
        if problem := _file_problem(opened, file):
            problems.append(problem)
        elif file.key in suspects:
            with suppress(CollectionError), opened.catalogue(write=True) as catalogue:
                catalogue.set_file_stamp(file.key, file_stamp(opened.features_folder / file.name))
    try:
        if model := opened.own_model():
            model.verify()
    except (ModelError, OSError) as error:
        problems.append(explained(error))
    if files_in(opened.handover_folder, ".json"):
        log.warning("Shards have left work that `pathembed reindex` has yet to take in.")
    if lost:
        problems.append(f"The features of {some_names(lost)} were lost. Embed them again.")
    if unfinished:
        problems.append("A `remove` was interrupted. Run it again to finish erasing.")
    if problem := index_problem(opened):
        problems.append(problem)
    return problems


def _file_problem(collection: Collection, file: StoredFile) -> str | None:
    def names(*, only_damaged: bool = False) -> str:
        with collection.catalogue() as catalogue:
            slides = catalogue.slides(file_key=file.key)
        with suppress(CollectionChangedError):
            slides = (only_damaged and damaged_slides(collection, file, slides)) or slides
        return some_names([slide.slide_id for slide in slides])

    try:
        if verified_header(collection.features_folder / file.name).write_id == file.write_id:
            return None
        return f"{file.name} is newer than the catalogue. `pathembed reindex` takes it in."
    except FileNotFoundError:
        return f"The features of {names()} in {file.name} are missing. Embed them again."
    except OSError as error:
        return f"The features of {names()} cannot be read, and may be intact. {explained(error)}"
    except DamagedFileError as error:
        mark_suspect(collection, file)
        return (
            f"The features of {names(only_damaged=True)} in {file.name} are damaged "
            f"({error.__cause__}). Embed them again."
        )
