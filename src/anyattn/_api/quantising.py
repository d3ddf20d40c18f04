"""Stores floating values in a narrow type, beside the scales that bring them back."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn._api.types import DTypeLike, Layout, Q
from anyattn._backends.cpu.slots import Appended, Purpose
from anyattn._call import appending, host_arrays
from anyattn._call.adapters import framework_of, parse_dtype
from anyattn._core import checks
from anyattn._core.dtypes import QUANTISED, dtype_of, sum_dtype
from anyattn._core.errors import InputError
from anyattn._frameworks.torch import uncompiled


@uncompiled
def quantise(x: Q, dtype: DTypeLike, *, per: str = "token", layout: Layout = "bhsd") -> tuple[Q, Q]:
    """`(stored, scale)` such that `stored * scale` is close to x, with zero kept exact.

    Each scale takes the largest magnitude among its values to the largest of `dtype`. Zeros get a
    scale of 1, and no scale is denormal, so values near 1e-38 lose precision.

    Args:
        x: Floating q, k or v, with 2 to 4 axes. Packed tokens and pages have layout "bshd".
        dtype: int8, int32, float8_e4m3fn, float8_e4m3fnuz or float8_e5m2, by name or as any
            framework's dtype.
        per: One scale for each "token" of each head, for each "channel" of each head, for each
            "head" of each batch entry, or for the whole "tensor". A token that holds a NaN or an
            infinity gets a NaN scale, and so shows in the queries that see it. Under a scale that
            tokens share it raises `InputError`.
        layout: "bhsd" or "bshd". It matters only for "channel" and "head".

    Returns:
        Two arrays of x's kind. The scale has as many axes as x, ready to pass as `q_scale`,
        `k_scale` or `v_scale`, and is float32, or float64 if x is. That of each channel is for
        k and v only.
    """
    values, storage = host_arrays.floats("x", x), parse_dtype("dtype", dtype)
    if storage not in QUANTISED:
        raise InputError(f"dtype must be one of {', '.join(map(str, QUANTISED))}; got {storage}")
    axes = _axes_under_one_scale(values.shape, per, layout)
    framework = framework_of("x", x)
    shape = list(values.shape)
    for axis in axes:
        shape[axis] = 1
    stored = framework.allocate(storage, values.shape)
    scale = framework.allocate(sum_dtype(dtype_of(values.dtype)), tuple(shape))
    codes, scales = stored.to_numpy(), scale.to_numpy()
    if not values.size:
        scales[...] = 1
    elif per == "token":
        _encode(x, values, codes, scales)
    else:
        # A scale is that of a token whose one value is the largest under it.
        largest = _largest_magnitudes(values, axes).reshape(-1, 1)
        _encode(x, largest, np.empty(largest.shape, codes.dtype), scales.reshape(-1, 1))
        if np.isnan(scales).any():
            raise InputError(appending.not_finite("x"))
        _encode(x, values, codes, scales)
    return framework.finish(stored, x), framework.finish(scale, x)


def _encode(like: Any, *arrays: NDArray[Any]) -> None:
    """Appends values to empty pages, under their scales. Those of single tokens are filled in."""
    values, stored, scales = (array[(None,) * (4 - array.ndim)] for array in arrays)
    if values.shape[1] < values.shape[2]:  # Threads share out the second axis.
        values, stored, scales = (array.swapaxes(1, 2) for array in (values, stored, scales))
    call = Appended(Purpose.QUANTISE, stored, None, values, None, None, 0, "bshd", k_scale=scales)
    frame = appending.checked(call, like)
    is_accepted = frame.accepts(np.empty(len(values), np.int64), checks_values=False)
    assert is_accepted
    frame.write(call)


def _largest_magnitudes(values: NDArray[Any], axes: tuple[int, ...]) -> NDArray[Any]:
    """With no copy: positive floats come last as signed integers, and negative as unsigned."""
    signed, unsigned = (values.view(f"{kind}{values.itemsize}") for kind in "iu")
    positive = signed.max(axes, initial=0)
    negative = unsigned.max(axes).view(signed.dtype) & np.iinfo(signed.dtype).max
    return np.asarray(np.maximum(positive, negative), signed.dtype).view(values.dtype)


def _axes_under_one_scale(shape: tuple[int, ...], per: Any, layout: Any) -> tuple[int, ...]:
    if not 2 <= len(shape) <= 4:
        raise InputError(f"x must have 2 to 4 axes, as q, k and v do; got shape {shape}")
    tokens = -3 if checks.layout(layout) == "bshd" and len(shape) > 2 else -2
    whole = tuple(range(len(shape)))
    choices = {"token": (-1,), "channel": (tokens,), "head": (tokens, -1), "tensor": whole}
    if str(per) not in choices:
        raise InputError(
            f'per must be "token", "channel", "head" or "tensor", got {checks.shown(per)}'
        )
    return choices[str(per)]
