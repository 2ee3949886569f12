"""`pathembed search`, `consult` and `evaluate`."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pathembed.cli import options
from pathembed.cli.output import print_json, print_table, printable

if TYPE_CHECKING:
    from pathembed.retrieval.evaluation_results import Comparison, Evaluation
    from pathembed.retrieval.results import Results


Corners = tuple[int, int, int, int]
Command = Callable[..., None]
_COLUMNS_SHOWN = 6
_group = click.option(
    "--group",
    metavar="COLUMN",
    help="Holds the hospital, or `none` to ignore it. Default: found as for a study.",
)


def _box(_context: click.Context, _option: click.Parameter, text: str | None) -> Corners | None:
    if text is None:
        return None
    try:
        x, y, width, height = map(int, text.split(","))
    except ValueError:
        raise click.BadParameter("give four whole numbers of pixels: X,Y,W,H.") from None
    return x, y, width, height


def _query_options(by: str) -> Callable[[Command], Command]:
    return options.combined(
        click.argument("images", metavar="[QUERY]...", nargs=-1, type=options.INPUT),
        options.collection,
        click.option(
            "-k", type=click.IntRange(min=1), default=10, show_default=True, help="How many hits."
        ),
        click.option(
            "--by",
            type=click.Choice(["tile", "slide", "case"]),
            default=by,
            show_default=True,
            help="What to rank. A slide or case is shown by its best tile.",
        ),
        options.where,
        options.tissue,
        click.option(
            "--across", metavar="COLUMN", help="Find only other values of it than --slide has."
        ),
        click.option("--slide", metavar="ID", help="Search with this stored slide, and no file."),
        click.option(
            "--region", metavar="X,Y,W,H", callback=_box, help="Of --slide, in level-0 pixels."
        ),
        click.option("--include-own-case", is_flag=True, help="Let --slide find its own case."),
        click.option(
            "--crop",
            metavar="X,Y,W,H",
            callback=_box,
            help="The part of each file to use. Default: all, or the square in an eyepiece's disc.",
        ),
        click.option("--objective", metavar="POWER", help="That of the photos: 40, or 40x."),
        click.option("--slide-mpp", type=float, help="µm/px of a slide file that states no scale."),
        click.option(
            "--rotations", is_flag=True, help="Average each image's eight turns and flips."
        ),
        options.plain,
        options.expand,
        click.option("--exact", is_flag=True, help="Scan the feature files in place of the index."),
        options.label,
        _group,
        click.option("--csv", type=options.OUTPUT_FILE, help="Write the hits to this table."),
        click.option("--geojson", type=options.FOLDER, help="Write the hits here, for QuPath."),
        options.triton,
        options.device,
        options.repository,
        options.as_json,
    )


@click.command(short_help="Find the tiles, slides or cases most like a query.")
@_query_options(by="tile")
@options.learn
@click.option("--html", type=options.OUTPUT_FILE, help="Write a gallery to this file.")
@click.option("--truth", metavar="DIAGNOSIS", help="The query's, to outline the gallery's hits by.")
@options.differentials
def search(
    collection: Path,
    label: str | None,
    html: Path | None,
    csv: Path | None,
    geojson: Path | None,
    truth: str | None,
    differentials: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Find the tiles, slides or cases that look most like a query.

    The QUERY is one or more files of one case (patches, screenshots, phone photos through an
    eyepiece, or slides), or else a stored --slide.
    """
    if truth and not html:
        raise click.UsageError("--truth outlines the hits of a gallery, so it needs --html FILE.")
    if differentials and not truth:
        raise click.UsageError("--differentials needs the query's diagnosis: --truth DIAGNOSIS.")
    from pathembed import atlas
    from pathembed.retrieval.results import write_gallery

    results = atlas.search(collection, label=label, **settings)
    label = label or settings["learn"]
    if html:
        write_gallery(results, html, label=label, truth=truth, differentials=differentials)
    _write_files(results, csv, geojson, html)
    if as_json:
        print_json(results.to_json())
        return
    _print_hits(results, label)
    if results.familiar and (counts := results.diagnoses(label)):
        shares = "; ".join(f"{count} {name or '(none)'}" for name, count in counts.items())
        click.echo("\n" + printable(f"By {results.diagnosis_column(label)}: {shares}"))
    for note in filter(None, [results.ranking, results.caveat]):
        click.echo(printable(note))


@click.command(short_help="Suggest diagnoses for a query, with similar cases.")
@_query_options(by="case")
@click.option(
    "--learn/--no-learn",
    default=None,
    help="Rank the hits by the diagnoses too. Default: if that helps on held-out cases.",
)
@click.option("--html", type=options.OUTPUT_FILE, help="Write a report to this file.")
def consult(
    html: Path | None, csv: Path | None, geojson: Path | None, as_json: bool, **settings: Any
) -> None:
    """Suggest diagnoses for a query, with the cases that resemble it. For research use only.

    The QUERY is as for `search`. One that shows no tissue, or is unlike the collection, gets that
    answer and no suggestion.
    """
    from pathembed import atlas
    from pathembed.retrieval.results import write_consultation
    from pathembed.support.text import percent

    found = atlas.consult(**settings)
    if html:
        write_consultation(found, html)
    _write_files(found.hits, csv, geojson, html)
    if as_json:
        print_json(found.to_json())
        return
    if found.suggestions:
        rows = [
            (suggestion.label, percent(suggestion.probability), suggestion.cases)
            for suggestion in found.suggestions
        ]
        print_table([str(found.label), "probability", "cases"], rows)
    if not found.familiar:
        click.echo("There is nothing like this here, so no diagnosis is suggested.")
    for note in filter(None, [found.premise, *found.notes, found.hits.caveat]):
        click.echo(printable(note))
    if found.familiar:
        click.echo()
        _print_hits(found.hits, found.label)
    click.echo("\nFor research use only. Not for diagnosis.")


