"""LazySlide from slide to features. `speed.py` runs this in LazySlide's own environment.

lazyslide_peer.py SLIDE ENCODER WORKERS [MOST_TILES]
"""

import json
import sys
import time

import lazyslide
from lazyslide_models.base import ImageModel, TimmModel
from wsidata import open_wsi


class Dinov2(ImageModel):
    def __init__(self):
        from transformers import AutoModel

        self.model = AutoModel.from_pretrained("facebook/dinov2-small").eval()

    def encode_image(self, image):
        return self.model(pixel_values=image).last_hidden_state[:, 0]


def main(path, encoder, workers, most_tiles=None):
    model = Dinov2() if encoder == "dinov2-small" else TimmModel(f"{encoder}.a1_in1k")
    started = time.perf_counter()
    slide = open_wsi(path, reader="openslide", store=None)
    lazyslide.pp.find_tissues(slide)
    lazyslide.pp.tile_tissues(slide, 224, mpp=0.5)
    tiling_s = time.perf_counter() - started
    tiles = slide.shapes["tiles"]
    if most_tiles:
        slide.shapes["tiles"] = tiles.iloc[: int(most_tiles)]
    started = time.perf_counter()
    features = lazyslide.tl.feature_extraction(
        slide, model, device="cpu", num_workers=int(workers), pbar=False, return_features=True
    )
    # A part of the slide bears its share of the tiling.
    seconds = time.perf_counter() - started + tiling_s * len(features) / len(tiles)
    print(json.dumps({"tiles": len(features), "seconds": seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
