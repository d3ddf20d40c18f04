"""Causality, windows, offsets, lengths, and the positions that functions are given."""

import numpy as np
import pytest
from ragged import Ragged
from support import normal, random_qkv, rows_in_use

import anyattn
from anyattn import masks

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


def test_rows_past_q_lengths_are_zeros_whatever_they_hold(check):
    lengths = np.array([0, 1, 4, 33, 64, 129, 130])
    q, k, v = random_qkv(130, 140, batch=len(lengths), heads=2, kv_heads=1)
    q, out = np.where(rows_in_use(q.shape, lengths), q, np.nan), np.full_like(q, np.nan)
    check(q, k, v, causal=True, q_lengths=lengths, kv_lengths=lengths, sinks=normal(2), out=out)


@pytest.mark.parametrize("lengths", [0, 3, [4, 1]], ids=str)
def test_q_lengths_move_the_default_offset(check, queries, lengths):
    q, k, v = random_qkv(queries, 600, batch=2, heads=2, kv_heads=1)
    check(q, k, v, window=(300, 1), q_lengths=lengths)
    check(q, k, v, window=(300, 1), q_lengths=lengths, q_offset=[7, 400], kv_lengths=[600, 200])


@pytest.mark.parametrize("form", ["varlen", "paged", "packed and paged"])
def test_q_lengths_shorten_ragged_sequences(backend, form):
    batch = Ragged.random([3, 0, 70, 5], [50, 9, 140, 2])
    batch = batch.using(causal=True, q_lengths=[0, 0, 41, 2], backend=backend)
    batch.check_varlen() if form == "varlen" else batch.check_paged(16, form != "paged")


def test_functions_get_each_entrys_positions(backend, check, queries):
    options = {"mask_mod": lambda b, h, i, j, *, q_pos: ((q_pos - j) % 3 != 1) | (i == 0)}
    if backend != "iree":
        options["score_mod"] = lambda s, b, h, i, j, *, q_pos: s + (q_pos - j) % 5 - i % 2
    q, k, v = random_qkv(queries, 150, batch=2, heads=2, kv_heads=1)
    check(q, k, v, kv_lengths=[150, 90], **options)
    check(q, k, v, q_offset=[-3, 500], **options)


def test_ready_made_masks_follow_each_sequence(backend):
    ids = np.arange(600) // [[130], [50], [70]]
    batch = Ragged.random([1, 40, 3], [600, 300, 71]).using(backend=backend)
    positions = np.arange(40)[:, None] + np.reshape([599, 260, 68], (3, 1, 1))
    same = positions // np.reshape([130, 50, 70], (3, 1, 1)) == ids[:, None]
    expected = batch.using(mask=same[:, None], backend="reference").check_varlen()[0]
    call = batch.using(mask_mod=masks.documents(ids)).as_paged(16, packed_q=True)
    np.testing.assert_allclose(anyattn.paged_attention(**call)[0], expected, atol=3e-6)


def test_a_table_is_not_read_for_padding(attend, queries):
    """The rows past q_lengths would stand beyond the last id."""
    q, k, v = random_qkv(queries, 100, heads=2, kv_heads=1)
    out = attend(q, k, v, q_lengths=2, mask_mod=masks.documents(np.arange(100) // 99))
    np.testing.assert_allclose(out[0, :, 1], v[0, [0, 0], 99], atol=3e-6)
    assert not out[:, :, 2:].any()
