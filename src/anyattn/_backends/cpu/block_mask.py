"""The block mask: a block of positions is hidden, visible or mixed, by interval arithmetic.

Nothing is stored for a block, so a mask function needs no memory at any length.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from anyattn._backends.cpu.addressing import HeadGroup
from anyattn._backends.cpu.expressions import Captures
from anyattn._backends.cpu.rows import KeyRange
from anyattn._backends.cpu.spec import AttentionSpec
from anyattn._expr.intervals import Arithmetic, Interval, intervals
from anyattn._expr.nodes import Expression, Node
from anyattn._jit import arithmetic
from anyattn._jit.flow import Variable, loop, stack_slot, subroutine, when
from anyattn._jit.ir import (
    I1,
    I64,
    Index,
    Value,
    as_value,
    bit_length,
    clamp,
    constant,
    maximum,
    minimum,
    select,
)
from anyattn._jit.memory import Buffer

_MOST_ELEMENTS_SCANNED = 2048
_FEWEST_STEP_KEYS = 8


class Verdict(NamedTuple):
    shows_all: Value
    shows_any: Value


class RowBox(NamedTuple):
    """The heads and queries of some rows, ends included."""

    heads: Interval
    queries: Interval


def query_heads(group: HeadGroup, kv_heads: Index = 1) -> Interval:
    return Interval(
        group.kv_head * group.job.group, (group.kv_head + kv_heads) * group.job.group - 1
    )


def box_of_rows(group: HeadGroup, first_row: Index, stop_row: Value, kv_heads: Index = 1) -> RowBox:
    queries = (as_value(row, I64) // group.job.group for row in (first_row, stop_row - 1))
    return RowBox(query_heads(group, kv_heads), Interval(*queries))


@contextmanager
def steps_of(group: HeadGroup, keys: KeyRange) -> Iterator[KeyRange]:
    """Loops over the keys of a tile, one block at a time if `mask_mod` has a table of blocks.

    Steps end at fixed keys, so a row's bits still do not depend on the rows beside it.
    """
    if not has_table_of_blocks(group.spec):
        yield keys
        return
    width, tile = block_size(group, "kv"), group.spec.block_kv
    width = select((width >= _FEWEST_STEP_KEYS) & (width < tile), width, tile)
    with loop(keys.start - keys.start % width, keys.stop, width) as first:
        yield KeyRange(maximum(first, keys.start), minimum(first + width, keys.stop))


def has_table_of_blocks(spec: AttentionSpec) -> bool:
    return "kv" in _block_slots(spec.mask_mod)


def block_size(group: HeadGroup, leaf: str) -> Value:
    """The queries or the keys in a block of the table. It is 0 if that is not known."""
    expression = group.spec.mask_mod
    slot = _block_slots(expression).get(leaf)
    if not expression or slot is None:
        return constant(I64, 0)
    return Captures(expression, group.job.mask_mod).fields[f"number{slot}"]


def _block_slots(expression: Expression | None) -> dict[str, int]:
    """Of the numbers m and n in a lookup such as `table[q_idx // m, kv_idx // n]`, by leaf."""
    nodes, follows_query = expression.nodes if expression else (), set[int]()
    for position, node in enumerate(nodes):
        if node.op == "q" or follows_query.intersection(node.arguments):
            follows_query.add(position)
            slots = {}
            for index in node.arguments if node.op == "lookup" else ():
                quotient = nodes[nodes[index].arguments[0] if nodes[index].op == "wrap" else index]
                operands = [nodes[at] for at in quotient.arguments]
                if quotient.op == "floordiv" and operands[1].op == "number":
                    slots[operands[0].op] = operands[1].slot
            if "kv" in slots:
                return slots
    return {}


def classify(group: HeadGroup, rows: RowBox, keys: KeyRange) -> Verdict:
    """What `mask_mod` is known to do to these rows and keys."""
    expression = group.spec.mask_mod
    if not expression:
        return Verdict(constant(I1, 1), constant(I1, 1))
    verdict = Buffer(stack_slot(I64.vector(2)), I64)
    ends = (group.entry, group.offset, *rows.heads, *rows.queries, keys.start, keys.stop - 1)
    subroutine(
        "classify_block",
        lambda *arguments: _bound(expression, *arguments),
        group.job.mask_mod,
        verdict.address,
        *ends,
    )
    return Verdict(verdict.get(0) > 0, verdict.get(1) > 0)


def _bound(
    expression: Expression, address: Value, result: Value, entry: Value, offset: Value, *ends: Value
) -> None:
    captures, verdict = Captures(expression, address), Buffer(result, I64)
    verdict.put(0, 0)
    verdict.put(1, 1)
    with when(captures.fields.may_skip.differs(0)):
        box = dict(zip(("h", "q", "kv"), map(Interval, ends[::2], ends[1::2]), strict=True))
        box |= {"b": Interval(entry, entry), "offset": Interval(offset, offset)}
        found = intervals(expression, box, BlockArithmetic(captures))[expression.result]
        assert found
        verdict.put(0, found.low)
        verdict.put(1, found.high)


class BlockArithmetic(Arithmetic):
    """Runs only when the whole call's bounds show that nothing overflows."""

    integer = I64

    def __init__(self, captures: Captures) -> None:
        self._captures = captures

    def constant(self, number: int) -> Value:
        return constant(self.integer, number)

    def choose(self, condition: Value, chosen: Any, otherwise: Any) -> Value:
        return select(condition, as_value(chosen, self.integer), otherwise)

    def floor_divide(self, value: Value, divisor: Value) -> Value:
        """Blocks are mostly powers of two, and a division is most of a block's time."""
        shifts = (divisor > 0) & (divisor & (divisor - 1)).equals(0) & (value >= 0)
        quotient = Variable(value >> ((bit_length(divisor) - 1) & 63))
        with when(~shifts):
            quotient.set(arithmetic.floor_divide(value, divisor))
        return quotient.value

    def power(self, base: Value, exponent: Value) -> Value:
        return arithmetic.whole_power(base, exponent)

    def number(self, node: Node) -> Value:
        return self._captures.fields[f"number{node.slot}"].to(self.integer)

    def wrapped(self, interval: Interval) -> Interval:
        return interval

    def look_up(self, node: Node, indices: Sequence[Interval]) -> Interval:
        """The range of the elements in reach, or of the whole table if they are many."""
        axes, whole = self._captures.axes(node.slot), self.table_range(node.slot)
        reach = [_wrapped(index, length) for index, (length, _) in zip(indices, axes, strict=True)]
        return self._captures.range_over(node.slot, reach, _MOST_ELEMENTS_SCANNED, whole)

    def table_range(self, slot: int) -> Interval:
        fields = self._captures.fields
        return Interval(*(fields[f"{end}{slot}"].to(self.integer) for end in ("low", "high")))


def _wrapped(index: Interval, length: Value) -> Interval:
    shift = select(index.high < 0, length, 0)
    spans_zero = (index.low < 0) & (index.high >= 0)
    low = select(spans_zero, 0, index.low + shift)
    high = select(spans_zero, length, index.high + shift)
    return Interval(*(maximum(clamp(end, 0, length - 1), 0) for end in (low, high)))
