import importlib
import itertools
import sys

import numpy as np
import pytest
from optional import require

import anyattn

torch = require("torch")
ours = anyattn.integrations.torch.scaled_dot_product_attention
theirs = torch.nn.functional.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def core_calls(monkeypatch):
    def record(q, k, v, **options):
        calls.append((q, k, v, options["mask"]))
        return anyattn.attention(q, k, v, **options)

    calls = []
    for module in ("_function", "_broadcasting"):
        monkeypatch.setattr(f"anyattn.integrations.torch.{module}.attention", record)
    return calls


def tensors(q_axes=(2, 4), k_axes=(2, 4), v_axes=None, grad=False):
    shapes = ((*q_axes, 25, 8), (*k_axes, 67, 8), (*(k_axes if v_axes is None else v_axes), 67, 8))
    return [torch.randn(shape, requires_grad=grad) for shape in shapes]


def assert_like_pytorch(*inputs, function=ours, **options):
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    out, exact = function(*inputs, **options), theirs(*wide, **options).float()
    torch.testing.assert_close(out, exact)
    if trained := [x for x in inputs if x.requires_grad]:
        upstream = torch.randn_like(out)
        gradients = [torch.autograd.grad(each, trained, upstream) for each in (out, exact)]
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("seed", range(60))
def test_any_leading_axes_broadcast(seed):
    rng = np.random.default_rng(seed)
    full = rng.integers(1, 4, seed % 5).tolist()

    def within(shape):
        return [n if rng.random() < 0.7 else 1 for n in shape[rng.choice([0, 0, 1]) :]]

    q, k, v = tensors(within(full), within(full), within(full), grad=seed % 2 == 0)
    if q.dim() > 3 and seed % 3 == 0:
        q = q.transpose(0, 1).contiguous().transpose(0, 1)
    scores = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2])
    assert_like_pytorch(q, k, v, torch.rand(*within(scores), rng.choice([1, 25]), 67) > 0.3)


@pytest.mark.parametrize(
    "axes",
    [
        ((2, 6), (2, 2), (2, 2)),
        ((2, 6), (2, 2), (1, 3)),
        ((6,), (2, 3), (1,)),
        ((2, 3, 4), (2, 3, 2), (2, 3, 2)),
        ((2, 3, 4), (1, 3, 2), (2, 1, 4)),
    ],
)
def test_grouped_heads_with_top_left_causality(axes):
    assert_like_pytorch(*tensors(*axes, grad=True), is_causal=True, enable_gqa=True, scale=0.2)


@pytest.mark.parametrize(
    ("k_axes", "mask_axes", "calls"),
    [((3, 2, 4), (3, 1, 1), 1), ((3, 2, 1), (1, 1, 4), 1), ((3, 1, 4), (1, 2, 1), 2)],
)
def test_nothing_is_copied(core_calls, k_axes, mask_axes, calls):
    inputs = [*tensors((3, 2, 4), k_axes), torch.rand(*mask_axes, 25, 67) > 0.3]
    assert_like_pytorch(*inputs)
    assert len(core_calls) == calls
    for call in core_calls:
        for passed, given in zip(call, inputs, strict=True):
            assert passed.untyped_storage().data_ptr() == given.untyped_storage().data_ptr()


@pytest.mark.parametrize("axes", [(0, 2), (2, 0, 3), (2, 3, 0)])
def test_empty_batches(axes):
    assert ours(*tensors(axes, (1,))).shape == (*axes, 25, 8)


def test_a_floating_mask_has_gradients():
    assert_like_pytorch(
        *tensors((2, 3, 4), (4,), grad=True), torch.randn(3, 1, 1, 67).requires_grad_()
    )


def test_a_mask_combines_with_is_causal():
    inputs, mask = tensors(), torch.rand(67) > 0.3
    expected = theirs(*inputs, mask.expand(25, 67).tril())
    torch.testing.assert_close(ours(*inputs, mask, is_causal=True), expected)


@pytest.mark.parametrize("corner", ["causal_upper_left", "causal_lower_right"])
def test_causal_biases(corner):
    inputs, bias = tensors(), getattr(require("torch.nn.attention.bias"), corner)(25, 67)
    torch.testing.assert_close(ours(*inputs, bias), theirs(*inputs, bias))


def once_warm(*inputs, **options):
    attend = require("anyattn.integrations.torch._function").attend_if_warm
    attend(*inputs, **options)
    return attend(*inputs, **options)


def test_a_warm_call_turns_down_a_query_whose_twin_has_strided_rows():
    """`empty_like` puts the shorter of two axes with a stride of 1 innermost."""
    q, (k, v) = torch.randn(1, 2, 20).unfold(2, 16, 1), torch.randn(2, 1, 2, 9, 16)
    assert once_warm(q, k, v) is None
    torch.testing.assert_close(ours(q, k, v), theirs(q.contiguous(), k, v))


