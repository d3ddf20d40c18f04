"""Inputs that have broken other attention kernels, with answers that can be worked out by hand."""

import ml_dtypes
import numpy as np
import pytest
from support import FLOATING, exact_attention, random_qkv, relative_error

import anyattn

# Within a tile, across a few tiles, and across a split of a long cache.
KEY_COUNTS = [4, 131, 1100]


@pytest.fixture(params=[1, 20], ids=["one head", "folded heads"])
def base(request):
    """Builds q = k = 1 and v[j] = j + 1, so that a row is the mean of its visible j + 1.

    Twenty query heads on one key head send even a single query to a prefill kernel.
    """

    def build(queries, keys, head_size=8, dtype="float32"):
        q = np.ones((request.param, queries, head_size), dtype)
        k = np.ones((1, keys, head_size), dtype)
        return q, k, k * np.arange(1, keys + 1, dtype=dtype)[:, None]

    return build


def assert_rows(out, rows, rtol=3e-6):
    rows = np.asarray(rows, np.float64)
    assert out.shape[1] == len(rows)
    np.testing.assert_allclose(out, np.broadcast_to(rows[:, None], out.shape), rtol=rtol)


def as_mask(keep, dtype):
    return keep if dtype == "bool" else np.where(keep, 0, -np.inf).astype(dtype)


either_mask = pytest.mark.parametrize("mask_dtype", ["bool", "float32"])
any_length = pytest.mark.parametrize("keys", KEY_COUNTS)


@either_mask
@pytest.mark.parametrize(("keys", "mean"), [(4, 2.5), (131, 66), (1100, 550.5)])
def test_row_with_no_key_is_zero(attend, base, keys, mean, mask_dtype):
    keep = np.ones((2, keys), bool)
    keep[0] = False
    out, lse = attend(*base(2, keys), mask=as_mask(keep, mask_dtype), return_lse=True)
    assert_rows(out, [0, mean])
    assert_rows(lse[..., None], [-np.inf, 8**0.5 + np.log(keys)])


@any_length
@pytest.mark.parametrize("mask_dtype", FLOATING)
def test_row_of_the_lowest_number_is_not_hidden(attend, base, keys, mask_dtype):
    mask = np.full((1, keys), ml_dtypes.finfo(mask_dtype).min, mask_dtype)
    assert_rows(attend(*base(1, keys), mask=mask), [(keys + 1) / 2])


@any_length
@pytest.mark.parametrize("mask_dtype", FLOATING)
def test_lowest_number_beats_minus_infinity_and_loses_to_zero(attend, base, keys, mask_dtype):
    mask = np.full((1, keys), -np.inf, mask_dtype)
    mask[0, 1:3] = ml_dtypes.finfo(mask_dtype).min
    assert_rows(attend(*base(1, keys), mask=mask), [2.5])
    mask[0, -1] = 0
    assert_rows(attend(*base(1, keys), mask=mask), [keys])


@any_length
@pytest.mark.parametrize(("others", "best"), [(-1, -0.9), (0.9, 1), (-1, 1)])
def test_mask_values_near_the_limits_keep_their_order(attend, base, keys, others, best):
    """These overflow if multiplied by log2(e), and tie if they are clamped instead."""
    largest = float(np.finfo(np.float32).max)
    mask = np.full((1, keys), others * largest, np.float32)
    mask[0, -2] = best * largest
    assert_rows(attend(*base(1, keys), mask=mask), [keys - 1])


@either_mask
def test_leading_tiles_all_hidden(attend, base, mask_dtype):
    mask = as_mask(np.arange(1100) >= 1098, mask_dtype)
    assert_rows(attend(*base(1, 1100), mask=mask), [1099.5])


def test_leading_tiles_outside_the_window(attend, base):
    assert_rows(attend(*base(1, 1100), window=(1, 0)), [1099.5])


@any_length
@either_mask
def test_nan_in_a_hidden_key(attend, base, keys, mask_dtype):
    q, k, v = base(4, keys)
    k[0, -1] = np.nan
    mask = as_mask(np.arange(keys) < keys - 1, mask_dtype)
    assert_rows(attend(q, k, v, mask=mask), [keys / 2] * 4)


@any_length
def test_nan_in_an_unused_cache_slot(attend, base, keys):
    q, k, v = base(4, keys)
    v[0, -1] = np.nan
    assert_rows(attend(q, k, v, kv_lengths=[keys - 1]), [keys / 2] * 4)


@pytest.mark.parametrize(("queries", "keys"), [(1024, 1024), (4, 1024), (4, 4), (131, 131)])
def test_nan_in_a_later_value_reaches_only_the_last_row(attend, base, queries, keys):
    q, k, v = base(queries, keys)
    v[0, -1] = np.nan
    seen = np.arange(keys - queries + 1, keys)
    assert_rows(attend(q[:4], k, v, causal=True), [*(seen + 1) / 2, np.nan])


@any_length
def test_nan_in_a_query_is_not_swallowed(attend, base, keys):
    q, k, v = base(2, keys)
    q[:, 0] = np.nan
    assert_rows(attend(q, k, v), [np.nan, (keys + 1) / 2])


@any_length
@pytest.mark.parametrize("size", [1e3, 1e18])
def test_scores_below_a_stand_in_for_minus_infinity(attend, base, keys, size):
    q, k, v = base(1, keys)
    assert_rows(attend(q * size, k * -size, v, scale=1), [(keys + 1) / 2])


