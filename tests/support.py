"""Shared by the tests: random inputs, a dense float64 oracle, and the promised accuracy.

The oracle uses no code of the package, so it can judge every back end, the reference included. It
asks the package only which scores a seed drops.
"""

import inspect
from functools import partial

import ml_dtypes
import numpy as np

import anyattn

bfloat16 = ml_dtypes.bfloat16
FLOATING = ("float64", "float32", "float16", "bfloat16")
FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2")
QUANTISED = ("int8", "int32", *FLOAT8)

FLOAT32_TOLERANCE = 3e-6
FLOAT64_TOLERANCE = 1e-13

_WITHOUT_MEANING = ("out", "out_dtype", "return_lse", "backend", "tiles", "validate")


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


def random_stored(shape, dtype, scale_shape=None, seed=0):
    """`(stored, scale)` whose product is roughly unit normal. No `scale_shape` gives a number."""
    spread = {"int8": 30, "int32": 1e8, **dict.fromkeys(FLOAT8, 20)}.get(dtype, 3)
    stored = (normal(shape, "float64", (seed, 6)).clip(-4, 4) * spread).astype(dtype)
    scale = np.random.default_rng((seed, 7)).uniform(0.4, 1.2, scale_shape) / spread
    return stored, scale if scale_shape is None else scale.astype(np.float32)


def index_grids(shape):
    """`b, h, q_idx, kv_idx` for scores of shape `(B, H, Sq, Sk)`."""
    return np.indices(shape, np.int64, sparse=True)


def query_positions(shape, q_offset=None, kv_lengths=None, q_lengths=None):
    """`p`, shaped `(B, 1, Sq, 1)`."""
    batch, _, queries, keys = shape
    lengths = np.broadcast_to(keys if kv_lengths is None else kv_lengths, batch).astype(np.int64)
    in_use = np.broadcast_to(queries if q_lengths is None else q_lengths, batch).astype(np.int64)
    offsets = lengths - in_use if q_offset is None else np.broadcast_to(q_offset, batch)
    return np.arange(queries)[:, None] + offsets.astype(np.int64).reshape(batch, 1, 1, 1)


def placing_of(options):
    return {name: options.get(name) for name in ("q_offset", "kv_lengths", "q_lengths")}


def with_offset(options, queries):
    """Spells out the default `q_offset` if there are fewer keys than queries, as calls must."""
    q_offset, kv_lengths, q_lengths = placing_of(options).values()
    if kv_lengths is None or q_offset is not None or q_lengths is not None:
        return options
    keys = np.asarray(kv_lengths).astype(np.int64)
    is_short = ((keys > 0) & (keys < queries)).any()
    return options | {"q_offset": (keys - queries).tolist()} if is_short else options


def keys_ahead(shape, q_offset=None, kv_lengths=None, q_lengths=None):
    """`j - p`, shaped `(B, 1, Sq, Sk)`."""
    return np.arange(shape[3]) - query_positions(shape, q_offset, kv_lengths, q_lengths)


def rows_in_use(shape, q_lengths=None):
    """Broadcasts to `(B, H, Sq, 1)`."""
    in_use = shape[2] if q_lengths is None else q_lengths
    return np.arange(shape[2])[:, None] < np.reshape(in_use, (-1, 1, 1, 1))


def at_positions(function, positions):
    """`function`, given `q_pos` if it has such a parameter."""
    takes_them = "q_pos" in inspect.signature(function).parameters
    return partial(function, q_pos=positions) if takes_them else function


