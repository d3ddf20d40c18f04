import pytest

from anyattn._backends.dispatch import BACKENDS


@pytest.fixture(params=list(BACKENDS))
def backend(request):
    return request.param


@pytest.fixture(params=[4, 29], ids=["decode", "prefill"])
def queries(request):
    return request.param