@pytest.mark.parametrize(("keys", "mean"), [(32, 16.5), (131, 66), (1100, 550.5)])
def test_huge_scores(attend, base, keys, mean):
    """Equal keys tie only if a partial tile sums its products in the order of a full one."""
    q, k, v = base(1, keys, head_size=24)
    assert_rows(attend(q * 3e5, k * 7e4, v), [mean])


@any_length
def test_dot_product_beyond_float16(attend, backend, base, keys):
    q, k, v = base(2, keys, head_size=64, dtype="float16")
    # Triton's fused exponent leaves equal weights off 1, so rounding them may cost one step.
    rtol = np.finfo(np.float16).eps if backend == "triton" else 0
    assert_rows(attend(q * 200, k * 200, v), [(keys + 1) / 2] * 2, rtol)


@pytest.mark.parametrize(("scale", "rows"), [(0, [1, 1.5, 2, 2.5]), (-1, [1, 1.7311, 2, 2.3498])])
def test_zero_or_negative_scale(attend, base, scale, rows):
    q, k, v = base(4, 4)
    k[0, 1] = 0.875
    assert_rows(attend(q, k, v, causal=True, scale=scale), rows, rtol=3e-5)


@pytest.mark.parametrize("scale", [0, -1])
def test_zero_or_negative_scale_across_tiles(attend, base, queries, scale):
    q, k, v = base(queries, 600)
    k[0, 1] = 0.875
    seen = np.arange(601 - queries, 601)
    extra = np.exp(-scale) - 1  # Key 1 weighs this much more than each of the others.
    rows = (seen * (seen + 1) / 2 + 2 * extra) / (seen + extra)
    assert_rows(attend(q, k, v, causal=True, scale=scale), rows)


@pytest.mark.parametrize(
    ("lengths", "q_offset", "rows"),
    [
        ((2, 4), None, [2, 2.5]),
        ((4, 2), None, [0, 0, 1, 1.5]),
        ((2, 4), 0, [1, 1.5]),
        ((4, 2), 0, [1, 1.5, 1.5, 1.5]),
        ((2, 1100), None, [550, 550.5]),
        ((2, 1100), 0, [1, 1.5]),
        ((300, 130), None, [0] * 170 + [(n + 1) / 2 for n in range(1, 131)]),
        ((300, 130), 0, [(n + 1) / 2 for n in range(1, 131)] + [65.5] * 170),
    ],
)
def test_causal_alignment(attend, base, lengths, q_offset, rows):
    assert_rows(attend(*base(*lengths), causal=True, q_offset=q_offset), rows)


@pytest.mark.parametrize(
    ("lengths", "window", "rows"),
    [
        ((4, 4), (1, 0), [1, 1.5, 2.5, 3.5]),
        ((4, 4), (0, 1), [1.5, 2.5, 3.5, 4]),
        ((4, 4), (0, 0), [1, 2, 3, 4]),
        ((4, 514), (1, 0), [510.5, 511.5, 512.5, 513.5]),
        ((300, 300), (1, 0), [1] + [n + 0.5 for n in range(1, 300)]),
    ],
)
def test_window_includes_both_ends(attend, base, lengths, window, rows):
    assert_rows(attend(*base(*lengths), window=window), rows)


@either_mask
@pytest.mark.parametrize(
    ("length", "rows"), [(4, [0, 2, 2.5, 3]), (200, [0] + [(n + 2) / 2 for n in range(2, 201)])]
)
def test_causal_with_a_mask(attend, base, length, rows, mask_dtype):
    mask = as_mask(np.arange(length) > 0, mask_dtype)
    assert_rows(attend(*base(length, length), causal=True, mask=mask), rows)


def test_causal_with_a_mask_and_a_narrower_v(attend, base):
    q, k, v = base(4, 4)
    assert_rows(attend(q, k, v[..., :5], causal=True, mask=np.arange(4) > 0), [0, 2, 2.5, 3])


@pytest.mark.parametrize(("keys", "mean"), [(4, 2), (131, 65.5), (1100, 550)])
def test_softcap_does_not_revive_a_masked_key(attend, base, keys, mean):
    q, k, v = base(1, keys)
    v[0, -1] = 1000
    mask = as_mask(np.arange(keys) < keys - 1, "float32")
    assert_rows(attend(q, k, v, mask=mask, softcap=1), [mean])


def test_no_queries(attend, base):
    q, k, v = base(0, 4)
    out, lse = attend(q, k, v, return_lse=True)
    assert (out.shape, lse.shape) == (q.shape, q.shape[:2])


def test_no_keys(attend, base):
    q, k, v = base(2, 0)
    out, lse = attend(q, k, v, out=np.full_like(q, np.nan), return_lse=True)
    assert_rows(out, [0, 0])
    assert_rows(lse[..., None], [-np.inf, -np.inf])


def test_k_and_v_of_different_lengths(attend, base):
    (q, k, _), (_, _, v) = base(2, 4), base(2, 6)
    with pytest.raises(anyattn.InputError, match="k and v must have the same length"):
        attend(q, k, v)


def test_weights_too_small_for_float32(attend, queries):
    q, k, v = random_qkv(queries, 1100)
    q *= 30
    # The rounding error of a score grows with its size.
    assert relative_error(attend(q, k, v), exact_attention(q, k, v)[0]) <= 30 * 3e-6
