"""One kernel of each kind against float64, where compiling is slow and there is no PyTorch."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy_gradients import assert_gradients
from ragged import Ragged
from support import assert_matches_reference, random_mask, random_qkv

import anyattn
from anyattn._jit.target import host_target

pytestmark = pytest.mark.filterwarnings("error:anyattn")

SIZES = {"heads": 4, "kv_heads": 2, "head_size": 20}


@pytest.fixture(autouse=True)
def three_threads():
    anyattn.set_num_threads(3)
    yield
    anyattn.set_num_threads(None)


def test_this_is_the_platform_that_was_asked_for():
    assert os.environ.get("EXPECTED_TRIPLE", "") in host_target().triple


@pytest.mark.parametrize("queries", [1, 77], ids=["decode", "prefill"])
def test_float32(queries):
    q, k, v = random_qkv(queries, 1100, batch=2, **SIZES)
    for options in ({}, {"causal": True}, {"window": (150, 1)}):
        assert_matches_reference(q, k, v, return_lse=True, **options)
    k[1, :, 90:] = np.nan
    assert_matches_reference(q, k, v, causal=True, kv_lengths=[1100, 90])


def test_float16_with_a_mask_and_functions():
    options = {"softcap": 3.0, "mask_mod": lambda b, h, i, j: (i + j) % 3 > 0}
    inputs = random_qkv(40, 300, dtype="float16", **SIZES)
    assert_matches_reference(*inputs, mask=random_mask((40, 300)), **options)


def test_ragged_pages():
    Ragged.random([1, 1, 1], [700, 1, 33], **SIZES).using(causal=True).check_paged(16)


def test_decoding_from_a_cache_that_was_quantised_here():
    q, k, v = random_qkv(1, 600, **SIZES)
    (stored_k, k_scale), (stored_v, v_scale) = (anyattn.quantise(x, "int8") for x in (k, v))
    assert (abs(stored_k * k_scale - k) <= 0.501 * k_scale).all()
    assert_matches_reference(q, stored_k, stored_v, k_scale=k_scale, v_scale=v_scale)


def test_gradients_have_the_same_bits_on_any_number_of_threads():
    inputs = random_qkv(300, 300, **SIZES)
    on_three = assert_gradients(*inputs, causal=True)
    anyattn.set_num_threads(1)
    np.testing.assert_equal(assert_gradients(*inputs, causal=True), on_three)


def test_bfloat16_in_the_products_that_this_processor_has():
    """At the sizes of the check before first use, whose kernels this then shares."""
    inputs = random_qkv(45, 167, head_size=72, dtype="bfloat16")
    if expected := os.environ.get("EXPECTED_PRODUCTS"):
        assert anyattn.explain(*inputs).details["products"] == expected
    assert_matches_reference(*inputs, window=(130, 0))


def test_many_callers_at_once():
    problems = [random_qkv(queries, 1100, batch=2, **SIZES) for queries in (1, 77)]
    expected = [assert_matches_reference(*problem) for problem in problems]
    with ThreadPoolExecutor(4) as callers:
        results = callers.map(lambda problem: anyattn.attention(*problem), problems * 6)
        np.testing.assert_equal(list(results), expected * 6)
