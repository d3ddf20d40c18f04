"""Tells whether JAX is tracing, whatever kind of arrays a call has, without importing JAX."""

from __future__ import annotations

import sys
from typing import Any

from anyattn._core.errors import InputError
from anyattn._problem.options import Arguments


def is_compiling() -> bool:
    """Whether this runs inside `jit` or the like, even if no argument is traced."""
    jax = sys.modules.get("jax")
    if jax is None:
        return False
    from jax.ad_checkpoint import checkpoint_name

    # Unlike other primitives, this one starts no device when it runs eagerly.
    return isinstance(checkpoint_name(0, "anyattn"), jax.core.Tracer)


def seed_needed() -> InputError:
    return InputError(
        "dropout under a JAX transformation needs a seed, since one drawn now would be used for "
        "every call; pass seed=key, with a new jax.random key or integer for each step"
    )


def check_may_draw() -> None:
    if is_compiling():
        raise seed_needed()


def needs_primitive(arguments: Arguments, values: list[Any]) -> bool:
    """Whether a call with these values cannot simply run on its arrays' memory."""
    jax = sys.modules["jax"]
    if has_tracers(values):
        return True
    if arguments.out is not None:
        return False
    # A function may be written in jax.numpy, or capture traced arrays.
    has_function = arguments.score_mod is not None or arguments.mask_mod is not None
    if not isinstance(arguments.q, jax.Array):
        return has_function and is_compiling()
    arrays = [value for value in values if isinstance(value, jax.Array)]
    is_on_one_cpu = all(getattr(array.device, "platform", None) == "cpu" for array in arrays)
    return has_function or isinstance(arguments.seed, jax.Array) or not is_on_one_cpu


def has_tracers(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(has_tracers, value))
    return isinstance(value, sys.modules["jax"].core.Tracer)
