"""`pathembed ui`."""

import io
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
    help="The address to listen on. 0.0.0.0 lets phones in, with a token.",
)
@click.option("--port", type=options.PORT, default=8080, show_default=True, help="0 takes any.")
@click.option("--tls-cert", type=options.EXISTING_FILE, help="A PEM certificate, for HTTPS.")
@click.option("--tls-key", type=options.EXISTING_FILE, help="Its key.")
@click.option(
    "--token",
    envvar="PATHEMBED_TOKEN",
    show_envvar=True,
    help="Require this token. Default: none on loopback, and a new one on other addresses.",
)
@click.option(
    "--allow-host",
    "allowed_hosts",
    metavar="NAME",
    multiple=True,
    help="Also answer to this DNS name, with a token. Repeatable.",
)
@options.label
@click.option(
    "--model", type=options.EXISTING_FOLDER, help="From `mil train`, for scores and heatmaps."
)
@click.option("--same-encoder", is_flag=True, help="As for `mil score`.")
@options.triton
@options.device
@options.repository
def ui(**settings: Any) -> None:
    """Serve a collection to browsers, with an HTTP API, until Ctrl-C."""
    from pathembed.support.processes import until_stopped
    from pathembed.web.server import serve

    with until_stopped():
        serve(ready=_announce, **settings)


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
