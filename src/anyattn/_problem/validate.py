"""Turns a request into a problem, or says what is wrong with it."""

from __future__ import annotations

import math
from typing import Any

from anyattn._core import checks
from anyattn._core.arrays import Array, Form, overlap
from anyattn._core.dtypes import (
    BOOL,
    FLOAT32,
    FLOATING,
    FLOATING_NAMES,
    INT32,
    INT64,
    QUANTISED,
    DType,
    sum_dtype,
)
from anyattn._core.errors import InputError
from anyattn._problem.model import Problem, is_ragged
from anyattn._problem.options import (
    FLOAT_ARRAYS,
    FUNCTIONS,
    OPTIONS,
    READ_IN_PLACE,
    Arguments,
    Kind,
    names_of,
)
from anyattn._problem.shapes import as_bhsd, broadcast, broadcast_to_scores, lse_shape_of

_AXES = {"bhsd": "(B, H, S, D), (H, S, D) or (S, D)", "bshd": "(B, S, H, D), (S, H, D) or (S, D)"}
LARGEST_FLOAT32_SCALE = 1e38


def validate(request: Arguments, training: bool = False) -> Problem:
    _check_tables(request)
    _check_ranks(request)
    _check_dtypes(request)
    _check_devices(request)
    q, k, v = (as_bhsd(getattr(request, name), _layout(request, name)) for name in "qkv")
    _check_shapes(request, q, k, v)
    out = _result_form(request)
    batch, queries, keys = _sizes(request, q, k)
    scores = (batch, q.shape[1], queries, keys)
    forms = {name: _shaped(request, name, scores) for name in _given(request, *FLOAT_ARRAYS)}
    for name, form in _given(request, Kind.INDICES).items():
        lists = (batch, k.shape[1], queries, (1, *form.shape)[-1])
        forms[name] = broadcast_to_scores(
            name, form, lists, cut=is_ragged(request), axes="(B, Hkv, Sq, K)"
        )
    return Problem(
        q=q,
        k=k,
        v=v,
        out=as_bhsd(out, request.layout),
        options=request._replace(q=q, k=k, v=v, **forms),
        scale=_scale(request),
        causal=request.causal,
        window=request.window or (None, None),
        out_shape=out.shape,
        lse_shape=lse_shape_of(out.shape, request.layout) if request.return_lse else None,
        batch=batch,
        queries=queries,
        keys=keys,
        training=training,
    )


def check_separate(out: Array, inputs: Arguments) -> None:
    """Keeps a caller's `out` away from the inputs, which are never written."""
    arrays = [(name, it) for name, it in zip(OPTIONS, inputs, strict=True) if type(it) is Array]
    for name in FUNCTIONS:
        if function := getattr(inputs, name):
            arrays += ((f"a table of {name}", table) for table in function.tables)
    for name, array in arrays:
        if overlap(out, array):
            raise InputError(f"out overlaps {name} in memory; pass a separate array")


def _given(request: Arguments, *kinds: Kind) -> dict[str, Any]:
    return {name: it for name in names_of(*kinds) if (it := getattr(request, name)) is not None}


def _shaped(request: Arguments, name: str, scores: tuple[int, ...]) -> Form:
    """An array of floats, broadcast by the rule of its kind."""
    form, option = getattr(request, name), OPTIONS[name]
    if option.kind == Kind.SCORES:
        return broadcast_to_scores(name, form, scores, cut=is_ragged(request))
    if option.kind == Kind.SCALE:
        return _shaped_scale(request, name)
    assert option.kind == Kind.PER_HEAD
    if form.shape[-1:] != scores[1:2]:
        raise InputError(
            f"{name} must have one number for each of q's {scores[1]} heads, "
            f"shaped (H,) or (B, H); got shape {form.shape}"
        )
    return broadcast(name, form, "(B, H)", scores[:2])


