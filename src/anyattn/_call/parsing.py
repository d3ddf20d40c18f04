"""Brings each argument, whichever framework it comes from, to the one form that its kind has.

Parsing a parsed argument changes nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from anyattn._backends import dispatch
from anyattn._backends.protocol import checked_tiles
from anyattn._call.adapters import framework_of, parse_dtype
from anyattn._core import checks
from anyattn._core.arrays import Array
from anyattn._core.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._expr.nodes import Function
from anyattn._expr.promotion import rules_of
from anyattn._expr.recorder import Borrow
from anyattn._expr.trace import MASK_LEAVES, SCORE_LEAVES, MaskBase, trace
from anyattn._problem.dropout import BlockSeed
from anyattn._problem.options import (
    DEFAULTS,
    DIFFERENTIABLE,
    FLOAT_ARRAYS,
    INTEGER_ARRAYS,
    OPTIONS,
    PLACES,
    Arguments,
    Kind,
)

EVERY_ARGUMENT = (1 << len(OPTIONS)) - 1

_Parser = Callable[[str, Any, Any], Any]
"""Takes an argument's name, its value, and q."""
_SEED, _DROPOUT_P = PLACES["seed"], PLACES["dropout_p"]


def parsed(arguments: Arguments, which: int = EVERY_ARGUMENT) -> Arguments:
    """`which` has a bit for each argument to parse. Dropout's seed is drawn if there is none."""
    values, q = list(arguments), arguments[0]
    for place, name, default, parse in parsers(which):
        if values[place] is not default:
            values[place] = parse(name, values[place], q)
    if values[_DROPOUT_P] and type(values[_SEED]) is not BlockSeed:
        seed = values[_SEED]
        seed = framework_of("q", q).draw_seed() if seed is None else on_host("seed", seed)
        values[_SEED] = checks.whole_number("seed", seed, -(2**63), 2**64 - 1) % 2**64
    return tuple.__new__(Arguments, values)


@lru_cache(maxsize=256)
def parsers(which: int) -> tuple[tuple[int, str, Any, _Parser], ...]:
    """The place, name, default and parser of each of these arguments."""
    return tuple(
        (place, name, DEFAULTS.get(name, object()), _SETTINGS.get(name) or _PARSERS[option.kind])
        for place, (name, option) in enumerate(OPTIONS.items())
        if which >> place & 1
    )


def borrow(name: str, array: Any) -> Array:
    if type(array) is Array:
        return array
    framework = framework_of(name, array)
    if framework.needs_gradient(array):
        raise UnsupportedError(
            f"{name} requires gradients, which only {', '.join(DIFFERENTIABLE)}, scale and what "
            "score_mod captures can have, and only with a PyTorch q; "
            "call under torch.no_grad() or detach it"
        )
    return framework.borrow(name, array)


def on_host(name: str, value: Any) -> Any:
    """A small array of any framework as a NumPy array; anything else as it is."""
    if type(value) is np.ndarray or not hasattr(value, "__dlpack__"):
        return value
    array = borrow(name, value)
    if getattr(value, "is_cuda", False):
        array = borrow(name, value.cpu())
    if array.form.device != "cpu" or array.form.dtype.kind == "other":
        raise InputError(
            f"{name} must hold real numbers in host memory, "
            f"got {array.form.dtype} on device {array.form.device}"
        )
    return array.to_numpy()


def number(name: str, value: Any) -> float:
    return checks.finite_number(name, value if type(value) is float else on_host(name, value))


def bounded_number(name: str, value: Any) -> float:
    """Of an option with a range."""
    result, (lowest, highest) = number(name, value), OPTIONS[name].within
    if not lowest <= result <= highest:
        unless = ", or be None" if DEFAULTS[name] is None else ""
        raise InputError(
            f"{name} must {'be positive and ' * (lowest > 0)}lie from {lowest:g} to {highest:g}"
            f"{unless}, got {checks.shown(value)}"
        )
    return result


