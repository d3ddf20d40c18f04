"""The forward pass: one program attends a block of query rows to its share of the keys.

A row keeps `row_max`, its largest score so far, `row_sum`, the sum of `exp(score - row_max)`, and
the sums of those weights times the values. Decoding folds a group's heads into the rows and splits
the keys among programs (split-KV), whose results `join_splits` merges. With `kv_indices`, a block
holds the heads of one query, and its tiles are gathered from that query's list.

The first pass assumes that all is finite and that no score is huge. A hidden NaN would meet a
weight of zero there, and spoil the sums. So a block whose sums are in doubt takes a second, careful
pass, in much smaller tiles.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from anyattn._backends.triton.kernels.block_mask import (
    CAREFUL,
    FULL,
    PARTIAL,
    blocks_of_run,
    find_runs,
    is_seen,
    record_of_rows,
)
from anyattn._backends.triton.kernels.elements import (
    CAREFUL_BLOCK,
    INFINITY,
    LARGEST,
    LOG2_E,
    add_product,
    add_unbounded,
    all_finite,
    load_float32,
    load_rows,
    operand,
    pinned,
    row_at,
    store_rows,
)
from anyattn._backends.triton.kernels.positions import (
    Walk,
    block_at,
    block_count,
    block_of_rows,
    find_block_of_rows,
    find_rows,
    in_reach,
    listed_keys,
    share_of,
)
from anyattn._backends.triton.kernels.scores import (
    channel_scales,
    final_scores,
    is_kept,
    key_scales,
    load_keys,
    row_scales,
    sink_of,
)

LARGEST_SHIFT = tl.constexpr(2.0**20)
"""Up to here, rounding a shift moves the largest weight by less than 5%."""


class Rows(NamedTuple):
    q: Any
    q_tail: Any
    """The channels from `head_block` on, if the spec has a `tail_block`."""
    scale: Any
    h: Any
    kv_head: Any
    i: Any
    block: Any


class Softmax(NamedTuple):
    row_max: Any
    shift: Any
    """What a fused exponent adds. All weights of a row share its rounding error."""
    row_sum: Any
    sums: Any


@triton.jit
def no_keys(spec):
    # Finite, so that a hidden score minus the maximum is -inf and never NaN.
    row_max = tl.full((spec.block_q,), -LARGEST, tl.float32)
    row_sum = tl.zeros((spec.block_q,), tl.float32)
    sums = tl.zeros((spec.block_q, spec.value_block), tl.float32)
    return Softmax(row_max, -row_max, row_sum, sums)


@triton.jit
def without_shift_error(softmax, to_base_2):
    """Its sums are NaN if that error is too large to be undone."""
    row_max, shift, row_sum, sums = softmax
    factor = tl.exp2(-tl.fma(row_max, to_base_2, shift))
    factor = tl.where(tl.abs(shift) < LARGEST_SHIFT, factor, float("nan"))
    factor = tl.where(row_max == -LARGEST, 1.0, factor)
    return Softmax(row_max, shift, row_sum * factor, sums * factor[:, None])


@triton.jit
def attend_tile(
    softmax, rows, first, arrays, k_tiles, v_tiles, sizes, spec, sequence, kind: tl.constexpr
):
    row_max, shift, row_sum, sums = softmax
    full: tl.constexpr = kind == FULL
    keys = first + tl.arange(0, CAREFUL_BLOCK if kind == CAREFUL else spec.block_kv)
    if arrays.kv_indices is not None:
        keys = listed_keys(arrays.kv_indices, sizes, spec, sequence, rows.kv_head, rows.block, keys)
    j = keys[None, :]
    k = load_keys(
        arrays.k, k_tiles, arrays, sizes, spec, sequence, rows.kv_head, first, keys,
        spec.head_size, spec.head_block, spec.score_operands, full,
    )  # fmt: skip
    scores = tl.dot(rows.q, tl.trans(k), input_precision="ieee")
    if spec.tail_block:
        k_tail = load_keys(
            arrays.k, None, arrays, sizes, spec, sequence, rows.kv_head, first, keys,
            spec.head_size, spec.tail_block, spec.score_operands, full, spec.head_block,
        )  # fmt: skip
        scores = tl.dot(rows.q_tail, tl.trans(k_tail), scores, input_precision="ieee")
    if spec.raw_scores:
        to_base_2 = sizes.scale * LOG2_E
    else:
        to_base_2 = LOG2_E
        scores *= rows.scale
        if arrays.k_scale is not None and not spec.k_scale_by_channel:
            scores *= key_scales(arrays.k_scale, arrays, sizes, spec, sequence, rows.kv_head, j)
    if full:
        present = tl.full((1, 1), 1, tl.int1)
        visible = present
    else:
        present = j < sequence.keys
        visible = in_reach(spec, sequence, rows.i, j)
    scores, _ = final_scores(
        scores, visible, present, arrays, spec, sequence, rows.h, rows.i, j, first, full
    )

    new_max = tl.maximum(row_max, tl.max(scores, 1))
    if spec.fused_exponent and kind != CAREFUL:
        new_shift = tl.minimum(new_max * -to_base_2, LARGEST)
        weights = tl.exp2(tl.fma(scores, to_base_2, new_shift[:, None]))
        rescale, shift = tl.exp2(new_shift - shift), new_shift
    else:
        # Subtracting first is exact for the largest score, however large.
        weights = tl.exp2((scores - new_max[:, None]) * to_base_2)
        rescale = tl.exp2((row_max - new_max) * to_base_2)
    row_sum = tl.fma(row_sum, rescale, tl.sum(weights, 1))
    if arrays.dropout is not None:
        weights = tl.where(is_kept(arrays.dropout, sequence.b, rows.h, rows.i, j), weights, 0.0)

    v = load_keys(
        arrays.v, v_tiles, arrays, sizes, spec, sequence, rows.kv_head, first, keys,
        spec.value_size, spec.value_block, spec.value_operands, full,
    )  # fmt: skip
    scales = None
    if spec.v_scale_by_key:
        scales = key_scales(arrays.v_scale, arrays, sizes, spec, sequence, rows.kv_head, j)
    sums *= rescale[:, None]
    if kind == CAREFUL:
        seen = scores != -INFINITY
        sums = add_product(sums, weights, scales, v, seen, spec.value_operands)
        sums = add_unbounded(sums, seen, v)
    else:
        sums = add_product(sums, weights, scales, v, None, spec.value_operands)
    return Softmax(new_max, shift, row_sum, sums)


@triton.jit
def first_pass(rows, blocks, record, head, arrays, k_tiles, v_tiles, sizes, spec, sequence):
    softmax = no_keys(spec)
    for kind in tl.static_range(FULL if arrays.kv_indices is None else PARTIAL, PARTIAL + 1):
        runs = find_runs(arrays.block_mask, record, head, blocks, kind)
        for run in range(runs.length):
            own = blocks_of_run(arrays.block_mask, record, runs, run, blocks, kind)
            for step in range(block_count(own, kind == FULL)):
                softmax = attend_tile(
                    softmax, rows, block_at(own, step, kind == FULL) * spec.block_kv,
                    arrays, k_tiles, v_tiles, sizes, spec, sequence, kind,
                )  # fmt: skip
    if spec.fused_exponent:
        softmax = without_shift_error(softmax, sizes.scale * LOG2_E if spec.raw_scores else LOG2_E)
    return softmax


@triton.jit
def careful_pass(rows, blocks, record, head, arrays, sizes, spec, sequence):
    softmax = no_keys(spec)
    for block in range(blocks.start, blocks.stop):
        if is_seen(arrays.block_mask, record, head, block):
            start = block * spec.block_kv
            for first in tl.range(start, start + spec.block_kv, CAREFUL_BLOCK, num_stages=1):
                softmax = attend_tile(
                    softmax, rows, first, arrays, None, None, sizes, spec, sequence,
                    CAREFUL,
                )  # fmt: skip
    return softmax


@triton.jit
def load_queries(arrays, spec, sequence, h, kv_head, i, block: tl.constexpr, start: tl.constexpr):
    rows = row_at(arrays.q, sequence.q_entry, h, sequence.q_start + i)
    q = load_rows(arrays.q, rows, tl.full((1, 1), 1, tl.int1), spec.head_size, block, start)
    q = operand(q, spec.score_operands)
    if spec.k_scale_by_channel:
        q *= channel_scales(arrays.k_scale, sequence, kv_head, spec.head_size, block, start)
    return pinned(q) if spec.score_operands == "float32" else q


@triton.jit
def finish(row_max, row_sum, sums, out, lse, entry, h, token, live, size: tl.constexpr):
    """Stores rows whose maxima and sums are columns."""
    values = tl.where(row_sum == 0, 0.0, sums * (1 / row_sum))
    store_rows(out, row_at(out, entry, h, token), live, values, size)
    if lse is not None:
        tl.store(row_at(lse, entry, h, token), row_max + tl.log(row_sum), live)


@triton.jit
def store_stats(stats, row_max, row_sum, entry, h, token, live):
    addresses = row_at(stats, entry, h, token)
    tl.store(addresses, row_max, live)
    tl.store(addresses + stats.strides[3], row_sum, live)


@triton.jit
def attend(arrays, results, k_tiles, v_tiles, sizes, grid, spec):
    sequence, head, block, has_rows = find_block_of_rows(
        tl.program_id(0), arrays, sizes, grid, spec, sizes.heads // spec.fold
    )
    if not has_rows:
        return
    h, i, live, blocks = block_of_rows(spec, sequence, head, block)
    kv_head, token = head * spec.fold // sizes.group, sequence.q_start + i
    always = tl.full((1, 1), 1, tl.int1)
    q = load_queries(arrays, spec, sequence, h, kv_head, i, spec.head_block, 0)
    q_tail = q
    if spec.tail_block:
        q_tail = load_queries(
            arrays, spec, sequence, h, kv_head, i, spec.tail_block, spec.head_block
        )
    rows = Rows(q, q_tail, row_scales(arrays, sizes, sequence, h, i, always), h, kv_head, i, block)

    part = tl.program_id(1)
    if arrays.kv_indices is not None:
        blocks = Walk(part * 0, part * 0, part * 0, tl.cdiv(sizes.listed_keys, spec.block_kv))
    if results.parts is not None:
        blocks = share_of(blocks, part, grid.splits)
    record = record_of_rows(arrays, grid, spec, sequence, block)
    softmax = first_pass(
        rows, blocks, record, head, arrays, k_tiles, v_tiles, sizes, spec, sequence
    )
    if not all_finite(softmax.sums):
        softmax = careful_pass(rows, blocks, record, head, arrays, sizes, spec, sequence)

    row_max, row_sum, sums = softmax.row_max[:, None], softmax.row_sum[:, None], softmax.sums
    if arrays.dropout is not None:
        sums *= arrays.dropout.gain
    raw_max = row_max
    if spec.raw_scores:
        row_max = tl.where(row_sum == 0, -LARGEST, row_max * sizes.scale)
    if spec.v_scale_by_channel:
        sums *= channel_scales(arrays.v_scale, sequence, kv_head, spec.value_size, spec.value_block)
    elif arrays.v_scale is not None and not spec.v_scale_by_key:
        sums *= load_float32(row_at(arrays.v_scale, sequence.k_entry, kv_head, i * 0), always)
    if arrays.sinks is not None:
        sink = tl.where(part == 0, sink_of(arrays.sinks, sequence.b, h, i), float("-inf"))
        new_max = tl.maximum(row_max, sink)
        rescale = tl.exp2((row_max - new_max) * LOG2_E)
        sums = tl.where(row_sum == 0, 0.0, sums * rescale)
        row_max, row_sum = new_max, row_sum * rescale + tl.exp2((sink - new_max) * LOG2_E)
    entry = part * sizes.q_entries + sequence.q_entry
    if results.parts is not None:
        is_part, live = live & (grid.splits > 1), live & (grid.splits == 1)
        finish(
            row_max, row_sum, sums, results.parts, None, entry, h, token, is_part, spec.value_size
        )
        store_stats(results.part_stats, row_max, row_sum, entry, h, token, is_part)
    finish(row_max, row_sum, sums, results.out, results.lse, entry, h, token, live, spec.value_size)
    if results.stats is not None:
        # The backward pass subtracts the maximum in the units in which it was found.
        found_max = raw_max if spec.raw_scores else row_max
        store_stats(results.stats, found_max, row_sum, entry, h, token, live)


@triton.jit
def join_splits(results, sizes, grid, spec):
    """One program merges one row. `spec.block_kv` is at least the number of splits."""
    parts, part_stats, out = results.parts, results.part_stats, results.out
    row = tl.program_id(0) + tl.zeros((1, 1), tl.int32)
    token, h = row % sizes.q_tokens, row // sizes.q_tokens % sizes.heads
    entry = row // sizes.q_tokens // sizes.heads
    part = tl.arange(0, spec.block_kv)[:, None]
    present, source = part < grid.splits, part * sizes.q_entries + entry
    addresses = row_at(part_stats, source, h, token)
    part_max = tl.load(addresses, present, -LARGEST)
    part_sum = tl.load(addresses + part_stats.strides[3], present, 0.0)
    values = load_rows(
        parts, row_at(parts, source, h, token), present, spec.value_size, spec.value_block
    )
    row_max = tl.max(part_max, 0)[:, None]
    shares = part_sum * tl.exp2((part_max - row_max) * LOG2_E)
    row_sum, sums = tl.sum(shares, 0)[:, None], tl.sum(shares * values, 0)[None, :]
    finish(row_max, row_sum, sums, out, results.lse, entry, h, token, row >= 0, spec.value_size)


@triton.jit
def fill_padding(arrays, results, sizes, grid, spec):
    """The results of the rows past `q_lengths`, which no other kernel attends."""
    sequence, head, block, _ = find_block_of_rows(
        tl.program_id(0), arrays, sizes, grid, spec, sizes.heads // spec.fold
    )
    if block < 0 or (block + 1) * spec.block_rows <= sequence.queries * spec.fold:
        return
    entry, start, rows = find_rows(arrays, sizes, sequence.b)
    row = block * spec.block_rows + tl.arange(0, spec.block_q)[:, None]
    h, i = head * spec.fold + row % spec.fold, row // spec.fold
    is_padding = (i >= sequence.queries) & (i < rows)
    zeros = tl.zeros((spec.block_q, spec.value_block), tl.float32)
    out = results.out
    store_rows(out, row_at(out, entry, h, start + i), is_padding, zeros, spec.value_size)
    if results.lse is not None:
        tl.store(row_at(results.lse, entry, h, start + i), -INFINITY, is_padding)
    if results.stats is not None:
        store_stats(results.stats, 0.0, 0.0, entry, h, start + i, is_padding)