def _shaped_scale(request: Arguments, name: str) -> Form:
    form, option = getattr(request, name), OPTIONS[name]
    *rows, channels = getattr(request, option.of).shape
    layout = _layout(request, option.of)
    if not (option.per_channel and channels > 1 and form.shape[-1:] == (channels,)):
        axes = f"{option.of}'s shape with a last axis of 1"
        return as_bhsd(broadcast(name, form, axes, (*rows, 1)), layout)
    shaped = broadcast(name, form, f"{option.of}'s shape", (*rows, channels))
    given = (1,) * (len(shaped.shape) - len(form.shape)) + form.shape
    pages, _, tokens, _ = as_bhsd(shaped._replace(shape=given), layout).shape
    if tokens != 1 or (pages != 1 and request.block_table is not None):
        raise InputError(
            f"{name} has a number for each channel, so it must have 1 along the tokens"
            f"{' and the pages' * (request.block_table is not None)}; got shape {form.shape} "
            f"for {option.of} {shaped.shape}"
        )
    return as_bhsd(shaped, layout)


def _layout(request: Arguments, tensor: str) -> str:
    return "bshd" if tensor != "q" and is_ragged(request) else str(request.layout)


def _check_tables(request: Arguments) -> None:
    for name, shape in _given(request, Kind.OFFSETS).items():
        if len(shape) != 1 or not shape[0]:
            raise InputError(f"{name} must be shaped (sequences + 1), got shape {shape}")
    of_q, of_k, table = request.cu_seqlens_q, request.cu_seqlens_k, request.block_table
    if table is not None:
        if len(table) != 2:
            raise InputError(f"block_table must be shaped (B, max_pages), got shape {table}")
        if request.kv_lengths is None:
            raise InputError("kv_lengths must hold integers, one for each sequence; got None")
        if of_q and of_q[0] != table[0] + 1:
            raise InputError(
                f"cu_seqlens_q must have one more entry than block_table's {table[0]} rows, "
                f"got {of_q[0]}"
            )
    elif of_k is not None and of_k != of_q:
        raise InputError(
            f"cu_seqlens_k must have {of_q[0]} entries, as cu_seqlens_q has; got {of_k[0]}"
        )


def _sizes(request: Arguments, q: Form, k: Form) -> tuple[int, int, int]:
    """The batch size and the most queries and keys of a sequence."""
    if not is_ragged(request):
        return q.shape[0], q.shape[2], k.shape[2]
    batch, pages = request.block_table or (request.cu_seqlens_k[0] - 1, 1)
    queries, keys = q.shape[2], k.shape[2] * pages
    # A mask need only cover the longest sequence, which is checked with the lengths.
    for name, form in _given(request, Kind.SCORES, Kind.INDICES).items():
        rows, columns = (1, 1, *form.shape)[-2:]
        queries = queries if rows == 1 or not request.cu_seqlens_q else min(queries, rows)
        keys = keys if columns == 1 or OPTIONS[name].kind == Kind.INDICES else min(keys, columns)
    return batch, queries, keys


def _check_ranks(request: Arguments) -> None:
    checks.layout(request.layout)
    q = request.q
    if request.cu_seqlens_q and len(q.shape) != 3:
        raise InputError(f"q must be (tokens, heads, size), got shape {q.shape}")
    if not 2 <= len(q.shape) <= 4:
        raise InputError(f"q must be {_AXES[request.layout]}, got shape {q.shape}")
    for name, form in (("k", request.k), ("v", request.v)):
        if request.block_table:
            if len(form.shape) != 4 or form.shape[1] == 0:
                raise InputError(
                    f"{name}_pages must be (pages, page_size, heads, size) with a page size of at "
                    f"least 1, got shape {form.shape}"
                )
        elif len(form.shape) != len(q.shape):
            raise InputError(
                f"{name} must have {len(q.shape)} axes, as q {q.shape} has; got shape {form.shape}"
            )


def _check_dtypes(request: Arguments) -> None:
    for name, form in (("q", request.q), ("k", request.k), ("v", request.v)):
        if form.dtype not in FLOATING and form.dtype not in QUANTISED:
            raise InputError(
                f"{name} must be {FLOATING_NAMES}, or quantised as "
                f"{', '.join(map(str, QUANTISED))}; got dtype {form.dtype}"
            )
        widest = request.q.dtype if request.q.dtype in FLOATING else FLOAT32
        if form.dtype in FLOATING and form.dtype.size > widest.size:
            raise InputError(
                f"{name} has dtype {form.dtype}, wider than q's {request.q.dtype}; "
                "convert one of them"
            )
    if request.mask and request.mask.dtype != BOOL and request.mask.dtype not in FLOATING:
        raise InputError(
            "mask must be boolean (True keeps a key) or floating (added to the scores), "
            f"got dtype {request.mask.dtype}; for a mask of ones and zeros pass `mask != 0`"
        )
    for name, form in _given(request, *FLOAT_ARRAYS).items():
        if name != "mask" and form.dtype not in FLOATING:
            raise InputError(f"{name} must be {FLOATING_NAMES}, got dtype {form.dtype}")
    for name, form in _given(request, Kind.INDICES).items():
        if form.dtype not in (INT32, INT64):
            raise InputError(
                f"{name} must hold integers, as int32 or int64; got dtype {form.dtype}"
            )
    if request.out_dtype and request.out_dtype not in FLOATING:
        raise InputError(f"out_dtype must be {FLOATING_NAMES}, got {request.out_dtype}")


