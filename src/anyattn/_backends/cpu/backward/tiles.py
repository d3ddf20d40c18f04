"""Starts a tile's sums, and adds them to the arrays that tasks share."""

from __future__ import annotations

from anyattn._backends.cpu.addressing import HeadGroup
from anyattn._backends.cpu.backward.layout import StripGradients, TileGradients
from anyattn._backends.cpu.prefill.layout import Scratch, Strip
from anyattn._backends.cpu.prefill.panels import copy_finite, finite_or_zero, pack_panels, scaling
from anyattn._backends.cpu.tensors import Columns
from anyattn._jit.flow import Variable, in_runs, loop, when
from anyattn._jit.ir import Value, constant, select
from anyattn._jit.memory import Buffer
from anyattn._jit.vectors import transpose


def start_tile(group: HeadGroup, scratch: Scratch, _: Strip, start: Value, stop: Value) -> None:
    """A hidden NaN in K must not meet a zero gradient; one in V is dropped with its score."""
    tile = TileGradients(scratch)
    spec, count = tile.spec, stop - start
    not_finite = pack_panels(group, scratch, start, stop, watched="k")
    panels = (tile.spare_keys.buffer.address, scratch.keys.buffer.address)
    tile.notes.put("finite_keys", select(not_finite, *panels))
    with when(not_finite):
        copy_finite(spec, scratch.keys, tile.spare_keys, count, spec.head_size)
    with loop(0, count) as row:
        for sums, size in ((tile.keys, spec.head_size), (tile.values, spec.value_size)):
            for column in range(0, size, spec.lanes):
                sums.put(row, column, constant(spec.vector, 0))


def add_key_sums(group: HeadGroup, scratch: Scratch, _: Strip, start: Value, stop: Value) -> None:
    tile = TileGradients(scratch)
    spec = tile.spec
    with loop(start, stop) as key:
        for tensor, sums, size in (
            ("k", tile.keys, spec.head_size),
            ("v", tile.values, spec.value_size),
        ):
            columns = Columns(group.job, f"grad_{tensor}", spec.sums)
            row = group.key_rows(f"grad_{tensor}").at(key)
            scale = finite_or_zero(scaling(group, tensor, key)(constant(spec.scalar, 1)))

            def add(column: Value, count: int) -> None:
                share = sums.get(key - start, column, spec.lanes) * scale
                columns.write(
                    row, column, count, columns.read(row, column, count, spec.vector) + share
                )

            in_runs(0, size, spec.lanes, add)


def add_mask_gradients(group: HeadGroup, scratch: Scratch, strip: Strip) -> None:
    """Row by row, since rows of a broadcast mask are the same memory."""
    tile = TileGradients(scratch)
    spec, own = tile.spec, StripGradients(tile.layout, strip)
    start, count, lanes = own.held.start, own.held.stop - own.held.start, spec.lanes
    with loop(0, strip.extent.width) as vector, loop(0, count, lanes) as first:
        square = transpose([own.addends.get(first + at, vector) for at in range(lanes)])
        for at, row in enumerate(square):
            scratch.addends.put(vector * lanes + at, first, row)
    with loop(0, strip.extent.stop_row - strip.extent.first_row) as slot:
        for name, by_key in spec.grad_masks:
            sums = Buffer(strip.rows.address(name, slot), spec.scalar)
            if by_key:

                def add(at: Value, keys: int) -> None:
                    sums.put(
                        start + at, sums.get(start + at, keys) + scratch.addends.get(slot, at, keys)
                    )

                in_runs(0, count, lanes, add)
            else:
                total = Variable(constant(spec.scalar, 0))
                with loop(0, count) as key:
                    total.set(total.value + scratch.addends.get(slot, key))
                sums.put(0, sums.get(0) + total.value)
