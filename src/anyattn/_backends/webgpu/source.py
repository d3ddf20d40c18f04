"""Puts a kernel's WGSL together from the files in `wgsl/` and from generated functions.

The files have two directives, each closed by `#end`. `#if NAME`, with an optional `#else`, keeps
its lines if that constant is set. `#unroll i COUNT` repeats its lines with `i` as a constant, which
keeps arrays in registers whatever the driver does with loops. Each `args.name` in the source
becomes a 32-bit argument.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from importlib.resources import files
from typing import NamedTuple

ENABLE_SUBGROUPS = "enable subgroups;"
_INFINITY_BITS = 0x7F800000


class Buffer(NamedTuple):
    name: str
    element: str
    is_written: bool = False

    @property
    def binding_type(self) -> str:
        return "storage" if self.is_written else "read-only-storage"


class Kernel(NamedTuple):
    source: str
    buffers: tuple[Buffer, ...]
    arguments: tuple[str, ...]
    entry_point: str

    def words(self, arguments: Mapping[str, int]) -> list[int]:
        """The contents of the uniform buffer."""
        arguments = {"infinity_bits": _INFINITY_BITS, **arguments}
        return [arguments[name] & 0xFFFFFFFF for name in self.arguments]


class Source:
    def __init__(self, **constants: int | float) -> None:
        self.constants = constants
        self.aliases: dict[str, str] = {}
        self.buffers: list[Buffer] = []
        self.functions: list[str] = []

    def add_function(self, signature: str, lines: list[str]) -> None:
        self.functions += [f"fn {signature} {{", *(f"    {line}" for line in lines), "}"]

    def kernel(self, entry_point: str, *file_names: str) -> Kernel:
        folder = files("anyattn._backends.webgpu") / "wgsl"
        texts = [(folder / f"{name}.wgsl").read_text("utf-8") for name in file_names]
        lines = iter("\n".join(texts).splitlines())
        body = "\n".join([*self.functions, "", *_expanded(lines, self.constants)])
        arguments = tuple(dict.fromkeys(re.findall(r"\bargs\.(\w+)", body)))
        head = ["enable f16;"] if "f16" in self.aliases.values() else []
        head += [ENABLE_SUBGROUPS] if self.constants.get("SUBGROUPS") else []
        head += [f"const {k} = {v};" for k, v in self.constants.items() if not isinstance(v, bool)]
        head += [f"alias {name} = {meaning};" for name, meaning in self.aliases.items()]
        head += ["", "struct Arguments {", *(f"    {name}: i32," for name in arguments), "}", ""]
        head.append("@group(0) @binding(0) var<uniform> args: Arguments;")
        for n, (name, element, is_written) in enumerate(self.buffers, 1):
            space = f"storage, {'read_write' if is_written else 'read'}"
            head.append(f"@group(0) @binding({n}) var<{space}> {name}: array<{element}>;")
        source = "\n".join([*head, "", body, ""])
        return Kernel(source, tuple(self.buffers), arguments, entry_point)


def _expanded(lines: Iterator[str], constants: Mapping[str, int | float]) -> list[str]:
    """Reads up to the `#end` of the enclosing directive. An `#else` stays in the result."""
    result: list[str] = []
    for line in lines:
        match line.split():
            case ["#end"]:
                break
            case ["#if", name]:
                body = [*_expanded(lines, constants), "#else"]
                middle = body.index("#else")
                result += body[:middle] if constants.get(name) else body[middle + 1 : -1]
            case ["#unroll", index, count]:
                body = _expanded(lines, constants)
                indent = " " * min((len(it) - len(it.lstrip()) for it in body), default=0)
                for turn in range(int(constants.get(count, count))):
                    result += [f"{indent}{{ const {index} = {turn};"]
                    result += [*(f"    {it}" for it in body), f"{indent}}}"]
            case _:
                result.append(line)
    return result
