"""Sends a call through the primitive, and gives it its gradients."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from anyattn._core.errors import InputError, UnsupportedError
from anyattn._frameworks.jax import primitive
from anyattn._frameworks.jax.operands import Operands, Recipe, split
from anyattn._problem.options import DIFFERENTIABLE, Arguments

_DIFFERENTIABLE = (*DIFFERENTIABLE, "scale")


def attend(arguments: Arguments) -> Any:
    if arguments.out is not None:
        raise UnsupportedError(
            "out cannot be used under a JAX transformation; take the returned array instead"
        )
    # Outside jit, shard_map cannot run a custom_vjp that has symbolic zeros.
    run = _jitted if jax.sharding.get_abstract_mesh().manual_axes else _attention
    results = run(*split(arguments))
    return (results["out"], results["lse"]) if "lse" in results else results["out"]


def _forward(recipe: Recipe, operands: Operands, *, training: bool = False) -> Operands:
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


def _forward_and_save(recipe: Recipe, primals: Operands) -> tuple[Operands, Any]:
    operands = {name: jnp.asarray(primal.value) for name, primal in primals.items()}
    # The names are keys, because what is saved may hold only arrays as values.
    wanted = dict.fromkeys(
        name
        for name, primal in primals.items()
        if primal.perturbed
        and jnp.issubdtype(operands[name].dtype, jnp.floating)
        and name not in recipe.tables("mask_mod")
    )
    for name in wanted:
        if name not in (*_DIFFERENTIABLE, *recipe.tables("score_mod")):
            raise UnsupportedError(
                f"{name} is being differentiated, and only {', '.join(_DIFFERENTIABLE)} and what "
                "score_mod captures have gradients; pass it through jax.lax.stop_gradient"
            )
    factors = None
    if "scale" in wanted:  # The kernels have no gradient for it, so it joins q.
        recipe.check(operands, training=True)
        q, scale = factors = operands["q"], operands["scale"]
        wide = jnp.promote_types(q.dtype, jnp.float32)
        operands |= {"q": q.astype(wide) * scale.astype(wide), "scale": jnp.ones_like(scale)}
    results = _forward(recipe, operands, training=True)
    saved = operands | {"out": results["out"], "stats": results.pop("stats")}
    if not recipe.options.return_lse:
        del results["lse"]
    return results, (saved, wanted, factors)


def _backward(recipe: Recipe, kept: Any, upstream: Operands) -> tuple[Operands]:
    saved, wanted, factors = kept
    given = {f"grad_{name}": x for name, x in upstream.items() if not isinstance(x, SymbolicZero)}
    if "grad_out" not in given:
        given["grad_out"] = jnp.zeros_like(saved["out"])
    names = [name for name in dict.fromkeys(("q", "k", "v", *wanted)) if name != "scale"]
    wide = np.dtype(f"f{saved['stats'].dtype.itemsize}")
    shapes = {name: (saved[name].shape, wide) for name in names}
    sums = primitive.run(primitive.backward, recipe, saved | given, shapes)
    inputs = {name: x for name, x in saved.items() if name not in ("out", "stats")}
    if factors:
        q, scale = inputs["q"], inputs["scale"] = factors
        used = jnp.where(sums["q"] == 0, 0, q.astype(wide))  # Padding may hold NaN.
        sums |= {"q": sums["q"] * scale.astype(wide), "scale": jnp.sum(sums["q"] * used)}
    return (dict.fromkeys(inputs) | {name: _like(inputs[name], sums[name]) for name in wanted},)


def _like(primal: Any, gradient: Any) -> Any:
    """With explicit mesh axes, an array's sharding is part of its type."""
    sharding, gradient = jax.typeof(primal).sharding, gradient.astype(primal.dtype)
    return jax.sharding.reshard(gradient, sharding) if any(sharding.spec) else gradient


_attention = jax.custom_vjp(
    lambda recipe, operands: _forward(recipe, operands), nondiff_argnums=[0]
)
_attention.defvjp(_forward_and_save, _backward, symbolic_zeros=True)
_jitted = jax.jit(_attention, static_argnums=0)
