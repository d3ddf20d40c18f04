"""Generated code that bounds a call's expressions, before any thread starts on it.

It decides whether 32-bit integers will do, and whether blocks may be skipped. The rules are those
of `expr.intervals`, computed in 128 bits so that an overflow of 64 shows.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from anyattn._backends.cpu.abi import EXPRESSIONS, open_job
from anyattn._backends.cpu.captures import record_of
from anyattn._backends.cpu.expressions import Captures
from anyattn._expr.bounds import LARGEST_TABLE_SCANNED, widest_range
from anyattn._expr.intervals import UNKNOWN, Interval, intervals
from anyattn._expr.nodes import Expression, Node
from anyattn._jit import arithmetic
from anyattn._jit.flow import Variable, define, loop, when
from anyattn._jit.ir import (
    I1,
    I64,
    POINTER,
    Type,
    Value,
    absolute,
    as_value,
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
    expression, fields = captures.expression, captures.fields
    extent = constant(_WIDE, 0)
    for slot, table in enumerate(expression.tables):
        axes = [
            (fields[f"length{slot}_{at}"], fields[f"stride{slot}_{at}"]) for at in range(table.rank)
        ]
        _scan_table(captures, slot, axes)
        spans = (length.to(_WIDE) * (absolute(step) + 1).to(_WIDE) for length, step in axes)
        extent = maximum(extent, sum(spans, constant(_WIDE, 0)))
    found: list[Any] = intervals(expression, box, _Wide(fields))
    magnitude, stays_in_range = constant(_WIDE, 0), constant(I1, 1)
    for at in sorted({at for node in expression.nodes for at in node.arguments if found[at]}):
        magnitude = maximum(magnitude, maximum(-found[at].low, found[at].high))
    for node in expression.nodes:
        for axis, at in enumerate(node.arguments if node.op == "lookup" else ()):
            length = fields[f"length{node.slot}_{axis}"].to(_WIDE)
            stays_in_range = stays_in_range & (found[at].low >= -length) & (found[at].high < length)
    fields.put("fits_32_bits", (maximum(magnitude, extent) < 2**31).to(I64))
    # A skipped block is not searched for bad indices, so skipping needs them proven good.
    fields.put("may_skip", (stays_in_range & (magnitude < 2**61)).to(I64))


def _scan_table(captures: Captures, slot: int, axes: Sequence[tuple[Value, Value]]) -> None:
    """Notes the range of a table's values."""
    dtype = captures.expression.tables[slot].dtype
    low, high = (Variable(end) for end in widest_range(dtype))
    if dtype.kind == "int":
        counts = [select(step.equals(0), 1, length) for length, step in axes]
        size = constant(I64, 1)
        for count in counts:
            size = minimum(size * minimum(count, 1 << 31), 1 << 31)
        with when(size <= LARGEST_TABLE_SCANNED), ExitStack() as loops:
            low.set(UNKNOWN.high)
            high.set(UNKNOWN.low)
            offset = constant(I64, 0)
            for count, (_, step) in zip(counts, axes, strict=True):
                offset = offset + loops.enter_context(loop(0, count)) * step
            element = captures.read_table(slot, offset, I64)
            low.set(minimum(low.value, element))
            high.set(maximum(high.value, element))
    captures.fields.update(**{f"low{slot}": low.value, f"high{slot}": high.value})


class _Wide:
    """The operands of every rule fit in 64 bits."""

    def __init__(self, captures: Fields) -> None:
        self._captures = captures

    def constant(self, number: int) -> Value:
        return constant(_WIDE, number)

    def choose(self, condition: Value, chosen: Any, otherwise: Any) -> Value:
        return select(condition, as_value(chosen, _WIDE), otherwise)

    def floor_divide(self, value: Value, divisor: Value) -> Value:
        narrow = arithmetic.floor_divide(value.to(I64), divisor.to(I64))
        return select(divisor.equals(-1), -value, narrow.to(_WIDE))

    def power(self, base: Value, exponent: Value) -> Value:
        """Of a base that is not negative. It stops growing once it has overflowed."""
        product = Variable(constant(_WIDE, 1))
        with loop(0, clamp(exponent, 0, 64).to(I64)):
            product.set(minimum(product.value * base, 2**63))
        return product.value

    def number(self, node: Node) -> Value:
        return self._captures[f"number{node.slot}"].to(_WIDE)

    def look_up(self, node: Node, indices: Sequence[Interval]) -> Interval:
        return Interval(*(self._captures[f"{end}{node.slot}"].to(_WIDE) for end in ("low", "high")))

    def wrapped(self, interval: Interval) -> Interval:
        fits = (interval.low >= UNKNOWN.low) & (interval.high <= UNKNOWN.high)
        return Interval(*(select(fits, *ends) for ends in zip(interval, UNKNOWN, strict=True)))
