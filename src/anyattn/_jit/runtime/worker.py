"""The frame of a parallel job: each thread enters `worker(job)`, claims units, and may wait."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from anyattn._jit.flow import Variable, call, define, repeat, subroutine, when
from anyattn._jit.ir import I32, I64, POINTER, Value, constant, maximum, select
from anyattn._jit.memory import CACHE_LINE, Fields, Record
from anyattn._jit.processor import own_float_mode, pause

ENTRY = "worker"


def shared_counters(*names: str) -> Record:
    """Threads write these, so they get a cache line apart from what is only read."""
    padding = (f"after_{names[0]}{index}" for index in range(CACHE_LINE // 8 - len(names)))
    return Record(**dict.fromkeys((*names, *padding), I64))


HEADER = shared_counters("cancelled", "next_unit", "next_worker") + Record(
    workers=I64, units=I64, scratch=POINTER, scratch_size=I64
)
"""How every job starts. Its counters must be zero."""


def define_worker(
    work: Callable[[Value, Value], None], *, exported: bool = True, flushes: bool = True
) -> None:
    """Defines the entry point. `work(job, scratch)` runs once on each thread that takes part."""

    def enter(address: Value) -> None:
        job = HEADER.at(address, fixed=True)
        number = job.atomic("next_worker").add(1)
        with when(number < job.workers), own_float_mode(flushes=flushes):
            # A call, because LLVM may move arithmetic across a change of mode.
            subroutine("work", work, address, job.scratch + number * job.scratch_size)

    define(ENTRY, [POINTER], enter, exported=exported)


def still_wanted(job: Fields) -> Value:
    return job.atomic("cancelled").get().equals(0)


@contextmanager
def claims(
    job: Fields, end_of_claim: Callable[[Value, Value], Value]
) -> Iterator[tuple[Value, Value]]:
    """Loops over the ranges of units that this thread claims, each as `(start, stop)`.

    `end_of_claim(start, share)` gives a stop that is at most `share` further on. Shares shrink as
    the work runs out, so that threads finish together.
    """
    counter = job.atomic("next_unit")
    with repeat() as attempts:
        start = counter.get()
        left = job.units - start
        attempts.only_while((left > 0) & still_wanted(job))
        share = maximum((left + job.workers) // (2 * job.workers), 1)
        stop = end_of_claim(start, select(job.workers > 1, share, left))
        with when(counter.replace(start, stop)):
            yield start, stop


# A turn takes 15 to 50 ns, so this spans the Python between two calls and little more.
SPINS = 8192
_NAP_MICROSECONDS = 50

NAP_FIELDS = {"acquire_timed": POINTER, "held_lock": POINTER}
"""A portable sleep: CPython's timed wait, which needs no GIL, on a lock that is never released."""


def wait_while(condition: Callable[[], Value], nap: Fields) -> None:
    turns = Variable(0)
    with repeat() as waiting:
        waiting.only_while(condition())
        pause()
        turns.set(turns.value + 1)
        with when(turns.value > SPINS):
            # The other thread may have lost its core, perhaps to this very loop.
            call(
                nap.acquire_timed, nap.held_lock, constant(I64, _NAP_MICROSECONDS), constant(I32, 0)
            )
