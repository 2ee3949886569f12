"""`pathembed mil train`, `score` and `compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pathembed.cli import options
from pathembed.cli.output import print_json, print_table, printable
from pathembed.mil.settings import DISTILLATIONS, MODELS, SCHEDULES, TASKS, Settings

if TYPE_CHECKING:
    from pathembed.mil.results import MilResult, Score, Summary
    from pathembed.mil.scorer import Scorer


_by = click.option(
    "--by",
    type=click.Choice(["slide", "case"]),
    help="A case pools its slides. Default: the case, if its slides agree on the label.",
)
_event = click.option(
    "--event",
    metavar="COLUMN[=VALUE]",
    help="For survival: whether the time in --label ended in the event, or which value says so.",
)
_breakdown = click.option(
    "--breakdown",
    metavar="COLUMN",
    multiple=True,
    help="Break the report down by this. Repeatable. Default: columns of a few values.",
)


@click.group(
    context_settings={"show_default": True},
    short_help="Train, run and compare slide models (DTFD-MIL).",
)
def mil() -> None:
    """Train, run and compare slide models (DTFD-MIL)."""


@mil.command(short_help="Cross-validate a slide model, and save it.")
@options.collection
@click.option("--label", metavar="COLUMN", required=True, help="The metadata column to learn.")
@click.option("--task", type=click.Choice(TASKS), default=TASKS[0], help="What --label holds.")
@_event
@options.group
@_by
@click.option(
    "--covariate",
    "covariates",
    metavar="COLUMN",
    multiple=True,
    help="A clinical column to compare the slides with, and to add them to. Repeatable.",
)
@options.where
@options.tissue
@_breakdown
@click.option(
    "--positive",
    metavar="CLASS",
    help="Of two classes, the one that F1 and heatmaps refer to. Default: the later by alphabet.",
)
@click.option("--folds", type=int, help="Stratified folds that keep cases whole. Default: 5.")
@click.option("--splits", type=options.EXISTING_PATH, help="A splits.csv, or a folder of CLAM's.")
@click.option("--allow-leaks", is_flag=True, help="Accept split files that train on a tested case.")
@click.option(
    "--model",
    type=click.Choice(["auto", *MODELS]),
    default=Settings.model,
    help="What is saved. auto lets each fold's validation cases choose.",
)
@click.option(
    "--distill",
    type=click.Choice(DISTILLATIONS, case_sensitive=False),
    default=Settings.distill,
    help="What each pseudo-bag passes to the second tier.",
)
@click.option("--pseudo-bags", default=Settings.pseudo_bags, help="Parts to split a slide into.")
@click.option("--epochs", default=Settings.epochs, help="The most epochs of a fold.")
@click.option(
    "--schedule",
    type=click.Choice(SCHEDULES),
    default=Settings.schedule,
    help="early stops when validation stops improving; paper runs every epoch.",
)
@click.option("--learning-rate", default=Settings.learning_rate, help="Of Adam.")
@click.option("--seed", default=Settings.seed, help="Of the folds and the training.")
@options.device
@click.option("--out", type=options.FOLDER, help="For the model and report. Default: mil-COLUMN.")
@options.overwrite
@options.as_json
def train(label: str, out: Path | None, as_json: bool, **arguments: Any) -> None:
    """Cross-validate a model on a collection's slides, and save the folds' ensemble."""
    from pathembed.mil.training import train_mil
    from pathembed.support.file_names import file_stem

    out = out or Path(file_stem(f"mil-{label}"))
    result = train_mil(label=label, out=out, progress=True, **arguments)
    if as_json:
        print_json(result.as_json())
    else:
        _print_training(result)


def _print_training(result: "MilResult") -> None:
    from pathembed.mil.report import BASELINES, REPORT_NAME

    counts = ", ".join(f"{count} {name}" for name, count in result.classes.items())
    facts = [counts, result.events and f"{result.events} events", f"{result.cases} cases"]
    click.echo(printable(f"{result.label}: {'; '.join(fact for fact in facts if fact)}."))
    if result.positive is not None:
        click.echo(printable(f"Positive class: {result.positive}, from {result.threshold:.3f} up."))
    _print_summary(result, result.task, err=False)
    click.echo(f"The baseline is {BASELINES[result.task]} on mean embeddings. {result.choice_text}")
    click.echo(printable(result.headline))
    click.echo(printable(f"Report, beside tables that name patients: {result.model / REPORT_NAME}"))
    click.echo(printable(f"Model to share, which names none: {result.shareable}"))


def _print_summary(summary: "Summary", task: str, *, err: bool) -> None:
    from pathembed.stats.metrics import HEADLINES, TITLES

    names = [name for name in HEADLINES[task] if name in summary.metrics]
    rows = [[title, *map(estimates.get, names)] for title, estimates in summary.rows.items()]
    print_table(["With 95% intervals", *(TITLES[name] for name in names)], rows, err=err)
    if summary.survival_text:
        click.echo(printable(summary.survival_text), err=err)


@mil.command(short_help="Score slides or cases with a trained model.")
@click.argument("model", type=options.EXISTING_FOLDER)
@options.collection
@options.slide_ids
@_by
@options.where
@click.option("--label", metavar="COLUMN", help="Add metrics against this metadata column.")
@_event
@click.option("--html", type=options.OUTPUT_FILE, help="Write a report of the metrics, with SVGs.")
@_breakdown
@click.option(
    "--metrics", "metrics_file", type=options.OUTPUT_FILE, help="Save the metrics as JSON."
)
@click.option("--heatmaps", type=options.FOLDER, help="Write overlays, top tiles and GeoJSON here.")
@click.option("--csv", "csv_file", type=options.OUTPUT_FILE, help="Save the scores as CSV.")
@click.option(
    "--same-encoder",
    is_flag=True,
    help="Vouch that imported features were made as the model's were, whatever their files say.",
)
@click.option("--exact", is_flag=True, help="Score even very large slides in fp32.")
@options.as_json
def score(
    model: Path,
    slide_ids: tuple[str, ...],
    label: str | None,
    metrics_file: Path | None,
    csv_file: Path | None,
    exact: bool,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Score a collection's slides with MODEL, the --out folder of `mil train`."""
    if metrics_file and not label:
        raise click.UsageError("--metrics needs --label.")

    from pathembed.errors import CohortError
    from pathembed.mil.external import ALL_TRAINED_ON
    from pathembed.mil.scorer import Scorer
    from pathembed.mil.scoring import score_slides
    from pathembed.support.files import write_json

    scorer = Scorer(model, exact=exact)
    scores = score_slides(
        model=scorer, slide_ids=slide_ids or None, label=label, progress=True, **arguments
    )
    _print_scores(scores, scorer, csv_file, as_json=as_json)
    if summary := scores.summary:
        unit = summary.group or "case"
        click.echo(
            printable(f"On {summary.cases} unseen cases; intervals count each {unit}."), err=as_json
        )
        _print_summary(summary, scorer.task, err=as_json)
    if metrics_file:
        if summary is None:
            raise CohortError(ALL_TRAINED_ON)
        write_json(metrics_file, summary.as_json())
    if scores.left_out:
        raise SystemExit(1)


