"""`pathembed train`, `stains` and `probe`."""

import logging
import os
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pathembed.cli import options
from pathembed.cli.output import print_json, print_table, printable
from pathembed.training.settings import (
    LAYER_MIX,
    METHODS,
    OPTIMIZERS,
    PRECISIONS,
    PRESETS,
    STAIN_PRESETS,
    Settings,
)

if TYPE_CHECKING:
    from pathembed.training.comparison import Comparison

_RANGE: dict[str, Any] = {"type": (float, float), "metavar": "LOW HIGH"}
_MEASURES = {
    "mean_acc": "Mean-Acc",
    "mean_acc_restained": "Mean-Acc, re-stained",
    "stability": "Stability",
}

_data_options = options.combined(
    click.argument(
        "inputs", nargs=-1, required=True, type=options.EXISTING_PATH, metavar="INPUT..."
    ),
    click.option("--metadata", type=options.EXISTING_FILE, help="Table of cases and labels."),
    options.annotations,
    click.option(
        "--mpp", type=options.POSITIVE, help="µm/px to cut slides at [0.5], or of patches."
    ),
    click.option("--slide-mpp", type=options.POSITIVE, help="µm/px of slides that state no scale."),
    click.option("--tile-size", "tile_px", type=int, help="Side in px of the tiles that are cut."),
    click.option("--input-size", "input_px", type=int, help="Side in px of the encoder's input."),
    click.option(
        "--field-um", type=options.POSITIVE, multiple=True, help="Side of a tile in µm. Repeatable."
    ),
    click.option(
        "--sample", type=int, metavar="N", help="Take N random tiles per slide and field."
    ),
    click.option("--stain-by", metavar="COLUMN", help="Patches that share a stain. [case_id]"),
    click.option("--stain-preset", type=click.Choice(STAIN_PRESETS), help="Stain augmentation."),
    click.option("--h-range", **_RANGE, help="Haematoxylin strengths, in place of the preset's."),
    click.option("--e-range", **_RANGE, help="Eosin strengths, in place of the preset's."),
    click.option("--drop-stain", type=float, metavar="P", help="Chance that a view lacks a stain."),
    click.option("--seed", type=int, default=0, show_default=True),
    options.as_json,
)


