"""Gradients of packed sequences."""

import itertools

import numpy as np
import pytest
from training.oracle import assert_same, gradients, learned, torch

import anyattn

Q_LENGTHS, KV_LENGTHS = [5, 0, 97, 24, 1, 3], [9, 4, 129, 0, 64, 3]


def packed(q_lengths=Q_LENGTHS, kv_lengths=KV_LENGTHS):
    return {
        "q": learned(sum(q_lengths), 4, 8),
        "k": learned(sum(kv_lengths), 2, 8),
        "v": learned(sum(kv_lengths), 2, 8),
        "cu_seqlens_q": [0, *itertools.accumulate(q_lengths)],
        "cu_seqlens_k": [0, *itertools.accumulate(kv_lengths)],
    }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"window": (20, 3), "q_offset": [0, 0, 5, 0, -1, 2]},
        {"causal": True, "kv_lengths": [3, 4, 70, 0, 0, 3]},
        {"dropout_p": 0.3, "seed": 11, "causal": True},
    ],
    ids=str,
)
def test_options(check, options):
    check(**packed(), **options)


def test_sequences_of_several_blocks(check):
    check(**packed([400, 193], [400, 257]), causal=True)


@pytest.mark.parametrize(
    "shape", [(6, 4, 97, 129), (4, 100, 140), (6, 1, 1, 129), (97, 1)], ids=str
)
def test_bias_and_sinks(check, shape):
    check(**packed(), bias=learned(*shape), sinks=learned(4))


def test_functions_count_from_the_start_of_each_sequence(check):
    check(
        **packed(),
        score_mod=lambda s, b, h, i, j: s * (1 + b * 0.125) + (i - j) * 0.015625,
        mask_mod=lambda b, h, i, j: (i + j + b) % 5 != 0,
    )


@pytest.mark.parametrize("kind", [np.array, torch.IntTensor])
def test_offsets_as_arrays(check, kind):
    call = packed()
    check(**call | {name: kind(call[name]) for name in ("cu_seqlens_q", "cu_seqlens_k")})


def test_a_nan_stays_in_its_own_sequence(backend):
    call = packed([5, 30, 7], [5, 30, 7])

    def others():
        computed = gradients(anyattn.varlen_attention(**call, backend=backend), call)
        return {name: torch.cat([x[:5], x[35:]]) for name, x in computed.items()}

    expected = others()
    for name in "qkv":
        call[name].detach()[5:35] = torch.nan
    assert_same(others(), expected)
