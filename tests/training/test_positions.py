"""Gradients with `q_lengths`, and through functions of the position."""

import pytest
from support import rows_in_use
from training.oracle import assert_same, gradients, learned, qkv, torch, upstream_for

from anyattn import masks

LENGTHS = [0, 1, 33, 130]


def test_a_right_padded_batch(check):
    leaves = qkv(130, 140, batch=4, heads=2, kv_heads=1)
    added = {"bias": learned(2, 130, 140), "sinks": learned(2), "mask": learned(4, 1, 130, 1)}
    check(*leaves, causal=True, q_lengths=LENGTHS, kv_lengths=[9, 1, 40, 130], **added)


@pytest.mark.parametrize("lengths", [LENGTHS, 0], ids=str)
def test_nan_in_the_padding_has_no_effect(attend, lengths):
    call = dict(zip("qkv", qkv(130, 140, batch=4, heads=2, kv_heads=1), strict=True))
    call |= {"sinks": learned(2), "q_lengths": lengths, "causal": True, "return_lse": True}
    is_padding = ~torch.from_numpy(rows_in_use(call["q"].shape, lengths))
    results = attend(**call)
    grad_out, grad_lse = upstream_for(results)
    clean = gradients(results, call, [grad_out, grad_lse])
    call["q"] = call["q"].detach().masked_fill(is_padding, torch.nan).requires_grad_()
    upstream = [
        grad_out.masked_fill(is_padding, torch.nan),
        grad_lse.masked_fill(is_padding[..., 0], torch.nan),
    ]
    assert_same(gradients(attend(**call), call, upstream), clean)
    assert not clean["q"].masked_select(is_padding).any()


def test_packed_sequences_with_padding_and_dropout(check):
    offsets = {"cu_seqlens_q": [0, 40, 43, 60], "cu_seqlens_k": [0, 30, 50, 60]}
    lengths = {"q_lengths": [25, 0, 17], "kv_lengths": [25, 20, 9]}
    leaves = [learned(60, 2, 8) for _ in "qkv"]
    check(*leaves, **offsets, **lengths, causal=True, sinks=learned(2), dropout_p=0.2, seed=1)


def test_functions_of_the_position(check):
    check(
        *qkv(40, 90, batch=2),
        kv_lengths=[90, 50],
        q_lengths=[40, 7],
        mask_mod=masks.sliding_window(20, sink_tokens=2),
        score_mod=lambda score, b, h, i, j, *, q_pos: score * (1 + (q_pos - j) % 3 / 4),
    )
