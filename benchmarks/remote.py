"""Embedding from MinIO and from Orthanc, 30 ms away, against the same slides on the disk.

python -m tests.support.namespace python -m benchmarks.remote SLIDE [--slides 4] [--sample N]

SLIDE is an SVS with JPEG tiles. It is embedded under several names, as SVS and with the same tiles
in DICOM. The servers and the relay that delays them share this machine's cores with the run.
Orthanc needs much of them, so `replayed` gives the run its recorded replies instead.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import tifffile
from pydicom import dcmread
from pydicom.encaps import encapsulate
from pydicom.uid import generate_uid

from pathembed.store.collection import Collection
from tests.support import remote
from tests.support.slide_formats import write_dicom

OVERVIEW_MPP = 8


class Recorder(remote.Relay):
    """A relay that keeps the server's replies, and with `replays` gives them again."""

    replays = False

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.recorded = {}

    def ask(self, method, path, headers):
        if not (self.replays and path in self.recorded):
            self.recorded[path] = super().ask(method, path, headers)
        return self.recorded[path]


def copy_as_dicom(slide, folder, name):
    """The slide's stored tiles as the frames of a series, with one file for each level."""
    template, second = write_dicom(
        folder, np.zeros((64, 64, 3), np.uint8), ContainerIdentifier=name
    )
    data = dcmread(template)
    template.unlink(), second.unlink()
    with tifffile.TiffFile(slide) as tiff, slide.open("rb") as file:
        base, mpp = tiff.pages.first, mpp_of(tiff)
        for page in (page for page in tiff.pages if page.is_tiled):
            spans = zip(page.dataoffsets, page.databytecounts, strict=True)
            start = page.jpegtables[:-2] if page.jpegtables else b"\xff\xd8"
            frames = [start + os.pread(file.fileno(), size, at)[2:] for at, size in spans]
            measures = data.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
            measures.PixelSpacing = [
                round(mpp * round(base.imagewidth / page.imagewidth) / 1e3, 9)
            ] * 2
            data.PhotometricInterpretation = "RGB" if page.photometric == 2 else "YBR_FULL_422"
            data.TotalPixelMatrixRows, data.TotalPixelMatrixColumns = page.shape[:2]
            data.Rows, data.Columns = page.tilelength, page.tilewidth
            data.SOPInstanceUID, data.NumberOfFrames = generate_uid(), len(frames)
            data.PixelData = encapsulate(frames)
            data.save_as(folder / f"{page.index}.dcm", enforce_file_format=True)


def mpp_of(tiff):
    return float(tifffile.tifffile.svs_description_metadata(tiff.pages.first.description)["MPP"])


def bytes_needed(slide, atlas):
    """Of the stored tiles under the embedded ones, and of the level that tissue is found on."""
    collection, needed = Collection(atlas), 0
    with tifffile.TiffFile(slide) as tiff:
        base, levels = tiff.pages.first, [page for page in tiff.pages if page.is_tiled]
        least_width = 0.9 * base.imagewidth * mpp_of(tiff) / OVERVIEW_MPP
        overview = [page for page in levels if page.imagewidth >= least_width][-1]
        sizes = np.reshape(base.databytecounts, (-1, -(-base.imagewidth // base.tilewidth)))
        for stored in collection.slides():
            corners, sides, _ = collection.footprints(stored)
            taken = np.zeros(sizes.shape, bool)
            for corner, side in zip(corners, sides, strict=True):
                (x, y), (right, bottom) = (
                    corner // base.tilewidth,
                    (corner + side - 1) // base.tilewidth,
                )
                taken[y : bottom + 1, x : right + 1] = True
            needed += sizes[taken].sum() + sum(overview.databytecounts)
    return needed


def embed(place, atlas, options):
    """The tiles per second of the whole command, with its start."""
    command = [sys.executable, "-m", "pathembed", "embed", *place, "-c", atlas, *options]
    done = subprocess.run([*command, "--no-index", "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    return report["tiles"] / report["seconds"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("slide", type=Path)
    parser.add_argument("--slides", type=int, default=4)
    parser.add_argument("--delay-ms", type=float, default=30)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="svs, svs-bucket, dicom, dicom-bucket, ...")
    options, passed_on = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        for name in ("svs", "minio", "orthanc"):
            (work / name).mkdir()
        for name in (f"s{number}" for number in range(options.slides)):
            (work / "svs" / f"{name}.svs").symlink_to(options.slide.absolute())
            copy_as_dicom(options.slide, work / "dicom" / name, name)
        with (
            remote.minio(work / "minio") as minio,
            remote.orthanc(work / "orthanc") as orthanc,
            remote.Relay(minio.url, options.delay_ms / 1000) as bucket,
            Recorder(orthanc.url, options.delay_ms / 1000) as pacs,
        ):
            keys = {"AWS_ACCESS_KEY_ID": remote.KEY, "AWS_SECRET_ACCESS_KEY": remote.SECRET}
            os.environ.update(keys, AWS_ENDPOINT_URL=bucket.url, AWS_EC2_METADATA_DISABLED="true")
            orthanc.upload(work.glob("dicom/*/*"))
            service = f"{pacs.url}/dicom-web".replace("//", f"//{remote.USER}:{remote.PASSWORD}@")
            places = {
                "svs": ([work / "svs"], None),
                "svs-bucket": ([minio.upload(work / "svs", "s3://private/svs")], bucket),
                "dicom": ([work / "dicom"], None),
                "dicom-bucket": ([minio.upload(work / "dicom", "s3://private/dicom")], bucket),
                "dicomweb": (["--dicomweb", service], pacs),
                "replayed": (["--dicomweb", service], pacs),
            }
            chosen = {name: places[name] for name in options.only or places}
            compare(chosen, options, passed_on, work)


def compare(places, options, passed_on, work):
    """The places take turns, and each is compared with the disk in its own round."""
    speeds, traffic = {name: [] for name in places}, {}
    for number in range(options.rounds):
        for name, (place, relay) in places.items():
            if relay:
                relay.requests, relay.replays = [], name == "replayed"
            speeds[name].append(embed(place, atlas := work / f"{name}-{number}", passed_on))
            if relay:
                local = work / f"{local_twin(name)}-{number}"
                assert remote.contents_of(atlas) == remote.contents_of(local), name
                share = relay.bytes_sent() / bytes_needed(options.slide, atlas)
                traffic[name] = f"{share:.3f} × the bytes needed, in {len(relay.requests)} requests"
    for name, found in speeds.items():
        line = f"{name:13} {median(found):7.1f} tiles/s"
        if name in traffic:
            shares = np.divide(found, speeds[local_twin(name)])
            spread = f"{shares.min():.0%} to {shares.max():.0%}"
            line += f", {median(shares):.0%} of the disk's ({spread}), {traffic[name]}"
        print(line)


def local_twin(name):
    return "svs" if name.startswith("svs") else "dicom"


if __name__ == "__main__":
    main()
