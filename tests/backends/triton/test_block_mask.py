"""Blocks that `mask` and `mask_mod` hide are never read.

Were they read, the NaN that these tests put there would spread through weights of zero.
"""

import numpy as np
import pytest
from backend_rules.triton import on_device
from optional import require
from support import assert_matches_reference, normal, random_mask, random_qkv

import anyattn

torch = require("torch")
require("triton")

KEYS = 600
KEPT = np.ones(KEYS, bool)
KEPT[100:390] = KEPT[500:505] = False
UNREAD = slice(128, 384)


@pytest.fixture(autouse=True)
def routed_calls(gpu, monkeypatch):
    for name in ("attention", "varlen_attention"):
        monkeypatch.setattr(anyattn, name, on_device(getattr(anyattn, name)))


def check(q, k, v, **options):
    v[:, :, UNREAD] = np.nan
    assert_matches_reference(q, k, v, backend="triton", return_lse=True, **options)


def test_a_boolean_mask_with_split_keys_and_folded_heads():
    mask = np.tile(KEPT, (2, 4, 1, 1))
    mask[1, 3, :, 7] = mask[0, 1] = False
    check(*random_qkv(2, KEYS, batch=2, heads=4, kv_heads=2), mask=mask, kv_lengths=[KEYS, 450])


def test_a_floating_mask_still_adds_where_it_hides_nothing():
    mask = np.where(KEPT, 0, -np.inf).astype(np.float32)
    mask[512:] = normal(KEYS - 512)
    check(*random_qkv(5, KEYS), mask=mask, bias=random_mask((5, KEYS), "float32"))


def test_a_mask_mod_that_differs_by_head():
    def mask_mod(b, h, i, j):
        return (j < 128) | (j >= 384 + 130 * h + i)

    check(*random_qkv(130, KEYS, heads=2), mask_mod=mask_mod, causal=True)


def test_a_stretch_holds_many_blocks_of_a_long_row():
    keys = 16 * 256 + 40
    options = {"tiles": anyattn.Tiles(block_kv=16), "window": (430, 0), "q_offset": 475}
    check(*random_qkv(1, keys), mask=np.resize(KEPT, keys), **options)


def test_an_index_out_of_range_is_reported_from_a_hidden_block():
    keep, arrays = anyattn.table(np.zeros(KEYS - 1, bool)), random_qkv(1, KEYS)
    options = {"mask_mod": lambda b, h, i, j: keep[j], "backend": "triton"}
    with pytest.raises(anyattn.InputError, match="index out of range"):
        anyattn.attention(*arrays, **options)
    bias = np.append(np.zeros(KEYS - 1, np.float32), np.float32(-np.inf))
    assert not anyattn.attention(*arrays, bias=bias, **options).any()


def test_gradients_of_packed_sequences():
    oracle = require("training.oracle")
    leaves = oracle.qkv(140, KEYS + 30, heads=2, kv_heads=1)
    q, k, v = (x[0].transpose(0, 1).detach().requires_grad_() for x in leaves)
    keep = torch.from_numpy(np.tile(KEPT, (2, 135, 1)))
    keep[1, 128:] = False
    call = {"q": q, "k": k, "v": v, "mask": keep, "backend": "triton"}
    call |= {"cu_seqlens_q": [0, 5, 140], "cu_seqlens_k": [0, 30, KEYS + 30]}
    clean = oracle.assert_gradients(**call, return_lse=False)
    k.data[30:][UNREAD] = v.data[30:][UNREAD] = torch.nan
    oracle.assert_same(oracle.gradients(anyattn.varlen_attention(**call), call), clean)
