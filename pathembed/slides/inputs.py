"""A command's INPUT arguments (slides, patches, folders and tables) as sources with metadata."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from pathembed.errors import Failure, Message, TableError, UsageError
from pathembed.remote.address import Address
from pathembed.remote.locations import Location, for_each, without_secrets
from pathembed.slides.discovery import SHARED_NAMES, Source, discover, examine
from pathembed.slides.failures import failure_of
from pathembed.support.file_names import strip_slide_extension
from pathembed.support.text import some_names, warn_about
from pathembed.tables.cells import as_label
from pathembed.tables.cohort import patient_of
from pathembed.tables.joining import AnyTable, join_metadata, path_in_table, read_metadata
from pathembed.tables.reading import Table, is_table, read_table


@dataclass(frozen=True)
class Inputs:
    """`metadata` has each source's columns by its id. `named` are the ids that a table gave."""

    sources: list[Source]
    unreadable: list[Failure]
    metadata: dict[str, dict[str, str]] = field(default_factory=dict)
    named: frozenset[str] = frozenset()

    def rows(self) -> dict[str, dict[str, str]]:
        """`metadata`, and the patient that a server names where no table does."""
        cases = {
            source.id: {"case_id": source.case_id} for source in self.sources if source.case_id
        }
        given = self.metadata
        return {name: cases.get(name, {}) | given.get(name, {}) for name in cases | given}


def resolve_inputs(
    inputs: Sequence[Location | Table],
    metadata: "AnyTable | None" = None,
    *,
    as_slides: bool = False,
) -> Inputs:
    """Find every source once, with a unique id, and join the `metadata` table to them."""
    paths = [path for path in inputs if not isinstance(path, Table)]
    files = [
        path for path in paths if isinstance(path, Path) and is_table(path) and not path.is_dir()
    ]
    if remote := [
        path for path in paths if isinstance(path, Address) and is_table(Path(path.name))
    ]:
        raise UsageError(f"{remote[0]} is a table or a packed file. Download it first.")
    tables = [read_table(path, needs=["path"]) for path in files]
    tables += [table for table in inputs if isinstance(table, Table)]
    parts = [_inputs_in_table(table, as_slides) for table in tables]
    listed = {source.path for part in parts for source in part.sources}
    found = discover([path for path in paths if path not in files], as_slides=as_slides)
    unlisted = [source for source in found.sources if source.path not in listed]
    parts.append(Inputs(unlisted, found.unreadable))
    sources = [source for part in parts for source in part.sources]
    counts = Counter(source.id for source in sources)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise TableError(
            f"More than one input has the id {some_names(repeated)}. "
            "Give each file a slide_id of its own in the table."
        )
    resolved = Inputs(
        sources,
        [problem for part in parts for problem in part.unreadable],
        {name: columns for part in parts for name, columns in part.metadata.items()},
        frozenset(name for part in parts for name in part.named),
    )
    return with_metadata(resolved, metadata)


def with_metadata(inputs: Inputs, given: "AnyTable | None", key: str | None = None) -> Inputs:
    """Add a table's columns to what is known of the sources. Its `mpp` sets their scale."""
    if given is None or (isinstance(given, str) and not given):
        return inputs
    table = read_metadata(given, key)
    known = inputs.metadata
    joined = join_metadata(
        table,
        {source.id: str(source.path) for source in inputs.sources},
        {name: patient_of(name, columns) for name, columns in inputs.rows().items()},
        key,
    ).values
    sources = [
        replace(
            source,
            mpp=_row_mpp(joined.get(source.id, {}), f"{table.path}, {source.id}") or source.mpp,
        )
        for source in inputs.sources
    ]
    merged = {name: known.get(name, {}) | joined.get(name, {}) for name in known | joined}
    return replace(inputs, sources=sources, metadata=merged)


def _inputs_in_table(table: Table, as_slides: bool) -> Inputs:
    rows: dict[tuple[Location, str], tuple[Source, dict[str, str], int]] = {}
    unreadable = []
    given, paths = [], []
    for line, row in zip(table.lines, table.rows, strict=True):
        place = f"{table.path}, line {line}"
        if not row["path"]:
            unreadable.append(Failure(table.path, f"{place} has no path."))
            continue
        try:
            paths.append(path_in_table(table, row["path"]))
        except UsageError as error:
            unreadable.append(Failure(table.path, f"{place}: {error}"))
            continue
        given.append(
            (line, place, {name: without_secrets(name, cell) for name, cell in row.items()})
        )
    outcomes = for_each(partial(examine, as_slide=as_slides), paths)
    for (line, place, row), path, found in zip(given, paths, outcomes, strict=True):
        if isinstance(found, Failure):
            unreadable.append(failure_of(path, Message("{} ({})", found.reason, place)))
            continue
        source = replace(found, mpp=_row_mpp(row, place))
        earlier = rows.setdefault((source.path, row.get("slide_id", "")), (source, row, line))
        if earlier[1] != row:
            differing = some_names([name for name in row if row[name] != earlier[1][name]])
            raise TableError(
                f"{place} and line {earlier[2]} say different things about {path}, in {differing}."
            )
    counts = Counter(source.id for source, row, _ in rows.values() if not row.get("slide_id"))
    sources, metadata, named, collided = [], {}, set(), []
    for source, row, _ in rows.values():
        name, written = row.get("slide_id"), row["path"].replace("\\", "/")
        if name:
            name = strip_slide_extension(name) if source.kind == "slide" else name
            named.add(name)
        elif source.kind == "patch":
            name = written
        elif counts[source.id] > 1:
            name = strip_slide_extension(written)
            collided.append(name)
        sources.append(replace(source, id=name or source.id))
        metadata[sources[-1].id] = {k: v for k, v in row.items() if k not in ("path", "slide_id")}
    warn_about(SHARED_NAMES, collided)
    return Inputs(sources, unreadable, metadata, frozenset(named))


def _row_mpp(row: Mapping[str, str], place: str) -> float | None:
    text = row.get("mpp", "")
    if as_label(text).lower() in ("", "na", "none"):
        return None
    try:
        mpp = float(text.replace(",", "."))
    except ValueError:
        mpp = math.nan
    if not 0 < mpp < math.inf:
        raise TableError(f"{place}: mpp is {text!r}. It must be µm/px as a number, such as 0.25.")
    return mpp
