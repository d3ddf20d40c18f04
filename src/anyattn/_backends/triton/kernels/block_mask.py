"""Finds the blocks that `mask` and `mask_mod` hide or leave whole, ahead of the main kernel.

What lies across from a program's own block is cut into at most `STRETCHES` stretches of blocks, so
that the record stays linear in the lengths. Neighbouring stretches of one kind make a run, which
the main kernel takes in one pipelined loop.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from anyattn._backends.triton import records
from anyattn._backends.triton.kernels.elements import row_at
from anyattn._backends.triton.kernels.positions import (
    Walk,
    block_of_rows,
    find_block_of_keys,
    find_block_of_rows,
    in_reach,
    walk_of_keys,
)
from anyattn._backends.triton.kernels.scores import apply_mask

STRETCHES = tl.constexpr(records.STRETCHES)
HIDDEN, FULL, PARTIAL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
ROWS_PACKED_AT_ONCE, KEYS_PACKED_AT_ONCE = tl.constexpr(8), tl.constexpr(512)
CAREFUL = tl.constexpr(3)
"""No block's kind, but the way in which a second pass takes every block that is not hidden."""


class Record(NamedTuple):
    """Where the kinds of one block's stretches are kept, and the blocks in a stretch."""

    b: Any
    slot: Any
    span: Any
    is_written: Any
    """If not, the call was too short to be worth it, and every block counts as partial."""


class Runs(NamedTuple):
    length: Any
    numbers: Any
    """For each stretch, the number of its run from 1, or 0 if it is of another kind."""


@triton.jit
def record_of(grid, b, bounds, start, index, own: tl.constexpr, length, across: tl.constexpr):
    """For block `index` of a sequence whose rows begin at `start`, and which faces `length`."""
    span = tl.maximum(tl.cdiv(tl.cdiv(length, across), STRETCHES), 1)
    slot = index if bounds is None else start // own + b + index
    return Record(b, slot, span, grid.stretches > 0)


@triton.jit
def record_of_rows(arrays, grid, spec, sequence, index):
    return record_of(
        grid, sequence.b, arrays.cu_seqlens_q, sequence.q_start * spec.fold, index, spec.block_q,
        sequence.keys, spec.block_kv,
    )  # fmt: skip


@triton.jit
def record_of_keys(arrays, grid, spec, sequence, index):
    return record_of(
        grid, sequence.b, arrays.cu_seqlens_k, sequence.k_start, index, spec.block_kv,
        sequence.queries, spec.block_q,
    )  # fmt: skip


@triton.jit
def pack_mask(mask, bits, entries, heads, rows, keys):
    """Gives each key a bit. A tile of bits loads quickly, wherever the mask's rows begin."""
    row = tl.program_id(0).to(tl.int64) * ROWS_PACKED_AT_ONCE
    row += tl.arange(0, ROWS_PACKED_AT_ONCE)[:, None]
    b, h, i = row // rows // heads, row // rows % heads, row % rows
    source, target = row_at(mask, b, h, i)[:, :, None], row_at(bits, b, h, i)
    bit = tl.arange(0, 32)[None, None, :]
    for first in range(0, keys, KEYS_PACKED_AT_ONCE):
        word = first // 32 + tl.arange(0, KEYS_PACKED_AT_ONCE // 32)[None, :]
        j = word[:, :, None] * 32 + bit
        present = (b < entries)[:, :, None] & (j < keys)
        kept = tl.load(source + j.to(tl.int64) * mask.strides[3], present, 0) != 0
        tl.store(target + word, tl.sum(kept.to(tl.int32) << bit, 2), b < entries)


