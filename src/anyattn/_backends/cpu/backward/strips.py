"""Brings in what a strip's gradients start from, and stores those of its queries."""

from __future__ import annotations

from anyattn._backends.cpu.addressing import HeadGroup, read_number
from anyattn._backends.cpu.backward.layout import StripGradients, TileGradients
from anyattn._backends.cpu.prefill.dropout import with_gain
from anyattn._backends.cpu.prefill.layout import Scratch, Strip
from anyattn._backends.cpu.prefill.panels import finite_or_zero
from anyattn._backends.cpu.prefill.strips import (
    addresses_of,
    per_row,
    sinks_of,
    store_lanes,
    store_output,
    with_query_scales,
)
from anyattn._backends.cpu.softmax import Softmax
from anyattn._backends.cpu.tensors import Columns
from anyattn._jit.flow import Variable, in_runs, loop
from anyattn._jit.ir import Value, constant, fma, select
from anyattn._jit.vectors import transpose


def open_gradients(group: HeadGroup, scratch: Scratch, strip: Strip) -> None:
    """delta is `sum(grad_out * out) - grad_lse`. A row that saw no key passes nothing on."""
    layout, job = TileGradients(scratch).layout, group.job
    spec, own = layout.spec, StripGradients(layout, strip)
    grad_out, out = Columns(job, "grad_out", spec.grad_out), Columns(job, "out", spec.out)
    with loop(0, strip.extent.width) as vector:
        stats = addresses_of(spec, strip, "stats", vector)
        peak = per_row(spec, stats, spec.sums.dtype)
        total = per_row(spec, [at + spec.scalar.size for at in stats], spec.sums.dtype)
        strip.peak.put(vector, peak)
        is_empty, factor = total.equals(0), with_gain(group, 1 / total)
        rows = {name: addresses_of(spec, strip, name, vector) for name in ("grad_out", "out")}
        dot, poison = (Variable(constant(spec.vector, 0)) for _ in range(2))

        def pack(column: Value, size: int) -> None:
            upstream, results = (
                transpose([columns.read(row, column, size, spec.vector) for row in rows[name]])
                for name, columns in (("grad_out", grad_out), ("out", out))
            )
            scaled = [select(is_empty, 0, values * factor) for values in upstream]
            for at in range(size):
                dot.set(fma(upstream[at], results[at], dot.value))
                poison.set(fma(scaled[at], 0, poison.value))
                own.upstream.from_row(column).put(at, vector, scaled[at])
            for at, row in enumerate(transpose(scaled)):
                own.upstream_rows.put(
                    vector * spec.lanes + at, column // spec.lanes, finite_or_zero(row)
                )

        in_runs(0, spec.value_size, spec.lanes, pack)
        own.poison.put(vector, poison.value)
        delta = dot.value
        if spec.grad_lse:
            delta = delta - per_row(
                spec, addresses_of(spec, strip, "grad_lse", vector), spec.grad_lse
            )
        delta = select(is_empty, 0, delta / total)
        own.delta.put(vector, delta)
        if spec.grad_sinks and (sinks := sinks_of(spec, strip, vector)) is not None:
            gradient = -Softmax(spec).weight(sinks, peak) * delta
            store_lanes(addresses_of(spec, strip, "grad_sinks", vector), gradient)
    _pack_query_rows(group, strip, own)


def _pack_query_rows(group: HeadGroup, strip: Strip, own: StripGradients) -> None:
    """A query that is not finite reaches the keys that it sees through its scores, and no other."""
    spec, q = group.spec, Columns(group.job, "q", group.spec.q)
    with loop(0, strip.extent.stop_row - strip.extent.first_row) as slot:
        row, scale = strip.rows.address("q", slot), group.job.scale.to(spec.scalar)
        if dtype := spec.scale_of("q"):
            scale = scale * read_number(spec, strip.rows.address("q_scale", slot), dtype)

        def pack(column: Value, size: int) -> None:
            values = finite_or_zero(q.read(row, column, size, spec.vector) * scale)
            own.query_rows.put(slot, column // spec.lanes, values)

        in_runs(0, spec.head_size, spec.lanes, pack)


def store_query_gradients(group: HeadGroup, scratch: Scratch, strip: Strip) -> None:
    spec = TileGradients(scratch).spec
    columns = Columns(group.job, "grad_q", spec.sums)
    with loop(0, strip.extent.width) as vector:
        scale = with_query_scales(spec, strip, vector, group.job.scale.to(spec.scalar))
        store_output(spec, strip, vector, finite_or_zero(scale), columns, "grad_q")
