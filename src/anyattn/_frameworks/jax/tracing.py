"""Tells whether JAX is tracing, whatever kind of arrays a call has, without importing JAX."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

from anyattn._core.errors import InputError
from anyattn._problem.options import FUNCTIONS, PLACES, Arguments

_FUNCTION_PLACES = [PLACES[name] for name in FUNCTIONS]


def is_compiling() -> bool:
    """Whether this runs inside `jit` or the like, even if no argument is traced."""
    jax = sys.modules.get("jax")
    if jax is None or type(_trace_finder()(())).__name__ == "EvalTrace":
        return False
    from jax.ad_checkpoint import checkpoint_name

    # Unlike other primitives, this one starts no device when it runs eagerly.
    return isinstance(checkpoint_name(0, "anyattn"), jax.core.Tracer)


@cache
def _trace_finder() -> Any:
    from jax.extend.core import find_top_trace

    return find_top_trace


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
    has_function = False
    for place in _FUNCTION_PLACES:
        has_function = has_function or arguments[place] is not None
    kind: Any = type(arguments.q)
    if not _is_jax_type(kind):
        return has_function and is_compiling()
    arrays = [value for value in values if isinstance(value, jax.Array)]
    is_on_one_cpu = all(getattr(array.device, "platform", None) == "cpu" for array in arrays)
    return has_function or isinstance(arguments.seed, jax.Array) or not is_on_one_cpu


@cache
def _is_jax_type(kind: type) -> bool:
    """Asking `jax.Array` about an instance runs Python code, on every call."""
    return issubclass(kind, sys.modules["jax"].Array)


def has_tracers(value: Any) -> bool:
    """Looks through lists and tuples at any depth. Each is opened once, so it may hold itself."""
    tracer, unread, opened = sys.modules["jax"].core.Tracer, [value], set()
    for each in unread:
        if isinstance(each, (list, tuple)):
            if id(each) not in opened:
                opened.add(id(each))
                unread += each
        elif isinstance(each, tracer):
            return True
    return False
