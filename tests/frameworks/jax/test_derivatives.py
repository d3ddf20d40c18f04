"""Forward mode and second derivatives, against PyTorch's of the dense float64 oracle."""

from functools import partial

import numpy as np
import pytest
from frameworks.jax.oracle import assert_close, jax, jnp
from optional import require

import anyattn
from anyattn import UnsupportedError
from anyattn._frameworks.jax import blockwise

torch = require("torch")
d = require("training.derivatives")


def loss_of(results):
    return sum(jnp.sin(x).sum() for x in results)


def tangents(f, x, t):
    return jax.jvp(f, (x,), (t,))


def reverse_over_reverse(f, x, t):
    def penalty(x):
        return sum(jnp.square(it).sum() for it in jax.grad(lambda x: loss_of(f(x)))(x).values())

    return jax.grad(penalty)(x)


def reverse_over_forward(f, x, t):
    return jax.grad(lambda x, t: sum(map(loss_of, tangents(f, x, t))), (0, 1))(x, t)


def forward_over_forward(f, x, t):
    return jax.jvp(lambda x: tangents(f, x, jax.tree.map(jnp.cos, x))[1], (x,), (t,))[1]


def function_of(options):
    def results(leaves):
        leaves = dict(leaves)
        more = options(leaves.pop("table")) if callable(options) else options
        out, lse = d.ours(**leaves, **{name: as_jax(x) for name, x in more.items()})
        return out, jnp.where(jnp.isfinite(lse), lse, 0)

    return results


def as_jax(value):
    return jnp.asarray(value.numpy()) if isinstance(value, torch.Tensor) else value


def check(how, leaves, options, tolerance=2e-5, wrap=jax.jit):
    """Each way here has a namesake that is written in PyTorch."""
    leaves = dict(sorted(leaves.items()))  # JAX's order.
    both = leaves, {name: d.normal(*x.shape) for name, x in leaves.items()}
    expected = getattr(d, how.__name__)(d.function_of(d.exact, options), *both)
    found = wrap(partial(how, function_of(options)))(*jax.tree.map(as_jax, both))
    assert_close(found, [x.detach().numpy() for x in d.flat(expected)], tolerance)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(blockwise, "SCORES", 1)


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function])
def test_tangents_of_q_k_and_v_are_fused(wrap, monkeypatch):
    monkeypatch.setattr(blockwise, "attend", None)
    check(tangents, d.tensors(33, 70), {"causal": True, "q_lengths": [33, 4]}, wrap=wrap)


def test_every_option():
    def options(table):
        return {
            "score_mod": lambda s, b, h, i, j: s * table[h, i - j + 40] + 0.1 * b,
            "mask_mod": lambda b, h, i, j: (i + j + b) % 7 != 0,
            "mask": mask,
            "window": (20, 3),
            "softcap": 3.0,
            "q_lengths": [33, 20],
            "kv_lengths": [40, 21],
            "k_scale": 0.5,
            "dropout_p": 0.3,
            "seed": 2**63 + 5,
            "backend": "reference",
        }

    mask = torch.rand(2, 1, 33, 40) < 0.8
    leaves = {"bias": d.normal(4, 1, 40), "sinks": d.normal(4), "table": d.normal(4, 73)}
    leaves |= {"scale": d.normal(), "alibi_slopes": d.normal(4) / 10}
    check(reverse_over_forward, d.tensors(33, 40) | leaves, options)


def test_float64_and_forward_over_forward():
    with jax.enable_x64(True):
        leaves = {name: x[0].transpose(0, 1) for name, x in d.tensors(32, 31).items()}
        check(forward_over_forward, leaves, {"layout": "bshd", "backend": "reference"}, 1e-11)


def test_packed_sequences():
    leaves = {name: x[0].transpose(0, 1) for name, x in d.tensors(40, 41).items()}
    bounds = {"cu_seqlens_q": [0, 17, 17, 20, 40], "cu_seqlens_k": [0, 20, 25, 25, 41]}
    options = bounds | {"causal": True, "dropout_p": 0.2, "seed": 1, "backend": "reference"}
    check(tangents, leaves | {"bias": d.normal(4, 1, 20, 20)}, options)


def test_nan_stays_in_its_packed_sequence():
    x = {name: as_jax(it[0].transpose(0, 1)) for name, it in d.tensors(8, 8).items()}
    options = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), (0, 4, 8))
    f = function_of(options | {"causal": True, "backend": "reference"})
    penalty = jax.jit(partial(reverse_over_reverse, f))
    spoiled = x | {"k": x["k"].at[6].set(np.nan), "v": x["v"].at[7].set(np.inf)}
    clean, found = penalty(x, None), penalty(spoiled, None)
    for name in x:
        assert np.array_equal(found[name][:4], clean[name][:4])
        assert np.isnan(found[name][7]).all()


def test_traced_options_and_a_key_give_the_blocks_the_kernels_weights():
    """The result is linear in v. A tangent for the bias keeps this one from the jvp kernel."""
    q, k, v = map(as_jax, d.tensors(9, 12).values())
    table = anyattn.table(np.linspace(0, 1, 12))

    @jax.jit
    def both(**traced):
        def attend(v, bias):
            return anyattn.attention(
                q, k, v, bias=bias, score_mod=lambda s, b, h, i, j: s * table[j], **traced
            )

        return jax.jvp(attend, (v, jnp.zeros(12)), (v, jnp.zeros(12)))

    assert_close(*both(seed=jax.random.key(0), dropout_p=0.4, causal=True, window=(5, 5)))


def test_a_penalty_on_two_devices():
    def attend(x):
        return (anyattn.attention(**x),)

    x, mesh = jax.tree.map(as_jax, d.tensors(3, 4)), jax.sharding.Mesh(jax.devices("cpu"), "batch")
    sharded = jax.shard_map(attend, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))
    found = jax.jit(partial(reverse_over_reverse, sharded))(x, None)
    wide = {name: torch.tensor(np.asarray(it, np.float64)) for name, it in x.items()}
    expected = d.reverse_over_reverse(lambda x: d.exact(**x)[:1], wide, None)
    assert_close(found, [it.numpy() for it in expected], 2e-5)


def test_a_hessian():
    x = d.tensors(2, 3, batch=1, heads=2, kv_heads=1)
    q, k, v = map(as_jax, x.values())
    found = jax.jit(jax.hessian(lambda k: anyattn.attention(q, k, v).sum()))(k)
    expected = torch.func.hessian(lambda k: d.exact(**x | {"k": k})[0].sum())(x["k"])
    assert_close(found, expected.numpy())


def test_memory_is_linear():
    length = 1 << 15
    x = dict.fromkeys("qkv", jax.ShapeDtypeStruct((length, 8), jnp.float32))
    compiled = jax.jit(partial(reverse_over_reverse, function_of({}))).lower(x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4000 * length


def test_an_option_without_a_derivative_is_named():
    q = jnp.ones((2, 8))
    with pytest.raises(UnsupportedError, match="softcap is being differentiated"):
        jax.jvp(lambda cap: anyattn.attention(q, q, q, softcap=cap), (2.0,), (1.0,))
