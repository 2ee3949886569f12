"""`pathembed embed`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pathembed.cli import options
from pathembed.cli.output import print_json, print_table, printable
from pathembed.errors import Message

if TYPE_CHECKING:
    from pathembed.embedding.report import EmbedReport

_ADVICE = {
    "starting": "loading and checking the model, which a longer run hardly notices",
    "reading": "faster storage or network, more cores or more --workers would help",
    "encoding": "a faster device, a smaller --encoder or --precision int8 would help",
    "writing": "faster storage for the collection would help",
    "indexing": "--no-index leaves it to a later `pathembed reindex`",
}


@click.command(short_help="Embed slides and patch images into a collection.")
@click.argument("inputs", nargs=-1, type=options.INPUT, metavar="INPUT...")
@options.collection
@click.option("--dicomweb", metavar="URL", help="Embed the slides on this DICOMweb server.")
@click.option(
    "--study",
    "studies",
    metavar="UID",
    multiple=True,
    help="With --dicomweb, take only this study. Repeat for several.",
)
@click.option("--encoder", help="Built-in name, exported name, hub id or path. [pathembed-small]")
@click.option(
    "--mpp", type=options.POSITIVE, help="Scale of the tiles, in µm/px. [0.5, or the model's]"
)
@click.option("--tile-size", type=int, help="Side of a tile in px at --mpp. [the model's]")
@click.option("--overlap", type=int, help="Pixels that neighbouring tiles share. [0]")
@click.option("--min-tissue", type=float, help="Least share of a tile that is tissue. [0.25]")
@click.option(
    "--field-um",
    type=options.POSITIVE,
    multiple=True,
    help="Side of a tile in µm. Repeat for several.",
)
@click.option("--sample", type=int, metavar="N", help="Keep N random tiles per slide and field.")
@click.option("--seed", type=int, help="Seed of --sample. [0]")
@click.option("--icc/--no-icc", default=None, help="Apply the slides' colour profiles. [no-icc]")
@click.option(
    "--scale-tolerance",
    type=float,
    help="Share by which a tile's side may differ, so that it is read without resampling. [0.03]",
)
@click.option(
    "--skip-blurred/--keep-blurred",
    default=None,
    help="Leave out tiles that are out of focus. This reads each tile twice. [keep-blurred]",
)
@click.option(
    "--slide-mpp", type=options.POSITIVE, help="µm/px of slides that state no believable scale."
)
@click.option(
    "--as-slides", is_flag=True, help="Tile small images, such as TMA cores, at their scale too."
)
@click.option("--like", type=options.FOLDER, help="Take tiles and metadata from this collection.")
@options.metadata
@options.key
@options.annotations
@options.repository
@options.device
@click.option(
    "--precision",
    type=click.Choice(["auto", "fp32", "tf32", "fp16", "bf16", "int8"]),
    default="auto",
    show_default=True,
    help="auto is the fastest that matches fp32. int8 is calibrated on your tiles, and drifts.",
)
@options.triton
@click.option(
    "--ray",
    metavar="ADDRESS",
    help="Spread the slides over this Ray cluster: HOST:PORT, auto, or local to start one.",
)
@click.option(
    "--shard",
    metavar="I/N",
    help="Write the feature files of every Nth input. A later `reindex` takes them in.",
)
@options.milvus
@options.index_mode
@click.option("--no-index", is_flag=True, help="Write the features only.")
@click.option("--workers", type=int, help="Reader processes. [by the number of cores]")
@click.option(
    "--read-timeout",
    "read_timeout_s",
    type=options.POSITIVE,
    default=300,
    show_default=True,
    help="Seconds before a slide whose decoder hangs is given up.",
)
@click.option(
    "--dry-run", is_flag=True, help="List scales, tile counts and problems; store nothing."
)
@options.as_json
def embed(inputs: tuple[Path | str, ...], no_index: bool, as_json: bool, **arguments: Any) -> None:
    """Embed slides, patch images, folders of them, or a table with a `path` column.

    Slides and folders may be s3://, gs:// or http(s):// addresses, also in a table.

    Finished slides are skipped. The encoder and the tiling, with their defaults in brackets, are
    set by a collection's first run, and later runs inherit them.
    """
    from pathembed.embedding.embed import embed as run
    from pathembed.remote.staging import delete_all_staged
    from pathembed.support.processes import cleaning_up_when_terminated

    with cleaning_up_when_terminated(delete_all_staged):
        report = run(inputs, index=not no_index, progress=True, **arguments)
    if as_json:
        derived = {"limited_by": report.limited_by, "tiles_per_second": report.tiles_per_second}
        print_json(asdict(report) | derived)
    else:
        _print_summary(report, dry_run=arguments["dry_run"])
        if arguments["shard"] and not arguments["dry_run"]:
            click.echo("When every shard has finished, `pathembed reindex` takes the files in.")
    if report.failed:
        raise SystemExit(1)


def _print_summary(report: "EmbedReport", *, dry_run: bool) -> None:
    if report.planned:
        rows = [(slide.slide_id, f"{slide.mpp:.4g}", slide.tiles) for slide in report.planned]
        print_table(["slide", "µm/px", "tiles"], rows)
    click.echo(
        f"{'Would embed' if dry_run else 'Embedded'} {report.embedded:,} ({report.tiles:,} tiles), "
        f"skipped {report.skipped:,}, failed {len(report.failed):,}, in {report.seconds:.1f} s."
    )
    if report.limited_by:
        exported = report.export_seconds >= 1
        export = f", leaving out {report.export_seconds:.0f} s for its export" if exported else ""
        click.echo(
            f"{report.tiles_per_second:,.1f} tiles/s with {printable(str(report.encoder))} "
            f"on {report.runtime}, {report.device}, {report.precision}{export}.\n"
            f"Limited by {report.limited_by} ({report.stage_seconds[report.limited_by]:.1f} s): "
            f"{_ADVICE[report.limited_by]}."
        )
    for slide_id in report.empty:
        click.echo(printable(f"No tiles: {slide_id}"))
    for slide_id, share in report.blurred.items():
        click.echo(printable(f"Out of focus: {slide_id}, in {share:.0%} of its tiles"))
    for failure in report.failed:
        named = str(failure.path) in failure.reason
        click.echo(
            printable(Message("Failed: {}{}", "" if named else f"{failure.path}: ", failure.reason))
        )
