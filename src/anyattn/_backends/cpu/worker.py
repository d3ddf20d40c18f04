"""Generated code that each thread enters to do a share of a scheduled job.

A thread scans the masks, fills in padded rows, and then claims units and hands them to their
sequences' kernels. When all are claimed, it helps with the claims of slower threads. It waits only
for work that another thread has begun, so any number may enter.
"""

from __future__ import annotations

from anyattn._backends.cpu.abi import (
    CLAIM,
    KERNELS,
    MASKS,
    PLACE,
    SEGMENT,
    Task,
    attention_job,
    element_size,
    has,
    recipe_of,
    row_address,
    sequence_of,
    view_of,
)
from anyattn._jit.flow import Variable, call, function, last_where, loop, repeat, subroutine, when
from anyattn._jit.ir import (
    F32,
    F64,
    I16,
    I64,
    Value,
    ceil_divide,
    constant,
    maximum,
    minimum,
    select,
)
from anyattn._jit.memory import Atomic, Fields, store
from anyattn._jit.processor import pause
from anyattn._jit.runtime.waiting import wait_while, wake
from anyattn._jit.runtime.worker import claims, still_wanted

_TASKS_PER_CLAIM = 16
_MASK_BYTES_PER_TASK = 1 << 17


def work(address: Value, scratch: Value) -> None:
    job = attention_job(address)
    _scan_masks(job)
    with when(job.has_padding.differs(0)):
        _fill_padding(job)
    in_order = KERNELS.at(job.kernels).is_backward.differs(0)

    def end_of_claim(start: Value, wanted: Value) -> Value:
        """A claim that leaves its first run or segment ends with a whole one."""
        unit = _Unit(job, start)
        # A family's units are long, and come before all others.
        most = select(unit.sequence.members > 1, 1, _TASKS_PER_CLAIM * unit.recipe.most_units)
        stop = start + select(in_order, 1, minimum(wanted, most))
        last = _Unit(job, stop - 1)
        for first, size in (last.run, last.segment):
            stop = select((first > start) & (stop < first + size), first, stop)
        return stop

    own = CLAIM.at(job.claims + job.atomic("next_claim").add(1) * CLAIM.size)
    with claims(job, end_of_claim) as (start, stop):
        # Claims only rise, so between these two the record looks empty.
        own.atomic("start").exchange(start)
        own.atomic("stop").exchange(stop)
        subroutine("run_claim", _run_claim, address, own.address, scratch)
    with loop(0, job.workers) as number:
        subroutine("run_claim", _run_claim, address, job.claims + number * CLAIM.size, scratch)
    with when(~still_wanted(job)):
        wake(job.sleepers)


def _run_claim(address: Value, claim: Value, scratch: Value) -> None:
    """Every thread takes its tasks from the front, which bounds the unfinished segments."""
    job, next_unit = attention_job(address), CLAIM.at(claim).atomic("start")
    with repeat() as tasks:
        stop, start = CLAIM.at(claim).atomic("stop").get(), next_unit.get()
        tasks.only_while((start < stop) & still_wanted(job))
        unit = _Unit(job, start)
        room = minimum(stop, unit.run[0] + unit.run[1]) - start
        count = ceil_divide(room, ceil_divide(room, unit.recipe.most_units))
        with when(next_unit.replace(start, start + count)):
            _run_task(unit, count, _Unit(job, minimum(start + count, job.units - 1)), scratch)


class _Unit:
    """Where one unit of work lies. `segment` and `run` are `(first unit, number of units)`.

    A run is the most that one task may cover.
    """

    def __init__(self, job: Fields, unit: Value) -> None:
        index = function("find_sequence", _find_sequence, job.address, unit)
        place = PLACE.at(job.order + index * PLACE.size)
        self.job, self.sequence = job, sequence_of(job, place.entry)
        self.recipe = recipe_of(self.sequence)
        size = self.sequence.most_splits * self.sequence.row_units
        self.segment_number = (unit - place.first_unit) // size
        self.segment = (place.first_unit + self.segment_number * size, size)
        self.within_segment = unit - self.segment[0]
        run = select(self.recipe.task_spans_splits.differs(0), size, self.sequence.row_units)
        self.run = (unit - self.within_segment % run, run)
        self.group = place.entry * job.kv_heads + self.segment_number * self.sequence.task_heads


def _find_sequence(address: Value, unit: Value) -> Value:
    job = attention_job(address)
    return last_where(
        job.order_size, lambda at: PLACE.at(job.order + at * PLACE.size).first_unit <= unit
    )


