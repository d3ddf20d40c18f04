"""Computes an expression on a kernel's scalars and vectors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, reduce

from anyattn._backends.cpu.captures import record_of
from anyattn._core.dtypes import BOOL, UNSIGNED, DType
from anyattn._expr.evaluate import LARGEST_CAST
from anyattn._expr.intervals import Interval
from anyattn._expr.nodes import NARROW, Expression, Node
from anyattn._jit import arithmetic, elementary, exact
from anyattn._jit.convert import narrow, stored_type, widen
from anyattn._jit.flow import Variable, loop, repeat, stack_slot, subroutine, when
from anyattn._jit.ir import (
    F32,
    F64,
    I1,
    I32,
    I64,
    Type,
    Value,
    absolute,
    clamp,
    constant,
    maximum,
    minimum,
    select,
    splat,
)
from anyattn._jit.memory import load, store
from anyattn._jit.vectors import any_lane, fold, from_lanes, goes_by, lane, reverse

_MOST_LOOKUPS_INLINED = 8
"""More would take long to compile."""


def _keeping_nan(extreme: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda x, y: select(x.differs(x), x, extreme(x, y))


_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "floordiv": arithmetic.floor_divide,
    "mod": arithmetic.modulo,
    "pow": arithmetic.power,
    "power": arithmetic.whole_power,
    "neg": operator.neg,
    "detach": lambda x: x,
    "abs": absolute,
    "minimum": _keeping_nan(minimum),
    "maximum": _keeping_nan(maximum),
    **{
        op: getattr(elementary, op)
        for op in ("exp", "exp2", "expm1", "log", "tanh", "sqrt", "floor", "sin", "cos")
    },
    "log2": partial(elementary.log, base=2),
    "log10": partial(elementary.log, base=10),
    "round": elementary.round_to_even,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Value.equals,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "where": select,
}


def _wrapped(value: Value, dtype: DType) -> Value:
    """A kernel has 32-bit integers only if every value fits them, before and after it wraps."""
    if 8 * dtype.size == value.type.bits:
        return value
    if dtype in UNSIGNED:
        return value & ((1 << 8 * dtype.size) - 1)
    return value.to(stored_type(dtype)).to(value.type.element)


def _gather(type: Type, table: Value, offsets: Value) -> Value:
    """Lanes often share one element, or have neighbouring ones, as in a relative bias."""

    def at_lane(number: int, read: Type = type.element) -> Value:
        return load(read, table + lane(offsets, number).to(I64))

    if type.lanes == 1:
        return at_lane(0)
    shortcuts: dict[int, Callable[[], Value]] = {
        0: lambda: splat(at_lane(0), type.lanes),
        type.element.size: lambda: at_lane(0, type),
        -type.element.size: lambda: reverse(at_lane(type.lanes - 1, type)),
    }
    found = Variable(constant(type, 0))
    with repeat() as search:
        for step, read in shortcuts.items():
            applies = goes_by(offsets, step)
            with when(applies):
                found.set(read())
            search.only_while(~applies)
        found.set(from_lanes([at_lane(number) for number in range(type.lanes)]))
        search.only_while(constant(I1, 0))
    return found.value


class Captures:
    """A kernel's view of one function's captured values."""

    def __init__(self, expression: Expression, address: Value, *, fixed: bool = True) -> None:
        self.expression = expression
        self.fields = record_of(expression).at(address, fixed=fixed)
        lookups = sum(node.op == "lookup" for node in expression.nodes)
        self._has_few_lookups = lookups <= _MOST_LOOKUPS_INLINED

    def axes(self, slot: int) -> list[tuple[Value, Value]]:
        """The length and the stride of each of a table's."""
        fields, rank = self.fields, self.expression.tables[slot].rank
        return [(fields[f"length{slot}_{at}"], fields[f"stride{slot}_{at}"]) for at in range(rank)]

    def range_over(
        self, slot: int, indices: Sequence[Interval], most: int, otherwise: Interval
    ) -> Interval:
        """Of a table's elements at these indices, unless there are more than `most`."""
        count = constant(I64, 1)
        for first, last in indices:
            count = minimum(count * minimum(last - first + 1, 1 << 31), 1 << 31)
        low, high = map(Variable, otherwise)
        with when(count <= most), ExitStack() as loops:
            low.set(otherwise.high)
            high.set(otherwise.low)
            offset = constant(I64, 0)
            for (first, last), (_, stride) in zip(indices, self.axes(slot), strict=True):
                offset = offset + loops.enter_context(loop(first, last + 1)) * stride
            element = self.read_table(slot, offset, I64)
            low.set(minimum(low.value, element))
            high.set(maximum(high.value, element))
        return Interval(low.value, high.value)

    def read_table(self, slot: int, offset: Value, element: Type) -> Value:
        """The elements at byte offsets."""
        dtype, table = self.expression.tables[slot].dtype, self.fields[f"table{slot}"]
        type = stored_type(dtype).vector(offset.type.lanes)
        if type.lanes == 1 or self._has_few_lookups:
            stored = _gather(type, table, offset)
        else:
            result = stack_slot(type)
            subroutine(
                f"gather_{dtype}_{offset.type.suffix}",
                lambda into, *place: store(into, _gather(type, *place)),
                *(result, table, offset),
            )
            stored = load(type, result)
        return stored.differs(0).to(element) if dtype == BOOL else widen(stored, dtype, element)


