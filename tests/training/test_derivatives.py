"""Forward mode, second derivatives and beyond. Most cases share the float64 kernels of one call."""

import math
from unittest import mock

import numpy as np
import pytest
from conformance.test_every_operator import GROUPS, by_row
from optional import require
from training import derivatives as d
from training.derivatives import assert_derivative, flat, func, normal, tensors
from training.oracle import assert_near
from training.test_functions import OPERATIONS

import anyattn
from anyattn import Tiles, UnsupportedError

torch = require("torch")

from torch.autograd import forward_ad  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from anyattn._call import tangents  # noqa: E402
from anyattn._call.dense_block import DenseBlock  # noqa: E402
from anyattn._frameworks.torch import blockwise, operators  # noqa: E402
from anyattn._frameworks.torch.operands import convert  # noqa: E402
from anyattn._frameworks.torch.passes import UPSTREAM, Pass  # noqa: E402
from anyattn._problem.options import COMPUTED_WITH  # noqa: E402

SECOND = [
    d.forward_over_reverse,
    d.reverse_over_reverse,
    d.reverse_over_forward,
    d.forward_over_forward,
]
NO_KERNELS = {"backend": "reference"}
DROPOUT = {"dropout_p": 0.3, "seed": 2**63 + 5}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blockwise, "ROWS", 8)
    monkeypatch.setattr(blockwise, "SCORES_ON_HOST", 1)


@pytest.fixture
def only_kernels(monkeypatch):
    monkeypatch.setattr(blockwise, "run", None)


def every_option(queries, keys):
    """The tensors that have derivatives, and a function of the table that gives the rest."""
    leaves = {
        "bias": normal(4, 1, keys),
        "sinks": normal(4),
        "alibi_slopes": normal(2, 4) / 10,
        "table": normal(4, queries + keys),
    }
    options = DROPOUT | {
        "mask": torch.rand(2, 1, queries, keys) < 0.8,
        "mask_mod": lambda b, h, i, j: (i + j + b) % 7 != 0,
        "window": (12, 3),
        "softcap": 3.0,
        "q_lengths": [queries, queries // 2],
        "kv_lengths": [keys, keys // 3],
        "q_scale": normal(2, 4, queries, 1),
        "k_scale": normal(2, 2, keys, 1),
        "v_scale": normal(8),
    }

    def with_table(table):
        def score_mod(s, b, h, i, j):
            return s * torch.sigmoid(table[h, i - j + keys]) + 0.1 * s * s

        return options | {"score_mod": score_mod}

    return leaves, with_table


def test_no_option_is_left_out():
    """A block would ignore an option that it has not been taught."""
    leaves, with_table = every_option(1, 1)
    elsewhere = {"scale", "causal", "q_offset", "cu_seqlens_q", "cu_seqlens_k", "return_lse"}
    refused = {"block_table", "kv_indices"}
    assert {*leaves, *with_table(None)} | elsewhere | refused >= set(COMPUTED_WITH)


# The fused kernel.


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (3, 127), (16, 128), (17, 129), (150, 300)])
def test_the_kernel_around_its_tiles(queries, keys, only_kernels):
    leaves = tensors(queries, keys, dtype=torch.float32)
    for options in ({}, {"causal": True, "q_offset": -2}, {"tiles": Tiles(5, None)}):
        assert_derivative(d.tangents, leaves, options, slack=1)


@pytest.mark.parametrize("moving", ["k", "v"])
def test_the_kernel_with_one_tangent(moving, only_kernels):
    given = tensors(20, 140)
    assert_derivative(d.tangents, {moving: given.pop(moving)}, given | DROPOUT)


def test_the_kernel_with_every_option(only_kernels):
    others, with_table = every_option(40, 150)
    options = with_table(others.pop("table")) | others
    assert_derivative(d.tangents, tensors(40, 150), options)


