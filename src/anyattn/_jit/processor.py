"""Control of the processor that a kernel runs on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from anyattn._jit.flow import stack_slot
from anyattn._jit.ir import I32, I64, Value, constant, current, emit_void, intrinsic, void_intrinsic
from anyattn._jit.memory import store

_MXCSR = 0x1F80  # Every exception masked, round to nearest.
_MXCSR_FLUSHES = 0x8040  # Flush to zero, denormals are zero.
_FPCR_FLUSHES = 1 << 24  # The other bits are zero: no traps, round to nearest.


@contextmanager
def own_float_mode(*, flushes: bool = True) -> Iterator[None]:
    """Rounds to nearest and flushes denormals, then restores the caller's modes and flags.

    Peaked scores give denormal weights, which cost some processors a hundred cycles each.
    """
    architecture = current().target.architecture
    if architecture == "x86_64":
        saved, wanted = stack_slot(I32), stack_slot(I32)
        void_intrinsic("llvm.x86.sse.stmxcsr", saved)
        store(wanted, constant(I32, _MXCSR | _MXCSR_FLUSHES * flushes))
        void_intrinsic("llvm.x86.sse.ldmxcsr", wanted)
        yield
        void_intrinsic("llvm.x86.sse.ldmxcsr", saved)
    elif architecture == "aarch64":
        control = intrinsic("llvm.aarch64.get.fpcr", I64)
        status = intrinsic("llvm.aarch64.get.fpsr", I64)
        void_intrinsic("llvm.aarch64.set.fpcr", constant(I64, _FPCR_FLUSHES * flushes))
        yield
        void_intrinsic("llvm.aarch64.set.fpcr", control)
        void_intrinsic("llvm.aarch64.set.fpsr", status)
    else:
        yield


def finish_first(vectors: Sequence[Value]) -> None:
    """Has these computed before any later load. It costs nothing.

    In a long unrolled loop LLVM would load far ahead, and then spill.
    """
    target = current().target
    constraint = {"x86_64": "v", "aarch64": "w"}.get(target.architecture)
    if constraint and not target.splits_vectors:
        operands, constraints = ", ".join(map(str, vectors)), f"{constraint}," * len(vectors)
        emit_void(f'call void asm sideeffect "", "{constraints}~{{memory}}"({operands})')


def pause() -> None:
    """Marks one turn of a spin loop, and takes some tens of cycles."""
    architecture = current().target.architecture
    if architecture == "x86_64":
        void_intrinsic("llvm.x86.sse2.pause")
    elif architecture == "aarch64":
        void_intrinsic("llvm.aarch64.isb", constant(I32, 15))
