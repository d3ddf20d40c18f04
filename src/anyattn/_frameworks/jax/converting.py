"""Splits a call into a recipe and its operands."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anyattn._call.parsing import borrow, bounded_number, number
from anyattn._core import checks
from anyattn._core.errors import InputError
from anyattn._frameworks import numpy_arrays
from anyattn._frameworks.jax import functions
from anyattn._frameworks.jax import tracing as jax_tracing
from anyattn._frameworks.jax.arrays import as_jax, is_traced
from anyattn._frameworks.jax.recipe import SCALARS, SIDES, Operands, Recipe, table_name
from anyattn._frameworks.jax.tracing import has_tracers
from anyattn._problem.options import (
    FLOAT_ARRAYS,
    FUNCTIONS,
    INTEGER_ARRAYS,
    Arguments,
    Kind,
    names_of,
)


def split(arguments: Arguments) -> tuple[Recipe, Operands]:
    given = arguments._asdict()
    operands = {name: _operand(name, given.pop(name)) for name in ("q", "k", "v")}
    for name in names_of(*FLOAT_ARRAYS, *INTEGER_ARRAYS):
        value = given.get(name)
        if isinstance(value, (list, tuple)) or hasattr(value, "__dlpack__"):
            operands[name], given[name] = _operand(name, value), None
    for name in SCALARS:
        if is_traced(given[name]):
            operands[name], given[name] = as_jax(name, given[name]), None
    window = given["window"]
    if isinstance(window, (list, tuple)) and len(window) == 2:
        operands |= {
            name: side for name, side in zip(SIDES, window, strict=True) if is_traced(side)
        }
        given["window"] = tuple(None if is_traced(side) else side for side in window)
    seed, given["seed"] = given["seed"], None
    if "dropout_p" in operands or bounded_number("dropout_p", given["dropout_p"]):
        seed = _seed(seed, has_tracers(list(operands.values())))
        (operands if isinstance(seed, jax.Array) else given)["seed"] = seed
    for name in FUNCTIONS:
        if given[name] is not None:
            # Its constants, such as the -inf that hides a key, are no results for JAX to check.
            with jax.debug_infs(False), jax.debug_nans(False):
                function = functions.traced(name, given[name], operands["q"])
            operands |= {table_name(name, at): x.owner for at, x in enumerate(function.tables)}
            given[name] = function._replace(tables=())
    recipe = Recipe(Arguments._make(map(given.get, Arguments._fields)))
    out_dtype = recipe.check(operands).problem.out.dtype
    return recipe._replace(options=_hashable(recipe.options, out_dtype.name)), _varying_alike(
        operands
    )


def _varying_alike(operands: Operands) -> Operands:
    """Inside `shard_map`, this makes JAX sum the gradient of an array that devices share."""
    varying = {name: jax.typeof(x).manual_axis_type.varying for name, x in operands.items()}
    everywhere = frozenset().union(*varying.values())
    return operands | {
        name: jax.lax.pcast(operands[name], tuple(everywhere - axes), to="varying")
        for name, axes in varying.items()
        if axes != everywhere
    }


def _operand(name: str, value: Any) -> Any:
    if isinstance(value, jax.Array):
        return as_jax(name, value)
    if isinstance(value, (list, tuple)) and name not in ("q", "k", "v", "mask"):
        return jnp.asarray(value) if has_tracers(value) else as_jax(name, checks.copied(value))
    array = borrow(name, value)
    if name in ("mask", "bias") and isinstance(value, np.ndarray):  # JAX has no zero strides.
        value = value[tuple(map(slice, array.form.without_repeats().shape))]
    return as_jax(name, value)


def _seed(seed: Any, has_traced_operands: bool) -> Any:
    """An int, a traced integer, or two words drawn from a key."""
    if seed is None:
        if has_traced_operands:
            raise jax_tracing.seed_needed()
        return numpy_arrays.draw_seed()
    if not isinstance(seed, jax.Array):
        return checks.whole_number("seed", seed, -(2**63), 2**64 - 1)
    is_key = jnp.issubdtype(seed.dtype, jax.dtypes.prng_key) and not seed.shape
    if is_key or (seed.dtype == jnp.uint32 and seed.shape in ((2,), (4,))):
        return jax.random.bits(seed, (2,), jnp.uint32)
    if seed.shape or not jnp.issubdtype(seed.dtype, jnp.integer):
        raise InputError(
            f"seed must be one integer or one JAX key, got {seed.dtype} of shape {seed.shape}"
        )
    return seed


def _hashable(options: Arguments, out_dtype: str) -> Arguments:
    numbers: dict[str, Any] = {
        name: number(name, value)
        for name in names_of(Kind.NUMBER)
        if (value := getattr(options, name)) is not None
    }
    return options._replace(
        **numbers,
        window=None if options.window is None else checks.window(options.window),
        layout=str(options.layout),
        out_dtype=out_dtype,
    )
