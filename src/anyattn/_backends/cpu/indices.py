"""Generated code that reads `kv_indices`: the check of their range, and one query's set of keys.

A list is sorted and rid of repeats before use. So its order leaves the bits alone, the gather moves
through memory in one direction, and a tile of it spans a range of positions, as a dense tile does.
"""

from __future__ import annotations

from anyattn._backends.cpu.abi import AXES, element_size, has, shape_of, view_of
from anyattn._jit.flow import Variable, function, loop, require, subroutine, when
from anyattn._jit.ir import I1, I32, I64, Index, Type, Value, bit_length, constant, minimum, select
from anyattn._jit.memory import CACHE_LINE, Buffer, Fields, load

MOST_SPLITS = 16
"""Of one list, since the task of each split sorts all of it."""

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
_OVERRUN = CACHE_LINE // I32.size
"""The keys that a vector may read past the end of a set."""


def listed(job: Fields) -> Value:
    """The entries of each query's list, or 0 without `kv_indices`."""
    return select(has(job, "kv_indices"), job.kv_indices_shape3, 0)


def are_in_range(job: Fields) -> Value:
    pages = select(has(job, "block_table"), job.block_table_shape3, 1)
    keys = minimum(pages, 1 << 31) * job.k_shape2
    view = view_of(job, "kv_indices")
    lengths = (
        select(view[axis].equals(0), minimum(length, 1), length)
        for axis, length in zip(AXES, shape_of(view), strict=True)
    )
    steps = (view[axis] for axis in AXES)
    return (
        function("check_indices", _check, view.data, element_size(view), keys, *lengths, *steps) > 0
    )


def _check(data: Value, size: Value, keys: Value, *axes: Value) -> Index:
    (entries, heads, rows, columns), (*steps, step) = axes[:4], axes[4:]
    with loop(0, entries) as entry, loop(0, heads) as head, loop(0, rows) as row:
        first = data + (entry * steps[0] + head * steps[1] + row * steps[2])
        for type in (I32, I64):
            with when(size.equals(type.size)), loop(0, columns) as column:
                key = load(type, first + column * step).to(I64)
                require((key >= -1) & (key < keys), 0)
    return 1


def scratch_size(job: Fields) -> Value:
    """Of a `KeySet`: a line for its count, the sort's counters, and room for a list twice."""
    return select(has(job, "kv_indices"), CACHE_LINE + _DIGITS * I32.size + 2 * _list_size(job), 0)


def _list_size(job: Fields) -> Value:
    return ((job.kv_indices_shape3 + _OVERRUN) * I32.size + (CACHE_LINE - 1)) & -CACHE_LINE


class KeySet:
    """The distinct keys that one query may see, in rising order, in a thread's scratch memory."""

    def __init__(self, job: Fields, scratch: Value) -> None:
        self._job, self._count = job, Buffer(scratch, I64)
        self._counters = Buffer(scratch + CACHE_LINE, I32)
        self.keys = self._counters.shifted(_DIGITS)
        self._spare = Buffer(self.keys.address + _list_size(job), I32)

    @property
    def count(self) -> Value:
        return self._count.get(0)

    def read(self, row: Value, type: Type, start: Value, stop: Value) -> None:
        """Takes a list's keys in `[start, stop)`. Whatever it holds by now, no other gets in."""
        count, previous, rises = Variable(0), Variable(-1), Variable(constant(I1, 1))
        with loop(0, self._job.kv_indices_shape3) as column:
            key = load(type, row + column * self._job.kv_indices_column).to(I64)
            is_kept = (key >= start) & (key < stop)
            self.keys.put(count.value, key.to(I32))
            count.set(count.value + is_kept.to(I64))
            rises.set(rises.value & (~is_kept | (key > previous.value)))
            previous.set(select(is_kept, key, previous.value))
        self._count.put(0, count.value)
        with when(~rises.value):
            buffers = (self._count, self._counters, self.keys, self._spare)
            subroutine("sort_keys", _sort, *(it.address for it in buffers), bit_length(stop - 1))
        self.keys.put(self.count, constant(I32.vector(_OVERRUN), 0) + stop.to(I32))


def _sort(size: Value, counters_at: Value, keys_at: Value, spare_at: Value, bits: Value) -> None:
    """A radix sort from the lowest digit, and then a pass that drops the repeats."""
    count, counters, result = load(I64, size), Buffer(counters_at, I32), Buffer(keys_at, I32)
    source, target = Variable(keys_at), Variable(spare_at)
    with loop(0, bits, _DIGIT_BITS) as shift:
        keys, moved = Buffer(source.value, I32), Buffer(target.value, I32)

        def counter_of(key: Value) -> Buffer:
            return counters.shifted((key.to(I64) >> shift) & (_DIGITS - 1))

        with loop(0, _DIGITS) as digit:
            counters.put(digit, 0)
        with loop(0, count) as at:
            counter = counter_of(keys.get(at))
            counter.put(0, counter.get(0) + 1)
        before = Variable(constant(I32, 0))
        with loop(0, _DIGITS) as digit:
            found = counters.get(digit)
            counters.put(digit, before.value)
            before.set(before.value + found)
        with loop(0, count) as at:
            key = keys.get(at)
            counter = counter_of(key)
            place = counter.get(0)
            moved.put(place.to(I64), key)
            counter.put(0, place + 1)
        source.set(moved.address)
        target.set(keys.address)
    distinct, previous = Variable(0), Variable(constant(I32, -1))
    with loop(0, count) as at:
        key = Buffer(source.value, I32).get(at)
        result.put(distinct.value, key)
        distinct.set(distinct.value + key.differs(previous.value).to(I64))
        previous.set(key)
    Buffer(size, I64).put(0, distinct.value)