def test_a_warm_call_of_a_switch_keeps_the_meaning_and_the_checks():
    (q, k, v), mask = tensors(k_axes=(2, 2)), torch.rand(25, 67) > 0.3
    for options in ({"is_causal": True}, {"attn_mask": mask, "scale": 0.1}, {}):
        exact = theirs(q.double(), k.double(), v.double(), enable_gqa=True, **options)
        torch.testing.assert_close(once_warm(q, k, v, enable_gqa=True, **options), exact.float())
    assert once_warm(q, k, v) is None
    for others in ((k.half(), v.half()), (k[:1], v[:1]), (k, v[:, :1]), (k, v.requires_grad_())):
        assert once_warm(q, *others, enable_gqa=True) is None


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_the_result_is_laid_out_as_pytorchs(order):
    """Models call `view` on it."""
    q, k, v = tensors()
    q = torch.empty_permuted(q.shape, order).copy_(q)
    for *inputs, options in (
        (q, k, v, {}),
        (q[:, :, :9], k, v, {}),
        (q[:1].expand_as(q), k, v, {}),
        (q[:, :1].expand_as(q), k, v, {}),
        (q, k[:, :2], v[:, :2], {"enable_gqa": True}),
        (q, k[:, :1], v[:, :1], {}),
        (q, k[:1], v[:1], {}),
        (q[0], k[0], v[0], {}),
        (q, k, v[..., :3], {}),
        (q, k.mT.contiguous().mT, v, {}),
        (q, k, v, {"dropout_p": 0.5}),
        *((q, k, v, torch.randn((2, 4, 25, 67)[-rank:]), {}) for rank in (2, 3, 4)),
        (q, k, v, torch.randn(25, 67, requires_grad=True), {}),
    ):
        expected = theirs(*inputs, **options)
        assert ours(*inputs, **options).stride() == expected.stride()
        if (out := once_warm(*inputs, **options)) is not None:
            torch.testing.assert_close(out, expected, check_stride=True)
    assert once_warm(q, k, v) is not None
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert ours(q, k, v).stride() == theirs(q, k, v).stride()
        assert once_warm(q, k, v) is None
    assert_like_pytorch(q.requires_grad_(), k, v, torch.rand(25, 67) > 0.3)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3)])
def test_the_layout_holds_in_one_graph(order):
    q, k, v = tensors()
    q = torch.empty_permuted(q.shape, order).copy_(q)
    out = torch.compile(ours, backend="eager", fullgraph=True)(q, k, v)
    torch.testing.assert_close(out, theirs(q, k, v), check_stride=True)


def test_jagged_tensors():
    parts = [torch.randn(n, 2, 8, requires_grad=True) for n in (3, 30)]
    x = torch.nested.as_nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    out = ours(x, x, x, is_causal=True)
    assert out.shape == x.shape
    dense = [part.transpose(0, 1) for part in parts]
    expected = torch.cat([theirs(y, y, y, is_causal=True) for y in dense], 1)
    torch.testing.assert_close(out.values(), expected)
    gradients = [torch.autograd.grad(each.sum(), parts) for each in (out.values(), expected)]
    torch.testing.assert_close(*gradients)
    with pytest.raises(anyattn.UnsupportedError, match="no attn_mask"):
        ours(x, x, x, torch.ones(1, 1))


def test_dropout_follows_the_seed_and_differs_between_batch_entries():
    q, k, v = (x.expand(2, 2, 2, -1, -1) for x in tensors((), ()))
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(ours(q, k, v, dropout_p=0.5))
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])
    assert len(results[0].flatten(0, 2).unique(dim=0)) == 8


def test_autocast():
    q, k, v = tensors()
    with torch.autocast("cpu", torch.bfloat16):
        out = ours(q, k.bfloat16(), v)
    assert torch.equal(out, ours(q.bfloat16(), k.bfloat16(), v.bfloat16()))


def test_compiles_into_one_graph():
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    inputs = tensors((2, 3, 4), (3, 1), grad=True)
    assert_like_pytorch(*inputs, torch.rand(2, 1, 1, 1, 67) > 0.3, function=compiled)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"query": np.ones((2, 8))}, "query must be a PyTorch tensor"),
        ({"attn_mask": [True]}, "attn_mask must be a PyTorch tensor"),
        ({"query": torch.ones(8)}, "at least 2 axes"),
        ({"query": torch.ones(3, 8), "enable_gqa": True}, "at least 3 axes"),
        ({"query": torch.ones(2, 8, 3, 8)}, "need enable_gqa"),
        ({"query": torch.ones(6, 3, 8), "enable_gqa": True}, "must each divide"),
        ({"query": torch.ones(3, 8), "attn_mask": torch.ones(3, 1, 1)}, "attn_mask must broad"),
        ({"attn_mask": torch.ones(5, 2, 4, 25, 67)}, "mask must broadcast"),
        ({"key": torch.ones(2, 4, 67, 8, dtype=torch.int8)}, "one floating dtype"),
        ({"value": torch.ones(2, 4, 66, 8)}, "same length"),
        ({"is_causal": "yes"}, "is_causal"),
        ({"dropout_p": 2}, "dropout_p"),
    ],
)
def test_bad_input(changes, cause):
    with pytest.raises(anyattn.InputError, match=cause):
        ours(**dict(zip(("query", "key", "value"), tensors(), strict=True)) | changes)


@pytest.mark.parametrize("name", ["torch", "flash_attn"])
def test_says_what_to_install(monkeypatch, name):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delattr(anyattn.integrations, "_tensors")
    for module in (name, "_tensors"):
        monkeypatch.delitem(sys.modules, f"anyattn.integrations.{module}", raising=False)
    with pytest.raises(ImportError, match=r"anyattn\[torch\]"):
        importlib.import_module(f"anyattn.integrations.{name}")
