"""From the products of q and k to final scores, and dropout. Keys may lie along either axis."""

import triton
import triton.language as tl

from anyattn._backends.triton.kernels.elements import (
    INFINITY,
    LARGEST,
    load_float32,
    load_rows,
    operand,
    row_at,
)
from anyattn._backends.triton.kernels.positions import key_rows


@triton.jit
def load_keys(
    view, descriptor, arrays, sizes, spec, sequence, head, first, keys,
    size: tl.constexpr, block: tl.constexpr, dtype: tl.constexpr, full: tl.constexpr,
    start: tl.constexpr = 0,
):  # fmt: skip
    """These `keys` of k or v, which begin with `first`. Those past the sequence's read as zero."""
    if descriptor is not None and (
        full or (arrays.kv_lengths is None and arrays.cu_seqlens_k is None)
    ):
        tile = descriptor.load([sequence.k_entry, head, sequence.k_start + first, 0])
        tile = tile.reshape(spec.block_kv, block)
    else:
        j = keys[:, None]
        present = tl.full((1, 1), 1, tl.int1) if full else j < sequence.keys
        rows = key_rows(view, arrays, sizes, spec, sequence, head, j, present)
        tile = load_rows(view, rows, present, size, block, start)
    return operand(tile, dtype)


@triton.jit
def key_scales(view, arrays, sizes, spec, sequence, head, j):
    present = j < sequence.keys
    return load_float32(key_rows(view, arrays, sizes, spec, sequence, head, j, present), present)


@triton.jit
def channel_scales(
    view, sequence, head, size: tl.constexpr, block: tl.constexpr, start: tl.constexpr = 0
):
    """A row of them, with zeros from `size` on."""
    columns = start + tl.arange(0, block)[None, :]
    row = row_at(view, sequence.k_entry, head, 0)
    return load_float32(row + columns.to(tl.int64) * view.strides[3], columns < size)


@triton.jit
def row_scales(arrays, sizes, sequence, h, i, present):
    """What multiplies the products of these rows: `scale`, times any `q_scale`."""
    scale = tl.full((1, 1), 1, tl.float32) * sizes.scale
    if arrays.q_scale is not None:
        addresses = row_at(arrays.q_scale, sequence.q_entry, h, sequence.q_start + i)
        scale = scale * load_float32(addresses, present)
    return scale


@triton.jit
def mask_bits(rows, has_row, j, first, count: tl.constexpr):
    """Whether a packed mask keeps the `count` keys `j`, which begin with `first`."""
    words = tl.load(rows + first // 32, has_row, 0)
    for word in tl.static_range(1, count // 32):
        later = tl.load(rows + first // 32 + word, has_row, 0)
        words = tl.where((j - first) // 32 == word, later, words)
    return (words & (1 << ((j if count < 32 else j - first) & 31))) != 0


@triton.jit
def apply_mask(view, by_row: tl.constexpr, scores, visible, sequence, h, i, j, first, present):
    if view.base.dtype.element_ty == tl.int32:
        rows = row_at(view, sequence.b, h, i)
        visible = visible & mask_bits(rows, i < sequence.queries, j, first, j.numel)
    else:
        if not by_row:
            rows = view.base + (
                sequence.b.to(tl.int64) * view.strides[0] + h.to(tl.int64) * view.strides[1]
            )
            present = j < sequence.keys
        else:
            rows = row_at(view, sequence.b, h, i)
        addresses = rows + j.to(tl.int64) * view.strides[3]
        if view.base.dtype.element_ty == tl.uint8:
            visible = visible & (tl.load(addresses, present, 0) != 0)
        else:
            addend = load_float32(addresses, present)
            visible = visible & (addend != -INFINITY)
            # Finite numbers never add up to the -inf that hides a key.
            scores = tl.maximum(scores + addend, -LARGEST, propagate_nan=tl.PropagateNan.ALL)
    return scores, visible


@triton.jit
def final_scores(
    scores, visible, present, arrays, spec, sequence, h, i, j, first, full: tl.constexpr
):
    """The scores, -inf where hidden, and those before `score_mod`. Masks are read if `present`."""
    b, offset = sequence.b, sequence.offset
    masks_act: tl.constexpr = not full or arrays.block_mask is None
    if spec.adjustment is not None:
        scores = spec.adjustment(arrays.adjustment, visible, scores, b, h, i, j, offset)
    if arrays.mask is not None and masks_act:
        scores, visible = apply_mask(
            arrays.mask, spec.mask_by_row, scores, visible, sequence, h, i, j, first, present
        )
    if arrays.bias is not None:
        scores, visible = apply_mask(
            arrays.bias, spec.bias_by_row, scores, visible, sequence, h, i, j, first, present
        )
    if spec.mask_mod is not None and masks_act:
        visible = visible & spec.mask_mod(arrays.mask_mod, visible, scores, b, h, i, j, offset)
    unmodified = scores
    if spec.score_mod is not None:
        scores = spec.score_mod(arrays.score_mod, visible, scores, b, h, i, j, offset)
    return tl.where(visible, scores, -INFINITY), unmodified


@triton.jit
def sink_of(view, b, h, i):
    steps = b.to(tl.int64) * view.strides[0] + (h + i * 0).to(tl.int64) * view.strides[1]
    return load_float32(view.base + steps, tl.full((1, 1), 1, tl.int1))


@triton.jit
def word(value):
    return tl.cast(value, tl.int64).to(tl.uint64, bitcast=True)


@triton.jit
def mix(bits):
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def is_kept(dropout, b, h, i, j):
    """The pattern of `anyattn._problem.dropout`."""
    key = mix(word(dropout.seed) + 0x9E3779B97F4A7C15)
    key = mix(key + word(b + 1) * 0x9E3779B97F4A7C15)
    key = mix(key + word(h + 1) * 0x9E3779B97F4A7C15)
    key = mix(key + word(i + 1 + dropout.first_row) * 0x9E3779B97F4A7C15)
    bits = key.to(tl.uint32) + (j + dropout.first_key).to(tl.uint32) * 0x9E3779B9
    bits = ((bits ^ (bits >> 16)) * 0x21F0AAAD) ^ (key >> 32).to(tl.uint32)
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits.to(tl.int32, bitcast=True) >= dropout.threshold
