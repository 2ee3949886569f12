"""Find the tiles most like an image with NVIDIA's and Milvus's own clients, and no pathembed.

python examples/stock_clients.py IMAGE --encoder NAME --milvus URI --table TABLE

`pathembed info` names the encoder, the server and the table. For Lite, give `embed` the option
`--index full`, and use COLLECTION/index/milvus.db as the URI while no pathembed command runs.
"""

import argparse
import os

import numpy as np
import tritonclient.grpc as triton
from PIL import Image
from pymilvus import MilvusClient

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("image", help="a square that shows as many µm as the collection's tiles")
parser.add_argument("--encoder", default="pathembed-small")
parser.add_argument("--triton", default="localhost:8001")
parser.add_argument("--milvus", default="http://localhost:19530")
parser.add_argument("--table", default="tiles")
parser.add_argument("-k", type=int, default=10)
options = parser.parse_args()

with triton.InferenceServerClient(options.triton) as server:
    side_px = server.get_model_metadata(options.encoder).inputs[0].shape[1]
    image = Image.open(options.image).convert("RGB")
    # The filters that made the stored tiles: area averaging down, and bilinear up.
    resampling = Image.Resampling.BOX if image.width > side_px else Image.Resampling.BILINEAR
    tiles = np.asarray(image.resize((side_px, side_px), resampling))[None]
    request = triton.InferInput("tiles", tiles.shape, "UINT8")
    request.set_data_from_numpy(tiles)
    vectors = server.infer(options.encoder, [request]).as_numpy("embedding")

milvus = MilvusClient(options.milvus, token=os.environ.get("PATHEMBED_MILVUS_TOKEN", ""))
milvus.load_collection(options.table)
(hits,) = milvus.search(
    options.table,
    vectors.tolist(),
    limit=options.k,
    output_fields=["slide_id", "x", "y", "size_px"],
    search_params={"metric_type": "COSINE"},
)
for hit in hits:
    tile = hit["entity"]
    print(f"{hit['distance']:.4f}", tile["slide_id"], tile["x"], tile["y"], sep="\t")
milvus.close()
