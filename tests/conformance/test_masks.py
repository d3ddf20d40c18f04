"""Dense masks: every way to broadcast, every dtype, and patterns that empty or fill whole tiles."""

import itertools

import numpy as np
import pytest
from support import FLOATING, random_mask, random_qkv

KEYS = 150

either_mask = pytest.mark.parametrize("dtype", ["bool", "float32"])


@either_mask
@pytest.mark.parametrize("full", list(itertools.product([False, True], repeat=4)), ids=str)
def test_every_axis_may_be_broadcast(check, queries, full, dtype):
    q, k, v = random_qkv(queries, KEYS, batch=3, heads=4, kv_heads=2)
    shape = tuple(np.where(full, (3, 4, queries, KEYS), 1))
    check(q, k, v, mask=random_mask(shape, dtype))


@either_mask
@pytest.mark.parametrize("rank", [0, 1, 2, 3])
def test_leading_axes_may_be_left_out(check, queries, rank, dtype):
    q, k, v = random_qkv(queries, KEYS, batch=4, heads=4, kv_heads=2)
    check(q, k, v, mask=random_mask((4, queries, KEYS)[3 - rank :], dtype))


def test_a_single_false_hides_everything(check, queries):
    out, _ = check(*random_qkv(queries, KEYS), mask=np.array(False))
    assert not out.any()


@pytest.mark.parametrize("dtype", ["bool", *FLOATING])
def test_mask_dtypes(check, queries, dtype):
    q, k, v = random_qkv(queries, KEYS, batch=2, heads=2)
    check(q, k, v, mask=random_mask((2, 2, queries, KEYS), dtype), causal=True)


@pytest.mark.parametrize(
    ("dtype", "mask_dtype"),
    [("float64", "float64"), ("float64", "bool"), ("float16", "float32"), ("bfloat16", "bfloat16")],
)
def test_masks_on_other_dtypes(check, queries, dtype, mask_dtype):
    q, k, v = random_qkv(queries, KEYS, heads=2, dtype=dtype)
    check(q, k, v, mask=random_mask((queries, KEYS), mask_dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_left_padding_by_the_lowest_number(check, queries, dtype):
    """As Hugging Face models build it. A row that sees only padding averages that."""
    q, k, v = random_qkv(queries, KEYS, dtype=dtype)
    mask = np.where(np.arange(KEYS) < KEYS - 2, np.finfo(dtype).min, 0).astype(dtype)
    out, _ = check(q, k, v, mask=mask, causal=True)
    np.testing.assert_allclose(out[0, 0, -3], v[0, 0, :-2].mean(axis=0), atol=1e-6)


@either_mask
@pytest.mark.parametrize("block", [(1, 32), (8, 64), (24, 128), (50, 100), (64, 512)], ids=str)
@pytest.mark.parametrize("heads", [1, 4], ids=["shared", "per head"])
def test_block_sparse_masks(check, queries, block, heads, dtype):
    q, k, v = random_qkv(queries, 1100, batch=2, heads=4, kv_heads=2)
    keep = random_mask((2, heads, 77, 35), hidden=0.6)
    keep = keep[:, :, np.arange(queries)[:, None] // block[0], np.arange(1100) // block[1]]
    mask = keep if dtype == "bool" else np.where(keep, np.float32(0), -np.inf)
    check(q, k, v, mask=mask)
    check(q, k, v, mask=mask, window=(600, 0), kv_lengths=[1100, 700])


@either_mask
@pytest.mark.parametrize("others", ["hidden", "visible"])
def test_one_odd_element_in_a_tile_is_noticed(check, queries, others, dtype):
    """Each batch entry has it at another key, in another row and head."""
    q, k, v = random_qkv(queries, KEYS, batch=KEYS, heads=2, kv_heads=1)
    entry = np.arange(KEYS)
    keep = np.full((KEYS, 2, queries, KEYS), others == "visible")
    keep[entry, entry // 3 % 2, entry * 5 % queries, entry] ^= True
    check(q, k, v, mask=keep if dtype == "bool" else np.where(keep, np.float32(0), -np.inf))


def test_one_addend_in_a_tile_of_zeros_is_noticed(check, queries):
    q, k, v = random_qkv(queries, KEYS, batch=KEYS)
    entry = np.arange(KEYS)
    mask = np.zeros((KEYS, 1, queries, KEYS), np.float32)
    mask[entry, 0, entry * 5 % queries, entry] = 3
    check(q, k, v, mask=mask)


def test_a_mask_changed_in_place_is_read_again(check, queries):
    q, k, v = random_qkv(queries, 600)
    mask = np.zeros((queries, 600), bool)
    for keys in (slice(0, 128), slice(512, 600), slice(0, 600)):
        mask[:, keys] ^= True
        check(q, k, v, mask=mask)


@pytest.mark.parametrize("scale", [0, -0.5])
def test_the_mask_is_added_after_scaling(check, queries, scale):
    mask = random_mask((queries, KEYS), "float32")
    check(*random_qkv(queries, KEYS), mask=mask, scale=scale)
