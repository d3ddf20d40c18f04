"""Intel's AMX: eight tile registers, each of 16 rows of 64 bytes, and their bfloat16 product.

Kernels name the registers themselves. If LLVM chose them, it would configure the tiles anew in
every function, and could spill them.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from anyattn._jit.flow import stack_slot
from anyattn._jit.ir import I8, I64, Value, constant, void_intrinsic
from anyattn._jit.memory import store
from anyattn._jit.target import Target

ROWS = 16
_ROW_BYTES, _TILES = 64, 8

# The palette at byte 0, each tile's bytes in a row from byte 16, and its rows from byte 48.
_CONFIGURATION = [1, *[0] * 15, *[_ROW_BYTES, 0] * _TILES, *[0] * 16, *[ROWS] * _TILES, *[0] * 8]

_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


def is_in(target: Target) -> bool:
    return target.has("amx-tile") and target.has("amx-bf16")


def request_permission() -> bool:
    """Linux kills a process that uses tiles unasked. An old kernel or a sandbox may refuse."""
    if sys.platform != "linux":
        return True
    request = (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA)
    return not ctypes.CDLL(None).syscall(*map(ctypes.c_long, request))


@contextmanager
def configured() -> Iterator[None]:
    """Restores the thread's configuration after, since other libraries set theirs only once.

    A thread that had none gets none back, which releases the tiles.
    """
    block = I8.vector(len(_CONFIGURATION))
    saved, wanted = stack_slot(block), stack_slot(block)
    void_intrinsic("llvm.x86.sttilecfg", saved)
    store(wanted, constant(block, _CONFIGURATION))
    void_intrinsic("llvm.x86.ldtilecfg", wanted)
    yield
    void_intrinsic("llvm.x86.ldtilecfg", saved)


def zero(tile: int) -> None:
    void_intrinsic("llvm.x86.tilezero", constant(I8, tile))


def load_tile(tile: int, address: Value, stride: int, *, streams: bool = False) -> None:
    """Lines that stream are the first to leave the first-level cache."""
    name = "llvm.x86.tileloaddt164" if streams else "llvm.x86.tileloadd64"
    void_intrinsic(name, constant(I8, tile), address, constant(I64, stride))


def store_tile(tile: int, address: Value, stride: int) -> None:
    void_intrinsic("llvm.x86.tilestored64", constant(I8, tile), address, constant(I64, stride))


def add_product(sums: int, left: int, right: int) -> None:
    """sums += left x right. Each 32 bits of `left` and `right` hold two bfloat16."""
    void_intrinsic("llvm.x86.tdpbf16ps", *(constant(I8, tile) for tile in (sums, left, right)))
