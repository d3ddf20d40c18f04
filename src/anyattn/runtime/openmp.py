"""Borrows PyTorch's OpenMP threads.

They spin for milliseconds after each operator, and would take the cores from a second pool.
"""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/self/stat.


def run(entry: int, job: int, workers: int) -> bool:
    """Runs `entry(job)` on PyTorch's threads, if it has enough. Says whether it did."""
    torch_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
    runtime = torch_threads and _runtime()
    if not runtime or not torch_threads:
        return False
    # Always the whole team: libgomp ends the threads that a smaller one leaves out.
    team = torch_threads()
    if team < workers:
        return False
    runtime.GOMP_parallel(entry, job, team, 0)
    return True


@cache
def _runtime() -> ctypes.CDLL | None:
    if sys.platform != "linux" or _is_forked():
        return None
    try:
        # Looking through PyTorch's own library finds the very runtime that it is linked to.
        runtime = ctypes.CDLL(sys.modules["torch"]._C.__file__, mode=os.RTLD_NOLOAD)
        parallel = runtime.GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return runtime


def _is_forked() -> bool:
    """libgomp hangs in a forked child, and the fork may have come before anyattn's import."""
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return _forked_since_import or bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, ValueError, IndexError):
        return True


def _after_fork() -> None:
    global _forked_since_import
    _forked_since_import = True
    _runtime.cache_clear()


_forked_since_import = False
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