def _run_task(unit: _Unit, count: Value, following: _Unit, scratch: Value) -> None:
    """Split-KV: the splits of a segment share a buffer, and the last to finish merges them."""
    job, is_split = unit.job, unit.sequence.most_splits > 1
    number = unit.sequence.first_segment + unit.segment_number
    segment, buffer = SEGMENT.at(job.segments + number * SEGMENT.size), Variable(0)
    with when(is_split):
        buffer.set(_buffer_of(job, segment.atomic("buffer")))
    partials = job.buffers + buffer.value * job.buffer_size
    units = (unit.segment[0], unit.within_segment, count)
    after = (following.group, following.within_segment)
    call(unit.recipe.task, *Task(job.address, scratch, unit.group, *units, partials, *after))
    with when(is_split):
        finished = segment.atomic("finished_units").add(count) + count
        # A cancelled task leaves its partials unwritten.
        with when(finished.equals(unit.segment[1]) & still_wanted(job)):
            call(unit.recipe.merge, job.address, scratch, unit.group, partials)
            _is_taken(job, buffer.value).exchange(0)


def _buffer_of(job: Fields, chosen: Atomic) -> Value:
    """`chosen` holds one more than the number of the segment's buffer, once it has one."""
    candidate = Variable(0)
    with repeat() as search:
        search.only_while(chosen.get().equals(0) & still_wanted(job))
        with when(_is_taken(job, candidate.value).replace(0, 1)):
            with when(~chosen.replace(0, candidate.value + 1)):
                _is_taken(job, candidate.value).exchange(0)
        candidate.set((candidate.value + 1) % job.buffer_count)
        pause()
    return maximum(chosen.get() - 1, 0)


def _is_taken(job: Fields, buffer: Value) -> Atomic:
    return Atomic(job.buffers_taken + buffer * I64.size)


def _scan_masks(job: Fields) -> None:
    """The rows of all the masks are numbered one after another."""
    counts = [job[f"{name}_spans_shape0"] for name in MASKS]
    total, scanned = sum(counts[1:], counts[0]), job.atomic("scanned_mask_rows")
    with when(total > 0):
        step = maximum(ceil_divide(constant(I64, _MASK_BYTES_PER_TASK), maximum(job.keys, 1)), 1)
        with repeat() as tasks:
            start = job.atomic("next_mask_row").add(step)
            tasks.only_while((start < total) & still_wanted(job))
            stop, first = minimum(start + step, total), constant(I64, 0)
            for name, count in zip(MASKS, counts, strict=True):
                rows = (maximum(start - first, 0), minimum(stop - first, count))
                with when(rows[0] < rows[1]):
                    scan = KERNELS.at(job.kernels)[f"scan_{name}"]
                    call(scan, job.address_of(name), job[f"{name}_spans"], *rows)
                first = first + count
            with when((scanned.add(stop - start) + (stop - start)).equals(total)):
                wake(job.sleepers, scanned)
        wait_while(job.sleepers, scanned, lambda rows: (rows < total) & still_wanted(job))


def _fill_padding(job: Fields) -> None:
    """Rows past `q_lengths` get zeros, and an lse of -inf."""
    heads = job.kv_heads * job.group
    with repeat() as entries:
        entry = job.atomic("next_padding").add(1)
        entries.only_while((entry < job.batch) & still_wanted(job))
        sequence = sequence_of(job, entry)
        first = sequence.q_start + sequence.queries
        with loop(0, heads) as head, loop(first, first + sequence.padding) as row:
            for name in ("out", "stats"):
                with when(has(job, name)):
                    _zero_row(view_of(job, name), row_address(job, name, entry, head, row))
            with when(has(job, "lse")):
                for type in (F32, F64):
                    with when(element_size(view_of(job, "lse")).equals(type.size)):
                        address = row_address(job, "lse", entry, head, row)
                        store(address, constant(type, float("-inf")))


def _zero_row(view: Fields, address: Value) -> None:
    size, wide = element_size(view), I64.vector(2)
    is_wide = view.column.equals(size) & (view.shape3 * size % wide.size).equals(0)
    with when(is_wide), loop(0, view.shape3 * size, wide.size) as at:
        store(address + at, constant(wide, 0))
    with when(~is_wide), loop(0, view.shape3) as column, loop(0, size, I16.size) as at:
        store(address + (column * view.column + at), constant(I16, 0))
