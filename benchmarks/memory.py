"""Peak memory of `embed --no-index` with all its child processes, for each slide.

python benchmarks/memory.py SLIDE... [--encoder resnet50]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

from pathembed.export.encoder import ensure_exported
from pathembed.export.repository.entry import default_repository


def resident_bytes(process):
    """Summed over the processes, so that pages which they share count more than once."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_info().rss
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("slides", nargs="+")
    parser.add_argument("--encoder", default="resnet50")
    options = parser.parse_args()
    ensure_exported(options.encoder, default_repository())
    for slide in options.slides:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "pathembed", "embed", slide, "-c", folder]
            command += ["--encoder", options.encoder, "--no-index", "--json"]
            process, peak = psutil.Popen(command, stdout=subprocess.PIPE), 0
            while process.poll() is None:
                peak = max(peak, resident_bytes(process))
                time.sleep(0.05)
            report = json.load(process.stdout)
        print(f"{slide}: {report['tiles']} tiles, {report['precision']}, {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
