"""How well reading feeds an encoder, in process and through the real Triton server.

python benchmarks/feeding.py SLIDE

The encoder costs nothing, so this is the most that these cores could feed a GPU. pathembed's rates
cover the whole of `embed`, start-up and tissue detection included; reading alone has neither.
"""

import argparse
import multiprocessing
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import onnx

from pathembed.embedding.embed import embed
from pathembed.export.repository.description import IR_VERSION, OPSET, ModelDescription
from pathembed.export.repository.entry import publish, staging
from pathembed.serving.cuda import BatchingEncoder
from pathembed.serving.engines import onnxruntime_cpu
from pathembed.serving.triton_server.launcher import serve
from pathembed.slides.planning import plan_slide
from pathembed.slides.reading import read_tiles, split_blocks
from pathembed.slides.slide import open_slide
from pathembed.slides.tiling import SCALE_TOLERANCE, Tiling
from pathembed.support.processes import usable_cores

BLOCK_TILES = 64
FREE_GRAPH = f"""
<ir_version: {IR_VERSION}, opset_import: ["" : {OPSET}]>
free (uint8[N, 224, 224, 3] tiles) => (float[N, 2048] embedding)
<int64[2] flat = {{0, -1}}, int64[1] start = {{0}}, int64[1] stop = {{2048}}, int64[1] axis = {{1}}>
{{
    values = Reshape(tiles, flat)
    first = Slice(values, start, stop, axis)
    embedding = Cast<to = 1>(first)
}}
"""


def free_entry(repository):
    """Its vector is a tile's first 2,048 values, so there is as much to store as with ResNet50."""
    description = ModelDescription(
        name="free",
        source="free",
        revision=None,
        fingerprint="0" * 64,
        input_px=224,
        dim=2048,
        mean=(0, 0, 0),
        std=(1, 1, 1),
        pooling="none",
        licence="",
    )
    with staging(repository) as path:
        onnx.save(onnx.parser.parse_model(FREE_GRAPH), path)
        return publish(path, description)


def read_until(path, plan, first_block, seconds, together):
    cv2.setNumThreads(1)
    blocks, out = split_blocks(plan, BLOCK_TILES), np.ones((BLOCK_TILES, 224, 224, 3), np.uint8)
    with open_slide(path) as slide:
        together.wait()
        started, tiles, at = time.perf_counter(), 0, first_block
        while time.perf_counter() - started < seconds:
            block = plan[blocks[at % len(blocks)]]
            read_tiles(slide, block, out[: len(block)])
            tiles, at = tiles + len(block), at + 1
        return tiles / (time.perf_counter() - started)


def reading_alone(path, plan, seconds):
    """A process on each core decodes into its own memory, and nothing else happens."""
    cores, context = usable_cores(), multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(cores) as pool:
        together, apart = manager.Barrier(cores), len(plan) // BLOCK_TILES // cores
        calls = [(path, plan, core * apart, seconds, together) for core in range(cores)]
        return sum(pool.starmap(read_until, calls, chunksize=1))


def embedding(slides, collection, entry, **options):
    report = embed(
        slides,
        collection,
        encoder=entry.description.name,
        repository=entry.path.parent,
        index=False,
        workers=usable_cores(),
        **options,
    )
    if report.failed:
        raise SystemExit(report.failed[0].reason)
    return report


def through_triton(slides, collection, entry):
    ports = {"grpc_port": 0, "http_port": 0, "metrics_port": 0}
    with serve([entry], device="cpu", **ports) as server:
        print(f"Triton runs with {server.backend}.")
        return embedding(slides, collection, entry, triton=server.grpc_url)


def show(name, report, **references):
    rate = report.tiles / report.seconds
    ratios = ", ".join(f"{rate / to:.2f} × {it.replace('_', ' ')}" for it, to in references.items())
    stages = ", ".join(
        f"{stage} {seconds:.1f} s" for stage, seconds in report.stage_seconds.items()
    )
    print(f"{name} ({report.device}, {report.precision}): {rate:,.0f} tiles/s; {ratios}")
    print(f"    {report.tiles:,} tiles in {report.seconds:.1f} s: {stages}", flush=True)
    return rate


def with_free_encoder(work, slides, reading):
    entry = free_entry(work / "models")
    # The path that a GPU takes, with its copy into whole batches, over two sessions on the CPU.
    lanes = [replace(onnxruntime_cpu(entry), step=128) for _ in range(2)]
    as_on_a_gpu = BatchingEncoder(entry.description, lanes)
    with patch("pathembed.embedding.model.open_local", return_value=as_on_a_gpu):
        show("In process", embedding(slides, work / "local", entry), reading_alone=reading)
    served = through_triton(slides, work / "served", entry)
    show("Through Triton", served, reading_alone=reading)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("slide", type=Path, help="a 40× JPEG slide")
    parser.add_argument("--seconds", type=float, default=10, help="of reading alone")
    parser.add_argument("--copies", type=int, help="of the slide. [30 s of reading]")
    options = parser.parse_args()
    with open_slide(options.slide) as slide:
        plan = plan_slide(slide, Tiling(scale_tolerance=SCALE_TOLERANCE)).tiles
    reading = reading_alone(options.slide, plan, options.seconds)
    print(f"Reading alone, {usable_cores()} cores: {reading:,.0f} tiles/s", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        copies = options.copies or max(1, round(30 * reading / len(plan)))
        slides = Path(folder, "slides.csv")
        for number in range(copies):
            Path(folder, f"{number}{options.slide.suffix}").symlink_to(options.slide.absolute())
        slides.write_text("path\n" + "".join(f"{n}{options.slide.suffix}\n" for n in range(copies)))
        with_free_encoder(Path(folder), slides, reading)


if __name__ == "__main__":
    main()
