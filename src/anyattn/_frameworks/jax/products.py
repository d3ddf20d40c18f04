"""The matrix products of a dense block, as a primitive whose derivatives keep to the mask."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from anyattn._call.dense_block import gradient_of_product, masked_product
from anyattn._frameworks.jax.arrays import mapped_size


def product(gives_scores: bool, visible: Any, a: Any, b: Any) -> Any:
    return _PRIMITIVE.bind(visible, a, b, gives_scores=gives_scores)


def _run(*operands: Any, gives_scores: bool) -> Any:
    return masked_product(jnp, gives_scores, *operands)


def _abstract(visible: Any, a: Any, b: Any, *, gives_scores: bool) -> Any:
    return a.update(shape=(*a.shape[:-1], b.shape[-2 if gives_scores else -1]), weak_type=False)


def _transpose(grad: Any, visible: Any, a: Any, b: Any, *, gives_scores: bool) -> Any:
    grad = ad.instantiate_zeros(grad)
    if ad.is_undefined_primal(a):
        return None, gradient_of_product(product, gives_scores, visible, grad, b=b), None
    return None, None, gradient_of_product(product, gives_scores, visible, grad, a=a)


def _mapped(operands: Any, axes: Any, *, gives_scores: bool) -> tuple[Any, int]:
    size = mapped_size(operands, axes)
    stacks = (batching.bdim_at_front(x, at, size) for x, at in zip(operands, axes, strict=True))
    return product(gives_scores, *stacks), 0


_PRIMITIVE = Primitive("anyattn_product")
_PRIMITIVE.def_abstract_eval(_abstract)
_PRIMITIVE.def_impl(_run)
mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(_run, multiple_results=False))
batching.primitive_batchers[_PRIMITIVE] = _mapped
ad.primitive_transposes[_PRIMITIVE] = _transpose
ad.defjvp(
    _PRIMITIVE,
    None,
    lambda move, visible, a, b, gives_scores: product(gives_scores, visible, move, b),
    lambda move, visible, a, b, gives_scores: product(gives_scores, visible, a, move),
)
