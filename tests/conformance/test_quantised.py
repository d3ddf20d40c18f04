"""Quantised storage, and scales on any dtype."""

import numpy as np
import pytest
from support import (
    FLOAT8,
    QUANTISED,
    normal,
    random_qkv,
    random_stored,
    real_values,
    relative_error,
)

import anyattn

KEYS = 600


def stored_call(queries, dtypes, per="token", head_size=8, keys=KEYS):
    call = {}
    sizes = [(4, queries), (2, keys), (2, keys)]
    for seed, (name, dtype, (heads, length)) in enumerate(zip("qkv", dtypes, sizes, strict=True)):
        scale_shape = {
            "tensor": None,
            "entry": (2, 1, 1, 1),
            "head": (heads, 1, 1),
            "position": (length, 1),
            "token": (2, heads, length, 1),
        }[per]
        shape = (2, heads, length, head_size)
        call[name], call[f"{name}_scale"] = random_stored(shape, dtype, scale_shape, seed)
    return call


@pytest.mark.parametrize("dtype", [*QUANTISED, "float32"])
@pytest.mark.parametrize("per", ["tensor", "token"])
def test_every_dtype(check, queries, dtype, per):
    check(**stored_call(queries, [dtype] * 3, per), causal=True)


@pytest.mark.parametrize("per", ["entry", "head", "position"])
def test_scales_broadcast(check, queries, per):
    check(**stored_call(queries, ["int8"] * 3, per), kv_lengths=[KEYS, 77])


@pytest.mark.parametrize(
    "dtypes",
    [
        ("float32", "int8", "int8"),
        ("bfloat16", "float8_e4m3fn", "float8_e5m2"),
        ("float16", "int8", "float16"),
        ("float64", "float8_e4m3fnuz", "int32"),
    ],
    ids="-".join,
)
def test_a_floating_q_over_a_quantised_cache(check, queries, dtypes):
    check(**stored_call(queries, dtypes, head_size=35), causal=True)


@pytest.mark.parametrize("name", ["q_scale", "k_scale", "v_scale"])
def test_one_scale_alone(check, queries, name):
    scale = stored_call(queries, ["float32"] * 3)[name] * 3
    check(*random_qkv(queries, KEYS, batch=2, heads=4, kv_heads=2), **{name: scale})


def test_no_scale_means_one(check, queries):
    call = stored_call(queries, ["int8"] * 3)
    check(call["q"], call["k"], call["v"], scale=3e-4)


def test_scales_follow_the_layout(check, queries):
    call = stored_call(queries, ["int8"] * 3)
    check(**{name: x.swapaxes(1, 2) for name, x in call.items()}, layout="bshd", causal=True)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_scales_of_other_dtypes_and_strides(check, queries, dtype):
    call = stored_call(queries, ["int8"] * 3)
    for name in ("q_scale", "k_scale", "v_scale"):
        call[name] = np.repeat(call[name].astype(dtype), 2, axis=2)[:, :, ::-2]
    check(**call)


@pytest.mark.parametrize("name", ["q_scale", "k_scale", "v_scale"])
def test_scales_may_be_zero_or_negative(check, queries, name):
    call = stored_call(queries, ["int8"] * 3)
    call[name] *= np.resize(np.float32([1, 0, -1]), call[name].shape)
    check(**call, causal=True)
    for number in (0, -0.02):
        check(**stored_call(queries, ["int8"] * 3, "tensor") | {name: number}, causal=True)


@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_scale_that_is_not_finite_counts_only_where_its_key_is_visible(
    check, queries, name, poison
):
    call = stored_call(queries, ["int8"] * 3)
    call[name][:, :, 550:] = poison
    out, _ = check(**call, kv_lengths=550)
    assert np.isfinite(out).all()
    call[name][:, :, 550] = np.nan
    out, _ = check(**call, causal=True, q_offset=551 - queries)
    assert np.isnan(out).any(axis=(0, 1, 3)).tolist() == [False] * (queries - 1) + [True]


