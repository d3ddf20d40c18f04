"""Turns a program into machine code for any target."""

from __future__ import annotations

from functools import cache
from typing import Any, Protocol

import llvmlite.binding as llvm

from anyattn.codegen.ir import new_module
from anyattn.codegen.target import Target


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


@cache
def initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target) -> Any:
    initialise()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


def _optimised(program: Program, target: Target, machine: Any) -> Any:
    with new_module(target) as source:
        program.emit()
    module = llvm.parse_assembly(str(source))
    module.data_layout = str(machine.target_data)
    module.verify()
    # Programs arrive vectorised and unrolled; doing it again would only cost compile time.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_unrolling = tuning.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return module
