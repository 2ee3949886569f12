import numpy as np
import pytest

from pathembed.export.repository.sessions import open_session, run_session
from tests.support.models import tiny_entry


@pytest.fixture(scope="module")
def entry(tmp_path_factory):
    return tiny_entry(tmp_path_factory.mktemp("models"), input_px=64)


@pytest.fixture(scope="module")
def tiles():
    """Random, since constant tiles would hide scrambled memory."""
    return np.random.default_rng(0).integers(0, 256, (150, 64, 64, 3), np.uint8)


@pytest.fixture(scope="module")
def expected(entry, tiles):
    return run_session(open_session(entry.onnx_path), tiles)