@triton.jit
def classify(arrays, spec, sequence, record, head, blocks, h, i, j, first, i_step, j_step):
    """Records the kind of this program's stretch. `i`, `j` and `first` are those of block 0."""
    b, stretch = sequence.b, tl.program_id(1)
    start = tl.maximum(stretch * record.span, blocks.start)
    stop = tl.minimum((stretch + 1) * record.span, blocks.stop)
    lowest, highest = start * 0 + FULL, start * 0 + HIDDEN
    for index in range(start, stop):
        rows, keys, first_key = i + index * i_step, j + index * j_step, first + index * j_step
        present = (rows < sequence.queries) & (keys < sequence.keys)
        visible = present & in_reach(spec, sequence, rows, keys)
        added = tl.zeros(present.shape, tl.float32)
        if arrays.mask is not None:
            added, visible = apply_mask(
                arrays.mask, spec.mask_by_row, added, visible, sequence, h, rows, keys, first_key,
                present,
            )  # fmt: skip
        if arrays.bias is not None:
            _, visible = apply_mask(
                arrays.bias, spec.bias_by_row, added, visible, sequence, h, rows, keys, first_key,
                present,
            )  # fmt: skip
        if spec.mask_mod is not None:
            visible = visible & spec.mask_mod(
                arrays.mask_mod, visible, added, b, h, rows, keys, sequence.offset
            )
        kinds = tl.where(visible, tl.where(added == 0, FULL, PARTIAL), HIDDEN)
        lowest, highest = tl.minimum(lowest, tl.min(kinds)), tl.maximum(highest, tl.max(kinds))
    kind = tl.where(lowest == highest, lowest, PARTIAL)
    tl.store(row_at(arrays.block_mask, b, head, record.slot) + stretch, kind.to(tl.uint8))


@triton.jit
def block_mask_for_rows(arrays, sizes, grid, spec):
    sequence, head, block, has_rows = find_block_of_rows(
        tl.program_id(0), arrays, sizes, grid, spec, grid.lanes // sizes.q_entries
    )
    if has_rows:
        h, i, _, blocks = block_of_rows(spec, sequence, head, block)
        record = record_of_rows(arrays, grid, spec, sequence, block)
        j = tl.arange(0, spec.block_kv)[None, :]
        classify(arrays, spec, sequence, record, head, blocks, h, i, j, 0, 0, spec.block_kv)


@triton.jit
def block_mask_for_keys(arrays, sizes, grid, spec):
    heads = grid.lanes // sizes.k_entries
    sequence, h, block, has_keys = find_block_of_keys(arrays, sizes, grid, spec, heads)
    if has_keys:
        first = block * spec.block_kv
        i, j = tl.arange(0, spec.block_q)[:, None], first + tl.arange(0, spec.block_kv)[None, :]
        record = record_of_keys(arrays, grid, spec, sequence, block)
        blocks = walk_of_keys(spec, sequence, first)
        classify(arrays, spec, sequence, record, h, blocks, h, i, j, first, spec.block_q, 0)


@triton.jit
def kind_at(view, record, head, stretch, inside):
    kinds = tl.load(
        row_at(view, record.b, head, record.slot) + stretch, inside & record.is_written, PARTIAL
    )
    return tl.where(inside, kinds, HIDDEN)


@triton.jit
def is_seen(view, record, head, block):
    return (
        block >= 0
        if view is None
        else kind_at(view, record, head, block // record.span, block >= 0) != HIDDEN
    )


@triton.jit
def find_runs(view, record, head, blocks, kind: tl.constexpr):
    """With no block mask there is one run, and positions alone say what it holds."""
    if view is None:
        runs = Runs(tl.full((), 1, tl.int32), tl.full((), 0, tl.int32))
    else:
        stretch = tl.arange(0, STRETCHES)
        first, stop = blocks.start // record.span, tl.cdiv(blocks.stop, record.span)
        inside = (stretch >= first) & (stretch < stop)
        belongs = kind_at(view, record, head, stretch, inside) == kind
        follows = kind_at(view, record, head, stretch - 1, inside & (stretch > first)) == kind
        begins = (belongs & ~follows).to(tl.int32)
        runs = Runs(tl.sum(begins), tl.where(belongs, tl.cumsum(begins, 0), 0))
    return runs


@triton.jit
def blocks_of_run(view, record, runs, run, blocks, kind: tl.constexpr):
    if view is not None:
        stretch, belongs = tl.arange(0, STRETCHES), runs.numbers == run + 1
        start = tl.min(tl.where(belongs, stretch, STRETCHES)) * record.span
        stop = tl.max(tl.where(belongs, stretch + 1, 0)) * record.span
        start, stop = tl.maximum(start, blocks.start), tl.minimum(stop, blocks.stop)
        blocks = Walk(start, start if kind == FULL else stop, stop, stop)
    return blocks
