"""Paged caches. Unused slots always hold NaN here, and unused table entries wild numbers."""

import numpy as np
import pytest
from ragged import Ragged
from support import assert_accurate, exact_attention, normal, random_mask

import anyattn

KV_LENGTHS = [600, 0, 1, 16, 17, 129]


@pytest.fixture
def batch(backend, queries):
    return Ragged.random([queries] * 6, KV_LENGTHS, heads=4, kv_heads=2).using(backend=backend)


def result_of(call):
    return anyattn.paged_attention(**call)[0]


@pytest.mark.parametrize("page_size", [1, 2, 3, 7, 16, 17, 64, 100, 128, 513, 1000])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (37, 1)}], ids=str)
def test_any_page_size(batch, page_size, options):
    batch.using(**options).check_paged(page_size)


@pytest.mark.parametrize("page_size", [1, 16, 100])
def test_prefill_and_decode_in_one_batch(backend, page_size):
    mixed = Ragged.random([1, 90, 0, 4, 8, 1, 33], [1100, 90, 7, 3, 130, 0, 520])
    mixed.using(backend=backend, causal=True).check_paged(page_size, packed_q=True)


def test_q_follows_the_layout_and_the_pages_do_not(batch):
    out, lse = batch.check_paged(16)
    call = batch.as_paged(16) | {"q": batch.q.swapaxes(1, 2), "layout": "bshd"}
    swapped, same_lse = anyattn.paged_attention(**call)
    np.testing.assert_array_equal(swapped.swapaxes(1, 2), out)
    np.testing.assert_array_equal(same_lse, lse)


def test_pages_stored_head_first_with_k_and_v_interleaved(batch):
    call = batch.as_paged(16)
    pool = np.stack([call["k_pages"], call["v_pages"]], axis=1).swapaxes(2, 3).copy()
    call["k_pages"], call["v_pages"] = pool.transpose(1, 0, 3, 2, 4)
    np.testing.assert_array_equal(result_of(call), batch.check_paged(16)[0])


@pytest.mark.parametrize(
    "convert",
    [np.int64, np.ndarray.tolist, np.asfortranarray, lambda x: x.repeat(2, 1)[:, ::2], np.uint16],
    ids=["int64", "list", "column major", "strided", "uint16"],
)
def test_block_tables_of_any_integer_type_and_strides(batch, convert):
    call = batch.as_paged(16)
    call["block_table"] = convert(call["block_table"])
    np.testing.assert_array_equal(result_of(call), batch.check_paged(16)[0])


def test_a_page_may_be_used_many_times(backend, queries):
    q, (k, v) = normal((2, 2, queries, 8)), normal((2, 3, 5, 1, 8), seed=1)
    table = np.array([[2, 2, 0, 1], [2, 0, 0, 2]])
    out = anyattn.paged_attention(q, k, v, table, [20, 13], backend=backend)
    gathered = (x[table].reshape(2, 1, 20, 8) for x in (k, v))
    assert_accurate(out, exact_attention(q, *gathered, kv_lengths=[20, 13])[0])


@pytest.mark.parametrize(("pages", "columns"), [(0, 0), (0, 3), (2, 0)])
def test_an_empty_cache(backend, queries, pages, columns):
    pool, table = np.full((pages, 4, 1, 8), np.nan, np.float32), np.zeros((2, columns), np.int32)
    q = normal((2, 2, queries, 8))
    out = anyattn.paged_attention(q, pool, pool, table, [0, 0], out=q.copy(), backend=backend)
    assert not out.any()


def test_functions_get_positions_and_not_slots(batch):
    batch.using(
        mask_mod=lambda b, h, i, j: (j + 3 * i + 5 * h + 7 * b) % 90 < 40,
        score_mod=lambda s, b, h, i, j: s + (j + 3 * i + 5 * h + 7 * b) % 11 * 0.3,
    ).check_paged(7)


@pytest.mark.parametrize(("name", "dtype"), [("mask", "bool"), ("bias", "float32")])
def test_a_mask_or_bias_needs_only_the_longest_length(batch, queries, name, dtype):
    larger = random_mask((6, 1, queries, 700), dtype)
    out, _ = batch.using(**{name: larger[..., :600]}).check_paged(16)
    np.testing.assert_array_equal(result_of(batch.using(**{name: larger}).as_paged(16)), out)


def test_scales_for_each_page(backend, queries):
    q, (k, v) = normal((1, 2, queries, 8)), normal((2, 4, 5, 1, 8), seed=1)
    k_scale, v_scale = np.float32([[1, 0.5, np.nan, -1], [2, 3, np.nan, 4]]).reshape(2, 4, 1, 1, 1)
    table = np.array([[3, 0, 1, 2]])
    out = anyattn.paged_attention(
        q, k, v, table, [14], k_scale=k_scale, v_scale=v_scale, backend=backend
    )
    gathered = (x[table].reshape(1, 1, 20, 8) for x in (k * k_scale, v * v_scale))
    assert_accurate(out, exact_attention(q, *gathered, kv_lengths=14)[0])
