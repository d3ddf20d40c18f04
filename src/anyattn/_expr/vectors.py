"""What a traced function may do with a whole vector, such as a row of a table.

A vector is a list of traced numbers, so its steps are unrolled and no back end sees it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from anyattn._expr.functions import FUNCTIONS
from anyattn._expr.memo import apply
from anyattn._expr.symbols import category_of, fitted, widened

MAX_WIDTH = 64

Numbers = list[Any]


def _pairwise(name: str, numbers: Numbers) -> Any:
    """In a tree, which rounds less than a chain, and is quicker to compute and to derive."""
    if len(numbers) == 1:
        return numbers[0]
    first, second = (_pairwise(name, numbers[at::2]) for at in (0, 1))
    return apply(FUNCTIONS[name], first, first, second)


def _accumulated(name: str, numbers: Numbers) -> Any:
    """As in the frameworks: booleans and integers in full width, and 16-bit floats in float32."""
    like = numbers[0]
    if category_of(like) == "float":
        total = _pairwise(name, [*map(widened, numbers)])
        return apply(fitted, total, total, like._type)
    return _pairwise(name, [number.long() for number in numbers])


def _norm(numbers: Numbers, p: Any = 2) -> Any:
    if p == 1:
        return total([abs(number) for number in numbers])
    if p not in (None, 2, "fro"):
        raise TypeError("only the norms of order 1 and 2 can be traced")
    return dot(numbers, numbers).sqrt()


def dot(first: Numbers, second: Numbers) -> Any:
    if len(first) != len(second):
        raise TypeError(f"the vectors have {len(first)} and {len(second)} numbers")
    return total([x * y for x, y in zip(first, second, strict=True)])


total = partial(_accumulated, "add")

REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": total,
    "prod": partial(_accumulated, "mul"),
    "mean": lambda numbers: total(numbers) / len(numbers),
    "any": lambda numbers: _pairwise("or", [number.bool() for number in numbers]),
    "all": lambda numbers: _pairwise("and", [number.bool() for number in numbers]),
    "amax": partial(_pairwise, "maximum"),
    "amin": partial(_pairwise, "minimum"),
    "norm": _norm,
    "vector_norm": _norm,
}
DOTS = ("dot", "inner", "vdot", "vecdot", "matmul")
