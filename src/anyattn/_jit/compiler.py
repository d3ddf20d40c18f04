"""Turns a program into machine code for any target. A library may embed several programs."""

from __future__ import annotations

import ctypes
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import llvmlite.binding as llvm

from anyattn._jit.ir import POINTER, Value, current, new_module
from anyattn._jit.target import Target

_TO_NEAREST = 0  # FE_TONEAREST


class Program(Protocol):
    """A frozen, hashable description of some code. Its `repr` says all that changes that code."""

    def emit(self) -> None:
        """Defines the program's functions in the current module."""

    def __hash__(self) -> int: ...


def object_code(program: Program, target: Target) -> bytes:
    machine = _machine(target)
    return bytes(machine.emit_object(_optimised(program, target, machine)))


def assembly(program: Program, target: Target) -> str:
    machine = _machine(target)
    return str(machine.emit_assembly(_optimised(program, target, machine)))


def listings(program: Program, target: Target) -> tuple[str, str]:
    """The optimised LLVM IR, and assembly whose comments mark the loops and the spills."""
    machine = _machine(target)
    machine.set_asm_verbosity(True)
    module = _optimised(program, target, machine)
    return str(module), str(machine.emit_assembly(module))


@cache
def initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target) -> Any:
    initialise()
    # Windows has no JITLink, so there code and constants may be loaded any distance apart.
    model = "large" if target.is_windows else "small"
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel=model
    )


@contextmanager
def _rounding_to_nearest() -> Iterator[None]:
    """Programs work out constants in Python, and the caller's mode must not get into the cache."""
    maths = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    mode = maths.fegetround()
    try:
        maths.fesetround(_TO_NEAREST)
        yield
    finally:
        maths.fesetround(mode)


def _optimised(program: Program, target: Target, machine: Any) -> Any:
    with _rounding_to_nearest(), new_module(target) as source:
        program.emit()
    module = llvm.parse_assembly(str(source))
    module.data_layout = str(machine.target_data)
    module.verify()
    # Programs arrive vectorised and unrolled. LLVM's full pipeline gives them no more speed than
    # these passes do, and adds two thirds to the compile time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.add_new_gvn_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    passes.run(module, llvm.create_pass_builder(machine, tuning))
    return module


def embed(program: Program, prefix: str) -> None:
    """Adds a program's functions to the current module, as private ones with prefixed names."""
    module = current()
    others, module.functions = module.functions, {}
    program.emit()
    own = re.compile(f"@({'|'.join(map(re.escape, module.functions))})(?![\\w.])")
    for name, text in module.functions.items():
        private = re.sub(r"^define dso_local ", "define internal ", text)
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
