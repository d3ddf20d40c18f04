"""`attention` and its ragged forms under jit, grad, vmap, scan and checkpoint."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from frameworks.jax.oracle import (
    FROM_COMPILED_CODE,
    SIZES,
    assert_close,
    assert_slopes,
    exact_loss,
    jax,
    jnp,
    weighted,
)
from support import exact_attention, normal, random_mask, random_qkv

import anyattn
from anyattn import InputError, UnsupportedError
from anyattn._backends.cpu.execution import CpuPlan

attention = partial(anyattn.attention, return_lse=True)


def qkv(queries=29, keys=70, **sizes):
    return dict(zip("qkv", random_qkv(queries, keys, **SIZES | sizes), strict=True))


def learned_options():
    return qkv() | {
        "bias": normal((4, 29, 70)),
        "mask": random_mask((2, 1, 1, 70), "float32"),
        "sinks": normal(4),
        "scale": np.array(0.4, np.float32),
    }


def test_every_option_may_be_traced():
    call = learned_options() | {
        "causal": True,
        "window": (20, None),
        "q_offset": np.array([5, -3]),
        "kv_lengths": [70, 9],
        "softcap": 4.0,
        "alibi_slopes": normal(4) / 20,
        "k_scale": normal((2, 1, 1)),
        "v_scale": 0.5,
    }
    assert_close(jax.jit(attention)(**call), exact_attention(**call))


def test_kv_indices_may_be_traced_and_mapped():
    call = qkv(queries=2) | {"kv_indices": np.int32([[[[3, 69, -1]]], [[[0, 5, 5]]]])}
    for function in (jax.jit(attention), jax.vmap(attention)):
        assert_close(function(**call), exact_attention(**call))


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, lambda function: function])
def test_gradients(wrap):
    arrays, options = learned_options(), {"causal": True, "kv_lengths": np.array([70, 20])}
    options["q_lengths"] = np.array([29, 20])
    gradients = jax.grad(wrap(lambda x: weighted(attention(**x, **options))))(arrays)
    assert gradients.keys() == arrays.keys()
    assert_slopes(gradients, exact_loss(**options), arrays)


def test_a_scale_of_zero_has_its_gradient_and_q_may_be_numpy():
    arrays = qkv() | {"scale": np.array(0, np.float32)}
    gradient = jax.grad(lambda x: weighted(attention(**arrays | {"scale": x})))(arrays["scale"])
    assert_slopes({"scale": gradient}, exact_loss(), arrays)


def test_a_gradient_through_lse_alone():
    arrays = qkv()
    gradients = jax.grad(lambda x: weighted(attention(**arrays | x)[1]))({"k": arrays["k"]})
    assert_slopes(gradients, lambda x: weighted(exact_attention(**x)[1]), arrays)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2e-2), ("float64", 1e-7)])
def test_other_dtypes(dtype, tolerance):
    arrays = qkv(dtype=dtype)
    with jax.enable_x64(dtype == "float64"):
        gradients = jax.jit(jax.grad(lambda x: weighted(attention(**x))))(arrays)
    assert_slopes(gradients, exact_loss(), arrays, tolerance)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_empty_lengths(queries, keys):
    arrays = qkv(queries, keys)
    loss, gradients = jax.jit(jax.value_and_grad(lambda x: weighted(attention(**x))))(arrays)
    assert loss == 0
    assert_close(gradients, jax.tree.map(np.zeros_like, arrays))


@pytest.fixture
def runs(monkeypatch):
    """The addresses of q, k, v and the result in each forward pass."""

    def run(plan, inputs, out, *rest):
        seen.append([array.address for array in (*inputs[:3], out)])
        original(plan, inputs, out, *rest)

    seen, original = [], CpuPlan.run
    monkeypatch.setattr(CpuPlan, "run", run)
    return seen


@pytest.mark.parametrize("wrap", [jax.jit, jax.vmap, lambda function: function])
def test_nothing_is_copied(wrap, runs):
    arrays = [jnp.asarray(x) for x in qkv().values()]
    out = wrap(anyattn.attention)(*arrays).block_until_ready()
    assert runs == [[x.unsafe_buffer_pointer() for x in (*arrays, out)]]


@pytest.mark.parametrize(
    ("entry", "axes", "passes"),
    [
        (np.s_[0], {"q": 0, "k": 0, "v": 0, "kv_lengths": 0}, 1),
        (np.s_[:1], {"q": 2, "bias": 1}, 1),
        (np.s_[0, 0], {"k": 0, "v": 1}, 1),
        (np.s_[:], {"q": 0, "k": 3, "kv_lengths": 0}, 3),
        (np.s_[0], {"scale": 0}, 3),
    ],
)
def test_vmap_is_a_loop_with_gradients(entry, axes, passes, runs):
    def variations(name, x):
        return np.stack([x, x // 2, x // 3] if name == "kv_lengths" else [x, -x, x / 2], axes[name])

    def exact(arrays):
        each = [arrays | {n: np.take(arrays[n], i, at) for n, at in axes.items()} for i in range(3)]
        return [np.stack(x) for x in zip(*(exact_attention(**x) for x in each), strict=True)]

    arrays = {name: x[entry] for name, x in qkv().items()} | {"bias": normal((29, 70))}
    arrays |= {"scale": np.array(0.3, np.float32), "kv_lengths": np.array(61)}
    arrays |= {name: variations(name, arrays[name]) for name in axes}
    mapped = jax.vmap(lambda x: attention(**x), [{name: axes.get(name) for name in arrays}])
    assert_close(mapped(arrays), exact(arrays))
    assert len(runs) == passes
    floats = {name: x for name, x in arrays.items() if name != "kv_lengths"}
    gradients = jax.grad(lambda x: weighted(mapped(arrays | x)))(floats)
    assert_slopes(gradients, lambda x: weighted(exact(x)), arrays)


def test_nested_vmaps_and_gradients_for_each_example():
    def loss(q, k, v):
        return anyattn.attention(q, k, v, layout="bshd").sum()

    q, k, v = qkv(kv_heads=4).values()
    each = jax.jit(jax.vmap(jax.vmap(jax.grad(loss, (0, 1, 2)), 1, 1)))
    whole = jax.grad(lambda *x: anyattn.attention(*x).sum(), (0, 1, 2))(q, k, v)
    assert_close(each(*(x.swapaxes(1, 2) for x in (q, k, v))), [x.swapaxes(1, 2) for x in whole])


def test_scan_over_checkpointed_layers():
    def exact(arrays):
        x = arrays["q"]
        for k, left in zip(arrays["k"], lefts, strict=True):
            x = x + exact_attention(x, k, k, window=(left, 0))[0]
        return weighted(x)

    def loss(arrays):
        def layer(x, own):
            return x + anyattn.attention(x, own[0], own[0], window=(own[1], 0)), None

        return weighted(jax.lax.scan(jax.checkpoint(layer), arrays["q"], (arrays["k"], lefts))[0])

    q, k, v = qkv().values()
    arrays, lefts = {"q": q, "k": np.stack([k, v])}, np.array([7, 50])
    assert_slopes(jax.jit(jax.grad(loss))(arrays), exact, arrays)


def test_varlen_with_traced_bounds():
    def exact(x):
        parts = [
            exact_attention(**{n: x[n][a:b] for n in "qkv"}, causal=True, layout="bshd")[0]
            for a, b in pairwise(bounds)
        ]
        return weighted(np.concatenate(parts))

    def loss(x, bounds):
        return weighted(anyattn.varlen_attention(*map(x.get, "qkv"), bounds, bounds, causal=True))

    arrays = {name: x[0].swapaxes(0, 1) for name, x in qkv(70).items()}
    differentiate = jax.jit(jax.grad(loss))
    for bounds in (np.array([0, 3, 3, 70]), np.array([0, 40, 65, 70])):
        assert_slopes(differentiate(arrays, bounds), exact, arrays)
    with pytest.raises(FROM_COMPILED_CODE, match="cu_seqlens_q must end with q's 70"):
        jax.block_until_ready(differentiate(arrays, np.array([0, 3, 3, 900])))


def test_merge_with_empty_rows():
    def loss(x):
        keeps = np.arange(70) < np.array([0, 30])[:, None, None, None]
        parts = [attention(**x, mask=mask & rows) for mask in (keeps, ~keeps)]
        outs, lses = zip(*parts, strict=True)
        return weighted(anyattn.merge([out.swapaxes(1, 2) for out in outs], lses))

    def exact(x):
        out, lse = exact_attention(**x, mask=rows)
        return weighted((out.swapaxes(1, 2), lse))

    arrays, rows = qkv(), np.arange(29)[:, None] > 0
    assert_slopes(jax.jit(jax.grad(loss))(arrays), exact, arrays)


def test_pages():
    q, k, v = qkv(1, 32).values()
    pages = [x.swapaxes(1, 2).reshape(4, 16, 2, 8)[::-1] for x in (k, v)]
    table, lengths = np.array([[3, 2], [1, 99]]), np.array([32, 16])
    paged = jax.jit(anyattn.paged_attention)
    assert_close(paged(q, *pages, table, lengths), exact_attention(q, k, v, kv_lengths=lengths)[0])
    with pytest.raises(FROM_COMPILED_CODE, match=r"block_table\[1, 1\] must be"):
        paged(q, *pages, table, lengths + np.array([0, 1])).block_until_ready()
    with pytest.raises(UnsupportedError, match="gradients through pages"):
        jax.grad(lambda q: paged(q, *pages, table, lengths).sum())(q)


def test_dropout_follows_its_seed():
    arrays = qkv()
    dropped = partial(anyattn.attention, **arrays | {"q": jnp.asarray(arrays["q"])}, dropout_p=0.3)
    compiled = jax.jit(lambda seed: dropped(seed=seed))
    np.testing.assert_array_equal(compiled(7), anyattn.attention(**arrays, dropout_p=0.3, seed=7))
    key = jax.random.key(0)
    first, second = dropped(seed=key), dropped(seed=jax.random.key(1))
    assert not np.allclose(first, second)
    np.testing.assert_array_equal(compiled(jax.random.key_data(key)), first)
    each = jax.vmap(lambda seed: dropped(seed=seed))(np.array([7, 7]))
    np.testing.assert_array_equal(each, [compiled(7)] * 2)
    assert not np.allclose(dropped(), dropped())
    # The loss is linear in v, so this holds only if both passes drop the same weights.
    loss, gradient = jax.value_and_grad(lambda v: weighted(dropped(v=v, seed=key)))(arrays["v"])
    np.testing.assert_allclose(np.vdot(gradient, arrays["v"]), loss, rtol=1e-4)


def test_dropout_never_bakes_in_a_seed():
    q, k, v = map(jnp.asarray, qkv().values())
    for call in (
        jax.jit(lambda _: anyattn.attention(q, k, v, dropout_p=0.1)),
        jax.jit(lambda q: anyattn.attention(q, k, v, dropout_p=0.1)),
        jax.grad(lambda q: anyattn.attention(q, k, v, dropout_p=0.1).sum()),
    ):
        with pytest.raises(InputError, match="needs a seed"):
            call(q)


@pytest.mark.parametrize("length", [-1, 71, 2**31 - 1])
def test_bad_lengths_are_found_when_the_call_runs(length):
    arrays, lengths = qkv(), np.array([70, length])
    with pytest.raises(FROM_COMPILED_CODE, match="kv_lengths must lie from 0 to 70"):
        jax.block_until_ready(jax.jit(attention)(**arrays, kv_lengths=lengths))
    with pytest.raises(InputError, match="kv_lengths must lie from 0 to 70"):
        jax.grad(lambda x: attention(**x, kv_lengths=lengths)[0].sum())(arrays)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": np.ones((3, 3), bool)}, InputError, "mask must broadcast"),
        ({"kv_lengths": np.array([1, 2**32 + 1])}, InputError, "kv_lengths has integers beyond"),
        ({"kv_lengths": [1, 2, 3]}, InputError, "kv_lengths must be one integer or one for each"),
        ({"sinks": ["a"]}, InputError, "sinks must hold numbers"),
        ({"v": [1.0]}, InputError, "v must be a NumPy array"),
        ({"window": 3}, InputError, "window must be"),
        ({"scale": "1"}, InputError, "scale must be a finite number"),
        ({"dropout_p": 0.1, "seed": 1.5}, InputError, "seed must be"),
        ({"out_dtype": "float64"}, InputError, "jax_enable_x64"),
        ({"out": np.empty((2, 4, 29, 8), np.float32)}, UnsupportedError, "out cannot be used"),
    ],
)
def test_bad_arguments_are_found_while_tracing(options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda x: attention(**x | options), qkv())


def test_refused_derivatives():
    q, k, v = qkv().values()

    def loss(q, **options):
        return anyattn.attention(q, k, v, **options).sum()

    for name, value in {"softcap": 3.0, "v_scale": 2.0}.items():
        with pytest.raises(UnsupportedError, match=f"{name} is being differentiated"):
            jax.grad(lambda x: loss(q, **x))({name: value})


def test_other_platforms_are_refused():
    with pytest.raises(UnsupportedError, match="platform tpu"):
        jax.jit(attention).trace(**qkv()).lower(lowering_platforms=("tpu",))


def test_two_devices():
    def plain(q, bias):
        return anyattn.attention(q, q, q, bias=bias)

    def gradients(function, q):
        return jax.jit(jax.grad(lambda *x: weighted(function(*x)), (0, 1)))(q, bias)

    q, bias = qkv()["q"], normal((29, 29))
    mesh, by_batch = jax.sharding.Mesh(jax.devices("cpu"), "batch"), jax.P("batch")
    by_hand = jax.shard_map(plain, mesh=mesh, in_specs=(by_batch, jax.P()), out_specs=by_batch)
    split = jax.device_put(q, jax.NamedSharding(mesh, by_batch))
    whole = gradients(plain, q)
    for function in (plain, by_hand):
        assert_close(function(split, bias), exact_attention(q, q, q, bias=bias)[0])
        assert_close(gradients(function, split), whole)
    with jax.set_mesh(jax.make_mesh([2], ["batch"], (jax.sharding.AxisType.Explicit,))):
        assert_close(gradients(plain, jax.device_put(q, by_batch)), whole)
    second = jax.device_put(q, jax.devices("cpu")[1])
    assert plain(second, bias).device == second.device
    assert jax.grad(lambda q: plain(q, bias).sum())(second).device == second.device