@click.command(short_help="Train an encoder on your own slides or patches.")
@click.option("--out", type=options.FOLDER, required=True, help="The run's folder.")
@click.option(
    "--preset",
    type=click.Choice(PRESETS),
    help="refine fits a mix of a frozen encoder's layers. adapt tunes pretrained weights on a few "
    "thousand tiles, and published follows a paper. [refine, unless an option needs published]",
)
@click.option("--method", type=click.Choice(METHODS), help="How weights are trained. [pathmoco]")
@click.option("--backbone", help="An architecture of timm, such as resnet18.")
@click.option("--init", help="imagenet, random, an encoder's name, a hub id or a checkpoint.")
@click.option("--mean", metavar="R,G,B", help="Colour means of an --init that states none.")
@click.option("--std", metavar="R,G,B", help="Its colour deviations, also on a scale of 0 to 1.")
@click.option(
    "--label",
    metavar="COLUMN",
    help="The classes that judge the result. Only --method supervised learns from them. "
    "[diagnosis, label or category]",
)
@_data_options
@click.option("--extra-loss/--no-extra-loss", default=None, help="PathMoCo's two added terms.")
@click.option("--temperature", type=float, help="Of the contrastive loss.")
@click.option("--epochs", type=int)
@click.option("--steps-per-epoch", type=int, help="[one pass over the tiles]")
@click.option("--batch-size", type=int, help="Tiles in a batch, over all processes.")
@click.option("--accumulate", type=int, metavar="N", help="Batches in one step.")
@click.option("--optimizer", type=click.Choice(OPTIMIZERS))
@click.option("--learning-rate", "--lr", type=float, help="Peak learning rate.")
@click.option(
    "--adapter-rank", type=int, metavar="N", help="Train only low-rank adapters of a transformer."
)
@click.option("--fit-tiles", type=int, metavar="N", help="Tiles that refine learns from. [2000]")
@click.option("--validation", type=float, metavar="SHARE", help="Share of cases to hold out.")
@options.device
@click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    default="auto",
    show_default=True,
    help="auto is mixed on a GPU, and fp32 on a CPU.",
)
def train(
    inputs: tuple[Path, ...],
    out: Path,
    device: str,
    precision: str,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Train an encoder on slides, patch images, folders of them, or a table with a `path` column.

    With no options, it refines the default encoder, and keeps the start if that is better on
    held-out cases. With --method, whatever is not given follows the method's published recipe.
    The same command resumes a run that was stopped.
    For several GPUs: torchrun --nproc-per-node gpu -m pathembed train ...
    """
    Settings(**arguments)  # Refuse bad options now, as torch takes seconds to load.
    is_first_process = os.environ.get("RANK", "0") == "0"
    if not is_first_process:
        logging.getLogger("pathembed").setLevel(logging.ERROR)

    from pathembed.training.train import train_encoder

    result = train_encoder(inputs, out, device=device, precision=precision, **arguments)
    if not is_first_process:
        return
    if as_json:
        print_json(asdict(result))
    else:
        path = printable(shlex.quote(str(result.checkpoint)))
        if result.method != LAYER_MIX:
            click.echo(f"Kept epoch {result.best_epoch} of {result.epochs}.")
        elif result.train_tiles:
            click.echo(f"Fitted a mix of the start's layers to {result.train_tiles:,} tiles.")
        if result.comparison:
            _print_comparison(result.comparison)
        is_advised = result.comparison is None or result.comparison.verdict == "better"
        lead = "Next" if is_advised else "To use it all the same"
        if result.kept_start:
            click.echo(f"{path} holds the start, unchanged.")
        else:
            click.echo(f"{lead}: pathembed export --checkpoint {path}")
    if result.failed:
        raise click.ClickException(f"{len(result.failed)} inputs were left out as unreadable.")


def _print_comparison(comparison: "Comparison") -> None:
    rows = []
    for name, measure in comparison.measures.items():
        start, trained = measure.start, measure.trained
        change = "{:+.2f} ({:+.2f} to {:+.2f})".format(trained - start, *measure.interval)
        rows.append([_MEASURES[name], f"{start:.2f}", f"{trained:.2f}", change])
    ranks = (f"{rank:.0f}" for rank in (comparison.start_rank, comparison.trained_rank))
    rows.append(["Dimensions in use", *ranks, ""])
    cases = f"{comparison.cases} held-out cases"
    print_table([cases, "start", "trained", "change (95% interval)"], rows)
    click.echo(printable(comparison.conclusion))


@click.command(short_help="Show slides' stains, and the views that training would use.")
@click.option("--out", type=options.FOLDER, required=True, help="The folder for the pictures.")
@click.option(
    "--slide",
    "slides",
    metavar="ID",
    multiple=True,
    help="Draw this slide's contact sheet. Repeatable. [the palest, middle and darkest]",
)
@_data_options
def stains(
    inputs: tuple[Path, ...], out: Path, slides: tuple[str, ...], as_json: bool, **arguments: Any
) -> None:
    """Show the stains of slides or patches, and the views that PathMoCo would train on."""
    Settings(**arguments)  # Refuse bad options now, as torch takes seconds to load.

    from pathembed.training.stain_survey import survey_stains

    survey = survey_stains(inputs, out, slides=slides, **arguments)
    if as_json:
        print_json(asdict(survey))
    else:
        rows = [
            [name, f"{stain.h_max:.2f}", f"{stain.e_max:.2f}", stain.fallback]
            for name, stain in survey.stains.items()
        ]
        print_table(["slide", "haematoxylin", "eosin", "fallback"], rows)
        for path in (survey.plot, *survey.sheets):
            click.echo(printable(f"Wrote {path}"))
    if survey.failed:
        raise click.ClickException(f"{len(survey.failed)} inputs were left out as unreadable.")


@click.command(short_help="Judge an encoder by a linear classifier of its tiles.")
@options.collection
@click.option("--label", metavar="COLUMN", required=True, help="The column that holds the classes.")
@click.option("--folds", type=int, default=5, show_default=True, help="Folds, split by case.")
@options.group
@click.option(
    "--test",
    type=options.FOLDER,
    metavar="COLLECTION",
    help="Score this collection instead of cross-validating.",
)
@click.option("--seed", type=int, default=0, show_default=True)
@options.as_json
def probe(as_json: bool, **arguments: Any) -> None:
    """Judge an encoder by a linear classifier of its stored tile embeddings."""
    from pathembed.training.probe import probe as run

    result = run(**arguments)
    if as_json:
        print_json(asdict(result))
        return
    tiles = dict(zip(result.classes, map(sum, result.confusion), strict=True))
    rows = [[name, tiles[name], f"{recall:.3f}"] for name, recall in result.recall.items()]
    print_table(["class", "tiles", "recall"], rows)
    interval = "no interval from one case"
    if result.interval:
        interval = "95% interval {:.3f} to {:.3f}".format(*result.interval)
    click.echo(
        f"Balanced accuracy {result.balanced_accuracy:.3f} ({interval}); "
        f"accuracy {result.accuracy:.3f}."
    )
    if result.group:
        click.echo(printable(f"Each {result.group} was tested by a model that had not seen it."))
