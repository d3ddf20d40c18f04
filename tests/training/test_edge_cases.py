"""Extreme scores, empty rows, and values that are not finite."""

import math

import pytest
from training.oracle import gradients, learned, qkv, torch


def base(queries, keys, size=8, q=1.0, k=1.0):
    """A row of the result is the mean of the visible `j + 1`."""
    v = torch.arange(1.0, keys + 1)[:, None].repeat(1, size)
    tensors = torch.full((queries, size), q), torch.full((keys, size), k), v
    return [x.requires_grad_() for x in tensors]


def assert_uniform(out, q, k, v):
    out.sum().backward()
    torch.testing.assert_close(out, torch.full_like(out, (len(v) + 1) / 2))
    torch.testing.assert_close(v.grad, torch.full_like(v, len(q) / len(v)))
    assert q.grad.isfinite().all()
    assert k.grad.isfinite().all()


sizes = pytest.mark.parametrize(("queries", "keys"), [(1, 4), (1, 32), (50, 300)])


@sizes
def test_rows_of_the_lowest_float(attend, queries, keys):
    tensors = base(queries, keys)
    mask = torch.full((queries, keys), torch.finfo(torch.float32).min)
    assert_uniform(attend(*tensors, mask=mask), *tensors)


@sizes
def test_scores_below_any_stand_in_for_minus_infinity(attend, queries, keys):
    tensors = base(queries, keys, q=1e3, k=-1e3)
    assert_uniform(attend(*tensors, scale=1.0), *tensors)


@sizes
def test_huge_scores(attend, queries, keys):
    tensors = base(queries, keys, size=24, q=3e5, k=7e4)
    assert_uniform(attend(*tensors), *tensors)


def test_products_that_overflow_float16(attend):
    tensors = [x.detach().half().requires_grad_() for x in base(2, 4, q=200.0, k=200.0)]
    assert_uniform(attend(*tensors), *tensors)


def test_leading_tiles_that_are_all_hidden(attend):
    q, k, v = base(1, 1100)
    attend(q, k, v, mask=torch.arange(1100) >= 1098).sum().backward()
    assert v.grad[:, 0].tolist() == [0] * 1098 + [0.5, 0.5]


def test_sharp_scores(check):
    q, k, v = qkv(50, 300)
    check(q * 30, k, v, slack=30)


HIDDEN = torch.arange(133) >= 70
ROWS = torch.arange(50)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize(
    "options",
    [
        {"kv_lengths": 70},
        {"causal": True, "q_offset": 20},
        {"window": (9, 2), "q_offset": 18},
        {"mask": ~HIDDEN},
        {"mask": torch.where(HIDDEN, -math.inf, 0.0)},
        {"mask_mod": lambda b, h, i, j: j < 70},
        {"softcap": 2.0, "causal": True, "q_offset": 20},
        {"dropout_p": 0.3, "seed": 1, "causal": True, "q_offset": 20},
    ],
    ids=lambda options: "-".join(options),
)
def test_hidden_keys_and_values_reach_no_gradient(attend, options, poison):
    call = dict(zip("qkv", qkv(50, 133, heads=2), strict=True))
    expected = gradients(attend(**call, **options), call)
    for name in "kv":
        call[name].detach()[:, :, HIDDEN] = poison
    computed = gradients(attend(**call, **options), call)
    torch.testing.assert_close(computed, expected)
    assert not computed["k"][:, :, HIDDEN].any()
    assert not computed["v"][:, :, HIDDEN].any()


def test_hidden_keys_and_biases_reach_no_gradient_of_the_bias(attend):
    call = dict(zip("qkv", qkv(50, 133), strict=True), bias=learned(50, 133))
    expected = gradients(attend(**call, causal=True, q_offset=20), call)
    for name in "kv":
        call[name].detach()[:, :, HIDDEN] = math.nan
    call["bias"].detach()[torch.arange(133) > ROWS[:, None] + 20] = math.nan
    torch.testing.assert_close(gradients(attend(**call, causal=True, q_offset=20), call), expected)


@pytest.mark.parametrize(
    ("options", "empty"),
    [
        ({"causal": True, "q_offset": -11}, ROWS < 11),
        ({"mask": (ROWS % 3 > 0)[:, None].repeat(1, 133)}, ROWS % 3 == 0),
        ({"mask": torch.where(ROWS < 45, 0, -math.inf)[:, None].repeat(1, 133)}, ROWS >= 45),
    ],
    ids=["causal", "boolean", "floating"],
)
def test_rows_with_no_key_pass_no_gradient(attend, options, empty):
    call = dict(zip("qkv", qkv(50, 133), strict=True))
    upstream = [torch.randn(1, 1, 50, 8), torch.randn(1, 1, 50)]
    expected = gradients(attend(**call, **options, return_lse=True), call, upstream)
    for tensor in (call["q"].detach(), *upstream):
        tensor[:, :, empty] = math.nan
    computed = gradients(attend(**call, **options, return_lse=True), call, upstream)
    torch.testing.assert_close(computed, expected)
    assert not computed["q"][:, :, empty].any()


@pytest.mark.parametrize("name", ["k", "v"])
def test_a_nan_in_a_later_token_reaches_only_the_queries_that_see_it(attend, name):
    call = dict(zip("qkv", qkv(300, 300), strict=True))
    call[name].detach()[0, 0, 290, 3] = math.nan
    rows = gradients(attend(**call, causal=True), call)["q"][0, 0].isnan().any(1)
    assert torch.equal(rows, torch.arange(300) >= 290)


def test_a_nan_in_a_query_reaches_only_the_keys_and_values_that_it_sees(attend):
    call = dict(zip("qkv", qkv(300, 300), strict=True))
    call["q"].detach()[0, 0, 100, 3] = math.nan
    computed = gradients(attend(**call, causal=True), call)
    for name in "kv":
        assert torch.equal(computed[name][0, 0].isnan().any(1), torch.arange(300) <= 100)


@pytest.mark.parametrize("poisoned", [0, 1, 2])
def test_a_nan_in_one_document_reaches_no_gradient_of_another(attend, poisoned):
    document = torch.arange(16) // 8
    clean = qkv(16, 16)
    dirty = [x.detach().clone() for x in clean]
    dirty[poisoned][..., 0, :] = math.nan
    found = []
    for tensors in (clean, [x.requires_grad_() for x in dirty]):
        out = attend(*tensors, mask=document[:, None] == document)
        found.append(torch.autograd.grad(out, tensors, torch.ones_like(out)))
    for expected, actual in zip(*found, strict=True):
        torch.testing.assert_close(actual[..., 8:, :], expected[..., 8:, :])
    assert found[1][0][..., 0, :].isnan().all()
