"""Keeps a seed from being drawn while JAX traces, whatever kind of arrays the call has."""

from __future__ import annotations

import sys

from anyattn.errors import InputError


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
