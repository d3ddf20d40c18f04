"""What a traced function may compute, under NumPy's and PyTorch's names.

Each entry reduces to the few operations of `nodes.Node`, so back ends lower only those.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from anyattn.errors import InputError
from anyattn.expr.nodes import Kind
from anyattn.expr.symbols import Symbol, as_kind, first_symbol, kind_of, plain, promoted, record

_LOG2_E = math.log2(math.e)
_INT64_LIMIT = 2**63 - 1


def _primitive(op: str, least: Kind, arity: int, result: Kind | None = None) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        if len(operands) != arity:
            raise TypeError(f"it takes {arity} arguments, got {len(operands)}")
        kind, symbols = promoted(operands, least)
        name = symbols[0]._recorder.name
        if kind == "float" and least == "bool":
            raise InputError(
                f"{name} applies &, |, ^ or ~ to a float; put comparisons in parentheses, "
                "as in (score > 0) & (q_idx > 0), and write 1 << n for a whole 2 ** n"
            )
        if op in ("floordiv", "mod") and kind == "int" and _is_zero(operands[1], symbols[0]):
            raise InputError(f"{name} divides an integer by zero")
        return record(op, result or kind, *symbols)

    return apply


def _is_zero(operand: Any, like: Symbol) -> bool:
    value = plain(operand, like)
    return not isinstance(value, Symbol) and value == 0


def cast(value: Any, kind: Kind) -> Any:
    return as_kind(value, kind, value)


def _where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    like = first_symbol((condition, chosen, otherwise))
    kind, branches = promoted((chosen, otherwise), "bool", like)
    return record("where", kind, as_kind(plain(condition, like), "bool", like), *branches)


def _power(base: Any, exponent: Any) -> Any:
    like = first_symbol((base, exponent))
    base, exponent = plain(base, like), plain(exponent, like)
    if kind_of(exponent) == "float":
        return record("pow", "float", *promoted((base, exponent), "float")[1])
    # As in Python, a negative exponent gives a float, and a traced one may be negative.
    stays_whole = kind_of(base) != "float" and not isinstance(exponent, Symbol) and exponent >= 0
    kind: Kind = "int" if stays_whole else "float"
    return record("power", kind, as_kind(base, kind, like), as_kind(exponent, "int", like))


def _shift(value: Any, count: Any, *, left: bool) -> Any:
    kind, (value, count) = promoted((value, count), "int")
    if kind == "float":
        raise InputError(f"{value._recorder.name} shifts a float; << and >> take integers")
    factor = record("power", "int", as_kind(2, "int", value), _clip(count, 0, 64 if left else 62))
    return value * factor if left else value // factor // _where(count > 62, 2, 1)


def _clip(value: Any, min: Any = None, max: Any = None) -> Any:
    if not isinstance(value, Symbol):
        value = promoted((value,), "int", first_symbol((min, max)))[1][0]
    for bound, extreme, is_past in ((min, _maximum, _less), (max, _minimum, _greater)):
        if bound is not None:
            kind, (value, bound) = promoted((value, bound), "bool")
            if kind == "float":
                # At the bound a value keeps its whole slope, which `extreme` would halve.
                value = _where(is_past(value, bound) | (bound != bound), bound, value)
            else:
                value = extreme(value, bound)
    return value


def _divide(value: Any, divisor: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return _primitive("div", "float", 2)(value, divisor)
    _, (value, divisor) = promoted((value, divisor), "int")
    if rounding_mode == "floor":
        return value // divisor
    if rounding_mode == "trunc":
        return _sign(value) * _sign(divisor) * (abs(value) // abs(divisor))
    raise TypeError(f'rounding_mode must be None, "floor" or "trunc", got {rounding_mode!r}')


def _fmod(value: Any, divisor: Any) -> Any:
    _, (value, divisor) = promoted((value, divisor), "int")
    return _sign(value) * (abs(value) % abs(divisor))


def _logical(op: str) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        like = first_symbol(operands)
        flags = [as_kind(plain(operand, like), "bool", like) for operand in operands]
        return _primitive(op, "bool", 1 if op == "not" else 2)(*flags)

    return apply


def _rounding(on_floats: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: on_floats(value) if kind_of(value) == "float" else value


def _or_on_bools(op: str, on_bools: str) -> Callable[[Any, Any], Any]:
    """As in NumPy and PyTorch, two booleans give a boolean."""

    def apply(first: Any, second: Any) -> Any:
        kind, symbols = promoted((first, second), "bool")
        return record(on_bools if kind == "bool" else op, kind, *symbols)

    return apply


def _ordering(op: str, *roundings: Callable[[float], int]) -> Callable[[Any, Any], Any]:
    """An integer meets a plain float as the whole number with the same outcome.

    Intervals do not follow floats, so `abs(q - kv) <= width / 2` would otherwise skip nothing.
    """

    def whole(value: Any, side: int) -> Any:
        if not isinstance(value, float):
            return value
        if math.isnan(value):
            return (_INT64_LIMIT, -_INT64_LIMIT)[side]
        return roundings[side](max(-_INT64_LIMIT, min(value, _INT64_LIMIT)))

    def apply(left: Any, right: Any) -> Any:
        like = first_symbol((left, right))
        left, right = plain(left, like), plain(right, like)
        if kind_of(like) == "int":
            left, right = whole(left, 0), whole(right, 1)
        return _primitive(op, "int", 2, "bool")(left, right)

    return apply


def _greater(x: Any, y: Any) -> Any:
    return _less(y, x)


def _softplus(value: Any) -> Any:
    return _maximum(value, 0) + _log1p(_exp2(abs(value) * -_LOG2_E))


def _filled(like: Any, fill_value: Any, dtype: Any = None, device: Any = None) -> Any:
    kind = kind_of(like if dtype is None else like.astype(dtype))
    return as_kind(plain(fill_value, like), kind, like)


def _sign(value: Any) -> Any:
    return _where(value > 0, 1, _where(value < 0, -1, value))


def _sigmoid(value: Any) -> Any:
    # Neither branch overflows, which would make the derivative NaN.
    small = _exp2(_where(value < 0, value, -value) * _LOG2_E)
    return _where(value < 0, small, 1.0) / (1 + small)


def _log1p(value: Any) -> Any:
    # The second term undoes the rounding of 1 + x, and its derivative is zero.
    sum_ = 1.0 + value
    lost = _where((sum_ > 0) & (sum_ < 2), (value - (sum_ - 1)) / sum_, 0)
    return _log(sum_) + lost


_minimum, _maximum = _or_on_bools("minimum", "and"), _or_on_bools("maximum", "or")
_less, _less_equal = (
    _ordering("less", math.floor, math.ceil),
    _ordering("less_equal", math.ceil, math.floor),
)
_equal = _primitive("equal", "int", 2, "bool")
_exp2, _log, _sqrt, _floor = (_primitive(op, "float", 1) for op in ("exp2", "log", "sqrt", "floor"))

_BY_NAMES: dict[str, Callable[..., Any]] = {
    "add": _or_on_bools("add", "or"),
    "sub subtract": _primitive("sub", "int", 2),
    "mul multiply": _or_on_bools("mul", "and"),
    "div divide true_divide truediv": _divide,
    "floor_divide floordiv": _primitive("floordiv", "int", 2),
    "mod remainder": _primitive("mod", "int", 2),
    "fmod": _fmod,
    "pow power": _power,
    "neg negative": _primitive("neg", "int", 1),
    "pos positive": lambda x: x,
    "abs absolute fabs": _primitive("abs", "int", 1),
    "sign sgn": _sign,
    "square": lambda x: _power(x, 2) if kind_of(x) == "int" else x * x,
    "reciprocal": lambda x: 1 / x,
    "minimum min": _minimum,
    "maximum max": _maximum,
    "clip clamp": _clip,
    "clamp_min": lambda x, min: _clip(x, min=min),
    "clamp_max": lambda x, max: _clip(x, max=max),
    "where": _where,
    "masked_fill": lambda x, mask, value: _where(mask, value, x),
    "lt less": _less,
    "le less_equal": _less_equal,
    "gt greater": _greater,
    "ge greater_equal": lambda x, y: _less_equal(y, x),
    "eq equal": _equal,
    "ne not_equal": lambda x, y: ~_equal(x, y),
    "isnan": lambda x: ~_equal(x, x),
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "and bitwise_and": _primitive("and", "bool", 2),
    "or bitwise_or": _primitive("or", "bool", 2),
    "xor bitwise_xor": _primitive("xor", "bool", 2),
    "invert bitwise_not": _primitive("not", "bool", 1),
    **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor", "not")},
    "lshift left_shift bitwise_left_shift": lambda x, n: _shift(x, n, left=True),
    "rshift right_shift bitwise_right_shift": lambda x, n: _shift(x, n, left=False),
    "exp": lambda x: _exp2(x * _LOG2_E),
    "exp2": _exp2,
    "log": _log,
    "log2": lambda x: _log(x) / math.log(2),
    "log10": lambda x: _log(x) / math.log(10),
    "log1p": _log1p,
    "sqrt": _sqrt,
    "rsqrt": lambda x: 1 / _sqrt(x),
    **{op: _primitive(op, "float", 1) for op in ("expm1", "tanh", "sin", "cos")},
    "sigmoid expit": _sigmoid,
    "relu": lambda x: _where(x <= 0, 0, x),
    "softplus": _softplus,
    "logsigmoid log_sigmoid": lambda x: -_softplus(-x),
    "silu": lambda x: x * _sigmoid(x),
    "floor": _rounding(_floor),
    "ceil": _rounding(lambda x: -_floor(-x)),
    "trunc": _rounding(lambda x: _where(x < 0, -_floor(-x), _floor(x))),
    "round rint around": _rounding(_primitive("round", "float", 1)),
    "zeros_like": partial(_filled, fill_value=0),
    "ones_like": partial(_filled, fill_value=1),
    "full_like": _filled,
}

FUNCTIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split()}