def listed_keys(shape, kv_indices):
    """Which keys are in each query's list, for scores of shape `(B, H, Sq, Sk)`."""
    lists = np.array(kv_indices, ndmin=4)
    listed = (lists[..., None] == np.arange(shape[3])).any(axis=3)
    return listed.repeat(shape[1] // max(lists.shape[1], 1), axis=1)


def visible_keys(
    shape, *, causal=False, window=None, mask=None, mask_mod=None, kv_indices=None, **placing
):
    """Which keys each query sees, for scores of shape `(B, H, Sq, Sk)`."""
    ahead, kv_lengths = keys_ahead(shape, **placing), placing.get("kv_lengths")
    left, right = window or (None, None)
    visible = np.ones(shape, bool) & rows_in_use(shape, placing.get("q_lengths"))
    if kv_lengths is not None:
        visible &= np.arange(shape[3]) < np.reshape(kv_lengths, (-1, 1, 1, 1))
    if kv_indices is not None:
        visible &= listed_keys(shape, kv_indices)
    if causal:
        visible &= ahead <= 0
    if left is not None:
        visible &= -ahead <= min(left, 2**62)
    if right is not None:
        visible &= ahead <= min(right, 2**62)
    if mask is not None:
        visible &= mask if mask.dtype == bool else mask.astype(np.float64) != -np.inf
    if mask_mod is not None:
        mask_mod = at_positions(mask_mod, query_positions(shape, **placing))
        with np.errstate(all="ignore"):
            visible &= mask_mod(*index_grids(shape))
    return visible


def real_values(stored, scale=None):
    with np.errstate(all="ignore"):
        wide = np.asarray(stored).astype(np.float64)
        return wide if scale is None else wide * real_values(scale)


def kept(shape, dropout_p, seed):
    """Which of `(B, H, Sq, Sk)` scores survive, read off the reference back end."""
    *rows, keys = shape
    q, k = np.zeros((*rows, 1)), np.zeros((*rows[:2], keys, 1))
    if not (q.size and keys):
        return np.ones(shape, bool)
    one_hot = np.broadcast_to(np.eye(keys), (*rows[:2], keys, keys))
    return anyattn.attention(q, k, one_hot, dropout_p=dropout_p, seed=seed, backend="reference") > 0


def exact_attention(
    q,
    k,
    v,
    *,
    scale=None,
    softcap=None,
    alibi_slopes=None,
    bias=None,
    score_mod=None,
    sinks=None,
    q_scale=None,
    k_scale=None,
    v_scale=None,
    layout="bhsd",
    dropout_p=0.0,
    seed=None,
    **hiding,
):
    """`(out, lse)` in float64, with all the scores in memory at once."""
    rank = q.ndim
    swap = layout == "bshd" and rank > 2
    q, k, v = real_values(q, q_scale), real_values(k, k_scale), real_values(v, v_scale)
    q, k, v = ((x.swapaxes(-2, -3) if swap else x)[(None,) * (4 - rank)] for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[1] // max(x.shape[1], 1), axis=1) for x in (k, v))
    shape = (*q.shape[:3], k.shape[2])
    visible = visible_keys(shape, **hiding)
    with np.errstate(all="ignore"):
        scores = q @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
        if softcap is not None:
            scores = softcap * np.tanh(scores / softcap)
        if alibi_slopes is not None:
            ahead = keys_ahead(shape, **placing_of(hiding))
            scores -= real_values(alibi_slopes)[..., None, None] * np.abs(ahead)
        for added in (bias, hiding.get("mask")):
            if added is not None and added.dtype != bool:
                scores += real_values(added)
                visible &= real_values(added) != -np.inf
        if score_mod is not None:
            score_mod = at_positions(score_mod, query_positions(shape, **placing_of(hiding)))
            scores = np.broadcast_to(real_values(score_mod(scores, *index_grids(shape))), shape)
            visible &= scores != -np.inf
        if sinks is not None:  # One more key, which every row sees and whose value is zero.
            column = (*shape[:3], 1)
            scores = np.append(
                scores, np.broadcast_to(real_values(sinks)[..., None, None], column), 3
            )
            in_use = rows_in_use(shape, hiding.get("q_lengths"))
            visible = np.append(visible, (scores[..., -1:] != -np.inf) & in_use, 3)
            v = np.pad(v, [(0, 0), (0, 0), (0, 1), (0, 0)])
        peak = scores.max(axis=3, keepdims=True, where=visible, initial=-np.inf)
        weights = np.where(visible, np.exp(scores - peak), 0)
        total = weights.sum(axis=3, keepdims=True)
        weights /= np.where(total == 0, 1, total)
        lse = (peak + np.log(total))[..., 0]
        if dropout_p:
            weights[..., : shape[3]] *= kept(shape, dropout_p, seed) / (1 - dropout_p)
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


def tolerance(exact, dtype, q_dtype=None, slack=1):
    """The relative error allowed in a result of `dtype`, for unit normal inputs."""
    wide_sums = np.dtype(dtype if q_dtype is None else q_dtype) == np.float64
    rounding = relative_error(exact.astype(dtype), exact)
    return max(2 * rounding, slack * (FLOAT64_TOLERANCE if wide_sums else FLOAT32_TOLERANCE))


def assert_accurate(out, exact, q_dtype=None, slack=1):
    """`out` is as close as promised, not finite in the same places, and zero in empty rows."""
    assert out.shape == exact.shape
    wide, finite = out.astype(np.float64), np.isfinite(exact)
    np.testing.assert_array_equal(np.isfinite(wide), finite, "finite in different places")
    assert not wide[~exact.any(axis=-1)].any(), "a row that should be zero is not"
    error = relative_error(wide[finite], exact[finite])
    allowed = tolerance(exact[finite], out.dtype, q_dtype, slack)
    assert error <= allowed, f"relative error {error:.3g}, at most {allowed:.3g} allowed"


def meaning_of(options):
    return {name: value for name, value in options.items() if name not in _WITHOUT_MEANING}


def assert_result(result, exact, q_dtype, options):
    """Checks what a call with `options` returned against the oracle's `(out, lse)`."""
    out, lse = result if options.get("return_lse") else (result, None)
    exact_out, exact_lse = exact
    natural = "float32" if q_dtype.name in QUANTISED else q_dtype
    assert out.dtype == (natural if options.get("out_dtype") is None else options["out_dtype"])
    slack = 1
    if options.get("alibi_slopes") is not None or options.get("score_mod") is not None:
        # These can move scores far from zero, and a score's rounding error grows with its size.
        slack = np.abs(exact_lse).max(where=np.isfinite(exact_lse), initial=10) / 10
    assert_accurate(out, exact_out, q_dtype, slack)
    if lse is not None:
        wide_sums = q_dtype == np.float64
        assert (lse.shape, lse.dtype) == (exact_lse.shape, "float64" if wide_sums else "float32")
        allowed = FLOAT64_TOLERANCE if wide_sums else FLOAT32_TOLERANCE
        np.testing.assert_allclose(lse, exact_lse, rtol=allowed, atol=allowed, err_msg="lse")


def assert_matches_reference(q, k, v, **options):
    """Checks `attention` on NumPy arrays against the oracle, and returns what it returned."""
    exact = exact_attention(q, k, v, **meaning_of(options))
    result = anyattn.attention(q, k, v, **with_offset(options, exact[1].shape[-1]))
    assert_result(result, exact, q.dtype, options)
    return result