def floats(name: str, value: Any) -> Array:
    """An array in place, or a number or a list of numbers as a new one."""
    if type(value) is Array or hasattr(value, "__dlpack__"):
        return borrow(name, value)
    if not isinstance(value, (list, tuple)):
        return borrow(name, np.array(number(name, value)))
    values = checks.copied(value)
    if values.dtype.kind not in "iuf":
        raise InputError(f"{name} must hold numbers, got {checks.shown(value)}")
    return borrow(name, values.astype(np.float64))


def traced(name: str, function: Any, q: Any, describe: Borrow | None = None) -> Function | None:
    """`score_mod` or `mask_mod` as an expression, unless it is one already.

    `describe` takes the place of `borrow`, for tables that may have no memory yet.
    """
    if function is None or isinstance(function, Function):
        return function
    if isinstance(function, MaskBase) and function._kept and name == "mask_mod" and not describe:
        kept: Function = function._kept.of(function, borrow)
        return kept
    framework = framework_of("q", q)
    # Borrowing is slower, and fails for a q that is itself being traced.
    size = getattr(getattr(q, "dtype", None), "itemsize", None)
    scores = FLOAT64 if (size or framework.borrow("q", q).form.dtype.size) == 8 else FLOAT32
    context = scores, rules_of(q), framework.own_dtype
    if name == "score_mod":
        return trace(name, function, SCORE_LEAVES, "float", describe or borrow, *context)
    return trace(name, function, MASK_LEAVES, "bool", describe or _borrow_constant, *context)


def _borrow_constant(name: str, array: Any) -> Array:
    """No gradient flows through a mask, so its arrays may require one."""
    return array if type(array) is Array else framework_of(name, array).borrow(name, array)


def _array(name: str, value: Any, q: Any) -> Array:
    return floats(name, value) if OPTIONS[name].takes_numbers else borrow(name, value)


def _integers(name: str, value: Any, q: Any) -> Any:
    """As int64 on the host. What is on a device, or holds no such integers, stays as it is."""
    if type(value) is int or getattr(value, "is_cuda", False):
        return value
    if hasattr(value, "__dlpack__") and borrow(name, value).form.device != "cpu":
        return value
    values = checks.copied(on_host(name, value))
    fits = values.dtype.kind == "i" or (values.dtype.kind == "u" and not (values >> 63).any())
    return values.astype(np.int64, copy=False) if fits and not isinstance(value, bool) else value


def _indices(name: str, value: Any, q: Any) -> Array:
    """An array in place. Lists, and other integers than kernels read, become int64."""
    if type(value) is Array or hasattr(value, "__dlpack__"):
        array = borrow(name, value)
        dtype, _, _, device = array.form
        if dtype in (INT32, INT64) or dtype.kind != "int":
            return array
        if device != "cpu":
            return borrow(name, value.long()) if getattr(value, "is_cuda", False) else array
        value = array.to_numpy()
    values = checks.copied(value)
    if values.size and (values.dtype.kind not in "iu" or int(values.max()) >> 63 > 0):
        raise InputError(
            f"{name} must hold 64-bit integers, in rows of one length; got {checks.shown(value)}"
        )
    return borrow(name, values.astype(np.int64, copy=False))


def _out(name: str, value: Any, q: Any) -> Array:
    if type(value) is Array:
        return value
    borrow(name, value)
    return framework_of(name, value).borrow_for_writing(name, value)


_PARSERS: dict[Kind, _Parser] = {
    **dict.fromkeys((Kind.TENSOR, *FLOAT_ARRAYS), _array),
    **dict.fromkeys(INTEGER_ARRAYS, _integers),
    Kind.INDICES: _indices,
    Kind.NUMBER: lambda name, value, q: bounded_number(name, value),
    Kind.FLAG: lambda name, value, q: checks.flag(name, value),
    Kind.WINDOW: lambda name, value, q: checks.window(value),
    Kind.SEED: lambda name, value, q: value,
    Kind.FUNCTION: traced,
    Kind.OUT: _out,
    Kind.LAYOUT: lambda name, value, q: str(value),
}
_SETTINGS: dict[str, _Parser] = {
    "out_dtype": lambda name, value, q: value if type(value) is DType else parse_dtype(name, value),
    "backend": lambda name, value, q: dispatch.backend_name(value),
    "tiles": lambda name, value, q: checked_tiles(value),
}
