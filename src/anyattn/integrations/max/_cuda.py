"""Launches the standalone GPU kernel for the Mojo op, in generated code and on the op's stream."""

from __future__ import annotations

import ast
import ctypes
import hashlib
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any

from anyattn._backends.cpu.c_library import ARGUMENTS
from anyattn._core.errors import UnsupportedError
from anyattn._jit.flow import define, require, result_of, stack_slot
from anyattn._jit.ir import F32, F64, I32, I64, POINTER, Value, as_value, constant
from anyattn._jit.loader import keep_forever, load
from anyattn._jit.memory import Fields, Record, store
from anyattn._jit.target import host_target

if TYPE_CHECKING:
    from anyattn._backends.triton.standalone import Argument, Standalone

REFUSED = -1

_ENTRIES = Record(launch=POINTER, launch_kernel=POINTER, kernel=POINTER)
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_OPERATORS: dict[type, Callable[[Value, Value], Value]] = {
    ast.Add: operator.add,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.Eq: Value.equals,
    ast.NotEq: Value.differs,
    ast.And: operator.and_,
    ast.Or: operator.or_,
}


@dataclass(frozen=True, repr=False)
class Launcher:
    """`launch(entries, arguments, stream)` gives a `CUresult`, or `REFUSED`."""

    kernel: Standalone
    device: int

    def __repr__(self) -> str:
        return f"Launcher({hashlib.sha256(repr((self.kernel, self.device)).encode()).hexdigest()})"

    @property
    def fingerprint(self) -> int:
        return int.from_bytes(hashlib.sha256(repr(self).encode()).digest()[:7], "big") + 1

    def entries(self) -> list[int]:
        """Loads the kernel for good. As a `CUkernel`, it runs in whatever context a stream has."""
        driver = ctypes.CDLL("libcuda.so.1")
        library, kernel, device = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int()
        image, shared_bytes = keep_forever(self.kernel.cubin), self.kernel.shared_bytes
        steps: dict[str, tuple[Any, ...]] = {
            "cuInit": (0,),
            "cuDeviceGet": (ctypes.byref(device), self.device),
            "cuLibraryLoadData": (ctypes.byref(library), image, None, None, 0, None, None, 0),
            "cuLibraryGetKernel": (ctypes.byref(kernel), library, self.kernel.entry.encode()),
            "cuKernelSetAttribute": (_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes, kernel, device),
        }
        for name, arguments in steps.items():
            if error := getattr(driver, name)(*arguments):
                raise UnsupportedError(f"NVIDIA's driver gave error {error} in {name}")
        pointers = (ctypes.cast(driver.cuLaunchKernel, ctypes.c_void_p), kernel)
        return [load(self, host_target(), "launch")["launch"], *(it.value or 0 for it in pointers)]

    def emit(self) -> None:
        define("launch", [POINTER, POINTER, POINTER], self._launch, exported=True, result=I64)

    def _launch(self, entries: Value, arguments: Value, stream: Value) -> Value:
        kernel, given, table = self.kernel, ARGUMENTS.at(arguments), _ENTRIES.at(entries)
        # The kernel was compiled for the graph's own scale.
        for formula, _ in (it for it in kernel.requirements if "scale" not in it.formula):
            require(_computed(formula, given), REFUSED)
        programs = _computed(kernel.programs, given)
        require(programs > 0, 0)
        values, addresses = (stack_slot(it, len(kernel.arguments)) for it in (I64, POINTER))
        for index, argument in enumerate(kernel.arguments):
            store(values + index * I64.size, _parameter(argument, given))
            store(addresses + index * POINTER.size, values + index * I64.size)
        sizes = (programs.to(I32), 1, 1, kernel.threads, 1, 1, kernel.shared_bytes)
        launch = (table.kernel, *(as_value(it, I32) for it in sizes), stream, addresses)
        return result_of(I32, table.launch_kernel, *launch, constant(POINTER, 0)).to(I64)


def _parameter(argument: Argument, given: Fields) -> Value:
    value = _computed(argument.formula, given)
    if argument.type == "float32":
        return value.reinterpreted(F64).to(F32)
    return value.to(I32) if argument.type == "int32" else value


def _computed(formula: str, given: Fields) -> Value:
    def value(node: ast.expr) -> Value:
        match node:
            case ast.Constant(int(number)):
                return constant(I64, number)
            case ast.Name(name):
                return given[name].as_integer() if given[name].type == POINTER else given[name]
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.BoolOp(op, operands):
                return reduce(_OPERATORS[type(op)], map(value, operands))
        raise NotImplementedError(formula)

    in_python = formula.replace("&&", "and").replace("||", "or").replace("_strides.", "_")
    return value(ast.parse(in_python, mode="eval").body)
