"""`pathembed info`, `metadata`, `remove`, `relink`, `reindex` and `doctor`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pathembed.cli import options
from pathembed.cli.output import (
    ROWS_SHOWN,
    finish_transfer,
    print_json,
    print_rest,
    print_table,
    printable,
)
from pathembed.errors import Message

if TYPE_CHECKING:
    from pathembed.store.maintenance import IndexInfo

_INDEX_FORMS = {
    "none": "It holds nothing yet, so `search` scans the feature files.",
    "full": "It holds whole vectors.",
    "compact": (
        "It holds each slide's representative tiles, beside a compact code of every tile. "
        "Results are scored from the feature files."
    ),
}


@click.command(short_help="Show a collection's encoder, tiling and slides.")
@options.collection
@options.as_json
def info(collection: Path, as_json: bool) -> None:
    """Show a collection's encoder, tiling and slides."""
    from pathembed.store import maintenance

    found = maintenance.info(collection)
    recipe = found.recipe
    columns = ("slide_id", "case_id", "tiles", "mpp", "path", "kind", "metadata")
    slides = [{name: getattr(slide, name) for name in columns} for slide in found.slides]
    if as_json:
        totals = {"tiles": found.tiles, "indexed_tiles": found.indexed_tiles}
        rest = {"index": asdict(found.index), "slides": slides, "lost": found.lost}
        print_json(asdict(recipe) | totals | rest | {"failed": list(map(asdict, found.failed))})
        return
    click.echo(
        printable(f"Encoder: {recipe.encoder}, {recipe.dim} wide, {recipe.fingerprint[:12]}")
    )
    if recipe.tiling:
        sizes = ", ".join(f"{size:g}" for size in recipe.tiling.sizes_um)
        tolerance = recipe.tiling.scale_tolerance
        within = f", give or take {100 * tolerance:g}%" if tolerance else ""
        click.echo(f"Slides are cut into tiles of {sizes} µm{within}.")
        if recipe.tiling.skip_blurred:
            click.echo("Tiles that are out of focus are left out.")
    cases = {slide.case_id for slide in found.slides}
    click.echo(
        f"{len(slides):,} slides and patches of {len(cases):,} cases; "
        f"{found.tiles:,} tiles, {found.indexed_tiles:,} indexed."
    )
    _describe_index(found.index)
    if names := sorted({name for slide in found.slides for name in slide.metadata}):
        click.echo(printable(f"Metadata: {', '.join(names)}"))
    if found.lost:
        click.echo(printable(f"Features lost, to embed again: {', '.join(found.lost)}"))
    for failure in found.failed[:ROWS_SHOWN]:
        click.echo(printable(Message("Failed: {}: {}", failure.slide_id, failure.reason)))
    print_rest(len(found.failed))
    click.echo()
    print_table(columns[:5], ([slide[n] for n in columns[:5]] for slide in slides[:ROWS_SHOWN]))
    print_rest(len(slides))


def _describe_index(index: "IndexInfo") -> None:
    place = f"Milvus at {index.milvus}" if index.milvus else "Milvus Lite"
    table = f", in the table {index.table}" if index.table else ""
    click.echo(printable(f"Index: {place}{table}. {_INDEX_FORMS[index.form]}"))


@click.command(short_help="Add or correct cases and clinical columns from a table.")
@click.argument("table", type=options.EXISTING_FILE)
@options.collection
@options.key
@options.as_json
def metadata(table: Path, collection: Path, key: str | None, as_json: bool) -> None:
    """Add or correct cases and clinical columns from a CSV, TSV or XLSX table.

    Rows are joined on slide_id, path or case_id, or on --key. An empty cell clears that value.
    """
    from pathembed.store.metadata import update_metadata

    join = update_metadata(collection, table, key=key)
    if as_json:
        print_json(
            {
                "updated": len(join.values),
                "rows_without_slide": join.rows_without_slide,
                "slides_without_row": join.slides_without_row,
            }
        )
    else:
        click.echo(f"Updated {len(join.values):,} slides.")


@click.command(short_help="Erase slides or whole cases from a collection.")
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@options.collection
@click.option("--case", "cases", is_flag=True, help="The ids are cases: remove all their slides.")
@options.as_json
def remove(ids: tuple[str, ...], collection: Path, cases: bool, as_json: bool) -> None:
    """Erase slides' vectors, pictures, boxes and metadata from a collection and its index."""
    from pathembed.store.removal import remove as run

    removed = run(collection, ids, cases=cases, progress=True)
    if as_json:
        print_json({"removed": removed})
    else:
        click.echo(printable(f"Removed {len(removed):,}: {', '.join(removed)}"))


@click.command(short_help="Find slides that have moved to another folder.")
@click.argument("folder", type=options.INPUT_FOLDER)
@options.collection
@click.option("--dicomweb", is_flag=True, help="FOLDER is the address of a DICOMweb server.")
@options.as_json
def relink(folder: Path | str, collection: Path, dicomweb: bool, as_json: bool) -> None:
    """Find the slides that have moved to FOLDER, by their content. Nothing is embedded again.

    FOLDER may be an s3://, gs:// or http(s):// address.
    """
    from pathembed.store.relinking import relink as run

    finish_transfer(
        run(folder, collection, dicomweb=dicomweb, progress=True), "Relinked", as_json=as_json
    )


@click.command(short_help="Rebuild the index, and restore a lost catalogue.")
@options.collection
@options.milvus
@options.index_mode
@options.as_json
def reindex(collection: Path, milvus: str | None, index_mode: str | None, as_json: bool) -> None:
    """Rebuild the index from the feature files, taking in any that are new.

    A lost or damaged catalogue is restored first.
    """
    from pathembed.store import maintenance

    rows = maintenance.reindex(collection, milvus=milvus, index_mode=index_mode, progress=True)
    if as_json:
        print_json({"indexed_tiles": rows})
    else:
        click.echo(f"Indexed {rows:,} tiles.")


@click.command(short_help="Check the runtimes and devices, and a collection's files.")
@click.option(
    "-c",
    "--collection",
    type=options.FOLDER,
    envvar="PATHEMBED_COLLECTION",
    show_envvar=True,
    help="Also read this collection's every feature file, and its index.",
)
@options.as_json
def doctor(collection: Path | None, as_json: bool) -> None:
    """Try each runtime and device, and say what to install for those that do not work."""
    from pathembed.store import maintenance

    found = maintenance.doctor(collection)
    probes, problems = found.runtimes, found.problems
    if as_json:
        print_json(asdict(found))
    else:
        rows = [(probe.name, "yes" if probe.works else "no", probe.detail) for probe in probes]
        print_table(["runtime", "works", "detail"], rows)
        if collection:
            click.echo()
            for line in problems or [f"{collection} is sound."]:
                click.echo(printable(line))
    if problems:
        raise SystemExit(1)
