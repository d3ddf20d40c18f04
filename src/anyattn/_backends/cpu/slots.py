"""What an append is asked to write, and the generated code that finds and checks its slots."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

from anyattn._backends.cpu import append
from anyattn._backends.cpu.abi import aligned, element_size, has, integer_at, reserve, view_of
from anyattn._backends.cpu.append import RUN, Fault
from anyattn._jit.arithmetic import HASH_FACTOR
from anyattn._jit.flow import Variable, leave_with, loop, repeat, require, when
from anyattn._jit.ir import (
    F64,
    I32,
    I64,
    POINTER,
    Index,
    Value,
    as_value,
    bit_length,
    ceil_divide,
    clamp,
    constant,
    maximum,
    minimum,
    select,
)
from anyattn._jit.memory import Buffer, Fields, Record, clear, store


class Purpose(IntEnum):
    PAGES = 0
    SHARED_PAGES = 1
    """Sequences may write the same slot, and the last one's token stays."""
    QUANTISE = 2
    """There is only k, and each batch entry fills the page of its own number."""


class Appended(NamedTuple):
    """One call. Pages are `(pages, page_size, heads, D)`, and so are q and its result."""

    purpose: int
    k_pages: Any
    v_pages: Any
    k: Any
    v: Any
    block_table: Any
    lengths: Any
    layout: Any
    cu_seqlens: Any = None
    k_scale: Any = None
    v_scale: Any = None
    q: Any = None
    q_pages: Any = None
    cos: Any = None
    sin: Any = None
    is_interleaved: bool = False
    is_ordered: bool = False


JOB = append.JOB + Record(
    workspace=POINTER,
    workspace_size=I64,
    workspace_used=I64,
    batch=I64,
    # A bit for each argument that will be written and is a PyTorch tensor.
    written_tensors=I64,
    reads_tensors=I64,
)

_SEQUENCE = Record(length=I64, row=I64, count=I64)
_ELEMENTS_WORTH_A_THREAD = 1 << 15
_LARGEST_CAPACITY = 1 << 62


