"""Turns a request into a problem, or says what is wrong with it."""

from __future__ import annotations

import math

from anyattn._core.arrays import Form
from anyattn._core.checks import shown
from anyattn._core.dtypes import (
    BOOL,
    FLOAT32,
    FLOATING,
    FLOATING_NAMES,
    QUANTISED,
    DType,
    sum_dtype,
)
from anyattn._core.errors import InputError
from anyattn._problem.model import PLAIN, Problem, Request
from anyattn._problem.shapes import as_bhsd, broadcast_to_scores
from anyattn._problem.validate_variant import validate_variant

_AXES = {"bhsd": "(B, H, S, D), (H, S, D) or (S, D)", "bshd": "(B, S, H, D), (S, H, D) or (S, D)"}
LARGEST_FLOAT32_SCALE = 1e38
# Numbers and lists become host arrays, which a back end copies to its device.
_MAY_BE_NUMBERS = ("q_scale", "k_scale", "v_scale", "alibi_slopes", "sinks")


def validate(request: Request) -> Problem:
    _check_ranks(request)
    _check_dtypes(request)
    _check_devices(request)
    layouts = _layouts(request)
    q, k, v = (as_bhsd(getattr(request, name), layouts[name]) for name in "qkv")
    _check_shapes(request, q, k, v)
    out = _result_form(request)
    batch, queries, keys = _sizes(request, q, k)
    scores = (batch, q.shape[1], queries, keys)
    cut = request.ragged is not None
    return Problem(
        q=q,
        k=k,
        v=v,
        out=as_bhsd(out, request.layout),
        mask=request.mask and broadcast_to_scores("mask", request.mask, scores, cut=cut),
        scale=_scale(request),
        causal=request.causal,
        window=request.window or (None, None),
        out_shape=out.shape,
        lse_shape=q.shape[4 - len(out.shape) : 3] if request.return_lse else None,
        batch=batch,
        queries=queries,
        keys=keys,
        variant=validate_variant(request, layouts, scores) if request.variant else PLAIN,
        ragged=request.ragged,
        training=request.training,
        has_q_lengths=request.has_q_lengths,
    )


def _layouts(request: Request) -> dict[str, str]:
    kv_layout = "bshd" if request.ragged else request.layout
    return {"q": request.layout, "k": kv_layout, "v": kv_layout}


def _sizes(request: Request, q: Form, k: Form) -> tuple[int, int, int]:
    """The batch size and the most queries and keys of a sequence."""
    ragged = request.ragged
    if ragged is None:
        return q.shape[0], q.shape[2], k.shape[2]
    pages = ragged.pages_per_sequence
    queries, keys = q.shape[2], k.shape[2] * (1 if pages is None else pages)
    # A mask need only cover the longest sequence, which is checked with the lengths.
    for form in (request.mask, (request.variant or PLAIN).bias):
        rows, columns = (1, 1, *(form.shape if form else ()))[-2:]
        queries = queries if rows == 1 or not ragged.packed_queries else min(queries, rows)
        keys = keys if columns == 1 else min(keys, columns)
    return ragged.sequences, queries, keys


def _check_ranks(request: Request) -> None:
    if request.layout not in _AXES:
        raise InputError(f'layout must be "bhsd" or "bshd", got {shown(request.layout)}')
    q, ragged = request.q, request.ragged
    if ragged and ragged.packed_queries and len(q.shape) != 3:
        raise InputError(f"q must be (tokens, heads, size), got shape {q.shape}")
    if not 2 <= len(q.shape) <= 4:
        raise InputError(f"q must be {_AXES[request.layout]}, got shape {q.shape}")
    for name, form in (("k", request.k), ("v", request.v)):
        if ragged and ragged.pages_per_sequence is not None:
            if len(form.shape) != 4 or form.shape[1] == 0:
                raise InputError(
                    f"{name}_pages must be (pages, page_size, heads, size) with a page size of at "
                    f"least 1, got shape {form.shape}"
                )
        elif len(form.shape) != len(q.shape):
            raise InputError(
                f"{name} must have {len(q.shape)} axes, as q {q.shape} has; got shape {form.shape}"
            )


def _check_dtypes(request: Request) -> None:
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
    if request.out_dtype and request.out_dtype not in FLOATING:
        raise InputError(f"out_dtype must be {FLOATING_NAMES}, got {request.out_dtype}")


def _check_devices(request: Request) -> None:
    for name, form in (request._asdict() | (request.variant or PLAIN)._asdict()).items():
        if isinstance(form, Form) and form.device != request.q.device:
            if form.device == "cpu" and name in _MAY_BE_NUMBERS:
                continue
            raise InputError(
                f"{name} is on device {form.device} and q on {request.q.device}; move them to one"
            )


def _check_shapes(request: Request, q: Form, k: Form, v: Form) -> None:
    ragged = request.ragged
    suffix = "_pages" if ragged and ragged.pages_per_sequence is not None else ""

    def mismatch(cause: str) -> InputError:
        return InputError(
            f"{cause}; got q {request.q.shape}, k{suffix} {request.k.shape} and "
            f'v{suffix} {request.v.shape} in layout "{request.layout}"'
        )

    if not ragged and not q.shape[0] == k.shape[0] == v.shape[0]:
        raise mismatch("q, k and v must have the same batch size")
    if k.shape[0] != v.shape[0]:
        raise mismatch("k_pages and v_pages must have the same number of pages")
    if ragged and not ragged.packed_queries and q.shape[0] != ragged.sequences:
        raise mismatch(
            f"q must have a batch entry for each of block_table's {ragged.sequences} rows"
        )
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


def _scale(request: Request) -> float:
    if request.scale is None:
        return 1 / math.sqrt(request.q.shape[-1])
    if sum_dtype(request.q.dtype) == FLOAT32 and abs(request.scale) > LARGEST_FLOAT32_SCALE:
        raise InputError(
            f"scale must lie within +-{LARGEST_FLOAT32_SCALE:g} unless q is float64, "
            f"got {request.scale:g}"
        )
    return request.scale


def _result_form(request: Request) -> Form:
    q, out = request.q, request.out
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
