"""What a traced function may compute, under NumPy's and PyTorch's names.

Each entry reduces to the few operations of `nodes.Node`, so back ends lower only those.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from anyattn._core.dtypes import FLOAT32, FLOAT64, INT64, DType, by_name
from anyattn._core.errors import InputError
from anyattn._expr.nodes import SMOOTH
from anyattn._expr.promotion import UINT64, WEAK, Least, Type, flag_type, result_type, working_type
from anyattn._expr.series import ATAN, ERF, ERFC
from anyattn._expr.symbols import (
    Symbol,
    as_type,
    category_of,
    common_type,
    first_symbol,
    fitted,
    is_python,
    plain,
    promoted,
    read,
    record,
    retyped,
    sign_of,
    value_type,
    widened,
)

_INT64_LIMIT = 2**63 - 1
_ALWAYS_FIT = ("and", "or", "xor", "minimum", "maximum", "floor", "round")
_ALWAYS_FIT_IF = {"int": ("mod",), "float": ("neg", "abs")}
_NEVER_NEGATIVE = ("b", "h", "q", "kv", "abs")


def _step(op: str, type: Type, symbols: list[Any]) -> Any:
    if type.dtype == UINT64 and op in _UNSIGNED:
        return retyped(_UNSIGNED[op](*map(_signed, symbols)), type)
    if not type.is_narrow or op in _ALWAYS_FIT or op in _ALWAYS_FIT_IF[type.category]:
        return record(op, type, *symbols)
    return fitted(record(op, working_type(type), *symbols), type)


def _primitive(op: str, least: Least, arity: int) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        if len(operands) != arity:
            raise TypeError(f"it takes {arity} arguments, got {len(operands)}")
        type, symbols = promoted(operands, least)
        name = symbols[0]._recorder.name
        if type.category == "float" and least == "bool":
            raise InputError(
                f"{name} applies &, |, ^ or ~ to a float; put comparisons in parentheses, "
                "as in (score > 0) & (q_idx > 0), and write 1 << n for a whole 2 ** n"
            )
        if op in ("floordiv", "mod") and type.kind == "int" and _is_zero(operands[1], symbols[0]):
            raise InputError(f"{name} divides an integer by zero")
        return _step(op, type, symbols)

    return apply


def _rounded_once(function: Callable[..., Any], least: Least = "float") -> Callable[..., Any]:
    """A function of several steps, which frameworks compute in a wider type if theirs is narrow."""

    def apply(*operands: Any) -> Any:
        type, symbols = promoted(operands, least)
        return fitted(function(*map(widened, symbols)), type)

    return apply


def _scaling(op: str, least: Least) -> Callable[[Any, Any], Any]:
    """PyTorch multiplies and divides a 16-bit float by a number without rounding the number."""

    def apply(first: Any, second: Any) -> Any:
        like = first_symbol((first, second))
        values = plain(first, like), plain(second, like)
        type = common_type(values, least, like)
        if type.kind == "bool":  # As in NumPy and PyTorch, two booleans give a boolean.
            return record("and", type, *[as_type(value, type, like) for value in values])
        types = [type, type]
        if type.is_narrow and type.kind == "float" and type.rules.framework == "torch":
            for side, value in enumerate(values):
                is_number = value_type(value).strength == WEAK and op == "mul"
                if not isinstance(value, Symbol) and (side or is_number):
                    types[side] = working_type(type)
        return _step(op, type, [as_type(values[at], types[at], like) for at in (0, 1)])

    return apply


def reflected_divide(divisor: Any, value: Any) -> Any:
    """`number / divisor`, which PyTorch computes from the reciprocal."""
    if divisor._type.rules.framework == "torch" and is_python(value, int, float):
        return _true_divide(1, divisor) * value
    return _true_divide(value, divisor)


def _is_zero(operand: Any, like: Symbol) -> bool:
    value = plain(operand, like)
    return not isinstance(value, Symbol) and sign_of(value) == 0


def cast(value: Any, dtype: DType) -> Any:
    source = value._type
    if source.rules.integer.size == 4 and dtype.size == 8:  # JAX without its 64-bit types.
        dtype = by_name(dtype.name.replace("64", "32"))
    loose = dtype.kind == "bool" or (dtype == source.rules.integer and source.loose)
    return as_type(value, source.but(dtype, loose=loose), value)


def _as_flag(value: Any, like: Symbol) -> Any:
    value = plain(value, like)
    return as_type(value, flag_type((value if isinstance(value, Symbol) else like)._type), like)


def _where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    like = first_symbol((condition, chosen, otherwise))
    values = plain(chosen, like), plain(otherwise, like)
    type = common_type(values, "bool", like, wraps=True)
    branches = [as_type(value, type, like) for value in values]
    return record("where", type, _as_flag(condition, like), *branches)


def _power(base: Any, exponent: Any) -> Any:
    like = first_symbol((base, exponent))
    values = base, exponent = plain(base, like), plain(exponent, like)
    type = common_type(values, "int", like)
    if type.category == "int" and not _stays_whole(type, exponent):
        type = result_type("quotient", type)
    wide = working_type(type)
    base = as_type(base, type, like)
    if category_of(exponent) == "float" or (type.is_narrow and type.category == "float"):
        return fitted(record("pow", wide, base, as_type(exponent, type, like)), type)
    count = as_type(exponent, type.but(INT64, loose=True), like)
    if type.category == "float" or not isinstance(exponent, Symbol) or _has_no_sign(exponent):
        return fitted(record("power", wide, base, count), type)
    # Under a negative exponent only 1 and -1 are not rounded to zero.
    size = record("power", wide, base, _where(count < 0, count & 1, count))
    return fitted(_where((count < 0) & (abs(widened(base)) != 1), 0, size), type)


def _stays_whole(type: Type, exponent: Any) -> bool:
    """As in Python, a negative exponent gives a float, so that 2 ** -h is a slope."""
    if not isinstance(exponent, Symbol):
        return sign_of(exponent) >= 0
    if type.loose:
        return _has_no_sign(exponent)
    return type.rules.framework != "numpy" or _op_of(exponent) != "neg"


def _has_no_sign(value: Any) -> bool:
    return _op_of(value) in _NEVER_NEGATIVE and value._type.loose


def _op_of(value: Symbol) -> str:
    nodes = value._recorder.nodes
    node = nodes[value._position]
    return nodes[node.arguments[0]].op if node.op == "wrap" else node.op


def _shift(value: Any, count: Any, *, left: bool) -> Any:
    type, (value, count) = promoted((value, count), "int")
    if type.category == "float":
        raise InputError(f"{value._recorder.name} shifts a float; << and >> take integers")
    value, count = _signed(value), _signed(count)
    count = _where(count < 0, 64, count)  # Frameworks read the count as unsigned.
    if type.dtype == UINT64 and not left:
        halved = _shift(value // 2 & _INT64_LIMIT, count - 1, left=False)
        return retyped(_where(count > 0, halved, value), type)
    two = as_type(2, value._type, value)
    factor = record("power", value._type, two, _clip(count, 0, 64 if left else 62))
    if left:
        return fitted(value * factor, type)
    return retyped(value // factor // _where(count > 62, two, 1), type)


def _signed(value: Any) -> Any:
    """An integer's bits as int64."""
    return retyped(value, value._type.but(INT64, loose=value._type.loose))


