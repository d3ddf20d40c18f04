"""What a library needs beyond a kernel: several programs in one module, and constant tables."""

from __future__ import annotations

import re
from collections.abc import Iterable

from anyattn._jit.compiler import Program
from anyattn._jit.ir import POINTER, Value, current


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


def table(name: str, words: Iterable[int | str]) -> Value:
    """The address of some constant 64-bit words: numbers, or the names of functions."""
    items = [
        f"i64 ptrtoint (ptr @{word} to i64)" if isinstance(word, str) else f"i64 {word}"
        for word in words
    ]
    contents = f"[{len(items)} x i64] [{', '.join(items)}]"
    current().functions[name] = f"@{name} = private constant {contents}"
    return Value(POINTER, f"@{name}")
