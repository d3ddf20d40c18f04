"""The names that anyattn needs from MAX and Mojo, and that they do not promise to keep."""

from __future__ import annotations

import ctypes
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from anyattn._core.errors import UnsupportedError

_RUNTIME = "libKGENCompilerRTShared" + (".dylib" if sys.platform == "darwin" else ".so")


class _Name(ctypes.Structure):
    _fields_ = (("text", ctypes.c_char_p), ("length", ctypes.c_size_t))


def import_op(graph: Any, name: str, package: Path) -> None:
    """MAX has no public way to give a graph an extension after it is made.

    A subgraph shares its parent's kernels, and then only needs to be told of them.
    """
    with _looking_up():
        import_kernels, known = graph._import_kernels, graph._kernel_library
    import_kernels([] if name in known else [package])


def insert_global(name: bytes, value: Any) -> None:
    """Into Mojo's runtime, which keeps the addresses of both."""
    with _looking_up():
        root = pkgutil.resolve_name("mojo._package_root:get_package_root")()
        insert = ctypes.CDLL(str(root / "lib" / _RUNTIME)).KGEN_CompilerRT_InsertGlobal
    insert.argtypes, insert.restype = (_Name, ctypes.c_void_p), None
    insert(_Name(name, len(name)), value)


@contextmanager
def _looking_up() -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError, OSError) as error:
        raise UnsupportedError(
            f"this release of MAX cannot load anyattn's op ({error}); MAX 26.7 can"
        ) from error
