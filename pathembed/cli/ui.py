"""`pathembed ui`."""

import html
import io
import os
import sys
import threading
import webbrowser
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

import click

from pathembed.cli import options


@click.command(short_help="Serve a collection to browsers, with an HTTP API.")
@options.collection
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. 0.0.0.0 lets phones in.",
)
@click.option("--port", type=options.PORT, default=8080, show_default=True, help="0 takes any.")
@click.option("--tls-cert", type=options.EXISTING_FILE, help="A PEM certificate, for HTTPS.")
@click.option("--tls-key", type=options.EXISTING_FILE, help="Its key.")
@click.option(
    "--token",
    envvar="PATHEMBED_TOKEN",
    show_envvar=True,
    help="What every request must carry. Default: a new one, which is in the printed link.",
)
@click.option(
    "--allow-host",
    "allowed_hosts",
    metavar="NAME",
    multiple=True,
    help="Also answer to this DNS name. Repeatable.",
)
@click.option("--no-browser", is_flag=True, help="Only print the link, and do not open it.")
@options.label
@click.option(
    "--model", type=options.EXISTING_FOLDER, help="From `mil train`, for scores and heatmaps."
)
@click.option("--same-encoder", is_flag=True, help="As for `mil score`.")
@options.triton
@options.device
@options.repository
def ui(no_browser: bool, **settings: Any) -> None:
    """Serve a collection to browsers, with an HTTP API, until Ctrl-C."""
    from pathembed.support.processes import until_stopped
    from pathembed.web.server import serve

    with until_stopped(), TemporaryDirectory(prefix="pathembed-") as private:

        def ready(links: list[str]) -> None:
            _announce(links)
            if not no_browser and _has_desktop():
                _open_in_browser(links[-1], Path(private))

        serve(ready=ready, **settings)


def _has_desktop() -> bool:
    """Whether somebody started this at a screen. Without one, a text browser would take over."""
    shown = sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
    return "BROWSER" in os.environ or (bool(shown) and sys.stdout.isatty())


def _open_in_browser(link: str, private: Path) -> None:
    """Go by way of a file, as every user of the machine can read the browser's command line."""
    page = private / "open.html"
    page.write_text(f'<meta http-equiv="refresh" content="0;url={html.escape(link)}">', "utf-8")
    threading.Thread(target=webbrowser.open, args=(page.as_uri(),), daemon=True).start()


def _announce(links: list[str]) -> None:
    import segno

    from pathembed.serving.addresses import is_loopback

    first = urlsplit(links[0])
    lines = [f"Open {links[0]}", *(f"  or {link}" for link in links[1:])]
    if not is_loopback(first.hostname or ""):
        code = io.StringIO()
        segno.make_qr(links[0]).terminal(code, compact=True)
        lines += ["On a phone, scan:", code.getvalue()]
        if first.scheme == "http":
            click.echo(
                "Warning: Without --tls-cert and --tls-key, others on this network can read "
                "the token, the images and the metadata.",
                err=True,
            )
    lines += [f"The API is described at {first.scheme}://{first.netloc}/docs", "Stop with Ctrl-C."]
    click.echo("\n".join(lines))
