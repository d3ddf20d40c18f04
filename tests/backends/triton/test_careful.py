"""The second pass, which takes over in 16 bits where the first one's shortcuts would be wrong."""

import math

import pytest
from optional import require

import anyattn

torch = require("torch")
pytestmark = pytest.mark.usefixtures("gpu")
QUERIES, KEYS = 70, 130
IS_PADDING = torch.arange(KEYS) % 7 == 3
MASK = ~IS_PADDING & (torch.arange(KEYS) <= torch.arange(QUERIES)[:, None] * 2 - 4)
"""The first two queries see nothing."""


def inputs():
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(1, 1, n, 16, generator=generator).half() for n in (QUERIES, KEYS, KEYS, QUERIES)
    ]


def results(q, k, v, upstream, dtype=torch.float16):
    """On the GPU, or in float64 on the reference."""
    device, backend = ("cuda", "triton") if dtype == torch.float16 else ("cpu", "reference")
    leaves = [it.to(device, dtype).requires_grad_() for it in (q, k, v)]
    out = anyattn.attention(*leaves, mask=MASK.to(device), backend=backend)
    gradients = torch.autograd.grad(out, leaves, upstream.to(device, dtype))
    return [it.detach().cpu().double() for it in (out, *gradients)]


def assert_close(found, exact):
    torch.testing.assert_close(found, exact, atol=6e-3, rtol=6e-3, equal_nan=True)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_padding_and_empty_rows_may_hold_anything(poison):
    q, k, v, upstream = tensors = inputs()
    exact = results(*tensors, torch.float64)
    k[:, :, IS_PADDING] = v[:, :, IS_PADDING] = q[:, :, :2] = upstream[:, :, :2] = poison
    assert_close(results(*tensors), exact)


def test_visible_infinities_keep_their_signs_and_channels():
    _, _, v, _ = tensors = inputs()
    expected = results(*tensors, torch.float64)[0]
    v[:, :, IS_PADDING] = math.nan
    v[0, 0, 20, :2], v[0, 0, 40, 1:3] = math.inf, -math.inf
    expected[0, 0, MASK[:, 20], :2] += math.inf
    expected[0, 0, MASK[:, 40], 1:3] -= math.inf
    assert_close(results(*tensors)[0], expected)


@pytest.mark.parametrize("offset", [2.0**7, 2.0**11], ids=["for backward", "for forward"])
def test_scores_too_large_for_a_rounded_shift(offset):
    """Small whole numbers keep each score exact in float32, beside a part that all share."""
    q, k, _, _ = tensors = inputs()
    q.round_().clamp_(-1, 1), k.round_().clamp_(-1, 1)
    q[..., 0] = k[..., 0] = offset
    (out, *_, grad_v), (exact, *_, exact_grad_v) = (
        results(*tensors),
        results(*tensors, torch.float64),
    )
    assert_close([out, grad_v], [exact, exact_grad_v])


@pytest.mark.parametrize("poison", [1e9, math.nan])
def test_the_scales_of_hidden_values_may_hold_anything(poison):
    q, k, v, _ = inputs()
    v = (v * 30).to(torch.int8)
    options = {"mask": MASK[-1], "v_scale": torch.linspace(0.01, 0.03, KEYS)[:, None]}
    exact = anyattn.attention(q[:, :, :3].double(), k, v, **options, backend="reference")
    options["v_scale"][IS_PADDING] = poison
    options = {name: it.cuda() for name, it in options.items()}
    found = anyattn.attention(q[:, :, :3].cuda(), k.cuda(), v.cuda(), **options)
    assert_close(found.cpu().double(), exact)


def test_the_gradient_of_slopes_beside_huge_scores():
    found = []
    for device, dtype in (("cuda", torch.float16), ("cpu", torch.float64)):
        q, k, v, upstream = (it[:, :, :8].to(device, dtype) for it in inputs())
        q[..., 0] = k[..., 0] = 128
        slopes = torch.tensor([0.5], device=device, requires_grad=True)
        out = anyattn.attention(q, k, v, alibi_slopes=slopes)
        found += [it.cpu() for it in torch.autograd.grad(out, slopes, upstream)]
    torch.testing.assert_close(*found, atol=0.05, rtol=0.05)
