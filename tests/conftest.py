import os
import signal
from pathlib import Path

import platformdirs
import pytest

# A shell starts background jobs with SIGINT ignored, and the tested commands would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The tests time engines and export models, which must not change what the user's own runs do.
os.environ.setdefault("PATHEMBED_CACHE", platformdirs.user_cache_dir("pathembed-tests"))

SHARED = Path(os.environ.get("PATHEMBED_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.fixture(scope="session")
def shared_data():
    """Real slides, patches and bags, which are kept outside the project."""
    if not SHARED.is_dir():
        pytest.skip(f"needs the real data in {SHARED}")
    return SHARED
