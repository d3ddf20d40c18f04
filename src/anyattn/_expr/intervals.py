"""Interval arithmetic: the range of each integer and boolean step over a box of positions.

The rules are written once over any arithmetic: Python's integers bound a whole call, and a kernel's
values classify single blocks. A boolean is 0 or 1, so (0, 0) is never, (1, 1) always and (0, 1)
perhaps. Floats are not followed. A smaller box never gives a wider range.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from anyattn._expr.nodes import FLOATS, NARROW, Expression, Node
from anyattn._expr.promotion import limits


class Interval(NamedTuple):
    low: Any
    high: Any


UNKNOWN = Interval(-(2**63), 2**63 - 1)


def within_64_bits(interval: Interval) -> Interval:
    return interval if UNKNOWN.low <= interval.low and interval.high <= UNKNOWN.high else UNKNOWN


class Arithmetic:
    """Python's integers. A subclass brings others, which take `+`, `-`, `*` and comparisons."""

    def __init__(self, numbers: Sequence[Any] = (), table_ranges: Sequence[Interval] = ()) -> None:
        self._numbers, self._table_ranges = numbers, table_ranges

    def constant(self, number: int) -> Any:
        return number

    def choose(self, condition: Any, chosen: Any, otherwise: Any) -> Any:
        return chosen if condition else otherwise

    def floor_divide(self, value: Any, divisor: Any) -> Any:
        return value // divisor if divisor else 0

    def power(self, base: Any, exponent: Any) -> Any:
        return base ** max(0, min(exponent, 64))  # Any higher one has overflowed as well.

    def number(self, node: Node) -> Any:
        return int(self._numbers[node.slot])

    def look_up(self, node: Node, indices: Sequence[Interval]) -> Interval:
        return self._table_ranges[node.slot]

    def wrapped(self, interval: Interval) -> Interval:
        """The interval, or UNKNOWN if its values may have overflowed."""
        return within_64_bits(interval)


def intervals(
    expression: Expression, box: Mapping[str, Interval], arithmetic: Arithmetic
) -> list[Interval | None]:
    """One for each node, and None for the floats."""
    rules = _Rules(arithmetic)
    found: list[Any] = []
    for node in expression.nodes:
        arguments = [found[position] for position in node.arguments]
        if node.kind in FLOATS:
            found.append(None)
        elif node.op == "number":
            found.append(Interval(*[arithmetic.number(node)] * 2))
        elif node.op == "literal":
            found.append(rules.fixed(node.slot, node.slot))
        elif not arguments:
            found.append(box[node.op])
        elif any(argument is None for argument in arguments):
            found.append(rules.fixed(0, 1) if node.kind == "bool" else rules.fixed(*UNKNOWN))
        elif node.op == "lookup":
            found.append(arithmetic.look_up(node, arguments))
        elif node.op == "wrap":
            found.append(rules.wrap(arguments[0], *limits(NARROW[node.slot])))
        else:
            rule = getattr(rules, f"{node.kind}_{node.op}", None) or getattr(rules, node.op)
            found.append(arithmetic.wrapped(rule(*arguments)))
    return found


def prove(
    expression: Expression,
    box: Mapping[str, Interval],
    arithmetic: Arithmetic,
    shapes: Sequence[Sequence[Any]],
) -> tuple[Any, Any]:
    """The size of the largest integer step, and whether each index lies in its table's shape."""
    found: list[Any] = intervals(expression, box, arithmetic)
    zero = arithmetic.constant(0)
    used = sorted({at for node in expression.nodes for at in node.arguments if found[at]})
    sizes = [size for at in used for size in (-found[at].low, found[at].high)]
    stays_in_range = zero <= 0
    for node in expression.nodes:
        if node.op == "lookup":
            for at, length in zip(node.arguments, shapes[node.slot], strict=True):
                stays_in_range &= (found[at].low >= -length) & (found[at].high < length)
    return _Rules(arithmetic).most(zero, *sizes), stays_in_range


