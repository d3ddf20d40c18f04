"""Typed values whose Python operators append LLVM instructions to the current function.

Instructions are kept as text: a kernel has thousands, and building them as `llvmlite.ir` objects
would be a large part of the first call. No floating-point operation carries a fast-math flag, so
NaN, infinity and the order of sums are exactly as written.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Literal, NamedTuple, TypeAlias

from anyattn._jit.target import Target


class Type(NamedTuple):
    kind: Literal["float", "bfloat", "int", "pointer"]
    bits: int
    lanes: int = 1

    @cache  # noqa: B019  (There are few types, and every instruction spells some.)
    def __str__(self) -> str:
        if self.kind == "float":
            element = {16: "half", 32: "float", 64: "double"}[self.bits]
        else:
            element = {"int": f"i{self.bits}", "bfloat": "bfloat", "pointer": "ptr"}[self.kind]
        return element if self.lanes == 1 else f"<{self.lanes} x {element}>"

    def vector(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    @property
    def element(self) -> Type:
        return self.vector(1)

    @property
    def size(self) -> int:
        return self.bits * self.lanes // 8

    @property
    def as_int(self) -> Type:
        return Type("int", self.bits, self.lanes)

    @property
    def suffix(self) -> str:
        """This type as the names of intrinsics spell it."""
        return (f"v{self.lanes}" if self.lanes > 1 else "") + f"{self.kind[0]}{self.bits}"


I1, I8, I16, I32, I64 = (Type("int", bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = (Type("float", bits) for bits in (16, 32, 64))
POINTER = Type("pointer", 64)

Operand: TypeAlias = "Value | int | float"
Index: TypeAlias = "Value | int"


def _arithmetic(
    on_ints: str | None, on_floats: str | None, *, swapped: bool = False
) -> Callable[[Value, Operand], Value]:
    def operate(self: Value, other: Operand) -> Value:
        left, right = matched(other, self) if swapped else matched(self, other)
        opcode = on_floats if left.type.kind == "float" else on_ints
        if opcode is None:
            raise TypeError(f"no such operation on {left.type}")
        result = I1.vector(left.type.lanes) if "cmp" in opcode else left.type
        return emit(result, f"{opcode} {left}, {right.name}")

    return operate


class Value:
    """A scalar or vector in a kernel. Numbers and scalars widen to match the other operand.

    Integers are signed, but `//`, `%` and `>>` are for values that are not negative.
    Adding to a pointer moves it by bytes.
    """

    __slots__ = ("name", "type")

    def __init__(self, type: Type, name: str) -> None:
        self.type = type
        self.name = name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known yet; branch on it with when()")

    def __add__(self, other: Operand) -> Value:
        if self.type.kind == "pointer":
            return emit(POINTER, f"getelementptr i8, {self}, {as_value(other, I64)}")
        return self._add(other)

    _add = __radd__ = _arithmetic("add", "fadd")
    __sub__ = _arithmetic("sub", "fsub")
    __rsub__ = _arithmetic("sub", "fsub", swapped=True)
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __truediv__ = _arithmetic(None, "fdiv")
    __rtruediv__ = _arithmetic(None, "fdiv", swapped=True)
    __floordiv__ = _arithmetic("udiv", None)
    __mod__ = _arithmetic("urem", None)
    __and__ = _arithmetic("and", None)
    __or__ = _arithmetic("or", None)
    __xor__ = _arithmetic("xor", None)
    __lshift__ = _arithmetic("shl", None)
    __rshift__ = _arithmetic("lshr", None)
    __lt__ = _arithmetic("icmp slt", "fcmp olt")
    __le__ = _arithmetic("icmp sle", "fcmp ole")
    __gt__ = _arithmetic("icmp sgt", "fcmp ogt")
    __ge__ = _arithmetic("icmp sge", "fcmp oge")
    equals = _arithmetic("icmp eq", "fcmp oeq")
    differs = _arithmetic("icmp ne", "fcmp une")

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return emit(self.type, f"fneg {self}") if self.type.kind == "float" else 0 - self

    def to(self, element: Type) -> Value:
        """The same numbers in another element type. True becomes 1."""
        source, result = self.type, element.vector(self.type.lanes)
        if source == result:
            return self
        wider = result.bits > source.bits
        opcode = {
            ("float", "float"): "fpext" if wider else "fptrunc",
            ("float", "int"): "fptosi",
            ("int", "float"): "uitofp" if source.bits == 1 else "sitofp",
            ("int", "int"): ("zext" if source.bits == 1 else "sext") if wider else "trunc",
        }[source.kind, result.kind]
        return emit(result, f"{opcode} {self} to {result}")

    def as_integer(self) -> Value:
        """A pointer's address."""
        return emit(I64, f"ptrtoint {self} to i64")

    def as_pointer(self) -> Value:
        return emit(POINTER, f"inttoptr {self} to ptr")

    def zero_extended(self, element: Type) -> Value:
        result = element.vector(self.type.lanes)
        return emit(result, f"zext {self} to {result}")

    def reinterpreted(self, result: Type) -> Value:
        return emit(result, f"bitcast {self} to {result}")


