"""Files native kernels where the Mojo op finds them: in the globals of Mojo's runtime.

A graph holds only a kernel's number. An address would differ in each process, which would defeat
MAX's cache of compiled graphs and make a saved one dangerous.
"""

from __future__ import annotations

import ctypes
import sys
from functools import cache

from mojo._package_root import get_package_root  # type: ignore[import-untyped]

from anyattn._backends.cpu.c_library import FUNCTIONS, Library
from anyattn._jit.loader import keep_forever, load
from anyattn._jit.target import host_target

_RUNTIME = "libKGENCompilerRTShared" + (".dylib" if sys.platform == "darwin" else ".so")


class _Name(ctypes.Structure):
    _fields_ = (("text", ctypes.c_char_p), ("length", ctypes.c_size_t))


@cache
def register(library: Library) -> int:
    """Loads the library for the life of the process, and returns its number."""
    symbols = [f"{library.prefix}_{name}" for name in FUNCTIONS]
    addresses = list(load(library, host_target(), *symbols).values())
    entries = keep_forever((ctypes.c_void_p * len(addresses))(*addresses))
    name = keep_forever(f"anyattn {library.fingerprint}".encode())
    insert = ctypes.CDLL(str(get_package_root() / "lib" / _RUNTIME)).KGEN_CompilerRT_InsertGlobal
    insert.argtypes, insert.restype = (_Name, ctypes.c_void_p), None
    insert(_Name(name, len(name)), entries)
    return library.fingerprint