def _print_scores(
    scores: "list[Score]", scorer: "Scorer", csv_file: Path | None, *, as_json: bool
) -> None:
    from pathembed.tables.writing import write_csv

    flat = [score.as_row() for score in scores]
    columns = ["slide_id", "case_id", "label", "event", "prediction", "value", "risk"]
    columns += [f"p_{name}" for name in scorer.classes]
    if scorer.task == "regress":
        columns.remove("prediction")
    columns = [name for name in columns if any(row.get(name) is not None for row in flat)]
    if csv_file:
        header = [*columns, "trained_on", "case_trained_on", "tiles"]
        header += ["hospital"] * any(score.hospital for score in scores)
        # `mil compare` needs this to know whose sensitivity and F1 to give.
        header += ["positive_class"] * bool(
            scorer.task == "classify" and scorer.positive and "label" in header
        )
        cells = (row | {"positive_class": scorer.positive} for row in flat)
        write_csv(csv_file, header, ([row.get(name) for name in header] for row in cells))
    if as_json:
        print_json([score.to_json() for score in scores])
        return
    rows = (
        [
            f"{row[name]:z.4f}" if isinstance(row.get(name), float) else row.get(name)
            for name in columns
        ]
        + ["yes" if row["trained_on"] else "its case" if row["case_trained_on"] else "no"]
        for row in flat
    )
    print_table([*columns, "trained_on"], rows)
    if scorer.task == "classify" and scorer.positive is not None:
        click.echo(printable(f"{scorer.positive} is predicted from {scorer.threshold:.3f} up."))


@mil.command(short_help="Compare models on the same patients.")
@click.argument("models", metavar="MODEL MODEL...", nargs=-1, type=options.EXISTING_PATH)
@options.as_json
def compare(models: tuple[Path, ...], as_json: bool) -> None:
    """Give the paired differences between models, on the same patients.

    A MODEL is the folder of `mil train`, or for an external cohort a file of `mil score --csv`.
    """
    from pathembed.mil.comparison import compare_mil
    from pathembed.stats.metrics import TITLES

    differences = compare_mil(models)
    if as_json:
        print_json({"differences": [difference.as_json() for difference in differences]})
        return
    for difference in differences:
        title = f"{difference.first} less {difference.second}, {difference.cases} cases"
        print_table(
            [title, "Difference (95% interval)"],
            ((TITLES[name], estimate) for name, estimate in difference.metrics.items()),
        )
