"""ONNX Runtime's real CUDA provider, over a driver and libraries that only say yes.

Nothing is computed. It shows which options the provider takes, and which nodes it has kernels for.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import onnx
import pytest

from pathembed.export.repository.entry import open_entry
from pathembed.export.repository.sessions import onnxruntime
from pathembed.serving import cuda, cuda_install, devices
from pathembed.serving.devices import gpu_candidates
from pathembed.serving.tuning import Loader

ANSWERS = {
    "cuDriverGetVersion": "(int *it) { *it = 13000; return 0; }",
    "cuDeviceGetCount": "(int *it) { *it = 1; return 0; }",
    "cuDeviceGet": "(int *it, int number) { *it = number; return 0; }",
    "cuDeviceGetName": '(char *it) { strcpy(it, "NVIDIA A100"); return 0; }',
    "cuDeviceGetAttribute": "(int *it, int which) { *it = which == 75 ? 8 : 0; return 0; }",
    "cudaGetDeviceCount": "(int *it) { *it = 1; return 0; }",
    "cudaGetDevice": "(int *it) { *it = 0; return 0; }",
    "cudaMalloc": "(void **it, size_t size) { *it = calloc(1, size); return 0; }",
    "cudaMallocHost": "(void **it, size_t size) { *it = calloc(1, size); return 0; }",
}


def fake_driver(folder):
    """The environment in which a process finds one A100."""
    provider = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
    if not (provider.exists() and shutil.which("cc")):
        pytest.skip("needs onnxruntime-gpu and a C compiler")
    # The provider looks some functions up by name, so take every name that it holds.
    names = re.findall(rb"\0(_*cu(?:da|dnn|blas|rand)?[A-Z]\w+)(?=\0)", provider.read_bytes())
    functions = dict.fromkeys([*map(bytes.decode, names), "cuInit"], "() { return 0; }") | ANSWERS
    source = "#include <stdlib.h>\n#include <string.h>\n" + "".join(
        f"int {name}{body}\n" for name, body in functions.items()
    )
    libraries = [folder / "libcuda.so.1", folder / "libcudnn.so.9"]
    for library in libraries:
        build = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, "-xc", "-"]
        subprocess.run(build, input=source, text=True, check=True)
    return os.environ | {"LD_PRELOAD": " ".join(map(str, libraries))}


def placement_on_cuda(entry, precisions, folder):
    """For each precision, the operators that the session ends up with, and its options."""
    command = [sys.executable, "-m", __name__, entry.path, folder, *precisions]
    root = Path(__file__).parents[2]
    return json.loads(subprocess.check_output(command, env=fake_driver(folder), cwd=root))


def _place(entry, folder, precisions):
    optimised, plain_options = folder / "optimised.onnx", onnxruntime.SessionOptions

    def saving():
        options = plain_options()
        options.optimized_model_filepath = str(optimised)
        return options

    (gpu,) = devices.gpus()
    assert gpu == devices.Gpu(0, "NVIDIA A100", (8, 0), (13, 0))
    cuda_install.load_libraries()
    with closing(Loader(entry, None, [gpu])) as loader:
        convolutional = loader.is_convolutional
        onnxruntime.SessionOptions = saving
        for precision in precisions:
            setup = gpu_candidates(precision, convolutional=convolutional)[0]
            engine = cuda.load_engine(loader.graph(setup), entry.description, setup, gpu)
            options = engine.run.args[0].get_provider_options()["CUDAExecutionProvider"]
            nodes = onnx.load(optimised).graph.node
            yield precision, ([node.op_type for node in nodes], options)


if __name__ == "__main__":
    path, folder, *precisions = sys.argv[1:]
    print(json.dumps(dict(_place(open_entry(Path(path)), Path(folder), precisions))))
