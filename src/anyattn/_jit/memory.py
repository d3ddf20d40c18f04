"""Loads, stores and atomics, and the layouts of memory shared between Python and a kernel."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import NamedTuple

from anyattn._jit.flow import loop
from anyattn._jit.ir import (
    F64,
    I32,
    I64,
    POINTER,
    Index,
    Operand,
    Type,
    Value,
    as_value,
    constant,
    current,
    emit,
    emit_void,
    intrinsic,
    void_intrinsic,
)

CACHE_LINE = 64


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def power_of_two_within(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)


def load(type: Type, address: Value, align: int = 1) -> Value:
    return emit(type, f"load {type}, {address}, align {align}")


def store(address: Value, value: Value, align: int = 1) -> None:
    emit_void(f"store {value}, {address}, align {align}")


def clear(address: Value, size: Index) -> None:
    """Zeroes a multiple of 8 bytes."""
    with loop(0, size, I64.size) as at:
        store(address + at, constant(I64, 0))


def prefetch(address: Value, *, level: int = 1) -> None:
    """Starts to bring a line into the given cache level. Any address is safe."""
    read, locality, data = (constant(I32, number) for number in (0, 4 - level, 1))
    void_intrinsic("llvm.prefetch.p0", address, read, locality, data)


def keep_order() -> None:
    """Stops LLVM from moving loads, stores and prefetches past this point. It costs nothing."""
    emit_void('fence syncscope("singlethread") seq_cst')


class Buffer(NamedTuple):
    """An array of scalars or vectors, aligned to its elements."""

    address: Value
    type: Type

    def at(self, index: Index) -> Value:
        return self.address + index * self.type.size

    def shifted(self, index: Index) -> Buffer:
        return Buffer(self.at(index), self.type)

    def viewed(self, type: Type) -> Buffer:
        return Buffer(self.address, type)

    def get(self, index: Index, lanes: int | None = None) -> Value:
        """One item, or `lanes` neighbouring scalars as a vector."""
        type = self.type.vector(lanes) if lanes else self.type
        return load(type, self.at(index), self.type.element.size)

    def put(self, index: Index, value: Operand) -> None:
        value = as_value(value, self.type)
        if value.type.element != self.type.element:
            raise TypeError(f"a buffer of {self.type} cannot hold {value.type}")
        if value.name in current().selections:
            # LLVM would fuse "load, select, store" into a masked store, which is slow on AMD.
            value = intrinsic(f"llvm.arithmetic.fence.{value.type.suffix}", value.type, value)
        store(self.at(index), value, self.type.element.size)


class Grid:
    """A matrix in scratch memory. Its rows are `pitch` items apart, and its columns `step`."""

    def __init__(self, buffer: Buffer, pitch: int, step: int = 1) -> None:
        self.buffer, self.pitch, self.step = buffer, pitch, step

    def get(self, row: Index, column: Index, lanes: int | None = None) -> Value:
        return self.buffer.shifted(row * self.pitch).get(column * self.step, lanes)

    def put(self, row: Index, column: Index, value: Operand) -> None:
        self.buffer.shifted(row * self.pitch).put(column * self.step, value)

    def from_row(self, row: Index) -> Grid:
        return Grid(self.buffer.shifted(row * self.pitch), self.pitch, self.step)

    def from_column(self, column: Index) -> Grid:
        return Grid(self.buffer.shifted(column * self.step), self.pitch, self.step)

    @property
    def transposed(self) -> Grid:
        return Grid(self.buffer, self.step, self.pitch)


class Atomic(NamedTuple):
    """A 64-bit integer that threads share. Every access is sequentially consistent."""

    address: Value

    def get(self) -> Value:
        return emit(I64, f"load atomic i64, {self.address} seq_cst, align 8")

    def exchange(self, value: Index) -> Value:
        return emit(I64, f"atomicrmw xchg {self.address}, {as_value(value, I64)} seq_cst")

    def add(self, amount: Index) -> Value:
        """Returns the value before."""
        return emit(I64, f"atomicrmw add {self.address}, {as_value(amount, I64)} seq_cst")

    def replace(self, expected: Index, new: Index) -> Value:
        """Stores `new` if the value is still `expected`, and says whether it was."""
        old, new = as_value(expected, I64), as_value(new, I64)
        pair = emit(I64, f"cmpxchg {self.address}, {old}, {new} seq_cst seq_cst")
        return emit(I64, f"extractvalue {{i64, i1}} {pair.name}, 0").equals(old)


class Record:
    """Named 8-byte fields, which Python packs and a kernel reads."""

    def __init__(self, **fields: Type) -> None:
        self.fields = fields
        self.offsets = {name: 8 * index for index, name in enumerate(fields)}
        self.size = 8 * len(fields)
        self.format = "".join({I64: "q", F64: "d", POINTER: "Q"}[type] for type in fields.values())

    def pack(self, values: Mapping[str, float]) -> bytes:
        return struct.pack("=" + self.format, *[values[name] for name in self.fields])

    def __add__(self, other: Record) -> Record:
        """One after the other."""
        assert not self.fields.keys() & other.fields.keys()
        return Record(**self.fields, **other.fields)

    def at(self, address: Value, *, fixed: bool = False) -> Fields:
        return Fields(self, address, fixed)


class Fields:
    """A record in a kernel's memory. Reading an attribute loads that field."""

    def __init__(self, record: Record, address: Value, fixed: bool) -> None:
        """`fixed` promises that only atomics change, so LLVM may move other loads out of loops."""
        self._record = record
        self.is_fixed = fixed
        self.address = address

    def _locate(self, name: str) -> tuple[Type, Value]:
        if name not in self._record.fields:
            raise AttributeError(name)
        return self._record.fields[name], self.address + self._record.offsets[name]

    def __getattr__(self, name: str) -> Value:
        type, address = self._locate(name)
        metadata = ", !invariant.load !{}" if self.is_fixed else ""
        return emit(type, f"load {type}, {address}, align 8{metadata}")

    __getitem__ = __getattr__

    def put(self, name: str, value: Operand) -> None:
        type, address = self._locate(name)
        store(address, as_value(value, type), align=8)

    def update(self, **values: Operand) -> None:
        for name, value in values.items():
            self.put(name, value)

    def address_of(self, name: str) -> Value:
        return self._locate(name)[1]

    def atomic(self, name: str) -> Atomic:
        return Atomic(self.address_of(name))


class Arena:
    """Lays out memory from an address, each piece starting a cache line."""

    def __init__(self, address: Value) -> None:
        self._address, self.size = address, 0

    @property
    def end(self) -> Value:
        return self._address + self.size

    def buffer(self, type: Type, count: int) -> Buffer:
        buffer = Buffer(self.end, type)
        self.size += round_up(type.size * count, CACHE_LINE)
        return buffer

    def grid(self, type: Type, rows: int, pitch: int) -> Grid:
        return Grid(self.buffer(type, rows * pitch), pitch)

    def fields(self, record: Record) -> Fields:
        return record.at(self.buffer(I64, len(record.fields)).address)