def _write_files(
    results: "Results", csv: Path | None, geojson: Path | None, html: Path | None
) -> None:
    from pathembed.retrieval.results import write_hits_csv, write_hits_geojson

    if csv:
        write_hits_csv(results, csv)
    outlined = geojson and write_hits_geojson(results, geojson)
    for path in filter(None, (html, csv, outlined and geojson)):
        click.echo(f"Wrote {printable(str(path))}", err=True)


def _print_hits(results: "Results", label: str | None) -> None:
    if not results.hits:
        click.echo("Nothing was found.")
        return
    diagnosis = results.diagnosis_column(label)
    names = dict.fromkeys(name for hit in results.hits for name in hit.metadata)
    columns = sorted(names, key=lambda name: name != diagnosis)[:_COLUMNS_SHOWN]
    own = ["slide_id", "case_id", "x", "y", "size_um"]
    print_table(
        ["rank", "score", *own, *columns],
        (
            [
                hit.rank,
                f"{hit.score:.3f}",
                *(getattr(hit, name) for name in own),
                *map(hit.metadata.get, columns),
            ]
            for hit in results.hits
        ),
    )


@click.command(short_help="Measure how often a search finds the right diagnosis.")
@click.option(
    "-c",
    "--collection",
    "collections",
    type=options.FOLDER,
    envvar="PATHEMBED_COLLECTION",
    show_envvar=True,
    required=True,
    multiple=True,
    help="The collection to search. Repeat it to compare encoders on the same images.",
)
@options.label
@click.option(
    "--queries",
    type=click.Path(path_type=Path),
    metavar="COLLECTION|TABLE",
    multiple=True,
    help="A collection of queries, once for each -c, or one table of images or photos. "
    "Default: each case of -c against its other cases.",
)
@click.option(
    "--by",
    type=click.Choice(["tile", "case"]),
    default="case",
    show_default=True,
    help="What to rank. A case stands by its best tile.",
)
@click.option("-k", type=click.IntRange(min=1), default=10, show_default=True, help="Top results.")
@options.differentials
@options.where
@click.option(
    "--across",
    metavar="COLUMN",
    help="Hold out the query's own value of it. Default: the hospital, without --queries.",
)
@_group
@options.learn
@options.plain
@options.expand
@click.option("--csv", type=options.OUTPUT_FILE, help="Write every figure to this table.")
@click.option("--html", type=options.OUTPUT_FILE, help="Write a report with plots to this file.")
@options.triton
@options.device
@options.repository
@options.as_json
def evaluate(
    collections: tuple[Path, ...],
    queries: tuple[Path, ...],
    csv: Path | None,
    html: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Measure how often a search finds the query's diagnosis in other cases."""
    if len(queries) == 1 and queries[0].is_file():
        queries *= len(collections)
    if queries and len(queries) != len(collections):
        raise click.UsageError("Give --queries once for each -c, in the same order.")

    from pathembed.retrieval.evaluation import evaluate as run
    from pathembed.retrieval.evaluation_results import compare, write_evaluations

    evaluations = [
        run(collection, queries=queries[at] if queries else None, **settings)
        for at, collection in enumerate(collections)
    ]
    comparisons = compare(evaluations)
    write_evaluations(evaluations, html=html, csv=csv)
    for path in filter(None, (csv, html)):
        click.echo(f"Wrote {printable(str(path))}", err=True)
    if as_json:
        results = [evaluation.to_json() for evaluation in evaluations]
        tests = {
            "collections": results,
            "comparisons": [asdict(comparison) for comparison in comparisons],
        }
        print_json({**results[0], **(tests if comparisons else {})})
        return
    for evaluation in evaluations:
        _print_evaluation(evaluation)
    if comparisons:
        _print_comparisons(comparisons)


def _print_evaluation(evaluation: "Evaluation") -> None:
    from pathembed.retrieval.evaluation_results import figure, groups, suggestion_lines

    title = f"{evaluation.collection} ({evaluation.encoder})"
    hits = f"top {evaluation.k} by {evaluation.by}, from another {evaluation.across or 'case'}"
    click.echo(printable(f"{title}: {hits}, with 95% intervals"))
    print_table(
        ["", evaluation.label, "queries", "cases", *evaluation.metrics.values()],
        (
            [
                group,
                name,
                summary.queries,
                summary.cases,
                *(figure(summary, metric) for metric in evaluation.metrics),
            ]
            for group, name, summary in groups(evaluation)
        ),
    )
    click.echo()
    for line in suggestion_lines(evaluation):
        click.echo(line)
    if evaluation.familiar is not None:
        click.echo(f"{evaluation.familiar:.1%} of the queries count as like the collection.")


def _print_comparisons(comparisons: "list[Comparison]") -> None:
    click.echo("Wilcoxon signed-rank tests on each case's mean Acc")
    print_table(
        ["first", "second", "cases", "difference", "p", "Bonferroni p"],
        (
            [
                comparison.first,
                comparison.second,
                comparison.cases,
                f"{comparison.difference:+.2f}",
                f"{comparison.p:.3g}",
                f"{comparison.p_adjusted:.3g}",
            ]
            for comparison in comparisons
        ),
    )
