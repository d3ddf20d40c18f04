"""The error of a result against float64, and how much of it is allowed."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FLOAT32_BOUND = 3e-6
_FLOAT64_BOUND = 1e-12


def relative_error(result: NDArray[Any], exact: NDArray[np.float64]) -> float:
    """`norm(result - exact) / norm(exact)`; infinite unless NaNs and infinities fall alike."""
    if result.shape != exact.shape:
        return math.inf
    with np.errstate(all="ignore"):
        result = result.astype(np.float64)
        finite = np.isfinite(exact)
        if not np.array_equal(np.isfinite(result), finite):
            return math.inf
        result, exact = result[finite], exact[finite]
        # Squares of very large or very small values would leave float64's range.
        unit = np.abs(exact).max(initial=0)
        if unit == 0:
            return math.inf if result.any() else 0.0
        return math.sqrt(np.square((result - exact) / unit).sum() / np.square(exact / unit).sum())


def error_bound(dtype: np.dtype[Any], exact: NDArray[np.float64]) -> float:
    """The error that anyattn promises not to pass on unit normal inputs."""
    if dtype.itemsize == 8:
        return _FLOAT64_BOUND
    if dtype.itemsize == 4:
        return _FLOAT32_BOUND
    with np.errstate(all="ignore"):
        rounded = exact.astype(dtype).astype(np.float64)
    in_range = np.isfinite(rounded)
    # Sums are kept in float32, so an answer that happens to round well cannot demand more.
    return max(2 * relative_error(rounded[in_range], exact[in_range]), _FLOAT32_BOUND)
