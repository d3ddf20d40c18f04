"""A visible NaN reaches the result, and a hidden NaN or infinity never does."""

import numpy as np
import pytest
from support import FLOATING, normal, random_mask, random_qkv, visible_keys

KEYS = 700


def hiding_options(how, queries):
    """Options under which some keys are hidden from all rows, and others only from some."""
    keep = random_mask((2, 1, queries, KEYS)) & random_mask(KEYS, seed=1)
    keep[..., 128:384] = False
    return {
        "causal": {"causal": True, "q_offset": [510, 61]},
        "window": {"window": (70, 3), "q_offset": [510, 127]},
        "boolean mask": {"mask": keep},
        "padding mask": {"mask": np.arange(KEYS) >= np.array([515, 3]).reshape(2, 1, 1, 1)},
        "floating mask": {"mask": np.where(keep, normal(keep.shape), -np.inf)},
        "kv_lengths": {"kv_lengths": [513, 66]},
    }[how]


every_way_to_hide = pytest.mark.parametrize(
    "how", ["causal", "window", "boolean mask", "padding mask", "floating mask", "kv_lengths"]
)
every_poison = pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])


@every_way_to_hide
@every_poison
@pytest.mark.parametrize("poisoned", ["k", "v", "kv"])
def test_keys_hidden_from_every_row_do_not_matter(check, queries, how, poison, poisoned):
    q, k, v = random_qkv(queries, KEYS, batch=2, heads=2, kv_heads=1)
    options = hiding_options(how, queries)
    unseen = ~visible_keys((2, 1, queries, KEYS), **options).any(axis=2)
    for name in poisoned:
        {"k": k, "v": v}[name][unseen] = poison
    out, _ = check(q, k, v, **options)
    assert unseen.any()
    assert np.isfinite(out).all()


@pytest.mark.parametrize("how", ["causal", "window", "boolean mask", "floating mask"])
@pytest.mark.parametrize(("poisoned", "poison"), [("k", np.nan), ("v", np.nan), ("v", np.inf)])
def test_a_key_spoils_only_the_rows_that_see_it(check, queries, how, poisoned, poison):
    q, k, v = random_qkv(queries, KEYS, batch=2, heads=2, kv_heads=1)
    options = hiding_options(how, queries)
    visible = visible_keys((2, 2, queries, KEYS), **options)[0]
    key = np.abs(visible.mean(axis=(0, 1)) - 0.5).argmin()
    {"k": k, "v": v}[poisoned][0, 0, key] = poison
    out, _ = check(q, k, v, **options)
    assert 0 < visible[..., key].mean() < 1
    np.testing.assert_array_equal(np.isfinite(out[0]).all(axis=2), ~visible[..., key])


def test_a_key_hidden_from_one_head_of_a_group(check, queries):
    q, k, v = random_qkv(queries, 200, heads=2, kv_heads=1)
    k[0, 0, 70] = v[0, 0, 150] = np.nan
    mask = np.ones((2, 1, 200), bool)
    mask[1, 0, [70, 150]] = False
    out, _ = check(q, k, v, mask=mask)
    assert np.isnan(out[0, 0]).all()
    assert np.isfinite(out[0, 1]).all()


@pytest.mark.parametrize("dtype", FLOATING)
def test_hidden_nan_in_every_dtype(check, queries, dtype):
    q, k, v = random_qkv(queries, 200, dtype=dtype)
    k[0, 0, 190:] = np.inf
    v[0, 0, 189:] = np.nan
    out, _ = check(q, k, v, causal=True, q_offset=190 - queries)
    assert np.isnan(out.astype(np.float64)).any(axis=3).sum() == 1


@pytest.mark.parametrize("key", [0, 63, 64, 511, 512, KEYS - 1])
@pytest.mark.parametrize("scale", [None, 0])
def test_one_nan_in_a_key_spoils_its_head(check, queries, key, scale):
    q, k, v = random_qkv(queries, KEYS, heads=2)
    k[0, 1, key, 5] = np.nan
    out, lse = check(q, k, v, scale=scale)
    assert np.isnan(out[0, 1]).all()
    assert np.isnan(lse[0, 1]).all()


@pytest.mark.parametrize("key", [0, 63, 64, 511, 512, KEYS - 1])
def test_one_nan_in_a_value_spoils_its_column(check, queries, key):
    q, k, v = random_qkv(queries, KEYS)
    v[0, 0, key, 5] = np.nan
    out, _ = check(q, k, v)
    assert np.isnan(out[..., 5]).all()


@pytest.mark.parametrize("keys", [1, 5, KEYS])
def test_one_nan_in_a_query_spoils_its_row(check, queries, keys):
    q, k, v = random_qkv(queries, keys, heads=2, kv_heads=1)
    q[0, 1, 2, 7] = np.nan
    out, _ = check(q, k, v)
    assert np.isnan(out[0, 1, 2]).all()


@pytest.mark.parametrize("key", [0, 300, KEYS - 1])
def test_nan_in_a_visible_value_survives_a_weight_of_zero(check, queries, key):
    q, k, v = random_qkv(queries, KEYS)
    v[0, 0, key] = np.nan
    mask = np.full(KEYS, np.finfo(np.float32).min)
    mask[600] = 0
    out, _ = check(q, k, v, mask=mask)
    assert np.isnan(out).all()


def test_nan_in_the_mask_counts_only_where_the_key_is_visible(check, queries):
    q, k, v = random_qkv(queries, 200)
    mask = np.where(visible_keys((1, 1, queries, 200), causal=True), np.float32(0), np.nan)
    mask[0, 0, 1, 100] = np.nan
    out, _ = check(q, k, v, causal=True, mask=mask)
    assert np.isnan(out).any(axis=3).sum() == 1


@pytest.mark.parametrize(
    "options",
    [
        {"kv_lengths": 0},
        {"causal": True, "q_offset": -100},
        {"window": (5, 5), "q_offset": 300},
        {"mask": np.zeros(200, bool)},
        {"mask": np.full(200, -np.inf, np.float32)},
    ],
    ids=["kv_lengths", "causal", "window", "boolean mask", "floating mask"],
)
def test_empty_rows_are_zero_whatever_the_inputs_hold(attend, queries, options):
    q, k, v = (np.full_like(x, np.nan) for x in random_qkv(queries, 200))
    out, lse = attend(q, k, v, out=q.copy(), return_lse=True, **options)
    assert (out == 0).all()
    assert (lse == -np.inf).all()


def test_an_empty_row_is_zero_beside_rows_of_nan(check, queries):
    q, k, v = (np.full_like(x, np.nan) for x in random_qkv(queries, 200))
    out, _ = check(q, k, v, causal=True, q_offset=-2)
    assert (out[0, 0, :2] == 0).all()
    assert np.isnan(out[0, 0, 2:]).all()
