"""Generates the functions through which a kernel reads and writes each array.

Buffers hold plain words, so no dtype needs a feature of the device. Addresses count elements. A
quad is four elements as float32, and a piece is the quads that one access moves, or else one quad.
"""

from __future__ import annotations

from typing import NamedTuple

from anyattn._backends.webgpu.source import Buffer, Source
from anyattn._core.dtypes import DType

_WORD_TYPES = {16: "vec4u", 8: "vec2u"}


class Storage(NamedTuple):
    """How an array lies on the device."""

    dtype: DType
    width: int = 1
    """Elements in one access."""

    @property
    def bytes(self) -> int:
        return self.width * self.dtype.size

    @property
    def quads(self) -> int:
        return max(self.width // 4, 1)

    @property
    def words(self) -> str:
        return _WORD_TYPES.get(self.bytes, "u32")


def add_reader(source: Source, name: str, storage: Storage, length: int | None) -> None:
    """`NAME_read(row, column)` gives a piece, with zeros from `length` on.

    A mask has no `length`. Its accesses stop at the workgroup's last key.
    """
    add_fetch(source, name, storage)
    source.constants[f"{name.upper()}_QUADS"] = storage.quads
    size = storage.dtype.size
    if storage.width >= 4:
        lines = [f"let words = {name}_fetch(row + column);"]
        swizzles = [f".{'xyzw'[size * n : size * (n + 1)]}" for n in range(storage.quads)]
        quads = [f"words{swizzle * (storage.quads > 1)}" for swizzle in swizzles]
    else:
        lines, starts = [], range(0, 4, storage.width)
        last = length - storage.width if length else f"(key_stop - 1) & {-storage.width}"
        for n in starts:
            value = f"{name}_fetch(row + min(column + {n}, {last}) * args.{name}_stride3)"
            if n and length and length % 4:
                value = f"select({storage.words}(), {value}, column + {n} < {length})"
            lines.append(f"let at{n} = {value};")
        quads = [_joined(storage, [f"at{n}" for n in starts])]
    lines.append(f"return array({', '.join(f'from_{storage.dtype}({it})' for it in quads)});")
    source.add_function(f"{name}_read(row: i32, column: i32) -> {_piece(storage)}", lines)


def add_gather(source: Source, name: str, storage: Storage, integers: bool = False) -> None:
    """`NAME_gather(addresses)` gives four elements, as floats or as the expressions' integers."""
    add_fetch(source, name, storage)
    lines = [f"let {axis} = {name}_fetch(at.{axis});" for axis in "xyzw"]
    if storage.bytes == 8:
        parts = (f"int_from(bitcast<i32>({it}.x), bitcast<i32>({it}.y))" for it in "xyzw")
        value = ", ".join(parts)
    elif integers and storage.bytes == 4:
        value = f"bitcast<vec4i>({_joined(storage, list('xyzw'))})"
    else:
        value = f"from_{storage.dtype}({_joined(storage, list('xyzw'))})"
    result = "Ints" if integers else "vec4f"
    lines.append(f"return {result}({value});")
    source.add_function(f"{name}_gather(at: vec4i) -> {result}", lines)


def add_writer(source: Source, name: str, storage: Storage, length: int) -> None:
    """`NAME_write(row, column, piece)` leaves out the elements from `length` on."""
    add_put(source, name, storage)
    source.constants[f"{name.upper()}_QUADS"] = storage.quads
    lines = [f"let bits{n} = to_{storage.dtype}(piece[{n}]);" for n in range(storage.quads)]
    elements = [f"bits{n}.{axis}" for n in range(storage.quads) for axis in "xyzw"]
    for n in range(0, min(len(elements), length), storage.width):
        words = _packed(elements[n : n + storage.width], storage.dtype.size)
        at = f"row + (column + {n}) * args.{name}_stride3"
        lines.append(f"if column + {n} < {length} {{ {name}_put({at}, {words}); }}")
    source.add_function(f"{name}_write(row: i32, column: i32, piece: {_piece(storage)})", lines)


def add_rows(source: Source, name: str) -> None:
    steps = " + ".join(f"{index} * args.{name}_stride{axis}" for axis, index in enumerate("abc"))
    signature = f"{name}_row(a: i32, b: i32, c: i32) -> i32"
    source.add_function(signature, [f"return args.{name}_base + {steps};"])


def add_fetch(source: Source, name: str, storage: Storage) -> None:
    """`NAME_fetch(address)` gives the bits of one access."""
    source.buffers.append(Buffer(f"{name}_words", storage.words))
    value = f"{name}_words[{_word_index(storage)}]"
    if storage.bytes < 4:
        value = f"extractBits({value}, {_first_bit(storage)}, {8 * storage.bytes}u)"
    source.add_function(f"{name}_fetch(at: i32) -> {storage.words}", [f"return {value};"])


def add_put(source: Source, name: str, storage: Storage) -> None:
    """`NAME_put(address, bits)` writes one access. Another thread may own the rest of its word."""
    word, element = f"{name}_words[{_word_index(storage)}]", storage.words
    lines = [f"{word} = bits;"]
    if storage.bytes < 4:
        element, shift = "atomic<u32>", _first_bit(storage)
        lines = [
            f"atomicAnd(&{word}, ~({256**storage.bytes - 1}u << ({shift})));",
            f"atomicOr(&{word}, bits << ({shift}));",
        ]
    source.buffers.append(Buffer(f"{name}_words", element, is_written=True))
    source.add_function(f"{name}_put(at: i32, bits: {storage.words})", lines)


def _piece(storage: Storage) -> str:
    return f"array<vec4f, {storage.quads}>"


def _word_index(storage: Storage) -> str:
    return f"u32(at) / {max(storage.bytes, 4) // storage.dtype.size}u"


def _first_bit(storage: Storage) -> str:
    return f"u32(at) % {4 // storage.dtype.size}u * {8 * storage.dtype.size}u"


def _joined(storage: Storage, accesses: list[str]) -> str:
    """The words of a quad, from the narrower accesses that make it up."""
    return (
        f"vec4u({', '.join(accesses)})" if storage.bytes == 8 else _packed(accesses, storage.bytes)
    )


def _packed(parts: list[str], size: int) -> str:
    """Values of `size` bytes, side by side in a word or a vector of words."""
    in_word = 4 // size
    words = [
        " | ".join(
            f"({part} << {8 * size * n}u)" if n else part
            for n, part in enumerate(parts[first : first + in_word])
        )
        for first in range(0, len(parts), in_word)
    ]
    return words[0] if len(words) == 1 else f"vec{len(words)}u({', '.join(words)})"
