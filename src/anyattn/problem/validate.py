"""Turns a request into a problem, or says what is wrong with it."""

from __future__ import annotations

import math

from anyattn.arrays import Form
from anyattn.dtypes import BOOL, FLOAT32, FLOATING, QUANTISED, DType, sum_dtype
from anyattn.errors import InputError
from anyattn.problem.model import Problem, Request
from anyattn.problem.options import shown

_AXES = {"bhsd": "(B, H, S, D), (H, S, D) or (S, D)", "bshd": "(B, S, H, D), (S, H, D) or (S, D)"}
_FLOATING_NAMES = "float64, float32, float16 or bfloat16"
_LARGEST_FLOAT32_SCALE = 1e38


def validate(request: Request) -> Problem:
    _check_ranks(request)
    _check_dtypes(request)
    _check_devices(request)
    q, k, v = (_as_bhsd(form, request.layout) for form in (request.q, request.k, request.v))
    _check_shapes(request, q, k, v)
    out = _result_form(request)
    rank = len(out.shape)
    return Problem(
        q=q,
        k=k,
        v=v,
        out=_as_bhsd(out, request.layout),
        mask=request.mask and _broadcast("mask", request.mask, (*q.shape[:3], k.shape[2])),
        scale=_scale(request),
        causal=request.causal,
        window=request.window or (None, None),
        out_shape=out.shape,
        lse_shape=q.shape[4 - rank : 3] if request.return_lse else None,
    )


def _check_ranks(request: Request) -> None:
    if request.layout not in _AXES:
        raise InputError(f'layout must be "bhsd" or "bshd", got {shown(request.layout)}')
    q = request.q
    if not 2 <= len(q.shape) <= 4:
        raise InputError(f"q must be {_AXES[request.layout]}, got shape {q.shape}")
    for name, form in (("k", request.k), ("v", request.v)):
        if len(form.shape) != len(q.shape):
            raise InputError(
                f"{name} must have {len(q.shape)} axes, as q {q.shape} has; got shape {form.shape}"
            )


def _check_dtypes(request: Request) -> None:
    for name, form in (("q", request.q), ("k", request.k), ("v", request.v)):
        if form.dtype not in FLOATING and form.dtype not in QUANTISED:
            raise InputError(f"{name} must be {_FLOATING_NAMES}, got dtype {form.dtype}")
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
        raise InputError(f"out_dtype must be {_FLOATING_NAMES}, got {request.out_dtype}")


def _check_devices(request: Request) -> None:
    for name in ("k", "v", "mask", "out"):
        form = getattr(request, name)
        if form and form.device != request.q.device:
            raise InputError(
                f"{name} is on device {form.device} and q on {request.q.device}; move them to one"
            )


def _check_shapes(request: Request, q: Form, k: Form, v: Form) -> None:
    def mismatch(cause: str) -> InputError:
        return InputError(
            f"{cause}; got q {request.q.shape}, k {request.k.shape} and v {request.v.shape} "
            f'in layout "{request.layout}"'
        )

    if not q.shape[0] == k.shape[0] == v.shape[0]:
        raise mismatch("q, k and v must have the same batch size")
    if k.shape[1] != v.shape[1]:
        raise mismatch("k and v must have the same number of heads")
    if k.shape[2] != v.shape[2]:
        raise mismatch("k and v must have the same length")
    if q.shape[1] % k.shape[1] if k.shape[1] else q.shape[1]:
        raise mismatch(f"q's {q.shape[1]} heads must be a multiple of k's {k.shape[1]} heads")
    if q.shape[3] != k.shape[3]:
        raise mismatch("q and k must have the same head size")
    if q.shape[3] == 0 or v.shape[3] == 0:
        raise mismatch("the head size of q, k and v must be at least 1")


def _scale(request: Request) -> float:
    if request.scale is None:
        return 1 / math.sqrt(request.q.shape[-1])
    if sum_dtype(request.q.dtype) == FLOAT32 and abs(request.scale) > _LARGEST_FLOAT32_SCALE:
        raise InputError(
            f"scale must lie within +-{_LARGEST_FLOAT32_SCALE:g} unless q is float64, "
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


def _as_bhsd(form: Form, layout: str) -> Form:
    missing = 4 - len(form.shape)
    shape, strides = (1,) * missing + form.shape, (0,) * missing + form.strides
    if layout == "bshd" and missing < 2:
        shape = (shape[0], shape[2], shape[1], shape[3])
        strides = (strides[0], strides[2], strides[1], strides[3])
    return Form(form.dtype, shape, strides, form.device)


def _broadcast(name: str, form: Form, target: tuple[int, ...]) -> Form:
    missing = len(target) - len(form.shape)
    shape, strides = (1,) * missing + form.shape, (0,) * missing + form.strides
    if missing < 0 or any(n not in (1, full) for n, full in zip(shape, target, strict=True)):
        raise InputError(
            f"{name} must broadcast to (B, H, Sq, Sk) = {target}, got shape {form.shape}"
        )
    strides = tuple(0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True))
    return Form(form.dtype, target, strides, form.device)
