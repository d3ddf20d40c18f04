"""Lowers an expression to a WGSL function of four keys at a time.

The source is made of this module's templates and of node numbers alone. Captured numbers and tables
are arguments, so a new value compiles nothing.
"""

from __future__ import annotations

from collections.abc import Iterator

from anyattn._backends.webgpu.device import float_bits
from anyattn._backends.webgpu.source import Source
from anyattn._core.dtypes import UNSIGNED
from anyattn._expr.nodes import FLOATS, NARROW, Expression, Function, Node

ADJUSTMENT = "adjustment"
"""Softcap and ALiBi. The slopes cover every head, so its indices need no check."""
ROLES = (ADJUSTMENT, "mask_mod", "score_mod")
"""Each has a word in the `faults` buffer, in this order."""

_TYPES = {"bool": "Bools", "int": "Ints", "float": "vec4f", "double": "vec4f"}
_LEAVES = {
    "score": "score",
    "b": "Ints(Int(block.b))",
    "h": "Ints(Int(row.h))",
    "q": "Ints(Int(row.i))",
    "kv": "Ints(keys)",
    "offset": "Ints(int_from(block.offset_low, block.offset_high))",
}
# A key with "exact" or a kind takes precedence over the bare name.
_TEMPLATES = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "mul exact": "unfused({0} * {1})",
    "div": "float_div({0}, {1})",
    "floordiv": "{kind}_floordiv({0}, {1})",
    "mod": "{kind}_mod({0}, {1})",
    "minimum": "min({0}, {1})",
    "minimum float": "float_minimum({0}, {1})",
    "maximum": "max({0}, {1})",
    "maximum float": "float_maximum({0}, {1})",
    "neg": "-{0}",
    "detach": "{0}",
    "abs": "abs({0})",
    "pow": "float_pow({0}, {1})",
    "power": "{kind}_power({0}, {1})",
    "pow exact": "exact_pow({0}, {1})",
    "exp": "exp({0})",
    "exp2": "exp2({0})",
    "exp2 exact": "exact_exp2({0})",
    "expm1": "float_expm1({0})",
    "log": "float_log({0})",
    "log exact": "exact_log({0}, LOG_OF_2, 1.0)",
    "log2": "exact_log({0}, vec2f(1, 0), 1.4426950409)",
    "log10": "float_log({0}) * 0.4342944819",
    "log10 exact": "exact_log10({0})",
    "tanh": "float_tanh({0})",
    "sqrt": "sqrt({0})",
    "sqrt exact": "exact_sqrt({0})",
    "floor": "floor({0})",
    "round": "round({0})",
    "sin": "float_sine({0}, 0u)",
    "cos": "float_sine({0}, 1u)",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "xor bool": "{0} != {1}",
    "not": "~{0}",
    "not bool": "!{0}",
    "where": "select({2}, {1}, {0})",
}


def table_name(role: str, slot: int) -> str:
    return f"{role}_table{slot}"


def add_expression(source: Source, role: str, expression: Expression) -> None:
    lines = [f"let x{n} = {value};" for n, value in enumerate(_values(role, expression))]
    result = _TYPES[expression.nodes[expression.result].kind]
    signature = f"{role}(score: vec4f, row: Row, keys: vec4i, matters: Bools) -> {result}"
    source.add_function(signature, [*lines, f"return x{expression.result};"])


def captured(role: str, function: Function) -> dict[str, int]:
    """The arguments that hold a function's numbers and the shapes of its tables."""
    arguments: dict[str, int] = {}
    for node in function.expression.nodes:
        if node.op == "number":
            number = function.numbers[node.slot]
            bits = float_bits(number) if node.kind in FLOATS else int(number)
            arguments |= {f"{role}_low{node.slot}": bits, f"{role}_high{node.slot}": bits >> 32}
    for slot, table in enumerate(function.tables):
        for axis, length in enumerate(table.form.shape):
            arguments[f"{table_name(role, slot)}_length{axis}"] = length
    return arguments


def _values(role: str, expression: Expression) -> Iterator[str]:
    for node in expression.nodes:
        arguments = [f"x{argument}" for argument in node.arguments]
        if node.op == "number":
            yield _number(role, node)
        elif node.op == "literal":
            yield f"Ints(Int({node.slot}))"
        elif node.op == "lookup":
            yield f"{_TYPES[node.kind]}({_lookup(role, node, arguments)})"
        elif node.op == "cast":
            truncates = node.kind == "int" and expression.nodes[node.arguments[0]].kind in FLOATS
            yield f"{'truncated' if truncates else _TYPES[node.kind]}({arguments[0]})"
        elif node.op == "wrap":
            dtype = NARROW[node.slot]
            yield f"int_wrap({arguments[0]}, {8 * dtype.size}u, {int(dtype not in UNSIGNED)})"
        elif node.op == "narrow":
            yield f"nearest_{NARROW[node.slot]}({arguments[0]})"
        elif arguments:
            kind = "float" if node.kind == "double" else node.kind
            keys = (f"{node.op} {node.precision}", f"{node.op} {kind}", node.op)
            template = next(_TEMPLATES[key] for key in keys if key in _TEMPLATES)
            yield template.format(*arguments, kind=kind)
        else:
            yield _LEAVES[node.op]


def _number(role: str, node: Node) -> str:
    low, high = (f"args.{role}_{half}{node.slot}" for half in ("low", "high"))
    scalars = {"bool": f"{low} != 0", "int": f"int_from({low}, {high})"}
    return f"{_TYPES[node.kind]}({scalars.get(node.kind, f'bitcast<f32>({low})')})"


def _lookup(role: str, node: Node, indices: list[str]) -> str:
    table, fault = table_name(role, node.slot), f"{ROLES.index(role)}, {node.slot}u"
    if role != ADJUSTMENT:
        indices = [
            f"checked({index}, args.{table}_length{axis}, matters, {fault})"
            for axis, index in enumerate(indices)
        ]
    steps = (f" + vec4i({at}) * args.{table}_stride{axis}" for axis, at in enumerate(indices))
    return f"{table}_gather(vec4i(args.{table}_base){''.join(steps)})"
