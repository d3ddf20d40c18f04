"""Loads programs into this process: from memory, from the disk cache, or by compiling them."""

from __future__ import annotations

import ctypes
import itertools
import os
import threading
from functools import cache
from typing import Any, TypeVar

import llvmlite.binding as llvm

from anyattn._jit import cache as disk
from anyattn._jit import compiler
from anyattn._jit.compiler import Program
from anyattn._jit.target import Target, host_target

T = TypeVar("T")

_libraries: dict[tuple[Program, Target], dict[str, int]] = {}
_library_numbers = itertools.count()
_lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    # A child must not inherit LLVM halfway through another thread's compilation.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def load(program: Program, target: Target, *symbols: str) -> dict[str, int]:
    """The addresses of all the program's exported functions, valid until the process ends."""
    identity = (program, target)
    if identity not in _libraries:
        with _lock:
            if identity not in _libraries:
                _libraries[identity] = _link(_code(program, target), symbols)
    return _libraries[identity]


def _code(program: Program, target: Target) -> bytes:
    key = disk.key_of(program, target)
    code = disk.read(key)
    if code is None:
        code = compiler.object_code(program, target)
        disk.write(key, code)
    return code


def _link(code: bytes, symbols: tuple[str, ...]) -> dict[str, int]:
    builder = llvm.JITLibraryBuilder().add_object_img(code)
    for symbol in symbols:
        builder.export_symbol(symbol)
    library = keep_forever(builder.link(_engine(), f"anyattn{next(_library_numbers)}"))
    return {symbol: int(library[symbol]) for symbol in symbols}


@cache
def _engine() -> Any:
    compiler.initialise()
    # JITLink keeps an object in one piece. The default linker maps each section wherever there is
    # room, and aborts if code and constants land on either side of 2 GB of weights.
    return keep_forever(llvm.create_lljit_compiler(use_jit_link=not host_target().is_windows))


def keep_forever(thing: T) -> T:
    """Spares an object even from the interpreter's exit, when native threads may still use it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing
