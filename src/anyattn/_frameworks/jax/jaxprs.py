"""Runs the jaxpr of a score or mask function on traced values, to make an expression of it.

A value is one of three things: a JAX or NumPy array, which depends on no position; a list of traced
numbers, which has at most one axis longer than 1; or a `_Rows`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from anyattn._core.dtypes import dtype_of
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._expr.functions import FUNCTIONS
from anyattn._expr.symbols import (
    Symbol,
    as_index,
    as_type,
    category_of,
    plain,
    promoted,
    value_type,
)
from anyattn._expr.tables import Rows, Table, read_vector
from anyattn._expr.vectors import MAX_WIDTH, REDUCTIONS, Vector, dot, pairwise


def _shift_right(family: str, value: Any, count: Any) -> Any:
    """Reads the bits as an "int" or a "uint", whichever the value is."""
    value, count = promoted((value, count), "int")[1]
    dtype = f"{family}{8 * value._type.dtype.size}"
    return value.astype(dtype) >> count.astype(dtype)


def _logaddexp(x: Any, y: Any, log_of_base: float = 1) -> Any:
    where, (x, y) = FUNCTIONS["where"], promoted((x, y), "float")[1]
    gap = (x - y) * log_of_base
    found = where(gap < 0, y, x) + FUNCTIONS["softplus"](where(gap < 0, gap, -gap)) / log_of_base
    return where(gap.isnan(), x + y, found)


def _times_log(name: str, x: Any, y: Any) -> Any:
    """0 at x = 0, even if the logarithm is infinite."""
    x, y = promoted((x, y), "float")[1]
    log = FUNCTIONS[name](y)
    return FUNCTIONS["where"]((x == 0) & ~log.isfinite() & ~y.isnan(), 0, x * log)


_SAME_NAMES = (
    "add sub mul neg abs sign pow square sqrt rsqrt exp exp2 expm1 log log1p tanh sin cos "
    "erf erfc atan atan2 floor ceil min max lt le gt ge eq ne and or xor"
)
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: FUNCTIONS[name] for name in _SAME_NAMES.split()},
    "not": FUNCTIONS["invert"],
    "stop_gradient": FUNCTIONS["detach"],
    "rem": FUNCTIONS["fmod"],
    "logistic": FUNCTIONS["sigmoid"],
    "is_finite": FUNCTIONS["isfinite"],
    "shift_left": FUNCTIONS["lshift"],
    "shift_right_arithmetic": partial(_shift_right, "int"),
    "shift_right_logical": partial(_shift_right, "uint"),
    "clamp": lambda low, x, high: FUNCTIONS["clip"](x, low, high),
    "div": lambda x, y: FUNCTIONS["div"](
        x, y, rounding_mode="trunc" if category_of(x) == "int" else None
    ),
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "dot_general": dot,
    **{f"reduce_{name}": REDUCTIONS[name] for name in ("sum", "prod")},
    **{f"reduce_{name}": partial(pairwise, name) for name in ("max", "min", "or", "and")},
}
_RESHAPES = ("squeeze", "reshape", "broadcast_in_dim", "copy")
_KEPT_WHOLE: dict[str, Callable[..., Any]] = {
    # Intervals cannot follow the steps of these, and so would skip no blocks.
    **{name: FUNCTIONS[name] for name in ("floor_divide", "remainder")},
    # The steps of these have other derivatives at 0 than JAX's rules give them.
    "relu": FUNCTIONS["relu"],
    "relu6": lambda x: FUNCTIONS["where"](x >= 6, 6, x.relu()),
    "logaddexp": _logaddexp,
    "logaddexp2": partial(_logaddexp, log_of_base=math.log(2)),
    "xlogy": partial(_times_log, "log"),
    "xlog1py": partial(_times_log, "log1p"),
    "_sinc_maclaurin": lambda x: 1 - x * x / 6 + x**4 / 120,  # It is used only at 0.
}
_SAME_AS_THEIR_STEPS = ("log1mexp", "logit", "log_ndtr", "_softmax")
"""JAX's functions whose own rules give the derivatives that their steps do."""


class _Rows(NamedTuple):
    """An array that is indexed along some of its axes. Those still whole have None."""

    array: Any
    indices: tuple[Any, ...]


def replay(name: str, closed: Any, *leaves: Any) -> Any:
    if [result.shape for result in closed.out_avals] != [()]:
        raise InputError(f"{name} must return one number, got {closed.out_avals}")
    with jax.ensure_compile_time_eval():
        (result,) = _Replay(name, leaves[0]).run(closed, [[leaf] for leaf in leaves])
    return result[0] if isinstance(result, list) else result


