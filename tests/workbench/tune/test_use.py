"""Which calls use a record, and what their bits still do not depend on."""

from dataclasses import replace

import numpy as np
import pytest
from optional import require
from ragged import boundaries, packed, paged, shuffled_table
from recording import record
from support import assert_matches_reference, random_qkv

import anyattn
from anyattn import Tiles, workbench
from anyattn._api import prepare
from anyattn._backends import dispatch
from anyattn.workbench._tune.managing import keep

TILES = Tiles(24, 48)


def qkv(queries=50, keys=300, **changes):
    return random_qkv(queries, keys, **{"batch": 2, "heads": 4, "kv_heads": 2} | changes)


def test_a_record_is_used_and_explained_until_it_is_removed():
    arrays = qkv()
    default, before = anyattn.explain(*arrays), anyattn.attention(*arrays)
    assert default.record is None and "tuning" not in str(default)
    made = record(arrays, TILES)
    plan = anyattn.explain(*arrays)
    assert plan.tiles == TILES
    assert "tuning record   block_q 24, block_kv 48: 1.50x the default on mine" in str(plan)
    tuned = assert_matches_reference(*arrays)
    assert np.array_equal(tuned, anyattn.attention(*arrays, tiles=TILES))
    assert not np.array_equal(tuned, before)
    assert [workbench.remove_tuning_records(made) for _ in range(2)] == [1, 0]
    assert anyattn.explain(*arrays) == default


def test_a_warm_call_goes_straight_to_the_back_end():
    record(qkv(), TILES)
    assert type(prepare(*qkv()).plan).__name__ == "CpuPlan"


@pytest.mark.parametrize("tiles", [Tiles(), Tiles(block_q=8), Tiles(8, 32)], ids=str)
def test_given_tiles_win(tiles):
    expected = anyattn.explain(*qkv(), tiles=tiles)
    record(qkv(), TILES)
    assert anyattn.explain(*qkv(), tiles=tiles) == expected


@pytest.mark.parametrize(
    ("sizes", "options", "is_like"),
    [
        ({"queries": 33}, {}, True),
        ({"queries": 64, "keys": 5000, "batch": 3}, {}, True),
        ({"heads": 8, "kv_heads": 4}, {"window": (9, 9), "kv_lengths": 70, "softcap": 3}, True),
        ({"queries": 32}, {}, False),
        ({"queries": 65}, {}, False),
        ({"kv_heads": 4}, {}, False),
        ({"head_size": 24}, {}, False),
        ({"dtype": "float16"}, {}, False),
        ({}, {"causal": True}, False),
        ({}, {"backend": "reference"}, False),
    ],
    ids=str,
)
def test_like_calls(sizes, options, is_like):
    record(qkv(), TILES)
    assert bool(anyattn.explain(*qkv(**sizes), **options).record) == is_like


def test_the_record_of_another_device_is_not_used():
    made = record(qkv(), TILES)
    workbench.remove_tuning_records(made)
    keep(replace(made, calls=replace(made.calls, device="neon (apple-m1)")))
    assert anyattn.explain(*qkv()).record is None


def test_fewer_heads_keep_the_planners_block_q():
    few = qkv(batch=1)
    default = anyattn.explain(*few).tiles
    record(qkv(), TILES)
    assert anyattn.explain(*few).tiles == Tiles(default.block_q, TILES.block_kv)


def test_a_growing_cache_keeps_one_kernel():
    record(qkv(1), Tiles(None, 48))
    plans = [anyattn.explain(*qkv(1, keys), causal=keys == 7) for keys in (1, 7, 600, 5000)]
    assert {plan.tiles.block_kv for plan in plans} == {48}


def test_each_sequence_has_its_own_bits_in_any_batch():
    """Two of the sequences have records, each its own, and two have none."""
    record(qkv(50), TILES)
    record(qkv(1), Tiles(None, 48))
    q, k, v = qkv(70, 700, batch=5)
    queries, keys = [50, 1, 0, 70, 1], [300, 700, 9, 400, 130]
    alone = [
        anyattn.attention(q[b, :, :rows], k[b, :, :length], v[b, :, :length]).swapaxes(0, 1)
        for b, (rows, length) in enumerate(zip(queries, keys, strict=True))
    ]
    padded = anyattn.attention(q[:, :, :50], k, v, kv_lengths=keys)
    np.testing.assert_array_equal(padded[0].swapaxes(0, 1), alone[0])

    tokens, starts = packed(q, queries), boundaries(queries)
    together = anyattn.varlen_attention(
        tokens, packed(k, keys), packed(v, keys), starts, boundaries(keys)
    )
    np.testing.assert_array_equal(together, np.concatenate(alone))

    roomy, out = [60, 9, 4, 70, 1], np.full((144, *tokens.shape[1:]), np.nan, np.float32)
    arrays = packed(q, roomy), packed(k, keys), packed(v, keys), boundaries(roomy), boundaries(keys)
    anyattn.varlen_attention(*arrays, q_lengths=queries, out=out)
    in_use = np.concatenate([np.arange(rows) < n for rows, n in zip(roomy, queries, strict=True)])
    np.testing.assert_array_equal(out[in_use], together)
    assert not out[~in_use].any()

    table, count = shuffled_table(keys, 16)
    pages = [paged(it, keys, table, count, 16) for it in (k, v)]
    anyattn.set_num_threads(3)
    mixed = anyattn.paged_attention(tokens, *pages, table, keys, cu_seqlens_q=starts)
    np.testing.assert_array_equal(mixed, np.concatenate(alone))
    decoded = anyattn.paged_attention(q[:, :, :1], *pages, table, keys)
    np.testing.assert_array_equal(decoded[1].swapaxes(0, 1), alone[1])


def test_gradients_of_packed_sequences_follow_their_own_records():
    torch = require("torch")
    lengths = [50, 70]
    starts, arrays = boundaries(lengths), [packed(it, lengths) for it in qkv(70, 70)]

    def gradients(rows, offsets):
        leaves = [torch.tensor(it[rows], requires_grad=True) for it in arrays]
        out = anyattn.varlen_attention(*leaves, offsets, offsets)
        return torch.cat([out, *torch.autograd.grad(out.square().sum(), leaves)], dim=1)

    before = gradients(slice(None), starts)
    record(qkv(50), TILES, training=True)
    after = gradients(slice(None), starts)
    assert torch.equal(after[:50], gradients(slice(50), starts[:2]))
    assert torch.equal(after[50:], before[50:]) and not torch.equal(after[:50], before[:50])
    torch.testing.assert_close(after, before, atol=1e-4, rtol=1e-4)


def test_empty_tiles_win_with_gradients_too():
    leaves = [require("torch").tensor(it, requires_grad=True) for it in qkv()]
    before = anyattn.attention(*leaves)
    record(qkv(), TILES, training=True)
    assert anyattn.attention(*leaves, tiles=Tiles()).equal(before)
    assert not anyattn.attention(*leaves).equal(before)


def test_a_running_process_keeps_the_records_that_it_first_read(records_file):
    record(qkv(), TILES)
    assert anyattn.explain(*qkv()).record
    records_file.unlink()
    assert anyattn.explain(*qkv(keys=301)).record
    dispatch.forget_plans()
    assert not anyattn.explain(*qkv(keys=301)).record
