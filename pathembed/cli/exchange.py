"""`pathembed dump`, `import` and `merge`."""

from pathlib import Path
from typing import Any

import click

from pathembed.cli import options
from pathembed.cli.output import finish_transfer
from pathembed.store.exchange.formats import FORMATS

FORMAT = click.Choice(FORMATS, case_sensitive=False)


@click.command(short_help="Write the features out for TRIDENT, CLAM or STAMP.")
@click.argument("folder", type=options.FOLDER)
@options.collection
@click.option(
    "--format",
    type=FORMAT,
    default="trident",
    show_default=True,
    help="clam writes both h5_files/ and pt_files/.",
)
@options.slide_ids
@options.overwrite
@options.as_json
def dump(slide_ids: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Write a collection's features and metadata into FOLDER, for TRIDENT, CLAM or STAMP."""
    from pathembed.store.exchange.dumping import dump_features

    transfer = dump_features(slide_ids=slide_ids or None, progress=True, **arguments)
    finish_transfer(transfer, "Wrote", as_json=as_json)


@click.command("import", short_help="Import features from TRIDENT, CLAM, STAMP or a script.")
@click.argument("folder", type=options.EXISTING_FOLDER)
@options.collection
@click.option("--format", type=FORMAT, help="Take only this format. Default: what the files are.")
@options.metadata
@options.key
@click.option(
    "--encoder",
    metavar="NAME",
    help="Name the encoder of files that name none, as CLAM's. A model then refuses any other.",
)
@click.option("--slides", type=options.EXISTING_FOLDER, help="The slides, for heatmaps and scale.")
@click.option("--slide-mpp", type=float, help="µm/px of all the slides, at level 0.")
@click.option("--overwrite", is_flag=True, help="Replace stored features that have the same id.")
@click.option("--no-index", is_flag=True, help="Write the features only, which is all MIL needs.")
@options.as_json
def import_features(folder: Path, no_index: bool, as_json: bool, **arguments: Any) -> None:
    """Import the features that TRIDENT, CLAM, STAMP, pathembed or a script wrote under FOLDER.

    Bags that are already in the collection are skipped.
    """
    from pathembed.store.exchange.importing import import_features as run

    transfer = run(folder, index=not no_index, progress=True, **arguments)
    finish_transfer(transfer, "Imported", as_json=as_json)


@click.command(short_help="Copy other collections into this one.")
@click.argument("others", nargs=-1, required=True, type=options.EXISTING_FOLDER, metavar="OTHER...")
@options.collection
@click.option(
    "--shared-ids",
    type=click.Choice(["same", "different"]),
    help="Whether a case id in two collections is one patient, if no hospital says.",
)
@click.option("--no-index", is_flag=True, help="Write the features only.")
@options.as_json
def merge(others: tuple[Path, ...], no_index: bool, as_json: bool, **arguments: Any) -> None:
    """Copy the features, metadata and pictures of OTHER collections of the same recipe.

    A slide that is here already is skipped. Another slide with its id is refused.
    """
    from pathembed.store.exchange.merging import merge as run

    transfer = run(others, index=not no_index, progress=True, **arguments)
    finish_transfer(transfer, "Merged", as_json=as_json)
