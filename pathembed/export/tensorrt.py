"""Configuring an entry to run in fp16 through TensorRT, on a Triton server with a GPU."""

import tempfile
from pathlib import Path

from pathembed import files
from pathembed.repository.entry import CONFIG_FILE, Entry, lowered_file
from pathembed.repository.sessions import encode_check_tiles
from pathembed.repository.triton_config import Serving, triton_config


def configure_tensorrt(entry: Entry) -> None:
    """Add an fp16 graph and a config for it. The server builds the engine on its first load."""
    from pathembed.graphs.forms import write_form  # onnx takes a while to import.

    model, graph_file = entry.description, lowered_file("fp16")
    with tempfile.TemporaryDirectory(files.PARTIAL_SUFFIX, ".", entry.path) as folder:
        write_form(entry, Path(folder, graph_file), precision="fp16")
        for file in list(Path(folder).iterdir()):
            files.sync(file)
            file.replace(entry.onnx_path.with_name(file.name))
    expected = encode_check_tiles(entry.onnx_path, model.input_px)
    serving = Serving(precision="fp16", graph_file=graph_file, tensorrt=True)
    with files.replacing(entry.path / CONFIG_FILE) as partial:
        partial.write_text(triton_config(model, check=expected, serving=serving))
