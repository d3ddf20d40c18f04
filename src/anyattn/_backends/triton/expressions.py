"""Lowers an expression to a Triton function.

The source is made of this module's templates and of node numbers alone. Captured numbers and tables
are arguments, so a new value compiles nothing.
"""

from __future__ import annotations

import hashlib
import linecache
import struct
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import triton

from anyattn._backends.triton.kernels import operators
from anyattn._backends.triton.records import View, Wide
from anyattn._core.arrays import Array
from anyattn._expr.bounds import Bounded
from anyattn._expr.derive import derive, derive_by_tables
from anyattn._expr.nodes import FLOATS, LEAVES, NARROW, Expression, Node

_KEEP_NAN = "propagate_nan=tl.PropagateNan.ALL"
# A key with "exact" or a kind takes precedence over the bare name. A double is also a float.
_TEMPLATES = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "mul exact": "unfused({0} * {1})",
    "div": "float_div({0}, {1})",
    "floordiv": "int_floordiv({0}, {1})",
    "floordiv float": "float_floordiv({0}, {1})",
    "mod": "int_mod({0}, {1})",
    "mod float": "float_mod({0}, {1})",
    "minimum": "tl.minimum({0}, {1})",
    "minimum float": f"tl.minimum({{0}}, {{1}}, {_KEEP_NAN})",
    "maximum": "tl.maximum({0}, {1})",
    "maximum float": f"tl.maximum({{0}}, {{1}}, {_KEEP_NAN})",
    "neg": "-{0}",
    "detach": "{0}",
    "abs": "tl.abs({0})",
    "pow": "float_pow({0}, {1})",
    "power": "whole_power({0}, {1})",
    "exp": "tl.exp2({0} * LOG2_E)",
    "exp2": "tl.exp2({0})",
    "expm1": "expm1({0})",
    "log": "tl.log({0})",
    "log2": "tl.log2({0})",
    "log10": "tl.log({0}) * LOG10_E",
    "tanh": "tanh({0})",
    "sqrt": "tl.sqrt_rn({0})",
    "sqrt double": "tl.sqrt({0})",
    "floor": "tl.floor({0})",
    "round": "nearest({0})",
    "sin": "tl.sin({0})",
    "cos": "tl.cos({0})",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "where": "tl.where({0}, {1}, {2})",
}
# Doubles take these, and so do exact floats, to be rounded afterward.
_IN_FLOAT64 = {
    **{op: f"tl.{op}({{0}})" for op in ("exp", "exp2", "log", "sin", "cos")},
    **{op: f"double_{op}({{0}})" for op in ("log2", "log10", "expm1", "tanh")},
    "pow": "double_pow({0}, {1})",
    "power": "double_pow({0}, {1})",
}


def lower(bounded: Bounded, *, slope: bool = False, is_quick: bool = False) -> Any:
    """A function of `(captured, matters, score, b, h, q, kv, offset)`, or its slope by `score`."""
    expression = bounded.function.expression
    return _define(derive(expression) if slope else expression, bounded.fits_32_bits, is_quick)


def lower_learning(bounded: Bounded, slots: tuple[int, ...]) -> Any:
    """A function that takes the results' gradient for `matters`, and adds to those of tables."""
    return _define(bounded.function.expression, bounded.fits_32_bits, False, slots)


def captured(
    bounded: Bounded, view: Callable[[Array], View], fault: View | None, sums: Mapping[int, Array]
) -> Any:
    """The fault's place, the numbers, each table and its shape, their gradients, and a None."""
    function = bounded.function
    values: list[Any] = [fault]
    # Triton passes a float in 32 bits, so a double travels as an integer.
    doubles = _double_slots(function.expression)
    for slot, number in enumerate(function.numbers):
        if slot in doubles:
            (number,) = struct.unpack("q", struct.pack("d", number))
        values.append(number if type(number) is float else Wide(number))
    for table in function.tables:
        values += [view(table), *map(Wide, table.form.shape)]
    return (*values, *map(view, sums.values()), None)


@cache
def _double_slots(expression: Expression) -> set[int]:
    return {it.slot for it in expression.nodes if it.op == "number" and it.kind == "double"}


