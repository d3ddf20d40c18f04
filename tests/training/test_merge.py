"""Gradients through `merge`."""

import math

import pytest
from training.oracle import assert_same, gradients, learned, qkv, torch

import anyattn


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_split_keys_have_the_gradients_of_the_whole(attend, layout, stacked):
    call = dict(zip("qkv", qkv(50, 40, batch=2, heads=3), strict=True))
    axis = layout.index("s")
    q, k, v = (x.transpose(axis, 2) for x in call.values())
    options = {"causal": True, "return_lse": True, "layout": layout}
    parts = [
        attend(q, *(x.narrow(axis, at, n) for x in (k, v)), q_offset=-10 - at, **options)
        for at, n in [(0, 7), (7, 0), (7, 33)]
    ]
    outs, lses = (torch.stack(x) if stacked else x for x in zip(*parts, strict=True))
    merged, whole = anyattn.merge(outs, lses), attend(q, k, v, **options)
    torch.testing.assert_close(merged, whole)
    torch.testing.assert_close(gradients(merged, call), gradients(whole, call))


def test_gradcheck():
    parts = learned(3, 2, 5, 4, dtype=torch.float64), learned(3, 2, 5, dtype=torch.float64)
    assert torch.autograd.gradcheck(anyattn.merge, parts)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_results_are_those_without_gradients(dtype):
    outs, lses = learned(3, 2, 5, 4, dtype=dtype), learned(3, 2, 5, hidden=0.6) * 1000
    torch.testing.assert_close(anyattn.merge(outs, lses), anyattn.merge(outs.data, lses.data))


def test_absent_parts_and_empty_rows_pass_no_nan():
    outs, lses = learned(2, 3, 4), learned(2, 3)
    lses.detach()[0, 1] = lses.detach()[:, 2] = -math.inf
    upstream = [torch.randn(3, 4), torch.randn(3)]

    def differentiate():
        computed = torch.autograd.grad(anyattn.merge(outs, lses), (outs, lses), upstream)
        return dict(zip(("outs", "lses"), computed, strict=True))

    expected = differentiate()
    outs.detach()[lses.isinf()] = upstream[0][2] = upstream[1][2] = math.nan
    assert_same(differentiate(), expected)
    assert not any(x[lses.isinf()].any() for x in expected.values())


@pytest.mark.parametrize(
    ("outs", "lses", "cause"),
    [
        ((2, 3, 4), (1, 3), "2 and 1"),
        ((2, 3, 4), (2, 5), "each part of lses must be"),
        ((0, 3, 4), (0, 3), "at least one part"),
    ],
)
def test_bad_shapes(outs, lses, cause):
    with pytest.raises(anyattn.InputError, match=cause):
        anyattn.merge(learned(*outs), learned(*lses))
