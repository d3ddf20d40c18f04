"""Moves a strip's queries in and its results out, transposing them on the way."""

from __future__ import annotations

from anyattn.backends.cpu.addressing import HeadGroup
from anyattn.backends.cpu.prefill.layout import PrefillSpec, Strip
from anyattn.backends.cpu.softmax import Softmax
from anyattn.backends.cpu.tensors import Columns
from anyattn.codegen.flow import in_runs, loop, when
from anyattn.codegen.ir import Value, constant
from anyattn.codegen.memory import Fields, store
from anyattn.codegen.vectors import lane, transpose


def describe_strip(
    spec: PrefillSpec, group: HeadGroup, strip: Strip, first_row: Value, count: Value
) -> None:
    width = (count + (spec.lanes - 1)) // spec.lanes
    strip.width.put(0, width)
    strip.rows.fill(group, first_row, count, width * spec.lanes)


def open_strip(spec: PrefillSpec, job: Fields, strip: Strip) -> None:
    softmax = Softmax(spec)
    scale = softmax.query_scale(job)
    q = Columns(job, "q", spec.q)
    with loop(0, strip.width.get(0)) as vector:
        strip.peak.put(vector, softmax.first_peak)
        strip.total.put(vector, 0)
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


def close_strip(spec: PrefillSpec, job: Fields, strip: Strip) -> None:
    softmax = Softmax(spec)
    out = Columns(job, "out", spec.out)
    with loop(0, strip.width.get(0)) as vector:
        slots = [vector * spec.lanes + at for at in range(spec.lanes)]
        total = strip.total.get(vector)
        normaliser = softmax.normaliser(total)
        rows = [strip.rows.address("out", slot) for slot in slots]

        def unpack(column: Value, size: int) -> None:
            sums = strip.output.from_row(column)
            square = [sums.get(at, vector) * normaliser for at in range(size)]
            square += [constant(spec.vector, 0)] * (spec.lanes - size)
            for row, values in zip(rows, transpose(square), strict=True):
                out.write(row, column, size, values)

        in_runs(0, spec.value_size, spec.lanes, unpack)
        with when(job.lse.differs(0)):
            log_sums = softmax.log_sum(strip.peak.get(vector), total)
            for at, slot in enumerate(slots):
                store(strip.rows.address("lse", slot), lane(log_sums, at))