@pytest.mark.parametrize("dtype", FLOAT8)
def test_a_hidden_float8_nan(check, queries, dtype):
    call = stored_call(queries, [dtype] * 3)
    call["k"][:, :, 551:] = call["v"][:, :, 550:] = np.nan
    out, _ = check(**call, causal=True, q_offset=551 - queries)
    assert np.isfinite(out[:, :, :-1]).all()


@pytest.mark.parametrize("dtype", ["int8", *FLOAT8])
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_every_bit_pattern_in_every_column(attend, queries, name, dtype):
    """With a single key, the result is v and the log-sum-exp is the score."""
    patterns = np.repeat(np.arange(256, dtype=np.uint8).view(dtype), 8)
    one_hot = np.tile(np.eye(8), (256, 1))[:, None].astype(dtype)
    arrays = dict.fromkeys("qkv", one_hot)
    arrays[name] = np.where(one_hot != 0, patterns[:, None, None], one_hot)
    arrays["q"] = np.repeat(arrays["q"], queries, axis=1)
    out, lse = attend(**arrays, scale=1, return_lse=True)
    result, stored = (out, arrays["v"]) if name == "v" else (lse, patterns[:, None])
    exact = np.broadcast_to(real_values(stored), result.shape)
    infinite = np.isinf(exact)
    np.testing.assert_allclose(result[~infinite], exact[~infinite], rtol=1e-6)
    assert not np.isfinite(result[infinite]).any()


@pytest.mark.parametrize("dtype", ["int8", "int32"])
def test_products_of_the_extreme_integers_do_not_wrap(check, queries, dtype):
    limits = np.iinfo(dtype)
    extremes = [
        np.where(x > 0, limits.max, limits.min).astype(dtype) for x in random_qkv(queries, KEYS)
    ]
    check(*extremes, **dict.fromkeys(["q_scale", "k_scale", "v_scale"], 1 / limits.max))


def test_out_dtype_of_a_quantised_q(check, queries):
    check(**stored_call(queries, ["int8"] * 3), out_dtype="bfloat16")


def test_three_scalar_scales_around_a_4096_square(attend):
    """`v_scale * softmax(0.125 * q_scale * k_scale * q k^T) v`, with scales of rank 0."""
    q, k, v = (normal((1, 1, 4096, 64), seed=seed) for seed in range(3))
    q_scale, k_scale, v_scale = (np.array(x, np.float32) for x in (0.8, 1.3, 2.5))
    out = attend(q, k, v, scale=0.125, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)
    for rows in np.split(np.arange(4096), 8):
        scores = real_values(q[0, 0, rows]) @ real_values(k[0, 0]).T
        weights = np.exp(0.125 * float(q_scale) * float(k_scale) * scores)
        exact = float(v_scale) * (weights / weights.sum(1, keepdims=True)) @ real_values(v[0, 0])
        assert relative_error(out[0, 0, rows], exact) <= 3e-6


@pytest.mark.parametrize("names", ["kv", "k", "v"])
def test_scales_for_each_channel(check, queries, names):
    """A per-token call comes first, whose kernel must not be taken for this one."""
    call = stored_call(queries, ["float32", "int8", "int8"], head_size=35, keys=70)
    check(**call)
    for seed, name in enumerate(names):
        call[f"{name}_scale"] = normal((2, 2, 1, 35), seed=seed) / 30
    check(**call, causal=True, kv_lengths=[70, 0])


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("k_scale", (9, 8), "must have 1 along the tokens"),
        ("v_scale", (4,), "v's shape with a last axis of 1"),
        ("q_scale", (8,), "q's shape with a last axis of 1"),
    ],
)
def test_other_scales_along_the_channels_are_refused(name, shape, message):
    with pytest.raises(anyattn.InputError, match=message):
        anyattn.attention(*random_qkv(2, 9), **{name: np.ones(shape)})
