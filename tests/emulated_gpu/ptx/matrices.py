"""Matrix instructions: `mma` and `wgmma`, and the loads and stores of their fragments.

A warp holds a matrix in 8 x 4 lanes: lane `4 * g + t` has row `g`, and the `t`-th word of it.
"""

from functools import cache

import numpy as np

from emulated_gpu.ptx.parsing import TYPES, words
from emulated_gpu.ptx.tensor_copies import swizzled
from emulated_gpu.ptx.threads import (
    PREDICATE,
    U32,
    U64,
    WARP,
    WARPGROUP,
    Fault,
    instruction,
    load,
    store,
)

_F32, _U16 = TYPES["f32"], TYPES["u16"]
_DEPTH_BYTES = 32


def _fragment_addresses(threads, it, address, count):
    """`(threads, count, 2)`, for `count` matrices of 8 x 8. Lane `8 * m + r` points at a row."""
    if "m8n8" not in it.modifiers or threads.active is not None:
        raise NotImplementedError
    offsets = threads.offsets("shared", address).reshape(-1, 4, 8)[:, :count] & 0xFFFFFFFF
    rows = threads.checked("shared", offsets, 16) + threads.bases["shared"][::WARP, None, None]
    matrices = rows[..., None] + np.arange(0, 16, 2)
    if "trans" in it.modifiers:
        matrices = matrices.swapaxes(2, 3)
    return matrices.reshape(-1, count, WARP, 2).swapaxes(1, 2).reshape(-1, count, 2)


@instruction("ldmatrix")
def load_matrices(threads, it):
    targets, address = it.operands
    places = _fragment_addresses(threads, it, address, len(words(targets)))
    threads.set_all(targets, np.ascontiguousarray(load(places, _U16)).view(U32)[..., 0])


@instruction("stmatrix")
def store_matrices(threads, it):
    address, sources = it.operands
    places = _fragment_addresses(threads, it, address, len(words(sources)))
    store(places, threads.get_all(sources, U32).view(_U16).reshape(places.shape))


def _numbers(bits, name):
    if name == "tf32":
        bits = bits & np.uint32(0xFFFFE000)
    return bits.view(TYPES[name]).astype(_F32)


def _left_operand(threads, operand, name):
    """`(warps, 16, depth)`. Registers go down by 8 rows first, and then across."""
    values = _numbers(threads.get_all(operand, U32), name)
    values = values.reshape(threads.count // WARP, 8, 4, len(operand) // 2, 2, -1)
    return values.transpose(0, 4, 1, 3, 2, 5).reshape(len(values), 16, -1)


def _add_products(threads, it, products, addends):
    """`products` is `(warps, 16, columns)`. A thread has four sums of each 8 columns."""
    if threads.active is not None:
        raise NotImplementedError
    by_thread = products.reshape(len(products), 2, 8, -1, 4, 2).transpose(0, 2, 4, 3, 1, 5)
    sums, dtype = by_thread.reshape(threads.count, -1), TYPES[it.types[0]]
    if addends:
        sums = sums + threads.get_all(addends, U32).view(dtype)
    threads.set_all(it.operands[0], np.ascontiguousarray(sums, dtype).view(U32))


@instruction("mma")
def multiply_in_a_warp(threads, it):
    _, left, right, addends = it.operands
    columns = _numbers(threads.get_all(right, U32), it.types[2])
    columns = columns.reshape(threads.count // WARP, 8, 4, len(right), -1).transpose(0, 3, 2, 4, 1)
    products = _left_operand(threads, left, it.types[1]) @ columns.reshape(len(columns), -1, 8)
    _add_products(threads, it, products, addends)


@cache
def _described_offsets(descriptor, rows, is_transposed, size):
    """Where a matrix descriptor puts each element of `(rows, depth)` in shared memory."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = (16, 128, 64, 32)[descriptor >> 62]
    row, depth = np.ogrid[:rows, : _DEPTH_BYTES // size]
    if not is_transposed:
        across = depth * size if width > 16 else depth * size // 16 * leading + depth * size % 16
        offsets = row // 8 * stride + row % 8 * width + across
    else:
        row_step, depth_step = (leading, stride) if width > 16 else (stride, leading)
        down = row * size // width * row_step + row * size % width
        offsets = down + depth // 8 * depth_step + depth % 8 * width
    return swizzled(start + offsets, width)


def _shared_operand(threads, word, rows, is_transposed, name):
    """`(warpgroups, rows, depth)`."""
    size, descriptors = TYPES[name].itemsize, threads.get(word, U64)[::WARPGROUP].tolist()
    offsets = np.stack([_described_offsets(it, rows, is_transposed, size) for it in descriptors])
    bases = threads.bases["shared"][::WARPGROUP, None, None]
    bits = load(bases + threads.checked("shared", offsets, size), TYPES[f"u{8 * size}"])
    return _numbers(bits, name)


@instruction("wgmma")
def multiply_in_a_warpgroup(threads, it):
    if it.modifiers[0] != "mma_async":
        return
    if threads.count % WARPGROUP:
        raise Fault("a wgmma without its whole warpgroup")
    sums, left, right, accumulates, left_sign, right_sign, *transposes = it.operands
    left_is_transposed, right_is_transposed = (word == "1" for word in ("0", "0", *transposes)[-2:])
    if isinstance(left, tuple):
        rows = _left_operand(threads, left, it.types[1])
        rows = rows.reshape(-1, 64, rows.shape[2])
    else:
        rows = _shared_operand(threads, left, 64, left_is_transposed, it.types[1])
    width = 8 * len(sums) // TYPES[it.types[0]].itemsize
    columns = _shared_operand(threads, right, width, right_is_transposed, it.types[2])
    products = rows @ columns.swapaxes(1, 2) * np.float32(int(left_sign) * int(right_sign))
    keeps = threads.get(accumulates, PREDICATE)
    for word in sums if keeps.any() and not keeps.all() else ():
        threads.set(word, np.where(keeps, threads.get(word, U32), np.uint32(0)))
    _add_products(threads, it, products.reshape(-1, 16, width), keeps.any() and sums)
