"""Stores floating values in a narrow type, beside the scales that bring them back."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from anyattn._call import host_arrays
from anyattn._call.adapters import parse_dtype
from anyattn._core.checks import shown
from anyattn._core.dtypes import INT32, QUANTISED, DType
from anyattn._core.errors import InputError
from anyattn._frameworks.torch import uncompiled


@uncompiled
def quantise(x: Any, dtype: Any, *, per: str = "token", layout: str = "bhsd") -> tuple[Any, Any]:
    """`(stored, scale)` such that `stored * scale` is close to x, with zero kept exact.

    Each scale takes the largest magnitude among its values to the largest of `dtype`. Zeros get a
    scale of 1, and no scale is denormal, so values near 1e-38 lose precision.

    Args:
        x: Floating q, k or v, with 2 to 4 axes. Packed tokens and pages have layout "bshd".
        dtype: int8, int32, float8_e4m3fn, float8_e4m3fnuz or float8_e5m2, by name or as any
            framework's dtype.
        per: One scale for each "token" of each head, for each "head" of each batch entry, or for
            the whole "tensor". A token that holds a NaN or an infinity gets a NaN scale, and so
            shows in the queries that see it. Under a shared scale it raises `InputError`.
        layout: "bhsd" or "bshd". It matters only for `per="head"`.

    Returns:
        Two arrays of x's kind. The scale has as many axes as x, ready to pass as `q_scale`,
        `k_scale` or `v_scale`, and is float32, or float64 if x is.
    """
    values, storage = host_arrays.floats("x", x), parse_dtype("dtype", dtype)
    if storage not in QUANTISED:
        raise InputError(f"dtype must be one of {', '.join(map(str, QUANTISED))}; got {storage}")
    axes = _axes_under_one_scale(values.shape, per, layout)
    if per != "token":
        check_finite("x", values)
    scale_dtype = np.dtype(np.float64 if values.dtype == np.float64 else np.float32)
    scale = fitted_scale(values, axes, storage, scale_dtype)
    stored = encode(values, scale, storage)
    return host_arrays.result_like(x, stored), host_arrays.result_like(x, scale)


def fitted_scale(
    values: NDArray[Any], axes: tuple[int, ...], storage: DType, scale_dtype: np.dtype[Any]
) -> NDArray[Any]:
    """The scale that fills the range of `storage`; NaN over values that are not all finite."""
    largest, limits = largest_of(storage), np.finfo(scale_dtype)
    # Kernels flush denormals to zero, and `largest * scale` must not round up to infinity.
    lowest, highest = float(limits.tiny), float(limits.max) / largest * (1 - float(limits.eps))
    with np.errstate(all="ignore"):
        amax = np.abs(_widened(values)).max(axis=axes, keepdims=True, initial=0).astype(np.float64)
        scale = np.where(amax == 0, 1, np.clip(amax / largest, lowest, highest))
        return np.where(np.isfinite(amax), scale, np.nan).astype(scale_dtype)


def encode(values: NDArray[Any], scale: NDArray[Any], storage: DType) -> NDArray[Any]:
    """The nearest stored values, saturating; zeros under a NaN scale."""
    largest = largest_of(storage)
    with np.errstate(all="ignore"):
        ratios: NDArray[Any] = _widened(values, to_float64=storage == INT32) / scale
        np.clip(ratios, -largest, largest, out=ratios)
        np.copyto(ratios, 0, where=np.isnan(scale))
        if storage.kind == "int":
            np.rint(ratios, out=ratios)
        return ratios.astype(storage.numpy)


def check_finite(name: str, values: NDArray[Any]) -> None:
    if not np.isfinite(values).all():
        raise InputError(
            f"{name} holds a NaN or an infinity, which a scale shared by many tokens cannot "
            "stand for; use a scale for each token, or replace those values"
        )


def largest_of(storage: DType) -> float:
    if storage.kind == "int":
        return float(np.iinfo(storage.numpy).max)
    return float(ml_dtypes.finfo(storage.numpy).max)  # type: ignore[no-untyped-call]


def _widened(values: NDArray[Any], *, to_float64: bool = False) -> NDArray[Any]:
    wide = to_float64 or values.dtype == np.float64
    return values.astype(np.float64 if wide else np.float32, copy=False)


def _axes_under_one_scale(shape: tuple[int, ...], per: Any, layout: Any) -> tuple[int, ...]:
    if not 2 <= len(shape) <= 4:
        raise InputError(f"x must have 2 to 4 axes, as q, k and v do; got shape {shape}")
    if str(layout) not in ("bhsd", "bshd"):
        raise InputError(f'layout must be "bhsd" or "bshd", got {shown(layout)}')
    tokens = -3 if layout == "bshd" and len(shape) > 2 else -2
    choices = {"token": (-1,), "head": (tokens, -1), "tensor": tuple(range(len(shape)))}
    if str(per) not in choices:
        raise InputError(f'per must be "token", "head" or "tensor", got {shown(per)}')
    return choices[str(per)]
