"""Computes an expression with NumPy. Loose floats are kept in float64."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn._core.errors import InputError
from anyattn._expr.nodes import NARROW, Function, Node

LARGEST_CAST = 2.0**62
"""A float converts to an integer within this, and NaN converts to 0."""

_TYPES = {"bool": np.bool_, "int": np.int64, "float": np.float64, "double": np.float64}
_UFUNC_NAMES = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "floordiv": "floor_divide",
    "pow": "power",
    "neg": "negative",
    "detach": "positive",
    "round": "rint",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "not": "invert",
}


def evaluate(function: Function, leaves: Mapping[str, Any], matters: Any) -> NDArray[Any]:
    """The function of arrays that broadcast together.

    An index out of range is an error wherever `matters` is true.
    """
    return np.asarray(steps(function, leaves, matters)[function.expression.result])


def steps(function: Function, leaves: Mapping[str, Any], matters: Any) -> list[Any]:
    """The value of each node."""
    values: list[Any] = []
    value: Any
    with np.errstate(all="ignore"):
        for node in function.expression.nodes:
            arguments = [values[position] for position in node.arguments]
            if node.op == "number":
                value = function.numbers[node.slot]
            elif node.op == "literal":
                value = node.slot
            elif node.op == "lookup":
                value = _look_up(function, node, arguments, matters)
            else:
                value = _operation(node)(*arguments) if arguments else leaves[node.op]
            if node.kind == "float" and node.precision != "loose":
                value = np.asarray(value).astype(np.float32)
            values.append(np.asarray(value).astype(_TYPES[node.kind], copy=False))
    return values


def index_error(function: Function, slot: int) -> InputError:
    return InputError(
        f"{function.name} has an index out of range for its table of shape "
        f"{function.tables[slot].form.shape}; make the table cover every position that is not "
        "otherwise hidden, or clip the index"
    )


def _operation(node: Node) -> Callable[..., Any]:
    if node.op in ("wrap", "narrow"):
        return lambda value: value.astype(NARROW[node.slot].numpy)
    if (node.op, node.kind) == ("floordiv", "float") and node.precision != "loose":
        return partial(np.floor_divide, dtype=np.float32)  # It rounds several times.
    if node.op != "cast":
        operation: Callable[..., Any] = getattr(np, _UFUNC_NAMES.get(node.op, node.op))
        return operation
    if node.kind == "int":
        return lambda value: np.nan_to_num(value * 1.0).clip(-LARGEST_CAST, LARGEST_CAST)
    return lambda value: value


def _look_up(function: Function, node: Node, indices: list[Any], matters: Any) -> Any:
    table = function.tables[node.slot].to_numpy()
    pairs = list(zip(indices, table.shape, strict=True))
    for index, length in pairs:
        if np.any(((index < -length) | (index >= length)) & matters):
            raise index_error(function, node.slot)
    return table[tuple(index % length for index, length in pairs)] if table.size else 0
