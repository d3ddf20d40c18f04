"""Addresses, and conversions between stored types and those that products take."""

import triton
import triton.language as tl

from anyattn._backends.triton.records import STORED

LARGEST = tl.constexpr(3.4028234663852886e38)
INFINITY = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
CAREFUL_BLOCK = tl.constexpr(16)
"""The keys or queries in a tile of a careful pass: few, so that it needs no more registers."""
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
def pinned(values):
    """The same matrix, which Triton cannot compute again in the layout of a product.

    Triton crashes on some of those copies. A sum over one element stops them, and adds nothing.
    """
    return tl.sum(values[:, :, None], 2)


@triton.jit
def operand(values, name: tl.constexpr):
    """`values` as one side of a matrix product in the dtype of that name."""
    if name == "float16":
        result = values.to(tl.float16)
    elif name == "float32":
        result = values.to(tl.float32)
    elif values.dtype == tl.bfloat16:
        result = values
    else:
        result = values.to(tl.float32).to(tl.bfloat16)
    return result


@triton.jit
def load_rows(
    view, rows, present, size: tl.constexpr, block: tl.constexpr, start: tl.constexpr = 0
):
    """A `(rows, block)` tile from a column of row addresses, with zeros where nothing is."""
    columns = start + tl.arange(0, block)[None, :]
    addresses = rows + columns.to(tl.int64) * view.strides[3]
    if size < start + block:
        present = present & (columns < size)
    zero = tl.zeros((1, 1), tl.float32).to(view.base.dtype.element_ty)
    return decoded(tl.load(addresses, present, zero), view.stored)


@triton.jit
def store_rows(view, rows, present, values, size: tl.constexpr):
    columns = tl.arange(0, values.shape[1])[None, :]
    addresses = rows + columns.to(tl.int64) * view.strides[3]
    tl.store(addresses, values.to(view.base.dtype.element_ty), present & (columns < size))


@triton.jit
def load_float32(addresses, present):
    """A float64 that is finite stays so."""
    values = tl.load(addresses, present, 0.0)
    if values.dtype == tl.float64:
        beyond = (tl.abs(values) > LARGEST) & (tl.abs(values) < INFINITY)
        values = tl.where(beyond, tl.where(values < 0, -LARGEST, LARGEST), values)
    return values.to(tl.float32)


@triton.jit
def is_finite(values):
    return tl.abs(values.to(tl.float32)) < INFINITY


@triton.jit
def all_finite(values):
    return tl.sum(tl.sum(values * 0.0, 1), 0) == 0


@triton.jit
def add_product(total, left, scales, right, visible, name: tl.constexpr):
    """`total + (left * scales) @ right`, multiplied in the dtype of that name.

    A careful pass gives `visible`. Hidden entries of `left` then add nothing, and what is not
    finite in `right` counts as zero. Any other pass gives None.
    """
    if scales is not None:
        left *= scales
    if visible is not None:
        left = pinned(tl.where(visible, left, 0.0))
        right = tl.where(is_finite(right), right, tl.zeros_like(right))
    if scales is not None:
        # Small scales would underflow in float16, so each row's largest entry acts after the
        # product. The largest scale would not do, since it may be a hidden key's.
        largest = tl.minimum(tl.maximum(tl.max(tl.abs(left), 1), 1e-30), 1e37)[:, None]
        left *= 1 / largest
    left = operand(left, name)
    if scales is not None:
        total += tl.dot(left, right, input_precision="ieee") * largest
    elif left.dtype == tl.float32:
        # Summing each tile from zero keeps the error of a long row small. A plain sum would be
        # moved into the product.
        product = tl.dot(left, right, input_precision="ieee")
        total = tl.fma(product, tl.full(product.shape, 1, tl.float32), total)
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit
def add_unbounded(total, visible, right):
    """Adds the infinities and NaN of `right` to the rows that see them with a positive weight.

    One product counts both signs: a positive infinity as 1, a negative one as 32, a NaN as both.
    """
    right = right.to(tl.float32)
    marks = tl.where(right < INFINITY, 0, 1) + tl.where(right > -INFINITY, 0, 32)
    sees = pinned(visible.to(tl.float32)).to(tl.float16)
    # With sums in float16, ptxas would wait after every matrix instruction of the kernel.
    counts = tl.dot(sees, marks.to(tl.float16)).to(tl.int32)
    total += tl.where((counts & 31) != 0, INFINITY, 0.0)
    return total - tl.where(counts >= 32, INFINITY, 0.0)
