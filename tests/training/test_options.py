"""Gradients under each option, and of those options that have their own."""

import itertools

import pytest
from training.oracle import assert_near, exact_attention, learned, qkv, torch

SCORES = (2, 4, 101, 133)
BROADCASTS = [
    *itertools.product(*((1, size) for size in SCORES)),
    *(SCORES[start:] for start in range(1, 5)),
]


def inputs(**changes):
    batch, heads, queries, keys = SCORES
    return qkv(queries, keys, batch=batch, heads=heads, kv_heads=2, **changes)


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.0},
        {"scale": -0.7, "causal": True},
        {"causal": True, "q_offset": 0},
        {"causal": True, "q_offset": [-40, 300]},
        {"causal": True, "q_offset": -500},
        {"window": (0, 0)},
        {"window": (63, 0)},
        {"window": (64, 1), "q_offset": 0},
        {"window": (None, 5)},
        {"window": (17, None)},
        {"kv_lengths": [64, 65]},
        {"kv_lengths": [0, 129], "causal": True},
        {"softcap": 1.5},
        {"softcap": 50.0, "causal": True},
        {"q_scale": 0.5, "k_scale": -1.5, "v_scale": 3.0},
    ],
    ids=str,
)
def test_plain_options(check, options):
    check(*inputs(), **options)


def test_a_narrow_window_over_many_blocks(check):
    check(*qkv(700, 700), window=(30, 2))


@pytest.mark.parametrize("shape", [(4,), (2, 4)], ids=str)
def test_alibi(check, shape):
    check(*inputs(), alibi_slopes=torch.rand(shape) / 8, kv_lengths=[133, 70])


def test_scales_for_each_token(check):
    q, k, v = inputs()
    scales = [torch.rand(*x.shape[:-1], 1) + 0.3 for x in (q, k, v)]
    check(q, k, v, q_scale=scales[0], k_scale=scales[1], v_scale=scales[2], causal=True)


def test_scales_for_each_channel(check):
    q, k, v = inputs()
    k_scale, v_scale = (torch.rand(x.shape[1], 1, x.shape[3]) + 0.3 for x in (k, v))
    check(q, k, v, k_scale=k_scale, v_scale=v_scale, causal=True)


@pytest.mark.parametrize("hidden", [0.3, 0.99, 1.0])
@pytest.mark.parametrize("shape", [SCORES, (2, 1, 1, 133), (101, 133)], ids=str)
def test_boolean_masks(check, shape, hidden):
    check(*inputs(), mask=torch.rand(shape) >= hidden)


def test_a_mask_of_empty_full_and_partial_blocks(check):
    documents = torch.arange(600) // 250
    check(*qkv(600, 600), mask=documents[:, None] == documents)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", BROADCASTS, ids=str)
def test_bias_of_every_broadcast_shape(check, shape, causal):
    check(*inputs(), bias=learned(*shape), causal=causal)


@pytest.mark.parametrize("shape", [SCORES, (2, 1, 1, 133), (101, 133)], ids=str)
def test_floating_masks(check, shape):
    mask = learned(*shape, hidden=0.4)
    assert not check(*inputs(), mask=mask)["mask"][mask.isinf()].any()


@pytest.mark.parametrize("constant", [None, "mask", "bias"])
def test_a_mask_beside_a_bias(check, constant):
    options = {"mask": learned(2, 1, 101, 133, hidden=0.2), "bias": learned(4, 1, 133)}
    check(*inputs(), **{n: x.detach() if n == constant else x for n, x in options.items()})


def test_a_bias_that_is_already_expanded_or_transposed(check):
    check(*inputs(), bias=learned(4, 1, 133).expand(SCORES))
    check(*inputs(), bias=learned(133, 101).T)


def test_only_the_bias_needs_a_gradient(check):
    check(*(x.detach() for x in inputs()), bias=learned(4, 101, 133))


def test_half_precision_options(check):
    half = {"dtype": torch.bfloat16}
    check(*inputs(**half), bias=learned(101, 133, **half), sinks=learned(4, **half))


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("shape", [(4,), (2, 4)], ids=str)
def test_sinks(check, shape, return_lse):
    options = {"causal": True, "kv_lengths": [133, 20], "return_lse": return_lse}
    check(*inputs(), sinks=learned(*shape), **options)


def test_sinks_that_are_absent_or_take_everything(check):
    sinks = torch.tensor([-torch.inf, -200, 0, 200], requires_grad=True)
    check(*inputs(), sinks=sinks, kv_lengths=[133, 0])


def test_sinks_with_no_keys(check):
    check(*qkv(5, 0, heads=2), sinks=learned(2))


def test_through_lse_alone(attend):
    q, k, v = inputs()
    ours = torch.autograd.grad(attend(q, k, v, return_lse=True)[1].sum(), (q, k, v))
    exact = torch.autograd.grad(exact_attention(*(x.double() for x in (q, k, v)))[1].sum(), (q, k))
    assert_near("q", ours[0], exact[0], 5e-6)
    assert_near("k", ours[1], exact[1], 5e-6)
    assert not ours[2].any()


@pytest.mark.parametrize("with_options", [False, True])
def test_gradcheck(attend, with_options):
    wide = {"dtype": torch.float64}
    tensors = qkv(3, 5, heads=2, kv_heads=1, **wide)
    options = {"causal": True, "return_lse": True}
    if with_options:
        tensors += [learned(3, 5, **wide), learned(2, 1, 5, **wide), learned(2, **wide)]
        options |= {
            "softcap": 2.0,
            "alibi_slopes": [0.1, 0.3],
            "score_mod": lambda s, b, h, i, j: s + s.sin() * (h + 1),
            "dropout_p": 0.3,
            "seed": 5,
        }

    def function(*tensors):
        names = ("q", "k", "v", "mask", "bias", "sinks")
        return attend(**dict(zip(names, tensors, strict=False)), **options)

    assert torch.autograd.gradcheck(function, tensors)
