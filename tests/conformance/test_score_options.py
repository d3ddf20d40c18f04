"""`softcap`, `alibi_slopes`, `bias` and `sinks`, and the order in which they apply."""

import numpy as np
import pytest
from support import normal, random_mask, random_qkv

KEYS = 600


@pytest.fixture
def qkv(queries):
    return random_qkv(queries, KEYS, batch=2, heads=4, kv_heads=2)


@pytest.mark.parametrize("softcap", [1e-20, 0.3, 1, 2.5, 50, 1e4, 1e30])
@pytest.mark.parametrize("scale", [None, -0.5, 0])
def test_softcap(check, qkv, softcap, scale):
    """A wide cap needs a tanh that keeps its relative accuracy near zero."""
    check(*qkv, softcap=softcap, scale=scale, causal=True)


def test_softcap_saturates(check, qkv):
    q, k, v = qkv
    check(np.abs(q) * 1e15, np.abs(k) * np.sign(k[..., :1]) * 1e15, v, softcap=2)


def test_softcap_keeps_a_nan(check, qkv):
    q, k, v = qkv
    q[1, 2, 3, 4] = np.nan
    out, _ = check(q, k, v, softcap=2)
    assert np.isnan(out[1, 2, 3]).all()


@pytest.mark.parametrize("shape", [(4,), (2, 4)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"q_offset": [0, 300]},
        {"kv_lengths": [KEYS, 130]},
        {"window": (9, 70)},
    ],
    ids=str,
)
def test_alibi_counts_from_the_position(check, qkv, shape, options):
    check(*qkv, alibi_slopes=np.abs(normal(shape)) / 4, **options)


def test_alibi_slopes_may_be_zero_negative_or_a_list(check, qkv):
    check(*qkv, alibi_slopes=[0, -0.01, 1, 0.5])


def test_alibi_distances_past_32_bits(check, qkv):
    check(*qkv, alibi_slopes=np.full(4, 2.0**-34), q_offset=[2**35, -(2**36)])


@pytest.mark.parametrize("axes", ["bhqk", "..qk", "b..k", ".h.k", "qk", "k", "bhq.", ""])
def test_bias_broadcasts(check, qkv, queries, axes):
    sizes = {"b": 2, "h": 4, "q": queries, "k": KEYS, ".": 1}
    check(*qkv, bias=random_mask([sizes[axis] for axis in axes], "float32"), causal=True)


def test_bias_keeps_its_axes_in_the_other_layout(check, qkv, queries):
    bias = normal((2, 4, queries, KEYS))
    check(*(x.swapaxes(1, 2) for x in qkv), bias=bias, layout="bshd")


@pytest.mark.parametrize(("mask", "bias"), [("bool", "bfloat16"), ("float32", "float32")])
def test_bias_with_a_mask(check, qkv, queries, mask, bias):
    mask, bias = random_mask((queries, KEYS), mask), random_mask((4, 1, KEYS), bias, seed=1)
    check(*qkv, mask=mask, bias=bias)


@pytest.mark.parametrize("hider", ["mask", "bias"])
@pytest.mark.parametrize("other", [np.nan, np.inf])
def test_mask_and_bias_each_hide_whatever_the_other_holds(check, qkv, hider, other):
    q, k, v = qkv
    hidden = np.arange(KEYS) % 7 == 0
    k[:, :, hidden] = v[:, :, hidden] = np.nan
    added = dict.fromkeys(["mask", "bias"], np.where(hidden, other, 0).astype(np.float32))
    added[hider] = np.where(hidden, -np.inf, 0).astype(np.float32)
    out, _ = check(q, k, v, **added)
    assert np.isfinite(out).all()


def test_a_bias_of_the_lowest_number_hides_nothing(attend, qkv, queries):
    q, k, v = qkv
    out = attend(q, k, np.ones_like(v), bias=np.full(KEYS, np.finfo(np.float32).min))
    np.testing.assert_allclose(out, 1, rtol=3e-6)


@pytest.mark.parametrize("keys", [1, 70, 512, 513, 1600])
@pytest.mark.parametrize("sinks", [[0, 3, 7, -2], [-np.inf, -1e30, 20, 1]], ids=str)
def test_a_sink_counts_once_however_the_keys_are_split(check, queries, keys, sinks):
    arrays = random_qkv(queries, keys, batch=2, heads=4, kv_heads=2)
    check(*arrays, sinks=np.array(sinks, np.float32), causal=True)


def test_sinks_for_each_batch_entry(check, qkv):
    check(*qkv, sinks=normal((2, 4)) + 6)


def test_a_sink_far_above_the_scores_takes_all_the_weight(attend, qkv):
    out, lse = attend(*qkv, sinks=np.full(4, 1e30, np.float32), return_lse=True)
    assert not out.any()
    np.testing.assert_allclose(lse, 1e30, rtol=1e-6)


@pytest.mark.parametrize("keys", [0, 9, 1100])
def test_a_row_with_only_a_sink(attend, queries, keys):
    sinks = np.array([-3, 250, -np.inf, 0], np.float32)
    arrays = random_qkv(queries, keys, heads=4, kv_heads=2)
    out, lse = attend(*arrays, sinks=sinks, kv_lengths=0, return_lse=True)
    assert not out.any()
    np.testing.assert_allclose(lse, np.broadcast_to(sinks[:, None], lse.shape), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_each_step_follows_the_one_before(check, queries, dtype):
    """No two of these commute, and none applies to the sink."""
    check(
        *random_qkv(queries, KEYS, batch=2, heads=4, kv_heads=2, dtype=dtype),
        scale=0.7,
        softcap=1.3,
        alibi_slopes=np.array([0.1, 0.02, 0.003, 0.3]),
        bias=random_mask((queries, KEYS), dtype),
        score_mod=lambda score, b, h, i, j: np.maximum(score * 1.7, -2.1),
        sinks=normal(4, dtype) + 3,
    )
