"""Gives fused passes their place in JAX's autodiff, which knows only tangents and transposes.

A pass comes with an `exact` twin in JAX's own operations, from which its own derivatives are taken.
Every function here maps arrays by name to arrays by name.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from anyattn._frameworks.jax import primitive
from anyattn._frameworks.jax.arrays import mapped_size
from anyattn._frameworks.jax.operands import Operands

Pass = Callable[[Operands], Operands]


@dataclass(frozen=True, eq=False, repr=False)
class Linear:
    """A pass that is linear in some of its operands. Reverse mode runs only its transpose."""

    operands: tuple[str, ...]
    results: tuple[str, ...]
    forms: tuple[tuple[tuple[int, ...], Any], ...]
    """Each result's shape and dtype."""
    fused: Pass
    exact: Pass
    transposed: Callable[[Operands, Operands], Operands]
    """Takes the other operands and some results' cotangents, and gives the linear operands'."""

    def __repr__(self) -> str:
        return f"({', '.join(self.operands)}) -> ({', '.join(self.results)})"

    def __call__(self, operands: Operands) -> Operands:
        results = _PRIMITIVE.bind(*map(operands.get, self.operands), task=self)
        return dict(zip(self.results, results, strict=True))

    def named(self, values: Any) -> Operands:
        return dict(zip(self.operands, values, strict=True))


def differentiable(fused: Pass, exact: Pass) -> Pass:
    def with_tangents(primals: tuple[Operands], tangents: tuple[Operands]) -> Any:
        return run(*primals), tangents_of(exact, *primals, moving(*tangents))

    run: Any = jax.custom_jvp(fused)
    run.defjvp(with_tangents, symbolic_zeros=True)
    return run  # type: ignore[no-any-return]


def moving(tangents: Operands) -> Operands:
    """Those that are not known to be zero."""
    return {
        name: jnp.asarray(it)
        for name, it in tangents.items()
        if not isinstance(it, (SymbolicZero, ad.Zero)) and jax.typeof(it).dtype != jax.dtypes.float0
    }


def tangents_of(function: Pass, primals: Operands, tangents: Operands) -> Operands:
    moved = {name: primals[name] for name in tangents}
    found: Operands = jax.jvp(lambda it: function(primals | it), (moved,), (tangents,))[1]
    return found


def _run(*operands: Any, task: Linear) -> list[Any]:
    return [*map(task.fused(task.named(operands)).get, task.results)]


def _with_tangents(primals: Any, tangents: Any, *, task: Linear) -> tuple[Any, list[Any]]:
    found = tangents_of(task.exact, task.named(primals), moving(task.named(tangents)))
    return _PRIMITIVE.bind(*primals, task=task), [*map(found.get, task.results)]


def _transpose(cotangents: Any, *operands: Any, task: Linear) -> list[Any]:
    known = {name: x for name, x in task.named(operands).items() if not ad.is_undefined_primal(x)}
    upstream = moving(dict(zip(task.results, cotangents, strict=True)))
    found = task.transposed(known, upstream) if upstream else {}
    return [None if name in known else found.get(name) for name in task.operands]


def _mapped(operands: Any, axes: Any, *, task: Linear) -> tuple[Any, list[int]]:
    size = mapped_size(operands, axes)
    axis_of = task.named(axes)

    def transposed(known: Operands, upstream: Operands) -> Operands:
        found = jax.vmap(task.transposed, ({n: axis_of[n] for n in known}, 0))(known, upstream)
        return {
            name: x.sum(0) if axis_of[name] is None else jnp.moveaxis(x, 0, axis_of[name])
            for name, x in found.items()
        }

    mapped = replace(
        task,
        forms=tuple(((size, *shape), dtype) for shape, dtype in task.forms),
        fused=jax.vmap(task.fused, (axis_of,)),
        exact=jax.vmap(task.exact, (axis_of,)),
        transposed=transposed,
    )
    return _PRIMITIVE.bind(*operands, task=mapped), [0] * len(task.results)


_PRIMITIVE = Primitive("anyattn_tangents")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_abstract_eval(primitive.abstract)
_PRIMITIVE.def_impl(_run)
mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(_run))
batching.primitive_batchers[_PRIMITIVE] = _mapped
ad.primitive_jvps[_PRIMITIVE] = _with_tangents
ad.primitive_transposes[_PRIMITIVE] = _transpose
