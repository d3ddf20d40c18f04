"""Moves a strip's queries in and its results out, transposing them on the way."""

from __future__ import annotations

from anyattn.backends.cpu.addressing import HeadGroup, read_number
from anyattn.backends.cpu.prefill.layout import PrefillSpec, Scratch, Strip
from anyattn.backends.cpu.softmax import Softmax
from anyattn.backends.cpu.tensors import Columns
from anyattn.codegen.flow import in_runs, loop, when
from anyattn.codegen.ir import Value, constant
from anyattn.codegen.memory import store
from anyattn.codegen.vectors import from_lanes, lane, transpose
from anyattn.dtypes import DType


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


def _per_row(spec: PrefillSpec, strip: Strip, tensor: str, dtype: DType, vector: Value) -> Value:
    addresses = (strip.rows.address(tensor, vector * spec.lanes + at) for at in range(spec.lanes))
    return from_lanes([read_number(spec, address, dtype) for address in addresses])


def open_strip(group: HeadGroup, scratch: Scratch, strip: Strip) -> None:
    spec, job = scratch.layout.spec, group.job
    softmax = Softmax(spec)
    q = Columns(job, "q", spec.q)
    with loop(0, strip.extent.width) as vector:
        strip.peak.put(vector, softmax.first_peak)
        strip.total.put(vector, 0)
        scale = softmax.query_scale(job)
        if dtype := spec.scale_of("q"):
            scale = scale * _per_row(spec, strip, "q_scale", dtype, vector)
        rows = [strip.rows.address("q", vector * spec.lanes + at) for at in range(spec.lanes)]

        def pack(column: Value, size: int) -> None:
            square = transpose([q.read(row, column, size, spec.vector) for row in rows])
            for at in range(size):
                strip.queries.from_row(column).put(at, vector, square[at] * scale)

        in_runs(0, spec.head_size, spec.lanes, pack)

    def clear(column: Value, size: int) -> None:
        for at in range(size * spec.strip_vectors):
            strip.output.put(column, at, 0)

    in_runs(0, spec.value_size, 4, clear)


def close_strip(group: HeadGroup, scratch: Scratch, strip: Strip) -> None:
    spec, job = scratch.layout.spec, group.job
    softmax = Softmax(spec)
    out = Columns(job, "out", spec.out)
    with loop(0, strip.extent.width) as vector:
        slots = [vector * spec.lanes + at for at in range(spec.lanes)]
        sinks = spec.sinks and _per_row(spec, strip, "sinks", spec.sinks, vector)
        totals = softmax.finish(strip.peak.get(vector), strip.total.get(vector), sinks)
        rows = [strip.rows.address("out", slot) for slot in slots]

        def unpack(column: Value, size: int) -> None:
            sums = strip.output.from_row(column)
            square = [sums.get(at, vector) * totals.normaliser for at in range(size)]
            square += [constant(spec.vector, 0)] * (spec.lanes - size)
            for row, values in zip(rows, transpose(square), strict=True):
                out.write(row, column, size, values)

        in_runs(0, spec.value_size, spec.lanes, unpack)
        with when(job.lse.differs(0)):
            log_sums = totals.log_sum()
            for at, slot in enumerate(slots):
                store(strip.rows.address("lse", slot), lane(log_sums, at))