def find_slots(address: Value, threads: Value) -> Index:
    job = JOB.at(address)
    job.update(workspace_used=0, fault=0, run_count=0, units=0)
    sequences = _reserve(job, job.batch * _SEQUENCE.size)
    pages = _read_lengths(job, sequences)
    job.put("runs", _reserve(job, (pages + job.batch) * RUN.size))
    table = _RunsByPage(job, pages)
    elements = job.k_shape1 * (job.k_size + job.v_size) * job.tokens
    workers = Variable(clamp(elements // _ELEMENTS_WORTH_A_THREAD, 1, threads))
    is_shared = job.purpose.equals(Purpose.SHARED_PAGES)

    with _each_sequence(job, sequences) as (entry, sequence):
        done, page_size = Variable(0), job.k_pages_shape2
        with repeat() as runs:
            runs.only_while(done.value < sequence.count)
            position = sequence.length + done.value
            page, slot = _page(job, entry, position // page_size), position % page_size
            is_valid = (page >= 0) & (page < job.k_pages_shape0)
            _refuse_if(job, ~is_valid, Fault.BAD_PAGE, writer=entry, slot=position // page_size)
            count = minimum(sequence.count - done.value, page_size - slot)
            with table.on(page) as other:
                first = maximum(slot, other.slot)
                with when(first < minimum(slot + count, other.slot + other.count)):
                    _refuse_if(job, ~is_shared, Fault.WRITTEN_TWICE, page=page, slot=first)
                    workers.set(1)  # One thread writes them in order.
            place = {"position": position, "page": page, "slot": slot}
            table.add(_new_run(job, count, entry=entry, row=sequence.row + done.value, **place))
            done.set(done.value + count)
    with when(job.purpose.equals(Purpose.PAGES) & (job.batch > 1) & (job.tokens > 0)):
        _check_ownership(job, sequences, table)
    with when(has(job, "q")), _each_sequence(job, sequences) as (entry, sequence):
        place = {"position": sequence.length, "page": entry, "slot": constant(I64, 0)}
        _new_run(job, job.q_shape2, entry=entry, row=0, **place)

    row_size = select(has(job, "cos"), maximum(job.k_size, job.q_size) * F64.size, 0)
    job.update(workers=workers.value, scratch_size=aligned(row_size))
    job.put("scratch", _reserve(job, job.workers * job.scratch_size))
    return 0


def _reserve(job: Fields, size: Value) -> Value:
    address = reserve(job, size)
    require(job.workspace_used <= job.workspace_size, Fault.NO_MEMORY)
    return address


def _refuse_if(job: Fields, condition: Value, fault: Fault, **details: Value) -> None:
    with when(condition):
        job.update(**details)
        leave_with(fault)


@contextmanager
def _each_sequence(job: Fields, sequences: Value) -> Iterator[tuple[Value, Fields]]:
    with loop(0, job.batch) as entry:
        yield entry, _SEQUENCE.at(sequences + entry * _SEQUENCE.size)


def _read_lengths(job: Fields, sequences: Value) -> Value:
    """Returns the number of runs. Each number is read once, so it cannot change once checked."""
    page_size, rows, offsets = job.k_pages_shape2, job.k_shape2, view_of(job, "cu_seqlens")
    width = select(has(job, "block_table"), job.block_table_shape3, 1)
    is_huge = width.to(F64) * page_size.to(F64) >= _LARGEST_CAPACITY
    capacity, is_packed = select(is_huge, _LARGEST_CAPACITY, width * page_size), offsets.dtype > 0
    new_lengths, start, runs = view_of(job, "new_lengths"), Variable(0), Variable(0)
    job.put("tokens", select(is_packed, rows, job.batch * rows))
    require(new_lengths.shape3.equals(job.batch), Fault.BAD_ARGUMENT)
    with when(is_packed):
        require(integer_at(offsets, 0, 0).equals(0), Fault.BAD_ARGUMENT)
    with _each_sequence(job, sequences) as (entry, sequence):
        length = integer_at(view_of(job, "lengths"), 0, entry)
        require((length >= 0) & (length <= capacity), Fault.BAD_ARGUMENT)
        sequence.update(length=length, row=start.value, count=rows)
        with when(is_packed):
            stop = integer_at(offsets, 0, entry + 1)
            require((stop >= start.value) & (stop <= rows), Fault.BAD_ARGUMENT)
            sequence.put("count", stop - start.value)
            start.set(stop)
        count = sequence.count
        _refuse_if(job, count > capacity - length, Fault.FULL, writer=entry, slot=length + count)
        with when(job.pairs > 0):
            steps = maximum(count, select(job.is_ordered.differs(0), job.q_shape2, 1))
            require(steps.equals(0) | (length + steps <= job.cos_shape2), Fault.BAD_ARGUMENT)
        result = new_lengths.data + entry * new_lengths.column
        with when(element_size(new_lengths).equals(I32.size)):
            require(length + count < 1 << 31, Fault.BAD_ARGUMENT)
            store(result, (length + count).to(I32))
        with when(element_size(new_lengths).equals(I64.size)):
            store(result, length + count)
        with when(count > 0):
            runs.set(runs.value + ceil_divide(length % page_size + count, page_size))
    require(~is_packed | start.value.equals(rows), Fault.BAD_ARGUMENT)
    return runs.value


def _page(job: Fields, entry: Value, column: Value) -> Value:
    page = Variable(entry)
    with when(has(job, "block_table")):
        page.set(integer_at(view_of(job, "block_table"), entry, column))
    return page.value


def _new_run(job: Fields, count: Value, **fields: Index) -> Fields:
    run = RUN.at(job.runs + job.run_count * RUN.size)
    run.update(first=job.units, count=count, **fields)
    job.update(units=job.units + count, run_count=job.run_count + 1)
    return run


class _RunsByPage:
    """A hash table. It is sparse, since nearly all the pages that are looked up are not in it."""

    def __init__(self, job: Fields, runs: Value) -> None:
        bits = bit_length(runs) + 3
        size = as_value(POINTER.size, I64) << bits
        self._shift, self._buckets = 64 - bits, Buffer(_reserve(job, size), POINTER)
        clear(self._buckets.address, size)

    def _bucket(self, page: Value) -> Value:
        return (page * HASH_FACTOR) >> self._shift

    def add(self, run: Fields) -> None:
        bucket = self._bucket(run.page)
        run.put("same_hash", self._buckets.get(bucket))
        self._buckets.put(bucket, run.address)

    @contextmanager
    def on(self, page: Value) -> Iterator[Fields]:
        """Loops over the runs on a page."""
        link = Variable(self._buckets.get(self._bucket(page)))
        with repeat() as chain:
            chain.only_while(link.value.differs(0))
            run = RUN.at(link.value)
            with when(run.page.equals(page)):
                yield run
            link.set(run.same_hash)


def _check_ownership(job: Fields, sequences: Value, table: _RunsByPage) -> None:
    """No new token may go to a live slot of another sequence. One may reuse its own."""
    page_size = job.k_pages_shape2
    with _each_sequence(job, sequences) as (holder, sequence):
        with loop(0, ceil_divide(sequence.length, page_size)) as column:
            page = _page(job, holder, column)
            with table.on(page) as run:
                is_live = run.slot < sequence.length - column * page_size
                details = {"writer": run.entry, "holder": holder, "page": page, "slot": run.slot}
                _refuse_if(job, is_live & run.entry.differs(holder), Fault.TAKEN, **details)
