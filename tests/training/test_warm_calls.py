"""A structure that has been seen trains without Python's validation, at any shape."""

import pytest
from training.oracle import assert_gradients, gradients, qkv, torch

import anyattn
from anyattn._call import training


def forbid_validation(monkeypatch):
    monkeypatch.setattr(training, "prepare_call", None)


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("rank", [2, 3, 4])
def test_new_shapes(rank, layout, return_lse, monkeypatch):
    def check(queries, keys):
        tensors = qkv(queries, keys, batch=2, heads=4, kv_heads=2)
        tensors = [x.transpose(1, 2) if layout == "bshd" else x for x in tensors]
        tensors = [x[(0,) * (4 - rank)].detach().requires_grad_() for x in tensors]
        if rank == 2 and layout == "bshd":
            tensors = [torch.randn(n, 8, requires_grad=True) for n in (queries, keys, keys)]
        assert_gradients(*tensors, causal=True, layout=layout, return_lse=return_lse)

    check(5, 9)
    forbid_validation(monkeypatch)
    for queries, keys in [(1, 1), (17, 40), (70, 33)]:
        check(queries, keys)


@pytest.mark.parametrize(("queries", "keys"), [(0, 4), (4, 0)])
def test_nothing_to_attend(queries, keys):
    for lengths in [(5, 9), (queries, keys)]:
        call = dict(zip("qkv", qkv(*lengths), strict=True))
        found = gradients(anyattn.attention(**call), call)
    assert not any(gradient.any() for gradient in found.values())


def test_a_refusal_is_worded_and_leaves_inference_wary_of_gradients():
    q, k, v = qkv(5, 9)
    anyattn.attention(q, k, v, kv_lengths=torch.tensor([9]))
    with pytest.raises(anyattn.InputError, match="kv_lengths must lie from 0 to 9"):
        anyattn.attention(q, k, v, kv_lengths=torch.tensor([10]))
    anyattn.attention(q.detach(), k.detach(), v.detach())
    assert anyattn.attention(q.detach(), k, v.detach()).requires_grad


def test_a_lazily_negated_upstream_gradient():
    tensors, upstream = qkv(5, 9), torch.randn(1, 1, 5, 8)
    out = anyattn.attention(*tensors)
    expected = torch.autograd.grad(out, tensors, -upstream, retain_graph=True)
    assert all(map(torch.equal, torch.autograd.grad(out, tensors, upstream._neg_view()), expected))


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("name", ["k_scale", "bias"])
def test_a_number_that_is_not_finite_is_refused_as_in_inference(name, value):
    anyattn.attention(*qkv(5, 9), **{name: 2.0})
    with pytest.raises(anyattn.InputError, match=f"{name} must be a finite number"):
        anyattn.attention(*qkv(5, 9), **{name: value})
