"""Widens one tile of K and V into scratch memory, once for all the strips of a task.

A zero weight would not keep a hidden NaN out of a matrix product. So values that are not finite
become zeros here, and `add_lost_values` gives them back to just the rows that see them.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from anyattn._backends.cpu.addressing import HeadGroup, read_number
from anyattn._backends.cpu.prefill.layout import PrefillSpec, Scratch, Strip
from anyattn._backends.cpu.tensors import Columns
from anyattn._jit.flow import Variable, in_runs, loop, when
from anyattn._jit.ir import I64, Value, absolute, constant, select
from anyattn._jit.memory import Grid
from anyattn._jit.vectors import any_lane

_VECTORS_PER_PASS = 16


def pack_tile(group: HeadGroup, scratch: Scratch, _: Strip, start: Value, stop: Value) -> None:
    not_finite = pack_panels(group, scratch, start, stop, watched="v")
    scratch.notes.put("values_not_finite", not_finite.to(I64))
    with when(not_finite):
        spec = scratch.layout.spec
        copy_finite(spec, scratch.values, scratch.values, stop - start, spec.value_size)


def pack_panels(
    group: HeadGroup, scratch: Scratch, start: Value, stop: Value, watched: str
) -> Value:
    """Key `start` goes to row 0. Says whether the `watched` tensor holds an infinity or a NaN."""
    # x - x has no bit set unless x is infinite or NaN.
    faults = Variable(constant(group.spec.vector.as_int, 0))

    def note_faults(values: Value) -> None:
        faults.set(faults.value | (values - values).reinterpreted(faults.type))

    panels = {} if scratch.layout.spec.keys_in_place else {"k": scratch.keys}
    with loop(start, stop) as key:
        for tensor, panel in (panels | {"v": scratch.values}).items():
            inspect = note_faults if tensor == watched else lambda _: None
            _pack_row(group, scratch, tensor, key, panel.from_row(key - start), inspect)
    return any_lane(faults.value.differs(0))


def finite_or_zero(values: Value) -> Value:
    return select(absolute(values) < math.inf, values, 0)


def copy_finite(spec: PrefillSpec, source: Grid, copy: Grid, rows: Value, size: int) -> None:
    with loop(0, rows) as row, loop(0, size, spec.lanes) as column:
        copy.put(row, column, finite_or_zero(source.get(row, column, spec.lanes)))


def scaling(group: HeadGroup, tensor: str, key: Value) -> Callable[[Value], Value]:
    """Turns a row's stored values into real ones."""
    dtype = group.spec.scale_of(tensor)
    if dtype is None:
        return lambda values: values
    scale = read_number(group.spec, group.key_rows(f"{tensor}_scale").at(key), dtype)
    return lambda values: values * scale


def _pack_row(
    group: HeadGroup,
    scratch: Scratch,
    tensor: str,
    key: Value,
    panel: Grid,
    inspect: Callable[[Value], None],
) -> None:
    spec = scratch.layout.spec
    access, size = (spec.k, spec.head_size) if tensor == "k" else (spec.v, spec.value_size)
    columns, row = Columns(group.job, tensor, access), group.key_rows(tensor).at(key)
    scaled = scaling(group, tensor, key)

    def copy(first: Value, count: int) -> None:
        for at in range(0, count, spec.lanes):
            values = scaled(columns.read(row, first + at, min(spec.lanes, count - at), spec.vector))
            inspect(values)
            panel.put(0, first + at, values)

    in_runs(0, size, spec.lanes * (_VECTORS_PER_PASS if access.contiguous else 1), copy)


def add_lost_values(
    group: HeadGroup, scratch: Scratch, strip: Strip, start: Value, stop: Value
) -> None:
    """Adds each infinite or NaN value to the outputs of the rows whose score for it is not -inf."""
    spec = scratch.layout.spec
    v, rows = Columns(group.job, "v", spec.v), group.key_rows("v")
    with loop(start, stop) as key, loop(0, spec.value_size) as column:
        value = scaling(group, "v", key)(v.read(rows.at(key), column, 1, spec.scalar))
        with when(~(absolute(value) < math.inf)), loop(0, strip.extent.width) as vector:
            sees = scratch.scores.get(key - start, vector).differs(-math.inf)
            sums = strip.output.get(column, vector)
            strip.output.put(column, vector, select(sees, sums + value, sums))
