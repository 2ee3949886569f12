"""`python -m pathembed.lean` lists the requirements of an installation without torch or CUDA."""

import re
from importlib.metadata import requires

from pathembed.support.dependencies import LEFT_OUT


def requirements() -> list[str]:
    """Those of a plain installation, less `LEFT_OUT`, and with ONNX Runtime's CPU build."""
    kept = []
    for requirement in requires("pathembed") or ():
        name = re.split(r"[^\w.-]", requirement, maxsplit=1)[0]
        if name not in LEFT_OUT and "extra ==" not in requirement:
            kept.append(requirement.replace("onnxruntime-gpu", "onnxruntime"))
    return kept


if __name__ == "__main__":
    print("\n".join(requirements()))
