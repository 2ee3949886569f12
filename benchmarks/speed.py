"""Tiles a second from slide to searchable rows: pathembed against LazySlide.

python benchmarks/speed.py SLIDE [--encoder dinov2-small] [--rounds 3] [--peer-tiles N] [--int8]

pathembed is timed from the command's start to its exit, with nothing remembered from an earlier
run. LazySlide is timed without its imports and without loading the model. Both get the same
weights. With dinov2-small, pathembed is also timed with its default encoder.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from statistics import median

from pathembed.export.catalogue import DEFAULT_ENCODER
from pathembed.export.encoder import ensure_exported
from pathembed.export.repository.entry import copy_entry, default_repository

HERE = Path(__file__).parent
ENCODERS = ("dinov2-small", "resnet50", "resnet18")
TRIAL_TILES = 192


def peer_environment():
    folder = HERE / "work" / "lazyslide"
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        same_torch = [f"{name}=={version(name).split('+')[0]}" for name in ("torch", "torchvision")]
        packages = ["lazyslide==0.13.*", "openslide-bin", "transformers", *same_torch]
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", *packages], check=True)
        (folder / "installed").touch()
    return folder / "bin" / "python"


def peer_rate(python, slide, encoder, workers, most_tiles):
    command = [python, HERE / "lazyslide_peer.py", slide, encoder, str(workers)]
    output = subprocess.check_output(command + ([str(most_tiles)] if most_tiles else []))
    result = json.loads(output.splitlines()[-1])
    rate = result["tiles"] / result["seconds"]
    print(f"LazySlide, {workers} workers: {rate:.1f} tiles/s over {result['tiles']}", flush=True)
    return rate


def pathembed_report(slide, entry, precision):
    """A new collection and repository for each run, so that int8 pays for its calibration."""
    with tempfile.TemporaryDirectory() as folder:
        copy_entry(entry, Path(folder, "models"))
        command = [sys.executable, "-m", "pathembed", "embed", slide, "-c", f"{folder}/atlas"]
        command += ["--encoder", entry.description.name, "--repository", f"{folder}/models"]
        command += ["--device", "cpu", "--precision", precision, "--json"]
        started = time.perf_counter()
        output = subprocess.check_output(command, env=os.environ | {"PATHEMBED_CACHE": folder})
        return json.loads(output) | {"seconds": time.perf_counter() - started}


def help_seconds():
    def once():
        started = time.perf_counter()
        subprocess.check_output([Path(sys.executable).with_name("pathembed"), "--help"])
        return time.perf_counter() - started

    return sorted(once() for _ in range(9))[4]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("slide", type=Path)
    parser.add_argument("--encoder", choices=ENCODERS, default=ENCODERS[0])
    parser.add_argument("--rounds", type=int, default=3, help="in which each takes its turn")
    parser.add_argument("--int8", action="store_true")
    parser.add_argument("--peer-python", help="an environment that has LazySlide already")
    parser.add_argument("--peer-tiles", type=int, help="time LazySlide on this many, not on all")
    options = parser.parse_args()
    names = [options.encoder, *[DEFAULT_ENCODER] * (options.encoder == "dinov2-small")]
    entries = {name: ensure_exported(name, default_repository()) for name in names}
    peer = (options.peer_python or peer_environment(), options.slide, options.encoder)

    counts = sorted({0, 1, 2, os.cpu_count() // 2, os.cpu_count()})
    best = max(counts, key=lambda workers: peer_rate(*peer, workers, TRIAL_TILES))
    precisions = ["fp32", "auto", *["int8"] * options.int8]
    ratios = {(name, precision): [] for precision in precisions for name in names}
    for _ in range(options.rounds):
        baseline = peer_rate(*peer, best, options.peer_tiles)
        for (encoder, precision), found in ratios.items():
            report = pathembed_report(options.slide, entries[encoder], precision)
            rate = report["tiles"] / report["seconds"]
            found.append(rate / baseline)
            stages = ", ".join(f"{name} {s:.1f} s" for name, s in report["stage_seconds"].items())
            print(
                f"{encoder} {precision} ({report['runtime']} {report['precision']}): {rate:.1f} "
                f"tiles/s over {report['tiles']}, {found[-1]:.2f} × LazySlide [{stages}]",
                flush=True,
            )
    for (encoder, precision), found in ratios.items():
        spread = f"{min(found):.2f} to {max(found):.2f}"
        print(f"{encoder} {precision}: {median(found):.2f} × LazySlide ({spread})")
    print(f"pathembed --help: {help_seconds():.2f} s")


if __name__ == "__main__":
    main()