def _check_devices(request: Arguments) -> None:
    for name, form in _given(request, Kind.TENSOR, Kind.OUT, *READ_IN_PLACE).items():
        # Numbers and lists become small host arrays, which a back end copies to its device.
        kind = OPTIONS[name].kind
        is_copied = kind == Kind.INDICES or (OPTIONS[name].takes_numbers and kind != Kind.SCORES)
        if form.device != request.q.device and not (is_copied and form.device == "cpu"):
            raise InputError(
                f"{name} is on device {form.device} and q on {request.q.device}; move them to one"
            )


def _check_shapes(request: Arguments, q: Form, k: Form, v: Form) -> None:
    table = request.block_table
    suffix = "_pages" if table else ""

    def mismatch(cause: str) -> InputError:
        return InputError(
            f"{cause}; got q {request.q.shape}, k{suffix} {request.k.shape} and "
            f'v{suffix} {request.v.shape} in layout "{request.layout}"'
        )

    if not is_ragged(request) and not q.shape[0] == k.shape[0] == v.shape[0]:
        raise mismatch("q, k and v must have the same batch size")
    if k.shape[0] != v.shape[0]:
        raise mismatch("k_pages and v_pages must have the same number of pages")
    if table and not request.cu_seqlens_q and q.shape[0] != table[0]:
        raise mismatch(f"q must have a batch entry for each of block_table's {table[0]} rows")
    if k.shape[1] != v.shape[1]:
        raise mismatch("k and v must have the same number of heads")
    if k.shape[2] != v.shape[2]:
        raise mismatch(f"k and v must have the same {'page size' if suffix else 'length'}")
    if q.shape[1] % k.shape[1] if k.shape[1] else q.shape[1]:
        raise mismatch(f"q's {q.shape[1]} heads must be a multiple of k's {k.shape[1]} heads")
    if q.shape[3] != k.shape[3]:
        raise mismatch("q and k must have the same head size")
    if q.shape[3] == 0 or v.shape[3] == 0:
        raise mismatch("the head size of q, k and v must be at least 1")


def _scale(request: Arguments) -> float:
    if request.scale is None:
        return 1 / math.sqrt(request.q.shape[-1])
    if sum_dtype(request.q.dtype) == FLOAT32 and abs(request.scale) > LARGEST_FLOAT32_SCALE:
        raise InputError(
            f"scale must lie within +-{LARGEST_FLOAT32_SCALE:g} unless q is float64, "
            f"got {request.scale:g}"
        )
    return float(request.scale)


def _result_form(request: Arguments) -> Form:
    q: Form = request.q
    out: Form | None = request.out
    dtype: DType = request.out_dtype or (q.dtype if q.dtype in FLOATING else FLOAT32)
    shape = (*q.shape[:-1], request.v.shape[-1])
    if out is None:
        return Form.contiguous(dtype, shape, q.device)
    if out.shape != shape:
        raise InputError(f"out must have shape {shape}, got {out.shape}")
    if out.dtype != dtype:
        raise InputError(
            f"out must have dtype {dtype}, got {out.dtype}; out_dtype chooses another type"
        )
    if _overlaps_itself(out):
        raise InputError(
            f"out has elements that share memory (shape {out.shape}, byte strides {out.strides}); "
            "pass an ordinary array or a slice of one"
        )
    return out


def _overlaps_itself(form: Form) -> bool:
    if 0 in form.shape:
        return False
    span = form.dtype.size
    for stride, length in sorted(zip(map(abs, form.strides), form.shape, strict=True)):
        if length > 1 and stride < span:
            return True
        span += stride * (length - 1)
    return False
