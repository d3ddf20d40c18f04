"""The package's own threads. They run native code only, so waking them needs no GIL."""

from __future__ import annotations

import ctypes
import os
import threading
from ctypes import c_int, c_int64, c_ulong, c_void_p
from functools import cache

from anyattn._jit.loader import keep_forever, load
from anyattn._jit.runtime.pool_kernel import HELPER, POOL, PoolProgram
from anyattn._jit.runtime.threads import MAX_THREADS
from anyattn._jit.target import host_target

_new_lock = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_start_thread = ctypes.PYFUNCTYPE(c_ulong, c_void_p, c_void_p)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)
_NO_THREAD = c_ulong(-1).value


def _held_lock() -> int:
    lock: int | None = _new_lock()
    if not lock:
        raise MemoryError("no lock could be made for a thread")
    _acquire(lock, 0)
    return lock


def _address_of(function: str) -> int:
    return ctypes.cast(ctypes.pythonapi[function], c_void_p).value or 0


@cache
def nap_fields() -> dict[str, int]:
    """The values of `waiting.NAP_FIELDS`."""
    return {"acquire_timed": _address_of("PyThread_acquire_lock_timed"), "held_lock": _held_lock()}


class _Pool:
    def __init__(self) -> None:
        self._serve, share = load(PoolProgram(), host_target(), "serve", "share").values()
        self._share = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_int64)(share)
        memory = keep_forever((c_int64 * ((POOL.size + HELPER.size * MAX_THREADS) // 8))())
        self._address = ctypes.addressof(memory)
        self._started = 0
        self._starting = threading.Lock()
        state = dict.fromkeys(POOL.fields, 0) | {
            "helpers": self._address + POOL.size,
            "acquire": _address_of("PyThread_acquire_lock"),
            "release": _address_of("PyThread_release_lock"),
            **nap_fields(),
        }
        ctypes.memmove(self._address, POOL.pack(state), POOL.size)

    def run(self, entry: int, job: int, workers: int) -> None:
        if self._started < workers - 1:
            self._grow(workers - 1)
        self._share(self._address, entry, job, min(workers - 1, self._started))

    def _grow(self, helpers: int) -> None:
        with self._starting:
            while self._started < helpers:
                address = self._address + POOL.size + HELPER.size * self._started
                state = HELPER.pack({"asleep": 0, "lock": _held_lock(), "pool": self._address})
                ctypes.memmove(address, state, HELPER.size)
                # Counted first: an interrupt must not leave two threads with one record.
                self._started += 1
                if _start_thread(self._serve, address) == _NO_THREAD:
                    return  # Its seats stay empty, and the others do the work.


_pools: dict[str, _Pool] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)
    os.register_at_fork(after_in_child=nap_fields.cache_clear)


def run(entry: int, job: int, workers: int) -> None:
    """Runs `entry(job)` on this thread and on up to `workers - 1` helpers."""
    pool = _pools.get("shared") or _pools.setdefault("shared", _Pool())
    pool.run(entry, job, workers)
