"""Options that several commands share."""

import errno
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

import click

from pathembed.support.files import explained, is_dead_link

F = TypeVar("F", bound=Callable[..., None])


def _is_address(value: object) -> bool:
    from pathembed.remote.locations import is_address  # `--help` need not wait for the clients.

    return is_address(value)


class _Path(click.Path):
    """A path that, if it is a dead link, is reported as one and not as missing."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if _is_address(value):  # Click would quote it, and it may hold a secret.
            self.fail("It takes a path on a disk, and not an address.", param, ctx)
        if self.exists and is_dead_link(Path(value)):
            self.fail(explained(OSError(errno.ENOENT, "No such file", value)), param, ctx)
        return super().convert(value, param, ctx)


class _PathOrAddress(_Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if _is_address(value) else super().convert(value, param, ctx)


INPUT = _PathOrAddress(exists=True, path_type=Path)
INPUT_FOLDER = _PathOrAddress(exists=True, file_okay=False, path_type=Path)
FOLDER = _Path(file_okay=False, path_type=Path)
EXISTING_PATH = _Path(exists=True, path_type=Path)
EXISTING_FOLDER = _Path(exists=True, file_okay=False, path_type=Path)
EXISTING_FILE = _Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT_FILE = _Path(dir_okay=False, path_type=Path)
POSITIVE = click.FloatRange(0, min_open=True)
PORT = click.IntRange(0, 65535)

collection = click.option(
    "-c",
    "--collection",
    type=FOLDER,
    envvar="PATHEMBED_COLLECTION",
    show_envvar=True,
    required=True,
    help="The collection's folder.",
)
repository = click.option(
    "--repository",
    type=FOLDER,
    envvar="PATHEMBED_REPOSITORY",
    show_envvar=True,
    help="The model repository. Default: in the user's cache folder.",
)
device = click.option(
    "--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N."
)
triton = click.option(
    "--triton", metavar="URL", help="Encode on this Triton server (gRPC), such as localhost:8001."
)
milvus = click.option(
    "--milvus",
    metavar="URI",
    help="Keep the index on this Milvus server, or with `lite` in the folder. The collection "
    "remembers it. A token comes from PATHEMBED_MILVUS_TOKEN.",
)
index_mode = click.option(
    "--index",
    "index_mode",
    type=click.Choice(["auto", "full"]),
    help="auto compacts a large index; full keeps whole vectors for other Milvus clients. "
    "The collection remembers it.",
)
key = click.option(
    "--key", metavar="COLUMN", help="The table's column that names the slides or their cases."
)
metadata = click.option(
    "--metadata", type=EXISTING_FILE, help="Table of cases and clinical columns."
)
annotations = click.option(
    "--annotations",
    type=EXISTING_FOLDER,
    help="Take only tiles inside the regions drawn in this folder's files.",
)
slide_ids = click.option(
    "--slide", "slide_ids", metavar="ID", multiple=True, help="Only these slides."
)
label = click.option(
    "--label", metavar="COLUMN", help="Holds the diagnosis. Default: diagnosis or label."
)
differentials = click.option(
    "--differentials", type=EXISTING_FILE, help="A table of category and differential."
)
where = click.option(
    "--where",
    metavar="COLUMN=VALUE",
    multiple=True,
    help="Filter on metadata, label, size_um or magnification: site=lip,palate, age=40..60, "
    "age>=40, sex!=F. Repeatable.",
)
tissue = click.option(
    "--tissue",
    metavar="CLASS",
    multiple=True,
    help="Keep to the tiles of this class of `tissue map`. Repeatable.",
)
group = click.option(
    "--group",
    metavar="COLUMN",
    help="Keep each value in one fold, or `none`. Default: the hospital, if it is known.",
)
learn = click.option(
    "--learn", metavar="COLUMN", help="Rank in a space that is fitted to this column's diagnoses."
)
plain = click.option("--plain", is_flag=True, help="Rank by raw cosine.")
expand = click.option(
    "--expand", is_flag=True, help="Blend the query with its nearest tiles, and search again."
)
overwrite = click.option("--overwrite", is_flag=True, help="Replace an earlier, different result.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def combined(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    """One decorator that adds all these options, in this order."""
    return lambda command: reduce(lambda made, add: add(made), reversed(decorators), command)
