"""What is left of a call once its arrays have become a primitive's operands."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from anyattn._call.parsing import borrow
from anyattn._call.preparing import Call, prepare_call
from anyattn._core.dtypes import FLOAT64
from anyattn._expr.nodes import Expression, Function, TableType
from anyattn._problem.options import FUNCTIONS, OPTIONS, Arguments, Kind, names_of

Operands = dict[str, Any]

SCALARS = (*names_of(Kind.NUMBER), "causal")
SIDES = ("window[0]", "window[1]")


def table_name(function: str, slot: int) -> str:
    return f"array {slot} in {function}"


class Recipe(NamedTuple):
    """Hashable, and with no hidden state: equal operands give equal results."""

    options: Arguments
    """With None for each argument that is an operand."""

    def as_call(self, arrays: Operands) -> Arguments:
        """The call on these NumPy arrays."""
        options = self.options
        given = {name: arrays[name] for name in OPTIONS if name in arrays}
        given.pop("out", None)  # In a backward pass, that is the forward one's result.
        given |= {name: given[name][()] for name in SCALARS if name in given}
        if "seed" in given and given["seed"].shape == (2,):
            given["seed"] = int.from_bytes(given["seed"].astype("<u4").tobytes(), "little")
        if any(side in arrays for side in SIDES):
            given["window"] = tuple(map(arrays.get, SIDES, options.window))
        for name in FUNCTIONS:
            if function := getattr(options, name):
                given[name] = _with_tables(function, arrays)
        return options._replace(**given)

    def prepare(self, arrays: Operands, *, training: bool) -> Call:
        arguments = self.as_call(arrays)
        if training:
            arguments = arguments._replace(return_lse=True)
        return prepare_call(arguments, training=training)

    def check(self, operands: Operands, *, training: bool = False) -> Call:
        """Raises what shapes and dtypes give away. Values are checked when the call runs."""
        arrays = {
            name: np.broadcast_to(np.array(name in SCALARS, operand.dtype), operand.shape)
            for name, operand in operands.items()
        }
        for name, tensor in (("cu_seqlens_q", arrays["q"]), ("cu_seqlens_k", arrays["k"])):
            bounds = arrays.get(name)
            if bounds is not None and bounds.ndim == 1 and bounds.dtype.kind in "iu":
                # If any lengths suit the other arguments, even ones do.
                arrays[name] = np.arange(len(bounds)) * sum(tensor.shape[:1])
                arrays[name] //= max(len(bounds) - 1, 1)
        return self.prepare(arrays, training=training)


def _from_words(table: Any) -> Any:
    return np.ascontiguousarray(table).view(np.float64) if table.dtype == np.uint32 else table


def _with_tables(function: Function, arrays: Operands) -> Function:
    names = [table_name(function.name, slot) for slot in range(len(function.expression.tables))]
    tables = tuple(
        borrow(name, _from_words(arrays[name]) if type.dtype == FLOAT64 else arrays[name])
        for name, type in zip(names, function.expression.tables, strict=True)
    )
    types = tuple(TableType(table.form.dtype, len(table.form.shape)) for table in tables)
    expression = Expression(function.expression.nodes, function.expression.result, types)
    return function._replace(expression=expression, tables=tables)
