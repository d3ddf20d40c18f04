"""What a result's bits must not depend on."""

import numpy as np
import pytest
from support import assert_matches_reference, random_mask, random_qkv, visible_keys, with_offset

import anyattn

KEYS = 1300  # Several tiles, and several splits.


@pytest.fixture
def inputs(queries):
    return random_qkv(queries, KEYS, batch=3, heads=4, kv_heads=2)


@pytest.fixture(params=["plain", "causal", "window", "bool mask", "float mask"])
def options(request, queries):
    shape = (queries, KEYS)
    return {
        "plain": {},
        "causal": {"causal": True},
        "window": {"window": (601, 2)},
        "bool mask": {"mask": random_mask(shape)},
        "float mask": {"mask": random_mask(shape, "float32"), "causal": True},
    }[request.param]


def attend(*inputs, **options):
    """The bits of each row's output, followed by those of its log-sum-exp."""
    out, lse = anyattn.attention(*inputs, return_lse=True, **options)
    return np.concatenate([out, lse[..., None]], axis=-1).view("uint32")


def test_run_and_thread_count(inputs, options):
    anyattn.set_num_threads(1)
    assert_matches_reference(*inputs, **options)
    expected = attend(*inputs, **options)
    for threads in (1, 2, 3, 8):
        anyattn.set_num_threads(threads)
        assert anyattn.explain(*inputs, **options).threads >= min(threads, 3)
        for _ in range(3):
            np.testing.assert_array_equal(attend(*inputs, **options), expected)


def test_other_batch_entries_and_heads(inputs, options):
    q, k, v = inputs
    alone = attend(q[1:2, 2:], k[1:2, 1:], v[1:2, 1:], **options)
    np.testing.assert_array_equal(attend(q, k, v, **options)[1:2, 2:], alone)
    for array in inputs:
        array[0], array[2] = np.nan, np.inf
    np.testing.assert_array_equal(attend(q, k, v, **options)[1:2, 2:], alone)


@pytest.mark.parametrize("length", [1, 100, 512, 777, 1024, 1025])
def test_padding_after_the_keys(inputs, options, length):
    q, k, v = inputs
    cut = options | {"mask": options["mask"][:, :length]} if "mask" in options else options
    alone = attend(q[1], k[1, :, :length], v[1, :, :length], **cut)
    padded = attend(q, k, v, **with_offset(options | {"kv_lengths": [KEYS, length, 0]}, q.shape[2]))
    np.testing.assert_array_equal(padded[1], alone)


def test_block_q(options, queries):
    inputs = random_qkv(queries, KEYS, heads=2, kv_heads=1)
    expected = attend(*inputs, **options)
    for block_q in (1, 7, 24, 100, 4096):
        tiles = anyattn.Tiles(block_q=block_q)
        np.testing.assert_array_equal(attend(*inputs, tiles=tiles, **options), expected)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf, 3e38])
def test_hidden_keys_and_values(inputs, options, queries, poison):
    """The poisoned keys are all that the first query does not see, though others may."""
    q, k, v = inputs
    options = with_offset(options | {"kv_lengths": [KEYS, 777, 5]}, queries)
    expected = attend(q, k, v, **options)[:, :, 0]
    hidden = ~visible_keys((3, 2, queries, KEYS), **options)[:, :, 0]
    k[hidden], v[hidden] = poison, poison
    np.testing.assert_array_equal(attend(q, k, v, **options)[:, :, 0], expected)
