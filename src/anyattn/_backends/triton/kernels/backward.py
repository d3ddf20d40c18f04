"""The backward pass, as two kernels, so that each gradient of q, k and v has one owner.

With weights P, `dS = P * (dO V^T - delta)`, where `delta` is a row's `dO . O` less the gradient of
its log-sum-exp. `query_gradients` sums `dS K`, and leaves each row's terms for `key_gradients`,
which works on transposed tiles and sums `dS^T Q` and `P^T dO` over a group of heads.

As in the forward pass, a block whose sums are not finite takes a second, careful pass.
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
    record_of_keys,
    record_of_rows,
)
from anyattn._backends.triton.kernels.elements import (
    CAREFUL_BLOCK,
    INFINITY,
    LOG2_E,
    add_product,
    add_unbounded,
    all_finite,
    load_float32,
    load_rows,
    operand,
    row_at,
    store_rows,
)
from anyattn._backends.triton.kernels.positions import (
    block_at,
    block_count,
    block_of_rows,
    find_block_of_keys,
    find_block_of_rows,
    in_reach,
    walk_of_keys,
)
from anyattn._backends.triton.kernels.scores import (
    final_scores,
    is_kept,
    key_scales,
    load_keys,
    row_scales,
    sink_of,
)

LARGEST_SHIFT = tl.constexpr(2.0**12)
"""Up to here, rounding a shift changes a weight by less than rounding it to 16 bits does."""


class Terms(NamedTuple):
    """What the forward pass and the result say about a row."""

    row_max: Any
    log2_row_sum: Any
    shift: Any
    """Minus both, for a fused exponent. NaN if it is too large, which forces a careful pass."""
    delta: Any


@triton.jit
def differentiate(
    products, left, right, terms, visible, present, arrays, sizes, spec, sequence, h, i, j, first,
    kind: tl.constexpr, live=None,
):  # fmt: skip
    """The weights, the gradients of what masks add and of the scaled products, and what is seen.

    `left` and `right` are v and the result's gradient, in the order of the tile's axes. If `live`
    rows are given, their shares are added to the gradients of learned tables.
    """
    b, offset = sequence.b, sequence.offset
    to_base_2 = sizes.scale * LOG2_E if spec.raw_scores else LOG2_E
    scaled, kv_head = products, h // sizes.group
    if not spec.raw_scores:
        scaled *= row_scales(arrays, sizes, sequence, h, i, i < sequence.queries)
    if arrays.k_scale is not None:
        scaled *= key_scales(arrays.k_scale, arrays, sizes, spec, sequence, kv_head, j)
    scores, unmodified = final_scores(
        scaled, visible, present, arrays, spec, sequence, h, i, j, first, kind == FULL
    )
    if spec.fused_exponent and kind != CAREFUL:
        weights = tl.exp2(tl.fma(scores, to_base_2, terms.shift))
    else:
        weights = tl.exp2(tl.fma(scores - terms.row_max, to_base_2, -terms.log2_row_sum))
    # Multiplied only now, when the row maxima and sums no longer take up registers.
    of_weights = tl.dot(left, tl.trans(right), input_precision="ieee")
    if arrays.v_scale is not None:
        of_weights *= key_scales(arrays.v_scale, arrays, sizes, spec, sequence, kv_head, j)
    applied = weights
    if arrays.dropout is not None:
        gains = tl.where(is_kept(arrays.dropout, b, h, i, j), arrays.dropout.gain, 0.0)
        applied, of_weights = weights * gains, of_weights * gains
    of_addend = weights * (of_weights - terms.delta)
    seen = scores != -INFINITY
    if spec.score_mod_learning is not None and live is not None:
        gradient = tl.where(live & seen, of_addend, 0.0)
        spec.score_mod_learning(arrays.score_mod, gradient, unmodified, b, h, i, j, offset)
    if spec.score_mod is not None:
        slope = spec.score_mod_slope(arrays.score_mod, visible, unmodified, b, h, i, j, offset)
        of_addend = tl.where(seen, of_addend * slope, 0.0)  # A hidden score's slope may be NaN.
    if spec.adjustment_learning is not None and live is not None:
        gradient = tl.where(live & seen, of_addend, 0.0)
        spec.adjustment_learning(arrays.adjustment, gradient, scaled, b, h, i, j, offset)
    of_scaled = of_addend
    if spec.adjustment is not None:
        of_scaled *= spec.adjustment_slope(arrays.adjustment, visible, scaled, b, h, i, j, offset)
    return applied, of_addend, of_scaled, seen


@triton.jit
def add_to_mask(view, values, present, b, h, i, j):
    """A broadcast mask has many owners, so its sums come in no fixed order."""
    if view is not None:
        addresses = row_at(view, b, h, i) + j.to(tl.int64) * view.strides[3]
        tl.atomic_add(addresses, values, present & (values != 0), sem="relaxed")


@triton.jit
def add_key_tile(
    sums, q, upstream, terms, h, i, live, first, arrays, flow, k_tiles, v_tiles, sizes, spec,
    sequence, kind: tl.constexpr,
):  # fmt: skip
    full: tl.constexpr = kind == FULL
    keys = first + tl.arange(0, CAREFUL_BLOCK if kind == CAREFUL else spec.block_kv)
    j, kv_head = keys[None, :], h // sizes.group
    k = load_keys(
        arrays.k, k_tiles, arrays, sizes, spec, sequence, kv_head, first, keys,
        spec.head_size, spec.head_block, spec.score_operands, full,
    )  # fmt: skip
    v = load_keys(
        arrays.v, v_tiles, arrays, sizes, spec, sequence, kv_head, first, keys,
        spec.value_size, spec.value_block, spec.value_operands, full,
    )  # fmt: skip
    present = tl.full((1, 1), 1, tl.int1) if full else j < sequence.keys
    visible = present if full else in_reach(spec, sequence, i, j)
    products = tl.dot(q, tl.trans(k), input_precision="ieee")
    _, of_addend, of_scaled, seen = differentiate(
        products, upstream, v, terms, visible, present, arrays, sizes, spec, sequence, h, i, j,
        first, kind, None if kind == CAREFUL else live,
    )  # fmt: skip
    if kind != CAREFUL:  # Each score is added once, and has nothing hidden in it.
        add_to_mask(flow.grad_mask, of_addend, live & seen, sequence.b, h, i, j)
        add_to_mask(flow.grad_bias, of_addend, live & seen, sequence.b, h, i, j)
    scales = None
    if arrays.k_scale is not None:
        scales = key_scales(arrays.k_scale, arrays, sizes, spec, sequence, kv_head, j)
    return add_product(
        sums, of_scaled, scales, k, seen if kind == CAREFUL else None, spec.score_operands
    )


@triton.jit
def query_gradients(arrays, flow, k_tiles, v_tiles, sizes, grid, spec):
    sequence, h, block, has_rows = find_block_of_rows(
        tl.program_id(0), arrays, sizes, grid, spec, sizes.heads
    )
    if not has_rows:
        return
    _, i, live, blocks = block_of_rows(spec, sequence, h, block)
    entry, token, always = sequence.q_entry, sequence.q_start + i, tl.full((1, 1), 1, tl.int1)
    q_rows, out_rows = row_at(arrays.q, entry, h, token), row_at(flow.out, entry, h, token)
    q = load_rows(arrays.q, q_rows, always, spec.head_size, spec.head_block)
    out = load_rows(flow.out, out_rows, always, spec.value_size, spec.value_block)
    upstream_rows = row_at(flow.grad_out, entry, h, token)
    upstream = load_rows(flow.grad_out, upstream_rows, always, spec.value_size, spec.value_block)
    delta = tl.sum(upstream.to(tl.float32) * out.to(tl.float32), 1)[:, None]
    if flow.grad_lse is not None:
        delta -= load_float32(row_at(flow.grad_lse, entry, h, token), always)
    stats = row_at(flow.stats, entry, h, token)
    row_max, row_sum = tl.load(stats), tl.load(stats + flow.stats.strides[3])
    log2_row_sum = tl.where(row_sum == 0, INFINITY, tl.log2(row_sum))
    shift = -tl.fma(row_max, sizes.scale * LOG2_E if spec.raw_scores else LOG2_E, log2_row_sum)
    shift = tl.where(tl.abs(shift) < LARGEST_SHIFT, shift, float("nan"))
    terms = Terms(
        row_max,
        log2_row_sum,
        tl.where(row_sum == 0, -INFINITY, shift),
        tl.where(row_sum == 0, 0.0, delta),
    )
    for field in tl.static_range(len(terms)):
        tl.store(row_at(flow.terms, entry, h, field) + token, terms[field], live)
    if flow.grad_sinks is not None:
        sink = sink_of(arrays.sinks, sequence.b, h, i)
        weight = tl.exp2((sink - row_max) * LOG2_E - log2_row_sum)
        tl.store(row_at(flow.grad_sinks, entry, h, token), -weight * terms.delta, live)

    q, upstream = operand(q, spec.score_operands), operand(upstream, spec.value_operands)
    sums = tl.zeros((spec.block_q, spec.head_block), tl.float32)
    record = record_of_rows(arrays, grid, spec, sequence, block)
    for kind in tl.static_range(FULL, PARTIAL + 1):
        runs = find_runs(arrays.block_mask, record, h, blocks, kind)
        for run in range(runs.length):
            own = blocks_of_run(arrays.block_mask, record, runs, run, blocks, kind)
            for step in range(block_count(own, kind == FULL)):
                first = block_at(own, step, kind == FULL) * spec.block_kv
                sums = add_key_tile(
                    sums, q, upstream, terms, h, i, live, first,
                    arrays, flow, k_tiles, v_tiles, sizes, spec, sequence, kind,
                )  # fmt: skip
    if not all_finite(sums):
        sums = tl.zeros_like(sums)
        for index in range(blocks.start, blocks.stop):
            if is_seen(arrays.block_mask, record, h, index):
                start = index * spec.block_kv
                for key in tl.range(start, start + spec.block_kv, CAREFUL_BLOCK, num_stages=1):
                    sums = add_key_tile(
                        sums, q, upstream, terms, h, i, live, key,
                        arrays, flow, None, None, sizes, spec, sequence, CAREFUL,
                    )  # fmt: skip
    sums = tl.where(row_sum == 0, 0.0, sums * row_scales(arrays, sizes, sequence, h, i, always))
    store_rows(flow.grad_q, row_at(flow.grad_q, entry, h, token), live, sums, spec.head_size)


@triton.jit
def load_queries(
    view, descriptor, arrays, spec, sequence, h, first, queries,
    size: tl.constexpr, block: tl.constexpr, dtype: tl.constexpr, full: tl.constexpr,
):  # fmt: skip
    """A tile of q or of the result's gradient, with zeros past the sequence's rows."""
    if descriptor is not None and (
        full or (arrays.q_lengths is None and arrays.cu_seqlens_q is None)
    ):
        tile = descriptor.load([sequence.q_entry, h, sequence.q_start + first, 0])
        tile = tile.reshape(spec.block_q, block)
    else:
        i = queries[:, None]
        present = tl.full((1, 1), 1, tl.int1) if full else i < sequence.queries
        rows = row_at(view, sequence.q_entry, h, sequence.q_start + i)
        tile = load_rows(view, rows, present, size, block)
    return operand(tile, dtype)


@triton.jit
def add_query_tile(
    k_sums, v_sums, k, v, h, j, first_key, first, arrays, flow, q_tiles, upstream_tiles, sizes,
    spec, sequence, kind: tl.constexpr,
):  # fmt: skip
    full: tl.constexpr = kind == FULL
    queries = first + tl.arange(0, CAREFUL_BLOCK if kind == CAREFUL else spec.block_q)
    q = load_queries(
        arrays.q, q_tiles, arrays, spec, sequence, h, first, queries,
        spec.head_size, spec.head_block, spec.score_operands, full,
    )  # fmt: skip
    upstream = load_queries(
        flow.grad_out, upstream_tiles, arrays, spec, sequence, h, first, queries,
        spec.value_size, spec.value_block, spec.value_operands, full,
    )  # fmt: skip
    i = queries[None, :]
    has_row = tl.full((1, 1), 1, tl.int1) if full else i < sequence.queries
    addresses = row_at(flow.terms, sequence.q_entry, h, 0) + sequence.q_start + i
    step = flow.terms.strides[2]
    terms = Terms(
        tl.load(addresses, has_row, 0.0),
        tl.load(addresses + step, has_row, 0.0),
        tl.load(addresses + 2 * step, has_row, 0.0),
        tl.load(addresses + 3 * step, has_row, 0.0),
    )
    # In a full tile, keys past the end spoil only their own sums, which are not stored.
    visible = has_row if full else has_row & in_reach(spec, sequence, i, j)
    present = has_row & (j < sequence.keys)
    products = tl.dot(k, tl.trans(q), input_precision="ieee")
    weights, _, of_scaled, seen = differentiate(
        products, v, upstream, terms, visible, present, arrays, sizes, spec, sequence, h, i, j,
        first_key, kind,
    )  # fmt: skip
    scales = None
    if arrays.q_scale is not None:
        rows = row_at(arrays.q_scale, sequence.q_entry, h, sequence.q_start + i)
        scales = load_float32(rows, has_row)
    if kind == CAREFUL:
        v_sums = add_product(v_sums, weights, None, upstream, seen, spec.value_operands)
        v_sums = add_unbounded(v_sums, seen, upstream)
        k_sums = add_product(k_sums, of_scaled, scales, q, seen, spec.score_operands)
    else:
        v_sums = add_product(v_sums, weights, None, upstream, None, spec.value_operands)
        k_sums = add_product(k_sums, of_scaled, scales, q, None, spec.score_operands)
    return k_sums, v_sums


@triton.jit
def key_gradients(arrays, flow, q_tiles, upstream_tiles, sizes, grid, spec):
    kv_heads = sizes.heads // sizes.group
    sequence, kv_head, block, has_keys = find_block_of_keys(arrays, sizes, grid, spec, kv_heads)
    if not has_keys:
        return
    first = block * spec.block_kv
    keys = first + tl.arange(0, spec.block_kv)
    k = load_keys(
        arrays.k, None, arrays, sizes, spec, sequence, kv_head, first, keys,
        spec.head_size, spec.head_block, spec.score_operands, False,
    )  # fmt: skip
    v = load_keys(
        arrays.v, None, arrays, sizes, spec, sequence, kv_head, first, keys,
        spec.value_size, spec.value_block, spec.value_operands, False,
    )  # fmt: skip
    j = keys[:, None]
    live = j < sequence.keys
    blocks = walk_of_keys(spec, sequence, first)
    record = record_of_keys(arrays, grid, spec, sequence, block)
    k_sums = tl.zeros((spec.block_kv, spec.head_block), tl.float32)
    v_sums = tl.zeros((spec.block_kv, spec.value_block), tl.float32)
    for kind in tl.static_range(FULL, PARTIAL + 1):
        for h in range(kv_head * sizes.group, (kv_head + 1) * sizes.group):
            runs = find_runs(arrays.block_mask, record, h, blocks, kind)
            for run in range(runs.length):
                own = blocks_of_run(arrays.block_mask, record, runs, run, blocks, kind)
                for step in range(block_count(own, kind == FULL)):
                    row = block_at(own, step, kind == FULL) * spec.block_q
                    k_sums, v_sums = add_query_tile(
                        k_sums, v_sums, k, v, h, j, first, row,
                        arrays, flow, q_tiles, upstream_tiles, sizes, spec, sequence, kind,
                    )  # fmt: skip
    if not (all_finite(tl.where(live, k_sums, 0.0)) & all_finite(tl.where(live, v_sums, 0.0))):
        k_sums, v_sums = tl.zeros_like(k_sums), tl.zeros_like(v_sums)
        for head in range(kv_head * sizes.group, (kv_head + 1) * sizes.group):
            for index in range(blocks.start, blocks.stop):
                if is_seen(arrays.block_mask, record, head, index):
                    start = index * spec.block_q
                    for query in tl.range(start, start + spec.block_q, CAREFUL_BLOCK, num_stages=1):
                        k_sums, v_sums = add_query_tile(
                            k_sums, v_sums, k, v, head, j, first, query,
                            arrays, flow, None, None, sizes, spec, sequence, CAREFUL,
                        )  # fmt: skip
    # A key that nothing sees has no gradient, whatever its scale.
    if arrays.k_scale is not None:
        scales = key_scales(arrays.k_scale, arrays, sizes, spec, sequence, kv_head, j)
        k_sums = tl.where(k_sums == 0, 0.0, k_sums * scales)
    if arrays.v_scale is not None:
        scales = key_scales(arrays.v_scale, arrays, sizes, spec, sequence, kv_head, j)
        v_sums = tl.where(v_sums == 0, 0.0, v_sums * scales)
    entry, token = sequence.k_entry, sequence.k_start + j
    k_rows = row_at(flow.grad_k, entry, kv_head, token)
    v_rows = row_at(flow.grad_v, entry, kv_head, token)
    store_rows(flow.grad_k, k_rows, live, k_sums * sizes.scale, spec.head_size)
    store_rows(flow.grad_v, v_rows, live, v_sums, spec.value_size)
