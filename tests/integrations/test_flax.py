"""Ours beside Flax's own attention, alone and in its layers."""

import numpy as np
import pytest
from frameworks.jax.oracle import assert_close, jax, jnp, weighted
from optional import require
from support import normal, random_mask

import anyattn
from anyattn import InputError, UnsupportedError

linen, nnx = require("flax.linen"), require("flax.nnx")
ours = anyattn.integrations.flax.dot_product_attention

T, S, KEY = 19, 8, jax.random.key(0)
X = normal((2, T, 32))
CAUSAL = np.tril(np.ones((1, 1, T, T), np.float32))


def inputs(*batch):
    """q, k, v and a bias, with GQA; and a floating mask in which some rows see no key."""
    shapes = (*batch, T, 4, 8), (*batch, S, 2, 8), (*batch, S, 2, 8), (4, 1, S)
    mask = random_mask((*batch[:1], *[1] * len(batch[1:]), 1, T, S))
    mask = -0.5 * (mask & (np.arange(T) % 5 != 0)[:, None]).astype(np.float32)
    return [normal(shape, seed=seed) for seed, shape in enumerate(shapes)], mask


def flaxs(q, k, v, bias, mask, kept=1):
    weights = linen.dot_product_attention_weights(q, jnp.repeat(k, 2, -2), bias, mask)
    return jnp.einsum("...hqk,...khd->...qhd", weights * kept, jnp.repeat(v, 2, -2))


def with_gradients(function, arrays):
    return jax.jit(jax.grad(lambda x: (weighted(y := function(*x)), y), has_aux=True))(arrays)


@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_results_and_gradients_are_flaxs(batch):
    arrays, mask = inputs(*batch)
    assert_close(
        with_gradients(lambda *x: ours(*x, mask, dropout_rate=0.5, deterministic=True), arrays),
        with_gradients(lambda *x: flaxs(*x, mask), arrays),
    )


@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout_is_flaxs_for_the_pattern_that_it_draws(broadcast):
    arrays, mask = inputs(2, 3)
    options = {"dropout_rate": 0.25, "dropout_rng": KEY, "broadcast_dropout": broadcast}
    # With equal weights and the identity for values, the result is the pattern.
    identity = np.broadcast_to(np.eye(S, dtype=np.float32)[:, None], arrays[2].shape)
    pattern = jax.jit(lambda rng: ours(0 * arrays[0], arrays[1], identity, **options | rng))
    kept = np.asarray(pattern({})).swapaxes(-2, -3) > 0
    assert abs(kept.mean() - 0.75) < 0.1
    assert len(np.unique(kept.reshape(24, -1), axis=0)) == (1 if broadcast else 24)
    assert not np.array_equal(pattern({}), pattern({"dropout_rng": jax.random.PRNGKey(1)}))
    assert_close(
        with_gradients(lambda *x: ours(*x, mask, **options), arrays),
        with_gradients(lambda *x: flaxs(*x, mask, kept / 0.75), arrays),
    )


def test_linen():
    def run(deterministic, **function):
        layer = linen.MultiHeadAttention(4, dropout_rate=0.5, **function)
        options = {"mask": CAUSAL > 0, "deterministic": deterministic, "dropout_rng": KEY}
        return jax.jit(lambda: layer.init_with_output(KEY, X, **options)[0])()

    expected, jaxs = run(True), anyattn.integrations.jax.dot_product_attention
    assert_close([run(True, attention_fn=each) for each in (ours, jaxs)], [expected] * 2)
    assert not np.allclose(run(False, attention_fn=ours), expected, atol=0.1)
    with pytest.raises(UnsupportedError, match=r"no dropout.*integrations\.flax"):
        run(False, attention_fn=jaxs)


def test_nnx():
    @jax.jit(static_argnames=("deterministic", "attention_fn"))
    def run(deterministic, **function):
        layer = nnx.MultiHeadAttention(4, 32, dropout_rate=0.5, rngs=nnx.Rngs(0), **function)
        return layer(X, mask=CAUSAL, deterministic=deterministic, decode=False)

    expected = run(True)
    assert_close(run(True, attention_fn=ours), expected)
    assert not np.allclose(run(False, attention_fn=ours), expected, atol=0.1)


def test_causality_and_types():
    (q, k, v, _), _ = inputs(2)
    assert_close(ours(q, k, v, is_causal=True), flaxs(q, k, v, None, CAUSAL[..., :S]))
    for options, dtype in (
        ({}, "float32"),
        ({"dtype": "bfloat16"}, "bfloat16"),
        ({"dtype": "bfloat16", "force_fp32_for_softmax": True}, "float32"),
        ({"preferred_element_type": "float16"}, "float16"),
    ):
        out = jax.eval_shape(lambda q, options=options: ours(q, k, v, **options), q.astype("f2"))
        assert out.dtype == dtype


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"module": object()}, UnsupportedError, "sow_weights"),
        ({"qk_attn_weights_einsum": jnp.einsum}, UnsupportedError, "qk_attn_weights_einsum"),
        ({"dropout_rate": 0.1}, InputError, "dropout_rng is needed"),
        ({"mask": np.ones((3, 1, T, S))}, InputError, "mask must broadcast"),
        ({"query": normal((2, T, 3, 8))}, InputError, "K divides N"),
        ({"dtype": "int8"}, InputError, "floating dtype"),
    ],
)
def test_refusals(changes, error, cause):
    given = dict(zip(("query", "key", "value", "bias"), inputs(2)[0], strict=True))
    with pytest.raises(error, match=cause):
        ours(**given | changes)