def test_the_kernel_in_16_bits_with_odd_sizes_and_strides(only_kernels):
    leaves = tensors(33, 50, size=19, value_size=35, dtype=torch.bfloat16)
    leaves = {name: x.transpose(1, 2) for name, x in leaves.items()}

    def strided(f, x, t):
        return d.tangents(f, x, {name: it.mT.contiguous().mT for name, it in t.items()})

    assert_derivative(strided, leaves, {"layout": "bshd", "causal": True}, slack=1)


def test_one_kernel_gives_the_results_and_their_tangents(only_kernels):
    x, t = tensors(40, 150, dtype=torch.float32), tensors(40, 150, dtype=torch.float32)
    f = d.function_of(d.ours, {})
    with (
        mock.patch.object(operators, "forward", None),
        mock.patch.object(tangents, "jvp", wraps=tangents.jvp) as launches,
    ):
        results = d.tangents(f, x, t)
    assert launches.call_count == 1
    assert all(map(torch.equal, results[0], f(x)))


def test_a_mean_flow_step_is_all_fused(only_kernels):
    def step(f, x, t):
        def loss(x):
            (out, _), (tangent, _) = d.tangents(f, x, t)
            return (out - tangent.detach()).square().sum()

        return func.grad(loss)(x)

    assert_derivative(step, tensors(20, 30), {"causal": True})


# Block by block.


@pytest.mark.parametrize("how", [d.tangents, *SECOND])
def test_every_option(how, small_blocks):
    leaves, with_table = every_option(17, 24)
    assert_derivative(how, tensors(17, 24) | leaves, with_table, slack=100)


@pytest.mark.parametrize(("queries", "keys"), [(0, 3), (3, 0), (1, 1), (127, 9), (129, 140)])
def test_sizes_around_a_block(queries, keys, monkeypatch):
    monkeypatch.setattr(blockwise, "SCORES_ON_HOST", 128 * 2 * 140)
    for how in (d.forward_over_reverse, d.reverse_over_forward):
        assert_derivative(how, tensors(queries, keys), {"causal": True})


def test_packed_sequences(small_blocks):
    leaves = {name: x[0].transpose(0, 1) for name, x in tensors(30, 41).items()}
    bounds = {"cu_seqlens_q": [0, 17, 17, 20, 30], "cu_seqlens_k": [0, 20, 25, 25, 41]}
    assert_derivative(d.reverse_over_forward, leaves, bounds | DROPOUT | {"causal": True})
    biased = leaves | {"bias": normal(4, 1, 17, 20)}
    assert_derivative(d.reverse_over_reverse, biased, bounds | NO_KERNELS)


@pytest.mark.parametrize(("first", "layout"), [((0,), "bhsd"), ((0,), "bshd"), ((0, 0), "bshd")])
def test_fewer_axes(first, layout):
    leaves = {name: x[first] for name, x in tensors(4, 4, heads=3, kv_heads=3).items()}
    assert_derivative(d.reverse_over_forward, leaves, {"layout": layout, "causal": True})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_narrower_types(dtype):
    assert_derivative(d.forward_over_reverse, tensors(20, 30, dtype=dtype), NO_KERNELS)


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_operation(name):
    options = {"score_mod": lambda s, *_: OPERATIONS[name](s), **NO_KERNELS}
    assert_derivative(d.reverse_over_reverse, tensors(5, 9), options, slack=1000)


@pytest.mark.parametrize("group", GROUPS)
def test_blocks_compute_what_the_kernels_do(group):
    """The tangent of v is the identity, so the result's holds the weights."""
    operators, values = GROUPS[group]
    values = anyattn.table(np.resize(values[abs(values.astype(float)) < 100], 8))
    q, k, v = normal(len(operators), 8, 8), normal(len(operators), 8, 8), torch.eye(8).double()

    def score_mod(s, b, h, i, j):
        return s + np.tanh(by_row(operators, 1, h, values[i], values[j]).astype(np.float64) / 9)

    def attend(v):
        return anyattn.attention(q, k, v.expand_as(k), score_mod=score_mod, backend="reference")

    torch.testing.assert_close(*func.jvp(attend, (v,), (v,)), rtol=1e-5, atol=1e-7, equal_nan=True)


