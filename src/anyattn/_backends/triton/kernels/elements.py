"""Addresses, and conversions between stored types and those that products take."""

import triton
import triton.language as tl

from anyattn._backends.triton.records import STORED

# The interpreter gets bfloat16 arithmetic and rounding wrong, so there it is kept in float32.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LARGEST = tl.constexpr(3.4028234663852886e38)
INFINITY = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
E4M3FN = tl.constexpr(STORED.index("float8_e4m3fn"))
E5M2 = tl.constexpr(STORED.index("float8_e5m2"))


@triton.jit
def row_at(view, entry, head, token):
    return view.base + (
        tl.cast(entry, tl.int64) * view.strides[0]
        + tl.cast(head, tl.int64) * view.strides[1]
        + tl.cast(token, tl.int64) * view.strides[2]
    )


@triton.jit
def decoded(stored, code: tl.constexpr):
    """Turns the bits of an 8-bit float that the device lacks into the equal float16."""
    if stored.dtype == tl.uint8 and code >= E4M3FN and code <= E5M2:
        bits = stored.to(tl.uint16)
        if code == E5M2:
            value = (bits << 8).to(tl.float16, bitcast=True)
        else:
            moved = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True)
            if code == E4M3FN:
                value = tl.where((bits & 0x7F) == 0x7F, float("nan"), moved * 256).to(tl.float16)
            else:
                value = tl.where(bits == 0x80, float("nan"), moved * 128).to(tl.float16)
    else:
        value = stored
    return value


@triton.jit
def rounded(values, dtype: tl.constexpr):
    if INTERPRETED and dtype == tl.bfloat16:
        wide = values.to(tl.float32)
        bits = wide.to(tl.uint32, bitcast=True)
        nearest = tl.where(wide == wide, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = nearest.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = values.to(dtype)
    return result


@triton.jit
def operand(values, name: tl.constexpr):
    """`values` as one side of a matrix product in the dtype of that name."""
    if name == "float16":
        result = values.to(tl.float16)
    elif name == "float32":
        result = values.to(tl.float32)
    elif INTERPRETED:
        result = rounded(values, tl.bfloat16).to(tl.float32)
    elif values.dtype == tl.bfloat16:
        result = values
    else:
        result = values.to(tl.float32).to(tl.bfloat16)
    return result


@triton.jit
def load_rows(view, rows, present, size: tl.constexpr, block: tl.constexpr):
    """A `(rows, block)` tile from a column of row addresses, with zeros where nothing is."""
    columns = tl.arange(0, block)[None, :]
    addresses = rows + columns.to(tl.int64) * view.strides[3]
    if size < block:
        present = present & (columns < size)
    zero = tl.zeros((1, 1), tl.float32).to(view.base.dtype.element_ty)
    return decoded(tl.load(addresses, present, zero), view.stored)


@triton.jit
def store_rows(view, rows, present, values, size: tl.constexpr):
    columns = tl.arange(0, values.shape[1])[None, :]
    addresses = rows + columns.to(tl.int64) * view.strides[3]
    tl.store(addresses, rounded(values, view.base.dtype.element_ty), present & (columns < size))


@triton.jit
def load_float32(addresses, present):
    """A float64 that is finite stays so."""
    values = tl.load(addresses, present, 0.0)
    if values.dtype == tl.float64:
        beyond = (tl.abs(values) > LARGEST) & (tl.abs(values) < INFINITY)
        values = tl.where(beyond, tl.where(values < 0, -LARGEST, LARGEST), values)
    return values.to(tl.float32)


@triton.jit
def add_product(total, factor, left, right):
    """`total * factor + left @ right`."""
    if left.dtype == tl.float32:
        # Summing each tile from zero keeps the error of a long row small.
        product = tl.dot(left, right, input_precision="ieee")
        result = tl.fma(total, tl.broadcast_to(factor, total.shape), product)
    else:
        result = tl.dot(left, right, total * factor)
    return result


@triton.jit
def scaled_product(left, scales, right, name: tl.constexpr):
    """`(left * scales) @ right`. Small scales would underflow in float16, so they act after it."""
    largest = tl.maximum(tl.max(tl.abs(scales)), 1e-30)
    left = operand(left * (scales / largest), name)
    return tl.dot(left, right, input_precision="ieee") * largest


@triton.jit
def sum_product(total, left, right):
    if left.dtype == tl.float32:
        result = add_product(total, tl.full((1, 1), 1, tl.float32), left, right)
    else:
        result = tl.dot(left, right, total)
    return result
