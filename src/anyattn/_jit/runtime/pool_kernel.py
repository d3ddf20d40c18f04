"""The native half of the thread pool: helpers that spin briefly for work, then sleep.

A caller offers seats at its job and starts on it at once. It waits only for helpers that took a
seat, so one that wakes late costs nothing.
"""

from __future__ import annotations

from dataclasses import dataclass

from anyattn._jit.flow import Variable, call, define, loop, repeat, when
from anyattn._jit.ir import I32, I64, POINTER, Value, constant
from anyattn._jit.memory import Fields, Record
from anyattn._jit.processor import pause
from anyattn._jit.runtime.waiting import NAP_FIELDS, SPINS, wait_while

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
    **NAP_FIELDS,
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
        wait_while(lambda: pool.atomic("finished").get() < seated, pool)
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