def test_a_learned_scale():
    for how in (d.tangents, d.forward_over_reverse, d.reverse_over_reverse):
        assert_derivative(how, tensors(5, 9) | {"scale": normal()}, NO_KERNELS, slack=100)


@pytest.mark.parametrize(
    "q_scale", [0.7, torch.full((4, 1, 1), 0.7).bfloat16()], ids=["number", "bfloat16"]
)
def test_a_tensor_for_scale_is_not_rounded_to_the_type_of_q_scale(q_scale):
    options = {"scale": torch.tensor(0.3), "q_scale": q_scale, **NO_KERNELS}
    assert_derivative(d.tangents, tensors(5, 9), options)


def test_learned_vectors():
    def options(table):
        return {
            "score_mod": lambda s, b, h, i, j: s * (table[i] - table[j].detach()).square().sum(-1),
            **NO_KERNELS,
        }

    leaves = tensors(5, 9) | {"table": normal(9, 3)}
    assert_derivative(d.forward_over_reverse, leaves, options, slack=100)


@pytest.mark.parametrize("name", ["softplus", "logsigmoid"])
def test_a_smooth_function_of_a_table_that_starts_at_zero(name):
    q, k, v = normal(3, 5, 4)
    gain = getattr(torch.nn.functional, name)

    def ours(t):
        return anyattn.attention(q, k, v, score_mod=lambda s, b, h, i, j: s * gain(t[j])).sum()

    def dense(t):
        return ((q @ k.T / 2 * gain(t)).softmax(-1) @ v).sum()

    zeros = torch.zeros(5, dtype=torch.float64)
    found, exact = (torch.autograd.functional.hessian(f, zeros) for f in (ours, dense))
    torch.testing.assert_close(found, exact)


def test_third_derivatives():
    def third(f, x, t):
        return func.jvp(lambda x: d.reverse_over_forward(f, x, t), (x,), (t,))[1]

    assert_derivative(third, tensors(5, 9), {"causal": True}, slack=100)


