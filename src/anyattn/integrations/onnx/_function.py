"""Gives the operator's inputs and attributes their meaning in `anyattn.attention`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn._api import attention as _attention
from anyattn._call import host_arrays
from anyattn._core import checks
from anyattn._core.arrays import without_repeats
from anyattn._core.errors import InputError
from anyattn._problem.visibility import reach_rules

_PRODUCT, _CAPPED, _MASKED, _WEIGHTS = range(4)
_DOUBLE = 11
_PRECISIONS = {1: "FLOAT", 10: "FLOAT16", _DOUBLE: "DOUBLE", 16: "BFLOAT16"}
_INT64_MAX = 2**63 - 1


def attention(
    Q: Any,
    K: Any,
    V: Any,
    attn_mask: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    nonpad_kv_seqlen: Any = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int | None = None,
    scale: float | None = None,
    softcap: float | None = 0.0,
    softmax_precision: int | None = None,
    left_window_size: int | None = -1,
    right_window_size: int | None = -1,
) -> tuple[Any, Any, Any, Any]:
    """ONNX's `Attention`, with its inputs and attributes under their own names.

    Q, K and V are in host memory, as `(batch, heads, length, size)`, or as
    `(batch, length, heads * size)` with `q_num_heads` and `kv_num_heads`.

    Returns:
        `(Y, present_key, present_value, qk_matmul_output)`, as arrays of Q's kind. The last is
        None unless `qk_matmul_output_mode` is given, and nothing else is quadratic in size.
    """
    q, k, v = (host_arrays.floats(name, x) for name, x in (("Q", Q), ("K", K), ("V", V)))
    if not (q.ndim == k.ndim == v.ndim and q.ndim in (3, 4)):
        raise InputError(
            f"Q, K and V must all have 3 axes or all 4, got {q.shape}, {k.shape} and {v.shape}"
        )
    if k.dtype != q.dtype:
        raise InputError(f"K must have Q's dtype, {q.dtype}; got {k.dtype}")
    mode = qk_matmul_output_mode
    if mode is not None:
        mode = checks.whole_number("qk_matmul_output_mode", mode, 0, _WEIGHTS)
    joins_heads, dtype = q.ndim == 3, q.dtype
    q = _by_head("Q", q, "q_num_heads", q_num_heads)
    k = _by_head("K", k, "kv_num_heads", kv_num_heads)
    v = _by_head("V", v, "kv_num_heads", kv_num_heads)
    if k.shape[2] != v.shape[2]:
        raise InputError(f"K and V must have one length, got {k.shape[2]} and {v.shape[2]}")

    q_offset: Any = 0
    lengths = None
    if past_key is not None or past_value is not None:
        if past_key is None or past_value is None or nonpad_kv_seqlen is not None:
            raise InputError("past_key and past_value go together, and without nonpad_kv_seqlen")
        new = k.shape[2]
        k, v = _present("past_key", past_key, k), _present("past_value", past_value, v)
        if k.shape[2] != v.shape[2]:
            raise InputError("past_key and past_value must have one length")
        q_offset = k.shape[2] - new
    elif nonpad_kv_seqlen is not None:
        given = host_arrays.integers("nonpad_kv_seqlen", nonpad_kv_seqlen)
        lengths = checks.per_batch("nonpad_kv_seqlen", given, len(q), 0, k.shape[2])
        q_offset = lengths - q.shape[2]

    q = _widened(q, v, softmax_precision)
    options = {
        "scale": None if scale is None else checks.finite_number("scale", scale),
        "softcap": None if softcap is None else checks.finite_number("softcap", softcap) or None,
        "causal": checks.flag("is_causal", np.asarray(is_causal).tolist()),
        "window": (_bound("left", left_window_size), _bound("right", right_window_size)),
        "q_offset": q_offset,
        "kv_lengths": lengths,
        "mask": None if attn_mask is None else _mask(attn_mask),
    }
    y = _attend(q, k, v, options, dtype, joins_heads)
    with np.errstate(all="ignore"):
        scores = None if mode is None else _scores(mode, q, k, options).astype(dtype)
    return _like(Q, y), _like(Q, k), _like(Q, v), _like(Q, scores)


def _attend(
    q: NDArray[Any],
    k: NDArray[Any],
    v: NDArray[Any],
    options: dict[str, Any],
    dtype: np.dtype[Any],
    joins_heads: bool,
) -> Any:
    mask, lengths = options["mask"], options["kv_lengths"]
    if mask is not None and mask.ndim and (width := mask.shape[-1]) < k.shape[2]:
        # The keys that a short mask leaves out are hidden, so they need not be passed.
        k, v = k[:, :, :width], v[:, :, :width]
        options = options | {"kv_lengths": None if lengths is None else lengths.clip(max=width)}
    if not joins_heads:
        return _attention(q, k, v, out_dtype=dtype, **options)
    q, k, v = q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2)
    y = _attention(q, k, v, out_dtype=dtype, layout="bshd", **options)
    return y.reshape(*y.shape[:2], y.shape[2] * y.shape[3])


def _by_head(name: str, x: NDArray[Any], attribute: str, heads: Any) -> NDArray[Any]:
    """A `(batch, heads, length, size)` view."""
    if x.ndim == 4:
        if heads is not None and heads != x.shape[1]:
            raise InputError(f"{attribute} is {heads}, but {name} {x.shape} has {x.shape[1]} heads")
        return x
    if heads is None:
        raise InputError(f"{attribute} is needed when {name} has 3 axes")
    heads = checks.whole_number(attribute, heads, 1, _INT64_MAX)
    if x.shape[2] % heads:
        raise InputError(f"{attribute} must divide {name}'s hidden size {x.shape[2]}, got {heads}")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _present(name: str, given: Any, new: NDArray[Any]) -> NDArray[Any]:
    past = host_arrays.floats(name, given)
    batch, heads, _, size = new.shape
    if (*past.shape[:2], *past.shape[3:]) != (batch, heads, size) or past.dtype != new.dtype:
        raise InputError(
            f"{name} must be ({batch}, {heads}, past length, {size}) and {new.dtype}, "
            f"got {past.shape} and {past.dtype}"
        )
    return np.concatenate((past, new), axis=2)


def _widened(q: NDArray[Any], v: NDArray[Any], softmax_precision: Any) -> NDArray[Any]:
    """The core sums in float64 for such a q and in float32 otherwise, and takes no wider v."""
    if softmax_precision not in (None, *_PRECISIONS):
        choices = ", ".join(f"{code} ({name})" for code, name in _PRECISIONS.items())
        raise InputError(
            f"softmax_precision must be one of {choices}; got {checks.shown(softmax_precision)}"
        )
    if softmax_precision == _DOUBLE:
        return q.astype(np.float64, copy=False)
    return q.astype(v.dtype) if v.itemsize > q.itemsize else q


def _bound(side: str, size: Any) -> int | None:
    if size is not None:
        size = checks.whole_number(f"{side}_window_size", size, -1, _INT64_MAX)
    return None if size is None or not 0 <= size < checks.UNBOUNDED else int(size)


def _mask(attn_mask: Any) -> NDArray[Any]:
    """The operator adds an integer mask to the scores, as it does a floating one."""
    mask = host_arrays.view("attn_mask", attn_mask)
    if mask.dtype.kind not in "iu":
        return mask
    return np.broadcast_to(without_repeats(mask).astype(np.float64), mask.shape)


def _like(like: Any, result: NDArray[Any] | None) -> Any:
    if result is None or isinstance(like, np.ndarray):
        return result
    return host_arrays.result_like(like, result)


def _scores(mode: int, q: NDArray[Any], k: NDArray[Any], options: dict[str, Any]) -> NDArray[Any]:
    """`qk_matmul_output`, computed apart from Y. The core has checked the options already."""
    wide = np.float64 if q.dtype == np.float64 else np.float32
    scale, softcap = options["scale"], options["softcap"]
    k = np.repeat(k.astype(wide), q.shape[1] // max(k.shape[1], 1), axis=1)
    scores: NDArray[Any] = q.astype(wide) @ k.swapaxes(2, 3)
    scores *= 1 / math.sqrt(q.shape[3]) if scale is None else scale
    if mode >= _CAPPED and softcap:
        scores = softcap * np.tanh(scores / softcap)
    if mode >= _MASKED:
        _apply_masks(scores, options)
    if mode == _WEIGHTS:
        row_max = scores.max(axis=3, keepdims=True, initial=-np.inf)
        is_empty = row_max == -np.inf
        np.exp(scores - np.where(is_empty, 0, row_max), out=scores)
        scores /= np.where(is_empty, 1, scores.sum(axis=3, keepdims=True))
    return scores


def _apply_masks(scores: NDArray[Any], options: dict[str, Any]) -> None:
    def hide(where: NDArray[Any], part: NDArray[Any] = scores) -> None:
        np.copyto(part, -np.inf, where=where)

    mask = options["mask"]
    if mask is not None:
        covered = scores[..., : mask.shape[-1]] if mask.ndim else scores
        if mask.dtype != bool:
            covered += mask.astype(scores.dtype)
        hide(~mask if mask.dtype == bool else mask == -np.inf, covered)
        scores[..., covered.shape[3] :] = -np.inf
    rows, keys = np.arange(scores.shape[2])[:, None], np.arange(scores.shape[3])
    positions = rows + np.reshape(options["q_offset"], (-1, 1, 1, 1))
    for rule in reach_rules(keys, positions, options["causal"], options["window"]):
        hide(~rule)
    if options["kv_lengths"] is not None:
        hide(keys >= np.reshape(options["kv_lengths"], (-1, 1, 1, 1)))
