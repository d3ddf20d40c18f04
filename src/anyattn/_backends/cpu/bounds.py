"""Generated code that bounds a call's expressions, before any thread starts on it.

It decides whether 32-bit integers will do, and whether blocks may be skipped. The rules are those
of `expr.intervals`, computed in 128 bits so that an overflow of 64 shows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from anyattn._backends.cpu.abi import EXPRESSIONS, open_job
from anyattn._backends.cpu.block_mask import BlockArithmetic
from anyattn._backends.cpu.captures import record_of
from anyattn._backends.cpu.expressions import Captures
from anyattn._expr.bounds import LARGEST_TABLE_SCANNED, widest_range
from anyattn._expr.intervals import UNKNOWN, Interval, prove
from anyattn._expr.nodes import Expression, Node
from anyattn._jit.flow import Variable, define, loop
from anyattn._jit.ir import (
    I64,
    POINTER,
    Type,
    Value,
    absolute,
    clamp,
    constant,
    maximum,
    minimum,
    select,
)
from anyattn._jit.memory import Fields
from anyattn._problem.scores import softcap_numbers

_WIDE = Type("int", 128)


@dataclass(frozen=True)
class Bounds:
    adjustment: Expression | None
    score_mod: Expression | None
    mask_mod: Expression | None

    def emit(self) -> None:
        define("bound", [POINTER], self._bound, exported=True)

    def _bound(self, address: Value) -> None:
        job = open_job(address)
        if self.adjustment:
            _capture_adjustment(job, self.adjustment)
        sizes = {
            "b": job.batch,
            "h": job.kv_heads * job.group,
            "q": job.most_queries,
            "kv": job.most_keys,
        }
        box = {leaf: (constant(I64, 0), maximum(size - 1, 0)) for leaf, size in sizes.items()}
        box["offset"] = (job.lowest_offset, job.highest_offset)
        wide = {leaf: Interval(*(end.to(_WIDE) for end in ends)) for leaf, ends in box.items()}
        for name in EXPRESSIONS:
            if expression := getattr(self, name):
                _bound(Captures(expression, job[name], fixed=False), wide)


def _capture_adjustment(job: Fields, expression: Expression) -> None:
    """What Python does for a user's function, here from the job's softcap and slopes."""
    record = record_of(expression)
    captures = record.at(job.adjustment)
    captures.put("fault", 0)
    if "number0" in record.fields:
        for slot, number in enumerate(softcap_numbers(job.softcap)):
            captures.put(f"number{slot}", number)
    if expression.tables:
        captures.update(table0=job.alibi_slopes, length0_0=job.batch, length0_1=job.q_shape1)
        captures.update(stride0_0=job.alibi_slopes_batch, stride0_1=job.alibi_slopes_head)


def _bound(captures: Captures, box: dict[str, Interval]) -> None:
    fields, extent, shapes = captures.fields, constant(_WIDE, 0), []
    for slot in range(len(captures.expression.tables)):
        axes = captures.axes(slot)
        _scan_table(captures, slot, axes)
        spans = (length.to(_WIDE) * (absolute(step) + 1).to(_WIDE) for length, step in axes)
        extent = maximum(extent, sum(spans, constant(_WIDE, 0)))
        shapes.append([length.to(_WIDE) for length, _ in axes])
    magnitude, stays_in_range = prove(captures.expression, box, _Wide(captures), shapes)
    fields.put("fits_32_bits", (maximum(magnitude, extent) < 2**31).to(I64))
    # A skipped block is not searched for bad indices, so skipping needs them proven good.
    fields.put("may_skip", (stays_in_range & (magnitude < 2**61)).to(I64))


def _scan_table(captures: Captures, slot: int, axes: Sequence[tuple[Value, Value]]) -> None:
    """Notes the range of a table's values."""
    dtype = captures.expression.tables[slot].dtype
    found = widest_range(dtype)
    if dtype.kind == "int":
        zero = constant(I64, 0)
        indices = [Interval(zero, select(step.equals(0), 0, length - 1)) for length, step in axes]
        found = captures.range_over(slot, indices, LARGEST_TABLE_SCANNED, found)
    captures.fields.update(**{f"low{slot}": found.low, f"high{slot}": found.high})


class _Wide(BlockArithmetic):
    """The operands of every rule fit in 64 bits."""

    integer = _WIDE

    def floor_divide(self, value: Value, divisor: Value) -> Value:
        narrow = super().floor_divide(value.to(I64), divisor.to(I64))
        return select(divisor.equals(-1), -value, narrow.to(_WIDE))

    def power(self, base: Value, exponent: Value) -> Value:
        """Of a base that is not negative. It stops growing once it has overflowed."""
        product = Variable(constant(_WIDE, 1))
        with loop(0, clamp(exponent, 0, 64).to(I64)):
            product.set(minimum(product.value * base, 2**63))
        return product.value

    def look_up(self, node: Node, indices: Sequence[Interval]) -> Interval:
        return self.table_range(node.slot)

    def wrapped(self, interval: Interval) -> Interval:
        fits = (interval.low >= UNKNOWN.low) & (interval.high <= UNKNOWN.high)
        return Interval(*(select(fits, *ends) for ends in zip(interval, UNKNOWN, strict=True)))