def test_gradcheck_and_gradgradcheck():
    leaves = tensors(3, 5, batch=1, heads=2, kv_heads=1) | {"bias": normal(2, 1, 5)}
    options = DROPOUT | {"causal": True, "mask": torch.rand(3, 5) < 0.7}
    inputs = [x.requires_grad_() for x in leaves.values()]

    def f(*values):
        return d.function_of(d.ours, options)(zip(leaves, values, strict=True))

    assert torch.autograd.gradcheck(f, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(f, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_dual_tensors_give_a_hessian_vector_product():
    def with_duals(f, x, t):
        with forward_ad.dual_level():
            duals = {n: forward_ad.make_dual(x[n].detach().requires_grad_(), t[n]) for n in x}
            gradients = torch.autograd.grad(d.loss_of(f(duals)), [*duals.values()])
            return [forward_ad.unpack_dual(it).tangent for it in gradients]

    assert_derivative(with_duals, tensors(5, 9), {"causal": True})


def test_one_tensor_as_q_k_and_v():
    def shared(f, x, t):
        return d.reverse_over_reverse(lambda x: f(dict.fromkeys("qkv", x["q"])), x, t)

    assert_derivative(shared, {"q": normal(2, 5, 8)}, {})


def test_a_penalty_inside_a_checkpoint_and_under_autocast():
    def checkpointed(f, x, t):
        def gradient(q):
            loss = d.loss_of(f(x | {"q": q}))
            with torch.autocast("cpu"):
                return torch.autograd.grad(loss, q, create_graph=True)[0]

        q = x["q"].detach().requires_grad_()
        return torch.autograd.grad(checkpoint(gradient, q, use_reentrant=False).square().sum(), q)

    assert_derivative(checkpointed, tensors(5, 9, dtype=torch.float32), {})


@pytest.mark.parametrize("how", [d.tangents, *SECOND[:3]])
def test_padding_may_be_nan(how):
    options = {"q_lengths": [4, 2], "kv_lengths": [9, 3]}
    clean = tensors(5, 9), tensors(5, 9)
    spoiled = [{name: x.clone() for name, x in each.items()} for each in clean]
    for each in spoiled:
        each["q"][1, :, 2:] = each["k"][1, :, 3:] = each["v"][1, :, 3:] = math.nan
    f = d.function_of(d.ours, options)
    assert all(map(torch.equal, flat(how(f, *clean)), flat(how(f, *spoiled))))


@pytest.mark.parametrize("how", SECOND)
@pytest.mark.parametrize(
    "options",
    [
        {"mask_mod": lambda b, h, i, j: (i // 4 == j // 4) & (j <= i)},
        {"score_mod": lambda s, b, h, i, j: torch.where(i // 4 == j // 4, s, -math.inf)},
    ],
    ids=["mask_mod", "score_mod"],
)
def test_nan_stays_in_its_document(how, options):
    x, t = tensors(8, 8), tensors(8, 8)
    f = d.function_of(d.ours, options | NO_KERNELS)
    clean = flat(how(f, x, t))
    x["k"][0, :, 6] = x["v"][0, :, 7] = x["q"][1, :, 5] = t["k"][1, :, 4] = math.nan
    for found, expected in zip(flat(how(f, x, t)), clean, strict=True):
        assert torch.equal(found[:, :, :4], expected[:, :, :4])
        assert found[1, :, 7].isnan().all()


def test_a_nan_tangent_reaches_only_the_rows_that_see_it():
    x, t = tensors(20, 20), tensors(20, 20)
    t["v"][0, :, 7], t["k"][1, :, 9] = math.nan, math.nan
    is_nan = d.tangents(d.function_of(d.ours, {"causal": True}), x, t)[1][0].isnan()
    expected = torch.arange(20) >= torch.tensor([[7], [9]])
    assert torch.equal(is_nan, expected[:, None, :, None].expand_as(is_nan))


def test_a_branch_that_is_not_taken_spoils_nothing():
    def careless(s, b, h, i, j):
        return torch.where(s > 0.5, torch.sqrt(s) * torch.log(s), s) + torch.log(i - j + 1.0) * s

    def careful(s, b, h, i, j):
        x = s.clamp(min=0.5)
        return torch.where(s > 0.5, x.sqrt() * x.log(), s) + torch.log(abs(i - j) + 1.0) * s

    x, t = tensors(9, 9), tensors(9, 9)
    found, expected = (
        flat(
            d.forward_over_reverse(
                d.function_of(f, {"causal": True, "score_mod": mod, **NO_KERNELS}), x, t
            )
        )
        for f, mod in ((d.ours, careless), (d.exact, careful))
    )
    for pair in zip(found, expected, strict=True):
        assert_near("product", *pair, 1e-6)


def test_no_block_grows_with_the_queries():
    sizes, attend = [], DenseBlock.attend

    def measured(block):
        sizes.append(math.prod(block.call.q.shape[:3]) * block.call.k.shape[2])
        return attend(block)

    x = tensors(3000, 3000, batch=1, heads=1, kv_heads=1)
    with mock.patch.object(DenseBlock, "attend", measured):
        d.reverse_over_reverse(d.function_of(d.ours, {"window": (10, 0)}), x, x)
    assert max(sizes) == blockwise.ROWS * (blockwise.ROWS + 10)


def test_what_is_refused_names_its_cause():
    x = tensors(4, 4)

    def tangent(name, value, attend=anyattn.attention, **options):
        return func.jvp(lambda it: attend(**x | options | {name: it}), (value,), (value,))

    for name in ("softcap", "v_scale"):
        with pytest.raises(UnsupportedError, match=f"^{name} "):
            tangent(name, torch.tensor(2.0))
    with pytest.raises(UnsupportedError, match="kv_indices"):
        tangent("q", x["q"], kv_indices=torch.tensor([0, 1]))
    with pytest.raises(UnsupportedError, match="quantised"):
        tangent("q", x["q"], k=x["k"].to(torch.int8))
    with pytest.raises(UnsupportedError, match="out cannot be used"):
        tangent("q", x["q"], out=torch.empty_like(x["q"]))
    with pytest.raises(UnsupportedError, match="cannot record"):
        torch.fx.experimental.proxy_tensor.make_fx(lambda q: tangent("q", q))(x["q"])
    graph = torch.fx.experimental.proxy_tensor.make_fx(lambda q: anyattn.attention(q, q, q))(x["q"])
    with pytest.raises(UnsupportedError, match="cannot take dual tensors"), forward_ad.dual_level():
        graph(forward_ad.make_dual(x["q"], x["q"]))


@pytest.mark.parametrize("how", [d.tangents, d.forward_over_reverse])
def test_transforms_around_an_exported_program(how):
    class Model(torch.nn.Module):
        def forward(self, x):
            return d.function_of(d.ours, {"causal": True})(x)

    x, t = tensors(5, 9), tensors(5, 9)
    program, exact = (
        torch.export.export(Model(), (x,)).module(),
        d.function_of(d.exact, {"causal": True}),
    )
    torch.testing.assert_close(how(program, x, t), how(exact, x, t))
    stacks = {name: torch.stack((x[name], t[name])) for name in x}
    torch.testing.assert_close(torch.vmap(program)(stacks)[0][1], exact(t)[0])
    torch.testing.assert_close(func.functionalize(program)(x), exact(x))


@pytest.mark.parametrize("extras", [{}, {"bias": 0}], ids=["plain", "with operands"])
def test_batched_gradients(extras):
    x = tensors(2, 3, batch=1, heads=2, kv_heads=1) | {name: normal(2, 3) for name in extras}
    functional, values = torch.autograd.functional, tuple(x.values())

    def derivatives(attend):
        def f(*values):
            return attend(**dict(zip(x, values, strict=True)))

        def loss(*values):
            return f(*values).square().sum()

        q = values[0].detach().requires_grad_()
        rows = functional.jacobian(lambda q: f(q, *values[1:]), q, True, vectorize=True)
        return (
            functional.jacobian(f, values, vectorize=True),
            functional.jacobian(f, values, vectorize=True, strategy="forward-mode"),
            functional.hessian(loss, values, vectorize=True),
            torch.autograd.grad(rows.square().sum(), q),
        )

    def exact(q, k, v, bias=0):
        return (q @ k.mT / math.sqrt(q.shape[-1]) + bias).softmax(-1) @ v

    torch.testing.assert_close(derivatives(anyattn.attention), derivatives(exact))


def test_blocks_on_a_gpu_give_what_they_do_on_the_cpu(gpu):
    """Only the block-by-block pass, so that no kernel is compiled."""
    leaves, with_table = every_option(5, 9)
    table = leaves.pop("table")
    given = tensors(5, 9, dtype=torch.float32) | leaves | with_table(table) | {"v_scale": 0.5}

    def tangents_on(device):
        moved = {n: x.float().to(device) if n in (*leaves, *"qkv") else x for n, x in given.items()}
        work, named = Pass.of(convert(moved | {"mask": given["mask"].to(device)}), UPSTREAM)
        work, directions = work.along({name: named[name] for name in (*"qkv", *work.tables)})
        return [it.cpu() for it in blockwise.run(work, named | directions)]

    assert all(map(torch.equal, tangents_on("cuda"), tangents_on("cpu")))
