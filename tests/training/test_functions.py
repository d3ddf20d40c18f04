"""Gradients through `score_mod`, and under `mask_mod`."""

import math

import pytest
from training.oracle import assert_same, gradients, learned, qkv, torch

import anyattn

gelu, softplus = torch.nn.functional.gelu, torch.nn.functional.softplus

# Several operations share each kernel. In float64 a fault in any one of them stands out.
OPERATIONS = {
    "arithmetic": lambda s: (s * s - s) / (2 + s * s) + -s + 1 / (3 + s.abs()) + s.square() / 9,
    "exponentials": lambda s: (s / 4).exp() - (s / 3).exp2() + (s / 5).expm1() + 1.2**s,
    "logarithms": lambda s: (1 + s * s).log() - (2 + s * s).log2() + (s * s).log1p(),
    "roots": lambda s: (1 + s * s).sqrt() + (2 + s * s).rsqrt() + (s.abs() + 1).log10(),
    "powers": lambda s: s**3 / 50 + (s * s + 1) ** -2 + (s * s + 0.5) ** 0.3 + s**0 + s**1,
    "traced powers": lambda s: (s * s + 1) ** s.tanh() + (s.abs() + 1).reciprocal(),
    "activations": lambda s: s.tanh() + s.sigmoid() + s.relu() - softplus(s),
    "series": lambda s: s.erf() + gelu(s) + gelu(s, approximate="tanh") + s.atan2(1 - s * s),
    "detach": lambda s: s * s.detach().tanh(),
    "waves": lambda s: s.sin() + (2 * s).cos(),
    "choices": lambda s: (
        torch.where(s > 0.2, s / 2, s * 3)
        + torch.minimum(s, -s / 2)
        + torch.maximum(s, s * s / 4)
        + s.clamp(-0.5, 1.0)
    ),
    "steps": lambda s: s * (s.floor() + s.ceil() - s.round() - s.trunc() + s.sign() + s.long()) / 4,
    "remainders": lambda s: s % 0.75 + (s + 5) % (s * s + 1) + s.fmod(1.25) + (s // 2).long(),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations(check, name):
    def score_mod(score, b, h, q_idx, kv_idx):
        return OPERATIONS[name](score)

    check(*qkv(29, 70, heads=2, dtype=torch.float64), score_mod=score_mod, causal=True)


def test_indices_and_tables(check):
    gain, relative = torch.rand(2, 4) + 0.5, torch.randn(4, 17)

    def score_mod(score, b, h, q_idx, kv_idx):
        return (score * gain[b, h]).tanh() * 3 + relative[h, (q_idx - kv_idx).clamp(-8, 8) + 8]

    for queries, keys in [(3, 9), (101, 133)]:
        check(*qkv(queries, keys, batch=2, heads=4, kv_heads=2), score_mod=score_mod)


def test_a_function_that_ignores_the_score(check):
    computed = check(*qkv(29, 70), score_mod=lambda s, b, h, i, j: (i - j).abs() * -0.125)
    assert not computed["q"].any()
    assert not computed["k"].any()


def test_a_function_that_hides_keys(check):
    check(*qkv(29, 70), score_mod=lambda s, b, h, i, j: torch.where(j % 3 < i, s * 2, -math.inf))


def test_the_branch_not_taken_may_be_nan(attend):
    call = dict(zip("qkv", qkv(29, 70), strict=True))
    careless = attend(**call, score_mod=lambda s, *_: torch.where(s > 1, s.sqrt(), s))
    careful = attend(**call, score_mod=lambda s, *_: torch.where(s > 1, s.abs().sqrt(), s))
    torch.testing.assert_close(gradients(careless, call), gradients(careful, call))


def test_the_bias_is_differentiated_through_the_function_and_not_the_cap(check):
    options = {"bias": learned(2, 29, 70), "softcap": 2.0, "alibi_slopes": torch.rand(2) / 16}
    check(*qkv(29, 70, heads=2), score_mod=lambda s, *_: s.sin() * 2, **options)


@pytest.mark.parametrize("size", [1, 60, 250])
def test_mask_mod(check, size):
    documents = torch.arange(2 * 400).view(2, 400) // size

    def mask_mod(b, h, q_idx, kv_idx):
        return (documents[b, q_idx] == documents[b, kv_idx]) & (kv_idx + h < q_idx)

    check(*qkv(400, 400, batch=2, heads=2, kv_heads=1), mask_mod=mask_mod)


@pytest.mark.parametrize("size", [3, 16, 48])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_table_of_blocks(check, size, has_bias):
    blocks, bias = torch.rand(2, 100, 100) < 0.4, learned(90, 270) if has_bias else None

    def mask_mod(b, h, q_idx, kv_idx):
        return blocks[h, q_idx // size, kv_idx // size]

    check(*qkv(90, 270, heads=2), mask_mod=mask_mod, bias=bias, window=(200, 5))


def test_ready_made_masks(attend):
    call = dict(zip("qkv", qkv(200, 200), strict=True))
    ready = attend(**call, mask_mod=anyattn.masks.sliding_window(20))
    torch.testing.assert_close(
        gradients(ready, call), gradients(attend(**call, window=(20, 0)), call)
    )


def test_the_backward_pass_uses_the_numbers_of_the_forward_pass(attend):
    call = dict(zip("qkv", qkv(29, 70), strict=True))
    captured = {"gain": 2.0, "limit": 40}
    options = {
        "score_mod": lambda s, b, h, i, j: s * captured["gain"],
        "mask_mod": lambda b, h, i, j: j < captured["limit"],
    }
    expected = gradients(attend(**call, **options), call)
    out = attend(**call, **options)
    captured |= {"gain": -1.0, "limit": 3}
    assert_same(gradients(out, call), expected)


def test_a_flat_step_before_a_vertical_one_has_a_zero_slope(check):
    def score_mod(s, b, h, i, j):
        return (s - 9).relu().sqrt() + (s - 9).clamp(min=0) ** 0.5 + s

    check(*qkv(20, 30), score_mod=score_mod)


def test_a_score_at_the_bound_of_a_clamp_keeps_its_whole_slope(check):
    q, k, v = qkv(20, 30)
    zeros = torch.zeros_like(q).requires_grad_()
    check(zeros, k, v, score_mod=lambda s, b, h, i, j: s.clamp(min=0) + s.clamp_max(0))
