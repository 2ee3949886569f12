"""`pathembed benchmark`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pathembed.cli import options
from pathembed.cli.output import format_number, print_json, print_table, printable, printable_lines
from pathembed.errors import Message

if TYPE_CHECKING:
    from pathembed.benchmarking.machine import BenchmarkReport


@click.command(short_help="Measure this machine's speed with each engine.")
@click.argument("slide", required=False, type=options.EXISTING_PATH)
@click.option("--encoder", help="Built-in name, exported name, hub id or folder. [pathembed-small]")
@options.repository
@options.device
@click.option("--triton", metavar="URL", help="Also embed through this Triton server (gRPC).")
@click.option("--slide-mpp", type=float, help="µm/px of a slide that states no believable scale.")
@click.option(
    "--seconds", type=float, default=20, show_default=True, help="Of each run from the slide."
)
@options.as_json
def benchmark(slide: Path | None, as_json: bool, **arguments: Any) -> None:
    """Check each engine's vectors and speed, then time slide to features beside a torch loop.

    Without SLIDE it makes one up. The report names no file, so it can go into a bug report, and
    `embed` takes the fastest engine from then on.
    """
    from pathembed.benchmarking.machine import benchmark as run

    report = run(slide, **arguments)
    if as_json:
        print_json(asdict(report))
    else:
        _print_report(report)


def _print_report(report: "BenchmarkReport") -> None:
    for name, fact in {**report.machine, "encoder": report.encoder, "slide": report.slide}.items():
        click.echo(printable(Message("{:11}{}", f"{name}:", fact)))
    click.echo()
    print_table(
        ["encoder alone", "lowest cosine", "tiles/s"],
        [
            (
                engine.name,
                format_number(engine.lowest_cosine, ".5f", "-"),
                format_number(engine.tiles_per_second, ",.1f", "-"),
            )
            for engine in report.engines
        ],
    )
    click.echo()
    peer = report.peer.tiles_per_second
    rows = [
        (
            f"pathembed on {run.engine}",
            f"{run.tiles_per_second:,.1f}",
            format_number(peer and run.tiles_per_second / peer, ".1f", "-"),
            f"{run.tiles_per_second / report.encoder_alone:.0%}",
            run.limited_by,
            f"{run.starting_seconds:.1f} s",
        )
        for run in filter(None, [report.in_process, report.through_triton])
    ]
    print_table(
        ["slide to features", "tiles/s", "× peer", "of encoder", "limited by", "start-up"],
        [*rows, (f"peer: {report.peer.name}", format_number(peer, ",.1f", "-"), "", "", "", "")],
    )
    for engine in [*report.engines, report.peer]:
        if engine.problem:
            click.echo(printable_lines(Message("\n{}: {}", engine.name, engine.problem)))
