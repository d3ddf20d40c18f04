"""Checks JAX calls against the dense float64 oracle, and their gradients against its slopes."""

import numpy as np
from optional import require
from support import exact_attention, normal, relative_error

jax = require("jax")
jnp = jax.numpy
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)  # XLA compiles much sooner.

FROM_COMPILED_CODE = (jax.errors.JaxRuntimeError, ValueError)
SIZES = {"batch": 2, "heads": 4, "kv_heads": 2, "head_size": 8}


def assert_close(actual, exact, tolerance=5e-6):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(exact), strict=True):
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        assert ours.shape == theirs.shape
        finite = np.isfinite(theirs)
        np.testing.assert_array_equal(ours[~finite], theirs[~finite])
        assert relative_error(ours[finite], theirs[finite]) <= tolerance


def weighted(results):
    """A loss that gives every finite element of every result its own weight."""
    return sum(
        _weighted(np, x) if isinstance(x, np.ndarray) else _weighted_in_jax(x)
        for x in jax.tree.leaves(results)
    )


def _weighted(xp, x):
    return (xp.where(xp.isfinite(x), x, 0) * normal(x.shape, seed=9)).sum()


_weighted_in_jax = jax.jit(lambda x: _weighted(jnp, x))


def assert_slopes(gradients, exact_loss, arrays, tolerance=2e-5):
    """Each gradient gives the exact loss's slope along random directions."""
    step = 1e-6
    for name, gradient in gradients.items():
        assert (gradient.shape, gradient.dtype) == (arrays[name].shape, arrays[name].dtype), name
        gradient, start = np.asarray(gradient, np.float64), np.asarray(arrays[name], np.float64)
        for seed in (1, 2):
            way = normal(gradient.shape, "float64", (seed, 11))
            up, down = (exact_loss(arrays | {name: start + by * way}) for by in (step, -step))
            error = abs((up - down) / (2 * step) - (gradient * way).sum())
            assert error <= tolerance * np.linalg.norm(gradient), name


def exact_loss(**options):
    return lambda arrays: weighted(exact_attention(**arrays, **options))
