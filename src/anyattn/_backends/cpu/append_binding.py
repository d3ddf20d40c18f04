"""Generated built-ins that read an append's arguments, check their shapes, and start the kernel.

`_call/appending.py` calls them, and words their errors.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import reduce
from typing import Any

from anyattn._backends.cpu.abi import AXES, VIEW, element_size, has, shape_of, view_of
from anyattn._backends.cpu.append import STRUCTURE, TENSORS, Fault, ScaleSource
from anyattn._backends.cpu.readers import FRAME, KNOWN, array_reader
from anyattn._backends.cpu.shapes import axes_overlap, lie_apart, to_bhsd
from anyattn._backends.cpu.slots import JOB, Appended, Purpose, find_slots
from anyattn._jit import cpython
from anyattn._jit.cpython import Python, define_builtin
from anyattn._jit.flow import Variable, call, function, leave_with, require, when
from anyattn._jit.ir import (
    I1,
    I32,
    I64,
    POINTER,
    Index,
    Value,
    absolute,
    constant,
    maximum,
    select,
)
from anyattn._jit.memory import Fields, clear, load
from anyattn._jit.runtime.worker import HEADER
from anyattn._problem.options import OPTIONS

READERS_AT = JOB.size
"""The readers work in an attention frame, which follows the job."""

_PLACES = {name: place for place, name in enumerate(Appended._fields)}
_READ_LIKE = {
    **dict.fromkeys(("k_pages", "v_pages", "k", "v", "q", "q_pages", "cos", "sin"), "k"),
    **dict.fromkeys(("block_table", "lengths", "cu_seqlens"), "kv_lengths"),
    **dict.fromkeys(("k_scale", "v_scale"), "k_scale"),
}
_CACHE = ("k_pages", "v_pages", "k_scale", "v_scale")
_NUMPY_FLAGS, _WRITEABLE = cpython.OBJECT_HEAD + 6 * POINTER.size, 0x400


@dataclass(frozen=True)
class AppendBinding:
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

    note(source=source.dtype, stored=0, factor=0, scaling=ScaleSource.NONE, size=0, is_strided=0)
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
            scaling = select(is_per_slot, ScaleSource.FITTED + is_shared.to(I64), ScaleSource.GIVEN)
            scaling = select(is_per_channel, ScaleSource.GIVEN_PER_CHANNEL, scaling)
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
    return has(job, tensor) if part == "pages" else job[f"{tensor}_scaling"] >= ScaleSource.FITTED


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
    _holds(~axes_overlap(lengths, strides, maximum(element_size(first), element_size(second))))
    return 1


def _locate(address: Value, new_lengths: Value, threads: Value) -> Value:
    """`locate(new_lengths, threads)`: finds the slots, fills the array, gives 0 or a `Fault`."""
    job, python = _open(address)
    read = array_reader(OPTIONS["kv_lengths"])
    with when(read(address + READERS_AT, job.address_of("new_lengths"), new_lengths).equals(0)):
        leave_with(python.new_int(Fault.BAD_ARGUMENT))
    return python.new_int(function("find_slots", find_slots, address, python.integer(threads)[0]))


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
