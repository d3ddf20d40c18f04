"""`torch.vmap`, `torch.func` and meta tensors."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
from optional import require
from training import derivatives as d
from training.derivatives import flat, func, normal, tensors
from training.oracle import assert_near

import anyattn
from anyattn import InputError, UnsupportedError, masks

torch = require("torch")

from anyattn._frameworks.torch import operators  # noqa: E402

EXAMPLES = 3


def assert_all_near(found, expected, tolerance=1e-11):
    for number, pair in enumerate(zip(flat(found), flat(expected), strict=True)):
        assert_near(f"result {number}", *pair, tolerance, floor=1)


def one_by_one(f, arrays, axes):
    def example(at):
        return {n: x.select(axes[n], at) if n in axes else x for n, x in arrays.items()}

    return [*map(torch.stack, zip(*(flat(f(example(at))) for at in range(EXAMPLES)), strict=True))]


def stacked(arrays, axes):
    def stack(x, axis):
        if x.is_floating_point():
            return torch.stack([normal(*x.shape) for _ in range(EXAMPLES)], axis)
        return torch.stack([x.roll(at, -1) for at in range(EXAMPLES)], axis)

    return arrays | {name: stack(arrays[name], axis) for name, axis in axes.items()}


def mapped(f, arrays, axes, **options):
    return torch.vmap(f, ({name: axes.get(name) for name in arrays},), **options)(arrays)


def counted_calls():
    return mock.patch.object(operators, "forward", wraps=operators.forward)


def with_table(table):
    return {
        "score_mod": lambda s, b, h, i, j: s * table[b, j] + 0.25 * b * i,
        "mask_mod": lambda b, h, i, j: j != b,
    }


CASES = {
    "all": (lambda: {}, {}, {"q": 0, "k": 2, "v": 4}, 1),
    "shared keys": (lambda: {}, {"causal": True, "kv_lengths": [7, 6]}, {"q": 1}, 1),
    "shared queries": (lambda: {"sinks": normal(4)}, {"layout": "bhsd"}, {"v": 0}, 1),
    "biases": (lambda: {"bias": normal(2, 1, 5, 7)}, {}, {"bias": 2}, 1),
    "padding": (lambda: {"bias": normal(7)}, {}, {"q": 0}, 1),
    "scales": (lambda: {"scale": normal()}, {}, {"scale": 0}, 1),
    "tables": (lambda: {"table": normal(2, 7)}, with_table, {"table": 1}, 1),
    "shared table": (lambda: {"table": normal(2, 7)}, with_table, {"k": 0}, 1),
    "mask that would be copied": (lambda: {"bias": normal(2, 1, 5, 7)}, {}, {"q": 0}, EXAMPLES),
    "dropout": (lambda: {}, {"dropout_p": 0.5, "seed": 3}, {"q": 0}, EXAMPLES),
}


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_for_each_example(case):
    more, options, axes, calls = CASES[case]
    arrays = stacked(tensors(5, 7) | more(), axes)
    ours, exact = (d.function_of(it, options) for it in (d.ours, d.exact))
    with counted_calls() as attention:
        assert_all_near(mapped(ours, arrays, axes), one_by_one(exact, arrays, axes))
    assert attention.call_count == calls
    found = mapped(d.gradient_of(ours), arrays, axes)
    assert_all_near(found, one_by_one(d.gradient_of(exact), arrays, axes))


@pytest.mark.parametrize("case", ["all", "shared table", "dropout"])
@pytest.mark.parametrize("how", [d.tangents, d.reverse_over_reverse, d.forward_over_reverse])
def test_derivatives_of_a_mapped_call(case, how):
    more, options, axes, _ = CASES[case]
    x, t = (stacked(tensors(5, 7) | more(), axes) for _ in range(2))
    ours, exact = (d.function_of(it, options) for it in (d.ours, d.exact))
    found = how(partial(mapped, ours, axes=axes), x, t)
    assert_all_near(found, how(partial(one_by_one, exact, axes=axes), x, t))


def test_integers_and_masks_may_be_mapped():
    arrays = tensors(5, 7) | {"kv_lengths": torch.tensor([7, 2]), "mask": torch.rand(5, 7) < 0.7}
    arrays |= {"ids": torch.tensor([0, 0, 0, 1, 1, 2, 2])}
    axes = {"kv_lengths": 0, "mask": 0, "ids": 0}

    def f(x):
        ids, rest = x["ids"], {name: it for name, it in x.items() if name != "ids"}
        mask_mod = masks.documents(ids, q_offset=0) & masks.prefix_lm(ids[0] + 2, q_offset=0)
        return d.ours(**rest, mask_mod=mask_mod)

    arrays = stacked(arrays, axes)
    assert_all_near(mapped(f, arrays, axes), one_by_one(f, arrays, axes))


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_nested_maps_down_to_one_head(layout):
    q, k, v = tensors(5, 7, kv_heads=4).values()
    attend = partial(anyattn.attention, causal=True, layout=layout)
    with counted_calls() as attention:
        assert_all_near(
            torch.vmap(torch.vmap(attend))(q, k, v), d.exact(q=q, k=k, v=v, causal=True)[0]
        )
    assert attention.call_count == 1
    if layout == "bshd":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    assert_all_near(
        torch.vmap(partial(attend, return_lse=True))(q, k, v), attend(q, k, v, return_lse=True)
    )


def test_packed_sequences_are_mapped():
    arrays = {name: x[0].transpose(0, 1) for name, x in tensors(9, 9).items()}
    options = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), (0, 4, 9))
    ours, exact = (d.gradient_of(d.function_of(it, options)) for it in (d.ours, d.exact))
    arrays = stacked(arrays, {"q": 0})
    assert_all_near(mapped(ours, arrays, {"q": 0}), one_by_one(exact, arrays, {"q": 0}))


@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd, func.hessian])
def test_jacobians(transform):
    x = tensors(2, 3, batch=1, heads=2, kv_heads=1)

    def jacobian(attend):
        return transform(lambda k: attend(**x | {"k": k}, causal=True)[0].sum(-1))(x["k"])

    assert_all_near(jacobian(d.ours), jacobian(d.exact))


def test_an_ordinary_call_has_mapped_gradients():
    x, upstream = tensors(5, 7), normal(EXAMPLES, 2, 4, 5, 8)
    q = x["q"].requires_grad_()

    def gradients(out):
        return torch.vmap(lambda g: torch.autograd.grad(out, q, g, retain_graph=True))(upstream)

    assert_all_near(gradients(d.ours(**x)[0]), gradients(d.exact(**x)[0]))


def test_merge_is_mapped_and_has_tangents():
    def in_halves(x):
        halves = (x | {name: x[name][:, :, it] for name in "kv"} for it in (slice(3), slice(3, 7)))
        return anyattn.merge(*zip(*(d.ours(**it) for it in halves), strict=True))

    x, t = (stacked(tensors(5, 7), {"q": 0}) for _ in range(2))
    found = d.tangents(partial(mapped, in_halves, axes={"q": 0}), x, t)
    assert_all_near(
        found, d.tangents(partial(one_by_one, lambda x: d.exact(**x), axes={"q": 0}), x, t)
    )


def test_dropout_follows_the_randomness_of_vmap():
    q = normal(4, 9, 8).expand(2, -1, -1, -1)
    attend = partial(anyattn.attention, dropout_p=0.5)
    assert torch.equal(*torch.vmap(attend, randomness="same")(q, q, q))
    assert not torch.equal(*torch.vmap(attend, randomness="different")(q, q, q))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(attend)(q, q, q)
    seeded = torch.vmap(lambda q, seed: attend(q, q, q, seed=seed))(q, torch.tensor([5, 6]))
    assert torch.equal(seeded[1], attend(q[1], q[1], q[1], seed=6))


def test_options_need_not_be_tensors():
    x = stacked(tensors(5, 7), {"q": 0})
    options = {"mask": np.tri(5, 7, dtype=bool), "q_offset": np.int64(1), "causal": np.True_}
    f = d.function_of(d.ours, options)
    assert_all_near(mapped(f, x, {"q": 0}), one_by_one(f, x, {"q": 0}))


def test_a_call_without_gradients_may_be_a_constant():
    q, k, v = tensors(5, 7, dtype=torch.float32).values()

    def loss(weight, q):
        return (weight * anyattn.attention(q, k.to(torch.int8), v)).sum()

    assert_all_near(func.grad(loss)(q, q), anyattn.attention(q, k.to(torch.int8), v), 1e-6)
    with pytest.raises(UnsupportedError, match="quantised"):
        func.grad(loss, 1)(q, q)


def test_bad_examples_are_refused():
    q, k, v = stacked(tensors(5, 7), {"q": 0}).values()
    with pytest.raises(InputError, match="same batch size"):
        torch.vmap(lambda q: anyattn.attention(q, k[:1], v[:1]))(q)
    with pytest.raises(InputError, match="mask must broadcast"):
        torch.vmap(lambda q: anyattn.attention(q, k, v, mask=torch.ones(6, 1, 1, 7) > 0))(q)
    with pytest.raises(UnsupportedError, match=r"^softcap .*vmap"):
        torch.vmap(lambda x: anyattn.attention(q[0], k, v, softcap=x))(torch.ones(2))
    with pytest.raises(InputError, match="kv_lengths must hold integers"):
        torch.vmap(lambda q: anyattn.attention(q, k, v, kv_lengths=[1.5, 2]))(q)
    assert torch.vmap(lambda q: anyattn.attention(q, k, v))(q[:0]).shape == (0, 2, 4, 5, 8)


def test_meta_tensors_give_shapes():
    x = tensors(5, 7, value_size=3, dtype=torch.float16) | {"table": normal(2, 7)}
    meta = {name: it.to("meta") for name, it in x.items()}
    f = d.function_of(d.ours, with_table)
    assert [(it.shape, it.dtype, it.is_meta) for it in f(meta)] == [
        ((2, 4, 5, 3), torch.float16, True),
        ((2, 4, 5), torch.float32, True),
    ]
    for how in (d.forward_over_reverse, d.reverse_over_reverse):
        assert [it.shape for it in flat(how(f, meta, meta))] == [it.shape for it in x.values()]
    with pytest.raises(InputError, match="same head size"):
        anyattn.attention(meta["q"], meta["v"], meta["v"])
    with pytest.raises(InputError, match="a table is on device meta"):
        f(x | {"table": meta["table"]})


def test_compiled_transforms_give_the_same():
    def step(x):
        gradient = func.grad(lambda x: anyattn.attention(x, x, x).sum())
        return torch.vmap(gradient)(x), func.jvp(anyattn.attention, (x, x, x), (x, x, x))

    x = normal(2, 4, 5, 8)
    assert_all_near(torch.compile(step, backend="aot_eager")(x), step(x))
