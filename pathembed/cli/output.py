"""Results on stdout, as aligned text or JSON."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from pathembed.errors import Message, as_flag, spelt
from pathembed.support.text import with_flags

if TYPE_CHECKING:
    from pathembed.store.records import Transfer

ROWS_SHOWN = 50


def print_json(result: object) -> None:
    options: dict[str, Any] = {"ensure_ascii": False, "default": os.fspath, "allow_nan": False}
    click.echo(json.dumps(with_flags(result), indent=2, **options))


def printable(text: object) -> str:
    """Spell options as flags, and escape what could let an id or a value drive the terminal."""
    return "".join(
        char if char.isprintable() else repr(char)[1:-1] for char in spelt(text, as_flag)
    )


def printable_lines(text: object) -> str:
    return "\n".join(map(printable, spelt(text, as_flag).splitlines()))


def format_number(value: float | None, form: str = ".2f", missing: str = "n/a") -> str:
    return missing if value is None else format(value, form)


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, err: bool = False
) -> None:
    lines = [["" if cell is None else printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip(), err=err)


def print_rest(count: int, where: str = "--json lists") -> None:
    """After the first `ROWS_SHOWN` of `count` rows, say where the others are."""
    if count > ROWS_SHOWN:
        click.echo(f"... and {count - ROWS_SHOWN:,} more, which {where}.")


def finish_transfer(transfer: "Transfer", verb: str, *, as_json: bool) -> None:
    """Print the outcome, and exit with status 1 if a slide failed."""
    if as_json:
        print_json(asdict(transfer))
    else:
        tiles = f" ({transfer.tiles:,} tiles, {transfer.runtime})" if transfer.tiles else ""
        click.echo(
            f"{verb} {transfer.embedded:,}{tiles}, skipped {transfer.skipped:,}, "
            f"failed {len(transfer.failed):,}, in {transfer.seconds:.1f} s."
        )
        for failure in transfer.failed:
            click.echo(printable(Message("Failed: {}: {}", failure.path, failure.reason)))
    if transfer.failed:
        raise SystemExit(1)
