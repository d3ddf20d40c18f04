"""The frame of a parallel job: each thread enters `worker(job)` and claims units."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from anyattn._jit.flow import define, repeat, subroutine, when
from anyattn._jit.ir import I64, POINTER, Value, maximum
from anyattn._jit.memory import CACHE_LINE, Fields, Record
from anyattn._jit.processor import own_float_mode

ENTRY = "worker"

_SLOWDOWN = 3
"""A thread that is this many times slower than the others still finishes its share in time."""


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
        parts = _SLOWDOWN * (job.workers - 1) + 1
        share = maximum((left + parts // 2) // parts, 1)
        stop = end_of_claim(start, share)
        with when(counter.replace(start, stop)):
            yield start, stop
