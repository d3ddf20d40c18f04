"""Causality, windows, offsets and key lengths."""

import numpy as np
import pytest
from support import random_qkv

FAR = 2**60


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "window",
    [
        *[(0, 0), (1, 0), (0, 1), (3, 5), (63, 0), (64, 64), (129, 7), (512, 0)],
        *[(None, 0), (0, None), (None, 9), (70, None), (None, None)],
        *[(2**31 - 1, 2**31), (2**32 + 1, 2**32), (2**63 - 1, 2**63 - 1), (10**30, 1)],
    ],
    ids=str,
)
def test_windows(check, queries, window, causal):
    q, k, v = random_qkv(queries, 700, batch=3, heads=2, kv_heads=1)
    check(q, k, v, window=window, causal=causal)
    check(q, k, v, window=window, causal=causal, q_offset=[-2, 510, 698])


@pytest.mark.parametrize("options", [{"causal": True}, {"window": (20, 2)}], ids=str)
def test_every_offset_across_the_keys(check, queries, options):
    offsets = np.arange(-queries - 3, 160)
    q, k, v = random_qkv(queries, 135, batch=len(offsets))
    check(q, k, v, q_offset=offsets, **options)


@pytest.mark.parametrize("offset", [2**24 + 1, 2**31 - 2, 2**31, 2**32 + 5, 2**53 + 1, FAR])
def test_extreme_offsets(check, queries, offset):
    q, k, v = random_qkv(queries, 150, batch=2)
    offsets = [offset, -offset]
    check(q, k, v, q_offset=offsets)
    check(q, k, v, q_offset=offsets, causal=True)
    check(q, k, v, q_offset=offsets, window=(100, 100))
    # Windows that reach back into the keys from far away, so every bit of the sum matters.
    out, _ = check(q, k, v, q_offset=offsets, window=(offset - 60, offset + 60))
    assert out.any(axis=3).all()


def test_widest_window_at_the_farthest_offset(check, queries):
    q, k, v = random_qkv(queries, 150, batch=2)
    check(q, k, v, q_offset=[FAR, -FAR], window=(2 * FAR - 1, 2 * FAR - 1))


@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"window": (33, 1)}, {"causal": True, "q_offset": 60}],
    ids=str,
)
def test_each_entry_has_its_own_length(check, queries, options):
    lengths = [0, 1, 3, 4, 31, 32, 33, 63, 64, 65, 127, 128, 129, 511, 512, 513, 1025, 1100]
    q, k, v = random_qkv(queries, 1100, batch=len(lengths), heads=2, kv_heads=1)
    check(q, k, v, kv_lengths=lengths, **options)


def test_offsets_and_lengths_together(check, queries):
    q, k, v = random_qkv(queries, 600, batch=4, heads=2)
    check(q, k, v, window=(90, 0), kv_lengths=[600, 0, 130, 513], q_offset=[5, 5, 200, 511])


def test_lengths_and_offsets_may_change_between_equal_calls(check, queries):
    q, k, v = random_qkv(queries, 600, batch=2)
    for lengths, offsets in [([600, 3], None), (None, [0, 520]), ([9, 550], 7), (None, None)]:
        check(q, k, v, causal=True, kv_lengths=lengths, q_offset=offsets)


def test_decoding_one_token_at_a_time_equals_one_causal_call(attend):
    q, k, v = random_qkv(70, 70, heads=2)
    steps = [attend(q[:, :, i : i + 1], k, v, kv_lengths=i + 1, causal=True) for i in range(70)]
    np.testing.assert_allclose(np.concatenate(steps, 2), attend(q, k, v, causal=True), atol=3e-6)