@cache
def _define(
    expression: Expression, fits_32_bits: bool, is_quick: bool, slots: tuple[int, ...] = ()
) -> Any:
    body = "".join(f"    {line}\n" for line in _lines(expression, fits_32_bits, slots))
    if is_quick:
        body = body.replace(" = tanh(", " = quick_tanh(")
    name = f"expression_{hashlib.sha256(body.encode()).hexdigest()[:24]}"
    source = f"def {name}(captured, matters, {', '.join(LEAVES)}):\n{body}"
    # Triton compiles a function from its source, which it finds through this cache.
    path = f"<{name}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    names = dict(vars(operators))
    exec(compile(source, path, "exec"), names)
    return triton.jit(names[name])


def _lines(expression: Expression, fits_32_bits: bool, learned: tuple[int, ...]) -> Iterator[str]:
    expression, slopes = derive_by_tables(expression, learned)
    integer = "tl.int32" if fits_32_bits else "tl.int64"
    types = {"bool": "tl.int1", "int": integer, "float": "tl.float32", "double": "tl.float64"}
    place = 1 + sum(node.op == "number" for node in expression.nodes)
    tables = []
    for table in expression.tables:
        tables.append(place)
        place += 1 + table.rank
    for position, node in enumerate(expression.nodes):
        arguments = [f"x{argument}" for argument in node.arguments]
        if node.op == "lookup":
            value = _converted(_lookup(node, arguments, tables[node.slot]), node, types)
        elif node.op == "cast":
            from_float = expression.nodes[node.arguments[0]].kind in FLOATS
            truncates = from_float and node.kind == "int"
            value = _converted(
                f"truncated({arguments[0]})" if truncates else arguments[0], node, types
            )
        elif node.op == "literal":
            value = f"tl.full((1, 1), {node.slot}, {types[node.kind]})"
        elif node.op == "wrap":
            value = f"{arguments[0]}.to(tl.{NARROW[node.slot]}).to({types['int']})"
        elif node.op == "narrow":
            value = f"{arguments[0]}.to(tl.{NARROW[node.slot]}).to(tl.float32)"
        elif arguments:
            value = _operation(node, arguments, types)
        else:
            source = f"captured[{1 + node.slot}]" if node.op == "number" else node.op
            if node.op == "number" and node.kind == "double":
                source = f"tl.cast(tl.cast({source}, tl.int64), tl.float64, bitcast=True)"
            value = f"as_tile({_converted(source, node, types)})"
        yield f"x{position} = {value}"
    for lookup, slope in slopes.items():
        node = expression.nodes[lookup]
        sums = f"captured[{place + learned.index(node.slot)}]"
        address = _address(node, [f"x{at}" for at in node.arguments], tables[node.slot], sums)
        yield f"add_to_table({address}, matters, x{slope})"
    result = f"x{expression.result}"
    is_score = expression.nodes[expression.result].kind in FLOATS
    yield f"return tl.broadcast_to({result}, score.shape)" if is_score else f"return {result}"


def _operation(node: Node, arguments: list[str], types: dict[str, str]) -> str:
    if node.op in _IN_FLOAT64 and (node.kind == "double" or node.precision == "exact"):
        wide = _IN_FLOAT64[node.op].format(*(f"{it}.to(tl.float64)" for it in arguments))
        return _converted(wide, node, types)
    traits = (node.precision, node.kind, "float" if node.kind == "double" else "")
    keys = (*(f"{node.op} {trait}" for trait in traits), node.op)
    return next(_TEMPLATES[key] for key in keys if key in _TEMPLATES).format(*arguments)


def _converted(value: str, node: Node, types: dict[str, str]) -> str:
    return f"({value} != 0)" if node.kind == "bool" else f"tl.cast({value}, {types[node.kind]})"


def _lookup(node: Node, indices: list[str], place: int) -> str:
    table = f"captured[{place}]"
    return f"decoded(tl.load({_address(node, indices, place, table)}), {table}.stored)"


def _address(node: Node, indices: list[str], place: int, table: str) -> str:
    """In the table at `place`, or in another view of its shape."""
    steps = (
        f"checked_index({index}, captured[{place + 1 + axis}], matters, captured[0], {node.slot})"
        f" * {table}.strides[{axis}]"
        for axis, index in enumerate(indices)
    )
    return f"{table}.base + {' + '.join(steps)}"
