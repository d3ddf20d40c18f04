"""Each mix of dtypes, head sizes, options and expression structure compiles two kernels, so the
tests keep to float32 and head size 8 unless one of those is their subject."""

from functools import partial

import pytest
from optional import require

import anyattn


@pytest.fixture(params=["cpu", "reference", "triton"], scope="session")
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def attend(backend):
    return lambda *tensors, **options: anyattn.attention(*tensors, backend=backend, **options)


@pytest.fixture(scope="session")
def check(backend):
    """Calls the back end, and compares its results and gradients with the oracle's."""
    return partial(require("training.oracle").assert_gradients, backend=backend)


@pytest.fixture(autouse=True)
def seeded_generator():
    require("torch").manual_seed(0)
