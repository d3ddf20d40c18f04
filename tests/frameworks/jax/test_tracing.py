"""Asking whether JAX is tracing."""

import pytest
from frameworks.jax.oracle import jax
from support import random_qkv

import anyattn
from anyattn._frameworks.jax import tracing


def test_compiling_is_told_from_eager_transformations():
    seen = []

    def ask(x):
        seen.append(tracing.is_compiling())
        return x

    for run in (ask, jax.jit(ask), jax.grad(ask), jax.checkpoint(jax.grad(ask))):
        run(1.0)
    assert seen == [False, True, False, True]


def test_no_primitive_is_bound_outside_transformations(monkeypatch):
    monkeypatch.setattr("jax.ad_checkpoint.checkpoint_name", None)
    assert not tracing.is_compiling()


def test_a_list_that_holds_itself():
    lengths = [1]
    lengths.append(lengths)
    assert not tracing.has_tracers(lengths)
    with pytest.raises(anyattn.InputError, match="kv_lengths"):
        anyattn.attention(*random_qkv(3, 5), kv_lengths=lengths)
    assert jax.jit(lambda x: tracing.has_tracers([lengths, ([x],)]))(1.0)
