"""The forward pass: one program attends a block of query rows to its share of the keys.

A row keeps `row_max`, its largest score so far, `row_sum`, the sum of `exp(score - row_max)`, and
the sums of those weights times the values. Decoding folds a group's heads into the rows and splits
the keys among programs (split-KV), whose results `join_splits` merges. With `kv_indices`, a block
holds the heads of one query, and its tiles are gathered from that query's list.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from anyattn._backends.triton.kernels.block_mask import (
    FULL,
    PARTIAL,
    blocks_of_run,
    find_runs,
    record_of_rows,
)
from anyattn._backends.triton.kernels.elements import (
    INFINITY,
    LARGEST,
    LOG2_E,
    add_product,
    load_float32,
    load_rows,
    operand,
    row_at,
    scaled_product,
    store_rows,
)
from anyattn._backends.triton.kernels.positions import (
    Walk,
    block_at,
    block_count,
    block_of_rows,
    find_block,
    find_rows,
    find_sequence,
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


class Rows(NamedTuple):
    q: Any
    scale: Any
    h: Any
    kv_head: Any
    i: Any


@triton.jit
def attend_tile(
    row_max, row_sum, sums, rows, first, arrays, k_tiles, v_tiles, sizes, spec, sequence,
    full: tl.constexpr,
):  # fmt: skip
    if arrays.kv_indices is not None:
        j = first[None, :]
    else:
        j = first + tl.arange(0, spec.block_kv)[None, :]
    k = load_keys(
        arrays.k, k_tiles, arrays, sizes, spec, sequence, rows.kv_head, first,
        spec.head_size, spec.head_block, spec.score_operands, full,
    )  # fmt: skip
    scores = tl.dot(rows.q, tl.trans(k), input_precision="ieee")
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
        scores, visible, present, arrays, spec, sequence, rows.h, rows.i, j, full
    )

    new_max = tl.maximum(row_max, tl.max(scores, 1))
    # Subtracting first is exact for the largest score, however large; a fused form is not.
    weights = tl.exp2((scores - new_max[:, None]) * to_base_2)
    rescale = tl.exp2((row_max - new_max) * to_base_2)
    row_sum = row_sum * rescale + tl.sum(weights, 1)
    if arrays.dropout is not None:
        weights = tl.where(is_kept(arrays.dropout, sequence.b, rows.h, rows.i, j), weights, 0.0)

    v = load_keys(
        arrays.v, v_tiles, arrays, sizes, spec, sequence, rows.kv_head, first,
        spec.value_size, spec.value_block, spec.value_operands, full,
    )  # fmt: skip
    if spec.v_scale_by_key:
        scales = key_scales(arrays.v_scale, arrays, sizes, spec, sequence, rows.kv_head, j)
        sums = sums * rescale[:, None] + scaled_product(weights, scales, v, spec.value_operands)
    else:
        sums = add_product(sums, rescale[:, None], operand(weights, spec.value_operands), v)
    return new_max, row_sum, sums


@triton.jit
def finish(row_max, row_sum, sums, out, lse, entry, h, token, live, size: tl.constexpr):
    """Stores rows whose maxima and sums are columns."""
    values = tl.where(row_sum == 0, 0.0, sums * (1 / row_sum))
    store_rows(out, row_at(out, entry, h, token), live, values, size)
    if lse is not None:
        tl.store(row_at(lse, entry, h, token), row_max + tl.log(row_sum), live)


@triton.jit
def attend(arrays, out, lse, stats, k_tiles, v_tiles, sizes, grid, spec):
    """If the keys are split, `out` and `stats` have a run of batch entries for each split."""
    b, head, block = find_block(
        grid, sizes, arrays.cu_seqlens_q, sizes.q_tokens, sizes.heads // spec.fold,
        spec.fold, spec.block_rows, True,
    )  # fmt: skip
    sequence = find_sequence(arrays, sizes, b)
    if block < 0 or block * spec.block_rows >= sequence.queries * spec.fold:
        return
    h, i, live, blocks = block_of_rows(spec, sequence, head, block)
    kv_head, token = head * spec.fold // sizes.group, sequence.q_start + i
    always = tl.full((1, 1), 1, tl.int1)
    q_rows = row_at(arrays.q, sequence.q_entry, h, token)
    q = load_rows(arrays.q, q_rows, always, spec.head_size, spec.head_block)
    scale = row_scales(arrays, sizes, sequence, h, i, always)
    q = operand(q, spec.score_operands)
    if spec.k_scale_by_channel:
        q *= channel_scales(arrays.k_scale, sequence, kv_head, spec.head_size, spec.head_block)
    rows = Rows(q, scale, h, kv_head, i)

    part = tl.program_id(1)
    if arrays.kv_indices is not None:
        blocks = Walk(part * 0, part * 0, part * 0, tl.cdiv(sizes.listed_keys, spec.block_kv))
    if spec.split:
        blocks = share_of(blocks, part, grid.splits)
    # Finite, so that a hidden score minus the maximum is -inf and never NaN.
    row_max = tl.full((spec.block_q,), -LARGEST, tl.float32)
    row_sum = tl.zeros((spec.block_q,), tl.float32)
    sums = tl.zeros((spec.block_q, spec.value_block), tl.float32)
    if arrays.kv_indices is not None:
        for tile in range(blocks.start, blocks.stop):
            first = tile * spec.block_kv
            keys = listed_keys(arrays.kv_indices, sizes, spec, sequence, kv_head, block, first)
            row_max, row_sum, sums = attend_tile(
                row_max, row_sum, sums, rows, keys, arrays, None, None, sizes, spec, sequence, False
            )
    else:
        record = record_of_rows(arrays, spec, sequence, block)
        for kind in tl.static_range(FULL, PARTIAL + 1):
            runs = find_runs(arrays.block_mask, record, head, blocks, kind)
            for run in range(runs.length):
                own = blocks_of_run(arrays.block_mask, record, runs, run, blocks, kind)
                for step in range(block_count(own, kind == FULL)):
                    row_max, row_sum, sums = attend_tile(
                        row_max, row_sum, sums, rows,
                        block_at(own, step, kind == FULL) * spec.block_kv,
                        arrays, k_tiles, v_tiles, sizes, spec, sequence, kind == FULL,
                    )  # fmt: skip

    row_max, row_sum = row_max[:, None], row_sum[:, None]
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
        sink = tl.where(part == 0, sink_of(arrays.sinks, b, h, i), float("-inf"))
        new_max = tl.maximum(row_max, sink)
        rescale = tl.exp2((row_max - new_max) * LOG2_E)
        sums = tl.where(row_sum == 0, 0.0, sums * rescale)
        row_max, row_sum = new_max, row_sum * rescale + tl.exp2((sink - new_max) * LOG2_E)
    entry = part * sizes.q_entries + sequence.q_entry
    finish(row_max, row_sum, sums, out, lse, entry, h, token, live, spec.value_size)
    if stats is not None:
        addresses = row_at(stats, entry, h, token)
        # The backward pass subtracts the maximum in the units in which it was found.
        tl.store(addresses, raw_max if spec.raw_scores and not spec.split else row_max, live)
        tl.store(addresses + stats.strides[3], row_sum, live)


@triton.jit
def join_splits(parts, part_stats, out, lse, sizes, grid, spec):
    """One program merges one row. `spec.block_kv` is at least the number of splits."""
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
    finish(row_max, row_sum, sums, out, lse, entry, h, token, row >= 0, spec.value_size)


@triton.jit
def fill_padding(arrays, out, lse, stats, sizes, grid, spec):
    """The results of the rows past `q_lengths`, which no other kernel attends."""
    b, head, block = find_block(
        grid, sizes, arrays.cu_seqlens_q, sizes.q_tokens, sizes.heads // spec.fold,
        spec.fold, spec.block_rows, True,
    )  # fmt: skip
    entry, start, rows = find_rows(arrays, sizes, b)
    queries = find_sequence(arrays, sizes, b).queries
    if block < 0 or (block + 1) * spec.block_rows <= queries * spec.fold:
        return
    row = block * spec.block_rows + tl.arange(0, spec.block_q)[:, None]
    h, i = head * spec.fold + row % spec.fold, row // spec.fold
    is_padding = (i >= queries) & (i < rows)
    zeros = tl.zeros((spec.block_q, spec.value_block), tl.float32)
    store_rows(out, row_at(out, entry, h, start + i), is_padding, zeros, spec.value_size)
    if lse is not None:
        tl.store(row_at(lse, entry, h, start + i), -INFINITY, is_padding)
    if stats is not None:
        addresses = row_at(stats, entry, h, start + i)
        tl.store(addresses, 0.0, is_padding)
        tl.store(addresses + stats.strides[3], 0.0, is_padding)
