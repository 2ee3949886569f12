"""`pathembed tissue train` and `tissue map`."""

from dataclasses import asdict
from typing import Any

import click

from pathembed.cli import options
from pathembed.cli.output import (
    ROWS_SHOWN,
    format_number,
    print_json,
    print_rest,
    print_table,
    printable,
)


@click.group(short_help="Learn classes of tissue, and map them over every slide.")
def tissue() -> None:
    """Learn classes of tissue from a few labels, and map them over every slide."""


@tissue.command(short_help="Learn classes from boxes, annotations or labelled patches.")
@options.collection
@click.option(
    "--label",
    metavar="COLUMN",
    default="label",
    help="The column with the patches' classes. Default: label, with boxes and annotations.",
)
@click.option(
    "--out", type=options.FOLDER, default="tissue-model", show_default=True, help="For the model."
)
@options.overwrite
@options.as_json
def train(as_json: bool, **arguments: Any) -> None:
    """Learn from boxes drawn in the viewer, annotated tiles or labelled patches."""
    from pathembed.tissue.training import train_tissue

    result = train_tissue(**arguments)
    if as_json:
        print_json(asdict(result))
        return
    rows = ((row.name, row.tiles, row.cases, format_number(row.recall)) for row in result.classes)
    print_table(["class", "tiles", "cases", "recall"], rows)
    click.echo(
        f"Balanced accuracy on held-out cases: {format_number(result.balanced_accuracy, '.3f')}"
    )
    click.echo(printable(f"Model: {result.model}"))


@tissue.command("map", short_help="Give every stored tile a class.")
@click.argument("model", type=options.EXISTING_FOLDER)
@options.collection
@click.option(
    "--geojson", type=options.FOLDER, help="Write each slide's polygons here, for QuPath."
)
@click.option("--csv", type=options.OUTPUT_FILE, help="Write the shares to this table.")
@options.as_json
def map_(as_json: bool, **arguments: Any) -> None:
    """Give every stored tile a class with MODEL, the --out folder of `tissue train`.

    The viewer then shows the classes, and `search` and `mil train` take --tissue CLASS.
    """
    from pathembed.tissue.mapping import map_tissue

    found = map_tissue(progress=True, **arguments)
    if as_json:
        print_json(list(map(asdict, found)))
    else:
        rows = (
            [slide.slide_id, slide.tiles, *(f"{share:.0%}" for share in slide.shares.values())]
            for slide in found[:ROWS_SHOWN]
        )
        print_table(["slide", "tiles", *found.classes], rows)
        print_rest(len(found), "--csv and --json list")
    if found.left_out:
        raise SystemExit(1)
