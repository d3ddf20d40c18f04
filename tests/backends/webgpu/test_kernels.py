"""What is particular to these kernels, on whatever adapter the machine has."""

from functools import partial

import numpy as np
import pytest
from support import assert_accurate, assert_matches_reference, random_mask, random_qkv

import anyattn

pytestmark = pytest.mark.usefixtures("device")
check = partial(assert_matches_reference, backend="webgpu", return_lse=True)


@pytest.fixture
def rewrite(device, monkeypatch):
    """Replaces text in each kernel, in order. `$&` stands for the old text, which must occur."""
    dispatch, changes, found = device.dispatch, {}, set()

    def rewritten(kernel, *rest):
        source = kernel.source
        for old, new in changes.items():
            found.update([old] * (old in source))
            source = source.replace(old, new.replace("$&", old))
        dispatch(kernel._replace(source=source), *rest)

    monkeypatch.setattr(device, "dispatch", rewritten)
    yield changes.__setitem__
    assert found == set(changes)


@pytest.mark.parametrize("queries", [4, 15, 16, 17, 63, 64, 65, 129])
def test_lengths_around_every_tile(queries):
    for keys in (1, 3, 4, 5, 31, 32, 33, 63, 64, 65, 255, 256, 257, 513):
        check(*random_qkv(queries, keys, heads=2), causal=keys % 2 == 0)


@pytest.mark.parametrize("queries", [4, 70])
def test_an_adapter_with_no_optional_feature(limit, queries):
    dispatches = limit(float16=False, subgroups=False, int64=False, workgroup_bytes=16384)
    check(*random_qkv(queries, 150, heads=2, head_size=72, dtype="float16"), causal=True)
    assert not any(word in it.source for it, _ in dispatches for word in ("f16;", "subgroupSh"))


@pytest.mark.parametrize("queries", [4, 70])
def test_threads_may_lie_anywhere_in_a_subgroup(rewrite, queries):
    """Swaps the lowest bit of each thread's number with one that tells teams apart."""
    rewrite("place.index", "(place.index ^ (((place.index ^ (place.index >> 3)) & 1) * 9))")
    check(*random_qkv(queries, 150, heads=2))


def test_integers_past_32_bits_are_refused_where_there_are_none(limit):
    limit(int64=False)
    with pytest.raises(anyattn.UnsupportedError, match="no 64-bit integers"):
        check(*random_qkv(4, 9), mask_mod=lambda b, h, i, j: j * 2**30 > 5)


@pytest.mark.parametrize("queries", [4, 70])
def test_hidden_blocks_are_never_read(rewrite, queries):
    """Were they read, their NaN values would spread through weights of zero in the first pass."""
    rewrite("in_any_thread(!all(finite), -1)", "false")
    q, k, v = random_qkv(queries, 1024)
    v[:, :, :128] = v[:, :, 384:512] = v[:, :, 768:] = np.nan
    mask = ~np.isnan(v[0, 0, :, 0]) | (abs(np.arange(1024) - 448) > 64)
    out, _ = check(q, k, v, window=(300, 100), q_offset=500, mask=mask)
    assert np.isfinite(out).all()


@pytest.mark.parametrize("queries", [4, 70])
def test_a_hidden_nan_changes_no_bit_where_the_keys_take_several_dispatches(limit, queries):
    dispatches = limit(tiles_at_once=1)
    q, k, v = random_qkv(queries, 300)
    options = {"mask": random_mask((queries, 300)) & (np.arange(300) % 50 != 7), "v_scale": -2.0}
    clean, _ = check(q, k, v, **options)
    assert len(dispatches) > 2
    k[:, :, 7::50], v[:, :, 7::100], v[:, :, 57::100] = np.nan, np.nan, np.inf
    np.testing.assert_array_equal(check(q, k, v, **options)[0], clean)


@pytest.mark.parametrize("queries", [4, 70])
def test_exp_and_max_need_not_know_infinity_or_nan(rewrite, queries):
    """With fast maths they may return anything for these. Here they return 7."""
    rewrite("exp(x - row_max)", "exp(spoiled(x) - spoiled(row_max))")
    rewrite("max(max(x.x, x.y), max(x.z, x.w))", "select(7.0, $&, all(is_finite(bits_of(x))))")
    rewrite("const LOWEST", "fn spoiled(x: vec4f) -> vec4f { return SEVENS; }\n$&")
    rewrite("SEVENS", "select(vec4f(7), x, is_finite(bits_of(x)))")
    q, k, v = random_qkv(queries, 150, heads=3)
    k[0, 1, 149, 3], q[0, 2, 1, 0] = np.nan, np.inf
    mask = np.where(random_mask((queries, 150)), np.float32(0), -np.inf)
    mask[2], mask[3, 149] = -np.inf, 0
    out, _ = check(q, k, v, mask=mask)
    assert np.isfinite(out[0, 0]).all()
    assert np.isnan(out[0, 1, 3]).all()


def test_new_lengths_and_values_need_no_new_kernel(limit):
    dispatches = limit()
    for keys in (5, 64, 333, 2001):
        options = {"mask": random_mask((4, keys)), "window": (keys, 1), "scale": 2 / keys}
        check(*random_qkv(4, keys, batch=keys % 3 + 1), **options)
    assert len({kernel for kernel, _ in dispatches}) == 2
    assert dispatches[-2][1][2] > 1, "a long cache is split"


@pytest.mark.parametrize("queries", [2, 40])
def test_dropout_has_the_pattern_of_every_back_end(queries):
    arrays = random_qkv(queries, 300, batch=2, heads=4, kv_heads=2)
    call = partial(anyattn.attention, *arrays, dropout_p=0.3, seed=2**63 + 5, causal=True)
    assert_accurate(call(backend="webgpu"), call(backend="reference").astype(np.float64))


def test_quotients_do_not_depend_on_the_drivers_rounding(rewrite):
    """The driver is made to divide as badly as WGSL allows: two units too low or too high."""
    sloppy = "let rough = bitcast<vec4f>(bitcast<vec4i>(a / b) + vec4i(-2, 2, -1, -2));"
    rewrite("let rough = a / b;", sloppy)
    q, k, v = random_qkv(4, 999, heads=3)

    def mask_mod(b, h, i, j):
        value, divisor = (x.astype(np.float32) for x in (j + 1, 4 * h + i + 37))
        return np.floor(value / divisor) % 2 == 0

    check(q, k, v, mask_mod=mask_mod)
