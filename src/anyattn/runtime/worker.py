"""The frame of every kernel: one `worker(job)` that each thread enters, to pull tasks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from anyattn.codegen.flow import define, repeat, subroutine, when
from anyattn.codegen.ir import I64, POINTER, Value, clamp, select
from anyattn.codegen.memory import CACHE_LINE, Fields, Record
from anyattn.codegen.processor import own_float_mode

ENTRY = "worker"

# Threads write these, so they get a cache line apart from what is only read.
COUNTERS = Record(
    cancelled=I64,
    next_unit=I64,
    next_worker=I64,
    **{f"padding{index}": I64 for index in range(CACHE_LINE // 8 - 3)},
)
HEADER = Record(
    workers=I64, units=I64, most_units=I64, shared=POINTER, scratch=POINTER, scratch_size=I64
)


def job_fields(address: Value, *records: Record) -> Fields:
    """A job in memory: the runtime's fields, then the kernel's own."""
    return Fields((COUNTERS, HEADER, *records), address)


def define_worker(work: Callable[[Value, Value], None]) -> None:
    """Exports the entry point. `work(job, scratch)` runs once on each thread that takes part."""

    def enter(address: Value) -> None:
        job = job_fields(address)
        number = job.atomic("next_worker").add(1)
        with when(number < job.workers), own_float_mode():
            # A call, because LLVM may move arithmetic across a change of mode.
            subroutine("work", work, address, job.scratch + number * job.scratch_size)

    define(ENTRY, [POINTER], enter, exported=True)


def still_wanted(job: Fields) -> Value:
    return job.atomic("cancelled").get().equals(0)


@contextmanager
def claimed_units(job: Fields, boundary: Value | None = None) -> Iterator[tuple[Value, Value]]:
    """Loops over this thread's tasks, each `(first unit, count)`.

    Tasks start at `most_units` and shrink as the work runs out, so that threads finish together.
    None crosses a multiple of `boundary`.
    """
    counter = job.atomic("next_unit")
    with repeat() as claims:
        first = counter.get()
        left = job.units - first
        claims.only_while((left > 0) & still_wanted(job))
        share = select(job.workers > 1, left // (2 * job.workers), left)
        count = clamp(share, 1, job.most_units)
        if boundary is not None:
            room = boundary - first % boundary
            pieces = (room + count - 1) // count
            count = (room + pieces - 1) // pieces
        with when(counter.replace(first, first + count)):
            yield first, count
