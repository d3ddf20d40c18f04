"""Moves a strip's queries in and its results out, transposing them on the way."""

from __future__ import annotations

from collections.abc import Sequence

from anyattn._backends.cpu.addressing import HeadGroup, read_number
from anyattn._backends.cpu.prefill.dropout import with_gain
from anyattn._backends.cpu.prefill.layout import PrefillSpec, Scratch, Strip
from anyattn._backends.cpu.softmax import Softmax
from anyattn._backends.cpu.tensors import Columns
from anyattn._core.dtypes import DType
from anyattn._jit.flow import in_runs, loop, when
from anyattn._jit.ir import Value, constant
from anyattn._jit.memory import store
from anyattn._jit.vectors import from_lanes, lane, transpose


def describe_strip(
    group: HeadGroup, scratch: Scratch, strip: Strip, first_row: Value, count: Value
) -> None:
    spec = scratch.layout.spec
    width = (count + (spec.lanes - 1)) // spec.lanes
    for name, value in (
        ("first_row", first_row),
        ("stop_row", first_row + count),
        ("width", width),
    ):
        strip.extent.put(name, value)
    strip.rows.clear_summary()
    strip.rows.fill(group, first_row, count, (0, width * spec.lanes))


def per_row(spec: PrefillSpec, addresses: Sequence[Value], dtype: DType) -> Value:
    return from_lanes([read_number(spec, address, dtype) for address in addresses])


def addresses_of(spec: PrefillSpec, strip: Strip, tensor: str, vector: Value) -> list[Value]:
    return [strip.rows.address(tensor, vector * spec.lanes + at) for at in range(spec.lanes)]


def with_query_scales(spec: PrefillSpec, strip: Strip, vector: Value, factor: Value) -> Value:
    if dtype := spec.scale_of("q"):
        return factor * per_row(spec, addresses_of(spec, strip, "q_scale", vector), dtype)
    return factor


def sinks_of(spec: PrefillSpec, strip: Strip, vector: Value) -> Value | None:
    if spec.sinks:
        return per_row(spec, addresses_of(spec, strip, "sinks", vector), spec.sinks)
    return None


def store_lanes(addresses: Sequence[Value], values: Value, offset: int = 0) -> None:
    for at, address in enumerate(addresses):
        store(address + offset, lane(values, at))


def open_strip(group: HeadGroup, scratch: Scratch, strip: Strip) -> None:
    spec, job = scratch.layout.spec, group.job
    softmax = Softmax(spec)
    q = Columns(job, "q", spec.q)
    with loop(0, strip.extent.width) as vector:
        strip.peak.put(vector, softmax.first_peak)
        strip.total.put(vector, 0)
        scale = with_query_scales(spec, strip, vector, softmax.query_scale(job))
        rows = addresses_of(spec, strip, "q", vector)

        def pack(column: Value, size: int) -> None:
            square = transpose([q.factors(row, column, size, spec) for row in rows])
            queries = strip.queries.from_row(column // spec.per_lane)
            for at in range(-(-size // spec.per_lane)):
                queries.put(at, vector, square[at] if spec.in_pairs else square[at] * scale)

        in_runs(0, spec.head_size, spec.lanes * spec.per_lane, pack)

    def clear(column: Value, size: int) -> None:
        for at in range(size * spec.strip_vectors):
            strip.output.put(column, at, 0)

    in_runs(0, spec.output_size, 4, clear)


def close_strip(group: HeadGroup, scratch: Scratch, strip: Strip) -> None:
    spec, job = scratch.layout.spec, group.job
    softmax = Softmax(spec)
    with loop(0, strip.extent.width) as vector:
        sinks = sinks_of(spec, strip, vector)
        totals = softmax.finish(strip.peak.get(vector), strip.total.get(vector), sinks)
        factor = with_gain(group, totals.normaliser)
        store_output(spec, strip, vector, factor, Columns(job, "out", spec.out), "out")
        with when(job.lse.differs(0)):
            store_lanes(addresses_of(spec, strip, "lse", vector), softmax.log_sum(totals))
        if spec.saves_stats:
            stats = addresses_of(spec, strip, "stats", vector)
            store_lanes(stats, totals.peak)
            store_lanes(stats, totals.total, spec.scalar.size)


def store_output(
    spec: PrefillSpec, strip: Strip, vector: Value, factor: Value, columns: Columns, tensor: str
) -> None:
    rows = addresses_of(spec, strip, tensor, vector)

    def unpack(column: Value, size: int) -> None:
        sums = strip.output.from_row(column)
        square = [sums.get(at, vector) * factor for at in range(size)]
        square += [constant(spec.vector, 0)] * (spec.lanes - size)
        for row, values in zip(rows, transpose(square), strict=True):
            columns.write(row, column, size, values)

    in_runs(0, spec.output_size, spec.lanes, unpack)
