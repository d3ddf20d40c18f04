"""Polynomials for the error function and the arc tangent, which no back end has to lower."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np


class Series(NamedTuple):
    """Chebyshev's series for a smooth function of `0 < x < end`."""

    function: Callable[[float], float]
    end: float
    degrees: tuple[int, int]
    """Enough for float32, and for float64."""

    def __call__(self, x: Any) -> Any:
        *others, total = _coefficients(self, self.degrees[x._type.kind == "double"])
        centred = x * (2 / self.end) - 1
        for coefficient in reversed(others):
            total = centred * total + coefficient
        return total


@cache
def _coefficients(series: Series, degree: int) -> list[float]:
    """NumPy's `chebinterpolate` would lose a digit to rounding."""
    count = 128
    steps = 2 * np.arange(count) + 1
    cosines = np.cos(np.outer(range(degree + 1), steps) % (4 * count) * (np.pi / (2 * count)))
    values = [series.function(series.end * math.cos(it * np.pi / (4 * count)) ** 2) for it in steps]
    terms = [math.fsum(row * values) * (2 if at else 1) / count for at, row in enumerate(cosines)]
    found: list[float] = np.polynomial.chebyshev.cheb2poly(terms).tolist()
    return found


def _scaled_erfc(x: float) -> float:
    """`exp(x**2) * erfc(x)` from 1 on, by Laplace's continued fraction."""
    tail = x
    for step in range(500, 0, -1):
        tail = x + step / 2 / tail
    return 1 / (tail * math.sqrt(math.pi))


ERF = Series(lambda square: math.erf(square**0.5) / square**0.5, 1, (6, 11))
"""`erf(x) / x` of `x**2`, for sizes up to 1."""
ERFC = Series(lambda t: _scaled_erfc(1 / t - 2) / t, 1 / 3, (8, 18))
"""`exp(x**2) * erfc(x) / t` of `t = 1 / (2 + x)`, from 1 on."""
ATAN = Series(lambda square: math.atan(square**0.5) / square**0.5, 1, (9, 20))
"""`atan(x) / x` of `x**2`, for sizes up to 1."""
