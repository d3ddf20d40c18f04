"""`kv_indices`: each query sees the set of keys that is listed for it."""

import numpy as np
import pytest
from ragged import Ragged
from support import (
    assert_accurate,
    assert_matches_reference,
    exact_attention,
    normal,
    random_mask,
    random_qkv,
)

import anyattn


def random_lists(shape, keys, seed=0):
    """In no order, with repeats and unused entries."""
    rng = np.random.default_rng(seed)
    return np.where(rng.random(shape) < 0.1, -1, rng.integers(0, keys, shape))


@pytest.mark.parametrize("listed", [65, 0, 1, 31, 32, 33, 64, 512, 513, 1500])
def test_lists_of_any_length(check, listed):
    lists = random_lists((2, 1, 2, listed), 2000)
    check(*random_qkv(2, 2000, batch=2, heads=2, kv_heads=1), kv_indices=lists)


@pytest.mark.parametrize("group", [128, 1, 7, 67])
def test_any_group(check, group):
    q, k, v = random_qkv(1, 700, heads=group, kv_heads=1)
    check(q, k, v, kv_indices=random_lists(600 if group > 67 else 20, 700))


def test_split_keys_with_padded_queries_and_a_sink(check):
    options = {"q_lengths": [1, 2], "kv_lengths": [1500, 900], "sinks": normal(2), "causal": True}
    arrays = random_qkv(2, 1500, batch=2, heads=2, kv_heads=1)
    check(*arrays, kv_indices=random_lists((2, 700), 1500), **options)


@pytest.mark.parametrize("shape", [(1, 2, 1, 9), (9,), (3, 9), (2, 1, 1, 9), (2, 2, 3, 1)], ids=str)
def test_lists_broadcast_and_take_any_strides(check, shape):
    lists = np.asfortranarray(random_lists(shape, 50))[..., ::-1]
    check(*random_qkv(3, 50, batch=2, heads=4, kv_heads=2), kv_indices=lists, causal=True)


def test_lists_in_a_packed_batch_count_from_each_sequence(backend):
    batch = Ragged.random([3, 0, 2], [40, 5, 23]).using(backend=backend, window=(20, 0))
    batch.using(kv_indices=random_lists((3, 1, 3, 16), 40)).check_varlen()


@pytest.mark.parametrize(
    "lists", [[[5, 2, -1]], np.uint8([5, 2]), np.int16([2, -1, 5]), 5], ids=str
)
def test_integers_of_any_type(check, lists):
    check(*random_qkv(1, 9, heads=2, kv_heads=1), kv_indices=lists)


def test_keys_that_no_query_lists_do_not_matter(check):
    q, k, v = random_qkv(2, 90, heads=2, kv_heads=1)
    k[:, :, ::2] = v[:, :, ::2] = np.nan
    assert np.isfinite(check(q, k, v, kv_indices=random_lists((2, 40), 90) | 1)[0]).all()


def test_masks_that_differ_between_the_heads_of_a_large_group():
    q, k, v = random_qkv(3, 1200, heads=128, kv_heads=1)
    v[:, :, 700] = np.nan
    prefixes = np.arange(1200) < np.arange(128)[:, None, None] * 9
    for mask in (prefixes, prefixes & random_mask((3, 1200))):
        for queries in (1, 3):  # With three, the keys are not split.
            options = {"mask": np.broadcast_to(mask, (128, 3, 1200))[:, :queries]}
            assert_matches_reference(q[:, :, :queries], k, v, kv_indices=np.arange(1100), **options)


@pytest.mark.parametrize("keys", [300, 70_000])
def test_the_bits_follow_the_set_alone(keys):
    """70,000 keys take three digits in the sort, and their lists have the most splits."""
    q, k, v = random_qkv(1, keys, heads=2, kv_heads=1)
    rng = np.random.default_rng(0)
    chosen = np.flatnonzero(rng.random(keys) < 0.2)
    expected = anyattn.attention(q, k, v, kv_indices=chosen)
    gathered = anyattn.attention(q, k[:, :, chosen], v[:, :, chosen], backend="reference")
    np.testing.assert_allclose(expected, gathered, atol=1e-6)
    untidy = rng.permutation(np.concatenate([chosen, chosen[::3], np.full(1000, -1)]))
    for threads in (1, 3):
        anyattn.set_num_threads(threads)
        np.testing.assert_array_equal(anyattn.attention(q, k, v, kv_indices=untidy), expected)


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        (np.array([[0, 1], [2, 9]]), r"kv_indices\[1, 1\] must be .* of the 9 keys.* got 9"),
        (np.array([3, -2]), r"or -1 for an unused entry; got -2"),
        (np.array([2**32]), "got 4294967296"),
        (np.uint64([2**64 - 1]), "must hold 64-bit integers"),
        ([[1], [1, 2]], "in rows of one length"),
        (np.ones(3), "must hold integers"),
        (np.ones(3, bool), "must hold integers"),
        (np.ones((2, 2, 3), int), r"must broadcast to \(B, Hkv, Sq, K\) = \(1, 1, 2, 3\)"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_bad_lists_are_refused_before_anything_is_written(lists, message):
    q, k, v = random_qkv(2, 9, heads=2, kv_heads=1)
    out = anyattn.attention(q, k, v, kv_indices=np.array([1]), out=np.empty_like(q))
    before = out.copy()
    with pytest.raises(anyattn.InputError, match=message):
        anyattn.attention(q, k, v, kv_indices=lists, out=out)
    np.testing.assert_array_equal(out, before)


def test_explain_counts_the_keys_that_are_not_listed():
    found = anyattn.explain(*random_qkv(2, 100), kv_indices=[3, 3, 50, -1])
    assert (found.kernel, found.skipped) == ("indexed", 0.98)


def test_absorbed_mla_over_chosen_keys_of_latent_pages():
    """The recipe of docs/kv-cache.md at DeepSeek's sizes, against the expanded heads."""
    heads, rank, size, rope, keys = 128, 512, 16, 64, 48
    w_k, w_v = normal((2, heads, rank, size)) / rank**0.5
    pages, table = normal((3, 16, 1, rank + rope), seed=1), [[2, 0, 1]]
    q, lists = normal((1, heads, 1, size + rope), seed=2), random_lists(30, keys)
    absorbed = np.concatenate([q[..., :size] @ w_k.swapaxes(1, 2), q[..., size:]], axis=-1)
    options = {"scale": (size + rope) ** -0.5, "kv_indices": lists}
    out = anyattn.paged_attention(absorbed, pages, pages[..., :rank], table, keys, **options) @ w_v

    latent, k_rope = np.split(pages[table[0]].reshape(1, 1, keys, -1).astype(float), [rank], -1)
    k = np.concatenate([latent @ w_k, k_rope.repeat(heads, axis=1)], axis=-1)
    assert_accurate(out, exact_attention(q, k, latent @ w_v, kv_indices=lists)[0])
