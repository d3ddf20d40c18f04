"""The results of the rows past `q_lengths`, which no other kernel attends."""

import triton
import triton.language as tl

from anyattn._backends.triton.kernels.elements import INFINITY, row_at, store_rows
from anyattn._backends.triton.kernels.positions import find_block, find_rows, find_sequence


@triton.jit
def fill_padding(arrays, out, lse, stats, sizes, grid, spec):
    b, head, block = find_block(
        grid, sizes, arrays.cu_seqlens_q, sizes.q_tokens, sizes.heads // spec.fold,
        spec.fold, spec.block_q, True,
    )  # fmt: skip
    entry, start, rows = find_rows(arrays, sizes, b)
    queries = find_sequence(arrays, sizes, b).queries
    if block < 0 or (block + 1) * spec.block_q <= queries * spec.fold:
        return
    row = block * spec.block_q + tl.arange(0, spec.block_q)[:, None]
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