class _Rules:
    def __init__(self, arithmetic: Arithmetic) -> None:
        self._math = arithmetic
        self._choose = arithmetic.choose

    def fixed(self, low: int, high: int) -> Interval:
        return Interval(self._math.constant(low), self._math.constant(high))

    def least(self, *numbers: Any) -> Any:
        return reduce(lambda a, b: self._choose(a < b, a, b), numbers)

    def most(self, *numbers: Any) -> Any:
        return reduce(lambda a, b: self._choose(a > b, a, b), numbers)

    def _flag(self, condition: Any) -> Any:
        return self._choose(condition, self._math.constant(1), 0)

    def _either(self, condition: Any, chosen: Interval, otherwise: Interval) -> Interval:
        return Interval(
            *(self._choose(condition, *ends) for ends in zip(chosen, otherwise, strict=True))
        )

    def _corners(self, operate: Callable[[Any, Any], Any], x: Interval, y: Interval) -> Interval:
        first, second = (it[:1] if it.low is it.high else it for it in (x, y))
        corners = [operate(a, b) for a in first for b in second]
        return Interval(self.least(*corners), self.most(*corners))

    def add(self, x: Interval, y: Interval) -> Interval:
        return Interval(x.low + y.low, x.high + y.high)

    def sub(self, x: Interval, y: Interval) -> Interval:
        return Interval(x.low - y.high, x.high - y.low)

    def mul(self, x: Interval, y: Interval) -> Interval:
        return self._corners(lambda a, b: a * b, x, y)

    def neg(self, x: Interval) -> Interval:
        return Interval(-x.high, -x.low)

    def abs(self, x: Interval) -> Interval:
        return Interval(self.most(x.low, -x.high, 0), self.most(-x.low, x.high))

    def minimum(self, x: Interval, y: Interval) -> Interval:
        return Interval(self.least(x.low, y.low), self.least(x.high, y.high))

    def maximum(self, x: Interval, y: Interval) -> Interval:
        return Interval(self.most(x.low, y.low), self.most(x.high, y.high))

    def floordiv(self, x: Interval, y: Interval) -> Interval:
        size = self.abs(x).high
        keeps_sign = (y.low > 0) | (y.high < 0)
        exact = self._corners(self._math.floor_divide, x, y)
        return self._either(keeps_sign, exact, Interval(-size, size))

    def mod(self, x: Interval, y: Interval) -> Interval:
        first, last = (self._math.floor_divide(end, y.low) for end in x)
        one_period = (y.low >= y.high) & (y.low > 0) & (first >= last)
        exact = Interval(x.low - first * y.low, x.high - first * y.low)
        loose = Interval(self.least(y.low + 1, 0), self.most(y.high - 1, 0))
        return self._either(one_period, exact, loose)

    def power(self, x: Interval, n: Interval) -> Interval:
        sizes = self._corners(self._math.power, self.abs(x), n)
        is_even = (n.low >= n.high) & ((n.low & 1) < 1)
        return self._either((x.low >= 0) | is_even, sizes, Interval(-sizes.high, sizes.high))

    def less(self, x: Interval, y: Interval) -> Interval:
        return Interval(self._flag(x.high < y.low), self._flag(x.low < y.high))

    def less_equal(self, x: Interval, y: Interval) -> Interval:
        return Interval(self._flag(x.high <= y.low), self._flag(x.low <= y.high))

    def equal(self, x: Interval, y: Interval) -> Interval:
        return self.minimum(self.less_equal(x, y), self.less_equal(y, x))

    def where(self, condition: Interval, x: Interval, y: Interval) -> Interval:
        both = Interval(self.least(x.low, y.low), self.most(x.high, y.high))
        return self._either(condition.low > 0, x, self._either(condition.high > 0, both, y))

    def wrap(self, x: Interval, low: int, high: int) -> Interval:
        return self._either((x.low >= low) & (x.high <= high), x, self.fixed(low, high))

    def int_cast(self, x: Interval) -> Interval:
        return x

    def bool_cast(self, x: Interval) -> Interval:
        return self.bool_not(self.equal(x, self.fixed(0, 0)))

    def bool_not(self, x: Interval) -> Interval:
        return Interval(1 - x.high, 1 - x.low)

    bool_and, bool_or = minimum, maximum

    def bool_xor(self, x: Interval, y: Interval) -> Interval:
        return self.bool_not(self.equal(x, y))

    def int_not(self, x: Interval) -> Interval:
        return Interval(-1 - x.high, -1 - x.low)

    def int_and(self, x: Interval, y: Interval) -> Interval:
        loose = self.int_or(x, y)
        ends = [self._choose(z.low >= 0, z.high, loose.high) for z in (x, y)]
        not_negative = Interval(self._math.constant(0), self.least(*ends))
        return self._either((x.low >= 0) | (y.low >= 0), not_negative, loose)

    def int_or(self, x: Interval, y: Interval) -> Interval:
        """Holds for all three bitwise operations: none sets a bit above the operands' highest."""
        size = 2 * self.most(self.abs(x).high, self.abs(y).high)
        return Interval(self._choose((x.low >= 0) & (y.low >= 0), 0, -size), size)

    int_xor = int_or
