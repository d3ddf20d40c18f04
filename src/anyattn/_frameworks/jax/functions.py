"""Traces `score_mod` and `mask_mod` under JAX, where their arrays may have no values yet."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anyattn._call import parsing
from anyattn._call.parsing import borrow, on_host
from anyattn._core.arrays import Array, Form
from anyattn._core.dtypes import FLOAT64, dtype_of
from anyattn._core.errors import InputError
from anyattn._expr import trace
from anyattn._expr.nodes import Function
from anyattn._frameworks.jax import jaxprs
from anyattn._frameworks.jax.arrays import as_jax, is_traced


def traced(name: str, function: Any, q: Any) -> Function:
    """Each table's owner is a JAX array. A function that needs JAX's own values gets those.

    Only running it can tell. `jax.numpy` and JAX's indexing offer no hook for other values, and
    JAX's tracers cannot run a function that is written in NumPy.
    """
    try:
        result = parsing.traced(name, function, q, _described)
    except InputError as error:
        if not callable(function):
            raise
        closed = _jaxpr(name, function, q, error)

        def replay(*leaves: Any) -> Any:
            return jaxprs.replay(name, closed, *leaves, trace.query_offset())

        result = parsing.traced(name, replay, q, _described)
    assert result
    return result._replace(
        tables=tuple(table._replace(owner=_operand(name, table)) for table in result.tables)
    )


def _operand(name: str, table: Array) -> Any:
    """Without its 64-bit types JAX would round a float64 table, so that travels as words."""
    if table.form.dtype == FLOAT64 and not jax.config.jax_enable_x64:
        return jnp.asarray(np.ascontiguousarray(table.owner).view(np.uint32))
    return as_jax(name, table.owner)


def _jaxpr(name: str, function: Any, q: Any, first_error: InputError) -> Any:
    score = jax.ShapeDtypeStruct((), jnp.float64 if q.dtype == jnp.float64 else jnp.float32)
    indices = [jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(np.int64))] * 5
    leaves = (score, *indices) if name == "score_mod" else indices

    # JAX remembers a function's trace, and with it what the function captured then.
    def fresh(*values: Any) -> Any:
        return trace.call_at_offset(function, values[:-1], lambda: values[-1])

    try:
        return jax.make_jaxpr(fresh)(*leaves)
    except (TypeError, ValueError, IndexError) as error:
        reason = str(error).partition("\n")[0]
        message = f"JAX cannot trace {name}: {reason}. Nor can anyattn: {first_error}"
        raise InputError(message) from error


def _described(name: str, array: Any) -> Array:
    """Only a single known value is read now. Anything else has no address."""
    if np.prod(array.shape) == 1 and not is_traced(array):
        return borrow(name, on_host(name, array))
    array = as_jax(name, array) if isinstance(array, jax.Array) else on_host(name, array)
    return Array(Form.contiguous(dtype_of(array.dtype), array.shape), 0, array)
