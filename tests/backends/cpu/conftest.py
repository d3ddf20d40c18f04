import pytest


@pytest.fixture(params=[4, 77], ids=["decode", "prefill"])
def queries(request):
    """Few enough rows for the decode kernel, or enough for prefill."""
    return request.param
