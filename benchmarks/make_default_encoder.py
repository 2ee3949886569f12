"""Make the file that turns DINOv2-S into `pathembed-small`, by refining it at 168 px.

python benchmarks/make_default_encoder.py KATHER/metadata.csv ORAL/metadata.csv --out FILE

Each input is a folder of patches, or a table with their `path` and `case_id`. No labels are used.
The package's file came from the data of Kather et al. (2016) and Rahman et al. (2020), CC BY 4.0.
"""

import argparse
import logging
import tempfile
from pathlib import Path

from pathembed import train_encoder
from pathembed.export.catalogue import DEFAULT_ENCODER, built_in_named
from pathembed.export.checkpoint import load_checkpoint, write_packed_mix

FIT_TILES = 3600


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("inputs", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    with tempfile.TemporaryDirectory() as run:
        result = train_encoder(
            options.inputs,
            run,
            init="dinov2-small",
            input_px=built_in_named(DEFAULT_ENCODER).input_px,
            fit_tiles=FIT_TILES,
            validation=0,
            precision="fp32",
        )
        write_packed_mix(options.out, load_checkpoint(result.checkpoint).network)
    print(f"Wrote {options.out}: {options.out.stat().st_size:,} bytes.")


if __name__ == "__main__":
    main()
