"""Lays out a tile for products that take two bfloat16 in each lane.

K and Q pair neighbouring columns, as they lie in memory. V and the weights pair each even key with
the next, so that a row's sums do not depend on where its strip or its tile starts.
"""

from __future__ import annotations

import math

from anyattn._backends.cpu.addressing import HeadGroup
from anyattn._backends.cpu.prefill.layout import Scratch, Strip
from anyattn._backends.cpu.tensors import Columns
from anyattn._jit.flow import Variable, in_runs, loop, when
from anyattn._jit.ir import I1, I64, Value, absolute, constant, maximum, minimum, select
from anyattn._jit.vectors import any_lane

_HALF = 16


def between(first_key: Value, key: Value) -> Value:
    """The pairs before that of `key`, from that of `first_key`."""
    return (key >> 1) - (first_key >> 1)


def covering(start: Value, stop: Value) -> Value:
    """The pairs that hold any of the keys `[start, stop)`."""
    return between(start, stop + 1)


def pack_tile(group: HeadGroup, scratch: Scratch, _: Strip, start: Value, stop: Value) -> None:
    """As `panels.pack_tile`. At either end, a key with no partner is paired with itself."""
    spec = group.spec
    if not scratch.layout.spec.keys_in_place:
        _pack_keys(group, scratch, start, stop)
    v = Columns(group.job, "v", spec.v)
    faults = Variable(constant(I1.vector(spec.lanes), 0))
    with loop(start & -2, stop, 2) as key:
        partners = (maximum(key, start), minimum(key + 1, stop - 1))
        rows = [group.key_rows("v").at(partner) for partner in partners]
        panel = scratch.values.from_row(between(start, key))

        def join(column: Value, count: int) -> None:
            halves = []
            for values in (v.read(row, column, count, spec.vector) for row in rows):
                is_finite = absolute(values) < math.inf
                faults.set(faults.value | ~is_finite)
                halves.append(select(is_finite, values, 0).reinterpreted(spec.vector.as_int))
            panel.put(0, column, ((halves[0] >> _HALF) | halves[1]).reinterpreted(spec.vector))

        in_runs(0, spec.value_size, spec.lanes, join)
    scratch.notes.put("values_not_finite", any_lane(faults.value).to(I64))


def _pack_keys(group: HeadGroup, scratch: Scratch, start: Value, stop: Value) -> None:
    spec, k = group.spec, Columns(group.job, "k", group.spec.k)
    with loop(start, stop) as key:
        row, panel = group.key_rows("k").at(key), scratch.keys.from_row(key - start)

        def copy(column: Value, count: int) -> None:
            panel.put(0, column >> 1, k.factors(row, column, count, spec))

        in_runs(0, spec.head_size, 2 * spec.lanes, copy)


def pair_weights(
    group: HeadGroup, scratch: Scratch, strip: Strip, start: Value, count: Value
) -> None:
    """Rounds the weights and pairs them in place. A missing partner weighs nothing."""
    spec, weights, is_odd = scratch.layout.spec, scratch.scores, start & 1
    vectors, nothing = range(spec.strip_vectors), constant(spec.vector, 0)
    with when(is_odd.differs(0)):
        for vector in vectors:
            weights.put(0, vector, _paired(nothing, weights.get(0, vector)))
    for vector in vectors:
        weights.put(count, vector, nothing)
    with loop(is_odd, covering(start, start + count)) as pair:
        both = weights.from_row(2 * pair - is_odd)
        for vector in vectors:
            weights.put(pair, vector, _paired(both.get(0, vector), both.get(1, vector)))


def _paired(first: Value, second: Value) -> Value:
    """This may lose a NaN, but the row's total has it."""
    low, high = (it.reinterpreted(it.type.as_int) + (1 << (_HALF - 1)) for it in (first, second))
    return ((low >> _HALF) | (high & -(1 << _HALF))).reinterpreted(first.type)
