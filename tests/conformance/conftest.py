"""Runs every test of this folder on every back end.

Each mix of dtypes, head sizes, last-axis strides and `block_kv` compiles its own kernel, so the
tests keep to float32 and head size 8 unless one of those is their subject.
"""

from functools import partial

import pytest
from support import assert_matches_reference

import anyattn
from anyattn._backends.dispatch import BACKENDS


@pytest.fixture(params=list(BACKENDS), scope="session")
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def attend(backend):
    # Looked up on each call: `gpu_runs` wraps it in the back end's rules.
    return lambda *arrays, **options: anyattn.attention(*arrays, backend=backend, **options)


@pytest.fixture(scope="session")
def check(backend):
    """Calls the back end, and compares its result and log-sum-exp with the oracle's."""
    return partial(assert_matches_reference, backend=backend, return_lse=True)


@pytest.fixture(params=[4, 77], ids=["decode", "prefill"])
def queries(request):
    """Few enough rows for a decode kernel, in groups of up to two heads, or enough for prefill."""
    return request.param
