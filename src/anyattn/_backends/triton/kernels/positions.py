"""Where a program's sequence lies, and which of its blocks are hidden, partial or full.

Every length, offset and page number is clamped as it is read, since none need have been checked.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from anyattn._backends.triton.kernels.elements import row_at
from anyattn._problem.options import MAX_OFFSET

FARTHEST = tl.constexpr(MAX_OFFSET)


class Sequence(NamedTuple):
    """Row i sees the keys from `low + i` to `high + i`."""

    b: Any
    q_entry: Any
    q_start: Any
    queries: Any
    k_entry: Any
    k_start: Any
    keys: Any
    offset: Any
    low: Any
    high: Any


class Walk(NamedTuple):
    """The blocks from `start` to `stop`. Nothing is hidden from `full_start` to `full_stop`."""

    start: Any
    full_start: Any
    full_stop: Any
    stop: Any


@triton.jit
def clamp(value, lowest, highest):
    return tl.minimum(tl.maximum(value, lowest), highest)


@triton.jit
def read(view, index, lowest, highest):
    value = tl.load(view.base + tl.cast(index, tl.int64) * view.strides[0])
    return clamp(value.to(tl.int64), lowest, highest)


@triton.jit
def find_block(
    program, grid, sizes, bounds, tokens, heads,
    fold: tl.constexpr, block: tl.constexpr, last_first: tl.constexpr,
):  # fmt: skip
    """A program's batch entry, head and block. Those with the most work should start first."""
    first_lane = program // (grid.bundle * grid.blocks) * grid.bundle
    width = tl.minimum(grid.bundle, grid.lanes - first_lane)
    within = program - first_lane * grid.blocks
    lane = first_lane + within % width
    index = grid.blocks - 1 - within // width if last_first else within // width
    b = lane // heads
    if bounds is not None:
        # Packed sequence b owns the blocks from `start // block + b`: enough, whatever its length.
        after = sizes.batch
        while after - b > 1:
            middle = (b + after) // 2
            reached = read(bounds, middle, 0, tokens) * fold // block + middle <= index
            b, after = tl.where(reached, middle, b), tl.where(reached, after, middle)
        index = (index - read(bounds, b, 0, tokens) * fold // block - b).to(tl.int32)
    return b, lane % heads, index


@triton.jit
def find_block_of_rows(program, arrays, sizes, grid, spec, heads):
    """A program's sequence, head and block, and whether the block has any row."""
    b, head, block = find_block(
        program, grid, sizes, arrays.cu_seqlens_q, sizes.q_tokens, heads,
        spec.fold, spec.block_rows, True,
    )  # fmt: skip
    sequence = find_sequence(arrays, sizes, b)
    has_rows = (block >= 0) & (block * spec.block_rows < sequence.queries * spec.fold)
    return sequence, head, block, has_rows


@triton.jit
def find_block_of_keys(arrays, sizes, grid, spec, heads):
    b, head, block = find_block(
        tl.program_id(0), grid, sizes, arrays.cu_seqlens_k, sizes.k_tokens, heads,
        1, spec.block_kv, False,
    )  # fmt: skip
    sequence = find_sequence(arrays, sizes, b)
    return sequence, head, block, (block >= 0) & (block * spec.block_kv < sequence.keys)


@triton.jit
def find_rows(arrays, sizes, b):
    """A sequence's entry of q, its first row there, and its number of rows with any padding."""
    entry, start, rows = b, b * 0, sizes.queries
    if arrays.cu_seqlens_q is not None:
        entry, start = b * 0, read(arrays.cu_seqlens_q, b, 0, sizes.q_tokens).to(tl.int32)
        stop = read(arrays.cu_seqlens_q, b + 1, start, sizes.q_tokens).to(tl.int32)
        rows = tl.minimum(rows, stop - start)
    return entry, start, rows


@triton.jit
def find_sequence(arrays, sizes, b):
    q_entry, q_start, queries = find_rows(arrays, sizes, b)
    k_entry, k_start, keys = b, b * 0, sizes.keys
    if arrays.q_lengths is not None:
        queries = read(arrays.q_lengths, b, 0, queries).to(tl.int32)
    if arrays.cu_seqlens_k is not None:
        k_entry, k_start = b * 0, read(arrays.cu_seqlens_k, b, 0, sizes.k_tokens).to(tl.int32)
        k_stop = read(arrays.cu_seqlens_k, b + 1, k_start, sizes.k_tokens).to(tl.int32)
        keys = tl.minimum(keys, k_stop - k_start)
    if arrays.kv_lengths is not None:
        keys = read(arrays.kv_lengths, b, 0, keys).to(tl.int32)
    if arrays.q_offset is not None:
        offset = read(arrays.q_offset, b, -FARTHEST, FARTHEST)
    else:
        offset = (keys - queries).to(tl.int64)
    low = clamp(offset - sizes.left, -queries, keys).to(tl.int32)
    high = clamp(offset + sizes.right, -queries, keys).to(tl.int32)
    return Sequence(b, q_entry, q_start, queries, k_entry, k_start, keys, offset, low, high)


@triton.jit
def walk(first, last, low, high, length, block: tl.constexpr):
    """The blocks that meet positions `first` to `last`, if p meets `low + p` to `high + p`."""
    begin, end = clamp(low + first, 0, length), clamp(high + last + 1, 0, length)
    start = begin // block
    stop = tl.where(begin < end, (end + block - 1) // block, start)
    full_start = clamp((clamp(low + last, 0, length) + block - 1) // block, start, stop)
    full_stop = clamp(clamp(high + first + 1, 0, length) // block, full_start, stop)
    return Walk(start, full_start, full_stop, stop)


@triton.jit
def block_of_rows(spec, sequence, head, block):
    """Each row's head and position, whether it exists, and the blocks of keys that they meet."""
    first, count = block * spec.block_rows, sequence.queries * spec.fold
    if spec.block_rows < spec.block_q:
        count = tl.minimum(count, first + spec.block_rows)
    row = first + tl.arange(0, spec.block_q)[:, None]
    # Spare rows repeat the last one, so that only the stores need to leave them out.
    live, row = row < count, tl.minimum(row, count - 1)
    h = head if spec.fold == 1 else head * spec.fold + row % spec.fold
    last = tl.minimum(first + spec.block_q, count) - 1
    blocks = walk(
        first // spec.fold, last // spec.fold, sequence.low, sequence.high, sequence.keys,
        spec.block_kv,
    )  # fmt: skip
    return h, row // spec.fold, live, blocks


@triton.jit
def walk_of_keys(spec, sequence, first):
    """The blocks of queries that the block of keys from `first` meets."""
    last = tl.minimum(first + spec.block_kv, sequence.keys) - 1
    return walk(first, last, -sequence.high, -sequence.low, sequence.queries, spec.block_q)


@triton.jit
def share_of(whole, part, parts):
    each = (whole.stop - whole.start + parts - 1) // parts
    start = tl.minimum(whole.start + part * each, whole.stop)
    stop = tl.minimum(start + each, whole.stop)
    full_start = clamp(whole.full_start, start, stop)
    return Walk(start, full_start, clamp(whole.full_stop, full_start, stop), stop)


@triton.jit
def block_count(blocks, full: tl.constexpr):
    count = blocks.full_stop - blocks.full_start
    return count if full else blocks.stop - blocks.start - count


@triton.jit
def block_at(blocks, step, full: tl.constexpr):
    """One loop takes the full blocks, and another the partial ones on both sides of them."""
    if full:
        index = blocks.full_start + step
    else:
        index = blocks.start + step
        index = tl.where(index < blocks.full_start, index, index + block_count(blocks, True))
    return index


@triton.jit
def in_reach(spec, sequence, i, j):
    last = sequence.keys - 1
    visible = j <= (tl.minimum(i + sequence.high, last) if spec.bounds_right else last)
    if spec.bounds_left:
        visible = visible & (j >= i + sequence.low)
    return visible


@triton.jit
def listed_keys(view, sizes, spec, sequence, head, i, place):
    """Entries of query i's sorted list. Repeats and keys out of reach become one past the end."""
    addresses = row_at(view, sequence.b, head, i) + place.to(tl.int64) * view.strides[3]
    present = place < sizes.listed_keys
    key = tl.load(addresses, present, -1)
    is_new = key != tl.load(addresses - view.strides[3], present & (place > 0), -1)
    j = clamp(key, -1, sequence.keys).to(tl.int32)
    return tl.where(is_new & (j >= 0) & in_reach(spec, sequence, i, j), j, sequence.keys)


@triton.jit
def key_rows(view, arrays, sizes, spec, sequence, head, j, present):
    """The addresses of keys `j` in k, v or a scale of theirs."""
    if arrays.block_table is not None:
        table = arrays.block_table
        entries = table.base + sequence.b.to(tl.int64) * table.strides[0]
        page = tl.load(entries + (j // spec.page_size).to(tl.int64) * table.strides[1], present, 0)
        rows = row_at(view, clamp(page, 0, sizes.k_entries - 1), head, j % spec.page_size)
    else:
        rows = row_at(view, sequence.k_entry, head, sequence.k_start + j)
    return rows
