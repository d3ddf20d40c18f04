import os
import tempfile

import pytest

import anyattn

# Set before collection, so that no test or subprocess touches the user's own cache.
# Parallel workers inherit the folder, and so share their kernels.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="anyattn-tests-")
    os.environ["ANYATTN_CACHE_DIR"] = _cache.name
os.environ.pop("ANYATTN_NUM_THREADS", None)


@pytest.fixture(autouse=True)
def default_threads():
    yield
    anyattn.set_num_threads(None)
