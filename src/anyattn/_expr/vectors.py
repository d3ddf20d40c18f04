"""A few traced numbers along one axis, such as a row of a table, and what may be done with them.

A vector's steps are unrolled as they are traced, so no back end sees it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from anyattn._core.dtypes import UNSIGNED
from anyattn._core.errors import InputError
from anyattn._expr.functions import FUNCTIONS
from anyattn._expr.memo import apply
from anyattn._expr.spellings import Spellings, named
from anyattn._expr.symbols import (
    Symbol,
    category_of,
    common_type,
    copied,
    first_symbol,
    fitted,
    plain,
    promoted,
    widened,
)

MAX_WIDTH = 64

Numbers = list[Any]


class Vector(Spellings):
    def __init__(self, numbers: Numbers) -> None:
        self._like, self._given = numbers[0], numbers
        check_width(len(numbers), self._like)

    @property
    def _numbers(self) -> Numbers:
        return self._given

    def _forget(self) -> None:
        self.__dict__ = {"_like": self._like}

    def __repr__(self) -> str:
        return f"<traced vector of {len(self)}>"

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self._numbers),)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[at] for at in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        items = [it for it in (index if isinstance(index, tuple) else (index,)) if it is not ...]
        (index,), numbers = items or [slice(None)], self._numbers
        if isinstance(index, Vector):
            return self._like._for_each(self.__getitem__, (index,))
        if isinstance(index, (bool, np.bool_)):
            raise TypeError("a boolean index adds an axis; convert it with int()")
        if not isinstance(index, Symbol):
            return Vector(numbers[index]) if isinstance(index, slice) else numbers[index]
        # Looking the index up in a table of the places checks its range, as for any table.
        place, found = self._like._table_of(np.arange(len(numbers)))[index], numbers[0]
        for at, number in enumerate(numbers[1:], 1):
            found = number.where(place == at, found)
        return found


def check_width(width: int, like: Symbol) -> None:
    if not 1 <= width <= MAX_WIDTH:
        raise InputError(
            f"{like._recorder.name} computes with a vector of {width} numbers, and vectors may "
            f"have 1 to {MAX_WIDTH}; index it down to one number, as in anyattn.table(array)[q_idx]"
        )


def pairwise(name: str, numbers: Numbers) -> Any:
    """In a tree, which rounds less than a chain, and is quicker to compute and to derive."""
    if len(numbers) == 1:
        return numbers[0]
    first, second = (pairwise(name, numbers[at::2]) for at in (0, 1))
    return apply(FUNCTIONS[name], first, first, second)


_sum = partial(pairwise, "add")


def _accumulated(reduction: Callable[[Numbers], Any], numbers: Numbers) -> Any:
    """As in the frameworks: booleans and integers in full width, and 16-bit floats in float32."""
    like = numbers[0]
    if category_of(like) != "float":
        is_unsigned = like._type.dtype in UNSIGNED and like._type.rules.framework != "torch"
        return reduction([it.astype("uint64" if is_unsigned else "int64") for it in numbers])
    found = reduction([*map(widened, numbers)])
    return apply(fitted, found, found, like._type)


def _as_floats(reduction: Callable[..., Any], numbers: Numbers, *order: Any) -> Any:
    """Integers are converted first, so that their sum cannot wrap."""
    if category_of(numbers[0]) != "float":
        numbers = [number / 1 for number in numbers]
    return _accumulated(lambda wide: reduction(wide, *order), numbers)


def _norm(numbers: Numbers, p: Any = 2) -> Any:
    if p == 1:
        return _sum([abs(number) for number in numbers])
    if p not in (None, 2, "fro"):
        raise TypeError("only the norms of order 1 and 2 can be traced")
    return _sum([number * number for number in numbers]).sqrt()


def dot(first: Numbers, second: Numbers) -> Any:
    """Unlike a sum, it keeps a narrow or boolean type. It is rounded or wrapped once."""
    if len(first) != len(second):
        raise TypeError(f"the vectors have {len(first)} and {len(second)} numbers")
    like = first_symbol((*first, *second))
    type = common_type((plain(first[0], like), plain(second[0], like)), "bool", like)
    found = _sum([apply(_wide_product, like, *pair) for pair in zip(first, second, strict=True)])
    return apply(fitted, found, found, type)


def _wide_product(*pair: Any) -> Any:
    return FUNCTIONS["mul"](*map(widened, promoted(pair, "bool")[1]))


REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": partial(_accumulated, _sum),
    "prod": partial(_accumulated, partial(pairwise, "mul")),
    "mean": partial(_as_floats, lambda numbers: _sum(numbers) / len(numbers)),
    "any": lambda numbers: pairwise("or", [number.bool() for number in numbers]),
    "all": lambda numbers: pairwise("and", [number.bool() for number in numbers]),
    "amax": partial(pairwise, "maximum"),
    "amin": partial(pairwise, "minimum"),
    **dict.fromkeys(("norm", "vector_norm"), partial(_as_floats, _norm)),
}


def reduces(operands: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether `min` or `max` is of one vector, and not of two operands."""
    if (len(operands) == 2 and type(operands[1]) is int) or "dim" in keywords:
        raise TypeError("min and max read an integer as an axis; use amin, amax or clip")
    return len(operands) == 1 and "other" not in keywords


