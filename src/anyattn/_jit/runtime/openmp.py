"""Borrows PyTorch's OpenMP threads.

They spin for milliseconds after each operator, and would take the cores from a second pool.
libgomp hangs in the child of a thread that has a team, so a borrowed team is ended before a fork.
"""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache
from pathlib import Path

from anyattn._jit.runtime import ready

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/self/stat.
_PAUSE_SOFT = 1  # omp_pause_soft, which keeps the settings.


def run(entry: int, job: int, workers: int) -> bool:
    """Runs `entry(job)` on PyTorch's threads, if it has enough. Says whether it did."""
    global _noted_team
    torch_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
    runtime = torch_threads and _runtime()
    if not runtime or not torch_threads:
        return False
    # Always the whole team: libgomp ends the threads that a smaller one leaves out.
    team = torch_threads()
    if team < workers:
        return False
    if team != _noted_team:
        _noted_team = team
        names = ("omp_get_max_threads", "GOMP_parallel")
        addresses = {name: ctypes.cast(runtime[name], ctypes.c_void_p).value or 0 for name in names}
        ready.note(**addresses, openmp_size=team)
    runtime.GOMP_parallel(entry, job, team, 0)
    return True


@cache
def _runtime() -> ctypes.CDLL | None:
    if sys.platform != "linux" or _is_forked():
        return None
    try:
        # Looking through PyTorch's own library finds the very runtime that it is linked to.
        runtime = ctypes.CDLL(sys.modules["torch"]._C.__file__, mode=os.RTLD_NOLOAD)
        parallel, _ = runtime.GOMP_parallel, runtime.omp_pause_resource_all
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


def _before_fork() -> None:
    """The next parallel region, ours or PyTorch's, starts the team again."""
    if _noted_team and (runtime := _runtime()):
        runtime.omp_pause_resource_all(_PAUSE_SOFT)


def _after_fork() -> None:
    global _forked_since_import
    _forked_since_import = True
    _runtime.cache_clear()


_forked_since_import = False
_noted_team = 0
"""The size of the team that was last borrowed."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
