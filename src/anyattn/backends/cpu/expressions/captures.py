"""The block of memory that carries a function's captured values into a kernel."""

from __future__ import annotations

import struct
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from anyattn.codegen.ir import F64, I64, POINTER, Type
from anyattn.codegen.memory import Record
from anyattn.expr.bounds import Bounded
from anyattn.expr.evaluate import index_error
from anyattn.expr.nodes import FLOATS, Expression


@lru_cache(maxsize=256)
def record_of(expression: Expression) -> Record:
    """`fault` is written by the kernel: one more than the slot of a table that was overrun."""
    fields: dict[str, Type] = {"fault": I64, "fits_32_bits": I64, "may_skip": I64}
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


def pack(bounded: Bounded) -> NDArray[np.int64]:
    function = bounded.function
    values = list(function.numbers)
    magnitude = bounded.magnitude
    for table, (low, high) in zip(function.tables, bounded.table_ranges, strict=True):
        _, shape, strides, _ = table.form
        address = _NOTHING.ctypes.data if 0 in shape else table.address
        values += [address, low, high, *shape, *((0,) * len(shape) if 0 in shape else strides)]
        extent = sum(length * (abs(step) + 1) for length, step in zip(shape, strides, strict=True))
        magnitude = max(magnitude, extent)
    # A skipped block is not searched for bad indices, so skipping needs them proven good.
    may_skip = bounded.stays_in_range and bounded.magnitude < 2**61
    record = record_of(function.expression)
    block = np.empty(len(record.fields), np.int64)
    struct.pack_into("=" + record.format, block.data, 0, 0, magnitude < 2**31, may_skip, *values)
    return block


def raise_any_fault(bounded: Bounded, block: NDArray[np.int64]) -> None:
    if block[0]:
        raise index_error(bounded.function, int(block[0]) - 1)
