"""Products that take two bfloat16 in each lane: AMD's pairs, Intel's AMX and Arm's BFMMLA."""

import numpy as np
import pytest
from backends.cpu.products import PRODUCTS
from numpy_gradients import assert_gradients, gradients
from ragged import Ragged
from support import (
    assert_accurate,
    assert_matches_reference,
    exact_attention,
    normal,
    random_qkv,
    random_stored,
)

import anyattn

SIZES = {"heads": 2, "head_size": 33, "value_size": 19, "dtype": "bfloat16"}


@pytest.fixture(autouse=True, params=PRODUCTS)
def products(request):
    with PRODUCTS[request.param]():
        yield request.param


def quantised(queries, keys):
    """The arguments of a call over 8 bits, with a scale for each token."""
    q, k, v = random_qkv(queries, keys, **SIZES)
    k, k_scale = random_stored(k.shape, "float8_e4m3fn", (1, 2, keys, 1))
    v, v_scale = random_stored(v.shape, "int8", (1, 2, keys, 1), seed=1)
    return {"q": q, "k": k, "v": v, "k_scale": k_scale, "v_scale": v_scale}


def test_only_a_call_whose_factors_are_exact_in_bfloat16_uses_them(products):
    q, k, v = random_qkv(77, 100, **SIZES)
    assert anyattn.explain(q, k, v).details["products"] == products
    for options in ({"out_dtype": "float32"}, {"k_scale": 2.0}, {"q_scale": 2.0}):
        assert "products" not in anyattn.explain(q, k, v, **options).details
    assert "products" not in anyattn.explain(q, k, v.astype("float16")).details
    call = quantised(77, 100)
    assert anyattn.explain(**call).details["products"] == products
    assert "products" not in anyattn.explain(**call | {"k_scale": normal(33)}).details


@pytest.mark.parametrize("keys", [1, 2, 3, 31, 33, 127, 128, 129, 255, 256, 257, 300])
def test_ranges_that_start_and_stop_within_a_pair(queries, keys):
    inputs = random_qkv(queries, keys, **SIZES)
    for options in ({}, {"causal": True}, {"window": (0, 0)}, {"window": (37, 2), "scale": -0.3}):
        assert_matches_reference(*inputs, return_lse=True, **options)


@pytest.mark.parametrize("block_kv", [None, 33])
def test_bits_do_not_depend_on_where_a_strip_starts(block_kv):
    inputs = random_qkv(150, 300, **SIZES)
    first, *others = (
        anyattn.attention(*inputs, window=(101, 0), tiles=anyattn.Tiles(block_q, block_kv))
        for block_q in (None, 1, 7, 32)
    )
    assert_accurate(first, exact_attention(*inputs, window=(101, 0))[0])
    for other in others:
        np.testing.assert_array_equal(other.view("uint16"), first.view("uint16"))


@pytest.mark.parametrize("key", [40, 41])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_value_reaches_no_row_that_sees_only_its_partner(key, poison):
    q, k, v = random_qkv(77, 77, **SIZES)
    v[..., key, 3] = poison
    out = anyattn.attention(q, k, v, window=(0, 0))
    np.testing.assert_array_equal(out.astype("float32"), v.astype("float32"))


@pytest.mark.parametrize(("size", "scale"), [(2.0**64, 2.0**-126), (2.0**-64, 2.0**125), (1e19, 0)])
def test_products_beyond_float32_that_the_scale_brings_back(size, scale):
    q, k, v = random_qkv(20, 200, **SIZES)
    assert_matches_reference(*((x * size).astype(x.dtype) for x in (q, k)), v, scale=scale)


def test_a_result_of_few_numbers_is_left_to_exact_weights():
    inputs = random_qkv(16, 200, value_size=15, dtype="bfloat16")
    assert "products" not in anyattn.explain(*inputs).details


def test_split_keys_in_pages_give_the_bits_of_a_dense_call():
    batch = Ragged.random([20, 20], [2051, 1025], **SIZES).using(window=(1030, 0))
    dense = anyattn.attention(
        batch.q, batch.k, batch.v, kv_lengths=batch.kv_lengths, **batch.options
    )
    np.testing.assert_equal(batch.check_paged(7), dense)


def test_columns_that_are_not_neighbours_in_memory():
    inputs = random_qkv(20, 131, **SIZES | {"head_size": 34})
    assert_matches_reference(*(x[..., ::-1] for x in inputs), causal=True)


@pytest.mark.parametrize("keys", [1, 33, 300, 2100])
def test_an_8_bit_cache(queries, keys):
    call = quantised(queries, keys)
    for options in ({}, {"window": (37, 2)}):
        assert_matches_reference(**call, return_lse=True, **options)


def test_a_scale_that_bfloat16_cannot_hold_does_not_bias_a_row_with_one_key():
    call = quantised(77, 77)
    call["v_scale"][:] = 1 + 2**-8 - 2**-20
    assert_matches_reference(**call, window=(0, 0), return_lse=True)


@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
@pytest.mark.parametrize("poison", [np.nan, 0])
def test_a_scale_reaches_only_the_rows_that_see_its_key(name, poison):
    call = quantised(77, 77)
    call[name][:, :, 41] = poison
    assert_matches_reference(**call, window=(3, 0))


@pytest.mark.parametrize(("rows", "keys"), [(3, 2), (16, 31), (17, 64), (32, 65), (45, 167)])
def test_gradients(rows, keys):
    inputs = random_qkv(rows, keys, kv_heads=1, **SIZES)
    for options in ({}, {"causal": True}, {"window": (37, 2), "scale": -0.3}):
        assert_gradients(*inputs, **options)


@pytest.mark.parametrize("poisoned", ["q", "k", "v", "grad_out"])
def test_a_nan_reaches_only_the_gradients_that_depend_on_it(poisoned):
    call = dict(zip("qkv", random_qkv(77, 77, **SIZES), strict=True))
    call["grad_out"] = normal(call["v"].shape, "bfloat16")
    clean = gradients(**call, window=(2, 0))
    call[poisoned][:, :, 41, 3] = np.nan
    dirty, far = gradients(**call, window=(2, 0)), abs(np.arange(77) - 41) > 2
    for name in "qkv":
        np.testing.assert_array_equal(dirty[name][:, :, far], clean[name][:, :, far])
    assert np.isnan(dirty["q"][:, :, 41]).all() and np.isnan(dirty["k"][:, :, 41]).all()
