"""The warp-specialised forward kernel for Hopper."""

import numpy as np
import pytest
from backend_rules.triton import EMULATED, on_device
from optional import require
from support import assert_result, exact_attention, meaning_of, normal, random_qkv

import anyattn
from anyattn._backends import dispatch, triton

torch = require("torch")
OPTIONS = {"backend": "triton", "causal": True, "return_lse": True}
attend = on_device(anyattn.attention)


@pytest.fixture(autouse=True)
def two_multiprocessors(gpu, monkeypatch):
    """So that small calls take this kernel, and each program takes several blocks."""
    found = triton.gpu_of("cuda:0")
    if found.architecture != 90:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr(triton, "gpu_of", lambda device: found._replace(multiprocessors=2))
    dispatch.forget_plans()
    yield
    dispatch.forget_plans()


def inputs(queries, keys, size=64, dtype="float16"):
    return random_qkv(queries, keys, batch=1, heads=2, kv_heads=1, head_size=size, dtype=dtype)


def check(q, k, v, **changes):
    options = OPTIONS | changes
    assert on_device(anyattn.explain)(q, k, v, **options).kernel == "warp-specialised"
    result = attend(q, k, v, **options)
    assert_result(result, exact_attention(q, k, v, **meaning_of(options)), q.dtype, options)
    return result[0]


@pytest.mark.parametrize(("queries", "keys"), [(128, 128), (129, 513), (255, 127), (257, 1)])
def test_lengths_around_a_tile(queries, keys):
    check(*inputs(queries, keys))


# Each would take the emulated GPU several seconds to compile.
OTHER_KERNELS = [
    (128, "bfloat16", {"causal": False}),
    (256, "float16", {"window": (200, 0)}),
    (80, "float16", {"causal": False, "window": (5, 300)}),
    (192, "bfloat16", {"q_offset": -70}),
]


@pytest.mark.parametrize(("size", "dtype", "options"), OTHER_KERNELS[: 1 if EMULATED else None])
def test_head_sizes_and_windows(size, dtype, options):
    check(*inputs(300, 300 if EMULATED else 1111, size, dtype), **options)


@pytest.mark.parametrize("poisoned", [1, 2], ids=["k", "v"])
def test_a_nan_reaches_only_the_rows_that_see_it(poisoned):
    arrays = inputs(256, 256)
    arrays[poisoned][0, 0, 200, 3] = np.nan
    out = check(*arrays)
    assert np.isnan(out).any(axis=(0, 1, 3)).tolist() == [False] * 200 + [True] * 56


def test_huge_scores():
    q, k, v = inputs(128, 130)
    check(q * 3000, k * 3000, v)


def test_packed_sequences_keep_to_themselves():
    q, k, v = (normal((400, 2, 64), "float16", seed) for seed in range(3))
    v[399] = np.nan
    bounds = np.array([0, 130, 130, 400])
    out, lse = on_device(anyattn.varlen_attention)(q, k, v, bounds, bounds, **OPTIONS)
    for rows in (slice(0, 130), slice(130, 400)):
        one = [it[rows].transpose(1, 0, 2)[None] for it in (q, k, v)]
        result = out[rows].transpose(1, 0, 2)[None], lse[None, :, rows]
        assert_result(result, exact_attention(*one, causal=True), q.dtype, OPTIONS)
