"""The promised error bounds, for every dtype and up to the longest promised cache."""

import numpy as np
import pytest
from support import FLOATING, exact_attention, random_qkv, relative_error

import anyattn


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", FLOATING)
def test_every_dtype(check, queries, dtype, causal):
    q, k, v = random_qkv(queries, 2100, heads=2, kv_heads=1, head_size=64, dtype=dtype)
    check(q, k, v, causal=causal)


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_odd_head_sizes_in_other_dtypes(check, queries, dtype):
    q, k, v = random_qkv(queries, 133, heads=2, head_size=19, value_size=35, dtype=dtype)
    check(q, k, v, causal=True)


@pytest.mark.parametrize("rows", [4, 32], ids=["decode", "prefill"])
def test_128k_keys(check, rows):
    check(*random_qkv(rows, 128 * 1024, head_size=64))


@pytest.mark.parametrize(
    "dtypes",
    [
        ("float32", "float16", "float16"),
        ("float32", "bfloat16", "float32"),
        ("float32", "float32", "bfloat16"),
        ("float16", "bfloat16", "float16"),
        ("float64", "float32", "bfloat16"),
        ("float64", "float16", "float32"),
    ],
    ids="-".join,
)
def test_k_and_v_in_their_own_dtypes(check, queries, dtypes):
    arrays = random_qkv(queries, 200, heads=2, dtype="float64")
    check(*(x.astype(dtype) for x, dtype in zip(arrays, dtypes, strict=True)), causal=True)


@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [
        ("float16", "float32"),
        ("bfloat16", "float32"),
        ("float32", "float16"),
        ("float32", "bfloat16"),
        ("float32", "float64"),
        ("float64", "float32"),
        ("float64", "bfloat16"),
    ],
)
def test_out_dtype(check, queries, dtype, out_dtype):
    check(*random_qkv(queries, 600, heads=2, dtype=dtype), out_dtype=out_dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_results_are_rounded_to_nearest(backend, attend, queries, dtype):
    """Truncation stays within about twice the rounding error, so the bound alone would miss it."""
    q, k, v = random_qkv(queries, 200, heads=4, head_size=64, dtype=dtype)
    exact, out = exact_attention(q, k, v)[0], attend(q, k, v)
    growth = np.abs(out.astype("float64")) - np.abs(exact)
    assert abs(growth.mean()) < 0.2 * np.abs(growth).mean()
    # Products in bfloat16 round the weights too.
    if "products" not in anyattn.explain(q, k, v, backend=backend).details:
        assert (out == exact.astype(dtype)).mean() > 0.95


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_passes_through_a_single_key(attend, queries, dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        size = np.abs(values.astype(np.float64))
    # Sums may flush what is denormal in float32, which float16's denormals are not.
    v = values[(size >= np.finfo(np.float32).tiny) & (size < np.inf)]
    v = np.resize(v, (1024, 1, 64))
    q, k = np.zeros((1024, queries, 64), dtype), np.zeros((1024, 1, 64), dtype)
    assert (attend(q, k, v) == v).all()


@pytest.mark.parametrize("scale", [1e-30, 0.01, 1, -0.35])
def test_scales(check, queries, scale):
    check(*random_qkv(queries, 600, heads=2), scale=scale, causal=True)


@pytest.mark.parametrize("direction", [1, -1], ids=["rising", "falling"])
def test_scores_that_move_with_every_key(check, queries, direction):
    """Rising scores rescale the running sums in every tile; falling ones never do."""
    q, k, v = random_qkv(queries, 2100)
    q[..., 0], k[..., 0] = 1, direction * np.linspace(-20, 20, 2100)
    check(q, k, v)


@pytest.mark.parametrize("key", [0, 511, 512, 1099])
def test_one_key_far_above_the_rest(attend, queries, key):
    q, k, v = random_qkv(queries, 1100)
    q[..., 0], k[0, 0, key, 0] = 1, 1e4
    assert relative_error(attend(q, k, v), np.broadcast_to(v[0, 0, key], q.shape)) <= 3e-6


def test_float64_keeps_its_range(check, queries):
    q, k, v = random_qkv(queries, 200, dtype="float64")
    check(q * 1e100, k * 1e100, v * 1e100, scale=1e-200)


def test_lse_merges_results_over_separate_keys(attend, queries):
    q, k, v = random_qkv(queries, 900, heads=2)
    (first, first_lse), (second, second_lse) = (
        attend(q, k[:, :, part], v[:, :, part], return_lse=True)
        for part in (slice(333), slice(333, None))
    )
    share = 1 / (1 + np.exp(second_lse - first_lse.astype(np.float64)))[..., None]
    assert relative_error(share * first + (1 - share) * second, attend(q, k, v)) <= 3e-6