class _Replay:
    def __init__(self, name: str, like: Any) -> None:
        self._name, self._like = name, like

    def run(self, closed: Any, arguments: Sequence[Any]) -> list[Any]:
        def read(variable: Any) -> Any:
            if isinstance(variable, Literal):
                return np.asarray(variable.val, variable.aval.dtype)
            return values[variable]

        jaxpr = closed.jaxpr
        constants = [
            x if isinstance(x, jax.Array) else np.asarray(x, variable.aval.dtype)
            for x, variable in zip(closed.consts, jaxpr.constvars, strict=True)
        ]
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))
        for step in jaxpr.eqns:
            results = self._apply(step, [read(variable) for variable in step.invars])
            values.update(zip(step.outvars, results, strict=True))
        return [read(variable) for variable in jaxpr.outvars]

    def _apply(self, step: Any, operands: list[Any]) -> Sequence[Any]:
        name, params = step.primitive.name, step.params
        if step.effects:
            raise self._unknown(name)
        is_constant = not any(isinstance(operand, (list, _Rows)) for operand in operands)
        if name in ("jit", "custom_jvp_call"):
            inner = params.get("jaxpr") or params["call_jaxpr"]
            origin = inner.jaxpr.debug_info
            is_jaxs_own = "/jax/_src/" in origin.func_src_info.replace("\\", "/")
            if is_jaxs_own and origin.func_name in _KEPT_WHOLE and not is_constant:
                return [self._elementwise(step, _KEPT_WHOLE[origin.func_name], operands)]
            # Derivatives are derived from the steps, which would pass over any other rule.
            is_known = is_jaxs_own and origin.func_name in _SAME_AS_THEIR_STEPS
            if name == "jit" or is_known or is_constant:
                return self.run(inner, operands)
            raise self._unknown(f"{origin.func_name}, a function with jax.custom_jvp")
        if is_constant:
            results = step.primitive.bind(*operands, **step.primitive.get_bind_params(params))
            return results if step.primitive.multiple_results else [results]
        if name == "reshape" and params["dimensions"] and len(_lengths(step.invars[0])) > 1:
            raise self._unknown("transpose")
        if name in _RESHAPES and _lengths(step.invars[0]) == _lengths(step.outvars[0]):
            return operands[:1]
        result = step.outvars[0].aval
        if name in ("concatenate", "stack") and len(_lengths(step.outvars[0])) == 1:
            return [[self._symbol(it, result) for x in operands for it in self._numbers(x)]]
        if name == "broadcast_in_dim":
            return [self._elementwise(step, lambda x: x, operands)]
        if name in _REDUCTIONS:
            if result.size != 1:
                raise self._not_one_number(result.shape)
            # A dot product may ask for a wider type than its operands have.
            vectors = ([self._symbol(it, result) for it in self._numbers(x)] for x in operands)
            return [[self._symbol(_REDUCTIONS[name](*vectors), result)]]
        if name in ("dynamic_slice", "slice", "gather"):
            return [self._index(step, operands)]
        return [self._elementwise(step, self._function_of(step), operands)]

    def _function_of(self, step: Any) -> Callable[..., Any]:
        name, params = step.primitive.name, step.params
        if name == "convert_element_type":
            return lambda x: x.astype(params["new_dtype"])
        if name == "integer_pow":
            return lambda x: x ** params["y"]
        if name == "select_n" and len(step.invars) == 3:
            return lambda which, no, yes: FUNCTIONS["where"](which, yes, no)
        if name == "round" and params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
            return FUNCTIONS["round"]
        if name not in _ELEMENTWISE:
            raise self._unknown(name)
        return _ELEMENTWISE[name]

    def _elementwise(self, step: Any, function: Callable[..., Any], operands: list[Any]) -> Any:
        result = step.outvars[0].aval
        if len(_lengths(step.outvars[0])) > 1 or not 0 < result.size <= MAX_WIDTH:
            raise self._not_one_number(result.shape)
        if jnp.issubdtype(result.dtype, jnp.complexfloating):
            raise self._unknown(f"arithmetic in {result.dtype}")
        columns = [
            [self._symbol(it, variable.aval) if isinstance(it, Symbol) else it for it in numbers]
            for numbers, variable in zip(map(self._numbers, operands), step.invars, strict=True)
        ]
        rows = zip(*(column * (result.size // len(column)) for column in columns), strict=True)
        return [self._symbol(function(*row), result) for row in rows]

    def _index(self, step: Any, operands: list[Any]) -> Any:
        """As in JAX, an index past an end reads the last entry, or `gather`'s fill value."""
        source, shape, params = operands[0], step.invars[0].aval.shape, step.params
        sizes = params.get("slice_sizes", step.outvars[0].aval.shape)
        starts = [number for operand in operands[1:] for number in self._numbers(operand)]
        if step.primitive.name == "gather":
            axes = params["dimension_numbers"].start_index_map
            if len(starts) != len(axes):
                raise self._not_one_number(step.outvars[0].aval.shape)
            by_axis = dict(zip(axes, starts, strict=True))
            starts = [by_axis.get(axis, 0) for axis in range(len(shape))]
        starts = params.get("start_indices", starts)
        is_part = any(n not in (1, m) for n, m in zip(sizes, shape, strict=True))
        is_part |= any(stride != 1 for stride in params.get("strides") or ())
        if not isinstance(source, (list, _Rows)):
            source = _Rows(source, tuple(0 if length == 1 else None for length in shape))
        if isinstance(source, list) or is_part:
            return self._part(step, source, starts)
        chosen = iter(
            FUNCTIONS["clip"](as_index(start, self._like), 0, length - 1) if size == 1 else None
            for start, size, length in zip(starts, sizes, shape, strict=True)
            if length != 1
        )
        indices = tuple(next(chosen) if index is None else index for index in source.indices)
        fills = params.get("mode") == jax.lax.GatherScatterMode.FILL_OR_DROP
        if any(index is None for index in indices):
            if fills:
                raise self._not_one_number(sizes)
            return _Rows(source.array, indices)
        found = Table(source.array)[tuple(as_index(at, self._like) for at in indices)]
        if fills:
            fill = np.asarray(params["fill_value"], step.outvars[0].aval.dtype)
            for start, length in zip(starts, shape, strict=True):
                start = as_index(start, self._like)
                found = FUNCTIONS["where"]((start >= 0) & (start < length), found, fill)
        return [found]

    def _part(self, step: Any, source: list[Any] | _Rows, starts: Any) -> list[Any]:
        """Some numbers of a vector, or along one axis of a table."""
        shape, params, result = step.invars[0].aval.shape, step.params, step.outvars[0]
        fills = params.get("mode") == jax.lax.GatherScatterMode.FILL_OR_DROP
        if fills or len(_lengths(result)) > 1 or result.aval.size > MAX_WIDTH:
            raise self._not_one_number(result.aval.shape)
        if step.primitive.name == "slice":
            strides = params["strides"] or [1] * len(shape)
            axes: list[Any] = [*map(range, starts, params["limit_indices"], strides)]
        else:
            axes = [
                [as_index(start, self._like).clip(0, length - size) + at for at in range(size)]
                for start, size, length in zip(starts, params["slice_sizes"], shape, strict=True)
            ]
        found = []
        for place in product(*(it for it, length in zip(axes, shape, strict=True) if length != 1)):
            if isinstance(source, list):
                found.append(Vector(source)[place])
            else:
                chosen = iter(place)
                indices = (next(chosen) if at is None else at for at in source.indices)
                found.append(Table(source.array)[tuple(as_index(at, self._like) for at in indices)])
        return found

    def _numbers(self, value: Any) -> list[Any]:
        if isinstance(value, _Rows):
            indices = (
                slice(None) if at is None else as_index(at, self._like) for at in value.indices
            )
            return read_vector(value.array, tuple(indices), self._like)
        if isinstance(value, list):
            return value
        if np.size(value) == 1:
            return [plain(value, self._like)]
        return [*Rows(self._like, value.reshape(-1), ())._numbers]

    def _symbol(self, number: Any, aval: Any) -> Any:
        """With the dtype that JAX has worked out, and under JAX's rules."""
        type = self._like._type.but(dtype_of(aval.dtype), loose=value_type(number).loose)
        return as_type(number, type, self._like)

    def _unknown(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self._name} uses {what}, which the kernels lack; write it with jax.numpy's "
            "operators, where, clip, exp, log, tanh, sqrt and the like, or compute it beforehand "
            "and index the result"
        )

    def _not_one_number(self, shape: Sequence[int]) -> InputError:
        return InputError(
            f"{self._name} computes with an array of shape {tuple(shape)}; index it down to one "
            f"number, as in array[h, q_idx], or to a row of up to {MAX_WIDTH}"
        )


def _lengths(variable: Any) -> list[int]:
    return [length for length in variable.aval.shape if length != 1]
