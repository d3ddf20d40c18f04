"""Attention in JAX's own operations, one block of queries at a time, for JAX to differentiate.

Lengths and offsets may be traced, so every block meets all the keys.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from anyattn._call.dense_block import AXES, BY_KEY, DenseBlock, Positions, with_four_axes
from anyattn._core.dtypes import FLOAT64
from anyattn._frameworks.jax.arrays import NAMESPACE
from anyattn._frameworks.jax.operands import SIDES, Operands, Recipe
from anyattn._frameworks.jax.products import product
from anyattn._problem.options import FUNCTIONS, OPTIONS, Arguments, Kind, names_of

FEWEST_ROWS, SCORES = 32, 1 << 20
_ARRAYS = [name for name in AXES if name in OPTIONS]


@partial(jax.jit, static_argnums=0)
def attend(recipe: Recipe, operands: Operands) -> Operands:
    """`out` and `lse`, of which only the derivatives count."""
    rank, layout = operands["q"].ndim, recipe.options.layout
    # Positions and dropout's hash need 64 bits, whatever the program's own setting.
    with jax.enable_x64(True):
        call = _call_of(recipe, operands)
        batch, heads, queries, _ = call.q.shape
        fitting = SCORES // max(batch * heads * call.k.shape[2], 1)
        rows = max(min(max(fitting, FEWEST_ROWS), queries), 1)
        block = jax.checkpoint(lambda first: _attend_rows(call, first + jnp.arange(rows)))
        if call.q.size:
            parts = jax.lax.map(block, jnp.arange(0, queries, rows))
            out, lse = (
                jnp.moveaxis(it, 0, 2).reshape(batch, heads, -1, it.shape[-1])[:, :, :queries]
                for it in parts
            )
        else:
            out, lse = (
                jnp.zeros_like(call.q, shape=(batch, heads, queries, n))
                for n in (call.v.shape[3], 1)
            )
    out, first = with_four_axes("out", out, rank, layout), (0,) * (4 - rank)
    return {"out": out[first].astype(recipe.options.out_dtype), "lse": lse[first][..., 0]}


def _call_of(recipe: Recipe, operands: Operands) -> Arguments:
    """With four axes in each array of floats, as `DenseBlock` takes them."""
    given = recipe.options._asdict() | {n: x for n, x in operands.items() if n in OPTIONS}
    rank, wide = given["q"].ndim, jnp.promote_types(given["q"].dtype, jnp.float32)
    for name in _ARRAYS:
        if given[name] is not None:
            array = with_four_axes(name, jnp.asarray(given[name]), rank, given["layout"])
            is_mask = OPTIONS[name].kind == Kind.SCORES
            given[name] = array if is_mask else array.astype(wide)
    for name in ("scale", "softcap"):
        given[name] = given[name] if given[name] is None else jnp.asarray(given[name], wide)
    for name, sides in SIDES.items():
        given[name] = given[name] and tuple(map(operands.get, sides, given[name]))
    for name in FUNCTIONS:
        if function := given[name]:
            tables = map(_table, map(operands.get, recipe.tables(name)), function.expression.tables)
            given[name] = function._replace(tables=tuple(tables))
    if (seed := given["seed"]) is not None:
        seed = jnp.uint64(seed % 2**64) if isinstance(seed, int) else seed
        given["seed"] = (
            jax.lax.bitcast_convert_type(seed, jnp.int64) if seed.ndim else seed.astype(jnp.int64)
        )
    return Arguments(**given)


def _table(table: Any, type: Any) -> Any:
    if type.dtype == FLOAT64 and table.dtype == jnp.uint32:  # It has travelled as words.
        pairs = table.reshape(*table.shape[:-1], table.shape[-1] // 2, 2)
        return jax.lax.bitcast_convert_type(pairs, jnp.float64)
    return table


def _attend_rows(call: Arguments, rows: Any) -> tuple[Any, Any]:
    """Indices have 32 bits, since JAX transposes a lookup later, when it may have no others."""
    at, cut = _positions(call, rows), {}
    for name in _ARRAYS:
        array = getattr(call, name)
        if array is None or AXES[name] == BY_KEY:
            continue
        if name in names_of(Kind.SCORES, Kind.PER_HEAD):
            cut[name] = array[tuple(map(_index, at[:4], array.shape))] if array.size else None
        else:
            cut[name] = array[:, :, _index(rows, array.shape[2]).ravel()]
    return DenseBlock(NAMESPACE, product, None, call._replace(**cut), at).attend()


def _index(positions: Any, length: int) -> Any:
    if length == 1:  # The axis stays broadcast.
        return jnp.zeros((1,) * positions.ndim, jnp.int32)
    return jnp.clip(positions, 0, length - 1).astype(jnp.int32)


def _positions(call: Arguments, rows: Any) -> Positions:
    """Of these rows of q. Packed ones may belong to several sequences, and rows past q to none."""
    (batch, heads, queries, _), keys = call.q.shape, call.k.shape[2]
    b, h, _, j = jnp.ix_(*map(jnp.arange, (batch, heads, 1, keys)))
    i = rows[None, None, :, None]
    if call.cu_seqlens_q is not None:
        of_q, of_k = (jnp.asarray(it, jnp.int64) for it in (call.cu_seqlens_q, call.cu_seqlens_k))
        b = jnp.searchsorted(of_q[1:-1], i, side="right", method="compare_all").astype(jnp.int64)
        i, j, queries, keys = i - of_q[b], j - of_k[b], jnp.diff(of_q)[b], jnp.diff(of_k)[b]

    def of_entry(given: Any, otherwise: Any) -> Any:
        if given is None:
            return jnp.asarray(otherwise)
        return jnp.take(jnp.asarray(given, jnp.int64).ravel(), b, mode="clip")

    queries, keys = of_entry(call.q_lengths, queries), of_entry(call.kv_lengths, keys)
    return Positions(b, h, i, j, of_entry(call.q_offset, keys - queries), queries, keys)
