"""`pathembed qc`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
from pathembed.errors import Message

if TYPE_CHECKING:
    from pathembed.quality.batch_effects import BatchEffect
    from pathembed.quality.report import Quality


@click.command(short_help="Find blurred, inked, duplicated and unusual slides.")
@options.collection
@click.option("--batch", metavar="COLUMN", help="Test whether this, such as the hospital, shows.")
@click.option(
    "--label", metavar="COLUMN", help="The diagnosis, for --batch. Default: diagnosis or label."
)
@click.option("--html", type=options.OUTPUT_FILE, help="Write a report with a contact sheet.")
@click.option("--csv", type=options.OUTPUT_FILE, help="Write the table to this file.")
@click.option("--geojson", type=options.FOLDER, help="Write the blurred regions here, for QuPath.")
@click.option("--metrics", type=options.OUTPUT_FILE, help="Save the figures of --batch as JSON.")
@options.as_json
def qc(metrics: Path | None, as_json: bool, **arguments: Any) -> None:
    """Find the slides that are blurred, inked, duplicated, unusual, empty or failed."""
    if metrics and not arguments["batch"]:
        raise click.UsageError("--metrics needs --batch.")

    from pathembed.quality.qc import qc as run
    from pathembed.support.files import write_json

    found = run(progress=True, **arguments)
    if as_json:
        print_json(list(map(asdict, found)))
    else:
        _print_quality(found)
    if found.batch:
        for line in _batch_lines(found.batch):
            click.echo(printable(line), err=as_json)
        if metrics:
            write_json(metrics, asdict(found.batch))


def _print_quality(found: "Quality") -> None:
    rows = (
        [
            row.slide_id,
            row.tiles,
            format_number(row.tissue_mm2, ".1f"),
            format_number(row.blurred, ".0%"),
            *map(format_number, (row.ink_mm2, row.stain, row.outlier)),
            ", ".join(row.flags),
        ]
        for row in found[:ROWS_SHOWN]
    )
    print_table(
        ["slide", "tiles", "tissue mm²", "blurred", "ink mm²", "stain", "outlier", "flags"], rows
    )
    print_rest(len(found), "--csv and --json list")
    counts = ", ".join(f"{count:,} {flag}" for flag, count in found.counts().items())
    flagged = sum(bool(row.flags) for row in found)
    click.echo(f"\n{flagged:,} of {len(found):,} slides have a flag{counts and ': '}{counts}.")
    for pair in found.duplicates[:ROWS_SHOWN]:
        where = "one case" if pair.same_case else "DIFFERENT CASES"
        click.echo(printable(f"Duplicates in {where}: {pair}"))
    for row in [row for row in found if row.reason][:ROWS_SHOWN]:
        click.echo(
            printable(Message("{}: {}: {}", row.flags[0].capitalize(), row.slide_id, row.reason))
        )


def _batch_lines(effect: "BatchEffect") -> list[str]:
    lines = [""]
    for found in filter(None, (effect.batch, effect.diagnosis)):
        lines.append(
            f"{found.column}: balanced accuracy {format_number(found.balanced_accuracy)} over "
            f"{found.values} values (chance {format_number(found.chance)}); shared by "
            f"{found.shared:.0%} of a slide's {effect.neighbours} neighbours "
            f"(chance {found.shared_by_chance:.0%})."
        )
    if effect.diagnosis is None:
        return [*lines, "For a robustness index, name the diagnosis with --label COLUMN."]
    return [*lines, effect.verdict]
