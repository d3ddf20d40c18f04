"""The block of memory that carries a function's captured values into a kernel."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable
from functools import cache, lru_cache, partial

import numpy as np

from anyattn._expr.evaluate import index_error
from anyattn._expr.nodes import FLOATS, Expression, Function
from anyattn._jit.ir import F64, I64, POINTER, Type
from anyattn._jit.memory import Record


class Block(bytearray):
    """Memory that the native entry takes as it is. Users cannot pass one by mistake."""


@lru_cache(maxsize=256)
def record_of(expression: Expression) -> Record:
    """`fault` is written by the kernel: one more than the slot of a table that was overrun."""
    fields: dict[str, Type] = dict.fromkeys(("id", "fault", "fits_32_bits", "may_skip"), I64)
    for node in expression.nodes:
        if node.op == "number":
            fields[f"number{node.slot}"] = F64 if node.kind in FLOATS else I64
    for slot, table in enumerate(expression.tables):
        fields |= {f"table{slot}": POINTER, f"low{slot}": I64, f"high{slot}": I64}
        for part in ("length", "stride"):
            fields |= {f"{part}{slot}_{axis}": I64 for axis in range(table.rank)}
    return Record(**fields)


# Stands in for a table with no elements, so that a clamped index always has something to read.
_NOTHING = np.zeros(1, np.int64)


@cache
def _packer(expression: Expression) -> Callable[..., bytes]:
    """Each expression gets a number, by which the structure of a call tells it from others."""
    return partial(struct.Struct("=" + record_of(expression).format).pack, next(_numbers), 0, 0, 0)


_numbers = itertools.count(1)


def pack(function: Function) -> Block | Function:
    """Leaves the bounds to the scheduler. With a table on a device, it gives the function back."""
    values = [*function.numbers]
    for (_, shape, strides, device), address, _ in function.tables:
        if device != "cpu":
            return function
        if 0 in shape:
            address, strides = _NOTHING.ctypes.data, (0,) * len(shape)
        values += (address, 0, 0, *shape, *strides)
    return Block(_packer(function.expression)(*values))


def raise_any_fault(function: Function, block: Block) -> None:
    if function.tables and (fault := memoryview(block).cast("q")[1]):
        raise index_error(function, fault - 1)
