"""Generated built-ins that read an append's arguments, check them, and find each token's slot.

They use the readers of `binding.py`. `_call/appending.py` calls them, and words their errors.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from typing import Any, NamedTuple

from anyattn._backends.cpu import append
from anyattn._backends.cpu.abi import AXES, VIEW, element_size, has, shape_of, view_of
from anyattn._backends.cpu.append import RUN, STRUCTURE, TENSORS, Fault, Scaling
from anyattn._backends.cpu.binding import FRAME, KNOWN, array_reader
from anyattn._backends.cpu.schedule import ALIGNMENT, integer_at
from anyattn._backends.cpu.shapes import lie_apart, to_bhsd
from anyattn._jit import cpython
from anyattn._jit.cpython import Python, define_builtin
from anyattn._jit.flow import Variable, call, function, leave_with, loop, repeat, require, when
from anyattn._jit.ir import (
    F64,
    I1,
    I32,
    I64,
    POINTER,
    Index,
    Value,
    absolute,
    as_value,
    bit_length,
    ceil_divide,
    clamp,
    constant,
    maximum,
    minimum,
    select,
)
from anyattn._jit.memory import Buffer, Fields, Record, clear, load, store
from anyattn._jit.runtime.worker import HEADER
from anyattn._problem.options import OPTIONS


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
READERS_AT = JOB.size
"""The readers work in an attention frame, which follows the job."""

_PLACES = {name: place for place, name in enumerate(Appended._fields)}
_READ_LIKE = {
    **dict.fromkeys(("k_pages", "v_pages", "k", "v", "q", "q_pages", "cos", "sin"), "k"),
    **dict.fromkeys(("block_table", "lengths", "cu_seqlens"), "kv_lengths"),
    **dict.fromkeys(("k_scale", "v_scale"), "k_scale"),
}
_CACHE = ("k_pages", "v_pages", "k_scale", "v_scale")
_SEQUENCE = Record(length=I64, row=I64, count=I64)

_NUMPY_FLAGS, _WRITEABLE = cpython.OBJECT_HEAD + 6 * POINTER.size, 0x400
_ELEMENTS_WORTH_A_THREAD = 1 << 15
_LARGEST_CAPACITY = 1 << 62
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class Slots:
    layout: tuple[int, ...] = cpython.LAYOUT

    def emit(self) -> None:
        define_builtin("read", 2, _read)
        define_builtin("locate", 2, _locate)
        define_builtin("start", 2, _start)


def _open(address: Value) -> tuple[Fields, Python]:
    return JOB.at(address), Python(KNOWN.at(FRAME.at(address + READERS_AT).known))


def _read(address: Value, arguments: Value, is_checked: Value) -> Value:
    """`read(arguments, is_checked)`: their structure as bytes, or 0 if Python must look at them.

    If it has, the arrays that are written are known to share no memory with any other.
    """
    job, python = _open(address)
    with when(function("read_call", _read_call, address, arguments, is_checked).equals(0)):
        leave_with(python.new_int(0))
    return python.new_bytes(job.address_of("purpose"), STRUCTURE.size)


def _read_call(address: Value, arguments: Value, is_checked: Value) -> Index:
    job, python = _open(address)
    given = {name: python.item(arguments, place) for name, place in _PLACES.items()}
    job.update(purpose=python.integer(given["purpose"])[0], reads_tensors=0, written_tensors=0)
    turns = ~python.is_(given["cos"], "none")
    for name in ("is_interleaved", "is_ordered"):
        job.put(name, (turns & python.is_(given[name], "true")).to(I64))
    for name in _READ_LIKE:
        _read_view(job, python, name, given[name])
    _holds(python.has_type(given["layout"], "str"))
    is_bshd = python.is_text(given["layout"], "bshd")
    _holds(is_bshd | python.is_text(given["layout"], "bhsd"))
    _check_batch(job)
    for name in TENSORS:
        is_number = python.has_type(given.get(f"{name}_scale", given[name]), "float")
        _describe(job, name, is_bshd | has(job, "cu_seqlens"), is_number)
    _check_agreement(job)
    for name in _CACHE:
        with when(_is_written(job, name)):
            is_tensor = _is_tensor(python, given[name]).to(I64)
            job.put("written_tensors", job.written_tensors | is_tensor << _PLACES[name])
            with when(python.has_type(given[name], "ndarray")):
                _holds((load(I32, given[name] + _NUMPY_FLAGS) & _WRITEABLE).differs(0))
    with when(~python.is_(is_checked, "true")):
        _check_memory(job)
    return 1


def _holds(condition: Value) -> None:
    require(condition, 0)


def _all(conditions: Any) -> Value:
    result: Value = reduce(operator.and_, conditions)
    return result


def _is_tensor(python: Python, thing: Value) -> Value:
    return python.has_type(thing, "tensor") | python.has_type(thing, "parameter")


def _read_view(job: Fields, python: Python, name: str, thing: Value) -> None:
    view = view_of(job, name)
    view.put("dtype", 0)
    with when(~python.is_(thing, "none")):
        reader = array_reader(OPTIONS[_READ_LIKE[name]])
        _holds(reader(job.address + READERS_AT, view.address, thing).differs(0))
        job.put("reads_tensors", job.reads_tensors | _is_tensor(python, thing).to(I64))


def _check_batch(job: Fields) -> None:
    _holds(has(job, "k") & has(job, "lengths"))
    job.put("batch", job.k_shape0)
    with when(job.purpose.differs(Purpose.QUANTISE)):
        _holds(has(job, "v") & has(job, "block_table") & job.block_table_rank.equals(2))
        job.put("batch", job.block_table_shape2)
    is_one_each = job.lengths_rank.equals(1) & job.lengths_shape3.equals(job.batch)
    _holds(job.lengths_rank.equals(0) | is_one_each)
    is_bounded = job.cu_seqlens_rank.equals(1) & job.cu_seqlens_shape3.equals(job.batch + 1)
    _holds(~has(job, "cu_seqlens") | is_bounded)
    job.update(pairs=0, cos_type=job.cos_dtype, sin_type=job.sin_dtype)
    with when(has(job, "cos")):
        _holds(has(job, "sin") & job.cos_rank.equals(2) & job.sin_rank.equals(2))
        _holds(job.cos_shape2.equals(job.sin_shape2) & job.cos_shape3.equals(job.sin_shape3))
        job.put("pairs", job.cos_shape3)


def _describe(job: Fields, name: str, is_bshd: Value, is_number: Value) -> None:
    """Checks one tensor beside its pages and scale, orders their axes, and notes its structure."""
    source, pages, scale = (view_of(job, name + part) for part in ("", "_pages", "_scale"))

    def note(**fields: Index) -> None:
        job.update(**{f"{name}_{field}": value for field, value in fields.items()})

    note(source=source.dtype, stored=0, factor=0, scaling=Scaling.NONE, size=0, is_strided=0)
    with when(has(job, name)):
        is_whole = source.rank.equals(4) & source.shape0.equals(job.batch)
        _holds(select(has(job, "cu_seqlens"), source.rank.equals(3), is_whole))
        _holds(has(job, f"{name}_pages") & pages.rank.equals(4))
        to_bhsd(source, is_bshd)
        to_bhsd(pages, constant(I1, 1))
        _holds(source.shape1.equals(pages.shape1) & source.shape3.equals(pages.shape3))
        gaps = Variable(_has_gaps(source) | _has_gaps(pages))
        if name != "v":
            with when(has(job, "cos")):
                _holds(2 * job.pairs <= source.shape3)
                tables = _has_gaps(view_of(job, "cos")) | _has_gaps(view_of(job, "sin"))
                gaps.set(gaps.value | tables)
        with when(has(job, f"{name}_scale")):
            scale.put("rank", 4)
            to_bhsd(scale, constant(I1, 1))
            for length, full in zip(shape_of(scale), shape_of(pages), strict=True):
                _holds(length.equals(1) | length.equals(full))
            is_per_channel = scale.shape3.differs(1)
            _holds(~is_per_channel | scale.row.equals(0) | job.purpose.equals(Purpose.QUANTISE))
            gaps.set(gaps.value | _has_gaps(scale))
            is_per_slot = (pages.shape0.equals(1) | scale.batch.differs(0)) & ~is_number
            is_per_slot = (pages.shape2.equals(1) | scale.row.differs(0)) & is_per_slot
            is_shared = scale.head.equals(0) & (pages.shape1 > 1)
            scaling = select(is_per_slot, Scaling.FITTED + is_shared.to(I64), Scaling.GIVEN)
            scaling = select(is_per_channel, Scaling.GIVEN_PER_CHANNEL, scaling)
            note(factor=scale.dtype, scaling=scaling)
        note(stored=pages.dtype, size=source.shape3, is_strided=gaps.value.to(I64))


def _has_gaps(view: Fields) -> Value:
    return view.column.differs(element_size(view)) & (view.shape3 > 1)


def _check_agreement(job: Fields) -> None:
    def alike(first: str, second: str) -> Value:
        return _all(job[f"{first}_shape{at}"].equals(job[f"{second}_shape{at}"]) for at in range(3))

    _holds(job.k_pages_shape2 > 0)
    _holds(~has(job, "v") | (alike("k", "v") & alike("k_pages", "v_pages")))
    _holds(~has(job, "q") | alike("q", "q_pages"))


def _is_written(job: Fields, name: str) -> Value:
    tensor, part = name.split("_")
    return has(job, tensor) if part == "pages" else job[f"{tensor}_scaling"] >= Scaling.FITTED


def _check_memory(job: Fields) -> None:
    """What is written must have memory of its own. Python decides wherever that is not plain."""
    for place, name in enumerate(_CACHE):
        view = view_of(job, name)
        with when(_is_written(job, name)):
            if name.endswith("pages"):
                axes = zip(AXES, shape_of(view), strict=True)
                _holds(_all(view[axis].differs(0) | (length < 2) for axis, length in axes))
            for other in (*_CACHE[:place], *_CACHE[place + 1 :], "k", "v", "q", "cos", "sin"):
                with when(has(job, other)):
                    addresses = view.address, job.address_of(other)
                    _holds(function("share_nothing", _share_nothing, *addresses).differs(0))


def _share_nothing(*addresses: Value) -> Index:
    """They lie apart, or like two slices of an array with one more axis, as K and V may."""
    require(lie_apart(*addresses).equals(0), 1)
    first, second = map(VIEW.at, addresses)
    _holds(_all(first[axis].equals(second[axis]) for axis in AXES))
    distance = second.data.as_integer() - first.data.as_integer()
    strides = [*(absolute(first[axis]) for axis in AXES), absolute(distance)]
    lengths = [*map(maximum, shape_of(first), shape_of(second)), constant(I64, 2)]
    # Each axis must step over all that those with smaller strides span.
    for axis, stride in enumerate(strides):
        span = maximum(element_size(first), element_size(second))
        for other, step in enumerate(strides):
            if other != axis:
                span = span + select(step <= stride, step * (lengths[other] - 1), 0)
        _holds((lengths[axis] < 2) | (stride >= span))
    return 1


def _locate(address: Value, new_lengths: Value, threads: Value) -> Value:
    """`locate(new_lengths, threads)`: finds the slots, fills the array, gives 0 or a `Fault`."""
    job, python = _open(address)
    read = array_reader(OPTIONS["kv_lengths"])
    with when(read(address + READERS_AT, job.address_of("new_lengths"), new_lengths).equals(0)):
        leave_with(python.new_int(Fault.BAD_ARGUMENT))
    return python.new_int(function("find_slots", _find_slots, address, python.integer(threads)[0]))


def _find_slots(address: Value, threads: Value) -> Index:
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
    job.update(workers=workers.value, scratch_size=_aligned(row_size))
    job.put("scratch", _reserve(job, job.workers * job.scratch_size))
    return 0


def _aligned(size: Value) -> Value:
    return (size + (ALIGNMENT - 1)) & -ALIGNMENT


def _reserve(job: Fields, size: Value) -> Value:
    used = job.workspace_used
    job.put("workspace_used", used + _aligned(size))
    require(job.workspace_used <= job.workspace_size, Fault.NO_MEMORY)
    return job.workspace + used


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
        return (page * _GOLDEN_RATIO) >> self._shift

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


def _start(address: Value, worker: Value, is_checking: Value) -> Value:
    """`start(worker, is_checking)`: readies a pass. Gives the threads for it, or runs it and 0."""
    job, python = _open(address)
    clear(address, HEADER.offsets["workers"])
    job.put("is_checking", python.is_(is_checking, "true").to(I64))
    with when(job.workers > 1):
        leave_with(python.new_int(job.workers))
    entry = python.integer(worker)[0].as_pointer()
    with python.without_the_gil():
        call(entry, address)
    return python.new_int(0)
