"""A call as a primitive takes it: arrays for operands, and a hashable recipe for the rest."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from anyattn._call.parsing import borrow, bounded_number, number
from anyattn._call.preparing import Call, prepare_call
from anyattn._core import checks
from anyattn._core.dtypes import FLOAT64
from anyattn._core.errors import InputError
from anyattn._expr.nodes import Expression, Function, TableType, table_name
from anyattn._frameworks import numpy_arrays
from anyattn._frameworks.jax import functions
from anyattn._frameworks.jax.arrays import as_jax, is_traced
from anyattn._frameworks.jax.tracing import has_tracers, seed_needed
from anyattn._problem.options import (
    FUNCTIONS,
    INTEGER_ARRAYS,
    OPTIONS,
    READ_IN_PLACE,
    Arguments,
    Kind,
    names_of,
)

Operands = dict[str, Any]

# These may be traced. The two flags left out choose the results and the checks.
_SCALARS = tuple(
    name for name in names_of(Kind.NUMBER, Kind.FLAG) if name not in ("return_lse", "validate")
)
SIDES = {name: (f"{name}[0]", f"{name}[1]") for name in names_of(Kind.WINDOW)}


class Recipe(NamedTuple):
    """Hashable, and with no hidden state: equal operands give equal results."""

    options: Arguments
    """With None for each argument that is an operand."""

    def tables(self, function: str) -> list[str]:
        """The names of the operands that hold its tables."""
        given = getattr(self.options, function)
        return [
            table_name(function, at) for at in range(len(given.expression.tables) if given else 0)
        ]

    def as_call(self, arrays: Operands) -> Arguments:
        """The call on these NumPy arrays."""
        options = self.options
        given = {name: arrays[name] for name in OPTIONS if name in arrays}
        given.pop("out", None)  # In a backward pass, that is the forward one's result.
        given |= {name: given[name][()] for name in _SCALARS if name in given}
        if "seed" in given and given["seed"].shape == (2,):
            given["seed"] = int.from_bytes(given["seed"].astype("<u4").tobytes(), "little")
        for name, sides in SIDES.items():
            if any(side in arrays for side in sides):
                given[name] = tuple(map(arrays.get, sides, getattr(options, name)))
        for name in FUNCTIONS:
            if function := getattr(options, name):
                given[name] = _with_tables(function, self.tables(name), arrays)
        return options._replace(**given)

    def check(self, operands: Operands, *, training: bool = False) -> Call:
        """Raises what shapes and dtypes give away. Values are checked when the call runs."""
        arrays = {
            name: np.broadcast_to(np.array(name in _SCALARS, operand.dtype), operand.shape)
            for name, operand in operands.items()
        }
        for name, tensor in (("cu_seqlens_q", arrays["q"]), ("cu_seqlens_k", arrays["k"])):
            bounds = arrays.get(name)
            if bounds is not None and bounds.ndim == 1 and bounds.dtype.kind in "iu":
                # If any lengths suit the other arguments, even ones do.
                arrays[name] = np.arange(len(bounds)) * sum(tensor.shape[:1])
                arrays[name] //= max(len(bounds) - 1, 1)
        if "kv_indices" in arrays and arrays["kv_indices"].dtype.kind in "iu":
            arrays["kv_indices"] = np.broadcast_to(np.int32(-1), arrays["kv_indices"].shape)
        arguments = self.as_call(arrays)
        return prepare_call(
            arguments._replace(return_lse=True) if training else arguments, training=training
        )


def _from_words(table: Any) -> Any:
    return np.ascontiguousarray(table).view(np.float64) if table.dtype == np.uint32 else table


def _with_tables(function: Function, names: list[str], arrays: Operands) -> Function:
    tables = tuple(
        borrow(name, _from_words(arrays[name]) if type.dtype == FLOAT64 else arrays[name])
        for name, type in zip(names, function.expression.tables, strict=True)
    )
    types = tuple(TableType(table.form.dtype, len(table.form.shape)) for table in tables)
    expression = Expression(function.expression.nodes, function.expression.result, types)
    return function._replace(expression=expression, tables=tables)


def split(arguments: Arguments) -> tuple[Recipe, Operands]:
    given = arguments._asdict()
    operands = {name: _operand(name, given.pop(name)) for name in names_of(Kind.TENSOR)}
    for name in names_of(*READ_IN_PLACE, *INTEGER_ARRAYS):
        value = given.get(name)
        if isinstance(value, (list, tuple)) or hasattr(value, "__dlpack__"):
            operands[name], given[name] = _operand(name, value), None
    for name in _SCALARS:
        if is_traced(given[name]):
            operands[name], given[name] = as_jax(name, given[name]), None
    for name, sides in SIDES.items():
        if isinstance(pair := given[name], (list, tuple)) and len(pair) == 2:
            operands |= {side: x for side, x in zip(sides, pair, strict=True) if is_traced(x)}
            given[name] = tuple(None if is_traced(x) else x for x in pair)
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
    options = _hashable(recipe.options, recipe.check(operands).problem.out.dtype.name)
    return Recipe(options), _varying_alike(operands)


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
    option = OPTIONS[name]
    takes_lists = option.takes_numbers or option.kind in (*INTEGER_ARRAYS, Kind.INDICES)
    if isinstance(value, (list, tuple)) and takes_lists:
        return jnp.asarray(value) if has_tracers(value) else as_jax(name, checks.copied(value))
    array = borrow(name, value)
    if option.kind == Kind.SCORES and isinstance(value, np.ndarray):  # JAX has no zero strides.
        value = value[tuple(map(slice, array.form.without_repeats().shape))]
    return as_jax(name, value)


def _seed(seed: Any, has_traced_operands: bool) -> Any:
    """An int, a traced integer, or two words drawn from a key."""
    if seed is None:
        if has_traced_operands:
            raise seed_needed()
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
    changes: dict[str, Any] = {"layout": str(options.layout), "out_dtype": out_dtype}
    for name in (*names_of(Kind.NUMBER), *SIDES):
        if (value := getattr(options, name)) is not None:
            changes[name] = checks.window(value) if name in SIDES else number(name, value)
    return options._replace(**changes)
