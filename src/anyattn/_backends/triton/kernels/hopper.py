"""The plain forward pass on Hopper, in Gluon, with warps that each keep to one job.

One program stays on each multiprocessor and takes blocks of 128 queries from a queue. A warp
fetches their tiles with the copy engine. Two warpgroups attend 64 rows each, and take turns on the
tensor cores: one computes a softmax while the other multiplies. Within a warpgroup, a tile's
softmax also runs beside the previous tile's product with V.

This is `forward.first_pass` alone. It marks the blocks in doubt, for `forward.attend_again`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from anyattn._backends.triton.kernels.elements import INFINITY, LARGEST, LOG2_E, row_at
from anyattn._backends.triton.kernels.forward import (
    ANY_DOUBT,
    DOUBTS,
    NEXT_BLOCK,
    shift_error,
    shift_of,
    store_stats,
)
from anyattn._backends.triton.kernels.positions import Walk, find_block_of_rows, in_reach, walk

async_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)  # Renamed after 3.6.
ROWS = gl.constexpr(64)
"""Of one warpgroup."""


class Ring(NamedTuple):
    """Buffers that are filled and freed in turn. Use number n has buffer `n % stages`."""

    tiles: Any
    filled: Any
    freed: Any


@gluon.jit
def barriers(count: gl.constexpr, arrivals: gl.constexpr):
    made = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(count):
        mbarrier.init(made.index(index), arrivals)
    return made


@gluon.jit
def ring_for(descriptor, stages: gl.constexpr, readers: gl.constexpr):
    rows: gl.constexpr = descriptor.block_type.shape[2]
    columns: gl.constexpr = descriptor.block_type.shape[3]
    tiles = gl.allocate_shared_memory(
        descriptor.dtype, [stages, 1, 1, rows, columns], descriptor.layout
    )
    return Ring(tiles, barriers(stages, 1), barriers(stages, readers))


@gluon.jit
def wait_until_free(ring, use):
    stages: gl.constexpr = ring.tiles.shape[0]
    mbarrier.wait(ring.freed.index(use % stages), (use // stages & 1) ^ 1)


@gluon.jit
def fill(ring, use, descriptor, entry, head, token):
    stage = use % ring.tiles.shape[0]
    mbarrier.expect(ring.filled.index(stage), descriptor.block_type.nbytes)
    async_load(
        descriptor, [entry, head, token, 0], ring.filled.index(stage), ring.tiles.index(stage)
    )


@gluon.jit
def filled_tile(ring, use):
    stages: gl.constexpr = ring.tiles.shape[0]
    mbarrier.wait(ring.filled.index(use % stages), use // stages & 1)
    return ring.tiles.index(use % stages).reshape([ring.tiles.shape[3], ring.tiles.shape[4]])


@gluon.jit
def free(ring, use):
    mbarrier.arrive(ring.freed.index(use % ring.tiles.shape[0]))


@gluon.jit
def tiles_of(spec, sequence, block):
    """At least one, so that every block takes the same steps."""
    first = block * spec.block_q
    last = gl.minimum(first + spec.block_q, sequence.queries) - 1
    tiles = walk(first, last, sequence.low, sequence.high, sequence.keys, spec.block_kv)
    return Walk(
        tiles.start, tiles.full_start, tiles.full_stop, gl.maximum(tiles.stop, tiles.start + 1)
    )


@gluon.jit
def announce(qs, numbers, use, number):
    """Tells a warpgroup its next block, which it reads once its queries have arrived."""
    wait_until_free(qs, use)
    numbers.store(gl.full([1], number, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))


@gluon.jit
def fetch(q_tiles, k_tiles, v_tiles, qs, ks, vs, numbers, queue, arrays, sizes, grid, spec):
    number, blocks_done, use = gl.program_id(0), 0, 0
    while number < grid.lanes * grid.blocks:
        sequence, h, block, has_rows = find_block_of_rows(
            number, arrays, sizes, grid, spec, sizes.heads
        )
        if has_rows:
            tiles, kv_head = tiles_of(spec, sequence, block), h // sizes.group
            for tile in range(tiles.start, tiles.stop):
                key = sequence.k_start + tile * spec.block_kv
                wait_until_free(ks, use)
                fill(ks, use, k_tiles, sequence.k_entry, kv_head, key)
                if tile == tiles.start:
                    for half in gl.static_range(2):
                        announce(qs[half], numbers.index(half), blocks_done, number)
                        row = sequence.q_start + block * spec.block_q + half * ROWS
                        fill(qs[half], blocks_done, q_tiles, sequence.q_entry, h, row)
                wait_until_free(vs, use)
                fill(vs, use, v_tiles, sequence.k_entry, kv_head, key)
                use += 1
            blocks_done += 1
        number = gl.num_programs(0) + gl.atomic_add(queue.base + NEXT_BLOCK, 1, sem="relaxed")
    for half in gl.static_range(2):
        announce(qs[half], numbers.index(half), blocks_done, -1)
        mbarrier.arrive(qs[half].filled.index(0))


@gluon.jit
def next_block(qs, numbers, use):
    q = filled_tile(qs, use)
    return q, gl.max(numbers.load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def softmax_step(scores, row_max, row_sum, tile, tiles, i, to_base_2, spec, sequence):
    if (tile < tiles.full_start) | (tile >= tiles.full_stop):
        columns = gl.arange(0, spec.block_kv, gl.SliceLayout(0, scores.type.layout))
        visible = in_reach(spec, sequence, i[:, None], tile * spec.block_kv + columns[None, :])
        scores = gl.where(visible, scores, -INFINITY)
    new_max = gl.maximum(row_max, gl.max(scores, 1))
    shift = shift_of(new_max, to_base_2)
    weights = gl.exp2(gl.fma(scores, to_base_2, -shift[:, None]))
    rescale = gl.exp2(shift_of(row_max, to_base_2) - shift)
    return weights, new_max, gl.fma(row_sum, rescale, gl.sum(weights, 1)), rescale


@gluon.jit
def compute(
    half: gl.constexpr, qs, ks, vs, numbers, turns, results, queue, arrays, sizes, grid, spec
):
    of_scores: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, spec.block_kv, 16])
    of_sums: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, spec.value_block, 16])
    of_weights: gl.constexpr = gl.DotOperandLayout(0, of_sums, 2)
    of_rows: gl.constexpr = gl.SliceLayout(1, of_scores)
    rows_of_sums: gl.constexpr = gl.SliceLayout(1, of_sums)
    dtype: gl.constexpr = vs.tiles.dtype
    unused = gl.zeros([ROWS, spec.block_kv], gl.float32, of_scores)
    to_base_2 = sizes.scale * LOG2_E
    blocks_done, use, turn = 0, 0, 0
    q, number = next_block(qs, numbers, blocks_done)
    while number >= 0:
        sequence, h, block, _ = find_block_of_rows(number, arrays, sizes, grid, spec, sizes.heads)
        tiles = tiles_of(spec, sequence, block)
        first = block * spec.block_q + half * ROWS
        i = first + gl.arange(0, ROWS, of_rows)
        row_max = gl.full([ROWS], -LARGEST, gl.float32, of_rows)
        row_sum = gl.zeros([ROWS], gl.float32, of_rows)
        sums = gl.zeros([ROWS, spec.value_block], gl.float32, of_sums)

        scores = warpgroup_mma(q, filled_tile(ks, use).permute((1, 0)), unused, use_acc=False)
        free(ks, use)
        wide, row_max, row_sum, rescale = softmax_step(
            scores, row_max, row_sum, tiles.start, tiles, i, to_base_2, spec, sequence
        )
        weights = gl.convert_layout(wide.to(dtype), of_weights)
        for tile in range(tiles.start + 1, tiles.stop):
            k = filled_tile(ks, use + 1).permute((1, 0))
            if spec.takes_turns:
                mbarrier.wait(turns.index(half), (turn & 1) ^ 1 ^ half)
            scoring = warpgroup_mma(q, k, unused, use_acc=False, is_async=True)
            sums *= gl.convert_layout(rescale, rows_of_sums)[:, None]
            summing = warpgroup_mma(weights, filled_tile(vs, use), sums, is_async=True)
            if spec.takes_turns:
                mbarrier.arrive(turns.index(1 - half))
            scores = warpgroup_mma_wait(1, deps=[scoring])
            free(ks, use + 1)
            wide, row_max, row_sum, rescale = softmax_step(
                scores, row_max, row_sum, tile, tiles, i, to_base_2, spec, sequence
            )
            sums, weights = warpgroup_mma_wait(0, deps=[summing, weights])
            free(vs, use)
            weights = gl.convert_layout(wide.to(dtype), of_weights)
            use, turn = use + 1, turn + 1
        free(qs, blocks_done)
        sums *= gl.convert_layout(rescale, rows_of_sums)[:, None]
        sums = warpgroup_mma(weights, filled_tile(vs, use), sums)
        free(vs, use)

        live = i < sequence.queries
        factor = shift_error(row_max, to_base_2)
        probe = gl.convert_layout(gl.sum(sums * 0.0, 1), of_rows) + factor * 0.0
        in_doubt = live & (probe != 0)
        gl.store(queue.base + ANY_DOUBT + i * 0, 1, in_doubt)
        gl.store(queue.base + DOUBTS + number + i * 0, 1, in_doubt)
        share = gl.convert_layout(gl.where(row_sum == 0, 0.0, 1 / row_sum), rows_of_sums)
        store_rows(results.out, sums * share[:, None], sequence, h, first, spec)
        row_sum, token = row_sum * factor, sequence.q_start + i
        if results.lse is not None:
            lse = gl.where(row_sum == 0, -INFINITY, row_max * sizes.scale + gl.log(row_sum))
            gl.store(row_at(results.lse, sequence.q_entry, h, token), lse, live)
        if results.stats is not None:
            store_stats(results.stats, row_max, row_sum, sequence.q_entry, h, token, live)
        blocks_done, use = blocks_done + 1, use + 1
        q, number = next_block(qs, numbers, blocks_done)


@gluon.jit
def store_rows(out, values, sequence, h, first, spec):
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    i = first + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, spec.value_block, gl.SliceLayout(0, layout))[None, :]
    rows = row_at(out, sequence.q_entry, h, sequence.q_start + i)
    values = gl.convert_layout(values.to(out.base.dtype.element_ty), layout)
    present = (i < sequence.queries) & (columns < spec.value_size)
    gl.store(rows + columns.to(gl.int64) * out.strides[3], values, present)


@gluon.jit
def attend_in_turns(arrays, results, queue, q_tiles, k_tiles, v_tiles, sizes, grid, spec):
    upper, lower = ring_for(q_tiles, 1, 1), ring_for(q_tiles, 1, 1)
    ks, vs = ring_for(k_tiles, spec.stages, 2), ring_for(v_tiles, spec.stages, 2)
    numbers = gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    turns = barriers(2, 1)
    fence_async_shared()
    gl.warp_specialize(
        [
            (compute, (0, upper, ks, vs, numbers.index(0), turns, results,
                       queue, arrays, sizes, grid, spec)),
            (compute, (1, lower, ks, vs, numbers.index(1), turns, results,
                       queue, arrays, sizes, grid, spec)),
            (fetch, (q_tiles, k_tiles, v_tiles, (upper, lower), ks, vs, numbers,
                     queue, arrays, sizes, grid, spec)),
        ],
        [4, 1],
        [232, 40],
    )  # fmt: skip
