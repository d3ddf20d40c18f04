"""The frame of every kernel: one `worker(job)` that each thread enters, to pull tasks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from anyattn.codegen.flow import Variable, define, repeat, subroutine, when
from anyattn.codegen.ir import I64, POINTER, Value, clamp, minimum, select
from anyattn.codegen.memory import CACHE_LINE, Fields, Record
from anyattn.codegen.processor import own_float_mode

ENTRY = "worker"
_TASKS_PER_CLAIM = 16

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
    return Fields((COUNTERS, HEADER, *records), address, fixed=True)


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
def claimed_units(
    job: Fields, segment_of: Callable[[Value], tuple[Value, Value]] | None = None
) -> Iterator[tuple[Value, Value]]:
    """Loops over this thread's tasks, each `(first unit, count)`.

    A thread claims several neighbouring tasks at once, so it can fetch the next one's data ahead.
    Claims shrink as the work runs out, so that threads finish together. No task is longer than
    `most_units` or leaves its segment; `segment_of(unit)` gives that one's start and stop.
    """
    counter = job.atomic("next_unit")
    with repeat() as claims:
        start = counter.get()
        left = job.units - start
        claims.only_while((left > 0) & still_wanted(job))
        share = clamp(
            (left + job.workers) // (2 * job.workers), 1, _TASKS_PER_CLAIM * job.most_units
        )
        stop = start + select(job.workers > 1, share, left)
        if segment_of:
            last_start, last_stop = segment_of(stop - 1)
            stop = select((last_start > start) & (stop < last_stop), last_start, stop)
        with when(counter.replace(start, stop)):
            position = Variable(start)
            with repeat() as tasks:
                first = position.value
                tasks.only_while((first < stop) & still_wanted(job))
                room = (minimum(stop, segment_of(first)[1]) if segment_of else stop) - first
                pieces = (room + job.most_units - 1) // job.most_units
                count = (room + pieces - 1) // pieces
                position.set(first + count)
                yield first, count


@contextmanager
def units_in_order(job: Fields) -> Iterator[Value]:
    """Loops over this thread's units, one at a time. Every earlier unit has then been started."""
    with repeat() as claims:
        unit = job.atomic("next_unit").add(1)
        claims.only_while((unit < job.units) & still_wanted(job))
        yield unit
