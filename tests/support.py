"""Shared by the tests: random inputs, a dense float64 oracle, and the promised accuracy.

The oracle uses no code of the package, so it can judge every back end, the reference included.
"""

import ml_dtypes
import numpy as np

import anyattn

bfloat16 = ml_dtypes.bfloat16
FLOATING = ("float64", "float32", "float16", "bfloat16")

FLOAT32_TOLERANCE = 3e-6
FLOAT64_TOLERANCE = 1e-13

_MEANING = ("scale", "causal", "window", "q_offset", "mask", "kv_lengths", "layout")


def normal(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def random_qkv(
    queries,
    keys,
    *,
    batch=1,
    heads=1,
    kv_heads=None,
    head_size=8,
    value_size=None,
    dtype="float32",
    kv_dtype=None,
    seed=0,
):
    """Unit normal q, k and v, shaped `(B, H, S, D)`."""
    kv_shape = (batch, heads if kv_heads is None else kv_heads, keys)
    return (
        normal((batch, heads, queries, head_size), dtype, (seed, 1)),
        normal((*kv_shape, head_size), kv_dtype or dtype, (seed, 2)),
        normal((*kv_shape, value_size or head_size), kv_dtype or dtype, (seed, 3)),
    )


def random_mask(shape, dtype="bool", hidden=0.3, seed=0):
    """A mask that hides a share of the keys. A floating one adds unit normals to the others."""
    keep = np.asarray(np.random.default_rng((seed, 4)).random(shape) >= hidden)
    if np.dtype(dtype) == bool:
        return keep
    return np.where(keep, normal(shape, "float64", (seed, 5)), -np.inf).astype(dtype)


def visible_keys(shape, *, causal=False, window=None, q_offset=None, mask=None, kv_lengths=None):
    """Which keys each query sees, for scores of shape `(B, H, Sq, Sk)`."""
    batch, _, queries, keys = shape
    lengths = np.broadcast_to(keys if kv_lengths is None else kv_lengths, batch).astype(np.int64)
    offsets = lengths - queries if q_offset is None else np.broadcast_to(q_offset, batch)
    positions = np.arange(queries)[:, None] + offsets.astype(np.int64).reshape(batch, 1, 1, 1)
    ahead = np.arange(keys) - positions
    left, right = window or (None, None)
    visible = np.broadcast_to(np.arange(keys) < lengths.reshape(batch, 1, 1, 1), shape).copy()
    if causal:
        visible &= ahead <= 0
    if left is not None:
        visible &= -ahead <= min(left, 2**62)
    if right is not None:
        visible &= ahead <= min(right, 2**62)
    if mask is not None:
        visible &= mask if mask.dtype == bool else mask.astype(np.float64) != -np.inf
    return visible


def exact_attention(q, k, v, *, scale=None, layout="bhsd", **hiding):
    """`(out, lse)` in float64, with all the scores in memory at once."""
    rank = q.ndim
    swap = layout == "bshd" and rank > 2
    q, k, v = (x.swapaxes(-2, -3) if swap else x for x in (q, k, v))
    q, k, v = (x.astype(np.float64)[(None,) * (4 - rank)] for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[1] // max(x.shape[1], 1), axis=1) for x in (k, v))
    visible = visible_keys((*q.shape[:3], k.shape[2]), **hiding)
    mask = hiding.get("mask")
    with np.errstate(all="ignore"):
        scores = q @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
        if mask is not None and mask.dtype != bool:
            scores += mask.astype(np.float64)
        peak = scores.max(axis=3, keepdims=True, where=visible, initial=-np.inf)
        weights = np.where(visible, np.exp(scores - peak), 0)
        total = weights.sum(axis=3, keepdims=True)
        weights /= np.where(total == 0, 1, total)
        lse = (peak + np.log(total))[..., 0]
        if np.isfinite(v).all():
            out = weights @ v
        else:  # Zero times a hidden NaN would be NaN.
            out = (weights[..., None] * v[:, :, None]).sum(axis=3, where=visible[..., None])
    out, lse = out[(0,) * (4 - rank)], lse[(0,) * (4 - rank)]
    return out.swapaxes(-2, -3) if swap else out, lse


def relative_error(actual, exact):
    """`norm(actual - exact) / norm(exact)`. Where all is zero, any difference is infinite."""
    exact = np.asarray(exact, np.float64)
    difference = np.linalg.norm(np.asarray(actual).astype(np.float64) - exact)
    with np.errstate(divide="ignore"):
        return float(difference and difference / np.linalg.norm(exact))


def tolerance(exact, dtype, q_dtype=None):
    """The relative error allowed in a result of `dtype`, for unit normal inputs."""
    wide_sums = np.dtype(dtype if q_dtype is None else q_dtype) == np.float64
    rounding = relative_error(exact.astype(dtype), exact)
    return max(2 * rounding, FLOAT64_TOLERANCE if wide_sums else FLOAT32_TOLERANCE)


def assert_accurate(out, exact, q_dtype=None):
    """`out` is as close as promised, not finite in the same places, and zero in empty rows."""
    assert out.shape == exact.shape
    wide, finite = out.astype(np.float64), np.isfinite(exact)
    np.testing.assert_array_equal(np.isfinite(wide), finite, "finite in different places")
    assert not wide[~exact.any(axis=-1)].any(), "a row that should be zero is not"
    error = relative_error(wide[finite], exact[finite])
    allowed = tolerance(exact[finite], out.dtype, q_dtype)
    assert error <= allowed, f"relative error {error:.3g}, at most {allowed:.3g} allowed"


def assert_matches_reference(q, k, v, **options):
    """Checks `attention` on NumPy arrays against the oracle, and returns what it returned."""
    meaning = {name: options[name] for name in _MEANING if name in options}
    exact, exact_lse = exact_attention(q, k, v, **meaning)
    result = anyattn.attention(q, k, v, **options)
    out, lse = result if options.get("return_lse") else (result, None)
    assert out.dtype == (q.dtype if options.get("out_dtype") is None else options["out_dtype"])
    assert_accurate(out, exact, q.dtype)
    if lse is not None:
        wide_sums = q.dtype == np.float64
        assert (lse.shape, lse.dtype) == (exact_lse.shape, "float64" if wide_sums else "float32")
        allowed = FLOAT64_TOLERANCE if wide_sums else FLOAT32_TOLERANCE
        np.testing.assert_allclose(lse, exact_lse, rtol=allowed, atol=allowed, err_msg="lse")
    return result
