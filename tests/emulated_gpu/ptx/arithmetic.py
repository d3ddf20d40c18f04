"""Arithmetic, comparisons and conversions. Of approximate instructions, only division errs."""

import functools

import ml_dtypes
import numpy as np

from emulated_gpu.ptx.parsing import PAIRED, TYPES, UNSIGNED, words
from emulated_gpu.ptx.threads import PREDICATE, U32, U64, instruction

_F32, _F64 = TYPES["f32"], TYPES["f64"]
_SMALLEST_NORMAL = 2.0**-126

_ON_BOTH = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "neg": np.negative,
    "abs": np.abs,
}
_ON_INTEGERS = _ON_BOTH | {
    "min": np.minimum,
    "max": np.maximum,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}
_ON_FLOATS = _ON_BOTH | {
    "fma": _ON_BOTH["mad"],
    "min": lambda *values: functools.reduce(np.fmin, values),
    "max": lambda *values: functools.reduce(np.fmax, values),
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "copysign": lambda sign, size: np.copysign(size, sign),
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
}
_TO_INTEGERS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_DIRECTED = frozenset(("rz", "rm", "rp"))


def _is_float(name):
    return name[0] in "fe" or name[:2] == "bf"


def _element_type(name):
    return TYPES[PAIRED.get(name, name)]


def _floats(threads, it, word, name):
    """At least float32, with the two numbers of a pair side by side."""
    values = threads.get(word, TYPES[name])
    if name not in ("f32", "f64"):
        values = np.ascontiguousarray(values).view(_element_type(name)).astype(_F32)
    return _flushed(values) if "ftz" in it.modifiers else values


def _flushed(values):
    return np.where(abs(values) < _SMALLEST_NORMAL, values * 0, values).astype(values.dtype)


def _rounded(it, values, dtype, remainder=0):
    """`values + remainder`, rounded and limited as the instruction says."""
    if "satfinite" in it.modifiers:
        largest = float(ml_dtypes.finfo(dtype).max)
        values = np.clip(values, -largest, largest)
    if "sat" in it.modifiers:
        values = np.fmin(np.fmax(values, 0), 1)
    result = values.astype(dtype, copy=False)
    for mode in _DIRECTED.intersection(it.modifiers):
        goal = {"rz": 0, "rm": -np.inf, "rp": np.inf}[mode]
        error = values - result.astype(values.dtype) + remainder
        is_past = np.sign(error) * np.sign(goal - values) > 0
        result = np.where(is_past, np.nextafter(result, dtype.type(goal)), result)
    return _flushed(result) if "ftz" in it.modifiers and dtype == _F32 else result


def _two_sum(a, b):
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _halves(a):
    high = (a.view(U64) & ~np.uint64(2**27 - 1)).view(_F64)
    return high, a - high