def constant(type: Type, number: float | Sequence[float]) -> Value:
    """One number in every lane, or one for each."""
    if isinstance(number, Sequence):
        if type.lanes == 1:
            return constant(type, number[0])
        element = type.element
        return Value(type, f"<{', '.join(str(constant(element, n)) for n in number)}>")
    if type.lanes > 1:
        return Value(type, f"splat ({constant(type.element, number)})")
    if type.kind == "pointer":
        return Value(type, "null")
    if type.kind == "int":
        half = 1 << (type.bits - 1)
        return Value(type, str((int(number) + half) % (2 * half) - half))
    if type.bits == 32:
        (number,) = struct.unpack("f", struct.pack("f", number))
    return Value(type, "0x" + struct.pack(">d", number).hex())


def as_value(operand: Operand, type: Type) -> Value:
    return operand if isinstance(operand, Value) else constant(type, operand)


def splat(scalar: Value, lanes: int) -> Value:
    if scalar.type.lanes == lanes:
        return scalar
    type = scalar.type.vector(lanes)
    first = emit(type, f"insertelement {type} poison, {scalar}, i32 0")
    return emit(type, f"shufflevector {first}, {type} poison, {I32.vector(lanes)} zeroinitializer")


def matched(*operands: Operand) -> list[Value]:
    """The operands as values of one type."""
    types = [operand.type for operand in operands if isinstance(operand, Value)]
    type = max(types, key=lambda candidate: candidate.lanes)
    if any(other != type and other != type.element for other in types):
        raise TypeError(f"operands differ in type: {', '.join(map(str, types))}")
    return [splat(as_value(operand, type), type.lanes) for operand in operands]


def select(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    lanes = condition.type.lanes
    first, second = (
        splat(value, max(lanes, value.type.lanes)) for value in matched(chosen, otherwise)
    )
    result = emit(first.type, f"select {condition}, {first}, {second}")
    if result.type.kind == "float" and result.type.lanes > 1:
        current().selections.add(result.name)
    return result


def maximum(first: Operand, second: Operand) -> Value:
    """The larger one, or `second` if either is NaN, which is one instruction on x86."""
    first, second = matched(first, second)
    return select(first > second, first, second)


def minimum(first: Operand, second: Operand) -> Value:
    """The smaller one, or `second` if either is NaN."""
    first, second = matched(first, second)
    return select(first < second, first, second)


def clamp(value: Operand, lowest: Operand, highest: Operand) -> Value:
    return minimum(highest, maximum(lowest, value))


def ceil_divide(value: Value, divisor: Index) -> Value:
    return (value + divisor - 1) // divisor


def bit_length(value: Value) -> Value:
    zeros = intrinsic(f"llvm.ctlz.{value.type.suffix}", value.type, value, constant(I1, 0))
    return value.type.bits - zeros


def fma(factor: Operand, other: Operand, addend: Operand) -> Value:
    factor, other, addend = matched(factor, other, addend)
    if not current().target.has_fma:
        return factor * other + addend
    return intrinsic(f"llvm.fma.{factor.type.suffix}", factor.type, factor, other, addend)


def absolute(value: Value) -> Value:
    if value.type.kind == "int":
        return maximum(value, -value)
    return intrinsic(f"llvm.fabs.{value.type.suffix}", value.type, value)


def intrinsic(name: str, result: Type, *arguments: Value) -> Value:
    current().declare(name, str(result), arguments)
    return emit(result, f"call {result} @{name}({', '.join(map(str, arguments))})")


def void_intrinsic(name: str, *arguments: Value) -> None:
    current().declare(name, "void", arguments)
    emit_void(f"call void @{name}({', '.join(map(str, arguments))})")


class Module:
    """The functions of one kernel while they are being written."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.functions: dict[str, str] = {}
        self.body: list[str] = []
        self.stack_slots: list[str] = []
        self.selections: set[str] = set()
        """The names of the vectors of floats that `select` made."""
        self._declarations: dict[str, str] = {}
        # Names are unique in the module, so a value used outside its function fails to parse.
        self._numbers = itertools.count()

    def fresh_name(self) -> str:
        return f"v{next(self._numbers)}"

    def declare(self, name: str, result: str, arguments: Sequence[Value]) -> None:
        if name not in self._declarations:
            types = ", ".join(str(argument.type) for argument in arguments)
            self._declarations[name] = f"declare {result} @{name}({types})"

    def __str__(self) -> str:
        header = f'target triple = "{self.target.triple}"'
        return "\n".join([header, *self._declarations.values(), *self.functions.values()])


_current: ContextVar[Module] = ContextVar("module")


def current() -> Module:
    return _current.get()


@contextmanager
def new_module(target: Target) -> Iterator[Module]:
    module = Module(target)
    token = _current.set(module)
    try:
        yield module
    finally:
        _current.reset(token)


def emit(type: Type, instruction: str) -> Value:
    module = current()
    name = "%" + module.fresh_name()
    module.body.append(f"{name} = {instruction}")
    return Value(type, name)


def emit_void(instruction: str) -> None:
    current().body.append(instruction)
