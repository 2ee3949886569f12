"""`pathembed encoders`, `export` and `serve`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from pathembed.cli import options
from pathembed.cli.output import print_json, print_table, printable


@click.command(short_help="Export an encoder to ONNX, for `embed` and Triton.")
@click.argument("encoder", required=False)
@click.option(
    "--checkpoint",
    type=options.EXISTING_PATH,
    help="Weights from `pathembed train`, MoCo v3, Lightly, Lunit, Ciga or PathDino, or ENCODER's.",
)
@options.repository
@click.option("--name", help="The entry's name.")
@click.option(
    "--mean",
    metavar="R,G,B",
    help="Subtracted from RGB values scaled to 0-1. A float ONNX graph needs it. [the model's]",
)
@click.option("--std", metavar="R,G,B", help="They are then divided by this. [the model's]")
@click.option("--input-size", type=int, help="Side of the model's input, in px. [the model's]")
@click.option(
    "--pooling",
    metavar="[class-token|average|class-and-mean]",
    help="How tokens or a feature map become one vector. [the model's]",
)
@click.option("--output", metavar="NAME", help="Which of an ONNX graph's outputs to take.")
@click.option(
    "--precision",
    type=click.Choice(["fp32", "int8"]),
    default="fp32",
    show_default=True,
    help="int8 is faster on a CPU, drifts a little and needs --calibrate.",
)
@click.option(
    "--calibrate",
    metavar="INPUT",
    type=options.EXISTING_PATH,
    multiple=True,
    help="Slides or patches like those that the int8 model will see. Repeatable.",
)
@click.option(
    "--mpp", type=options.POSITIVE, help="µm/px of the calibration tiles. [0.5, or the model's]"
)
@click.option("--slide-mpp", type=options.POSITIVE, help="True µm/px of the calibration slides.")
@click.option(
    "--tensorrt", is_flag=True, help="Have Triton run it in fp16 through TensorRT. Needs a GPU."
)
@options.overwrite
@options.as_json
def export(as_json: bool, **settings: Any) -> None:
    """Export an encoder to ONNX, as an entry that Triton can serve.

    ENCODER is a name from `pathembed encoders`, the hub id or folder of a timm or transformers
    vision model, or an ONNX file. With --checkpoint it may be left out.
    """
    from pathembed.export.encoder import export_encoder

    entry = export_encoder(**settings)
    model = entry.description
    if as_json:
        print_json({**asdict(model), "path": entry.path.absolute()})
        return
    reference = "fp32" if model.precision == "int8" else "the original"
    click.echo(f"Exported {model.name} to {printable(str(entry.path))}")
    click.echo(
        f"{model.input_px} px in, {model.dim} values out; pooling: {model.pooling}; "
        f"licence: {printable(model.licence)}"
    )
    if model.min_cosine is not None:
        click.echo(f"Lowest cosine to {reference}: {model.min_cosine:.5f}")


@click.command(short_help="List the built-in and the exported encoders.")
@options.repository
@options.as_json
def encoders(repository: Path | None, as_json: bool) -> None:
    """List the built-in and the exported encoders."""
    from pathembed.export.encoder import list_encoders

    listed = [asdict(encoder) for encoder in list_encoders(repository=repository)]
    if as_json:
        print_json(listed)
        return
    print_table(
        [key.replace("_", " ") for key in listed[0]],
        [[*(row | {"exported": "yes" if row["exported"] else "no"}).values()] for row in listed],
    )


@click.command(short_help="Serve encoders and slide classifiers with Triton.")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@options.repository
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. Triton asks for no password.",
)
@click.option(
    "--grpc-port", type=options.PORT, default=8001, show_default=True, help="0 takes any."
)
@click.option(
    "--http-port", type=options.PORT, default=8000, show_default=True, help="0 takes any."
)
@click.option(
    "--metrics-port", type=options.PORT, default=8002, show_default=True, help="0 takes any."
)
@options.device
@click.option(
    "--precision",
    type=click.Choice(["fp32", "tf32", "fp16", "bf16"]),
    help="Faster than fp32: fp16 on a GPU, and bf16 on a CPU that has it. [each entry's own]",
)
@click.option(
    "--start-timeout",
    "start_timeout_s",
    type=options.POSITIVE,
    help="Seconds to wait for the models to load. [as long as the server keeps working]",
)
def serve(**settings: Any) -> None:
    """Serve encoders and slide classifiers with the Triton Inference Server, until Ctrl-C.

    A NAME is an encoder, which is exported if it has not been, or a folder from `mil train`.
    Without one, this serves the whole repository, or the default encoder if that is empty.
    """
    from pathembed.serving.triton_server.launcher import serve as launch
    from pathembed.support.processes import until_stopped

    with until_stopped(), launch(**settings) as server:
        lines = [
            f"Triton is ready, with {server.backend}.",
            f"  gRPC     {server.grpc_url}",
            f"  HTTP     http://{server.http_url}",
            f"  metrics  http://{server.metrics_url}/metrics",
            *(
                f"  {model.name}: tiles uint8 [N, {model.input_px}, {model.input_px}, 3] "
                f"-> embedding float32 [N, {model.dim}]"
                for model in server.models
            ),
            *(
                f"  {scorer.name}: features float32 [N, {scorer.description.dim}] "
                f"-> probabilities of {printable(', '.join(scorer.description.classes))}"
                for scorer in server.scorers
            ),
            *(
                f"Embed with: pathembed embed SLIDES -c COLLECTION --encoder {model.name} "
                f"--triton {server.grpc_url}"
                for model in server.models[:1]
            ),
            "Stop with Ctrl-C.",
        ]
        click.echo("\n".join(lines))
        server.wait()