def _flipped(bits: Any) -> Any:
    """Orders the bits of uint64 numbers as the numbers are ordered."""
    return bits ^ (-_INT64_LIMIT - 1)


def _unsigned_quotient(value: Any, divisor: Any) -> Any:
    low = _where(divisor < 0, 0, (value // 2 & _INT64_LIMIT) // divisor * 2)
    return low + ((_flipped(value - low * divisor) >= _flipped(divisor)) & (divisor != 0))


_UNSIGNED: dict[str, Callable[..., Any]] = {
    "abs": lambda x: x,
    "floordiv": _unsigned_quotient,
    "mod": lambda x, y: _where(y == 0, 0, x - _unsigned_quotient(x, y) * y),
    "minimum": lambda x, y: _where(_flipped(x) < _flipped(y), x, y),
    "maximum": lambda x, y: _where(_flipped(x) < _flipped(y), y, x),
}


def _clip(value: Any, min: Any = None, max: Any = None) -> Any:
    given = [operand for operand in (value, min, max) if operand is not None]
    like = first_symbol(given)
    given = [plain(operand, like) for operand in given]
    type = common_type(given, "bool", like)
    value, *bounds = (as_type(operand, type, like) for operand in given)
    for is_lower in [True] * (min is not None) + [False] * (max is not None):
        bound = bounds.pop(0)
        if type.category == "float":
            # At the bound a value keeps its whole slope, which `maximum` would halve.
            is_past = _below(value, bound) if is_lower else _below(bound, value)
            value = _where(is_past | _is_nan(bound), bound, value)
        else:
            value = (_maximum if is_lower else _minimum)(value, bound)
    # A bound beyond a narrow type's range widened it, and changed nothing.
    return retyped(value, result_type("bool", *map(value_type, given)))


def _divide(value: Any, divisor: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return _true_divide(value, divisor)
    if rounding_mode == "floor":
        return _floor_divide(value, divisor)
    if rounding_mode != "trunc":
        raise TypeError(f'rounding_mode must be None, "floor" or "trunc", got {rounding_mode!r}')
    type, (value, divisor) = promoted((value, divisor), "int")
    if type.category == "float":
        return _trunc(value / divisor)
    value, divisor = widened(value), widened(divisor)
    return fitted(value // divisor + _was_floored(value, divisor), type)


def _was_floored(value: Any, divisor: Any) -> Any:
    return (value % divisor != 0) & ((value < 0) != (divisor < 0))


def _fmod(value: Any, divisor: Any) -> Any:
    if category_of(value) == "int":
        return value % divisor - _was_floored(value, divisor) * divisor
    size = abs(value) % abs(divisor)
    return _where(value > 0, size, _where(value < 0, -size, value * (1 + size)))  # Keeps -0.0.


def _logical(op: str) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        like = first_symbol(operands)
        flags = [_as_flag(operand, like) for operand in operands]
        return _primitive(op, "bool", 1 if op == "not" else 2)(*flags)

    return apply


def _rounding(on_floats: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: on_floats(value) if category_of(value) == "float" else value


def _unless_bool(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: value if category_of(value) == "bool" else function(value)


def _or_on_bools(op: str, on_bools: str) -> Callable[[Any, Any], Any]:
    """As in NumPy and PyTorch, two booleans give a boolean."""

    def apply(first: Any, second: Any) -> Any:
        type, symbols = promoted((first, second), "bool")
        return _step(on_bools if type.kind == "bool" else op, type, symbols)

    return apply


def _compare(op: str, left: Any, right: Any, slot: int = 0) -> Any:
    like = first_symbol((left, right))
    values = plain(left, like), plain(right, like)
    type = common_type(values, "int", like)
    if type.rules.framework == "numpy" and type.dtype in (UINT64, FLOAT64):
        dtypes = [value_type(value).dtype for value in values]
        if dtypes.count(UINT64) == 1 and dtypes[0].kind == dtypes[1].kind:
            return _compare_with_unsigned(op, values, dtypes.index(UINT64), like)
    symbols = [as_type(value, type, like) for value in values]
    if type.dtype == UINT64 and op != "equal":
        symbols = [_flipped(_signed(symbol)) for symbol in symbols]
    return record(op, flag_type(type), *symbols, slot=slot)


def _compare_with_unsigned(op: str, values: Any, side: int, like: Any) -> Any:
    """NumPy compares uint64 with other integers exactly, though it adds them as floats."""
    unsigned = value_type(values[side])
    outcome = _compare(op, *(as_type(value, unsigned, like) for value in values))
    is_negative = read(values[1 - side]) < 0
    return _where(is_negative, op != "equal" and side == 1, outcome)


def _below(left: Any, right: Any) -> Any:
    """`left < right`, to choose between pieces that meet where the two are equal."""
    return _compare("less", left, right, SMOOTH)


def _is_nan(value: Any) -> Any:
    return ~_compare("equal", value, value, SMOOTH)


def _ordering(op: str, *roundings: Callable[[float], int]) -> Callable[[Any, Any], Any]:
    """An integer meets a plain float as the whole number with the same outcome.

    Intervals do not follow floats, so `abs(q - kv) <= width / 2` would otherwise skip nothing.
    """

    def whole(value: Any, side: int, type: Type) -> Any:
        if math.isnan(value):
            return (_INT64_LIMIT, -_INT64_LIMIT)[side]
        if type.dtype == FLOAT32 and abs(value) < 2**24:
            value = float(np.float32(value))
        return roundings[side](max(-_INT64_LIMIT, min(value, _INT64_LIMIT)))

    def apply(left: Any, right: Any) -> Any:
        like = first_symbol((left, right))
        values = [plain(left, like), plain(right, like)]
        side = values[0] is like
        is_float = not isinstance(values[side], Symbol) and category_of(values[side]) == "float"
        if is_float and like._type.kind == "int" and like._type.dtype != UINT64:
            number, type = read(values[side]), common_type(values, "int", like)
            # Beyond these, the integer is rounded before it is compared.
            exact_below = {FLOAT32: 2**24, FLOAT64: 2**53}.get(type.dtype, 0)
            if exact_below and (like._type.loose or not exact_below <= abs(number) < math.inf):
                values[side], values[not side] = whole(number, side, type), _signed(like)
        return _compare(op, *values)

    return apply


def _softplus(value: Any) -> Any:
    # With `maximum` and `abs`, the second derivative at 0 would be 0.
    is_negative = _below(value, 0)
    return _where(is_negative, 0, value) + _log1p(_exp(_where(is_negative, value, -value)))


def _filled(like: Any, fill_value: Any, dtype: Any = None, device: Any = None) -> Any:
    type = (like if dtype is None else like.astype(dtype))._type
    return as_type(plain(fill_value, like), type, like)


def _masked_fill(x: Any, mask: Any, value: Any) -> Any:
    like = first_symbol((x, mask, value))  # x may be a captured number.
    return _where(mask, as_type(plain(value, like), value_type(plain(x, like)), like), x)


def _abs(value: Any) -> Any:
    size = _primitive("abs", "int", 1)(value)
    if category_of(value) == "float" and value._type.rules.framework == "jax":
        # JAX's slope at 0 is 1, and its own functions, such as hypot, rely on that.
        return _where(_compare("equal", value, 0, SMOOTH), value + 0, size)
    return size


def _sign(value: Any) -> Any:
    one = as_type(1, value._type, value)
    keeps_nan = category_of(value) == "float" and value._type.rules.framework != "torch"
    rest = _where(_is_nan(value), value, 0) if keeps_nan else 0
    return _where(value > 0, one, _where(value < 0, -one, rest))


def _sigmoid(value: Any) -> Any:
    # Neither branch overflows, which would make the derivative NaN.
    is_negative = _below(value, 0)
    small = _exp(_where(is_negative, value, -value))
    return _where(is_negative, small, 1.0) / (1 + small)


def _log1p(value: Any) -> Any:
    # The second term undoes the rounding of 1 + x, and its derivative is zero.
    sum_ = 1.0 + value
    lost = _where(_below(0, sum_) & _below(sum_, 2), (value - (sum_ - 1)) / sum_, 0)
    return _log(sum_) + lost


def _trunc(value: Any) -> Any:
    return _where(value < 0, -_floor(-value), _floor(value))


def _erf(value: Any, *, complement: bool = False) -> Any:
    is_negative = _below(value, 0)
    size = _where(is_negative, -value, value)
    is_small = _below(size, 1)
    near = value * ERF(value * value)
    t = _true_divide(1, 2 + size)
    tail = _exp(-size * size) * t * ERFC(t)
    if complement:
        return _where(is_small, 1 - near, _where(is_negative, 2 - tail, tail))
    return _where(is_small, near, _where(is_negative, tail - 1, 1 - tail))


def _gelu(value: Any, approximate: str = "none") -> Any:
    if approximate not in ("none", "tanh"):
        raise TypeError(f'approximate must be "none" or "tanh", got {approximate!r}')

    def gelu(x: Any) -> Any:
        if approximate == "none":
            return 0.5 * x * _erf(x * -math.sqrt(0.5), complement=True)
        return x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))

    return _rounded_once(gelu)(value)


def _atan2(y: Any, x: Any) -> Any:
    """From the smaller over the larger. No `abs` is in the value, whose slope at 0 would be 0."""

    def has_minus(value: Any) -> Any:
        return _below(value, 0) | _below(_true_divide(1, value), 0)

    is_steep, half_turn = _below(abs(x), abs(y)), _filled(y, math.pi)
    small, large = _where(is_steep, x, y), _where(is_steep, y, x)
    ratio = _where(_compare("equal", large, 0, SMOOTH), small, small / large)
    both_infinite = _compare("equal", abs(small), math.inf, SMOOTH) & ~_is_nan(large)
    ratio = _where(both_infinite, _sign(small) * _sign(large), ratio)
    angle, half_turn = ratio * ATAN(ratio * ratio), _where(has_minus(y), -half_turn, half_turn)
    return _where(is_steep, half_turn / 2 - angle, _where(has_minus(x), half_turn + angle, angle))


def _detach(value: Any) -> Any:
    return record("detach", value._type, value) if category_of(value) == "float" else value


_minimum, _maximum = _or_on_bools("minimum", "and"), _or_on_bools("maximum", "or")
_less, _less_equal = (
    _ordering("less", math.floor, math.ceil),
    _ordering("less_equal", math.ceil, math.floor),
)
_equal = partial(_compare, "equal")
_true_divide, _floor_divide = _scaling("div", "quotient"), _primitive("floordiv", "int", 2)
_exp, _log, _sqrt, _floor = (_primitive(op, "float", 1) for op in ("exp", "log", "sqrt", "floor"))

_BY_NAMES: dict[str, Callable[..., Any]] = {
    "add": _or_on_bools("add", "or"),
    "sub subtract": _primitive("sub", "int", 2),
    "mul multiply": _scaling("mul", "bool"),
    "div divide true_divide truediv": _divide,
    "floor_divide floordiv": _floor_divide,
    "mod remainder": _primitive("mod", "int", 2),
    "fmod": _rounded_once(_fmod, "int"),
    "pow power": _power,
    "neg negative": _primitive("neg", "int", 1),
    "pos positive": lambda x: x,
    "abs absolute": _unless_bool(_abs),
    "fabs": _primitive("abs", "float", 1),
    "sign sgn": _unless_bool(_sign),
    "square": lambda x: _power(x, 2) if category_of(x) == "int" else x * x,
    "reciprocal": lambda x: _true_divide(1, x),
    "minimum min": _minimum,
    "maximum max": _maximum,
    "clip clamp": _clip,
    "clamp_min": lambda x, min: _clip(x, min=min),
    "clamp_max": lambda x, max: _clip(x, max=max),
    "where": _where,
    "masked_fill": _masked_fill,
    "lt less": _less,
    "le less_equal": _less_equal,
    "gt greater": lambda x, y: _less(y, x),
    "ge greater_equal": lambda x, y: _less_equal(y, x),
    "eq equal": lambda x, y: _equal(x, y),
    "ne not_equal": lambda x, y: ~_equal(x, y),
    "isnan": _is_nan,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "and bitwise_and": _primitive("and", "bool", 2),
    "or bitwise_or": _primitive("or", "bool", 2),
    "xor bitwise_xor": _primitive("xor", "bool", 2),
    "invert bitwise_not": _primitive("not", "bool", 1),
    **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor", "not")},
    "lshift left_shift bitwise_left_shift": lambda x, n: _shift(x, n, left=True),
    "rshift right_shift bitwise_right_shift": lambda x, n: _shift(x, n, left=False),
    **{
        op: _primitive(op, "float", 1)
        for op in ("exp", "exp2", "expm1", "log", "log2", "log10", "sqrt", "tanh", "sin", "cos")
    },
    "log1p": _rounded_once(_log1p),
    "rsqrt": _rounded_once(lambda x: _true_divide(1, _sqrt(x))),
    "sigmoid expit": _rounded_once(_sigmoid),
    "relu": lambda x: _where(_compare("less_equal", x, 0, SMOOTH), 0, x),
    "softplus": _rounded_once(_softplus),
    "logsigmoid log_sigmoid": _rounded_once(lambda x: -_softplus(-x)),
    "silu": _rounded_once(lambda x: x * _sigmoid(x)),
    "erf": _rounded_once(_erf),
    "erfc": _rounded_once(partial(_erf, complement=True)),
    "gelu": _gelu,
    "atan2 arctan2": _rounded_once(_atan2),
    "atan arctan": _rounded_once(lambda x: _atan2(x, _filled(x, 1))),
    "detach": _detach,
    "floor": _rounding(_floor),
    "ceil": _rounding(lambda x: -_floor(-x)),
    "trunc": _rounding(_trunc),
    "round rint around": _rounding(_primitive("round", "float", 1)),
    "zeros_like": partial(_filled, fill_value=0),
    "ones_like": partial(_filled, fill_value=1),
    "full_like": _filled,
}

FUNCTIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split()}
