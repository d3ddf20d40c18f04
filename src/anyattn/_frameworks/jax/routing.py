"""Sends a call through the primitive, and gives it its derivatives."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from anyattn._call.tangents import is_fused
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._frameworks.jax import blockwise, linear, primitive
from anyattn._frameworks.jax.operands import Operands, Recipe, split
from anyattn._problem.options import DIFFERENTIABLE, Arguments

_DIFFERENTIABLE = (*DIFFERENTIABLE, "scale")


def attend(arguments: Arguments) -> Any:
    if arguments.out is not None:
        raise UnsupportedError(
            "out cannot be used under a JAX transformation; take the returned array instead"
        )
    # Outside jit, shard_map cannot run a custom_jvp that has symbolic zeros.
    run = _jitted if jax.sharding.get_abstract_mesh().manual_axes else _attention
    recipe, operands = split(arguments)
    results = run(recipe, False, operands)
    return (results["out"], results["lse"]) if "lse" in results else results["out"]


def _forward(recipe: Recipe, training: bool, operands: Operands) -> Operands:
    problem = recipe.check(operands, training=training).problem
    shapes = {"out": (problem.out_shape, problem.out.dtype.numpy)}
    if problem.lse_shape:
        shapes["lse"] = (problem.lse_shape, problem.sum_dtype.numpy)
        if training:
            # As bits, or `jax.debug_infs` would stop at the maximum of a row that sees no key.
            shapes["stats"] = ((*problem.lse_shape, 2), np.dtype(f"i{problem.sum_dtype.size}"))
    if jax.dtypes.canonicalize_dtype(problem.out.dtype.numpy) != problem.out.dtype.numpy:
        raise InputError("out_dtype is float64, which JAX has only with jax_enable_x64")
    return primitive.run(primitive.forward, recipe, operands, shapes)


def _with_tangents(
    recipe: Recipe, training: bool, primals: tuple[Operands], tangents: tuple[Operands]
) -> tuple[Operands, Operands]:
    operands = {name: jnp.asarray(x) for name, x in primals[0].items()}
    moves = {
        n: x for n, x in linear.moving(*tangents).items() if n not in recipe.tables("mask_mod")
    }
    for name in moves:
        if name not in (*_DIFFERENTIABLE, *recipe.tables("score_mod")):
            raise UnsupportedError(
                f"{name} is being differentiated, and only {', '.join(_DIFFERENTIABLE)} and what "
                "score_mod captures have gradients; pass it through jax.lax.stop_gradient"
            )
    if "scale" in moves:
        recipe.check(operands, training=True)
        operands, moves = _with_scale_in_q(operands, moves)
    results = _attention(recipe, True, operands)
    found = _tangents(recipe, operands, results, moves)
    found["stats"] = SymbolicZero(jax.typeof(results["stats"]).to_tangent_aval())
    names = [*results] if training else ["out", *["lse"] * recipe.options.return_lse]
    return {name: results[name] for name in names}, {name: found[name] for name in names}


def _with_scale_in_q(operands: Operands, moves: Operands) -> tuple[Operands, Operands]:
    """The kernels have no derivative by the scale."""
    wide, moves = jnp.promote_types(operands["q"].dtype, jnp.float32), dict(moves)
    q, scale = operands["q"].astype(wide), operands["scale"].astype(wide)
    by_scale = jnp.where(jnp.isfinite(q), q, 0) * moves.pop("scale").astype(wide)  # Padding.
    moves["q"] = by_scale + moves["q"].astype(wide) * scale if "q" in moves else by_scale
    one = jnp.ones_like(jax.lax.stop_gradient(operands["scale"]))
    return operands | {"q": q * scale, "scale": one}, moves


def _tangents(recipe: Recipe, operands: Operands, results: Operands, moves: Operands) -> Operands:
    """Of `out` and `lse`. Under `jax.grad` only their transpose runs: the backward kernel."""
    forms = {name: (results[name].shape, results[name].dtype) for name in ("out", "lse")}
    if not moves:
        return {name: jnp.zeros_like(results[name]) for name in forms}
    names, moving = tuple(operands), tuple(moves)

    def by_blocks(given: Operands) -> Operands:
        return dict(blockwise.attend(recipe, {name: given[name] for name in names}))

    def exact(given: Operands) -> Operands:
        return linear.tangents_of(by_blocks, given, {n: given[f"grad_{n}"] for n in moving})

    def fused(given: Operands) -> Operands:
        if not is_fused(moving, recipe.options.backend, "cpu"):
            return exact(given)
        return primitive.run(primitive.jvp, recipe, given, forms)

    def exact_backward(given: Operands) -> Operands:
        found, pull = jax.vjp(lambda it: by_blocks(given | it), {n: given[n] for n in moving})
        return dict(*pull({n: given.get(f"grad_{n}", jnp.zeros_like(x)) for n, x in found.items()}))

    def transposed(known: Operands, upstream: Operands) -> Operands:
        given = {f"grad_{name}": x for name, x in upstream.items()}
        backward = linear.differentiable(partial(_backward, recipe, moving), exact_backward)
        return {f"grad_{name}": x for name, x in backward(known | given).items()}

    given = operands | {"out": results["out"], "stats": results["stats"]}
    given |= {f"grad_{name}": x for name, x in moves.items()}
    task = linear.Linear(
        tuple(given), tuple(forms), tuple(forms.values()), fused, exact, transposed
    )
    return task(given)


def _backward(recipe: Recipe, wanted: tuple[str, ...], given: Operands) -> Operands:
    if "grad_out" not in given:
        given = given | {"grad_out": jnp.zeros_like(given["out"])}
    wide = np.dtype(f"f{given['stats'].dtype.itemsize}")
    shapes = {name: (given[name].shape, wide) for name in ("q", "k", "v", *wanted)}
    sums = primitive.run(primitive.backward, recipe, given, shapes)
    return {name: _like(given[name], sums[name]) for name in wanted}


def _like(primal: Any, gradient: Any) -> Any:
    """With explicit mesh axes, an array's sharding is part of its type."""
    sharding, gradient = jax.typeof(primal).sharding, gradient.astype(primal.dtype)
    return jax.sharding.reshard(gradient, sharding) if any(sharding.spec) else gradient


_attention = jax.custom_jvp(_forward, nondiff_argnums=(0, 1))
_attention.defjvp(_with_tangents, symbolic_zeros=True)
_jitted = jax.jit(_attention, static_argnums=(0, 1))