def _fused(a, b, c):
    """`a * b + c` in float64 with one rounding, and what that rounding left out."""
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    lost = (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low
    total, error = _two_sum(product, c)
    error = np.where(np.isfinite(error + lost), error + lost, 0)
    result, remainder = _two_sum(total, error)
    return np.where(error == 0, total, result), remainder


def _roughly_divided(a, b, has_full_range):
    """By a reciprocal, so that 41 / 41 is not 1."""
    reciprocal = _flushed(1 / b)
    is_scaled = has_full_range & ((reciprocal == 0) | np.isinf(reciprocal))
    return np.where(is_scaled, a / b, a * reciprocal)


@instruction(*_ON_INTEGERS, *_ON_FLOATS)
def compute(threads, it):
    on_kind = _compute_floats if _is_float(it.types[-1]) else _compute_integers
    threads.set(it.operands[0], on_kind(threads, it))


def _compute_floats(threads, it):
    name, function, remainder = it.types[-1], _ON_FLOATS[it.name], 0
    operands = [_floats(threads, it, word, name) for word in it.operands[1:]]
    if it.name == "fma" or not _DIRECTED.isdisjoint(it.modifiers):
        operands[0] = operands[0].astype(_F64)
    if "NaN" in it.modifiers:
        result = functools.reduce(_ON_INTEGERS[it.name], operands)
    elif it.name == "fma" and name == "f64":
        result, remainder = _fused(*operands)
    elif it.name == "add" and operands[0].dtype == _F64:
        result, remainder = _two_sum(*operands)
    elif it.name == "div" and it.modifiers[0] in ("approx", "full"):
        result = _roughly_divided(*operands, has_full_range=it.modifiers[0] == "full")
    else:
        result = function(*operands)
    return _rounded(it, result, _element_type(name), remainder).view(TYPES[name])


def _compute_integers(threads, it):
    dtype = it.dtype
    operands = [threads.get(word, dtype) for word in it.operands[1:3]]
    if "wide" in it.modifiers:
        dtype = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")
        operands = [values.astype(dtype) for values in operands]
    operands += [threads.get(word, dtype) for word in it.operands[3:]]
    if "cc" in it.modifiers:
        return _with_carry(threads, it, operands)
    if "hi" in it.modifiers:
        return sum(operands[2:], _high_half(*operands[:2]))
    result = _ON_INTEGERS[it.name](*operands)
    return np.maximum(result, 0) if "relu" in it.modifiers else result


def _high_half(a, b):
    wide = object if a.itemsize == 8 else f"{a.dtype.kind}8"
    return (a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)


def _with_carry(threads, it, operands):
    if it.name.startswith("mad"):
        product = _high_half if "hi" in it.modifiers else np.multiply
        operands = [product(*operands[:2]), operands[2]]
    unsigned = UNSIGNED[it.dtype.itemsize]
    first, second = (values.view(unsigned).astype(object) for values in operands)
    if it.name.endswith("c"):
        second = second + threads.get("%carry", PREDICATE).astype(object)
    total = first - second if it.name.startswith("sub") else first + second
    result = total % 256**unsigned.itemsize
    if "cc" in it.modifiers:
        threads.set("%carry", result != total)
    return result.astype(unsigned)


@instruction("addc", "subc", "madc")
def compute_with_carry(threads, it):
    operands = [threads.get(word, it.dtype) for word in it.operands[1:]]
    threads.set(it.operands[0], _with_carry(threads, it, operands))


@instruction("shl", "shr")
def shift(threads, it):
    """NumPy too shifts every bit out, once the count reaches the width."""
    target, source, count = it.operands
    count = np.minimum(threads.get(count, U32), 64).astype(it.dtype)
    values = threads.get(source, it.dtype)
    threads.set(target, values << count if it.name == "shl" else values >> count)


@instruction("shf")
def funnel_shift(threads, it):
    both = threads.get_all(it.operands[1:3], U32).view(U64)[:, 0]
    count = threads.get(it.operands[3], U32)
    count = count % 32 if "wrap" in it.modifiers else np.minimum(count, 32)
    shifted = both << count >> np.uint64(32) if "l" in it.modifiers else both >> count
    threads.set(it.operands[0], shifted.astype(U32))


@instruction("bfe", "bfi")
def bit_field(threads, it):
    unsigned, width = UNSIGNED[it.dtype.itemsize], 8 * it.dtype.itemsize
    start, length = ((threads.get(word, U32) & 255).astype(unsigned) for word in it.operands[-2:])
    start, source = np.minimum(start, width), threads.get(it.operands[1], unsigned)
    length = np.minimum(length, width - start)
    if it.name == "bfe":
        at_top = (source << (width - start - length)).view(it.dtype)
        result = at_top >> (width - length).view(it.dtype)
    else:
        field = ~(~np.zeros_like(source) << length) << start
        result = threads.get(it.operands[2], unsigned) & ~field | source << start & field
    threads.set(it.operands[0], result)


@instruction("popc", "clz")
def count_bits(threads, it):
    values = threads.get_all(it.operands[1], it.dtype)
    bits = np.unpackbits(values.view(np.uint8), 1, bitorder="little")
    counted = bits if it.name == "popc" else bits[:, ::-1].cumsum(1) == 0
    threads.set(it.operands[0], counted.sum(1, dtype=U32))


@instruction("lop3")
def truth_table(threads, it):
    a, b, c = threads.get_all(it.operands[1:4], U32).T
    result = np.zeros(threads.count, U32)
    for row in range(8):
        if int(it.operands[4], 0) >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    threads.set(it.operands[0], result)


@instruction("prmt")
def permute_bytes(threads, it):
    if it.modifiers != ("b32",):
        raise NotImplementedError
    source = threads.get_all(it.operands[1:3], U32).view(np.uint8)
    choices = threads.get(it.operands[3], U32)[:, None] >> np.arange(0, 16, 4, dtype=U32)
    chosen = np.take_along_axis(source, choices & 7, 1)
    signs = (chosen >> 7) * np.uint8(255)
    threads.set(it.operands[0], np.where(choices & 8, signs, chosen).view(U32)[:, 0])


@instruction("selp")
def select(threads, it):
    target, chosen, other, condition = it.operands
    values = threads.get(chosen, it.dtype), threads.get(other, it.dtype)
    threads.set(target, np.where(threads.get(condition, PREDICATE), *values))


@instruction("setp")
def compare(threads, it):
    targets, *sources = it.operands
    test, name = it.modifiers[0], it.types[-1]
    if _is_float(name):
        a, b = (_floats(threads, it, word, name) for word in sources[:2])
        has_nan = np.isnan(a) | np.isnan(b)
        if test in ("nan", "num"):
            holds = has_nan == (test == "nan")
        else:
            holds = np.where(has_nan, test[2:] == "u", _COMPARISONS[test[:2]](a, b))
    else:
        holds = _COMPARISONS[test](*(threads.get(word, it.dtype) for word in sources[:2]))
    results = (holds[::2], holds[1::2]) if name in PAIRED else (holds, ~holds)
    for target, result in zip(words(targets), results, strict=False):
        if sources[2:]:
            result = _ON_INTEGERS[it.modifiers[1]](result, threads.get(sources[2], PREDICATE))
        threads.set(target, result)


@instruction("testp")
def classify(threads, it):
    test = {"finite": np.isfinite, "infinite": np.isinf, "notanumber": np.isnan}[it.modifiers[0]]
    threads.set(it.operands[0], test(threads.get(it.operands[1], it.dtype)))


@instruction("cvt")
def convert(threads, it):
    (to, of), (target, *sources) = it.types, it.operands
    if not _is_float(of):
        values = threads.get(sources[0], TYPES[of])
    else:  # Of two sources, the first goes into the upper half.
        values = np.stack([_floats(threads, it, word, of) for word in sources[::-1]], 1).ravel()
        for mode in _TO_INTEGERS.keys() & it.modifiers:
            values = _TO_INTEGERS[mode](values)
    if _is_float(to):
        result = _rounded(it, values, _element_type(to)).view(TYPES[to])
    elif _is_float(of) or "sat" in it.modifiers:
        limits, wide = np.iinfo(TYPES[to]), np.nan_to_num(values.astype(_F64))
        result = np.maximum(wide, limits.min).astype(TYPES[to])
        result[wide >= limits.max] = limits.max
    else:
        result = values.astype(TYPES[to])
    threads.set(target, result)
