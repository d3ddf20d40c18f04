"""The package's own threads: helpers that spin briefly for work, then sleep.

They run native code only, so waking them needs no GIL. A caller offers seats at its job and starts
on it at once. It waits only for helpers that took a seat, so one that wakes late costs nothing.
"""

from __future__ import annotations

import ctypes
import os
import threading
from ctypes import c_int, c_int64, c_ulong, c_void_p
from dataclasses import dataclass

from anyattn._jit.cpython import api_address
from anyattn._jit.flow import Variable, call, define, loop, repeat, when
from anyattn._jit.ir import I32, I64, POINTER, Value, constant
from anyattn._jit.loader import keep_forever, load
from anyattn._jit.memory import Fields, Record
from anyattn._jit.processor import pause
from anyattn._jit.runtime import ready
from anyattn._jit.runtime.threads import MAX_THREADS
from anyattn._jit.runtime.waiting import SPINS, sleepers_table, wait_while, wake
from anyattn._jit.target import host_target

POOL = Record(
    busy=I64,
    seats=I64,
    finished=I64,
    entry=POINTER,
    job=POINTER,
    helpers=POINTER,
    # CPython's portable locks, which work without the GIL.
    acquire=POINTER,
    release=POINTER,
    sleepers=POINTER,
)
HELPER = Record(asleep=I64, lock=POINTER, pool=POINTER)


@dataclass(frozen=True)
class PoolProgram:
    def emit(self) -> None:
        define("serve", [POINTER], _serve, exported=True)
        define("share", [POINTER, POINTER, POINTER, I64], _share, exported=True)


def _serve(address: Value) -> None:
    helper = HELPER.at(address)
    pool = POOL.at(helper.pool)
    idle = Variable(0)
    with repeat():
        seats = pool.atomic("seats").get()
        with when(seats > 0), when(pool.atomic("seats").replace(seats, seats - 1)):
            call(pool.entry, pool.job)
            pool.atomic("finished").add(1)
            wake(pool.sleepers, pool.atomic("finished"))
            idle.set(0)
        pause()
        idle.set(idle.value + 1)
        with when(idle.value > SPINS):
            _sleep(helper, pool)
            idle.set(0)


def _sleep(helper: Fields, pool: Fields) -> None:
    """Whoever clears `asleep` decides: a caller that does so releases the lock once."""
    helper.atomic("asleep").exchange(1)
    must_wait = Variable(1)
    with when(pool.atomic("seats").get() > 0):
        must_wait.set(1 - helper.atomic("asleep").exchange(0))
    with when(must_wait.value.equals(1)):
        call(pool.acquire, helper.lock, constant(I32, 1))


def _share(address: Value, entry: Value, job: Value, seats: Value) -> None:
    pool = POOL.at(address)
    # If another caller has the pool, its cores are in use: work alone.
    has_pool = pool.atomic("busy").replace(0, 1)
    with when(has_pool):
        _offer(pool, entry, job, seats)
    call(entry, job)
    with when(has_pool):
        seated = seats - pool.atomic("seats").exchange(0)
        wait_while(pool.sleepers, pool.atomic("finished"), lambda finished: finished < seated)
        pool.atomic("busy").exchange(0)


def _offer(pool: Fields, entry: Value, job: Value, seats: Value) -> None:
    pool.put("entry", entry)
    pool.put("job", job)
    pool.atomic("finished").exchange(0)
    pool.atomic("seats").exchange(seats)
    with loop(0, seats) as index:
        helper = HELPER.at(pool.helpers + index * HELPER.size)
        with when(helper.atomic("asleep").exchange(0).equals(1)):
            call(pool.release, helper.lock)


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


class _Pool:
    def __init__(self) -> None:
        self._serve, share = load(PoolProgram(), host_target(), "serve", "share").values()
        self._share = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_int64)(share)
        self._share_address = share
        memory = keep_forever((c_int64 * ((POOL.size + HELPER.size * MAX_THREADS) // 8))())
        self._address = ctypes.addressof(memory)
        self._started = 0
        self._starting = threading.Lock()
        state = dict.fromkeys(POOL.fields, 0) | {
            "helpers": self._address + POOL.size,
            "acquire": api_address("PyThread_acquire_lock"),
            "release": api_address("PyThread_release_lock"),
            "sleepers": sleepers_table(),
        }
        ctypes.memmove(self._address, POOL.pack(state), POOL.size)

    def run(self, entry: int, job: int, workers: int) -> None:
        if self._started < workers - 1:
            self._grow(workers - 1)
            ready.note(pool=self._address, share=self._share_address, helpers=self._started)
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


def run(entry: int, job: int, workers: int) -> None:
    """Runs `entry(job)` on this thread and on up to `workers - 1` helpers."""
    pool = _pools.get("shared") or _pools.setdefault("shared", _Pool())
    pool.run(entry, job, workers)
