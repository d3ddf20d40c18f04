"""Gradients for what `score_mod` captures, for `alibi_slopes` and for `scale`."""

import math

import pytest
from training.oracle import (
    TOLERANCES,
    assert_near,
    exact_attention,
    exact_varlen,
    learned,
    qkv,
    torch,
    upstream_for,
)

import anyattn


def compare(backend, leaves, call_of, slack=2):
    """`call_of` makes a call's arguments of the leaves, for the back end and for the oracle."""
    call = call_of(*leaves)
    is_packed = "cu_seqlens_q" in call
    function = anyattn.varlen_attention if is_packed else anyattn.attention
    results = function(**call, return_lse=True, backend=backend)
    wide = [x.detach().double().requires_grad_() for x in leaves]
    wide_call = call_of(*wide)
    wide_call |= {name: wide_call[name].double() for name in "qkv"}
    exact = (exact_varlen if is_packed else exact_attention)(**wide_call)
    ours = torch.autograd.grad(results, leaves, upstream_for(results))
    theirs = torch.autograd.grad(exact, wide, upstream_for(exact))
    for place, (leaf, found, expected) in enumerate(zip(leaves, ours, theirs, strict=True)):
        assert found.dtype == leaf.dtype
        tolerance = slack * max(TOLERANCES[leaf.dtype], TOLERANCES[call["q"].dtype])
        floor = math.sqrt(call["q"].shape[:-1].numel())
        assert_near(f"leaf {place}", found, expected, tolerance, floor)


def every_kind(relative, gates, pairs, temperature):
    """Indices that rise, fall, repeat and scatter along the rows, and ones that follow no key."""

    def score_mod(score, b, h, i, j):
        forgotten = (gates[b, h, i] - gates[b, h, j]).tanh()
        nearby = relative[h, i - j] + relative[0, (j - i).clamp(-20, 20)]
        return score * temperature.exp() + forgotten + nearby * pairs[i, j]

    return score_mod


def tables_for(batch, heads, queries, keys):
    longest = max(queries, keys)
    shapes = (heads, max(2 * longest, 41)), (batch, heads, longest), (queries, keys)
    return [*(learned(*shape) for shape in shapes), torch.tensor(-0.2, requires_grad=True)]


@pytest.mark.parametrize(
    ("queries", "keys", "kv_heads"),
    [(1, 1, 2), (33, 70, 2), (530, 129, 1), (600, 64, 2)],
)
def test_tables_and_scalars(backend, queries, keys, kv_heads):
    def call_of(q, k, v, *tables):
        return {"q": q, "k": k, "v": v, "score_mod": every_kind(*tables), "causal": True}

    tensors = qkv(queries, keys, batch=2, heads=2, kv_heads=kv_heads)
    compare(backend, [*tensors, *tables_for(2, 2, queries, keys)], call_of)


def test_packed_sequences(backend):
    offsets = {"cu_seqlens_q": [0, 40, 40, 47], "cu_seqlens_k": [0, 20, 25, 90]}
    q, k, v = (x.detach()[0].transpose(0, 1) for x in qkv(47, 90, heads=2))

    def call_of(*tables):
        return {"q": q, "k": k, "v": v, "score_mod": every_kind(*tables), **offsets}

    compare(backend, tables_for(3, 2, 40, 65), call_of)


@pytest.mark.parametrize("shape", [(4,), (2, 4)])
def test_slopes_with_other_options_in_float64(backend, shape):
    def call_of(q, k, v, slopes, gain, bias):
        options = {"softcap": 3.0, "bias": bias, "dropout_p": 0.25, "seed": 1, "window": (40, 9)}
        options["score_mod"] = lambda s, b, h, i, j: (s * gain[h]).sin()
        return {"q": q, "k": k, "v": v, "alibi_slopes": slopes / 16, **options}

    others = (learned(*it, dtype=torch.float64) for it in (shape, (4,), (70,)))
    tensors = qkv(45, 70, batch=2, heads=4, kv_heads=2, dtype=torch.float64)
    compare(backend, [*tensors, *others], call_of)


@pytest.mark.parametrize("value", [0.3, 0.0])
def test_scale(backend, value):
    def call_of(q, k, v, scale):
        return {"q": q, "k": k, "v": v, "scale": scale}

    compare(backend, [*qkv(20, 30), torch.tensor(value, requires_grad=True)], call_of)


def test_a_learned_scale_leaves_the_result_alone_and_ignores_padding():
    q, k, v = (x.detach() for x in qkv(20, 30))
    q[:, :, 15:], scale = math.nan, torch.tensor(0.3, requires_grad=True)
    out = anyattn.attention(q, k, v, scale=scale, q_lengths=15)
    assert torch.equal(
        out, anyattn.attention(q.requires_grad_(), k, v, scale=scale.item(), q_lengths=15)
    )
    assert torch.autograd.grad(out.sum(), scale)[0].isfinite()


def test_a_narrow_strided_table_that_is_nan_where_hidden(backend):
    q, k, v = (x.detach() for x in qkv(20, 20))
    table = torch.randn(20, 20).bfloat16().masked_fill(torch.ones(20, 20).triu(1) > 0, math.nan)
    table.requires_grad_()
    out = anyattn.attention(
        q,
        k,
        v,
        score_mod=lambda s, b, h, i, j: s + table.T[j, i].float() ** 2,
        causal=True,
        backend=backend,
    )
    exact = exact_attention(q, k, v, bias=table.nan_to_num().float() ** 2, causal=True)[0]
    found, expected = (torch.autograd.grad(it.square().sum(), table)[0] for it in (out, exact))
    torch.testing.assert_close(found, expected)


def test_a_mask_may_read_a_tensor_that_needs_a_gradient():
    (q, k, v), gates = (x.detach() for x in qkv(20, 30)), learned(30)
    for query in (q, q.clone().requires_grad_()):
        out = anyattn.attention(query, k, v, mask_mod=lambda b, h, i, j: gates[j] > 0)
        torch.testing.assert_close(out, anyattn.attention(q, k, v, mask=gates > 0))
        assert out.requires_grad == query.requires_grad


def test_the_bits_do_not_depend_on_the_threads():
    tensors, tables = qkv(700, 400, batch=2, heads=2), tables_for(2, 2, 700, 400)

    def gradients(threads):
        anyattn.set_num_threads(threads)
        out = anyattn.attention(*tensors, score_mod=every_kind(*tables), causal=True)
        return torch.autograd.grad(out.square().sum(), tables)

    expected = gradients(1)
    for threads in (2, 3, 8, 8):
        assert all(map(torch.equal, gradients(threads), expected))


def test_a_gradient_is_never_dropped_in_silence():
    (q, k, v), table = (x.detach() for x in qkv(4, 4)), learned(4)
    options = {"score_mod": lambda s, b, h, i, j: s + table[j]}
    with pytest.raises(anyattn.UnsupportedError, match="PyTorch q"):
        anyattn.attention(q.numpy(), k, v, **options)
    with pytest.raises(anyattn.UnsupportedError, match="out cannot be used with gradients"):
        anyattn.attention(q, k, v, out=torch.empty_like(q), **options)
    with torch.autocast("cpu"):
        assert anyattn.attention(q, k, v, **options).requires_grad
