"""Lengths around every tile size, heads, head sizes, ranks and layouts."""

import numpy as np
import pytest
from support import random_mask, random_qkv

from anyattn import Tiles


def around(*sizes):
    return sorted({size + step for size in sizes for step in (-1, 0, 1)})


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("rows", around(2, 5, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256))
def test_query_counts(check, rows, causal):
    check(*random_qkv(rows, 150, heads=2), causal=causal)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("keys", around(1, 4, 8, 16, 32, 64, 96, 128, 256, 512, 1024, 1536))
def test_key_counts(check, queries, keys, causal):
    check(*random_qkv(queries, keys, heads=2), causal=causal)


@pytest.mark.parametrize("rows", [1, 2, 3, 7, 50])
@pytest.mark.parametrize(
    ("heads", "kv_heads"), [(3, 3), (4, 2), (9, 3), (8, 2), (5, 1), (14, 2), (32, 2), (71, 1)]
)
def test_grouped_heads(check, rows, heads, kv_heads):
    q, k, v = random_qkv(rows, 90, batch=2, heads=heads, kv_heads=kv_heads)
    check(q, k, v, causal=True)
    check(q, k, v, mask=random_mask((2, heads, rows, 90)), window=(40, 1))


@pytest.mark.parametrize("size", [1, 2, 3, 7, 9, 16, 17, 33, 64, 80, 127, 256, 1023, 1024])
def test_head_sizes(check, queries, size):
    check(*random_qkv(queries, 140, batch=2, heads=2, head_size=size), causal=True)


@pytest.mark.parametrize(("size", "value_size"), [(8, 5), (1, 1024), (1024, 1), (192, 128)])
def test_v_has_its_own_head_size(check, queries, size, value_size):
    q, k, v = random_qkv(queries, 140, batch=4, heads=2, head_size=size, value_size=value_size)
    check(q, k, v, causal=True)


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("rank", [2, 3, 4])
def test_ranks_and_layouts(check, queries, rank, layout):
    arrays = random_qkv(queries, 90, batch=3, heads=4, kv_heads=2, value_size=5)
    if layout == "bshd":
        arrays = [np.ascontiguousarray(x.swapaxes(1, 2)) for x in arrays]
    one_head = (0, slice(None), 0) if layout == "bshd" else (0, 0)
    q, k, v = (x[{2: one_head, 3: 0, 4: ...}[rank]] for x in arrays)
    scores = (3, 4, queries, 90)[-rank:]
    out, lse = check(q, k, v, layout=layout, mask=random_mask(scores), causal=True, kv_lengths=85)
    assert out.shape == (*q.shape[:-1], 5)
    assert out.flags.c_contiguous
    assert lse.shape == scores[:-1]


@pytest.mark.parametrize("axis", ["batch", "heads", "queries", "keys"])
def test_empty_axes(check, queries, axis):
    sizes = {"batch": 2, "heads": 2, "queries": queries, "keys": 9, axis: 0}
    q, k, v = random_qkv(**sizes)
    check(q, k, v)
    check(q, k, v, mask=random_mask(tuple(sizes.values())), kv_lengths=[0] * sizes["batch"])


def test_no_query_heads_on_some_key_heads(check, queries):
    check(*random_qkv(queries, 9, heads=0, kv_heads=2))


def test_many_small_problems(check):
    check(*random_qkv(4, 5, batch=67, heads=5), kv_lengths=np.arange(67) % 6)


@pytest.mark.parametrize("block_q", [1, 2, 7, 8, 24, 25, 64, 100, 8192])
def test_any_block_q(check, queries, block_q):
    q, k, v = random_qkv(queries, 150, batch=2, heads=6, kv_heads=2)
    tiles = Tiles(block_q=block_q)
    check(q, k, v, causal=True, tiles=tiles)
    check(q, k, v, mask=random_mask((6, queries, 150)), window=(30, 5), tiles=tiles)


@pytest.mark.parametrize("block_kv", [1, 3, 16, 100, 513, 8192])
def test_any_block_kv(check, queries, block_kv):
    q, k, v = random_qkv(queries, 1100, batch=2, heads=2, kv_heads=1)
    mask = random_mask((queries, 1100))
    mask[:, 200:450] = False
    mask[:, 600:900] = True
    tiles = Tiles(block_q=block_kv, block_kv=block_kv)
    check(q, k, v, mask=mask, causal=True, kv_lengths=[1100, 601], tiles=tiles)