def _reduced(name: str, like: Any, operand: Any, *arguments: Any, **keywords: Any) -> Any:
    """Keywords are PyTorch's or NumPy's. By position, a norm's order comes before the axis."""
    names = ("p", "dim", "keepdim")["norm" not in name :]
    keywords |= zip(names, arguments, strict=False)
    given = {key: it for key, it in named(keywords).items() if it is not None}
    if given.pop("dim", -1) not in (0, -1):
        raise TypeError("a vector has one axis")
    keeps_axis, order = given.pop("keepdim", False), [given.pop("p")] if "p" in given else []
    if given:
        raise TypeError(f"it takes no {next(iter(given))}")
    found = REDUCTIONS[name](like._numbers_of(operand), *order)
    return Vector([found]) if keeps_axis else found


def with_axes(like: Any, operand: Any, *shape: Any) -> Any:
    """`reshape` and `expand`, to no axis or one."""
    numbers = like._numbers_of(operand)
    if len(shape) == 1 and isinstance(shape[0], (tuple, list)):
        shape = tuple(shape[0])
    if shape == () and len(numbers) == 1:
        return numbers[0]
    if len(shape) != 1 or (shape[0] not in (-1, len(numbers)) and len(numbers) != 1):
        raise TypeError(f"it would have the shape {shape}, and a vector has one axis")
    return Vector(numbers * max(shape[0] // len(numbers), 1))


def _with_new_axis(like: Any, operand: Any, *_: Any, **__: Any) -> Any:
    return with_axes(like, operand, *getattr(operand, "shape", ()), 1)


def _squeezed(like: Any, operand: Any, *_: Any, **__: Any) -> Any:
    numbers = like._numbers_of(operand)
    return numbers[0] if len(numbers) == 1 else operand


def _cloned(like: Any, operand: Any) -> Any:
    return (
        Vector([*map(copied, operand._numbers)]) if isinstance(operand, Vector) else copied(operand)
    )


def _joined(like: Any, parts: Any, dim: Any = 0, axis: Any = 0) -> Vector:
    numbers = [number for part in parts for number in like._numbers_of(part)]
    return Vector([*map(copied, promoted(numbers, "bool", like)[1])])


def _stacked(like: Any, parts: Any, dim: Any = 0, axis: Any = 0) -> Vector:
    return _joined(
        like, [_with_new_axis(like, part) if like._is_vector(part) else part for part in parts]
    )


_DOTS = ("dot", "inner", "vdot", "vecdot", "matmul")
OF_VECTORS: dict[str, Callable[..., Any]] = {
    **{name: partial(_reduced, name) for name in REDUCTIONS},
    **dict.fromkeys(_DOTS, lambda like, x, y: dot(like._numbers_of(x), like._numbers_of(y))),
    **dict.fromkeys(("reshape", "view", "expand", "broadcast_to"), with_axes),
    **dict.fromkeys(("flatten", "ravel"), lambda like, x: with_axes(like, x, -1)),
    **dict.fromkeys(("unsqueeze", "expand_dims"), _with_new_axis),
    "contiguous": lambda like, x: x,
    **dict.fromkeys(("clone", "copy"), _cloned),
    **dict.fromkeys(("cat", "concat", "concatenate"), _joined),
    "stack": _stacked,
    "squeeze": _squeezed,
}
"""Each takes a number of the trace before its operands."""
