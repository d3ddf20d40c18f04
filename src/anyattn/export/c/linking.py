"""What a library needs beyond a kernel: several programs in a module, tables, and results."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence

from anyattn.codegen.compiler import Program
from anyattn.codegen.flow import define
from anyattn.codegen.ir import I64, POINTER, Index, Type, Value, as_value, current, emit_void
from anyattn.codegen.memory import Buffer


def embed(program: Program, prefix: str) -> None:
    """Adds a program's functions to the current module, as private ones with prefixed names."""
    module = current()
    others, module.functions = module.functions, {}
    program.emit()
    own = re.compile(f"@({'|'.join(map(re.escape, module.functions))})(?![\\w.])")
    for name, text in module.functions.items():
        private = re.sub(r"^define (?!internal)", "define internal ", text)
        others[prefix + name] = own.sub(rf"@{prefix}\1", private)
    module.functions = others


def table(name: str, numbers: Iterable[int]) -> Buffer:
    items = [f"i64 {number}" for number in numbers]
    contents = f"[{len(items)} x i64] [{', '.join(items)}]"
    current().functions[name] = f"@{name} = private constant {contents}"
    return Buffer(Value(POINTER, f"@{name}"), I64)


def leave_with(result: Index) -> None:
    """Returns from the function that `export` is defining."""
    emit_void(f"ret {as_value(result, I64)}\n{current().fresh_name()}:")


def export(name: str, parameters: Sequence[Type], body: Callable[..., Index]) -> None:
    """Defines a public function that returns an integer."""
    define(name, parameters, lambda *values: leave_with(body(*values)), exported=True)
    functions = current().functions
    functions[name] = functions[name].replace("void", "i64", 1).replace("ret void", "unreachable")
