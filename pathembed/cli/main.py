"""The `pathembed` command: its subcommands, its warnings and its exit status."""

import logging
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from pathembed.cli.benchmark import benchmark
from pathembed.cli.embed import embed
from pathembed.cli.encoders import encoders, export, serve
from pathembed.cli.exchange import dump, import_features, merge
from pathembed.cli.maintenance import doctor, info, metadata, reindex, relink, remove
from pathembed.cli.mil import mil
from pathembed.cli.output import printable_lines
from pathembed.cli.quality import qc
from pathembed.cli.retrieval import consult, evaluate, search
from pathembed.cli.tissue import tissue
from pathembed.cli.training import probe, stains, train
from pathembed.cli.ui import ui
from pathembed.errors import (
    OUT_OF_MEMORY,
    Message,
    PathembedError,
    UsageError,
    is_out_of_memory,
    logged,
)
from pathembed.support.dependencies import needed_for
from pathembed.support.files import explained


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # Through tqdm, so that a message does not tear a progress bar.
        tqdm.write(prefix + printable_lines(logged(record)), sys.stderr)


def _repeat_lost_interrupt(report: Callable[[Any], object], lost: Any) -> None:
    """Send Ctrl-C again if it was lost.

    Python drops one that lands in a finaliser, and h5py runs many of those while it writes.
    """
    if lost.exc_type is KeyboardInterrupt:
        # After a delay, or it would land in this hook and be dropped again.
        main_thread = threading.main_thread().ident
        threading.Timer(0.05, signal.pthread_kill, (main_thread, signal.SIGINT)).start()
    else:
        report(lost)


_COMMANDS_BY_TASK: dict[str, list[click.Command]] = {
    "Build a collection": [embed, import_features, metadata, merge, info],
    "Know a cohort": [qc, tissue],
    "Find similar cases": [search, consult, ui, evaluate],
    "Predict from whole slides": [mil, dump],
    "Choose, train and serve an encoder": [encoders, stains, train, export, probe, serve],
    "Look after a collection and a machine": [doctor, reindex, relink, remove, benchmark],
}


class _Commands(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for task, commands in _COMMANDS_BY_TASK.items():
            with formatter.section(task):
                formatter.write_dl(
                    [(f"{each.name:{width}}", each.get_short_help_str()) for each in commands]
                )

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        logger = logging.getLogger("pathembed")
        handler = _StderrHandler()
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        report = sys.unraisablehook
        sys.unraisablehook = partial(_repeat_lost_interrupt, report)
        try:
            with needed_for("This command"):
                return super().invoke(ctx)
        except UsageError as error:
            raise click.UsageError(printable_lines(error)) from error
        except BrokenPipeError:
            raise
        except (PathembedError, OSError) as error:
            raise click.ClickException(printable_lines(explained(error))) from error
        except (MemoryError, RuntimeError, ImportError) as error:
            if not is_out_of_memory(error):
                raise
            message = Message("{} ({!r})", OUT_OF_MEMORY, error)
            raise click.ClickException(printable_lines(message)) from error
        finally:
            sys.unraisablehook = report
            logger.removeHandler(handler)
            logger.propagate = True


@click.group(
    cls=_Commands,
    commands=[command for commands in _COMMANDS_BY_TASK.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="pathembed")
def main() -> None:
    """Embed whole-slide images, find similar cases and score slides. For research use only."""