class Evaluation:
    """An expression, computed as far as the leaves given so far allow.

    Giving leaves in stages keeps what depends on the rows alone out of the loop over keys. A step
    whose operands are all scalars stays a scalar.
    """

    def __init__(self, captures: Captures, integer: Type, fault: Variable) -> None:
        self._captures, self._fault = captures, fault
        self._types = {"bool": I1, "int": integer, "float": F32, "double": F64}
        self._values: dict[int, Value] = {}
        self._overruns: list[tuple[int, Value]] = []
        self.indices: dict[int, list[Value]] = {}
        """Of each lookup so far, by its position. They are clamped, and not negative."""

    def given(self, leaves: Mapping[str, Value]) -> Evaluation:
        later = Evaluation(self._captures, self._types["int"], self._fault)
        values, later._overruns = dict(self._values), list(self._overruns)
        later._values, later.indices = values, dict(self.indices)
        for position, node in enumerate(self._captures.expression.nodes):
            if position in values:
                continue
            if node.op in leaves:
                values[position] = leaves[node.op].to(self._types[node.kind])
            elif node.op == "literal":
                values[position] = constant(self._types[node.kind], node.slot)
            elif node.op == "number":
                values[position] = self._captures.fields[f"number{node.slot}"].to(
                    self._types[node.kind]
                )
            elif node.arguments and all(argument in values for argument in node.arguments):
                arguments = [values[at] for at in node.arguments]
                if node.op == "lookup":
                    arguments = later.indices[position] = later._clamped(node, arguments)
                values[position] = later._compute(node, arguments)
        return later

    def result(self, matters: Value) -> Value:
        """The value. An index out of range is a fault in the lanes where `matters` is true."""
        for slot, overrun in self._overruns:
            self._fault.set(select(overrun & matters, slot + 1, self._fault.value))
        return self._values[self._captures.expression.result]

    def step(self, position: int) -> Value:
        return self._values[position]

    def _compute(self, node: Node, arguments: Sequence[Value]) -> Value:
        if node.op == "lookup":
            return self._look_up(node, arguments)
        if node.op == "wrap":
            return _wrapped(arguments[0], NARROW[node.slot])
        if node.op == "narrow":
            return widen(narrow(arguments[0], NARROW[node.slot]), NARROW[node.slot], F32)
        if node.precision == "exact" and node.op in exact.FUNCTIONS:
            return exact.compute(node.op, _OPERATIONS[node.op], *arguments)
        if node.op != "cast":
            return _OPERATIONS[node.op](*arguments)
        (value,), wanted = arguments, self._types[node.kind]
        if node.kind == "bool":
            return value.differs(0)
        if node.kind == "int" and value.type.kind == "float":
            return arithmetic.to_integer(value, I64, LARGEST_CAST).to(wanted)
        return value.to(wanted)

    def _clamped(self, node: Node, indices: Sequence[Value]) -> list[Value]:
        """Padding and hidden positions are computed too, so any index may be out of range."""
        clamped, overruns = [], []
        for index, (length, _) in zip(indices, self._captures.axes(node.slot), strict=True):
            length = length.to(self._types["int"])
            wrapped = select(index < 0, index + length, index)
            safe = clamp(wrapped, 0, length - 1)
            overruns.append(safe.differs(wrapped) | length.equals(0))
            clamped.append(safe)
        self._overruns.append((node.slot, reduce(operator.or_, overruns)))
        return clamped

    def _look_up(self, node: Node, indices: Sequence[Value]) -> Value:
        strides = (stride.to(self._types["int"]) for _, stride in self._captures.axes(node.slot))
        offsets = map(operator.mul, indices, strides)
        return self._captures.read_table(
            node.slot, reduce(operator.add, offsets), self._types[node.kind]
        )


def evaluating(
    expression: Expression,
    address: Value,
    vector: Type,
    body: Callable[[Evaluation, bool], None],
) -> None:
    """Runs `body(evaluation, is_usual)` with 32-bit integers if all values fit, else 64-bit ones.

    Both are in the kernel, so that no captured value can cause a new compilation.
    """
    captures = Captures(expression, address)
    fault = Variable(constant(I32.vector(vector.lanes), 0))
    uses_integers = any(
        expression.nodes[at].kind == "int" for node in expression.nodes for at in node.arguments
    )
    fits = captures.fields.fits_32_bits.differs(0) if uses_integers else constant(I1, 1)
    with when(fits):
        body(Evaluation(captures, I32, fault), True)
    if uses_integers:
        with when(~fits):
            body(Evaluation(captures, I64, fault), False)
    if expression.tables:
        with when(any_lane(fault.value.differs(0))):
            captures.fields.atomic("fault").exchange(fold(fault.value, maximum).to(I64))
